// The distance family's private operators, and the checked form of their arguments.
//
// `points` is {input} for pdist and {x1, x2} for cdist. With J the Jacobian of the distances:
//
//   _distance            the distances; with `save`, also their float32 form if they were rounded
//   _distance_backward   J^T grad, for each tensor in `mask`
//   _distance_tangent    J directions
//   _distance_curvature  the Hessian of sum(grad * distances) times directions, for each in `mask`
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <vector>

#include "common/call.h"
#include "common/checks.h"
#include "hip/distance/distance.h"

namespace hipgrad::distance {

using hip::distance::Metric;
using Mask = std::array<bool, 2>;
using Tensors = std::vector<at::Tensor>;
using Saved = std::optional<at::Tensor>;

using ForwardOp = Tensors(at::TensorList points, double p, bool squared, bool save);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const Saved& distance,
                           double p, bool squared, Mask mask);
using TangentOp = at::Tensor(at::TensorList points, at::TensorList directions,
                             const Saved& distance, double p, bool squared);
using CurvatureOp = Tensors(const at::Tensor& grad, at::TensorList points,
                            at::TensorList directions, const at::Tensor& distance, double p,
                            Mask mask);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_distance");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_distance_backward");
  return op;
}

inline const auto& tangent_op() {
  static const auto op = find_op<TangentOp>("hipgrad::_distance_tangent");
  return op;
}

inline const auto& curvature_op() {
  static const auto op = find_op<CurvatureOp>("hipgrad::_distance_curvature");
  return op;
}

at::Tensor pdist(const at::Tensor& input, double p, bool squared);
at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, double p,
                 std::optional<std::string_view> compute_mode, bool squared);

// Checked points. The functions check a derivative's other arguments against them.
struct Geometry {
  Geometry(at::TensorList points, Metric metric);

  void check_grad(const at::Tensor& grad) const;
  void check_directions(at::TensorList directions) const;
  void check_mask(Mask mask) const;
  void check_curved() const;
  // Returns it contiguous, or undefined if the metric does not need it.
  at::Tensor checked_distance(const Saved& distance) const;

  bool is_empty() const { return features == 0 || c10::multiply_integers(shape) == 0; }
  // Whether every derivative is zero, with nothing to compute.
  bool is_flat() const { return is_empty() || metric.p == 0; }
  // Whether the forward pass returns the distances twice.
  bool saves_copy(bool save) const {
    return save && !metric.is_sum() && dtype() != real_type(dtype());
  }
  at::ScalarType dtype() const { return points[0].scalar_type(); }
  // Zeros in the shape of each tensor in `mask`.
  Tensors zero_gradients(Mask mask, at::ScalarType dtype) const;

  at::TensorList points;
  Metric metric;
  bool condensed;
  Checks checks;
  int64_t rows = 0, columns = 0, features = 0;
  at::DimVector batch, shape;  // the broadcast batch dimensions; the result's shape
};

}  // namespace hipgrad::distance
