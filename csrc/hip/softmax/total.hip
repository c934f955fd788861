// Adds up the waves' partial sums of a loss, in one launch or two, and writes the sum or the mean.
// A block's threads stride over the partial sums, and then reduce through shuffles and shared
// memory. The partial sums are few and in the L2 cache, so the kernel is bound by latency.
#include "hip/common/reduce.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {
namespace {

// Each block writes its sums to `coarser`. If `coarser` is null, there is a single block, and it
// writes the loss.
template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
loss_total_kernel(Slice<kThreads> slice, const Array<Real, 2>* partial_sums, int64_t count,
                  Array<Real, 2>* coarser, Loss loss) {
  const Block block = slice.wait_for_previous_kernel();
  using Sums = Array<Real, 2>;
  const int64_t first = int64_t{block.index} * kTotalSpan;
  const int64_t end = coarser != nullptr ? first + count_below(first, count, kTotalSpan) : count;
  Sums sums{};
#pragma unroll 16
  for (int64_t index = first + threadIdx.x; index < end; index += kThreads) {
    sums = Plus{}(sums, partial_sums[index]);
  }

  auto& of_waves = shared<Array<Sums, kThreads / kMinWave>>();
  sums = reduce_lanes(sums, kWave, Plus{});
  if (threadIdx.x % kWave == 0) of_waves[threadIdx.x / kWave] = sums;
  block_sync();
  if (threadIdx.x != 0) return;
  for (int wave = 1; wave < kThreads / kWave; ++wave) sums = Plus{}(sums, of_waves[wave]);

  if (coarser != nullptr) {
    coarser[block.index] = sums;
    return;
  }
  if (loss.total != nullptr) *static_cast<Real*>(loss.total) = sums[1];
  // As in torch, a mean without weight is 0 / 0, whatever the smoothing adds.
  const Real mean = (sums[1] == 0 ? 0 : sums[0]) / sums[1];
  store_as(loss.value, loss.value_dtype, 0, loss.total != nullptr ? mean : sums[0]);
}

}  // namespace

void launch_total(const Problem& problem, const Plan& plan, void* partial_sums,
                  const Queue& queue) {
  with_real(problem.input_dtype, [&]<class Real>(Tag<Real>) {
    using Sums = Array<Real, 2>;
    const auto* sums = static_cast<const Sums*>(partial_sums);
    int64_t count = plan.partial_sums;
    if (count > kTotalSpan) {
      Sums* coarser = static_cast<Sums*>(partial_sums) + count;
      const int64_t blocks = ceil_div(count, kTotalSpan);
      launch<loss_total_kernel<Real>>(queue, {blocks, kThreads}, sums, count, coarser,
                                      *problem.loss);
      sums = coarser;
      count = blocks;
    }
    launch<loss_total_kernel<Real>>(queue, {1, kThreads}, sums, count, static_cast<Sums*>(nullptr),
                                    *problem.loss);
  });
}

}  // namespace hipgrad::hip::softmax
