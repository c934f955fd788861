// Cross-entropy and its gradient, as ops (see ops.h).
//
// With p the softmax, w the class weights, t the target, s the smoothing and C the classes, a row's
// loss is -(1 - s) w[t] log p[t] - (s / C) sum(w log p). The sum of exponentials leaves out the
// target's term. That avoids catastrophic cancellation for a confident prediction, where both the
// loss and p[t] - 1 are small.
#pragma once

#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {

template <class Real, bool kSmoothed>
struct LossSummary {
  Real max, sum;  // `sum` adds up exp(x - max), except at the target
  Real picked;    // x at the target, or 0 in a part of the row without the target
};

template <class Real>
struct LossSummary<Real, true> {
  Real max, sum, picked;
  // The sums of (s / C) * w * (max - x), and of w. The factor s / C is in each term, so that
  // classes masked with the most negative float do not overflow the sum.
  Real gap, mass;
};

template <class Input, bool kSmoothed>
struct LossBase : Types<Input, void, Input> {
  using Real = RealOf<Input>;
  // Only a float32 input needs exponentials below float32's normal range. For half types, Exp may
  // flush them to zero.
  using E = Exp<Input>;
  static constexpr bool kFused = true;
  static constexpr bool kLoss = true;
  static constexpr bool kRare = kSmoothed || sizeof(Real) == 8;
  static constexpr int kIgnored = -1, kOutOfRange = -2;

  struct Item {
    Real x;
    Place place;
    bool exists;
  };
  using Summary = LossSummary<Real, kSmoothed>;
  static_assert(sizeof(Summary) == loss_terms(kSmoothed) * sizeof(Real));

  Loss loss;
  int classes;
  Real sharp, smooth;  // 1 - s and s / C

  LossBase(const Loss& loss, int64_t classes)
      : loss(loss),
        classes(static_cast<int>(classes)),
        sharp(static_cast<Real>(1 - loss.smoothing)),
        smooth(static_cast<Real>(loss.smoothing / static_cast<double>(classes))) {}

  HIPGRAD_DEVICE int target_of(int64_t key) const { return position_of(loss.target[key]); }
  HIPGRAD_DEVICE int position_of(int64_t target) const {
    if (target == loss.ignore_index) return kIgnored;
    return static_cast<uint64_t>(target) < static_cast<uint64_t>(classes) ? static_cast<int>(target)
                                                                          : kOutOfRange;
  }

  // The class weight of a target, which must not be kIgnored.
  HIPGRAD_DEVICE Real weight_of(int target) const {
    if (target == kOutOfRange) {
      stop_program("hipgrad.cross_entropy: target must be a class of input, or ignore_index");
      return 0;
    }
    return class_weight(target);
  }
  HIPGRAD_DEVICE Real class_weight(int position) const {
    return loss.weight != nullptr ? static_cast<const Real*>(loss.weight)[position] : 1;
  }

  static HIPGRAD_DEVICE Item item(Real x, Real /*other*/, Place place) { return {x, place, true}; }
  static HIPGRAD_DEVICE Item padding() { return {-kInfinity<Real>, {}, false}; }
  static HIPGRAD_DEVICE Summary nothing() { return {-kInfinity<Real>}; }

  template <int kRows, class Each, class Across>
  HIPGRAD_DEVICE Array<Summary, kRows> summarize(Each each, Across across) const {
    Array<Summary, kRows> rows;
    Array<Real, kRows> shift;
#pragma unroll
    for (int n = 0; n < kRows; ++n) rows[n] = nothing();
    each([&](int n, Item item) { rows[n].max = fmax(rows[n].max, item.x); });
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      rows[n].max = across(rows[n].max, Max{});
      shift[n] = shift_for(rows[n].max);
    }
    const auto add_terms = [&]([[maybe_unused]] auto weighted) {
      each([&](int n, Item item) {
        const Real below = item.x - shift[n], term = E::of(below);
        rows[n].picked = item.place.is_target ? item.x : rows[n].picked;
        rows[n].sum = item.place.is_target ? rows[n].sum : rows[n].sum + term;
        if constexpr (kSmoothed) {
          const Real of_class = weighted ? class_weight(item.place.position) : 1;
          const Real weight = item.exists ? of_class : 0;
          rows[n].gap -= weight == 0 ? 0 : weight * smooth * below;
          rows[n].mass += weight;
        }
      });
    };
    const bool has_weights = kSmoothed && loss.weight != nullptr;
    has_weights ? add_terms(std::true_type{}) : add_terms(std::false_type{});
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const auto sums = across(Array<Real, 2>{rows[n].sum, rows[n].picked}, Plus{});
      rows[n].sum = sums[0] / E::kGain;
      rows[n].picked = sums[1];
      if constexpr (kSmoothed) {
        const auto more = across(Array<Real, 2>{rows[n].gap, rows[n].mass}, Plus{});
        rows[n].gap = more[0];
        rows[n].mass = more[1];
      }
    }
    return rows;
  }

  HIPGRAD_DEVICE Summary operator()(Summary a, Summary b) const {
    const bool a_is_low = a.max < b.max;
    const Real max = a_is_low ? b.max : a.max, shift = shift_for(max);
    const Real low_max = a_is_low ? a.max : b.max;
    const Real low_sum = a_is_low ? a.sum : b.sum, high_sum = a_is_low ? b.sum : a.sum;
    Summary both{max, high_sum + low_sum * Exp<Real>::of(low_max - shift), a.picked + b.picked};
    if constexpr (kSmoothed) {
      const Real low_mass = a_is_low ? a.mass : b.mass;
      both.gap = a.gap + b.gap + low_mass * smooth * (shift - shift_for(low_max));
      both.mass = a.mass + b.mass;
    }
    return both;
  }
};

