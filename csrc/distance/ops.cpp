// Schemas, argument checks and the public operators.
#include "distance/ops.h"

#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>

namespace hipgrad::distance {
namespace {

Checks checks_for(at::TensorList points) { return Checks(points.size() == 1 ? "pdist" : "cdist"); }

Argument argument(at::TensorList points, size_t side) {
  return {points.size() == 1 ? "input" : side == 0 ? "x1" : "x2", points[side]};
}

// What can be checked while sizes are symbolic.
void check_points(at::TensorList points, Metric metric) {
  const Checks checks = checks_for(points);
  checks.that(points.size() == 1 || points.size() == 2,
              "points must hold one or two tensors, but holds ", points.size());
  checks.that(metric.p >= 0, "p must be non-negative, but is ", metric.p);
  checks.that(!metric.squared || metric.p == 2, "squared=True needs p=2, but p is ", metric.p);
  for (size_t side = 0; side < points.size(); ++side) {
    checks.floating(argument(points, side));
    checks.that(points[side].dim() >= 2, argument(points, side).name,
                " must have at least 2 dimensions, but has shape ", points[side].sym_sizes());
  }
  if (points.size() == 1) return;
  checks.same_device(argument(points, 1), argument(points, 0));
  checks.has_dtype(argument(points, 1), points[0].scalar_type());
  checks.that(points[0].sym_size(-1) == points[1].sym_size(-1),
              "x1 and x2 must have the same number of features, but have shapes ",
              points[0].sym_sizes(), " and ", points[1].sym_sizes());
}

at::Tensor distances(at::TensorList points, double p, bool squared) {
  check_points(points, {p, squared});
  return forward_op().call(points, p, squared, /*save=*/false)[0];
}

}  // namespace

at::Tensor pdist(const at::Tensor& input, double p, bool squared) {
  return distances({input}, p, squared);
}

at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, double p,
                 std::optional<std::string_view> compute_mode, bool squared) {
  if (compute_mode) {
    Checks("cdist").one_of("compute_mode", *compute_mode,
                           {"use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist",
                            "donot_use_mm_for_euclid_dist"});
  }
  return distances({x1, x2}, p, squared);
}

Geometry::Geometry(at::TensorList points, Metric metric)
    : points(points), metric(metric), condensed(points.size() == 1), checks(checks_for(points)) {
  check_points(points, metric);
  const at::Tensor& first = points.front();
  const at::Tensor& second = points.back();
  rows = first.size(-2);
  columns = second.size(-2);
  features = first.size(-1);

  for (int64_t dim = -std::max(first.dim(), second.dim()); dim < -2; ++dim) {
    const int64_t a = -dim <= first.dim() ? first.size(dim) : 1;
    const int64_t b = -dim <= second.dim() ? second.size(dim) : 1;
    checks.that(a == b || a == 1 || b == 1, "the batch dimensions of x1 and x2 must broadcast, ",
                "but their shapes are ", first.sizes(), " and ", second.sizes());
    batch.push_back(a == 1 ? b : a);
  }

  auto pairs = static_cast<double>(rows) * static_cast<double>(columns);
  for (const int64_t size : batch) pairs *= static_cast<double>(std::max<int64_t>(size, 1));
  checks.that(pairs < 0x1p60, "the result is too large to index: ", rows, " by ", columns,
              " points in a batch of ", at::IntArrayRef(batch));
  shape = batch;
  if (condensed) {
    shape.push_back(hip::distance::pair_count(rows, columns, true));
  } else {
    shape.append({rows, columns});
  }
}

void Geometry::check_grad(const at::Tensor& grad) const {
  checks.matches({"grad", grad}, argument(points, 0), shape, dtype());
}

void Geometry::check_directions(at::TensorList directions) const {
  checks.that(directions.size() == points.size(), "directions must hold ", points.size(),
              " tensors, but holds ", directions.size());
  for (size_t side = 0; side < points.size(); ++side) {
    checks.matches({"directions", directions[side]}, argument(points, side), points[side].sizes(),
                   dtype());
  }
}

void Geometry::check_mask(Mask mask) const {
  checks.that(!(condensed && mask[1]), "mask asks for a second gradient, but there is one input");
}

void Geometry::check_curved() const {
  checks.that(!metric.is_piecewise_linear(), "p must not be 0, 1 or inf for a curvature, but is ",
              metric.p);
}

at::Tensor Geometry::checked_distance(const Saved& distance) const {
  if (metric.is_sum()) return {};
  const at::Tensor given = distance.value_or(at::Tensor());
  checks.that(given.defined(), "distance is needed for p=", metric.p, ", but is None");
  checks.matches({"distance", given}, argument(points, 0), shape, real_type(dtype()));
  return given.contiguous();
}

Tensors Geometry::zero_gradients(Mask mask, at::ScalarType dtype) const {
  Tensors zeros;
  for (size_t side = 0; side < points.size(); ++side) {
    if (!mask[side]) continue;
    zeros.push_back(at::zeros(points[side].sizes(), points[side].options().dtype(dtype)));
  }
  return zeros;
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  m.set_python_module("hipgrad._distance");
  const std::vector tags{at::Tag::pt2_compliant_tag};
  m.def("pdist(Tensor input, float p=2.0, *, bool squared=False) -> Tensor", tags);
  m.def(
      "cdist(Tensor x1, Tensor x2, float p=2.0, str? compute_mode=None, *, bool squared=False) "
      "-> Tensor",
      tags);
  m.def("_distance(Tensor[] points, float p, bool squared, bool save) -> Tensor[]", tags);
  m.def(
      "_distance_backward(Tensor grad, Tensor[] points, Tensor? distance, float p, bool squared, "
      "bool[2] mask) -> Tensor[]",
      tags);
  m.def(
      "_distance_tangent(Tensor[] points, Tensor[] directions, Tensor? distance, float p, "
      "bool squared) -> Tensor",
      tags);
  m.def(
      "_distance_curvature(Tensor grad, Tensor[] points, Tensor[] directions, Tensor distance, "
      "float p, bool[2] mask) -> Tensor[]",
      tags);
}

TORCH_LIBRARY_IMPL(hipgrad, CompositeImplicitAutograd, m) {
  m.impl("pdist", TORCH_FN(pdist));
  m.impl("cdist", TORCH_FN(cdist));
}

}  // namespace hipgrad::distance
