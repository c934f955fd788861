// The gemm family's private operator, and the checked form of its arguments.
//
//   _baddbmm   beta * input + alpha * batch1 @ batch2; `input` may be None
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/call.h"
#include "common/checks.h"

namespace hipgrad::gemm {

using Bias = std::optional<at::Tensor>;
using ProductOp = at::Tensor(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                             double beta, double alpha, std::string_view algo);

inline const auto& product_op() {
  static const auto op = find_op<ProductOp>("hipgrad::_baddbmm");
  return op;
}

at::Tensor baddbmm(const at::Tensor& input, const at::Tensor& batch1, const at::Tensor& batch2,
                   const at::Scalar& beta, const at::Scalar& alpha, std::string_view algo);
at::Tensor bmm(const at::Tensor& input, const at::Tensor& mat2, std::string_view algo);

// Returns the checks, for more of them.
Checks check_product(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                     std::string_view algo);

// The product by ATen, in the type of its arguments. It reads nothing that has a factor of 0.
at::Tensor aten_product(const Bias& input, const at::Tensor& batch1, const at::Tensor& batch2,
                        double beta, double alpha);

}  // namespace hipgrad::gemm
