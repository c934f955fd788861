// The shapes and strides of new tensors. Sizes may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>

namespace hipgrad {

// Whether two shapes broadcast against each other.
bool broadcasts(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// Whether `shape` can be expanded to `full`.
bool expands_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef full);

// A dense tensor whose dimensions lie in memory in `order`, outermost first.
at::Tensor empty_in_order(c10::SymIntArrayRef shape, at::IntArrayRef order,
                          const at::TensorOptions& options);

// A dense tensor with the strides that PyTorch gives the result of an elementwise operation on
// `operands`, which broadcast to `shape`.
at::Tensor empty_like_operands(c10::SymIntArrayRef shape, at::TensorList operands,
                               const at::TensorOptions& options);

}  // namespace hipgrad
