// The first and second derivatives of distances, made of the operators in ops.h.
#pragma once

#include <ATen/ops/zeros_like.h>

#include "common/function.h"
#include "distance/ops.h"

namespace hipgrad::distance {

using at::Tensor;
using at::TensorList;

// The derivative operators at one set of points. The distances are a cache and not an autograd
// input, because the operators already account for how the distances depend on the points. Every
// list has a tensor for each side, and an undefined tensor stands for zero.
struct Derivatives {
  Metric metric;
  TensorList points;
  Tensor cache;
  int64_t compute_mode = kDifferences;  // used only by gradient()

  // Whether the cache is usable. Our forward saves no distances if the gradient does not need them,
  // and for a half type ATen saves rounded distances. In both cases distance() recomputes them.
  bool is_cached() const {
    return cache.defined() && cache.scalar_type() == real_type(cache.scalar_type());
  }
  Tensor distance() const {
    if (metric.is_sum()) return {};
    if (is_cached()) return cache.detach();
    Tensors constants;
    for (const Tensor& side : points) constants.push_back(side.detach());
    return forward_op().call(constants, metric.p, false, /*save=*/true, kDifferences).back();
  }

  // The Jacobian times `directions` (a JVP).
  Tensor tangent(TensorList directions) const {
    if (!any_defined(directions)) return {};
    return tangent_op().call(points, filled(directions), if_defined(distance()), metric.p,
                             metric.squared);
  }

  // The transposed Jacobian times `grad` (a VJP).
  Tensors gradient(const Tensor& grad, SideMask mask) const {
    if (!grad.defined() || mask == SideMask{}) return Tensors(points.size());
    const bool needed = is_cached() || !recomputes_distances(points, metric.p);
    return by_side(backward_op().call(grad, points, needed ? if_defined(distance()) : std::nullopt,
                                      metric.p, metric.squared, mask, compute_mode),
                   mask, points.size());
  }

  // The Hessian of sum(grad * distances), times `directions`.
  Tensors curvature(const Tensor& grad, TensorList directions, SideMask mask) const {
    if (!grad.defined() || !any_defined(directions) || mask == SideMask{})
      return Tensors(points.size());
    const Tensors along = filled(directions);
    // The gradient of a squared distance is linear in the points.
    if (metric.squared) return Derivatives{metric, along}.gradient(grad, mask);
    if (metric.is_piecewise_linear()) return filled(Tensors(points.size()));
    return by_side(curvature_op().call(grad, points, along, distance(), metric.p, mask), mask,
                   points.size());
  }

  // Each distance's second derivative along two directions.
  Tensor second_tangent(TensorList first, TensorList second) const {
    if (!any_defined(second) || metric.is_piecewise_linear()) return {};
    if (metric.squared) return Derivatives{metric, first}.tangent(second);
    return tangent_op().call(points, joined({first, filled(second)}), distance(), metric.p, false);
  }

  Tensors filled(TensorList directions) const {
    Tensors all = directions.vec();
    for (size_t side = 0; side < all.size(); ++side) {
      if (!all[side].defined()) all[side] = at::zeros_like(points[side]);
    }
    return all;
  }
};

}  // namespace hipgrad::distance
