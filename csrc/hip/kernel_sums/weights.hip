// Turns a chunk of squared distances into weights in place, so that a matrix product can multiply
// them by many columns of values. A thread takes a few pairs, at a stride of the block size. The
// kernel is bound by memory bandwidth.
#include "hip/common/indexer.h"
#include "hip/kernel_sums/evaluate.h"

namespace hipgrad::hip::kernel_sums {
namespace {

constexpr int kBlock = 256, kEach = 4;

template <class Real>
HIPGRAD_KERNEL(kBlock, 4)
pair_weights_kernel(Slice<kBlock> slice, Evaluator<Real> evaluate, int64_t count,
                    Divider by_columns, Divider by_rows, int64_t self_offset, Real* chunk,
                    Real* grad) {
  const Block block = slice.wait_for_previous_kernel();
  const int64_t first = int64_t{block.index} * kBlock * kEach + threadIdx.x;
  Array<Real, kEach> squares, grads{};
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int64_t index = std::min(first + e * kBlock, count - 1);
    squares[e] = chunk[index];
    if (grad != nullptr) grads[e] = grad[index];
  }
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    const int64_t index = first + e * kBlock;
    if (index >= count) continue;
    const Divider::Result place = by_columns(index);
    const auto [entry, row] = by_rows(place.quotient);
    const bool is_self = row + self_offset == place.remainder;
    const Terms<Real> terms = evaluate.for_entry(entry)(Array<Real, 1>{squares[e]})[0];
    const Real power = fast_exp2(terms.exponent * kLog2e<Real>);
    chunk[index] = is_self ? 0 : terms.factor * power;
    if (grad != nullptr) grad[index] = is_self ? 0 : grads[e] * terms.slope * power;
  }
}

}  // namespace

void run(const WeightsProblem& problem, const WeightsPlan& /*plan*/, void* /*workspace*/,
         const Queue& queue) {
  const int64_t count = problem.entries * problem.rows * problem.columns;
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<pair_weights_kernel<Real>>(
        queue, {ceil_div(count, kBlock * kEach), kBlock}, Evaluator<Real>(problem.kernel), count,
        Divider(problem.columns, count, queue.limits), Divider(problem.rows, count, queue.limits),
        offset_or_none(problem.self_offset), static_cast<Real*>(problem.chunk),
        static_cast<Real*>(problem.grad));
  });
}

}  // namespace hipgrad::hip::kernel_sums