template <class Input, bool kSmoothed>
struct LossForward : LossBase<Input, kSmoothed> {
  using Base = LossBase<Input, kSmoothed>;
  using Real = RealOf<Input>;
  using Summary = typename Base::Summary;
  using Factors = Summary;  // unused, because the forward has no result for each element
  using Base::Base;
  using Base::loss;
  static constexpr bool kWritesResult = false;

  // The epilogue, which one thread of each row calls. It stores the row's summary and loss if they
  // are wanted, and returns the row's loss and weight.
  HIPGRAD_DEVICE Array<Real, 2> finish(Summary row, Row id) const {
    const auto [key, target] = id;
    if (loss.saved != nullptr) static_cast<Summary*>(loss.saved)[key] = row;
    Real value = 0, weight = 0;
    if (target != Base::kIgnored) {
      const Real below = row.picked - row.max;
      const Real log_sum = log1p(row.sum + (Exp<Real>::of(below) - 1));
      weight = this->weight_of(target);
      value = weight * (log_sum - below);
      if constexpr (kSmoothed)
        value = this->sharp * value + row.gap + this->smooth * row.mass * log_sum;
    }
    if (loss.per_row) store_as(loss.value, loss.value_dtype, key, value);
    return {value, weight};
  }
};

template <class Input, bool kSmoothed>
struct LossBackward : LossBase<Input, kSmoothed> {
  using Base = LossBase<Input, kSmoothed>;
  using Real = RealOf<Input>;
  using E = typename Base::E;
  using Base::Base;
  using Base::loss;

  // Only a smoothed loss has the factor kFloor. It is multiplied by a class's weight, and
  // subtracted from that class's gradient.
  using Factors = Array<Real, kSmoothed ? 4 : 3>;
  static constexpr int kShift = 0, kScale = 1, kAtTarget = 2, kFloor = 3;

  HIPGRAD_DEVICE Factors factors(typename Base::Summary row, Row id) const {
    const auto [key, target] = id;
    Real grad = load_as<Real>(loss.value, loss.value_dtype, loss.per_row ? key : 0);
    if (loss.total != nullptr) grad = fast_divide(grad, *static_cast<const Real*>(loss.total));
    const bool ignored = target == Base::kIgnored;
    const Real sharp = ignored ? 0 : grad * this->sharp * this->weight_of(target);
    const Real own = Exp<Real>::of(row.picked - row.max);
    const Real inverse = fast_divide(Real{1}, row.sum + own);
    Factors factors{shift_for(row.max), sharp * inverse / E::kGain, -sharp * (row.sum * inverse)};
    if constexpr (kSmoothed) {
      factors[kFloor] = grad * this->smooth;
      const Real spread = factors[kFloor] * row.mass * inverse;
      factors[kScale] += spread / E::kGain;
      factors[kAtTarget] += spread * own;
    }
#pragma unroll
    for (Real& factor : factors.item) factor = ignored ? 0 : factor;
    return factors;
  }

  HIPGRAD_DEVICE Real apply(Factors row, typename Base::Item item) const {
    // fmin() keeps the term finite whatever an ignored row holds, so that the row's scale of 0
    // gives 0. It changes nothing in other rows: no logit is above the shift, and a NaN logit has
    // already made the scale NaN.
    const Real elsewhere = E::of(fmin(item.x - row[kShift], Real{0})) * row[kScale];
    Real value = item.place.is_target ? row[kAtTarget] : elsewhere;
    if constexpr (kSmoothed) value -= row[kFloor] * this->class_weight(item.place.position);
    return value;
  }
};

}  // namespace hipgrad::hip::softmax
