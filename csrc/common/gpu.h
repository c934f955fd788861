// What every GPU entry needs to go from tensors to a launch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <utility>

#include "common/target.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad {

// Makes a device current while it lives.
class Gpu {
 public:
  explicit Gpu(at::Device device)
      : guard_(device), queue_{hip::limits_of(device.index()), current_stream(device)} {}

  const hip::Queue& queue() const { return queue_; }

  // Plans a problem of any family, and runs it with the scratch memory that the plan asks for.
  template <class Problem>
  void solve(const Problem& problem) const {
    const auto chosen = plan(problem, queue_.limits);
    at::Tensor scratch;
    if (chosen.scratch_bytes > 0) {
      const auto bytes = at::TensorOptions(guard_.current_device()).dtype(at::kByte);
      scratch = at::empty({chosen.scratch_bytes}, bytes);
    }
    run(problem, chosen, scratch.defined() ? scratch.mutable_data_ptr() : nullptr, queue_);
  }

 private:
  static void* current_stream(at::Device device) {
    if (device.is_cpu()) return nullptr;
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  }

  c10::DeviceGuard guard_;
  hip::Queue queue_;
};

// For a type that was checked to be one of the four.
inline hip::DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return hip::DType::kFloat16;
    case at::kBFloat16:
      return hip::DType::kBFloat16;
    case at::kFloat:
      return hip::DType::kFloat32;
    default:
      return hip::DType::kFloat64;
  }
}

inline hip::DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

inline const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

// The stride of dimension `dim` (negative: counted from the end) after broadcasting.
inline int64_t broadcast_stride(const at::Tensor& tensor, int64_t dim) {
  const bool present = tensor.defined() && -dim <= tensor.dim() && tensor.size(dim) != 1;
  return present ? tensor.stride(dim) : 0;
}

template <class Function>
torch::CppFunction on_gpu(Function&& function) {
  return torch::dispatch(kernel_key(), std::forward<Function>(function));
}

}  // namespace hipgrad
