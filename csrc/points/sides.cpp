#include "points/sides.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_assert_async.h>

#include "common/layout.h"

namespace hipgrad {

Argument side_argument(at::TensorList points, size_t side) {
  return {points.size() == 1 ? "input" : side == 0 ? "x1" : "x2", points[side]};
}

c10::SymDimVector batch_shape(at::TensorList points, const Checks& checks) {
  const at::Tensor &first = points.front(), &second = points.back();
  const auto batch_of = [](const at::Tensor& x) { return x.sym_sizes().slice(0, x.dim() - 2); };
  checks.that(broadcasts(batch_of(first), batch_of(second)),
              "the batch dimensions of x1 and x2 must broadcast, but their shapes are ",
              first.sym_sizes(), " and ", second.sym_sizes());
  return at::infer_size_symdimvector(batch_of(first), batch_of(second));
}

void check_points(at::TensorList points, Metric metric, const Checks& checks) {
  checks.that(points.size() == 1 || points.size() == 2,
              "points must hold one or two tensors, but holds ", points.size());
  checks.that(metric.p >= 0, "p must be non-negative, but is ", metric.p);
  checks.that(!metric.squared || metric.p == 2, "squared=True needs p=2, but p is ", metric.p);
  for (size_t side = 0; side < points.size(); ++side) {
    checks.floating(side_argument(points, side));
    checks.that(points[side].dim() >= 2, side_argument(points, side).name,
                " must have at least 2 dimensions, but has shape ", points[side].sym_sizes());
  }
  if (points.size() == 1) return;
  checks.same_device(side_argument(points, 1), side_argument(points, 0));
  checks.has_dtype(side_argument(points, 1), points[0].scalar_type());
  checks.that(points[0].sym_size(-1) == points[1].sym_size(-1),
              "x1 and x2 must have the same number of features, but have shapes ",
              points[0].sym_sizes(), " and ", points[1].sym_sizes());
}

void check_lengths(Argument lengths, Argument points, c10::SymIntArrayRef batch,
                   const Checks& checks) {
  checks.strided(lengths);
  checks.same_device(lengths, points);
  checks.that(at::isIntegralType(lengths.tensor.scalar_type(), /*includeBool=*/false), lengths.name,
              " must hold integers, but has dtype ", lengths.tensor.scalar_type());
  checks.that(expands_to(lengths.tensor.sym_sizes(), batch), lengths.name,
              " must broadcast to the batch shape ", batch, ", but has shape ",
              lengths.tensor.sym_sizes());
}

at::Tensor lengths_in_range(Argument lengths, Argument points, const Checks& checks) {
  at::Tensor wide = lengths.tensor.to(at::kLong);
  at::_assert_async(
      wide.clamp(0, at::Scalar(points.tensor.sym_size(-2))).eq(wide).all(),
      checks.message(lengths.name, " must be from 0 to the number of points in ", points.name));
  return wide;
}

}  // namespace hipgrad
