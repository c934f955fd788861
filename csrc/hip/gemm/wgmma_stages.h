// What the warpgroups of wgmma_parts.hip share: their arguments, and the layout of shared memory.
#pragma once

#include "hip/gemm/float_parts.h"

namespace hipgrad::hip::gemm::wgmma {

// The consumers compute a tile again in this shape.
using Shape = TileShape<float, Size::kMedium, false>;

inline constexpr int kWarpgroup = 128, kConsumers = Shape::kThreads, kSide = kPartsSide;
// The copies of a step start this many steps before it is multiplied.
inline constexpr int kAhead = 3;

// A launch computes the tiles of one panel: the columns from `first_column` on that `tiles` orders.
struct Args {
  TileArgs<Shape> tiles;
  int64_t first_column;
  uint32_t count, blocks;  // of tiles, and of the blocks that take them in turn
  // If not null, the panel's B is already split, as [entry][strip][step] of PartsOfB. A strip has
  // the columns of one tile.
  char* parts_of_b;
  uint32_t strips, steps;

  HIPGRAD_DEVICE OutputTile tile(uint32_t index) const {
    OutputTile found = tile_of({index}, tiles);
    found.column += first_column;
    found.columns = count_below(found.column, tiles.epilogue.n, kSide);
    return found;
  }
};

// A step of one operand as float32, in the orientation that it has in global memory. With padded
// lines, the copies would fetch half of their sectors twice. So the vectors of a line are permuted
// by an XOR instead, with which fragments and whole columns are read without bank conflicts.
template <bool kIsKMajor>
struct Floats {
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kLines = kKMajor ? kSide : kPartsDepth;
  static constexpr int kLength = kKMajor ? kPartsDepth : kSide, kPitch = kLength;

  float* data;

  // Element `along` of line `line + down`. A constant `down` mostly becomes an immediate.
  HIPGRAD_DEVICE float* at(uint32_t line, uint32_t along, uint32_t down = 0) const {
    const uint32_t near = line + down % 8;
    const uint32_t turn = kKMajor ? near % 4 * 2 + near / 4 % 2 : near & 6;
    return data + (near * kLength + (along ^ turn * kVectorWidth<float>)) + down / 8 * 8 * kLength;
  }
  HIPGRAD_DEVICE float* cell(uint32_t index, uint32_t k) const {
    return kKMajor ? at(index, k) : at(k, index);
  }
};

inline constexpr int kFloatsBytes = kSide * kPartsDepth * sizeof(float);

using PartsOfB = Parts<OperandTile<BFloat16, kSide, kPartsDepth, true>, kFloatParts>;
static_assert(PartsOfB::kBytes == kPartsStepBytes);

// A position in a ring buffer whose slots lie between two offsets in shared memory.
template <int kBegin, int kSlotBytes>
struct Ring {
  int end, offset = kBegin;

  template <class T>
  HIPGRAD_DEVICE T* slot() const {
    return reinterpret_cast<T*>(dynamic_shared() + offset);
  }
  HIPGRAD_DEVICE void advance() {
    offset = offset + kSlotBytes == end ? kBegin : offset + kSlotBytes;
  }
};

// Shared memory holds, in this order:
//
//   3 steps of B's parts    one is written, and each consumer may be reading another
//   3 steps of B's floats   if B is already split, these are two more steps of its parts
//   4 steps of A's floats
//   the epilogue buffers    each consumer wave has one for half of its rows
//   the failures            a bit for each of the block's tiles
inline constexpr int kFloatsOfB = 3 * PartsOfB::kBytes;
inline constexpr int kFloatsOfA = kFloatsOfB + kAhead * kFloatsBytes;
inline constexpr int kBuffers = kFloatsOfA + (kAhead + 1) * kFloatsBytes;
inline constexpr int kBufferRows = kTileSide / 2, kBufferPitch = kSide + 8;
inline constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(float);
inline constexpr int kFailures = kBuffers + kConsumers / kMinWave * kBufferBytes;
inline constexpr int kSharedBytes = kFailures + sizeof(int);
static_assert(kFloatsOfA == (kAhead + 2) * PartsOfB::kBytes && kMostTilesOfBlock <= 32);

using RingOfParts = Ring<0, PartsOfB::kBytes>;
using RingOfB = Ring<kFloatsOfB, kFloatsBytes>;
using RingOfA = Ring<kFloatsOfA, kFloatsBytes>;

HIPGRAD_DEVICE int* failures() { return reinterpret_cast<int*>(dynamic_shared() + kFailures); }

}  // namespace hipgrad::hip::gemm::wgmma
