// The GPU entry: checks, allocates, and describes each problem to the kernels.
#include "common/gpu.h"

#include <ATen/ops/zeros.h>

#include "distance/window.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using hip::distance::PairLayout;
using hip::distance::Side;

// A window's tangents, and at worst a copy of its distances, beside 32 MiB of partial sums.
constexpr int64_t kWindowBytes = int64_t{12} << 20;

// One side of the pairs.
struct Operand {
  Tensor points, direction;

  // The kernels step through both with one set of strides.
  static Operand moving(const Tensor& points, const Tensor& direction) {
    if (points.strides() == direction.strides()) return {points, direction};
    return {points.contiguous(), direction.contiguous()};
  }

  hip::distance::Points describe() const {
    return {points.const_data_ptr(), data_or_null(direction), points.size(-2), points.stride(-2),
            points.stride(-1)};
  }
};

// All pairs, or a window of them.
struct Pairs {
  Metric metric;
  bool condensed;
  Operand rows, columns;

  int64_t pair_dims() const { return condensed ? 1 : 2; }

  PairLayout layout_of(const Tensor& array) const {
    if (!array.defined()) return {};
    if (condensed) return PairLayout::dense(columns.points.size(-2), true, array.stride(-1));
    return {array.stride(-2), array.stride(-1), false};
  }

  // Fills `result` with the distances, or with their tangents if the operands have directions.
  void for_each_pair(const Gpu& gpu, const Tensor& distance, const Tensor& result,
                     const Tensor& unrounded) const {
    hip::Dims<2> batch;
    for (int64_t back = 1; back <= result.dim() - pair_dims(); ++back) {
      batch.push_back({result.size(-pair_dims() - back),
                       {broadcast_stride(rows.points, -2 - back),
                        broadcast_stride(columns.points, -2 - back)}});
    }
    gpu.solve(hip::distance::PairProblem{
        .metric = metric,
        .dtype = dtype_of(rows.points),
        .features = rows.points.size(-1),
        .rows = rows.describe(),
        .columns = columns.describe(),
        .condensed = condensed,
        .batch = hip::merged(std::move(batch)),
        .distance = data_or_null(distance),
        .result = result.mutable_data_ptr(),
        .result_dtype = dtype_of(result),
        .unrounded = unrounded.defined() ? unrounded.mutable_data_ptr() : nullptr});
  }

  // The gradient of one side, or its curvature if the operands have directions. For pdist that side
  // is the columns, of which the rows are a leading part.
  Tensor for_each_point(const Gpu& gpu, size_t side, const Tensor& grad, const Tensor& distance,
                        const Tensor& tangent, at::ScalarType dtype) const {
    const Operand& own = side == 0 && !condensed ? rows : columns;
    const Operand& other = side == 0 ? columns : rows;
    hip::Dims<4> kept;
    hip::Dims<4> summed;
    for (int64_t back = 1; back <= grad.dim() - pair_dims(); ++back) {
      const int64_t dim = -2 - back;
      const int64_t pair_dim = -pair_dims() - back;
      const bool has = -dim <= own.points.dim() && own.points.size(dim) != 1;
      (has ? kept : summed)
          .push_back({grad.size(pair_dim),
                      {broadcast_stride(own.points, dim), broadcast_stride(other.points, dim),
                       broadcast_stride(grad, pair_dim), broadcast_stride(distance, pair_dim)}});
    }
    Tensor result = at::empty(own.points.sizes(), own.points.options().dtype(dtype));
    gpu.solve(hip::distance::PointProblem{.metric = metric,
                                          .dtype = dtype_of(own.points),
                                          .features = own.points.size(-1),
                                          .own = own.describe(),
                                          .other = other.describe(),
                                          .side = condensed   ? Side::kBoth
                                                  : side == 0 ? Side::kRow
                                                              : Side::kColumn,
                                          .pair_rows = rows.points.size(-2),
                                          .kept = hip::merged(std::move(kept)),
                                          .summed = hip::merged(std::move(summed)),
                                          .grad = grad.const_data_ptr(),
                                          .distance = data_or_null(distance),
                                          .tangent = data_or_null(tangent),
                                          .grad_layout = layout_of(grad),
                                          .saved_layout = layout_of(distance),
                                          .result = result.mutable_data_ptr(),
                                          .result_dtype = dtype_of(result)});
    return result;
  }

  Pairs within(const Window& window) const {
    return {metric,
            condensed,
            {window.rows(rows.points), window.rows(rows.direction)},
            {window.columns(columns.points), window.columns(columns.direction)}};
  }
};

