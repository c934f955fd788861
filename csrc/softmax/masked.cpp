// masked_softmax: its checks, derivatives and batching rule. It shares softmax's CPU and GPU
// entries.
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "common/batching.h"
#include "common/function.h"
#include "common/layout.h"
#include "elementwise/ops.h"
#include "softmax/jacobian.h"

namespace hipgrad::softmax {
namespace {

using at::ScalarType;
using at::Tensor;
using at::TensorList;

constexpr Checks kMaskedChecks("masked_softmax");

const auto& masked_op() {
  static const auto op =
      find_op<Tensor(const Tensor& input, const OptionalTensor& mask, int64_t dim, double scale,
                     bool causal, bool widen)>("hipgrad::_masked_softmax");
  return op;
}

Masking masking_of(bool causal) { return causal ? Masking::kCausal : Masking::kMask; }

void check_mask(const Tensor& mask, const Tensor& input) {
  kMaskedChecks.strided({"mask", mask});
  kMaskedChecks.same_device({"mask", mask}, {"input", input});
  if (mask.scalar_type() != at::kBool)
    kMaskedChecks.float_type("a mask that is not bool", mask.scalar_type());
  kMaskedChecks.that(expands_to(mask.sym_sizes(), input.sym_sizes()),
                     "mask must broadcast to the shape of input, ", input.sym_sizes(), ", but has ",
                     mask.sym_sizes());
}

bool kernels_read(const Tensor& mask, const Tensor& input) {
  const ScalarType dtype = mask.scalar_type();
  return dtype == at::kBool || dtype == input.scalar_type() ||
         dtype == real_type(input.scalar_type());
}

// Returns `mask` combined with an explicit causal mask.
Tensor with_diagonal(const OptionalTensor& mask, const Tensor& input) {
  Tensor shown =
      at::ones_symint(input.sym_sizes().slice(input.dim() - 2), input.options().dtype(at::kBool))
          .tril();
  if (!mask) return shown;
  return mask->is_floating_point()
             ? at::where(shown, *mask, -std::numeric_limits<double>::infinity())
             : shown.logical_and(*mask);
}

Tensor masked_softmax(const Tensor& input, const OptionalTensor& given, int64_t dim,
                      std::optional<ScalarType> dtype, double scale, bool is_causal) {
  const Tensor cast = cast_input(kMaskedChecks, input, dim, dtype);
  OptionalTensor mask = given;
  if (mask) {
    check_mask(*mask, input);
    if (!kernels_read(*mask, cast)) mask = mask->to(real_type(cast.scalar_type()));
  }
  kMaskedChecks.that(!is_causal || input.dim() >= 2,
                     "is_causal needs an input of at least 2 dimensions, but it has ", input.dim());
  if (is_causal && !are_matrix_rows(input, checked_dims(kMaskedChecks, input, dim))) {
    mask = with_diagonal(mask, input);
    is_causal = false;
  }
  return masked_op().call(cast, mask, dim, scale, is_causal, dtype && *dtype != cast.scalar_type());
}

// The rule for differentiating _masked_softmax. Its inputs are the input and the additive mask. The
// base class is the Jacobian with respect to the input, whose `alpha` is the scale.
struct MaskedSoftmax : Jacobian {
  c10::SymDimVector mask_shape;
  ScalarType mask_dtype;

  auto settings() { return std::tuple_cat(Jacobian::settings(), std::tie(mask_shape, mask_dtype)); }
  static Tensors saved(TensorList /*inputs*/, TensorList results) { return results.vec(); }

  Jacobian of_mask() const {
    Jacobian unscaled = *this;
    unscaled.alpha = 1;
    return unscaled;
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    Tensors found(2);
    if (needs[0]) found[0] = vector_jacobian(grads[0], saved[0], input_dtype);
    if (!needs[1]) return found;
    // The terms of a broadcast mask's gradient stay in the arithmetic type, so that only their sum
    // is rounded.
    const bool is_summed = saved[0].sym_sizes() != c10::SymIntArrayRef(mask_shape);
    const ScalarType dtype = is_summed ? real_type(mask_dtype) : mask_dtype;
    const Tensor terms = needs[0] && alpha == 1 && dtype == input_dtype
                             ? found[0]
                             : of_mask().vector_jacobian(grads[0], saved[0], dtype);
    found[1] = elementwise::sum_to(terms, mask_shape, mask_dtype, /*alpha=*/1);
    return found;
  }

