// The GPU entry. Points with few features stay in registers. Otherwise the distances' operators
// give a window of pairs at a time, and take its gradient, and many columns of values go to the
// products.
#include "distance/gpu.h"

#include "distance/window.h"
#include "gemm/ops.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using distance::mutable_or_null;
using distance::Window;
using hip::kernel_sums::Pass;
using hip::kernel_sums::Problem;

struct Side {
  Tensor points, values, level;

  template <class Change>
  Side mapped(const Change& change) const {
    const auto changed = [&](const Tensor& x) { return x.defined() ? change(x) : x; };
    return {changed(points), changed(values), changed(level)};
  }

  hip::kernel_sums::Side describe() const {
    const auto matrix = [](const Tensor& x) {
      return x.defined() ? hip::kernel_sums::Matrix{x.const_data_ptr(), x.stride(0), x.stride(1),
                                                    x.stride(2)}
                         : hip::kernel_sums::Matrix{};
    };
    return {points.size(1), matrix(points), matrix(values), matrix(level)};
  }

  Tensor empty(int64_t columns) const {
    return at::empty({points.size(0), points.size(1), columns}, points.options());
  }
};

// All pairs, or a part of them.
struct Pairs {
  hip::kernel_sums::Kernel kernel;
  Side rows, columns;
  std::optional<int64_t> self_offset;

  Pairs transposed() const {
    return {kernel, columns, rows, self_offset ? std::optional(-*self_offset) : std::nullopt};
  }
  bool is_biased() const { return columns.level.defined(); }
  Tensor squares() const {
    return distance::forward_op().call({rows.points, columns.points}, 2, /*squared=*/true,
                                       /*save=*/false)[0];
  }

  // The rows are the own points.
  Problem problem(Pass pass, const Tensor& sums, const Tensor& pulls = {},
                  const Tensor& window = {}) const {
    return {.kernel = kernel,
            .pass = pass,
            .dtype = dtype_of(rows.points),
            .entries = rows.points.size(0),
            .features = static_cast<int>(rows.points.size(2)),
            .columns = static_cast<int>(columns.values.size(2)),
            .own = rows.describe(),
            .other = columns.describe(),
            .self_offset = self_offset,
            .window = mutable_or_null(window),
            .sums = mutable_or_null(sums),
            .pulls = mutable_or_null(pulls),
            .shifts = pass == Pass::kOnline ? rows.level.mutable_data_ptr() : nullptr,
            .entry_stride = pass == Pass::kOnline ? sums.stride(0) : 0};
  }
};

// `results` are dense.
void in_registers(const Gpu& gpu, const Pairs& pairs,
                  const std::array<Tensor, kOperands>& results) {
  if (results[kU].defined())
    return gpu.solve(
        pairs.problem(pairs.is_biased() ? Pass::kOnline : Pass::kProduct, results[kU]));
  if (results[kX].defined()) gpu.solve(pairs.problem(Pass::kRowGradient, {}, results[kX]));
  if (!results[kY].defined() && !results[kV].defined()) return;
  const Pass pass =
      results[kY].defined() || pairs.is_biased() ? Pass::kColumnGradient : Pass::kProduct;
  gpu.solve(pairs.transposed().problem(pass, results[kV], results[kY]));
}

// A few columns of values at a time. Each adds its share to the points' gradients.
void in_chunks_of_columns(const Gpu& gpu, const Pairs& all, const Call& call) {
  const int64_t columns = all.columns.values.size(2);
  for (int64_t first = 0; first < columns; first += hip::kernel_sums::kMostColumns) {
    const auto chunk = [&](const Tensor& x) {
      return x.defined() ? x.slice(2, first, first + hip::kernel_sums::kMostColumns) : x;
    };
    Pairs pairs = all;
    pairs.rows.values = chunk(all.rows.values);
    pairs.columns.values = chunk(all.columns.values);
    std::array<Tensor, kOperands> targets = call.results, parts;
    for (size_t operand = 0; operand < kOperands; ++operand) {
      if (operand >= kU) targets[operand] = chunk(targets[operand]);
      if (targets[operand].defined())
        parts[operand] = at::empty(targets[operand].sizes(), targets[operand].options());
    }
    in_registers(gpu, pairs, parts);
    for (size_t operand = 0; operand < kOperands; ++operand) {
      if (parts[operand].defined()) targets[operand].add_(parts[operand]);
    }
  }
}

