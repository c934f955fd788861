// What the plan and the kernels agree on.
#pragma once

#include <array>

#include "hip/common/dtype.h"
#include "hip/common/integer.h"
#include "hip/reorder/reorder.h"

namespace hipgrad::hip::reorder {

inline constexpr int kThreads = 256;
inline constexpr int kRunThreads = 128;  // few, so that each has much to do for its setting up
inline constexpr int kWordBytes = 4;     // a vector of kRuns

// The short sides that kRegisters has tiles for: pairs, colours, and the usual channel blocks.
inline constexpr std::array kNarrowSides{2, 3, 4, 8};

void launch_registers(const Plan&, const Queue&);
void launch_runs(const Plan&, const Queue&);

}  // namespace hipgrad::hip::reorder
