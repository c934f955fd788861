// The second filter, for the queries that one product could not decide. It multiplies two parts of
// each point, as cdist does, and keeps the results as keys. Those tell points in tight clusters
// apart, and equal points get equal keys.
//
// Usually no query is listed, so the grid has only one wave of blocks. Each loops over items, which
// are a tile of listed queries and a segment of the gallery. The kernel is bound by the matrix
// cores.
#include "hip/common/sums.h"
#include "hip/neighbours/gram_tiles.h"
#include "hip/points/gram_square.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kDepth = 32, kBlocks = kTile / kLeanRows;

template <int kRows>
using OperandOf = Parts<OperandTile<Half, kRows, kDepth, true>, 2>;
using Queries = OperandOf<kLeanRows>;
using Gallery = OperandOf<kTile>;
using Product = BlockProduct<Half, kLeanRows, kTile, kLeanThreads, true, TileOfNormals<Half>, true>;
using Unit = Product::Unit;
using Sums = HighAndLowSums<Product, 2>;
using Walk = RowOfTiles<kDepth>;

// For a Euclidean distance, these are as in PointNorm. For an angular distance, a pair's key is its
// product times the gallery point's scale, plus both points' `high`.
struct alignas(kVectorBytes) Term {
  float high, low, scale;
};

struct Terms {
  Term queries[kLeanRows], gallery[kHeldTiles][kTile];
};

using Stages = Pipeline<Queries::kBytes + Gallery::kBytes, kBlocks, Terms>;

HIPGRAD_DEVICE Term term_of(Measure::Kind kind, const PointNorm<float>& norm) {
  if (is_absent(norm)) return {kInfinity<float>, 0, 0};
  if (kind == Measure::kMinkowski)
    return {has_parts(norm) ? norm.high : kHugeSquare, norm.low, norm.scale};
  if (!has_angles(norm)) return {-kInfinity<float>, 0, 0};
  const bool divides = kind == Measure::kCosine && norm.scale > 0;
  return {0, 0, divides ? -norm.scale / sqrt(norm.high + norm.low) : -norm.scale};
}

// Copies the parts of the listed queries, whose rows are not adjacent.
class QueryCopies {
 public:
  static constexpr int kWidth = kVectorWidth<Half>, kAcross = kDepth / kWidth;
  static constexpr int kDown = kLeanThreads / kAcross, kRows = kLeanRows / kDown;
  using Rows = Array<const Half*, kRows>;  // where this thread's vectors of the first step are

  static HIPGRAD_DEVICE int line() { return threadIdx.x / kAcross; }
  static HIPGRAD_DEVICE int along() { return threadIdx.x % kAcross * kWidth; }

  HIPGRAD_DEVICE void issue(Queries operand, const Rows& rows, int pitch, const Walk& step,
                            bool wanted) {
    operand_ = operand;
    wanted_ = wanted;
    if (!wanted) return;
    const bool exists = along() < step.depth();
#pragma unroll
    for (int n = 0; n < 2 * kRows; ++n) {
      const Half* source = rows[n / 2] + n % 2 * pitch + step.k;
      if constexpr (kCopiesAsync) {
        copy_async(target(n), source, exists ? kVectorBytes : 0);
      } else {
        loaded_[n] = Loaded::load(exists ? source : reinterpret_cast<const Half*>(&zero_vector));
      }
    }
  }

  HIPGRAD_DEVICE void commit() const {
    if (!wanted_) return;
#pragma unroll
    for (int n = 0; n < (kCopiesAsync ? 0 : 2 * kRows); ++n) loaded_[n].store(target(n));
  }

 private:
  using Loaded = Vector<Half, kWidth>;

  HIPGRAD_DEVICE Half* target(int n) const {
    return operand_[n % 2].below(line(), along(), n / 2 * kDown);
  }

  Queries operand_;
  bool wanted_;
  Array<Loaded, 2 * kRows> loaded_;
};

// Copies the parts of the queries and of each gallery tile in turn, and writes their terms.
class Loader {
 public:
  using A = Queries;
  using B = Gallery;
  using Copies = BothCopies<QueryCopies, GalleryParts<B, kLeanThreads>::Copies>;

  HIPGRAD_DEVICE Loader(const PartsArgs& args, Measure::Kind kind, const Chunk& chunk,
                        const QueryTile& tile, Array<int64_t, 2> first_points, int segment)
      : kind_(kind),
        pitch_(args.pitch),
        gallery_(args, first_points[1], {tile.points, chunk.segments()}, segment) {
    const auto query_at = [&](int row) {
      return first_points[0] + tile.query_at(std::min(row, tile.rows - 1));
    };
#pragma unroll
    for (int n = 0; n < QueryCopies::kRows; ++n) {
      rows_[n] = args.parts[0] + QueryCopies::along() +
                 query_at(QueryCopies::line() + n * QueryCopies::kDown) * 2 * pitch_;
    }
    const int thread = threadIdx.x;
    if (thread >= kLeanRows) return;
    const PointNorm<float> norm = args.norms[0][query_at(thread)];
    Stages::kept().queries[thread] = term_of(kind, norm);
    if (segment > 0 || thread >= tile.rows) return;
    const bool has_bounds = norm.high < kMostQuerySquare;
    chunk.errors[tile.first_local + thread] = {
        has_bounds ? norm.least : kInfinity<float>,
        has_bounds ? sqrt(fmax(norm.high + norm.low, 0.0F)) : 0};
  }

