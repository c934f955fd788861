// The public operators kernel_matmul and kernel_logsumexp, which check their arguments and convert
// them to the form that _kernel_product takes.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <c10/util/accumulate.h>

#include "common/layout.h"
#include "kernel_sums/ops.h"
#include "points/sides.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;

int64_t profile_named(std::string_view kernel, const Checks& checks) {
  return std::apply(
      [&](auto... profiles) {
        return static_cast<int64_t>(checks.one_of("kernel", kernel, {profiles.kName...}));
      },
      hip::kernel_sums::Profiles{});
}

// Returns the lengthscales' batch dimensions.
c10::SymIntArrayRef checked_lengthscales(const Tensor& lengthscales, const Tensor& x1,
                                         c10::SymIntArrayRef batch, const Checks& checks) {
  checks.floating({"lengthscale", lengthscales});
  if (lengthscales.dim() > 0 || !lengthscales.is_cpu())
    checks.same_device({"lengthscale", lengthscales}, {"x1", x1});
  const auto shape = lengthscales.sym_sizes();
  const auto own_batch = shape.slice(0, std::max<int64_t>(lengthscales.dim() - 2, 0));
  checks.that(expands_to(shape.slice(own_batch.size()), {1, x1.sym_size(-1)}) &&
                  broadcasts(batch, own_batch),
              "lengthscale must have one value, or one for each of ", x1.sym_size(-1),
              " features, in a shape that broadcasts to (..., 1, ", x1.sym_size(-1),
              ") with the batch ", batch, ", but has shape ", shape);
  return own_batch;
}

// Returns the lengthscales as rows on the device of `x`. The row is empty if no tensor is given.
Tensor as_rows(const OptionalTensor& lengthscales, const Tensor& x) {
  if (!lengthscales) return x.new_empty({1, 0});
  Tensor real = lengthscales->to(x.scalar_type());
  if (real.dim() >= 2) return real;
  // A zero-dimensional CPU tensor is multiplied by a 1 on the device. Its value then travels as a
  // kernel argument, which avoids a host-to-device copy.
  return (real.device() == x.device() ? real : x.new_ones({}) * real)
      .reshape_symint({1, real.sym_numel()});
}

// Gives the padding of `points` values that add nothing, and the coordinates of the set's first
// point. Unlike zeros, those are near the data, so they do not move the centre of the matrix cores.
void hide_padding(Tensor& points, Tensor& values, const Tensor& lengths, bool log) {
  const Tensor is_real =
      at::arange(at::Scalar(points.sym_size(-2)), lengths.options()).unsqueeze(-1) <
      lengths.unsqueeze(-1).unsqueeze(-1);
  const Tensor first = points.detach().slice(-2, 0, 1).nan_to_num(0, 0, 0);
  points = at::where(is_real, points, at::where(is_real.slice(-2, 0, 1), first, 0));
  values = at::where(is_real, values, log ? -INFINITY : 0);
}

