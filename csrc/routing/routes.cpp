// Which of ATen's operators enable() overrides, and which of their calls it takes.
//
// Only operators that have a derivative of their own are overridden, never a composite one such as
// aten::cdist. So tracers, exporters and named tensors meet the same operators with and without
// enable(). Softmax is overridden below autograd, forward and backward. The others bring their own
// backward, and so are overridden at the autograd key too. There they must save the tensors that
// ATen saves, in its order: activation checkpointing may recompute a forward after routing was
// switched, and hands what that saved to the backward of the first pass.
#include "routing/routes.h"

#include "common/checks.h"
#include "common/torch_internals.h"
#include "distance/ops.h"
#include "gemm/ops.h"
#include "softmax/ops.h"

namespace hipgrad::routing {
namespace {

using at::Tensor;
using Arguments = c10::ArrayRef<c10::IValue>;

// Whether the first `count` arguments have one device and one of the four float types.
bool are_alike(Arguments args, size_t count) {
  const Tensor& first = args[0].toTensor();
  return is_float(first.scalar_type()) &&
         std::ranges::all_of(args.slice(1, count - 1), [&](const c10::IValue& other) {
           return other.toTensor().dtype() == first.dtype() &&
                  other.toTensor().device() == first.device();
         });
}

// (self, dim, half_to_float)
template <bool kLog>
Tensor route_softmax(Arguments args) {
  if (!are_alike(args, 1)) return {};
  return softmax::forward_op().call(args[0].toTensor(), args[1].toInt(), kLog, /*fast=*/false,
                                    /*alpha=*/1, args[2].toBool(), /*contiguous=*/true);
}

// (grad_output, output, dim, input_dtype)
template <bool kLog>
Tensor route_softmax_backward(Arguments args) {
  // Our result has the layout of `output`, and ATen's is contiguous.
  if (!are_alike(args, 2) || !args[1].toTensor().is_contiguous()) return {};
  return softmax::backward_op().call(args[0].toTensor(), args[1].toTensor(), args[2].toInt(), kLog,
                                     args[3].toScalarType(), /*alpha=*/1, /*unscale=*/1,
                                     /*causal=*/false);
}

template <bool kAtAutograd>
Tensor distances(at::TensorList points, double p) {
  if (kAtAutograd) return distance::distances_saving_as_aten(points, p);
  return distance::forward_op().call(points, p, /*squared=*/false, /*save=*/false)[0];
}

// (self, p)
template <bool kAtAutograd>
Tensor route_pdist(Arguments args) {
  if (!are_alike(args, 1) || args[0].toTensor().dim() != 2) return {};
  return distances<kAtAutograd>(args[0].toTensor(), args[1].toDouble());
}

// (x1, x2, p, compute_mode)
template <bool kAtAutograd>
Tensor route_cdist(Arguments args) {
  if (!are_alike(args, 2)) return {};
  return distances<kAtAutograd>({args[0].toTensor(), args[1].toTensor()}, args[2].toDouble());
}

// (x1, x2), where torch.cdist has chosen a matrix product.
template <bool kAtAutograd>
Tensor route_euclidean(Arguments args) {
  const Tensor& x1 = args[0].toTensor();
  if (!are_alike(args, 2) || x1.dim() < 2) return {};
  // With this many features, the vendor's float64 product is the faster one.
  if (x1.scalar_type() == at::kDouble && x1.size(-1) > 256) return {};
  return distances<kAtAutograd>({x1, args[1].toTensor()}, 2);
}

// (self, batch1, batch2, beta, alpha)
Tensor route_baddbmm(Arguments args) {
  const at::Scalar beta = args[3].toScalar(), alpha = args[4].toScalar();
  if (!are_alike(args, 3) || beta.isComplex() || alpha.isComplex()) return {};
  return gemm::product_op().call(args[0].toTensor(), args[1].toTensor(), args[2].toTensor(),
                                 beta.toDouble(), alpha.toDouble(), "auto");
}

struct Routes {
  const char* name;
  Tensor (*at_backend)(Arguments);
  Tensor (*at_autograd)(Arguments) = nullptr;
};

constexpr Routes kRoutes[] = {
    {"aten::_softmax", route_softmax<false>},
    {"aten::_log_softmax", route_softmax<true>},
    {"aten::_softmax_backward_data", route_softmax_backward<false>},
    {"aten::_log_softmax_backward_data", route_softmax_backward<true>},
    {"aten::_pdist_forward", route_pdist<false>, route_pdist<true>},
    {"aten::_cdist_forward", route_cdist<false>, route_cdist<true>},
    {"aten::_euclidean_dist", route_euclidean<false>, route_euclidean<true>},
    {"aten::baddbmm", route_baddbmm, route_baddbmm},
};

}  // namespace

void set_enabled(bool enabled) {
  // It is never destroyed at exit, when the dispatcher may be gone.
  static auto& library = *new std::optional<torch::Library>;
  library.reset();
  if (!enabled || !target().has_kernels()) return;
  library.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const c10::DispatchKey backend = kernel_key();
  const c10::DispatchKey autograd =
      c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
  for (const auto& [name, at_backend, at_autograd] : kRoutes) {
    if (at_autograd != nullptr) internals::override_kernel(*library, name, autograd, at_autograd);
    internals::override_kernel(*library, name, backend, at_backend);
  }
}

}  // namespace hipgrad::routing
