// Cross-entropy's private operators, and the checked form of their arguments. The input is (N, C,
// ...) and the target holds class indices.
//
//   _cross_entropy           [loss, total, saved]. `widen` gives a float32 loss of a half input.
//                            `total` is the sum of the rows' weights if the loss is a mean, and
//                            `saved` has each row's summary if `save`. Otherwise they are empty.
//   _cross_entropy_backward  the input's gradient, from one `grad` or one for each row. It divides
//                            by `total`, and without `saved` it computes the summaries again.
#pragma once

#include <ATen/core/Reduction.h>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::softmax {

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

// One checked call that has rows, in either direction. All but `input` and `result` are contiguous.
struct LossCall {
  at::Tensor input, target, weight;  // int64 targets, and weights in the arithmetic type
  int64_t ignore_index;
  double smoothing;
  at::Tensor value;  // the loss, or backward its gradient
  at::Tensor total, saved;
  at::Tensor result;  // undefined forward
};

// Registers the two operators around `solve`. Without it, they only check and make results.
void register_loss_entry(torch::Library& library, c10::DispatchKey key,
                         void (*solve)(const LossCall&));

// The loss as enable() gives it. Like ATen's, it saves the log-probabilities, so the caller may
// still change the logits.
at::Tensor loss_of_log_softmax(const at::Tensor& input, const at::Tensor& target,
                               const OptionalTensor& weight, int64_t reduction,
                               int64_t ignore_index, double smoothing, bool widen);

// Each row's weight in the type `real`. It is 0 if the row is ignored.
at::Tensor row_weights(const at::Tensor& target, const at::Tensor& weight,
                       const c10::SymInt& classes, int64_t ignore_index, at::ScalarType real);

// `weight` in a shape that broadcasts along the classes of `input`.
at::Tensor along_classes(const at::Tensor& weight, const at::Tensor& input);

}  // namespace hipgrad::softmax
