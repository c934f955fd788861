// The second kernel of every sum that was split over blocks. Plain C++.
#pragma once

#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip {

struct Partials {
  const void* data;  // [splits][count]
  int64_t splits, count;
  void* result;  // [count]
  DType dtype;
  DType real = real_of(dtype);  // the type of the partial sums
};

// The most splits for which a thread should add up a whole vector of results by itself, if that
// gives a grid of `blocks` blocks.
int most_wide_splits(int64_t blocks, const Limits& limits);

void sum_partials(const Partials& partials, const Queue& queue);
// Both in one launch. Their partial sums must have the same type.
void sum_partials(const Partials& first, const Partials& second, const Queue& queue);

}  // namespace hipgrad::hip
