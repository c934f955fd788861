// Constants and helpers that the reorder plan and its kernels share.
#pragma once

#include <array>

#include "hip/common/dtype.h"
#include "hip/common/integer.h"
#include "hip/reorder/reorder.h"

namespace hipgrad::hip::reorder {

inline constexpr int kThreads = 256;

// The short tile sides that kRegisters is compiled for: pairs, three colour channels, and the usual
// sizes of channel blocks.
inline constexpr std::array kNarrowSides{2, 3, 4, 8};

// A row of a tile of kTiles covers each bank of shared memory once. A matrix's rows and its columns
// each run through up to kTileRank dimensions.
inline constexpr int kTileRowBytes = 128, kTileRank = 4;
// In shared memory, each row also has its offset in the source.
inline constexpr int kStagedRowBytes = kTileRowBytes + sizeof(int64_t);

// How many elements a thread of kCast converts at once: one vector of the wider type.
inline int cast_width(const Problem& problem) {
  return kVectorBytes / std::max(problem.element_bytes, problem.target_bytes());
}

// Returns nothing if the operands have the same innermost dimension, or the source is tiny or has
// no contiguous one.
std::optional<Plan> plan_tiles(const Problem&, const Limits&);
// Whether that plan is faster than kBoxes with this box.
bool suits_tiles(const Plan&, const Box&, const Limits&);

void launch_registers(const Plan&, const Queue&);
void launch_cast(const Plan&, const Queue&);
void launch_boxes(const Plan&, const Queue&);
void launch_tiles(const Plan&, const Queue&);

}  // namespace hipgrad::hip::reorder
