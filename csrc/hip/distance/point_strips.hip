// The gradient of many points with at most 16 features.
//
// A thread keeps up to four own points and their sums in registers, and loops over its share of the
// other points, which are in shared memory. It prefetches the pair arrays straight into registers,
// one batch of four other points ahead. A Euclidean distance is recomputed from the differences
// instead of being read. The threads that share an own point add their sums once, at the end. pdist
// takes two launches, one for the pairs on each side of the diagonal. The kernel is bound by
// reading the pair arrays, or by arithmetic from about 8 features on.
#include "hip/distance/pair_patch.h"
#include "hip/distance/point_ops.h"
#include "hip/distance/staged_strip.h"

namespace hipgrad::hip::distance {
namespace {

struct Strips {
  uint32_t down, splits, summed_splits;
  StripLanes lanes;
  bool own_is_row;
  int chunk;  // other points in shared memory at once: a whole number of batches
  int64_t others_per_split, summed_entries, entries_per_split;
};

constexpr int kBatch = StripLanes::kBatch;

// Reads one thread's share of a pair array: kOwn adjacent own points, against successive batches of
// kBatch adjacent other points.
template <class Real, int kOwn>
class PairReader {
 public:
  using OfRows = PairPatch<kOwn, kBatch>;
  using OfColumns = PairPatch<kBatch, kOwn>;

  RawValues<Real, kBatch * kOwn> values;  // of the batch that was fetched last, as [other][own]

  HIPGRAD_DEVICE PairReader(const void* array, int bytes, const PairLayout& layout, int64_t offset,
                            int64_t row, int64_t column)
      : walk_(layout, row, 1),
        corner_(static_cast<const char*>(array) + bytes * (offset + layout(row, column))) {}

  // Starts the loads of the pairs in `mask`, and moves on by `span` other points.
  HIPGRAD_DEVICE void fetch(DType dtype, int64_t column_stride, bool own_is_row, uint32_t mask,
                            int span) {
    values.load(corner_, dtype, [&](auto* corner, auto read) {
      if (own_is_row) {
        OfRows::for_each(
            corner, walk_, column_stride, mask,
            [&](int r, int c, auto* at, bool present) { read(c * kOwn + r, at, present); });
        corner_ += span * column_stride * sizeof(*corner);
      } else {
        OfColumns::for_each(
            corner, walk_, column_stride, mask,
            [&](int r, int c, auto* at, bool present) { read(r * kOwn + c, at, present); });
        corner_ +=
            (span * walk_.stride - (span * (span - 1) >> 1) * walk_.shrink) * sizeof(*corner);
        walk_.stride -= span * walk_.shrink;
      }
    });
  }

 private:
  ColumnWalk<int64_t> walk_;
  const char* corner_;
};

// The weight of a Euclidean pair, computed from its differences. The weight is multiplied by
// kScale, so that it stays a normal number for any normal gradient and any distance that passes the
// range check below.
template <class Real>
struct RecomputedWeight {
  static constexpr Real kScale = 0x1p32, kMostSquare = kScale * kScale;

  Real of_inverse, constant;

  HIPGRAD_DEVICE explicit RecomputedWeight(bool squared)
      : of_inverse(squared ? 0 : kScale), constant(squared ? 2 * kScale : 0) {}

