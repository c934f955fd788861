// The private operators of linear_cross_entropy, and the checked form of their arguments.
//
//   _linear_loss           the Outputs below, for an input of (tokens, width)
//   _linear_loss_backward  the gradients of the input, the weight and the bias, from the
//   derivatives
//                          `slopes` by each token's summary; those that are not wanted are empty
//
// hip/linear_loss/linear_loss.h says what a summary is. The forward has each chunk of logits at
// hand, so it can compute gradients "early", for an incoming gradient of 1. The backward then only
// scales those, and computes the logits again for the rest. Early results change no value, so the
// derivatives and the CPU entry ignore them.
#pragma once

#include <array>

#include "common/checks.h"
#include "common/dispatch.h"

namespace hipgrad::linear_loss {

inline constexpr Checks kChecks("linear_cross_entropy");

// The differentiable inputs. A set of them is a mask with these bits.
enum Input : uint8_t { kInput, kWeight, kBias, kInputs };
using PerInput = std::array<at::Tensor, kInputs>;

constexpr bool has(int64_t mask, int input) { return (mask >> input & 1) != 0; }

inline constexpr int kKeepsLogits = kInputs;

enum Output : uint8_t {
  kLoss,     // in the arithmetic type; a scalar if `summed`, and else one for each token
  kSummary,  // (tokens, 3) in float64, with zeros for an ignored token; it is differentiable too
  kSlopes,   // the derivatives of each token's loss by its summary
  // The early results, which are empty unless `early` has their input. The input's gradient is the
  // product of the first two. The sums are unrounded, and cover the first `early_classes` classes.
  kDirections,
  kRowScales,
  kWeightSums,
  kBiasSums,
  // With the bit kKeepsLogits in `early`, the products of input and weight, in the kernels' layout.
  kLogits,
  kOutputs
};

// The numbers of the schemas' `float[] settings`.
struct Settings {
  double scale, softcap, smoothing, z_loss;  // A softcap of 0 is none.

  static Settings of(at::ArrayRef<double> list);
  std::vector<double> list() const { return {scale, softcap, smoothing, z_loss}; }
};

// With `is_shard`, the weight has only some of the classes, so a target may be out of range. Only
// the summary is then meaningful.
using ForwardOp = Tensors(const at::Tensor& input, const at::Tensor& weight,
                          const OptionalTensor& bias, const at::Tensor& target,
                          const OptionalTensor& class_weight, const OptionalTensor& total,
                          int64_t ignore_index, at::ArrayRef<double> settings, bool summed,
                          bool is_shard, int64_t early, int64_t early_classes);
// `early` is empty, or has the loss's incoming gradient and then the early results. With
// `donates`, it may overwrite and release those.
using BackwardOp = Tensors(const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias, const at::Tensor& target,
                           const OptionalTensor& class_weight, const at::Tensor& summary,
                           const at::Tensor& slopes, at::TensorList early, int64_t ignore_index,
                           at::ArrayRef<double> settings, int64_t wanted, bool donates);

inline const auto& forward_op() {
  static const auto op = find_op<ForwardOp>("hipgrad::_linear_loss");
  return op;
}

inline const auto& backward_op() {
  static const auto op = find_op<BackwardOp>("hipgrad::_linear_loss_backward");
  return op;
}

// What the logits and the loss are made of. The bias and the class weights have the arithmetic
// type, and may be undefined.
struct Layer {
  at::Tensor input, weight, bias, target, class_weight;
  int64_t ignore_index;
  Settings settings;
};

// float16 terms are scaled into their range by a bound that is known beforehand. A z-loss has none.
inline bool allows_early_sums(const Layer& layer) {
  return layer.input.scalar_type() != at::kHalf || layer.settings.z_loss == 0;
}

// The forward's arguments `early` and `early_classes`.
struct Early {
  int64_t results, classes;
};

// Chooses them by what requires grad, also for a compiler's tensors. The GPU entry sets this as the
// library loads, so it is null in a build without kernels.
inline Early (*choose_early)(const Layer& layer, bool summed) = nullptr;

// An early result is absent if it has the shape (0,).
inline bool is_present(const at::Tensor& early) { return early.dim() == 2; }

// The calls that reach an entry have at least one token, and their small tensors are contiguous.
struct ForwardCall {
  Layer layer;
  at::Tensor total;  // a float64 divisor of the losses, or undefined
  bool is_shard;
  Tensors results;  // the Outputs, with a loss for each token
};

struct BackwardCall {
  Layer layer;
  at::Tensor summary, slopes;
  at::Tensor grad, directions, row_scales, weight_sums, bias_sums, logits;  // each may be undefined
  int64_t wanted;
  bool donates;
};

struct Solvers {
  void (*forward)(const ForwardCall&);
  PerInput (*backward)(const BackwardCall&);  // It returns contiguous gradients.
};

// Registers both operators for `key`. With null solvers, they only check and allocate.
void register_entry(torch::Library& library, c10::DispatchKey key, Solvers solvers);

}  // namespace hipgrad::linear_loss
