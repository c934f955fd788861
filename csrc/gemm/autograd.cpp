// Derivatives and autocast. The gradients are products again, and a sum for the bias.
#include "common/autograd.h"

#include <ATen/autocast_mode.h>

#include "gemm/ops.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;

std::vector<Tensor> gradients(const Tensor& grad, const Tensor& batch1, const Tensor& batch2,
                              at::OptionalSymIntArrayRef input_shape, double beta, double alpha,
                              std::string_view algo) {
  if (is_tracked({grad, batch1, batch2})) {
    return separate_gradients(grad, batch1, batch2, input_shape, beta, alpha, algo);
  }
  return call_below_autograd(backward_op(), grad, batch1, batch2, input_shape, beta, alpha, algo);
}

struct Product : torch::autograd::Function<Product> {
  static Tensor forward(AutogradContext* ctx, const Tensor& batch1, const Tensor& batch2,
                        const Bias& input, double beta, double alpha, std::string_view algo) {
    ctx->save_for_backward(
        {batch2.requires_grad() ? batch1 : Tensor(), batch1.requires_grad() ? batch2 : Tensor()});
    save_settings(ctx, beta, alpha, algo, input.has_value(),
                  input ? input->sym_sizes() : c10::SymIntArrayRef());
    return call_below_autograd(product_op(), input, batch1, batch2, beta, alpha, algo);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [beta, alpha, algo, biased, shape] =
        saved_settings<double, double, std::string, bool, std::vector<c10::SymInt>>(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& grad = grads[0];
    variable_list result(6);
    bool sums = biased && ctx->needs_input_grad(2);
    if (sums && beta == 1 && grad.sym_sizes() == c10::SymIntArrayRef(shape)) {
      result[2] = grad;
      sums = false;
    }
    if (ctx->needs_input_grad(0) && ctx->needs_input_grad(1)) {
      const auto input_shape = sums ? at::OptionalSymIntArrayRef(shape) : std::nullopt;
      std::ranges::move(
          backward_op().call(grad, saved[0], saved[1], input_shape, beta, alpha, algo),
          result.begin());
      return result;
    }
    if (ctx->needs_input_grad(0)) result[0] = left_gradient(grad, saved[1], alpha, algo);
    if (ctx->needs_input_grad(1)) result[1] = right_gradient(grad, saved[0], alpha, algo);
    if (sums) result[2] = bias_gradient(grad, shape, beta);
    return result;
  }
};

Tensor product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
               double alpha, std::string_view algo) {
  if (is_tracked({batch1, batch2}) || (input && is_tracked(*input))) {
    return Product::apply(batch1, batch2, input, beta, alpha, algo);
  }
  return call_below_autograd(product_op(), input, batch1, batch2, beta, alpha, algo);
}

// Autocast computes products in its lower precision.
template <c10::DeviceType kDevice>
struct Autocast {
  static Tensor lower(const Tensor& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
  }

  static Tensor baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2,
                        const at::Scalar& beta, const at::Scalar& alpha, std::string_view algo) {
    return gemm::baddbmm(lower(input), lower(batch1), lower(batch2), beta, alpha, algo);
  }

  static Tensor bmm(const Tensor& input, const Tensor& mat2, std::string_view algo) {
    return gemm::bmm(lower(input), lower(mat2), algo);
  }

  static void add_to(torch::Library& m) {
    m.impl("baddbmm", TORCH_FN(baddbmm));
    m.impl("bmm", TORCH_FN(bmm));
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_baddbmm", TORCH_FN(product));
  m.impl("_baddbmm_backward", TORCH_FN(gradients));
}
TORCH_LIBRARY_IMPL(hipgrad, AutocastCPU, m) { Autocast<c10::DeviceType::CPU>::add_to(m); }
TORCH_LIBRARY_IMPL(hipgrad, AutocastCUDA, m) { Autocast<c10::DeviceType::CUDA>::add_to(m); }

}  // namespace hipgrad::gemm
