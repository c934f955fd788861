// The GPU entry: describes each problem to the kernels.
#include "points/gpu.h"

#include <ATen/ops/zeros_like.h>

#include "distance/ops.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using hip::distance::PairLayout;

// The size of one chunk of the second derivatives. The workspace holds the chunk's tangents, at
// worst a copy of its distances too, and 32 MiB of partial sums.
constexpr int64_t kChunkBytes = int64_t{12} << 20;

bool allows_tf32(const Call& call, const hip::Limits& limits) {
  constexpr int64_t kMostRowsFromDifferences = 25;  // as in torch.cdist
  const bool large = std::max(call.points.front().size(-2), call.points.back().size(-2)) >
                     kMostRowsFromDifferences;
  return uses_tf32(limits) &&
         (call.compute_mode == kProduct || (call.compute_mode == kProductIfLarge && large));
}

// The points of the rows or of the columns, with their directions.
struct Operand {
  Tensor points, direction, second_direction;

  // The kernels index the points and both directions with one set of strides, so all three are made
  // contiguous if their strides differ.
  static Operand of(const Call& call, size_t side) {
    const auto direction = [&](size_t set) {
      return set < call.order() ? call.directions[set * call.points.size() + side] : Tensor();
    };
    Operand operand{call.points[side], direction(0), direction(1)};
    const auto differs = [&](const Tensor& x) {
      return x.defined() && x.strides() != operand.points.strides();
    };
    if (!differs(operand.direction) && !differs(operand.second_direction)) return operand;
    return operand.mapped([](const Tensor& x) { return x.contiguous(); });
  }

  template <class Change>
  Operand mapped(const Change& change) const {
    const auto changed = [&](const Tensor& x) { return x.defined() ? change(x) : x; };
    return {changed(points), changed(direction), changed(second_direction)};
  }

  hip::Points describe() const {
    hip::Points described = points_of(points);
    described.direction = data_or_null(direction);
    described.second_direction = data_or_null(second_direction);
    return described;
  }
};

// The whole distance matrix, or a chunk of it.
struct Pairs {
  Metric metric;
  bool condensed;
  Operand rows, columns;
  bool allows_tf32 = false;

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
    gpu.solve(hip::distance::PairProblem{.metric = metric,
                                         .dtype = dtype_of(rows.points),
                                         .features = rows.points.size(-1),
                                         .rows = rows.describe(),
                                         .columns = columns.describe(),
                                         .condensed = condensed,
                                         .batch = hip::merged(std::move(batch)),
                                         .distance = data_or_null(distance),
                                         .result = result.mutable_data_ptr(),
                                         .result_dtype = dtype_of(result),
                                         .unrounded = mutable_or_null(unrounded),
                                         .allows_tf32 = allows_tf32});
  }

  // Computes the gradient of each side whose result is defined, or the Hessian-vector product if
  // the operands have directions. For pdist, results[0] covers the columns' points, which begin
  // with the rows' points.
  void for_each_point(const Gpu& gpu, const Tensor& grad, const Tensor& distance,
                      const Tensor& tangent, const std::array<Tensor, 2>& results) const {
    hip::Dims<6> batch;
    for (int64_t back = 1; back <= grad.dim() - pair_dims(); ++back) {
      const int64_t dim = -2 - back, pair_dim = -pair_dims() - back;
      const auto has = [&](const Tensor& points) {
        return -dim <= points.dim() && points.size(dim) != 1;
      };
      if (grad.size(pair_dim) == 1) continue;
      batch.push_back({grad.size(pair_dim),
                       {broadcast_stride(rows.points, dim), broadcast_stride(columns.points, dim),
                        broadcast_stride(grad, pair_dim), broadcast_stride(distance, pair_dim),
                        has(rows.points), has(columns.points)}});
    }
    gpu.solve(hip::distance::GradientProblem{
        .metric = metric,
        .dtype = dtype_of(rows.points),
        .features = rows.points.size(-1),
        .points = {rows.describe(), columns.describe()},
        .condensed = condensed,
        .batch = std::move(batch),
        .grad = grad.const_data_ptr(),
        .distance = data_or_null(distance),
        .tangent = data_or_null(tangent),
        .grad_layout = layout_of(grad),
        .saved_layout = layout_of(distance),
        .results = {mutable_or_null(results[0]), mutable_or_null(results[1])},
        .result_dtype = dtype_of(results[results[0].defined() ? 0 : 1]),
        .allows_tf32 = allows_tf32});
  }

  Pairs within(const Chunk& chunk) const {
    return {metric, condensed, rows.mapped([&](const Tensor& x) { return chunk.rows(x); }),
            columns.mapped([&](const Tensor& x) { return chunk.columns(x); })};
  }

  // Returns the same pairs with only the first direction, or only the second.
  Pairs along(Tensor Operand::* direction) const {
    return {
        metric, condensed, {rows.points, rows.*direction}, {columns.points, columns.*direction}};
  }

  // Returns a new tensor like `distance` with each pair's value from for_each_pair(), not rounded
  // to a half type.
  Tensor values(const Gpu& gpu, const Tensor& distance) const {
    Tensor result = at::empty(distance.sizes(), distance.options());
    for_each_pair(gpu, distance, result, {});
    return result;
  }
};

