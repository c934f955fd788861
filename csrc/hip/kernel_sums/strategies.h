// The definitions that the planning code and the kernels share. Plain C++.
#pragma once

#include "hip/common/integer.h"
#include "hip/kernel_sums/kernel_sums.h"
#include "hip/points/gram_parts.h"

namespace hipgrad::hip::kernel_sums {

inline constexpr int kThreads = 128;
// The other points are processed in batches of this size. A full batch takes the fast path, unless
// it contains an excluded pair or makes an online softmax sum grow too large.
inline constexpr int kBatch = 16;
// In a sum along the rows of a chunk of distances, each lane has this many rows, and loads this
// many columns at a time.
inline constexpr int kLaneRows = 4, kLaneColumns = 4;
// The rows and features of a block, and the rows of a thread, in the kernel that reduces a chunk to
// the gradient of the lengthscales.
inline constexpr int kStretchRows = 64, kStretchFeatures = 32, kStretchThreadRows = 8;

// The own points of a block on matrix cores, the other points of a step, and the most features.
inline constexpr int kTileRows = 128, kTileColumns = 64, kMostTileFeatures = 128;

// What the tiles need to know of kTileColumns points, beside their parts. Each term has an array,
// in which place_of() in tile_lanes.h gives a point's place. Missing points have zeros.
struct alignas(kVectorBytes) TileTerms {
  // The first four are those of PointNorm, with the threshold adapted to the kernel function. With
  // a bias, a column's level is that bias and its value is 1. A row's level is its shift, and its
  // value is divided by its sum.
  enum Term : uint8_t { kHigh, kLow, kScale, kLeast, kLevel, kValue, kTerms };

  float of[kTerms][kTileColumns];
  float largest_least;
};

// The workspace of the tiles starts with the parts, in which the rows are side 0 in every pass. So
// all passes centre the points alike.
struct TileWorkspace {
  // Where the own points or the other points are.
  struct Stored {
    bool is_column;
    const void *parts, *norms;
    int64_t entry_points;  // from one batch entry's parts and norms to the next
    uint32_t entry_tiles;  // likewise for the terms
    TileTerms* terms;
  };

  PartsLayout layout;
  Stored own, other;
  int64_t end;

  // A plan passes no memory, and only reads `end`.
  TileWorkspace(const Problem& problem, void* memory);
};

constexpr bool is_gradient(Pass pass) { return pass != Pass::kProduct && pass != Pass::kOnline; }

// Whether a pass computes a pair's exponent in one instruction, from the square of the inverse
// lengthscale. The "general" kernels choose everything else at run time: the kernel function,
// whether each feature has a scale, and whether a gradient is that of the lengthscales.
inline bool is_gaussian(const Problem& problem) {
  return problem.kernel.profile == kGaussianProfile && !problem.kernel.scales_each_feature &&
         problem.dtype == DType::kFloat32 && problem.chunk == nullptr;
}

// How many features, columns of values and own points a thread keeps in registers. Features and
// columns are padded with zeros. A pass over a chunk of distances has 0 features.
struct Registers {
  int features, columns, points;

  static constexpr Registers of(int features, int columns, Pass pass, int real_bytes,
                                bool gaussian) {
    const int padded = features == 0   ? 0
                       : features <= 3 ? 3
                                       : std::max(power_of_two_for(features, 32), 8);
    const bool has_four = real_bytes == 4 && !(gaussian && pass == Pass::kStretch);
    const int across = columns == 1 ? 1 : columns <= 4 && has_four ? 4 : kMostColumns;
    const int most_bytes = gaussian ? 600 : 480;  // The general kernels' arithmetic needs more.
    const int bytes =
        real_bytes * (is_gradient(pass) ? 3 * padded + 2 * across : padded + across + 8);
    // More points gain little, and would leave small problems with too few threads.
    const int most_points = real_bytes == 8 ? 2 : gaussian && padded == 3 && across == 1 ? 8 : 4;
    int points = 1;
    while (points < most_points && 2 * points * bytes <= most_bytes) points *= 2;
    return {padded, across, points};
  }
  static Registers of(const Problem& problem) {
    return of(problem.chunk != nullptr ? 0 : problem.features, problem.columns, problem.pass,
              size_of(problem.dtype), is_gaussian(problem));
  }
};

// The arrays that a pass writes. Each is indexed as [split][entry][own point][...], or is null.
struct Outputs {
  void *sums, *gradients, *shifts;
};

void launch_visit(const Problem&, const Plan&, const Outputs&, const Queue&);
void launch_point_terms(const Problem&, const TileWorkspace&, const Queue&);
void launch_tiles(const Problem&, const Plan&, const Outputs&, const TileWorkspace&, const Queue&);
void launch_chunk_rows(const Problem&, const Plan&, const Outputs&, const Queue&);

// Merges the splits' shifts and sums into the normalizers of `problem`.
void launch_join(const Problem&, const Outputs& partial, int64_t splits, const Queue&);

void launch_scaled_squares(const ScaledProblem&, const Queue&);
// The partial sums are indexed as [split][group of kStretchThreadRows rows][entry][feature].
void launch_stretches(const ScaledProblem&, const Plan&, void* partials, const Queue&);

}  // namespace hipgrad::hip::kernel_sums
