#include "common/torch_internals.h"

// This must come before the legacy header, which would make its calls ambiguous.
#include <ATen/functorch/BatchedTensorImpl.h>
// The rest.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/_add_batch_dim.h>
#include <ATen/ops/_remove_batch_dim.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <utility>

// PyTorch's GPU library defines this function for both vendors. The symbol is weak so that a GPU
// build of hipgrad can be imported under a CPU build of PyTorch.
extern "C" [[gnu::weak, gnu::visibility("default")]] int32_t aoti_torch_get_current_cuda_stream(
    int32_t device_index, void** stream);

namespace hipgrad::internals {
namespace {

using c10::DispatchKey;

// An override is a dispatcher kernel that runs in front of an ATen operator's kernel. Other
// libraries add and remove kernels at any time, and so does PyTorch's own Python code. So an
// override looks up the next kernel on every call.
//
// An override replaces no kernel. For a backend, it is registered at BackendSelect, the last key
// before the backends. For a backend's autograd key, it is registered at that key, which is free
// because ATen registers under alias keys.
struct Override {
  const std::atomic<bool>* active;
  Handler handler;
  DispatchKey key, backend;
  // Only an override at an autograd key has this field, which is the kernel that the key resolved
  // to before the override. A kernel that is registered later under an alias key may have captured
  // this override as the original kernel that it wraps. When that kernel calls back into the
  // override, the call goes to `wrapped`, so that it does not recurse.
  std::optional<c10::SafeKernelFunction> wrapped;

  static constexpr c10::DispatchKeySet kBackends{c10::DispatchKeySet::FULL_AFTER,
                                                 DispatchKey::BackendSelect};

  // Calls the kernel that the dispatcher would choose without this override.
  void call_next(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) const {
    if (!wrapped) return op.redispatchBoxed(keys & kBackends, stack);
    thread_local const Override* calling = nullptr;
    if (calling == this) return wrapped->callBoxed(op, keys, stack);
    constexpr DispatchKey kComposite = DispatchKey::CompositeImplicitAutograd;
    const bool is_composite =
        op.hasKernelForDispatchKey(kComposite) && !op.hasKernelForDispatchKey(backend);
    const DispatchKey alias = is_composite ? kComposite : DispatchKey::Autograd;
    if (!op.hasKernelForDispatchKey(alias) || op.isKernelFallthroughKernel(alias))
      return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    const auto restore =
        c10::make_scope_exit([outer = std::exchange(calling, this)] { calling = outer; });
    op.callBoxedForDispatchKey(alias, *stack);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (!*active || (key == backend && (keys & kBackends).highestPriorityTypeId() != backend))
      return call_next(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const bool plain = !keys.has(DispatchKey::Python) &&
                       std::ranges::all_of(arguments, [](const c10::IValue& argument) {
                         return !argument.isTensor() || is_plain(argument.toTensor());
                       });
    const auto run_original = [&] {
      torch::jit::Stack copy = arguments.vec();
      call_next(op, keys, &copy);
    };
    at::Tensor result = handler({op.schema(), arguments, plain, run_original});
    if (!result.defined()) return call_next(op, keys, stack);
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(result));
  }
};

// The dispatcher reads its table without a lock, so while a kernel is being registered another
// thread may see the new function beside the old functor. Each override therefore has a function of
// its own, which needs no functor. Overrides are never destroyed.
constexpr size_t kMostOverrides = 64;
std::array<std::atomic<const Override*>, kMostOverrides> overrides;

template <size_t kSlot>
void call_override(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  (*overrides[kSlot])(op, keys, stack);
}

template <size_t... kSlots>
torch::CppFunction kernel_of_slot(size_t slot, std::index_sequence<kSlots...> /*slots*/) {
  constexpr std::array<torch::CppFunction (*)(), kMostOverrides> kMakers{
      torch::CppFunction::makeFromBoxedFunction<call_override<kSlots>>...};
  return kMakers[slot]();
}

// Returns the level of the running torch.func transform. The C++ header for that needs a library
// that PyTorch does not ship, so this function asks Python.
int64_t current_transform_level() {
  const pybind11::gil_scoped_acquire locked;
  const auto level = pybind11::module_::import("torch._C._functorch").attr("maybe_current_level")();
  TORCH_CHECK(!level.is_none(), "hipgrad: a batched tensor has escaped from its vmap");
  return level.cast<int64_t>();
}

const at::functorch::BatchedTensorImpl* batched_at(const at::Tensor& tensor, int64_t level) {
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched != nullptr && batched->level() == level ? batched : nullptr;
}

// A legacy batched tensor lists its levels from the outermost to the innermost.
const at::BatchDim* innermost_legacy_dim(const at::Tensor& tensor) {
  const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
  return batched != nullptr ? &batched->bdims().back() : nullptr;
}

}  // namespace

void* current_stream(at::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0,
              "hipgrad: PyTorch has no current stream for ", device);
  return stream;
}

