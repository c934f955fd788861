// The platform layer for AMD. Every name here has a counterpart in nvidia.h, which documents it.
// The emulator compiles this file too, against its own <hip/hip_runtime.h>.
#pragma once

#include <hip/hip_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "hip/platform/cards.h"

// AMD's second launch bound counts the waves on a SIMD, and not the blocks on a compute unit.
#define HIPGRAD_KERNEL(threads, blocks) \
  __global__ __launch_bounds__(threads, ::hipgrad::hip::waves_per_simd((threads) * (blocks))) void

namespace hipgrad::hip {

// Only device code may use this, and never in a kernel's signature. One binary can hold both wave
// sizes, so the host asks Limits.
#if defined(__GFX8__) || defined(__GFX9__)
inline constexpr int kWave = 64;
#else
inline constexpr int kWave = 32;
#endif

// The occupancy, in waves on a SIMD, that register allocation must allow so that `threads` threads
// fit on a compute unit. From gfx90a on, CDNA's register file holds two waves even at the most
// registers per thread. Older cards with 64 lanes have half that register file, and would spill
// under any bound above one wave.
constexpr int waves_per_simd(int threads) {
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || defined(__gfx9_4_generic__)
  return std::max(threads / 256, 2);
#else
  return kWave == 64 ? 1 : std::max(threads / 256, 1);
#endif
}

inline constexpr int kLeastSharedBytes = 64 << 10;
inline constexpr bool kHasChiplets = kWave == 64;
inline constexpr bool kSpillsScalars = true;

inline constexpr bool kCopiesAsync = false;
#ifdef __gfx950__
inline constexpr bool kRoundsToBFloat16 = true;
#else
inline constexpr bool kRoundsToBFloat16 = false;
#endif
// AMD's compiler hoists all loads of an unrolled loop to its start, and then spills registers.
inline constexpr int kWideUnroll = 1;

namespace vendor {

inline void check(hipError_t status) {
  if (status != hipSuccess) {
    // Clears the error, which PyTorch's next launch would otherwise report again.
    static_cast<void>(hipGetLastError());
    throw std::runtime_error(std::string("hipgrad: HIP error: ") + hipGetErrorString(status));
  }
}

#ifndef HIPGRAD_EMULATED
inline int device_count() {
  int count = 0;
  check(hipGetDeviceCount(&count));
  return count;
}

// Some releases of the runtime abort when they are asked about a kernel that has no code for the
// card. So this function compares architecture names instead of querying the probe kernel.
inline Device query_device(int index, std::string_view built, void (* /*probe*/)()) {
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, index));
  Card card{properties.gcnArchName, properties.multiProcessorCount,
            static_cast<int>(properties.sharedMemPerBlock)};
#if HIP_VERSION_MAJOR >= 7  // Older runtimes report no chiplets, so blocks are not remapped.
  check(hipDeviceGetAttribute(&card.chiplets, hipDeviceAttributeNumberOfXccs, index));
#endif
  return device_by_name(card, built);
}
#endif

// hipGetLastError() would also report other libraries' errors, so this checks the launch's result.
inline void launch(const void* kernel, const Grid& grid, const Queue& queue, void** arguments) {
  check(hipLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments, grid.shared_bytes,
                        static_cast<hipStream_t>(queue.stream)));
}

HIPGRAD_DEVICE void wait_for_previous_kernel() {}

// Within a row of 16 lanes, a DPP modifier lets any vector instruction read another lane's
// register. Across rows, the value passes through the LDS unit's crossbar.
template <int kMask>
HIPGRAD_DEVICE uint32_t shuffle_xor(uint32_t bits, std::integral_constant<int, kMask> /*mask*/) {
  constexpr int kSwapNeighbours = 0xb1, kSwapPairs = 0x4e, kReverseQuad = 0x1b;
  constexpr int kReverseEight = 0x141, kRotateByEight = 0x128;
  const auto dpp = [&]<int kControl>() {
    bits = __builtin_amdgcn_update_dpp(0, static_cast<int>(bits), kControl, 0xf, 0xf, true);
  };
  if constexpr (kMask >= 16) return __shfl_xor(bits, kMask, kWave);
  if constexpr (kMask == 8) dpp.template operator()<kRotateByEight>();
  if constexpr (kMask == 4) dpp.template operator()<kReverseEight>();
  if constexpr (kMask == 4) dpp.template operator()<kReverseQuad>();
  if constexpr (kMask == 2) dpp.template operator()<kSwapPairs>();
  if constexpr (kMask == 1) dpp.template operator()<kSwapNeighbours>();
  return bits;
}

HIPGRAD_DEVICE float from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

