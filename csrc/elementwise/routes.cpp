// The routes of broadcast arithmetic, and of the sums in its backward.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/TypeProperties.h>

#include "elementwise/ops.h"
#include "routing/route.h"

namespace hipgrad::elementwise {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Decision;

at::ScalarType promoted_type(const Tensor& a, const Tensor& b) {
  return at::native::result_type(
      at::native::update_result_type_state(b, at::native::update_result_type_state(a, {})));
}

// The number of elements in the result, or 0 if the shapes do not broadcast.
int64_t broadcast_count(const Tensor& a, const Tensor& b) {
  const at::IntArrayRef left = a.sizes(), right = b.sizes();
  int64_t count = 1;
  for (size_t back = 1; back <= std::max(left.size(), right.size()); ++back) {
    const int64_t x = back <= left.size() ? left[left.size() - back] : 1;
    const int64_t y = back <= right.size() ? right[right.size() - back] : 1;
    count *= x == y || y == 1 ? x : x == 1 ? y : 0;
  }
  return count;
}

// ATen uses vector loads and stores only if its operands are dense, and have the same dtype, shape
// and layout.
bool aten_vectorizes(const Tensor& a, const Tensor& b) {
  if (is_host_number(a) || is_host_number(b))
    return a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense();
  return a.dtype() == b.dtype() && a.numel() == b.numel() && a.numel() == broadcast_count(a, b) &&
         ((a.is_contiguous() && b.is_contiguous()) ||
          (a.is_non_overlapping_and_dense() && a.strides() == b.strides()));
}

// ATen rounds a 0-dimensional tensor on the device to the result's type, and our kernels do not.
bool aten_rounds(const Tensor& operand, const Tensor& placed, at::ScalarType dtype) {
  return operand.device() == placed.device() &&
         !operand.unsafeGetTensorImpl()->is_wrapped_number() &&
         c10::promoteTypes(operand.scalar_type(), dtype) != dtype;
}

// (self, other), and for add and sub also alpha.
Decision decide_binary(Arguments args) {
  const Tensor &a = args[0].toTensor(), &b = args[1].toTensor();
  const Tensor& placed = is_host_number(a) ? b : a;
  const int64_t count = broadcast_count(a, b);
  if (routing::is_small(2 * count * placed.element_size(), args)) return Decision::kSmall;
  const auto is_read = [&](const Tensor& x) {
    const bool integer = at::isIntegralType(x.scalar_type(), /*includeBool=*/false);
    // Torch refuses to subtract a bool.
    const bool flags = x.scalar_type() == at::kBool && args.size() == 2;
    if (is_host_number(x)) return is_float(x.scalar_type()) || integer;
    return x.device() == placed.device() && (is_float(x.scalar_type()) || flags);
  };
  if (count == 0 || !is_read(a) || !is_read(b)) return Decision::kUnsupported;
  const at::ScalarType dtype = promoted_type(a, b);
  if (!is_float(dtype) || (args.size() > 2 && !routing::fits(args[2], dtype)) ||
      aten_rounds(a, placed, dtype) || aten_rounds(b, placed, dtype)) {
    return Decision::kUnsupported;
  }
  return routing::routed_if(!aten_vectorizes(a, b));
}

Tensor binary(Arguments args, std::string_view operation, double alpha) {
  const Tensor &a = args[0].toTensor(), &b = args[1].toTensor();
  return forward_op().call(a, b, 0, operation, alpha, promoted_type(a, b));
}

Tensor add(Arguments args) { return binary(args, "add", args[2].toScalar().toDouble()); }
Tensor sub(Arguments args) { return binary(args, "add", -args[2].toScalar().toDouble()); }
Tensor mul(Arguments args) { return binary(args, "mul", 1); }
Tensor div(Arguments args) { return binary(args, "div", 1); }

// (self, dim, keepdim, dtype)
Decision decide_sum(Arguments args) {
  const Tensor& input = args[0].toTensor();
  if (routing::is_small(routing::bytes_of(input), args)) return Decision::kSmall;
  if (!is_float(input.scalar_type()) || input.dim() == 0 || input.numel() == 0 ||
      args[1].isNone() || args[1].toListRef().empty() ||
      (!args[3].isNone() && args[3].toScalarType() != input.scalar_type())) {
    return Decision::kUnsupported;
  }
  return routing::routed_if(input.is_contiguous());
}

Tensor sum(Arguments args) {
  const Tensor& input = args[0].toTensor();
  const auto summed = at::dim_list_to_bitset(args[1].toDimVector(), input.dim());
  c10::SymDimVector kept(input.sym_sizes());
  at::DimVector squeezed;
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    summed[dim] ? static_cast<void>(kept[dim] = 1) : squeezed.push_back(input.size(dim));
  }
  const Tensor result = sum_to(input, kept, input.scalar_type(), /*alpha=*/1);
  return args[2].toBool() ? result : result.view(squeezed);
}

const routing::Routes kRoutes{
    {"aten::add.Tensor", "add", decide_binary, add},
    {"aten::sub.Tensor", "sub", decide_binary, sub},
    {"aten::mul.Tensor", "mul", decide_binary, mul},
    {"aten::div.Tensor", "div", decide_binary, div},
    {"aten::sum.dim_IntList", "sum", decide_sum, sum},
};

}  // namespace
}  // namespace hipgrad::elementwise
