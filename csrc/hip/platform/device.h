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
#include <typeinfo>

namespace hipgrad::hip {

inline constexpr int kMinWave = 32;
inline constexpr int kMaxWave = 64;

// A block's position in the whole grid.
struct Block {
  uint32_t index;

  // This thread's index in the whole grid.
  HIPGRAD_DEVICE int64_t thread() const { return int64_t{index} * blockDim.x + threadIdx.x; }
};

// Every kernel's first argument. Its type repeats the kernel's launch bound, so that the host can
// check it. A grid that exceeds the device's limit is launched in several slices, so kernels take
// their block index from this object and never from blockIdx.
template <int kMaxThreads>
class Slice {
 public:
  static constexpr int kLaunchBound = kMaxThreads;

  Slice(int64_t first_block, int64_t blocks, const Limits& limits)
      : first_block_(static_cast<uint32_t>(first_block)),
        chiplets_(std::max(limits.chiplets, 1)),
        last_of_grid_(static_cast<uint32_t>(blocks - 1)) {}

  // A launch may overlap the end of the previous kernel (programmatic dependent launch), so every
  // thread must wait here before it touches global memory. That is hard to forget, because this is
  // also the only way to learn the block's index.
  HIPGRAD_DEVICE Block wait_for_previous_kernel() const {
    vendor::wait_for_previous_kernel();
    return {first_block_ + blockIdx.x};
  }

  // Like wait_for_previous_kernel(), for a kernel whose consecutive blocks share operands. It
  // remaps the indices so that consecutive blocks run on the same chiplet and share its L2 cache.
  HIPGRAD_DEVICE Block wait_and_group_by_chiplet() const {
    Block block = wait_for_previous_kernel();
    if constexpr (kHasChiplets) {
      const uint32_t each = gridDim.x / chiplets_;
      if (blockIdx.x < each * chiplets_)
        block.index = first_block_ + blockIdx.x % chiplets_ * each + blockIdx.x / chiplets_;
    }
    return block;
  }

  // Like wait_for_previous_kernel(), but if `reversed`, the last block runs first. A kernel thus
  // starts with the data that the kernel before it wrote or read last, which is still in the cache.
  HIPGRAD_DEVICE Block wait_and_reverse(bool reversed = true) const {
    const Block block = wait_for_previous_kernel();
    return {reversed ? last_of_grid_ - block.index : block.index};
  }

 private:
  uint32_t first_block_, chiplets_, last_of_grid_;
};

#ifndef HIPGRAD_EMULATED  // The emulator has its own.
template <auto kKernel>
const void* kernel_address() {
  return reinterpret_cast<const void*>(kKernel);
}
#endif

// The mangled name of this type contains the kernel's name with its template arguments, which
// clang's __PRETTY_FUNCTION__ leaves out.
template <auto kKernel>
struct Named {};

// The part of launch() that all kernels share. Inlined for each of them, it would be much of the
// build. It sets `arguments[0]` to each Slice, whose layout does not depend on its bound.
[[gnu::noinline]] inline void launch_slices(const void* kernel, LaunchRecord record,
                                            const Queue& queue, const void** arguments) {
  const int64_t blocks = record.grid.blocks;
  if (blocks > std::numeric_limits<int32_t>::max()) {
    throw std::runtime_error("hipgrad: the problem is too large to index");
  }
  for (int64_t first = 0; first < blocks; first += record.grid.blocks) {
    record.grid.blocks = std::min(blocks - first, queue.limits.max_blocks);
    if (queue.dry_run != nullptr) {
      queue.dry_run->push_back(record);
    } else {
      const Slice<0> slice(first, blocks, queue.limits);
      arguments[0] = &slice;
      vendor::launch(kernel, record.grid, queue, const_cast<void**>(arguments));
    }
  }
}

// Converts the arguments to the types of the kernel's parameters.
template <int kBound, class... Params>
void launch_with(void (* /*signature*/)(Slice<kBound>, Params...), const void* kernel,
                 const char* symbol, const Queue& queue, const Grid& grid,
                 const std::type_identity_t<Params>&... args) {
  const void* arguments[] = {nullptr, static_cast<const void*>(&args)...};
  launch_slices(kernel, {symbol, grid, kBound}, queue, arguments);
}

template <auto kKernel, class... Args>
void launch(const Queue& queue, const Grid& grid, const Args&... args) {
  launch_with(kKernel, kernel_address<kKernel>(), typeid(Named<kKernel>).name(), queue, grid,
              args...);
}

template <class To, class From>
HIPGRAD_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The value of lane `this lane ^ mask`, for a mask from for_each_lane_mask(). Every lane of the
// wave must call it.
template <class T, class Mask>
HIPGRAD_DEVICE T shuffle_xor(T value, Mask mask) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = vendor::shuffle_xor(word, mask);
  return bit_cast<T>(words);
}

// float64 has no approximate instructions for these functions, so it uses the ordinary versions.
HIPGRAD_DEVICE double fast_exp2(double x) { return exp2(x); }
HIPGRAD_DEVICE double fast_log2(double x) { return log2(x); }
HIPGRAD_DEVICE double fast_divide(double a, double b) { return a / b; }
HIPGRAD_DEVICE double max_magnitude(double magnitude, double x) {
  return fabs(x) > magnitude || x != x ? fabs(x) : magnitude;
}

}  // namespace hipgrad::hip
