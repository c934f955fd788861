// The ops that compute a value for each pair (the distance or a derivative), which all strategies
// share. A kernel passes two functions to an op's run():
//
//   sweep(combine, add)   runs sum[q] = add(norm, q, sum[q], delta, motion) over the features of
//                         each of the thread's pairs q. `norm` is the op's, or its equivalent from
//                         with_constant_p(). `delta` is the difference of the two points. `motion`
//                         is the difference of their directions, or with a second direction the
//                         product of two such differences.
//   saved(q)              returns the distance of pair q, from the forward pass.
#pragma once

#include "hip/common/indexer.h"
#include "hip/distance/strategies.h"
#include "hip/points/norms.h"

namespace hipgrad::hip::distance {

template <class Real>
HIPGRAD_DEVICE void store(const Sink& sink, int64_t index, Real value) {
  store_as(sink.data, sink.dtype, index, value);
  if (sink.unrounded != nullptr) static_cast<Real*>(sink.unrounded)[index] = value;
}

template <class Real, int kPairs>
struct PairValues {
  Array<Real, kPairs> value;
  uint32_t out_of_range;  // a bit for each pair whose sum left the range and must be recomputed
};

template <class Norm>
struct Distance {
  using Real = typename Norm::Real;
  static constexpr int kPlanes = 1;
  static constexpr bool kCostly = Norm::kScaled;

  Norm norm;

  template <int kPairs, class Sweep, class Saved>
  HIPGRAD_DEVICE PairValues<Real, kPairs> run(Sweep sweep, Saved /*saved*/) const {
    Array<Scale<Real>, kPairs> scale{};
    if constexpr (Norm::kScaled) {
      const auto largest = sweep(MaxMagnitude{}, [](const auto&, int, Real most, Real delta, Real) {
        return max_magnitude(most, delta);
      });
#pragma unroll
      for (int q = 0; q < kPairs; ++q) scale[q] = Scale<Real>::of(largest[q]);
    }
    const auto sum =
        sweep(typename Norm::Combine{}, [&](const auto& same, int q, Real so_far, Real delta,
                                            Real) { return same.add(so_far, delta, scale[q]); });
    PairValues<Real, kPairs> result{};
#pragma unroll
    for (int q = 0; q < kPairs; ++q) {
      result.value[q] = norm.finish(sum[q], scale[q]);
      if (!norm.is_in_range(sum[q], scale[q])) result.out_of_range |= 1U << q;
    }
    return result;
  }
};

template <class Norm>
struct Tangent {
  using Real = typename Norm::Real;
  static constexpr int kPlanes = 2;
  static constexpr bool kCostly = true;

  Norm norm;

  template <int kPairs, class Sweep, class Saved>
  HIPGRAD_DEVICE PairValues<Real, kPairs> run(Sweep sweep, Saved saved) const {
    const auto slope = in_wide_range(norm);
    Array<typename Norm::Weights, kPairs> weights;
#pragma unroll
    for (int q = 0; q < kPairs; ++q) weights[q] = slope.weigh(1, saved(q));
    return {sweep(Plus{},
                  [&](const auto&, int q, Real so_far, Real delta, Real motion) {
                    return so_far + slope.add_gradient(0, weights[q], delta) * motion;
                  }),
            0};
  }
};

// The sum over features of |r|^(p-2) times `motion` for each of two directions. This is the only
// term of a second directional derivative that cannot be computed from the two tangents.
template <class R>
struct SecondDerivative {
  using Real = R;
  static constexpr int kPlanes = 3;
  static constexpr bool kCostly = true;

  Minkowski<Real> norm;

  template <int kPairs, class Sweep, class Saved>
  HIPGRAD_DEVICE PairValues<Real, kPairs> run(Sweep sweep, Saved saved) const {
    Array<Scale<Real>, kPairs> distance;
#pragma unroll
    for (int q = 0; q < kPairs; ++q) distance[q] = Scale<Real>::of(saved(q));
    return {sweep(Plus{},
                  [&](const auto&, int q, Real so_far, Real delta, Real motions) {
                    return so_far + norm.second_derivative(distance[q].divide(delta)) * motions;
                  }),
            0};
  }
};

template <class F>
void with_pair_op(const PairProblem& problem, F&& f) {
  if (problem.rows.second_direction != nullptr) {
    return with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
      f(SecondDerivative<Real>{{{exponent_of<Real>(problem.metric)}}});
    });
  }
  if (problem.rows.direction == nullptr)
    return with_norm(problem.metric, problem.dtype,
                     [&]<class Norm>(Norm norm) { f(Distance<Norm>{norm}); });
  with_norm</*kFastPowers=*/false>(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    if constexpr (Norm::kSloped) f(Tangent<Norm>{norm});
  });
}

// A PairProblem, as its kernels take it.
struct PairArgs {
  DType dtype;
  int64_t features, features_per_split, pairs;  // pairs of one batch entry
  Points rows, columns;
  PairLayout layout;
  const void* distance;
  Sink sink;
  Indexer<2> batch;

  static PairArgs of(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                     const Limits& limits) {
    const int64_t columns = problem.columns.count;
    return {problem.dtype,
            problem.features,
            plan.features_per_split,
            pair_count(problem.rows.count, columns, problem.condensed),
            problem.rows,
            problem.columns,
            PairLayout::dense(columns, problem.condensed),
            problem.distance,
            sink,
            Indexer<2>(problem.batch, limits)};
  }

  HIPGRAD_DEVICE int64_t split_end(int64_t begin) const {
    return begin + features_per_split < features ? begin + features_per_split : features;
  }

  template <class Real>
  HIPGRAD_DEVICE Real saved(int64_t index) const {
    return distance != nullptr ? static_cast<const Real*>(distance)[index] : 0;
  }

  // Recomputes the distance of the points at these offsets over features [begin, end), in one
  // thread and without overflow or underflow.
  template <class Real>
  HIPGRAD_DEVICE Real recompute(int64_t row, int64_t column, int64_t begin, int64_t end,
                                Real p) const {
    return rescaled_norm(begin, end, 1, p, [&](int64_t k) {
      Real delta;
      with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
        delta = widen(static_cast<const T*>(rows.data)[row + k * rows.feature_stride]) -
                widen(static_cast<const T*>(columns.data)[column + k * columns.feature_stride]);
      });
      return delta;
    });
  }
};

struct Position {
  int64_t row, column;
};

// The position of element `index` in a row-major upper triangle that includes the diagonal and is
// `width` wide.
HIPGRAD_DEVICE Position triangle_position(int64_t index, int64_t width) {
  const auto start = [&](int64_t row) { return row * width - (row * (row - 1) >> 1); };
  const int64_t span = 2 * width + 1;
  const float root = sqrt(static_cast<float>(span * span - 8 * index));
  auto row = static_cast<int64_t>((static_cast<float>(span) - root) / 2);
  while (start(row) > index) --row;
  while (start(row + 1) <= index) ++row;
  return {row, row + index - start(row)};
}

}  // namespace hipgrad::hip::distance
