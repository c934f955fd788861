// The GPU entry: describes a call to the kernels.
#include "common/gpu.h"

#include "elementwise/ops.h"
#include "hip/elementwise/elementwise.h"
#include "reorder/ops.h"

namespace hipgrad::elementwise {
namespace {

using at::Tensor;
namespace kernels = hip::elementwise;

// Whether `source` is so large, and so far from the order of `target`, that it is faster to reorder
// it into the target first and to work there in place.
bool crosses(const Tensor& source, const Tensor& target) {
  constexpr int64_t kLeastElements = 1 << 16, kLineBytes = 128;
  if (!source.defined() || !target.defined() || target.numel() < kLeastElements ||
      source.sizes() != target.sizes() || source.dtype() != target.dtype()) {
    return false;
  }
  bool scattered = false;
  bool has_inner = false;
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    if (source.size(dim) == 1) continue;
    scattered |=
        target.stride(dim) == 1 && source.stride(dim) * source.element_size() >= kLineBytes;
    has_inner |= source.stride(dim) == 1;
  }
  return scattered && has_inner;
}

kernels::Source describe(const Tensor& source, double number) {
  if (!source.defined()) return {nullptr, number};
  return {source.const_data_ptr(), 0, dtype_of(source), source.element_size() == 1};
}

void solve(const Call& call) {
  const bool backward = call.grad.defined();
  const Tensor& full = backward ? call.grad : call.results[0];
  if (full.numel() == 0) {
    for (const Tensor& result : call.results) {
      if (result.defined()) result.zero_();
    }
    return;
  }
  const Gpu gpu(full.device());

  std::array<Tensor, 3> sources{call.operands[0], call.operands[1], call.grad};
  std::array<double, 3> numbers{call.number.toDouble(), call.number.toDouble(), 0};
  bool reordered = false;
  const bool other_is_full = call.results[1].defined() && call.results[1].sizes() == full.sizes();
  const Tensor& target = call.results[other_is_full ? 1 : 0];
  for (const size_t index : {2, 0, 1}) {
    Tensor& source = sources[index];
    if (!source.defined()) continue;
    if (source.device() != full.device()) {
      numbers[index] = std::exchange(source, {}).item().toDouble();
    } else if (!source.is_floating_point() && source.dtype() != at::kBool &&
               source.dtype() != at::kByte) {
      source = source.to(source.dim() == 0 ? at::kDouble : full.scalar_type());
    }
    if (!reordered && crosses(source, target) && target.sizes() == full.sizes()) {
      reorder::copy_on_gpu(target, source);
      source = target;
      reordered = true;
    }
  }

  const auto target_of = [&](size_t side) {
    const Tensor& result = call.results[side];
    return result.defined() ? kernels::Target{result.mutable_data_ptr(), dtype_of(result)}
                            : kernels::Target{};
  };
  hip::Dims<5> dims;
  for (int64_t place = full.dim() - 1; place >= 0; --place) {
    const int64_t dim = (call.order.empty() ? place : call.order[place]) - full.dim();
    dims.push_back({full.size(dim),
                    {broadcast_stride(sources[0], dim), broadcast_stride(sources[1], dim),
                     broadcast_stride(sources[2], dim), broadcast_stride(call.results[0], dim),
                     broadcast_stride(call.results[1], dim)}});
  }
  dims = backward ? hip::merged(std::move(dims))
                  : hip::in_memory_order(std::move(dims), kernels::kLeftTarget);
  // A single element is its own sum, which can be stored in any type.
  if (dims.empty()) dims.push_back({1, {}});
  if (!backward) dims[0].stride[kernels::kLeftTarget] = 1;
  gpu.solve(kernels::Problem{.operation = call.operation,
                             .alpha = call.alpha,
                             .dtype = dtype_of(full),
                             .backward = backward,
                             .sources = {describe(sources[0], numbers[0]),
                                         describe(sources[1], numbers[1]), describe(sources[2], 0)},
                             .targets = {target_of(0), target_of(1)},
                             .dims = std::move(dims)});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), solve); }

}  // namespace hipgrad::elementwise