Tensor multiply(const Tensor& a, const Tensor& b) {
  return gemm::product_op().call(std::nullopt, a, b, /*beta=*/0, /*alpha=*/1, "auto");
}

void add_product(const Gpu& gpu, const Pairs& pairs, const Tensor& sums, bool continues) {
  // Adjacent threads own adjacent points, so the own side has to be the window's last dimension.
  const Tensor window = pairs.transposed().squares();
  if (pairs.is_biased()) {
    Problem problem = pairs.problem(Pass::kOnline, sums, {}, window);
    problem.continues = continues;
    return gpu.solve(problem);
  }
  const Tensor part = pairs.rows.empty(1);
  gpu.solve(pairs.problem(Pass::kProduct, part, {}, window));
  sums.add_(part);
}

void in_window(const Gpu& gpu, const Pairs& pairs, const Call& call, const Window& window) {
  const auto& results = call.results;
  const bool one_column = pairs.columns.values.size(2) == 1;
  if (one_column && call.is_product())
    return add_product(gpu, pairs, window.rows(results[kU]), window.first_column() > 0);

  const distance::Mask moved{results[kX].defined(), results[kY].defined()};
  const Tensor squares = pairs.squares();
  Tensor grad, of_values;
  if (one_column) {
    if (results[kV].defined()) of_values = pairs.columns.empty(1);
    gpu.solve(pairs.transposed().problem(Pass::kColumnGradient, of_values, {}, squares));
    grad = squares;
  } else {
    if (moved != distance::Mask{}) grad = multiply(pairs.rows.values, pairs.columns.values.mT());
    gpu.solve(hip::kernel_sums::WeightsProblem{pairs.kernel, dtype_of(squares), squares.size(0),
                                               squares.size(1), squares.size(2), pairs.self_offset,
                                               squares.mutable_data_ptr(), mutable_or_null(grad)});
    if (results[kU].defined())
      window.rows(results[kU]).add_(multiply(squares, pairs.columns.values));
    if (results[kV].defined()) of_values = multiply(squares.mT(), pairs.rows.values);
  }
  if (of_values.defined()) window.columns(results[kV]).add_(of_values);
  if (moved == distance::Mask{}) return;
  const Tensors pulls = distance::backward_op().call(
      grad, {pairs.rows.points, pairs.columns.points}, {}, 2, /*squared=*/true, moved);
  if (moved[0]) window.rows(results[kX]).add_(pulls.front());
  if (moved[1]) window.columns(results[kY]).add_(pulls.back());
}

// The pairs of a window. They leave room for the distances' own workspace.
int64_t window_pairs(const Call& call) {
  const auto distinct = [](const Tensor& x) {
    return x.stride(0) == 0 ? x.numel() / x.size(0) : x.numel();
  };
  const int64_t size = call.sets[kX].element_size();
  const int64_t input_bytes =
      size * (distinct(call.sets[kX]) + distinct(call.sets[kY]) + distinct(call.sets[kV]));
  const int64_t bytes = std::min<int64_t>((16 << 20) + 7 * input_bytes / 2, 512 << 20);
  return bytes / size / (call.sets[kV].size(2) > 1 && !call.is_product() ? 2 : 1);
}

void solve(const Call& call) {
  if (call.order() > 0 || (call.results[kU].defined() && !call.is_product())) return compose(call);
  const Gpu gpu(call.sets[kX].device());
  const Pairs all{call.kernel,
                  {call.sets[kX], call.sets[kU], call.shift},
                  {call.sets[kY], call.sets[kV], call.bias},
                  call.self_offset};
  const int64_t columns = call.sets[kV].size(2);
  const bool fits = hip::kernel_sums::suits_registers(all.rows.points.size(2), columns,
                                                      dtype_of(all.rows.points), gpu.limits());
  if (fits && columns <= hip::kernel_sums::kMostColumns)
    return in_registers(gpu, all, call.results);
  for (const Tensor& result : call.results) {
    if (result.defined()) result.zero_();
  }
  if (fits) return in_chunks_of_columns(gpu, all, call);
  Window::cover(call.pairs(), window_pairs(call), [&](const Window& window) {
    const Pairs pairs{call.kernel, all.rows.mapped([&](const Tensor& x) { return window.rows(x); }),
                      all.columns.mapped([&](const Tensor& x) { return window.columns(x); }),
                      call.self_offset_from(window.first_row(), window.first_column())};
    in_window(gpu, pairs, call, window);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), solve); }

}  // namespace hipgrad::kernel_sums
