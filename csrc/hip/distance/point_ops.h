// The two values that a coordinate can have, for any strategy. Each is a sum over the point's
// pairs: weigh() once a pair, and pull() once a pair and feature.
#pragma once

#include "hip/common/indexer.h"
#include "hip/distance/norms.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// What the pair arrays hold for one pair. All zeros contribute nothing.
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

  Norm norm;

  HIPGRAD_DEVICE Weights weigh(PairInputs<Real> pair) const {
    return norm.weigh(pair.grad, pair.distance);
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta, Real /*motion*/) const {
    return norm.pull(sum, weights, delta);
  }
};

// The slope's derivative along a direction is (p - 1) / d * |r|^(p-2) * (motion - r * tangent).
template <class Norm>
struct Curvature {
  using Real = typename Norm::Real;
  using Weights = Array<Real, 4>;
  static constexpr int kPlanes = 2;
  static constexpr bool kCostly = true;

  Norm norm;

  HIPGRAD_DEVICE Weights weigh(PairInputs<Real> pair) const {
    const Real inverse = Scale<Real>::of(pair.distance).inverse;
    return {pair.distance == 0 ? 0 : pair.grad * (norm.p - 1) * inverse, pair.distance, inverse,
            pair.tangent};
  }
  HIPGRAD_DEVICE Real pull(Real sum, Weights weights, Real delta, Real motion) const {
    const Real ratio = Scale<Real>{weights[1], weights[2]}.divide(delta);
    return sum + weights[0] * (norm.bend(ratio) * (motion - ratio * weights[3]));
  }
};

template <class F>
void with_point_op(const PointProblem& problem, F&& f) {
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    if (problem.own.direction == nullptr) {
      if constexpr (Norm::kSloped) f(Gradient<Norm>{norm});
    } else if constexpr (Norm::kCurved) {
      f(Curvature<Norm>{norm});
    }
  });
}

// Takes a block's number apart, from its least digit up.
struct Digits {
  uint32_t rest;

  HIPGRAD_DEVICE uint32_t take(uint32_t base) {
    const uint32_t digit = rest % base;
    rest /= base;
    return digit;
  }
};

// Whether a tile has pairs in which the own point is the row, and the column.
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
    const auto within = summed(index);
    return {base[0], base[1] + within[1], base[2] + within[2], base[3] + within[3]};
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
