// The scalar work for each token: its target's logit, its summary and loss, and the factors of its
// gradient. Up to a wave of lanes takes a token, and the first of them does the arithmetic in
// float64. These kernels move little data, and are bound by latency.
#include "hip/linear_loss/waves.h"

namespace hipgrad::hip::linear_loss {
namespace {

HIPGRAD_DEVICE int target_of(const Chunk& chunk, int64_t token) {
  const int64_t target = chunk.target[token];
  if (target == chunk.ignore_index) return kIgnored;
  return target >= 0 && target < chunk.all_classes ? static_cast<int>(target) : kNoTarget;
}

// The least of the allowed units in which a token's float16 terms are below 2^15.
HIPGRAD_DEVICE double unit_of(const Chunk& chunk, int target, Summary summary, Summary slopes) {
  // The probability of all classes but the target. The lower bound covers its rounding error.
  const float miss =
      target == kNoTarget
          ? 1
          : fmax(-expm1f(static_cast<float>(summary.picked - summary.lse)), 0x1p-30F);
  const double largest = fabs(slopes.lse) * miss + fabs(slopes.lse + slopes.picked) +
                         fabs(slopes.weighted) * value_or(chunk.largest_class_weight, 0, 1.0);
  return power_of_two_below(fmax(largest * fabs(chunk.scale) * 0x1p-14, chunk.least_unit));
}

// Completes the state of a token that is not ignored. With `has_terms`, its terms exist already.
template <class Real>
HIPGRAD_DEVICE void set_factors(Token& state, const Chunk& chunk, Summary summary, Summary slopes,
                                bool has_terms) {
  if (state.target != kNoTarget) {
    const double miss = -expm1(summary.picked - summary.lse);
    const double spread = slopes.weighted * value_or<Real>(chunk.class_weight, state.target, 1);
    // With the sum of the two slopes taken first, a confident token's p - 1 does not cancel.
    state.at_target = chunk.scale *
                      LogitsTransform<Real>(chunk).slope(static_cast<Real>(summary.picked)) *
                      ((slopes.lse + slopes.picked) - slopes.lse * miss + spread);
  }
  const double gain = chunk.scale * slopes.lse, floor = chunk.scale * slopes.weighted;
  if (has_terms) {
    // The target's term is divided by the factor, so a z-loss must not cancel that exactly.
    const double least = fabs(state.at_target) * 0x1p-40;
    const double factor =
        (fabs(gain) < least ? least : gain) * exp(state.shift * ln2 - summary.lse);
    state.factor = value_or(chunk.unit, 0, factor);
    state.gain = chunk.unit != nullptr ? factor / state.factor : 1;
    state.is_uneven |= state.gain != 1;
    return;
  }
  double unit = 1;
  if (chunk.dtype == DType::kFloat16)
    unit = chunk.unit != nullptr ? *chunk.unit : unit_of(chunk, state.target, summary, slopes);
  // A term of kTiles is an exponential, so its sign must be in the factor.
  state.factor = gain < 0 && chunk.logits == nullptr ? -unit : unit;
  state.gain = gain / state.factor;
  state.floor = floor / state.factor;
  state.shift = static_cast<float>((summary.lse - log(state.gain)) * log2e);
}

template <class T>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_pick_kernel(Slice<kThreads> slice, Chunk chunk, bool is_shard) {
  const int64_t token = item_of(slice.wait_for_previous_kernel());
  using Real = RealOf<T>;
  if (token >= chunk.tokens) return;
  Token state{.shift = -kInfinity<float>, .target = target_of(chunk, token)};
  if (state.target == kNoTarget && !is_shard)
    stop_program("hipgrad.linear_cross_entropy: target must be a class, or ignore_index");
  Real picked = 0;
  if (state.target >= 0) {
    const T* const input = static_cast<const T*>(chunk.input) + token * chunk.input_pitch;
    const T* const weight = static_cast<const T*>(chunk.weight) + state.target * chunk.weight_pitch;
    Real product = 0;
    if (chunk.logits != nullptr && lane() == 0)
      product = *product_at<Real>(chunk, token, state.target);
    const auto products = [&]<int kWidth>(int64_t column) {
      const auto x = Vector<T, kWidth>::load(input + column);
      const auto w = Vector<T, kWidth>::load(weight + column);
      Real sum = 0;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sum += x[e] * w[e];
      return sum;
    };
    for_each_vector(chunk.logits != nullptr ? 0 : chunk.width, products,
                    [&](int64_t /*column*/, Real sum) { product += sum; });
    Array<Real, 1> logit{reduce_lanes(product, kWave, Plus{}) +
                         value_or<Real>(chunk.bias, state.target, 0)};
    LogitsTransform<Real>(chunk).apply(logit);
    picked = logit[0];
    // bfloat16 has the range for terms that are relative to the target's. Above 2^24, the shift
    // would no longer be within 1 of that logit.
    if (std::is_same_v<T, BFloat16> && fabs(picked) < 0x1p24F)
      state.shift = floorf(picked * static_cast<float>(log2e));
  }
  if (lane() != 0) return;
  chunk.state[token] = state;
  chunk.summary[token] = {0, picked, 0};
}

// `log_base` is the logarithm of the base of the strips' exponentials. 2^`lane_bits` lanes take a
// token.
template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_join_kernel(Slice<kThreads> slice, Chunk chunk, Loss loss, bool has_terms,
                        double log_base, int lane_bits) {
  const int64_t token = slice.wait_for_previous_kernel().thread() >> lane_bits;
  const int lanes = 1 << lane_bits, own = threadIdx.x & (lanes - 1);
  Token state = chunk.state[std::min<int64_t>(token, chunk.tokens - 1)];
  const bool counts = token < chunk.tokens && state.target != kIgnored;
  const auto* const strips = static_cast<const Strip<Real>*>(chunk.strips);
  const int64_t first = token * chunk.strip_count + own;
  const int64_t end = counts ? (token + 1) * chunk.strip_count : 0;
  Real shift = -kLargest<Real>, sum = 0, gaps = 0;
#pragma unroll 4
  for (int64_t at = first; at < end; at += lanes) shift = fmax(shift, strips[at].shift);
  shift = reduce_lanes(shift, lanes, Max{});
  double weighted = 0;
#pragma unroll 2
  for (int64_t at = first; at < end; at += lanes) {
    const Strip<Real> strip = strips[at];
    sum += strip.sum * exp((strip.shift - shift) * static_cast<Real>(log_base));
    gaps += shift - strip.shift;
    weighted += value_or(chunk.weighted, at, 0.0);
  }
  const auto sums = reduce_lanes(Array<double, 3>{sum, gaps, weighted}, lanes, Plus{});
  if (own != 0 || token >= chunk.tokens) return;

  // As in torch, a mean without weight is 0 / 0, whatever the smoothing adds.
  const double total = value_or(loss.total, 0, 1.0);
  double value = 0;
  Summary slopes{};
  if (counts) {
    Summary summary{shift * log_base + log(sums[0]), chunk.summary[token].picked, sums[2]};
    double sharp = 0, surprise = 0;
    if (state.target != kNoTarget) {
      // So far `lse` leaves out the target. An infinite target's logit gives NaN, as in torch.
      const double gap = summary.lse - summary.picked, top = gap > 0 ? summary.lse : summary.picked;
      const double rest = log1p(exp(-fabs(gap))) + 0 * top;
      summary.lse = top + rest;
      surprise = fmax(gap, 0.0) + rest;
      sharp = (1 - loss.smoothing) * value_or<Real>(chunk.class_weight, state.target, 1);
    }
    const double smooth = loss.smoothing / chunk.all_classes;
    const double mass = value_or(loss.mass, 0, static_cast<double>(chunk.all_classes));
    value = sharp * surprise + loss.z_loss * summary.lse * summary.lse;
    if (smooth != 0) value += smooth * (mass * summary.lse - summary.weighted);
    slopes = {(sharp + smooth * mass + 2 * loss.z_loss * summary.lse) / total, -sharp / total,
              -smooth / total};
    state.shift = static_cast<float>(shift);
    state.is_uneven = sums[1] != 0;
    set_factors<Real>(state, chunk, summary, slopes, has_terms);
    chunk.state[token] = state;
    chunk.summary[token] = summary;
  }
  chunk.slopes[token] = slopes;
  static_cast<Real*>(loss.values)[token] = static_cast<Real>((total == 0 ? 0 : value) / total);
}

// Here a thread takes a token.
template <class Real>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_factors_kernel(Slice<kThreads> slice, Chunk chunk) {
  const int64_t token = slice.wait_for_previous_kernel().thread();
  if (token >= chunk.tokens) return;
  Token state{.target = target_of(chunk, token)};
  if (state.target != kIgnored)
    set_factors<Real>(state, chunk, chunk.summary[token], chunk.slopes[token], false);
  chunk.state[token] = state;
}

}  // namespace

void launch_pick(const Chunk& chunk, bool is_shard, const Queue& queue) {
  with_element(chunk.dtype, [&]<class T>(Tag<T>) {
    launch<linear_loss_pick_kernel<T>>(queue, wave_grid(chunk.tokens, queue.limits), chunk,
                                       is_shard);
  });
}

void launch_join(const Chunk& chunk, const Loss& loss, bool has_terms, const Queue& queue) {
  constexpr int kStripsOfLane = 4;
  const int lanes =
      power_of_two_for(ceil_div(chunk.strip_count, kStripsOfLane), queue.limits.wave_size);
  const Grid grid{ceil_div(int64_t{chunk.tokens} * lanes, kThreads), kThreads};
  with_real(chunk.dtype, [&]<class Real>(Tag<Real>) {
    launch<linear_loss_join_kernel<Real>>(queue, grid, chunk, loss, has_terms,
                                          chunk.strip == kRowStrip ? 1 : ln2, log2_of(lanes));
  });
}

void launch_factors(const Chunk& chunk, const Queue& queue) {
  with_real(chunk.dtype, [&]<class Real>(Tag<Real>) {
    launch<linear_loss_factors_kernel<Real>>(queue, {ceil_div(chunk.tokens, kThreads), kThreads},
                                             chunk);
  });
}

}  // namespace hipgrad::hip::linear_loss
