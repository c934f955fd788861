// The routes of the matrix products. The overloads with `out` are routed too, because compiled
// graphs call them.
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "common/layout.h"
#include "gemm/gpu.h"
#include "routing/route.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Decision;

// (self, mat2), or with a bias (self, mat1, mat2, beta, alpha). Either may be followed by `out`.
template <int64_t kRank, bool kBiased>
struct RoutedProduct {
  static constexpr size_t kTensors = kBiased ? 3 : 2, kOut = kBiased ? 5 : 2;

  static Tensor batched(const Tensor& x) { return kRank == 2 ? x.unsqueeze(0) : x; }

  static at::DimVector shape_of(const Tensor& a, const Tensor& b) {
    at::DimVector shape(a.sizes());
    shape.back() = b.size(-1);
    return shape;
  }

  static bool is_supported(Arguments args) {
    const Tensor &a = args[kTensors - 2].toTensor(), &b = args[kTensors - 1].toTensor();
    if (!routing::are_alike(args, kTensors) || a.dim() != kRank || b.dim() != kRank ||
        a.size(-1) != b.size(-2) || (kRank == 3 && a.size(0) != b.size(0))) {
      return false;
    }
    const at::DimVector shape = shape_of(a, b);
    if (kBiased &&
        (!routing::fits(args[3], a.scalar_type()) || !routing::fits(args[4], a.scalar_type()) ||
         !expands_to(args[0].toTensor().sym_sizes(), c10::fromIntArrayRefSlow(shape)))) {
      return false;
    }
    if (args.size() == kOut) return true;
    const Tensor& out = args[kOut].toTensor();
    const auto is_aliased = [&](const c10::IValue& x) { return out.is_alias_of(x.toTensor()); };
    return out.sizes() == at::IntArrayRef(shape) && is_writable_as_result(out) &&
           out.dtype() == a.dtype() && out.device() == a.device() &&
           std::ranges::none_of(args.slice(0, kTensors), is_aliased);
  }

  // The vendor's library fuses the bias of addmm into its product, so the choice between that
  // library and our kernels is made as for a product without a bias.
  static Decision decide(Arguments args) {
    const Tensor &a = args[kTensors - 2].toTensor(), &b = args[kTensors - 1].toTensor();
    if (a.dim() != kRank || b.dim() != kRank) return Decision::kUnsupported;
    // A large matrix times a few vectors, as in token generation, only streams the matrix. Such a
    // product should count as small, so the larger operand is left out of the size.
    const int64_t elements =
        c10::multiply_integers(shape_of(a, b)) + 2 * std::min(a.numel(), b.numel());
    if (routing::is_small(elements * a.element_size(), args)) return Decision::kSmall;
    if (!is_supported(args)) return Decision::kUnsupported;
    return routing::routed_if(a.numel() > 0 && b.numel() > 0 &&
                              !suits_blas(batched(a), batched(b)));
  }

  static Tensor run(Arguments args) {
    const Tensor &a = args[kTensors - 2].toTensor(), &b = args[kTensors - 1].toTensor();
    Tensor result =
        args.size() > kOut ? args[kOut].toTensor() : at::empty(shape_of(a, b), a.options());
    write_product(batched(result), kBiased ? Bias(args[0].toTensor()) : std::nullopt, batched(a),
                  batched(b), kBiased ? args[3].toScalar().toDouble() : 0,
                  kBiased ? args[4].toScalar().toDouble() : 1, "hip");
    return result;
  }
};

using Bmm = RoutedProduct<3, false>;
using Mm = RoutedProduct<2, false>;
using Addmm = RoutedProduct<2, true>;

// (self, batch1, batch2, beta, alpha). baddbmm is routed at every size, so that it gets our
// backward.
Decision decide_baddbmm(Arguments args) {
  return routing::supported_if(RoutedProduct<3, true>::is_supported(args));
}

Tensor route_baddbmm(Arguments args) {
  return product_op().call(args[0].toTensor(), args[1].toTensor(), args[2].toTensor(),
                           args[3].toScalar().toDouble(), args[4].toScalar().toDouble(), "auto");
}

const routing::Routes kRoutes{
    {"aten::baddbmm", "baddbmm", decide_baddbmm, route_baddbmm, route_baddbmm},
    {"aten::bmm", "bmm", Bmm::decide, Bmm::run},
    {"aten::bmm.out", "bmm", Bmm::decide, Bmm::run},
    {"aten::mm", "mm", Mm::decide, Mm::run},
    {"aten::mm.out", "mm", Mm::decide, Mm::run},
    {"aten::addmm", "addmm", Addmm::decide, Addmm::run},
    {"aten::addmm.out", "addmm", Addmm::decide, Addmm::run},
};

}  // namespace
}  // namespace hipgrad::gemm
