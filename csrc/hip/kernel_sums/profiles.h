// The kernel functions, which the code calls profiles. Each is written once, as a template that
// works both on the GPU's floats and on the host's jets (tensors with their derivatives). Plain
// C++.
#pragma once

#include <concepts>
#include <numbers>
#include <string_view>
#include <tuple>

#include "hip/platform/runtime.h"

namespace hipgrad::hip::kernel_sums {

// A radius is a distance divided by the lengthscale. `inverse` is defined as 0 at a radius of 0, so
// a kernel function with a cusp there gets a derivative of 0.
template <class V>
struct Radius {
  V square, length, inverse;
};

// A kernel function's value is factor * exp(exponent), and its derivative with respect to the
// squared radius is slope * exp(exponent). The exponent is kept separate so that a bias can be
// added to it before the exponential underflows.
template <class V>
struct Terms {
  V factor, exponent, slope;
};

// The cap on the argument of a polynomial that multiplies a decaying exponential. Beyond the cap,
// the exponential is 0, and the polynomial could overflow.
template <class V>
inline constexpr V kCap = sizeof(V) == 4 ? 1e12 : 1e100;

template <std::floating_point V>
HIPGRAD_DEVICE V capped(V t) {
  return t > kCap<V> ? kCap<V> : t;
}

// A profile is smooth if its value and its slope have relative derivatives of about 1 at most, with
// respect to the squared radius.
struct Gaussian {
  static constexpr std::string_view kName = "gaussian";
  static constexpr bool kSmooth = true;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    return {V(1), V(-0.5) * r.square, V(-0.5)};
  }
};

struct Laplacian {
  static constexpr std::string_view kName = "laplacian";
  static constexpr bool kSmooth = false;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    return {V(1), V(-1) * r.length, V(-0.5) * r.inverse};
  }
};

struct Matern32 {
  static constexpr std::string_view kName = "matern32";
  static constexpr bool kSmooth = false;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    const V t = V(std::numbers::sqrt3) * r.length;
    return {V(1) + capped(t), V(-1) * t, V(-1.5)};
  }
};

struct Matern52 {
  static constexpr std::string_view kName = "matern52";
  static constexpr bool kSmooth = true;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    constexpr double kSqrt5 = 2 * std::numbers::phi - 1;
    const V t = V(kSqrt5) * r.length, c = capped(t);
    return {V(1) + c + V(1.0 / 3) * c * c, V(-1) * t, V(-5.0 / 6) * (V(1) + c)};
  }
};

struct Cauchy {
  static constexpr std::string_view kName = "cauchy";
  static constexpr bool kSmooth = true;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    const V value = V(1) / (V(1) + r.square);
    return {value, V(0), V(-1) * value * value};
  }
};

struct Distance {
  static constexpr std::string_view kName = "distance";
  static constexpr bool kSmooth = false;
  template <class V>
  static HIPGRAD_DEVICE Terms<V> at(const Radius<V>& r) {
    return {r.length, V(0), V(0.5) * r.inverse};
  }
};

// A profile is identified by its index in this tuple.
using Profiles = std::tuple<Gaussian, Laplacian, Matern32, Matern52, Cauchy, Distance>;
inline constexpr int kProfiles = std::tuple_size_v<Profiles>, kGaussianProfile = 0,
                     kLaplacianProfile = 1;

template <int kIndex = 0, class F>
HIPGRAD_DEVICE void with_profile(int profile, F&& f) {
  if constexpr (kIndex + 1 < kProfiles) {
    if (profile != kIndex) return with_profile<kIndex + 1>(profile, f);
  }
  f(std::tuple_element_t<kIndex, Profiles>{});
}

}  // namespace hipgrad::hip::kernel_sums
