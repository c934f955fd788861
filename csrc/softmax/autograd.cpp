// Derivatives, batching rules, autocast, and the bookkeeping of the operators that write to `out`.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include "common/batching.h"
#include "common/function.h"
#include "softmax/jacobian.h"

namespace hipgrad::softmax {
namespace {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using at::TensorList;

struct Softmax : Jacobian {
  static Tensors saved(TensorList /*inputs*/, TensorList results) { return results.vec(); }

  Tensors backward(TensorList saved, TensorList grads, Needs /*needs*/) const {
    return {vector_jacobian(grads[0], saved[0], input_dtype)};
  }

  Tensors jvp(TensorList /*inputs*/, TensorList results, TensorList tangents) const {
    return {jacobian_vector(tangents[0], results[0])};
  }
};

// The rule for differentiating _softmax_backward. Its inputs are the incoming gradient and the
// softmax's output.
struct SoftmaxBackward : Jacobian {
  static Tensors saved(TensorList inputs, TensorList /*results*/) {
    return {inputs[1].requires_grad() ? inputs[0] : Tensor(), inputs[1]};
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    Tensors found(2);
    if (needs[0]) found[0] = jacobian_vector(grads[0], saved[1]);
    if (!needs[1]) return found;
    const Tensor g = visible(saved[0], saved[1]), y = probabilities(saved[1]),
                 v = visible(grads[0], saved[1]);
    const Tensor unscaled = log ? -v * y * sum(g) : v * (g - sum(g * y)) - g * sum(v * y);
    found[1] = (unscaled * (alpha * unscale)).to(saved[1].scalar_type());
    return found;
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    Tensor total;
    if (tangents[0].defined())
      total = vector_jacobian(tangents[0], inputs[1], inputs[1].scalar_type());
    if (tangents[1].defined()) {
      const Tensor g = visible(inputs[0], inputs[1]), y = probabilities(inputs[1]),
                   v = visible(tangents[1], inputs[1]);
      const Tensor unscaled = log ? -v * y * sum(g) : v * (g - sum(g * y)) - y * sum(g * v);
      total = sum_of(total, visible(unscaled * (alpha * unscale), inputs[1]));
    }
    return {total.to(input_dtype)};
  }
};

Tensor forward(const Tensor& input, IntArrayRef dim, bool log, bool fast, double alpha, bool widen,
               bool contiguous) {
  Tensor result =
      call_below_autograd(forward_op(), input, dim, log, fast, alpha, widen, contiguous);
  const double unscale = alpha == 0 ? 0 : 1 / alpha;
  differentiate(Softmax{{at::DimVector(dim), log, input.scalar_type(), alpha, unscale}}, input,
                result);
  return result;
}

Tensor backward(const Tensor& grad, const Tensor& output, IntArrayRef dim, bool log,
                ScalarType input_dtype, double alpha, double unscale, int64_t masking) {
  Tensor result = call_below_autograd(backward_op(), grad, output, dim, log, input_dtype, alpha,
                                      unscale, masking);
  differentiate(SoftmaxBackward{{at::DimVector(dim), log, input_dtype, alpha, unscale, masking}},
                {grad, output}, result);
  return result;
}

Tensor batched_forward(const Batch& batch, const Tensor& input, IntArrayRef dim, bool log,
                       bool fast, double alpha, bool widen, bool contiguous) {
  const Tensor result = forward_op().call(batch.first(input, 1), after_mapped(dim), log, fast,
                                          alpha, widen, contiguous);
  return input.dim() == 0 ? result.squeeze(1) : result;
}

Tensor batched_backward(const Batch& batch, const Tensor& grad, const Tensor& output,
                        IntArrayRef dim, bool log, ScalarType input_dtype, double alpha,
                        double unscale, int64_t masking) {
  const Tensor result =
      backward_op().call(batch.first(grad, 1), batch.first(output, 1), after_mapped(dim), log,
                         input_dtype, alpha, unscale, masking);
  return output.dim() == 0 ? result.squeeze(1) : result;
}

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    TORCH_CHECK(
        !value.isTensor() || !is_tracked(value.toTensor()),
        "hipgrad: a softmax with out= is not differentiable, but an argument requires grad");
  }
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void bump_version(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const Tensor out = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  TORCH_CHECK(!out.defined() || !out.is_inference() || c10::InferenceMode::is_enabled(),
              "hipgrad: out is an inference tensor, which cannot change outside inference_mode");
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  torch::autograd::impl::bump_version(out);
}

Tensor autocast_softmax(const Tensor& input, IntArrayRef dim, std::optional<ScalarType> dtype,
                        std::string_view algo, const at::Scalar& alpha) {
  return softmax(input, dim, autocast_dtype(input, dtype), algo, alpha);
}

Tensor autocast_log_softmax(const Tensor& input, IntArrayRef dim, std::optional<ScalarType> dtype,
                            const at::Scalar& alpha) {
  return log_softmax(input, dim, autocast_dtype(input, dtype), alpha);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_softmax", TORCH_FN(forward));
  m.impl("_softmax_backward", TORCH_FN(backward));
  for (const char* name : {"_softmax_blend", "_softmax_backward_blend"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
  }
}

TORCH_LIBRARY_IMPL(hipgrad, ADInplaceOrView, m) {
  for (const char* name : {"_softmax_blend", "_softmax_backward_blend"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<bump_version>());
  }
}

TORCH_LIBRARY_IMPL(hipgrad, AutocastCUDA, m) {
  m.impl("softmax", TORCH_FN(autocast_softmax));
  m.impl("log_softmax", TORCH_FN(autocast_log_softmax));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_batching_rule(m, "_softmax", forward_op, batched_forward);
  add_batching_rule(m, "_softmax_backward", backward_op, batched_backward);
}

}  // namespace hipgrad::softmax
