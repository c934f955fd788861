// The routes of pdist and cdist. ATen's backward operators are routed too, for compiled graphs and
// transforms, which use ATen's derivative formulas.
#include <ATen/core/LegacyTypeDispatch.h>

#include "common/gpu.h"
#include "common/layout.h"
#include "distance/ops.h"
#include "routing/route.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Decision;

// ATen takes half types only where it computes the distances from a matrix product.
bool has_aten_kernel(const Tensor& x, const c10::IValue& p) {
  return x.element_size() > 2 && p.toDouble() >= 0;
}

// Large problems are routed without timing. ATen gives each distance a block of 256 threads, and on
// ROCm a launch of 2^32 threads fails or leaves results unwritten (pytorch 188006). ATen's backward
// also indexes pairs and features in 32 bits. Either bug may make ATen look fast to the autotuner,
// and ATen is not faster at such sizes on any card.
Decision for_size(double pairs, int64_t features = 1) {
  const bool is_trusted = pairs < 0x1p24 && pairs * static_cast<double>(features) < 0x1p31;
  return is_trusted ? Decision::kRouted : Decision::kRequired;
}

bool is_matrix_of_pdist(const Tensor& x) { return x.dim() == 2 && x.is_contiguous(); }

bool are_sides_of_cdist(const Tensor& x1, const Tensor& x2) {
  return x1.dim() >= 2 && x2.dim() >= 2 && x1.size(-1) == x2.size(-1) &&
         broadcasts(x1.sym_sizes().slice(0, x1.dim() - 2), x2.sym_sizes().slice(0, x2.dim() - 2));
}

c10::SymDimVector pairs_of_cdist(const Tensor& x1, const Tensor& x2) {
  c10::SymDimVector shape = batch_shape({x1, x2}, Checks("cdist"));
  shape.append({x1.sym_size(-2), x2.sym_size(-2)});
  return shape;
}

template <bool kAtAutograd>
Tensor distances(at::TensorList points, double p, ComputeMode mode) {
  if (kAtAutograd) return distances_saving_as_aten(points, p, mode);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return forward_op().call(points, p, /*squared=*/false, /*save=*/false, mode)[0];
}

// (self, p)
Decision decide_pdist(Arguments args) {
  const Tensor& x = args[0].toTensor();
  if (!routing::are_alike(args, 1) || !has_aten_kernel(x, args[1]) || !is_matrix_of_pdist(x))
    return Decision::kUnsupported;
  const auto points = static_cast<double>(x.size(0));
  return for_size(points * (points - 1) / 2);
}

template <bool kAtAutograd>
Tensor route_pdist(Arguments args) {
  return distances<kAtAutograd>(args[0].toTensor(), args[1].toDouble(), kDifferences);
}

// The incoming gradient and the saved distances of a backward must both have this shape.
Decision decide_backward(Arguments args, c10::SymIntArrayRef shape) {
  const Tensor &grad = args.front().toTensor(), &distance = args.back().toTensor();
  if (!routing::are_alike({grad, distance}, 2) || grad.sym_sizes() != shape ||
      distance.sym_sizes() != shape)
    return Decision::kUnsupported;
  return for_size(static_cast<double>(grad.numel()), args[1].toTensor().size(-1));
}

// (grad, self, p, pdist)
Decision decide_pdist_backward(Arguments args) {
  const Tensor& x = args[1].toTensor();
  if (!routing::are_alike(args, 2) || !has_aten_kernel(x, args[2]) || !is_matrix_of_pdist(x))
    return Decision::kUnsupported;
  return decide_backward(args, {x.sym_size(0) * (x.sym_size(0) - 1) / 2});
}

Tensor route_pdist_backward(Arguments args) {
  return first_gradient(args[0].toTensor(), args[1].toTensor(), args[2].toDouble(),
                        args[3].toTensor());
}

// (x1, x2, p, compute_mode)
Decision decide_cdist(Arguments args) {
  const Tensor &x1 = args[0].toTensor(), &x2 = args[1].toTensor();
  const int64_t mode = args[3].isNone() ? 0 : args[3].toInt();
  if (!routing::are_alike(args, 2) || !has_aten_kernel(x1, args[2]) ||
      !are_sides_of_cdist(x1, x2) || mode < 0 || mode > kDifferences)
    return Decision::kUnsupported;
  double pairs = 1;
  for (const c10::SymInt& size : pairs_of_cdist(x1, x2))
    pairs *= static_cast<double>(size.expect_int());
  return for_size(pairs);
}

template <bool kAtAutograd>
Tensor route_cdist(Arguments args) {
  return distances<kAtAutograd>({args[0].toTensor(), args[1].toTensor()}, args[2].toDouble(),
                                kDifferences);
}

// (grad, x1, x2, p, cdist). Under vmap, ATen's batching rule may give `grad` and `cdist` different
// shapes.
Decision decide_cdist_backward(Arguments args) {
  const Tensor &x1 = args[1].toTensor(), &x2 = args[2].toTensor();
  if (!routing::are_alike(args, 3) || !has_aten_kernel(x1, args[3]) || !are_sides_of_cdist(x1, x2))
    return Decision::kUnsupported;
  return decide_backward(args, pairs_of_cdist(x1, x2));
}

// ATen's result has all batch dimensions of `grad`.
Tensor route_cdist_backward(Arguments args) {
  const Tensor &grad = args[0].toTensor(), &x1 = args[1].toTensor();
  at::DimVector shape(grad.sizes());
  shape.back() = x1.size(-1);
  return first_gradient(grad, {x1.expand(shape), args[2].toTensor()}, args[3].toDouble(),
                        args[4].toTensor());
}

// (x1, x2), where torch.cdist has chosen a matrix product.
Decision decide_euclidean(Arguments args) {
  const Tensor& x1 = args[0].toTensor();
  if (!routing::are_alike(args, 2) || !are_sides_of_cdist(x1, args[1].toTensor()))
    return Decision::kUnsupported;
  return routing::routed_if(
      !hip::distance::suits_blas(dtype_of(x1), x1.size(-1), limits_for(x1.device())));
}

template <bool kAtAutograd>
Tensor route_euclidean(Arguments args) {
  return distances<kAtAutograd>({args[0].toTensor(), args[1].toTensor()}, 2, kProduct);
}

const routing::Routes kRoutes{
    {"aten::_pdist_forward", "pdist", decide_pdist, route_pdist<false>, route_pdist<true>},
    {"aten::_pdist_backward", "pdist", decide_pdist_backward, route_pdist_backward},
    {"aten::_cdist_forward", "cdist", decide_cdist, route_cdist<false>, route_cdist<true>},
    {"aten::_cdist_backward", "cdist", decide_cdist_backward, route_cdist_backward},
    {"aten::_euclidean_dist", "cdist", decide_euclidean, route_euclidean<false>,
     route_euclidean<true>},
};

}  // namespace
}  // namespace hipgrad::distance
