// The platform layer for NVIDIA. Every name here has a counterpart in amd.h. The comments in this
// file document both versions, so some functions that do nothing here describe their effect on AMD.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "hip/platform/cards.h"

// Declares a kernel whose blocks have at most `threads` threads, with few enough registers that
// `blocks` of them fit on a compute unit.
#define HIPGRAD_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void

namespace hipgrad::hip {

inline constexpr int kWave = 32;
// Every supported card allows a block this much shared memory. Consumer cards allow no more.
inline constexpr int kLeastSharedBytes = 99 << 10;
// Whether Limits::chiplets can be more than 1.
inline constexpr bool kHasChiplets = false;
// Whether the compiler can run out of registers for the values that a wave's lanes share.
inline constexpr bool kSpillsScalars = false;
// Whether copies from global to shared memory bypass the registers. Such a copy cannot realign or
// transpose, so the matrix instructions then read tiles in either orientation.
inline constexpr bool kCopiesAsync = true;
// Whether one instruction rounds floats to bfloat16.
inline constexpr bool kRoundsToBFloat16 = true;
// How far a loop of vector loads can be unrolled while a tile's accumulators are in registers.
inline constexpr int kWideUnroll = 4;

namespace vendor {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());  // Clears the error, which we are about to report.
    throw std::runtime_error(std::string("hipgrad: CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int device_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  return count;
}

// The largest cluster that can run if each block takes a whole multiprocessor. A partition of a GPU
// may have too few multiprocessors for the usual size.
inline int largest_cluster(void (*kernel)(), int shared_bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  const cudaLaunchConfig_t config{.gridDim = kMaxCluster,
                                  .blockDim = 1024,
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes)};
  int blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config));
  return blocks;
}

// Makes device `index` current on the calling thread. The driver chooses which of the build's code
// runs on a card, so this function asks which code it chose for the kernel `probe`.
inline Device query_device(int index, std::string_view /*built*/, void (*probe)()) {
  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, index));
    return value;
  };
  const auto name = [](int major, int minor) {
    return std::to_string(major) + "." + std::to_string(minor);
  };
  Device device{
      name(query(cudaDevAttrComputeCapabilityMajor), query(cudaDevAttrComputeCapabilityMinor))};
  check(cudaSetDevice(index));
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilationDisabled) {
    return device;
  }
  check(status);
  Card card{name(code.ptxVersion / 10, code.ptxVersion % 10), query(cudaDevAttrMultiProcessorCount),
            query(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  if (code.ptxVersion / 10 != query(cudaDevAttrComputeCapabilityMajor)) card.architecture += "+PTX";
  if (query(cudaDevAttrClusterLaunch) != 0)
    card.cluster_blocks = largest_cluster(probe, card.shared_bytes);
  device.limits = limits_of(card);
  return device;
}

inline void launch(const void* kernel, const Grid& grid, const Queue& queue, void** arguments) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (queue.limits.overlaps_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  // A kernel's limit on dynamic shared memory is always raised to the card's maximum, so that one
  // host thread cannot lower the limit just before another thread's launch.
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.limits.shared_bytes));
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

// With Limits::overlaps_launches, a kernel calls this before it touches global memory.
HIPGRAD_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

HIPGRAD_DEVICE uint32_t shuffle_xor(uint32_t bits, int mask) {
  return __shfl_xor_sync(~0U, bits, mask);
}

