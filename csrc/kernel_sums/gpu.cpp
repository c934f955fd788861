// The GPU entry. Points with few features stay in registers, and those with more go through matrix
// cores in tiles. For the rest, the distance operators compute one chunk of the distance matrix at
// a time, and backpropagate that chunk's gradient to the points. If there are many columns of
// values, matrix products multiply them by a chunk's weights.
#include "common/gpu.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

#include "distance/ops.h"
#include "gemm/ops.h"
#include "hip/points/points.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using distance::kDifferences;
using hip::kernel_sums::Matrix;
using hip::kernel_sums::Pass;
using hip::kernel_sums::Problem;
using hip::kernel_sums::Strategy;

Matrix matrix_of(const Tensor& x) {
  return {data_or_null(x), broadcast_stride(x, -3), broadcast_stride(x, -2),
          broadcast_stride(x, -1)};
}

// It saturates. A width that large takes chunks, whose kernels do not read it.
int width_of(const Tensor& x) { return static_cast<int>(std::min<int64_t>(x.size(2), INT32_MAX)); }

struct Side {
  Tensor points, values, level;

  template <class Change>
  Side mapped(const Change& change) const {
    const auto changed = [&](const Tensor& x) { return x.defined() ? change(x) : x; };
    return {changed(points), changed(values), changed(level)};
  }

  hip::kernel_sums::Side describe() const {
    return {points.size(1), matrix_of(points), matrix_of(values), matrix_of(level)};
  }

  Tensor empty(int64_t columns) const {
    return at::empty({points.size(0), points.size(1), columns}, points.options());
  }
};

// The operands for all pairs, or for one chunk of the pairs.
struct Pairs {
  hip::kernel_sums::Kernel kernel;
  Side rows, columns;
  Tensor scales;  // the inverses of the lengthscales, if those are a tensor
  std::optional<int64_t> self_offset;
  Strategy strategy = Strategy::kChunks;

  Pairs transposed() const {
    return {
        kernel,  columns, rows, scales, self_offset ? std::optional(-*self_offset) : std::nullopt,
        strategy};
  }
  Pairs within(const Chunk& chunk, const Call& call) const {
    return {kernel, rows.mapped([&](const Tensor& x) { return chunk.rows(x); }),
            columns.mapped([&](const Tensor& x) { return chunk.columns(x); }),
            scales.defined() ? chunk.entries(scales) : scales,
            call.self_offset_from(chunk.first_row(), chunk.first_column())};
  }
  bool is_biased() const { return columns.level.defined(); }
  bool scales_each_feature() const { return scales.defined() && scales.size(2) > 1; }

  // With a scale for each feature, a chunk of distances is already scaled, so the scales are
  // dropped.
  hip::kernel_sums::Kernel kernel_for(const Tensor& chunk) const {
    if (chunk.defined() && scales_each_feature()) return kernel;
    return {kernel.profile, kernel.lengthscale, matrix_of(scales), scales_each_feature()};
  }

  // Describes a pass in which each row point gets a sum over the column points.
  Problem problem(Pass pass, const Tensor& sums, const Tensor& gradients = {},
                  const Tensor& chunk = {}) const {
    return {.strategy = strategy,
            .kernel = kernel_for(chunk),
            .pass = pass,
            .dtype = dtype_of(rows.points),
            .entries = rows.points.size(0),
            .features = width_of(rows.points),
            .columns = width_of(columns.values),
            .own = rows.describe(),
            .other = columns.describe(),
            .self_offset = self_offset,
            .chunk = mutable_or_null(chunk),
            .sums = mutable_or_null(sums),
            .gradients = mutable_or_null(gradients)};
  }

  // Writes the rows' normalizers. If `logs` is defined, it receives each row's logsumexp.
  void normalize(const Gpu& gpu, const Tensor& logs, const Tensor& chunk = {},
                 bool continues = false) const {
    Problem online = problem(Pass::kOnline, {}, {}, chunk);
    online.normalizers = rows.level.mutable_data_ptr();
    online.logs = mutable_or_null(logs);
    online.entry_rows = rows.level.stride(0) / 2;
    online.continues = continues;
    gpu.solve(online);
  }

