// The gradient of a block's own points over one segment, as rowsum(W) * a - W b, and the estimate
// of its error. "Sums over pairs" in docs/error-bounds.md explains that estimate.
#pragma once

#include "hip/kernel_sums/tile_products.h"

namespace hipgrad::hip::kernel_sums {

// The scale of a point's parts times this is its size, which is about its norm.
inline constexpr float kPartsNorm = 0x1p11F;

HIPGRAD_DEVICE float size_at(const TileTerms& terms, int n) {
  return term_at(terms, TileTerms::kScale, n) * kPartsNorm;
}

template <int kFeatures, class Products>
class TileGradient {
 public:
  HIPGRAD_DEVICE void restart() { slots_ = {}; }

  // W b, less what came from differences. After finish(), it is the whole sum.
  HIPGRAD_DEVICE RowShare<kFeatures>& totals(int slot) { return slots_[slot].totals; }

  // A weight first takes over the scale of its other point's parts, and each row of the tile is
  // then scaled by a power of two into float16's range.
  HIPGRAD_DEVICE void add(const TileTerms& terms, const Pairs& weights,
                          typename Products::Operand parts) {
    constexpr float kTop = 0x1p14F, kLeastUnit = 0x1p-100F;
    typename Products::Tiles scaled;
    Array<float, kSlots> units;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float row_sum = 0, largest = kLeastUnit, squares = 0;
#pragma unroll
      for (int n = 0; n < kRowPairs; ++n) {
        row_sum += weights[slot][n];
        in_slot(scaled, slot, n) = weights[slot][n] * size_at(terms, n);
        largest = fmax(largest, fabs(in_slot(scaled, slot, n)));
      }
      const float unit = power_of_two_below(reduce_row(largest, Max{})) * (1 / kTop);
      const float inverse = inverse_of_power_of_two(unit);
#pragma unroll
      for (int n = 0; n < kRowPairs; ++n) {
        const float weight = in_slot(scaled, slot, n) *= inverse;
        squares = fma(weight, weight, squares);
      }
      const double wide = unit;
      slots_[slot].squares += squares * wide * wide;
      slots_[slot].row_sum += row_sum;
      units[slot] = unit * (1 / kPartsNorm);
    }
    Products::multiply_weights(scaled, parts, [&](int j, const Accumulators<float>& sums) {
      constexpr int kEach = kLaneSums / kSlots;
      const Array<Accumulators<float>, 1> tile{sums};
#pragma unroll
      for (int n = 0; n < kLaneSums; ++n) {
        float& total = totals(n / kEach)[j * kEach + n % kEach];
        total = fma(in_slot(tile, n / kEach, n % kEach), units[n / kEach], total);
      }
    });
  }

  // Completes the sums, and returns whether this lane's keep the tolerance. If a point's does not,
  // its large terms are to come from differences, and after a second failure all of them are.
  HIPGRAD_DEVICE bool finish(const TileArgs& args, const Work& work, OwnPoint* points) {
    constexpr double kNegligible = 1e-72;  // Weights underflow at about the root of this.
    constexpr float kLargeShare = 1.0F / 64;
    bool passes = true;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      limit_scheduling();
      Slot& sums = slots_[slot];
      const int row = opaque(row_of(slot)), first = opaque(Unit::column(0));
      const OwnPoint own = points[row];
      const float row_sum = reduce_row(sums.row_sum, Plus{});
      const Half* parts = args.parts_of(args.own, work.entry, work.own_point(row)) + first;
      double square = 0;
#pragma unroll
      for (int f = 0; f < kCoordinates; ++f) {
        const bool exists = first + offset_of(f) < args.pitch;
        const int at = exists ? offset_of(f) : 0;
        const float a = (widen(parts[at]) + widen(parts[at + args.pitch])) * own.norm.scale;
        sums.totals[f] = exists ? fma(row_sum, a, -sums.totals[f]) : 0;
        square += static_cast<double>(sums.totals[f]) * sums.totals[f];
      }
      square = reduce_row(square, Plus{});
      const double of_sum = static_cast<double>(row_sum) * args.error_of_sum;
      const double of_terms =
          reduce_row(sums.squares, Plus{}) * args.error_of_term * args.error_of_term;
      // The squared error that the sum may have, less what it is estimated to have.
      const double balance = square + kNegligible - of_terms -
                             of_sum * of_sum * (own.norm.scale > 0 ? own.norm.high : 0);
      // A segment whose terms are negligible or cancel by chance may use what others have spared.
      const auto root = static_cast<float>(sqrt(fabs(balance)));
      const float spare = balance >= 0 ? fmax(own.spare, root) : own.spare - root;
      const bool is_met = spare >= 0 && is_finite(root);
      sums.spare = is_met ? spare : 0;
      wave_sync();
      if (is_met || own.large < 0 || row >= work.rows) continue;
      passes = false;
      const float large = (own.spare + static_cast<float>(sqrt(square))) * kLargeShare;
      if (first == 0) points[row].large = is_finite(large) && !is_finite(own.large) ? large : -1;
    }
    return passes;
  }

  // Adds the finished sums to those of the earlier segments in the output, each as
  // `as_gradient(sum, point)`. There must be a barrier since finish().
  template <class AsGradient>
  HIPGRAD_DEVICE void write(const TileArgs& args, const Work& work, OwnPoint* points, bool is_first,
                            AsGradient as_gradient) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = opaque(row_of(slot)), first = opaque(Unit::column(0));
      if (row >= work.rows) continue;
      OwnPoint& own = points[row];
      if (first == 0) own.large = kInfinity<float>, own.spare = slots_[slot].spare;
      float* const target = args.gradients + work.result_of(args, row) * args.features + first;
      RowShare<kFeatures> earlier;
#pragma unroll
      for (int f = 0; f < kCoordinates; ++f)
        earlier[f] = !is_first && first + offset_of(f) < args.features ? target[offset_of(f)] : 0;
#pragma unroll
      for (int f = 0; f < kCoordinates; ++f) {
        const float sum = earlier[f] + as_gradient(slots_[slot].totals[f], own);
        if (first + offset_of(f) < args.features) target[offset_of(f)] = sum;
      }
    }
  }

 private:
  static constexpr int kCoordinates = kFeatures / Unit::kRowLanes;

  // A lane's sums for one own point.
  struct Slot {
    RowShare<kFeatures> totals;
    double squares;  // of each weight times its other point's size, which need float64's range
    float row_sum, spare;
  };

  Array<Slot, kSlots> slots_;
};

}  // namespace hipgrad::hip::kernel_sums
