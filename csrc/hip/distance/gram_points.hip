// The Euclidean gradient as rowsum(W) * a - W b, with W = grad / distance, on matrix cores. This
// suits many points on both sides with more than 16 features.
//
// A block owns a tile of points and features, and loops over one split of the other points. Its
// loader computes W: while one step is multiplied, the next step's tile of W is written to shared
// memory, and the pair arrays of the step after that are loaded into registers.
//
// In a large problem, the loader leaves out close pairs, for which the two terms would cancel, and
// close_pairs.hip adds them. If the points have anchors, a and b are their residuals, and the
// epilogue adds the anchors' terms.
//
// The epilogue compares each point's result with an estimate of its error. If cancellation between
// the two terms has made the error too large for a few points, failed_points.hip recomputes those.
// If there are many, the block marks their strips of 32 points for point_tiles.hip. For half types,
// a precise variant of this kernel can first redo the marked tiles, with exact weights and short
// sums. The kernel is bound by reading the pair arrays, or from a few hundred features on by the
// matrix cores and shared memory.
#include "hip/common/main_loop.h"
#include "hip/common/sums.h"
#include "hip/distance/gram_weights.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kOwn = GramTiling::kOwn, kBlock = kGramThreads;
constexpr int kWholeStrip = -1;

// What a block keeps in shared memory for its epilogue.
template <class Real>
struct Notes {
  WeightSums<Real> sums;
  float close_rates[kOwn];
  // The squared error that a point's anchor terms add, over the tolerance.
  float anchor_errors[kOwn];
  int failed[GramTiling::kStrips];  // a bit for each point
  int anchors;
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
  // Whether close_pairs.hip may follow the kernel.
  static constexpr bool kSeparates = sizeof(T) == 4 || (sizeof(T) == 2 && !kPrecise);
  using Sums = std::conditional_t<kRestarts, RestartedSums<Product>, Product>;
  using Stages = Pipeline<Weights::kBytes + Others::kBytes, 1, Notes<Real>, 2>;
  using Walk = OneTile<kDepth, true>;  // K counts the other points.
  static constexpr int kBufferRows = 64, kBufferPitch = kFeatures + 8;
  static constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(Real);
  // The number of threads that load one part of the other points. Without asynchronous copies the
  // threads transpose what they load, and fewer threads can each transpose a wider piece.
  static constexpr int kLoading = kCopiesAsync ? kBlock / power_of_two_for(kPointParts, 4) : 128;
};

