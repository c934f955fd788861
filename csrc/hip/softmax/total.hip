// Adds up the waves' partial sums of a loss, in one launch or two, and writes the sum or the mean.
// A block's threads stride over the partial sums, and then reduce through shuffles and shared
// memory. The partial sums are few and in the L2 cache, so the kernel is bound by latency.
#include "hip/common/reduce.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {
namespace {

constexpr int kTotalThreads = 1024;

// Each block writes its sums to `coarser`. If `coarser` is null, there is a single block, and it
// writes the loss.
template <class Real>
HIPGRAD_KERNEL(kTotalThreads, 1)
loss_total_kernel(Slice<kTotalThreads> slice, const Real* partial_sums, int64_t count,
                  Array<Real, 2>* coarser, Loss loss) {
  const Block block = slice.wait_for_previous_kernel();
  using Sums = Array<Real, 2>;
  using Loaded = Vector<Real, 2>;
  constexpr int kBatch = 64 / sizeof(Real);  // loads in flight
  const int64_t first = int64_t{block.index} * kTotalSpan;
  const int length = count_below(first, count, coarser != nullptr ? kTotalSpan : INT32_MAX);
  const Real* const source = partial_sums + 2 * first;
  Sums sums{};
#pragma unroll 1
  for (int index = threadIdx.x; index < length; index += kBatch * kTotalThreads) {
    Loaded batch[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (index + b * kTotalThreads < length)
        batch[b] = Loaded::load(source + 2 * (index + b * kTotalThreads));
    }
#pragma unroll
    for (const Loaded& each : batch) sums = Plus{}(sums, each.values());
  }

  auto& of_waves = shared<Array<Sums, kTotalThreads / kMinWave>>();
  sums = reduce_lanes(sums, kWave, Plus{});
  if (threadIdx.x % kWave == 0) of_waves[threadIdx.x / kWave] = sums;
  block_sync();
  if (threadIdx.x >= kWave) return;
  sums = reduce_lanes(threadIdx.x < kTotalThreads / kWave ? of_waves[threadIdx.x] : Sums{}, kWave,
                      Plus{});
  if (threadIdx.x != 0) return;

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
    const auto* sums = static_cast<const Real*>(partial_sums);
    int64_t count = plan.partial_sums;
    if (count > kTotalSpan) {
      Sums* coarser = static_cast<Sums*>(partial_sums) + count;
      const int64_t blocks = ceil_div(count, kTotalSpan);
      launch<loss_total_kernel<Real>>(queue, {blocks, kTotalThreads}, sums, count, coarser,
                                      *problem.loss);
      sums += 2 * count;
      count = blocks;
    }
    launch<loss_total_kernel<Real>>(queue, {1, kTotalThreads}, sums, count,
                                    static_cast<Sums*>(nullptr), *problem.loss);
  });
}

}  // namespace hipgrad::hip::softmax
