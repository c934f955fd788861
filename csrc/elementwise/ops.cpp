// The private operators' schemas and checks, and the CPU entry.
#include "elementwise/ops.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "hip/elementwise/operations.h"

namespace hipgrad::elementwise {
namespace {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using hip::elementwise::with_operation;

constexpr std::array<std::string_view, 2> kNames{"input", "other"};

// As in torch, such a tensor may stand beside one on any device.
bool is_host_number(const Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

const Tensor& placed_operand(const Operand& input, const Operand& other) {
  return !input || (other && is_host_number(*input)) ? *other : *input;
}

// Only a single element may be wider than the type that the operation is done in.
void check_operand(const Checks& checks, Argument operand, Argument placed, ScalarType dtype) {
  const Tensor& tensor = operand.tensor;
  checks.strided(operand);
  if (!is_host_number(tensor)) checks.same_device(operand, placed);
  if (at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) return;
  checks.float_type(operand.name, tensor.scalar_type());
  checks.that(tensor.dim() == 0 || c10::promoteTypes(tensor.scalar_type(), dtype) == dtype,
              operand.name, " must fit the result's type, ", dtype, ", but is ",
              tensor.scalar_type());
}

Checks checks_for(std::string_view operation) {
  TORCH_CHECK(with_operation(operation, [](auto) {}), "hipgrad: there is no operation ", operation);
  return Checks(operation);
}

// With torch's own rule for its shape and strides.
Tensor empty_result(const Operand& input, const Operand& other, ScalarType dtype) {
  const Tensor none;
  at::TensorIteratorConfig config;
  config.add_output(none).check_all_same_dtype(false).check_all_same_device(false);
  if (input) config.add_const_input(*input);
  if (other) config.add_const_input(*other);
  config.declare_static_dtype_and_device(dtype, placed_operand(input, other).device());
  return config.build().output();
}

Tensor empty_gradient(const Tensor& grad, IntArrayRef shape, ScalarType dtype, IntArrayRef order) {
  const int64_t missing = grad.dim() - std::ssize(shape);
  at::DimVector layout;
  for (int64_t place = 0; place < grad.dim(); ++place) {
    const int64_t dim = order.empty() ? place : order[place];
    if (dim >= missing) layout.push_back(dim - missing);
  }
  return at::empty_permuted(shape, layout, grad.options().dtype(dtype));
}

Tensor operand_as(const Call& call, int side, ScalarType real) {
  const Tensor& operand = call.operands[side];
  return operand.defined() ? operand.to(real) : at::scalar_tensor(call.number, real);
}

void solve_on_cpu(const Call& call) {
  const Tensor& full = call.grad.defined() ? call.grad : call.results[0];
  Checks(call.operation).on_cpu(full);
  const ScalarType real = real_type(full.scalar_type());
  if (!call.grad.defined()) {
    with_operation(call.operation, [&](auto op) {
      full.copy_(op.value(operand_as(call, 0, real), operand_as(call, 1, real), call.alpha));
    });
    return;
  }
  for (const int side : {0, 1}) {
    const Tensor& result = call.results[side];
    if (result.defined())
      result.copy_(unsummed_gradient(call, side, real).sum_to_size(result.sizes()));
  }
}

}  // namespace

void check_operands(const Checks& checks, const Operand& input, const Operand& other,
                    ScalarType dtype) {
  checks.that(input || other, "input or other must be a tensor, but both are None");
  const Tensor& placed = placed_operand(input, other);
  const Argument reference{input && &placed == &*input ? kNames[0] : kNames[1], placed};
  if (input) check_operand(checks, {kNames[0], *input}, reference, dtype);
  if (other) check_operand(checks, {kNames[1], *other}, reference, dtype);
  checks.float_type("input or other", dtype);
  for (int64_t dim = -1; input && other && -dim <= std::min(input->dim(), other->dim()); --dim) {
    const c10::SymInt a = input->sym_size(dim);
    const c10::SymInt b = other->sym_size(dim);
    checks.that(a == 1 || b == 1 || a == b, "input and other must broadcast, but have shapes ",
                input->sym_sizes(), " and ", other->sym_sizes());
  }
}

Tensor unsummed_gradient(const Call& call, int side, ScalarType real) {
  Tensor terms;
  with_operation(call.operation, [&](auto op) {
    const Tensor grad = call.grad.to(real);
    const Tensor a = operand_as(call, 0, real);
    const Tensor b = operand_as(call, 1, real);
    terms = side == 0 ? op.left(grad, a, b, call.alpha) : op.right(grad, a, b, call.alpha);
  });
  return terms;
}

Tensor sum_to(const Tensor& tensor, c10::SymIntArrayRef shape, ScalarType dtype, double alpha) {
  return backward_op().call(tensor, {}, {}, 0, "add", alpha, {}, shape, std::nullopt, dtype, {})[0];
}

void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&)) {
  const auto forward = [solve](const Operand& input, const Operand& other, const at::Scalar& number,
                               std::string_view operation, double alpha, ScalarType dtype) {
    check_operands(checks_for(operation), input, other, dtype);
    Tensor result = empty_result(input, other, dtype);
    const Pair operands{input.value_or(Tensor()), other.value_or(Tensor())};
    solve({operation, alpha, number.toDouble(), operands, {}, {result, {}}});
    return result;
  };
  const auto backward = [solve](const Tensor& grad, const Operand& input, const Operand& other,
                                const at::Scalar& number, std::string_view operation, double alpha,
                                IntArrayRef input_shape, IntArrayRef other_shape,
                                Wanted input_dtype, Wanted other_dtype, IntArrayRef order) {
    const Checks checks = checks_for(operation);
    checks.floating({"grad", grad});
    at::DimVector dims(grad.dim());
    std::iota(dims.begin(), dims.end(), 0);
    checks.that(order.empty() || std::ranges::is_permutation(order, dims),
                "order must name each dimension of grad once, but is ", order);
    Call call{operation,
              alpha,
              number.toDouble(),
              {input.value_or(Tensor()), other.value_or(Tensor())},
              grad,
              {},
              order};
    std::vector<Tensor> results;
    for (const int side : {0, 1}) {
      const auto check_shape = [&](IntArrayRef shape) {
        checks.that(at::is_expandable_to(shape, grad.sizes()), kNames[side], " must broadcast to ",
                    "grad's shape, ", grad.sizes(), ", but has shape ", shape);
      };
      if (const Tensor& operand = call.operands[side]; operand.defined()) {
        check_operand(checks, {kNames[side], operand}, {"grad", grad}, grad.scalar_type());
        check_shape(operand.sizes());
      }
      const Wanted dtype = side == 0 ? input_dtype : other_dtype;
      const IntArrayRef shape = side == 0 ? input_shape : other_shape;
      if (!dtype) continue;
      checks.float_type("a gradient's dtype", *dtype);
      checks.that(
          shape.empty() || c10::promoteTypes(*dtype, grad.scalar_type()) == grad.scalar_type(),
          "a gradient's dtype must fit grad's, ", grad.scalar_type(), ", but is ", *dtype);
      check_shape(shape);
      checks.that(!call.operands[side].defined() || call.operands[side].sizes() == shape,
                  kNames[side], " must have the shape of its gradient, ", shape);
      results.push_back(call.results[side] = empty_gradient(grad, shape, *dtype, order));
    }
    if (!results.empty()) solve(call);
    return results;
  };
  const auto add = [&](const char* name, auto entry) {
    library.impl(name, torch::dispatch(key, std::move(entry)));
  };
  add("_binary", forward);
  add("_binary_backward", backward);
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  m.set_python_module("hipgrad._elementwise");
  const std::vector tags{at::Tag::pt2_compliant_tag};
  m.def(
      "_binary(Tensor? input, Tensor? other, Scalar number, str operation, float alpha, "
      "ScalarType dtype) -> Tensor",
      tags);
  m.def(
      "_binary_backward(Tensor grad, Tensor? input, Tensor? other, Scalar number, str operation, "
      "float alpha, SymInt[] input_shape, SymInt[] other_shape, ScalarType? input_dtype, "
      "ScalarType? other_dtype, int[] order) -> Tensor[]",
      tags);
  register_entry(m, c10::DispatchKey::CompositeExplicitAutograd, solve_on_cpu);
}

}  // namespace hipgrad::elementwise
