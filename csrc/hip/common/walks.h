// The order of a product's work: which tile a block takes, and the steps of its main loop.
//
// A walk is a position among those steps. It has `k`, the step's first index along K, which
// starts at 0 (the main loop's prologue counts up to there), and:
//
//   exists()   says whether the position is still within the walk
//   depth()    gives how much of the step is within K; the operands are zero beyond that
//   advance()  moves to the next step
#pragma once

#include "hip/common/indexer.h"

namespace hipgrad::hip {

// The steps of one tile, over `length` elements of K. With kPadded, the last step is multiplied
// whole, zeros included, which spares the products their tests of the depth.
template <int kDepth, bool kPadded = false>
struct OneTile {
  static constexpr bool kHasSeveralTiles = false;

  int length, k = 0;

  HIPGRAD_DEVICE bool exists() const { return k < length; }
  HIPGRAD_DEVICE int depth() const { return kPadded ? kDepth : std::min(length - k, +kDepth); }
  HIPGRAD_DEVICE void advance() { k += kDepth; }
};

// The steps of `tiles` tiles that have the same rows of A, each over `length` elements of K. The
// pipeline does not drain between tiles. If all of A fits in the stages, it is loaded only once.
template <int kDepth>
struct RowOfTiles {
  static constexpr bool kHasSeveralTiles = true;

  int tiles, length;
  int tile = 0, k = 0;

  HIPGRAD_DEVICE bool exists() const { return tile < tiles; }
  HIPGRAD_DEVICE int depth() const { return std::min(length - k, +kDepth); }
  HIPGRAD_DEVICE bool ends_tile() const { return k + kDepth >= length; }
  HIPGRAD_DEVICE void advance() {
    tile += ends_tile() ? 1 : 0;
    k = ends_tile() ? 0 : k + kDepth;
  }
};

// The rasterization order of a grid of tiles. Consecutive blocks go down a band of kBand rows of
// tiles before they move to the next column, so that concurrent blocks share their operands in the
// cache.
template <uint32_t kBand>
class BandOrder {
 public:
  BandOrder(int64_t down, int64_t across)
      : by_band_(Divider::small(across * std::min<int64_t>(down, kBand))),
        by_last_height_(Divider::small(std::max<int64_t>(down % kBand, 1))),
        full_bands_(static_cast<uint32_t>(down / kBand)) {}

  // The row and the column of tile number `tile`.
  HIPGRAD_DEVICE Array<uint32_t, 2> operator()(uint32_t tile) const {
    const auto band = by_band_.narrow(tile);
    const auto within = band[0] == full_bands_
                            ? by_last_height_.narrow(band[1])
                            : Array<uint32_t, 2>{band[1] / kBand, band[1] % kBand};
    return {band[0] * kBand + within[1], within[0]};
  }

 private:
  Divider by_band_, by_last_height_;
  uint32_t full_bands_;
};

}  // namespace hipgrad::hip
