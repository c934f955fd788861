// The Euclidean gradient as rowsum(W) * a - W b, with W = grad / distance, on matrix cores. This
// suits many points on both sides with more than 16 features.
//
// A block owns a tile of points and features, and loops over one split of the other points. Its
// loader computes W: while one step is multiplied, the next step's tile of W is written to shared
// memory, and the pair arrays of the step after that are loaded into registers.
//
// The epilogue compares each point's result with an estimate of its error. If cancellation between
// the two terms has made the error too large, the block marks that point's strip of 32 points, and
// point_tiles.hip then recomputes the strip from differences. For bfloat16, a precise variant of
// this kernel can first redo the marked tiles, with exact weights and short sums. The kernel is
// bound by reading the pair arrays, or from a few hundred features on by the matrix cores and
// shared memory.
#include "hip/common/main_loop.h"
#include "hip/common/sums.h"
#include "hip/distance/gram_weights.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kOwn = GramTiling::kOwn, kBlock = kGramThreads;

// What a block keeps in shared memory for its epilogue.
template <class Real>
struct Notes {
  WeightSums<Real> sums;
  int marked[GramTiling::kStrips];
};

template <class T, int kPointParts, int kTileFeatures, bool kPrecise = kPointParts == 3>
struct Shape {
  using Grad = T;
  using Real = RealOf<T>;
  using Part = std::conditional_t<sizeof(T) == 8, double, BFloat16>;
  static constexpr int kFeatures = kTileFeatures, kDepth = GramTiling::step(sizeof(Real));
  // A weight has at least two bfloat16 parts. With one part, the error would be within the
  // tolerance on average, but not for every element.
  static constexpr int kWeightParts = sizeof(T) == 8 ? 1 : kPrecise ? 3 : 2;
  using Weights = Parts<OperandTile<Part, kOwn, kDepth, true>, kWeightParts>;
  using Others = Parts<OperandTile<Part, kFeatures, kDepth, false>, kPointParts>;
  using Product = BlockProduct<Part, kOwn, kFeatures, kBlock, sizeof(Part) == 2>;
  // float32's accuracy needs three parts of a weight, and sums that restart after each step.
  static constexpr bool kRestarts = kPrecise;
  using Sums = std::conditional_t<kRestarts, RestartedSums<Product>, Product>;
  using Stages = Pipeline<Weights::kBytes + Others::kBytes, 1, Notes<Real>, 2>;
  using Walk = OneTile<kDepth, true>;  // K counts the other points.
  static constexpr int kBufferRows = 64, kBufferPitch = kFeatures + 8;
  static constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(Real);
  // The number of threads that load one part of the other points. Without asynchronous copies the
  // threads transpose what they load, and fewer threads can each transpose a wider piece.
  static constexpr int kLoading = kCopiesAsync ? kBlock / power_of_two_for(kPointParts, 4) : 128;
};

// The estimated error of an element has two terms: `of_terms` times the coordinate times the norm
// of the point's weights, and `of_sum` times the element of W b. Both factors are divided by the
// tolerance, and `of_terms` includes a margin for the worst element.
struct ErrorEstimate {
  float of_terms, of_sum;
};

struct Args {
  GramTiling tiling;
  int steps_per_entry;
  int readable;     // the features of a point, with their padding to a whole vector
  int part_stride;  // from one part of a point to the next
  ErrorEstimate error;
};

// The own points and the features of a block.
struct OwnTile {
  int first_own, rows, first_feature, features;
};

// Computes the weights, and copies the parts of the other points, for the pairs in which the own
// point is the row (if kOwnIsRow) or the column (if not).
template <class S, bool kOwnIsRow>
class Loader {
 public:
  using A = typename S::Weights;
  using B = typename S::Others;
  using Weights = GramWeights<typename S::Grad, A, kOwnIsRow>;
  // With WGMMA, a thread has 128 registers. If the sums take half of them, the weights would spill.
  static constexpr bool kStoresFirst = S::Product::kWgmma && sizeof(typename S::Sums) >= 64 * 4;
  // Each part has threads of its own.
  struct Copies : TileLoader<typename B::PartTile, S::kLoading> {
    HIPGRAD_DEVICE Copies() : Copies::TileLoader(thread_in_loop() % S::kLoading) {}
  };

