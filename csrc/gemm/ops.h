// The gemm family's private operators, and the checked form of their arguments.
//
//   _baddbmm           beta * input + alpha * batch1 @ batch2; `input` may be None
//   _baddbmm_backward  the gradients of batch1 and batch2, and of an `input` if it has a shape
//
// The two operands have the same batch dimensions, of which there may be several.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::gemm {

using Bias = std::optional<at::Tensor>;
using ProductOp = at::Tensor(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                             double beta, double alpha, std::string_view algo);

using BackwardOp = std::vector<at::Tensor>(const at::Tensor& grad, const at::Tensor& batch1,
                                           const at::Tensor& batch2,
                                           at::OptionalSymIntArrayRef input_shape, double beta,
                                           double alpha, std::string_view algo);

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_baddbmm_backward");
  return op;
}

inline const auto& product_op() {
  static const auto op = find_op<ProductOp>("hipgrad::_baddbmm");
  return op;
}

at::Tensor baddbmm(const at::Tensor& input, const at::Tensor& batch1, const at::Tensor& batch2,
                   const at::Scalar& beta, const at::Scalar& alpha, std::string_view algo);
at::Tensor bmm(const at::Tensor& input, const at::Tensor& mat2, std::string_view algo);
at::Tensor matmul(const at::Tensor& input, const at::Tensor& other, std::string_view algo);

// What every product checks, apart from shapes.
void check_types(const Checks& checks, Argument a, Argument b, std::string_view algo);

// Returns the checks under the name of the public operator.
Checks check_product(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                     std::string_view algo);

void check_backward(const at::Tensor& grad, const at::Tensor& batch1, const at::Tensor& batch2,
                    at::OptionalSymIntArrayRef input_shape, std::string_view algo);

// The gradients one by one, which are differentiable.
at::Tensor left_gradient(const at::Tensor& grad, const at::Tensor& batch2, double alpha,
                         std::string_view algo);
at::Tensor right_gradient(const at::Tensor& grad, const at::Tensor& batch1, double alpha,
                          std::string_view algo);
at::Tensor bias_gradient(const at::Tensor& grad, c10::SymIntArrayRef shape, double beta);
BackwardOp separate_gradients;

// The result of a checked product, not yet written.
at::Tensor empty_product(const at::Tensor& batch1, const at::Tensor& batch2);

// A contiguous copy, which is differentiable.
at::Tensor copy_of(const at::Tensor& x);

// The bias of a product with `batch1`, with at most one batch dimension.
at::Tensor flat_bias(const at::Tensor& input, const at::Tensor& batch1);

// Writes the product by ATen, in the type of its arguments. It reads no operand that is multiplied
// by 0.
void aten_product(const at::Tensor& result, const Bias& input, const at::Tensor& batch1,
                  const at::Tensor& batch2, double beta, double alpha);

}  // namespace hipgrad::gemm
