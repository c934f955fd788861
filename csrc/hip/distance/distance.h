// Pairwise p-norm distances and their derivatives: problems, plans and launchers. Plain C++.
//
// There are two kinds of problem. One gives a value for each pair, as a sum over features: the
// distance, or its tangent along a direction. The other gives a value for each coordinate, as a sum
// over pairs: the gradient, or the Hessian's product with a direction (the "curvature").
#pragma once

#include <cstdint>
#include <limits>

#include "hip/common/dims.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::distance {

struct Metric {
  double p;
  bool squared;

  bool is_max() const { return p == std::numeric_limits<double>::infinity(); }
  // Whether it is a plain sum over features, with no root. Only the other metrics need the distance
  // in a derivative.
  bool is_sum() const { return p == 0 || p == 1 || squared; }
  bool is_piecewise_linear() const { return p == 0 || p == 1 || is_max(); }
  bool needs_pow() const { return !(is_piecewise_linear() || p == 2 || p == 3 || p == 4); }
};

struct Points {
  const void* data;
  // A direction has the same strides. It is null for the distance and for the gradient.
  const void* direction;
  int64_t count, row_stride, feature_stride;
  const void* second_direction = nullptr;  // If not null, a pair's value is its Bend (pair_ops.h).

  // Plane 0 is the points, and planes 1 and 2 are the directions.
  constexpr const void* plane(int index) const {
    return index == 0 ? data : index == 1 ? direction : second_direction;
  }
  bool operator==(const Points&) const = default;
};

// Where an array keeps pair (row, column). A condensed array holds only column > row, row by row.
struct PairLayout {
  int64_t row_stride, column_stride;
  bool condensed;

  static constexpr PairLayout dense(int64_t columns, bool condensed, int64_t stride = 1) {
    return {(columns - (condensed ? 1 : 0)) * stride, stride, condensed};
  }

  constexpr int64_t operator()(int64_t row, int64_t column) const {
    const int64_t skipped = condensed ? (row * (row + 1) >> 1) + 1 : 0;
    return row * row_stride + (column - skipped) * column_stride;
  }
};

// If condensed, `rows` is a leading part of `columns` (usually all of it).
constexpr int64_t pair_count(int64_t rows, int64_t columns, bool condensed) {
  return rows * columns - (condensed ? rows * (rows + 1) / 2 : 0);
}

struct PairProblem {
  Metric metric;
  DType dtype;
  int64_t features;
  Points rows, columns;
  bool condensed;
  Dims<2> batch;         // strides of rows and of columns; the arrays below are dense
  const void* distance;  // for the tangent, in real_of(dtype)
  void* result;
  DType result_dtype;
  void* unrounded;  // if not null, gets the result too, in real_of(dtype)

  // Whether both sides are the same points, as in pdist and in cdist(x, x).
  bool is_symmetric() const {
    const auto alike = [](const Dim<2>& dim) { return dim.stride[0] == dim.stride[1]; };
    return condensed || (rows == columns && std::ranges::all_of(batch, alike));
  }
};

struct PairPlan {
  enum class Strategy : uint8_t { kTiles, kLanes, kStrips } strategy;
  int lanes;  // for kLanes, how many lanes share a pair
  int64_t splits, features_per_split;
  int64_t workspace_bytes;
  // The Euclidean distance in float32 has two tile sizes, and this picks the smaller.
  bool small_tiles = false;
  // If not 0, matrix cores go first with tiles of this side, and the strategy does what they leave.
  int gram_side = 0;
};

PairPlan plan(const PairProblem& problem, const Limits& limits);
void run(const PairProblem& problem, const PairPlan& plan, void* workspace, const Queue& queue);

// Which index of the pair arrays a point has. In a condensed array it is the row of some pairs and
// the column of others.
enum class Side : uint8_t { kRow, kColumn, kBoth };

struct PointProblem {
  enum Operand : uint8_t { kOwn, kOther, kGrad, kSaved };

  Metric metric;
  DType dtype;
  int64_t features;
  Points own, other;
  Side side;
  int64_t pair_rows;  // rows of the pair arrays
  // The batch dimensions that `own` has, and those that it was broadcast over.
  Dims<4> kept, summed;
  const void* grad;
  const void* distance;  // in real_of(dtype); null if the metric is a sum
  const void* tangent;   // in real_of(dtype), for the curvature
  PairLayout grad_layout, saved_layout;
  void* result;  // dense: [kept][own.count][features]
  DType result_dtype;
};

enum class Width : uint8_t { kNarrow, kMedium, kWide };

struct PointPlan {
  enum class Strategy : uint8_t { kTiles, kThreads } strategy;
  Width width;  // how many features a tile has
  int64_t splits, steps_per_split;
  int64_t workspace_bytes;
  int64_t gram_splits = 0, gram_steps_per_split = 0;  // not 0 if matrix cores go first
};

PointPlan plan(const PointProblem& problem, const Limits& limits);
void run(const PointProblem& problem, const PointPlan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::distance
