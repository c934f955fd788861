// The GPU entry: describes a call to the kernels.
#include "common/gpu.h"

#include "hip/softmax/softmax.h"
#include "softmax/ops.h"

namespace hipgrad::softmax {
namespace {

void solve(const Call& call) {
  using hip::softmax::kResult;
  if (call.input.numel() == 0) return;
  const at::Tensor& grad = call.grad.defined() ? call.grad : call.input;
  hip::Dims<3> reduced;
  hip::Dims<3> kept;
  for (int64_t dim = 0; dim < call.input.dim(); ++dim) {
    (call.reduced[dim] ? reduced : kept)
        .push_back({call.input.size(dim),
                    {call.input.stride(dim), grad.stride(dim), call.result.stride(dim)}});
  }
  const Gpu gpu(call.input.device());
  gpu.solve(hip::softmax::Problem{
      .backward = call.grad.defined(),
      .log = call.log,
      .fast = call.fast,
      .unscale = call.unscale,
      .alpha = call.alpha,
      .beta = call.beta,
      .input_dtype = dtype_of(call.input),
      .result_dtype = dtype_of(call.result),
      .data = {call.input.const_data_ptr(), grad.const_data_ptr(), call.result.mutable_data_ptr()},
      .reduced = hip::in_memory_order(std::move(reduced), kResult),
      .kept = hip::in_memory_order(std::move(kept), kResult)});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kernel_key(), solve); }

}  // namespace hipgrad::softmax
