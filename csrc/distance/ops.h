// The distance family's private operators, and the checked form of their arguments.
//
// `points` is {input} for pdist and {x1, x2} for cdist, and each of its tensors is called a side. A
// set of `directions` has one tensor for each side, in that side's shape. With J as the Jacobian of
// the distances, the operators compute:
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
#include "points/chunk.h"
#include "points/sides.h"

namespace hipgrad::distance {

using Saved = OptionalTensor;

// torch.cdist's compute modes, with torch's numbering. They say when torch uses a matrix product
// for p=2, and only in those cases may our kernels follow torch's TF32 setting.
enum ComputeMode : uint8_t { kProductIfLarge, kProduct, kDifferences };

using ForwardOp = Tensors(at::TensorList points, double p, bool squared, bool save,
                          int64_t compute_mode);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const Saved& distance,
                           double p, bool squared, SideMask mask, int64_t compute_mode);
using TangentOp = at::Tensor(at::TensorList points, at::TensorList directions,
                             const Saved& distance, double p, bool squared);
using CurvatureOp = Tensors(const at::Tensor& grad, at::TensorList points,
                            at::TensorList directions, const at::Tensor& distance, double p,
                            SideMask mask);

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

// The checks of pdist or cdist, whichever takes this many sides.
inline Checks checks_for(at::TensorList points) {
  return Checks(points.size() == 1 ? "pdist" : "cdist");
}
// Whether _distance_backward recomputes the distances of these checked points, and so needs no
// saved distances.
bool recomputes_distances(at::TensorList points, double p);

// The distances, with a backward that saves what ATen's operators save: the points and the result.
at::Tensor distances_saving_as_aten(at::TensorList points, double p, ComputeMode mode);

// Returns the gradient of points[0], given the distances that ATen's forward saved.
at::Tensor first_gradient(const at::Tensor& grad, at::TensorList points, double p,
                          const at::Tensor& distance);

// A checked call whose result is not trivially zero or empty. Fields that the operator does not
// take are empty or undefined.
struct Call {
  at::TensorList points, directions;
  Metric metric;
  at::Tensor grad, distance;  // `distance` is contiguous, and undefined if it is not needed
  // If `grad` is defined, these are the results for the sides that are wanted. Otherwise they are
  // the value for each pair and, optionally, its unrounded float32 copy.
  std::array<at::Tensor, 2> results;
  int64_t compute_mode = kDifferences;

  bool is_condensed() const { return points.size() == 1; }
  // How many sets of directions there are.
  size_t order() const { return directions.size() / points.size(); }
  // A tensor that has the shape of the distances.
  const at::Tensor& pairs() const { return grad.defined() ? grad : results[0]; }
  int64_t features() const { return points[0].size(-1); }

  // Calls `visit` with chunks that cover the pairs. Each has at most `most` pairs, or one row.
  template <class Visit>
  void for_each_chunk(int64_t most, const Visit& visit) const {
    at::DimVector shape(pairs().sizes().slice(0, pairs().dim() - points.size()));
    shape.append({points.front().size(-2), points.back().size(-2)});
    Chunk::cover(shape, {most}, visit, is_condensed());
  }
};

// Registers the four operators with `solve` as their implementation. If `solve` is null, they only
// check their arguments and allocate their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));

}  // namespace hipgrad::distance
