// The parts of the GPU entry that the routes and other families call directly.
#pragma once

#include "gemm/ops.h"

namespace hipgrad::gemm {

// Whether the kernels can write their result to this tensor. It must be contiguous, and aligned to
// a vector as a newly allocated tensor is.
bool is_writable_as_result(const at::Tensor& tensor);

// Writes a checked product to `result`, which must pass is_writable_as_result().
void write_product(const at::Tensor& result, const Bias& input, const at::Tensor& batch1,
                   const at::Tensor& batch2, double beta, double alpha, std::string_view algo);

// Returns a matrix, or if its rows do not consist of aligned vectors, a copy whose rows do.
at::Tensor with_aligned_rows(const at::Tensor& matrix);

// Writes `alpha` times the product of two matrices to `sums`, or adds it. `sums` is contiguous, and
// has the arithmetic type. Without `adds` it may instead have the operands' half type, and each sum
// is then rounded once.
void write_sums(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b, bool adds,
                double alpha = 1);

// Whether algo="auto" gives a checked product without a bias to the vendor's library.
bool suits_blas(const at::Tensor& batch1, const at::Tensor& batch2);

}  // namespace hipgrad::gemm
