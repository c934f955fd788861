// cross_entropy's derivatives and batching rules. Only the gradient has a kernel. Forward mode and
// second derivatives are composed from the gradient and from softmax, in the arithmetic type.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/nll_loss_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "common/batching.h"
#include "common/function.h"
#include "softmax/jacobian.h"
#include "softmax/loss.h"

namespace hipgrad::softmax {
namespace {

using at::ScalarType;
using at::Tensor;
using at::TensorList;

// For a row shorter than this, recomputing the summary costs less than saving and loading it.
constexpr int64_t kShortestSavedRowBytes = 128;

// The order of the input tensors of LossForward and LossBackward. LossForward has no kGrad.
enum Slot : uint8_t { kInput, kTarget, kWeight, kTotal, kSaved, kGrad };

struct Loss {
  int64_t ignore_index;
  double smoothing;

  auto settings() { return std::tie(ignore_index, smoothing); }
  static Tensors saved(TensorList inputs, TensorList /*results*/) { return inputs.vec(); }

  Tensor gradient(const Tensor& grad, TensorList of) const {
    return loss_backward_op().call(grad, of[kInput], of[kTarget], if_defined(of[kWeight]),
                                   if_defined(of[kTotal]), if_defined(of[kSaved]), ignore_index,
                                   smoothing);
  }

  // `x` with zeros in the ignored rows. `x` has the shape of the input or of the target.
  Tensor counted(const Tensor& x, TensorList of) const {
    const Tensor ignored = of[kTarget].to(at::kLong) == ignore_index;
    return at::where(x.dim() > ignored.dim() ? ignored.unsqueeze(1) : ignored, 0, x);
  }

  // The directional derivative of the loss along `direction`, in the dtype of `like`. It has a
  // value for each row, or is summed over the rows if `like` is a scalar.
  Tensor slope(const Tensor& direction, TensorList of, const Tensor& like) const {
    Tensors wide = of.vec();
    wide[kInput] = Jacobian::widened(of[kInput]);
    const Tensor terms =
        gradient(at::ones({}, wide[kInput].options()), wide) * counted(direction, of);
    return (like.dim() == 0 ? terms.sum() : terms.sum(1)).to(like.scalar_type());
  }

  // The Hessian times `direction`. The Hessian is the softmax's Jacobian times a factor for each
  // row.
  Tensor curvature(const Tensor& direction, TensorList of) const {
    const Tensor& input = of[kInput];
    const ScalarType real = real_type(input.scalar_type());
    Tensor factor = row_weights(of[kTarget], of[kWeight], input.sym_size(1), ignore_index, real);
    if (smoothing != 0) {
      factor = factor * (1 - smoothing);
      factor = of[kWeight].defined() ? factor + of[kWeight].to(real).mean() * smoothing
                                     : factor + smoothing;
    }
    // A mean without weight is 0 / 0, whatever the smoothing adds.
    if (of[kTotal].defined()) factor = at::where(of[kTotal] == 0, 0, factor) / of[kTotal];
    factor = (counted(factor, of) * counted(of[kGrad], of)).unsqueeze(1);
    const Jacobian jacobian{{1}, /*log=*/false, real, 1, 1};
    return counted(
        jacobian.jacobian_vector(counted(direction, of),
                                 softmax::softmax(counted(input, of), 1, real, "accurate", 1)) *
            factor,
        of);
  }
};

struct LossForward : Loss {
  Tensors backward(TensorList saved, TensorList grads, Needs /*needs*/) const {
    return {gradient(grads[0], saved)};
  }

  Tensors jvp(TensorList inputs, TensorList results, TensorList tangents) const {
    return {slope(tangents[kInput], inputs, results[0])};
  }
};

// The logits and their log-softmax give the same loss and the same gradient, so this rule saves the
// log-softmax in place of the logits.
struct LossOfLogSoftmax : LossForward {
  Tensor log_softmax;

  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    Tensors all = inputs.vec();
    all[kInput] = log_softmax;
    return all;
  }
};

struct LossBackward : Loss {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    Tensors found(kGrad + 1);
    if (needs[kInput]) found[kInput] = curvature(grads[0], saved).to(saved[kInput].scalar_type());
    if (needs[kGrad]) found[kGrad] = slope(grads[0], saved, saved[kGrad]);
    return found;
  }