HIPGRAD_DEVICE uint32_t to_halves(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
  };
  return round(low) | round(high) << 16;
}

HIPGRAD_DEVICE uint32_t to_bfloat16s(float low, float high) {
#if defined(__gfx950__) && !defined(HIPGRAD_EMULATED)
  using Floats = float __attribute__((vector_size(8)));
  using BFloat16s = __bf16 __attribute__((vector_size(4)));
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(Floats{low, high}, BFloat16s));
#else
  const auto round = [](float x) -> uint32_t {
    const auto bits = __builtin_bit_cast(uint32_t, x);
    return x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);  // Ties round to even.
  };
  return __builtin_amdgcn_perm(round(high), round(low), 0x07060302);
#endif
}

}  // namespace vendor

// DPP needs constant masks, so the loop is unrolled.
template <int kMask = 1, class F>
HIPGRAD_DEVICE void for_each_lane_mask(int first, int end, F f) {
  if constexpr (kMask < kWave) {
    if (kMask >= end) return;
    if (kMask >= first) f(std::integral_constant<int, kMask>{});
    for_each_lane_mask<2 * kMask>(first, end, f);
  }
}

#ifdef HIPGRAD_EMULATED
// The emulator's barriers record their source line, so that it can detect a divergent barrier.
using emulator::block_sync, emulator::block_sync_any;
// Its lanes do not run in lockstep, but they meet in an exchange.
inline void wave_sync() { vendor::shuffle_xor(0, std::integral_constant<int, 1>{}); }
#else
// The barrier instruction does not wait for the wave's own memory accesses, so __syncthreads() puts
// a wait instruction before it. In a loop, clang may drop that wait (LLVM pull request 220357), but
// it cannot drop the inline assembly here. On RDNA a block spans two compute units, so stores to
// global memory need a wait too.
HIPGRAD_DEVICE void await_accesses() {
#if defined(__GFX12__)
  asm volatile("s_wait_storecnt_dscnt 0" ::: "memory");
#elif defined(__GFX10__) || defined(__GFX11__)
  asm volatile("s_waitcnt lgkmcnt(0)\n\ts_waitcnt_vscnt null, 0" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
}

HIPGRAD_DEVICE void block_sync() {
  await_accesses();
  __syncthreads();
}

HIPGRAD_DEVICE bool block_sync_any(bool vote) {
  await_accesses();
  return __syncthreads_or(vote) != 0;
}

// A wave's accesses to LDS happen in order, so only the compiler could reorder them.
HIPGRAD_DEVICE void wave_sync() { asm volatile("" ::: "memory"); }
#endif

template <class T>
HIPGRAD_DEVICE T& shared() {
#ifdef HIPGRAD_EMULATED
  return emulator::static_shared<T>();
#else
  __shared__ T storage;
  return storage;
#endif
}

HIPGRAD_DEVICE char* dynamic_shared() {
#ifdef HIPGRAD_EMULATED
  return static_cast<char*>(emulator::dynamic_shared());
#else
  extern __shared__ __attribute__((aligned(128))) char storage[];
  return storage;
#endif
}

using Words = uint32_t __attribute__((vector_size(16), may_alias));

// This copy is synchronous: it goes through registers, and is complete on return. A loop should use
// VectorCopy, which keeps several loads in flight.
template <int kBytes = kVectorBytes>
HIPGRAD_DEVICE void copy_async(void* target, const void* source, int present = kBytes) {
  static_assert(kBytes == kVectorBytes);
  Words words{};
  if (present > 0) words = *static_cast<const Words*>(source);
#pragma unroll
  for (int w = 0; w < 4 && present % 16 > 0; ++w) words[w] &= low_bytes_mask(present - 4 * w);
  *static_cast<Words*>(target) = words;
}

template <int kBytes>
void copy_async_if(void* target, const void* source, bool present) = delete;

template <class Value>
HIPGRAD_DEVICE void await_load([[maybe_unused]] Value& value) {
#ifndef HIPGRAD_EMULATED
  if constexpr (sizeof(Value) == sizeof(Words)) {
    auto words = __builtin_bit_cast(Words, value);
    asm volatile("" : "+v"(words));
    value = __builtin_bit_cast(Value, words);
  } else if constexpr (sizeof(Value) >= 4) {
    asm volatile("" ::"v"(*reinterpret_cast<const uint32_t*>(&value)));
  }
#endif
}

// AMD's global loads need no alignment, so one load suffices.
class UnalignedLoad {
 public:
  static constexpr uintptr_t end_of_read(uintptr_t end) { return end + kVectorBytes - 2; }

  HIPGRAD_DEVICE void start(const void* source, int /*present*/) {
    __builtin_memcpy(&words_, source, kVectorBytes);
  }
  HIPGRAD_DEVICE Words bytes() const { return words_; }

 private:
  Words words_;
};

class RepeatedUnalignedLoad {
 public:
  HIPGRAD_DEVICE void start(const char* first, uint32_t offset) {
    __builtin_memcpy(&words_, first + offset, kVectorBytes);
  }
  HIPGRAD_DEVICE Words bytes(const char* /*first*/) const { return words_; }

 private:
  Words words_;
};

class VectorCopy {
 public:
  static constexpr int kBatch = 4;  // copies that a thread should start before it finishes any

  HIPGRAD_DEVICE void start(void* target, const void* source) {
    offset_ = static_cast<int>(static_cast<char*>(target) - dynamic_shared());
    words_ = *static_cast<const Words*>(source);
  }
  HIPGRAD_DEVICE void finish() const {
    if (offset_ >= 0) *reinterpret_cast<Words*>(dynamic_shared() + offset_) = words_;
  }

 private:
  Words words_;
  int offset_ = -1;
};

template <int kPending = 0>
HIPGRAD_DEVICE void await_copies() {}

// A cluster is always one block here.
struct alignas(8) Mailbox {
  static HIPGRAD_DEVICE void open(int /*bytes*/) {}
  static HIPGRAD_DEVICE void await_openings() {}
  template <class T>
  static HIPGRAD_DEVICE void send(int /*rank*/, T* slot, const T& value) {
    *slot = value;
  }
  static HIPGRAD_DEVICE void receive() { block_sync(); }
};

HIPGRAD_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t spread =
      (selector & 7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 | (selector & 0x7000) << 12;
  return __builtin_amdgcn_perm(high, low, spread);
}

HIPGRAD_DEVICE uint32_t load_zero_extended(const uint16_t* source) { return *source; }

template <size_t kWords>
HIPGRAD_DEVICE void store_words(void* target, const uint32_t (&words)[kWords]) {
  __builtin_memcpy(__builtin_assume_aligned(target, sizeof(words)), words, sizeof(words));
}

// A kernel that prints needs PCIe atomics, and cannot even be launched on a system without them. So
// this function only traps, as PyTorch's own assertions do on ROCm.
HIPGRAD_DEVICE void stop_program([[maybe_unused]] const char* message) {
#ifdef HIPGRAD_EMULATED
  emulator::stop(message);
#else
  __builtin_trap();
#endif
}

HIPGRAD_DEVICE void prefetch(const void* /*address*/) {}

HIPGRAD_DEVICE void prefetch_range(const char* /*first*/, int /*bytes*/) {}

HIPGRAD_DEVICE void limit_scheduling() { __builtin_amdgcn_sched_barrier(0); }

HIPGRAD_DEVICE int opaque(int value) {
#ifndef HIPGRAD_EMULATED
  asm volatile("" : "+v"(value));
#endif
  return value;
}

HIPGRAD_DEVICE uint32_t thread_in_loop() { return opaque(threadIdx.x); }

HIPGRAD_DEVICE bool wave_any(bool vote) { return __any(vote) != 0; }

HIPGRAD_DEVICE uint32_t uniform(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

HIPGRAD_DEVICE int wave_id() { return uniform(threadIdx.x / kWave); }

template <class Args>
HIPGRAD_DEVICE const Args& args_in_loop(const Args& args) {
  int zero = 0;
#ifndef HIPGRAD_EMULATED
  asm volatile("" : "+s"(zero));
#endif
  return (&args)[zero];
}

HIPGRAD_DEVICE float flushing_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

HIPGRAD_DEVICE float flushing_log2(float x) { return __builtin_amdgcn_logf(x); }

HIPGRAD_DEVICE float flushing_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }

HIPGRAD_DEVICE float fast_inverse(float x) { return __builtin_amdgcn_rcpf(x); }

HIPGRAD_DEVICE double fast_inverse(double x) { return 1 / x; }

HIPGRAD_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

HIPGRAD_DEVICE double fast_rsqrt(double x) { return rsqrt(x); }

HIPGRAD_DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }

HIPGRAD_DEVICE float fast_log2(float x) { return __builtin_log2f(x); }

HIPGRAD_DEVICE float fast_divide(float a, float b) { return a / b; }

// Non-negative floats compare like their bit patterns, and in that order NaN is above infinity.
HIPGRAD_DEVICE float max_magnitude(float magnitude, float x) {
  const auto a = __builtin_bit_cast(uint32_t, magnitude);
  const auto b = __builtin_bit_cast(uint32_t, fabsf(x));
  return __builtin_bit_cast(float, a > b ? a : b);
}

}  // namespace hipgrad::hip
