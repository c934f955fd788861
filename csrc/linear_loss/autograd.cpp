// The derivatives and the batching rules. Only the gradients have kernels.
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "common/batching.h"
#include "common/function.h"
#include "linear_loss/composed.h"
#include "softmax/loss.h"

namespace hipgrad::linear_loss {
namespace {

using at::Tensor;
using at::TensorList;

// Both rules' inputs start with the tensors of a Layer. The forward's go on with the total, and it
// saves its outputs after those. The backward's go on with the summary and the slopes.
enum Slot : uint8_t { kTarget = kInputs, kClassWeight, kTotal };
constexpr int kSavedOutputs = kTotal + 1;
constexpr int kGivenSummary = kTotal, kGivenSlopes = kTotal + 1;

int64_t mask_of(Needs needs) { return static_cast<int64_t>(needs.to_ulong() % (1U << kInputs)); }

PerInput per_input(TensorList list) { return {list[kInput], list[kWeight], list[kBias]}; }

struct Rule {
  int64_t ignore_index;
  Settings numbers;

  auto settings() {
    return std::tie(ignore_index, numbers.scale, numbers.softcap, numbers.smoothing,
                    numbers.z_loss);
  }

  Layer layer(TensorList of) const {
    return {of[kInput],       of[kWeight],  of[kBias], of[kTarget],
            of[kClassWeight], ignore_index, numbers};
  }

  Tensors gradients(TensorList of, const Tensor& summary, const Tensor& slopes, int64_t wanted,
                    TensorList early = {}, bool donates = false) const {
    Tensors found = backward_op().call(of[kInput], of[kWeight], if_defined(of[kBias]), of[kTarget],
                                       if_defined(of[kClassWeight]), summary, slopes, early,
                                       ignore_index, numbers.list(), wanted, donates);
    for (int input = 0; input < kInputs; ++input) {
      if (!has(wanted, input)) found[input] = Tensor();
    }
    return found;
  }
};

struct Forward : Rule {
  Tensors outputs;

  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    Tensors all = joined({inputs, outputs});
    all[kSavedOutputs + kLoss] = Tensor();
    return all;
  }

  // Without a z-loss the slopes are constants. With one, they must be differentiable.
  Tensor slopes(TensorList inputs, TensorList of) const {
    if (numbers.z_loss == 0) return of[kSlopes];
    return composed::slopes(layer(inputs), inputs[kWeight].sym_size(0), of[kSummary],
                            inputs[kTotal]);
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const TensorList of = saved.slice(kSavedOutputs);
    const Tensor& grad = grads[kLoss];
    Tensor all = grads[kSummary];
    if (grad.defined()) all = sum_of(all, slopes(saved, of) * grad.unsqueeze(-1));
    if (grads[kSummary].defined()) return gradients(saved, of[kSummary], all, mask_of(needs));
    // The early results are as large as the gradients, so a copy would double their memory.
    const bool donates = !at::GradMode::is_enabled() && !is_tracked(joined({saved, grad})) &&
                         internals::may_overwrite_saved(joined({saved, grad}));
    if (donates) {
      for (const Tensor& early : of.slice(kDirections)) internals::mark_as_modified(early);
    }
    return gradients(saved, of[kSummary], all, mask_of(needs),
                     joined({grad, of.slice(kDirections)}), donates);
  }

  Tensors jvp(TensorList inputs, TensorList results, TensorList tangents) const {
    const Tensor of_summary = composed::tangents(layer(inputs), {}, per_input(tangents), 0).summary;
    const Tensor terms = slopes(inputs, outputs) * of_summary;
    const Tensor& loss = results[kLoss];
    return {(loss.dim() == 0 ? terms.sum() : terms.sum(1)).to(loss.scalar_type()), of_summary};
  }
};

// The formulas compute the softmax again, so the summary gets no gradient here.
struct Backward : Rule {
  int64_t wanted;

  static Tensors saved(TensorList inputs, TensorList /*results*/) { return inputs.vec(); }

  // The Hessian is symmetric, so this is also a directional derivative.
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const auto found =
        composed::tangents(layer(saved), saved[kGivenSlopes], per_input(grads), mask_of(needs));
    Tensors all(found.gradients.begin(), found.gradients.end());
    all.resize(kGivenSlopes + 1);
    if (needs[kGivenSlopes]) all[kGivenSlopes] = found.summary;
    return all;
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    Tensors found(kInputs);
    if (tangents[kGivenSlopes].defined())
      found = gradients(inputs, inputs[kGivenSummary], tangents[kGivenSlopes], wanted);
    if (!any_defined(tangents.slice(0, kInputs))) return found;
    const PerInput more =
        composed::tangents(layer(inputs), inputs[kGivenSlopes], per_input(tangents), wanted)
            .gradients;
    for (int input = 0; input < kInputs; ++input)
      found[input] = sum_of(found[input], more.at(input));
    return found;
  }
};

