// The join step of the online softmax, for rows that are split over blocks. A few lanes join the
// summaries of one row's parts. The joined summary replaces that of the first part, or in a loss's
// forward it gives the row's loss. The summaries are in the L2 cache, so the kernel is bound by
// latency.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

// A lane has this many loads in flight. Joining such a batch before it meets the running total also
// reduces the rounding error of long sums.
constexpr int kBatch = 16;

template <class Op>
HIPGRAD_KERNEL(kThreads, 1)
softmax_join_kernel(Slice<kThreads> slice, Args<Op> args, int lanes, uint32_t summaries) {
  const Block block = slice.wait_for_previous_kernel();
  // Adjacent lanes take adjacent rows, so that their loads coalesce.
  const int across = kWave / lanes;
  const int64_t row = block.thread() / kWave * across + threadIdx.x % across;
  const uint32_t lane = threadIdx.x % kWave / across, parts = row < args.rows ? summaries : 0;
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
  total = reduce_lanes(total, kWave, args.op, across);
  const bool owns = lane == 0 && parts > 0;
  if constexpr (Op::kWritesResult) {
    if (owns) args.summary(row, row) = total;
  } else {
    args.add_up(
        owns ? args.op.finish(total, {row, args.op.target_of(row)}) : typename Args<Op>::Sums{},
        block);
  }
}

}  // namespace

void launch_join(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  // The summary depends only on the arithmetic type, so half types use the float32 kernel.
  Problem unrounded = problem;
  unrounded.input_dtype = unrounded.result_dtype = real_of(problem.input_dtype);
  unrounded.masked = false;
  const int lanes = plan.join_lanes;
  const Grid grid{ceil_div(plan.rows * lanes, kThreads), kThreads};
  with_op(unrounded, [&]<class Op>(Op op) {
    if constexpr (sizeof(typename Op::Input) > 2 && sizeof(typename Op::Result) > 2 &&
                  !Op::kMayBeCausal) {
      launch<softmax_join_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass), lanes,
                                      plan.parts * plan.fold);
    }
  });
}

}  // namespace hipgrad::hip::softmax
