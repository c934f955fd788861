// For the kernels in which a wave takes one token, or one strip of a token.
#pragma once

#include <numbers>

#include "hip/common/reduce.h"
#include "hip/linear_loss/strategies.h"

namespace hipgrad::hip::linear_loss {

using std::numbers::ln2, std::numbers::log2e;

HIPGRAD_DEVICE int64_t item_of(Block block) {
  return int64_t{block.index} * (kThreads / kWave) + wave_id();
}

HIPGRAD_DEVICE int lane() { return threadIdx.x % kWave; }

template <int kWidth, class Read, class Use>
HIPGRAD_DEVICE void for_each_vector_of(int64_t width, Read read, Use use) {
  using Values = decltype(read.template operator()<kWidth>(0));
  constexpr int kBatch = sizeof(Values) > kVectorBytes ? 2 : 4, kApart = kWidth * kWave;
#pragma unroll 1
  for (int64_t first = kWidth * lane(); first < width; first += kBatch * kApart) {
    Array<Values, kBatch> batch;
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      batch[b] = read.template operator()<kWidth>(std::min(first + b * kApart, width - kWidth));
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * kApart < width) use(first + b * kApart, batch[b]);
    }
  }
}

// Calls `use(column, read.template operator()<kWidth>(column))` for this lane's vectors of a row.
// They have four elements if that divides the row, and otherwise one. Several are read before the
// first is used, since a store would otherwise hold back the next load.
template <class Read, class Use>
HIPGRAD_DEVICE void for_each_vector(int64_t width, Read read, Use use) {
  width % 4 == 0 ? for_each_vector_of<4>(width, read, use)
                 : for_each_vector_of<1>(width, read, use);
}

// Writes `factor` times what `read` gives to a row.
template <class T, class Read>
HIPGRAD_DEVICE void write_scaled(T* row, int64_t width, RealOf<T> factor, Read read) {
  for_each_vector(width, read, [&]<size_t kWidth>(int64_t column, Array<RealOf<T>, kWidth> values) {
#pragma unroll
    for (auto& value : values.item) value *= factor;
    Vector<T, kWidth>::of(values).store(row + column);
  });
}

// A `read` for the functions above, of a row in memory.
template <class T>
HIPGRAD_DEVICE auto reader_of(const T* row) {
  return
      [row]<int kWidth>(int64_t column) { return Vector<T, kWidth>::load(row + column).values(); };
}

// The wave writes zeros to a row, in whole vectors from an aligned column on.
template <class T>
HIPGRAD_DEVICE void clear_row(T* row, int begin, int end) {
  for (int column = begin + kVectorWidth<T> * lane(); column < end;
       column += kVectorWidth<T> * kWave)
    Vector<T, kVectorWidth<T>>{}.store(row + column);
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
