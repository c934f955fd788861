// The routes of softmax and of cross-entropy.
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>

#include "common/function.h"
#include "hip/softmax/softmax.h"
#include "routing/route.h"
#include "softmax/loss.h"
#include "softmax/ops.h"

namespace hipgrad::softmax {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Decision;

bool has_dim(const Tensor& tensor, int64_t dim) {
  const int64_t rank = std::max<int64_t>(tensor.dim(), 1);
  return -rank <= dim && dim < rank && rank <= 64;
}

// ATen accepts half_to_float only for a float16 input.
Decision decide_forward(Arguments args) {
  const Tensor& input = args[0].toTensor();
  if (!routing::are_alike(args, 1) || !has_dim(input, args[1].toInt()) ||
      (args[2].toBool() && input.dtype() != at::kHalf)) {
    return Decision::kUnsupported;
  }
  // Our kernels spend their time on a row's reduction, even if the row is a single element.
  return routing::routed_if(input.dim() == 0 || input.size(args[1].toInt()) > 1);
}

// (self, dim, half_to_float)
template <bool kLog>
Tensor forward(Arguments args) {
  return forward_op().call(args[0].toTensor(), args[1].toInt(), kLog, /*fast=*/false, /*alpha=*/1,
                           args[2].toBool(), /*contiguous=*/true);
}

// `output` must be contiguous, because our result takes its layout and ATen's result is always
// contiguous.
Decision decide_backward(Arguments args) {
  const Tensor &grad = args[0].toTensor(), &output = args[1].toTensor();
  const at::ScalarType dtype = args[3].toScalarType();
  return routing::supported_if(
      routing::are_alike(args, 2) && output.is_contiguous() && grad.sizes() == output.sizes() &&
      has_dim(output, args[2].toInt()) &&
      (output.dtype() == dtype || (output.dtype() == at::kFloat && dtype == at::kHalf)));
}

// (grad_output, output, dim, input_dtype)
template <bool kLog>
Tensor backward(Arguments args) {
  return backward_op().call(args[0].toTensor(), args[1].toTensor(), args[2].toInt(), kLog,
                            args[3].toScalarType(), /*alpha=*/1, /*unscale=*/1, Masking::kNone);
}

// On a GPU, autocast gives torch's loss of half logits in float32.
bool widens(const Tensor& input) {
  return input.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA);
}

// (self, target, weight, reduction, ignore_index, label_smoothing)
Decision decide_loss(Arguments args) {
  // The route launches a few more small kernels than ATen does, so it needs a larger input to pay
  // off.
  constexpr int kLaunches = 4;
  const Tensor &input = args[0].toTensor(), &target = args[1].toTensor();
  // ATen adds up a matrix's losses in a single block, where a row takes as long as these bytes do.
  constexpr int kSerialRowBytes = 2048;
  const bool is_serial = input.dim() == 2 && args[3].toInt() != at::Reduction::None;
  const int64_t bytes =
      routing::bytes_of(input) + (is_serial ? input.size(0) * kSerialRowBytes : 0);
  if (routing::is_small(bytes / kLaunches, args)) return Decision::kSmall;
  if (!is_float(input.scalar_type()) || input.dim() < 2 || input.numel() == 0 ||
      has_tangent(input) || input.size(1) > hip::softmax::kMaxClasses)
    return Decision::kUnsupported;
  at::DimVector rows(input.sizes());
  rows.erase(rows.begin() + 1);
  const double smoothing = args[5].toDouble();
  bool valid = target.scalar_type() == at::kLong && target.device() == input.device() &&
               target.sizes() == at::IntArrayRef(rows) && smoothing >= 0 && smoothing <= 1;
  if (args[2].isTensor()) {
    const Tensor& weight = args[2].toTensor();
    valid &= weight.device() == input.device() && weight.dim() == 1 && !is_tracked(weight) &&
             weight.size(0) == input.size(1) &&
             (weight.dtype() == input.dtype() ||
              (widens(input) && is_autocast_eligible(input) && is_autocast_eligible(weight)));
  }
  if (!valid) return Decision::kUnsupported;
  // The route saves different tensors than ATen does, which would break activation checkpointing.
  if (internals::has_saved_tensor_hooks()) return Decision::kSavedTensorHooks;
  // With so few classes, the route's two passes cost more for each row than ATen's do.
  constexpr int kLeastClasses = 3;
  return routing::routed_if(is_serial || input.size(1) >= kLeastClasses);
}

Tensor loss(Arguments args) {
  return loss_of_log_softmax(args[0].toTensor(), args[1].toTensor(), args[2].toOptional<Tensor>(),
                             args[3].toInt(), args[4].toInt(), args[5].toDouble(),
                             widens(args[0].toTensor()));
}

const routing::Routes kRoutes{
    {"aten::_softmax", "softmax", decide_forward, forward<false>},
    {"aten::_softmax_backward_data", "softmax", decide_backward, backward<false>},
    {"aten::_log_softmax", "log_softmax", decide_forward, forward<true>},
    {"aten::_log_softmax_backward_data", "log_softmax", decide_backward, backward<true>},
    {"aten::cross_entropy_loss", "cross_entropy", decide_loss, nullptr, loss},
};

}  // namespace
}  // namespace hipgrad::softmax
