// Adds up [splits][count] partial sums in a fixed order. A block's threads form a few rows:
// adjacent threads of a row take adjacent results, and the rows divide the splits among them. The
// partial sums are in the L2 cache, so the kernel is bound by latency, which more rows help to
// hide.
#include "hip/common/element.h"
#include "hip/common/integer.h"
#include "hip/common/reduce.h"
#include "hip/common/sum_partials.h"

namespace hipgrad::hip {
namespace {

constexpr int kThreads = 256;
constexpr int kOddCount = 4;
constexpr int kBatch = 8;  // loads that a thread has in flight

template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
sum_partials_kernel(Slice<kThreads> slice, Partials partials, int columns) {
  const Block block = slice.wait_for_previous_kernel();
  const int rows = kThreads / columns;
  const int thread = threadIdx.x;
  const int64_t index = int64_t{block.index} * columns + thread % columns;
  const auto* data = static_cast<const Real*>(partials.data);
  const int64_t splits = partials.splits;

  Real total = 0;
  Real recent = 0;
  for (int64_t first = thread / columns; index < partials.count && first < splits;
       first += kBatch * rows) {
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int64_t split = first + step * rows;
      recent += split < splits ? data[split * partials.count + index] : 0;
    }
    fold(total, recent);
  }

  auto& sums = shared<Array<Real, kThreads>>();
  sums[thread] = total + recent;
  for (int active = kThreads / 2; active >= columns; active /= 2) {
    block_sync();
    if (thread < active) sums[thread] += sums[thread + active];
  }
  if (thread < columns && index < partials.count) {
    store_any(partials.result, partials.dtype, index, sums[thread]);
  }
}

// This kernel suits few splits of many results. A thread reads one vector of each split.
template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
sum_partials_wide_kernel(Slice<kThreads> slice, Partials partials) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kWidth = kVectorWidth<Real>;
  const int64_t index = block.thread() * kWidth;
  if (index >= partials.count) return;
  const Real* data = static_cast<const Real*>(partials.data) + index;
  const int64_t splits = partials.splits;
  Array<Real, kWidth> sums{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split, data += partials.count) {
    const auto terms = Vector<Real, kWidth>::load(data);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] += terms[e];
  }
  with_stored<Real>(partials.dtype, [&]<class T>(Tag<T>) {
    Vector<T, kWidth>::of(sums).store(static_cast<T*>(partials.result) + index);
  });
}

// The same for any count and alignment. A thread reads a few single elements of each split.
template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
sum_partials_odd_kernel(Slice<kThreads> slice, Partials partials) {
  const Block block = slice.wait_for_previous_kernel();
  const int64_t first = int64_t{block.index} * kOddCount * kThreads + threadIdx.x;
  const int left = count_below(first, partials.count, kOddCount * kThreads);
  const Real* data = static_cast<const Real*>(partials.data) + first;
  Array<Real, kOddCount> sums{};
#pragma unroll 4
  for (int split = 0; split < static_cast<int>(partials.splits); ++split, data += partials.count) {
#pragma unroll
    for (int e = 0; e < kOddCount; ++e) sums[e] += e * kThreads < left ? data[e * kThreads] : 0;
  }
#pragma unroll
  for (int e = 0; e < kOddCount; ++e) {
    if (e * kThreads < left)
      store_any(partials.result, partials.dtype, first + e * kThreads, sums[e]);
  }
}

}  // namespace

void sum_partials(const Partials& partials, const Queue& queue) {
  const int width = kVectorBytes / size_of(partials.real);
  if (partials.splits <= most_wide_splits(partials.count / width / kThreads, queue.limits) &&
      partials.count % width == 0 && partials.real == real_of(partials.dtype) &&
      is_aligned(partials.data, kVectorBytes) &&
      is_aligned(partials.result, width * size_of(partials.dtype))) {
    return with_real(partials.real, [&]<class Real>(Tag<Real>) {
      launch<sum_partials_wide_kernel<Real>>(
          queue, {ceil_div(partials.count / width, kThreads), kThreads}, partials);
    });
  }
  if (const int64_t blocks = ceil_div(partials.count, kOddCount * kThreads);
      blocks >= queue.limits.compute_units &&
      partials.splits <= most_wide_splits(blocks, queue.limits)) {
    return with_real(partials.real, [&]<class Real>(Tag<Real>) {
      launch<sum_partials_odd_kernel<Real>>(queue, {blocks, kThreads}, partials);
    });
  }
  // With fewer adjacent threads, part of each 32-byte sector would be wasted.
  // That matters less than occupancy, if there are few results.
  constexpr int kSector = 8;
  const int64_t spread = ceil_div(4 * partials.count, queue.limits.compute_units);
  const int rows = power_of_two_for(ceil_div(partials.splits, kBatch),
                                    kThreads / power_of_two_for(spread, kSector));
  const int columns = kThreads / rows;
  with_real(partials.real, [&]<class Real>(Tag<Real>) {
    launch<sum_partials_kernel<Real>>(queue, {ceil_div(partials.count, columns), kThreads},
                                      partials, columns);
  });
}

}  // namespace hipgrad::hip
