// Runs kernels on the host: clusters one after another, a fiber for each thread. A block runs as
// far as it can before the next one does, and likewise a wave and a lane. So a missing barrier
// reads stale data in one of the two orders. Tests steer it through the C functions at the end.
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/ptx.h"
#include "fiber.h"
#include "hip/platform/device.h"
#include "matrix_sums.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Arithmetic arithmetic;

namespace {

using hipgrad::hip::kWave;
using hipgrad::hip::Limits;

// As the runtime would report an H100, an RTX 4090, an MI300X or an RX 7900 XTX, but with this
// build's architecture.
Limits real_device() {
  constexpr std::string_view kName = HIPGRAD_EMULATED;
  if (kName == "9.0") return hipgrad::hip::limits_of({"9.0", 132, 227 << 10, 8});
  if (kName == "8.9") return hipgrad::hip::limits_of({"8.9", 128, 99 << 10});
  const int shared_bytes = (kName == "gfx950" ? 160 : 64) << 10;
  return hipgrad::hip::limits_of({.architecture = HIPGRAD_EMULATED,
                                  .multiprocessors = kWave == 64 ? 304 : 48,
                                  .shared_bytes = shared_bytes,
                                  .chiplets = kWave == 64 ? 8 : 1});
}

// A device that small tensors fill, and on which they need several launches and 64-bit indices.
Limits tiny_device() {
  Limits tiny = real_device();
  tiny.compute_units = 2;
  if (tiny.cluster_blocks == 1) tiny.max_blocks = 3;  // A slice of the grid could cut a cluster.
  tiny.max_index32 = 100;
  tiny.launch_cycles = 1000;
  return tiny;
}

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxExchangeBytes = 128;

enum class State : uint8_t { kReady, kAtExchange, kAtBarrier, kAtClusterBarrier, kDone };

void thread_main();

struct AsyncQueue {
  using Group = std::vector<std::function<void()>>;
  Group open;
  std::deque<Group> committed;
};

struct SharedObject {
  uint32_t address;
  std::vector<std::byte> bytes;
};

struct Thread {
  Fiber fiber{thread_main};
  State state = State::kReady;
  bool leaves = false;
  std::pair<const char*, int> barrier;
  // A lane can be one exchange ahead of the lanes that still read its last value.
  int turn = 0;
  alignas(16) std::byte offered[2][kMaxExchangeBytes] = {};
  AsyncQueue queues[2];

  AsyncQueue& queue(Unit unit) { return queues[static_cast<int>(unit)]; }
  bool has_left() const { return leaves && state == State::kDone; }
};

struct Block {
  uint32_t index = 0;
  bool is_running = false;
  bool votes_so_far = false, last_vote = false;  // at the next barrier, and at the last one
  std::vector<std::unique_ptr<Thread>> threads;
  const void* offers[2][kMaxThreads] = {};
  // Separate allocations of exact size, so that ASan sees an access out of bounds.
  std::map<const void*, SharedObject> shared_objects;

