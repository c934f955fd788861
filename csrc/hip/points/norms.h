// The arithmetic of each p-norm. Let delta = a - b, let d be its norm, and let r = delta / d. The
// derivative of d with respect to one feature is the "slope", sign(r) |r|^(p-1). A norm has:
//
//   add, finish        accumulate the sum over features, and take its root
//   is_in_range        says whether the sum stayed in range; if not, rescaled_norm() recomputes it
//   weigh              gives the weights that all features of a pair share, from its gradient and d
//   add_gradient       adds one feature's gradient term, gradient * slope, using those weights
//   second_derivative  gives the factor |r|^(p-2) of the second derivative, where there is one
//
// The weights from weigh(0, 0) must give gradient terms of zero, because repeated points and
// padding get those weights. If kQuotient, the weight is numerator(gradient) / d, and pairs for
// which that quotient overflows or underflows fall back to WideRange.
#pragma once

#include <algorithm>
#include <numbers>

#include "hip/common/reduce.h"
#include "hip/platform/array.h"
#include "hip/points/points.h"

namespace hipgrad::hip {

// A divisor with its inverse, for dividing many numbers by it.
template <class Real>
struct Scale {
  Real divisor, inverse;

  static HIPGRAD_DEVICE Scale of(Real divisor) {
    const Real inverse = fast_divide(Real{1}, divisor);
    return {divisor, divisor == 0 ? 0 : inverse > kLargest<Real> ? kLargest<Real> : inverse};
  }

  // One Newton step makes divisor / divisor exactly 1. A large exponent would magnify any error in
  // that quotient.
  HIPGRAD_DEVICE Real divide(Real x) const {
    const Real quotient = x * inverse;
    return fma(fma(-quotient, divisor, x), inverse, quotient);
  }
};

template <class Real>
HIPGRAD_DEVICE Real power(Real base, Real exponent) {
  return fast_exp2(exponent * fast_log2(base));
}

// The ratio of two magnitudes, to be raised to a power. A ratio that underflows can still matter if
// the exponent is small, so it is scaled up by a power of two.
template <class Real>
struct Ratio {
  Real lifted, log_of_lift;

  static HIPGRAD_DEVICE Ratio of(Real x, Scale<Real> scale) {
    constexpr Real kLift = 1 / (2 * kSmallest<Real>);
    constexpr Real kLogOfLift = -std::numeric_limits<Real>::min_exponent;
    const bool tiny = x * scale.inverse < kSmallest<Real>;
    // The clamp keeps x * kLift finite. With a tiny ratio, x exceeds 4 only if the inverse is 0, as
    // it is for a divisor of 0.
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

// The square root of zero or of a normal number, without the branch that sqrt() has for other
// inputs.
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

// The signed square root of a / b, which is in range even where a / b is not. It is 0 if b is 0.
template <class Real>
HIPGRAD_DEVICE Real root_of_quotient(Real a, Real b) {
  return b == 0 ? 0 : fast_divide(signed_sqrt(a), sqrt(b));
}

// Returns largest * sum^(1/p). The gradient magnifies the result's relative error about p times, so
// for a large p the formula rounds only once. For a small p the root is applied as two factors,
// because the root alone can overflow when the result fits.
template <class Real>
HIPGRAD_DEVICE Real unscale(Real sum, Real largest, Real p) {
  if (largest == 0 || !is_finite(largest)) return largest;
  const Real log2_root = fast_divide(fast_log2(sum), p);
  if (p > 4) return fma(largest, expm1(log2_root * std::numbers::ln2_v<Real>), largest);
  const Real factor = fast_exp2(log2_root / 2);
  return largest * factor * factor;
}

// Returns p as a Real, clamped to the range outside of which the distance no longer changes at that
// precision.
template <class Real>
Real exponent_of(const Metric& metric) {
  if (metric.is_max()) return kInfinity<Real>;
  const double largest = 4 / std::numeric_limits<Real>::epsilon();
  return static_cast<Real>(std::min(std::max<double>(metric.p, kSmallest<Real>), largest));
}

// The p-norm of value(first), value(first + lanes), ..., computed by `lanes` lanes together. This
// fallback is slow, but is correct whenever the result fits in Real.
template <class Real, class Value>
HIPGRAD_DEVICE Real rescaled_norm(int64_t first, int64_t end, int lanes, Real p, Value value) {
  Real largest = 0;
#pragma unroll 4
  for (int64_t k = first; k < end; k += lanes) largest = max_magnitude(largest, value(k));
  largest = reduce_lanes(largest, lanes, MaxMagnitude{});

  const bool settled = largest == 0 || !is_finite(largest) || !is_finite(p);
  double sum = 0;
#pragma unroll 1
  for (int64_t k = first; k < end && !settled; k += lanes) {
    const Real size = fabs(value(k)), ratio = size / largest;
    const bool tiny = ratio < kSmallest<Real>;
    const Real log2_ratio = fast_log2(tiny ? size : ratio) - (tiny ? fast_log2(largest) : 0);
    sum += p == 2 ? ratio * ratio : fast_exp2(p * log2_ratio);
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
  static constexpr bool kQuotient = false;
  static constexpr bool kScaled = false;  // whether a first pass finds the largest difference
  static constexpr bool kCommon = false;  // whether it is used enough to deserve more kernels

  Real p;

  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const { return sum; }
  HIPGRAD_DEVICE bool is_in_range(Real /*sum*/, Scale<Real> /*largest*/) const { return true; }
};

template <class Real>
struct Hamming : NormDefaults<Real> {
  static constexpr bool kSloped = false;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + (fabs(delta) > 0 ? 1 : delta);  // A delta that is added is 0 or NaN.
  }
};

template <class Real>
struct Manhattan : NormDefaults<Real> {
  using Weights = Array<Real, 1>;
  static constexpr bool kCommon = true;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + fabs(delta);
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real /*distance*/) const { return {grad}; }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    return fabs(delta) > 0 ? sum + weights[0] * copysign(Real{1}, delta) : sum;
  }
};

template <class Real>
struct Euclidean : NormDefaults<Real> {
  using Weights = Array<Real, 1>;
  static constexpr bool kQuotient = true;
  static constexpr bool kCommon = true;
  static constexpr Real p = 2;  // As a constant, it leaves the powers out of rescaled_norm().

