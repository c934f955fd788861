// The public operator: its checks, its reductions, and autocast.
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "linear_loss/composed.h"
#include "softmax/loss.h"

namespace hipgrad::linear_loss {
namespace {

using at::Tensor;

Settings checked_settings(double smoothing, double scale, std::optional<double> softcap,
                          double z_loss) {
  kChecks.that(smoothing >= 0 && smoothing <= 1, "label_smoothing must be in [0, 1], but is ",
               smoothing);
  kChecks.that(std::isfinite(static_cast<float>(scale)), "scale must be finite, but is ", scale);
  kChecks.that(!softcap || (*softcap > 0 && std::isnormal(static_cast<float>(*softcap))),
               "softcap must be positive and finite, but is ", softcap.value_or(0));
  kChecks.that(z_loss >= 0 && std::isfinite(z_loss),
               "z_loss must be finite and not negative, but is ", z_loss);
  return {scale, softcap.value_or(0), smoothing, z_loss};
}

// As in torch, the weight may have "positions" between its classes and its width, and each token
// then has a target for each position.
void check_tensors(const Layer& layer) {
  const Argument input{"input", layer.input}, weight{"linear_weight", layer.weight};
  const Argument target{"target", layer.target};
  kChecks.floating(input);
  kChecks.floating(weight);
  kChecks.same_device(weight, input);
  kChecks.has_dtype(weight, layer.input.scalar_type());
  const c10::SymIntArrayRef tokens = layer.input.sym_sizes(), rows = layer.weight.sym_sizes();
  kChecks.that(!tokens.empty() && rows.size() >= 2 && rows.back() == tokens.back(),
               "input and linear_weight must be (..., m) and (classes, m), but have shapes ",
               tokens, " and ", rows);
  const c10::SymIntArrayRef outputs = rows.slice(0, rows.size() - 1);
  kChecks.that(std::ranges::all_of(outputs, [](const c10::SymInt& size) { return size > 0; }),
               "linear_weight must have a class, but has shape ", rows);
  kChecks.strided(target);
  kChecks.same_device(target, input);
  if (layer.target.scalar_type() != at::kByte) kChecks.has_dtype(target, at::kLong);
  c10::SymDimVector shape(tokens.slice(0, tokens.size() - 1));
  shape.append(outputs.begin() + 1, outputs.end());
  kChecks.has_shape(target, shape);
  const auto check_vector = [&](Argument argument, c10::SymIntArrayRef sizes) {
    if (!argument.tensor.defined()) return;
    kChecks.floating(argument);
    kChecks.same_device(argument, input);
    kChecks.has_shape(argument, sizes);
  };
  check_vector({"linear_bias", layer.bias}, outputs);
  check_vector({"weight", layer.class_weight}, rows[0]);
}

// The loss of a layer whose weight is a matrix.
Tensor loss_of(Layer layer, const OptionalTensor& total, bool summed) {
  const Tensor target = layer.target;
  layer.target = target.reshape(-1);
  layer.input = layer.input.reshape_symint({target.sym_numel(), layer.input.sym_size(-1)});
  if (layer.input.sym_size(1) == 0) {
    for (Tensor* x : {&layer.input, &layer.weight}) *x = at::constant_pad_nd(*x, {0, 1});
  }
  // The loss does not depend on an offset of all logits, but their rounding errors do.
  if (layer.bias.defined() && layer.settings.softcap == 0 && layer.settings.z_loss == 0) {
    const Tensor bias = layer.bias.detach();
    layer.bias =
        layer.bias - (layer.settings.scale < 0 ? bias.amin() : bias.amax()).nan_to_num(0, 0, 0);
  }
  const auto [early, early_classes] =
      choose_early != nullptr ? choose_early(layer, summed) : Early{};
  const Tensor loss = forward_op().call(layer.input, layer.weight, if_defined(layer.bias),
                                        layer.target, if_defined(layer.class_weight), total,
                                        layer.ignore_index, layer.settings.list(), summed,
                                        /*is_shard=*/false, early, early_classes)[kLoss];
  return summed ? loss : loss.view_as(target);
}

// Takes the weight's positions one at a time.
Tensor loss_of_positions(const Layer& layer, const OptionalTensor& total, bool summed) {
  if (layer.weight.dim() == 2) return loss_of(layer, total, summed);
  const Tensors weights = layer.weight.unbind(-2), targets = layer.target.unbind(-1);
  const Tensors biases = layer.bias.defined() ? layer.bias.unbind(-1) : Tensors(weights.size());
  Tensors losses;
  for (size_t index = 0; index < weights.size(); ++index) {
    Layer part = layer;
    std::tie(part.weight, part.bias, part.target) =
        std::tie(weights[index], biases[index], targets[index]);
    losses.push_back(loss_of_positions(part, total, summed));
  }
  return summed ? at::stack(losses).sum() : at::stack(losses, -1);
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const OptionalTensor& linear_bias, const OptionalTensor& weight,
                            std::string_view reduction, int64_t ignore_index,
                            double label_smoothing, double scale, std::optional<double> softcap,
                            double z_loss) {
  kChecks.one_of("reduction", reduction, {"none", "mean", "sum"});
  Layer layer{input,
              linear_weight,
              linear_bias.value_or(Tensor()),
              target,
              weight.value_or(Tensor()),
              ignore_index,
              checked_settings(label_smoothing, scale, softcap, z_loss)};
  check_tensors(layer);
  layer.target = target.to(at::kLong);
  for (Tensor* x : {&layer.bias, &layer.class_weight}) {
    if (x->defined()) *x = x->to(real_type(input.scalar_type()));
  }
  OptionalTensor total;
  if (reduction == "mean") {
    const Tensor weights =
        weight ? softmax::row_weights(layer.target, *weight, linear_weight.sym_size(0),
                                      ignore_index, at::kDouble)
               : layer.target != ignore_index;
    total = weights.sum(at::kDouble);
  }
  return loss_of_positions(layer, total, reduction != "none");
}

// As in torch, the linear layer runs in autocast's lower precision.
template <c10::DeviceType kDevice>
Tensor with_autocast(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                     const OptionalTensor& linear_bias, const OptionalTensor& weight,
                     std::string_view reduction, int64_t ignore_index, double label_smoothing,
                     double scale, std::optional<double> softcap, double z_loss) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto lower = [](const auto& x) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), x, kDevice);
  };
  return linear_cross_entropy(lower(input), lower(linear_weight), target, lower(linear_bias),
                              weight, reduction, ignore_index, label_smoothing, scale, softcap,
                              z_loss);
}

