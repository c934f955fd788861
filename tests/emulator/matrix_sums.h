// How matrix instructions add products of 16-bit numbers to a float32 accumulator.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "emulator.h"

namespace emulator {

// Without F16C, the compiler's own conversion is a slow call.
inline const std::vector<float> kHalfValues = [] {
  std::vector<float> values(1 << 16);
  for (size_t bits = 0; bits < values.size(); ++bits)
    values[bits] = std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return values;
}();

inline float value_of(_Float16 x) { return kHalfValues[std::bit_cast<uint16_t>(x)]; }
inline float value_of(short bfloat16) {
  return std::bit_cast<float>(uint32_t(uint16_t(bfloat16)) << 16);
}

// How an instruction on 16-bit operands adds. It aligns `group` products at a time and the
// accumulator to the largest of them, and truncates each to `bits` bits below the leading one.
// Without a group, its sum is exact. Either way, the sum is then truncated to float32.
struct Arithmetic {
  int group = 0, bits = 0;
};
extern Arithmetic arithmetic;

inline float truncated(double sum) {
  const auto nearest = static_cast<float>(sum);
  const auto bits = std::bit_cast<uint32_t>(nearest);
  // A branch here would be mispredicted half of the time.
  const auto rounded_up = static_cast<uint32_t>(fabs(nearest) > fabs(sum));
  return std::bit_cast<float>(isfinite(nearest) ? bits - rounded_up : bits);
}

inline float add_aligned(float sum, std::span<const double> products) {
  for (size_t first = 0; first < products.size(); first += arithmetic.group) {
    const auto group = products.subspan(first, arithmetic.group);
    double largest = fabs(sum);
    for (const double term : group) largest = std::max(largest, fabs(term));
    constexpr uint64_t kExponent = uint64_t{0x7ff} << 52;
    const auto leading = std::bit_cast<double>(std::bit_cast<uint64_t>(largest) & kExponent);
    const double step = largest > 0 && isfinite(largest) ? leading / (1 << arithmetic.bits) : 1;
    const double inverse = 1 / step;
    double steps = trunc(sum * inverse);
    for (const double term : group) steps += trunc(term * inverse);
    sum = truncated(steps * step);
  }
  return sum;
}

template <size_t kDepth>
float add_products(float sum, const std::array<double, kDepth>& products) {
  if (arithmetic.group > 0) return add_aligned(sum, products);
  // With one chain of additions, the host would mostly wait for their latency.
  std::array<double, 4> chains{products[0], products[1], products[2], products[3]};
#pragma GCC unroll 32
  for (size_t k = chains.size(); k < kDepth; ++k) chains[k % chains.size()] += products[k];
  return truncated((chains[0] + chains[1]) + (chains[2] + chains[3]) + sum);
}

}  // namespace emulator
