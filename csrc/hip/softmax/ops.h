// The arithmetic of softmax and its gradient, as "ops" that any strategy can run. An op has:
//
//   item(x, other, place)       the hook on loads. It turns one element of each input into an
//                               "item", which is what the other functions work on
//   summarize<N>(each, across)  the summaries of N rows. each(f) calls f(n, item) for this thread's
//                               items, and across(value, combine) reduces over the row's lanes
//   operator()(a, b)            joins the summaries of two parts of a row
//   nothing()                   the summary of no items
//   factors(summary, row)       the values that apply() needs, computed once per row
//   apply(factors, item)        an element of the result
//   padding()                   an item that leaves the summary unchanged
//
// If kScalesTerms is set, each result is a term of the row's sum times factors.scale, and f returns
// that term so that a kernel can reuse it. masked_ops.h and loss_ops.h have the fused ops.
#pragma once

#include <numbers>

#include "hip/common/element.h"
#include "hip/common/reduce.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {

// Where an element is in its row. Only a loss looks at it.
struct Place {
  int position;
  bool is_target;
};

// A row's key (see kKey), and the position of its target class. Only a loss looks at it.
struct Row {
  int64_t key;
  int target;
};

// An op's element types, and the defaults of its hooks. OtherElement is void for a single input.
template <class InputElement, class OtherElement, class ResultElement>
struct Types {
  static constexpr int kInputs = std::is_void_v<OtherElement> ? 1 : 2;
  using Input = InputElement;
  using Other = std::conditional_t<kInputs == 1, Input, OtherElement>;
  using Result = ResultElement;
  using Real = RealOf<Input>;
  static constexpr int kWidth =
      std::min({kVectorWidth<Input>, kVectorWidth<Other>, kVectorWidth<Result>});

  static constexpr bool kFused = false;  // whether item() does more than pass on loaded values
  static constexpr bool kMayBeCausal = false;
  static constexpr bool kLoss = false;
  static constexpr bool kWritesResult = true;
  static constexpr bool kScalesTerms = false;
  static constexpr bool kRare = false;  // see is_rare()

  // The position of the target class in a row. Only a loss has one.
  static HIPGRAD_DEVICE int target_of(int64_t /*key*/) { return -1; }
};

// The value to subtract before exp(). It is the maximum, except that a part of a row that is all
// -inf must sum to 0, and not to NaN.
template <class Real>
HIPGRAD_DEVICE Real shift_for(Real max) {
  return max == -kInfinity<Real> ? 0 : max;
}

// Computes exp(x) * kGain. The fastest form of the exp2 instruction flushes float32's subnormals to
// zero. For a half-precision result, the gain lifts every value that the result type can represent
// above that range, so the fastest form is safe.
template <class Result>
struct Exp {
  static constexpr int kLift = sizeof(Result) == 2 ? 12 : 0;
  static constexpr float kGain = 1 << kLift;

  static HIPGRAD_DEVICE double of(double x) { return exp(x); }
  static HIPGRAD_DEVICE float of(float x) {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    return kLift > 0 ? flushing_exp2(fma(x, kLog2E, float{kLift})) : fast_exp2(x * kLog2E);
  }
};

template <class Input, class Result, bool kLog, class Other = void>
struct Forward : Types<Input, Other, Result> {
  using Real = RealOf<Input>;
  using Item = Array<Real, 1>;
  using E = Exp<Result>;

  // `sum` adds up exp(x - max). For log-softmax it leaves out the 1 that the maximum contributes.
  // Adding that 1 would round away the small terms, which are all of a dominant element's result.
  struct Summary {
    Real max, sum;
  };
  struct Factors {
    Real shift, scale;
  };
  static constexpr Real kLeftOut = kLog ? 1 : 0;
  static constexpr bool kScalesTerms = !kLog;

  Real alpha;
  bool fast;

  static HIPGRAD_DEVICE Item item(Real x, Real /*other*/, Place /*place*/) { return {x}; }
  static HIPGRAD_DEVICE Item padding() { return {-kInfinity<Real>}; }
  static HIPGRAD_DEVICE Summary nothing() { return {-kInfinity<Real>, -kLeftOut}; }

