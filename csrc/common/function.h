// The autograd Function of every operator.
//
// An operator's Autograd kernel computes its results and calls differentiate() with a rule. The one
// rule serves reverse mode, forward mode, torch.func and compiled autograd. A rule is a struct that
// holds the operator's non-tensor arguments and has four member functions:
//
//   settings()                       std::tie of the fields that backward() needs
//   saved(inputs, results)           the tensors that backward() needs
//   backward(saved, grads, needs)    a gradient for each input that `needs` one
//   jvp(inputs, results, tangents)   a tangent for each result
//
// An undefined tensor stands for an absent input, and for a gradient or a tangent that is zero.
// backward() is called only if one of `grads` is defined.
// backward() and jvp() must be made of operators, so that they can be differentiated and batched.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <bitset>
#include <tuple>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/torch_internals.h"

namespace hipgrad {

// A bit for each input of an operator.
using Needs = std::bitset<32>;

inline bool needs_grad(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && internals::tangent_of(tensor).defined();
}

// Whether reverse-mode or forward-mode differentiation tracks any of these tensors.
inline bool is_tracked(at::TensorList tensors) {
  return std::ranges::any_of(tensors, needs_grad) || std::ranges::any_of(tensors, has_tangent);
}

// Raises if an argument that has no derivative is tracked.
inline void refuse_gradient(const Checks& checks, const char* name, const OptionalTensor& tensor) {
  checks.that(!tensor || !is_tracked(*tensor), name, " has no derivative, but requires grad");
}

template <class Op, class... Args>
auto call_below_autograd(const Op& op, Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(std::forward<Args>(args)...);
}

inline bool any_defined(at::TensorList tensors) {
  return std::ranges::any_of(tensors, &at::Tensor::defined);
}

inline Tensors joined(std::initializer_list<at::TensorList> lists) {
  Tensors all;
  for (const at::TensorList list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// The sum of two terms, either of which may be undefined.
inline at::Tensor sum_of(const at::Tensor& a, const at::Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}

namespace settings {

// Lists are stored as tuples, which compiled autograd can hash.
template <class T>
c10::IValue pack(const T& value) {
  return c10::IValue(value);
}

template <class T, unsigned kSize>
c10::IValue pack(const c10::SmallVector<T, kSize>& list) {
  return c10::ivalue::Tuple::create(std::vector<c10::IValue>(list.begin(), list.end()));
}

template <class T>
void unpack(const c10::IValue& packed, T& value) {
  value = packed.to<T>();
}

template <class T, unsigned kSize>
void unpack(const c10::IValue& packed, c10::SmallVector<T, kSize>& list) {
  for (const c10::IValue& item : packed.toTupleRef().elements()) list.push_back(item.to<T>());
}

}  // namespace settings

template <class Rule>
struct Function : torch::autograd::Function<Function<Rule>> {
  // The results are wrapped in a struct so that apply() does not treat them as inputs.
  struct Computed {
    at::TensorList results;
  };

  // The caller computes the results before apply(), because apply() turns gradients off for every
  // level of torch.func. The caller saves tensors after apply(), once the results have their
  // tangents.
  static Tensors forward(torch::autograd::AutogradContext* ctx, at::TensorList /*inputs*/,
                         Computed computed) {
    ctx->set_materialize_grads(false);
    return computed.results.vec();
  }

  static Tensors backward(torch::autograd::AutogradContext* ctx, const Tensors& grads) {
    const c10::IValue* packed = ctx->saved_data["settings"].toTupleRef().elements().begin();
    const Needs present(packed++->toInt());
    Tensors gradients(present.count() + 1);
    // An optimizer skips a parameter whose gradient is None, but not one whose gradient is zeros.
    if (!any_defined(grads)) return gradients;
    Rule rule{};
    std::apply([&](auto&... fields) { (settings::unpack(*packed++, fields), ...); },
               rule.settings());

    // Only the inputs that are present have an edge in the graph.
    Needs needs;
    for (size_t input = 0, edge = 0; input < present.size(); ++input) {
      needs[input] = present[input] && ctx->needs_input_grad(edge++);
    }
    Tensors found = rule.backward(ctx->get_saved_variables(), grads, needs);
    for (size_t input = 0, edge = 0; input < found.size(); ++input) {
      if (present[input]) gradients[edge++] = std::move(found[input]);
    }
    return gradients;
  }
};

// Connects `results` to `inputs` in the autograd graph, and gives them their tangents.
template <class Rule>
void differentiate(Rule rule, at::TensorList inputs, at::TensorList results) {
  const bool reverse = !results.empty() && std::ranges::any_of(inputs, needs_grad);
  Needs present;
  if (reverse) {
    c10::SmallVector<at::Tensor, 4> defined;
    for (size_t input = 0; input < inputs.size(); ++input) {
      present[input] = inputs[input].defined();
      if (present[input]) defined.push_back(inputs[input]);
    }
    const internals::AllowCppFunction allowed;
    Function<Rule>::apply(at::TensorList(defined), typename Function<Rule>::Computed{results});
  }

  if (std::ranges::any_of(inputs, has_tangent)) {
    Tensors primals = inputs.vec(), tangents(inputs.size());
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (!has_tangent(inputs[input])) continue;
      primals[input] = internals::primal_of(inputs[input]);
      tangents[input] = internals::tangent_of(inputs[input]);
    }
    const Tensors found = rule.jvp(primals, results, tangents);
    for (size_t index = 0; index < results.size(); ++index) {
      if (found[index].defined()) internals::set_tangent(results[index], found[index]);
    }
  }

  if (!reverse) return;
  const auto pack = [&](const auto&... fields) {
    const auto bits = static_cast<int64_t>(present.to_ulong());
    return c10::ivalue::Tuple::create(c10::IValue(bits), settings::pack(fields)...);
  };
  internals::save_after_apply<Function<Rule>>(results[0], rule.saved(inputs, results),
                                              std::apply(pack, rule.settings()));
}

}  // namespace hipgrad
