// The elementwise family's private operators, and the checked form of their arguments.
//
//   _binary           the operation of that name, in `dtype`
//   _binary_backward  the gradient of each operand that has a dtype, in that dtype and shape
//
// An operand that is None stands for `number`, unless no wanted gradient reads it. Gradients lie in
// memory in the `order` of the result's dimensions, outermost first; an empty order means
// contiguous.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <array>
#include <optional>
#include <vector>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::elementwise {

using Operand = std::optional<at::Tensor>;
using Wanted = std::optional<at::ScalarType>;
using Pair = std::array<at::Tensor, 2>;

using ForwardOp = at::Tensor(const Operand& input, const Operand& other, const at::Scalar& number,
                             std::string_view operation, double alpha, at::ScalarType dtype);
using BackwardOp = std::vector<at::Tensor>(const at::Tensor& grad, const Operand& input,
                                           const Operand& other, const at::Scalar& number,
                                           std::string_view operation, double alpha,
                                           c10::SymIntArrayRef input_shape,
                                           c10::SymIntArrayRef other_shape, Wanted input_dtype,
                                           Wanted other_dtype, at::IntArrayRef order);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_binary");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_binary_backward");
  return op;
}

// One checked call, in either direction.
struct Call {
  std::string_view operation;
  double alpha;
  at::Scalar number;
  Pair operands;
  at::Tensor grad;  // undefined forward
  Pair results;     // forward, only the first
  at::IntArrayRef order;
};

// As in torch, such a tensor may stand beside one on any device.
inline bool is_host_number(const at::Tensor& tensor) {
  return tensor.dim() == 0 && tensor.is_cpu();
}

void check_operands(const Checks& checks, const Operand& input, const Operand& other,
                    at::ScalarType dtype);

// Registers the two operators around `solve`, which gets every Call, also an empty one. Without it,
// they only check their arguments and make their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));

// An operand in the arithmetic type `real`, or `number` if it is undefined.
at::Tensor operand_as(const at::Tensor& operand, const at::Scalar& number, at::ScalarType real);

// The sum of `tensor` over the dimensions that `shape` is broadcast along, for the other families.
at::Tensor sum_to(const at::Tensor& tensor, c10::SymIntArrayRef shape, at::ScalarType dtype,
                  double alpha);

}  // namespace hipgrad::elementwise
