// The CPU entry: each formula in float64, composed from ATen, a window of pairs at a time.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_cdist_backward.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "distance/window.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;

constexpr int64_t kWindowElements = int64_t{1} << 19;  // 4 MiB for each temporary

// A window as a dense box: [..., rows, columns] for each pair, and then features.
class Box {
 public:
  Box(const Geometry& geometry, const Window& window)
      : window_(window),
        metric_(geometry.metric),
        a_(window.rows(geometry.points.front()).to(at::kDouble)),
        b_(window.columns(geometry.points.back()).to(at::kDouble)) {
    if (geometry.condensed) {
      upper_ = at::ones({a_.size(-2), b_.size(-2)}, a_.options().dtype(at::kBool)).triu(1);
    }
  }

  Tensor read(const Tensor& pairs) const {
    Tensor values = window_.pairs(pairs).to(at::kDouble);
    if (!upper_.defined()) return values;
    at::DimVector shape(a_.sizes());
    shape.back() = b_.size(-2);
    return at::zeros(shape, a_.options()).masked_scatter_(upper_, values);
  }

  void write(const Tensor& pairs, const Tensor& values) const {
    const Tensor target = window_.pairs(pairs);
    target.copy_(upper_.defined() ? values.masked_select(upper_).view(target.sizes()) : values);
  }

  // Adds each pair's `terms` to its row, and subtracts them from its column.
  void spread(const Tensor& terms, const Tensor& row_sums, const Tensor& column_sums) const {
    const Tensor kept = upper_.defined() ? at::where(upper_.unsqueeze(-1), terms, 0) : terms;
    if (row_sums.defined()) add(window_.rows(row_sums), kept.sum(-2));
    if (column_sums.defined()) add(window_.columns(column_sums), -kept.sum(-3));
  }

  // The same for grad * slope() at p=2, where ATen needs no memory for each feature.
  void spread_euclidean(const Tensor& grad, const Tensor& row_sums,
                        const Tensor& column_sums) const {
    Tensor divisor = metric_.squared ? grad.new_full(grad.sizes(), 0.5) : distance();
    if (upper_.defined()) divisor = at::where(upper_, divisor, 0);  // it skips distances of 0
    if (row_sums.defined()) {
      add(window_.rows(row_sums), at::_cdist_backward(grad, a_, b_, 2, divisor));
    }
    if (column_sums.defined()) {
      add(window_.columns(column_sums), at::_cdist_backward(grad.mT(), b_, a_, 2, divisor.mT()));
    }
  }

  Tensor motion(at::TensorList directions) const {
    return window_.rows(directions.front()).to(at::kDouble).unsqueeze(-2) -
           window_.columns(directions.back()).to(at::kDouble).unsqueeze(-3);
  }

  Tensor distance() const {
    constexpr int64_t kFromDifferences = 2;
    if (metric_.squared) return delta().square_().sum(-1);
    if (metric_.p == 2) return at::_cdist_forward(a_, b_, 2, kFromDifferences);
    const Tensor size = delta().abs_();
    if (metric_.p == 0) return at::where(size > 0, 1, size).sum(-1);
    if (metric_.p == 1) return size.sum(-1);
    Tensor largest = size.amax(-1);
    if (metric_.is_max()) return largest;
    // The root is applied in two factors, as in the kernels: alone it can overflow for p < 1.
    const Tensor factor =
        (size / largest.unsqueeze(-1)).pow_(metric_.p).sum(-1).pow(0.5 / metric_.p);
    return at::where((largest > 0) & largest.isfinite(), largest * factor * factor, largest);
  }

  // The distance's derivative along each feature.
  Tensor slope() const {
    const Tensor difference = delta();
    if (metric_.squared) return 2 * difference;
    if (metric_.p == 1) return difference.sign();
    const Tensor norm = distance().unsqueeze(-1);
    if (metric_.is_max()) return difference.sign() * (difference.abs() == norm);
    const Tensor ratio = at::where(norm == 0, 0, difference / norm);
    return at::where(ratio == 0, 0, ratio.abs().pow_(metric_.p - 1).copysign_(ratio));
  }

  // The slope's derivative along `motion`.
  Tensor bend(const Tensor& motion) const {
    const Tensor norm = distance().unsqueeze(-1);
    const Tensor ratio = delta() / norm;
    const Tensor tangent = (slope() * motion).sum(-1, true);
    const Tensor terms =
        (metric_.p - 1) / norm * ratio.abs().pow_(metric_.p - 2) * (motion - ratio * tangent);
    return at::where(metric_.p == 2 ? norm == 0 : (norm == 0) | (ratio == 0), 0, terms);
  }

 private:
  static void add(const Tensor& sums, const Tensor& terms) {
    sums.add_(terms.sum_to_size(sums.sizes()));
  }

