// torch.autograd's `is_grads_batched` and `vectorize` use an older vmap than torch.vmap. It loops
// over an operator that returns one tensor by itself; this does the same for those that return a
// list.
#include <ATen/LegacyVmapTransforms.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

namespace hipgrad {
namespace {

// The first argument is the incoming gradient, and the only one that is batched.
void for_each_gradient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  TORCH_CHECK_NOT_IMPLEMENTED(at::isBatchedTensor(arguments[0].toTensor()), op.schema().name(),
                              " takes only a batched gradient");
  const auto physical = at::MultiBatchVmapTransform::logicalToPhysical(arguments[0].toTensor());
  const at::Tensor& grads = physical.tensor();
  std::vector<std::vector<at::Tensor>> results;
  for (const at::Tensor& grad : grads.flatten(0, physical.numBatchDims() - 1).unbind()) {
    torch::jit::Stack call = arguments;
    call[0] = grad;
    op.callBoxed(call);
    const auto gradients = call[0].toTensorVector();
    results.resize(gradients.size());
    for (size_t index = 0; index < results.size(); ++index)
      results[index].push_back(gradients[index]);
  }
  std::vector<at::Tensor> batched;
  for (const auto& each : results) {
    const at::Tensor stacked =
        at::stack(each).unflatten(0, grads.sizes().slice(0, physical.numBatchDims()));
    batched.push_back(physical.getPhysicalToLogicalMap().apply(stacked));
  }
  torch::jit::push(*stack, std::move(batched));
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Batched, m) {
  for (const char* name : {"_distance_backward", "_binary_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<for_each_gradient>());
  }
}

}  // namespace hipgrad
