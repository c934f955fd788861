// The kernel functions, as the GPU evaluates them.
#pragma once

#include "hip/distance/norms.h"
#include "hip/kernel_sums/strategies.h"

namespace hipgrad::hip::kernel_sums {

template <class Real>
inline constexpr Real kLog2e = std::numbers::log2e_v<Real>;

// The shift of a row that has no term yet.
template <class Real>
inline constexpr Real kNoShift = distance::kLargest<Real>;

HIPGRAD_DEVICE float power_of_two(float exponent) { return flushing_exp2(exponent); }
HIPGRAD_DEVICE double power_of_two(double exponent) { return exp2(exponent); }

template <class Real>
struct Evaluator {
  int profile;
  Real scale;  // from a squared distance to a squared radius

  explicit Evaluator(const Kernel& kernel)
      : profile(kernel.profile),
        scale(static_cast<Real>(1 / (kernel.lengthscale * kernel.lengthscale))) {}

  // One branch on the profile serves all of a thread's pairs.
  template <size_t kCount>
  HIPGRAD_DEVICE Array<Terms<Real>, kCount> operator()(const Array<Real, kCount>& squares) const {
    Array<Terms<Real>, kCount> terms;
    with_profile(profile, [&]<class Profile>(Profile) {
#pragma unroll
      for (size_t e = 0; e < kCount; ++e) {
        const Real square = squares[e] * scale;
        const Real inverse = square < distance::kSmallest<Real>
                                 ? 0
                                 : fast_rsqrt(fmin(square, distance::kLargest<Real>));
        terms[e] = Profile::at(Radius<Real>{square, square * inverse, inverse});
      }
    });
    return terms;
  }
};

// An offset that no pair has, if there is none.
inline int64_t offset_or_none(std::optional<int64_t> self_offset) {
  constexpr int64_t kFar = int64_t{1} << 60;
  return std::min(std::max(self_offset.value_or(kFar), -kFar), kFar);
}

}  // namespace hipgrad::hip::kernel_sums
