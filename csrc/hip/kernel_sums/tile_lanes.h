// A wave's view of a tile of pairs in tiles.hip.
//
// A wave has 16 own points, and all columns of their rows. Each lane has a few of those rows, its
// "slots", and shares each of them with kRowLanes - 1 adjacent lanes. The own points' features are
// spread over the lanes as the columns are.
#pragma once

#include "hip/common/product.h"
#include "hip/common/reduce.h"
#include "hip/kernel_sums/strategies.h"

namespace hipgrad::hip::kernel_sums {

using Unit = TileOfNormals<Half>;

inline constexpr int kSlots = kTileSide * Unit::kRowLanes / kWave;

// A lane's share of a row of kWidth elements.
template <int kWidth>
using RowShare = Array<float, kWidth / Unit::kRowLanes>;

// A number for each of a lane's pairs in a tile.
inline constexpr int kRowPairs = kTileColumns / Unit::kRowLanes;
using Pairs = Array<RowShare<kTileColumns>, kSlots>;

// Calls `f(slot, n)` for each of those, column by column.
template <class F>
HIPGRAD_DEVICE void for_each_pair(F f) {
#pragma unroll
  for (int n = 0; n < kRowPairs; ++n) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) f(slot, n);
  }
}

// Element `n` of a lane's share is this far from its element 0, which is in Unit::column(0).
constexpr int offset_of(int n) {
  return n / Unit::kAdjacent * Unit::kAdjacent * Unit::kRowLanes + n % Unit::kAdjacent;
}
// The row of a slot in the block's tile.
HIPGRAD_DEVICE int row_of(int slot) {
  return thread_in_loop() / kWave * kTileSide + Unit::row(slot * Unit::kAdjacent);
}

// A lane reads its columns' terms as vectors, and the lanes of a row read adjacent vectors.
inline constexpr int kTermsVector = kVectorWidth<float>;

constexpr int place_of(int column) {
  constexpr int kAdjacent = Unit::kAdjacent, kLanes = Unit::kRowLanes;
  const int lane = column / kAdjacent % kLanes;
  const int n = column / (kAdjacent * kLanes) * kAdjacent + column % kAdjacent;
  return (n / kTermsVector * kLanes + lane) * kTermsVector + n % kTermsVector;
}

// One term of this lane's columns from number `first` on.
HIPGRAD_DEVICE Array<float, kTermsVector> terms_from(const TileTerms& terms, TileTerms::Term term,
                                                     int first) {
  const int lane = Unit::column(0) / Unit::kAdjacent;
  return Vector<float, kTermsVector>::load(terms.of[term] + first * Unit::kRowLanes +
                                           lane * kTermsVector)
      .values();
}

// The same for column `n` alone. The compiler merges the reads of one vector.
HIPGRAD_DEVICE float term_at(const TileTerms& terms, TileTerms::Term term, int n) {
  return terms_from(terms, term, n - n % kTermsVector)[n % kTermsVector];
}

// Element `n` of a slot, in a row of accumulators.
template <class Tiles>
HIPGRAD_DEVICE auto& in_slot(Tiles& tiles, int slot, int n) {
  constexpr int kEach = kLaneSums / kSlots, kAdjacent = Unit::kAdjacent;
  return tiles[n / kEach][(n % kEach / kAdjacent * kSlots + slot) * kAdjacent + n % kAdjacent];
}

// Combines the values of the lanes that share a row. Each of them gets the result.
template <class T, class Combine>
HIPGRAD_DEVICE T reduce_row(T value, Combine combine) {
  return reduce_lanes<Unit::kRowLanes>(value, combine);
}

}  // namespace hipgrad::hip::kernel_sums
