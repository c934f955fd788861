// Merges the partial online softmax sums of several splits, each of which has its own shift. A few
// lanes share a row. The kernel is bound by latency.
#include "hip/kernel_sums/evaluate.h"

namespace hipgrad::hip::kernel_sums {
namespace {

constexpr int kJoinThreads = 256;

template <class Real>
struct JoinArgs {
  int64_t splits, rows, rows_per_entry, entry_rows;
  int lanes_log2;
  bool continues;
  const Real *partial_shifts, *partial_sums;
  Array<Real, 2>* normalizers;
  Real* logs;
};

// Returns the logsumexp, log(sum / 4^shift). The clamp keeps the conversion from base 4 from
// rounding a finite bias to infinity.
template <class Real>
HIPGRAD_DEVICE Real logarithm(Real shift, Real sum) {
  Real level = -shift / kLog4e<Real>;
  if (fabs(shift) <= kLargest<Real> * kLog4e<Real>)
    level = fmin(fmax(level, -kLargest<Real>), kLargest<Real>);
  return sum == 0 ? -kInfinity<Real> : level + log(sum);
}

template <class Real>
HIPGRAD_KERNEL(kJoinThreads, 4)
join_shifted_kernel(Slice<kJoinThreads> slice, JoinArgs<Real> args) {
  const int64_t thread = slice.wait_for_previous_kernel().thread();
  const int lanes = 1 << args.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t row = std::min(thread >> args.lanes_log2, args.rows - 1);
  const int64_t at = row / args.rows_per_entry * args.entry_rows + row % args.rows_per_entry;
  const bool writes = lane == 0 && thread >> args.lanes_log2 < args.rows;
  const Real earlier = args.continues && writes ? args.normalizers[at][0] : kNoShift<Real>;

  Real shift = earlier;
#pragma unroll 4
  for (int64_t split = lane; split < args.splits; split += lanes)
    shift = fmin(shift, args.partial_shifts[split * args.rows + row]);
  shift = -reduce_lanes(-shift, lanes, Max{});
  Real sum =
      args.continues && writes ? args.normalizers[at][1] * power_of_four(shift - earlier) : 0;
#pragma unroll 4
  for (int64_t split = lane; split < args.splits; split += lanes)
    sum += args.partial_sums[split * args.rows + row] *
           power_of_four(shift - args.partial_shifts[split * args.rows + row]);
  sum = reduce_lanes(sum, lanes, Plus{});
  if (!writes) return;
  args.normalizers[at] = {shift, sum};
  if (args.logs != nullptr) args.logs[at] = logarithm(shift, sum);
}

}  // namespace

void launch_join(const Problem& problem, const Outputs& partial, int64_t splits,
                 const Queue& queue) {
  const int64_t rows = problem.entries * problem.own.count;
  const int lanes = power_of_two_for(ceil_div(splits, 8), kMinWave);
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<join_shifted_kernel<Real>>(
        queue, {ceil_div(rows * lanes, kJoinThreads), kJoinThreads},
        JoinArgs<Real>{
            splits, rows, problem.own.count, problem.entry_rows, log2_of(lanes), problem.continues,
            static_cast<const Real*>(partial.shifts), static_cast<const Real*>(partial.sums),
            static_cast<Array<Real, 2>*>(problem.normalizers), static_cast<Real*>(problem.logs)});
  });
}

}  // namespace hipgrad::hip::kernel_sums
