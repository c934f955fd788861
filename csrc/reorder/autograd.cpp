// Derivatives. Each operator is linear, and its gradient is its inverse.
#include "common/autograd.h"

namespace hipgrad::reorder {
namespace {

using at::Tensor;

const auto& reorder_op() {
  static const auto op = find_op<Tensor(const Tensor&, at::IntArrayRef)>("hipgrad::reorder");
  return op;
}

const auto& blocking_op(bool to_blocked) {
  using Op = Tensor(const Tensor&, c10::SymInt);
  static const auto to = find_op<Op>("hipgrad::to_blocked");
  static const auto from = find_op<Op>("hipgrad::from_blocked");
  return to_blocked ? to : from;
}

struct Reorder : torch::autograd::Function<Reorder> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, at::IntArrayRef order) {
    save_settings(ctx, order);
    return call_below_autograd(reorder_op(), input, order);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [order] = saved_settings<std::vector<int64_t>>(ctx);
    const int64_t rank = std::ssize(order);
    at::DimVector inverse(rank);
    for (int64_t dim = 0; dim < rank; ++dim) inverse[(order[dim] + rank) % rank] = dim;
    return {reorder_op().call(grads[0], inverse), {}};
  }
};

struct Blocking : torch::autograd::Function<Blocking> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, const c10::SymInt& count,
                        bool to_blocked) {
    Tensor result = call_below_autograd(blocking_op(to_blocked), input, count);
    save_settings(ctx, input.sym_size(to_blocked ? 1 : -1), to_blocked);
    return result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [count, to_blocked] = saved_settings<c10::SymInt, bool>(ctx);
    return {blocking_op(!to_blocked).call(grads[0], count), {}, {}};
  }
};

Tensor reorder(const Tensor& input, at::IntArrayRef order) {
  if (is_tracked(input)) return Reorder::apply(input, order);
  return call_below_autograd(reorder_op(), input, order);
}

template <bool kToBlocked>
Tensor blocking(const Tensor& input, c10::SymInt count) {
  if (is_tracked(input)) return Blocking::apply(input, count, kToBlocked);
  return call_below_autograd(blocking_op(kToBlocked), input, std::move(count));
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("reorder", TORCH_FN(reorder));
  m.impl("to_blocked", TORCH_FN(blocking<true>));
  m.impl("from_blocked", TORCH_FN(blocking<false>));
}

}  // namespace hipgrad::reorder
