// NVIDIA's matrix instructions: mma.sync, and Hopper's WGMMA. tile.h includes this file, and
// describes the interface of a tile.
#pragma once

namespace hipgrad::hip {

// The tile for 16-bit types, made of two mma instructions of 16 x 8 x 16.
template <class T>
struct MmaTile {
  static constexpr int kDepth = 16, kAdjacent = 2, kRowLanes = 4;
  using A = Array<uint32_t, 4>;
  using B = A;

  static HIPGRAD_DEVICE int row(int e) { return lane_id() / 4 + e / 2 % 2 * 8; }
  static HIPGRAD_DEVICE int column(int e) { return lane_id() % 4 * 2 + e % 2 + e / 4 * 8; }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& operand, int first, int k) {
    return load(operand, first, k, 1);
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& operand, int first, int k) {
    return load(operand, first, k, 2);
  }

  template <class F>
  static HIPGRAD_DEVICE Array<float, 8> floats_of_a(const F& operand, int first, int k) {
    return load_floats(operand, first, k, 1);
  }
  template <class F>
  static HIPGRAD_DEVICE Array<float, 8> floats_of_b(const F& operand, int first, int k) {
    return load_floats(operand, first, k, 2);
  }

  static HIPGRAD_DEVICE Array<int, 2> place_in_a(uint32_t lane, bool k_major) {
    return place_of_line(lane, k_major, 1);
  }
  static HIPGRAD_DEVICE Array<int, 2> place_in_b(uint32_t lane, bool k_major) {
    return place_of_line(lane, k_major, 2);
  }
  static HIPGRAD_DEVICE A load_pitched(int at, int /*pitch*/, bool k_major, int rest) {
    const uint32_t address = shared_address(dynamic_shared()) + (rest > 0 ? at : 0);
    return k_major ? load_lines<true>(address) : load_lines<false>(address);
  }

  static HIPGRAD_DEVICE void multiply(Accumulators<T>& accumulators, const A& a, const B& b) {
#define HIPGRAD_MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(accumulators[4 * h]), "+f"(accumulators[4 * h + 1]), "+f"(accumulators[4 * h + 2]), \
        "+f"(accumulators[4 * h + 3])                                                            \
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

 private:
  // A fragment consists of four 8 x 8 matrices. Returns where matrix number `matrix` starts, as
  // (row of A or column of B, K index). The bit of that number which `across` (1 or 2) masks adds 8
  // to the first coordinate, and the other bit adds 8 to the second.
  static HIPGRAD_DEVICE Array<int, 2> corner(int matrix, int across) {
    return {(matrix & across) * (8 / across), (matrix & (3 - across)) * (4 * across)};
  }

  // ldmatrix: each lane gives the address of one row of one of the four matrices.
  template <bool kKMajor>
  static HIPGRAD_DEVICE A load_lines(uint32_t address) {
    A a;
    if constexpr (kKMajor) {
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
  static HIPGRAD_DEVICE A load(const F& operand, int first, int k, int across) {
    const auto at = corner(lane_id() / 8, across);
    const int line = lane_id() % 8;
    // In the swizzled layout, moving along a line only flips bits of the offset. With the address
    // written as that XOR, the compiler keeps one offset register for all tiles of a shape, instead
    // of an address for each tile.
    const uint32_t offset =
        2 * (F::kKMajor ? F::offset(at[0] + line, at[1]) : F::offset(at[1] + line, at[0]));
    const uint32_t along = F::kKMajor ? k : first, down = F::kKMajor ? first : k;
    return load_lines<F::kKMajor>((offset ^ along % F::kPitch * 2) +
                                  (along / F::kPitch * F::kLines + down) * F::kPitch * 2 +
                                  shared_address(operand.data));
  }

  template <class F>
  static HIPGRAD_DEVICE Array<float, 8> load_floats(const F& operand, int first, int k,
                                                    int across) {
    Array<Vector<float, 2>, 4> pairs;
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = corner(matrix, across);
      const float* source = operand.cell(first + at[0] + row(0), k + at[1] + column(0));
      pairs[matrix] =
          F::kKMajor ? Vector<float, 2>::load(source) : Vector<float, 2>::gather(source, F::kPitch);
    }
    return bit_cast<Array<float, 8>>(pairs);
  }

  // The row or column, and the K index, of the line that this lane gives to ldmatrix.
  static HIPGRAD_DEVICE Array<int, 2> place_of_line(uint32_t lane, bool k_major, int across) {
    const auto at = corner(lane / 8, across);
    const int line = lane % 8;
    return {at[0] + (k_major ? line : 0), at[1] + (k_major ? 0 : line)};
  }
};

// The tile for float64. A lane reads two adjacent elements along K. That is not the order of K that
// the instructions specify, but both operands are permuted alike, so the product is the same.
struct DmmaTile {
  static constexpr int kDepth = 8, kAdjacent = 2, kRowLanes = 4;
  using A = Array<Vector<double, 2>, 2>;  // for two rows or columns, which are eight apart
  using B = A;

  static HIPGRAD_DEVICE int row(int e) { return MmaTile<Half>::row(e); }
  static HIPGRAD_DEVICE int column(int e) { return MmaTile<Half>::column(e); }

  // Within 16 elements of K, one step reads the even vectors and the next step reads the odd
  // vectors. That interleaving avoids bank conflicts.
  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& operand, int first, int k) {
    A a;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const double* source =
          operand.cell(first + row(2 * h), k / 16 * 16 + k % 16 / 4 + lane_id() % 4 * 4);
      a[h] = F::kKMajor ? Vector<double, 2>::load(source)
                        : Vector<double, 2>::gather(source, F::kPitch);
    }
    return a;
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& operand, int first, int k) {
    return load_a(operand, first, k);
  }

