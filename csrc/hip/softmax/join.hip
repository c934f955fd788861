// Joins the summaries of each row's parts, and writes the result over the first. A few lanes take a
// row. The summaries are in the L2 cache, so it is bound by latency.
#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {
namespace {

// This many loads are in flight. Joining them with each other first also keeps long sums accurate.
constexpr int kBatch = 16;

template <class Op>
HIPGRAD_KERNEL(kThreads, 1)
softmax_join_kernel(Slice<kThreads> slice, Args<Op> args, int lanes) {
  const Block block = slice.wait_for_previous_kernel();
  const int64_t row = int64_t{block.index} * (kThreads / lanes) + threadIdx.x / lanes;
  const uint32_t lane = threadIdx.x % lanes, parts = row < args.rows ? args.parts : 0;
  auto total = Op::nothing();
  for (uint32_t first = lane; first < parts; first += kBatch * lanes) {
    auto batch = Op::nothing();
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint32_t part = first + b * lanes;
      batch = args.op(batch, part < parts ? args.summary(row, part) : Op::nothing());
    }
    total = args.op(total, batch);
  }
  total = reduce_lanes(total, lanes, args.op);
  if (lane == 0 && parts > 0) args.summary(row) = total;
}

}  // namespace

void launch_join(const Problem& problem, const Plan& plan, void* summaries, const Queue& queue) {
  Problem unrounded = problem;  // Types that compute alike have the same summary.
  unrounded.input_dtype = unrounded.result_dtype = real_of(problem.input_dtype);
  const int lanes = power_of_two_for(plan.parts, queue.limits.wave_size);
  const Grid grid{ceil_div(plan.rows * lanes, kThreads), kThreads};
  with_op(unrounded, [&]<class Op>(Op op) {
    if constexpr (sizeof(typename Op::Input) > 2 && sizeof(typename Op::Result) > 2) {
      const Args<Op> args(op, problem, plan, {Phase::kWhole, summaries}, grid.blocks);
      launch<softmax_join_kernel<Op>>(queue, grid, args, lanes);
    }
  });
}

}  // namespace hipgrad::hip::softmax
