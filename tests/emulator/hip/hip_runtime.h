// Stands in for HIP's header when the host compiler builds the kernels: the part of the language
// and of the runtime that csrc/hip/platform/amd.h uses.
#pragma once

#include "emulator.h"

// A launch that asks for too much shared memory fails as on a card, and any other fault throws.
enum hipError_t { hipSuccess, hipErrorInvalidValue };
using hipStream_t = void*;
inline const char* hipGetErrorString(hipError_t /*status*/) { return "invalid argument"; }

// As since ROCm 7, an error stays until somebody asks for it.
inline thread_local hipError_t last_error = hipSuccess;
inline hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

inline hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                  int shared_bytes, hipStream_t /*stream*/) {
  if (!emulator::has_shared_memory(shared_bytes)) return last_error = hipErrorInvalidValue;
  emulator::launch({grid.x, block.x, shared_bytes}, kernel, arguments);
  return hipSuccess;
}

inline int __any(bool vote) { return emulator::any_lane(vote); }

inline uint32_t __shfl_xor(uint32_t bits, int mask, int /*width*/) {
  return emulator::offer(bits)(emulator::lane() ^ mask);
}

// The DPP controls that amd.h uses, with all rows and banks enabled. A row is 16 lanes.
inline int __builtin_amdgcn_update_dpp(int /*old*/, int value, int control, int /*rows*/,
                                       int /*banks*/, bool /*bound*/) {
  const int lane = emulator::lane(), row = lane / 16 * 16;
  int source = 0;
  if (control <= 0xff) {  // quad_perm
    source = lane / 4 * 4 + (control >> lane % 4 * 2 & 3);
  } else if (control > 0x120 && control <= 0x12f) {  // row_ror
    source = row + (lane - row + 16 - control % 16) % 16;
  } else if (control == 0x141) {  // row_half_mirror
    source = lane / 8 * 8 + 7 - lane % 8;
  } else {
    __builtin_trap();
  }
  return emulator::offer(value)(source);
}

inline uint32_t __builtin_amdgcn_readfirstlane(uint32_t value) { return emulator::offer(value)(0); }

inline void __builtin_amdgcn_sched_barrier(int /*mask*/) {}

inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : exp2f(x); }

inline float __builtin_amdgcn_logf(float x) { return log2f(fabsf(x) < 0x1p-126F ? 0 : x); }

inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }

inline float __builtin_amdgcn_rsqf(float x) { return 1 / sqrtf(x); }
inline float __builtin_amdgcn_sqrtf(float x) { return fabsf(x) < 0x1p-126F ? 0 : sqrtf(x); }

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int at = 0; at < 32; at += 8) result |= (bytes >> 8 * (selector >> at & 7) & 0xff) << at;
  return result;
}

#include "matrix_instructions.h"