// Each token's loss in float64, for a summary that was joined from shards of the classes.
Tensor losses_of_summary(const Tensor& summary, const Tensor& target,
                         const OptionalTensor& class_weight, int64_t classes, int64_t ignore_index,
                         at::ArrayRef<double> settings) {
  const Layer layer{.target = target,
                    .class_weight = class_weight.value_or(Tensor()),
                    .ignore_index = ignore_index,
                    .settings = Settings::of(settings)};
  return composed::losses(layer, classes, summary, {});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m,
                   "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, "
                   "Tensor? linear_bias=None, Tensor? weight=None, str reduction=\"mean\", "
                   "int ignore_index=-100, float label_smoothing=0.0, float scale=1.0, "
                   "float? softcap=None, float z_loss=0.0) -> Tensor",
                   TORCH_FN(linear_cross_entropy));
  add_kernel(m, "linear_cross_entropy", c10::DispatchKey::AutocastCPU,
             TORCH_FN(with_autocast<c10::DeviceType::CPU>));
  add_kernel(m, "linear_cross_entropy", c10::DispatchKey::AutocastCUDA,
             TORCH_FN(with_autocast<c10::DeviceType::CUDA>));
  define_composite(m,
                   "_losses_of_summary(Tensor summary, Tensor target, Tensor? class_weight, "
                   "int classes, int ignore_index, float[] settings) -> Tensor",
                   TORCH_FN(losses_of_summary));
}

}  // namespace hipgrad::linear_loss
