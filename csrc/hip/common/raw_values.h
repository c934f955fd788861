// Elements whose type is known only at run time, kept in registers without conversion. A kernel can
// start their loads long before it needs them, because no instruction depends on the loads until
// widened() is called.
#pragma once

#include "hip/common/element.h"

namespace hipgrad::hip {

// An element in a whole register. The bits of a 16-bit element are in the register's low half.
template <class T>
HIPGRAD_DEVICE RealOf<T> load_raw(const T* source) {
  if constexpr (sizeof(T) == 2) {
    return bit_cast<float>(load_zero_extended(&source->bits));
  } else {
    return *source;
  }
}

// Converts a result of load_raw() for an element of type T.
template <class T, class Real>
HIPGRAD_DEVICE Real widen_raw(Real bits) {
  if constexpr (sizeof(T) == 2) {
    return widen(T{static_cast<uint16_t>(bit_cast<uint32_t>(bits))});
  } else {
    return bits;
  }
}

// The same for elements of type `dtype`.
template <class Real, size_t kCount>
HIPGRAD_DEVICE Array<Real, kCount> widen_raw(Array<Real, kCount> values, DType dtype) {
  with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (Real& value : values.item) value = widen_raw<T>(value);
    }
  });
  return values;
}

template <class Real, int kCount>
class RawValues {
 public:
  // Calls `visit(first, read)` with `data` as a typed pointer. `read(index, source, present)` loads
  // one element, or sets it to zero if it is not present.
  template <class Visit>
  HIPGRAD_DEVICE void load(const void* data, DType dtype, Visit visit) {
    if (sizeof(Real) == 8 || dtype == DType::kFloat32) {
      visit(static_cast<const Real*>(data), [&](int index, const Real* source, bool present) {
        bits_[index] = present ? *source : 0;
      });
    } else if constexpr (sizeof(Real) == 4) {
      visit(static_cast<const Half*>(data), [&](int index, const Half* source, bool present) {
        bits_[index] = present ? load_raw(source) : 0;
      });
    }
  }

  // Loads the first `count` elements from `offset` on, `stride` apart, and leaves the other
  // elements unchanged. `most` is an upper bound on `count` for all threads of the block.
  HIPGRAD_DEVICE void load_strided(const void* data, DType dtype, int64_t offset, int64_t stride,
                                   int count, int most = kCount) {
    load(data, dtype, [&](auto* source, auto read) {
      // With the stride in bytes, each address takes a single addition.
      const auto* next = reinterpret_cast<const char*>(source + offset);
      const int64_t bytes = stride * sizeof(*source);
#pragma unroll
      for (int index = 0; index < kCount; ++index, next += bytes) {
        if (index % 8 == 0 && index >= most) break;
        if (index < count) read(index, reinterpret_cast<decltype(source)>(next), true);
      }
    });
  }

  HIPGRAD_DEVICE Array<Real, kCount> widened(DType dtype) const { return widen_raw(bits_, dtype); }

 private:
  Array<Real, kCount> bits_{};
};

}  // namespace hipgrad::hip
