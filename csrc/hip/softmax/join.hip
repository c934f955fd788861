// Joins the summaries of each row's parts, and writes the result over the first, or finishes a loss
// with it. A few lanes take a row. The summaries are in the L2 cache, so it is bound by latency.
#include "hip/softmax/args.h"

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
      batch = args.op(batch, part < parts ? args.summary(row, row, part) : Op::nothing());
    }
    total = args.op(total, batch);
  }
  total = reduce_lanes(total, lanes, args.op);
  const bool owns = lane == 0 && parts > 0;
  if constexpr (Op::kWritesResult) {
    if (owns) args.summary(row, row) = total;
  } else {
    args.add_up(owns ? args.op.finish(total, row) : typename Args<Op>::Sums{}, block);
  }
}

}  // namespace

void launch_join(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  Problem unrounded = problem;  // Types that compute alike have the same summary.
  unrounded.input_dtype = unrounded.result_dtype = real_of(problem.input_dtype);
  unrounded.masked = false;
  const int lanes = join_lanes(plan, queue.limits);
  const Grid grid{ceil_div(plan.rows * lanes, kThreads), kThreads};
  with_op(unrounded, [&]<class Op>(Op op) {
    if constexpr (sizeof(typename Op::Input) > 2 && sizeof(typename Op::Result) > 2 &&
                  !Op::kMayBeCausal) {
      launch<softmax_join_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass), lanes);
    }
  });
}

}  // namespace hipgrad::hip::softmax
