// The arithmetic of each p. With delta = a - b, d its norm and r = delta / d, the derivative of d
// along one feature is the slope sign(r) |r|^(p-1). A norm has:
//
//   add, finish   the sum over features and its root
//   trusts        whether that sum stayed in range; if not, careful_norm() does the pair again
//   weigh         what a pair contributes to all features, from its incoming gradient and d
//   pull          sum + gradient * slope, from those weights
//   bend          |r|^(p-2), if the norm is curved
//
// weigh(0, 0) must pull nothing: that is what repeated rows and padding get. Where kQuotient, the
// weight is numerator(gradient) / d, and WideRange takes the pairs for which that is out of range.
#pragma once

#include <algorithm>
#include <numbers>

#include "hip/common/reduce.h"
#include "hip/distance/distance.h"
#include "hip/platform/array.h"

namespace hipgrad::hip::distance {

template <class Real>
inline constexpr Real kSmallest = std::numeric_limits<Real>::min();

template <class Real>
inline constexpr Real kLargest = std::numeric_limits<Real>::max();

// A divisor with its inverse, for dividing many numbers by it.
template <class Real>
struct Scale {
  Real divisor, inverse;

  static HIPGRAD_DEVICE Scale of(Real divisor) {
    const Real inverse = fast_divide(Real{1}, divisor);
    return {divisor, divisor == 0 ? 0 : inverse > kLargest<Real> ? kLargest<Real> : inverse};
  }

  // One Newton step makes divisor / divisor exactly 1, which a large power would otherwise expose.
  HIPGRAD_DEVICE Real divide(Real x) const {
    const Real quotient = x * inverse;
    return fma(fma(-quotient, divisor, x), inverse, quotient);
  }
};

template <class Real>
HIPGRAD_DEVICE Real power(Real base, Real exponent) {
  return fast_exp2(exponent * fast_log2(base));
}

// The ratio of two magnitudes, for raising to a power. A small power of a ratio that underflows
// still counts, so kLifts multiplies such a ratio by a power of two. That takes a quarter more
// time.
template <class Real, bool kLifts>
struct Ratio {
  Real lifted, log_of_lift;

  static HIPGRAD_DEVICE Ratio of(Real x, Scale<Real> scale) {
    constexpr Real kLift = 1 / (2 * kSmallest<Real>);
    constexpr Real kLogOfLift = -std::numeric_limits<Real>::min_exponent;
    const bool tiny = kLifts && x * scale.inverse < kSmallest<Real>;
    // With a tiny ratio, x is over 4 only if the divisor is 0.
    return {scale.divide(tiny ? fmin(x, Real{4}) * kLift : x), tiny ? kLogOfLift : 0};
  }

  HIPGRAD_DEVICE bool is_zero() const { return lifted < kSmallest<Real>; }

  // In float32, flushing subnormal numbers saves two thirds of the instructions.
  HIPGRAD_DEVICE Real to_the(Real exponent) const {
    if constexpr (sizeof(Real) == 4) {
      return flushing_exp2(exponent * (flushing_log2(lifted) - log_of_lift));
    } else {
      return fast_exp2(exponent * (fast_log2(lifted) - log_of_lift));
    }
  }
};

// The square root of zero or of a normal number, without sqrt()'s branch for the others.
HIPGRAD_DEVICE float normal_sqrt(float x) {
  const float inverse = fast_rsqrt(fmax(x, kSmallest<float>));
  const float root = x * inverse;
  return fma(fma(-root, root, x), inverse / 2, root);
}

HIPGRAD_DEVICE double normal_sqrt(double x) { return sqrt(x); }

template <class Real>
HIPGRAD_DEVICE Real signed_sqrt(Real x) {
  return copysign(sqrt(fabs(x)), x);
}

// The signed square root of a / b, which is in range even where a / b is not. It is 0 if b is.
template <class Real>
HIPGRAD_DEVICE Real root_of_quotient(Real a, Real b) {
  return b == 0 ? 0 : fast_divide(signed_sqrt(a), sqrt(b));
}

// largest * sum^(1/p). The gradient raises its error to the power p, so a large p rounds only once.
// For a small p the root comes in two factors: alone it can overflow when the product fits.
template <class Real>
HIPGRAD_DEVICE Real unscale(Real sum, Real largest, Real p) {
  if (largest == 0 || !is_finite(largest)) return largest;
  const Real log2_root = fast_divide(fast_log2(sum), p);
  if (p > 4) return fma(largest, expm1(log2_root * std::numbers::ln2_v<Real>), largest);
  const Real factor = fast_exp2(log2_root / 2);
  return largest * factor * factor;
}

// p as an exponent. Past these bounds the distance no longer changes in Real.
template <class Real>
Real exponent_of(const Metric& metric) {
  if (metric.is_max()) return kInfinity<Real>;
  const double largest = 4 / std::numeric_limits<Real>::epsilon();
  return static_cast<Real>(std::min(std::max<double>(metric.p, kSmallest<Real>), largest));
}

// The p-norm of value(first), value(first + lanes), ..., shared by `lanes` lanes. Slow, and right
// whenever the result fits.
template <class Real, class Value>
HIPGRAD_DEVICE Real careful_norm(int64_t first, int64_t end, int lanes, Real p, Value value) {
  Real largest = 0;
#pragma unroll 4
  for (int64_t k = first; k < end; k += lanes) largest = max_magnitude(largest, value(k));
  largest = reduce_lanes(largest, lanes, MaxMagnitude{});

  const bool settled = largest == 0 || !is_finite(largest) || !is_finite(p);
  double sum = 0;
#pragma unroll 1
  for (int64_t k = first; k < end && !settled; k += lanes) {
    const Real size = fabs(value(k)), ratio = size / largest;
    sum += p == 2                    ? ratio * ratio
           : ratio < kSmallest<Real> ? fast_exp2(p * (fast_log2(size) - fast_log2(largest)))
                                     : power(ratio, p);
  }
  const auto total = static_cast<Real>(reduce_lanes(sum, lanes, Plus{}));
  return settled ? largest : p == 2 ? largest * sqrt(total) : unscale(total, largest, p);
}

template <class R>
struct NormDefaults {
  using Real = R;
  using Combine = Plus;
  using Weights = Array<Real, 1>;
  static constexpr bool kSloped = true;
  static constexpr bool kCurved = false;
  static constexpr bool kQuotient = false;
  static constexpr bool kScaled = false;  // whether a first pass finds the largest difference

