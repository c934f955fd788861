// Gathers each (query, neighbour) pair that a search has found. The derivatives of the pairs'
// distances give knn's tangents, its second derivatives, and its gradient on the CPU.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <variant>

#include "distance/derivatives.h"
#include "neighbours/angular.h"

namespace hipgrad::neighbours {

using at::Tensor;
using at::TensorList;

// Every tensor list here has one tensor for the queries and one for the gallery. An undefined
// tensor stands for zero.
class Edges {
  using Derivatives = std::variant<distance::Derivatives, AngularDerivatives>;

 public:
  // The arithmetic is done in `real`.
  Edges(TensorList points, const Tensor& indices, Measure measure, at::ScalarType real)
      : points_(points), measure_(measure), real_(real) {
    // For a missing neighbour, both points of the pair index an extra row of zeros, which is
    // appended after the last row.
    for (const size_t side : {0, 1}) {
      c10::SymDimVector shape(points[side].sym_sizes());
      shape.back() = 1;
      if (side == 1) shape[shape.size() - 2] = 1;
      const Tensor first =
          at::arange(c10::multiply_integers(shape), indices.options()).view_symint(shape);
      const Tensor rows = side == 0 ? first : first * at::Scalar(points[1].sym_size(-2)) + indices;
      rows_[side] = at::where(indices >= 0, rows, at::Scalar(row_count(side)));
    }
    pairs_ = gathered(points);
  }

  Tensor tangent(TensorList directions) const {
    const Tensor found =
        std::visit([&](const auto& of) { return of.tangent(gathered(directions)); }, derivatives());
    return found.defined() ? found.squeeze(-1).squeeze(-1).to(points_[0].scalar_type()) : found;
  }
  Tensors gradient(const Tensor& grad, SideMask mask) const {
    return scattered(std::visit([&](const auto& of) { return of.gradient(for_pairs(grad), mask); },
                                derivatives()));
  }
  Tensors curvature(const Tensor& grad, TensorList directions, SideMask mask) const {
    const auto curvature_of = [&](const auto& of) {
      return of.curvature(for_pairs(grad), gathered(directions), mask);
    };
    return scattered(std::visit(curvature_of, derivatives()), mask);
  }

 private:
  c10::SymInt row_count(size_t side) const {
    return c10::multiply_integers(points_[side].sym_sizes().slice(0, points_[side].dim() - 1));
  }
  // A Minkowski distance is that of a 1 x 1 cdist.
  Derivatives derivatives() const {
    if (measure_.is_angular()) return AngularDerivatives(measure_, pairs_);
    return distance::Derivatives{measure_.metric, pairs_};
  }
  Tensor for_pairs(const Tensor& grad) const {
    return grad.defined() ? grad.to(real_).unsqueeze(-1).unsqueeze(-1) : grad;
  }

  Tensors gathered(TensorList sides) const {
    Tensors all(2);
    for (const size_t side : {0, 1}) {
      if (!sides[side].defined()) continue;
      const Tensor rows =
          sides[side].to(real_).reshape_symint({row_count(side), sides[side].sym_size(-1)});
      all[side] = at::constant_pad_nd(rows, {0, 0, 0, 1}).index({rows_[side]}).unsqueeze(-2);
    }
    return all;
  }

  // Unlike index_add, index_put sums in a fixed order.
  Tensors scattered(TensorList terms, SideMask mask = {true, true}) const {
    Tensors all(2);
    for (const size_t side : {0, 1}) {
      if (!terms[side].defined() || !mask[side]) continue;
      const Tensor& x = points_[side];
      all[side] = at::zeros_symint({row_count(side) + 1, x.sym_size(-1)}, x.options().dtype(real_))
                      .index_put({rows_[side]}, terms[side].squeeze(-2), /*accumulate=*/true)
                      .slice(0, 0, -1)
                      .reshape_symint(x.sym_sizes())
                      .to(x.scalar_type());
    }
    return all;
  }

  TensorList points_;
  Measure measure_;
  at::ScalarType real_;
  std::array<Tensor, 2> rows_;
  Tensors pairs_;
};

}  // namespace hipgrad::neighbours