HIPGRAD_DEVICE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HIPGRAD_DEVICE uint32_t to_halves(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

HIPGRAD_DEVICE uint32_t to_bfloat16s(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

}  // namespace vendor

// Calls `f` with each power of two from `first` on that is below `end` and the wave size, as a mask
// for shuffle_xor().
template <class F>
HIPGRAD_DEVICE void for_each_lane_mask(int first, int end, F f) {
  end = end < kWave ? end : kWave;
#pragma unroll 1
  for (int mask = first; mask < end; mask *= 2) f(mask);
}

// A barrier over the block, which also orders its threads' accesses to memory.
HIPGRAD_DEVICE void block_sync() { __syncthreads(); }

// A barrier over the wave, which also orders its lanes' accesses to shared memory.
HIPGRAD_DEVICE void wave_sync() { __syncwarp(); }

// Whether `vote` is true in any lane. The whole wave must call this.
HIPGRAD_DEVICE bool wave_any(bool vote) { return __any_sync(~0U, vote) != 0; }

// Like block_sync(), and also returns whether `vote` is true in any thread of the block.
HIPGRAD_DEVICE bool block_sync_any(bool vote) { return __syncthreads_or(vote) != 0; }

// Stops the program with a failed assertion, for bad input that only the device can see.
HIPGRAD_DEVICE void stop_program(const char* message) {
  __assert_fail(message, __FILE__, __LINE__, "hipgrad");
  // Since the call does not return, no register has to be saved around it.
  asm volatile("exit;");
  __builtin_unreachable();
}

// The block's one static shared object of this type.
template <class T>
HIPGRAD_DEVICE T& shared() {
  __shared__ T storage;
  return storage;
}

// The block's dynamic shared memory, of size Grid::shared_bytes. A kernel uses this or shared(),
// but not both.
HIPGRAD_DEVICE char* dynamic_shared() {
  extern __shared__ __align__(1024) char storage[];
  return storage;
}

HIPGRAD_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of kBytes aligned bytes from global to shared memory. The first `present` bytes are
// copied, and the others become zeros. Unless `present` is 0, all kBytes must lie within the
// source's storage. Copies of 4 or 8 bytes need kCopiesAsync.
template <int kBytes = kVectorBytes>
HIPGRAD_DEVICE void copy_async(void* target, const void* source, int present = kBytes) {
  if constexpr (kBytes == kVectorBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(present)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)),
                 "l"(source), "n"(kBytes), "r"(present)
                 : "memory");
  }
}

// Like copy_async(), where the bytes are either all copied or all become zeros. That takes fewer
// instructions than a count does.
template <int kBytes>
HIPGRAD_DEVICE void copy_async_if(void* target, const void* source, bool present) {
  if constexpr (kBytes == kVectorBytes) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %3, 0; "
        "cp.async.cg.shared.global [%0], [%1], %2, absent; }" ::"r"(shared_address(target)),
        "l"(source), "n"(kBytes), "r"(+present)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %3, 0; "
        "cp.async.ca.shared.global [%0], [%1], %2, absent; }" ::"r"(shared_address(target)),
        "l"(source), "n"(kBytes), "r"(+present)
        : "memory");
  }
}

// Makes the compiler place the wait for the load of `value` here, even on a path that does not use
// the value. AMD's compiler would otherwise place the wait inside a later loop, where it would also
// wait for that loop's own loads.
template <class Value>
HIPGRAD_DEVICE void await_load(Value& /*value*/) {}

// A load of 16 bytes from any address. Only the first `present` bytes
// are needed. On NVIDIA they are shifted out of the two aligned vectors around them.
class UnalignedLoad {
 public:
  // How far memory may be read in order to load data that ends at address `end`. At the other end,
  // reads start no earlier than the aligned address at or before the data.
  static constexpr uintptr_t end_of_read(uintptr_t end) {
    return (end + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
  }

  HIPGRAD_DEVICE void start(const void* source, int present) {
    skew_ = reinterpret_cast<uintptr_t>(source) % kVectorBytes;
    const auto* pair = reinterpret_cast<const uint4*>(static_cast<const char*>(source) - skew_);
    low_ = pair[0];
    if (skew_ + present > kVectorBytes) high_ = pair[1];
  }

  HIPGRAD_DEVICE uint4 bytes() const {
    uint32_t words[] = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
#pragma unroll
    for (int w = 0; w < 6; ++w) words[w] = skew_ & 8 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < 5; ++w) words[w] = skew_ & 4 ? words[w + 1] : words[w];
    const auto word = [&](int w) { return __funnelshift_r(words[w], words[w + 1], 8 * skew_); };
    return {word(0), word(1), word(2), word(3)};
  }

