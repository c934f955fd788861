// The constants, layout predicates and launchers that the plan and the kernels share.
#pragma once

#include <algorithm>
#include <optional>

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
  // The tile of the second operand's gradient in tile_gradients.hip. Its rows run along K, and its
  // depth along M. Two blocks of the small tile fit in 64 KiB, or with asynchronous copies each has
  // three deeper stages.
  static constexpr BlockTile of_gradients(Size size, bool copies_async) {
    return {64, 128 << static_cast<int>(size), copies_async ? 64 : 32,
            size == Size::kLarge ? 512 : 256};
  }
};

inline int64_t tile_count(const Problem& problem, const BlockTile& tile) {
  return problem.batch * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns);
}

// How many blocks of tile_gradients.hip share a compute unit.
constexpr int gradient_tile_blocks(Size size) { return size == Size::kLarge ? 1 : 2; }

// Whether tiles.hip, for vectorized operands, can spare the time and the registers to compute
// Problem::column_sums.
constexpr bool tiles_sum_columns(Size size, int element_bytes) {
  return element_bytes == 2 && size != Size::kLarge;
}

// The large tile has four pipeline stages of 48 KiB. That is one more than the other tiles have,
// because WGMMA is still reading the previous step's stage when the next copy starts.
inline constexpr int kLargeStages = 4;
inline constexpr int kLargeSharedBytes = kLargeStages * (48 << 10);

// The most terms in one running sum of a float32 or float64 product. The rounding error grows with
// the number of terms, and for this many equal terms it stays under the 2e-5 that we promise.
inline constexpr int kLongestRunningSum = 1024;

// kParts has the medium tile. Its splits of K are multiples of kPartsDepth, and with WGMMA a block
// takes at most kMostTilesOfBlock tiles.
inline constexpr int kPartsSide = BlockTile::of(Size::kMedium, sizeof(float)).rows;
inline constexpr int kPartsDepth = 32, kMostTilesOfBlock = 32;
inline constexpr int kFloatParts = 3, kPartsStepBytes = kFloatParts * kPartsSide * kPartsDepth * 2;

// The bytes of B's parts for one column of tiles, over the whole batch.
inline int64_t strip_bytes(const Problem& problem) {
  return problem.batch * ceil_div(problem.k, kPartsDepth) * kPartsStepBytes;
}

// A workspace starts with this many bytes of partial results. The parts of B may follow them.
inline int64_t partial_bytes_of(const Problem& problem, const Plan& plan) {
  return plan.workspace_bytes - plan.panel_strips * strip_bytes(problem);
}

// After this many elements of K, kParts adds the sums of the matrix cores to its totals. That is
// the depth of one instruction, or with WGMMA of two.
inline int parts_restart_depth(const Limits& limits) {
  return limits.wave_size == 32 && !limits.has_wgmma ? kPartsDepth / 2 : kPartsDepth;
}

// The most bytes of partial results for kBoxes, for the backward in one kernel of kTiles, and for
// the splits of kParts that accuracy does not need.
inline constexpr int64_t kMostPartialBytes = 64 << 20;

// A thread of the kThreads strategy has 4 x 4 or 1 x 4 accumulators, and takes four elements of K
// at a time.
inline constexpr int kThreadSide = 4;
inline constexpr int kThreads = 128;

inline constexpr int kSmallThreads = 256;  // of a block of kSmall
inline constexpr int kOuterRows = 16;      // that one thread of kOuter writes

// The sizes of a batch of matrices.
struct Extents {
  int64_t batch, rows, columns;
};

