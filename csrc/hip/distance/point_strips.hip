// The gradient of many points with at most 16 features.
//
// A thread keeps up to four own points and their sums in registers, and walks over its share of the
// other points, which are in shared memory. It reads the pair arrays straight into registers, one
// batch ahead. A Euclidean distance is found again from the differences, and not read. The threads
// that share an own point add their sums once, at the end. pdist is two launches, for the pairs on
// each side of the diagonal. It is bound by reading the pair arrays, or by arithmetic from about 8
// features on.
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

// A thread's way through a pair array: kOwn own points, against every `lanes.other`th other point.
template <int kOwn>
struct PairWalk {
  Array<int64_t, kOwn> starts;
  ColumnWalk<int64_t> walk;

  HIPGRAD_DEVICE PairWalk(const PairLayout& layout, const Strips& strips, int64_t offset,
                          int64_t own, int64_t other)
      : walk(strips.own_is_row ? PairLayout{layout.column_stride, 0, false} : layout, other,
             strips.lanes.other) {
#pragma unroll
    for (int r = 0; r < kOwn; ++r, own += strips.lanes.own)
      starts[r] = offset + (strips.own_is_row ? layout(own, other) : layout(other, own));
  }
};

// The weight of a Euclidean pair, from its differences. It is scaled up, so that it stays normal
// for any normal gradient and any distance that does not fail.
template <class Real>
struct RecomputedWeight {
  static constexpr Real kScale = 0x1p32, kMostSquare = kScale * kScale;

  Real of_inverse, constant;

  HIPGRAD_DEVICE explicit RecomputedWeight(bool squared)
      : of_inverse(squared ? 0 : kScale), constant(squared ? 2 * kScale : 0) {}

  template <size_t kFeatures>
  HIPGRAD_DEVICE Real operator()(Real grad, const Array<Real, kFeatures>& delta,
                                 bool& failed) const {
    // From this start, repeated points get a finite weight, which multiplies zeros.
    Real square = kSmallest<Real>;
#pragma unroll
    for (const Real each : delta.item) square += each * each;
    failed |= (square > kMostSquare) |
              ((square < kSmallest<Real> * Real{0x1p26}) & (square != kSmallest<Real>));
    return grad * fma(fast_rsqrt(square), of_inverse, constant);
  }
};

// One point's gradient over others [begin, end) in steps of `stride`. It is slow, and right for any
// gradient and distance.
template <int kFeatures, class Op, class Real = typename Op::Real>
HIPGRAD_DEVICE Array<Real, kFeatures> careful_gradient(const Op& op, const PointArgs& args,
                                                       const Array<int64_t, 4>& offsets,
                                                       int64_t own, int64_t begin, int64_t end,
                                                       int stride) {
  Array<Real, kFeatures> total{}, recent{};
#pragma unroll 1
  for (int64_t other = begin; other < end; other += stride) {
    const PointArgs& fresh = args_in_loop(args);
    const auto delta = [&](int64_t feature) {
      return fresh.coordinate<Real>(fresh.own, offsets[PointProblem::kOwn], own, feature) -
             fresh.coordinate<Real>(fresh.other, offsets[PointProblem::kOther], other, feature);
    };
    auto pair = fresh.pair<Real, false>(offsets, own, other);
    if (fresh.distance == nullptr)
      pair.distance = careful_norm(0, fresh.features, 1, op.norm.p, delta);
    bool failed = false;
    const auto weights = op.weigh(pair, failed);
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      if (f < fresh.features) recent[f] = op.pull(recent[f], weights, delta(f), 0);
      fold(total[f], recent[f]);
    }
  }
  return Plus{}(total, recent);
}

template <class Op, int kFeatures>
HIPGRAD_KERNEL(kThreads, 3)
point_strips_kernel(Slice<kThreads> slice, Op op, Strips strips, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr bool kRecomputes = std::is_same_v<Op, Gradient<Euclidean<Real>>>;
  constexpr bool kReadsDistances = !kRecomputes && !std::is_same_v<Op, Gradient<Manhattan<Real>>>;
  constexpr int kOwn = Strip::of(kFeatures, sizeof(Real)).own_points;
  constexpr int kBatch = StripLanes::kBatch / (Op::kCostly ? 4 : kReadsDistances ? 2 : 1);
  constexpr Real kUnscale = kRecomputes ? 1 / RecomputedWeight<Real>::kScale : 1;
  struct Shared {
    StagedStrip<Real, kFeatures> points;
    Real totals[kOwn][kFeatures][kThreads + 1];  // Each thread has a column.
  };
  Shared& staged = shared<Shared>();

  const StripLanes lanes = strips.lanes;
  Digits digits{block.index};
  const int64_t first_own = int64_t{digits.take(strips.down)} * lanes.own * kOwn;
  const uint32_t split = digits.take(strips.splits),
                 summed_split = digits.take(strips.summed_splits);
  const uint32_t entry = digits.rest;
  const auto base = args.kept(entry);
  const int owns = count_below(first_own, args.own.count, lanes.own * kOwn);
  const bool condensed = args.side == Side::kBoth;
  int64_t begin = split * strips.others_per_split;
  int64_t end = std::min(begin + strips.others_per_split, args.other.count);
  if (condensed && strips.own_is_row) begin = std::max(begin, first_own);
  if (condensed && !strips.own_is_row) end = std::min(end, first_own + owns);
  const int length = count_below(begin, end, INT32_MAX);
  const int64_t first_summed = summed_split * strips.entries_per_split;
  const int64_t summed_end =
      std::min(first_summed + strips.entries_per_split, strips.summed_entries);

  // Own point r of this thread is paired with `counts[r]` others, from `firsts[r]` on. Both are
  // counted from its own first other.
  const int thread = threadIdx.x, across = strips.own_is_row ? lanes.other : lanes.own;
  const bool idle = thread >= lanes.own * lanes.other;
  const int outer = idle ? 0 : thread / across, inner = thread % across;
  const int my_own = strips.own_is_row ? outer : inner,
            my_other = strips.own_is_row ? inner : outer;
  int firsts[kOwn];
  uint32_t counts[kOwn];
  Array<Real, kFeatures> own[kOwn];
  staged.points.stage(args.dtype, args.own, args.features, base[PointProblem::kOwn], first_own,
                      length > 0 ? lanes.own * kOwn : 0);
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    const int at = my_own + r * lanes.own;
    const int before = count_below(begin, first_own + at + (strips.own_is_row ? 1 : 0), length);
    const int low = condensed && strips.own_is_row ? before : 0;
    const int high = condensed && !strips.own_is_row ? before : length;
    firsts[r] = low - my_other;
    counts[r] = idle || at >= owns ? 0 : high - low;
    own[r] = staged.points[at];
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) staged.totals[r][f][thread] = 0;
  }

  bool failed = false;
