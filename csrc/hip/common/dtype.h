// Element types, as host code names them. Plain C++.
#pragma once

#include <cstdint>

#include "hip/platform/runtime.h"

namespace hipgrad::hip {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The type that arithmetic on `dtype` is done in.
constexpr DType real_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

}  // namespace hipgrad::hip
