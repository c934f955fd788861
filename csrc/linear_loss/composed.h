// The loss and its derivatives as formulas of differentiable ATen operators, on chunks of tokens.
// They serve the CPU, forward mode and second derivatives. `work` is the type of their arithmetic.
#pragma once

#include "linear_loss/ops.h"

namespace hipgrad::linear_loss::composed {

// The derivatives of each token's loss by its summary. Of `layer`, these two functions read only
// the targets, the class weights and the settings. `total` may be undefined.
at::Tensor slopes(const Layer& layer, const c10::SymInt& classes, const at::Tensor& summary,
                  const at::Tensor& total);
at::Tensor losses(const Layer& layer, const c10::SymInt& classes, const at::Tensor& summary,
                  const at::Tensor& total);

// `x`, which has a row for each token, with zeros in the ignored rows.
at::Tensor counted(const Layer& layer, const at::Tensor& x);

at::Tensor summary(const Layer& layer, at::ScalarType work);
PerInput gradients(const Layer& layer, const at::Tensor& slopes, int64_t wanted,
                   at::ScalarType work);

// The directional derivatives of the summary, and of the `wanted` gradients for fixed slopes. An
// undefined direction is zero, but one must be defined.
struct Tangents {
  at::Tensor summary;
  PerInput gradients;
};
Tangents tangents(const Layer& layer, const at::Tensor& slopes, const PerInput& directions,
                  int64_t wanted);

}  // namespace hipgrad::linear_loss::composed
