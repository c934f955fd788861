// The reorder family. Each operator is one or two copies between views.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace hipgrad::reorder {

// Copies `source` into `target`, which has its dtype and shape but for the last dimension. That may
// be longer, with stride 1, and the rest of it gets zeros.
using Copy = void(const at::Tensor& target, const at::Tensor& source);

// With our kernels, for the other families' GPU entries too.
Copy copy_on_gpu;

// Registers the three operators around `copy`.
void register_entry(torch::Library& library, c10::DispatchKey key, Copy* copy);

}  // namespace hipgrad::reorder