  template <size_t kFeatures>
  HIPGRAD_DEVICE Real operator()(Real grad, const Array<Real, kFeatures>& delta,
                                 bool& failed) const {
    // Starting from the least normal number gives repeated points a finite weight. Their
    // differences are zero, so their terms are zero too.
    Real square = kSmallest<Real>;
#pragma unroll
    for (const Real each : delta.item) square += each * each;
    failed |= (square > kMostSquare) |
              ((square < kSmallest<Real> * Real{0x1p26}) & (square != kSmallest<Real>));
    return grad * fma(fast_rsqrt(square), of_inverse, constant);
  }
};

// Adds one pair's gradient terms to `sums`, which are kPitch apart. This fallback is slow, but is
// correct for any gradient and distance.
template <int kPitch, class Op, class Real>
HIPGRAD_DEVICE void add_in_wide_range(const Op& op, const PointArgs& args,
                                      const Array<int64_t, 4>& offsets, int64_t own, int64_t other,
                                      Real* sums) {
  const auto delta = [&](int64_t feature) {
    return args.coordinate<Real>(args.own, offsets[PointProblem::kOwn], own, feature) -
           args.coordinate<Real>(args.other, offsets[PointProblem::kOther], other, feature);
  };
  auto pair = args.pair<Real, false>(offsets, own, other);
  if constexpr (std::is_same_v<Op, Gradient<WideRange<Euclidean<Real>>>>)
    pair.distance = rescaled_norm(0, args.features, 1, Real{2}, delta);
  bool failed = false;
  const auto weights = op.weigh(pair, failed);
#pragma unroll 1
  for (int f = 0; f < args.features; ++f)
    sums[f * kPitch] = op.add_gradient(sums[f * kPitch], weights, delta(f), 0);
}

template <class Op, int kFeatures>
HIPGRAD_KERNEL(kThreads, kFeatures * sizeof(typename Op::Real) <= 16 ? 4 : 3)
point_strips_kernel(Slice<kThreads> slice, Op op, Strips strips, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr bool kRecomputes = std::is_same_v<Op, Gradient<Euclidean<Real>>>;
  constexpr bool kReadsDistances = !kRecomputes && !std::is_same_v<Op, Gradient<Manhattan<Real>>>;
  constexpr int kOwn = Strip::of(kFeatures, sizeof(Real), kReadsDistances).own_points;
  using Reader = PairReader<Real, kOwn>;
  constexpr Real kUnscale = kRecomputes ? 1 / RecomputedWeight<Real>::kScale : 1;
  struct Shared {
    StagedStrip<Real, kFeatures, kBatch> points;
    Real totals[kOwn][kFeatures][kThreads + 1];  // The last index is the thread.
  };
  Shared& staged = shared<Shared>();

  const StripLanes lanes = strips.lanes;
  Digits digits{block.index};
  const int64_t first_own = int64_t{digits.take(strips.down)} * lanes.own * kOwn;
  const uint32_t split = digits.take(strips.splits),
                 summed_split = digits.take(strips.summed_splits);
  const uint32_t entry = digits.rest;
  const auto base = args.kept.in_less_code(entry);
  const int owns = count_below(first_own, args.own.count, lanes.own * kOwn);
  const bool condensed = args.side == Side::kBoth;
  int64_t begin = split * strips.others_per_split;
  int64_t end = std::min(begin + strips.others_per_split, +args.other.count);
  if (condensed && strips.own_is_row) begin = std::max(begin, first_own);
  if (condensed && !strips.own_is_row) end = std::min(end, first_own + owns);
  const int length = count_below(begin, end, INT32_MAX);
  const int64_t first_summed = summed_split * strips.entries_per_split;
  const int64_t summed_end =
      std::min(first_summed + strips.entries_per_split, +strips.summed_entries);

  const int thread = threadIdx.x, across = strips.own_is_row ? lanes.other : lanes.own;
  const bool idle = thread >= lanes.own * lanes.other;
  const int outer = idle ? 0 : thread / across, inner = thread % across;
  const int my_own = (strips.own_is_row ? outer : inner) * kOwn;
  const int my_other = (strips.own_is_row ? inner : outer) * kBatch, span = lanes.other * kBatch;
  const int my_owns = idle ? 0 : owns - my_own;
  // How far this thread's first other point lies past its first own point, in a condensed array.
  const int past_diagonal = static_cast<int>(begin - first_own) + my_other - my_own;
  Array<Real, kFeatures> own[kOwn];
  staged.points.stage(args.dtype, args.own, args.features, base[PointProblem::kOwn], first_own,
                      length > 0 ? lanes.own * kOwn : 0);
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    own[r] = staged.points(my_own + r);
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) staged.totals[r][f][thread] = 0;
  }