  HIPGRAD_DEVICE void issue(Copies& copies, const Walk& step, const Stage<A, B>& stage) {
    gallery_.issue(copies.b, step, stage.b, stage.wants_b,
                   [&](const GalleryTile& tile, const PointNorm<float>& norm, int64_t /*point*/) {
                     Stages::kept().gallery[tile.held][threadIdx.x] = term_of(kind_, norm);
                     if (!has_parts(norm)) return;
                     largest_ =
                         fmax(largest_, kind_ == Measure::kMinkowski ? norm.least : norm.high);
                     share_ = fmax(share_, norm.least * fast_inverse(norm.high + kTinySquare));
                   });
    copies.a.issue(stage.a, rows_, pitch_, step, stage.wants_a);
  }

  // Records the extremes among the points that this block has seen.
  HIPGRAD_DEVICE void record(EntryRecord& entry) const {
    const int largest = bit_cast<int>(reduce_lanes(largest_, kWave, Max{}));
    const int share = bit_cast<int>(reduce_lanes(share_, kWave, Max{}));
    if (lane_id() > 0 || threadIdx.x >= kTile) return;
    atomicMax(&entry.largest, largest);
    atomicMax(&entry.threshold_share, share);
  }

 private:
  Measure::Kind kind_;
  int pitch_;
  QueryCopies::Rows rows_;
  GalleryParts<B, kLeanThreads> gallery_;
  float largest_ = 0, share_ = 0;
};

struct Epilogue {
  const Sums* sums;
  bool is_angular;
  int held = 0;
  Array<Array<LeastKeys<uint32_t>, kLaneSums>, Product::kDown> least{};

  HIPGRAD_DEVICE void after_tile(const Walk& step) {
    if (is_angular) {
      keep_least(step.tile, [](const Term& a, const Term& b, float high, float low) {
        // An absent point must win over an unknown one, and their sum is NaN.
        return ordered(fmin(fma(high + low, b.scale, a.high + b.high), kInfinity<float>));
      });
    } else {
      keep_least(step.tile, [](const Term& a, const Term& b, float high, float low) {
        const float square = square_of(a, b, high, low);
        return bit_cast<uint32_t>(square > 0 ? square : 0.0F);
      });
    }
    held = held + 1 == kHeldTiles ? 0 : held + 1;
  }

  HIPGRAD_DEVICE void store(KeySummary<uint32_t>* summaries, int rows, int groups) const {
    const uint32_t end = is_angular ? ordered(kInfinity<float>) : kInfinityBits;
#pragma unroll
    for (int i = 0; i < Product::kDown; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const int row = Product::first_row(i) + Unit::row(e);
        if (row < rows) summaries[row * groups + Unit::column(e)] = least[i][e].summary(end);
      }
    }
  }

 private:
  template <class KeyOf>
  HIPGRAD_DEVICE void keep_least(int tile, KeyOf key_of) {
    const Terms& terms = Stages::kept();
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      limit_scheduling();
#pragma unroll
      for (int i = 0; i < Product::kDown; ++i) {
#pragma unroll
        for (int e = 0; e < kLaneSums; ++e) {
          least[i][e].add(key_of(terms.queries[Product::first_row(i) + Unit::row(e)],
                                 terms.gallery[held][j * kTileSide + Unit::column(e)],
                                 sums->high.accumulators[i][j][e], sums->low.accumulators[i][j][e]),
                          tile * kSpan + j);
        }
      }
    }
  }
};

HIPGRAD_KERNEL(kBlock, kBlocks)
gram_keys_kernel(Slice<kBlock> slice, Stages stages, int items, int blocks, PartsArgs args,
                 Chunk chunk, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  if (!kHasExactMatrixCores || chunk.is_used[chunk.source] == 0) return;
#pragma unroll 1
  for (int item = block.index; item < items; item += blocks) {
    const Chunk& fresh = args_in_loop(chunk);
    Digits digits{static_cast<uint32_t>(item)};
    const int first_row = digits.take(kTile / kLeanRows) * kLeanRows;
    QueryTile tile(args_in_loop(search), fresh, digits.take(fresh.tiles));
    tile.narrow(first_row, kLeanRows);
    if (uniform(tile.rows) == 0) continue;
    block_sync();
    const int segment = digits.rest;
    Loader loader(args, search.kind, fresh, tile, args_in_loop(args).points(tile.entry), segment);
    Sums sums;
    const bool idle = uniform(Product::lies_past(tile.rows, kTile)) != 0;
    Epilogue epilogue{&sums, search.kind != Measure::kMinkowski};
    main_loop(stages, Walk{Segments(tile.points, fresh.segments()).tiles(), args.pitch}, loader,
              sums, epilogue, idle);
    epilogue.store(tile.summaries<KeySummary<uint32_t>>(chunk) + segment * kTileGroups, tile.rows,
                   chunk.groups);
    loader.record(chunk.records[tile.entry]);
  }
}

}  // namespace

void launch_gram_keys(const Problem& problem, const Chunk& chunk, StoredParts parts,
                      const Queue& queue) {
  const Stages stages(queue.limits);
  const int items = kTile / kLeanRows * chunk.tiles * chunk.segments();
  const int blocks = blocks_for_listed(chunk, items, kBlocks, queue.limits);
  launch<gram_keys_kernel>(queue, {blocks, lean_threads(queue.limits), stages.shared_bytes()},
                           stages, items, blocks, PartsArgs(parts, queue.limits), chunk,
                           Search(problem, queue.limits));
}

}  // namespace hipgrad::hip::neighbours