  Tensors jvp(TensorList /*inputs*/, TensorList results, TensorList tangents) const {
    const Tensor& output = results[0];
    const Tensor total = tangents[0].defined() ? jacobian_vector(tangents[0], output) : Tensor();
    if (!tangents[1].defined()) return {total};
    return {sum_of(
        total, of_mask().jacobian_vector(tangents[1].expand_symint(output.sym_sizes()), output))};
  }
};

Tensor masked_forward(const Tensor& input, const OptionalTensor& mask, int64_t dim, double scale,
                      bool causal, bool widen) {
  Tensor result = call_below_autograd(masked_op(), input, mask, dim, scale, causal, widen);
  const Tensor additive = mask && mask->is_floating_point() ? *mask : Tensor();
  const Tensor& shaped = additive.defined() ? additive : input;
  differentiate(
      MaskedSoftmax{{{dim}, /*log=*/false, input.scalar_type(), scale, 1, masking_of(causal)},
                    c10::SymDimVector(shaped.sym_sizes()),
                    shaped.scalar_type()},
      {input, additive}, result);
  return result;
}

Tensor batched(const Batch& batch, const Tensor& input, const OptionalTensor& mask, int64_t dim,
               double scale, bool causal, bool widen) {
  const int64_t rank = std::max<int64_t>(input.dim(), 1);
  const OptionalTensor masks = mask && batch.maps(*mask) ? batch.first(*mask, rank) : mask;
  const Tensor result =
      masked_op().call(batch.first(input, 1), masks, after_mapped(dim)[0], scale, causal, widen);
  return input.dim() == 0 ? result.squeeze(1) : result;
}

Tensor under_autocast(const Tensor& input, const OptionalTensor& mask, int64_t dim,
                      std::optional<ScalarType> dtype, double scale, bool is_causal) {
  return masked_softmax(input, mask, dim, autocast_dtype(input, dtype), scale, is_causal);
}

}  // namespace

void register_masked_entry(torch::Library& library, c10::DispatchKey key,
                           void (*solve)(const Call&)) {
  const auto entry = [solve](const Tensor& input, const OptionalTensor& mask, int64_t dim,
                             double scale, bool causal, bool widen) {
    kMaskedChecks.floating({"input", input});
    const auto reduced = checked_dims(kMaskedChecks, input, dim);
    if (mask) check_mask(*mask, input);
    kMaskedChecks.that(!mask || kernels_read(*mask, input),
                       "mask must be bool, or have the input's type or its arithmetic type");
    kMaskedChecks.that(!causal || are_matrix_rows(input, reduced),
                       "causal needs a softmax over the last of at least 2 dimensions");
    const ScalarType dtype = widen ? real_type(input.scalar_type()) : input.scalar_type();
    Tensor result = empty_like_operands(input.sym_sizes(), input, input.options().dtype(dtype));
    if (solve) {
      solve({.checks = kMaskedChecks,
             .input = input,
             .result = result,
             .reduced = reduced,
             .masking = masking_of(causal),
             .scale = scale,
             .mask = mask.value_or(Tensor())});
    }
    return result;
  };
  add_entry(library, "_masked_softmax", key, entry);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m,
                   "masked_softmax(Tensor input, Tensor? mask=None, int dim=-1, ScalarType? "
                   "dtype=None, *, float scale=1.0, bool is_causal=False) -> Tensor",
                   TORCH_FN(masked_softmax));
  add_kernel(m, "masked_softmax", c10::DispatchKey::AutocastCUDA, TORCH_FN(under_autocast));
  add_kernel(m, "_masked_softmax", c10::DispatchKey::Autograd, TORCH_FN(masked_forward));
  add_batching_rule(m, "_masked_softmax", masked_op, batched);
}

}  // namespace hipgrad::softmax
