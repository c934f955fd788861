// The softmax family's private operators, and the checked form of their arguments.
//
//   _softmax                 alpha * softmax. `widen` gives a float32 result for a half input.
//                            `contiguous` gives a contiguous result, whatever the input's layout
//   _softmax_backward        alpha * the input's gradient, where the softmax is `output * unscale`.
//                            `masking` is a value of the enum Masking. With a mask, `input_dtype`
//                            may be float32 for a half-type output
//   _softmax_blend           out = alpha * softmax + beta * out
//   _softmax_backward_blend  out = alpha * the gradient + beta * out
//   _masked_softmax          softmax(input * scale + mask), for a mask of a type that the kernels
//                            read
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <bitset>
#include <optional>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::softmax {

// Which positions are hidden. For a gradient, kMask hides those whose softmax is 0. kCausal also
// hides those above the diagonal, without reading them.
enum Masking : uint8_t { kNone, kMask, kCausal };

using ForwardOp = at::Tensor(const at::Tensor& input, at::IntArrayRef dim, bool log, bool fast,
                             double alpha, bool widen, bool contiguous);
using BackwardOp = at::Tensor(const at::Tensor& grad, const at::Tensor& output, at::IntArrayRef dim,
                              bool log, at::ScalarType input_dtype, double alpha, double unscale,
                              int64_t masking);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_softmax");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_softmax_backward");
  return op;
}

at::Tensor softmax(const at::Tensor& input, at::IntArrayRef dim,
                   std::optional<at::ScalarType> dtype, std::string_view algo,
                   const at::Scalar& alpha);
at::Tensor log_softmax(const at::Tensor& input, at::IntArrayRef dim,
                       std::optional<at::ScalarType> dtype, const at::Scalar& alpha);

// The checked arguments of one forward or backward call.
struct Call {
  Checks checks;
  // In the backward, `input` is the saved softmax. In the forward, `grad` is undefined.
  at::Tensor input, grad, result;
  std::bitset<64> reduced;
  bool log = false, fast = false;
  double alpha = 1, beta = 0, unscale = 1;
  Masking masking = kNone;
  double scale = 1;  // A masked softmax multiplies its input by this.
  at::Tensor mask;
};

std::bitset<64> checked_dims(const Checks& checks, const at::Tensor& tensor, at::IntArrayRef dims);
// Whether the rows are the last dimension of matrices, as the kernels' causal mask needs.
bool are_matrix_rows(const at::Tensor& tensor, std::bitset<64> reduced);
// A `dtype` argument asks for a cast before the softmax. This returns the input unchanged if the
// kernels can do that conversion themselves, and otherwise casts it.
at::Tensor cast_input(const Checks& checks, const at::Tensor& input, at::IntArrayRef dim,
                      std::optional<at::ScalarType> dtype);

// Registers the private operators for `key`. Each operator builds a Call and passes it to `solve`,
// even if the tensors are empty. If `solve` is null, the operators only check their arguments and
// allocate their results.
void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&));
void register_masked_entry(torch::Library& library, c10::DispatchKey key,
                           void (*solve)(const Call&));

}  // namespace hipgrad::softmax
