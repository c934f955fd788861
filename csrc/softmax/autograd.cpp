// Derivatives, autocast, and the bookkeeping of the operators that write to `out`.
#include "common/autograd.h"

#include <ATen/TensorOperators.h>

#include "softmax/ops.h"

namespace hipgrad::softmax {
namespace {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;

struct Softmax : torch::autograd::Function<Softmax> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, IntArrayRef dim, bool log,
                        bool fast, double alpha, bool widen, bool contiguous) {
    Tensor result =
        call_below_autograd(forward_op(), input, dim, log, fast, alpha, widen, contiguous);
    ctx->save_for_backward({result});
    save_settings(ctx, dim, log, input.scalar_type(), alpha);
    return result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [dim, log, input_dtype, alpha] =
        saved_settings<std::vector<int64_t>, bool, ScalarType, double>(ctx);
    variable_list result(7);
    result[0] = backward_op().call(grads[0], ctx->get_saved_variables()[0], dim, log, input_dtype,
                                   alpha, alpha == 0 ? 0 : 1 / alpha);
    return result;
  }
};

// Its own derivative is rarely asked for, and is composed from ATen, so that it has derivatives
// too.
struct SoftmaxBackward : torch::autograd::Function<SoftmaxBackward> {
  static Tensor forward(AutogradContext* ctx, const Tensor& grad, const Tensor& output,
                        IntArrayRef dim, bool log, ScalarType input_dtype, double alpha,
                        double unscale) {
    ctx->save_for_backward({grad, output});
    save_settings(ctx, dim, log, alpha, unscale);
    return call_below_autograd(backward_op(), grad, output, dim, log, input_dtype, alpha, unscale);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [dims, log, alpha, unscale] =
        saved_settings<std::vector<int64_t>, bool, double, double>(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const ScalarType dtype = saved[1].scalar_type();
    const Tensor v = grads[0].to(real_type(dtype)) * alpha;
    const Tensor output = saved[1].to(real_type(dtype)) * unscale;
    const Tensor y = log ? output.exp() : output;
    const Tensor mean_v = (v * y).sum(dims, true);
    variable_list result(7);
    if (ctx->needs_input_grad(0)) result[0] = (log ? v - mean_v : y * (v - mean_v)).to(dtype);
    if (ctx->needs_input_grad(1)) {
      const Tensor g = saved[0].to(real_type(dtype));
      const Tensor of_output =
          log ? -v * y * g.sum(dims, true) : v * (g - (g * y).sum(dims, true)) - g * mean_v;
      result[1] = (of_output * unscale).to(dtype);
    }
    return result;
  }
};

Tensor forward(const Tensor& input, IntArrayRef dim, bool log, bool fast, double alpha, bool widen,
               bool contiguous) {
  if (is_tracked(input)) return Softmax::apply(input, dim, log, fast, alpha, widen, contiguous);
  return call_below_autograd(forward_op(), input, dim, log, fast, alpha, widen, contiguous);
}

Tensor backward(const Tensor& grad, const Tensor& output, IntArrayRef dim, bool log,
                ScalarType input_dtype, double alpha, double unscale) {
  if (is_tracked({grad, output})) {
    return SoftmaxBackward::apply(grad, output, dim, log, input_dtype, alpha, unscale);
  }
  return call_below_autograd(backward_op(), grad, output, dim, log, input_dtype, alpha, unscale);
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
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(),
              "hipgrad: out is an inference tensor, which cannot change outside inference_mode");
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  torch::autograd::impl::bump_version(out);
}

// On a GPU, autocast gives a float32 result unless the caller names a dtype.
std::optional<ScalarType> autocast_dtype(const Tensor& input, std::optional<ScalarType> dtype) {
  return !dtype && is_autocast_eligible(input) ? at::kFloat : dtype;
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

}  // namespace hipgrad::softmax
