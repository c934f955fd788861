// Pairwise p-norm distances and their derivatives: problems, plans and launchers. Plain C++.
//
// There are two kinds of problem. A PairProblem gives a value for each pair of points, as a sum
// over features: the distance, or its directional derivative (the "tangent"). A GradientProblem
// gives a value for each coordinate, as a sum over pairs: the gradient, or the Hessian-vector
// product (the "curvature").
//
// The two sets of points, or "sides", are the rows and the columns of the distance matrix. A "pair
// array" has an element for each pair, like the distances and their incoming gradient.
#pragma once

#include <array>
#include <cstdint>

#include "hip/platform/runtime.h"
#include "hip/points/points.h"

namespace hipgrad::hip::distance {

// Gives the offset of pair (row, column) in a pair array. A condensed array, as in pdist, holds
// only the pairs with column > row, row by row.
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
  void* unrounded;  // if not null, gets a copy of the result in real_of(dtype)
  bool allows_tf32;
  // Whether equal columns must get equal bits, also in another problem that has the same rows and
  // shape, and exact sums must keep their ties. The result must then be in real_of(dtype), and
  // squared for p=2. "Chunks and the gradient" in docs/error-bounds.md lists what that takes.
  bool keeps_ties = false;

  // Whether a pair may take its mirror image's distance, as in pdist and in cdist(x, x).
  bool is_symmetric() const { return condensed || (!keeps_ties && are_same(rows, columns, batch)); }
  int64_t result_count() const {
    return count_of(batch) * pair_count(rows.count, columns.count, condensed);
  }
};

// The grid of pair_strips.hip.
struct PairStrips {
  uint32_t across, down;
  int column_lanes, row_lanes;  // how the threads are arranged
  int rows;                     // rows of one block
};

struct PairPlan {
  enum class Strategy : uint8_t { kTiles, kLanes, kStrips, kSkinny, kGram } strategy;
  int lanes = 1;  // for kLanes, how many lanes share a pair
  int64_t splits = 1, features_per_split = 0;
  int64_t workspace_bytes = 0;
  // Selects the smaller of the two tile sizes that the Euclidean distance has in float32.
  bool small_tiles = false;
  int gram_side = 0;        // for kGram, the side of a tile
  int tiles_per_block = 1;  // for kSkinny
  PairStrips strips{};
  bool has_anchors = false;  // for kGram
};

PairPlan plan(const PairProblem& problem, const Limits& limits);
void run(const PairProblem& problem, const PairPlan& plan, void* workspace, const Queue& queue);

// Whether Euclidean distances may be faster from a matrix product of the vendor's BLAS.
bool suits_blas(DType dtype, int64_t features, const Limits& limits);

struct GradientProblem {
  enum Operand : uint8_t { kRows, kColumns, kGrad, kSaved, kRowsResult, kColumnsResult };

  Metric metric;
  DType dtype;
  int64_t features;
  std::array<Points, 2> points;  // the rows and the columns
  bool condensed;
  // The batch strides of each Operand. A result's stride is only a flag: it is 0 where that side
  // was broadcast, so that its gradient is summed over the dimension, and 1 otherwise.
  Dims<6> batch;
  const void* grad;
  // The saved distances, in real_of(dtype). The pointer is null if the metric is a plain sum, and
  // may be null if recomputes_distances() holds.
  const void* distance;
  const void* tangent;  // in real_of(dtype), for the curvature
  PairLayout grad_layout, saved_layout;
  // Each side's result is dense, or null if it is not wanted. If condensed, there is only
  // results[0], which covers all the column points.
  std::array<void*, 2> results;
  DType result_dtype;
  bool allows_tf32;

  int sides() const { return condensed ? 1 : 2; }
};

// Up to this many features, a point fits in a thread's registers.
inline constexpr int kMostStripFeatures = 16;
// If one side has at most this many points, a block can keep all of them in shared memory while it
// streams through the other side.
inline constexpr int kMostSkinnyPoints = 32;

// Whether the gradient's kernel recomputes the distances, because that is cheaper than reading
// them.
inline bool recomputes_distances(Metric metric, int64_t features, int64_t fewest_points) {
  return metric.p == 2 && features <= kMostStripFeatures && fewest_points > kMostSkinnyPoints;
}

enum class Width : uint8_t { kNarrow, kMedium, kWide };

// How a point's sum is split over blocks: both over the other side's points and over the batch
// entries that are summed.
struct StripSplit {
  int64_t splits, others_per_split, summed_splits, entries_per_split;
};

// The plan for one side's gradient. That side's points are the "own" points, and the points that
// they are paired with are the "other" points.
struct PointPlan {
  enum class Strategy : uint8_t { kTiles, kThreads, kStrips, kSkinny, kGram, kMutual } strategy;
  int64_t splits = 1, steps_per_split = 0;
  int64_t partial_bytes = 0;
  Width width = Width::kWide;  // for kTiles, how many features a tile has
  // For kStrips: [0] splits the pairs in which the own point is the column, and [1] the pairs in
  // which it is the row.
  std::array<StripSplit, 2> strips{};
  int tile_features = 0;  // for kGram and kMutual
  // For kGram, how many leading tiles of own points have sums that are not split over blocks.
  int64_t whole_tiles = 0;
  bool separates_close_pairs = false;  // for kGram, whether those are added from differences
  bool redoes_points = false;  // for kGram, whether single points that fail are computed again
};

// kSkinny and kMutual compute both sides' gradients in one pass. With kGram, both sides use the
// same copy of the points' parts (gram_plan.h).
struct GradientPlan {
  std::array<PointPlan, 2> sides;
  int64_t workspace_bytes;
  bool has_second_product = false;  // for kGram, whether a precise product redoes what fails
  bool has_anchors = false;         // for kGram
};

GradientPlan plan(const GradientProblem& problem, const Limits& limits);
void run(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
         const Queue& queue);

}  // namespace hipgrad::hip::distance