#pragma unroll 1
  for (int64_t summed = first_summed; summed < summed_end && length > 0; ++summed) {
    const auto offsets = args_in_loop(args).offsets(base, summed);
    PairWalk<kOwn> to_grad(args.grad_layout, strips, offsets[PointProblem::kGrad],
                           first_own + my_own, begin + my_other);
    PairWalk<kOwn> to_distance(args.saved_layout, strips, offsets[PointProblem::kSaved],
                               first_own + my_own, begin + my_other);
    RawValues<Real, kBatch * kOwn> next_grads, next_distances;
    const auto fetch = [&](int first) {
      const auto along = [&](PairWalk<kOwn>& way) {
        return [&](auto* source, auto read) {
#pragma unroll
          for (int b = 0; b < kBatch; ++b, way.walk.advance()) {
#pragma unroll
            for (int r = 0; r < kOwn; ++r) {
              read(b * kOwn + r, source + way.walk.offset + way.starts[r],
                   static_cast<uint32_t>(first + b * lanes.other - firsts[r]) < counts[r]);
            }
          }
        };
      };
      next_grads.load(args.grad, args.dtype, along(to_grad));
      if (kReadsDistances) next_distances.load(args.distance, DType::kFloat32, along(to_distance));
    };
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < length; first += strips.chunk) {
      const int count = std::min(length - first, strips.chunk);
      const PointArgs& fresh = args_in_loop(args);
      staged.points.stage(fresh.dtype, fresh.other, fresh.features, offsets[PointProblem::kOther],
                          begin + first, std::min(count + kBatch * lanes.other, strips.chunk));
      Array<Real, kFeatures> sums[kOwn] = {};
#pragma unroll 1
      for (int at = 0; at < count; at += kBatch * lanes.other) {
        const auto grads = next_grads.widened(args.dtype);
        const auto distances = next_distances.widened(DType::kFloat32);
        fetch(first + at + kBatch * lanes.other);
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          limit_scheduling();
          const auto other = staged.points[at + b * lanes.other + my_other];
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
              weights = op.weigh({grads[b * kOwn + r], distances[b * kOwn + r]}, failed);
            }
#pragma unroll
            for (int f = 0; f < kFeatures; ++f)
              sums[r][f] = op.pull(sums[r][f], weights, delta[f], 0);
          }
        }
      }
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

  if constexpr (Op::kMayFail) {
#pragma unroll 1
    for (int r = 0; r < kOwn && failed; ++r) {
      const int64_t point = first_own + my_own + r * lanes.own;
      const int64_t stop = idle || point >= args.own.count   ? begin
                           : condensed && !strips.own_is_row ? std::min(end, point)
                                                             : end;
      const int64_t start = condensed && strips.own_is_row ? std::max(begin, point + 1) : begin;
      // It must take the same others as above, because the other threads keep their sums.
      const int64_t skipped = round_up(std::max<int64_t>(start - begin - my_other, 0), lanes.other);
#pragma unroll 1
      for (int64_t summed = first_summed; summed < summed_end; ++summed) {
        const auto sums =
            careful_gradient<kFeatures>(op.wide_range(), args, args.offsets(base, summed), point,
                                        begin + my_other + skipped, stop, lanes.other);
#pragma unroll
        for (int f = 0; f < kFeatures; ++f) {
          Real& total = staged.totals[r][f][thread];
          total = (summed == first_summed ? 0 : total) + sums[f];
        }
      }
    }
  }

  __syncthreads();
  const int64_t offset = (int64_t{summed_split} * strips.splits + split) * args.sink.split_stride +
                         (entry * args.own.count + first_own) * args.features;
  const int feature = thread % kFeatures, stride = strips.own_is_row ? 1 : lanes.own;
#pragma unroll 1
  for (int at = thread / kFeatures; at < owns && feature < args.features;
       at += kThreads / kFeatures) {
    const Real* totals = staged.totals[at / lanes.own][feature] +
                         at % lanes.own * (strips.own_is_row ? lanes.other : 1);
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
  const Strip strip = Strip::of(problem.features, real_bytes);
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
      with_strip_features(strip, [&]<int kFeatures>() {
        launch<point_strips_kernel<Op, kFeatures>>(
            queue, {count_of(problem.kept) * splits * down, kThreads}, op, strips, args);
      });
    });
    args.sink.data = static_cast<char*>(sink.data) + splits * sink.split_stride * real_bytes;
  }
}

}  // namespace hipgrad::hip::distance
