// Tile<T> is one wave's product of a 16 x kDepth matrix A and a kDepth x 16 matrix B. It uses the
// card's matrix instructions for T, or FMAs if there are none.
//
//   load_a(operand, first, k)     reads this lane's fragment of 16 rows of A
//   load_b(operand, first, k)     reads this lane's fragment of 16 columns of B
//   multiply(accumulators, a, b)  adds a * b; every lane of the wave must call it
//   row(e), column(e)             give the position of this lane's accumulator `e` in the tile
//   kAdjacent                     says how many consecutive accumulators are adjacent in a row
//   kRowLanes                     says how many adjacent lanes share a row
//
// The tiles for 16-bit types on matrix cores also read operands whose pitch is known only at run
// time. Those have aligned lines that are filled with zeros up to a whole vector, and dynamic
// shared memory must start with a vector of zeros. Addresses count its bytes.
//
//   place_in_a(lane, k_major)   gives the row and the K index at which a lane starts to read
//   place_in_b(lane, k_major)   gives the column and the K index
//   load_pitched(at, pitch, k_major, rest)
//                               reads a fragment from that place, where `rest` elements of K are
//                               left; the elements past those are zeros
//   place_in_sums<T>(lane, row_major), load_sums<T>(at, row_stride, row_major, last)
//                               likewise read a tile in the layout of the accumulators, from no
//                               vector beyond the address `last`
//
// With kHasExactMatrixCores, those tiles also read a float32 operand, to split it into parts.
//
//   floats_of_a(operand, first, k), floats_of_b(operand, first, k)
//                               read the elements of this lane's fragment, in the fragment's order
#pragma once

#include "hip/platform/shared_tile.h"

namespace hipgrad::hip {

inline constexpr int kTileSide = 16;

HIPGRAD_DEVICE int lane_id() { return threadIdx.x % kWave; }

template <class T>
using Accumulators = Array<RealOf<T>, kTileSide * kTileSide / kWave>;

// The portable fallback for the matrix instructions, on the FMA units. It serves every type and
// architecture without such instructions. A lane computes four adjacent columns of one or two rows.
template <class T>
struct FmaTile {
  static constexpr int kDepth = kVectorWidth<RealOf<T>>, kAdjacent = sizeof(T) == 2 ? 2 : kDepth;
  static constexpr int kRowLanes = 4;
  static constexpr int kColumns = 4, kRows = kTileSide * kTileSide / kWave / kColumns;
  template <int kCount>
  using Fragment = Array<Vector<T, kDepth>, kCount>;
  using A = Fragment<kRows>;
  using B = Fragment<kColumns>;

  static HIPGRAD_DEVICE int row(int e) { return lane_id() / 4 * kRows + e / kColumns; }
  static HIPGRAD_DEVICE int column(int e) { return lane_id() % 4 * kColumns + e % kColumns; }

  template <int kCount, class F>
  static HIPGRAD_DEVICE Fragment<kCount> load(const F& operand, int first, int k) {
    // With 64 lanes, registers would spill if the compiler hoisted all reads of an unrolled step.
    if (kWave == 64) limit_scheduling();
    Fragment<kCount> fragment;
    if constexpr (F::kKMajor) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) fragment[i] = operand.template along_k<kDepth>(first + i, k);
    } else {
      Array<typename Vector<T, kDepth>::Values, kCount> values;
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const auto across = Vector<T, kCount>::load(operand.cell(first, k + d));
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i][d] = across[i];
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) fragment[i] = Vector<T, kDepth>::of(values[i]);
    }
    return fragment;
  }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& operand, int first, int k) {
    return load<kRows>(operand, first + row(0), k);
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& operand, int first, int k) {
    return load<kColumns>(operand, first + column(0), k);
  }

  static HIPGRAD_DEVICE void multiply(Accumulators<T>& accumulators, const A& a, const B& b) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int e = 0; e < kRows * kColumns; ++e)
        accumulators[e] += a[e / kColumns][d] * b[e % kColumns][d];
    }
  }
};

}  // namespace hipgrad::hip

#ifdef __NVCC__
#include "hip/platform/nvidia_tile.h"
#else
#include "hip/platform/amd_tile.h"
#endif
