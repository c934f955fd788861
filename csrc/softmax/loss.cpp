// cross_entropy: its schemas, checks and shapes, the public operator, and the CPU entry.
#include "softmax/loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "common/layout.h"
#include "hip/softmax/softmax.h"
#include "softmax/ops.h"

namespace hipgrad::softmax {
namespace {

using at::ScalarType;
using at::Tensor;

constexpr Checks kChecks = kLossChecks;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

void check_common(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                  double smoothing) {
  kChecks.floating({"input", input});
  kChecks.strided({"target", target});
  kChecks.same_device({"target", target}, {"input", input});
  kChecks.that(input.dim() >= 1, "input must have a dimension for its classes, but is a number");
  kChecks.that(input.dim() <= 64, "input may have 64 dimensions, but has ", input.dim());
  kChecks.that(smoothing >= 0 && smoothing <= 1, "label_smoothing must be in [0, 1], but is ",
               smoothing);
  if (!weight) return;
  kChecks.floating({"weight", *weight});
  kChecks.same_device({"weight", *weight}, {"input", input});
  kChecks.has_shape({"weight", *weight}, input.sym_size(input.dim() == 1 ? 0 : 1));
}

void check_indices(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                   double smoothing) {
  check_common(input, target, weight, smoothing);
  kChecks.that(input.dim() >= 2, "input must be (N, C, ...), but has shape ", input.sym_sizes());
  if (target.scalar_type() != at::kByte) kChecks.has_dtype({"target", target}, at::kLong);
  TORCH_CHECK_VALUE(target.dim() > 0 && target.sym_size(0) == input.sym_size(0),
                    "hipgrad.cross_entropy: target must have the batch size of input, ",
                    input.sym_size(0), ", but has shape ", target.sym_sizes());
  c10::SymDimVector rows(input.sym_sizes());
  rows.erase(rows.begin() + 1);
  kChecks.has_shape({"target", target}, rows);
}

c10::SymDimVector saved_shape(const Tensor& target, double smoothing) {
  return {target.sym_numel(), hip::softmax::loss_terms(smoothing != 0)};
}

// Converts the call's targets and weights to the types and layout that the kernels read.
LossCall prepared(LossCall call) {
  const int64_t classes = call.input.size(1);
  kChecks.that(classes > 0 && classes <= hip::softmax::kMaxClasses, "input must have from 1 to ",
               hip::softmax::kMaxClasses, " classes, but has ", classes);
  call.target = call.target.to(at::kLong).contiguous();
  if (call.weight.defined())
    call.weight = call.weight.to(real_type(call.input.scalar_type())).contiguous();
  return call;
}

// The CPU entry, which evaluates the formulas with ATen in float64. Its backward recomputes
// everything, so its forward saves no summaries.
void solve_on_cpu(const LossCall& call) {
  if (!kChecks.runs_on_cpu(call.input)) return;
  const int64_t classes = call.input.size(1);
  const Tensor target = call.target.unsqueeze(1), ignored = target == call.ignore_index;
  const Tensor index = target.clamp(0, classes - 1);
  const Tensor outside =
      target.masked_select((index != target).logical_and_(ignored.logical_not()));
  TORCH_CHECK_INDEX(
      outside.numel() == 0, "hipgrad.cross_entropy: target must be a class of input, ",
      "or ignore_index, but holds ", outside[0].item<int64_t>(), " for ", classes, " classes");
  const Tensor weights = row_weights(target, call.weight, classes, call.ignore_index, at::kDouble);
  const Tensor sharp = weights * (1 - call.smoothing);
  const Tensor smooth = along_classes(call.weight.defined() ? call.weight.to(at::kDouble)
                                                            : at::ones({classes}, at::kDouble),
                                      call.input) *
                        (call.smoothing / static_cast<double>(classes));

  // As in the kernels, the sum of exponentials leaves out the target's term.
  Tensor below = call.input.to(at::kDouble);
  below = below - below.amax(1, true);
  Tensor terms = below.exp();
  const Tensor own = terms.gather(1, index);
  const Tensor others = terms.scatter_(1, index, 0).sum(1, true);

  if (call.result.defined()) {
    Tensor grad = call.value.to(at::kDouble);
    if (grad.dim() > 0) grad = grad.unsqueeze(1);
    if (call.total.defined()) grad = grad / call.total;
    const Tensor spread = smooth.sum(), sum = others + own;
    terms.mul_(sharp + spread)
        .scatter_(1, index, spread * own - sharp * others)
        .div_(sum)
        .sub_(smooth);
    call.result.copy_(terms.mul_(grad).masked_fill_(ignored, 0));
    return;
  }
  const Tensor log_sum = (others + (own - 1)).log1p();
  Tensor losses = sharp * (log_sum - below.gather(1, index));
  if (call.smoothing != 0) losses += ((log_sum - below) * smooth).sum(1, true);
  losses.masked_fill_(ignored, 0);
  if (call.saved.defined()) call.saved.zero_();
  if (call.total.defined()) call.total.copy_(weights.sum());
  call.value.copy_(call.value.dim() > 0   ? losses.squeeze(1)
                   : call.total.defined() ? weighted_mean(losses.sum(), weights.sum())
                                          : losses.sum());
}

Tensor of_probabilities(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                        int64_t reduction, double smoothing, ScalarType dtype) {
  const ScalarType real = real_type(c10::promoteTypes(input.scalar_type(), dtype));
  Tensor shares = target.to(real);
  if (smoothing != 0)
    shares =
        shares * (1 - smoothing) + at::ones({}, shares.options()) * smoothing / input.sym_size(1);
  if (weight) shares = shares * along_classes(weight->to(real), input);
  const Tensor losses = -(softmax::log_softmax(input, 1, real, 1) * shares).sum(1);
  if (reduction == at::Reduction::None) return losses.to(dtype);
  return (reduction == at::Reduction::Sum ? losses.sum() : losses.mean()).to(dtype);
}

template <bool kAutocast>
Tensor cross_entropy(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                     int64_t ignore_index, std::string_view reduction, double label_smoothing,
                     std::optional<ScalarType> dtype) {
  check_common(input, target, weight, label_smoothing);
  if (dtype) kChecks.float_type("dtype", *dtype);
  kChecks.one_of("reduction", reduction, {"none", "mean", "sum"});
  const int64_t reduce = reduction == "none"   ? at::Reduction::None
                         : reduction == "mean" ? at::Reduction::Mean
                                               : at::Reduction::Sum;
  const bool single = input.dim() == 1;
  const bool widens = kAutocast || (dtype && dtype != input.scalar_type());
  const Tensor logits = dtype == at::kDouble ? input.to(at::kDouble) : input;
  const Tensor rows = single ? logits.unsqueeze(0) : logits;
  Tensor loss;
  if (target.is_floating_point() && target.dim() == input.dim()) {
    kChecks.floating({"target", target});
    kChecks.has_shape({"target", target}, input.sym_sizes());
    kChecks.that(ignore_index < 0, "ignore_index needs targets that are class indices, but is ",
                 ignore_index, " for probabilities");
    const ScalarType common = c10::promoteTypes(rows.scalar_type(), target.scalar_type());
    loss =
        of_probabilities(rows, single ? target.unsqueeze(0) : target, weight, reduce,
                         label_smoothing, dtype.value_or(kAutocast ? real_type(common) : common));
  } else {
    const Tensor targets = single && target.dim() == 0 ? target.unsqueeze(0) : target;
    check_indices(rows, targets, weight, label_smoothing);
    loss = loss_op().call(rows, targets, weight, reduce, ignore_index, label_smoothing, widens,
                          /*save=*/false)[0];
    if (dtype) loss = loss.to(*dtype);
  }
  return single && loss.dim() > 0 ? loss.squeeze(0) : loss;
}

}  // namespace

Tensor along_classes(const Tensor& weight, const Tensor& input) {
  Tensor shaped = weight;
  while (shaped.dim() < input.dim() - 1) shaped = shaped.unsqueeze(-1);
  return shaped;
}

Tensor row_weights(const Tensor& target, const Tensor& weight, const c10::SymInt& classes,
                   int64_t ignore_index, ScalarType real) {
  const Tensor index = target.to(at::kLong), valid = (index >= 0).logical_and(index < classes);
  const Tensor found = weight.defined()
                           ? weight.to(real).gather(0, (index * valid).reshape(-1)).view_as(index)
                           : valid.to(real);
  return found.masked_fill(index == ignore_index, 0);
}

void register_loss_entry(torch::Library& library, c10::DispatchKey key,
                         void (*solve)(const LossCall&)) {
  const auto forward = [solve](const Tensor& input, const Tensor& target,
                               const OptionalTensor& weight, int64_t reduction,
                               int64_t ignore_index, double smoothing, bool widen, bool save) {
    check_indices(input, target, weight, smoothing);
    kChecks.that(reduction >= 0 && reduction < at::Reduction::END,
                 "reduction must be 0, 1 or 2, but is ", reduction);
    const bool mean = reduction == at::Reduction::Mean;
    const at::TensorOptions real = input.options().dtype(real_type(input.scalar_type()));
    const Tensor loss = at::empty_symint(
        reduction == at::Reduction::None ? target.sym_sizes() : c10::SymIntArrayRef(),
        widen ? real : input.options());
    const Tensor total = mean ? at::empty({}, real) : at::empty({0}, real);
    const Tensor saved =
        save ? at::empty_symint(saved_shape(target, smoothing), real) : at::empty({0}, real);
    if (solve && target.numel() == 0) {
      loss.fill_(mean ? kNaN : 0);
      total.zero_();
    } else if (solve) {
      solve(prepared({input, target, weight.value_or(Tensor()), ignore_index, smoothing, loss,
                      mean ? total : Tensor(), save ? saved : Tensor()}));
    }
    return Tensors{loss, total, saved};
  };
  const auto backward = [solve](const Tensor& grad, const Tensor& input, const Tensor& target,
                                const OptionalTensor& weight, const OptionalTensor& total,
                                const OptionalTensor& saved, int64_t ignore_index,
                                double smoothing) {
    check_indices(input, target, weight, smoothing);
    const ScalarType real = real_type(input.scalar_type());
    kChecks.strided({"grad", grad});
    kChecks.matches({"grad", grad}, {"input", input},
                    grad.dim() == 0 ? c10::SymIntArrayRef() : target.sym_sizes(),
                    grad.scalar_type() == real ? real : input.scalar_type());
    if (total) kChecks.matches({"total", *total}, {"input", input}, {}, real);
    if (saved)
      kChecks.matches({"saved", *saved}, {"input", input}, saved_shape(target, smoothing), real);
    Tensor result = empty_like_operands(input.sym_sizes(), input, input.options());
    if (solve && target.numel() > 0) {
      // The gradient of a sum arrives as one number with strides of 0, and is passed as a scalar.
      const bool shared = std::ranges::count(grad.strides(), 0) == grad.dim();
      solve(prepared({input, target, weight.value_or(Tensor()), ignore_index, smoothing,
                      shared ? grad.as_strided({}, {}) : grad.contiguous(),
                      total.value_or(Tensor()), saved ? saved->contiguous() : Tensor(), result}));
    }
    return result;
  };
  add_entry(library, "_cross_entropy", key, forward);
  add_entry(library, "_cross_entropy_backward", key, backward);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m,
                   "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, *, "
                   "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0.0, "
                   "ScalarType? dtype=None) -> Tensor",
                   TORCH_FN(cross_entropy<false>));
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    add_kernel(m, "cross_entropy", key, TORCH_FN(cross_entropy<true>));
  }
  define(m,
         "_cross_entropy(Tensor input, Tensor target, Tensor? weight, int reduction, "
         "int ignore_index, float smoothing, bool widen, bool save) -> Tensor[]");
  define(m,
         "_cross_entropy_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight, "
         "Tensor? total, Tensor? saved, int ignore_index, float smoothing) -> Tensor");
  register_loss_entry(m, kCpuEntryKey, solve_on_cpu);
  register_loss_entry(m, c10::DispatchKey::Meta, nullptr);
}

}  // namespace hipgrad::softmax
