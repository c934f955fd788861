// Schemas, argument checks, shapes, the public operators, and the CPU entry.
#include "softmax/ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "common/layout.h"
#include "common/overlap.h"

namespace hipgrad::softmax {
namespace {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;

constexpr Checks kBackwardChecks("softmax_backward");

Checks forward_checks(bool log) { return Checks(log ? "log_softmax" : "softmax"); }

// Whether the kernels can compute a softmax of type `output` directly from the type `input`.
bool converts(ScalarType input, ScalarType output) {
  return input == output || (is_float(input) && output == at::kFloat && input != at::kDouble);
}

bool is_fast(std::string_view algo) {
  forward_checks(false).one_of("algo", algo, {"accurate", "fast"});
  return algo == "fast";
}

ScalarType checked_input_dtype(const Tensor& grad, const Tensor& output,
                               std::optional<ScalarType> input_dtype) {
  kBackwardChecks.floating({"output", output});
  kBackwardChecks.strided({"grad", grad});
  kBackwardChecks.same_device({"grad", grad}, {"output", output});
  kBackwardChecks.has_dtype({"grad", grad}, output.scalar_type());
  kBackwardChecks.that(grad.sym_sizes() == output.sym_sizes(), "grad must have shape ",
                       output.sym_sizes(), ", but has ", grad.sym_sizes());
  const ScalarType dtype = input_dtype.value_or(output.scalar_type());
  kBackwardChecks.float_type("input_dtype", dtype);
  kBackwardChecks.that(converts(dtype, output.scalar_type()),
                       "input_dtype must be that of output, or a half type if that is float32, ",
                       "but they are ", dtype, " and ", output.scalar_type());
  return dtype;
}

// Meta tensors have no addresses, so the checks for overlap run only if `has_addresses` is set.
void check_out(const Call& call, Argument source, ScalarType dtype, bool has_addresses) {
  const Tensor& out = call.result;
  call.checks.matches({"out", out}, source, source.tensor.sym_sizes(), dtype);
  if (!has_addresses) return;
  call.checks.that(!overlaps_itself(out), "out must not overlap itself, but has shape ",
                   out.sizes(), " and strides ", out.strides());
  call.checks.that(!overlap_in_part(out, source.tensor), "out overlaps ", source.name, " in part");
}

Tensor normalize(const Tensor& input, IntArrayRef dim, std::optional<ScalarType> dtype, bool log,
                 bool fast, const at::Scalar& alpha) {
  const Checks checks = forward_checks(log);
  const Tensor cast = cast_input(checks, input, dim, dtype);
  const bool widen = dtype && *dtype != cast.scalar_type();
  return forward_op().call(cast, dim, log, fast, checks.real("alpha", alpha), widen,
                           /*contiguous=*/false);
}

Tensor softmax_backward(const Tensor& grad, const Tensor& output, IntArrayRef dim, bool log,
                        std::optional<ScalarType> input_dtype, const at::Scalar& alpha) {
  const ScalarType dtype = checked_input_dtype(grad, output, input_dtype);
  checked_dims(kBackwardChecks, output, dim);
  return backward_op().call(grad, output, dim, log, dtype, kBackwardChecks.real("alpha", alpha),
                            /*unscale=*/1, Masking::kNone);
}

constexpr double kHidden = -std::numeric_limits<double>::infinity();

void mask_on_cpu(const Tensor& logits, const Call& call) {
  if (call.mask.defined() && call.mask.is_floating_point()) {
    logits.add_(call.mask).masked_fill_(call.mask == kHidden, kHidden);
  } else if (call.mask.defined()) {
    logits.masked_fill_(call.mask.logical_not(), kHidden);
  }
  if (call.masking == Masking::kCausal)
    logits.masked_fill_(at::ones({logits.size(-2), logits.size(-1)}, at::kBool).triu_(1), kHidden);
}

// The CPU entry, which evaluates the formulas with ATen in float64.
void solve_on_cpu(const Call& call) {
  if (!call.checks.runs_on_cpu(call.input) || call.input.numel() == 0) return;
  at::DimVector dims;
  for (int64_t dim = 0; dim < call.input.dim(); ++dim) {
    if (call.reduced[dim]) dims.push_back(dim);
  }
  Tensor value = call.input.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  if (call.grad.defined()) {
    Tensor grad = call.grad.to(at::kDouble);
    value.mul_(call.unscale);
    if (call.masking == Masking::kCausal) value.tril_();
    const Tensor hidden = call.masking != Masking::kNone ? value == 0 : Tensor();
    if (hidden.defined()) grad = grad.masked_fill(hidden, 0);
    value = call.log ? grad - value.exp_().mul_(grad.sum(dims, true))
                     : value * (grad - (grad * value).sum(dims, true));
    if (hidden.defined()) value.masked_fill_(hidden, 0);
  } else if (call.masking != Masking::kNone) {
    mask_on_cpu(value.mul_(call.scale), call);
    const Tensor max = value.amax(dims, true);
    value.sub_(max).exp_();
    value.div_(value.sum(dims, true)).masked_fill_(max == kHidden, 0);
  } else {
    if (!call.fast) value.sub_(value.amax(dims, true));
    call.log ? value.sub_(value.exp().sum(dims, true).log_())
             : value.div_(value.exp_().sum(dims, true));
  }
  value.mul_(call.alpha);
  call.result.copy_(call.beta == 0 ? value : value.add_(call.result, call.beta));
}

}  // namespace

std::bitset<64> checked_dims(const Checks& checks, const Tensor& tensor, IntArrayRef dims) {
  std::bitset<64> reduced;
  checks.that(!dims.empty(), "dim must name at least one dimension, but is ()");
  checks.that(tensor.dim() <= 64, "a tensor may have 64 dimensions, but has ", tensor.dim());
  for (const int64_t dim : dims) {
    const int64_t rank = std::max<int64_t>(tensor.dim(), 1);
    checks.in_range("dim", dim, rank);
    const int64_t wrapped = dim < 0 ? dim + rank : dim;
    checks.that(!reduced[wrapped], "dim must name each dimension once, but is ", dims);
    reduced.set(wrapped);
  }
  return reduced;
}

Tensor cast_input(const Checks& checks, const Tensor& input, IntArrayRef dim,
                  std::optional<ScalarType> dtype) {
  checks.strided({"input", input});
  checks.float_type(dtype ? "dtype" : "input", dtype.value_or(input.scalar_type()));
  checked_dims(checks, input, dim);
  return dtype && !converts(input.scalar_type(), *dtype) ? input.to(*dtype) : input;
}

bool are_matrix_rows(const Tensor& tensor, std::bitset<64> reduced) {
  return tensor.dim() >= 2 && reduced.count() == 1 && reduced[tensor.dim() - 1];
}

Tensor softmax(const Tensor& input, IntArrayRef dim, std::optional<ScalarType> dtype,
               std::string_view algo, const at::Scalar& alpha) {
  return normalize(input, dim, dtype, /*log=*/false, is_fast(algo), alpha);
}

Tensor log_softmax(const Tensor& input, IntArrayRef dim, std::optional<ScalarType> dtype,
                   const at::Scalar& alpha) {
  return normalize(input, dim, dtype, /*log=*/true, /*fast=*/false, alpha);
}

void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&)) {
  const auto forward = [solve](const Tensor& input, IntArrayRef dim, bool log, bool fast,
                               double alpha, bool widen, bool contiguous) {
    const Checks checks = forward_checks(log);
    checks.floating({"input", input});
    const auto reduced = checked_dims(checks, input, dim);
    const ScalarType dtype = widen ? real_type(input.scalar_type()) : input.scalar_type();
    const at::TensorOptions options = input.options().dtype(dtype);
    Tensor result = contiguous ? at::empty_symint(input.sym_sizes(), options)
                               : empty_like_operands(input.sym_sizes(), input, options);
    if (solve) solve({checks, input, {}, result, reduced, log, fast && !log, alpha});
    return result;
  };
  const auto backward = [solve](const Tensor& grad, const Tensor& output, IntArrayRef dim, bool log,
                                ScalarType input_dtype, double alpha, double unscale,
                                int64_t masking) {
    const bool is_unrounded =
        masking != Masking::kNone && input_dtype == real_type(output.scalar_type());
    checked_input_dtype(grad, output, is_unrounded ? output.scalar_type() : input_dtype);
    const auto reduced = checked_dims(kBackwardChecks, output, dim);
    kBackwardChecks.that(
        masking == Masking::kNone || ((masking == Masking::kMask || masking == Masking::kCausal) &&
                                      !log && unscale == 1 && reduced.count() == 1),
        "masking must be 0, or 1 or 2 for an unscaled softmax over one dimension, but is ",
        masking);
    kBackwardChecks.that(masking != Masking::kCausal || are_matrix_rows(output, reduced),
                         "causal needs a softmax over the last of at least 2 dimensions");
    Tensor result =
        empty_like_operands(output.sym_sizes(), output, output.options().dtype(input_dtype));
    if (solve)
      solve({kBackwardChecks, output, grad, result, reduced, log, false, alpha, 0, unscale,
             static_cast<Masking>(masking)});
    return result;
  };
  const auto blend = [solve](const Tensor& out, const Tensor& input, IntArrayRef dim,
                             std::optional<ScalarType> dtype, bool log, std::string_view algo,
                             double alpha, double beta) {
    const Checks checks = forward_checks(log);
    const Tensor cast = cast_input(checks, input, dim, dtype);
    const auto reduced = checked_dims(checks, input, dim);
    const Call call{checks, cast, {}, out, reduced, log, is_fast(algo) && !log, alpha, beta};
    check_out(call, {"input", input}, dtype.value_or(input.scalar_type()), solve != nullptr);
    if (solve) solve(call);
  };
  const auto backward_blend =
      [solve](const Tensor& out, const Tensor& grad, const Tensor& output, IntArrayRef dim,
              bool log, std::optional<ScalarType> input_dtype, double alpha, double beta) {
        const ScalarType dtype = checked_input_dtype(grad, output, input_dtype);
        const Call call{
            kBackwardChecks, output, grad, out, checked_dims(kBackwardChecks, output, dim), log,
            false,           alpha,  beta};
        check_out(call, {"output", output}, dtype, solve != nullptr);
        check_out(call, {"grad", grad}, dtype, solve != nullptr);
        if (solve) solve(call);
      };
  add_entry(library, "_softmax", key, forward);
  add_entry(library, "_softmax_backward", key, backward);
  add_kernel(library, "_softmax_blend", key, blend);
  add_kernel(library, "_softmax_backward_blend", key, backward_blend);
  register_masked_entry(library, key, solve);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(
      m,
      "softmax(Tensor input, int[1] dim, ScalarType? dtype=None, *, str algo=\"accurate\", "
      "Scalar alpha=1) -> Tensor",
      TORCH_FN(softmax));
  define_composite(
      m,
      "log_softmax(Tensor input, int[1] dim, ScalarType? dtype=None, *, Scalar alpha=1) -> Tensor",
      TORCH_FN(log_softmax));
  define_composite(m,
                   "softmax_backward(Tensor grad, Tensor output, int[1] dim, *, bool log=False, "
                   "ScalarType? input_dtype=None, Scalar alpha=1) -> Tensor",
                   TORCH_FN(softmax_backward));
  define(m,
         "_softmax(Tensor input, int[1] dim, bool log, bool fast, float alpha, bool widen, "
         "bool contiguous) -> Tensor");
  define(
      m,
      "_softmax_backward(Tensor grad, Tensor output, int[1] dim, bool log, ScalarType input_dtype, "
      "float alpha, float unscale, int masking=0) -> Tensor");
  define(m,
         "_softmax_blend(Tensor(a!) out, Tensor input, int[1] dim, ScalarType? dtype, bool log, "
         "str algo, float alpha, float beta) -> ()");
  define(
      m,
      "_softmax_backward_blend(Tensor(a!) out, Tensor grad, Tensor output, int[1] dim, bool log, "
      "ScalarType? input_dtype, float alpha, float beta) -> ()");
  define(m,
         "_masked_softmax(Tensor input, Tensor? mask, int dim, float scale, bool causal, "
         "bool widen) -> Tensor");
  register_entry(m, kCpuEntryKey, solve_on_cpu);
  register_entry(m, c10::DispatchKey::Meta, nullptr);
}

}  // namespace hipgrad::softmax
