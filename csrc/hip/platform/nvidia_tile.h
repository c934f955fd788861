// NVIDIA's side of tile.h, which includes it.
#pragma once

namespace hipgrad::hip {

// Two mma instructions of 16 x 8 x 16.
template <class T>
struct MmaTile {
  static constexpr int kDepth = 16, kRun = 2;
  using A = Array<uint32_t, 4>;
  using B = A;

  static HIPGRAD_DEVICE int row(int e) { return lane_id() / 4 + e / 2 % 2 * 8; }
  static HIPGRAD_DEVICE int column(int e) { return lane_id() % 4 * 2 + e % 2 + e / 4 * 8; }

  // Four 8 x 8 matrices. Each lane names a line of one, whose corner is (index, depth) in the tile.
  template <class F>
  static HIPGRAD_DEVICE A load(const F& factor, int first, int k, int index, int depth) {
    A a;
    const int line = lane_id() % 8;
    // Moving along a line only flips bits of the offset. Written so, the compiler keeps one offset
    // for all panels of a shape, and not an address for each tile.
    const uint32_t corner =
        2 * (F::kDeep ? F::offset(index + line, depth) : F::offset(depth + line, index));
    const uint32_t along = F::kDeep ? k : first, down = F::kDeep ? first : k;
    const uint32_t address = (corner ^ along % F::kPitch * 2) +
                             (along / F::kPitch * F::kLines + down) * F::kPitch * 2 +
                             shared_address(factor.data);
    if constexpr (F::kDeep) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                   : "r"(address)
                   : "memory");
    }
    return a;
  }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& factor, int first, int k) {
    return load(factor, first, k, lane_id() & 8, (lane_id() & 16) / 2);
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& factor, int first, int k) {
    return load(factor, first, k, (lane_id() & 16) / 2, lane_id() & 8);
  }

  static HIPGRAD_DEVICE void multiply(TileSums<T>& sums, const A& a, const B& b) {
#define HIPGRAD_MMA(type)                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : "+f"(sums[4 * h]), "+f"(sums[4 * h + 1]), "+f"(sums[4 * h + 2]), "+f"(sums[4 * h + 3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * h]), "r"(b[2 * h + 1]))
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (std::is_same_v<T, Half>) {
        HIPGRAD_MMA("f16");
      } else {
        HIPGRAD_MMA("bf16");
      }
    }
#undef HIPGRAD_MMA
  }
};

template <class T>
using Tile = std::conditional_t<sizeof(T) == 2, MmaTile<T>, FmaTile<T>>;

// Steps of a product that a block keeps in shared memory, so that copies overlap the arithmetic.
inline constexpr int kPipelineStages = 3;

// Whether the build has a card with the shared memory for the largest block tile.
inline constexpr bool kHasLargeTiles = vendor::has_clusters();

// Hopper's asynchronous product of 64 x 16 by 16 x 256, by four waves, straight from shared memory.
// Each wave gets 16 rows, as 16 tiles with MmaTile's places.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasGroupProduct = true;
#else
inline constexpr bool kHasGroupProduct = false;
#endif

// Between a thread's writes to shared memory and the barrier before a group product reads them.
HIPGRAD_DEVICE void publish_to_group() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for all but the last kPending calls of group_multiply().
template <int kPending, class Sums>
HIPGRAD_DEVICE void await_group(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  if constexpr (kPending == 0) {
#pragma unroll
    for (auto& tile : sums.item) {
#pragma unroll
      for (float& sum : tile.item) asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

// Starts sums += a * b over a depth of 64, for the rows of `a` from `first` on.
template <class Sums, class FactorA, class FactorB>
HIPGRAD_DEVICE void group_multiply(Sums& sums, const FactorA& a, int first, const FactorB& b) {
  // In units of 16 bytes: the start, from strip to strip, and from eight lines to the next eight.
  const auto describe = []<class F>(const F& factor, int index, int k) {
    constexpr uint64_t kStrips = F::kLines * 8, kEightLines = 64, kSwizzle128 = 1;
    const uint64_t start = (shared_address(factor.cell(index, k)) & 0x3ffff) >> 4;
    return start | (F::kDeep ? 1 : kStrips) << 16 | kEightLines << 32 | kSwizzle128 << 62;
  };
#define HIPGRAD_TEN(n) \
  "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define HIPGRAD_SUMS(t)                                                                     \
  "+f"(sums[t][0]), "+f"(sums[t][1]), "+f"(sums[t][2]), "+f"(sums[t][3]), "+f"(sums[t][4]), \
      "+f"(sums[t][5]), "+f"(sums[t][6]), "+f"(sums[t][7])
#define HIPGRAD_ROW(t) \
  HIPGRAD_SUMS(t), HIPGRAD_SUMS(t + 1), HIPGRAD_SUMS(t + 2), HIPGRAD_SUMS(t + 3)
  // clang-format off
#define HIPGRAD_WGMMA(type)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {"                 \
               HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2) HIPGRAD_TEN(3) HIPGRAD_TEN(4)         \
               HIPGRAD_TEN(5) HIPGRAD_TEN(6) HIPGRAD_TEN(7) HIPGRAD_TEN(8) HIPGRAD_TEN(9)        \
               HIPGRAD_TEN(10) HIPGRAD_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, "      \
               "%128, %129, 1, 1, 1, %130, %131;"                                                \
               : HIPGRAD_ROW(0), HIPGRAD_ROW(4), HIPGRAD_ROW(8), HIPGRAD_ROW(12)                 \
               : "l"(describe(a, first, k)), "l"(describe(b, 0, k)),                             \
                 "n"(FactorA::kDeep ? 0 : 1), "n"(FactorB::kDeep ? 0 : 1))
  // clang-format on
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 64; k += 16) {
    if constexpr (std::is_same_v<typename FactorA::Element, Half>) {
      HIPGRAD_WGMMA("f16");
    } else {
      HIPGRAD_WGMMA("bf16");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#undef HIPGRAD_WGMMA
#undef HIPGRAD_ROW
#undef HIPGRAD_SUMS
#undef HIPGRAD_TEN
}

}  // namespace hipgrad::hip
