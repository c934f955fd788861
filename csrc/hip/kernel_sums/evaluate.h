// The kernel functions, as the GPU evaluates them.
#pragma once

#include "hip/common/reduce.h"
#include "hip/kernel_sums/strategies.h"

namespace hipgrad::hip::kernel_sums {

template <class Real>
inline constexpr Real kLog2e = std::numbers::log2e_v<Real>;

// With a bias, exponents are in base 4. Unlike log2(e), log4(e) is below 1, so converting a finite
// bias never overflows.
template <class Real>
inline constexpr Real kLog4e = kLog2e<Real> / 2;

// The shift of a row that has no term yet.
template <class Real>
inline constexpr Real kNoShift = kLargest<Real>;

HIPGRAD_DEVICE float power_of_two(float exponent) { return flushing_exp2(exponent); }
HIPGRAD_DEVICE double power_of_two(double exponent) { return exp2(exponent); }

template <class Real>
HIPGRAD_DEVICE Real power_of_four(Real exponent) {
  const Real root = power_of_two(exponent);
  return root * root;
}

// Returns 4^(exponent + shift). Every pass rounds `exponent` identically, so the shift cancels
// exactly, however large it is. A term whose factor is 0 has no effect on the shift, so its power
// could overflow and give 0 * inf. The clamp keeps that power finite.
template <class Real>
HIPGRAD_DEVICE Real shifted_power(Real exponent, Real shift) {
  constexpr Real kMost = 63;
  const Real sum = exponent + shift;
  return power_of_four(sum > kMost && is_finite(sum) ? kMost : sum);
}

// Returns the shift for which factor * 4^(exponent + shift) is 1.
template <class Real>
HIPGRAD_DEVICE Real shift_for(Real exponent, Real factor) {
  return -(exponent + fast_log2(factor) / 2);
}

// A term's exponent in the online softmax. An infinite factor counts as an infinite exponent. Its
// shift would otherwise make the power 0, and the term NaN.
template <class Real>
HIPGRAD_DEVICE Real online_exponent(const Terms<Real>& terms) {
  return terms.factor == kInfinity<Real> ? terms.factor : terms.exponent;
}

// One step of the online softmax of Milakov and Gimelshein, which adds kCount terms at once.
// With kPlain, all factors are 1, so a shifted exponent is never positive and needs no clamp.
template <bool kPlain, class Real, size_t kCount>
HIPGRAD_DEVICE void add_biased(Real& shift, Real& sum, const Array<Terms<Real>, kCount>& terms,
                               const Array<Real, kCount>& levels,
                               const Array<bool, kCount>& counts) {
  Array<Real, kCount> exponents;
  Real next = shift;
#pragma unroll
  for (size_t e = 0; e < kCount; ++e) {
    exponents[e] =
        fma(kPlain ? terms[e].exponent : online_exponent(terms[e]), kLog4e<Real>, levels[e]);
    if (counts[e])
      next = fmin(next, kPlain ? -exponents[e] : shift_for(exponents[e], terms[e].factor));
  }
  next = fmax(next, -kNoShift<Real>);
  Real added = 0;
#pragma unroll
  for (size_t e = 0; e < kCount; ++e) {
    const Real power =
        kPlain ? power_of_four(exponents[e] + next) : shifted_power(exponents[e], next);
    if (counts[e]) added += terms[e].factor * power;
  }
  sum = fma(sum, power_of_four(next - shift), added);
  shift = next;
}

// The same for terms that are plain powers of four. An exponent of -infinity adds nothing.
template <class Real, size_t kCount>
HIPGRAD_DEVICE void add_powers(Real& shift, Real& sum, const Array<Real, kCount>& exponents) {
  Real next = shift, added = 0;
#pragma unroll
  for (const Real exponent : exponents.item) next = fmin(next, -exponent);
  next = fmax(next, -kNoShift<Real>);
#pragma unroll
  for (const Real exponent : exponents.item) added += power_of_four(exponent + next);
  sum = fma(sum, power_of_four(next - shift), added);
  shift = next;
}

template <class Real>
HIPGRAD_DEVICE Real read(const Matrix& matrix, int64_t entry, int64_t row, int column) {
  return static_cast<const Real*>(
      matrix.data)[entry * matrix.entry_stride + row * matrix.row_stride +
                   column * matrix.column_stride];
}

// Evaluates a kernel function on squared distances. The square of the lengthscale could overflow or
// underflow, so it is never formed.
template <class Real>
struct Evaluator {
  int profile;
  Real lengthscale, scale;  // Each is the other's inverse.
  Matrix scales;            // present if each batch entry has its own scale

  explicit Evaluator(const Kernel& kernel)
      : profile(kernel.profile),
        lengthscale(finite(kernel.lengthscale)),
        scale(finite(1 / kernel.lengthscale)),
        scales(kernel.scales_each_feature ? Matrix{} : kernel.scales) {}

  // The evaluator for one batch entry.
  HIPGRAD_DEVICE Evaluator for_entry(int64_t entry) const {
    Evaluator own = *this;
    if (scales.data == nullptr) return own;
    own.scale = fabs(read<Real>(scales, entry, 0, 0));
    own.lengthscale = 1 / fmax(own.scale, kSmallest<Real>);
    return own;
  }

  // Evaluates the kernel function's Terms at a squared distance.
  template <class Profile>
  HIPGRAD_DEVICE Terms<Real> at(Real square) const {
    // The root is taken of every square, so that the choice needs no branch.
    const Real of_any = fast_rsqrt(fmin(square, kLargest<Real>));
    const Real inverse = square < kSmallest<Real> ? 0 : of_any;
    return Profile::at(
        Radius<Real>{square * scale * scale, square * inverse * scale, inverse * lengthscale});
  }

  // One branch on the profile serves all of a thread's pairs.
  template <size_t kCount>
  HIPGRAD_DEVICE Array<Terms<Real>, kCount> operator()(const Array<Real, kCount>& squares) const {
    Array<Terms<Real>, kCount> terms;
    with_profile(profile, [&]<class Profile>(Profile) {
#pragma unroll
      for (size_t e = 0; e < kCount; ++e) terms[e] = at<Profile>(squares[e]);
    });
    return terms;
  }

 private:
  static Real finite(double x) { return static_cast<Real>(std::min<double>(x, kLargest<Real>)); }
};

// Returns the offset of the excluded diagonal. If no pairs are excluded, it returns an offset so
// large that no pair matches.
inline int64_t offset_or_none(std::optional<int64_t> self_offset) {
  constexpr int64_t kFar = int64_t{1} << 60;
  return std::min(std::max(self_offset.value_or(kFar), -kFar), kFar);
}

}  // namespace hipgrad::hip::kernel_sums
