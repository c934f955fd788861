// What the stand-ins for HIP's and CUDA's headers share: the common part of the two languages, and
// the emulator's own functions.
#pragma once

#include <math.h>  // unlike <cmath>, it puts the float overloads in the global namespace

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(threads, waves)

struct dim3 {
  uint32_t x;
  explicit dim3(uint32_t size = 0) : x(size) {}
};

// Launches take turns, and a launch's threads are fibers of one host thread.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr std::byte kPoison{0xff};  // These bytes are NaN in every float type.

struct Shape {
  uint32_t blocks, threads;
  int shared_bytes;
  uint32_t cluster = 1;
};

// What a kernel's address points to here.
struct Kernel {
  uint32_t launch_bound;
  void (*call)(void** arguments);
};

template <auto kKernel, class Slice, class... Params>
constexpr Kernel describe(void (* /*signature*/)(Slice, Params...)) {
  return {Slice::kLaunchBound, [](void** arguments) {
            [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
              kKernel(*static_cast<Slice*>(arguments[0]),
                      *static_cast<Params*>(arguments[kIndex + 1])...);
            }(std::index_sequence_for<Params...>{});
          }};
}

void run(const Shape& shape, uint32_t launch_bound, const std::function<void()>& kernel);
inline void launch(const Shape& shape, const void* address, void** arguments) {
  const Kernel& kernel = *static_cast<const Kernel*>(address);
  run(shape, kernel.launch_bound, [&] { kernel.call(arguments); });
}

bool block_sync_any(bool vote, const char* file = __builtin_FILE(), int line = __builtin_LINE());
inline void block_sync(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  block_sync_any(false, file, line);
}
// After this call and its return from the kernel, a thread takes no part in the block's barriers.
void leave_block();
void cluster_barrier();
void* in_cluster_block(const void* pointer, int rank);
bool has_shared_memory(int bytes);
// Gives one value for each lane of the wave, valid until this lane's next exchange.
const void* const* exchange(const void* value, size_t bytes);
void* static_shared(const void* key, size_t bytes);
void* dynamic_shared();
int lane();
bool any_lane(bool vote);
// An address in shared memory, as NVIDIA's instructions take it, and the bytes that it points to.
uint32_t shared_address(const void* pointer);
std::byte* shared_bytes_at(uint32_t address, size_t count);
// Ends the launch with an exception that has this message.
void stop(const char* message);

inline void expect(bool condition, const char* fault) {
  if (!condition) stop(fault);
}

// Each thread has a queue of asynchronous operations for each unit. An operation takes effect only
// when its thread has committed its group and then waits for that group.
enum class Unit : uint8_t { kCopy, kWgmma };
void defer(Unit unit, std::function<void()> operation);
void commit_group(Unit unit);
void await_groups(Unit unit, size_t left_pending);

// Offers `mine` to the wave, and returns a function from a lane to what that lane offered.
template <class T>
auto offer(const T& mine) {
  return [lanes = exchange(&mine, sizeof(mine))](int source) -> const T& {
    return *static_cast<const T*>(lanes[source]);
  };
}

template <class T>
T& static_shared() {
  static const char key = 0;
  return *static_cast<T*>(static_shared(&key, sizeof(T)));
}

}  // namespace emulator

template <auto kKernel>
const void* kernel_address() {
  static constexpr emulator::Kernel kDescribed = emulator::describe<kKernel>(kKernel);
  return &kDescribed;
}

// It is a macro because some C libraries have a function of this name.
#define rsqrt(x) (1 / sqrt(x))

// Only one fiber runs at a time.
template <class Integer>
Integer atomicAdd(Integer* target, Integer value) {
  return std::exchange(*target, *target + value);
}

inline uint32_t atomicMin(uint32_t* target, uint32_t value) {
  return std::exchange(*target, std::min(*target, value));
}

inline int atomicMax(int* target, int value) {
  return std::exchange(*target, std::max(*target, value));
}

inline int atomicCAS(int* target, int expected, int value) {
  return std::exchange(*target, *target == expected ? value : *target);
}

inline int atomicOr(int* target, int value) { return std::exchange(*target, *target | value); }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
