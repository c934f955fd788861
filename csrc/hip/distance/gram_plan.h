// Euclidean distances on matrix cores: what their plans and kernels agree on. Plain C++.
// docs/error-bounds.md derives the number formats, and the error checks that decide which results
// fall back to the direct kernels.
#pragma once

#include <optional>

#include "hip/distance/strategies.h"
#include "hip/platform/array.h"
#include "hip/points/gram_parts.h"

namespace hipgrad::hip::distance {

// A flag for each piece of work. A matrix-core kernel sets ("marks") the flag if the piece failed
// its error check and must be recomputed by a direct kernel.
struct Marks {
  uint8_t* data;
  int64_t count;
};

// The distances' marks are for square cells of pairs: [entry][split][row][column].
inline constexpr int kGramCell = PairTile::of(4, false).side;

// What the distances keep in their workspace.
struct GramWorkspace {
  const PartsLayout* layout;
  void* parts;
  Marks marks;
  Anchors anchors;
};

void launch_gram_pairs(const PairProblem&, const PairPlan&, const GramWorkspace&, const Sink&,
                       const Queue&);
void launch_marked_pair_tiles(const PairProblem&, const PairPlan&, const Sink&, const Marks&,
                              const Queue&);

// What gram_points.hip leaves for close_pairs.hip. Without `found`, no pairs are left to it.
struct ClosePairs {
  // For each strip of a tile of own points, or of a split of one, whether that tile has close
  // pairs. Such a tile writes its results in float32.
  Marks found;
  float* unrounded;  // stands in for the result, in the tiles that are not split
  float share;       // A pair is close if its distance is under this share of the usual one.
};

// What gram_points.hip leaves for failed_points.hip. Without `bits`, it marks strips instead.
struct FailedPoints {
  // A tile's failed points are redone in groups. If they need more groups, their strips are marked.
  static constexpr int kGroup = 4, kMostGroups = 12;

  uint32_t* bits;  // for each strip, a bit for each of its points
  Marks groups;    // [group][tile], whether the tile has that group
};

// What anchor_weights.hip finds for an own point, over one split of the other points.
struct AnchorWeights {
  float sums[kMostAnchors];  // of its weights, by the other point's anchor
  // The sum of the squares of weight times residual, over the points that have another anchor.
  float foreign_squares;
  int lacks_close_pairs;  // whether `sums` leaves out a close pair with such a point
};

// The anchors as one side of a gradient sees them.
struct GradientAnchors {
  const int* counts;  // null if the plan has no anchors
  const void* coordinates;
  const Membership *own, *other;
  AnchorWeights* weights;  // for each own point of a tile, or of a split of one

  constexpr int count(int64_t entry) const { return counts != nullptr ? counts[entry] : 1; }
  // A point past the end stands for the last one.
  constexpr Membership of_own(int64_t points, int64_t entry, int64_t point) const {
    return own[entry * points + std::min(point, points - 1)];
  }
};

// The estimated error of a gradient's element has two terms: `of_terms` times the coordinate times
// the norm of the point's weights, and `of_sum` times the element of W b. Both factors are divided
// by the tolerance, and `of_terms` includes a margin for the worst element.
struct ErrorEstimate {
  float of_terms, of_sum;
};

// Assigns work to the blocks of gram_points.hip. Tiles that would leave the last wave of blocks
// mostly empty are split over the other points, as in split-K, and write partial sums. The
// remaining tiles write the result directly.
struct GramTiling {
  static constexpr int kOwn = 128;              // own points of a tile
  static constexpr int kPreciseFeatures = 128;  // of a tile that is redone
  // Each block has a mark for every kStrip of its own points.
  static constexpr int kStrip = PointTile::of(Width::kWide, 4, false).rows, kStrips = kOwn / kStrip;
  // These limits let the kernel use 32-bit arithmetic. kMostStride limits the pair arrays' strides.
  static constexpr int64_t kMostStride = 1 << 23, kMostCount = 1 << 30;

  static constexpr int step(int real_bytes) { return 128 / real_bytes; }  // other points in a step

  int features;                       // of a tile
  uint32_t across, down;              // tiles over the features, and over the own points
  uint32_t whole_tiles, split_tiles;  // tiles of own points, over all batch entries
  int steps, steps_per_split;         // over all summed batch entries
  int64_t first_split;                // the first element of the result that is in a split tile
  Array<Sink, 2> sinks;               // the result, and the partial sums
  Marks marks;
  ClosePairs close;
  FailedPoints failed;
  GradientAnchors anchors;
  ErrorEstimate error;

  struct Share {
    uint32_t entry;
    int first_own, first_feature, begin, end;
    int64_t sink_offset;
    bool is_split;
  };

  constexpr Share share(uint32_t block) const {
    const uint32_t rest = block / across;
    const bool is_split = rest >= whole_tiles;
    const uint32_t split = is_split ? (rest - whole_tiles) / split_tiles : 0;
    const uint32_t tile = rest - split * split_tiles;
    const int begin = static_cast<int>(split) * steps_per_split;
    return {tile / down,
            static_cast<int>(tile % down) * kOwn,
            static_cast<int>(block % across) * features,
            begin,
            std::min(is_split ? begin + steps_per_split : INT32_MAX, +steps),
            is_split ? split * sinks[1].split_stride - first_split : 0,
            is_split};
  }

  constexpr float* unrounded_sink(bool is_split) const {
    return is_split ? static_cast<float*>(sinks[1].data) : close.unrounded;
  }
};

// The points of `parts` are stored in `format`, and its pair arrays are stored in `parts.dtype`.
void launch_gram_points(const PointProblem& parts, PartFormat format, const GramTiling&,
                        const Queue&);
void launch_anchor_weights(const PointProblem&, const GramTiling&, const Queue&);
void launch_failed_points(const PointProblem&, const GramTiling&, const Queue&);
// With `leaves_dense`, it only marks the strips that have many close pairs.
void launch_close_pairs(const PointProblem&, const GramTiling&, bool leaves_dense, const Queue&);
// Redoes the marked tiles of a gradient in a half type, and marks in `precise` what still fails.
void launch_gram_points_again(const PointProblem& parts, const GramTiling& coarse,
                              const GramTiling& precise, const Queue&);
void launch_marked_point_tiles(const PointProblem&, const GramTiling&, const Queue&);

// These plans are empty if matrix cores cannot run the problem, or not within the workspace.
std::optional<PairPlan> plan_gram(const PairProblem&, const Limits&);
std::optional<TimedGradientPlan> plan_gram(const GradientProblem&, const Limits&);

void run_gram(const PairProblem&, const PairPlan&, const Sink&, void* workspace, const Queue&);
void run_gram(const GradientProblem&, const GradientPlan&, void* workspace, const Queue&);

}  // namespace hipgrad::hip::distance
