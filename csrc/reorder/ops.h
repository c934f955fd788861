// The reorder family. Each operator is one or two copies between views.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/dispatch.h"

namespace hipgrad::reorder {

inline const auto& reorder_op() {
  static const auto op =
      find_op<at::Tensor(const at::Tensor&, at::IntArrayRef, std::optional<at::ScalarType>)>(
          "hipgrad::reorder");
  return op;
}

template <bool kToBlocked>
const auto& blocking_op() {
  static const auto op = find_op<at::Tensor(const at::Tensor&, c10::SymInt)>(
      kToBlocked ? "hipgrad::to_blocked" : "hipgrad::from_blocked");
  return op;
}

// Copies `source` into `target`. Either the two have different float types and one shape, or they
// have one dtype, and the last dimension of `target` may be longer. That dimension then has stride
// 1, and the rest of it gets zeros.
using Copy = void(const at::Tensor& target, const at::Tensor& source);

// Registers the three operators around `copy`. Without one, they only make their results.
void register_entry(torch::Library& library, c10::DispatchKey key, Copy* copy);

}  // namespace hipgrad::reorder
