// The elementwise work around the products that give the gradients. A wave takes one row, of a
// token or of a class. These kernels are bound by memory.
#include "hip/linear_loss/waves.h"

namespace hipgrad::hip::linear_loss {
namespace {

// Applies the token's factor to the product's sums, adds the target's term, and rounds the result.
template <class T>
HIPGRAD_DEVICE void write_input_gradient(const Chunk& chunk, const Between& between, int64_t token,
                                         const Token& state) {
  using Real = RealOf<T>;
  const auto factor = static_cast<Real>(state.factor);
  const auto at_target = static_cast<Real>(state.at_target);
  const Real* const sums = static_cast<const Real*>(between.sums) + token * chunk.width;
  // A token without a target adds zero times some row, which spares the loads a branch.
  const T* const of_target =
      static_cast<const T*>(chunk.weight) + std::max(state.target, 0) * chunk.weight_pitch;
  const auto gradient = [&]<int kWidth>(int64_t column) {
    auto values = Vector<Real, kWidth>::load(sums + column).values();
    const auto weight = Vector<T, kWidth>::load(of_target + column);
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      values[e] = state.target == kIgnored ? 0 : factor * values[e] + at_target * weight[e];
    return values;
  };
  Real scale = 1;
  if constexpr (std::is_same_v<T, Half>) {
    if (between.row_scales != nullptr) {
      float largest = 0x1p-100F;
      for_each_vector(chunk.width, gradient, [&](int64_t /*column*/, auto values) {
        for (const float value : values.item) largest = fmax(largest, fabs(value));
      });
      scale = power_of_two_below(reduce_lanes(largest, kWave, Max{})) * 0x1p-14F;
    }
  }
  if (between.row_scales != nullptr && lane() == 0)
    static_cast<Real*>(between.row_scales)[token] = state.target == kIgnored ? 0 : scale;
  write_scaled(static_cast<T*>(between.gradient) + token * chunk.width, chunk.width, 1 / scale,
               gradient);
}

// Completes both operands of the product for the weight's gradient. An ignored token gets zeros in
// both, whatever its input holds.
template <class T>
HIPGRAD_DEVICE void write_operands(const Chunk& chunk, const Between& between, int64_t token,
                                   const Token& state) {
  using Real = RealOf<T>;
  const bool counts = state.target != kIgnored;
  const double unit = value_or(chunk.unit, 0, std::is_same_v<T, Half> ? chunk.least_unit : 1);
  const auto factor = static_cast<Real>(counts ? state.factor / unit : 0);
  T* const terms = static_cast<T*>(chunk.terms) + token * chunk.pitch;
  // kRows has cleared them already.
  if (!counts && chunk.logits == nullptr) clear_row(terms, 0, chunk.classes);
  if (lane() == 0) {
    static_cast<T*>(between.factors)[token] = narrow<T>(factor);
    const int column = state.target - chunk.first_class;
    if (column >= 0 && column < chunk.classes && state.at_target != 0)
      terms[column] = narrow<T>(static_cast<Real>(state.at_target / state.factor));
  }
  if (between.scaled_input == nullptr) return;
  const T* const input = static_cast<const T*>(chunk.input) + token * chunk.input_pitch;
  T* const scaled = static_cast<T*>(between.scaled_input) + token * between.scaled_pitch;
  counts ? write_scaled(scaled, chunk.width, factor, reader_of(input))
         : clear_row(scaled, 0, static_cast<int>(chunk.width));
}

template <class T>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_between_kernel(Slice<kThreads> slice, Chunk chunk, Between between) {
  const int64_t token = item_of(slice.wait_for_previous_kernel());
  if (token >= chunk.tokens) return;
  const Token state = chunk.state[token];
  if (between.gradient != nullptr) write_input_gradient<T>(chunk, between, token, state);
  wave_sync();  // The scaled input may overwrite the sums that other lanes have read.
  if (between.factors != nullptr) write_operands<T>(chunk, between, token, state);
}

template <class Source, class T>
HIPGRAD_KERNEL(kThreads, 1)
linear_loss_scaling_kernel(Slice<kThreads> slice, Scaling scaling) {
  const int64_t row = item_of(slice.wait_for_previous_kernel());
  using Real = RealOf<T>;
  if (row >= scaling.rows) return;
  const Real scale = value_or<Real>(scaling.row_scales, row, 1);
  const Real factor =
      scale == 0 ? 0 : scale * value_or<Real>(scaling.factors, row * scaling.factor_stride, 1);
  if (factor == 1 && scaling.source == scaling.result) return;
  const Source* const source = static_cast<const Source*>(scaling.source) + row * scaling.width;
  T* const result = static_cast<T*>(scaling.result) + row * scaling.width;
  write_scaled(result, scaling.width, factor, reader_of(source));
}

}  // namespace

void launch_between(const Chunk& chunk, const Between& between, const Queue& queue) {
  with_element(chunk.dtype, [&]<class T>(Tag<T>) {
    launch<linear_loss_between_kernel<T>>(queue, wave_grid(chunk.tokens, queue.limits), chunk,
                                          between);
  });
}

void launch_scaling(const Scaling& scaling, const Queue& queue) {
  const Grid grid = wave_grid(scaling.rows, queue.limits);
  with_element(scaling.dtype, [&]<class T>(Tag<T>) {
    scaling.source_is_real ? launch<linear_loss_scaling_kernel<RealOf<T>, T>>(queue, grid, scaling)
                           : launch<linear_loss_scaling_kernel<T, T>>(queue, grid, scaling);
  });
}

}  // namespace hipgrad::hip::linear_loss
