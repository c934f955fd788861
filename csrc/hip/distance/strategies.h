// What the plans and the kernels agree on: tile shapes, and each strategy's launcher.
//
// The "direct" kernels compute from the differences of coordinates, without matrix cores. A "step"
// is one iteration of a kernel's main loop. A "split" is one block's share of a sum, as in split-K.
#pragma once

#include <algorithm>

#include "hip/common/integer.h"
#include "hip/distance/distance.h"
#include "hip/points/splits.h"

namespace hipgrad::hip::distance {

// Blocks are small so that several share a compute unit. One block can then load while the others
// compute.
inline constexpr int kThreads = 128;

// A long sum adds this many terms between two steps of compensated summation (see fold()). Their
// error of 128 * 2^-24 is under the 1e-5 that we promise.
inline constexpr int kFoldTerms = 128;

// Chooses how to split the `steps` that each of `blocks` blocks has to do, and returns the steps of
// one split. `partial_bytes` is the size of one split's partial results, and joining them takes
// `join_cost` times as long as a sum does.
int64_t steps_per_split(int64_t blocks, int64_t steps, int64_t partial_bytes, const Limits& limits,
                        int join_cost = 1);
// Estimates the cycles that a direct kernel needs for `instructions`, counted over all lanes.
double direct_cycles(double instructions, DType dtype, const Limits& limits);

// Whether a side has so few points that a block can keep all of them while it streams through the
// other side, and whether that is also faster than matrix cores.
bool fits_skinny(const Metric& metric, DType dtype, int64_t points);
bool suits_skinny(const Metric& metric, DType dtype, int64_t features, int64_t points,
                  const Limits& limits);

// A block's tile in pair_tiles.hip. Terms are "costly" if they need a pow or a second operand. They
// gain little from reuse, so they get small register tiles. The Euclidean distance also gets small
// tiles when there would be too few large ones to occupy the GPU.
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

// The sizes for pair_strips.hip and point_strips.hip, whose threads keep whole points with few
// features in registers.
struct Strip {
  // This limit lets pair_strips.hip use 32-bit strides.
  static constexpr int64_t kMostColumns = 1 << 30;

  int features;     // after padding
  int staged;       // points in shared memory at once
  int pair_points;  // a thread's columns, for the distances
  int own_points;   // a thread's own points, for the gradient

  // point_strips.hip leaves out a float64 pow, which takes so long that faster access to the pair
  // arrays would not matter.
  static constexpr bool takes(bool needs_pow, int real_bytes) {
    return !needs_pow || real_bytes == 4;
  }
  // With more float64 features, the norms other than p=1 and p=2 would spill registers. A medium
  // tile of point_tiles.hip has the width for them.
  static constexpr int most_features(bool common_norm, int real_bytes) {
    return common_norm || real_bytes == 4 ? kMostStripFeatures : kMostStripFeatures / 2;
  }
  static bool suits(const Metric& metric, int64_t features, DType dtype) {
    const int real_bytes = size_of(real_of(dtype));
    return features <= most_features(metric.is_common(), real_bytes) &&
           takes(metric.needs_pow(), real_bytes);
  }

  // A gradient is `heavy` if its kernel reads the saved distances as well as the incoming gradient.
  static constexpr Strip of(int64_t features, int real_bytes, bool heavy = false) {
    const int padded = std::max(power_of_two_for(features, kMostStripFeatures), 4);
    const int bytes = padded * real_bytes;
    const int own_bytes = heavy && real_bytes == 8 ? 64 : 128;
    const int most_own = heavy || real_bytes == 8 ? 2 : 4;
    return {padded, 1024 / real_bytes, std::min(256 / bytes, 4),
            std::min(std::max(own_bytes / bytes, 1), most_own)};
  }
  static constexpr Strip of_gradient(const Metric& metric, int64_t features, DType dtype) {
    return of(features, size_of(real_of(dtype)), !metric.is_common());
  }
};

// How the threads of a block of point_strips.hip are arranged. Adjacent threads read along a row of
// the pair arrays.
struct StripLanes {
  static constexpr int kBatch = 4;  // adjacent other points, whose loads are in flight together

  int own, other;

