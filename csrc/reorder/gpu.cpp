// The GPU entry. It translates a copy into a Problem for the kernels.
#include "reorder/gpu.h"

#include <c10/util/TypeCast.h>

#include "common/gpu.h"

namespace hipgrad::reorder {

hip::reorder::Problem describe(const at::Tensor& target, const at::Tensor& source) {
  using hip::reorder::kTarget;
  const bool padded = target.sizes() != source.sizes();
  hip::Dims<2> dims;
  for (int64_t dim = 0; dim < target.dim() - (padded ? 1 : 0); ++dim) {
    dims.push_back({target.size(dim), {source.stride(dim), target.stride(dim)}});
  }
  dims = hip::in_memory_order(std::move(dims), kTarget);
  if (padded) {
    dims.insert(dims.begin(), {target.size(-1), {source.stride(-1), 1}});
  } else if (dims[0].stride[kTarget] != 1) {
    dims.insert(dims.begin(), {1, {0, 1}});
  }
  const auto* storage = static_cast<const char*>(source.storage().data());
  std::optional<hip::reorder::Conversion> conversion;
  if (source.dtype() != target.dtype()) {
    // PyTorch's releases differ in this. The value is just above a tie, which float32 makes exact.
    const bool rounds_once = static_cast<float>(c10::convert<at::BFloat16>(0x1.01000001p0)) > 1;
    conversion = {dtype_of(source), dtype_of(target), rounds_once};
  }
  return {.element_bytes = static_cast<int>(source.element_size()),
          .conversion = conversion,
          .source = source.const_data_ptr(),
          .readable_end = storage + source.storage().nbytes(),
          .target = target.mutable_data_ptr(),
          .dims = dims,
          .present = padded ? source.size(-1) : dims[0].size};
}

void copy_on_gpu(const at::Tensor& target, const at::Tensor& source) {
  if (target.numel() > 0) Gpu(source.device()).solve(describe(target, source));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), copy_on_gpu); }

}  // namespace hipgrad::reorder
