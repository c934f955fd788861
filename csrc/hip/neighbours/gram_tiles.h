// What the filters on matrix cores share: the walk over the gallery's tiles, and what their
// epilogues know of each point.
//
// Because of the gallery's Segments, a lane's accumulators belong to the same queries and groups in
// every 16 x 16 tile of a row. So the minima of a group need no exchange between lanes.
#pragma once

#include "hip/common/main_loop.h"
#include "hip/neighbours/filter.h"

namespace hipgrad::hip::neighbours {

// The number of gallery tiles whose terms are in shared memory at once.
inline constexpr int kHeldTiles = kMostStepsAhead + 1;

// In the filters with large stages, a block takes this many queries, so that two blocks fit in 64
// KiB. Each wave has 16 of them.
inline constexpr int kLeanRows = kSharedMemoryIsScarce ? kTile / 2 : kTile;
inline constexpr int kLeanThreads = kLeanRows / kTileSide * kWave;
inline int lean_threads(const Limits& limits) { return kLeanRows / kTileSide * limits.wave_size; }

// A gallery point that is too large for its parts is at least this far from every query up to
// kMostQuerySquare, in squared distance and after the query's squared norm is added.
inline constexpr float kHugeSquare = kMostSquare / 4, kMostQuerySquare = kMostSquare / 100;

// The PointNorm of a tile's column that has no point. It is like that of a point with a NaN.
HIPGRAD_DEVICE PointNorm<float> absent_point() { return {NAN, 0, 0, kInfinity<float>}; }
HIPGRAD_DEVICE bool is_absent(const PointNorm<float>& norm) { return is_nan(norm.high); }
// Whether copies.hip has marked a point with one part.
HIPGRAD_DEVICE bool is_surplus(const PointNorm<float>& norm) { return bit_cast<int>(norm.low) < 0; }
HIPGRAD_DEVICE bool has_parts(const PointNorm<float>& norm) { return is_finite(norm.least); }

// Whether a point's angular distances can come from its parts. That is so for a zero row too.
HIPGRAD_DEVICE bool has_angles(const PointNorm<float>& norm) {
  constexpr float kLeastAngularSquare = 100 * kTinySquare;
  return has_parts(norm) && (norm.scale == 0 || norm.high > kLeastAngularSquare);
}

// A gallery tile: its segment, its number within that segment, and the place of its terms.
struct GalleryTile {
  int segment, number = 0, held = 0;

  // A segment has `tiles` tiles.
  HIPGRAD_DEVICE void advance(int tiles) {
    held = held + 1 == kHeldTiles ? 0 : held + 1;
    if (++number < tiles) return;
    number = 0;
    ++segment;
  }
};

// The parts and the norms of both sides, as a kernel takes them.
struct PartsArgs {
  int pitch;  // from one part of a point to the next
  Array<const Half*, 2> parts;
  Array<const PointNorm<float>*, 2> norms;
  Indexer<2> points;  // maps a batch entry to its first query and its first gallery point

  PartsArgs(StoredParts stored, const Limits& limits)
      : pitch(static_cast<int>(stored.layout->pitch)),
        points(stored.layout->point_strides(), limits) {
    const char* base = static_cast<const char*>(stored.workspace);
    for (const int side : {0, 1}) {
      parts[side] = reinterpret_cast<const Half*>(base + stored.layout->parts_at[side]);
      norms[side] = reinterpret_cast<const PointNorm<float>*>(base + stored.layout->norms_at[side]);
    }
  }
};

// Copies the parts of each gallery tile in turn. A point's norm is loaded one tile ahead, which
// hides the latency of that load.
template <class Operand, int kThreads>
class GalleryParts {
 public:
  using Copies = PartsLoader<Operand, kThreads>;

  HIPGRAD_DEVICE GalleryParts(const PartsArgs& args, int64_t first_point, Segments segments,
                              int first_segment)
      : args_(args), first_point_(first_point), segments_(segments), next_{first_segment} {
    fetch_next(true);
  }

  // At the start of a tile, each of the first kTile threads calls `take(tile, norm, point)` for its
  // column. `point` counts over the batch, and is a real one even if the column has none.
  template <class Walk, class Take>
  HIPGRAD_DEVICE void issue(Copies& copies, const Walk& step, Operand operand, bool wanted,
                            Take take) {
    const int64_t stride = Operand::kCount * args_.pitch;
    if (step.k == 0 && wanted) {
      first_ = args_.parts[1] + (first_point_ + coming_.first_point) * stride;
      lines_ = std::max(coming_.points, 1);
      if (const int thread = threadIdx.x; thread < kTile)
        take(next_, thread < coming_.points ? norm_ : absent_point(), my_point());
      next_.advance(segments_.tiles());
      fetch_next(step.tile + 1 < step.tiles);
    }
    copies.issue(operand,
                 TileView<Half>{first_ + step.k, segments_.count() * stride, lines_, step.depth()},
                 args_.pitch, wanted);
  }

 private:
  // A thread without a point loads another norm, because after a branch AMD's compiler would wait
  // for the load at once.
  HIPGRAD_DEVICE void fetch_next(bool exists) {
    coming_ = exists ? segments_.tile(next_.segment, next_.number) : Segments::Tile{};
    norm_ = args_.norms[1][my_point()];
  }

  HIPGRAD_DEVICE int64_t my_point() const {
    const int thread = threadIdx.x, line = thread < coming_.points ? thread : 0;
    return first_point_ + (coming_.first_point + line * segments_.count());
  }

  const PartsArgs& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const Half* first_ = nullptr;
  int64_t first_point_;
  Segments segments_;
  int lines_ = 1;
  GalleryTile next_;
  Segments::Tile coming_;
  PointNorm<float> norm_;
};

}  // namespace hipgrad::hip::neighbours
