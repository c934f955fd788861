// The forward of a masked softmax. Its gradient is that of a plain one, times the scale.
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
      return {fma(x, scale, mask)};
    }
  }

  // Only a row that is masked throughout sums to 0. It gives zeros.
  HIPGRAD_DEVICE typename Plain::Factors factors(typename Plain::Summary row, int64_t key) const {
    return Plain::factors({row.max, row.sum == 0 ? 1 : row.sum}, key);
  }
};

}  // namespace hipgrad::hip::softmax