  bool squared;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return fma(delta, delta, sum);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return squared ? sum : normal_sqrt(sum);
  }
  HIPGRAD_DEVICE bool is_in_range(Real sum, Scale<Real> /*largest*/) const {
    // Bitwise operators do not short-circuit, so the test needs no branch.
    const bool overflows = sum == kInfinity<Real>, tiny = sum < kSmallest<Real>, positive = sum > 0;
    return squared | !(overflows | (tiny & positive));
  }
  // A squared distance has the slope 2 delta, so its divisor is 0.5 and no distance is saved.
  HIPGRAD_DEVICE Real divisor(Real distance) const { return squared ? Real{0.5} : distance; }
  HIPGRAD_DEVICE Real numerator(Real grad) const { return grad; }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    return sum + weights[0] * delta;
  }
  HIPGRAD_DEVICE Real second_derivative(Real /*ratio*/) const { return 1; }
};

// The norms for p = 3 and 4. The weight is gradient^(1/(p-1)) / d, so that one multiplication of
// delta both applies the gradient and keeps the power of delta in range. The two share their
// kernels, which have kP = 0, and call with_constant_p() around their innermost loops.
template <class Real, int kP = 0>
struct IntegerPowerNorm : NormDefaults<Real> {
  using Weights = Array<Real, 1>;
  static constexpr bool kQuotient = true;

  HIPGRAD_DEVICE bool is_cubic() const { return kP == 0 ? this->p == 3 : kP == 3; }

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + delta * delta * other_factors(delta);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return is_cubic() ? cbrt(sum) : sqrt(sqrt(sum));
  }
  HIPGRAD_DEVICE bool is_in_range(Real sum, Scale<Real> /*largest*/) const {
    return !(sum < kSmallest<Real> * Real{0x1p26} || sum == kInfinity<Real>);
  }
  HIPGRAD_DEVICE Real divisor(Real distance) const { return distance; }
  HIPGRAD_DEVICE Real numerator(Real grad) const {
    return is_cubic() ? signed_sqrt(grad) : cbrt(grad);
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    const Real scaled = weights[0] * delta;
    return sum + scaled * other_factors(scaled);
  }
  // |x|^(p-2)
  HIPGRAD_DEVICE Real other_factors(Real x) const { return is_cubic() ? fabs(x) : x * x; }
};

// In a kernel: calls `f` with the norm in a form that has no choice left to make for each term.
template <class Norm, class F>
HIPGRAD_DEVICE void with_constant_p(const Norm& norm, F f) {
  f(norm);
}

template <class Real, class F>
HIPGRAD_DEVICE void with_constant_p(const IntegerPowerNorm<Real>& norm, F f) {
  norm.is_cubic() ? f(IntegerPowerNorm<Real, 3>{{3}}) : f(IntegerPowerNorm<Real, 4>{{4}});
}

// The norm for p = 1.5, whose slope is a square root. That takes one transcendental instruction,
// where a general power takes two.
template <class Real>
struct ThreeHalvesNorm : NormDefaults<Real> {
  using Weights = Array<Real, 2>;

