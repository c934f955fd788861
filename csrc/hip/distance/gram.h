// Products of operands that are sums of parts, for the two kernels on matrix cores.
#pragma once

#include "hip/common/product.h"
#include "hip/common/tile_loader.h"
#include "hip/distance/gram_plan.h"

namespace hipgrad::hip::distance {

// An operand in shared memory, as a tile for each part.
template <class Part, int kParts, int kExtent, int kTileDepth, bool kKMajor>
struct SplitOperand {
  using PartTile = OperandTile<Part, kExtent, kTileDepth, kKMajor>;
  static constexpr int kCount = kParts, kDepth = kTileDepth, kBytes = kParts * PartTile::kBytes;

  char* data;

  HIPGRAD_DEVICE PartTile operator[](int part) const {
    return {{reinterpret_cast<Part*>(data + part * PartTile::kBytes)}};
  }
};

// Starts to add a[p] * b[q], for all parts with kLeast <= p + q <= kMost. Matrix cores truncate, so
// the smallest products go first. The operands are zero from K index `depth` on, and may be read
// until product.finish().
template <int kLeast, int kMost, class Product, class A, class B>
HIPGRAD_DEVICE void start_products(Product& product, A a, B b, int depth = A::kDepth) {
  const auto for_each_term = [](auto term) {
#pragma unroll
    for (int order = kMost; order >= kLeast; --order) {
#pragma unroll
      for (int p = 0; p < A::kCount; ++p) {
        if (p <= order && order - p < B::kCount) term(p, order - p);
      }
    }
  };
  if constexpr (Product::kWgmma) {
    using Left = typename A::PartTile;
    using Right = typename B::PartTile;
    const WgmmaOperand<Left> rows(a[0], Product::warpgroup_row());
    const WgmmaOperand<Right> columns(b[0], Product::first_column(0));
    wgmma_batch([&] {
      for_each_term([&](int p, int q) {
#pragma unroll
        for (int k = 0; k < A::kDepth; k += Product::Unit::kDepth) {
          wgmma_multiply<Left, Right>(product.accumulators[0], rows.descriptor(k, p),
                                      columns.descriptor(k, q));
        }
      });
    });
  } else {
    for_each_term([&](int p, int q) { product.template add<A::kDepth>(a[p], b[q], depth); });
  }
}

}  // namespace hipgrad::hip::distance
