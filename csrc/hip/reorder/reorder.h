// A copy from any strides to any others: the problem, its plan and the launcher. Plain C++.
#pragma once

#include <cstdint>

#include "hip/common/dims.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::reorder {

enum Operand : uint8_t { kSource, kTarget };

struct Problem {
  int element_bytes;
  const void* source;
  const void *readable_begin, *readable_end;  // the storage around the source
  void* target;
  Dims<2> dims;  // in the target's order, and at least one; the first has stride 1 there
  // The places of the first dimension that the source has. The others get zeros.
  int64_t present;
};

struct Plan {
  enum class Strategy : uint8_t { kRegisters, kRuns } strategy;
  Problem problem;  // with elements as wide as they can be
  size_t turned;    // the dimension that is innermost in the source
  // A tile's extent along that dimension and along the first: a thread's for kRegisters, a block's
  // for kRuns.
  int source_side, target_side;
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::reorder
