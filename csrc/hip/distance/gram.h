// Euclidean distances on matrix cores: what the three kernels share. docs/accuracy.md derives the
// limits used here.
//
// Points are moved to a common centre and split into bfloat16 parts, whose products are exact.
// Pairs that are close for their distance from the centre would cancel, and are left to
// differences.
#pragma once

#include "hip/common/product.h"
#include "hip/common/tile_loader.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// Points as gram_split.hip leaves them.
struct SplitPoints {
  BFloat16* parts;  // [entry][point][padded / kDepth][part][kDepth]
  float* norms;     // [entry][point], squared
  int64_t count;
  int padded, stride;  // the padded number of features, and the elements from one point to the next

  SplitPoints(void* workspace, int64_t entries, int64_t count, int64_t features, DType dtype)
      : parts(static_cast<BFloat16*>(workspace)),
        count(count),
        padded(static_cast<int>(round_up(features, Gram::kDepth))),
        stride(padded * Gram::parts(dtype)) {
    norms = reinterpret_cast<float*>(parts + entries * count * stride);
  }

  HIPGRAD_DEVICE const BFloat16* at(int64_t entry, int64_t point) const {
    return parts + (entry * count + point) * stride;
  }
  // Where a point has the first of `count` parts of a feature. The others follow kDepth apart.
  static constexpr uint32_t offset_of(uint32_t feature, int count) {
    return feature + feature / Gram::kDepth * Gram::kDepth * (count - 1);
  }
  HIPGRAD_DEVICE float norm(int64_t entry, int64_t point) const {
    return point < count ? norms[entry * count + point] : 0;
  }
};

// Splits both sides into `workspace`, around a centre taken from the second. If `same`, they are
// one. As the first kernel of its problem, it also clears `cells.any`.
std::array<SplitPoints, 2> split_points(const std::array<Points, 2>& points, bool same,
                                        const Dims<2>& batch, int64_t features, DType dtype,
                                        const Cells& cells, void* workspace, const Queue& queue);

// An operand in kParts tiles.
template <int kParts, int kExtent, bool kKMajor>
struct SplitOperand {
  using Part = OperandTile<BFloat16, kExtent, Gram::kDepth, kKMajor>;
  static constexpr int kCount = kParts, kBytes = kParts * Part::kBytes;

  char* data;

  HIPGRAD_DEVICE Part operator[](int part) const {
    return {{reinterpret_cast<BFloat16*>(data + part * Part::kBytes)}};
  }
};

using GramUnit = Tile<BFloat16>;

// One step's a * b by WGMMA, which is under way between start() and finish(). It computes the same
// products as add_split_products(), for kTiles of each wave's tiles, but accumulates the whole step
// on the matrix cores.
template <class Product>
struct WgmmaStep {
  static constexpr int kTiles = 4;

  Array<Array<typename Product::Real, kTileSide * kTileSide / kWave>, kTiles> accumulators;

  template <class A, class B>
  HIPGRAD_DEVICE void start(A a, B b, int first_tile = 0) {
    using Left = typename A::Part;
    using Right = typename B::Part;
    const WgmmaOperand<Left> rows(a[0], Product::warpgroup_row());
    const WgmmaOperand<Right> columns(b[0], Product::first_column(first_tile));
    wgmma_batch([&] {
      constexpr int kTop = B::kCount - 1, kSteps = Gram::kDepth / GramUnit::kDepth;
#pragma unroll
      for (int order = kTop; order >= 0; --order) {
#pragma unroll
        for (int term = 0; term < (order + 1) * kSteps; ++term) {
          const int p = term / kSteps, k = term % kSteps * GramUnit::kDepth;
          const uint64_t left = rows.descriptor(k, p), right = columns.descriptor(k, order - p);
          order == kTop&& term == 0 ? wgmma_multiply<Left, Right, false>(accumulators, left, right)
                                    : wgmma_multiply<Left, Right, true>(accumulators, left, right);
        }
      }
    });
  }

  HIPGRAD_DEVICE void finish(Product& product, bool wanted, int first_tile = 0) {
    await_wgmma<0>(accumulators);
    if (!wanted) return;
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
#pragma unroll
      for (int e = 0; e < kTileSide * kTileSide / kWave; ++e)
        product.accumulators[0][first_tile + j][e] += accumulators[j][e];
    }
  }
};

// Adds a * b, from those products of parts that are not too small to matter. Matrix cores truncate,
// so they accumulate only one instruction along K, from the smallest product up, and the FMA units
// add the result. Row tile `i` is left out unless `wanted(i)`. Its fragments are also passed to
// `also`.
template <class Product, class A, class B, class Wanted, class Also>
HIPGRAD_DEVICE void add_split_products(Product& product, A a, B b, Wanted wanted, Also also) {
  // The parts of this many column tiles are in registers together. It is one where fragments are
  // large.
  constexpr int kHeld = sizeof(GramUnit::B) > kVectorBytes ? 1 : Product::kAcross;
  const auto add_columns = [&](int k, int first) {
    GramUnit::B columns[B::kCount][kHeld];
#pragma unroll
    for (int p = 0; p < B::kCount; ++p) {
#pragma unroll
      for (int j = 0; j < kHeld; ++j)
        columns[p][j] = GramUnit::load_b(b[p], Product::first_column(first + j), k);
    }
#pragma unroll
    for (int i = 0; i < Product::kDown; ++i) {
      if (!wanted(i)) continue;
      Array<GramUnit::A, A::kCount> rows;
#pragma unroll
      for (int p = 0; p < A::kCount; ++p)
        rows[p] = GramUnit::load_a(a[p], Product::first_row(i), k);
      Accumulators<BFloat16> accumulators[kHeld] = {};
#pragma unroll
      for (int order = B::kCount - 1; order >= 0; --order) {
#pragma unroll
        for (int p = 0; p <= order; ++p) {
#pragma unroll
          for (int j = 0; j < kHeld; ++j)
            GramUnit::multiply(accumulators[j], rows[p], columns[order - p][j]);
        }
      }
      if (first == 0) also(i, rows);
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
#pragma unroll
        for (int e = 0; e < kTileSide * kTileSide / kWave; ++e)
          product.accumulators[i][first + j][e] += accumulators[j][e];
      }
    }
  };
#pragma unroll 1
  for (int k = 0; k < Gram::kDepth; k += GramUnit::kDepth) {
#pragma unroll
    for (int first = 0; first < Product::kAcross; first += kHeld) add_columns(k, first);
  }
}

}  // namespace hipgrad::hip::distance
