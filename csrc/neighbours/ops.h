// The private operators of knn, and the checked form of their arguments. `points` is {x1, x2}.
//
//   _knn           Returns the distances and indices. With `save`, it also returns the distances in
//                  float32, if they were rounded to a half type and the backward needs them. With a
//                  `self_offset`, query i skips point i + self_offset. k may exceed the number of
//                  gallery points, which happens when the gallery is one shard of a DTensor.
//   _knn_backward  Returns the gradient of each tensor of `points` that `mask` selects.
#pragma once

#include "points/sides.h"

namespace hipgrad::neighbours {

inline constexpr Checks kChecks("knn");

using ForwardOp = Tensors(at::TensorList points, const OptionalTensor& lengths, int64_t k, double p,
                          bool squared, std::optional<int64_t> self_offset, bool save);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const at::Tensor& indices,
                           const OptionalTensor& distances, double p, bool squared, SideMask mask);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_knn");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_knn_backward");
  return op;
}

// A search with at least one query, gallery point and feature. `lengths` is int64, or undefined.
struct Search {
  at::Tensor queries, gallery, lengths;
  Metric metric;
  std::optional<int64_t> self_offset;
  at::Tensor distances, indices, unrounded;
};

// A gradient with at least one term to sum. `distances` is undefined if the metric is a plain sum
// without a root.
struct Gradient {
  at::TensorList points;
  Metric metric;
  at::Tensor grad, indices, distances;
  std::array<at::Tensor, 2> results;
};

struct Solver {
  void (*search)(const Search&);
  void (*gradient)(const Gradient&);
};

// Returns the distance to report for a missing neighbour, in the shape (..., n, 1). It is NaN for a
// query that has a NaN coordinate, and infinity otherwise.
at::Tensor missing_distances(const at::Tensor& queries);

// Without a solver, the operators only check their arguments and allocate their results.
void register_entry(torch::Library& library, c10::DispatchKey key, std::optional<Solver> solver);

}  // namespace hipgrad::neighbours
