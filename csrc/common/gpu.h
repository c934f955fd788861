// What every GPU entry needs to go from tensors to a launch.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "common/device.h"
#include "common/dispatch.h"
#include "common/dry_run.h"
#include "common/torch_internals.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad {

// Makes a device current for the lifetime of this object, and runs problems on the device's current
// stream.
class Gpu {
 public:
  explicit Gpu(at::Device device)
      : guard_(device),
        dry_run_(DryRun::current()),
        queue_{limits_for(device), device.is_cpu() ? nullptr : internals::current_stream(device),
               dry_run_ ? &dry_run_->launches : nullptr} {}

  const hip::Limits& limits() const { return queue_.limits; }
  const hip::Queue& queue() const { return queue_; }

  // Plans a problem of any family, and runs it with the workspace that the plan asks for.
  template <class Problem>
  void solve(const Problem& problem) const {
    solve(problem, plan(problem, queue_.limits));
  }

  template <class Problem, class Plan>
  void solve(const Problem& problem, const Plan& chosen) const {
    if (dry_run_) {
      dry_run_->needs_workspace(chosen.workspace_bytes);
      alignas(hip::kVectorBytes) char never_touched = 0;
      return run(problem, chosen, &never_touched, queue_);
    }
    at::Tensor workspace;
    if (chosen.workspace_bytes > 0) {
      const auto bytes = at::TensorOptions(guard_.current_device()).dtype(at::kByte);
      workspace = at::empty({chosen.workspace_bytes}, bytes);
    }
    run(problem, chosen, workspace.defined() ? workspace.mutable_data_ptr() : nullptr, queue_);
  }

 private:
  c10::DeviceGuard guard_;
  DryRun* dry_run_;
  hip::Queue queue_;
};

// Whether torch's own float32 products would use TF32 on this card.
inline bool uses_tf32(const hip::Limits& limits) {
  return limits.has_tf32 &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

// `dtype` must already have been checked to be float16, bfloat16, float32 or float64.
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

inline void* mutable_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

// The stride of dimension `dim` (negative: counted from the end) after broadcasting.
inline int64_t broadcast_stride(const at::Tensor& tensor, int64_t dim) {
  const bool present = tensor.defined() && -dim <= tensor.dim() && tensor.size(dim) != 1;
  return present ? tensor.stride(dim) : 0;
}

}  // namespace hipgrad
