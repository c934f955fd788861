// The derivatives of the angular distances of given pairs, composed from ATen. They can therefore
// be differentiated further.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/frexp.h>
#include <ATen/ops/zeros_like.h>

#include "neighbours/ops.h"

namespace hipgrad::neighbours {

// Returns a power of two for each row, which divides the row exactly and brings its squares into
// range.
inline at::Tensor unit_of(const at::Tensor& rows) {
  const at::Tensor largest =
      at::constant_pad_nd(rows.detach().abs(), {0, 1}).amax(-1, /*keepdim=*/true);
  return (largest / (2 * std::get<0>(at::frexp(largest)))).masked_fill(largest == 0, 1);
}

// It has the interface of distance::Derivatives. Up to a constant, both distances are -<f(a),
// f(b)>, where f normalizes a row for the cosine, and is the identity for the inner product.
class AngularDerivatives {
  using Tensor = at::Tensor;

 public:
  AngularDerivatives(Measure measure, at::TensorList points) : rows_(points.vec()) {
    if (measure.kind != Measure::kCosine) return;
    for (Tensor& row : rows_) {
      const Tensor unit = unit_of(row), scaled = row / unit, square = dot(scaled, scaled);
      // A zero row gets an inverse norm of 0, so that all derivatives of its pairs are 0.
      const Tensor inverse = square.masked_fill(square == 0, 1).rsqrt().masked_fill(square == 0, 0);
      row = scaled * inverse;
      inverse_norms_.push_back(inverse / unit);
    }
  }

  Tensor tangent(at::TensorList directions) const {
    if (!any_defined(directions)) return {};
    const Tensors moves = moved(filled(directions));
    return -dot(moves[0], rows_[1]) - dot(rows_[0], moves[1]);
  }

  Tensors gradient(const Tensor& grad, SideMask mask) const {
    Tensors found(2);
    for (const size_t side : {0, 1}) {
      if (grad.defined() && mask[side]) found[side] = -grad * jacobian(side, rows_[1 - side]);
    }
    return found;
  }

  Tensors curvature(const Tensor& grad, at::TensorList directions, SideMask mask) const {
    Tensors found(2);
    if (!grad.defined() || !any_defined(directions)) return found;
    const Tensors along = filled(directions), moves = moved(along);
    for (const size_t side : {0, 1}) {
      if (!mask[side]) continue;
      Tensor change = jacobian(side, moves[1 - side]);
      if (!inverse_norms_.empty()) {
        const Tensor &own = rows_[side], &other = rows_[1 - side];
        change = change - inverse_norms_[side] *
                              (dot(moves[side], other) * own + dot(own, other) * moves[side] +
                               dot(own, along[side]) * jacobian(side, other));
      }
      found[side] = -grad * change;
    }
    return found;
  }

 private:
  static Tensor dot(const Tensor& a, const Tensor& b) { return (a * b).sum(-1, /*keepdim=*/true); }

  // The Jacobian of f, which is symmetric, times a vector.
  Tensor jacobian(size_t side, const Tensor& vector) const {
    if (inverse_norms_.empty()) return vector;
    return inverse_norms_[side] * (vector - dot(rows_[side], vector) * rows_[side]);
  }

  Tensors moved(at::TensorList along) const {
    return {jacobian(0, along[0]), jacobian(1, along[1])};
  }

  Tensors filled(at::TensorList directions) const {
    Tensors all = directions.vec();
    for (const size_t side : {0, 1}) {
      if (!all[side].defined()) all[side] = at::zeros_like(rows_[side]);
    }
    return all;
  }

  Tensors rows_;           // f(a) and f(b)
  Tensors inverse_norms_;  // empty for the inner product
};

}  // namespace hipgrad::neighbours
