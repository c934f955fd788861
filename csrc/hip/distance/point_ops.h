// The two ops that compute a value for each coordinate, which all strategies share: the gradient
// and the Hessian-vector product. Each value is a sum over the point's pairs. weigh() computes a
// pair's weights once, and add_gradient() then adds the pair's term for each feature.
#pragma once

#include "hip/common/indexer.h"
#include "hip/distance/strategies.h"
#include "hip/points/norms.h"

namespace hipgrad::hip::distance {

// What the pair arrays hold for one pair. A pair whose inputs are all zero contributes nothing.
template <class Real>
struct PairInputs {
  Real grad, distance, tangent;
};

template <class Norm>
struct Gradient {
  using Real = typename Norm::Real;
  using Weights = typename Norm::Weights;
  static constexpr int kPlanes = 1;
  static constexpr bool kCostly = Norm::kScaled;
  // Whether a weight can overflow or underflow. weigh() then sets `failed`, and the pair must fall
  // back to wide_range().
  static constexpr bool kMayFail = Norm::kQuotient;

  Norm norm;

  constexpr auto wide_range() const {
    return Gradient<decltype(in_wide_range(norm))>{in_wide_range(norm)};
  }
  template <class F>
  HIPGRAD_DEVICE void with_constant_p(F f) const {
    hip::with_constant_p(norm, [&]<class Same>(const Same& same) { f(Gradient<Same>{same}); });
  }

  HIPGRAD_DEVICE Weights weigh(PairInputs<Real> pair, bool& failed) const {
    if constexpr (kMayFail) {
      // A subnormal weight above kLeastWeight keeps enough bits. A smaller weight fails only if its
      // numerator is a normal number, so that vanishing gradients stay on the fast path.
      constexpr Real kLeastWeight = kSmallest<Real> / 128;
      const Real numerator = norm.numerator(pair.grad), divisor = norm.divisor(pair.distance);
      const Real quotient = numerator * fast_inverse(divisor);
      const Real weight = divisor == 0 ? 0 : quotient;
      // Bitwise operators do not short-circuit, so the test needs no branch.
      const bool matters = fabs(numerator) >= kSmallest<Real>;
      const bool underflows = fabs(quotient) < kLeastWeight, overflows = !is_finite(weight);
      failed |= overflows | (underflows & matters);
      return {weight};
    } else {
      return norm.weigh(pair.grad, pair.distance);
    }
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta, Real /*motion*/) const {
    return norm.add_gradient(sum, weights, delta);
  }
};

// The Hessian-vector product. In the notation of norms.h, the slope's derivative along a direction
// is (p - 1) / d * |r|^(p-2) * (motion - r * tangent), where `motion` is the difference of the two
// points' directions. Every p shares the kernels of Minkowski.
template <class Norm>
struct Curvature {
  using Real = typename Norm::Real;
  using Weights = Array<Real, 4>;
  static constexpr int kPlanes = 2;
  static constexpr bool kCostly = true;
  static constexpr bool kMayFail = false;

  Norm norm;

  HIPGRAD_DEVICE Curvature wide_range() const { return *this; }
  template <class F>
  HIPGRAD_DEVICE void with_constant_p(F f) const {
    norm.p == 2 ? f(Curvature<Euclidean<Real>>{}) : f(*this);
  }

  HIPGRAD_DEVICE Weights weigh(PairInputs<Real> pair, bool& /*failed*/) const {
    return {root_of_quotient(pair.grad * (norm.p - 1), pair.distance), pair.distance,
            Scale<Real>::of(pair.distance).inverse, pair.tangent};
  }
  HIPGRAD_DEVICE Real add_gradient(Real sum, Weights weights, Real delta, Real motion) const {
    const Real ratio = Scale<Real>{weights[1], weights[2]}.divide(delta);
    const Real curvature = norm.second_derivative(ratio) * (motion - ratio * weights[3]);
    return sum + weights[0] * (fabs(weights[0]) * curvature);
  }
};

template <class F>
void with_gradient_op(const PointProblem& problem, F&& f) {
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    if constexpr (Norm::kSloped) f(Gradient<Norm>{norm});
  });
}

template <class F>
void with_point_op(const PointProblem& problem, F&& f) {
  if (problem.own.direction == nullptr) return with_gradient_op(problem, f);
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    f(Curvature<Minkowski<Real>>{{{exponent_of<Real>(problem.metric)}}});
  });
}

// Whether a tile has pairs in which the own point is the row, and pairs in which it is the column.
struct Sides {
  bool row, column;
};

// A PointProblem, as its kernels take it.
struct PointArgs {
  DType dtype;
  Side side;
  int64_t features, pair_rows;
  Points own, other;
  const void *grad, *distance, *tangent;
  PairLayout grad_layout, saved_layout;
  Sink sink;
  Indexer<4> kept, summed;

  static PointArgs of(const PointProblem& problem, const Sink& sink, const Limits& limits) {
    return {problem.dtype,
            problem.side,
            problem.features,
            problem.pair_rows,
            problem.own,
            problem.other,
            problem.grad,
            problem.distance,
            problem.tangent,
            problem.grad_layout,
            problem.saved_layout,
            sink,
            Indexer<4>(problem.kept, limits),
            Indexer<4>(problem.summed, limits)};
  }

  // Each operand's offset in entry `index` of the summed batch dimensions.
  HIPGRAD_DEVICE Array<int64_t, 4> offsets(const Array<int64_t, 4>& base, int64_t index) const {
    const auto within = summed.in_less_code(index);
    return {base[0], base[1] + within[1], base[2] + within[2], base[3] + within[3]};
  }

  template <class Real>
  HIPGRAD_DEVICE Real coordinate(const Points& points, int64_t offset, int64_t point,
                                 int64_t feature) const {
    return load_as<Real>(points.data, dtype,
                         offset + point * points.row_stride + feature * points.feature_stride);
  }

  // Reads one pair, which must exist, from the pair arrays at these offsets.
  template <class Real, bool kTangent>
  HIPGRAD_DEVICE PairInputs<Real> pair(const Array<int64_t, 4>& offsets, int64_t own_index,
                                       int64_t other_index) const {
    const bool own_is_row = side == Side::kBoth ? own_index < other_index : side == Side::kRow;
    const int64_t row = own_is_row ? own_index : other_index;
    const int64_t column = own_is_row ? other_index : own_index;
    const int64_t saved = offsets[PointProblem::kSaved] + saved_layout(row, column);
    return {load_as<Real>(grad, dtype, offsets[PointProblem::kGrad] + grad_layout(row, column)),
            distance != nullptr ? static_cast<const Real*>(distance)[saved] : 0,
            kTangent ? static_cast<const Real*>(tangent)[saved] : 0};
  }

  HIPGRAD_DEVICE Sides sides(int64_t first_own, int owns, int64_t first_other, int others) const {
    if (side != Side::kBoth) return {side == Side::kRow, side == Side::kColumn};
    return {first_other + others > first_own, first_other < first_own + owns};
  }

  // How many other points the own points from `first` on are paired with.
  HIPGRAD_DEVICE int64_t partners(int64_t first) const {
    return side == Side::kBoth && first >= pair_rows ? pair_rows : other.count;
  }
};

}  // namespace hipgrad::hip::distance
