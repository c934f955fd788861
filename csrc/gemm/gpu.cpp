// The GPU entry: describes a product to the kernels, or hands it to the vendor's library.
#include "common/gpu.h"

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

Tensor product(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
               double alpha, std::string_view algo) {
  check_product(input, batch1, batch2, algo);
  const bool biased = input && beta != 0;
  hip::gemm::Problem problem{.dtype = dtype_of(batch1),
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
  if (algo == "blas" || (algo == "auto" && suits_blas(problem))) {
    return aten_product(input, batch1, batch2, beta, alpha);
  }
  const Gpu gpu(batch1.device());
  Tensor result = at::empty({problem.batch, problem.m, problem.n}, batch1.options());
  problem.result = result.mutable_data_ptr();
  if (result.numel() > 0) gpu.solve(problem);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { m.impl("_baddbmm", on_gpu(TORCH_FN(product))); }

}  // namespace hipgrad::gemm
