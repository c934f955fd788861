// The arithmetic of both directions, for any strategy. An op has:
//
//   summarize<N>(each, across)  the summaries of N rows. each(f) calls f(n, item) for this thread's
//                               items, and across(value, combine) reduces over the row's lanes
//   operator()(a, b)            the summary of two parts of a row; nothing() is that of no items
//   factors(summary)            what apply() needs, computed once a row
//   apply(factors, item)        an element of the result; padding() is an item without effect
//
// Where kScalesTerms, the results are the terms of the sum times factors.scale, and f returns
// those.
#pragma once

#include <numbers>

#include "hip/common/constants.h"
#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {

template <class InputType, class ResultType, int kInputCount>
struct Types {
  using Input = InputType;
  using Result = ResultType;
  using Real = RealOf<Input>;
  using Item = Array<Real, kInputCount>;
  static constexpr int kInputs = kInputCount;
  static constexpr int kWidth = std::min(kVectorWidth<Input>, kVectorWidth<Result>);
};

// exp(x) * kGain. For a half result the gain lifts every value that it can hold above float32's
// subnormals, which the short form of the instruction flushes.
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

template <class Input, class Result, bool kLog>
struct Forward : Types<Input, Result, 1> {
  using Real = RealOf<Input>;
  using Item = Array<Real, 1>;
  using E = Exp<Result>;

  // `sum` adds up exp(x - max). For the logarithm it leaves out the maximum's own 1, which would
  // round away all of a dominant element's result.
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

  static HIPGRAD_DEVICE Item padding() { return {-kInfinity<Real>}; }
  static HIPGRAD_DEVICE Summary nothing() { return {-kInfinity<Real>, -kLeftOut}; }

  // A part of a row that is all -inf must sum to 0, not to NaN.
  static HIPGRAD_DEVICE Real shift_for(Real max) { return max == -kInfinity<Real> ? 0 : max; }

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

  HIPGRAD_DEVICE Factors factors(Summary row) const {
    return {shift_for(row.max),
            kLog ? -alpha * log1p(row.sum) : fast_divide(alpha / E::kGain, row.sum)};
  }

  HIPGRAD_DEVICE Real apply(Factors row, Item x) const {
    return kLog ? fma(alpha, x[0] - row.shift, row.scale) : E::of(x[0] - row.shift) * row.scale;
  }
};

template <class Input, class Result, bool kLog>
struct Backward : Types<Input, Result, 2> {
  using Real = RealOf<Input>;
  using Item = Array<Real, 2>;
  using Summary = Real;  // the sum of the gradient, weighted by the saved result unless kLog
  using Factors = Real;
  using E = Exp<Result>;
  static constexpr bool kScalesTerms = false;

  Real alpha, unscale;

  static HIPGRAD_DEVICE Item padding() { return {}; }
  static HIPGRAD_DEVICE Summary nothing() { return 0; }

  template <int kRows, class Each, class Across>
  HIPGRAD_DEVICE Array<Summary, kRows> summarize(Each each, Across across) const {
    // A single row's terms go to two sums in turn. Fewer of them are then rounded against a
    // dominant term, whose gradient is a small difference.
    Array<Summary, kRows> sum{}, other{};
    each([&](int n, Item x) {
      const Real added = kLog ? sum[n] + x[kGrad] : fma(x[kGrad], x[kInput], sum[n]);
      sum[n] = kRows == 1 ? other[n] : added;
      if (kRows == 1) other[n] = added;
    });
#pragma unroll
    for (int n = 0; n < kRows; ++n)
      sum[n] = across(kRows == 1 ? sum[n] + other[n] : sum[n], Plus{});
    return sum;
  }

  HIPGRAD_DEVICE Summary operator()(Summary a, Summary b) const { return a + b; }

  HIPGRAD_DEVICE Factors factors(Summary sum) const {
    return kLog ? sum / E::kGain : sum * unscale;
  }

