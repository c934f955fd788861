// Turns a tile's squared distances into the terms of its rows' sums, and into the pairs' weights in
// the gradient. In every pass, an exponent gets its column's level first and then its row's, so all
// passes round it alike.
#pragma once

#include "hip/kernel_sums/tile_work.h"

namespace hipgrad::hip::kernel_sums {

// With kGradient, the pass is kRowGradient or kColumnGradient.
template <bool kGradient>
class TileWeights {
 public:
  HIPGRAD_DEVICE explicit TileWeights(const Evaluator<float>& evaluate) : evaluate_(evaluate) {
    const float scale = evaluate.scale;
    const bool is_plain = evaluate.profile == kGaussianProfile && scale > 1e-15F && scale < 1e15F;
    rate_ = is_plain ? scale * scale * (-kLog4e<float> / 2) : 0;
  }

  // Turns a sum of weighted differences into a gradient. The square of the scale may be out of
  // range, so the scale is applied twice.
  HIPGRAD_DEVICE float as_gradient(float sum, const OwnPoint& own) const {
    return sum * ((is_plain() ? -1 : 2) * evaluate_.scale * own.value) * evaluate_.scale;
  }

  HIPGRAD_DEVICE void restart() {
    sums_ = {};
#pragma unroll
    for (float& shift : shifts_.item) shift = kNoShift<float>;
  }

  // Only the first `depth` columns count, and row r leaves out column r + self.
  HIPGRAD_DEVICE Pairs add(Pass pass, const OwnPoint* own, const TileTerms& terms, int depth,
                           int self, Pairs& squares) {
    const auto counts = [&, first = opaque(Unit::column(0))](int slot, int n) {
      const int left_out = row_of(slot) + self - first;
      return offset_of(n) < depth - first && offset_of(n) != left_out;
    };
    Array<float, kSlots> levels;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) levels[slot] = own[row_of(slot)].level;
    Pairs weights;
    if (!is_plain()) {
      with_profile(evaluate_.profile, [&]<class Profile>(Profile) {
        add_general<Profile>(pass, levels, terms, counts, squares, weights);
      });
      return weights;
    }
    if (depth < kTileColumns || (self > -kTileRows && self < kTileColumns)) {
      for_each_pair([&](int slot, int n) {
        if (!counts(slot, n)) squares[slot][n] = kInfinity<float>;
      });
    }
    if (pass == Pass::kColumnGradient) {
      add_plain<Pass::kColumnGradient>(levels, terms, squares, weights);
    } else if (kGradient || pass == Pass::kProduct) {
      add_plain<Pass::kProduct>(levels, terms, squares, weights);
    } else if (pass == Pass::kStretch) {
      add_plain<Pass::kStretch>(levels, terms, squares, weights);
    } else {
      add_plain_online(terms, squares);
    }
    return weights;
  }

