// The general strategy, which reads a chunk of unrounded logits that a product has written. It
// serves float32, float64, a smoothed loss, kept logits, and cards without matrix cores. A wave
// takes one strip of one token. The first kernel summarizes the strips with an online softmax, and
// the second writes the terms once the summaries are joined. Both are bound by memory.
#include "hip/linear_loss/waves.h"

namespace hipgrad::hip::linear_loss {
namespace {

// Its error is about as large as that which the rounding of `x` has already caused.
template <class Real>
HIPGRAD_DEVICE Real exponential(Real x) {
  return fast_exp2(x * static_cast<Real>(log2e));
}

// A wave's strip.
template <class Real>
class RowStrip {
 public:
  using Logits = Array<Real, kLogitsVector>;

  HIPGRAD_DEVICE RowStrip(const Chunk& chunk, int64_t item)
      : token(item / chunk.strip_count),
        first(static_cast<int>(item % chunk.strip_count) * kRowStrip) {}

  // Calls `f(column, logits, class_weights)` for each of this lane's vectors. Past the chunk's
  // classes, the logits are -inf and the weights are 0.
  template <class F>
  HIPGRAD_DEVICE void for_each(const Chunk& chunk, F f) const {
    const LogitsTransform<Real> transform(chunk);
    const int end = std::min(first + kRowStrip, chunk.classes);
#pragma unroll 1
    for (int column = first + kLogitsVector * lane(); column < end;
         column += kLogitsVector * kWave) {
      const int count = std::min(end - column, +kLogitsVector),
                of_class = chunk.first_class + column;
      // Past the end, this reads the last element again.
      const auto read = [&](const void* array, int64_t from) {
        Logits values;
#pragma unroll
        for (int e = 0; e < kLogitsVector; ++e)
          values[e] = static_cast<const Real*>(array)[from + std::min(e, count - 1)];
        return values;
      };
      const Real* const products = product_at<Real>(chunk, token, column);
      Logits logits = count == kLogitsVector ? Vector<Real, kLogitsVector>::load(products).values()
                                             : read(products, 0);
      if (chunk.bias != nullptr) logits = Plus{}(logits, read(chunk.bias, of_class));
      Logits weights{1, 1, 1, 1};
      if (chunk.class_weight != nullptr) weights = read(chunk.class_weight, of_class);
      transform.apply(logits);
      if (count < kLogitsVector) {
#pragma unroll
        for (int e = 1; e < kLogitsVector; ++e) {
          logits[e] = e < count ? logits[e] : -kInfinity<Real>;
          weights[e] = e < count ? weights[e] : 0;
        }
      }
      f(column, logits, weights);
    }
  }

  int64_t token;
  int first;  // its first column
};

template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_row_strips_kernel(Slice<kThreads> slice, Chunk chunk) {
  const int64_t item = item_of(slice.wait_for_previous_kernel());
  const RowStrip<Real> strip(chunk, item);
  if (strip.token >= chunk.tokens) return;
  const int target = chunk.state[strip.token].target;
  if (target == kIgnored) return;
  Real shift = -kLargest<Real>, sum = 0;
  double weighted = 0;
  strip.for_each(chunk, [&](int column, auto logits, auto weights) {
    const Real before = shift;
    if (chunk.weighted != nullptr) {
      // With a quarter of each term, classes that are masked with the least float do not overflow.
      Real quarter = 0;
#pragma unroll
      for (int e = 0; e < kLogitsVector; ++e)
        quarter += weights[e] == 0 ? 0 : weights[e] / kLogitsVector * logits[e];
      weighted += kLogitsVector * double{quarter};
    }
#pragma unroll
    for (int e = 0; e < kLogitsVector; ++e) {
      if (column + e == target) logits[e] = -kInfinity<Real>;
      shift = fmax(shift, logits[e]);
    }
    sum *= exponential(before - shift);
#pragma unroll
    for (const Real logit : logits.item) sum += exponential(logit - shift);
  });
  const Real common = reduce_lanes(shift, kWave, Max{});
  sum = reduce_lanes(sum * exp(shift - common), kWave, Plus{});
  if (chunk.weighted != nullptr) weighted = reduce_lanes(weighted, kWave, Plus{});
  if (lane() != 0) return;
  static_cast<Strip<Real>*>(chunk.strips)[item] = {common, sum};
  if (chunk.weighted != nullptr) chunk.weighted[item] = weighted;
}

template <class T>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_row_terms_kernel(Slice<kThreads> slice, Chunk chunk) {
  const RowStrip<RealOf<T>> strip(chunk, item_of(slice.wait_for_previous_kernel()));
  using Real = RealOf<T>;
  if (strip.token >= chunk.tokens) return;
  const Token state = chunk.state[strip.token];
  T* const row = static_cast<T*>(chunk.terms) + strip.token * chunk.pitch;
  // A NaN left in an ignored row would change the last bits of other rows in a float32 product.
  if (state.target == kIgnored)
    return clear_row(row, strip.first, std::min(strip.first + kRowStrip, chunk.classes));
  const LogitsTransform<Real> transform(chunk);
  // What the shift loses in its rounding goes into the gain.
  const double lse = chunk.summary[strip.token].lse;
  const auto shift = static_cast<Real>(lse), floor = static_cast<Real>(state.floor);
  const auto gain = static_cast<Real>(state.gain) * exp(static_cast<Real>(shift - lse));
  strip.for_each(chunk, [&](int column, auto logits, auto weights) {
#pragma unroll
    for (int e = 0; e < kLogitsVector; ++e) {
      const Real term = gain * exponential(logits[e] - shift) + floor * weights[e];
      logits[e] =
          chunk.first_class + column + e == state.target ? 0 : term * transform.slope(logits[e]);
    }
    Vector<T, kLogitsVector>::of(logits).store(row + column);
  });
}

Grid strip_grid(const Chunk& chunk, const Limits& limits) {
  return wave_grid(int64_t{chunk.tokens} * chunk.strip_count, limits);
}

}  // namespace

void launch_row_strips(const Chunk& chunk, const Queue& queue) {
  with_real(chunk.dtype, [&]<class Real>(Tag<Real>) {
    launch<linear_loss_row_strips_kernel<Real>>(queue, strip_grid(chunk, queue.limits), chunk);
  });
}

void launch_row_terms(const Chunk& chunk, const Queue& queue) {
  with_element(chunk.dtype, [&]<class T>(Tag<T>) {
    launch<linear_loss_row_terms_kernel<T>>(queue, strip_grid(chunk, queue.limits), chunk);
  });
}

}  // namespace hipgrad::hip::linear_loss
