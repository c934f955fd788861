// The gemm family's private operators, and the checked form of their arguments.
//
//   _baddbmm           beta * input + alpha * batch1 @ batch2; `input` may be None
//   _baddbmm_backward  the gradients of batch1 and batch2, and of `input` if `input_shape` is given
//
// The two operands have the same batch dimensions, of which there may be several. broadcast.h has
// the product of batches that differ.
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

// Checks the algo, the dtypes and the devices of a product, but not the shapes.
void check_types(const Checks& checks, Argument a, Argument b, std::string_view algo);

// Checks a product's arguments, and returns a Checks whose errors name the public operator.
Checks check_product(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                     std::string_view algo);

void check_backward(const at::Tensor& grad, const at::Tensor& batch1, const at::Tensor& batch2,
                    at::OptionalSymIntArrayRef input_shape, std::string_view algo);

// These functions compute each gradient separately, from differentiable operators.
at::Tensor left_gradient(const at::Tensor& grad, const at::Tensor& batch2, double alpha,
                         std::string_view algo);
at::Tensor right_gradient(const at::Tensor& grad, const at::Tensor& batch1, double alpha,
                          std::string_view algo);
at::Tensor bias_gradient(const at::Tensor& grad, c10::SymIntArrayRef shape, double beta);
BackwardOp separate_gradients;

// Allocates the uninitialized result of a checked product.
at::Tensor empty_product(const at::Tensor& batch1, const at::Tensor& batch2);

// Returns a contiguous copy. The copy is differentiable.
at::Tensor copy_of(const at::Tensor& x);

// Returns the bias with at most one batch dimension. If `batch1` has several, the bias is broadcast
// to them and they are flattened.
at::Tensor flat_bias(const at::Tensor& input, const at::Tensor& batch1);

// Computes the product with ATen, in the dtype of the arguments. An operand whose factor is 0 is
// not read.
void aten_product(const at::Tensor& result, const Bias& input, const at::Tensor& batch1,
                  const at::Tensor& batch2, double beta, double alpha);

}  // namespace hipgrad::gemm
