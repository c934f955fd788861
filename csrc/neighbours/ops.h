// The private operators of knn, and the checked form of their arguments. `points` is {x1, x2}, and
// `kind` is the number of a Measure::Kind.
//
//   _knn           Returns the distances and indices. With `save`, it also returns the distances in
//                  float32, if they were rounded to a half type and the backward needs them. With a
//                  `self_offset`, query i skips point i + self_offset. k may exceed the number of
//                  gallery points, which happens when the gallery is one shard of a DTensor.
//   _knn_backward  Returns the gradient of each tensor of `points` that `mask` selects.
#pragma once

#include "hip/neighbours/neighbours.h"
#include "points/sides.h"

namespace hipgrad::neighbours {

using hip::neighbours::Measure;

inline constexpr Checks kChecks("knn");

using ForwardOp = Tensors(at::TensorList points, const OptionalTensor& lengths,
                          const OptionalTensor& query_lengths, int64_t k, int64_t kind, double p,
                          bool squared, std::optional<int64_t> self_offset, bool save);
using BackwardOp = Tensors(const at::Tensor& grad, at::TensorList points, const at::Tensor& indices,
                           const OptionalTensor& distances, int64_t kind, double p, bool squared,
                           SideMask mask);

// Checks that `kind` goes with the other two arguments.
Measure measure_of(int64_t kind, double p, bool squared);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_knn");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_knn_backward");
  return op;
}

// A search with at least one query, gallery point and feature. Each of the lengths is undefined,
// or is int64 and contiguous in the shape of the batch.
struct Search {
  at::Tensor queries, gallery, lengths, query_lengths;
  Measure measure;
  std::optional<int64_t> self_offset;
  at::Tensor distances, indices, unrounded;
};

// A gradient with at least one term to sum. `distances` is undefined unless the measure needs it.
struct Gradient {
  at::TensorList points;
  Measure measure;
  at::Tensor grad, indices, distances;
  std::array<at::Tensor, 2> results;
};

struct Solver {
  void (*search)(const Search&);
  void (*gradient)(const Gradient&);
};

// Returns whether each query is padding, in a shape that broadcasts to (..., n, 1).
at::Tensor padded_queries(const Search& call);
// Returns the distance to report for a missing neighbour, in such a shape. It is NaN for a query
// that has a NaN coordinate and is not padding, and infinity otherwise.
at::Tensor missing_distances(const Search& call);

// Without a solver, the operators only check their arguments and allocate their results.
void register_entry(torch::Library& library, c10::DispatchKey key, std::optional<Solver> solver);

}  // namespace hipgrad::neighbours
