// AMD's matrix instructions: MFMA on CDNA, and WMMA on RDNA 3 and 4. tile.h includes this file, and
// describes the interface of a tile. With all of these instructions, a lane holds row `lane % 16`
// of A, and column `lane % 16` of B and of the accumulators.
#pragma once

namespace hipgrad::hip {

template <class T, int kSize>
using NativeVector __attribute__((vector_size(kSize * sizeof(T)))) = T;

// How a fragment is spread over a wave. A lane holds kCount elements along K, in contiguous pieces
// of kPiece. Each group of 16 lanes starts kApart elements after the group before it.
template <class T, int kTileDepth, int kCount, int kPiece, int kApart>
struct LaneLayout {
  static constexpr int kDepth = kTileDepth, kAdjacent = 1, kRowLanes = 16;
  using A = Array<Vector<T, kPiece>, kCount / kPiece>;
  using B = A;

  static HIPGRAD_DEVICE int group() { return threadIdx.x % kWave / 16; }
  static HIPGRAD_DEVICE int column(int /*e*/) { return threadIdx.x % 16; }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& operand, int first, int k) {
    // RDNA has half the registers of CDNA and larger fragments, so hoisted reads would spill.
    if (kWave == 32) limit_scheduling();
    A a;
#pragma unroll
    for (int piece = 0; piece < kCount / kPiece; ++piece) {
      const int index = first + column(0), from = k + group() * kApart + piece * 8;
      if constexpr (F::kKMajor) {
        a[piece] = operand.template along_k<kPiece>(index, from);
      } else {
        a[piece] = across_lines(operand, index, from);
      }
    }
    return a;
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& operand, int first, int k) {
    return load_a(operand, first, k);
  }

  // Without K-major lines, a lane starts at the word that across_lines() would read first.
  static HIPGRAD_DEVICE Array<int, 2> place_in_a(uint32_t lane, bool k_major) {
    const int index = lane % 16, k = lane / 16 * kApart, odd = k_major ? 0 : index % 2;
    return {index - odd, k + odd};
  }
  static HIPGRAD_DEVICE Array<int, 2> place_in_b(uint32_t lane, bool k_major) {
    return place_in_a(lane, k_major);
  }
  static HIPGRAD_DEVICE A load_pitched(int at, int pitch, bool k_major, int rest) {
    const auto address = [&](int k, int stride) {
      return reinterpret_cast<const T*>(dynamic_shared() + (k < rest ? at + k * stride : 0));
    };
    A a;
#pragma unroll
    for (int piece = 0; piece < kCount / kPiece; ++piece) {
      if (k_major) {
        a[piece] = Vector<T, kPiece>::load(address(8 * piece, sizeof(T)));
        continue;
      }
#pragma unroll
      for (int w = 0; w < kPiece / 2; ++w)
        a[piece].word[w] = own_pair(Vector<T, 2>::load(address(8 * piece + 2 * w, pitch)).word[0]);
    }
    return a;
  }

 private:
  // Takes a word with the elements of two adjacent lanes, which the even lane has read from one
  // line and the odd lane from the next. Returns this lane's elements of both lines.
  static HIPGRAD_DEVICE uint32_t own_pair(uint32_t word) {
    const uint32_t other = shuffle_xor(word, std::integral_constant<int, 1>{});
    return select_bytes(word, other, threadIdx.x % 2 != 0 ? 0x3276 : 0x5410);
  }

  // A piece of a tile whose lines do not run along K. To avoid two-byte reads, two adjacent lanes
  // read the word with both their elements from alternate lines, and then exchange halves.
  template <class F>
  static HIPGRAD_DEVICE Vector<T, kPiece> across_lines(const F& operand, int index, int k) {
    Vector<T, kPiece> piece;
#pragma unroll
    for (int w = 0; w < piece.kWords; ++w) {
      if constexpr (sizeof(T) == 2) {
        const int odd = index % 2;
        piece.word[w] =
            own_pair(Vector<T, 2>::load(operand.cell(index - odd, k + 2 * w + odd)).word[0]);
      } else {
        piece.word[w] = *operand.cell(index, k + w);
      }
    }
    return piece;
  }
};