 private:
  uint4 low_, high_{};
  int skew_;
};

// Like UnalignedLoad, for a series of loads that are a whole number of vectors apart. It reads up
// to 6 bytes before the data and 8 bytes after it. Narrower loads leave less to shift.
class RepeatedUnalignedLoad {
 public:
  HIPGRAD_DEVICE void start(const char* first, uint32_t offset) {
    const auto* source = reinterpret_cast<const uint64_t*>(first - skew_of(first) + offset);
#pragma unroll
    for (int part = 0; part < 3; ++part) parts_[part] = source[part];
  }

  HIPGRAD_DEVICE uint4 bytes(const char* first) const {
    const int skew = skew_of(first);
    const auto loaded = [&](int w) { return static_cast<uint32_t>(parts_[w / 2] >> (w % 2 * 32)); };
    const auto near = [&](int w) { return skew & 4 ? loaded(w + 1) : loaded(w); };
    const auto word = [&](int w) { return __funnelshift_r(near(w), near(w + 1), 8 * skew); };
    return {word(0), word(1), word(2), word(3)};
  }

 private:
  static HIPGRAD_DEVICE int skew_of(const char* first) {
    return reinterpret_cast<uintptr_t>(first) % sizeof(uint64_t);
  }

  uint64_t parts_[3];
};

// copy_async() to dynamic shared memory, split into start() and finish(). A loop starts kBatch
// copies before it finishes any, which keeps their loads in flight together on cards without
// asynchronous copies.
struct VectorCopy {
  static constexpr int kBatch = 1;
  HIPGRAD_DEVICE void start(void* target, const void* source) { copy_async(target, source); }
  HIPGRAD_DEVICE void finish() const {}
};

// Ends a batch of this thread's copies, and waits for all but the last `kPending` batches.
template <int kPending = 0>
HIPGRAD_DEVICE void await_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Carries values between the shared memories of a cluster's blocks, once in a kernel. It lies at
// the same place in each block's shared memory, and all threads make each call but send().
//
// It is an mbarrier that counts the bytes of asynchronous stores. Plain stores would need a cluster
// barrier with release semantics, whose fence takes about as long as a load from global memory.
class Mailbox {
 public:
  // Call it as early as possible, with the bytes that this block is to receive.
  HIPGRAD_DEVICE void open([[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; "
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; "
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
          "r"(bytes)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // Waits until all blocks have opened theirs, which must be so before any send().
  static HIPGRAD_DEVICE void await_openings() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Writes `value` to block `rank`, at the place that `slot` has in this block's shared memory.
  template <class T>
  HIPGRAD_DEVICE void send([[maybe_unused]] int rank, [[maybe_unused]] T* slot,
                           [[maybe_unused]] const T& value) {
#if __CUDA_ARCH__ >= 900
    const auto remote = [&](const void* object) {
      uint32_t address = shared_address(object);
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
      return address;
    };
    uint32_t words[sizeof(T) / 4];
    __builtin_memcpy(words, &value, sizeof(T));
    const uint32_t target = remote(slot), barrier = remote(this);
#pragma unroll
    for (uint32_t w = 0; w < sizeof(T) / 4; ++w) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(target +
                                                                                            4 * w),
          "r"(words[w]), "r"(barrier)
          : "memory");
    }
#endif
  }

  // Waits until all bytes have arrived.
  HIPGRAD_DEVICE void receive() {
#if __CUDA_ARCH__ >= 900
    for (uint32_t arrived = 0; arrived == 0;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], 0; "
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(arrived)
          : "r"(shared_address(this))
          : "memory");
    }
#endif
  }

 private:
  [[maybe_unused]] uint64_t barrier_;
};

