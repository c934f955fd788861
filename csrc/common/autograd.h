// What the autograd and autocast kernels of every family share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "common/call.h"

namespace hipgrad {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline bool needs_grad(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && tensor.requires_grad();
}

inline bool needs_grad(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) { return needs_grad(tensor); });
}

// Whether a call has to go through its Function. One with a forward-mode tangent does, to be
// refused.
inline bool is_tracked(const at::Tensor& tensor) {
  return needs_grad(tensor) || tensor._fw_grad(/*level=*/0).defined();
}

inline bool is_tracked(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) { return is_tracked(tensor); });
}

template <class Op, class... Args>
auto call_below_autograd(const Op& op, Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(std::forward<Args>(args)...);
}

// A Function's arguments that are not tensors, as one entry: each named one costs an allocation.
template <class... Values>
void save_settings(AutogradContext* ctx, const Values&... values) {
  ctx->saved_data["settings"] = c10::ivalue::Tuple::create(c10::IValue(values)...);
}

template <class... Values>
std::tuple<Values...> saved_settings(AutogradContext* ctx) {
  const c10::IValue* values = ctx->saved_data["settings"].toTupleRef().elements().begin();
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::tuple(values[kIndex].to<Values>()...);
  }(std::index_sequence_for<Values...>{});
}

// Whether autocast may change this tensor's dtype.
inline bool is_autocast_eligible(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

}  // namespace hipgrad
