// What the plan and the kernels agree on.
#pragma once

#include "hip/common/integer.h"
#include "hip/gemm/gemm.h"

namespace hipgrad::hip::gemm {

struct BlockTile {
  int rows, columns, depth, threads;

  static constexpr BlockTile of(Size size, int element_bytes) {
    const int depth = element_bytes == 2 ? 64 : 16;
    if (size == Size::kSmall) return {64, 64, depth, 128};
    return {128, size == Size::kLarge ? 256 : 128, depth, 256};
  }
};

// Whether tiles of packed factors have the time and the registers for Problem::column_sums.
constexpr bool tiles_sum_columns(Size size, int element_bytes) {
  return element_bytes == 2 && size != Size::kLarge;
}

// The large tile keeps four steps of 48 KiB: one more than the others, as its product lags a step.
inline constexpr int kLargeStages = 4;
inline constexpr int kLargeSharedBytes = kLargeStages * (48 << 10);

// The most terms in one running sum of a float32 or float64 product. Its error grows with its
// length, and for this many equal terms it stays under the 2e-5 that we promise.
inline constexpr int kLongestRunningSum = 1024;

// Longer lines need 64-bit offsets within a tile.
inline constexpr int64_t kLongestLine = 1 << 24;

// A wave of kTileRuns has a square of sums. Without a bias, it has registers for twice the rows.
inline constexpr int kRunWaveSide = 32, kRunWaves = 16, kRunDepthStep = 16;
inline constexpr int kRunKeptDepth = 128;  // a factor up to this deep is one step

// A thread of kThreads has 4 x 4 sums, or 1 x 4, and takes the depth four at a time.
inline constexpr int kThreadSide = 4;
inline constexpr int kThreads = 128;

// Whether a matrix is made of aligned runs of `width` elements along its rows, or down its columns.
// A dimension of one element has no say.
struct Extents {
  int64_t batch, rows, columns;
};

inline bool is_packed(const Matrix& matrix, Extents extents, bool along_rows, int width,
                      DType dtype) {
  const auto steps = [&](int64_t size, int64_t stride) { return size == 1 || stride % width == 0; };
  return is_aligned(matrix.data, int64_t{width} * size_of(dtype)) &&
         steps(extents.batch, matrix.batch_stride) &&
         (along_rows ? matrix.column_stride == 1 && steps(extents.rows, matrix.row_stride)
                     : matrix.row_stride == 1 && steps(extents.columns, matrix.column_stride));
}

// Whether a factor is closer to contiguous along the sum than across it.
inline bool is_deep(const Matrix& factor) {
  return factor.column_stride == 1 ||
         (factor.row_stride != 1 && factor.column_stride <= factor.row_stride);
}

// Whether the aligned vector around an operand's last element lies within its storage. It need not,
// if the rows are padded and the storage ends with that element.
inline bool last_vector_is_readable(const Problem& problem, const Matrix& factor, int64_t rows) {
  const int64_t last = (problem.batch - 1) * factor.batch_stride + (rows - 1) * factor.row_stride +
                       (problem.k - 1) * factor.column_stride;
  const auto end = reinterpret_cast<uintptr_t>(factor.data) + (last + 1) * size_of(problem.dtype);
  return round_up(end, kAccessBytes) <= reinterpret_cast<uintptr_t>(factor.readable_end);
}

inline bool is_packed_factor(const Problem& problem, const Matrix& factor, int64_t rows) {
  return is_packed(factor, {problem.batch, rows, problem.k}, is_deep(factor),
                   kAccessBytes / size_of(problem.dtype), problem.dtype) &&
         last_vector_is_readable(problem, factor, rows);
}

inline bool are_packed(const Problem& problem) {
  return is_packed_factor(problem, problem.a, problem.m) &&
         is_packed_factor(problem, problem.b, problem.n);
}

Runs plan_runs(const Problem& problem, const Limits& limits);
// How many entries of the batch a block of kSmall takes, or 0 if that strategy does not suit. It
// keeps `others` more elements of each.
int small_entries(const Problem& problem, const Limits& limits, int64_t others = 0);

// Partial results go to `scratch` if the plan has several splits.
void launch_tiles(const Problem&, const Plan&, void* scratch, const Queue&);
void launch_tile_runs(const Problem&, const Plan&, void* scratch, const Queue&);
void launch_small(const Problem&, const Plan&, void* scratch, const Queue&);
void launch_small_gradients(const Gradients&, int entries, const Queue&);
void launch_outer(const Problem&, const Plan&, void* scratch, const Queue&);
void launch_threads(const Problem&, const Plan&, void* scratch, const Queue&);

}  // namespace hipgrad::hip::gemm
