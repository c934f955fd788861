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

// A butterfly reduction. It combines the lanes that are a multiple of `stride` apart, within each
// group of `width` lanes, and all of them get the result. Both are powers of two, and a width above
// the wave size counts as one wave. Every lane of the wave must call it.
template <class T, class Combine>
HIPGRAD_DEVICE T reduce_lanes(T value, int width, Combine combine, int stride = 1) {
  for_each_lane_mask(stride, width,
                     [&](auto mask) { value = combine(value, shuffle_xor(value, mask)); });
  return value;
}

// Compensated (Kahan) summation in blocks. A running float32 sum drifts by up to half an ulp for
// each term. So long sums add their terms to `recent` and call this every so often. It moves
// `recent` into `total` and leaves behind what rounding lost. The sum is `total + recent`, and its
// error does not grow with its length.
template <class Real>
HIPGRAD_DEVICE void fold(Real& total, Real& recent) {
  const Real sum = total + recent;
  recent = is_finite(sum) ? recent - (sum - total) : 0;
  total = sum;
}

}  // namespace hipgrad::hip
