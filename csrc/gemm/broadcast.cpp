// A broadcast operand is expanded, and autograd sums its gradient over the batch. In a half type
// that would round each entry's product, which loses digits where the entries cancel, and can
// overflow where their sum does not. So half types take `_broadcast_product`, whose backward folds
// the summed batch dimensions into the K of one product.
#include "gemm/broadcast.h"

#include <ATen/ExpandUtils.h>

#include "common/batching.h"
#include "common/function.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;
using at::TensorList;

const auto& broadcast_op() {
  static const auto op = find_op<decltype(broadcast_product)>("hipgrad::_broadcast_product");
  return op;
}

Tensor expanded_product(const Tensor& a, const Tensor& b, std::string_view algo) {
  const c10::SymDimVector batch = at::infer_size_symdimvector(batch_of(a), batch_of(b));
  const auto expanded = [&](const Tensor& x) {
    return x.expand_symint(shape_of(batch, x.sym_size(-2), x.sym_size(-1)));
  };
  return product_op().call({}, expanded(a), expanded(b), 0, 1, algo);
}

// Stacks the matrices of `x` on top of each other, along each batch dimension in which `batch` has
// size 1. If that needs a copy, the copy keeps the matrices' contiguous dimension.
Tensor stacked(const Tensor& x, c10::SymIntArrayRef batch) {
  const int64_t rows_dim = x.dim() - 2;
  at::DimVector order, folded;
  c10::SymDimVector shape(x.sym_sizes());
  for (int64_t dim = 0; dim < rows_dim; ++dim) {
    const bool folds = batch[dim] == 1;
    (folds ? folded : order).push_back(dim);
    if (folds) shape[rows_dim] *= std::exchange(shape[dim], 1);
  }
  const int64_t first = std::ssize(order);
  order.append(folded);
  order.append({rows_dim, rows_dim + 1});
  Tensor view = x.permute(order);
  if (!rows_merge(view, first)) {
    view = x.sym_stride(-2) < x.sym_stride(-1) ? copy_of(view.movedim(-1, first)).movedim(first, -1)
                                               : copy_of(view);
  }
  return view.reshape_symint(shape);
}

struct BroadcastProduct {
  std::string algo;
  c10::SymDimVector batch_of_a, batch_of_b;

  auto settings() { return std::tie(algo, batch_of_a, batch_of_b); }

  static Tensors saved(TensorList inputs, TensorList /*results*/) {
    return {inputs[1].requires_grad() ? inputs[0] : Tensor(),
            inputs[0].requires_grad() ? inputs[1] : Tensor()};
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    // left.mT @ right, summed to the shape `batch`.
    const auto summed = [&](const Tensor& left, const Tensor& right, c10::SymIntArrayRef batch) {
      return broadcast_product(stacked(left, batch).mT(), stacked(right, batch), algo);
    };
    return {needs[0] ? summed(grads[0].mT(), saved[1].mT(), batch_of_a) : Tensor(),
            needs[1] ? summed(saved[0], grads[0], batch_of_b) : Tensor()};
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    const auto term = [&](const Tensor& a, const Tensor& b) {
      return a.defined() && b.defined() ? broadcast_product(a, b, algo) : Tensor();
    };
    return {sum_of(term(tangents[0], inputs[1]), term(inputs[0], tangents[1]))};
  }
};

Tensor differentiable_broadcast(const Tensor& a, const Tensor& b, std::string_view algo) {
  Checks("matmul").that(a.dim() == b.dim(), "a and b must have the same rank, but have shapes ",
                        a.sym_sizes(), " and ", b.sym_sizes());
  Tensor result = call_below_autograd(broadcast_op(), a, b, algo);
  differentiate(BroadcastProduct{std::string(algo), c10::SymDimVector(batch_of(a)),
                                 c10::SymDimVector(batch_of(b))},
                {a, b}, result);
  return result;
}

Tensor batched_broadcast(const Batch& batch, const Tensor& a, const Tensor& b,
                         std::string_view algo) {
  return broadcast_op().call(batch.first(a), batch.first(b), algo);
}

}  // namespace

bool rows_merge(const Tensor& x, int64_t first) {
  std::optional<c10::SymInt> next;
  for (int64_t dim = x.dim() - 2; dim >= first; --dim) {
    if (x.sym_size(dim) == 1) continue;
    if (next && x.sym_stride(dim) != *next) return false;
    next = x.sym_stride(dim) * x.sym_size(dim);
  }
  return true;
}

Tensor broadcast_product(const Tensor& a, const Tensor& b, std::string_view algo) {
  return a.element_size() == 2 && batch_of(a) != batch_of(b) ? broadcast_op().call(a, b, algo)
                                                             : expanded_product(a, b, algo);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define(m, "_broadcast_product(Tensor a, Tensor b, str algo) -> Tensor");
  add_kernel(m, "_broadcast_product", c10::DispatchKey::CompositeExplicitAutograd,
             TORCH_FN(expanded_product));
  add_kernel(m, "_broadcast_product", c10::DispatchKey::Autograd,
             TORCH_FN(differentiable_broadcast));
  add_batching_rule(m, "_broadcast_product", broadcast_op, batched_broadcast);
}

}  // namespace hipgrad::gemm
