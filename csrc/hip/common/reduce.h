// Reductions in a fixed order.
#pragma once

#include "hip/common/element.h"

namespace hipgrad::hip {

struct Plus {
  template <class T>
  HIPGRAD_DEVICE T operator()(T a, T b) const {
    return a + b;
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

// Combines the lanes that are a multiple of `stride` apart, within each run of `width` lanes
// (powers of two; at most a wave counts). All of them get the result. Every lane of the wave must
// call it.
template <class T, class Combine>
HIPGRAD_DEVICE T reduce_lanes(T value, int width, Combine combine, int stride = 1) {
  const int end = width < kWave ? width : kWave;
#pragma unroll 1
  for (int mask = stride; mask < end; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// One running float32 sum drifts by up to half an ulp a term. So long sums add terms to `recent`,
// and call this every so often: it moves `recent` into `total`, and leaves behind what rounding
// lost. The sum is `total + recent`, with an error that does not grow with its length.
template <class Real>
HIPGRAD_DEVICE void fold(Real& total, Real& recent) {
  const Real sum = total + recent;
  recent = is_finite(sum) ? recent - (sum - total) : 0;
  total = sum;
}

}  // namespace hipgrad::hip
