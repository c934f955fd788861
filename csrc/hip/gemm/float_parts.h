// The arithmetic of kParts, which multiplies float32 operands on the matrix cores for bfloat16.
// docs/error-bounds.md derives its error.
//
// A float is the exact sum of three bfloat16 parts. Of the nine products of parts, the six largest
// are summed on the matrix cores, over a few elements of K. That sum is then added to a total on
// the FMA units, which round to nearest where matrix cores truncate.
//
// Both operands are scaled up, so that no part and no product that matters is subnormal. Whatever
// overflows for that reason leaves a total that is not finite, and so does an infinity or a NaN in
// an operand. The block then computes that tile again as kTiles does.
#pragma once

#include "hip/gemm/tile_loop.h"

namespace hipgrad::hip::gemm {

// It takes the least subnormal float to the least normal one.
inline constexpr float kPartsScale = 0x1p23F;

template <size_t kCount>
HIPGRAD_DEVICE Array<Vector<BFloat16, kCount>, kFloatParts> scaled_parts(
    Array<float, kCount> values) {
  Array<Vector<BFloat16, kCount>, kFloatParts> parts;
#pragma unroll
  for (float& value : values.item) value *= kPartsScale;
  if constexpr (kRoundsToBFloat16) {
#pragma unroll
    for (auto& part : parts.item) part = take_rounded<BFloat16>(values);
  } else {
    for_each_truncated_part<kFloatParts, true>(values, [&](int p, auto part) { parts[p] = part; });
  }
  return parts;
}

// Removes the operands' scale from a product's totals, and returns whether one of this thread's is
// not finite.
template <class Product>
HIPGRAD_DEVICE bool unscale(Product& totals) {
  float largest = 0;
  totals.for_each([&](auto /*place*/, float& total) {
    largest = max_magnitude(largest, total);
    total *= 1 / (kPartsScale * kPartsScale);
  });
  return !(largest <= std::numeric_limits<float>::max());
}

}  // namespace hipgrad::hip::gemm
