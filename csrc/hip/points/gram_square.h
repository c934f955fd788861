// A squared distance from the products of two points' parts.
#pragma once

#include "hip/platform/device.h"
#include "hip/points/gram_parts.h"

namespace hipgrad::hip {

// `high` is the product of the first parts. A Norm has the first three members of PointNorm. The
// cancellation in |a|^2 - ab and in |b|^2 - ab happens inside an FMA, so only the small result of
// each is rounded. Exchanging a and b changes no bit.
template <class Norm, class Real>
HIPGRAD_DEVICE Real square_of(const Norm& a, const Norm& b, Real high) {
  const Real scale = -a.scale * b.scale;
  return fma(scale, high, a.high) + fma(scale, high, b.high);
}

// With two parts, `low` is the sum of the other three products.
template <class Norm, class Real>
HIPGRAD_DEVICE Real square_of(const Norm& a, const Norm& b, Real high, Real low) {
  return square_of(a, b, high) + fma(-2 * (a.scale * b.scale), low, a.low + b.low);
}

}  // namespace hipgrad::hip
