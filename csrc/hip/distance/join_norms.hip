// Combines the partial distances from splits of the features: the p-norm of a vector is the p-norm
// of its pieces' p-norms. A few lanes share a pair. The partial distances are in the L2 cache, so
// the kernel is bound by latency.
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
join_norms_kernel(Slice<kThreads> slice, Sink partials, Sink sink, int64_t splits, int lanes,
                  Real p) {
  const Block block = slice.wait_for_previous_kernel();
  const int64_t pair = int64_t{block.index} * (kThreads / lanes) + threadIdx.x / lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const bool exists = pair < partials.split_stride;
  const Real distance = rescaled_norm(lane, exists ? splits : 0, lanes, p, [&](int64_t split) {
    return static_cast<const Real*>(partials.data)[split * partials.split_stride + pair];
  });
  if (exists && lane == 0) store(sink, pair, distance);
}

}  // namespace

void launch_join_norms(const PairProblem& problem, const PairPlan& plan, const Sink& partials,
                       const Queue& queue) {
  constexpr int kSplitsPerLane = 8;
  const int lanes = power_of_two_for(plan.splits / kSplitsPerLane, queue.limits.wave_size);
  const Sink sink{problem.result, problem.result_dtype, problem.unrounded, 0};
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<join_norms_kernel<Real>>(
        queue, {ceil_div(partials.split_stride * lanes, kThreads), kThreads}, partials, sink,
        plan.splits, lanes, exponent_of<Real>(problem.metric));
  });
}

}  // namespace hipgrad::hip::distance
