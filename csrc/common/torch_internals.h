// All uses of PyTorch's private APIs. A new PyTorch release can break only this module, and
// tests/test_torch_internals.py has a test for each behaviour that the module relies on.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace hipgrad::internals {

// The current cudaStream_t or hipStream_t of a GPU.
void* current_stream(at::Device device);

// Forward-mode differentiation. tangent_of() returns an undefined tensor if there is no tangent.
inline const at::Tensor& tangent_of(const at::Tensor& tensor) { return tensor._fw_grad(0); }
inline at::Tensor primal_of(const at::Tensor& tensor) { return tensor._fw_primal(0); }
inline void set_tangent(const at::Tensor& tensor, const at::Tensor& tangent) {
  tensor._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

// While this guard lives, a C++ autograd Function may be applied to dual tensors and under
// torch.func, where PyTorch otherwise raises an error. This is correct only for a Function that
// runs no operator in its forward(), and whose caller sets the tangents.
class AllowCppFunction {
 public:
  AllowCppFunction() : transforms_(std::move(at::functorch::functorchTLSAccessor())) {}
  AllowCppFunction(const AllowCppFunction&) = delete;
  AllowCppFunction& operator=(const AllowCppFunction&) = delete;
  ~AllowCppFunction() { at::functorch::functorchTLSAccessor() = std::move(transforms_); }

 private:
  std::unique_ptr<at::functorch::FuncTorchTLSBase> transforms_;
  c10::AutoFwGradMode no_tangents_{false};
};

// Saves tensors and settings for the backward of `Function`, after its apply() has returned
// `result`.
template <class Function>
void save_after_apply(const at::Tensor& result, std::vector<at::Tensor> tensors,
                      c10::IValue settings) {
  auto& node = static_cast<torch::autograd::CppNode<Function>&>(*result.grad_fn());
  node.ctx_.saved_data["settings"] = std::move(settings);
  node.ctx_.save_for_backward(std::move(tensors));
  node.save_variables_to_ctx();
}

// The innermost level of torch.vmap, or of the older vmap behind `is_grads_batched` and
// `vectorize`.
class VmapLevel {
 public:
  // Returns nullopt if the innermost level maps none of `tensors`. `key` is FuncTorchBatched or
  // Batched.
  static std::optional<VmapLevel> innermost(c10::DispatchKey key, at::TensorList tensors);

  const c10::SymInt& size() const { return size_; }
  bool maps(const at::Tensor& tensor) const;
  // Returns the tensor with the mapped dimension first. A tensor that this level does not map is
  // expanded along that dimension.
  at::Tensor unwrap(const at::Tensor& tensor) const;
  // The inverse of unwrap(): the first dimension becomes the mapped dimension.
  at::Tensor wrap(const at::Tensor& tensor) const;

 private:
  VmapLevel(bool legacy, int64_t level, c10::SymInt size)
      : legacy_(legacy), level_(level), size_(std::move(size)) {}

  bool legacy_;
  int64_t level_;
  c10::SymInt size_;
};

// Whether a tensor is an ordinary strided tensor. It must not be a wrapper or a dispatch subclass,
// and must have no dimension names and no conjugate or negative bit.
bool is_plain(const at::Tensor& tensor);

// Whether saved tensors pass through hooks, as they do in a checkpoint.
bool has_saved_tensor_hooks();

// Whether the backward that is running may overwrite what its node saved: the graph will be freed,
// the defined ones of `tensors` are plain, and no dispatch mode is recording.
bool may_overwrite_saved(at::TensorList tensors);
// Makes a later backward that needs this saved tensor raise.
void mark_as_modified(const at::Tensor& tensor);

// Makes each access to the memory of a tensor that has none raise with this message.
void forbid_reads(const at::Tensor& tensor, std::string message);

// A call on its way to one of ATen's kernels.
struct Intercepted {
  const c10::FunctionSchema& schema;  // NOLINT(*-ref-data-members): It lives for one call.
  c10::ArrayRef<c10::IValue> arguments;
  bool plain;  // whether all tensor arguments pass is_plain(), and no dispatch mode is active
  // Runs the original kernel and discards its result. The argument stack is left unchanged.
  c10::function_ref<void()> run_original;
};

// Returns the operator's result, or an undefined tensor to pass the call on to the original kernel.
using Handler = std::function<at::Tensor(const Intercepted&)>;

// Puts `handler` in front of the kernel that an operator has for `key`, until the process ends.
// `key` is a backend key or a backend's autograd key, and `name` may end in a dot and an overload's
// name. The handler sees calls while `active` is set. It sees no calls if another library has a
// kernel at the key where the override would go. Calls of this function must be serialized, but
// other threads may be running the operator meanwhile.
void override_kernel(const std::string& name, c10::DispatchKey key, const std::atomic<bool>& active,
                     Handler handler);

}  // namespace hipgrad::internals