  Real p;

  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const { return sum; }
  HIPGRAD_DEVICE bool trusts(Real /*sum*/, Scale<Real> /*largest*/) const { return true; }
};

template <class Real>
struct Hamming : NormDefaults<Real> {
  static constexpr bool kSloped = false;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + (fabs(delta) > 0 ? 1 : delta);  // There, delta is 0 or NaN.
  }
};

template <class Real>
struct Manhattan : NormDefaults<Real> {
  using Weights = Array<Real, 1>;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + fabs(delta);
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real /*distance*/) const { return {grad}; }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    return fabs(delta) > 0 ? sum + weights[0] * copysign(Real{1}, delta) : sum;
  }
};

template <class Real>
struct Euclidean : NormDefaults<Real> {
  using Weights = Array<Real, 1>;
  static constexpr bool kCurved = true;
  static constexpr bool kQuotient = true;

  bool squared;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + delta * delta;
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return squared ? sum : normal_sqrt(sum);
  }
  HIPGRAD_DEVICE bool trusts(Real sum, Scale<Real> /*largest*/) const {
    // Without short circuits, the test takes no branch.
    const bool overflows = sum == kInfinity<Real>, tiny = sum < kSmallest<Real>, positive = sum > 0;
    return squared | !(overflows | (tiny & positive));
  }
  // A squared distance is not saved, and its slope is 2 delta.
  HIPGRAD_DEVICE Real divisor(Real distance) const { return squared ? Real{0.5} : distance; }
  HIPGRAD_DEVICE Real numerator(Real grad) const { return grad; }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    return sum + weights[0] * delta;
  }
  HIPGRAD_DEVICE Real bend(Real /*ratio*/) const { return 1; }
};

// p = 3 and 4. The weight is the (p-1)th root of the gradient over d, so that one multiplication
// both applies the gradient and keeps the power in range.
template <class Real, int kP>
struct IntegerPowerNorm : NormDefaults<Real> {
  using Weights = Array<Real, 1>;
  static constexpr bool kCurved = true;
  static constexpr bool kQuotient = true;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + delta * delta * bend(delta);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return kP == 3 ? cbrt(sum) : sqrt(sqrt(sum));
  }
  HIPGRAD_DEVICE bool trusts(Real sum, Scale<Real> /*largest*/) const {
    return !(sum < kSmallest<Real> * Real{0x1p26} || sum == kInfinity<Real>);
  }
  HIPGRAD_DEVICE Real divisor(Real distance) const { return distance; }
  HIPGRAD_DEVICE Real numerator(Real grad) const {
    return kP == 3 ? signed_sqrt(grad) : cbrt(grad);
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    const Real scaled = weights[0] * delta;
    return sum + scaled * bend(scaled);
  }
  HIPGRAD_DEVICE Real bend(Real ratio) const { return kP == 3 ? fabs(ratio) : ratio * ratio; }
};

// p = 1.5, whose slope is a square root. That is one transcendental instruction, where a power is
// two.
template <class Real>
struct ThreeHalvesNorm : NormDefaults<Real> {
  using Weights = Array<Real, 2>;
  static constexpr bool kCurved = true;

