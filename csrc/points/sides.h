// The arguments of an operator on points. Each of its one or two tensors of points is a "side".
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "common/checks.h"
#include "common/function.h"
#include "hip/points/points.h"

namespace hipgrad {

using hip::Metric;
using SideMask = std::array<bool, 2>;  // says which sides' gradients are wanted

// A side under the name that error messages give it.
Argument side_argument(at::TensorList points, size_t side);
void check_points(at::TensorList points, Metric metric, const Checks& checks);
// The shape to which the batch dimensions of checked points broadcast.
c10::SymDimVector batch_shape(at::TensorList points, const Checks& checks);

// Checks the type and the shape of `lengths`, the number of real points in each padded set.
void check_lengths(Argument lengths, Argument points, c10::SymIntArrayRef batch,
                   const Checks& checks);
// Returns checked lengths as int64. A length that is out of range stops the program.
at::Tensor lengths_in_range(Argument lengths, Argument points, const Checks& checks);

// Expands a list that has a tensor for each side in `mask` to a list with an element for every
// side. The added elements are undefined.
inline Tensors by_side(at::TensorList tensors, SideMask mask, size_t sides) {
  Tensors all(sides);
  if (mask[0]) all.front() = tensors.front();
  if (mask[1]) all.back() = tensors.back();
  return all;
}

// The sums of two lists, for the sides in `mask`.
inline Tensors masked_sums(at::TensorList a, at::TensorList b, SideMask mask) {
  Tensors sums;
  for (size_t side = 0; side < a.size(); ++side) {
    if (mask[side]) sums.push_back(sum_of(a[side], b[side]));
  }
  return sums;
}

// Autocast computes distances in float32.
inline at::Tensor autocast_points(const at::Tensor& tensor) {
  return is_autocast_eligible(tensor) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace hipgrad
