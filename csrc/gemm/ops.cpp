// Schemas, argument checks, shapes, the public operators, and the CPU entry.
#include "gemm/ops.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <numeric>

#include "common/layout.h"
#include "elementwise/ops.h"
#include "reorder/ops.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;

void check_rank(const Checks& checks, Argument operand, bool is_right) {
  checks.that(is_right, operand.name, " must have 3 dimensions, but has shape ",
              operand.tensor.sym_sizes());
}

void check_operands(const Checks& checks, Argument a, Argument b, std::string_view algo) {
  check_types(checks, a, b, algo);
  const int64_t rank = a.tensor.dim();
  check_rank(checks, a, rank >= 3);
  check_rank(checks, b, b.tensor.dim() == rank);
  const c10::SymIntArrayRef left = a.tensor.sym_sizes(), right = b.tensor.sym_sizes();
  checks.that(
      left.slice(0, rank - 2) == right.slice(0, rank - 2) && left[rank - 1] == right[rank - 2],
      a.name, " and ", b.name, " must be (b, m, k) and (b, k, n), but have shapes ", left, " and ",
      right);
}

c10::SymDimVector result_shape(const Tensor& batch1, const Tensor& batch2) {
  c10::SymDimVector shape(batch1.sym_sizes());
  shape.back() = batch2.sym_size(-1);
  return shape;
}

void check_bias_shape(const Checks& checks, c10::SymIntArrayRef given, c10::SymIntArrayRef shape) {
  checks.that(expands_to(given, shape), "input must broadcast to the result's shape, ", shape,
              ", but has shape ", given);
}

// The public operators accept only one batch dimension, although the private operator accepts
// several.
Tensor public_product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
                      double alpha, std::string_view algo) {
  check_rank(Checks(input ? "baddbmm" : "bmm"), {input ? "batch1" : "input", batch1},
             batch1.dim() <= 3);
  check_product(input, batch1, batch2, algo);
  return product_op().call(input, batch1, batch2, beta, alpha, algo);
}

Tensor product_on_cpu(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
                      double alpha, std::string_view algo) {
  if (!check_product(input, batch1, batch2, algo).runs_on_cpu(batch1)) {
    return empty_product(batch1, batch2);
  }
  const at::ScalarType real = real_type(batch1.scalar_type());
  const Tensor a = batch1.to(real), result = empty_product(a, batch2);
  aten_product(result, input ? Bias(input->to(real)) : std::nullopt, a, batch2.to(real), beta,
               alpha);
  return result.to(batch1.scalar_type());
}

Tensor product_on_meta(const Bias& input, const Tensor& batch1, const Tensor& batch2,
                       double /*beta*/, double /*alpha*/, std::string_view algo) {
  check_product(input, batch1, batch2, algo);
  return empty_product(batch1, batch2);
}

}  // namespace

Tensor empty_product(const Tensor& batch1, const Tensor& batch2) {
  return at::empty_symint(result_shape(batch1, batch2), batch1.options());
}

Tensor copy_of(const Tensor& x) {
  at::DimVector order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  return reorder::reorder_op().call(x, order, std::nullopt);
}

Tensor flat_bias(const Tensor& input, const Tensor& batch1) {
  if (batch1.dim() == 3) return input;
  at::DimVector shape(batch1.sizes());
  shape.end()[-2] = shape.end()[-1] = -1;
  Tensor padded = input;
  while (padded.dim() < 2) padded = padded.unsqueeze(0);
  return padded.expand(shape).flatten(0, -3);
}

void check_types(const Checks& checks, Argument a, Argument b, std::string_view algo) {
  checks.one_of("algo", algo, {"auto", "hip", "blas"});
  checks.floating(a);
  checks.floating(b);
  checks.same_device(b, a);
  checks.has_dtype(b, a.tensor.scalar_type());
}

Checks check_product(const Bias& input, const Tensor& batch1, const Tensor& batch2,
                     std::string_view algo) {
  const Checks checks(input ? "baddbmm" : "bmm");
  const Argument a{input ? "batch1" : "input", batch1};
  const Argument b{input ? "batch2" : "mat2", batch2};
  check_operands(checks, a, b, algo);
  if (!input) return checks;

  checks.strided({"input", *input});
  checks.same_device({"input", *input}, a);
  checks.has_dtype({"input", *input}, batch1.scalar_type());
  check_bias_shape(checks, input->sym_sizes(), result_shape(batch1, batch2));
  return checks;
}

