// Cross-entropy's private operators, and the checked form of their arguments. The input is (N, C,
// ...) and the target holds class indices.
//
//   _cross_entropy           [loss, total, saved]. `widen` gives a float32 loss for a half input.
//                            `total` is the sum of the rows' weights, and is empty unless the loss
//                            is a mean. `saved` has each row's summary, and is empty unless `save`.
//   _cross_entropy_backward  the input's gradient, from a scalar `grad` or a `grad` for each row.
//                            It divides by `total` if that is given, and recomputes the summaries
//                            if `saved` is not.
#pragma once

#include <ATen/core/Reduction.h>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::softmax {

inline constexpr Checks kLossChecks("cross_entropy");

using LossOp = Tensors(const at::Tensor& input, const at::Tensor& target,
                       const OptionalTensor& weight, int64_t reduction, int64_t ignore_index,
                       double smoothing, bool widen, bool save);
using LossBackwardOp = at::Tensor(const at::Tensor& grad, const at::Tensor& input,
                                  const at::Tensor& target, const OptionalTensor& weight,
                                  const OptionalTensor& total, const OptionalTensor& saved,
                                  int64_t ignore_index, double smoothing);

inline const auto& loss_op() {
  static const auto op = find_op<LossOp>("hipgrad::_cross_entropy");
  return op;
}

inline const auto& loss_backward_op() {
  static const auto op = find_op<LossBackwardOp>("hipgrad::_cross_entropy_backward");
  return op;
}

// The checked arguments of one forward or backward call that has at least one row. All tensors but
// `input` and `result` are contiguous.
struct LossCall {
  at::Tensor input, target, weight;  // int64 targets, and weights in the arithmetic type
  int64_t ignore_index;
  double smoothing;
  at::Tensor value;  // the loss, or its gradient in the backward
  at::Tensor total, saved;
  at::Tensor result;  // the input's gradient; undefined in the forward
};

// Registers the two operators for `key`. They pass a LossCall to `solve`. If `solve` is null, they
// only check their arguments and allocate their results.
void register_loss_entry(torch::Library& library, c10::DispatchKey key,
                         void (*solve)(const LossCall&));

// The loss that replaces torch's while enable() is in force. Like ATen's loss, it saves the
// log-probabilities for the backward, so the caller may still modify the logits in place.
at::Tensor loss_of_log_softmax(const at::Tensor& input, const at::Tensor& target,
                               const OptionalTensor& weight, int64_t reduction,
                               int64_t ignore_index, double smoothing, bool widen);

// The class weight of each row's target, in the type `real`. An ignored row has weight 0.
at::Tensor row_weights(const at::Tensor& target, const at::Tensor& weight,
                       const c10::SymInt& classes, int64_t ignore_index, at::ScalarType real);

// As in torch, a mean without weight is 0 / 0, whatever the smoothing adds to the sum.
inline at::Tensor weighted_mean(const at::Tensor& sum, const at::Tensor& weight) {
  return sum.masked_fill(weight == 0, 0) / weight;
}

// `weight` in a shape that broadcasts along the classes of `input`.
at::Tensor along_classes(const at::Tensor& weight, const at::Tensor& input);

}  // namespace hipgrad::softmax
