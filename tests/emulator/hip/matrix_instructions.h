// AMD's matrix instructions, from their documented lane layouts. Nothing here is shared with the
// tile code that calls them, so a wrong mapping there gives a wrong product.
//
// D = A B + C. Lane l holds row l % 16 of A, and column l % 16 of B, C and D.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "matrix_sums.h"

namespace emulator {

template <class T, int kSize>
using Lanes __attribute__((vector_size(kSize * sizeof(T)))) = T;

struct Holder {
  int group, element;  // of 16 lanes; in each lane's operand
};

// `holder(k)` says who has place k of the sum, and `row(group, e)` which row element e of C is.
template <int kDepth, class Operand, class Sums, class HolderOf, class RowOf>
[[gnu::flatten, gnu::noinline]] Sums product(Operand a, Operand b, Sums c, HolderOf holder,
                                             RowOf row) {
  using Real = std::remove_cvref_t<decltype(c[0])>;
  constexpr int kCount = kDepth == 4 ? 1 : sizeof(Operand) / 2;
  using Values = std::array<std::array<Real, kCount>, 2>;
  Values mine;
  if constexpr (kDepth == 4) {
    mine = {{{a}, {b}}};
  } else {
    for (int e = 0; e < kCount; ++e) mine[0][e] = value_of(a[e]), mine[1][e] = value_of(b[e]);
  }
  const auto held_by = offer(mine);
  const int group = lane() / 16, column = lane() % 16;
  const auto line = [&](int index, int side) {
    std::array<double, kDepth> values;
#pragma GCC unroll 32
    for (int k = 0; k < kDepth; ++k) {
      const Holder at = holder(k, group);
      values[k] = held_by(16 * at.group + index)[side][at.element];
    }
    return values;
  };
  const auto of_b = line(column, 1);
  for (int e = 0; e < int(sizeof(Sums) / sizeof(Real)); ++e) {
    auto products = line(row(group, e), 0);
#pragma GCC unroll 32
    for (int k = 0; k < kDepth; ++k) products[k] *= of_b[k];
    if constexpr (kDepth >= 16) {
      c[e] = add_products(c[e], products);
    } else {
      c[e] = static_cast<Real>(std::accumulate(products.begin(), products.end(), double{c[e]}));
    }
  }
  return c;
}

inline int mfma_row(int group, int e) { return 4 * group + e; }

template <class Operand>
Lanes<float, 4> mfma_half(Operand a, Operand b, Lanes<float, 4> c, int, int, int) {
  return product<16>(a, b, c, [](int k, int) { return Holder{k / 4, k % 4}; }, mfma_row);
}

template <class Operand>
Lanes<float, 4> mfma_half_gfx950(Operand a, Operand b, Lanes<float, 4> c, int, int, int) {
  return product<32>(a, b, c, [](int k, int) { return Holder{k / 8, k % 8}; }, mfma_row);
}

template <class Real>
Lanes<Real, 4> mfma_wide(Real a, Real b, Lanes<Real, 4> c, int, int, int) {
  const auto row = [](int group, int e) {
    return sizeof(Real) == 8 ? 4 * e + group : mfma_row(group, e);
  };
  return product<4>(a, b, c, [](int k, int) { return Holder{k, 0}; }, row);
}

// Both halves of the wave must hold the same factors, so each reads the other's.
template <class Operand>
Lanes<float, 8> wmma_gfx11(Operand a, Operand b, Lanes<float, 8> c) {
  return product<16>(
      a, b, c, [](int k, int group) { return Holder{1 - group, k}; },
      [](int group, int e) { return 2 * e + group; });
}

template <class Operand>
Lanes<float, 8> wmma_gfx12(Operand a, Operand b, Lanes<float, 8> c) {
  return product<16>(
      a, b, c, [](int k, int) { return Holder{k / 4 % 2, k / 8 * 4 + k % 4}; },
      [](int group, int e) { return 8 * group + e; });
}

}  // namespace emulator

#define __builtin_amdgcn_mfma_f32_16x16x16f16 emulator::mfma_half
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k emulator::mfma_half
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 emulator::mfma_half_gfx950
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 emulator::mfma_half_gfx950
#define __bf16 short
#define __builtin_amdgcn_mfma_f32_16x16x4f32 emulator::mfma_wide<float>
#define __builtin_amdgcn_mfma_f64_16x16x4f64 emulator::mfma_wide<double>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 emulator::wmma_gfx11
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 emulator::wmma_gfx11
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 emulator::wmma_gfx12
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 emulator::wmma_gfx12