  HIPGRAD_DEVICE Real apply(Factors sum, Item x) const {
    return kLog ? alpha * (x[kGrad] - E::of(x[kInput] * unscale) * sum)
                : alpha * unscale * x[kInput] * (x[kGrad] - sum);
  }
};

template <class F>
void with_op(const Problem& problem, F&& f) {
  // X is the type of x, and Y that of its softmax.
  with_element(problem.backward ? problem.result_dtype : problem.input_dtype, [&]<class X>(Tag<X>) {
    with_flag(problem.input_dtype == problem.result_dtype, [&](auto same) {
      with_flag(problem.log, [&](auto log) {
        using Real = RealOf<X>;
        using Y = std::conditional_t<decltype(same)::value, X, Real>;
        const auto alpha = static_cast<Real>(problem.alpha);
        if (!problem.backward) return f(Forward<X, Y, log>{{}, alpha, problem.fast});
        f(Backward<Y, X, log>{{}, alpha, static_cast<Real>(problem.unscale)});
      });
    });
  });
}

// What every kernel takes.
template <class Op>
struct Args {
  using Real = typename Op::Real;
  using Result = typename Op::Result;
  using Summary = typename Op::Summary;

  Op op;
  Real beta;
  Phase phase;
  uint32_t parts, last_block;
  int64_t rows, length;
  const typename Op::Input* input[Op::kInputs];
  Result* result;
  Summary* summaries;

  Args(const Op& op, const Problem& problem, const Plan& plan, Pass pass, int64_t blocks)
      : op(op),
        beta(static_cast<Real>(problem.beta)),
        phase(pass.phase),
        parts(static_cast<uint32_t>(plan.parts)),
        last_block(static_cast<uint32_t>(blocks - 1)),
        rows(plan.rows),
        length(count_of(problem.reduced)),
        result(static_cast<Result*>(const_cast<void*>(problem.data[kResult]))),
        summaries(static_cast<Summary*>(pass.summaries)) {
    for (int i = 0; i < Op::kInputs; ++i) {
      input[i] = static_cast<const typename Op::Input*>(problem.data[i]);
    }
  }

  // The second read starts where the first one ended, and so finds that data in the cache.
  HIPGRAD_DEVICE uint32_t number_of(Block block) const {
    return phase == Phase::kApply ? last_block - block.index : block.index;
  }

  HIPGRAD_DEVICE Summary& summary(int64_t row, uint32_t part = 0) const {
    return summaries[row * parts + part];
  }

  template <int kSize>
  HIPGRAD_DEVICE void blend(Result* target, typename Vector<Result, kSize>::Values values) const {
    if (beta != 0) {
      const auto old = Vector<Result, kSize>::load(target);
#pragma unroll
      for (int e = 0; e < kSize; ++e) values[e] += beta * old[e];
    }
    Vector<Result, kSize>::of(values).store(target);
  }
};

// A lane's items of a row that one wave holds whole. It saves computing the exponentials twice.
template <class Op, int kCount>
struct HeldRow {
  using Real = typename Op::Real;

  typename Op::Item items[kCount];
  Real terms[kCount];

  HIPGRAD_DEVICE typename Op::Summary summarize(const Op& op, int lanes) {
    const auto each = [&](auto take) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if constexpr (std::is_void_v<decltype(take(0, items[k]))>) {
          take(0, items[k]);
        } else {
          terms[k] = take(0, items[k]);
        }
      }
    };
    const auto across = [&](auto x, auto combine) { return reduce_lanes(x, lanes, combine); };
    return op.template summarize<1>(each, across)[0];
  }

  // After summarize().
  HIPGRAD_DEVICE Real result(const Op& op, typename Op::Factors factors, int k) const {
    if constexpr (Op::kScalesTerms) {
      return terms[k] * factors.scale;
    } else {
      return op.apply(factors, items[k]);
    }
  }
};

// Element `e` of one vector to each input.
template <class Op, class Vectors>
HIPGRAD_DEVICE typename Op::Item item_of(const Vectors& vectors, int e) {
  typename Op::Item item;
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) item[i] = vectors[i][e];
  return item;
}

}  // namespace hipgrad::hip::softmax
