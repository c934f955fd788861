// Stands in for HIP's header when the host compiler builds the kernels: the part of the language
// and of the runtime that csrc/hip/platform/amd.h uses.
#pragma once

#include <math.h>  // unlike <cmath>, it puts the float overloads in the global namespace

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#define __global__
#define __launch_bounds__(threads)

struct dim3 {
  uint32_t x;
  explicit dim3(uint32_t size = 0) : x(size) {}
};

// Launches take turns, and a launch's threads are fibers of one host thread.
extern dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

void launch(const char* name, dim3 grid, dim3 block, int shared_bytes,
            const std::function<void()>& kernel);
void block_barrier(const char* file, int line);
// Gives one value for each lane of the wave, valid until this lane's next exchange.
const void* const* exchange(const void* value, size_t bytes);
void* static_shared(const void* key, size_t bytes);
void* dynamic_shared();
int lane();

template <class T>
T& static_shared() {
  static const char key = 0;
  return *static_cast<T*>(static_shared(&key, sizeof(T)));
}

}  // namespace emulator

// An illegal launch throws, so there is never an error to collect.
enum hipError_t { hipSuccess };
using hipStream_t = void*;
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t /*status*/) { return "no error"; }

// The enclosing function is a template of the kernel, so its name holds the kernel's.
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...)                    \
  static_cast<void>(stream), emulator::launch(__PRETTY_FUNCTION__, grid, block, shared_bytes, \
                                              [&] { kernel(__VA_ARGS__); })

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::block_barrier(file, line);
}

inline uint32_t __shfl_xor(uint32_t bits, int mask, int /*width*/) {
  const void* const* lanes = emulator::exchange(&bits, sizeof(bits));
  return *static_cast<const uint32_t*>(lanes[emulator::lane() ^ mask]);
}

inline void __builtin_amdgcn_sched_barrier(int /*mask*/) {}

inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : exp2f(x); }

inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }

inline float __builtin_amdgcn_rsqf(float x) { return 1 / sqrtf(x); }

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int at = 0; at < 32; at += 8) result |= (bytes >> 8 * (selector >> at & 7) & 0xff) << at;
  return result;
}

// Only one fiber runs at a time.
inline int atomicAdd(int* target, int value) { return std::exchange(*target, *target + value); }

inline int atomicOr(int* target, int value) { return std::exchange(*target, *target | value); }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

#include "matrix_instructions.h"
