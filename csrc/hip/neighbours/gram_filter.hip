// The filter on matrix cores, for points with many features. A point's part is its centred and
// scaled float16 approximation. The filter takes one product of the parts, and subtracts a proven
// bound on the error to get lower bounds on the distances. docs/error-bounds.md derives that bound.
//
// A block takes one tile of queries, and loops over a few segments of the gallery. Segment s
// consists of the points whose index is s modulo the number of segments, so column c of each of its
// tiles belongs to group s + c % 16 * segments. A lane's accumulators therefore belong to the same
// queries and groups in every 16 x 16 tile of a row, and the minima need no exchange between lanes.
// With many features the kernel is bound by the matrix cores and the L2 cache, and with few
// features by the comparisons in the epilogue.
#include "hip/common/constants.h"
#include "hip/common/main_loop.h"
#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kBlock = 256, kBlocks = 2;
// The number of gallery tiles whose Terms are in shared memory at once.
constexpr int kHeld = kMostStepsAhead + 1;

template <int kDepth>
using OperandOf = Parts<OperandTile<Half, kTile, kDepth, true>>;
using Product = BlockProduct<Half, kTile, kTile, kBlock, true, TileOfNormals<Half>, true>;
using Unit = Product::Unit;
using Bounds = Array<Array<TwoLeast<int>, kLaneSums>, Product::kDown>;

// The per-point values of one tile, with which the epilogue turns products into lower bounds.
struct Terms {
  // Each point's scale, and its squared norm minus the worst-case error of the sums.
  Vector<float, 2> scale_and_norm[kTile];
  // The representation error, which is the distance between a point and its part. For the gallery,
  // this is the largest error in the same column of all the segment's tiles so far.
  float representation_error[kTile];

  HIPGRAD_DEVICE void set(int index, const PointNorm<float>& norm, float kept,
                          float largest_error) {
    scale_and_norm[index] = {{norm.scale, fma(norm.high, kept, -norm.least)}};
    representation_error[index] = largest_error;
  }
};

struct HeldTerms {
  Terms queries, gallery[kHeld];
};

template <int kDepth>
using Stages = Pipeline<2 * OperandOf<kDepth>::kBytes, kBlocks, HeldTerms>;

// Returns a point's representation error. It counts as infinite if the norm is out of range, so
// that such a point is never ruled out.
HIPGRAD_DEVICE float representation_error_of(const PointNorm<float>& norm) {
  return is_finite(norm.least) ? norm.low : kInfinity<float>;
}

struct Args {
  int segments, segments_per_block, pitch;
  uint32_t member_mask;
  float kept;  // the factor that lowers a squared norm by its worst-case rounding error
  Array<const Half*, 2> parts;
  Array<const PointNorm<float>*, 2> norms;
  Indexer<2> points;  // maps a batch entry to its first query and its first gallery point
};

// A gallery tile: its segment, its number within that segment, and the place of its Terms.
struct GalleryTile {
  int segment, number = 0, held = 0;

  // A segment has `tiles` tiles.
  HIPGRAD_DEVICE void advance(int tiles) {
    held = held + 1 == kHeld ? 0 : held + 1;
    if (++number < tiles) return;
    number = 0;
    ++segment;
  }
};

// Copies the parts of the queries and of each gallery tile in turn, and writes the tile's Terms. A
// gallery point's norm is loaded one tile ahead, which hides the latency of that load.
template <int kDepth>
class Loader {
 public:
  using A = OperandOf<kDepth>;
  using B = A;
  using Copies = BothCopies<TileLoader<typename A::PartTile, kBlock>,
                            TileLoader<typename B::PartTile, kBlock>>;

  // `first_points` are the first query of the block and the first gallery point of its entry.
  HIPGRAD_DEVICE Loader(const Args& args, const QueryTile& tile, Array<int64_t, 2> first_points,
                        int first_segment, int tiles)
      : args_(args),
        queries_(args.parts[0] + first_points[0] * args.pitch),
        first_point_(first_points[1]),
        rows_(tile.rows),
        tiles_(tiles),
        shortest_(tile.first.points / args.segments),
        longer_(tile.first.points % args.segments),
        next_{first_segment} {
    fetch_next(true);
    if (threadIdx.x < kTile) {
      auto norm = args.norms[0][first_points[0] + std::min<int>(threadIdx.x, rows_ - 1)];
      norm.scale *= -2;
      Stages<kDepth>::kept().queries.set(threadIdx.x, norm, args.kept,
                                         representation_error_of(norm));
    }
  }

  HIPGRAD_DEVICE void issue(Copies& copies, const RowOfTiles<kDepth>& step,
                            const Stage<A, B>& stage) {
    if (step.k == 0 && stage.wants_b) start_tile(step.tile + 1 < step.tiles);
    copies.a.issue(stage.a[0], {queries_ + step.k, args_.pitch, rows_, step.depth()},
                   stage.wants_a);
    copies.b.issue(stage.b[0],
                   {gallery_ + step.k, int64_t{args_.segments} * args_.pitch, lines_, step.depth()},
                   stage.wants_b);
  }