// `weights` are the values, or with `log` the bias.
Tensor sum_over_pairs(const Tensor& first, const Tensor& second, const OptionalTensor& weights,
                      bool log, std::string_view kernel, double lengthscale,
                      const OptionalTensor& lengthscales, std::optional<int64_t> self_offset,
                      const OptionalTensor& lengths) {
  const Checks checks(log ? "kernel_logsumexp" : "kernel_matmul");
  checks.strided({"x1", first});
  const c10::DeviceType device = first.device().type();
  const bool autocasts =
      at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
  const auto cast = [&](const Tensor& x) { return autocasts ? autocast_points(x) : x; };
  const Tensor x1 = cast(first), x2 = cast(second);
  check_points({x1, x2}, {2, false}, checks);
  const int64_t profile = profile_named(kernel, checks);
  checks.that(lengthscale > 0, "lengthscale must be positive, but is ", lengthscale);

  const c10::SymInt points = x2.sym_size(-2);
  Tensor values = log && !weights ? x2.new_zeros({1}).expand_symint({points})
                                  : cast(weights.value_or(Tensor()));
  const Argument named{log ? "bias" : "values", values};
  checks.floating(named);
  checks.same_device(named, {"x1", x1});
  if (!log) checks.has_dtype(named, x1.scalar_type());
  const bool has_columns = !log && values.dim() != 1;
  const int64_t own_dims = has_columns ? 2 : 1;
  c10::SymDimVector shape = batch_shape({x1, x2}, checks);
  checks.that(values.dim() >= own_dims && values.sym_size(-own_dims) == points &&
                  broadcasts(shape, values.sym_sizes().slice(0, values.dim() - own_dims)),
              named.name, " must have the shape (..., ", points, has_columns ? ", c)" : ")",
              " for x2 of shape ", x2.sym_sizes(), ", but has shape ", values.sym_sizes());
  shape = at::infer_size_symdimvector(shape, values.sym_sizes().slice(0, values.dim() - own_dims));
  if (!has_columns) values = values.unsqueeze(-1);
  if (lengthscales)
    shape =
        at::infer_size_symdimvector(shape, checked_lengthscales(*lengthscales, x1, shape, checks));

  const at::ScalarType real =
      x1.is_cpu() && !target().is_emulated() ? at::kDouble : real_type(x1.scalar_type());
  const Tensor x = x1.to(real);
  Tensor y = x2.to(real);
  values = values.to(real);
  if (lengths) {
    check_lengths({"lengths", *lengths}, {"x2", x2}, shape, checks);
    hide_padding(y, values, lengths_in_range({"lengths", *lengths}, {"x2", x2}, checks), log);
  }
  const c10::SymInt entries = c10::multiply_integers(shape);
  const auto in_one_batch = [&](const Tensor& side) {
    c10::SymDimVector whole = shape;
    whole.append({side.sym_size(-2), side.sym_size(-1)});
    return side.expand_symint(whole).reshape_symint(
        {entries, side.sym_size(-2), side.sym_size(-1)});
  };
  const Tensor found =
      product_op().call(in_one_batch(x), in_one_batch(y), in_one_batch(values),
                        in_one_batch(as_rows(lengthscales, x)), log, profile, lengthscale,
                        self_offset.has_value(), self_offset.value_or(0))[0];
  shape.push_back(x1.sym_size(-2));
  if (has_columns) shape.push_back(values.sym_size(-1));
  return found.reshape_symint(shape).to(x1.scalar_type());
}

template <bool kLog, class Weights>
Tensor with_tensor(const Tensor& x1, const Tensor& x2, const Weights& weights,
                   std::string_view kernel, const Tensor& lengthscale, bool exclude_self,
                   const OptionalTensor& lengths) {
  return sum_over_pairs(x1, x2, weights, kLog, kernel, 1, lengthscale,
                        exclude_self ? std::optional<int64_t>(0) : std::nullopt, lengths);
}

template <bool kLog, class Weights>
Tensor with_number(const Tensor& x1, const Tensor& x2, const Weights& weights,
                   std::string_view kernel, const at::Scalar& lengthscale, bool exclude_self,
                   const OptionalTensor& lengths) {
  const double number =
      Checks(kLog ? "kernel_logsumexp" : "kernel_matmul").real("lengthscale", lengthscale);
  return sum_over_pairs(x1, x2, weights, kLog, kernel, number, {},
                        exclude_self ? std::optional<int64_t>(0) : std::nullopt, lengths);
}

template <bool kLog, class Weights>
void define_public(torch::Library& library, const std::string& name, const std::string& weights) {
  const std::string head = "(Tensor x1, Tensor x2, " + weights + ", *, str kernel=\"gaussian\", ";
  const std::string tail = ", bool exclude_self=False, Tensor? lengths=None) -> Tensor";
  define_composite(library, name + head + "Tensor lengthscale" + tail, with_tensor<kLog, Weights>);
  define_composite(library, name + ".Scalar" + head + "Scalar lengthscale=1.0" + tail,
                   with_number<kLog, Weights>);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_public<false, Tensor>(m, "kernel_matmul", "Tensor values");
  define_public<true, OptionalTensor>(m, "kernel_logsumexp", "Tensor? bias=None");
  // DTensor shards call this operator. A shard need not start at row 0, so it passes a
  // `self_offset`.
  define_composite(
      m,
      "_sum_over_pairs(Tensor x1, Tensor x2, Tensor? weights, bool log, str kernel, "
      "float lengthscale, Tensor? lengthscales, int? self_offset, Tensor? lengths) -> Tensor",
      TORCH_FN(sum_over_pairs));
}

}  // namespace hipgrad::kernel_sums
