// What the GPU entries of all operators on points share.
#pragma once

#include "common/gpu.h"
#include "hip/distance/distance.h"

namespace hipgrad::distance {

inline hip::distance::Points points_of(const at::Tensor& x) {
  return {x.const_data_ptr(), nullptr, x.size(-2), x.stride(-2), x.stride(-1)};
}

inline void* mutable_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

}  // namespace hipgrad::distance
