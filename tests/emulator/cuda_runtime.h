// Stands in for CUDA's header when the host compiler builds the kernels: the part of the language
// and of the runtime that csrc/hip/platform/nvidia.h uses. As under nvcc, every file includes it
// first.
#pragma once

#include <cassert>

#include "cuda/ptx.h"
#include "emulator.h"
#include "hip/platform/runtime.h"

// That header has seen a host compiler, and so does not force inlining, which is slow to compile.
#define __NVCC__

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

// A launch that asks for too much shared memory fails as on a card, and any other fault throws.
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidDeviceFunction,
  cudaErrorJitCompilationDisabled,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
};
using cudaStream_t = void*;
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

enum cudaAttribute {
  cudaDevAttrClusterLaunch,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMultiProcessorCount,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization,
};
using cudaDeviceAttr = cudaAttribute;

struct cudaLaunchAttribute {
  cudaAttribute id;
  struct {
    std::array<unsigned, 3> clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  uint32_t gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

// The emulator describes its device itself, so nothing calls these.
cudaError_t cudaGetDeviceCount(int*);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)());
cudaError_t cudaOccupancyMaxPotentialClusterSize(int*, void (*)(), const cudaLaunchConfig_t*);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* /*kernel*/, cudaAttribute /*name*/, int /*value*/) {
  return cudaSuccess;
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  const auto shared_bytes = static_cast<int>(config->dynamicSmemBytes);
  if (!emulator::has_shared_memory(shared_bytes)) return cudaErrorInvalidValue;
  emulator::Shape shape{config->gridDim, config->blockDim, shared_bytes};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      shape.cluster = config->attrs[i].val.clusterDim[0];
  }
  emulator::launch(shape, kernel, arguments);
  return cudaSuccess;
}

#define __assert_fail(message, file, line, function) emulator::stop(message)

inline void __syncthreads() { emulator::block_sync(); }

inline int __syncthreads_or(bool vote) { return emulator::block_sync_any(vote); }

inline uint32_t __shfl_sync(uint32_t /*lanes*/, uint32_t bits, int source) {
  return emulator::offer(bits)(source);
}

inline int __any_sync(uint32_t /*lanes*/, bool vote) { return emulator::any_lane(vote); }

inline void __syncwarp() { __shfl_sync(~0U, 0, 0); }

inline uint32_t __shfl_xor_sync(uint32_t lanes, uint32_t bits, int mask) {
  return __shfl_sync(lanes, bits, emulator::lane() ^ mask);
}

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return emulator::shared_address(pointer);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