  hip::kernel_sums::ScaledProblem scaled_problem(const Tensor& chunk,
                                                 const Tensor& stretches = {}) const {
    return {dtype_of(chunk),
            chunk.size(0),
            static_cast<int>(scales.size(2)),
            rows.describe(),
            columns.describe(),
            matrix_of(scales),
            chunk.mutable_data_ptr(),
            mutable_or_null(stretches)};
  }

  Tensor squares(const Gpu& gpu) const {
    if (!scales_each_feature())
      return distance::forward_op().call({rows.points, columns.points}, 2, /*squared=*/true,
                                         /*save=*/false, kDifferences)[0];
    Tensor chunk = rows.empty(columns.points.size(1));
    gpu.solve(scaled_problem(chunk));
    return chunk;
  }
};

// Runs the passes that store no pairs. The tensors in `results` must be contiguous.
void in_passes(const Gpu& gpu, const Pairs& pairs, const Operands& results) {
  if (results[kU].defined()) return gpu.solve(pairs.problem(Pass::kProduct, results[kU]));
  if (results[kL].defined()) {
    const Tensor of_rows = pairs.rows.empty(results[kL].size(2));
    const DryRun::Temporaries counted(static_cast<int64_t>(of_rows.nbytes()));
    gpu.solve(pairs.problem(Pass::kStretch, {}, of_rows));
    results[kL].copy_(of_rows.sum(1, /*keepdim=*/true));
  }
  if (results[kX].defined()) gpu.solve(pairs.problem(Pass::kRowGradient, {}, results[kX]));
  if (!results[kY].defined() && !results[kV].defined()) return;
  const Pass pass =
      results[kY].defined() || pairs.is_biased() ? Pass::kColumnGradient : Pass::kProduct;
  gpu.solve(pairs.transposed().problem(pass, results[kV], results[kY]));
}

// Runs those passes on a few columns of values at a time. Each group of columns adds its
// share to the gradients of the points and the lengthscales.
void in_groups_of_columns(const Gpu& gpu, const Pairs& all, const Call& call) {
  const int64_t columns = all.columns.values.size(2);
  const int width = most_columns(all.strategy);
  for (int64_t first = 0; first < columns; first += width) {
    const auto group = [&](const Tensor& x) {
      return x.defined() ? x.slice(2, first, first + width) : x;
    };
    Pairs pairs = all;
    pairs.rows.values = group(all.rows.values);
    pairs.columns.values = group(all.columns.values);
    Operands targets = call.results, parts;
    int64_t bytes = 0;
    for (size_t operand = 0; operand < kOperands; ++operand) {
      if (operand == kU || operand == kV) targets[operand] = group(targets[operand]);
      if (!targets[operand].defined()) continue;
      parts[operand] = at::empty(targets[operand].sizes(), targets[operand].options());
      bytes += static_cast<int64_t>(parts[operand].nbytes());
    }
    const DryRun::Temporaries counted(bytes);
    in_passes(gpu, pairs, parts);
    for (size_t operand = 0; operand < kOperands; ++operand) {
      if (parts[operand].defined()) targets[operand].add_(parts[operand]);
    }
  }
}

Tensor multiply_on_gpu(const Tensor& a, const Tensor& b) {
  return gemm::product_op().call(std::nullopt, a, b, /*beta=*/0, /*alpha=*/1, "auto");
}

