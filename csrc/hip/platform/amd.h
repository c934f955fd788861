// AMD's side of the platform. Every name here has a twin in nvidia.h, which documents it.
// The emulator compiles this file too, against its own <hip/hip_runtime.h>.
#pragma once

#include <hip/hip_runtime.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

#include "hip/platform/runtime.h"

// AMD's second launch bound counts the waves on a SIMD, and its register files differ by a factor
// of three between architectures. So occupancy is left to the compiler.
#define HIPGRAD_KERNEL(threads, blocks) __global__ __launch_bounds__(threads) void

namespace hipgrad::hip {

// Only device code may use this. One binary can hold both wave sizes, so the host asks Limits.
#if defined(__GFX8__) || defined(__GFX9__)
inline constexpr int kWave = 64;
#else
inline constexpr int kWave = 32;
#endif

inline constexpr bool kSwizzles = false;
// The compiler moves all reads of an unrolled loop to its front, and then runs out of registers.
inline constexpr int kWideUnroll = 1;

namespace vendor {

inline void check(hipError_t status) {
  if (status != hipSuccess) {
    throw std::runtime_error(std::string("hipgrad: HIP error: ") + hipGetErrorString(status));
  }
}

// The limits of a card, from what the runtime reports of it.
inline Limits limits_from(std::string_view architecture, int wave_size, int multiprocessors,
                          int shared_bytes) {
  // From 2^32 threads in a launch, outputs stay unwritten and no error is reported.
  constexpr int64_t kLargestBlock = 1024;
  // The architectures for which amd_tile.h has a matrix instruction.
  constexpr std::string_view kWithMatrixCores[] = {"gfx908", "gfx90a", "gfx94", "gfx950",
                                                   "gfx110", "gfx115", "gfx120"};
  // On RDNA, the runtime counts work-group processors, which hold two compute units each.
  const bool rdna = wave_size == 32;
  return {.architecture = rdna ? Architecture::kRdna : Architecture::kCdna,
          .wave_size = wave_size,
          .compute_units = multiprocessors * (rdna ? 2 : 1),
          .shared_bytes = shared_bytes,
          .max_blocks = std::numeric_limits<uint32_t>::max() / kLargestBlock,
          .has_matrix_cores = std::ranges::any_of(kWithMatrixCores, [&](std::string_view prefix) {
            return architecture.starts_with(prefix);
          })};
}

#ifndef HIPGRAD_EMULATED
inline int device_count() {
  int count = 0;
  check(hipGetDeviceCount(&count));
  return count;
}

inline Limits query_limits(int device) {
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device));
  return limits_from(properties.gcnArchName, properties.warpSize, properties.multiProcessorCount,
                     static_cast<int>(properties.sharedMemPerBlock));
}

// The emulator has its own, which keeps the kernel's type.
template <class Kernel>
const void* kernel_address(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}
#endif

// hipGetLastError() would also report other libraries' errors, so this checks the launch's result.
template <class... Params>
void launch(void (*kernel)(Params...), const Grid& grid, const Queue& queue,
            const std::type_identity_t<Params>&... args) {
  const void* pointers[] = {&args...};
  check(hipLaunchKernel(kernel_address(kernel), dim3(grid.blocks), dim3(grid.threads),
                        const_cast<void**>(pointers), grid.shared_bytes,
                        static_cast<hipStream_t>(queue.stream)));
}

HIPGRAD_DEVICE void wait_for_previous_kernel() {}

HIPGRAD_DEVICE uint32_t shuffle_xor(uint32_t bits, int mask) {
  return __shfl_xor(bits, mask, kWave);
}

HIPGRAD_DEVICE float from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

HIPGRAD_DEVICE uint32_t to_halves(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
  };
  return round(low) | round(high) << 16;
}

HIPGRAD_DEVICE uint32_t to_bfloat16s(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    const auto bits = __builtin_bit_cast(uint32_t, x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties round to even.
  };
  return round(low) | round(high) << 16;
}

}  // namespace vendor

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

// The copy goes through registers. The compiler batches the loads of an unrolled loop.
HIPGRAD_DEVICE void copy_async(void* target, const void* source, int present = 16) {
  Words words{};
  if (present > 0) words = *static_cast<const Words*>(source);
#pragma unroll
  for (int w = 0; w < 4 && present % 16 > 0; ++w) words[w] &= low_bytes_mask(present - 4 * w);
  *static_cast<Words*>(target) = words;
}

class VectorCopy {
 public:
  static constexpr int kBatch = 4;  // how many a thread should start before it finishes them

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
HIPGRAD_DEVICE void cluster_arrive() {}
HIPGRAD_DEVICE void cluster_wait() {}
HIPGRAD_DEVICE void cluster_sync() { __syncthreads(); }

template <class T>
HIPGRAD_DEVICE T* in_cluster_block(T* object, int /*rank*/) {
  return object;
}

HIPGRAD_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t spread =
      (selector & 7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 | (selector & 0x7000) << 12;
  return __builtin_amdgcn_perm(high, low, spread);
}

HIPGRAD_DEVICE uint32_t join_halves(uint16_t low, uint16_t high, int count) {
  return (low | uint32_t{high} << 16) & (count > 1 ? ~0U : count > 0 ? 0xffff : 0);
}

HIPGRAD_DEVICE void limit_scheduling() { __builtin_amdgcn_sched_barrier(0); }

HIPGRAD_DEVICE uint32_t thread_in_loop() {
  uint32_t thread = threadIdx.x;
#ifndef HIPGRAD_EMULATED
  asm volatile("" : "+v"(thread));
#endif
  return thread;
}

HIPGRAD_DEVICE uint32_t uniform(uint32_t value) { return value; }

HIPGRAD_DEVICE float flushing_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

HIPGRAD_DEVICE float fast_inverse(float x) { return __builtin_amdgcn_rcpf(x); }

HIPGRAD_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

HIPGRAD_DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }

HIPGRAD_DEVICE float fast_log2(float x) { return __builtin_log2f(x); }

HIPGRAD_DEVICE float fast_divide(float a, float b) { return a / b; }

// Without their signs, floats order as their bits do, and NaN is above infinity.
HIPGRAD_DEVICE float max_magnitude(float magnitude, float x) {
  const auto a = __builtin_bit_cast(uint32_t, magnitude);
  const auto b = __builtin_bit_cast(uint32_t, fabsf(x));
  return __builtin_bit_cast(float, a > b ? a : b);
}

}  // namespace hipgrad::hip
