// Schemas, argument checks, the public operators, and the CPU entry.
#include "gemm/ops.h"

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace hipgrad::gemm {
namespace {

using at::Tensor;

Tensor product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
               double alpha, std::string_view algo) {
  check_product(input, batch1, batch2, algo);
  return product_op().call(input, batch1, batch2, beta, alpha, algo);
}

Tensor product_on_cpu(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
                      double alpha, std::string_view algo) {
  check_product(input, batch1, batch2, algo).on_cpu(batch1);
  const at::ScalarType real = real_type(batch1.scalar_type());
  return aten_product(input ? Bias(input->to(real)) : std::nullopt, batch1.to(real),
                      batch2.to(real), beta, alpha)
      .to(batch1.scalar_type());
}

}  // namespace

Checks check_product(const Bias& input, const Tensor& batch1, const Tensor& batch2,
                     std::string_view algo) {
  const Checks checks(input ? "baddbmm" : "bmm");
  const Argument a{input ? "batch1" : "input", batch1};
  const Argument b{input ? "batch2" : "mat2", batch2};
  checks.one_of("algo", algo, {"auto", "hip", "blas"});
  for (const Argument& factor : {a, b}) {
    checks.floating(factor);
    checks.that(factor.tensor.dim() == 3, factor.name, " must have 3 dimensions, but has shape ",
                factor.tensor.sym_sizes());
  }
  checks.same_device(b, a);
  checks.has_dtype(b, batch1.scalar_type());
  checks.that(batch2.sym_size(0) == batch1.sym_size(0) && batch2.sym_size(1) == batch1.sym_size(2),
              a.name, " and ", b.name, " must be (b, m, k) and (b, k, n), but have shapes ",
              batch1.sym_sizes(), " and ", batch2.sym_sizes());
  if (!input) return checks;

  checks.strided({"input", *input});
  checks.same_device({"input", *input}, a);
  checks.has_dtype({"input", *input}, batch1.scalar_type());
  const std::array shape{batch1.sym_size(0), batch1.sym_size(1), batch2.sym_size(2)};
  bool fits = input->dim() <= 3;
  for (int64_t dim = -1; fits && -dim <= input->dim(); --dim) {
    fits = input->sym_size(dim) == 1 || input->sym_size(dim) == shape[3 + dim];
  }
  checks.that(fits, "input must broadcast to the result's shape, ", c10::SymIntArrayRef(shape),
              ", but has shape ", input->sym_sizes());
  return checks;
}

Tensor aten_product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
                    double alpha) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor result = at::empty({batch1.size(0), batch1.size(1), batch2.size(2)}, batch1.options());
  const bool biased = input && beta != 0;
  if (alpha == 0 || batch1.size(2) == 0)
    return biased ? result.copy_(input->mul(beta)) : result.zero_();
  return at::baddbmm_out(result, biased ? *input : result, batch1, batch2, biased ? beta : 0,
                         alpha);
}

Tensor baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2,
               const at::Scalar& beta, const at::Scalar& alpha, std::string_view algo) {
  constexpr Checks kChecks("baddbmm");
  return product(input, batch1, batch2, kChecks.real("beta", beta), kChecks.real("alpha", alpha),
                 algo);
}

Tensor bmm(const Tensor& input, const Tensor& mat2, std::string_view algo) {
  return product(std::nullopt, input, mat2, 0, 1, algo);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  m.set_python_module("hipgrad._gemm");
  const std::vector tags{at::Tag::pt2_compliant_tag};
  m.def(
      "baddbmm(Tensor input, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1, "
      "str algo=\"auto\") -> Tensor",
      tags);
  m.def("bmm(Tensor input, Tensor mat2, *, str algo=\"auto\") -> Tensor", tags);
  m.def(
      "_baddbmm(Tensor? input, Tensor batch1, Tensor batch2, float beta, float alpha, str algo) "
      "-> Tensor",
      tags);
}

TORCH_LIBRARY_IMPL(hipgrad, CompositeImplicitAutograd, m) {
  m.impl("baddbmm", TORCH_FN(baddbmm));
  m.impl("bmm", TORCH_FN(bmm));
}

TORCH_LIBRARY_IMPL(hipgrad, CompositeExplicitAutograd, m) {
  m.impl("_baddbmm", TORCH_FN(product_on_cpu));
}

}  // namespace hipgrad::gemm