struct Args {
  GramTiling tiling;
  int steps_per_entry;
  int readable;     // the features of a point, with their padding to a whole vector
  int part_stride;  // from one part of a point to the next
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
  HIPGRAD_DEVICE typename Weights::Values compute() {
    return weights_.weigh(S::Stages::kept().close_rates);
  }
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

// Puts rows [first, first + kBufferRows) of W b in the stages' memory.
template <class S>
HIPGRAD_DEVICE void fill_buffer(const typename S::Product& product, int first) {
  block_sync();
  product.template store_to_shared<S::kBufferRows, S::kBufferPitch>(
      S::Stages::template buffer<typename S::Real>(), first);
  block_sync();
}

// Turns the buffer's rows of W b from sums of residuals into sums of the other points, centred on
// the own point's anchor. Each thread takes the elements that it takes in write_rows().
template <class S>
HIPGRAD_DEVICE void add_anchor_terms(const Args& gram, const PointArgs& args, uint32_t index,
                                     uint32_t entry, const OwnTile& tile, int first) {
  constexpr int kLanes = kMinWave, kWidth = kVectorWidth<float>;
  using Coordinates = Vector<typename S::Grad, kWidth>;
  const GradientAnchors& anchors = gram.tiling.anchors;
  auto& notes = S::Stages::kept();
  const int lane = thread_in_loop() % kLanes;
  const auto* coordinates = static_cast<const typename S::Grad*>(anchors.coordinates) +
                            int64_t{entry} * kMostAnchors * gram.part_stride + tile.first_feature;
#pragma unroll 1
  for (int r = thread_in_loop() / kLanes; r < S::kBufferRows; r += kBlock / kLanes) {
    const int own = std::min(first + r, tile.rows - 1);
    const int mine = anchors.of_own(args.own.count, entry, tile.first_own + own).anchor;
    const AnchorWeights& weights =
        anchors.weights[int64_t{index / gram.tiling.across} * kOwn + own];
    float of_sum = 0;
#pragma unroll 1
    for (int column = lane * kWidth; column < tile.features; column += kLanes * kWidth) {
      const auto centre = Coordinates::load(coordinates + (mine * gram.part_stride + column));
      Array<float, kWidth> terms{};
#pragma unroll 2
      for (int anchor = 0; anchor < notes.anchors; ++anchor) {
        const auto other = Coordinates::load(coordinates + (anchor * gram.part_stride + column));
#pragma unroll
        for (int e = 0; e < kWidth; ++e) terms[e] += weights.sums[anchor] * (other[e] - centre[e]);
      }
      float* const cell = S::Stages::template buffer<float>() + r * S::kBufferPitch + column;
      const auto values = Vector<float, kWidth>::load(cell).values();
#pragma unroll
      for (const float value : values.item) of_sum += value * value;
      Vector<float, kWidth>::of(Plus{}(values, terms)).store(cell);
    }
    // The usual estimate sees neither what the terms have just cancelled, nor residuals that are
    // much larger than the own one.
    const ErrorEstimate& error = gram.tiling.error;
    const float of_terms = weights.foreign_squares * static_cast<float>(tile.features) /
                           static_cast<float>(gram.readable);
    of_sum = reduce_lanes<kLanes>(of_sum, Plus{});
    // The precise kernel has the close pairs in its product, and so needs them in the anchors'
    // terms.
    const bool is_incomplete = !S::kSeparates && weights.lacks_close_pairs != 0;
    if (lane == 0 && first + r < tile.rows) {
      notes.anchor_errors[own] = is_incomplete ? kInfinity<float>
                                               : error.of_sum * error.of_sum * of_sum +
                                                     error.of_terms * error.of_terms * of_terms;
    }
  }
}

// The epilogue: writes rows [first, first + kBufferRows) of the tile, and notes the points whose
// estimated error is too large. It skips the `skipped` leading features, which belong to the
// previous tile. 32 lanes take a row.
template <class S>
HIPGRAD_DEVICE void write_rows(const typename S::Product& product, const Args& gram,
                               const PointArgs& args, const GramTiling::Share& share,
                               const OwnTile& tile, int64_t own_offset, int first,
                               bool is_in_buffer, bool has_close_pairs) {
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
  if (!is_in_buffer) fill_buffer<S>(product, first);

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
      const ErrorEstimate& error = gram.tiling.error;
      const Real squares = notes.sums.squares[first + r];
      Real margin = reduce_lanes(of_result - error.of_sum * error.of_sum * of_sum -
                                     error.of_terms * error.of_terms * squares * of_point,
                                 kLanes, Plus{});
      if (sizeof(Real) == 4 && wave_any(margin < 0)) {
        // The estimate takes the other points to be as large as the own point. If W b shows them to
        // be much smaller, the two terms do not cancel, and differences would gain nothing. float64
        // has no registers for this, and rarely needs it.
        const Real most = row_sum * row_sum / 16 + squares * Real{0x1p-24};
        const Real other = reduce_lanes(most * of_point - of_sum, kLanes, Plus{});
        if (margin < 0 && is_finite(margin)) margin = other;
      }
      // A result that is not finite needs the range of the direct kernel, and so fails its whole
      // strip.
      const Real spare = margin - notes.anchor_errors[first + r];
      if (lane == 0 && !(spare >= 0 && is_finite(spare))) {
        atomicOr(&notes.failed[(first + r) / GramTiling::kStrip],
                 is_finite(spare) ? static_cast<int>(1U << (first + r) % GramTiling::kStrip)
                                  : kWholeStrip);
      }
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
  void* const sink = has_close_pairs ? gram.tiling.unrounded_sink(share.is_split)
                                     : gram.tiling.sinks[share.is_split].data;
  std::is_same_v<T, Real> || share.is_split || has_close_pairs ? write(static_cast<Real*>(sink))
                                                               : write(static_cast<T*>(sink));
}

// Resets the notes, and finds the thresholds for close pairs.
template <class S>
HIPGRAD_DEVICE void start_notes(const Args& gram, const PointArgs& args,
                                const GramTiling::Share& share) {
  auto& notes = S::Stages::kept();
  const int own = threadIdx.x;
  if (own < GramTiling::kStrips) notes.failed[own] = 0;
  if (own < kOwn) {
    notes.sums.plain[own] = notes.sums.squares[own] = notes.anchor_errors[own] = 0;
    notes.close_rates[own] = S::kSeparates
                                 ? close_rate(args, gram.tiling, share.entry, share.first_own + own)
                                 : kHighestRate;
  }
  if (own == kOwn) {
    notes.sums.nearness = notes.sums.kNoDistance;
    notes.anchors = gram.tiling.anchors.count(share.entry);
  }
  block_sync();
}

// Returns whether the tile has left close pairs to close_pairs.hip. If that kernel does not follow,
// the whole tile fails instead.
template <class S>
HIPGRAD_DEVICE bool report_close_pairs(const Args& gram, uint32_t index) {
  if constexpr (sizeof(typename S::Real) == 8) return false;
  auto& notes = S::Stages::kept();
  const int thread = thread_in_loop();
  const float nearest = notes.sums.nearest();
  const bool any =
      block_sync_any(nearest > 0 && far_share(nearest, notes.close_rates[thread % kOwn]) < 1);
  uint8_t* const found = S::kSeparates ? gram.tiling.close.found.data : nullptr;
  const uint32_t across = gram.tiling.across;
  if (thread < GramTiling::kStrips) {
    if (found == nullptr) notes.failed[thread] = any ? kWholeStrip : 0;
    if (found != nullptr && index % across == 0)
      found[index / across * GramTiling::kStrips + thread] = any;
  }
  return any && found != nullptr;
}

// Leaves a tile's failed points to failed_points.hip if they are few, and marks their strips if
// not.
HIPGRAD_DEVICE void report_failures(const GramTiling& tiling, uint32_t index, const int* failed) {
  const int thread = thread_in_loop();
  if (thread >= FailedPoints::kMostGroups) return;
  int count = 0;
#pragma unroll
  for (int strip = 0; strip < GramTiling::kStrips; ++strip)
    count += failed[strip] == kWholeStrip ? kOwn : __popc(failed[strip]);
  const FailedPoints& points = tiling.failed;
  const bool are_few = points.bits != nullptr && count <= points.kGroup * points.kMostGroups;
  const int64_t strip = int64_t{index} * GramTiling::kStrips + thread;
  if (thread < GramTiling::kStrips) tiling.marks.data[strip] = !are_few && failed[thread] != 0;
  if (points.bits == nullptr) return;
  if (thread < GramTiling::kStrips) points.bits[strip] = failed[thread];
  points.groups.data[thread * (tiling.marks.count / GramTiling::kStrips) + index] =
      are_few && thread * points.kGroup < count;
}

// Computes tile number `index` of the tiling, and writes its marks.
template <class S>
HIPGRAD_DEVICE void do_gram_tile(typename S::Stages stages, const Args& gram, const PointArgs& args,
                                 uint32_t index) {
  constexpr int kFeatures = S::kFeatures;
  auto& notes = S::Stages::kept();
  const GramTiling::Share share = gram.tiling.share(index);
  // The last tile of features is shifted back to overlap the previous tile, so that it has the full
  // width. Over only a few features, a result could be small by chance and fail the error check.
  const int first_feature = std::max(std::min(share.first_feature, gram.readable - kFeatures), 0);
  const OwnTile tile{share.first_own, count_below(share.first_own, args.own.count, kOwn),
                     first_feature, std::min(+gram.readable, +kFeatures)};
  start_notes<S>(gram, args, share);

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

  // The share is found again, so that it takes no registers during the product.
  const GramTiling::Share again = args_in_loop(gram).tiling.share(uniform(opaque(index)));
  const bool has_close_pairs = report_close_pairs<S>(args_in_loop(gram), index);
  const int64_t own_offset = args_in_loop(args).kept(again.entry)[PointProblem::kOwn];
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += S::kBufferRows) {
    const bool is_anchored = sizeof(typename S::Real) == 4 && uniform(notes.anchors) > 1;
    if constexpr (sizeof(typename S::Real) == 4) {
      if (is_anchored) {
        fill_buffer<S>(sums, first);
        add_anchor_terms<S>(args_in_loop(gram), args_in_loop(args), index, again.entry, tile,
                            first);
      }
    }
    write_rows<S>(sums, args_in_loop(gram), args_in_loop(args), again, tile, own_offset, first,
                  is_anchored, has_close_pairs);
  }
  block_sync();
  report_failures(args_in_loop(gram).tiling, index, notes.failed);
}

