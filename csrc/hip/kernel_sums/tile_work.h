// What a block of tiles.hip works on: its arguments, its own points, and its segment of the other
// points.
#pragma once

#include "hip/kernel_sums/evaluate.h"
#include "hip/kernel_sums/tile_differences.h"

namespace hipgrad::hip::kernel_sums {

// The other points between two restarts of the sums, which keep their rounding errors small.
inline constexpr int kSegment = 64 * kTileColumns;

// One side's points, and where the workspace has their parts and terms.
struct TileSide {
  Matrix points;
  int64_t count;
  const Half* parts;
  int64_t entry_points;  // from one batch entry's parts to the next
  const TileTerms* terms;
  uint32_t entry_tiles;  // likewise for the terms
};

struct TileArgs {
  Evaluator<float> evaluate;
  Pass pass;
  int features, pitch;
  uint32_t own_tiles, entries, tiles_per_split;
  int64_t self_offset;
  TileSide own, other;
  // The errors of a gradient, over its tolerance: for each term as a share of its weight times its
  // other point, and for the sum as a share of rowsum(W) * a.
  float error_of_term, error_of_sum;
  float *sums, *gradients, *shifts;

  HIPGRAD_DEVICE const Half* parts_of(const TileSide& side, uint32_t entry, int64_t point) const {
    return side.parts + (entry * side.entry_points + point) * (2 * pitch);
  }
};

// What a block keeps in shared memory of each own point.
struct OwnPoint {
  PointNorm<float> norm;
  float level, value;  // as in TileTerms
  // A term of the gradient comes from differences if its weight times its other point's size is
  // above this.
  float large;
  float spare;  // the error that the gradient so far could still have, over the tolerance
};

// It has only small numbers, since AMD has few scalar registers. Positions are found when needed.
struct Work {
  uint32_t layer, entry;  // A layer counts the batch entries of all splits.
  uint32_t own_tile;
  uint32_t other_tile;  // the segment's first, of kTileColumns points
  int rows, others;

  HIPGRAD_DEVICE int64_t first_own() const { return int64_t{own_tile} * kTileRows; }
  // These take the step that starts `k` points into the segment.
  HIPGRAD_DEVICE int64_t first_other(int k) const { return int64_t{other_tile} * kTileColumns + k; }
  HIPGRAD_DEVICE int depth(int k) const { return std::min(others - k, +kTileColumns); }

  // Rows past the end read the last point, and are not written.
  HIPGRAD_DEVICE int64_t own_point(int row) const { return first_own() + std::min(row, rows - 1); }
  HIPGRAD_DEVICE int64_t result_of(const TileArgs& args, int row) const {
    return layer * args.own.count + first_own() + row;
  }

  HIPGRAD_DEVICE OwnPoint load_own(const TileArgs& args, int row) const {
    const auto point = static_cast<uint64_t>(own_point(row));
    const TileTerms& terms =
        args.own.terms[int64_t{entry} * args.own.entry_tiles + point / kTileColumns];
    const auto of = [&](TileTerms::Term term) {
      return terms.of[term][place_of(point % kTileColumns)];
    };
    return {
        {of(TileTerms::kHigh), of(TileTerms::kLow), of(TileTerms::kScale), of(TileTerms::kLeast)},
        of(TileTerms::kLevel),
        of(TileTerms::kValue),
        kInfinity<float>,
        0};
  }

  template <int kFeatures>
  HIPGRAD_DEVICE Differences<kFeatures> differences(const TileArgs& args, int k, int slot) const {
    const auto point = [&](const Matrix& points, int64_t row) {
      return static_cast<const float*>(points.data) + entry * points.entry_stride +
             row * points.row_stride;
    };
    return {point(args.own.points, own_point(opaque(row_of(slot)))),
            point(args.other.points, first_other(k)), args.other.points.row_stride, args.features};
  }
};

}  // namespace hipgrad::hip::kernel_sums