// Whether a matrix consists of aligned vectors of `width` elements, along its rows or down its
// columns. The stride of a dimension of size 1 does not matter.
inline bool is_vectorized(const Matrix& matrix, Extents extents, bool along_rows, int width,
                          DType dtype) {
  const auto steps = [&](int64_t size, int64_t stride) { return size == 1 || stride % width == 0; };
  return is_aligned(matrix.data, int64_t{width} * size_of(dtype)) &&
         steps(extents.batch, matrix.batch_stride) &&
         std::ranges::all_of(matrix.jumps, [&](int64_t jump) { return jump % width == 0; }) &&
         (along_rows ? matrix.column_stride == 1 && steps(extents.rows, matrix.row_stride)
                     : matrix.row_stride == 1 && steps(extents.columns, matrix.column_stride));
}

// Whether an operand is K-major: closer to contiguous along K than along its other dimension.
inline bool is_k_major(const Matrix& operand) {
  return operand.column_stride == 1 ||
         (operand.row_stride != 1 && operand.column_stride <= operand.row_stride);
}

// Whether the aligned vector around an operand's last element lies within the operand's storage.
// That can be false if the rows are padded and the storage ends with that element.
inline bool last_vector_is_readable(const Problem& problem, const Matrix& operand, int64_t rows) {
  int64_t last = (problem.batch - 1) * operand.batch_stride + (rows - 1) * operand.row_stride +
                 (problem.k - 1) * operand.column_stride;
  for (int dim = 0; dim < kOuterDims && problem.periods[dim] != 0; ++dim)
    last += (problem.batch - 1) / problem.periods[dim] * operand.jumps[dim];
  const auto end = reinterpret_cast<uintptr_t>(operand.data) + (last + 1) * size_of(problem.dtype);
  return round_up(end, kVectorBytes) <= reinterpret_cast<uintptr_t>(operand.readable_end);
}

inline bool is_vectorized_operand(const Problem& problem, const Matrix& operand, int64_t rows) {
  return is_vectorized(operand, {problem.batch, rows, problem.k}, is_k_major(operand),
                       kVectorBytes / size_of(problem.dtype), problem.dtype) &&
         last_vector_is_readable(problem, operand, rows);
}

inline bool are_vectorized(const Problem& problem) {
  return is_vectorized_operand(problem, problem.a, problem.m) &&
         is_vectorized_operand(problem, problem.b, problem.n);
}

// How many batch entries a block of kSmall takes, or 0 if that strategy cannot run. The block
// also keeps `others` further elements for each entry.
int small_entries(const Problem& problem, const Limits& limits, int64_t others = 0);

// Whether a thread of kSmall computes four elements of the result, and not one.
inline bool has_small_vectors(const Problem& problem) {
  return problem.n % kThreadSide == 0 && problem.k % kThreadSide == 0;
}
// The most elements of K in one split, for accuracy. `lanes` lanes share a sum of kThreads.
int64_t longest_split(Plan::Strategy strategy, DType dtype, int lanes, const Limits& limits);
// Whether BLAS can be trusted to round each of so many sums to a half type only once.
bool blas_rounds_once(DType dtype, int64_t results, int64_t k, const Limits& limits);
// Divides K into at most `splits` splits, each of a whole number of steps.
void set_splits(Plan& plan, const Problem& problem, int64_t splits, int64_t step);
// Returns nothing if kParts cannot run the problem.
std::optional<Plan> plan_parts(const Problem& problem, const Limits& limits);
// The blocks that take this many tiles of kParts with WGMMA.
int64_t count_persistent_blocks(int64_t tiles, const Plan& plan, const Limits& limits);
// The route of kTiles that also computes Problem::column_sums, if there is one.
std::optional<Route> route_with_column_sums(const Problem& problem, const Limits& limits);

// Partial results go to `workspace` if the plan has several splits, and sum_splits() adds them up.
void sum_splits(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_tiles(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_parts(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_wgmma_parts(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_tile_gradients(const Gradients&, const GradientsPlan&, void* workspace, const Queue&);
void launch_small(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_small_gradients(const Gradients&, int entries, const Queue&);
void launch_outer(const Problem&, const Plan&, void* workspace, const Queue&);
void launch_threads(const Problem&, const Plan&, void* workspace, const Queue&);

}  // namespace hipgrad::hip::gemm
