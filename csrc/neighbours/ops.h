// The private operators of knn, and the checked form of their arguments. `points` is {x1, x2}.
//
//   _knn           distances and indices; with `save`, also the distances' float32 form if they
//                  were rounded. With a `self_offset`, query i leaves out point i + self_offset.
//                  Its k may exceed the gallery, as that of a shard does.
//   _knn_backward  the gradient of each side in `mask`
#pragma once

#include "distance/ops.h"

namespace hipgrad::neighbours {

using distance::Mask;
using distance::Metric;

inline constexpr Checks kChecks("knn");

using ForwardOp = Tensors(at::TensorList points, const OptionalTensor& lengths, int64_t k, double p,
                          bool squared, std::optional<int64_t> self_offset, bool save);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const at::Tensor& indices,
                           const OptionalTensor& distances, double p, bool squared, Mask mask);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_knn");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_knn_backward");
  return op;
}

// A search that has queries, gallery points and features. `lengths` is int64, or undefined.
struct Search {
  at::Tensor queries, gallery, lengths;
  Metric metric;
  std::optional<int64_t> self_offset;
  at::Tensor distances, indices, unrounded;
};

// A gradient that has terms. `distances` is undefined if the metric is a sum.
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

// The distance of a neighbour that is missing, as (..., n, 1): NaN for a query that has a NaN, and
// else infinity.
at::Tensor missing_distances(const at::Tensor& queries);

// Without a solver, the operators only check their arguments and make their results.
void register_entry(torch::Library& library, c10::DispatchKey key, std::optional<Solver> solver);

}  // namespace hipgrad::neighbours
