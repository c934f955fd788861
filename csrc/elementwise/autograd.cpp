// Derivatives.
#include "common/autograd.h"

#include <torch/csrc/autograd/autograd.h>

#include <numeric>

#include "elementwise/ops.h"
#include "hip/elementwise/operations.h"

namespace hipgrad::elementwise {
namespace {

using at::IntArrayRef;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using Shape = std::vector<c10::SymInt>;

Operand optional(const Tensor& tensor) { return tensor.defined() ? Operand(tensor) : std::nullopt; }

bool is_tracked(const Operand& operand) { return operand && hipgrad::is_tracked(*operand); }

// Outermost dimension first; empty if contiguous.
std::vector<int64_t> memory_order(const Tensor& tensor) {
  if (tensor.is_contiguous()) return {};
  std::vector<int64_t> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, [&](int64_t a, int64_t b) { return tensor.sym_stride(a) > tensor.sym_stride(b); });
  return order;
}

struct Binary : torch::autograd::Function<Binary> {
  static Tensor forward(AutogradContext* ctx, const Operand& input, const Operand& other,
                        const Scalar& number, std::string_view operation, double alpha,
                        ScalarType dtype) {
    Tensor result =
        call_below_autograd(forward_op(), input, other, number, operation, alpha, dtype);
    const Pair operands{input.value_or(Tensor()), other.value_or(Tensor())};
    variable_list saved(2);
    hip::elementwise::with_operation(operation, [&](auto op) {
      for (const int side : {0, 1}) {
        if (!operands[side].requires_grad()) continue;
        if (op.kReads[side].left) saved[0] = operands[0];
        if (op.kReads[side].right) saved[1] = operands[1];
      }
    });
    ctx->save_for_backward(std::move(saved));
    save_settings(ctx, number, operation, alpha, memory_order(result), input.has_value(),
                  other.has_value());
    for (const int side : {0, 1}) {
      const Tensor& operand = operands[side];
      if (!operand.requires_grad()) continue;
      ctx->saved_data[side == 0 ? "input" : "other"] =
          c10::ivalue::Tuple::create(operand.sym_sizes(), operand.scalar_type(), operand.device());
    }
    return result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [number, operation, alpha, order, has_input, has_other] =
        saved_settings<Scalar, std::string, double, std::vector<int64_t>, bool, bool>(ctx);
    const Tensor& grad = grads[0];
    variable_list result(6);
    std::array<Shape, 2> shapes;
    std::array<Wanted, 2> dtypes;
    std::array devices{grad.device(), grad.device()};
    for (const int side : {0, 1}) {
      if (!(side == 0 ? has_input : has_other)) continue;
      if (!ctx->needs_input_grad(side == 1 && has_input ? 1 : 0)) continue;
      const auto& operand = ctx->saved_data[side == 0 ? "input" : "other"].toTupleRef().elements();
      shapes[side] = operand[0].toSymIntVector();
      devices[side] = operand[2].toDevice();
      const bool unchanged = operation == "add" && (side == 0 || alpha == 1) &&
                             operand[1].toScalarType() == grad.scalar_type() &&
                             grad.sym_sizes() == c10::SymIntArrayRef(shapes[side]);
      if (unchanged) {
        result[side] = grad;
      } else {
        dtypes[side] = operand[1].toScalarType();
      }
    }
    if (!dtypes[0] && !dtypes[1]) return result;

    const variable_list saved = ctx->get_saved_variables();
    const auto gradients =
        backward_op().call(grad, optional(saved[0]), optional(saved[1]), number, operation, alpha,
                           shapes[0], shapes[1], dtypes[0], dtypes[1], order);
    if (dtypes[0]) result[0] = gradients.front().to(devices[0]);
    if (dtypes[1]) result[1] = gradients.back().to(devices[1]);
    return result;
  }
};

// Its own derivative is rarely asked for. It differentiates the operation's formulas as ATen
// computes them, so it is right to any order and a new operation needs nothing here.
struct BinaryBackward : torch::autograd::Function<BinaryBackward> {
  template <class Run>
  static variable_list forward(AutogradContext* ctx, const Tensor& grad, const Operand& input,
                               const Operand& other, const Call& call, int first_side, Run run) {
    ctx->save_for_backward({grad, input.value_or(Tensor()), other.value_or(Tensor())});
    save_settings(ctx, call.operation, call.alpha, call.number, first_side);
    return run();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto [operation, alpha, number, first_side] =
        saved_settings<std::string, double, double, int>(ctx);
    const bool create_graph = at::GradMode::is_enabled();
    const at::AutoGradMode enabled(true);

    // Aliases, so that a gradient counts no path by which one argument depends on another.
    variable_list saved = ctx->get_saved_variables();
    variable_list wanted;
    std::vector<size_t> places;
    for (size_t place = 0, edge = 0; place < saved.size(); ++place) {
      if (!saved[place].defined() || !ctx->needs_input_grad(edge++)) continue;
      wanted.push_back(saved[place] = saved[place].alias());
      places.push_back(place);
    }
    const Call call{operation, alpha, number, {saved[1], saved[2]}, saved[0]};
    const ScalarType real = real_type(saved[0].scalar_type());
    variable_list terms;
    variable_list weights;
    for (int index = 0; index < std::ssize(grads); ++index) {
      const Tensor term = unsummed_gradient(call, first_side + index, real);
      if (!term.requires_grad()) continue;
      terms.push_back(term);
      weights.push_back(grads[index].to(real).expand_as(term));
    }
    variable_list result(6);
    if (terms.empty()) return result;
    const variable_list found = torch::autograd::grad(terms, wanted, weights, create_graph,
                                                      create_graph, /*allow_unused=*/true);
    for (size_t index = 0; index < places.size(); ++index) result[places[index]] = found[index];
    return result;
  }
};

Tensor forward(const Operand& input, const Operand& other, const Scalar& number,
               std::string_view operation, double alpha, ScalarType dtype) {
  if (is_tracked(input) || is_tracked(other)) {
    return Binary::apply(input, other, number, operation, alpha, dtype);
  }
  return call_below_autograd(forward_op(), input, other, number, operation, alpha, dtype);
}

std::vector<Tensor> backward(const Tensor& grad, const Operand& input, const Operand& other,
                             const Scalar& number, std::string_view operation, double alpha,
                             c10::SymIntArrayRef input_shape, c10::SymIntArrayRef other_shape,
                             Wanted input_dtype, Wanted other_dtype, IntArrayRef order) {
  const auto run = [&] {
    return call_below_autograd(backward_op(), grad, input, other, number, operation, alpha,
                               input_shape, other_shape, input_dtype, other_dtype, order);
  };
  if (!hipgrad::is_tracked(grad) && !is_tracked(input) && !is_tracked(other)) return run();
  return BinaryBackward::apply(grad, input, other, Call{operation, alpha, number.toDouble()},
                               input_dtype ? 0 : 1, run);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_binary", TORCH_FN(forward));
  m.impl("_binary_backward", TORCH_FN(backward));
}

}  // namespace hipgrad::elementwise