std::optional<VmapLevel> VmapLevel::innermost(DispatchKey key, at::TensorList tensors) {
  std::optional<VmapLevel> found;
  if (key == DispatchKey::FuncTorchBatched) {
    const int64_t level = current_transform_level();
    for (const at::Tensor& tensor : tensors) {
      if (const auto* batched = batched_at(tensor, level)) {
        found = VmapLevel(false, level, batched->value().sym_size(batched->bdim()));
      }
    }
    return found;
  }
  for (const at::Tensor& tensor : tensors) {
    const at::BatchDim* dim = innermost_legacy_dim(tensor);
    if (dim == nullptr || (found && found->level_ >= dim->level())) continue;
    found =
        VmapLevel(true, dim->level(), at::maybeGetBatchedImpl(tensor)->value().size(dim->dim()));
  }
  return found;
}

bool VmapLevel::maps(const at::Tensor& tensor) const {
  if (!legacy_) return batched_at(tensor, level_) != nullptr;
  const at::BatchDim* dim = innermost_legacy_dim(tensor);
  return dim != nullptr && dim->level() == level_;
}

at::Tensor VmapLevel::unwrap(const at::Tensor& tensor) const {
  if (legacy_) return at::_remove_batch_dim(tensor, level_, size_.expect_int(), 0);
  if (const auto* batched = batched_at(tensor, level_))
    return batched->value().movedim(batched->bdim(), 0);
  c10::SymDimVector shape{size_};
  shape.append(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  return tensor.expand_symint(shape);
}

at::Tensor VmapLevel::wrap(const at::Tensor& tensor) const {
  if (legacy_) return at::_add_batch_dim(tensor, 0, level_);
  return at::functorch::makeBatched(tensor, int64_t{0}, level_);
}

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kOrdinary =
      c10::DispatchKeySet(
          {DispatchKey::Dense, DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality}) |
      c10::autocast_dispatch_keyset;
  return tensor.defined() &&
         (tensor.key_set() - kOrdinary).highestFunctionalityKey() == DispatchKey::Undefined;
}

bool may_overwrite_saved(at::TensorList tensors) {
  return !torch::autograd::get_current_graph_task_keep_graph() &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         std::ranges::all_of(tensors,
                             [](const at::Tensor& x) { return !x.defined() || is_plain(x); });
}

void mark_as_modified(const at::Tensor& tensor) { torch::autograd::impl::bump_version(tensor); }

void forbid_reads(const at::Tensor& tensor, std::string message) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

void override_kernel(const std::string& name, DispatchKey key, const std::atomic<bool>& active,
                     Handler handler) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  static size_t used = 0;
  const size_t dot = std::min(name.find('.'), name.size()), slot = used++;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.c_str() + std::min(dot + 1, name.size()));
  const DispatchKey backend =
      c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, c10::toBackendComponent(key));
  const DispatchKey place = key == backend ? DispatchKey::BackendSelect : key;
  if (op.hasKernelForDispatchKey(place)) return;
  const auto wrapped =
      key == backend ? std::nullopt : std::optional(op.getComputedKernelForDispatchKey(key));
  overrides.at(slot) = new Override{&active, std::move(handler), key, backend, wrapped};
  library.impl(
      name.c_str(),
      torch::dispatch(place, kernel_of_slot(slot, std::make_index_sequence<kMostOverrides>{})));
}

}  // namespace hipgrad::internals
