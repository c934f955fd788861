// What the GPU entries of all operators on points share.
#pragma once

#include "common/gpu.h"
#include "hip/points/points.h"

namespace hipgrad {

inline hip::Points points_of(const at::Tensor& x) {
  return {x.const_data_ptr(), nullptr, x.size(-2), x.stride(-2), x.stride(-1)};
}

}  // namespace hipgrad
