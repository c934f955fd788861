// Rescales the terms that tiles.hip wrote with a shift for each strip, so that a token's terms
// share one factor. A wave takes kPart terms of one token, and returns at once if they already
// do. Otherwise the kernel is bound by memory.
#include "hip/common/indexer.h"
#include "hip/linear_loss/waves.h"

namespace hipgrad::hip::linear_loss {
namespace {

constexpr int kPart = 4096;

template <class T>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_even_out_kernel(Slice<kThreads> slice, Chunk chunk, Divider by_parts, int strip_bits) {
  const auto item = by_parts.narrow(item_of(slice.wait_for_previous_kernel()));
  using Terms = Vector<T, kVectorWidth<T>>;
  constexpr int kBatch = 4, kApart = kVectorWidth<T> * kWave;
  const int64_t token = item[0];
  if (token >= chunk.tokens || !chunk.state[token].is_uneven) return;
  const float shift = chunk.state[token].shift, gain = static_cast<float>(chunk.state[token].gain);
  const auto* const strips =
      static_cast<const Strip<float>*>(chunk.strips) + token * chunk.strip_count;
  T* const terms = static_cast<T*>(chunk.terms) + token * chunk.pitch;
  const int begin = item[1] * kPart, end = std::min(begin + kPart, chunk.classes);
#pragma unroll 1
  for (int first = begin + kVectorWidth<T> * lane(); first < end; first += kBatch * kApart) {
    Array<Terms, kBatch> vectors;
    Array<float, kBatch> shifts;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int column = first + b * kApart < end ? first + b * kApart : first;
      vectors[b] = Terms::load(terms + column);
      shifts[b] = strips[column >> strip_bits].shift;
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * kApart >= end || (shifts[b] == shift && gain == 1)) continue;
      auto values = vectors[b].values();
      // A term may be 2^48, so a factor below the normal range still matters.
      const float root = flushing_exp2(floorf((shifts[b] - shift) / 2));
      const float rest = gain * flushing_exp2(ceilf((shifts[b] - shift) / 2));
#pragma unroll
      for (float& value : values.item) value = value * root * rest;
      Terms::of(values).store(terms + first + b * kApart);
    }
  }
}

}  // namespace

void launch_even_out(const Chunk& chunk, const Queue& queue) {
  const int parts = ceil_div(chunk.classes, kPart);
  with_half(chunk.dtype, [&]<class T>(Tag<T>) {
    launch<linear_loss_even_out_kernel<T>>(queue,
                                           wave_grid(int64_t{chunk.tokens} * parts, queue.limits),
                                           chunk, Divider::small(parts), log2_of(chunk.strip));
  });
}

}  // namespace hipgrad::hip::linear_loss
