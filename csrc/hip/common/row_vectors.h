// Lets an epilogue store rows of 16-bit results straight from its registers, in whole vectors.
//
// The accumulators that a lane has of one row are scattered over the product's columns. But which
// line of B lies in which column is up to the loader. So the loader permutes those lines, such that
// each lane's accumulators belong to consecutive lines, and the lanes of a row to consecutive
// vectors.
#pragma once

#include "hip/common/product.h"

namespace hipgrad::hip {

template <class Product>
class RowVectors {
  using Unit = typename Product::Unit;
  static constexpr int kAdjacent = Unit::kAdjacent, kOfTile = kTileSide / Unit::kRowLanes;
  static constexpr int kRowsOfTile = kLaneSums / kOfTile;

 public:
  // kLanes adjacent lanes share each row of the wave's kSpan columns. A lane has kRows rows, and
  // kValues values of each, in vectors of kWidth.
  static constexpr int kLanes = Unit::kRowLanes, kSpan = Product::kAcross * kTileSide;
  static constexpr int kRows = Product::kDown * kRowsOfTile, kValues = kSpan / kLanes;
  static constexpr int kWidth = std::min(kValues, 8);

  // The product's row that is this lane's row `r`.
  static HIPGRAD_DEVICE int row(int r) { return place(r, 0).row(); }
  static HIPGRAD_DEVICE auto& value(Product& product, int r, int v) {
    return product.at(place(r, v));
  }
  // Value `v` belongs to line first_line() + offset(v) of B.
  static HIPGRAD_DEVICE int first_line() {
    return Product::first_column(0) + lane_id() % kLanes * kWidth;
  }
  static constexpr int offset(int v) { return v / kWidth * kPeriod + v % kWidth; }

  // The Target of a TileLoader for B, which must copy aligned vectors of K-major lines.
  template <class Tile>
  struct Permuted : Tile {
    HIPGRAD_DEVICE auto* below(uint32_t line, uint32_t along, uint32_t down) const {
      const uint32_t near = line + down % kPeriod, v = near % kWidth;
      const uint32_t column = near / kPeriod * kPeriod + v / kAdjacent * kAdjacent * kLanes +
                              near / kWidth % kLanes * kAdjacent + v % kAdjacent;
      return Tile::below(column, along, down - down % kPeriod);
    }
  };

 private:
  static constexpr int kPeriod = kWidth * kLanes;

  static HIPGRAD_DEVICE typename Product::Place place(int r, int v) {
    const int pair = v % kOfTile / kAdjacent;
    return {r / kRowsOfTile, v / kOfTile,
            v % kAdjacent + kAdjacent * (r % kRowsOfTile + kRowsOfTile * pair)};
  }
};

}  // namespace hipgrad::hip
