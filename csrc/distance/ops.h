// The distance family's private operators, and the checked form of their arguments.
//
// `points` is {input} for pdist and {x1, x2} for cdist. With J the Jacobian of the distances:
//
//   _distance            the distances; with `save`, also their float32 form if they were rounded
//   _distance_backward   J^T grad, for each tensor in `mask`
//   _distance_tangent    J directions; for two sets of directions, the second derivative along both
//   _distance_curvature  the Hessian of sum(grad * distances) times directions, for each in `mask`
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <vector>

#include "common/checks.h"
#include "common/dispatch.h"
#include "hip/distance/distance.h"

namespace hipgrad::distance {

using hip::distance::Metric;
using Mask = std::array<bool, 2>;
using Saved = OptionalTensor;

// torch.cdist's modes, by its own numbers. They say when torch takes a matrix product for p=2, and
// only then may our kernels follow its TF32 setting.
enum ComputeMode : uint8_t { kProductIfLarge, kProduct, kDifferences };

using ForwardOp = Tensors(at::TensorList points, double p, bool squared, bool save,
                          int64_t compute_mode);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const Saved& distance,
                           double p, bool squared, Mask mask, int64_t compute_mode);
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

// Errors carry the name of `named`, or that of pdist or cdist.
void check_points(at::TensorList points, Metric metric, std::optional<Checks> named = {});
// The shape to which the batch dimensions of checked points broadcast.
c10::SymDimVector batch_shape(at::TensorList points, const Checks& checks);
// Whether _distance_backward does without the distances of these checked points.
bool recomputes_distances(at::TensorList points, double p);

// The distances, with a backward that saves what ATen's operators save: the points and the result.
at::Tensor distances_saving_as_aten(at::TensorList points, double p, ComputeMode mode);

// The gradient of the first of `points`, given their distances as ATen saves them.
at::Tensor first_gradient(const at::Tensor& grad, at::TensorList points, double p,
                          const at::Tensor& distance);

// One checked call that has work to do. What an operator does not take is empty or undefined.
struct Call {
  at::TensorList points, directions;
  Metric metric;
  at::Tensor grad, distance;  // `distance` is contiguous, and undefined if it is not needed
  // With `grad`, the result for each side that is wanted. Without it, the result and perhaps its
  // float32 form.
  std::array<at::Tensor, 2> results;
  int64_t compute_mode = kDifferences;

  bool is_condensed() const { return points.size() == 1; }
  // How many sets of directions there are.
  size_t order() const { return directions.size() / points.size(); }
  // A tensor that has the shape of the distances.
  const at::Tensor& pairs() const { return grad.defined() ? grad : results[0]; }
  int64_t features() const { return points[0].size(-1); }
};

// Registers the four operators around `solve`. Without it, they only check their arguments and make
// their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));

}  // namespace hipgrad::distance