// Byte i of the result is byte (selector >> 4 * i) & 7 of the eight in `low` and `high`.
HIPGRAD_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// Loads 16 bits from global memory into a whole register. nvcc would otherwise clear the upper half
// in an instruction of its own, which waits for the load.
HIPGRAD_DEVICE uint32_t load_zero_extended(const uint16_t* source) {
  uint32_t bits;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(source));
  return bits;
}

// Stores 2 or 4 aligned words to global memory. In a large kernel, nvcc may otherwise take a store
// for each word, each of which writes a part of every sector.
template <size_t kWords>
HIPGRAD_DEVICE void store_words(void* target, const uint32_t (&words)[kWords]) {
  if constexpr (kWords == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(words[0]), "r"(words[1])
                 : "memory");
  }
}

// Prefetches the sector around `address` into the L2 cache, on cards that can do so without a
// destination register.
HIPGRAD_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Prefetches the aligned vectors within a range, on cards that can do so in one
// instruction.
HIPGRAD_DEVICE void prefetch_range([[maybe_unused]] const char* first, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const int head = -reinterpret_cast<uintptr_t>(first) % kVectorBytes;
  if (const int size = (bytes - head) & -kVectorBytes; size > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + head), "r"(size));
#endif
}

// A scheduling barrier. It keeps AMD's compiler from moving instructions across this point, where
// that would cause register spills.
HIPGRAD_DEVICE void limit_scheduling() {}

// Returns threadIdx.x. On AMD the value is opaque to the compiler, which would otherwise hoist
// dependent values out of a loop and spill registers.
HIPGRAD_DEVICE uint32_t thread_in_loop() { return threadIdx.x; }

// Hides a lane's value from the compiler, which then computes what depends on it after this point.
// In a kernel with many phases, it would otherwise keep the addresses of all of them in registers.
HIPGRAD_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Tells the compiler that all lanes of the wave have the same value.
HIPGRAD_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0U, value, 0); }

// The wave's index in its block. On AMD it is in a scalar register, which suits branches and
// wave-uniform addresses. But AMD's compiler cannot hoist this call out of a loop.
HIPGRAD_DEVICE int wave_id() { return threadIdx.x / kWave; }

// Returns the kernel argument `args`. On AMD the reference is opaque to the compiler, which then
// reloads the fields in each iteration of a loop instead of keeping them in scarce scalar registers
// and spilling those.
template <class Args>
HIPGRAD_DEVICE const Args& args_in_loop(const Args& args) {
  return args;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

// A subnormal result may become zero.
HIPGRAD_DEVICE float flushing_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A subnormal argument may count as zero.
HIPGRAD_DEVICE float flushing_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A subnormal argument may count as zero.
HIPGRAD_DEVICE float flushing_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// fast_inverse() and fast_rsqrt() need an argument and a result that are normal numbers.
HIPGRAD_DEVICE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HIPGRAD_DEVICE double fast_inverse(double x) {
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(x));
  const double error = fma(-x, inverse, 1.0);
  return fma(fma(error, error, error), inverse, inverse);
}

HIPGRAD_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HIPGRAD_DEVICE double fast_rsqrt(double x) {
  double root;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(root) : "d"(x));
  const double error = fma(-x * root, root, 1.0);
  return fma(fma(error, 0.375, 0.5), root * error, root);
}

// fast_exp2(), fast_log2() and fast_divide() are within about 2 ulp over the whole range,
// subnormals included.
HIPGRAD_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

HIPGRAD_DEVICE float fast_log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

HIPGRAD_DEVICE float fast_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// max(magnitude, |x|) for a magnitude without a sign bit. Unlike fmaxf, it keeps a NaN.
HIPGRAD_DEVICE float max_magnitude(float magnitude, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(magnitude) : "f"(fabsf(x)));
  return magnitude;
}

}  // namespace hipgrad::hip