// Adds one chunk's share to `results`. The chunk's squared distances, `squares`, may be
// overwritten.
void add_chunk(const Gpu& gpu, const Pairs& pairs, const Tensor& squares, const Operands& results,
               const Chunk& chunk) {
  const bool one_column = pairs.columns.values.size(2) == 1;
  if (one_column && results[kU].defined()) {
    const Tensor part = pairs.rows.empty(1);
    gpu.solve(pairs.problem(Pass::kProduct, part, {}, squares));
    chunk.rows(results[kU]).add_(part);
    return;
  }

  const SideMask wanted{results[kX].defined(), results[kY].defined()};
  Tensor grad, of_values, distances;
  // A squared distance that overflowed has a weight of 0. It is made finite here, so that its
  // product with that weight is not NaN.
  if (results[kL].defined() && !pairs.scales_each_feature()) distances = squares.nan_to_num(NAN);
  if (one_column) {
    if (results[kV].defined()) of_values = pairs.columns.empty(1);
    gpu.solve(pairs.transposed().problem(Pass::kColumnGradient, of_values, {}, squares));
    grad = squares;
  } else {
    if (wanted != SideMask{} || results[kL].defined())
      grad = multiply_on_gpu(pairs.rows.values, pairs.columns.values.mT());
    gpu.solve(hip::kernel_sums::WeightsProblem{
        pairs.kernel_for(squares), dtype_of(squares), squares.size(0), squares.size(1),
        squares.size(2), pairs.self_offset, squares.mutable_data_ptr(), mutable_or_null(grad)});
    if (results[kU].defined())
      chunk.rows(results[kU]).add_(multiply_on_gpu(squares, pairs.columns.values));
    if (results[kV].defined()) of_values = multiply_on_gpu(squares.mT(), pairs.rows.values);
  }
  if (of_values.defined()) chunk.columns(results[kV]).add_(of_values);

  if (distances.defined()) {
    chunk.entries(results[kL])
        .add_(std::exchange(distances, {}).mul_(grad).sum({1, 2}, /*keepdim=*/true), 2);
  } else if (results[kL].defined()) {
    const Tensor stretches = at::empty(pairs.scales.sizes(), grad.options());
    gpu.solve(pairs.scaled_problem(grad, stretches));
    chunk.entries(results[kL]).add_(stretches);
  }
  if (wanted == SideMask{}) return;
  const Tensors gradients =
      distance::backward_op().call(grad, {pairs.rows.points, pairs.columns.points}, {}, 2,
                                   /*squared=*/true, wanted, kDifferences);
  if (wanted[0]) chunk.rows(results[kX]).add_(gradients.front());
  if (wanted[1]) chunk.columns(results[kY]).add_(gradients.back());
}

// Returns how many arrays of a chunk's size are alive at once.
int64_t chunk_copies(const Call& call) {
  return 1 + (call.sets[kV].size(2) > 1 && !call.is_product()) +
         (call.results[kL].defined() && !call.scales_each_feature());
}

Chunk::Bound chunk_bound(const Call& call) {
  const auto distinct = [](const Tensor& x) {
    return x.stride(0) == 0 ? x.numel() / x.size(0) : x.numel();
  };
  const int64_t size = call.sets[kX].element_size();
  const int64_t input_bytes =
      size * (distinct(call.sets[kX]) + distinct(call.sets[kY]) + distinct(call.sets[kV]));
  const int64_t bytes = hip::kernel_sums::most_chunk_bytes(input_bytes);
  return {bytes / size / chunk_copies(call), call.sets[kV].size(2)};
}

void in_chunks(const Gpu& gpu, Pairs all, const Call& call) {
  const int64_t rows = call.pairs()[1], columns = call.pairs()[2];
  Chunk::Bound bound = chunk_bound(call);
  const auto for_each_chunk = [&](const auto& visit) {
    Chunk::cover(call.pairs(), bound, [&](const Chunk& chunk) {
      const DryRun::Temporaries counted(chunk.elements(bound.per_point) * chunk_copies(call) *
                                        all.rows.points.element_size());
      const Pairs pairs = all.within(chunk, call);
      visit(pairs, pairs.squares(gpu), chunk);
    });
  };
  const auto normalize = [&](const Pairs& pairs, const Tensor& squares, const Chunk& chunk) {
    pairs.normalize(gpu, call.is_product() ? chunk.rows(call.results[kU]) : Tensor(), squares,
                    chunk.first_column() > 0);
  };
  if (call.log && call.is_product()) return for_each_chunk(normalize);

  // The last bit of a squared distance depends on its chunk's shape and strides, which may differ
  // from those in the forward. So the gradient computes its own normalizers. If the chunks have
  // whole rows, each chunk is normalized just before it is used. Otherwise a first sweep over the
  // same chunks computes the normalizers.
  if (call.log) {
    all.rows.level = all.rows.empty(2);
    bound.whole_rows = hip::kernel_sums::suits_whole_rows(bound.elements / columns, rows,
                                                          all.rows.points.size(2), gpu.limits());
    if (!bound.whole_rows) for_each_chunk(normalize);
  }
  for_each_chunk([&](const Pairs& pairs, const Tensor& squares, const Chunk& chunk) {
    if (bound.whole_rows) normalize(pairs, squares, chunk);
    add_chunk(gpu, pairs, squares, call.results, chunk);
  });
}

