// The fallback of tiles.hip: single pairs of a tile, from the differences of their coordinates.
#pragma once

#include "hip/kernel_sums/tile_lanes.h"

namespace hipgrad::hip::kernel_sums {

// A set of the tile's columns, with a bit for each.
struct Columns {
  Array<uint32_t, kTileColumns / 32> words{};

  // Bit offset_of(n) of the result says whether `test(n)` holds. That is the set of this lane's
  // columns, moved down by its first column.
  template <class Test>
  static HIPGRAD_DEVICE Columns where(Test test) {
    Columns found;
#pragma unroll
    for (int n = 0; n < kRowPairs; ++n)
      found.words[offset_of(n) / 32] |= (test(n) ? 1U : 0U) << offset_of(n) % 32;
    return found;
  }
  HIPGRAD_DEVICE bool has(int n) const {
    return (words[offset_of(n) / 32] & 1U << offset_of(n) % 32) != 0;
  }

  // The union of what where() gave the lanes that share a row, as columns of the tile.
  HIPGRAD_DEVICE Columns of_row() const {
    const Columns moved{{words[0] << Unit::column(0), words[1] << Unit::column(0)}};
    return reduce_row(moved, [](Columns a, Columns b) {
      return Columns{{a.words[0] | b.words[0], a.words[1] | b.words[1]}};
    });
  }

  HIPGRAD_DEVICE bool is_empty() const { return (words[0] | words[1]) == 0; }
  // Removes and returns the first column, or returns kTileColumns if there is none.
  HIPGRAD_DEVICE int take_first() {
    const bool is_low = words[0] != 0;
    const uint32_t word = is_low ? words[0] : words[1], rest = word & (word - 1);
    words = {is_low ? rest : 0, is_low ? words[1] : rest};
    return (is_low ? 0 : 32) + first_bit(word);
  }
};

// The differences between a slot's own point and some other points of a tile, which are read from
// global memory. Each row of the wave goes through its own columns. All lanes must call the
// functions, each with its share of those `columns`.
template <int kFeatures>
struct Differences {
  using Point = RowShare<kFeatures>;
  using Row = RowShare<kTileColumns>;
  static constexpr int kCount = kFeatures / Unit::kRowLanes;

  const float *own, *others;
  int64_t other_stride;
  int features;

  HIPGRAD_DEVICE void replace_squares(Columns columns, Row& squares) const {
    if (!wave_any(!columns.is_empty())) return;
    const Point a = load<kTileVector>(own);
    for_each(columns.of_row(), [&](const float* other, int offset) {
      const Point b = load<kTileVector>(other);
      Array<float, 2> sums{};
#pragma unroll
      for (int f = 0; f < kCount; ++f) sums[f % 2] = fma(a[f] - b[f], a[f] - b[f], sums[f % 2]);
      const float square = reduce_row(sums[0] + sums[1], Plus{});
#pragma unroll
      for (int n = 0; n < kRowPairs; ++n) squares[n] = offset == offset_of(n) ? square : squares[n];
    });
  }

  // Adds weight * (b - a) to `totals`, and sets those weights to 0.
  HIPGRAD_DEVICE void move_terms(Columns columns, Row& weights, Point& totals) const {
    // Beside the totals and the weights, there are registers only for this many features at a time.
    constexpr int kHeld = std::min(kCount, 16);
    const Columns of_row = columns.of_row();
#pragma unroll
    for (int first = 0; first < kCount; first += kHeld) {
      const auto a = load<Unit::kAdjacent, kHeld>(own, offset_of(first));
      for_each(of_row, [&](const float* other, int offset) {
        const auto b = load<Unit::kAdjacent, kHeld>(other, offset_of(first));
        float weight = 0;
#pragma unroll
        for (int n = 0; n < kRowPairs; ++n) weight = offset == offset_of(n) ? weights[n] : weight;
        weight = reduce_row(weight, Plus{});
#pragma unroll
        for (int f = 0; f < kHeld; ++f)
          totals[first + f] = fma(weight, b[f] - a[f], totals[first + f]);
      });
    }
#pragma unroll
    for (int n = 0; n < kRowPairs; ++n) weights[n] = columns.has(n) ? 0 : weights[n];
  }

 private:
  // Calls `f(point, offset)` for each of the row's columns, with its offset from this lane's first.
  // A row that has run out of columns gets its own point, and an offset that no lane has.
  template <class F>
  HIPGRAD_DEVICE void for_each(Columns columns, F f) const {
#pragma unroll 1
    do {
      const int column = columns.take_first();
      f(column < kTileColumns ? others + column * other_stride : own, column - Unit::column(0));
    } while (wave_any(!columns.is_empty()));
  }

  // Reads kHeld of a point's features from `start` on. The row's lanes take kWidth of them in turn.
  template <int kWidth, int kHeld = kCount>
  HIPGRAD_DEVICE Array<float, kHeld> load(const float* point, int start = 0) const {
    const int first = opaque(start + Unit::column(0) / Unit::kAdjacent * kWidth);
    Array<float, kHeld> share;
#pragma unroll
    for (int f = 0; f < kHeld; f += kWidth) {
      Vector<float, kWidth> loaded{};
      if (f * Unit::kRowLanes < features - first)
        loaded = loaded.load(point + first + f * Unit::kRowLanes);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) share[f + e] = loaded[e];
    }
    return share;
  }
};

}  // namespace hipgrad::hip::kernel_sums