  // Adds a segment's sums to those of the earlier segments in the outputs.
  HIPGRAD_DEVICE void write(const TileArgs& args, const Work& work, const OwnPoint* own,
                            bool is_first) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = opaque(row_of(slot));
      const int64_t point = work.result_of(args, row);
      const bool writes = row < work.rows && Unit::column(0) == 0;
      if (!kGradient && args.pass == Pass::kOnline) {
        const float earlier = writes && !is_first ? args.shifts[point] : kNoShift<float>;
        const float shift = -reduce_row(-fmin(shifts_[slot], earlier), Max{});
        const float sum = reduce_row(sums_[slot] * power_of_four(shift - shifts_[slot]), Plus{});
        if (!writes) continue;
        args.sums[point] =
            is_first ? sum : fma(args.sums[point], power_of_four(shift - earlier), sum);
        args.shifts[point] = shift;
        continue;
      }
      const bool stretches = !kGradient && args.pass == Pass::kStretch;
      const float sum = reduce_row(sums_[slot], Plus{});
      float* const target = stretches ? args.gradients : args.sums;
      if (writes && target != nullptr)
        target[point] =
            (is_first ? 0 : target[point]) + (stretches ? as_gradient(sum, own[row]) : sum);
    }
  }

 private:
  using Levels = Array<float, kSlots>;

  // The plain kernel function is the Gaussian, if its squared scale is in range. Its weights lack
  // the slope of -1/2, and a pair that does not count gets an infinite squared distance.
  HIPGRAD_DEVICE bool is_plain() const { return rate_ != 0; }

  template <Pass kPass>
  HIPGRAD_DEVICE void add_plain(const Levels& levels, const TileTerms& terms, const Pairs& squares,
                                Pairs& weights) {
    constexpr bool kIsColumn = kPass == Pass::kColumnGradient;
    Array<float, kSlots> sums{};
    for_each_pair([&](int slot, int n) {
      const float own = levels[slot], other = term_at(terms, TileTerms::kLevel, n);
      const float square = squares[slot][n];
      const float weight = weights[slot][n] =
          power_of_four(fma(square, rate_, kIsColumn ? own : other) + (kIsColumn ? other : own)) *
          term_at(terms, TileTerms::kValue, n);
      sums[slot] += kPass == Pass::kStretch ? weight * fmin(square, kLargest<float>) : weight;
    });
    sums_ = Plus{}(sums_, sums);
  }

  HIPGRAD_DEVICE void add_plain_online(const TileTerms& terms, const Pairs& squares) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      RowShare<kTileColumns> exponents;
#pragma unroll
      for (int n = 0; n < kRowPairs; ++n)
        exponents[n] = fma(squares[slot][n], rate_, term_at(terms, TileTerms::kLevel, n));
      add_powers(shifts_[slot], sums_[slot], exponents);
    }
  }

  // A general kernel function has three terms for each pair, so it takes a few pairs at a time.
  template <class Profile, class Counts>
  HIPGRAD_DEVICE void add_general(Pass pass, const Levels& own, const TileTerms& terms,
                                  Counts counts, const Pairs& squares, Pairs& weights) {
    constexpr int kCount = kTermsVector;
    const bool is_column = pass == Pass::kColumnGradient;
    const bool stretches = !kGradient && pass == Pass::kStretch;
#pragma unroll
    for (int first = 0; first < kRowPairs; first += kCount) {
      const auto levels = terms_from(terms, TileTerms::kLevel, first);
      const auto values = terms_from(terms, TileTerms::kValue, first);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        limit_scheduling();
        Array<bool, kCount> counted;
        Array<Terms<float>, kCount> found;
#pragma unroll
        for (int e = 0; e < kCount; ++e) {
          counted[e] = counts(slot, first + e);
          found[e] = evaluate_.template at<Profile>(squares[slot][first + e]);
        }
        if (!kGradient && pass == Pass::kOnline) {
          add_biased<false>(shifts_[slot], sums_[slot], found, levels, counted);
          continue;
        }
        float sum = 0;
#pragma unroll
        for (int e = 0; e < kCount; ++e) {
          const float exponent =
              fma(found[e].exponent, kLog4e<float>, is_column ? own[slot] : levels[e]);
          const float power =
              shifted_power(exponent, is_column ? levels[e] : own[slot]) * values[e];
          // A pair whose weight is 0 must add 0, even if its squared distance overflows.
          const float square = fmin(squares[slot][first + e], kLargest<float>);
          if (counted[e])
            sum = fma(stretches ? found[e].slope * square : found[e].factor, power, sum);
          weights[slot][first + e] = counted[e] ? found[e].slope * power : 0;
        }
        sums_[slot] += sum;
      }
    }
  }

  Evaluator<float> evaluate_;
  float rate_;  // the plain exponent over the squared distance, or 0
  Array<float, kSlots> sums_, shifts_;
};

}  // namespace hipgrad::hip::kernel_sums
