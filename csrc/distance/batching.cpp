// Batching rules. The mapped dimension becomes the first batch dimension of every tensor.
#include "points/batching.h"

#include "distance/ops.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using at::TensorList;

Tensors forward(const Batch& batch, TensorList points, double p, bool squared, bool save,
                int64_t compute_mode) {
  return forward_op().call(mapped(batch, points), p, squared, save, compute_mode);
}

Tensors backward(const Batch& batch, const Tensor& grad, TensorList points, const Saved& distance,
                 double p, bool squared, SideMask mask, int64_t compute_mode) {
  return like_sides(batch,
                    backward_op().call(batch.first(grad), mapped(batch, points),
                                       mapped(batch, distance), p, squared, mask, compute_mode),
                    points, mask);
}

Tensor tangent(const Batch& batch, TensorList points, TensorList directions, const Saved& distance,
               double p, bool squared) {
  return tangent_op().call(mapped(batch, points), mapped(batch, directions),
                           mapped(batch, distance), p, squared);
}

Tensors curvature(const Batch& batch, const Tensor& grad, TensorList points, TensorList directions,
                  const Tensor& distance, double p, SideMask mask) {
  return like_sides(batch,
                    curvature_op().call(batch.first(grad), mapped(batch, points),
                                        mapped(batch, directions), batch.first(distance), p, mask),
                    points, mask);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_batching_rule(m, "_distance", forward_op, forward);
  add_batching_rule(m, "_distance_backward", backward_op, backward);
  add_batching_rule(m, "_distance_tangent", tangent_op, tangent);
  add_batching_rule(m, "_distance_curvature", curvature_op, curvature);
}

}  // namespace hipgrad::distance
