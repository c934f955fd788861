// The private operators of the sums over pairs, and the checked form of their arguments.
//
// All come from one function of four operands, the points x and y and their values u and v:
//
//   F = sum over i and j of K(x[i], y[j]) * exp(bias[j]) * 2^shift[i] * dot(u[i], v[j])
//
//   _kernel_product    The gradient of F by u. With a bias, it chooses a shift that keeps this in
//                      range, and returns that too.
//   _kernel_gradients  The gradient of F by each operand in `mask`. If further sets of four follow
//                      the operands, it is that of F's derivative along all those directions. So
//                      each derivative of this operator is the operator again.
//
// The bias and the shift are constants. With them, v must be a column of ones, which only serves to
// carry derivatives. Tensors are float32 or float64, and have the shape
// (batch, points, columns). With `exclude_self`, row i leaves out column i + self_offset.
#pragma once

#include <array>

#include "common/checks.h"
#include "common/dispatch.h"
#include "hip/kernel_sums/kernel_sums.h"

namespace hipgrad::kernel_sums {

enum Operand : uint8_t { kX, kY, kU, kV, kOperands };
using Mask = std::array<bool, kOperands>;
inline constexpr size_t kMostSets = 5;

using ProductOp = Tensors(const at::Tensor& x, const at::Tensor& y, const at::Tensor& v,
                          const OptionalTensor& bias, int64_t profile, double lengthscale,
                          bool exclude_self, int64_t self_offset);
using GradientsOp = Tensors(at::TensorList sets, const OptionalTensor& bias,
                            const OptionalTensor& shift, int64_t profile, double lengthscale,
                            bool exclude_self, int64_t self_offset, Mask mask);

inline const auto& product_op() {
  static const auto op = find_op<ProductOp>("hipgrad::_kernel_product");
  return op;
}

inline const auto& gradients_op() {
  static const auto op = find_op<GradientsOp>("hipgrad::_kernel_gradients");
  return op;
}

// One checked call that has pairs, features and values.
struct Call {
  Tensors sets;  // For a product, u is undefined, and the shift is a result.
  at::Tensor bias, shift;
  hip::kernel_sums::Kernel kernel;
  std::optional<int64_t> self_offset;
  std::array<at::Tensor, kOperands> results;

  bool is_product() const { return !sets[kU].defined(); }
  size_t order() const { return sets.size() / kOperands - 1; }
  std::array<int64_t, 3> pairs() const {
    return {sets[kX].size(0), sets[kX].size(1), sets[kY].size(1)};
  }
  // The same offset within a window that starts at this pair.
  std::optional<int64_t> self_offset_from(int64_t row, int64_t column) const {
    return self_offset ? std::optional(*self_offset + row - column) : std::nullopt;
  }
};

// Does any call with ATen and the distances' operators, a window of pairs at a time.
void compose(const Call& call);

// Registers both operators around `solve`. Without it, they only check their arguments and make
// their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));

}  // namespace hipgrad::kernel_sums