  bool failed = false;
#pragma unroll 1
  for (int64_t summed = first_summed; summed < summed_end && length > 0; ++summed) {
    const auto offsets = args_in_loop(args).offsets(base, summed);
    const int64_t row = strips.own_is_row ? first_own + my_own : begin + my_other;
    const int64_t column = strips.own_is_row ? begin + my_other : first_own + my_own;
    Reader next_grads(args.grad, size_of(args.dtype), args.grad_layout,
                      offsets[PointProblem::kGrad], row, column);
    Reader next_distances(args.distance, sizeof(Real), args.saved_layout,
                          offsets[PointProblem::kSaved], row, column);
    const auto fetch = [&](int first) {
      const int others = length - first - my_other, ahead = past_diagonal + first;
      const int gap = !condensed ? Reader::OfRows::kNoDiagonal : strips.own_is_row ? ahead : -ahead;
      const uint32_t mask = strips.own_is_row ? Reader::OfRows::present(my_owns, others, gap)
                                              : Reader::OfColumns::present(others, my_owns, gap);
      next_grads.fetch(args.dtype, args.grad_layout.column_stride, strips.own_is_row, mask, span);
      if (kReadsDistances) next_distances.fetch(DType::kFloat32, 1, strips.own_is_row, mask, span);
    };
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < length; first += strips.chunk) {
      const int count = std::min(length - first, +strips.chunk);
      const PointArgs& fresh = args_in_loop(args);
      staged.points.stage(fresh.dtype, fresh.other, fresh.features, offsets[PointProblem::kOther],
                          begin + first, std::min(count + span, +strips.chunk));
      Array<Real, kFeatures> sums[kOwn] = {};
      int failures = 0;
#pragma unroll 1
      for (int at = 0; at < count; at += span) {
        const auto grads = next_grads.values.widened(args.dtype);
        const auto distances = next_distances.values.widened(DType::kFloat32);
        fetch(first + at + span);
        op.with_constant_p([&](const auto& same) {
#pragma unroll
          for (int b = 0; b < kBatch; ++b) {
            limit_scheduling();
            const auto other = staged.points(at + my_other, b);
#pragma unroll
            for (int r = 0; r < kOwn; ++r) {
              Array<Real, kFeatures> delta;
#pragma unroll
              for (int f = 0; f < kFeatures; ++f) delta[f] = own[r][f] - other[f];
              typename Op::Weights weights;
              if constexpr (kRecomputes) {
                weights = {
                    RecomputedWeight<Real>(op.norm.squared)(grads[b * kOwn + r], delta, failed)};
              } else {
                // Failures are counted in an integer. As a bool, each pair's flag would be a lane
                // mask that stays live in scalar registers.
                bool out_of_range = false;
                weights = same.weigh({grads[b * kOwn + r], distances[b * kOwn + r]}, out_of_range);
                failures += out_of_range ? 1 : 0;
                await_load(failures);
              }
#pragma unroll
              for (int f = 0; f < kFeatures; ++f)
                sums[r][f] = same.add_gradient(sums[r][f], weights, delta[f], 0);
#pragma unroll
              // Finishing the sums here frees the registers that hold the differences.
              for (Real& sum : sums[r].item) await_load(sum);
            }
          }
        });
      }
      failed |= failures > 0;
#pragma unroll
      for (int r = 0; r < kOwn; ++r) {
#pragma unroll
        for (int f = 0; f < kFeatures; ++f) {
          staged.totals[r][f][thread] += sums[r][f] * kUnscale;
          if (kRecomputes) failed |= !is_finite(sums[r][f]);
        }
      }
    }
  }

  // A thread that found a weight out of range recomputes all of its pairs with the fallback.
  if constexpr (Op::kMayFail) {
#pragma unroll 1
    for (int r = 0; failed && r < kOwn; ++r) {
#pragma unroll
      for (int f = 0; f < kFeatures; ++f) staged.totals[r][f][thread] = 0;
      const int64_t point = first_own + my_own + r;
#pragma unroll 1
      for (int64_t summed = first_summed; r < my_owns && summed < summed_end; ++summed) {
#pragma unroll 1
        for (int at = my_other; at < length;
             at += at % kBatch == kBatch - 1 ? span - kBatch + 1 : 1) {
          const int64_t other = begin + at;
          if (condensed && (strips.own_is_row ? other <= point : other >= point)) continue;
          const PointArgs& fresh = args_in_loop(args);
          add_in_wide_range<kThreads + 1>(op.wide_range(), fresh,
                                          fresh.offsets(fresh.kept.in_less_code(entry), summed),
                                          point, other, &staged.totals[r][0][thread]);
        }
      }
    }
  }

  block_sync();
  const int64_t offset = (int64_t{summed_split} * strips.splits + split) * args.sink.split_stride +
                         (entry * args.own.count + first_own) * args.features;
  constexpr int kPadded = decltype(staged.points)::kFeatures;
  const int feature = thread % kPadded, stride = strips.own_is_row ? 1 : lanes.own;
#pragma unroll 1
  for (int at = thread / kPadded; at < owns && feature < args.features; at += kThreads / kPadded) {
    const Real* totals =
        staged.totals[at % kOwn][feature] + at / kOwn * (strips.own_is_row ? lanes.other : 1);
    Real sum = 0;
#pragma unroll 4
    for (int lane = 0; lane < lanes.other; ++lane) sum += totals[lane * stride];
    store_as(args.sink.data, args.sink.dtype, offset + at * args.features + feature, sum);
  }
}

}  // namespace

void launch_point_strips(const PointProblem& problem, const PointPlan& plan, const Sink& sink,
                         const Queue& queue) {
  const int real_bytes = size_of(real_of(problem.dtype));
  const Strip strip = Strip::of_gradient(problem.metric, problem.features, problem.dtype);
  PointArgs args = PointArgs::of(problem, sink, queue.limits);
  for (const bool own_is_row : {true, false}) {
    if (problem.side == (own_is_row ? Side::kColumn : Side::kRow)) continue;
    const auto lanes = StripLanes::of(strip, own_is_row, problem.own.count, problem.other.count);
    const int batch = StripLanes::kBatch * lanes.other;
    const int64_t down = ceil_div(problem.own.count, lanes.own * strip.own_points);
    const StripSplit& split = plan.strips[own_is_row];
    const int64_t splits = split.splits * split.summed_splits;
    const Strips strips{static_cast<uint32_t>(down),
                        static_cast<uint32_t>(split.splits),
                        static_cast<uint32_t>(split.summed_splits),
                        lanes,
                        own_is_row,
                        strip.staged / batch * batch,
                        split.others_per_split,
                        count_of(problem.summed),
                        split.entries_per_split};
    with_gradient_op(problem, [&]<class Op>(Op op) {
      with_strip_features<Op>(problem.features, [&]<int kFeatures>() {
        launch<point_strips_kernel<Op, kFeatures>>(
            queue, {count_of(problem.kept) * splits * down, kThreads}, op, strips, args);
      });
    });
    args.sink.data = static_cast<char*>(sink.data) + splits * sink.split_stride * real_bytes;
  }
}

}  // namespace hipgrad::hip::distance