  static constexpr StripLanes of(Strip strip, bool own_is_row, int64_t owns, int64_t others) {
    // This many adjacent threads read at least two whole 32-byte sectors of a row, in any type.
    constexpr int kRun = 8;
    const int most_other = strip.staged / kBatch;
    const int along = power_of_two_for(ceil_div(others, 2 * kBatch), kRun);
    const int most_own =
        std::min(own_is_row ? kThreads / along : 4 * kRun, strip.staged / strip.own_points);
    const int64_t needed = ceil_div(owns, strip.own_points);
    const int own = static_cast<int>(ceil_div(needed, ceil_div(needed, most_own)));
    return {own, std::min(kThreads / own, most_other)};
  }
};

// The number of features in a step of pair_skinny.hip, which is also the number of points that a
// thread has in a step of point_skinny.hip.
constexpr int skinny_step(int real_bytes) { return 128 / real_bytes; }
constexpr int most_skinny_points(int real_bytes) { return kMostSkinnyPoints * 4 / real_bytes; }

// A block of point_skinny.hip. A thread has one feature of `rows` points.
struct SkinnyBlock {
  int across;         // blocks along the features
  int width, groups;  // a block's features, and its groups of `width` threads
  int rows;

  static constexpr SkinnyBlock of(const Metric& metric, int real_bytes, int64_t features,
                                  int64_t many, int64_t few) {
    // Shared memory holds this many rows of `rows` weights each.
    constexpr int kWeightRows = 128;
    const int rows = skinny_step(real_bytes), weights = metric.is_max() || metric.p == 1.5 ? 2 : 1;
    const int64_t across = ceil_div(features, kThreads);
    const auto width = static_cast<int>(across == 1 ? features : kThreads);
    const auto groups = static_cast<int>(
        std::min<int64_t>({kThreads / width, kWeightRows / (few * weights), ceil_div(many, rows)}));
    return {static_cast<int>(across), width, groups, rows};
  }
};

// A block's tile in point_tiles.hip.
struct PointTile {
  int thread_rows, thread_features;  // what a thread keeps in registers
  int rows, features;                // a block's own points and features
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

// Steps down a column of a pair array, `rows` rows at a time, by additions alone. A condensed
// array's rows get shorter, so the stride itself shrinks by a constant. `offset` is relative to the
// element at which the walk starts.
template <class Offset>
struct ColumnWalk {
  Offset offset = 0, stride, shrink;

  constexpr ColumnWalk(const PairLayout& layout, int64_t row, int rows)
      : stride(rows * static_cast<Offset>(layout.row_stride)), shrink(0) {
    const auto step = layout.condensed ? static_cast<Offset>(layout.column_stride) : 0;
    stride -= (rows * static_cast<Offset>(row) + (rows * (rows + 1) >> 1)) * step;
    shrink = rows * rows * step;
  }

  constexpr void advance() {
    offset += stride;
    stride -= shrink;
  }
};

// Whether a point is the row or the column of its pairs in the pair arrays. In a condensed array, a
// point is the row of some pairs and the column of others.
enum class Side : uint8_t { kRow, kColumn, kBoth };

// One side of a GradientProblem: the gradient of the `own` points, as a sum over the `other`
// points.
struct PointProblem {
  enum Operand : uint8_t { kOwn, kOther, kGrad, kSaved };

  Metric metric;
  DType dtype;
  int64_t features;
  Points own, other;
  Side side;
  int64_t pair_rows;  // rows of the pair arrays
  // `kept` has the batch dimensions that `own` has, and `summed` the ones that `own` was broadcast
  // over.
  Dims<4> kept, summed;
  const void *grad, *distance, *tangent;
  PairLayout grad_layout, saved_layout;
  void* result;  // dense: [kept][own.count][features]
  DType result_dtype;

  PointProblem(const GradientProblem& problem, int index);

  int64_t result_count() const { return count_of(kept) * own.count * features; }
};

struct TimedGradientPlan {
  GradientPlan plan;
  double cycles;  // an estimate
};

// Where a kernel writes: the problem's result, or one array of partial results for each split.
struct Sink {
  void* data;
  DType dtype;
  void* unrounded;
  int64_t split_stride;
};

void launch_pair_tiles(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_pair_lanes(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_pair_strips(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_pair_skinny(const PairProblem&, const PairPlan&, const Sink&, const Queue&);
void launch_join_norms(const PairProblem&, const PairPlan&, const Sink& partials, const Queue&);
void launch_point_tiles(const PointProblem&, const PointPlan&, const Sink&, const Queue&);
void launch_point_threads(const PointProblem&, const PointPlan&, const Sink&, const Queue&);
void launch_point_strips(const PointProblem&, const PointPlan&, const Sink&, const Queue&);
// `many` is the side with many points. A sink's data is null if that gradient is not wanted.
void launch_point_skinny(const PointProblem& many, const PointPlan&, const Sink& of_many,
                         const Sink& of_few, const Queue&);

}  // namespace hipgrad::hip::distance