  HIPGRAD_DEVICE Loader(const Args& gram, const PointArgs& args, const OwnTile& tile,
                        const Array<int64_t, 4>& offsets, int first_other)
      : args_(args),
        others_(static_cast<const typename S::Part*>(args.other.data) +
                offsets[PointProblem::kOther] + first_other * args.other.row_stride +
                tile.first_feature),
        part_stride_(gram.part_stride),
        features_(tile.features),
        weights_(args, offsets, tile.first_own, first_other) {}

  HIPGRAD_DEVICE void issue(Copies& copy, const typename S::Walk& step, const Stage<A, B>& stage) {
    const Points& other = args_in_loop(args_).other;
    copy.issue(stage.b[my_part()],
               {others_ + (my_part() * part_stride_ + step.k * other.row_stride), other.row_stride,
                std::min(step.length - step.k, +S::kDepth), features_, B::PartTile::kKMajor},
               stage.wants_b && wave_id() * kWave / S::kLoading < B::kCount);
  }

  HIPGRAD_DEVICE void fetch(const typename S::Walk& /*step*/) {
    weights_.fetch(args_in_loop(args_));
  }
  HIPGRAD_DEVICE typename Weights::Values compute() { return weights_.weigh(); }
  HIPGRAD_DEVICE void store(const typename Weights::Values& values, A a) {
    weights_.store(values, a);
  }

  HIPGRAD_DEVICE void add_weight_sums() const {
    weights_.finish(S::Stages::kept().sums, S::Stages::template buffer<char>());
  }

 private:
  static HIPGRAD_DEVICE int my_part() { return threadIdx.x / S::kLoading; }

  const PointArgs& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const typename S::Part* others_;
  int part_stride_, features_;
  Weights weights_;
};

template <class S>
struct Restart {
  typename S::Sums* sums;

  HIPGRAD_DEVICE void after_step() const {
    if constexpr (S::kRestarts) sums->restart();
  }
};

// Accumulates steps [begin, end) of one batch entry.
template <class S, bool kOwnIsRow, class Offsets>
HIPGRAD_DEVICE void add_steps(typename S::Stages stages, typename S::Sums& sums, const Args& gram,
                              const PointArgs& args, const OwnTile& tile, Offsets find_offsets,
                              int begin, int end) {
  if (begin >= end) return;
  const typename S::Walk walk{std::min(end * S::kDepth, static_cast<int>(args.other.count)) -
                              begin * S::kDepth};
  Loader<S, kOwnIsRow> loader(gram, args, tile, find_offsets(), begin * S::kDepth);
  const bool idle = uniform(S::Product::lies_past(tile.rows, tile.features)) != 0;
  main_loop(stages, walk, loader, sums, Restart<S>{&sums}, idle);
  loader.add_weight_sums();
}