// Returns the points as the tiles read them. A copy has each distinct batch entry once.
Tensor as_aligned_vectors(const Tensor& x) {
  constexpr int kWidth = hip::kernel_sums::kTileVector;
  const int64_t features = x.size(2);
  const hip::Points points{x.const_data_ptr(), nullptr, x.size(1), x.stride(1), x.stride(2)};
  const hip::Dims<1> batch{{x.size(0), {x.stride(0)}}};
  if (hip::is_vectorized(points, features, kWidth, dtype_of(x), 0, batch)) return x;
  const Tensor distinct = x.stride(0) == 0 ? x.slice(0, 0, 1) : x;
  const Tensor padded =
      at::zeros({distinct.size(0), x.size(1), hip::round_up(features, kWidth)}, x.options());
  return padded.slice(2, 0, features).copy_(distinct).expand_as(x);
}

void solve(const Call& call) {
  if (call.order() > 0 || (call.results[kU].defined() && !call.is_product())) return compose(call);
  const Gpu gpu(call.sets[kX].device());
  Pairs all{call.kernel,
            {call.sets[kX], call.sets[kU], call.normalizers},
            {call.sets[kY], call.sets[kV], call.log ? call.sets[kV] : Tensor()},
            call.has_lengthscales() ? call.sets[kL].reciprocal() : Tensor(),
            call.self_offset};
  all.strategy = strategy_for(all.problem(Pass::kProduct, {}), gpu.limits());
  if (call.log && all.strategy != Strategy::kRegisters)
    all.columns.points = all.columns.points.masked_fill(call.hidden(), 0);
  if (all.strategy == Strategy::kTiles) {
    for (Side* side : {&all.rows, &all.columns}) side->points = as_aligned_vectors(side->points);
    // The last bit of a squared distance depends on the centre, which under vmap may differ from
    // that in the forward. So the gradient computes its own normalizers.
    if (call.log && !call.is_product()) {
      all.rows.level = all.rows.empty(2);
      all.normalize(gpu, {});
    }
  }
  const bool fits = all.strategy != Strategy::kChunks;
  if (fits && call.sets[kV].size(2) <= most_columns(all.strategy)) {
    call.log&& call.is_product() ? all.normalize(gpu, call.results[kU])
                                 : in_passes(gpu, all, call.results);
  } else {
    for (const Tensor& result : call.results) {
      if (result.defined()) result.zero_();
    }
    fits ? in_groups_of_columns(gpu, all, call) : in_chunks(gpu, all, call);
  }
  // These gradients have a factor of the squared scale. The square itself may be out of range, so
  // the scale is applied twice. Only the passes that store no pairs, with a single scale, have
  // already applied this factor.
  for (const Operand operand : {kX, kY, kL}) {
    const Tensor& result = call.results[operand];
    if (!result.defined() || (fits && !call.scales_each_feature())) continue;
    for (int time = 0; time < 2; ++time)
      call.has_lengthscales() ? result.mul_(all.scales) : result.mul_(call.scale());
  }
  if (call.results[kL].defined())
    call.scales_each_feature() ? call.results[kL].neg_() : call.results[kL].mul_(-all.scales);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), solve); }

}  // namespace hipgrad::kernel_sums
