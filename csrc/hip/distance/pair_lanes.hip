// Computes a value for each pair, when a tile would be mostly padding: a few points against many,
// or many small batch entries.
//
// A group of lanes takes one pair and one split of its features, straight from global memory. Such
// problems have little reuse to exploit, so the kernel is bound by memory.
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Grouping {
  int lanes;
  int64_t groups;  // pairs of all batch entries, times the splits
  Divider by_count, by_pairs, by_columns;
};

template <class Op>
HIPGRAD_KERNEL(kThreads, 4)
pair_lanes_kernel(Slice<kThreads> slice, Op op, Grouping grouping, PairArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr int kBatch = Op::kCostly ? 2 : 8;  // terms whose loads are in flight together

  // Groups past the end repeat the last group's work, since the whole wave has to reach the
  // shuffles.
  const int lane = threadIdx.x & (grouping.lanes - 1);
  const int64_t group =
      int64_t{block.index} * (kThreads / grouping.lanes) + threadIdx.x / grouping.lanes;
  const Divider::Result position =
      grouping.by_count(group < grouping.groups ? group : grouping.groups - 1);
  const int64_t split = position.quotient, index = position.remainder;
  const auto [entry, pair] = grouping.by_pairs(index);
  Position at;
  if (args.layout.condensed) {
    at = triangle_position(pair, args.columns.count - 1);
    ++at.column;
  } else {
    const auto [row, column] = grouping.by_columns(pair);
    at = {row, column};
  }
  const auto base = args.batch(entry);
  const int64_t row = base[0] + at.row * args.rows.row_stride;
  const int64_t column = base[1] + at.column * args.columns.row_stride;
  const int64_t begin = split * args.features_per_split, end = args.split_end(begin);

  const auto sweep = [&]<class Combine>(Combine combine, auto add) {
    Real total = 0;
    Real recent = 0;
    int64_t a = row + (begin + lane) * args.rows.feature_stride;
    int64_t b = column + (begin + lane) * args.columns.feature_stride;
#pragma unroll 1
    for (int64_t k = begin + lane; k < end; k += kBatch * grouping.lanes) {
      const int left = count_below(k, end, kBatch * kMaxWave);
      Real delta[kBatch], motion[kBatch] = {};
      with_stored<Real>(args.dtype, [&]<class T>(Tag<T>) {
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          const auto at_or_zero = [&](const void* data, int64_t offset) {
            return widen(step * grouping.lanes < left ? static_cast<const T*>(data)[offset] : T{});
          };
          delta[step] = at_or_zero(args.rows.data, a) - at_or_zero(args.columns.data, b);
#pragma unroll
          for (int plane = 1; plane < Op::kPlanes; ++plane) {
            motion[step] =
                (plane == 1 ? 1 : motion[step]) *
                (at_or_zero(args.rows.plane(plane), a) - at_or_zero(args.columns.plane(plane), b));
          }
          a += grouping.lanes * args.rows.feature_stride;
          b += grouping.lanes * args.columns.feature_stride;
        }
      });
#pragma unroll
      for (int step = 0; step < kBatch; ++step)
        recent = add(op.norm, 0, recent, delta[step], motion[step]);
      if (std::is_same_v<Combine, Plus>) fold(total, recent);
    }
    return Array<Real, 1>{reduce_lanes(combine(total, recent), grouping.lanes, combine)};
  };
  const auto result = op.template run<1>(sweep, [&](int) { return args.saved<Real>(index); });

  if (lane == 0 && group < grouping.groups) {
    store(
        args.sink, group,
        result.out_of_range ? args.recompute(row, column, begin, end, op.norm.p) : result.value[0]);
  }
}

}  // namespace

void launch_pair_lanes(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                       const Queue& queue) {
  const PairArgs args = PairArgs::of(problem, plan, sink, queue.limits);
  const int64_t count = count_of(problem.batch) * args.pairs;
  const int64_t groups = count * plan.splits;
  const Grouping grouping{plan.lanes, groups, Divider(count, groups, queue.limits),
                          Divider(args.pairs, count, queue.limits),
                          Divider(problem.columns.count, args.pairs, queue.limits)};
  with_pair_op(problem, [&]<class Op>(Op op) {
    launch<pair_lanes_kernel<Op>>(queue, {ceil_div(groups * plan.lanes, kThreads), kThreads}, op,
                                  grouping, args);
  });
}

}  // namespace hipgrad::hip::distance