  Tensor delta() const { return a_.unsqueeze(-2) - b_.unsqueeze(-3); }

  Window window_;
  Metric metric_;
  Tensor a_, b_;
  Tensor upper_;  // for pdist, the pairs that exist
};

// `per_pair` is the size of a temporary for each pair.
template <class Visit>
void for_each_box(const Geometry& geometry, int64_t per_pair, const Visit& visit) {
  Window::cover(geometry, kWindowElements / per_pair,
                [&](const Window& window) { visit(Box(geometry, window)); });
}

// ATen's p=2 kernels hold no differences, so only a window's points count, about a tile's side.
int64_t fused_per_pair(const Geometry& geometry) {
  const int64_t shorter = std::min(geometry.rows, geometry.columns);
  return 1 + geometry.features / std::min<int64_t>(shorter, 64);
}

// Runs `visit(box, row sums, column sums)` over all pairs, and rounds the sums.
template <class Visit>
Tensors sum_over_pairs(const Geometry& geometry, Mask mask, int64_t per_pair, const Visit& visit) {
  Tensors sums = geometry.zero_gradients(mask, at::kDouble);
  const Tensor rows = mask[0] ? sums.front() : Tensor();
  const Tensor columns = geometry.condensed ? rows : mask[1] ? sums.back() : Tensor();
  for_each_box(geometry, per_pair, [&](const Box& box) { visit(box, rows, columns); });
  for (Tensor& sum : sums) sum = sum.to(geometry.dtype());
  return sums;
}

Geometry cpu_geometry(at::TensorList points, Metric metric) {
  Geometry geometry(points, metric);
  geometry.checks.on_cpu(points[0]);
  return geometry;
}

Tensors forward(at::TensorList points, double p, bool squared, bool save) {
  const Geometry geometry = cpu_geometry(points, {p, squared});
  Tensors results{at::zeros(geometry.shape, points[0].options())};
  if (geometry.saves_copy(save)) results.push_back(results[0].to(at::kFloat));
  if (geometry.is_empty()) return results;
  const bool fused = p == 2 && !squared;
  for_each_box(geometry, fused ? fused_per_pair(geometry) : geometry.features, [&](const Box& box) {
    const Tensor distance = box.distance();
    for (const Tensor& result : results) box.write(result, distance);
  });
  return results;
}

// The derivatives find the distances again, in float64.
Tensors backward(const Tensor& grad, at::TensorList points, const Saved& distance, double p,
                 bool squared, Mask mask) {
  const Geometry geometry = cpu_geometry(points, {p, squared});
  geometry.check_grad(grad);
  geometry.check_mask(mask);
  geometry.checked_distance(distance);
  if (geometry.is_flat()) return geometry.zero_gradients(mask, geometry.dtype());
  return sum_over_pairs(geometry, mask, p == 2 ? fused_per_pair(geometry) : geometry.features,
                        [&](const Box& box, const Tensor& rows, const Tensor& columns) {
                          if (p == 2) return box.spread_euclidean(box.read(grad), rows, columns);
                          box.spread(box.read(grad).unsqueeze(-1) * box.slope(), rows, columns);
                        });
}

Tensor tangent(at::TensorList points, at::TensorList directions, const Saved& distance, double p,
               bool squared) {
  const Geometry geometry = cpu_geometry(points, {p, squared});
  geometry.check_directions(directions);
  geometry.checked_distance(distance);
  Tensor result = at::zeros(geometry.shape, points[0].options());
  if (geometry.is_flat()) return result;
  for_each_box(geometry, geometry.features, [&](const Box& box) {
    box.write(result, (box.slope() * box.motion(directions)).sum(-1));
  });
  return result;
}

Tensors curvature(const Tensor& grad, at::TensorList points, at::TensorList directions,
                  const Tensor& distance, double p, Mask mask) {
  const Geometry geometry = cpu_geometry(points, {p, false});
  geometry.check_curved();
  geometry.check_grad(grad);
  geometry.check_directions(directions);
  geometry.check_mask(mask);
  geometry.checked_distance(distance);
  if (geometry.is_flat()) return geometry.zero_gradients(mask, geometry.dtype());
  return sum_over_pairs(geometry, mask, geometry.features,
                        [&](const Box& box, const Tensor& rows, const Tensor& columns) {
                          const Tensor bend = box.bend(box.motion(directions));
                          box.spread(box.read(grad).unsqueeze(-1) * bend, rows, columns);
                        });
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, CompositeExplicitAutograd, m) {
  m.impl("_distance", TORCH_FN(forward));
  m.impl("_distance_backward", TORCH_FN(backward));
  m.impl("_distance_tangent", TORCH_FN(tangent));
  m.impl("_distance_curvature", TORCH_FN(curvature));
}

}  // namespace hipgrad::distance
