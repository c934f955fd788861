// The GPU entry: describes a product to the kernels, or hands it to the vendor's library.
#include "common/gpu.h"

#include "elementwise/ops.h"
#include "gemm/ops.h"
#include "hip/gemm/gemm.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;

hip::gemm::Matrix describe(const Tensor& tensor, int64_t row_dim, int64_t column_dim) {
  const auto* storage = static_cast<const char*>(tensor.storage().data());
  return {tensor.const_data_ptr(),
          broadcast_stride(tensor, -3),
          broadcast_stride(tensor, row_dim),
          broadcast_stride(tensor, column_dim),
          storage,
          storage + tensor.storage().nbytes()};
}

hip::gemm::Problem problem_of(const Bias& input, const Tensor& batch1, const Tensor& batch2,
                              double beta, double alpha) {
  const bool biased = input && beta != 0;
  return {.dtype = dtype_of(batch1),
          .batch = batch1.size(0),
          .m = batch1.size(1),
          .n = batch2.size(2),
          .k = alpha == 0 ? 0 : batch1.size(2),
          .a = describe(batch1, -2, -1),
          .b = describe(batch2, -1, -2),
          .bias = biased ? describe(*input, -2, -1) : hip::gemm::Matrix{},
          .alpha = batch1.size(2) == 0 ? 0 : alpha,
          .beta = biased ? beta : 0,
          .result = nullptr};
}

bool goes_to_blas(const hip::gemm::Problem& problem, std::string_view algo, const Gpu& gpu) {
  return algo == "blas" || (algo == "auto" && suits_blas(problem, gpu.limits()));
}

// A new contiguous tensor, which `data` then points to.
Tensor allocate(void*& data, at::IntArrayRef shape, const at::TensorOptions& options) {
  Tensor result = at::empty(shape, options);
  data = result.mutable_data_ptr();
  return result;
}

Tensor product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
               double alpha, std::string_view algo) {
  check_product(input, batch1, batch2, algo);
  auto problem = problem_of(input, batch1, batch2, beta, alpha);
  const Gpu gpu(batch1.device());
  const bool blas = goes_to_blas(problem, algo, gpu);
  if (blas && !DryRun::skips("blas")) return aten_product(input, batch1, batch2, beta, alpha);
  Tensor result = empty_product(batch1, batch2);
  problem.result = result.mutable_data_ptr();
  if (!blas && result.numel() > 0) gpu.solve(problem);
  return result;
}

// Reads the incoming gradient as few times as the kernels allow.
std::vector<Tensor> gradients(const Tensor& grad, const Tensor& batch1, const Tensor& batch2,
                              at::OptionalSymIntArrayRef input_shape, double beta, double alpha,
                              std::string_view algo) {
  check_backward(grad, batch1, batch2, input_shape, algo);
  hip::gemm::Gradients problem{problem_of({}, grad, batch2.mT(), 0, alpha),
                               problem_of({}, batch1.mT(), grad, 0, alpha), beta};
  const Gpu gpu(grad.device());
  if (goes_to_blas(problem.left, algo, gpu) || grad.numel() == 0 || batch1.numel() == 0) {
    return separate_gradients(grad, batch1, batch2, input_shape, beta, alpha, algo);
  }
  std::vector results{allocate(problem.left.result, batch1.sizes(), grad.options()),
                      allocate(problem.right.result, batch2.sizes(), grad.options())};
  Tensor scaled, column_sums;
  if (input_shape && beta != 0) {
    const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(*input_shape);
    const auto offers = extras_of(problem, gpu.limits());
    if (offers.scaled && c10::multiply_integers(shape) == grad.numel()) {
      scaled = allocate(problem.scaled, shape, grad.options());
    } else if (offers.column_sums && (shape.size() < 2 || shape.end()[-2] == 1)) {
      column_sums = allocate(problem.right.column_sums, {grad.size(0), 1, grad.size(2)},
                             grad.options().dtype(real_type(grad.scalar_type())));
    }
  }
  gpu.solve(problem);
  if (scaled.defined()) {
    results.push_back(scaled);
  } else if (column_sums.defined()) {
    results.push_back(elementwise::sum_to(column_sums, *input_shape, grad.scalar_type(), beta));
  } else if (input_shape) {
    results.push_back(bias_gradient(grad, *input_shape, beta));
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_kernel(m, "_baddbmm", kernel_key(), TORCH_FN(product));
  add_kernel(m, "_baddbmm_backward", kernel_key(), TORCH_FN(gradients));
}

}  // namespace hipgrad::gemm
