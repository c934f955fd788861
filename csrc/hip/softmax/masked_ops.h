// A masked softmax and its gradient, as ops of ops.h. Nothing that a hidden position holds or
// receives has any effect, be it NaN or infinite.
#pragma once

#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {

// Mask is void, uint8_t for a boolean one, or the element type of an additive one.
template <class Input, class Mask, class Result>
struct Masked : Forward<Input, Result, false, Mask> {
  using Plain = Forward<Input, Result, false, Mask>;
  using Real = RealOf<Input>;
  static constexpr bool kFused = true;
  static constexpr bool kMayBeCausal = true;

  Real scale;

  HIPGRAD_DEVICE typename Plain::Item item(Real x, Real mask, bool /*is_target*/) const {
    if constexpr (std::is_void_v<Mask>) {
      return {x * scale};
    } else if constexpr (std::is_same_v<Mask, uint8_t>) {
      return {mask != 0 ? x * scale : -kInfinity<Real>};
    } else {
      return {mask == -kInfinity<Real> ? mask : fma(x, scale, mask)};
    }
  }

  // Only a row that is masked throughout sums to 0. It gives zeros.
  HIPGRAD_DEVICE typename Plain::Factors factors(typename Plain::Summary row, int64_t key) const {
    return Plain::factors({row.max, row.sum == 0 ? 1 : row.sum}, key);
  }
};

// A position counts as hidden if its saved result is 0, so the mask is not read again.
template <class Input, class Result>
struct MaskedBackward : Backward<Input, Result, false> {
  using Plain = Backward<Input, Result, false>;
  using Real = RealOf<Input>;
  static constexpr bool kMayBeCausal = true;

  static HIPGRAD_DEVICE typename Plain::Item item(Real y, Real grad, bool /*is_target*/) {
    return {y, y == 0 ? 0 : grad};
  }

  HIPGRAD_DEVICE Real apply(Real sum, typename Plain::Item x) const {
    return x[kInput] == 0 ? 0 : Plain::apply(sum, x);
  }
};

}  // namespace hipgrad::hip::softmax