Tensors forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                const Tensor& target, const OptionalTensor& class_weight,
                const OptionalTensor& total, int64_t ignore_index, at::ArrayRef<double> settings,
                bool summed, bool is_shard, int64_t early, int64_t early_classes) {
  refuse_gradient(kChecks, "weight", class_weight);
  refuse_gradient(kChecks, "total", total);
  Tensors outputs =
      call_below_autograd(forward_op(), input, weight, bias, target, class_weight, total,
                          ignore_index, settings, summed, is_shard, early, early_classes);
  differentiate(Forward{{ignore_index, Settings::of(settings)}, outputs},
                {input, weight, bias.value_or(Tensor()), target, class_weight.value_or(Tensor()),
                 total.value_or(Tensor())},
                {outputs[kLoss], outputs[kSummary]});
  return outputs;
}

Tensors backward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                 const Tensor& target, const OptionalTensor& class_weight, const Tensor& summary,
                 const Tensor& slopes, TensorList early, int64_t ignore_index,
                 at::ArrayRef<double> settings, int64_t wanted, bool donates) {
  refuse_gradient(kChecks, "weight", class_weight);
  Tensors results =
      call_below_autograd(backward_op(), input, weight, bias, target, class_weight, summary, slopes,
                          early, ignore_index, settings, wanted, donates);
  differentiate(Backward{{ignore_index, Settings::of(settings)}, wanted},
                {input, weight, bias.value_or(Tensor()), target, class_weight.value_or(Tensor()),
                 summary, slopes},
                results);
  return results;
}

// Calls `f(pick)` for each batch entry, where pick() selects that entry of a tensor, and stacks the
// results.
template <class F>
Tensors for_each_entry(const Batch& batch, F f) {
  std::vector<Tensors> lists;
  for (int64_t entry = 0; entry < batch.size(); ++entry) {
    const Tensors results = f([&](const OptionalTensor& x) -> OptionalTensor {
      return x && batch.maps(*x) ? batch.first(*x)[entry] : x;
    });
    lists.resize(results.size());
    for (size_t index = 0; index < results.size(); ++index) lists[index].push_back(results[index]);
  }
  kChecks.that(!lists.empty(), "vmap needs at least one batch entry");
  Tensors stacked;
  for (const Tensors& list : lists) stacked.push_back(at::stack(list));
  return stacked;
}

// It returns no early results. If the batch entries share their layer, they are further tokens.
Tensors batched_forward(const Batch& batch, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, const Tensor& target,
                        const OptionalTensor& class_weight, const OptionalTensor& total,
                        int64_t ignore_index, at::ArrayRef<double> settings, bool summed,
                        bool is_shard, int64_t /*early*/, int64_t /*early_classes*/) {
  const auto is_mapped = [&](const OptionalTensor& x) { return x && batch.maps(*x); };
  if (batch.maps(weight) || is_mapped(bias) || is_mapped(class_weight)) {
    return for_each_entry(batch, [&](auto pick) {
      return forward_op().call(*pick(input), *pick(weight), pick(bias), *pick(target),
                               pick(class_weight), pick(total), ignore_index, settings, summed,
                               is_shard, 0, 0);
    });
  }
  const Tensor targets = batch.first(target);
  Tensors results =
      forward_op().call(batch.first(input).flatten(0, 1), weight, bias, targets.flatten(),
                        class_weight, std::nullopt, ignore_index, settings, false, is_shard, 0, 0);
  for (int output = 0; output < kOutputs; ++output)
    results[output] =
        batch.unflatten(results[output], output < kDirections ? input.sym_size(0) : 0);
  Tensor& loss = results[kLoss];
  if (summed) loss = loss.sum(1);
  if (total) {
    const Tensor ignored = (targets == ignore_index).unsqueeze(2);
    loss = softmax::weighted_mean(loss, batch.first(*total, loss.dim() - 1)).to(loss.scalar_type());
    results[kSlopes] = (results[kSlopes] / batch.first(*total, 2)).masked_fill(ignored, 0);
  }
  return results;
}

Tensors batched_backward(const Batch& batch, const Tensor& input, const Tensor& weight,
                         const OptionalTensor& bias, const Tensor& target,
                         const OptionalTensor& class_weight, const Tensor& summary,
                         const Tensor& slopes, TensorList early, int64_t ignore_index,
                         at::ArrayRef<double> settings, int64_t wanted, bool /*donates*/) {
  return for_each_entry(batch, [&](auto pick) {
    Tensors mine;
    for (const Tensor& x : early) mine.push_back(*pick(x));
    return backward_op().call(*pick(input), *pick(weight), pick(bias), *pick(target),
                              pick(class_weight), *pick(summary), *pick(slopes), mine, ignore_index,
                              settings, wanted, false);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_kernel(m, "_linear_loss", c10::DispatchKey::Autograd, TORCH_FN(forward));
  add_kernel(m, "_linear_loss_backward", c10::DispatchKey::Autograd, TORCH_FN(backward));
  add_batching_rule(m, "_linear_loss", forward_op, batched_forward);
  add_batching_rule(m, "_linear_loss_backward", backward_op, batched_backward);
}

}  // namespace hipgrad::linear_loss
