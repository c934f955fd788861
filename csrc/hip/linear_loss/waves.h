// For the kernels in which a wave takes one token, or one strip of a token.
#pragma once

#include "hip/common/reduce.h"
#include "hip/linear_loss/strategies.h"

namespace hipgrad::hip::linear_loss {

inline constexpr double kLn2 = 0.693147180559945309, kLog2e = 1.44269504088896341;

HIPGRAD_DEVICE int64_t item_of(Block block) {
  return int64_t{block.index} * (kThreads / kWave) + wave_id();
}

HIPGRAD_DEVICE int lane() { return threadIdx.x % kWave; }

// Calls `f.template operator()<kWidth>(column)` for this lane's vectors of a row. They have four
// elements if that divides the row, and otherwise one.
template <class F>
HIPGRAD_DEVICE void for_each_vector(int64_t width, F f) {
  if (width % 4 == 0) {
#pragma unroll 2
    for (int64_t column = 4 * lane(); column < width; column += 4 * kWave)
      f.template operator()<4>(column);
  } else {
#pragma unroll 1
    for (int64_t column = lane(); column < width; column += kWave) f.template operator()<1>(column);
  }
}

// The wave writes zeros to a token's terms, from an aligned column on.
template <class T>
HIPGRAD_DEVICE void clear_terms(T* terms, int begin, int end) {
  for (int column = begin + kVectorWidth<T> * lane(); column < end;
       column += kVectorWidth<T> * kWave)
    Vector<T, kVectorWidth<T>>{}.store(terms + column);
}

// Element `index` of an array that may be null.
template <class Real>
HIPGRAD_DEVICE Real value_or(const void* array, int64_t index, Real absent) {
  return array != nullptr ? static_cast<const Real*>(array)[index] : absent;
}

// For kRows, where a token's product with one of the chunk's classes is.
template <class Real>
HIPGRAD_DEVICE const Real* product_at(const Chunk& chunk, int64_t token, int column) {
  const int rest = chunk.classes % kLogitsVector, whole = chunk.classes - rest;
  return column < whole
             ? static_cast<const Real*>(chunk.logits) + (token * chunk.logits_pitch + column)
             : static_cast<const Real*>(chunk.last_logits) + (token * rest + column - whole);
}

// What turns the linear layer's results into logits.
template <class Real>
struct LogitsTransform {
  Real scale, softcap, inverse;  // Without a softcap, its inverse is 0 too.

  HIPGRAD_DEVICE explicit LogitsTransform(const Chunk& chunk)
      : scale(static_cast<Real>(chunk.scale)),
        softcap(static_cast<Real>(chunk.softcap)),
        inverse(softcap == 0 ? 0 : 1 / softcap) {}

  template <size_t kCount>
  HIPGRAD_DEVICE void apply(Array<Real, kCount>& values) const {
#pragma unroll
    for (Real& value : values.item) value *= scale;
    if (softcap == 0) return;
#pragma unroll
    for (Real& value : values.item) value = softcap * tanh(value * inverse);
  }

  // The softcap's derivative, from its result. The product of the two differences is exactly 0 for
  // a logit that has reached the cap.
  HIPGRAD_DEVICE Real slope(Real logit) const {
    return softcap == 0 ? 1 : (softcap - logit) * inverse * ((softcap + logit) * inverse);
  }
};

}  // namespace hipgrad::hip::linear_loss
