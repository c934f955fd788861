// The private operators' schemas, checks and shapes, and the CPU entry.
#include "linear_loss/ops.h"

#include <ATen/ops/empty.h>

#include "hip/softmax/softmax.h"
#include "linear_loss/composed.h"

namespace hipgrad::linear_loss {
namespace {

using at::Tensor;

Layer checked_layer(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    const Tensor& target, const OptionalTensor& class_weight, int64_t ignore_index,
                    at::ArrayRef<double> settings) {
  const Argument reference{"input", input};
  kChecks.floating(reference);
  kChecks.strided({"linear_weight", weight});
  kChecks.that(
      input.dim() == 2 && weight.dim() == 2 && weight.sym_numel() > 0,
      "input and linear_weight must be matrices with a width and a class, but have shapes ",
      input.sym_sizes(), " and ", weight.sym_sizes());
  const c10::SymInt classes = weight.sym_size(0);
  const at::ScalarType real = real_type(input.scalar_type());
  kChecks.matches({"linear_weight", weight}, reference, {classes, input.sym_size(1)},
                  input.scalar_type());
  kChecks.matches({"target", target}, reference, input.sym_size(0), at::kLong);
  if (bias) kChecks.matches({"linear_bias", *bias}, reference, classes, real);
  if (class_weight) kChecks.matches({"weight", *class_weight}, reference, classes, real);
  return {input,
          weight,
          bias.value_or(Tensor()),
          target,
          class_weight.value_or(Tensor()),
          ignore_index,
          Settings::of(settings)};
}

Tensor contiguous_if_defined(const Tensor& x) { return x.defined() ? x.contiguous() : x; }

Layer prepared(Layer layer) {
  kChecks.that(layer.weight.size(0) <= hip::softmax::kMaxClasses, "linear_weight may have ",
               hip::softmax::kMaxClasses, " classes, but has ", layer.weight.size(0));
  for (Tensor* x : {&layer.bias, &layer.target, &layer.class_weight})
    *x = contiguous_if_defined(*x);
  return layer;
}

// The shapes and types of the early results. Each is a matrix, so that it differs from an absent
// one.
std::array<std::pair<c10::SymDimVector, at::ScalarType>, kOutputs - kDirections> early_shapes(
    const Layer& layer, const c10::SymInt& early_classes) {
  const at::ScalarType dtype = layer.input.scalar_type(), real = real_type(dtype);
  const c10::SymInt tokens = layer.input.sym_size(0), width = layer.input.sym_size(1);
  return {{{{tokens, width}, dtype},
           {{tokens, 1}, real},
           {{early_classes, width}, real},
           {{early_classes, 1}, real},
           {{tokens, layer.weight.sym_size(0)}, real}}};
}

Tensors run_forward(Solvers solvers, const Layer& layer, const OptionalTensor& total, bool summed,
                    bool is_shard, int64_t early, int64_t early_classes) {
  const Tensor& input = layer.input;
  if (total) kChecks.matches({"total", *total}, {"input", input}, {}, at::kDouble);
  const bool has_sums = has(early, kWeight) || has(early, kBias);
  kChecks.that(!has_sums || (summed && allows_early_sums(layer) && early_classes > 0 &&
                             layer.weight.sym_size(0) >= early_classes),
               "early sums need a summed loss and some of its classes, and in float16 no z-loss");
  kChecks.that(!has(early, kKeepsLogits) || early == 1 << kKeepsLogits,
               "kept logits go with no other early result");
  const auto empty = [&](c10::SymIntArrayRef shape, at::ScalarType dtype) {
    return at::empty_symint(shape, input.options().dtype(dtype));
  };
  const at::ScalarType real = real_type(input.scalar_type());
  const c10::SymInt tokens = input.sym_size(0);
  Tensors results{empty(tokens, real), empty({tokens, 3}, at::kDouble),
                  empty({tokens, 3}, at::kDouble)};
  const auto shapes = early_shapes(layer, early_classes);
  for (int index = 0;
       const int of : std::array<int, 5>{kInput, kInput, kWeight, kBias, kKeepsLogits}) {
    const auto& [shape, dtype] = shapes.at(index++);
    results.push_back(empty(has(early, of) ? shape : c10::SymDimVector{0}, dtype));
  }
  const bool solves = solvers.forward != nullptr;
  if (solves && input.size(0) > 0) {
    solvers.forward({prepared(layer), total.value_or(Tensor()), is_shard, results});
  } else if (solves) {
    for (const Tensor& result : results) result.zero_();
  }
  if (!summed) return results;
  results[kLoss] = solves ? results[kLoss].sum() : empty({}, real);
  if (solves && total && input.size(0) == 0) results[kLoss].div_(*total);
  return results;
}

BackwardCall checked_backward(const Layer& layer, const Tensor& summary, const Tensor& slopes,
                              at::TensorList early, int64_t wanted, bool donates) {
  const Argument reference{"input", layer.input};
  const c10::SymInt tokens = layer.input.sym_size(0);
  kChecks.matches({"summary", summary}, reference, {tokens, 3}, at::kDouble);
  kChecks.matches({"slopes", slopes}, reference, {tokens, 3}, at::kDouble);
  kChecks.that(layer.bias.defined() || !has(wanted, kBias), "there is no bias to have a gradient");
  BackwardCall call{
      .layer = layer, .summary = summary, .slopes = slopes, .wanted = wanted, .donates = donates};
  if (early.empty()) return call;
  kChecks.that(early.size() == 6, "early must have 6 tensors, but has ", early.size());
  const bool has_sums = is_present(early[3]) || is_present(early[4]);
  const c10::SymInt classes = has_sums ? early[is_present(early[3]) ? 3 : 4].sym_size(0) : 0;
  kChecks.that(classes <= layer.weight.sym_size(0) && is_present(early[1]) == is_present(early[2]),
               "early must be what the forward returned");
  call.grad = early[0];
  kChecks.strided({"grad", call.grad});
  kChecks.matches({"grad", call.grad}, reference,
                  has_sums || call.grad.dim() == 0 ? c10::SymIntArrayRef() : tokens,
                  real_type(layer.input.scalar_type()));
  const auto shapes = early_shapes(layer, classes);
  for (int index = 0; Tensor* x : {&call.directions, &call.row_scales, &call.weight_sums,
                                   &call.bias_sums, &call.logits}) {
    const auto& [shape, dtype] = shapes.at(index++);
    if (!is_present(early[index])) continue;
    kChecks.matches({"early", early[index]}, reference, shape, dtype);
    *x = early[index];
  }
  return call;
}

Tensors run_backward(Solvers solvers, BackwardCall call) {
  const PerInput like{call.layer.input, call.layer.weight, call.layer.bias};
  const bool solves = solvers.backward != nullptr;
  PerInput found;
  if (solves && like[kInput].size(0) > 0) {
    call.layer = prepared(call.layer);
    for (Tensor* x : {&call.summary, &call.slopes, &call.directions, &call.row_scales,
                      &call.weight_sums, &call.bias_sums, &call.logits})
      *x = contiguous_if_defined(*x);
    found = solvers.backward(call);
  }
  for (int input = 0; input < kInputs; ++input) {
    if (found.at(input).defined()) continue;
    found.at(input) = has(call.wanted, input)
                          ? at::empty_symint(like.at(input).sym_sizes(), like.at(input).options())
                          : at::empty({0}, like[kInput].options());
    if (solves && !DryRun::is_for_another_card()) found.at(input).zero_();
  }
  return {found.begin(), found.end()};
}

void forward_on_cpu(const ForwardCall& call) {
  const Layer& layer = call.layer;
  if (!kChecks.runs_on_cpu(layer.input)) return;
  const int64_t classes = layer.weight.size(0);
  const Tensor named = composed::counted(layer, layer.target);
  const Tensor outside = named.masked_select(named.lt(0).logical_or_(named.ge(classes)));
  TORCH_CHECK_INDEX(call.is_shard || outside.numel() == 0,
                    "hipgrad.linear_cross_entropy: target must be a class, or ignore_index, ",
                    "but holds ", outside[0].item<int64_t>(), " for ", classes, " classes");
  const Tensor summary = composed::summary(layer, at::kDouble);
  call.results[kLoss].copy_(composed::losses(layer, classes, summary, call.total));
  call.results[kSummary].copy_(summary);
  call.results[kSlopes].copy_(composed::slopes(layer, classes, summary, call.total));
  for (int early = kDirections; early < kOutputs; ++early) call.results[early].zero_();
}

PerInput backward_on_cpu(const BackwardCall& call) {
  if (!kChecks.runs_on_cpu(call.layer.input)) return {};
  return composed::gradients(call.layer, call.slopes, call.wanted, at::kDouble);
}

}  // namespace

Settings Settings::of(at::ArrayRef<double> list) {
  kChecks.that(list.size() == 4, "settings must have 4 numbers, but has ", list.size());
  return {list[0], list[1], list[2], list[3]};
}

void register_entry(torch::Library& library, c10::DispatchKey key, Solvers solvers) {
  add_entry(
      library, "_linear_loss", key,
      [solvers](const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                const Tensor& target, const OptionalTensor& class_weight,
                const OptionalTensor& total, int64_t ignore_index, at::ArrayRef<double> settings,
                bool summed, bool is_shard, int64_t early, int64_t early_classes) {
        const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
        return run_forward(
            solvers,
            checked_layer(input, weight, bias, target, class_weight, ignore_index, settings), total,
            summed, is_shard, early, early_classes);
      });
  add_entry(
      library, "_linear_loss_backward", key,
      [solvers](const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                const Tensor& target, const OptionalTensor& class_weight, const Tensor& summary,
                const Tensor& slopes, at::TensorList early, int64_t ignore_index,
                at::ArrayRef<double> settings, int64_t wanted, bool donates) {
        const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
        const Layer layer =
            checked_layer(input, weight, bias, target, class_weight, ignore_index, settings);
        return run_backward(solvers,
                            checked_backward(layer, summary, slopes, early, wanted, donates));
      });
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define(m,
         "_linear_loss(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
         "Tensor? class_weight, Tensor? total, int ignore_index, float[] settings, bool summed, "
         "bool is_shard, int early, int early_classes) -> Tensor[]");
  define(m,
         "_linear_loss_backward(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
         "Tensor? class_weight, Tensor summary, Tensor slopes, Tensor[] early, int ignore_index, "
         "float[] settings, int wanted, bool donates) -> Tensor[]");
  register_entry(m, kCpuEntryKey, {forward_on_cpu, backward_on_cpu});
  register_entry(m, c10::DispatchKey::Meta, {});
}

}  // namespace hipgrad::linear_loss
