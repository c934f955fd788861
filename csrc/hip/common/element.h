// Dispatches from a run-time DType to its element type, on the host and in kernels.
#pragma once

#include <limits>
#include <type_traits>

#include "hip/common/dtype.h"
#include "hip/platform/vector.h"

namespace hipgrad::hip {

template <class Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
// The least normal number, and the largest finite number.
template <class Real>
inline constexpr Real kSmallest = std::numeric_limits<Real>::min();
template <class Real>
inline constexpr Real kLargest = std::numeric_limits<Real>::max();

// A kernel argument in both precisions: most cards are slow to convert from float64.
struct Number {
  float single;
  double exact;

  explicit(false) Number(double value = 0) : single(static_cast<float>(value)), exact(value) {}

  template <class Real>
  HIPGRAD_DEVICE Real as() const {
    if constexpr (std::is_same_v<Real, float>) return single;
    return static_cast<Real>(exact);
  }
};

template <class Real>
HIPGRAD_DEVICE bool is_finite(Real x) {
  return fabs(x) < kInfinity<Real>;
}

template <class Real>
HIPGRAD_DEVICE bool is_nan(Real x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

// The largest power of two that is at most a positive normal number.
HIPGRAD_DEVICE float power_of_two_below(float x) {
  return bit_cast<float>(bit_cast<uint32_t>(x) & 0x7f800000);
}

HIPGRAD_DEVICE double power_of_two_below(double x) {
  return bit_cast<double>(bit_cast<uint64_t>(x) & uint64_t{0x7ff} << 52);
}

// For a power of two from 2^-126 to 2^126.
HIPGRAD_DEVICE float inverse_of_power_of_two(float x) {
  return bit_cast<float>(0x7f000000 - bit_cast<uint32_t>(x));
}

// A type as a value, for generic lambdas: `[&]<class T>(Tag<T>) { ... }`.
template <class T>
struct Tag {};

// On the host: picks a kernel for each element type.
template <class F>
void with_element(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat16:
      return f(Tag<Half>{});
    case DType::kBFloat16:
      return f(Tag<BFloat16>{});
    case DType::kFloat32:
      return f(Tag<float>{});
    case DType::kFloat64:
      return f(Tag<double>{});
  }
}

// On the host: picks a kernel for each half type.
template <class F>
void with_half(DType dtype, F f) {
  dtype == DType::kFloat16 ? f(Tag<Half>{}) : f(Tag<BFloat16>{});
}

// On the host: picks a kernel for each arithmetic type.
template <class F>
void with_real(DType dtype, F&& f) {
  dtype == DType::kFloat64 ? f(Tag<double>{}) : f(Tag<float>{});
}

// In a kernel: branches to one of the element types whose arithmetic type is Real. Where loads and
// stores are a small part of the work, one kernel can then serve three types.
template <class Real, class F>
HIPGRAD_DEVICE void with_stored(DType dtype, F&& f) {
  if constexpr (std::is_same_v<Real, double>) {
    f(Tag<double>{});
  } else if (dtype == DType::kFloat32) {
    f(Tag<float>{});
  } else if (dtype == DType::kBFloat16) {
    f(Tag<BFloat16>{});
  } else {
    f(Tag<Half>{});
  }
}

// In a kernel: branches to any of the four element types.
template <class F>
HIPGRAD_DEVICE void with_any(DType dtype, F&& f) {
  dtype == DType::kFloat64 ? f(Tag<double>{}) : with_stored<float>(dtype, f);
}

template <class Real>
HIPGRAD_DEVICE void store_any(void* data, DType dtype, int64_t offset, Real value) {
  with_any(dtype, [&]<class T>(Tag<T>) {
    static_cast<T*>(data)[offset] = narrow<T>(static_cast<RealOf<T>>(value));
  });
}

template <class Real>
HIPGRAD_DEVICE Real load_as(const void* data, DType dtype, int64_t offset) {
  Real value;
  with_stored<Real>(dtype,
                    [&]<class T>(Tag<T>) { value = widen(static_cast<const T*>(data)[offset]); });
  return value;
}

template <class Real>
HIPGRAD_DEVICE void store_as(void* data, DType dtype, int64_t offset, Real value) {
  with_stored<Real>(dtype,
                    [&]<class T>(Tag<T>) { static_cast<T*>(data)[offset] = narrow<T>(value); });
}

}  // namespace hipgrad::hip
