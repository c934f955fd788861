// A masked softmax and its gradient, as ops (see ops.h). The input and the incoming gradient at a
// hidden position have no effect, even if they are NaN or infinite.
#pragma once

#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {

// Mask is void without a mask, uint8_t for a boolean mask, or an additive mask's element type.
template <class Input, class Mask, class Result>
struct Masked : Forward<Input, Result, false, Mask> {
  using Plain = Forward<Input, Result, false, Mask>;
  using Real = RealOf<Input>;
  static constexpr bool kFused = true;
  static constexpr bool kMayBeCausal = true;

  Real scale;

  HIPGRAD_DEVICE typename Plain::Item item(Real x, Real mask, Place /*place*/) const {
    if constexpr (std::is_void_v<Mask>) {
      return {x * scale};
    } else if constexpr (std::is_same_v<Mask, uint8_t>) {
      return {mask != 0 ? x * scale : -kInfinity<Real>};
    } else {
      return {mask == -kInfinity<Real> ? mask : fma(x, scale, mask)};
    }
  }

  // Only a fully masked row has a sum of 0. Dividing by 1 instead makes its results zeros.
  HIPGRAD_DEVICE typename Plain::Factors factors(typename Plain::Summary row, Row id) const {
    return Plain::factors({row.max, row.sum == 0 ? 1 : row.sum}, id);
  }
};

// A position counts as hidden if its saved result is 0, so the mask is not read again.
template <class Input, class Result>
struct MaskedBackward : Backward<Input, Result, false> {
  using Plain = Backward<Input, Result, false>;
  using Real = RealOf<Input>;
  static constexpr bool kMayBeCausal = true;

  static HIPGRAD_DEVICE typename Plain::Item item(Real y, Real grad, Place /*place*/) {
    return {y, y == 0 ? 0 : grad};
  }

  HIPGRAD_DEVICE Real apply(Real sum, typename Plain::Item x) const {
    return x[kInput] == 0 ? 0 : Plain::apply(sum, x);
  }
};

}  // namespace hipgrad::hip::softmax