 private:
  // Finds the next tile's points, and starts the load of this thread's norm. A thread without a
  // point loads another norm, because after a branch AMD's compiler would wait for the load at
  // once.
  HIPGRAD_DEVICE void fetch_next(bool exists) {
    // Each segment has `shortest_` points, except that the first `longer_` segments have one more.
    const int points = exists ? shortest_ + (next_.segment < longer_ ? 1 : 0) : 0;
    next_lines_ = count_below(next_.number * kTile, points, kTile);
    next_point_ = next_lines_ > 0 ? next_.segment + next_.number * kTile * args_.segments : 0;
    const int thread = threadIdx.x, line = thread < next_lines_ ? thread : 0;
    norm_ = args_.norms[1][first_point_ + (next_point_ + line * args_.segments)];
  }

  HIPGRAD_DEVICE void start_tile(bool has_next) {
    gallery_ = args_.parts[1] + (first_point_ + next_point_) * args_.pitch;
    lines_ = std::max(next_lines_, 1);
    if (const int thread = threadIdx.x; thread < kTile) {
      const auto norm = thread < next_lines_ ? norm_ : PointNorm<float>{kInfinity<float>, 0, 0, 0};
      largest_error_ = fmax(next_.number == 0 ? 0 : largest_error_, representation_error_of(norm));
      Stages<kDepth>::kept().gallery[next_.held].set(thread, norm, args_.kept, largest_error_);
    }
    next_.advance(tiles_);
    fetch_next(has_next);
  }

  const Args& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const Half *queries_, *gallery_ = nullptr;
  int64_t first_point_;
  int rows_, lines_ = 1, tiles_, shortest_, longer_;
  GalleryTile next_;
  int next_point_, next_lines_;
  PointNorm<float> norm_;
  float largest_error_ = 0;
};

// The epilogue of one gallery tile. It turns the products into squared distances, and keeps the
// two least for each query and group. The squares are compared as signed
// integers. That reverses the order among negative floats, which is harmless because they are all
// clamped to 0 later.
template <bool kSpans>
HIPGRAD_DEVICE void keep_least(Bounds& bounds, const Product& product, const Terms& queries,
                               const Terms& gallery, int first_member, uint32_t member_mask) {
  const auto tagged = [&](int square, int number) {
    return static_cast<int>((square & ~member_mask) | number);
  };
  Array<Array<int, kLaneSums>, Product::kDown> of_span;
#pragma unroll
  for (int j = 0; j < kSpan; j += 2) {
    limit_scheduling();
    // Without uniform(), the compiler would add `first_member` and `tile` to each key separately.
    const auto member = [&](int tile) {
      return static_cast<int>(kSpans ? first_member : uniform(first_member + tile));
    };
    const int left = member(j), right = member(j + 1);
#pragma unroll
    for (int i = 0; i < Product::kDown; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const auto a = queries.scale_and_norm[Product::first_row(i) + Unit::row(e)];
        const auto square = [&](int tile) {
          const auto b = gallery.scale_and_norm[tile * kTileSide + Unit::column(e)];
          return bit_cast<int>(fmaf(product.accumulators[i][tile][e], a[0] * b[0], a[1] + b[1]));
        };
        if constexpr (kSpans) {
          of_span[i][e] =
              std::min(j == 0 ? square(j) : std::min(+of_span[i][e], square(j)), square(j + 1));
          if (j + 2 == kSpan) bounds[i][e].add(tagged(of_span[i][e], left));
        } else {
          const int x = tagged(square(j), left), y = tagged(square(j + 1), right);
          bounds[i][e].add(std::min(x, y), std::max(x, y));
        }
      }
    }
  }
}

// Turns the squared distance between two parts into a lower bound on the squared distance between
// their points, by the triangle inequality.
HIPGRAD_DEVICE uint32_t lowered(int key, float representation_error, uint32_t member_mask) {
  // The condition uses & instead of &&, so that it needs no branch.
  const bool none = (key >= static_cast<int>(kInfinityBits)) & is_finite(representation_error);
  const float square = fmax(bit_cast<float>(key & ~member_mask), 0.0F);
  const float inverse = fast_rsqrt(fmax(square, std::numeric_limits<float>::min()));
  const float apart = fmax(fma(square * (1 - 0x1p-20F), inverse, -representation_error), 0.0F);
  return (bit_cast<uint32_t>(apart * apart) & ~member_mask) | (key & member_mask) |
         (none ? UINT32_MAX : 0);
}