template <class T, int kPointParts, int kFeatures, class S = Shape<T, kPointParts, kFeatures>>
HIPGRAD_KERNEL(kBlock, 1)
gram_points_kernel(Slice<kBlock> slice, typename S::Stages stages, Args gram, PointArgs args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  do_gram_tile<S>(stages, gram, args, block.index);
}

template <class T>
using PreciseShape =
    Shape<T, std::is_same_v<T, BFloat16> ? 1 : 2, GramTiling::kPreciseFeatures, true>;

// Redoes the tiles in which `coarse` has a mark. Usually there are none, so the grid has one wave
// of blocks, which first look at all their tiles at once.
template <class T, class Precise = PreciseShape<T>>
HIPGRAD_KERNEL(kBlock, 1)
gram_points_again_kernel(Slice<kBlock> slice, typename Precise::Stages stages, int blocks,
                         GramTiling coarse, Args gram, PointArgs args) {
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

template <class S>
Args args_of(const PointProblem& parts, const GramTiling& tiling) {
  return {tiling, static_cast<int>(ceil_div(parts.other.count, S::kDepth)),
          static_cast<int>(round_up(parts.features, kVectorWidth<typename S::Part>)),
          static_cast<int>(parts.other.row_stride / S::Others::kCount)};
}

}  // namespace

void launch_gram_points_again(const PointProblem& parts, const GramTiling& coarse,
                              const GramTiling& precise, const Queue& queue) {
  const auto blocks = static_cast<int>(
      std::min<int64_t>(precise.marks.count / GramTiling::kStrips, queue.limits.compute_units));
  with_half(parts.dtype, [&]<class T>(Tag<T>) {
    using S = PreciseShape<T>;
    const typename S::Stages stages(queue.limits);
    launch<gram_points_again_kernel<T>>(
        queue, {blocks, kBlock, stages.shared_bytes(S::kBufferBytes)}, stages, blocks, coarse,
        args_of<S>(parts, precise), PointArgs::of(parts, {}, queue.limits));
  });
}

void launch_gram_points(const PointProblem& parts, PartFormat format, const GramTiling& tiling,
                        const Queue& queue) {
  const auto launch_shape = [&]<class T, int kPointParts, int kFeatures>() {
    using S = Shape<T, kPointParts, kFeatures>;
    const typename S::Stages stages(queue.limits);
    const Args gram = args_of<S>(parts, tiling);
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
