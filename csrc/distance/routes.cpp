// The routes of pdist and cdist. Those of ATen's backward operators serve compiled graphs and
// transforms, where the derivative formulas are ATen's.
#include "common/gpu.h"
#include "distance/ops.h"
#include "routing/route.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Verdict;

Verdict supported_if(bool supported) {
  return supported ? Verdict::kRouted : Verdict::kUnsupported;
}

template <bool kAtAutograd>
Tensor distances(at::TensorList points, double p) {
  if (kAtAutograd) return distances_saving_as_aten(points, p);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return forward_op().call(points, p, /*squared=*/false, /*save=*/false)[0];
}

// (self, p)
Verdict judge_pdist(Arguments args) {
  return supported_if(routing::are_alike(args, 1) && args[0].toTensor().dim() == 2);
}

template <bool kAtAutograd>
Tensor route_pdist(Arguments args) {
  return distances<kAtAutograd>(args[0].toTensor(), args[1].toDouble());
}

// (grad, self, p, pdist)
Verdict judge_pdist_backward(Arguments args) {
  return supported_if(routing::are_alike(args, 2) && args[1].toTensor().dim() == 2);
}

Tensor route_pdist_backward(Arguments args) {
  return first_gradient(args[0].toTensor(), args[1].toTensor(), args[2].toDouble(),
                        args[3].toTensor());
}

// (x1, x2, p, compute_mode)
Verdict judge_cdist(Arguments args) { return supported_if(routing::are_alike(args, 2)); }

template <bool kAtAutograd>
Tensor route_cdist(Arguments args) {
  return distances<kAtAutograd>({args[0].toTensor(), args[1].toTensor()}, args[2].toDouble());
}

// (grad, x1, x2, p, cdist). ATen's result has all batch dimensions of `grad`.
Verdict judge_cdist_backward(Arguments args) {
  return supported_if(routing::are_alike(args, 3) && args[0].toTensor().dim() >= 2 &&
                      args[1].toTensor().dim() >= 2);
}

Tensor route_cdist_backward(Arguments args) {
  const Tensor &grad = args[0].toTensor(), &x1 = args[1].toTensor();
  at::DimVector shape(grad.sizes());
  shape.back() = x1.size(-1);
  return first_gradient(grad, {x1.expand(shape), args[2].toTensor()}, args[3].toDouble(),
                        args[4].toTensor());
}

// (x1, x2), where torch.cdist has chosen a matrix product.
Verdict judge_euclidean(Arguments args) {
  const Tensor& x1 = args[0].toTensor();
  if (!routing::are_alike(args, 2) || x1.dim() < 2) return Verdict::kUnsupported;
  return routing::routed_if(
      !hip::distance::suits_blas(dtype_of(x1), x1.size(-1), routing::limits_for(x1)));
}

template <bool kAtAutograd>
Tensor route_euclidean(Arguments args) {
  return distances<kAtAutograd>({args[0].toTensor(), args[1].toTensor()}, 2);
}

const routing::Routes kRoutes{
    {"aten::_pdist_forward", "pdist", judge_pdist, route_pdist<false>, route_pdist<true>},
    {"aten::_pdist_backward", "pdist", judge_pdist_backward, route_pdist_backward},
    {"aten::_cdist_forward", "cdist", judge_cdist, route_cdist<false>, route_cdist<true>},
    {"aten::_cdist_backward", "cdist", judge_cdist_backward, route_cdist_backward},
    {"aten::_euclidean_dist", "cdist", judge_euclidean, route_euclidean<false>,
     route_euclidean<true>},
};

}  // namespace
}  // namespace hipgrad::distance