  // The square root of |x|. It is not finite for an infinite x.
  static HIPGRAD_DEVICE float root(float x) { return flushing_sqrt(fabs(x)); }
  static HIPGRAD_DEVICE double root(double x) {
    return fabs(x) * fast_rsqrt(fabs(x) < kSmallest<double> ? kSmallest<double> : fabs(x));
  }

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> /*largest*/) const {
    return sum + fabs(delta) * root(delta);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> /*largest*/) const {
    return cbrt(sum) * cbrt(sum);
  }
  HIPGRAD_DEVICE bool is_in_range(Real sum, Scale<Real> /*largest*/) const {
    return sum >= kSmallest<Real> * Real{0x1p26} && sum < kInfinity<Real>;
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    const Real inverse = fast_rsqrt(distance < kSmallest<Real> ? kSmallest<Real> : distance);
    return {grad, distance == 0 || distance == kInfinity<Real> ? 0 : inverse};
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    return sum + weights[0] * (copysign(weights[1], delta) * root(delta));
  }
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
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    return fabs(delta) == weights[1] ? sum + weights[0] * copysign(Real{1}, delta) : sum;
  }
};

// The norm for any other p. Differences are divided by the largest one, so that no power overflows
// and the largest term cannot underflow.
template <class Real>
struct Minkowski : NormDefaults<Real> {
  using Weights = Array<Real, 3>;
  using NormDefaults<Real>::p;
  static constexpr bool kScaled = true;

  HIPGRAD_DEVICE Real add(Real sum, Real delta, Scale<Real> largest) const {
    return sum + Ratio<Real>::of(fabs(delta), largest).to_the(p);
  }
  HIPGRAD_DEVICE Real finish(Real sum, Scale<Real> largest) const {
    return unscale(sum, largest.divisor, p);
  }
  // If the largest difference is close to underflow, its inverse or the residual of the Newton step
  // is not accurate enough.
  HIPGRAD_DEVICE bool is_in_range(Real /*sum*/, Scale<Real> largest) const {
    return !(largest.divisor > 0 && largest.divisor < kSmallest<Real> * Real{0x1p60});
  }
  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {distance == 0 ? 0 : grad, distance, Scale<Real>::of(distance).inverse};
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    const auto ratio = Ratio<Real>::of(fabs(delta), {weights[1], weights[2]});
    // The slope is computed unconditionally, because the select below would otherwise be a branch.
    const Real slope = copysign(ratio.to_the(p - 1), delta);
    return sum + weights[0] * (ratio.is_zero() ? 0 : slope);
  }
  HIPGRAD_DEVICE Real second_derivative(Real ratio) const {
    return p == 2 ? 1 : ratio == 0 ? 0 : power(fabs(ratio), p - 2);
  }
};

// The fallback for a norm whose weight is a quotient, which is correct for any gradient and
// distance. It keeps the square root of the weight and applies that root twice, which costs one
// more multiplication for each term.
template <class Norm>
struct WideRange : Norm {
  using Real = typename Norm::Real;
  using Weights = typename Norm::Weights;
  static constexpr bool kQuotient = false;

  HIPGRAD_DEVICE Weights weigh(Real grad, Real distance) const {
    return {root_of_quotient(Norm::numerator(grad), Norm::divisor(distance))};
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta) const {
    return Norm::add_gradient(sum, weights, fabs(weights[0]) * delta);
  }
};

// Returns the norm in a form that has weigh() and is correct for any gradient and distance.
template <class Norm>
constexpr auto in_wide_range(const Norm& norm) {
  if constexpr (Norm::kQuotient) {
    return WideRange<Norm>{norm};
  } else {
    return norm;
  }
}

// On the host: calls `f` with the metric's norm. Unless kFastPowers, p = 1.5, 3 and 4 count as any
// other p, which is enough for the operations that few programs spend time in.
template <bool kFastPowers = true, class F>
void with_norm(const Metric& metric, DType dtype, F&& f) {
  with_real(dtype, [&]<class Real>(Tag<Real>) {
    const NormDefaults<Real> base{exponent_of<Real>(metric)};
    if (metric.p == 0) return f(Hamming<Real>{base});
    if (metric.p == 1) return f(Manhattan<Real>{base});
    if (metric.p == 2) return f(Euclidean<Real>{base, metric.squared});
    if (metric.is_max()) return f(Chebyshev<Real>{base});
    if constexpr (kFastPowers) {
      if (metric.p == 1.5) return f(ThreeHalvesNorm<Real>{base});
      if (!metric.needs_pow()) return f(IntegerPowerNorm<Real>{base});
    }
    f(Minkowski<Real>{base});
  });
}

}  // namespace hipgrad::hip
