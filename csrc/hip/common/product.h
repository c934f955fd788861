// A block's matrix product. Each wave accumulates a grid of the 16 x 16 tiles of tile.h.
#pragma once

#include "hip/common/integer.h"
#include "hip/common/parts.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip {

// The accumulators that a lane has of one 16 x 16 tile.
inline constexpr int kLaneSums = kTileSide * kTileSide / kWave;

// The matrix instructions that add a[p] * b[q] to a BlockProduct, for all parts p and q with
// kLeast <= p + q <= kMost. Matrix cores truncate their sums, so the smallest products go first.
template <int kLeast, int kMost, class Product, class A, class B>
class PartProducts {
 public:
  HIPGRAD_DEVICE PartProducts(Product& product, A a, B b)
      : product_(product),
        a_(a),
        b_(b),
        rows_(a[0], Product::warpgroup_row()),
        columns_(b[0], Product::kWavesAcross == 1 ? 0 : Product::first_column(0)) {}

  // Issues slice kSlice of kSlices equal slices of the instructions. The operands must be zero from
  // K index `depth` on. WGMMA reads them, and writes the sums, until the product's await().
  template <int kSlice, int kSlices>
  HIPGRAD_DEVICE void start(int depth) const {
    static_assert(A::kDepth == B::kDepth && (Product::kWgmma || kSlices == 1));
    if constexpr (Product::kWgmma) {
      constexpr int kAll = count_terms() * A::kDepth / Unit::kDepth;
      wgmma_batch([&] {
        int index = 0;
        for_each_term([&](int p, int q) {
#pragma unroll
          for (int k = 0; k < A::kDepth; k += Unit::kDepth, ++index) {
            if (index * kSlices / kAll != kSlice) continue;
            wgmma_multiply<Left, Right>(product_.accumulators[0], rows_.descriptor(k, p),
                                        columns_.descriptor(k, q));
          }
        });
      });
    } else {
      for_each_term([&](int p, int q) { multiply_fragments(a_[p], b_[q], depth); });
    }
  }

 private:
  using Unit = typename Product::Unit;
  using Left = typename A::PartTile;
  using Right = typename B::PartTile;
  struct NoDescriptor {
    template <class F>
    HIPGRAD_DEVICE NoDescriptor(const F& /*operand*/, int /*first*/) {}
  };
  template <class F>
  using Descriptor = std::conditional_t<Product::kWgmma, WgmmaOperand<F>, NoDescriptor>;

  template <class Term>
  static HIPGRAD_DEVICE void for_each_term(Term term) {
#pragma unroll
    for (int order = kMost; order >= kLeast; --order) {
#pragma unroll
      for (int p = 0; p < A::kCount; ++p) {
        if (p <= order && order - p < B::kCount) term(p, order - p);
      }
    }
  }
  static constexpr int count_terms() {
    int count = 0;
    for (int term = 0; term < A::kCount * B::kCount; ++term) {
      const int order = term / B::kCount + term % B::kCount;
      count += order >= kLeast && order <= kMost ? 1 : 0;
    }
    return count;
  }

  HIPGRAD_DEVICE void multiply_fragments(const Left& a, const Right& b, int depth) const {
    using T = typename Left::Element;
    constexpr int kDown = Product::kDown, kAcross = Product::kAcross;
#pragma unroll
    for (int k = 0; k < A::kDepth; k += Unit::kDepth) {
      if (sizeof(T) == 2 && k >= depth) break;
      typename Unit::B columns[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) columns[j] = Unit::load_b(b, Product::first_column(j), k);
      // With 64 lanes, few waves share a SIMD to hide latency, so a wave starts the reads of all
      // its fragments before it waits for any. FmaTile has no registers to spare for that.
      constexpr int kHeld = kWave == 64 && !std::is_same_v<Unit, FmaTile<T>> ? kDown : 1;
#pragma unroll
      for (int first = 0; first < kDown; first += kHeld) {
        typename Unit::A rows[kHeld];
#pragma unroll
        for (int i = 0; i < kHeld; ++i) rows[i] = Unit::load_a(a, Product::first_row(first + i), k);
        if (kHeld > 1) limit_scheduling();
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
#pragma unroll
          for (int j = 0; j < kAcross; ++j)
            Unit::multiply(product_.accumulators[first + i][j], rows[i], columns[j]);
        }
      }
    }
  }

  Product& product_;  // NOLINT(*-ref-data-members): It lives for one step.
  A a_;
  B b_;
  Descriptor<Left> rows_;
  Descriptor<Right> columns_;
};

// The product has kRows x kColumns results. With kWholeRows, each wave computes all columns of its
// rows.
template <class T, int kRows, int kColumns, int kThreads, bool kWantsWgmma = false,
          class MatrixUnit = Tile<T>, bool kWholeRows = false>
struct BlockProduct {
  using Product = BlockProduct;
  using Real = RealOf<T>;
  using Unit = MatrixUnit;
  static constexpr int kWaves = kThreads / kWave;
  // Whether warpgroups multiply asynchronously with WGMMA.
  static constexpr bool kWgmma = kHasWgmma && kWantsWgmma;
  static constexpr int kWavesAcross = kWholeRows    ? 1
                                      : kWgmma      ? kWaves * kTileSide / kRows
                                      : kWaves >= 8 ? 4
                                                    : 2;
  static constexpr int kWavesDown = kWaves / kWavesAcross, kDown = kRows / kTileSide / kWavesDown;
  static constexpr int kAcross = kColumns / kTileSide / kWavesAcross;
  static_assert(!kWgmma || kDown == 1, "A warpgroup takes 64 rows.");