  static HIPGRAD_DEVICE void multiply(Accumulators<double>& sums, const A& a, const B& b) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#if __CUDA_ARCH__ >= 900
      asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+d"(sums[4 * h]), "+d"(sums[4 * h + 1]), "+d"(sums[4 * h + 2]), "+d"(sums[4 * h + 3])
          : "d"(a[0][0]), "d"(a[1][0]), "d"(a[0][1]), "d"(a[1][1]), "d"(b[h][0]), "d"(b[h][1]));
#else
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[4 * h + n % 2 * 2]), "+d"(sums[4 * h + n % 2 * 2 + 1])
            : "d"(a[n % 2][n / 2]), "d"(b[h][n / 2]));
      }
#endif
    }
  }
};

template <class T>
using Tile = std::conditional_t<sizeof(T) == 2, MmaTile<T>,
                                std::conditional_t<sizeof(T) == 8, DmmaTile, FmaTile<T>>>;

// The accumulators have the layout of a fragment of A.
template <class T>
HIPGRAD_DEVICE Array<int, 2> place_in_sums(uint32_t lane, bool row_major) {
  return MmaTile<T>::place_in_a(lane, row_major);
}

template <class T>
HIPGRAD_DEVICE Accumulators<T> load_sums(int at, int /*row_stride*/, bool row_major, int last) {
  return bit_cast<Vector<T, 8>>(MmaTile<T>::load_pitched(std::min(at, last), 0, row_major, 1))
      .values();
}

// The tile for operands without subnormal numbers. On some cards it is faster than Tile<T>.
template <class T>
using TileOfNormals = Tile<T>;

// A kernel calls this if plans choose that kernel only with Limits::has_matrix_cores. On an
// architecture without matrix cores the call traps, so the compiler drops the rest of the kernel.
HIPGRAD_DEVICE void require_matrix_cores() {}

// Whether the architecture has matrix cores, and Limits::sums_integers_exactly holds for them.
inline constexpr bool kHasExactMatrixCores = true;

// Whether the build targets an architecture with enough shared memory for the largest GEMM tile.
inline constexpr bool kHasLargeTiles = std::max({__CUDA_ARCH_LIST__}) >= 900;

