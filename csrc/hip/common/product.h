// A block's matrix product, as a grid of tiles for each wave.
#pragma once

#include "hip/common/integer.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip {

template <class T, int kRows, int kColumns, int kThreads>
struct BlockProduct {
  using Real = RealOf<T>;
  using Unit = Tile<T>;
  static constexpr int kWaves = kThreads / kWave;
  // Whether groups of four waves multiply on their own, while the threads go on.
  static constexpr bool kGrouped =
      kHasGroupProduct && sizeof(T) == 2 && kColumns == 256 && kRows == kWaves * kTileSide;
  static constexpr int kWavesAcross = kGrouped ? 1 : kWaves >= 8 ? 4 : 2;
  static constexpr int kDown = kRows / kTileSide / (kWaves / kWavesAcross);
  static constexpr int kAcross = kColumns / kTileSide / kWavesAcross;

  Array<Array<TileSums<T>, kAcross>, kDown> sums{};

  static HIPGRAD_DEVICE int wave_column() { return threadIdx.x / kWave % kWavesAcross; }
  // The corner of this wave's tile (i, j).
  static HIPGRAD_DEVICE int first_row(int i) {
    return (threadIdx.x / kWave / kWavesAcross * kDown + i) * kTileSide;
  }
  static HIPGRAD_DEVICE int first_column(int j) {
    return (wave_column() * kAcross + j) * kTileSide;
  }

  // Between the arrival of a step's factors and the barrier before add().
  HIPGRAD_DEVICE void publish() const {
    if constexpr (kGrouped) publish_to_group();
  }

  // sums += a * b. The factors are zero from `depth` on. If kGrouped, they are read until the
  // next call's end.
  template <int kDepth, class A, class B>
  HIPGRAD_DEVICE void add(const A& a, const B& b, int depth) {
    if constexpr (kGrouped) {
      group_multiply(sums[0], a, first_row(0) / 64 * 64, b);
      await_group<1>(sums[0]);
    } else {
#pragma unroll
      for (int k = 0; k < kDepth; k += Unit::kDepth) {
        if (sizeof(T) == 2 && k >= depth) break;
        typename Unit::B columns[kAcross];
#pragma unroll
        for (int j = 0; j < kAcross; ++j) columns[j] = Unit::load_b(b, first_column(j), k);
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          const auto rows = Unit::load_a(a, first_row(i), k);
#pragma unroll
          for (int j = 0; j < kAcross; ++j) Unit::multiply(sums[i][j], rows, columns[j]);
        }
      }
    }
  }

  // Before the sums are read.
  HIPGRAD_DEVICE void finish() {
    if constexpr (kGrouped) await_group<0>(sums[0]);
  }

  // Calls f(number, cell, sums) for each of this thread's runs of neighbouring sums, with the place
  // of that run in a panel of the result's shape.
  template <class P, class F>
  HIPGRAD_DEVICE void for_each_run(const P& panel, F f) const {
    int number = 0;
#pragma unroll
    for (int tile = 0; tile < kDown * kAcross; ++tile) {
      const int i = tile / kAcross, j = tile % kAcross;
#pragma unroll
      for (int e = 0; e < kTileSide * kTileSide / kWave; e += Unit::kRun) {
        Array<Real, Unit::kRun> run;
#pragma unroll
        for (int r = 0; r < Unit::kRun; ++r) run[r] = sums[i][j][e + r];
        auto* cell = panel.below(first_row(0) + Unit::row(e), first_column(j) + Unit::column(e),
                                 i * kTileSide);
        f(number++, cell, run);
      }
    }
  }

  // Writes the sums of rows [first, first + kCount) to a row-major array in shared memory.
  template <int kCount, int kPitch>
  HIPGRAD_DEVICE void spill(Real* array, int first) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (first_row(i) < first || first_row(i) >= first + kCount) continue;
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
#pragma unroll
        for (int e = 0; e < kTileSide * kTileSide / kWave; e += Unit::kRun) {
          Pack<Real, Unit::kRun> run;
#pragma unroll
          for (int r = 0; r < Unit::kRun; ++r) run.word[r] = sums[i][j][e + r];
          run.store(array + (first_row(i) - first + Unit::row(e)) * kPitch + first_column(j) +
                    Unit::column(e));
        }
      }
    }
  }
};

// Starts the copy of a panel from lines that are aligned and contiguous. What lies past `lines` or
// `length` becomes zeros.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void copy_panel(const P& panel, const T* source, int64_t stride, int lines,
                               int length) {
  constexpr int kAcross = P::kLength / P::kChunk, kDown = kThreads / kAcross;
  static_assert(kThreads % kAcross == 0 && P::kLines % kDown == 0);
  const uint32_t thread = thread_in_loop();
  const int line = thread / kAcross, along = thread % kAcross * P::kChunk;
  const int bytes = count_below(along, length, P::kChunk) * sizeof(T);
  source += line * stride + along;
#pragma unroll
  for (int down = 0; down < P::kLines; down += kDown, source += kDown * stride) {
    copy_async(panel.below(line, along, down), source, line + down < lines ? bytes : 0);
  }
}

}  // namespace hipgrad::hip
