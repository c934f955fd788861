// Conversions between the four float types.
#pragma once

#include "hip/common/element.h"
#include "hip/reorder/reorder.h"

namespace hipgrad::hip::reorder {

// As in PyTorch, float64 reaches a half type by way of float32.
template <class To, class From>
HIPGRAD_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return narrow<To>(static_cast<RealOf<To>>(widen(value)));
  }
}

// On the host: calls `f` with the two different types of a conversion.
template <class F>
void with_conversion(const Conversion& conversion, F f) {
  with_element(conversion.from, [&]<class From>(Tag<From> from) {
    with_element(conversion.to, [&]<class To>(Tag<To> to) {
      if constexpr (!std::is_same_v<From, To>) f(from, to);
    });
  });
}

}  // namespace hipgrad::hip::reorder
