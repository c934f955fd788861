// What the plan and the kernels share.
#pragma once

#include "hip/gemm/strategies.h"
#include "hip/linear_loss/linear_loss.h"

namespace hipgrad::hip::linear_loss {

inline constexpr int kThreads = 256;    // of the kernels in which a wave takes a token or a strip
inline constexpr int kRowStrip = 1024;  // the classes that such a wave takes

// A grid with a wave for each of `items`.
inline Grid wave_grid(int64_t items, const Limits& limits) {
  return {ceil_div(items, kThreads / limits.wave_size), kThreads};
}

constexpr gemm::Size tile_size(bool is_large) {
  return is_large ? gemm::Size::kLarge : gemm::Size::kMedium;
}

// A strip of kTiles is the part of a tile's row that one wave has.
constexpr int tile_strip(bool is_large, int wave_size) { return is_large ? 256 : wave_size; }

// How many consecutive tiles of a row a block of kTiles takes.
int tiles_per_block(const Chunk& chunk, bool is_large, const Limits& limits);

}  // namespace hipgrad::hip::linear_loss