  Tensors jvp(TensorList inputs, TensorList results, TensorList tangents) const {
    Tensor total;
    if (tangents[kGrad].defined()) total = gradient(tangents[kGrad], inputs);
    if (tangents[kInput].defined()) total = sum_of(total, curvature(tangents[kInput], inputs));
    return {total.to(results[0].scalar_type())};
  }
};

bool saves_summaries(const Tensor& input) {
  if (!needs_grad(input) || input.dim() < 2) return false;
  const int64_t classes = input.sym_size(1).maybe_as_int().value_or(kShortestSavedRowBytes);
  return classes * input.element_size() >= kShortestSavedRowBytes;
}

Tensors loss_forward(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                     int64_t reduction, int64_t ignore_index, double smoothing, bool widen,
                     bool save) {
  refuse_gradient(kLossChecks, "weight", weight);
  save |= saves_summaries(input);
  Tensors results = call_below_autograd(loss_op(), input, target, weight, reduction, ignore_index,
                                        smoothing, widen, save);
  // Under vmap, the batching rule returns no summaries even if `save` is set.
  const Tensor saved = results[2].dim() == 2 ? results[2] : Tensor();
  const Tensor total = reduction == at::Reduction::Mean ? results[1] : Tensor();
  differentiate(LossForward{{ignore_index, smoothing}},
                {input, target, weight.value_or(Tensor()), total, saved}, results[0]);
  return results;
}

Tensor loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                     const OptionalTensor& weight, const OptionalTensor& total,
                     const OptionalTensor& saved, int64_t ignore_index, double smoothing) {
  refuse_gradient(kLossChecks, "weight", weight);
  refuse_gradient(kLossChecks, "total", total);
  refuse_gradient(kLossChecks, "saved", saved);
  Tensor result = call_below_autograd(loss_backward_op(), grad, input, target, weight, total, saved,
                                      ignore_index, smoothing);
  differentiate(LossBackward{{ignore_index, smoothing}},
                {input, target, weight.value_or(Tensor()), total.value_or(Tensor()),
                 saved.value_or(Tensor()), grad},
                result);
  return result;
}

// The loss operators take only one set of class weights. So this calls `f(weight, pick)` once if
// vmap does not map the weights, and otherwise once for each batch entry. pick() takes a tensor
// whose mapped dimension is first. For the single call it moves that dimension last, where it adds
// more rows, and otherwise it selects the batch entry.
template <class F>
Tensor for_each_weight(const Batch& batch, const OptionalTensor& weight, F f) {
  if (!weight || !batch.maps(*weight))
    return f(weight, [](const Tensor& tensor) { return tensor.movedim(0, -1); }).movedim(-1, 0);
  const Tensor weights = batch.first(*weight);
  Tensors parts;
  for (int64_t index = 0; index < weights.size(0); ++index) {
    parts.push_back(f(weights[index], [&](const Tensor& tensor) { return tensor[index]; }));
  }
  return at::stack(parts);
}

Tensors batched_loss_forward(const Batch& batch, const Tensor& input, const Tensor& target,
                             const OptionalTensor& weight, int64_t reduction, int64_t ignore_index,
                             double smoothing, bool widen, bool /*save*/) {
  const Tensor inputs = batch.first(input), targets = batch.first(target);
  Tensor loss = for_each_weight(batch, weight, [&](const OptionalTensor& one, auto pick) {
    return loss_op().call(pick(inputs), pick(targets), one, at::Reduction::None, ignore_index,
                          smoothing, /*widen=*/true, /*save=*/false)[0];
  });
  const Tensor nothing = at::empty_symint({batch.size(), 0}, loss.options());
  Tensor total = nothing;
  if (reduction != at::Reduction::None) loss = loss.flatten(1).sum(1);
  if (reduction == at::Reduction::Mean) {
    total =
        for_each_weight(batch, weight,
                        [&](const OptionalTensor& one, auto pick) {
                          return row_weights(pick(targets), one.value_or(Tensor()),
                                             input.sym_size(1), ignore_index, loss.scalar_type());
                        })
            .flatten(1)
            .sum(1);
    loss = weighted_mean(loss, total);
  }
  return {widen ? loss : loss.to(input.scalar_type()), total, nothing};
}

