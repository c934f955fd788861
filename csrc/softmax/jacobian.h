// Helpers that the derivatives, batching rules and autocast kernels of the softmax family share.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "softmax/ops.h"

namespace hipgrad::softmax {

// The Jacobian of a softmax, for reverse mode and forward mode. `output * unscale` is the softmax,
// or its logarithm. The derivatives that have no kernel are rarely needed, and are composed from
// ATen operators in the arithmetic type.
struct Jacobian {
  at::DimVector dim;
  bool log;
  at::ScalarType input_dtype;
  double alpha, unscale;
  int64_t masking = Masking::kNone;

  auto settings() { return std::tie(dim, log, input_dtype, alpha, unscale, masking); }

  static at::Tensor widened(const at::Tensor& x) { return x.to(real_type(x.scalar_type())); }
  at::Tensor sum(const at::Tensor& x) const { return x.sum(dim, /*keepdim=*/true); }
  at::Tensor probabilities(const at::Tensor& output) const {
    const at::Tensor unscaled = widened(output) * unscale;
    return log ? unscaled.exp() : unscaled;
  }

  // `x` in the arithmetic type, with 0 in the positions that a mask has hidden.
  at::Tensor visible(const at::Tensor& x, const at::Tensor& output) const {
    return masking == Masking::kNone ? widened(x) : at::where(output == 0, 0, widened(x));
  }

  // The transposed Jacobian at `output`, times `grad`.
  at::Tensor vector_jacobian(const at::Tensor& grad, const at::Tensor& output,
                             at::ScalarType dtype) const {
    return backward_op().call(grad, output, dim, log, dtype, alpha, unscale, masking);
  }

  // The Jacobian at `output`, times `tangent`. A plain softmax has a symmetric Jacobian, so the
  // backward kernel computes this product too.
  at::Tensor jacobian_vector(const at::Tensor& tangent, const at::Tensor& output) const {
    const at::ScalarType dtype = output.scalar_type();
    if (!log) return vector_jacobian(tangent.to(dtype), output, dtype);
    const at::Tensor v = widened(tangent);
    return ((v - sum(v * probabilities(output))) * alpha).to(dtype);
  }
};

// Shifts `dims` past the leading dimension that vmap adds. A 0-dimensional tensor counts as a row
// of one element, so the callers give it a dimension of size 1 after vmap's.
inline at::DimVector after_mapped(at::IntArrayRef dims) {
  at::DimVector shifted;
  for (const int64_t dim : dims) shifted.push_back(dim < 0 ? dim : dim + 1);
  return shifted;
}

// On a GPU, autocast gives a float32 result unless the caller names a dtype.
inline std::optional<at::ScalarType> autocast_dtype(const at::Tensor& input,
                                                    std::optional<at::ScalarType> dtype) {
  return !dtype && is_autocast_eligible(input) ? at::kFloat : dtype;
}

}  // namespace hipgrad::softmax
