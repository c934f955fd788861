#include "common/checks.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/overflows.h>

#include <algorithm>

#include "common/dry_run.h"
#include "common/target.h"
#include "common/torch_internals.h"

namespace hipgrad {
namespace {

// Returns the dtype's name as Python spells it.
std::string name_of(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

}  // namespace

void Checks::in_range(std::string_view name, int64_t dim, int64_t rank) const {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, "hipgrad.", op_, ": ", name, " must be in [", -rank,
                    ", ", rank - 1, "], but is ", dim);
}

size_t Checks::one_of(std::string_view name, std::string_view value,
                      std::initializer_list<std::string_view> choices) const {
  const size_t place = std::ranges::find(choices, value) - choices.begin();
  TORCH_CHECK_VALUE(place < choices.size(), "hipgrad.", op_, ": ", name, " must be one of \"",
                    c10::Join("\", \"", choices), "\", but is \"", value, '"');
  return place;
}

double Checks::real(std::string_view name, const at::Scalar& number) const {
  that(!number.isComplex(), name, " must be real, but is complex");
  return number.toDouble();
}

double Checks::factor(std::string_view name, const at::Scalar& number, at::ScalarType dtype) const {
  const double value = real(name, number);
  that(dtype == at::kDouble || !c10::overflows<float>(value), name,
       " must be within the range of float32, but is ", value);
  return value;
}

void Checks::strided(Argument argument) const {
  TORCH_CHECK_TYPE(argument.tensor.defined(), "hipgrad.", op_, ": ", argument.name,
                   " must be a tensor, but is None");
  that(!argument.tensor.is_nested(), argument.name, " must be a dense tensor, but is nested");
  that(argument.tensor.layout() == at::kStrided, argument.name,
       " must be a dense tensor, but has layout ", argument.tensor.layout());

  // FSDP frees a parameter by resizing its storage, which leaves the shape as it was.
  const at::Tensor& tensor = argument.tensor;
  if (!internals::is_plain(tensor) || tensor.is_meta()) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  that(tensor.storage().nbytes() >= needed, argument.name, " needs a storage of ", needed,
       " bytes, but its storage has ", tensor.storage().nbytes());
}

void Checks::float_type(std::string_view name, at::ScalarType dtype) const {
  if (is_float(dtype)) return;
  that(false, name, " must be float16, bfloat16, float32 or float64, but is ", name_of(dtype));
}

void Checks::floating(Argument argument) const {
  strided(argument);
  float_type(argument.name, argument.tensor.scalar_type());
}

void Checks::same_device(Argument argument, Argument reference) const {
  that(argument.tensor.device() == reference.tensor.device(), argument.name,
       " must be on the device of ", reference.name, ", ", reference.tensor.device(),
       ", but is on ", argument.tensor.device());
}

void Checks::has_dtype(Argument argument, at::ScalarType dtype) const {
  if (argument.tensor.scalar_type() == dtype) return;
  that(false, argument.name, " must have dtype ", name_of(dtype), ", but has ",
       name_of(argument.tensor.scalar_type()));
}

void Checks::has_shape(Argument argument, c10::SymIntArrayRef shape) const {
  that(argument.tensor.sym_sizes() == shape, argument.name, " must have shape ", shape,
       ", but has ", argument.tensor.sym_sizes());
}

void Checks::matches(Argument argument, Argument reference, c10::SymIntArrayRef shape,
                     at::ScalarType dtype) const {
  strided(argument);
  same_device(argument, reference);
  has_shape(argument, shape);
  has_dtype(argument, dtype);
}

bool Checks::runs_on_cpu(const at::Tensor& tensor) const {
  that(tensor.is_cpu(), "this build has no kernels for tensors on ", tensor.device(),
       ". For an AMD or NVIDIA GPU, set HIPGRAD_TARGET to rocm or cuda. ", kRebuild);
  return !DryRun::skips("aten");
}

}  // namespace hipgrad
