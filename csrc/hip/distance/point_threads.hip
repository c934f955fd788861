// Computes a value for each coordinate, when each point is in only a few pairs and a tile would be
// mostly padding. A thread takes one coordinate and loops over its point's pairs, reading from
// global memory. The kernel is bound by index arithmetic, which stays cheap because the pairs are
// few.
#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Coordinates {
  int64_t count;
  int summed_entries;
  Divider by_features, by_points;
};

template <class Op>
HIPGRAD_KERNEL(kThreads, 1)
point_threads_kernel(Slice<kThreads> slice, Op op, Coordinates coordinates, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  const int64_t index = block.thread();
  if (index >= coordinates.count) return;
  const Divider::Result position = coordinates.by_features(index);
  const auto [entry, own] = coordinates.by_points(position.quotient);
  const auto base = args.kept(entry);

  const auto coordinate = [&](const Points& points, int64_t offset, int64_t row) {
    offset += row * points.row_stride + position.remainder * points.feature_stride;
    return Array<Real, 2>{
        load_as<Real>(points.data, args.dtype, offset),
        Op::kPlanes == 2 ? load_as<Real>(points.direction, args.dtype, offset) : 0};
  };
  const auto a = coordinate(args.own, base[PointProblem::kOwn], own);

  Real sum = 0;
#pragma unroll 1
  for (int summed = 0; summed < coordinates.summed_entries; ++summed) {
    const auto offsets = args.offsets(base, summed);
#pragma unroll 1
    for (int other = 0; other < args.partners(own); ++other) {
      if (args.side == Side::kBoth && other == own) continue;
      const auto pair = args.pair<Real, Op::kPlanes == 2>(offsets, own, other);
      const auto b = coordinate(args.other, offsets[PointProblem::kOther], other);
      bool failed = false;
      const auto weights = op.weigh(pair, failed);
      sum = failed ? op.wide_range().add_gradient(sum, op.wide_range().weigh(pair, failed),
                                                  a[0] - b[0], 0)
                   : op.add_gradient(sum, weights, a[0] - b[0], a[1] - b[1]);
    }
  }
  store_as(args.sink.data, args.sink.dtype, index, sum);
}

}  // namespace

void launch_point_threads(const PointProblem& problem, const PointPlan& /*plan*/, const Sink& sink,
                          const Queue& queue) {
  const int64_t points = count_of(problem.kept) * problem.own.count;
  const int64_t count = points * problem.features;
  const Coordinates coordinates{count, static_cast<int>(count_of(problem.summed)),
                                Divider(problem.features, count, queue.limits),
                                Divider(problem.own.count, points, queue.limits)};
  with_point_op(problem, [&]<class Op>(Op op) {
    launch<point_threads_kernel<Op>>(queue, {ceil_div(count, kThreads), kThreads}, op, coordinates,
                                     PointArgs::of(problem, sink, queue.limits));
  });
}

}  // namespace hipgrad::hip::distance
