// Reads the pair arrays for a tile of own points against the other points of one step.
#pragma once

#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {

// Calls `take(row, down, column, inputs)` for the pairs in which the own point is the row (if
// kOwnIsRow) or the column (if not). The inputs are zeros where no pair exists. In both cases,
// adjacent threads read along a row of the pair arrays, so the loads coalesce. The pair is at
// (row + down, column) of the tile, where `down` is a constant after unrolling. All kBlock threads
// must call this function.
template <bool kOwnIsRow, int kOwn, int kOthers, int kBlock, bool kTangent, class Real, class Take>
HIPGRAD_DEVICE void walk_pairs(const PointArgs& args, const Array<int64_t, 4>& base,
                               int64_t first_own, int64_t first_other, Take take) {
  constexpr int kRows = kOwnIsRow ? kOwn : kOthers, kColumns = kOwnIsRow ? kOthers : kOwn;
  constexpr int kRowStride = kBlock / kColumns;
  constexpr int kRounds = kRows / kRowStride;
  constexpr int kBatch = kRounds < 8 ? kRounds : 8;  // pairs whose loads are in flight together
  const uint32_t thread = thread_in_loop();
  const int my_row = thread / kColumns, my_column = thread % kColumns;
  const int64_t row = (kOwnIsRow ? first_own : first_other) + my_row;
  const int64_t column = (kOwnIsRow ? first_other : first_own) + my_column;

  // Counting from this thread's first row, `present` rows hold a pair and `reported` rows are
  // passed to `take`. A tile that straddles the diagonal of a condensed array is walked with both
  // values of kOwnIsRow, and each walk reports only its own side of the diagonal.
  int present = column < (kOwnIsRow ? args.other : args.own).count
                    ? count_below(row, args.pair_rows, kRows)
                    : 0;
  int reported = kRows;
  if (args.side == Side::kBoth) {
    present = count_below(row, column, present);
    reported = count_below(row, column + (kOwnIsRow ? 1 : 0), kRows);
  }

  ColumnWalk<int64_t> grad(args.grad_layout, row, kRowStride),
      saved(args.saved_layout, row, kRowStride);
  const int64_t first_grad = base[PointProblem::kGrad] + args.grad_layout(row, column);
  saved.offset = base[PointProblem::kSaved] + args.saved_layout(row, column);
  const int present_saved = args.distance != nullptr ? present : 0;
#pragma unroll 1
  for (int first = 0; first < kRows; first += kBatch * kRowStride) {
    PairInputs<Real> pair[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b, saved.advance()) {
      if (first + b * kRowStride >= present_saved) continue;
      pair[b].distance = static_cast<const Real*>(args.distance)[saved.offset];
      if (kTangent) pair[b].tangent = static_cast<const Real*>(args.tangent)[saved.offset];
    }
    with_stored<Real>(args.dtype, [&]<class T>(Tag<T>) {
      const T* source = static_cast<const T*>(args.grad) + first_grad;
      T loaded[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b, grad.advance()) {
        if (first + b * kRowStride < present) loaded[b] = source[grad.offset];
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) pair[b].grad = widen(loaded[b]);
    });
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * kRowStride < reported)
        take(my_row + first, b * kRowStride, my_column, pair[b]);
    }
  }
}

// Calls `take(own, other, inputs)` for all pairs of the tile, on whichever side of the pair arrays
// they are.
template <int kOwn, int kOthers, int kBlock, class Take>
HIPGRAD_DEVICE void walk_strip(const PointArgs& args, const Array<int64_t, 4>& base, int first_own,
                               int first_other, Take take) {
  const Sides sides = args.sides(first_own, kOwn, first_other, kOthers);
  if (sides.row) {
    walk_pairs<true, kOwn, kOthers, kBlock, false, float>(
        args, base, first_own, first_other,
        [&](int row, int down, int column, auto pair) { take(row + down, column, pair); });
  }
  if (sides.column) {
    walk_pairs<false, kOwn, kOthers, kBlock, false, float>(
        args, base, first_own, first_other,
        [&](int row, int down, int column, auto pair) { take(column, row + down, pair); });
  }
}

}  // namespace hipgrad::hip::distance
