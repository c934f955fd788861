// Adds up [splits][count] partial sums in a fixed order, for one or two results at once. The
// partial sums are in the L2 cache, so the kernel is bound by latency.
//
// With few splits of many results, a thread adds up all splits of a few results. Otherwise a
// block's threads form rows: adjacent threads of a row take adjacent results, and the rows divide
// the splits among them, which hides the latency.
#include "hip/common/element.h"
#include "hip/common/integer.h"
#include "hip/common/reduce.h"
#include "hip/common/sum_partials.h"

namespace hipgrad::hip {
namespace {

constexpr int kThreads = 256;
constexpr int kOddCount = 4;  // the results of a thread, if they are no aligned vector
constexpr int kBatch = 8;     // loads that a thread of a row has in flight

struct Job {
  enum class Way : uint8_t { kVectors, kElements, kRows };

  Partials partials;
  Way way;
  int columns;  // the threads of a row
  int64_t blocks;
};

template <class Real>
HIPGRAD_DEVICE void sum_in_rows(const Partials& partials, int columns, uint32_t block) {
  const int rows = kThreads / columns;
  const int thread = threadIdx.x;
  const int64_t index = int64_t{block} * columns + thread % columns;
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

template <class Real>
HIPGRAD_DEVICE void sum_vectors(const Partials& partials, uint32_t block) {
  constexpr int kWidth = kVectorWidth<Real>;
  const int64_t index = Block{block}.thread() * kWidth;
  if (index >= partials.count) return;
  const Real* data = static_cast<const Real*>(partials.data) + index;
  Array<Real, kWidth> sums{};
#pragma unroll 4
  for (int split = 0; split < static_cast<int>(partials.splits); ++split, data += partials.count)
    sums = Plus{}(sums, Vector<Real, kWidth>::load(data).values());
  with_stored<Real>(partials.dtype, [&]<class T>(Tag<T>) {
    Vector<T, kWidth>::of(sums).store(static_cast<T*>(partials.result) + index);
  });
}

template <class Real>
HIPGRAD_DEVICE void sum_elements(const Partials& partials, uint32_t block) {
  const int64_t first = int64_t{block} * kOddCount * kThreads + threadIdx.x;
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

template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
sum_partials_kernel(Slice<kThreads> slice, Job first, Job second) {
  const uint32_t number = slice.wait_for_previous_kernel().index;
  const auto run = [](const Job& job, uint32_t block) {
    if (job.way == Job::Way::kVectors) return sum_vectors<Real>(job.partials, block);
    if (job.way == Job::Way::kElements) return sum_elements<Real>(job.partials, block);
    sum_in_rows<Real>(job.partials, job.columns, block);
  };
  number < first.blocks ? run(first, number)
                        : run(second, number - static_cast<uint32_t>(first.blocks));
}

Job job_of(const Partials& partials, const Limits& limits) {
  const int width = kVectorBytes / size_of(partials.real);
  if (partials.splits <= most_wide_splits(partials.count / width / kThreads, limits) &&
      partials.count % width == 0 && partials.real == real_of(partials.dtype) &&
      is_aligned(partials.data, kVectorBytes) &&
      is_aligned(partials.result, width * size_of(partials.dtype))) {
    return {partials, Job::Way::kVectors, 0, ceil_div(partials.count / width, kThreads)};
  }
  if (const int64_t blocks = ceil_div(partials.count, kOddCount * kThreads);
      blocks >= limits.compute_units && partials.splits <= most_wide_splits(blocks, limits)) {
    return {partials, Job::Way::kElements, 0, blocks};
  }
  // With fewer adjacent threads, part of each 32-byte sector would be wasted.
  // That matters less than occupancy, if there are few results.
  constexpr int kSector = 8;
  const int64_t spread = ceil_div(4 * partials.count, limits.compute_units);
  const int rows = power_of_two_for(ceil_div(partials.splits, kBatch),
                                    kThreads / power_of_two_for(spread, kSector));
  return {partials, Job::Way::kRows, kThreads / rows, ceil_div(partials.count, kThreads / rows)};
}

void launch_jobs(const Job& first, const Job& second, const Queue& queue) {
  with_real(first.partials.real, [&]<class Real>(Tag<Real>) {
    launch<sum_partials_kernel<Real>>(queue, {first.blocks + second.blocks, kThreads}, first,
                                      second);
  });
}

}  // namespace

void sum_partials(const Partials& partials, const Queue& queue) {
  launch_jobs(job_of(partials, queue.limits), {}, queue);
}

void sum_partials(const Partials& first, const Partials& second, const Queue& queue) {
  launch_jobs(job_of(first, queue.limits), job_of(second, queue.limits), queue);
}

}  // namespace hipgrad::hip
