// The GPU entry's copy, for the routes.
#pragma once

#include "hip/reorder/reorder.h"
#include "reorder/ops.h"

namespace hipgrad::reorder {

// Both take what a Copy does. The problem must not be empty.
hip::reorder::Problem describe(const at::Tensor& target, const at::Tensor& source);
Copy copy_on_gpu;

}  // namespace hipgrad::reorder
