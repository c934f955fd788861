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

void sum_partials(const Partials& partials, const Queue& queue);

}  // namespace hipgrad::hip
