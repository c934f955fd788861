// The one header through which device code reaches the GPU.
#pragma once

#ifdef __NVCC__
#include "hip/platform/nvidia.h"
#else
#include "hip/platform/amd.h"
#endif

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>

namespace hipgrad::hip {

inline constexpr int kMinWave = 32;
inline constexpr int kMaxWave = 64;

// Every kernel's first argument. A grid past the device's limit is launched in slices, so kernels
// take their block's number from here and never from blockIdx. They do so before they touch global
// memory: a launch may overlap the end of the one before it, and this is where it waits.
struct Slice {
  uint32_t first_block;

  HIPGRAD_DEVICE uint32_t block() const {
    vendor::await_earlier_kernels();
    return first_block + blockIdx.x;
  }
  // This thread's number in the whole grid.
  HIPGRAD_DEVICE int64_t thread() const { return int64_t{block()} * blockDim.x + threadIdx.x; }
};

template <auto kKernel, class... Args>
void launch(const Queue& queue, const Grid& grid, const Args&... args) {
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::runtime_error("hipgrad: the problem is too large to index");
  }
  Grid slice = grid;
  for (int64_t first = 0; first < grid.blocks; first += slice.blocks) {
    slice.blocks = std::min(grid.blocks - first, queue.limits.max_blocks);
    vendor::launch<kKernel>(slice, queue, Slice{static_cast<uint32_t>(first)}, args...);
  }
}

template <class To, class From>
HIPGRAD_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// The value of lane `this lane ^ mask`. Every lane of the wave must call it.
template <class T>
HIPGRAD_DEVICE T shuffle_xor(T value, int mask) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = vendor::shuffle_xor(word, mask);
  return bit_cast<T>(words);
}

// float64 has no fast instructions.
HIPGRAD_DEVICE double fast_exp2(double x) { return exp2(x); }
HIPGRAD_DEVICE double fast_log2(double x) { return log2(x); }
HIPGRAD_DEVICE double fast_divide(double a, double b) { return a / b; }
HIPGRAD_DEVICE double max_magnitude(double magnitude, double x) {
  return fabs(x) > magnitude || x != x ? fabs(x) : magnitude;
}

}  // namespace hipgrad::hip
