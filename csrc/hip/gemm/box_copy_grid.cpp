// Divides the copies of a box's matrices among a block's threads.
#include <algorithm>
#include <numeric>

#include "hip/gemm/boxes.h"

namespace hipgrad::hip::gemm {
namespace {

int threads_to_copy(int units, int threads) {
  constexpr int kLeast = 32;
  return std::clamp(round_up(units / kWantedRun, kLeast), kLeast, threads);
}

// `period` is the number of lines by whose multiples a thread may move down.
CopyGrid copy_grid(int unit, int lines, int units, int period, int threads) {
  constexpr int kBatch = 4;  // of copies that a thread starts together
  const int wanted = threads_to_copy(lines * units, threads);
  const auto cost = [&](const CopyGrid& grid) {
    const int run = grid.goes_along ? ceil_div(units, grid.across) : ceil_div(lines, grid.down);
    return ceil_div(grid.starts(), wanted) * (round_up(run, kBatch) + kBatch);
  };
  const auto going_down = [&](int starts) {
    return CopyGrid{
        unit, std::min(std::max(starts / units / period, 1), ceil_div(lines, period)) * period,
        units, false};
  };
  // Adjacent threads take at least a cache line together.
  const int least = 128 / unit;
  const CopyGrid along{unit, lines, std::min(std::max(wanted / lines / least, 1) * least, units),
                       true};
  return std::min({going_down(wanted), going_down(2 * wanted), along},
                  [&](const CopyGrid& a, const CopyGrid& b) { return cost(a) < cost(b); });
}

// After this many lines, the misalignment repeats.
int period_of(int64_t stride_bytes) {
  return kVectorBytes / static_cast<int>(std::gcd(stride_bytes, kVectorBytes));
}

}  // namespace

CopyGrid grid_to_load(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout,
                      int input) {
  const BoxInput& matrix = work.inputs[input];
  const int bytes = size_of(work.dtype), lines = shape.extent[matrix.lines];
  const int unit = unit_of(matrix.copy);
  const bool merged = matrix.is_merged(shape);
  const int64_t stride = merged ? matrix.line_stride() : matrix.stride[kEntry];
  const int period =
      (merged ? 1 : lines) * (matrix.copy == Copy::kRealigned ? period_of(stride * bytes) : 1);
  return copy_grid(unit, shape.extent[matrix.entries] * lines,
                   layout.inputs[input].chunks * kVectorBytes / unit, period, shape.threads);
}

CopyGrid grid_to_store(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout,
                       int output) {
  const BoxOutput& matrix = work.outputs[output];
  const BoxLayout::Output& buffer = layout.outputs[output];
  const int lines = shape.extent[matrix.entries] * shape.extent[matrix.rows];
  const int bytes = shape.extent[matrix.columns] * buffer.element_bytes;
  if (buffer.joined) {
    const int units = std::max(lines * bytes / kVectorBytes, 1);
    return {kVectorBytes, 1, threads_to_copy(units, shape.threads), true};
  }
  return copy_grid(kVectorBytes, lines, std::max(bytes / kVectorBytes, 1),
                   period_of(work.size[matrix.columns] * buffer.element_bytes), shape.threads);
}

}  // namespace hipgrad::hip::gemm
