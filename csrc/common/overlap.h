#pragma once

#include <ATen/core/Tensor.h>

namespace hipgrad {

// Whether two tensors share memory without being the same elements in the same places. Unlike
// ATen's test, it also decides for tensors with gaps, such as two slices of one buffer.
bool overlap_in_part(const at::Tensor& a, const at::Tensor& b);

// Whether two elements of a tensor may be the same memory: true unless each stride passes over all
// the smaller ones, as in every slice and permutation of a dense tensor.
bool overlaps_itself(const at::Tensor& tensor);

}  // namespace hipgrad
