// Host code that calls a generic function with the op that a problem needs.
#pragma once

#include "hip/common/constants.h"
#include "hip/softmax/loss_ops.h"
#include "hip/softmax/masked_ops.h"

namespace hipgrad::hip::softmax {

template <class X, class F>
void with_loss_op(const Problem& problem, F&& f) {
  const int64_t classes = problem.reduced[0].size;
  with_flag(problem.loss->smoothing != 0, [&](auto smoothed) {
    problem.backward ? f(LossBackward<X, smoothed>(*problem.loss, classes))
                     : f(LossForward<X, smoothed>(*problem.loss, classes));
  });
}

template <class F>
void with_masked_backward_op(const Problem& problem, F&& f) {
  with_element(problem.input_dtype, [&]<class Y>(Tag<Y>) {
    with_element(problem.result_dtype, [&]<class X>(Tag<X>) {
      using Real = RealOf<X>;
      if constexpr (std::is_same_v<X, Y> || std::is_same_v<Y, Real> || std::is_same_v<X, RealOf<Y>>)
        f(MaskedBackward<Y, X>{{{}, static_cast<Real>(problem.alpha), 1}});
    });
  });
}

template <class X, class Y, class F>
void with_masked_op(const Problem& problem, F&& f) {
  using Real = RealOf<X>;
  const auto masked = [&]<class Mask>(Tag<Mask>) {
    f(Masked<X, Mask, Y>{{{}, 1, false}, static_cast<Real>(problem.scale)});
  };
  switch (problem.other_type) {
    case OtherType::kNone:
      return masked(Tag<void>{});
    case OtherType::kBool:
      return masked(Tag<uint8_t>{});
    case OtherType::kLikeInput:
      return masked(Tag<X>{});
    case OtherType::kReal:
      return masked(Tag<Real>{});
  }
}

template <class F>
void with_op(const Problem& problem, F&& f) {
  if (problem.masked && problem.backward) return with_masked_backward_op(problem, f);
  // X is the type of x, and Y that of its softmax.
  with_element(problem.backward ? problem.result_dtype : problem.input_dtype, [&]<class X>(Tag<X>) {
    if (problem.loss) return with_loss_op<X>(problem, f);
    with_flag(problem.input_dtype == problem.result_dtype, [&](auto same) {
      using Real = RealOf<X>;
      using Y = std::conditional_t<decltype(same)::value, X, Real>;
      if (problem.masked) return with_masked_op<X, Y>(problem, f);
      with_flag(problem.log, [&](auto log) {
        const auto alpha = static_cast<Real>(problem.alpha);
        if (!problem.backward) return f(Forward<X, Y, log>{{}, alpha, problem.fast});
        f(Backward<Y, X, log>{{}, alpha, static_cast<Real>(problem.unscale)});
      });
    });
  });
}

}  // namespace hipgrad::hip::softmax
