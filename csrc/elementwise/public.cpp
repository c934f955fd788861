// The public operators. They handle scalar operands, `axis` and type promotion, and then call the
// private `_binary`.
#include <ATen/native/TypeProperties.h>

#include "elementwise/ops.h"

namespace hipgrad::elementwise {
namespace {

using at::Scalar;
using at::Tensor;
using Axis = std::optional<int64_t>;

// Appends dimensions of size 1 to the operand of lower rank, so that its first dimension lines up
// with dimension `axis` of the other operand.
void align(const Checks& checks, Operand& input, Operand& other, int64_t axis) {
  const auto rank = [](const Operand& operand) { return operand ? operand->dim() : 0; };
  const int64_t spare = std::abs(rank(input) - rank(other));
  checks.that(axis >= 0 && axis <= spare, "axis must be -1 or in [0, ", spare, "] for operands of ",
              rank(input), " and ", rank(other), " dimensions, but is ", axis);
  Operand& lower = rank(input) < rank(other) ? input : other;
  if (!lower || lower->dim() == 0) return;
  for (int64_t added = axis; added < spare; ++added) lower = lower->unsqueeze(-1);
}

// A public operator. It runs `operation` with `alpha` multiplied by `sign`, so sub is an add.
struct PublicOperator {
  std::string_view name, operation;
  double sign = 1;

  Tensor operator()(Operand input, Operand other, const Scalar& number, const Scalar& alpha,
                    Axis axis) const {
    const Checks checks(name);
    checks.that(!number.isComplex(), "a number must be real, but is complex");
    if (input) checks.strided({"input", *input});
    if (other) checks.strided({"other", *other});
    if (axis && axis != -1) align(checks, input, other, *axis);
    at::native::ResultTypeState state;
    if (input) state = at::native::update_result_type_state(*input, state);
    if (other) state = at::native::update_result_type_state(*other, state);
    const at::ScalarType dtype = at::native::result_type(state);
    check_operands(checks, input, other, dtype);
    return forward_op().call(input, other, number, operation,
                             sign * checks.factor("alpha", alpha, dtype), dtype);
  }
};

template <class Left, class Right>
void define_overload(torch::Library& m, const PublicOperator& binary, bool has_alpha,
                     const char* overload) {
  constexpr bool kLeftIsNumber = std::is_same_v<Left, Scalar>;
  constexpr bool kRightIsNumber = std::is_same_v<Right, Scalar>;
  const auto scaled = [binary](const Left& input, const Right& other, const Scalar& alpha,
                               Axis axis) {
    if constexpr (kLeftIsNumber) {
      return binary(std::nullopt, other, input, alpha, axis);
    } else if constexpr (kRightIsNumber) {
      return binary(input, std::nullopt, other, alpha, axis);
    } else {
      return binary(input, other, 0, alpha, axis);
    }
  };
  const auto plain = [scaled](const Left& input, const Right& other, Axis axis) {
    return scaled(input, other, 1, axis);
  };
  const std::string name = c10::str(binary.name, overload);
  const std::string schema = c10::str(
      name, kLeftIsNumber ? "(Scalar" : "(Tensor", " input, ", kRightIsNumber ? "Scalar" : "Tensor",
      " other, *, ", has_alpha ? "Scalar alpha=1, " : "", "int? axis=None) -> Tensor");
  has_alpha ? define_composite(m, schema, scaled) : define_composite(m, schema, plain);
}

void define_binary(torch::Library& m, const PublicOperator& binary, bool has_alpha) {
  define_overload<Tensor, Tensor>(m, binary, has_alpha, "");
  define_overload<Tensor, Scalar>(m, binary, has_alpha, ".Scalar");
  define_overload<Scalar, Tensor>(m, binary, has_alpha, ".Scalar_Tensor");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_binary(m, {"add", "add"}, /*has_alpha=*/true);
  define_binary(m, {"sub", "add", -1}, /*has_alpha=*/true);
  define_binary(m, {"mul", "mul"}, /*has_alpha=*/false);
  define_binary(m, {"div", "div"}, /*has_alpha=*/false);
}

}  // namespace hipgrad::elementwise