// WGMMA is Hopper's asynchronous product of 64 x 16 by 16 x 64, 128 or 256. A warpgroup of four
// waves runs it straight from shared memory, and each wave gets 16 rows of accumulators in
// MmaTile's layout.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Makes writes to shared memory visible to WGMMA. Either the writers call it before the barrier
// that precedes the product, or the threads that multiply call it after that barrier.
HIPGRAD_DEVICE void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for all but the last kPending batches of WGMMA instructions.
template <int kPending, class Tiles>
HIPGRAD_DEVICE void await_wgmma(Tiles& accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  if constexpr (kPending == 0) {
#pragma unroll
    for (auto& tile : accumulators.item) {
#pragma unroll
      for (float& sum : tile.item) asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

// The shared-memory descriptor of an operand, from row or column `first` on. The operand must start
// at a multiple of 1 KiB.
template <class F>
class WgmmaOperand {
 public:
  HIPGRAD_DEVICE WgmmaOperand(const F& operand, int first)
      : start_(uniform((shared_address(operand.cell(first, 0)) & 0x3ffff) >> 4)) {}

  // Returns the descriptor from K index `k` on. `later` selects among tiles that follow each other
  // in shared memory, where 0 is the tile that the constructor got.
  HIPGRAD_DEVICE uint64_t descriptor(int k, int later = 0) const {
    // The descriptor's fields are in units of 16 bytes. They are the start address, the stride
    // between the strips of a SharedTile, and the stride between groups of eight lines.
    constexpr uint32_t kStrips = F::kKMajor ? 1 : F::kLines * 8;
    constexpr uint64_t kEightLines = F::kPitch, kSwizzle = F::kPitch == 64 ? 1 : 2;
    const uint32_t along =
        F::kKMajor ? k / F::kPitch * F::kLines * F::kPitch + k % F::kPitch : k * F::kPitch;
    const uint32_t offset = (later * F::kBytes + 2 * along) / 16;
    return (start_ + offset + (kStrips << 16)) | kEightLines << 32 | kSwizzle << 62;
  }

 private:
  uint32_t start_;
};

// Runs each of `multiply`, which call wgmma_multiply(), as one batch.
template <class... Multiply>
HIPGRAD_DEVICE void wgmma_batch(Multiply... multiply) {
  const auto commit = [] { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); };
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  ((multiply(), commit()), ...);
}

#define HIPGRAD_TEN(n) \
  "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define HIPGRAD_SUMS(t)                                                             \
  "+f"(accumulators[t][0]), "+f"(accumulators[t][1]), "+f"(accumulators[t][2]),     \
      "+f"(accumulators[t][3]), "+f"(accumulators[t][4]), "+f"(accumulators[t][5]), \
      "+f"(accumulators[t][6]), "+f"(accumulators[t][7])
#define HIPGRAD_ROW(t) \
  HIPGRAD_SUMS(t), HIPGRAD_SUMS(t + 1), HIPGRAD_SUMS(t + 2), HIPGRAD_SUMS(t + 3)

// Starts accumulators += a * b over 16 elements of K, where `a` and `b` are descriptors.
template <class A, class B, class Tiles>
HIPGRAD_DEVICE void wgmma_multiply(Tiles& accumulators, uint64_t a, uint64_t b) {
#define HIPGRAD_FACTORS "l"(a), "l"(b), "n"(+!A::kKMajor), "n"(+!B::kKMajor)
  // clang-format off
#define HIPGRAD_WGMMA(type)                                                                        \
  if constexpr (kTiles == 4) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {"                  \
                 HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2) "%30,%31}, %32, %33, 1, 1, 1, %34, %35;" \
                 : HIPGRAD_ROW(0) : HIPGRAD_FACTORS);                                              \
  } else if constexpr (kTiles == 8) {                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                 \
                 HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2) HIPGRAD_TEN(3) HIPGRAD_TEN(4)         \
                 HIPGRAD_TEN(5) "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;"                   \
                 : HIPGRAD_ROW(0), HIPGRAD_ROW(4) : HIPGRAD_FACTORS);                              \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {"                 \
                 HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2) HIPGRAD_TEN(3) HIPGRAD_TEN(4)         \
                 HIPGRAD_TEN(5) HIPGRAD_TEN(6) HIPGRAD_TEN(7) HIPGRAD_TEN(8) HIPGRAD_TEN(9)        \
                 HIPGRAD_TEN(10) HIPGRAD_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, "      \
                 "%128, %129, 1, 1, 1, %130, %131;"                                                \
                 : HIPGRAD_ROW(0), HIPGRAD_ROW(4), HIPGRAD_ROW(8), HIPGRAD_ROW(12)                 \
                 : HIPGRAD_FACTORS);                                                               \
  }
  // clang-format on
  constexpr int kTiles = sizeof(accumulators) / sizeof(accumulators[0]);
  static_assert(kTiles == 4 || kTiles == 8 || kTiles == 16);
  if constexpr (std::is_same_v<typename A::Element, Half>) {
    HIPGRAD_WGMMA("f16")
  } else {
    HIPGRAD_WGMMA("bf16")
  }
#undef HIPGRAD_WGMMA
#undef HIPGRAD_FACTORS
}

// The same, where `a` is this wave's fragment. Without `kAdds`, the product replaces the
// accumulators. The fragment's registers must not change until the instruction has been awaited.
template <class B, bool kAdds, class Tiles>
HIPGRAD_DEVICE void wgmma_multiply_fragment(Tiles& accumulators, const Array<uint32_t, 4>& a,
                                            uint64_t b) {
#define HIPGRAD_FACTORS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+kAdds), "n"(+!B::kKMajor)
  // clang-format off
#define HIPGRAD_WGMMA(type)                                                                        \
  if constexpr (kTiles == 4) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {"                  \
                 HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2)                                       \
                 "%30,%31}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;"                               \
                 : HIPGRAD_ROW(0) : HIPGRAD_FACTORS);                                              \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                 \
                 HIPGRAD_TEN() HIPGRAD_TEN(1) HIPGRAD_TEN(2) HIPGRAD_TEN(3) HIPGRAD_TEN(4)         \
                 HIPGRAD_TEN(5) "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;"        \
                 : HIPGRAD_ROW(0), HIPGRAD_ROW(4) : HIPGRAD_FACTORS);                              \
  }
  // clang-format on
  constexpr int kTiles = sizeof(accumulators) / sizeof(accumulators[0]);
  static_assert(kTiles == 4 || kTiles == 8);
  if constexpr (std::is_same_v<typename B::Element, Half>) {
    HIPGRAD_WGMMA("f16")
  } else {
    HIPGRAD_WGMMA("bf16")
  }
#undef HIPGRAD_WGMMA
#undef HIPGRAD_FACTORS
}

#undef HIPGRAD_ROW
#undef HIPGRAD_SUMS
#undef HIPGRAD_TEN

// Gives each thread of this warpgroup kCount registers instead of the kernel's. To get more, it
// waits until another warpgroup of the block has given some up.
template <int kCount, bool kIsMore>
HIPGRAD_DEVICE void set_warpgroup_registers() {
  if constexpr (kIsMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// A whole wave calls this last of all. The block's later barriers do not wait for that wave.
HIPGRAD_DEVICE void leave_block() { asm volatile("exit;"); }

}  // namespace hipgrad::hip