// The epilogue: writes rows [first, first + kBufferRows) of the tile, and marks the strips whose
// estimated error is too large. It skips the `skipped` leading features, which belong to the
// previous tile. 32 lanes take a row.
template <class S>
HIPGRAD_DEVICE void write_rows(const typename S::Product& product, const Args& gram,
                               const PointArgs& args, const GramTiling::Share& share,
                               const OwnTile& tile, int64_t own_offset, int first) {
  using Real = typename S::Real;
  using Part = typename S::Part;
  constexpr int kLanes = kMinWave, kWidth = kVectorWidth<Real>, kRowStride = kBlock / kLanes;
  constexpr int kRounds = S::kFeatures / (kLanes * kWidth), kCount = S::kBufferRows / kRowStride;
  Notes<Real>& notes = S::Stages::kept();
  Real* const buffer = S::Stages::template buffer<Real>();
  const int row = thread_in_loop() / kLanes, lane = thread_in_loop() % kLanes;
  const int rows = tile.rows - first - row, skipped = share.first_feature - tile.first_feature;
  const int features = std::min<int64_t>(args.features - tile.first_feature, S::kFeatures);
  const auto column_of = [&](int round) { return (round * kLanes + lane) * kWidth; };

  // A load that would be out of bounds reads the tile's first coordinate instead, so that no branch
  // separates the loads.
  const Part* corner = static_cast<const Part*>(args.own.data) + own_offset +
                       tile.first_own * args.own.row_stride + tile.first_feature;
  Vector<Part, kWidth> parts[kCount][kRounds][S::Others::kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool exists = n * kRowStride < rows && column_of(round) < features;
      const Part* source =
          corner +
          (exists ? (first + row + n * kRowStride) * args.own.row_stride + column_of(round) : 0);
#pragma unroll
      for (int p = 0; p < S::Others::kCount; ++p)
        parts[n][round][p] = Vector<Part, kWidth>::load(source + p * gram.part_stride);
    }
  }
  block_sync();
  product.template store_to_shared<S::kBufferRows, S::kBufferPitch>(buffer, first);
  block_sync();

  const bool vectorized = args.features % kWidth == 0;
  const auto write = [&]<class T>(T* target) {
    target += share.sink_offset + tile.first_feature +
              (share.entry * args.own.count + tile.first_own + first + row) * args.features;
    const uint32_t stride = kRowStride * args.features;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int r = row + n * kRowStride;
      const Real row_sum = notes.sums.plain[first + r];
      Real of_result = 0, of_sum = 0, of_point = 0;  // squared norms
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int column = column_of(round);
        if (n * kRowStride >= rows || column >= features) continue;
        Real* const cell = buffer + r * S::kBufferPitch + column;
        auto values = Vector<Real, kWidth>::load(cell).values();
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          Real own = parts[n][round][S::Others::kCount - 1][e];
#pragma unroll
          for (int p = S::Others::kCount - 2; p >= 0; --p) own += parts[n][round][p][e];
          const Real result = fma(row_sum, own, -values[e]);
          of_result += result * result;
          of_sum += values[e] * values[e];
          of_point += own * own;
          values[e] = result * (1 / kGramWeightScale);
        }
        if (!vectorized) Vector<Real, kWidth>::of(values).store(cell);
        if (vectorized && column >= skipped)
          Vector<T, kWidth>::of(values).store(target + (n * stride + column));
      }
      const ErrorEstimate& error = gram.error;
      const Real margin = reduce_lanes(
          of_result - error.of_sum * error.of_sum * of_sum -
              error.of_terms * error.of_terms * notes.sums.squares[first + r] * of_point,
          kLanes, Plus{});
      if (lane == 0 && !(margin >= 0 && is_finite(margin)))
        atomicOr(&notes.marked[(first + r) / GramTiling::kStrip], 1);
    }
    if (vectorized) return;

    // Misaligned rows go through the buffer once more, so that adjacent lanes write adjacent
    // elements.
    block_sync();
#pragma unroll 1
    for (int n = 0; n < kCount && n * kRowStride < rows; ++n, target += stride) {
      const Real* values = buffer + (row + n * kRowStride) * S::kBufferPitch;
#pragma unroll
      for (int column = 0; column < S::kFeatures; column += kLanes) {
        const T rounded = narrow<T>(values[column + lane]);
        if (column + lane >= skipped && column + lane < features) target[column + lane] = rounded;
      }
    }
  };
  using T = typename S::Grad;
  void* const sink = gram.tiling.sinks[share.is_split].data;
  std::is_same_v<T, Real> || share.is_split ? write(static_cast<Real*>(sink))
                                            : write(static_cast<T*>(sink));
}

