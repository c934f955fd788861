// The product of two batches of matrices that have the same rank, and whose batches broadcast.
#pragma once

#include "gemm/ops.h"

namespace hipgrad::gemm {

inline c10::SymIntArrayRef batch_of(const at::Tensor& x) {
  return x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 2, 0));
}

// The shape of a `batch` of matrices.
inline c10::SymDimVector shape_of(c10::SymIntArrayRef batch, c10::SymInt rows,
                                  c10::SymInt columns) {
  c10::SymDimVector shape(batch);
  shape.append({std::move(rows), std::move(columns)});
  return shape;
}

// Whether the rows of `x` are evenly spaced, through all its matrices from dimension `first` on.
bool rows_merge(const at::Tensor& x, int64_t first);

// Computes a @ b, differentiably. Neither operand is copied.
at::Tensor broadcast_product(const at::Tensor& a, const at::Tensor& b, std::string_view algo);

}  // namespace hipgrad::gemm
