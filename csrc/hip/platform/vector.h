// Adjacent elements that are loaded and stored by one instruction.
#pragma once

#include "hip/platform/array.h"
#include "hip/platform/half.h"

namespace hipgrad::hip {

// How many T fill the widest vector.
template <class T>
inline constexpr int kVectorWidth = kVectorBytes / sizeof(T);

// The low bits of an address, counted in elements.
template <class T>
HIPGRAD_DEVICE uint32_t address_in(const T* pointer) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(pointer) / sizeof(T));
}

// 16-bit elements stay packed two to a register, and are widened only when they are accessed.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize < kVectorBytes ? sizeof(T) * kSize : kVectorBytes) Vector {
  using Real = RealOf<T>;
  using Values = Array<Real, kSize>;
  static constexpr bool kPaired = sizeof(T) == 2 && kSize > 1;
  static constexpr int kWords = kPaired ? kSize / 2 : kSize;

  std::conditional_t<kPaired, uint32_t, T> word[kWords];

  static HIPGRAD_DEVICE Vector load(const T* source) {
    return *reinterpret_cast<const Vector*>(source);
  }

  // Reads elements one by one, so they need no alignment. It calls `next()` for each address.
  template <class Next>
  static HIPGRAD_DEVICE Vector gather(Next next) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kPaired) {
        const uint32_t low = next()->bits;
        vector.word[w] = low | uint32_t{next()->bits} << 16;
      } else {
        vector.word[w] = *next();
      }
    }
    return vector;
  }

  static HIPGRAD_DEVICE Vector gather(const T* source, int64_t stride) {
    return gather([&] { return (source += stride) - stride; });
  }

  HIPGRAD_DEVICE void store(T* target) const { *reinterpret_cast<Vector*>(target) = *this; }

  // Like store(), for a target in global memory. It is sure to take a single instruction.
  HIPGRAD_DEVICE void store_global(T* target) const {
    if constexpr (sizeof(Vector) == 8 || sizeof(Vector) == 16) {
      store_words(target, bit_cast<Array<uint32_t, sizeof(Vector) / 4>>(*this).item);
    } else {
      store(target);
    }
  }

  static HIPGRAD_DEVICE Vector of(const Values& values) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kPaired) {
        vector.word[w] = narrow_pair<T>(values[2 * w], values[2 * w + 1]);
      } else {
        vector.word[w] = narrow<T>(values[w]);
      }
    }
    return vector;
  }

  HIPGRAD_DEVICE Real operator[](int index) const {
    if constexpr (!kPaired) {
      return widen(word[index]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(index % 2 ? word[index / 2] & 0xffff0000U : word[index / 2] << 16);
    } else {
      return widen(T{static_cast<uint16_t>(word[index / 2] >> (index % 2 * 16))});
    }
  }

  HIPGRAD_DEVICE Values values() const {
    Values all;
#pragma unroll
    for (int index = 0; index < kSize; ++index) all[index] = (*this)[index];
    return all;
  }
};

template <class T, class S, int kWidth>
HIPGRAD_DEVICE Vector<T, kWidth> converted(const Vector<S, kWidth>& vector) {
  if constexpr (std::is_same_v<S, T>) {
    return vector;
  } else {
    typename Vector<T, kWidth>::Values values;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[e] = static_cast<RealOf<T>>(vector[e]);
    return Vector<T, kWidth>::of(values);
  }
}

}  // namespace hipgrad::hip
