// Conversions between float types, where the source and the target have the same innermost
// dimension, and it consists of aligned vectors.
//
// A thread loads a few vectors, converts them and stores them. The kernel is bound by memory
// bandwidth.
#include "hip/common/indexer.h"
#include "hip/reorder/convert.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

constexpr int kCount = 4;  // vectors that a thread has in flight

template <class From, class To>
HIPGRAD_KERNEL(kThreads, 4)
reorder_cast_kernel(Slice<kThreads> slice, const From* source, To* target, int64_t vectors,
                    Indexer<2> offsets, uint64_t dropped) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kWidth = std::min(kVectorWidth<From>, kVectorWidth<To>);
  const int64_t first = int64_t{block.index} * kCount * kThreads + threadIdx.x;
  const int left = count_below(first, vectors, kCount * kThreads);

  Vector<From, kWidth> loaded[kCount];
  To* targets[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const auto at = offsets(k * kThreads < left ? first + k * kThreads : 0);
    loaded[k] = Vector<From, kWidth>::load(source + at[kSource]);
    targets[k] = target + at[kTarget];
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
#pragma unroll
    for (auto& word : loaded[k].word) word = rounded_to_odd<To>(word, dropped);
    if (k * kThreads < left) converted<To>(loaded[k]).store(targets[k]);
  }
}

}  // namespace

void launch_cast(const Plan& plan, const Queue& queue) {
  const Problem& problem = plan.problem;
  const int width = cast_width(problem);
  Dims<2> dims = problem.dims;
  dims[0] = {dims[0].size / width, {width, width}};
  const int64_t vectors = count_of(dims);
  with_conversion(*problem.conversion, [&]<class From, class To>(Tag<From>, Tag<To>) {
    launch<reorder_cast_kernel<From, To>>(queue, {ceil_div(vectors, kCount * kThreads), kThreads},
                                          static_cast<const From*>(problem.source),
                                          static_cast<To*>(problem.target), vectors,
                                          Indexer<2>(dims, queue.limits), dropped_bits(problem));
  });
}

}  // namespace hipgrad::hip::reorder