// The second derivatives need an unrounded temporary for each pair. Working in chunks bounds the
// memory for those temporaries.
template <class Visit>
void for_each_chunk(const Call& call, const Pairs& all, int64_t bytes, const Visit& visit) {
  call.for_each_chunk(bytes / call.distance.element_size(), [&](const Chunk& chunk) {
    visit(chunk, all.within(chunk), chunk.pairs(call.distance).contiguous());
  });
}

void curvature_on_gpu(const Gpu& gpu, const Call& call, const Pairs& all) {
  std::array<Tensor, 2> sums;
  for (const size_t side : {0, 1}) {
    const Tensor& result = call.results[side];
    if (result.defined()) sums[side] = at::zeros_like(result, call.distance.scalar_type());
  }
  for_each_chunk(
      call, all, kChunkBytes, [&](const Chunk& chunk, const Pairs& pairs, const Tensor& distance) {
        const Tensor tangent = pairs.values(gpu, distance);
        for (const size_t side : {0, 1}) {
          if (!sums[side].defined()) continue;
          const Tensor sum =
              side == 0 && !all.condensed ? chunk.rows(sums[0]) : chunk.columns(sums[side]);
          std::array<Tensor, 2> parts;
          parts[side] = at::empty(sum.sizes(), sum.options());
          pairs.for_each_point(gpu, chunk.pairs(call.grad), distance, tangent, parts);
          sum.add_(parts[side]);
        }
      });
  for (const size_t side : {0, 1}) {
    if (sums[side].defined()) call.results[side].copy_(sums[side]);
  }
}

// The second derivative of a distance along two directions is (p - 1) * (s - t * u) / distance.
// Here t and u are the tangents along the directions, and s is what the kernel gives for both
// directions together: the sum over features of |difference / distance|^(p-2) times the
// difference's change along each direction.
void second_tangent(const Gpu& gpu, const Call& call, const Pairs& all) {
  for_each_chunk(call, all, kChunkBytes / 2,
                 [&](const Chunk& chunk, const Pairs& pairs, const Tensor& distance) {
                   const Tensor value = pairs.values(gpu, distance);
                   value.addcmul_(pairs.along(&Operand::direction).values(gpu, distance),
                                  pairs.along(&Operand::second_direction).values(gpu, distance),
                                  -1);
                   value.div_(distance).mul_(call.metric.p - 1).masked_fill_(distance.eq(0), 0);
                   chunk.pairs(call.results[0]).copy_(value);
                 });
}

void solve_on_gpu(const Call& call) {
  const Gpu gpu(call.points[0].device());
  const Operand rows = Operand::of(call, 0);
  const Pairs pairs{call.metric, call.is_condensed(), rows,
                    call.is_condensed() ? rows : Operand::of(call, 1),
                    allows_tf32(call, gpu.limits())};
  if (call.order() == 2) return second_tangent(gpu, call, pairs);
  if (!call.grad.defined())
    return pairs.for_each_pair(gpu, call.distance, call.results[0], call.results[1]);
  if (call.order() == 1) return curvature_on_gpu(gpu, call, pairs);
  pairs.for_each_point(gpu, call.grad, call.distance, {}, call.results);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), solve_on_gpu); }

}  // namespace hipgrad::distance