Pairs still_pairs(const Geometry& geometry) {
  return {geometry.metric,
          geometry.condensed,
          {geometry.points.front(), {}},
          {geometry.points.back(), {}}};
}

Pairs moving_pairs(const Geometry& geometry, at::TensorList directions) {
  const Operand rows = Operand::moving(geometry.points[0], directions[0]);
  return {geometry.metric, geometry.condensed, rows,
          geometry.condensed ? rows : Operand::moving(geometry.points[1], directions[1])};
}

Tensors forward(at::TensorList points, double p, bool squared, bool save) {
  const Geometry geometry(points, {p, squared});
  const Gpu gpu(points[0].device());
  Tensors results{at::empty(geometry.shape, points[0].options())};
  if (geometry.saves_copy(save)) {
    results.push_back(at::empty(geometry.shape, points[0].options().dtype(at::kFloat)));
  }
  if (geometry.is_empty()) {
    for (const Tensor& result : results) result.zero_();
  } else {
    still_pairs(geometry).for_each_pair(gpu, {}, results[0],
                                        results.size() > 1 ? results[1] : Tensor());
  }
  return results;
}

Tensors backward(const Tensor& grad, at::TensorList points, const Saved& saved, double p,
                 bool squared, Mask mask) {
  const Geometry geometry(points, {p, squared});
  geometry.check_grad(grad);
  geometry.check_mask(mask);
  const Tensor distance = geometry.checked_distance(saved);
  if (geometry.is_flat()) return geometry.zero_gradients(mask, geometry.dtype());
  const Gpu gpu(points[0].device());
  const Pairs pairs = still_pairs(geometry);
  Tensors results;
  for (size_t side = 0; side < points.size(); ++side) {
    if (!mask[side]) continue;
    results.push_back(pairs.for_each_point(gpu, side, grad, distance, {}, geometry.dtype()));
  }
  return results;
}

Tensor tangent(at::TensorList points, at::TensorList directions, const Saved& saved, double p,
               bool squared) {
  const Geometry geometry(points, {p, squared});
  geometry.check_directions(directions);
  const Tensor distance = geometry.checked_distance(saved);
  if (geometry.is_flat()) return at::zeros(geometry.shape, points[0].options());
  const Gpu gpu(points[0].device());
  Tensor result = at::empty(geometry.shape, points[0].options());
  moving_pairs(geometry, directions).for_each_pair(gpu, distance, result, {});
  return result;
}

// It needs each pair's tangent unrounded. Windows keep those within the scratch memory.
Tensors curvature(const Tensor& grad, at::TensorList points, at::TensorList directions,
                  const Tensor& saved, double p, Mask mask) {
  const Geometry geometry(points, {p, false});
  geometry.check_curved();
  geometry.check_grad(grad);
  geometry.check_directions(directions);
  geometry.check_mask(mask);
  const Tensor distances = geometry.checked_distance(saved);
  if (geometry.is_flat()) return geometry.zero_gradients(mask, geometry.dtype());
  const Gpu gpu(points[0].device());
  const at::ScalarType real = real_type(geometry.dtype());
  const Pairs all = moving_pairs(geometry, directions);

  Tensors sums = geometry.zero_gradients(mask, real);
  Window::cover(geometry, kWindowBytes / distances.element_size(), [&](const Window& window) {
    const Pairs pairs = all.within(window);
    const Tensor distance = window.pairs(distances).contiguous();
    const Tensor tangent = at::empty(distance.sizes(), distance.options());
    pairs.for_each_pair(gpu, distance, tangent, {});
    auto sum = sums.begin();
    for (size_t side = 0; side < points.size(); ++side) {
      if (!mask[side]) continue;
      const bool is_row = side == 0 && !geometry.condensed;
      (is_row ? window.rows(*sum) : window.columns(*sum))
          .add_(pairs.for_each_point(gpu, side, window.pairs(grad), distance, tangent, real));
      ++sum;
    }
  });
  for (Tensor& sum : sums) sum = sum.to(geometry.dtype());
  return sums;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  m.impl("_distance", on_gpu(TORCH_FN(forward)));
  m.impl("_distance_backward", on_gpu(TORCH_FN(backward)));
  m.impl("_distance_tangent", on_gpu(TORCH_FN(tangent)));
  m.impl("_distance_curvature", on_gpu(TORCH_FN(curvature)));
}

}  // namespace hipgrad::distance
