// Reductions in a fixed order.
#pragma once

#include "hip/common/element.h"

namespace hipgrad::hip {

struct Plus {
  template <class T>
  HIPGRAD_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
  template <class T, size_t kSize>
  HIPGRAD_DEVICE Array<T, kSize> operator()(Array<T, kSize> a, Array<T, kSize> b) const {
#pragma unroll
    for (size_t e = 0; e < kSize; ++e) a[e] += b[e];
    return a;
  }
};

struct MaxMagnitude {
  template <class T>
  HIPGRAD_DEVICE T operator()(T a, T b) const {
    return max_magnitude(a, b);
  }
};

struct Max {
  template <class T>
  HIPGRAD_DEVICE T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

// A butterfly reduction. Within each group of `width` lanes, it combines the lanes that are a
// multiple of `stride` apart, and each of those lanes gets the result. `width` and `stride` are
// powers of two, and a width above the wave size counts as one wave. Every lane of the wave must
// call this function.
template <class T, class Combine>
HIPGRAD_DEVICE T reduce_lanes(T value, int width, Combine combine, int stride = 1) {
  for_each_lane_mask(stride, width,
                     [&](auto mask) { value = combine(value, shuffle_xor(value, mask)); });
  return value;
}

// The same for a constant width, as straight code.
template <int kWidth, class T, class Combine>
HIPGRAD_DEVICE T reduce_lanes(T value, Combine combine) {
  if constexpr (kWidth == 1) {
    return value;
  } else {
    value = reduce_lanes<kWidth / 2>(value, combine);
    return combine(value, shuffle_xor(value, std::integral_constant<int, kWidth / 2>{}));
  }
}

// The index of the lowest bit that is set.
HIPGRAD_DEVICE int first_bit(uint32_t bits) { return __popc(~bits & (bits - 1)); }

// Blocked compensated (Kahan) summation. A running float32 sum gains up to half an ulp of error
// with each term. So a long sum adds its terms to `recent`, and calls this function periodically.
// The call adds `recent` to `total`, and leaves the rounding error of that addition in `recent`.
// The sum is `total + recent`, and its error does not grow with the number of terms.
template <class Real>
HIPGRAD_DEVICE void fold(Real& total, Real& recent) {
  const Real sum = total + recent;
  recent = is_finite(sum) ? recent - (sum - total) : 0;
  total = sum;
}

}  // namespace hipgrad::hip