  // It creates the object on its first use.
  std::byte* shared(const void* key, size_t bytes) {
    if (const auto found = shared_objects.find(key); found != shared_objects.end())
      return found->second.bytes.data();
    // Each object starts at a multiple of 1 KiB, after the KiB that a card keeps for itself.
    constexpr uint32_t kAlignment = 1024;
    uint32_t address = kAlignment;
    for (const auto& [other, object] : shared_objects)
      address += (object.bytes.size() / kAlignment + 1) * kAlignment;
    return (shared_objects[key] = {address, std::vector(bytes, kPoison)}).bytes.data();
  }
};

std::mutex launching;
hipgrad::hip::Device device{HIPGRAD_EMULATED, real_device()};
Limits& limits = *device.limits;
bool reversed = false;
const char* failed_assertion = nullptr;

Fiber scheduler;
Block blocks[hipgrad::hip::kMaxCluster];  // of the cluster that runs
Block* block = blocks;
const std::function<void()>* running = nullptr;
uint32_t lanes_run = 0, lanes_exchanging = 0;  // in this pass over the running wave

[[gnu::always_inline]] inline Thread& current() { return *block->threads[threadIdx.x]; }

[[gnu::always_inline]] inline uint32_t in_order(uint32_t position, uint32_t count) {
  return reversed ? count - 1 - position : position;
}

// Makes the wave's next lane the current thread, and returns its fiber. After the last lane, or a
// failed assertion, it returns the scheduler's.
[[gnu::always_inline]] inline Fiber& next_fiber() {
  while (lanes_run < kWave && failed_assertion == nullptr) {
    threadIdx.x = threadIdx.x / kWave * kWave + in_order(lanes_run++, kWave);
    if (!current().has_left()) return current().fiber;
  }
  return scheduler;
}

// A lane hands over directly to the next. That one mostly waits in the same calls, so the host
// predicts its returns.
void wait(State state) {
  Thread& waiting = current();
  waiting.state = state;
  lanes_exchanging += state == State::kAtExchange;
  waiting.fiber.switch_to(next_fiber());
}

void thread_main() {
  while (true) {
    (*running)();
    for (AsyncQueue& queue : current().queues) {
      queue.open.clear();
      queue.committed.clear();
    }
    wait(State::kDone);
  }
}

void require(bool condition, const char* fault) {
  if (!condition) {
    for (Block& each : blocks) each = {};  // Their fibers may be in the middle of the kernel.
    throw std::runtime_error(std::string("emulator: ") + fault);
  }
}

void run_wave(uint32_t first) {
  threadIdx.x = first;
  do {
    lanes_run = lanes_exchanging = 0;
    if (Fiber& lane = next_fiber(); &lane != &scheduler) scheduler.switch_to(lane);
    if (failed_assertion != nullptr) require(false, std::exchange(failed_assertion, nullptr));
    require(lanes_exchanging == 0 || lanes_exchanging == kWave,
            "only part of a wave reached a lane exchange");
  } while (lanes_exchanging > 0);
}

// Runs the block until it ends or reaches a barrier of its cluster, and returns which.
State run_block() {
  blockIdx.x = block->index;
  const std::span threads(block->threads.data(), blockDim.x);
  const Thread& first = *threads[0];
  do {
    for (uint32_t position = 0; position < blockDim.x / kWave; ++position) {
      run_wave(in_order(position, blockDim.x / kWave) * kWave);
    }
    require(std::ranges::all_of(threads,
                                [&](const auto& thread) {
                                  return thread->has_left() || (thread->state == first.state &&
                                                                (first.state != State::kAtBarrier ||
                                                                 thread->barrier == first.barrier));
                                }),
            "divergent barrier");
    block->last_vote = std::exchange(block->votes_so_far, false);
  } while (first.state == State::kAtBarrier);
  return first.state;
}

void prepare(Block& fresh, uint32_t index, int shared_bytes) {
  while (fresh.threads.size() < blockDim.x) {
    const Thread& thread = *fresh.threads.emplace_back(std::make_unique<Thread>());
    for (const int turn : {0, 1})
      fresh.offers[turn][fresh.threads.size() - 1] = thread.offered[turn];
  }
  for (auto& thread : fresh.threads) {
    thread->turn = 0;
    thread->leaves = false;
  }
  fresh.index = index;
  fresh.shared_objects.clear();
  fresh.shared(nullptr, shared_bytes);
}

void run_cluster(std::span<Block> cluster) {
  for (size_t waiting = cluster.size(); waiting > 0;) {
    waiting = 0;
    for (uint32_t position = 0; position < cluster.size(); ++position) {
      block = &cluster[in_order(position, cluster.size())];
      block->is_running = true;
      block->is_running = run_block() != State::kDone;
      waiting += block->is_running;
    }
    require(waiting == 0 || waiting == cluster.size(), "only part of a cluster reached a barrier");
  }
  for (const Block& each : cluster) {
    size_t used = 0;
    for (const auto& [key, object] : each.shared_objects) used += object.bytes.size();
    require(std::cmp_less_equal(used, limits.shared_bytes), "too much shared memory");
  }
}

// The key of the running block's shared object that `pointer` is in, and its offset there.
std::pair<const void*, uintptr_t> find_shared(const void* pointer) {
  for (const auto& [key, object] : block->shared_objects) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(object.bytes.data());
    if (offset < object.bytes.size()) return {key, offset};
  }
  stop("a pointer is outside shared memory");
  return {};
}

}  // namespace

void run(const Shape& shape, uint32_t launch_bound, const std::function<void()>& kernel) {
  const std::scoped_lock lock(launching);
  const auto [count, threads, shared_bytes, cluster] = shape;
  require(count > 0 && count <= limits.max_blocks, "illegal number of blocks");
  require(threads > 0 && threads <= kMaxThreads && threads % kWave == 0, "illegal block size");
  require(threads <= launch_bound, "a block exceeds its launch bound");
  require(std::cmp_less_equal(cluster, limits.cluster_blocks) && count % cluster == 0,
          "illegal cluster size");
  running = &kernel;
  blockDim.x = threads;
  gridDim.x = count;
  for (uint32_t position = 0; position < count / cluster; ++position) {
    for (uint32_t rank = 0; rank < cluster; ++rank)
      prepare(blocks[rank], in_order(position, count / cluster) * cluster + rank, shared_bytes);
    run_cluster({blocks, cluster});
  }
}

bool has_shared_memory(int bytes) { return bytes <= limits.shared_bytes; }

bool any_lane(bool vote) {
  const auto of_lane = offer(vote);
  bool any = false;
  for (int source = 0; source < int{kWave}; ++source) any |= of_lane(source);
  return any;
}