template <class T>
using NativeHalf = std::conditional_t<std::is_same_v<T, Half>, _Float16, short>;

// cards.cpp lists the same architectures for the host.
#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || \
    defined(__gfx9_4_generic__)

// Whether a 16-bit type is widened and multiplied with the float32 MFMA. gfx908 lacks the bfloat16
// MFMA that is used below. gfx90a's float16 MFMA flushes subnormals to zero, and gradients are
// often that small.
template <class T>
inline constexpr bool kWidens =
#if defined(__gfx908__)
    std::is_same_v<T, BFloat16>;
#elif defined(__gfx90a__)
    std::is_same_v<T, Half>;
#else
    false;
#endif

// A lane reads one vector along K, which feeds one or several instructions. That is not the order
// of K that the instructions specify, but both operands are permuted alike, so the product is the
// same.
template <class T, bool kWiden = kWidens<T>, int kPiece = kVectorWidth<T>>
struct MfmaTile : LaneLayout<T, 4 * kPiece, kPiece, kPiece, kPiece> {
  using Base = LaneLayout<T, 4 * kPiece, kPiece, kPiece, kPiece>;

  static HIPGRAD_DEVICE int row(int e) {
    return sizeof(T) == 8 ? 4 * e + Base::group() : 4 * Base::group() + e;
  }

  template <class F>
  static HIPGRAD_DEVICE Array<float, kPiece> floats_of_a(const F& operand, int first, int k) {
    return operand.template along_k<kPiece>(first + Base::column(0), k + Base::group() * kPiece)
        .values();
  }
  template <class F>
  static HIPGRAD_DEVICE Array<float, kPiece> floats_of_b(const F& operand, int first, int k) {
    return floats_of_a(operand, first, k);
  }

  static HIPGRAD_DEVICE void multiply(Accumulators<T>& accumulators, const typename Base::A& a,
                                      const typename Base::B& b) {
    auto c = bit_cast<NativeVector<RealOf<T>, 4>>(accumulators);
    if constexpr (sizeof(T) > 2 || kWiden) {
#pragma unroll
      for (int e = 0; e < kPiece; ++e) {
        if constexpr (sizeof(T) == 8) {
          c = __builtin_amdgcn_mfma_f64_16x16x4f64(a[0][e], b[0][e], c, 0, 0, 0);
        } else {
          c = __builtin_amdgcn_mfma_f32_16x16x4f32(a[0][e], b[0][e], c, 0, 0, 0);
        }
      }
    } else {
#ifdef __gfx950__
      if constexpr (std::is_same_v<T, Half>) {
        using V = NativeVector<_Float16, 8>;
        c = __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<V>(a), bit_cast<V>(b), c, 0, 0, 0);
      } else {
        using V = NativeVector<__bf16, 8>;
        c = __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<V>(a), bit_cast<V>(b), c, 0, 0, 0);
      }
#else
      using Halves = Array<NativeVector<NativeHalf<T>, 4>, 2>;
      const auto left = bit_cast<Halves>(a), right = bit_cast<Halves>(b);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if constexpr (std::is_same_v<T, Half>) {
          c = __builtin_amdgcn_mfma_f32_16x16x16f16(left[h], right[h], c, 0, 0, 0);
        } else {
          c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left[h], right[h], c, 0, 0, 0);
        }
      }
#endif
    }
    accumulators = bit_cast<Accumulators<T>>(c);
  }
};

#ifdef __gfx908__
template <class T>
using Tile = std::conditional_t<sizeof(T) == 8, FmaTile<T>, MfmaTile<T>>;
#else
template <class T>
using Tile = MfmaTile<T>;
#endif

HIPGRAD_DEVICE void require_matrix_cores() {}
inline constexpr bool kHasExactMatrixCores = true;

