// The GPU entries. They translate a checked call into a Problem for the kernels.
#include "common/gpu.h"

#include "hip/softmax/softmax.h"
#include "softmax/loss.h"
#include "softmax/ops.h"

namespace hipgrad::softmax {
namespace {

using at::Tensor;
using hip::softmax::OtherType;
using hip::softmax::Problem;

OtherType type_of(const Tensor& other, const Tensor& input) {
  if (!other.defined()) return OtherType::kNone;
  if (other.scalar_type() == at::kBool) return OtherType::kBool;
  return other.dtype() == input.dtype() ? OtherType::kLikeInput : OtherType::kReal;
}

// Fills in the operands and dimensions of `problem`, and runs it. `key_stride(dim)` is the stride
// of the rows' key (see kKey in hip/softmax/softmax.h).
template <class KeyStride>
void solve_on(const Tensor& input, const Tensor& other, const Tensor& result,
              std::bitset<64> reduced, KeyStride key_stride, Problem problem) {
  const Tensor& second = other.defined() ? other : input;
  const Tensor& written = result.defined() ? result : input;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    (reduced[dim] ? problem.reduced : problem.kept)
        .push_back({input.size(dim),
                    {input.stride(dim), broadcast_stride(second, dim - input.dim()),
                     written.stride(dim), reduced[dim] ? 0 : key_stride(dim)}});
  }
  for (auto* dims : {&problem.reduced, &problem.kept}) {
    *dims = hip::in_memory_order(std::move(*dims), hip::softmax::kResult);
  }
  problem.input_dtype = dtype_of(input);
  problem.result_dtype = dtype_of(written);
  problem.other_type = type_of(other, input);
  problem.data = {input.const_data_ptr(), second.const_data_ptr(),
                  result.defined() ? result.mutable_data_ptr() : input.const_data_ptr()};
  Gpu(input.device()).solve(problem);
}

void solve(const Call& call) {
  if (call.input.numel() == 0) return;
  const auto query = [&](int64_t dim) {
    return int64_t{call.masking == Masking::kCausal && dim == call.input.dim() - 2};
  };
  solve_on(call.input, call.grad.defined() ? call.grad : call.mask, call.result, call.reduced,
           query,
           {.backward = call.grad.defined(),
            .log = call.log,
            .fast = call.fast,
            .unscale = call.unscale,
            .alpha = call.alpha,
            .beta = call.beta,
            .masked = call.masking != Masking::kNone,
            .scale = call.scale,
            .causal = call.masking == Masking::kCausal});
}

void solve_loss(const LossCall& call) {
  const bool backward = call.result.defined();
  const auto data = [&](const Tensor& tensor) { return const_cast<void*>(data_or_null(tensor)); };
  const auto row = [&](int64_t dim) { return call.target.stride(std::max<int64_t>(dim - 1, 0)); };
  solve_on(call.input, Tensor(), call.result,
           /*reduced=*/1 << 1, row,
           {.backward = backward,
            .loss = hip::softmax::Loss{.target = call.target.const_data_ptr<int64_t>(),
                                       .weight = data_or_null(call.weight),
                                       .ignore_index = call.ignore_index,
                                       .smoothing = call.smoothing,
                                       .value = data(call.value),
                                       .value_dtype = dtype_of(call.value),
                                       .per_row = call.value.dim() > 0,
                                       .total = data(call.total),
                                       .saved = data(call.saved)}});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  register_entry(m, kernel_key(), solve);
  register_loss_entry(m, kernel_key(), solve_loss);
}

}  // namespace hipgrad::softmax
