// The private operators of the sums over pairs, and the checked form of their arguments.
//
// All come from one function of five operands: the points x and y, their values u and v, and the
// lengthscales l. With K[i, j] = K((x[i] - y[j]) / l), it is
//
//   F = sum over i and j of K[i, j] * dot(u[i], v[j])
//   F = sum over i of u[i] * log(sum over j of K[i, j] * exp(v[j]))      with `log`
//
//   _kernel_product    The gradient of F by u. With `log`, it also returns the rows' normalizers.
//   _kernel_gradients  The gradient of F by each operand in `mask`. If further sets of five follow
//                      the operands, it is that of F's derivative along all those directions. So
//                      each derivative of this operator is the operator again. It takes normalizers
//                      in place of `log`. They are a cache, which only a path that rounds every
//                      pair as the forward did may use.
//
// Tensors are float32 or float64, and have the shape (batch, points, columns). l has one row, with
// a column for each feature, one for all, or none if `lengthscale` is to count. With
// `exclude_self`, row i leaves out column i + self_offset.
#pragma once

#include <array>
#include <bitset>
#include <optional>

#include "common/checks.h"
#include "common/dispatch.h"
#include "hip/kernel_sums/kernel_sums.h"

namespace hipgrad::kernel_sums {

enum Operand : uint8_t { kX, kY, kU, kV, kL, kOperands };
using Mask = std::bitset<kOperands>;
using Operands = std::array<at::Tensor, kOperands>;
inline constexpr size_t kMostSets = 5;

using ProductOp = Tensors(const at::Tensor& x, const at::Tensor& y, const at::Tensor& v,
                          const at::Tensor& l, bool log, int64_t profile, double lengthscale,
                          bool exclude_self, int64_t self_offset);
// `mask` has a bit for each operand.
using GradientsOp = Tensors(at::TensorList sets, const OptionalTensor& normalizers, int64_t profile,
                            double lengthscale, bool exclude_self, int64_t self_offset,
                            int64_t mask);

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
  Tensors sets;  // For a product, u is undefined.
  bool log;
  at::Tensor normalizers;
  hip::kernel_sums::Kernel kernel;
  std::optional<int64_t> self_offset;
  Operands results;

  bool is_product() const { return !sets[kU].defined(); }
  size_t order() const { return sets.size() / kOperands - 1; }
  bool has_lengthscales() const { return sets[kL].size(2) > 0; }
  bool scales_each_feature() const { return sets[kL].size(2) > 1; }
  std::array<int64_t, 3> pairs() const {
    return {sets[kX].size(0), sets[kX].size(1), sets[kY].size(1)};
  }
  // The same offset within a window that starts at this pair.
  std::optional<int64_t> self_offset_from(int64_t row, int64_t column) const {
    return self_offset ? std::optional(*self_offset + row - column) : std::nullopt;
  }
  // The inverse of `lengthscale`, within the range of the tensors' type.
  double scale() const;
  // With `log`, a v of -inf hides its point. This has True for those, in the shape of v.
  at::Tensor hidden() const;
};

// Does any call with ATen and the distances' operators, a window of pairs at a time.
void compose(const Call& call);

// Registers both operators around `solve`. Without it, they only check their arguments and make
// their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));

}  // namespace hipgrad::kernel_sums