bool block_sync_any(bool vote, const char* file, int line) {
  current().barrier = {file, line};
  block->votes_so_far |= vote;
  wait(State::kAtBarrier);
  return block->last_vote;
}

const void* const* exchange(const void* value, size_t bytes) {
  const int turn = current().turn ^= 1;
  std::memcpy(current().offered[turn], value, bytes);
  wait(State::kAtExchange);
  return &block->offers[turn][threadIdx.x - lane()];
}

void* static_shared(const void* key, size_t bytes) { return block->shared(key, bytes); }

void leave_block() { current().leaves = true; }

void cluster_barrier() { wait(State::kAtClusterBarrier); }

void* in_cluster_block(const void* pointer, int rank) {
  expect(rank >= 0 && rank < limits.cluster_blocks && blocks[rank].is_running,
         "a block reached the shared memory of one that has not started, or has ended");
  const auto [key, offset] = find_shared(pointer);
  return blocks[rank].shared(key, block->shared_objects[key].bytes.size()) + offset;
}

uint32_t shared_address(const void* pointer) {
  // A main loop forms the addresses of stages that a short K neither allocates nor uses. A card
  // allows that, and shared_bytes_at() checks each access.
  if (block->shared_objects.size() == 1) {
    const SharedObject& only = block->shared_objects.begin()->second;
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(only.bytes.data());
    if (std::cmp_less(offset, limits.shared_bytes)) return only.address + offset;
  }
  const auto [key, offset] = find_shared(pointer);
  return block->shared_objects[key].address + offset;
}

std::byte* shared_bytes_at(uint32_t address, size_t count) {
  for (auto& [key, object] : block->shared_objects) {
    if (address >= object.address && address - object.address + count <= object.bytes.size())
      return &object.bytes[address - object.address];
  }
  stop("an address is outside shared memory");
  return nullptr;
}

void defer(Unit unit, std::function<void()> operation) {
  current().queue(unit).open.push_back(std::move(operation));
}

void commit_group(Unit unit) {
  AsyncQueue& queue = current().queue(unit);
  queue.committed.push_back(std::exchange(queue.open, {}));
}

void await_groups(Unit unit, size_t left_pending) {
  for (auto& groups = current().queue(unit).committed; groups.size() > left_pending;
       groups.pop_front()) {
    for (const auto& operation : groups.front()) operation();
  }
}

void stop(const char* message) {
  failed_assertion = message;
  wait(State::kDone);
}

void* dynamic_shared() { return static_shared(nullptr, 0); }

int lane() { return static_cast<int>(threadIdx.x % kWave); }

}  // namespace emulator

const hipgrad::hip::Device& hipgrad::hip::device_at(int /*index*/, std::string_view /*built*/) {
  return emulator::device;
}

extern "C" {

[[gnu::visibility("default")]] void emulator_configure(bool tiny, bool reversed) {
  emulator::limits = tiny ? emulator::tiny_device() : emulator::real_device();
  emulator::reversed = reversed;
  emulator::arithmetic = {};
}

// Makes the matrix instructions add as NVIDIA's tensor cores do, until the next configuration.
[[gnu::visibility("default")]] void emulator_add_as_nvidia(bool hopper) {
  emulator::arithmetic = hopper ? emulator::Arithmetic{16, 25} : emulator::Arithmetic{8, 24};
  emulator::limits.matrix_sum_loss =
      hopper ? hipgrad::hip::kHopperSumLoss : hipgrad::hip::kAmpereSumLoss;
}

#ifndef __NVCC__
// What torch would find after its next launch.
[[gnu::visibility("default")]] int emulator_last_error() { return hipGetLastError(); }
#endif

// What a thread reads from the targets of two copies of 1, each in a group of its own, after it has
// waited for all but `left_pending` groups. Each copy has a byte of the result.
[[gnu::visibility("default")]] uint32_t emulator_copied(size_t left_pending) {
  uint32_t seen = 0;
  emulator::run({1, hipgrad::hip::kWave, 8}, hipgrad::hip::kWave, [&] {
    if (threadIdx.x != 0) return;
    const auto* shared = static_cast<const uint8_t*>(emulator::dynamic_shared());
    const uint32_t one = 1;
    for (const int at : {0, 4}) {
      emulator::cp_async(emulator::shared_address(shared + at), &one, 4, 4);
      emulator::commit_group(emulator::Unit::kCopy);
    }
    emulator::await_groups(emulator::Unit::kCopy, left_pending);
    seen = shared[0] << 8 | shared[4];
  });
  return seen;
}

// Whether a kernel with this launch bound may run with a block of this size.
[[gnu::visibility("default")]] bool emulator_accepts(uint32_t threads, uint32_t launch_bound) {
  try {
    emulator::run({1, threads, 0}, launch_bound, [] {});
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}
}
