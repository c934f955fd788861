// The types of the elements, and conversions between the four float types.
#pragma once

#include "hip/common/element.h"
#include "hip/reorder/reorder.h"

namespace hipgrad::hip::reorder {

// The bits of a float64 that rounded_to_odd() drops. That leaves 13 significant bits: two more than
// float16 has, and few enough for float32 to hold even where bfloat16 is subnormal.
inline uint64_t dropped_bits(const Problem& problem) {
  return problem.conversion && problem.conversion->rounds_once ? (uint64_t{1} << 40) - 1 : 0;
}

// float64 reaches a half type by way of float32, which rounds it twice. Rounding to odd before that
// gives the result of a single rounding. Other conversions need no such step.
template <class To, class From>
HIPGRAD_DEVICE From rounded_to_odd(From value, uint64_t dropped) {
  if constexpr (std::is_same_v<From, double> && sizeof(To) == 2) {
    const auto bits = bit_cast<uint64_t>(value);
    // The sum carries into the last kept bit if any dropped bit is set.
    return bit_cast<double>((bits | ((bits & dropped) + dropped)) & ~dropped);
  } else {
    return value;
  }
}

template <class To, class From>
HIPGRAD_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return narrow<To>(static_cast<RealOf<To>>(widen(value)));
  }
}

// On the host: calls `f` with the unsigned integer type of that many bytes.
template <class F>
void with_bits(int bytes, F f) {
  [&]<class... Bits>(Tag<Bits>... types) { ((sizeof(Bits) == bytes ? f(types) : void()), ...); }(
      Tag<uint8_t>{}, Tag<uint16_t>{}, Tag<uint32_t>{}, Tag<uint64_t>{});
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
