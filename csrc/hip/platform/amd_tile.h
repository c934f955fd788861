// AMD's side of tile.h, which includes it: MFMA on CDNA, and WMMA on RDNA 3 and 4. In all of them a
// lane holds row or column `lane % 16` of the factors, and that column of the sums.
#pragma once

namespace hipgrad::hip {

template <class T, int kSize>
using Vector __attribute__((vector_size(kSize * sizeof(T)))) = T;

// kCount neighbours along the depth, in pieces of kPiece; the wave's groups of 16 lanes are kApart
// apart within each round of pieces.
template <class T, int kTileDepth, int kCount, int kPiece, int kApart>
struct LaneLayout {
  static constexpr int kDepth = kTileDepth, kRun = 1;
  using A = Array<Pack<T, kPiece>, kCount / kPiece>;
  using B = A;

  static HIPGRAD_DEVICE int group() { return thread_in_loop() % kWave / 16; }
  static HIPGRAD_DEVICE int column(int /*e*/) { return thread_in_loop() % 16; }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& factor, int first, int k) {
    if (kWave == 32) limit_scheduling();  // RDNA has half the registers, and larger fragments
    A a;
#pragma unroll
    for (int piece = 0; piece < kCount / kPiece; ++piece) {
      a[piece] =
          factor.template along_depth<kPiece>(first + column(0), k + group() * kApart + piece * 8);
    }
    return a;
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& factor, int first, int k) {
    return load_a(factor, first, k);
  }
};

template <class T>
using HalfVector = std::conditional_t<std::is_same_v<T, Half>, _Float16, short>;

// limits_from() in amd.h lists the same architectures for the host.
#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx940__) || defined(__gfx941__) || \
    defined(__gfx942__) || defined(__gfx950__)

// gfx908 has no such instruction for bfloat16, and gfx90a's flushes float16 subnormals, where
// gradients often are. Those go through the float32 instruction.
template <class T>
inline constexpr bool kWidens =
#if defined(__gfx908__)
    std::is_same_v<T, BFloat16>;
#elif defined(__gfx90a__)
    std::is_same_v<T, Half>;
#else
    false;
#endif

// A lane has one access's worth of the depth. Both factors take it in the same order, so that order
// is free.
template <class T, int kPiece = sizeof(T) == 8 ? 2 : 4>
struct MfmaTile : LaneLayout<T, 4 * kPiece, kPiece, kPiece, kPiece> {
  using Base = LaneLayout<T, 4 * kPiece, kPiece, kPiece, kPiece>;

  static HIPGRAD_DEVICE int row(int e) {
    return sizeof(T) == 8 ? 4 * e + Base::group() : 4 * Base::group() + e;
  }

  static HIPGRAD_DEVICE void multiply(TileSums<T>& sums, const typename Base::A& a,
                                      const typename Base::B& b) {
    auto c = bit_cast<Vector<RealOf<T>, 4>>(sums);
    if constexpr (sizeof(T) > 2 || kWidens<T>) {
#pragma unroll
      for (int e = 0; e < kPiece; ++e) {
        if constexpr (sizeof(T) == 8) {
          c = __builtin_amdgcn_mfma_f64_16x16x4f64(a[0][e], b[0][e], c, 0, 0, 0);
        } else {
          c = __builtin_amdgcn_mfma_f32_16x16x4f32(a[0][e], b[0][e], c, 0, 0, 0);
        }
      }
    } else {
      using V = Vector<HalfVector<T>, 4>;
      if constexpr (std::is_same_v<T, Half>) {
        c = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<V>(a), bit_cast<V>(b), c, 0, 0, 0);
      } else {
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<V>(a), bit_cast<V>(b), c, 0, 0, 0);
      }
    }
    sums = bit_cast<TileSums<T>>(c);
  }
};

#ifdef __gfx908__
template <class T>
using Tile = std::conditional_t<sizeof(T) == 8, FmaTile<T>, MfmaTile<T>>;
#else
template <class T>
using Tile = MfmaTile<T>;
#endif

#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__) ||   \
    defined(__gfx1152__) || defined(__gfx1153__) || defined(__gfx1200__) || defined(__gfx1201__)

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
  static HIPGRAD_DEVICE void multiply(TileSums<T>& sums, const Fragment& a, const Fragment& b) {
    using V = Vector<HalfVector<T>, sizeof(Fragment) / 2>;
    const auto c = bit_cast<Vector<RealOf<T>, 8>>(sums);
    if constexpr (std::is_same_v<T, Half>) {
      sums = bit_cast<TileSums<T>>(HIPGRAD_WMMA(f16)(bit_cast<V>(a), bit_cast<V>(b), c));
    } else {
      sums = bit_cast<TileSums<T>>(HIPGRAD_WMMA(bf16)(bit_cast<V>(a), bit_cast<V>(b), c));
    }
  }
#undef HIPGRAD_WMMA
};

template <class T>
using Tile = std::conditional_t<sizeof(T) == 2, WmmaTile<T>, FmaTile<T>>;

#else

// This architecture has no matrix instructions, or none whose lane layout we know.
template <class T>
using Tile = FmaTile<T>;

#endif

// With a loop for each layout, the compiler would keep several copies of the sums.
template <class T, class F>
HIPGRAD_DEVICE void with_layout(const PitchedFactor<T>& factor, F f) {
  f(factor);
}

// Copies pass through registers, so a third stage would overlap nothing more.
inline constexpr int kPipelineStages = 2;
inline constexpr bool kHasLargeTiles = false;

// Without these, a block's product is made of Tile<T>.
inline constexpr bool kHasGroupProduct = false;
HIPGRAD_DEVICE void publish_to_group() {}
template <int kPending, class Sums>
void await_group(Sums& sums) = delete;
template <class F>
class GroupFactor;
template <class Multiply>
void group_batch(Multiply multiply) = delete;
template <class A, class B, bool kAdds, class Sums>
void group_multiply(Sums& sums, uint64_t a, uint64_t b) = delete;

}  // namespace hipgrad::hip