  template <int kRows, class Each, class Across>
  HIPGRAD_DEVICE Array<Summary, kRows> summarize(Each each, Across across) const {
    Array<Real, kRows> max{}, shift{}, sum{}, maxima{};
    if (kLog || !fast) {
#pragma unroll
      for (int n = 0; n < kRows; ++n) max[n] = -kInfinity<Real>;
      each([&](int n, Item x) { max[n] = fmax(max[n], x[0]); });
#pragma unroll
      for (int n = 0; n < kRows; ++n) max[n] = across(max[n], Max{});
    }
#pragma unroll
    for (int n = 0; n < kRows; ++n) shift[n] = shift_for(max[n]);
    each([&](int n, Item x) {
      const Real below = x[0] - shift[n];
      const Real term = E::of(below);
      const bool is_max = kLog && below == 0;
      sum[n] += is_max ? 0 : term;
      if (is_max) maxima[n] += 1;
      return term;
    });
    Array<Summary, kRows> summaries;
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      summaries[n] = {max[n], across(sum[n], Plus{}) / E::kGain};
      if (kLog) summaries[n].sum += across(maxima[n], Plus{}) - 1;
    }
    return summaries;
  }

  HIPGRAD_DEVICE Summary operator()(Summary a, Summary b) const {
    const Summary high = a.max < b.max ? b : a, low = a.max < b.max ? a : b;
    const Real weight = Exp<Real>::of(low.max - shift_for(high.max));
    return {high.max, high.sum + (kLeftOut + low.sum) * weight};
  }

  HIPGRAD_DEVICE Factors factors(Summary row, Row /*id*/) const {
    return {shift_for(row.max),
            kLog ? -alpha * log1p(row.sum) : fast_divide(alpha / E::kGain, row.sum)};
  }

  HIPGRAD_DEVICE Real apply(Factors row, Item x) const {
    return kLog ? fma(alpha, x[0] - row.shift, row.scale) : E::of(x[0] - row.shift) * row.scale;
  }
};

template <class Input, class Result, bool kLog>
struct Backward : Types<Input, Input, Result> {
  using Real = RealOf<Input>;
  using Item = Array<Real, 2>;
  using Summary = Real;  // the sum of the gradient, weighted by the saved result unless kLog
  using Factors = Real;
  using E = Exp<Result>;

  Real alpha, unscale;

  static HIPGRAD_DEVICE Item item(Real y, Real grad, Place /*place*/) { return {y, grad}; }
  static HIPGRAD_DEVICE Item padding() { return {}; }
  static HIPGRAD_DEVICE Summary nothing() { return 0; }

  template <int kRows, class Each, class Across>
  HIPGRAD_DEVICE Array<Summary, kRows> summarize(Each each, Across across) const {
    // With a single row, the terms alternate between two accumulators, so fewer of them are rounded
    // against a dominant term. That matters because the dominant element's gradient is a difference
    // of nearly equal numbers.
    Array<Summary, kRows> sum{}, other{};
    each([&](int n, Item x) {
      const Real added = kLog ? sum[n] + x[kOther] : fma(x[kOther], x[kInput], sum[n]);
      sum[n] = kRows == 1 ? other[n] : added;
      if (kRows == 1) other[n] = added;
    });
#pragma unroll
    for (int n = 0; n < kRows; ++n)
      sum[n] = across(kRows == 1 ? sum[n] + other[n] : sum[n], Plus{});
    return sum;
  }

  HIPGRAD_DEVICE Summary operator()(Summary a, Summary b) const { return a + b; }

  HIPGRAD_DEVICE Factors factors(Summary sum, Row /*id*/) const {
    return kLog ? sum / E::kGain : sum * unscale;
  }

  HIPGRAD_DEVICE Real apply(Factors sum, Item x) const {
    return kLog ? alpha * (x[kOther] - E::of(x[kInput] * unscale) * sum)
                : alpha * unscale * x[kInput] * (x[kOther] - sum);
  }
};

}  // namespace hipgrad::hip::softmax