// Computes tile number `index` of the tiling, and writes its marks.
template <class S>
HIPGRAD_DEVICE void do_gram_tile(typename S::Stages stages, const Args& gram, const PointArgs& args,
                                 uint32_t index) {
  constexpr int kFeatures = S::kFeatures;
  auto& notes = S::Stages::kept();
  const int thread = threadIdx.x;
  const GramTiling::Share share = gram.tiling.share(index);
  // The last tile of features is shifted back to overlap the previous tile, so that it has the full
  // width. Over only a few features, a result could be small by chance and fail the error check.
  const int first_feature = std::max(std::min(share.first_feature, gram.readable - kFeatures), 0);
  const OwnTile tile{share.first_own, count_below(share.first_own, args.own.count, kOwn),
                     first_feature, std::min(+gram.readable, +kFeatures)};
  if (thread < kOwn) notes.sums.plain[thread] = notes.sums.squares[thread] = 0;
  if (thread < GramTiling::kStrips) notes.marked[thread] = 0;

  typename S::Sums sums;
#pragma unroll 1
  for (int summed = share.begin / gram.steps_per_entry; summed * gram.steps_per_entry < share.end;
       ++summed) {
    const PointArgs& fresh = args_in_loop(args);
    const int first = summed * gram.steps_per_entry;
    const int begin = std::max(share.begin - first, 0);
    const int end = std::min(share.end - first, +gram.steps_per_entry);
    // In a condensed array, the steps that cross the diagonal have both pairs in which the own
    // point is the column and pairs in which it is the row.
    const int diagonal = tile.first_own / S::kDepth;
    const int columns_end = fresh.side == Side::kBoth     ? diagonal + kOwn / S::kDepth
                            : fresh.side == Side::kColumn ? end
                                                          : 0;
    const int rows_begin = fresh.side == Side::kBoth  ? diagonal
                           : fresh.side == Side::kRow ? 0
                                                      : end;
    const auto offsets = [&] {
      const PointArgs& batch = args_in_loop(args);
      return batch.offsets(batch.kept(share.entry), summed);
    };
    add_steps<S, false>(stages, sums, gram, args, tile, offsets, begin, std::min(end, columns_end));
    add_steps<S, true>(stages, sums, gram, args, tile, offsets, std::max(begin, rows_begin), end);
  }
  if constexpr (S::kRestarts) sums.finish();

  const int64_t own_offset = args_in_loop(args).kept(share.entry)[PointProblem::kOwn];
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += S::kBufferRows)
    write_rows<S>(sums, args_in_loop(gram), args_in_loop(args), share, tile, own_offset, first);
  block_sync();
  if (thread < GramTiling::kStrips)
    gram.tiling.marks.data[int64_t{index} * GramTiling::kStrips + thread] = notes.marked[thread];
}

template <class T, int kPointParts, int kFeatures, class S = Shape<T, kPointParts, kFeatures>>
HIPGRAD_KERNEL(kBlock, 1)
gram_points_kernel(Slice<kBlock> slice, typename S::Stages stages, Args gram, PointArgs args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  do_gram_tile<S>(stages, gram, args, block.index);
}

using Precise = Shape<BFloat16, 1, GramTiling::kPreciseFeatures, true>;

// Redoes the tiles in which `coarse` has a mark. Usually there are none, so the grid has one wave
// of blocks, which first look at all their tiles at once.
HIPGRAD_KERNEL(kBlock, 1)
gram_points_again_kernel(Slice<kBlock> slice, Precise::Stages stages, int blocks, GramTiling coarse,
                         Args gram, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  require_matrix_cores();
  static_assert(GramTiling::kStrips == sizeof(uint32_t));
  const auto is_marked = [&](uint32_t index) {
    const GramTiling& first = args_in_loop(coarse);
    Digits digits{index};
    const uint32_t along = digits.take(args_in_loop(gram).tiling.across) * Precise::kFeatures;
    return reinterpret_cast<const uint32_t*>(
               first.marks.data)[digits.rest * first.across + along / first.features] != 0;
  };
  const int64_t tiles = gram.tiling.marks.count / GramTiling::kStrips;
  bool any = false;
  for (int64_t index = block.index + threadIdx.x * blocks; index < tiles;
       index += kBlock * blocks) {
    any |= is_marked(index);
    reinterpret_cast<uint32_t*>(gram.tiling.marks.data)[index] = 0;
  }
  if (!block_sync_any(any)) return;
#pragma unroll 1
  for (uint32_t index = block.index; index < tiles; index += blocks) {
    if (uniform(is_marked(index)) == 0) continue;
    block_sync();
    do_gram_tile<Precise>(stages, args_in_loop(gram), args_in_loop(args), index);
  }
}