Tensor batched_loss_backward(const Batch& batch, const Tensor& grad, const Tensor& input,
                             const Tensor& target, const OptionalTensor& weight,
                             const OptionalTensor& total, const OptionalTensor& /*saved*/,
                             int64_t ignore_index, double smoothing) {
  const Tensor inputs = batch.first(input), targets = batch.first(target);
  Tensor grads = Jacobian::widened(batch.first(grad, target.dim()));
  if (total) grads = grads / batch.first(*total, target.dim());
  grads = grads.expand_symint(targets.sym_sizes());
  const Tensor result = for_each_weight(batch, weight, [&](const OptionalTensor& one, auto pick) {
    return loss_backward_op().call(pick(grads), pick(inputs), pick(targets), one, std::nullopt,
                                   std::nullopt, ignore_index, smoothing);
  });
  // torch.autograd's older vmap needs the mapped dimension of a tangent to be outermost in memory.
  return batch.maps(input) ? result : result.contiguous();
}

}  // namespace

// The forward follows ATen's own steps, which read one log-probability of each row unless the loss
// is smoothed. For short rows, our forward reads the logits again in less time than those steps
// take. The backward is one pass of our kernel, where ATen needs a fill and two passes.
Tensor loss_of_log_softmax(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                           int64_t reduction, int64_t ignore_index, double smoothing, bool widen) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const ScalarType real = real_type(input.scalar_type());
  const int64_t classes = input.size(1);
  const Tensor log_softmax = forward_op().call(input, 1, /*log=*/true, /*fast=*/false, /*alpha=*/1,
                                               /*widen=*/false, /*contiguous=*/true);
  if (classes * input.element_size() < kShortestSavedRowBytes) {
    const Tensors results = call_below_autograd(loss_op(), input.detach(), target, weight,
                                                reduction, ignore_index, smoothing, widen, false);
    differentiate(LossOfLogSoftmax{{{ignore_index, smoothing}}, log_softmax},
                  {input, target, weight.value_or(Tensor()),
                   reduction == at::Reduction::Mean ? results[1] : Tensor(), Tensor()},
                  results[0]);
    return results[0];
  }
  const Tensor constant = log_softmax.detach();
  // This checks the targets, and gives 0 for an ignored row.
  const Tensor surprise =
      at::nll_loss_nd(constant, target, {}, at::Reduction::None, ignore_index).to(real);
  const Tensor weights =
      weight ? row_weights(target, *weight, classes, ignore_index, real) : target != ignore_index;
  Tensor losses = weight ? surprise * weights : surprise;

  // Build the fields of a LossSummary (hip/softmax/loss_ops.h) for the log-probabilities. Their
  // exponentials sum to 1, so they need no shift, and `max` is 0.
  Tensors summary;
  if (saves_summaries(input)) {
    const Tensor picked = surprise.neg();
    summary = {at::zeros_like(picked), picked.expm1().neg_(), picked};
  }
  if (smoothing != 0) {
    const Tensor gap =
        (weight ? constant * along_classes(*weight, input) : constant).sum(1, false, real).neg_();
    losses = (losses * (1 - smoothing) + gap * (smoothing / static_cast<double>(classes)))
                 .masked_fill_(target == ignore_index, 0);
    const Tensor mass = weight ? weight->sum(real) : gap.new_full({}, classes);
    if (!summary.empty()) summary = joined({summary, gap, mass.expand_as(gap)});
  }

  const Tensor total = reduction == at::Reduction::Mean ? weights.sum(real) : Tensor();
  Tensor loss = reduction == at::Reduction::None ? losses.clone() : losses.sum();
  if (total.defined()) loss.div_(total);
  if (!widen) loss = loss.to(input.scalar_type());
  const Tensor saved = summary.empty() ? Tensor() : at::stack(summary, -1).flatten(0, -2);
  differentiate(LossOfLogSoftmax{{{ignore_index, smoothing}}, log_softmax},
                {input, target, weight.value_or(Tensor()), total, saved}, loss);
  return loss;
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_kernel(m, "_cross_entropy", c10::DispatchKey::Autograd, TORCH_FN(loss_forward));
  add_kernel(m, "_cross_entropy_backward", c10::DispatchKey::Autograd, TORCH_FN(loss_backward));
  add_batching_rule(m, "_cross_entropy", loss_op, batched_loss_forward);
  add_batching_rule(m, "_cross_entropy_backward", loss_backward_op, batched_loss_backward);
}

}  // namespace hipgrad::softmax