  Array<Array<Accumulators<T>, kAcross>, kDown> accumulators{};

  // The wave's position in the block. The four waves of a warpgroup take consecutive rows. The
  // default argument comes from threadIdx, which lets the compiler compute each lane's addresses
  // once, outside of loops. For a branch condition, pass the wave-uniform wave_id() instead.
  static HIPGRAD_DEVICE int wave_row(uint32_t wave = threadIdx.x / kWave) {
    return kWgmma ? wave % kWavesDown : wave / kWavesAcross;
  }
  static HIPGRAD_DEVICE int wave_column(uint32_t wave = threadIdx.x / kWave) {
    return kWgmma ? wave / kWavesDown : wave % kWavesAcross;
  }
  static HIPGRAD_DEVICE int warpgroup_row() { return wave_row() / 4 * 4 * kTileSide; }
  // The corner of this wave's tile (i, j).
  static HIPGRAD_DEVICE int first_row(int i) { return (wave_row() * kDown + i) * kTileSide; }
  static HIPGRAD_DEVICE int first_column(int j) {
    return (wave_column() * kAcross + j) * kTileSide;
  }

  // Whether all tiles of this wave (with WGMMA, of its warpgroup) lie outside the first `rows` x
  // `columns` results.
  static HIPGRAD_DEVICE bool lies_past(int rows, int columns) {
    const int wave = wave_id();
    return (wave_row(wave) & (kWgmma ? -4 : -1)) * kDown * kTileSide >= rows ||
           wave_column(wave) * kAcross * kTileSide >= columns;
  }

  // One of this lane's sums: accumulator `e` of the wave's tile (i, j). Its row does not depend on
  // j, so an array indexed by [i][e] can hold a lane's state for each of its rows.
  struct Place {
    int i, j, e;

    HIPGRAD_DEVICE int row() const { return first_row(i) + Unit::row(e); }
    HIPGRAD_DEVICE int column() const { return first_column(j) + Unit::column(e); }
  };

  HIPGRAD_DEVICE Real& at(Place place) { return accumulators[place.i][place.j][place.e]; }

  // Calls `f(place, sum)` for each of this lane's sums.
  template <class F>
  HIPGRAD_DEVICE void for_each(F f) {
#pragma unroll
    for (int tile = 0; tile < kDown * kAcross; ++tile) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const Place place{tile / kAcross, tile % kAcross, e};
        f(place, at(place));
      }
    }
  }

  // The products of parts that are at least as large as the last part of an operand.
  template <class A, class B>
  HIPGRAD_DEVICE auto products(A a, B b) {
    return PartProducts<0, std::max(+A::kCount, +B::kCount) - 1, BlockProduct, A, B>(*this, a, b);
  }

  // Waits for all but the last kPending batches of WGMMA instructions.
  template <int kPending>
  HIPGRAD_DEVICE void await() {
    if constexpr (kWgmma) await_wgmma<kPending>(accumulators[0]);
  }

  // Adds a * b and waits for it. This is for an epilogue's further products.
  template <class A, class B>
  HIPGRAD_DEVICE void add(A a, B b) {
    products(a, b).template start<0, 1>(A::kDepth);
    await<0>();
  }

  // Rounds the sums to an operand of further products, whose K is this product's columns. All
  // threads must call this function, which ends with a barrier. No wave may still be reading
  // `operand`.
  template <class Operand>
  HIPGRAD_DEVICE void store_as_operand(Operand operand) const {
    static_assert(Operand::kCount == 1 && Operand::PartTile::kKMajor);
    store_rows<kRows>(0, [&](int row, int column) { return operand[0].cell(row, column); });
    if constexpr (kHasWgmma) publish_to_wgmma();
    block_sync();
  }

  // Writes the sums of rows [first, first + kCount) to a row-major epilogue buffer.
  template <int kCount, int kPitch>
  HIPGRAD_DEVICE void store_to_shared(Real* buffer, int first) const {
    store_rows<kCount>(first, [&](int row, int column) { return buffer + row * kPitch + column; });
  }

 private:
  // `address_of(row - first, column)` says where a sum goes.
  template <int kCount, class AddressOf>
  HIPGRAD_DEVICE void store_rows(int first, AddressOf address_of) const {
    using Stored = std::remove_pointer_t<decltype(address_of(0, 0))>;
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (first_row(i) < first || first_row(i) >= first + kCount) continue;
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
#pragma unroll
        for (int e = 0; e < kLaneSums; e += Unit::kAdjacent) {
          Array<Real, Unit::kAdjacent> adjacent;
#pragma unroll
          for (int r = 0; r < Unit::kAdjacent; ++r) adjacent[r] = accumulators[i][j][e + r];
          Vector<Stored, Unit::kAdjacent>::of(adjacent).store(
              address_of(first_row(i) - first + Unit::row(e), first_column(j) + Unit::column(e)));
        }
      }
    }
  }
};

// A fragment of ones. Its product with another operand gives that operand's sums over K.
template <class T, class Fragment>
HIPGRAD_DEVICE Fragment ones() {
  Array<uint16_t, sizeof(Fragment) / 2> all;
#pragma unroll
  for (uint16_t& one : all.item) one = std::is_same_v<T, Half> ? 0x3c00 : 0x3f80;
  return bit_cast<Fragment>(all);
}

}  // namespace hipgrad::hip
