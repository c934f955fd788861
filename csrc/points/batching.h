// What the batching rules of all operators on points share.
#pragma once

#include "common/batching.h"
#include "points/sides.h"

namespace hipgrad {

// Moves the mapped dimension of points or directions to the front, and pads every tensor to the
// rank of the side that has more dimensions.
inline Tensors mapped(const Batch& batch, at::TensorList sides) {
  const int64_t rank = std::max(sides.front().dim(), sides.back().dim());
  Tensors all;
  for (const at::Tensor& side : sides) all.push_back(batch.first(side, rank));
  return all;
}

inline OptionalTensor mapped(const Batch& batch, const OptionalTensor& distance) {
  return distance ? OptionalTensor(batch.first(*distance)) : std::nullopt;
}

// Removes the dimensions that mapped() inserted, so that each gradient has the rank of its points.
inline Tensors like_sides(const Batch& batch, Tensors gradients, at::TensorList points,
                          SideMask mask) {
  if (mask[0])
    gradients.front() = gradients.front().reshape_symint(batch.first(points.front().sym_sizes()));
  if (mask[1])
    gradients.back() = gradients.back().reshape_symint(batch.first(points.back().sym_sizes()));
  return gradients;
}

}  // namespace hipgrad
