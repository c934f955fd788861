// Runs a direct kernel as the fallback for the work that a matrix-core kernel marked as having
// failed its error check. Usually nothing is marked, so the grid has only as many blocks as can be
// resident at once, and they scan the marks in a grid-stride loop.
#pragma once

#include "hip/distance/gram_plan.h"
#include "hip/platform/device.h"

namespace hipgrad::hip::distance {

// Each mark stands for `per_mark` consecutive items.
struct MarkedItems {
  const uint8_t* marks;
  int64_t count;
  int per_mark_log2, blocks;

  MarkedItems(const Marks& all, int per_mark, int blocks_per_unit, const Limits& limits)
      : marks(all.data),
        count(all.count * per_mark),
        per_mark_log2(log2_of(per_mark)),
        // With an odd number of blocks, marks that recur with a power-of-two period are spread over
        // all blocks.
        blocks(static_cast<int>(
            std::min<int64_t>(count, (int64_t{blocks_per_unit} * limits.compute_units - 1) | 1))) {}

  // Calls `f` with each of this block's marked items. All kBlock threads must call this function.
  template <int kBlock = kThreads, class F>
  HIPGRAD_DEVICE void for_each(Block block, F f) const {
    int any = 0;
#pragma unroll 4
    for (int64_t item = block.index + int64_t{threadIdx.x} * blocks; item < count;
         item += int64_t{kBlock} * blocks) {
      any |= marks[item >> per_mark_log2];
    }
    if (block_sync_any(any)) for_each_marked(block, f);
  }

  // The same, for a kernel that already knows that there are marks.
  template <class F>
  HIPGRAD_DEVICE void for_each_marked(Block block, F f) const {
#pragma unroll 1
    for (int64_t item = block.index; item < count; item += blocks) {
      if (uniform(marks[item >> per_mark_log2]) == 0) continue;
      block_sync();
      f(item);
    }
  }
};

}  // namespace hipgrad::hip::distance