HIPGRAD_DEVICE void store_summaries(Bounds& bounds, const Terms& queries, const Terms& gallery,
                                    Summary* summaries, int rows, int groups,
                                    uint32_t member_mask) {
  constexpr float kRoundedUp = 1.01F;
#pragma unroll
  for (int e = 0; e < kLaneSums; ++e) {
    float representation_error = 0;
#pragma unroll
    for (int j = 0; j < kSpan; ++j)
      representation_error =
          fmax(representation_error, gallery.representation_error[j * kTileSide + Unit::column(e)]);
#pragma unroll
    for (int i = 0; i < Product::kDown; ++i) {
      const int row = Product::first_row(i) + Unit::row(e);
      const float both = kRoundedUp * (representation_error + queries.representation_error[row]);
      const Summary summary{lowered(bounds[i][e].first, both, member_mask),
                            lowered(bounds[i][e].second, both, member_mask)};
      if (row < rows) summaries[row * groups + Unit::column(e)] = summary;
      bounds[i][e] = {};
    }
  }
}

// Keeps each query's bounds across the tiles of a segment, and stores them at the segment's end.
template <int kDepth, bool kSpans>
struct Epilogue {
  const Product* product;
  Summary* summaries;
  int rows, groups, tiles;
  uint32_t member_mask;
  GalleryTile tile;
  Bounds bounds{};

  HIPGRAD_DEVICE void after_tile(const RowOfTiles<kDepth>& /*step*/) {
    const HeldTerms& terms = Stages<kDepth>::kept();
    const Terms& gallery = terms.gallery[tile.held];
    keep_least<kSpans>(bounds, *product, terms.queries, gallery, tile.number * kSpan, member_mask);
    if (tile.number + 1 == tiles) {
      store_summaries(bounds, terms.queries, gallery, summaries + tile.segment * kTileGroups, rows,
                      groups, member_mask);
    }
    tile.advance(tiles);
  }
};

template <int kDepth, bool kSpans>
HIPGRAD_KERNEL(kBlock, kBlocks)
gram_filter_kernel(Slice<kBlock> slice, Stages<kDepth> stages, Args args, Chunk chunk,
                   Search search) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  Digits digits{block.index};
  const int number = digits.take(chunk.tiles),
            first_segment = digits.rest * args.segments_per_block;
  if (threadIdx.x == 0 && first_segment == 0) chunk.marks[number] = 0;
  if (block.thread() == 0) *chunk.needs_refinement.count = *chunk.fallback.count = 0;

  const QueryTile tile(search, chunk, number);
  auto first_points = args.points(tile.entry);
  first_points[0] += tile.first_row;
  const int tiles = std::max(ceil_div(tile.first.points, kTile * args.segments), 1);
  const int segments = count_below(first_segment, args.segments, args.segments_per_block);
  Loader<kDepth> loader(args, tile, first_points, first_segment, tiles);
  Product product;
  main_loop(stages, RowOfTiles<kDepth>{segments * tiles, args.pitch}, loader, product,
            Epilogue<kDepth, kSpans>{&product,
                                     tile.summaries,
                                     tile.rows,
                                     chunk.groups,
                                     tiles,
                                     args.member_mask,
                                     {first_segment}});
}

}  // namespace

void launch_gram_filter(const Problem& problem, const Chunk& chunk, const PartsLayout& layout,
                        const void* parts, int segments_per_block, SummaryLayout summaries,
                        const Queue& queue) {
  const char* base = static_cast<const char*>(parts);
  // This counts the roundings in a lane's sum of squares, in the reduction over lanes, and in
  // forming a squared distance.
  const int64_t roundings = 8 + problem.features / 256 + 5 + 5;
  Args args{.segments = chunk.groups / kTileGroups,
            .segments_per_block = segments_per_block,
            .pitch = static_cast<int>(layout.pitch),
            .member_mask = chunk.member_mask(),
            .kept = 1 - static_cast<float>(roundings) * 0x1p-24F,
            .points = Indexer<2>(layout.point_strides(), queue.limits)};
  for (const int side : {0, 1}) {
    args.parts[side] = reinterpret_cast<const Half*>(base + layout.parts_at[side]);
    args.norms[side] = reinterpret_cast<const PointNorm<float>*>(base + layout.norms_at[side]);
  }
  const auto start = [&]<int kDepth>() {
    const Stages<kDepth> stages(queue.limits);
    const Grid grid{int64_t{chunk.tiles} * ceil_div(args.segments, segments_per_block), kBlock,
                    stages.shared_bytes()};
    with_flag(summaries.span > 1, [&](auto spans) {
      launch<gram_filter_kernel<kDepth, spans>>(queue, grid, stages, args, chunk,
                                                Search(problem, queue.limits));
    });
  };
  // With 64 KiB of shared memory, deeper stages would leave room for only one resident block.
  constexpr int kShallow = 32, kDeep = kSharedMemoryIsScarce ? kShallow : 64;
  layout.pitch > kShallow ? start.operator()<kDeep>() : start.operator()<kShallow>();
}

}  // namespace hipgrad::hip::neighbours
