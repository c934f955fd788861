// What the plan and the kernels agree on: tile shapes, and each strategy's launcher.
#pragma once

#include <algorithm>

#include "hip/common/integer.h"
#include "hip/distance/distance.h"

namespace hipgrad::hip::distance {

// Blocks are small so that several share a compute unit. One then loads while the others compute,
// and no registers are spent on prefetching.
inline constexpr int kThreads = 128;

// Terms between two folds of a long sum (see fold()). 128 * 2^-24 is under the 1e-5 that we
// promise.
inline constexpr int kFoldTerms = 128;

// "Costly" terms (a pow, or a second operand) gain little from reuse, and get small register tiles.
// So does the Euclidean distance, where the others would be too few.
struct PairTile {
  static constexpr int kColumnThreads = 16;
  static constexpr int kRowThreads = kThreads / kColumnThreads;

  int side;  // points along each side
  int step;  // features in shared memory at once

  static constexpr PairTile of(int real_bytes, bool costly) {
    return {.side = costly || real_bytes == 8 ? 32 : 64, .step = 128 / real_bytes};
  }

  constexpr int64_t count(int64_t rows, int64_t columns, bool condensed) const {
    const int64_t down = ceil_div(rows, side);
    return down * ceil_div(columns, side) - (condensed ? down * (down - 1) / 2 : 0);
  }
};

struct PairStrip {
  static constexpr int kFeatures = 4;  // at most
  static constexpr int kThreadColumns = 4;
  static constexpr int kRows = 32, kColumns = kThreadColumns * kThreads;
};

struct PointTile {
  int thread_rows, thread_features;  // a thread's registers
  int rows, features;                // a block's own points
  int step;                          // other points in shared memory at once

  static constexpr PointTile of(Width width, int real_bytes, bool costly) {
    const int across = width == Width::kWide ? 32 : width == Width::kMedium ? 8 : 1;
    const int most_rows = width == Width::kWide ? 8 : width == Width::kMedium ? 4 : 1;
    const int thread_rows = ceil_div(most_rows, costly ? 2 : 1);
    const int thread_features = 16 / real_bytes;
    return {.thread_rows = thread_rows,
            .thread_features = thread_features,
            .rows = thread_rows * kThreads / across,
            .features = thread_features * across,
            .step = (costly ? 64 : 128) / real_bytes};
  }
};

// Walks down a column of a pair array by additions alone: a condensed array's rows get shorter, so
// the stride itself shrinks by a constant. The offset is from the first element.
template <class Offset>
struct ColumnWalk {
  Offset offset = 0, stride, shrink;

  constexpr ColumnWalk(const PairLayout& layout, int64_t row, int rows)
      : stride(rows * static_cast<Offset>(layout.row_stride)), shrink(0) {
    if (!layout.condensed) return;
    const auto step = static_cast<Offset>(layout.column_stride);
    stride -= (rows * static_cast<Offset>(row) + rows * (rows + 1) / 2) * step;
    shrink = rows * rows * step;
  }

  constexpr void advance() {
    offset += stride;
    stride -= shrink;
  }
};

// Euclidean distances on matrix cores. docs/accuracy.md derives the limits.
struct Gram {
  static constexpr int kDepth = 32;  // features, or other points, in shared memory at once
  // A cell is a square of pairs that can be left to a direct kernel, for which it is one tile.
  static constexpr int kPairCell = PairTile::of(4, false).side;
  static constexpr int kPointCell = PointTile::of(Width::kWide, 4, false).rows;
  static constexpr int kPointSide = 128;
  // These limits let the gradient use 32-bit arithmetic. The strides are those of the pair arrays.
  static constexpr int64_t kMostStride = 1 << 23, kMostPoints = 1 << 30, kMostFeatures = 1 << 22;
  static_assert(kPointCell == kDepth && kPointCell == PointTile::of(Width::kWide, 4, false).step);

  // Outside these, the smallest parts' products would underflow, or a norm overflow.
  static constexpr float kLeastSquare = 1e-24F, kMostSquare = 1e36F, kMostDistance = 1e18F;
  // Weights are multiplied by kWeightScale, so that their smallest parts stay normal for any normal
  // gradient, up to a distance of kPlainDistance. Beyond that distance they are checked.
  static constexpr float kWeightScale = 0x1p40F, kPlainDistance = 0x1p24F, kLeastWeight = 0x1p-100F;
  // A scaled weight, and its product with a distance, must stay below this for sums to be finite.
  static constexpr float kMostWeight = 1e28F;
  // The gradient needs a squared distance of at least this share of |a|^2.
  static constexpr float kLeastPointShare = 1.0F / 64;

  static constexpr int parts(DType dtype) { return dtype == DType::kFloat32 ? 3 : 2; }

  // A squared distance needs at least this share of |a|^2 + |b|^2. It is the formula's error bound
  // divided by the error that is allowed.
  static constexpr float least_share(int64_t features, DType dtype) {
    if (dtype != DType::kFloat32) return 1.0F / 16;
    return std::max(1.0F / 8, (12 + static_cast<float>(features) / 16) * 0x1p-24F / 1.8e-5F);
  }

  static constexpr int64_t split_bytes(int64_t points, int64_t features, DType dtype) {
    return round_up(points * (round_up(features, kDepth) * parts(dtype) * 2 + 4), 256);
  }
};

// A mark for each cell of pairs that the matrix cores left to the direct kernels. With no marks at
// all, those do every cell.
struct Cells {
  uint8_t* marks = nullptr;
  int64_t down = 0, across = 0;
  int* any = nullptr;  // whether the gradient has a marked cell at all

  constexpr uint8_t& operator()(int64_t entry, int64_t row, int64_t column) const {
    return marks[(entry * down + row) * across + column];
  }
  constexpr bool skips(int64_t entry, int64_t row, int64_t column) const {
    return marks != nullptr && (*this)(entry, row, column) == 0;
  }
};

// Where a kernel writes: the problem's result, or one array of partial results for each split.
struct Sink {
  void* data;
  DType dtype;
  void* unrounded;
  int64_t split_stride;
};

void launch_pair_tiles(const PairProblem&, const PairPlan&, const Sink&, const Cells&,
                       const Queue&);
void launch_pair_lanes(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_pair_strips(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_join_norms(const PairProblem&, const PairPlan&, const Sink& partials, const Queue&);
void launch_point_tiles(const PointProblem&, const PointPlan&, const Sink&, const Cells&,
                        const Queue&);
void launch_gram_pairs(const PairProblem&, const PairPlan&, const Sink&, const Cells&,
                       void* workspace, const Queue&);
void launch_gram_points(const PointProblem&, const PointPlan&, const Sink&, const Cells&,
                        void* workspace, const Queue&);
void launch_point_threads(const PointProblem&, const Sink&, const Queue&);

}  // namespace hipgrad::hip::distance
