// W = grad / distance for a tile of own points against a step of other points, in bfloat16 parts.
//
// Neighbouring threads read along a row of the pair arrays, and each takes eight rows. Those are
// then one vector of each part, so W's lines are the pair arrays' columns, whichever side is own.
// Only where tiles must be K-major are eight own points written one by one.
#pragma once

#include "hip/distance/gram.h"
#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {

// A thread's pairs, which wait in registers between fetch() and form().
template <class T, int kParts>
class GramWeights {
 public:
  static constexpr int kOwn = Gram::kPointSide, kOthers = Gram::kPointCell;
  static constexpr int kAdjacent = kVectorWidth<BFloat16>, kThreads = kOwn * kOthers / kAdjacent;
  template <bool kOwnIsRow>
  using OperandTile = SplitOperand<kParts, kOwn, !kOwnIsRow>;

  HIPGRAD_DEVICE GramWeights(const PointArgs& args, uint32_t entry, int first_own)
      : first_own_(first_own),
        rows_from_(args.side == Side::kBoth  ? first_own
                   : args.side == Side::kRow ? 0
                                             : INT32_MAX) {
    const auto base = args.kept(entry);
    grads_ = static_cast<const T*>(args.grad) + base[PointProblem::kGrad];
    distances_ = static_cast<const float*>(args.distance) + base[PointProblem::kSaved];
  }

  // A tile that straddles the diagonal is laid out as if the own points were the rows.
  HIPGRAD_DEVICE bool own_is_row(int first_other) const { return first_other >= rows_from_; }

  HIPGRAD_DEVICE void fetch(const PointArgs& args, int first_other) {
    const bool by_rows = own_is_row(first_other);
    const uint32_t row = (by_rows ? first_own_ : first_other) + my_row(by_rows);
    const uint32_t column = (by_rows ? first_other : first_own_) + my_column(by_rows);
    const auto rows = static_cast<uint32_t>(args.pair_rows);
    const auto columns = static_cast<uint32_t>(by_rows ? args.other.count : args.own.count);
    const bool mirrors = args.side == Side::kBoth && column < row + kAdjacent;
    const PairLayout grad_layout = narrowed(args.grad_layout),
                     saved_layout = narrowed(args.saved_layout);
    if (!mirrors && row + kAdjacent <= rows && column < columns) {
      const T* grad = grads_ + grad_layout(row, column);
      const float* distance = distances_ + saved_layout(row, column);
      ColumnWalk<uint32_t> to_grad(grad_layout, row, 1), to_distance(saved_layout, row, 1);
#pragma unroll
      for (int r = 0; r < kAdjacent; ++r, to_grad.advance(), to_distance.advance()) {
        grad_[r] = grad[to_grad.offset];
        distance_[r] = distance[to_distance.offset];
      }
      return;
    }
    distance_ = {};
    if (column >= columns || row >= (mirrors ? columns : rows)) return;
#pragma unroll
    for (int r = 0; r < kAdjacent; ++r) {
      const uint32_t i = mirrors ? std::min(row + r, column) : row + r;
      const uint32_t j = mirrors ? std::max(row + r, column) : column;
      if ((mirrors && i == j) || i >= rows || j >= columns) continue;
      grad_[r] = grads_[grad_layout(i, j)];
      distance_[r] = distances_[saved_layout(i, j)];
    }
  }

  // Writes the weights to `tiles`. If a pair is too close, by each own point's least distance, or
  // out of range, it returns the bit of its cell.
  HIPGRAD_DEVICE int form(int first_other, char* shared_tiles, const float* least_distances) const {
    const bool by_rows = own_is_row(first_other);
    const int row = my_row(by_rows), column = my_column(by_rows);
    const int own = by_rows ? row : column;
    const auto least = by_rows ? Vector<float, kAdjacent>::load(least_distances + own)
                               : Vector<float, kAdjacent>::gather(least_distances + own, 0);
    Array<float, kAdjacent> rest;
    float largest_distance = 0, largest_weight = 0;
    bool far = true;
#pragma unroll
    for (int r = 0; r < kAdjacent; ++r) {
      const float distance = distance_[r];
      rest[r] = distance == 0 ? 0 : widen(grad_[r]) * (fast_inverse(distance) * Gram::kWeightScale);
      far &= (distance > least[r]) | (distance == 0);
      largest_distance = fmax(largest_distance, distance);
      largest_weight = max_magnitude(largest_weight, rest[r]);
    }
    if (largest_distance > Gram::kPlainDistance) {
#pragma unroll
      for (int r = 0; r < kAdjacent; ++r) {
        far &= (fabs(rest[r]) > Gram::kLeastWeight) | (widen(grad_[r]) == 0) | (distance_[r] == 0);
      }
    }

    // Three truncated parts hold a weight exactly.
    const OperandTile<true> of_rows{shared_tiles};
    const OperandTile<false> of_columns{shared_tiles};
    const bool scatters = by_rows && OperandTile<true>::Part::kKMajor;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto bits = bit_cast<Array<uint32_t, kAdjacent>>(rest);
#pragma unroll
      for (int r = 0; r < kAdjacent; ++r) rest[r] -= bit_cast<float>(bits[r] & 0xffff0000);
      if (scatters) {
#pragma unroll
        for (int r = 0; r < kAdjacent; ++r)
          of_rows[part].cell(row + r, column)->bits = bits[r] >> 16;
        continue;
      }
      Vector<BFloat16, kAdjacent> truncated;
#pragma unroll
      for (int w = 0; w < kAdjacent / 2; ++w)
        truncated.word[w] = select_bytes(bits[2 * w], bits[2 * w + 1], 0x7632);
      truncated.store(by_rows ? of_rows[part].cell(row, column)
                              : of_columns[part].cell(column, row));
    }
    far &= largest_distance < Gram::kMostDistance &&
           largest_weight * fmax(largest_distance, 1.0F) < Gram::kMostWeight;
    return far ? 0 : 1 << own / Gram::kPointCell;
  }

 private:
  static HIPGRAD_DEVICE int my_row(bool by_rows) {
    return (thread_in_loop() >> (by_rows ? log2_of(kOthers) : log2_of(kOwn))) * kAdjacent;
  }
  static HIPGRAD_DEVICE int my_column(bool by_rows) {
    return thread_in_loop() & ((by_rows ? kOthers : kOwn) - 1);
  }
  // Shows the compiler that the strides are within Gram::kMostStride.
  static HIPGRAD_DEVICE PairLayout narrowed(const PairLayout& layout) {
    return {static_cast<uint32_t>(layout.row_stride), static_cast<uint32_t>(layout.column_stride),
            layout.condensed};
  }

  int first_own_, rows_from_;
  const T* grads_;
  const float* distances_;
  Array<T, kAdjacent> grad_{};
  Array<float, kAdjacent> distance_{};
};

}  // namespace hipgrad::hip::distance