void check_backward(const Tensor& grad, const Tensor& batch1, const Tensor& batch2,
                    at::OptionalSymIntArrayRef input_shape, std::string_view algo) {
  const Checks checks("baddbmm");
  check_operands(checks, {"batch1", batch1}, {"batch2", batch2}, algo);
  const auto shape = result_shape(batch1, batch2);
  checks.strided({"grad", grad});
  checks.same_device({"grad", grad}, {"batch1", batch1});
  checks.has_dtype({"grad", grad}, batch1.scalar_type());
  checks.that(grad.sym_sizes() == c10::SymIntArrayRef(shape), "grad must have the result's shape, ",
              c10::SymIntArrayRef(shape), ", but has shape ", grad.sym_sizes());
  if (input_shape) check_bias_shape(checks, *input_shape, shape);
}

Tensor left_gradient(const Tensor& grad, const Tensor& batch2, double alpha,
                     std::string_view algo) {
  return product_op().call({}, grad, batch2.mT(), 0, alpha, algo);
}

Tensor right_gradient(const Tensor& grad, const Tensor& batch1, double alpha,
                      std::string_view algo) {
  return product_op().call({}, batch1.mT(), grad, 0, alpha, algo);
}

Tensor bias_gradient(const Tensor& grad, c10::SymIntArrayRef shape, double beta) {
  // An empty sum reads nothing, and unlike new zeros it stays in the graph for a double backward.
  if (beta == 0)
    return grad.narrow(0, 0, 0).sum(grad.scalar_type()).expand_symint(shape).contiguous();
  return elementwise::sum_to(grad, shape, grad.scalar_type(), beta);
}

std::vector<Tensor> separate_gradients(const Tensor& grad, const Tensor& batch1,
                                       const Tensor& batch2, at::OptionalSymIntArrayRef input_shape,
                                       double beta, double alpha, std::string_view algo) {
  check_backward(grad, batch1, batch2, input_shape, algo);
  std::vector gradients{left_gradient(grad, batch2, alpha, algo),
                        right_gradient(grad, batch1, alpha, algo)};
  if (input_shape) gradients.push_back(bias_gradient(grad, *input_shape, beta));
  return gradients;
}

void aten_product(const Tensor& result, const Bias& input, const Tensor& batch1,
                  const Tensor& batch2, double beta, double alpha) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool biased = input && beta != 0;
  if (alpha == 0 || batch1.size(-1) == 0) {
    biased ? result.copy_(input->mul(beta)) : result.zero_();
    return;
  }
  Tensor flat = result.flatten(0, -3);
  at::baddbmm_out(flat, biased ? flat_bias(*input, batch1) : flat, batch1.flatten(0, -3),
                  batch2.flatten(0, -3), biased ? beta : 0, alpha);
}

Tensor baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2,
               const at::Scalar& beta, const at::Scalar& alpha, std::string_view algo) {
  constexpr Checks kChecks("baddbmm");
  const at::ScalarType dtype = batch1.scalar_type();
  return public_product(input, batch1, batch2, kChecks.factor("beta", beta, dtype),
                        kChecks.factor("alpha", alpha, dtype), algo);
}

Tensor bmm(const Tensor& input, const Tensor& mat2, std::string_view algo) {
  return public_product(std::nullopt, input, mat2, 0, 1, algo);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(
      m,
      "baddbmm(Tensor input, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1, "
      "str algo=\"auto\") -> Tensor",
      TORCH_FN(baddbmm));
  define_composite(m, "bmm(Tensor input, Tensor mat2, *, str algo=\"auto\") -> Tensor",
                   TORCH_FN(bmm));
  define(m,
         "_baddbmm(Tensor? input, Tensor batch1, Tensor batch2, float beta, float alpha, str algo) "
         "-> Tensor");
  define(m,
         "_baddbmm_backward(Tensor grad, Tensor batch1, Tensor batch2, SymInt[]? input_shape, "
         "float beta, float alpha, str algo) -> Tensor[]");
  add_entry(m, "_baddbmm", kCpuEntryKey, product_on_cpu);
  add_kernel(m, "_baddbmm", c10::DispatchKey::Meta, TORCH_FN(product_on_meta));
  // Only the GPU entry fuses the gradients to share their reads. The CPU, meta tensors and vmap
  // compute each gradient separately.
  add_entry(m, "_baddbmm_backward", kCpuEntryKey, separate_gradients);
  for (const auto key : {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched}) {
    add_kernel(m, "_baddbmm_backward", key, TORCH_FN(separate_gradients));
  }
}

}  // namespace hipgrad::gemm