// "The check of a gradient" in docs/error-bounds.md explains this estimate.
ErrorEstimate error_estimate(DType dtype, int parts, bool precise, int steps,
                             const Limits& limits) {
  constexpr float kTermsMargin = 10;
  const auto length = static_cast<float>(steps);
  const auto relative = [&](float tolerance, float of_term, float of_sum) {
    return ErrorEstimate{kTermsMargin * of_term / tolerance, of_sum / tolerance};
  };
  if (dtype == DType::kFloat64) return relative(1e-12F, 1e-16F, 1e-15F * std::sqrt(length));
  // A sum that grows evenly has half of its final size on average, so an instruction counts as half
  // of the loss. A step has two instructions for each product of parts. In a precise kernel, each
  // step starts a new sum, whose only large terms come in its last two instructions. The sum has
  // half and then all of its final size there, which counts as three average instructions.
  const float of_instruction = limits.matrix_sum_loss / 2;
  if (precise) return relative(parts == 3 ? 2e-5F : 8e-3F, 5e-8F, 3 * of_instruction);
  return parts == 2 ? relative(1e-3F, 7e-6F, 6 * of_instruction * length)
                    : relative(8e-3F, 1.5e-5F, 4 * of_instruction * length);
}

template <class S>
Args args_of(const PointProblem& parts, const GramTiling& tiling, const Limits& limits) {
  return {tiling, static_cast<int>(ceil_div(parts.other.count, S::kDepth)),
          static_cast<int>(round_up(parts.features, kVectorWidth<typename S::Part>)),
          static_cast<int>(parts.other.row_stride / S::Others::kCount),
          error_estimate(parts.dtype, S::Others::kCount, S::kRestarts,
                         tiling.whole_tiles > 0 ? tiling.steps : tiling.steps_per_split, limits)};
}

}  // namespace

void launch_gram_points_again(const PointProblem& parts, const GramTiling& coarse,
                              const GramTiling& precise, const Queue& queue) {
  const Precise::Stages stages(queue.limits);
  const auto blocks = static_cast<int>(
      std::min<int64_t>(precise.marks.count / GramTiling::kStrips, queue.limits.compute_units));
  launch<gram_points_again_kernel>(
      queue, {blocks, kBlock, stages.shared_bytes(Precise::kBufferBytes)}, stages, blocks, coarse,
      args_of<Precise>(parts, precise, queue.limits), PointArgs::of(parts, {}, queue.limits));
}

void launch_gram_points(const PointProblem& parts, PartFormat format, const GramTiling& tiling,
                        const Queue& queue) {
  const auto launch_shape = [&]<class T, int kPointParts, int kFeatures>() {
    using S = Shape<T, kPointParts, kFeatures>;
    const typename S::Stages stages(queue.limits);
    const Args gram = args_of<S>(parts, tiling, queue.limits);
    const Grid grid{tiling.marks.count / GramTiling::kStrips, kBlock,
                    stages.shared_bytes(S::kBufferBytes)};
    launch<gram_points_kernel<T, kPointParts, kFeatures>>(queue, grid, stages, gram,
                                                          PointArgs::of(parts, {}, queue.limits));
  };
  with_element(parts.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 8) {
      launch_shape.template operator()<T, 1, 64>();
    } else {
      constexpr int kPointParts = std::is_same_v<T, BFloat16> ? 1 : 2;
      if constexpr (sizeof(T) == 4) {
        if (format.count == 3) return launch_shape.template operator()<T, 3, 128>();
      }
      if constexpr (kHasLargeTiles) {
        if (tiling.features == 256) return launch_shape.template operator()<T, kPointParts, 256>();
      }
      launch_shape.template operator()<T, kPointParts, 128>();
    }
  });
}

}  // namespace hipgrad::hip::distance