#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) ||     \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__) ||       \
    defined(__gfx1152__) || defined(__gfx1153__) || defined(__gfx11_generic__) || \
    defined(__gfx1200__) || defined(__gfx1201__) || defined(__gfx12_generic__)

template <class T>
#ifdef __GFX12__
struct WmmaTile : LaneLayout<T, 16, 8, 4, 4> {
  static HIPGRAD_DEVICE int row(int e) { return 8 * WmmaTile::group() + e; }
#define HIPGRAD_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#else
struct WmmaTile : LaneLayout<T, 16, 16, 8, 0> {
  static HIPGRAD_DEVICE int row(int e) { return 2 * e + WmmaTile::group(); }
#define HIPGRAD_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#endif

  template <class Fragment>
  static HIPGRAD_DEVICE void multiply(Accumulators<T>& accumulators, const Fragment& a,
                                      const Fragment& b) {
    using V = NativeVector<NativeHalf<T>, sizeof(Fragment) / 2>;
    const auto c = bit_cast<NativeVector<RealOf<T>, 8>>(accumulators);
    if constexpr (std::is_same_v<T, Half>) {
      accumulators =
          bit_cast<Accumulators<T>>(HIPGRAD_WMMA(f16)(bit_cast<V>(a), bit_cast<V>(b), c));
    } else {
      accumulators =
          bit_cast<Accumulators<T>>(HIPGRAD_WMMA(bf16)(bit_cast<V>(a), bit_cast<V>(b), c));
    }
  }
#undef HIPGRAD_WMMA
};

template <class T>
using Tile = std::conditional_t<sizeof(T) == 2, WmmaTile<T>, FmaTile<T>>;

HIPGRAD_DEVICE void require_matrix_cores() {}
inline constexpr bool kHasExactMatrixCores = false;

#else

HIPGRAD_DEVICE void require_matrix_cores() { __builtin_trap(); }
inline constexpr bool kHasExactMatrixCores = false;

// This architecture has no matrix instructions, or none whose lane layout we know.
template <class T>
using Tile = FmaTile<T>;

#endif

#ifdef __gfx90a__
template <class T>
using TileOfNormals = MfmaTile<T, false>;
#else
template <class T>
using TileOfNormals = Tile<T>;
#endif

// Each lane reads its own elements.
template <class T>
HIPGRAD_DEVICE Array<int, 2> place_in_sums(uint32_t /*lane*/, bool /*row_major*/) {
  return {Tile<T>::row(0), Tile<T>::column(0)};
}

template <class T>
HIPGRAD_DEVICE Accumulators<T> load_sums(int at, int row_stride, bool /*row_major*/, int last) {
  Accumulators<T> sums;
#pragma unroll
  for (int e = 0; e < kTileSide * kTileSide / kWave; ++e) {
    const int own = at + (Tile<T>::row(e) - Tile<T>::row(0)) * row_stride;
    sums[e] = widen(*reinterpret_cast<const T*>(
        dynamic_shared() + std::min<int>(own, last + kVectorBytes - sizeof(T))));
  }
  return sums;
}

inline constexpr bool kHasLargeTiles = false;

// There is no WGMMA, so a block's product is always made of Tile<T>.
inline constexpr bool kHasWgmma = false;
HIPGRAD_DEVICE void publish_to_wgmma() {}
template <int kPending, class Tiles>
void await_wgmma(Tiles& accumulators) = delete;
template <class F>
class WgmmaOperand;
template <class... Multiply>
void wgmma_batch(Multiply... multiply) = delete;
template <class A, class B, class Tiles>
void wgmma_multiply(Tiles& accumulators, uint64_t a, uint64_t b) = delete;
template <class B, bool kAdds, class Tiles, class Fragment>
void wgmma_multiply_fragment(Tiles& accumulators, const Fragment& a, uint64_t b) = delete;
template <int kCount, bool kIsMore>
HIPGRAD_DEVICE void set_warpgroup_registers() {}
HIPGRAD_DEVICE void leave_block() {}

}  // namespace hipgrad::hip
