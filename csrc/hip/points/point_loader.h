// Loads the coordinates of one point with few features into a thread's registers.
#pragma once

#include <bit>

#include "hip/common/raw_values.h"

namespace hipgrad::hip {

// No instruction depends on the loads of single elements until point() is called, so a kernel can
// start them long before it needs them.
template <class Real, int kFeatures>
class PointLoader {
 public:
  // Loads the first `present` features, which are `stride` apart. The others become zeros.
  template <class T>
  HIPGRAD_DEVICE void issue(const T* first, int64_t stride, int present) {
    constexpr int kWidth = std::min(+kVectorWidth<T>, +kFeatures);
    if constexpr (kWidth >= 4 && std::has_single_bit(0U + kWidth) && kFeatures % kWidth == 0) {
      if (stride == 1 && present >= kFeatures && address_in(first) % kWidth == 0)
        return load_vectors<kWidth>(first);
    }
    // With the stride in bytes, each address takes a single addition.
    const auto* next = reinterpret_cast<const char*>(first);
#pragma unroll
    for (int f = 0; f < kFeatures; ++f, next += stride * sizeof(T)) {
      raw_[f] = 0;
      if (f < present) raw_[f] = load_raw(reinterpret_cast<const T*>(next));
    }
  }

  // The same for a type that is known only at run time. `offset` counts elements.
  HIPGRAD_DEVICE void issue(const void* data, DType dtype, int64_t offset, int64_t stride,
                            int present) {
    if constexpr (sizeof(Real) == 4) {
      if (dtype != DType::kFloat32)
        return issue(static_cast<const Half*>(data) + offset, stride, present);
    }
    issue(static_cast<const Real*>(data) + offset, stride, present);
  }

  // `dtype` is the type of the loaded elements. The default suits elements of type Real.
  HIPGRAD_DEVICE Array<Real, kFeatures> point(DType dtype = DType::kFloat32) const {
    return widen_raw(raw_, dtype);
  }

 private:
  template <int kWidth, class T>
  HIPGRAD_DEVICE void load_vectors(const T* first) {
#pragma unroll
    for (int f = 0; f < kFeatures; f += kWidth) {
      const auto vector = Vector<T, kWidth>::load(first + f);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if constexpr (sizeof(T) == 2) {
          raw_[f + e] = bit_cast<float>(vector.word[e / 2] >> e % 2 * 16);
        } else {
          raw_[f + e] = vector.word[e];
        }
      }
    }
  }

  Array<Real, kFeatures> raw_;
};

}  // namespace hipgrad::hip
