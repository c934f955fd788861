// The GPU entry's product, for the routes.
#pragma once

#include "gemm/ops.h"

namespace hipgrad::gemm {

// Whether a tensor is contiguous and aligned like a new one, as the kernels need their results to
// be.
bool is_writable_as_result(const at::Tensor& tensor);

// Writes a checked product to such a `result`.
void write_product(const at::Tensor& result, const Bias& input, const at::Tensor& batch1,
                   const at::Tensor& batch2, double beta, double alpha, std::string_view algo);

// Whether algo="auto" gives a checked product without a bias to the vendor's library.
bool suits_blas(const at::Tensor& batch1, const at::Tensor& batch2);

}  // namespace hipgrad::gemm