  // It is NaN for an infinite x.
  static HIPGRAD_DEVICE Real root(Real x) { return x * fast_rsqrt(fmax(fabs(x), kSmallest<Real>)); }

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + delta * root(delta);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return cbrt(sum) * cbrt(sum);
  }
  HIPGRAD_DEVICE bool trusts(Real sum, Scale<Real> /*largest*/) const {
    return sum >= kSmallest<Real> * Real{0x1p26} && sum < kInfinity<Real>;
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {grad, distance == 0
                      ? 0
                      : fast_rsqrt(distance < kSmallest<Real> ? kSmallest<Real> : distance)};
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    return sum + weights[0] * (weights[1] * root(delta));
  }
  HIPGRAD_DEVICE Real bend(Real ratio) const { return ratio == 0 ? 0 : 1 / sqrt(fabs(ratio)); }
};

// Every feature that ties for the largest difference gets the whole gradient, as in torch.
template <class Real>
struct Chebyshev : NormDefaults<Real> {
  using Combine = MaxMagnitude;
  using Weights = Array<Real, 2>;

  HIPGRAD_DEVICE Real add(Real largest, Real delta, Scale<Real> /*largest*/) const {
    return max_magnitude(largest, delta);
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {distance == 0 ? 0 : grad, distance};
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    return fabs(delta) == weights[1] ? sum + weights[0] * copysign(Real{1}, delta) : sum;
  }
};

// Any other p. Differences are divided by the largest, so no power leaves the range.
template <class Real, bool kLifts = true>
struct Minkowski : NormDefaults<Real> {
  using Weights = Array<Real, 3>;
  using NormDefaults<Real>::p;
  static constexpr bool kCurved = true;
  static constexpr bool kScaled = true;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> largest) const {
    return sum + Ratio<Real, kLifts>::of(fabs(delta), largest).to_the(p);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> largest) const {
    return unscale(sum, largest.divisor, p);
  }
  // Near the bottom of the range, the inverse or the Newton step's residual is not exact enough.
  HIPGRAD_DEVICE bool trusts(Real /*sum*/, Scale<Real> largest) const {
    return !(largest.divisor > 0 && largest.divisor < kSmallest<Real> * Real{0x1p60});
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {distance == 0 ? 0 : grad, distance, Scale<Real>::of(distance).inverse};
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    const auto ratio = Ratio<Real, kLifts>::of(fabs(delta), {weights[1], weights[2]});
    const Real slope = copysign(ratio.to_the(p - 1), delta);  // Under the test, it would branch.
    return sum + weights[0] * (ratio.is_zero() ? 0 : slope);
  }
  HIPGRAD_DEVICE Real bend(Real ratio) const { return ratio == 0 ? 0 : power(fabs(ratio), p - 2); }
};

// The slope of a norm whose weight is a quotient, for any gradient and distance. It keeps the
// square root of the weight and applies it twice, which costs one more multiplication for each
// term.
template <class Norm>
struct WideRange : Norm {
  using Real = typename Norm::Real;
  using Weights = typename Norm::Weights;
  static constexpr bool kQuotient = false;

  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {root_of_quotient(Norm::numerator(grad), Norm::divisor(distance))};
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta) const {
    return Norm::pull(sum, weights, fabs(weights[0]) * delta);
  }
};

// The norm in a form that has weigh() and is right for any gradient and distance.
template <class Norm>
constexpr auto in_wide_range(const Norm& norm) {
  if constexpr (Norm::kQuotient) {
    return WideRange<Norm>{norm};
  } else {
    return norm;
  }
}

// On the host: calls `f` with the metric's norm.
template <class F>
void with_norm(const Metric& metric, DType dtype, F&& f) {
  with_real(dtype, [&]<class Real>(Tag<Real>) {
    const NormDefaults<Real> base{exponent_of<Real>(metric)};
    // From p = 1.25 on, a ratio that underflows has a slope under 2^-31. float64 always lifts.
    if (metric.needs_pow() && metric.p >= 1.25) return f(Minkowski<Real, sizeof(Real) == 8>{base});
    if (metric.needs_pow()) return f(Minkowski<Real>{base});
    if (metric.p == 0) return f(Hamming<Real>{base});
    if (metric.p == 1) return f(Manhattan<Real>{base});
    if (metric.p == 1.5) return f(ThreeHalvesNorm<Real>{base});
    if (metric.p == 2) return f(Euclidean<Real>{base, metric.squared});
    if (metric.p == 3) return f(IntegerPowerNorm<Real, 3>{base});
    if (metric.p == 4) return f(IntegerPowerNorm<Real, 4>{base});
    return f(Chebyshev<Real>{base});
  });
}

}  // namespace hipgrad::hip::distance
