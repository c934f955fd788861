// What host code may know about a GPU. Plain C++: it includes no vendor header.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Marks a device function. Under a host compiler, the function is an ordinary inline function.
#if defined(__NVCC__) || defined(__HIP__)
#define HIPGRAD_DEVICE __device__ inline __attribute__((always_inline))
#else
#define HIPGRAD_DEVICE inline
#endif

namespace hipgrad::hip {

inline constexpr int kVectorBytes = 16;  // the widest load or store
inline constexpr int kMaxCluster = 8;    // Larger clusters need an opt-in for each kernel.

// A mask of the low `count` bytes of a word. The count is clamped to [0, 4].
constexpr uint32_t low_bytes_mask(int count) {
  return static_cast<uint32_t>((uint64_t{1} << 8 * std::min(std::max(count, 0), 4)) - 1);
}

struct Tuning;

// The values of Limits::matrix_sum_loss. NVIDIA's tensor cores align a group of products and the
// accumulator to the largest of them, truncate each of the others, and then truncate the sum to
// float32. Ampere and Ada keep 24 bits below the leading bit in groups of 8 products, and Hopper
// and Blackwell keep 25 bits in groups of 16.
inline constexpr float kAmpereSumLoss = 2 * (8 * 0x1p-24F + 0x1p-23F);
inline constexpr float kHopperSumLoss = 16 * 0x1p-25F + 0x1p-23F;
// CDNA 1 to 3 first sum a group of 2 to 8 products, and round to nearest when they add that sum to
// the accumulator.
inline constexpr float kCdnaSumLoss = 3 * 0x1p-23F;

// The properties of a card that a plan may choose by.
struct Limits {
  const Tuning* tuning;  // the table of tuning.h for this family of cards
  int wave_size;
  int compute_units;
  int shared_bytes;               // the most shared memory that one block may have
  int reserved_shared_bytes = 0;  // the shared memory that the driver adds to each block's
  int cluster_blocks = 1;         // how many blocks can read each other's shared memory
  // Consecutive blocks go to the chiplets in round-robin order. Each chiplet has its own L2 cache.
  int chiplets = 1;
  int64_t max_blocks;               // the most blocks in one launch, whatever their size
  int64_t max_index32 = INT32_MAX;  // the largest count for which indices have 32 bits
  int launch_cycles = 4000;         // the time that even the shortest kernel takes
  bool has_matrix_cores = true;
  // The host's counterparts of kCopiesAsync, kHasLargeTiles and kHasWgmma, for the code that the
  // card runs.
  bool copies_async = false, has_large_tiles = false, has_wgmma = false;
  bool has_tf32 = true;  // whether PyTorch's products use TF32 when the user allows it
  // The error bound for adding 16 products of 16-bit numbers to an accumulator on matrix cores,
  // relative to the largest magnitude among the products and the accumulator. The default is the
  // largest bound that we know for any card.
  float matrix_sum_loss = kAmpereSumLoss;
  // Whether matrix cores add products of float16 integers exactly, while the sum stays below 2^24.
  bool sums_integers_exactly = true;
  bool overlaps_launches = false;  // whether a kernel may start before the previous one has ended
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;  // dynamic shared memory
  int cluster = 1;       // how many neighbouring blocks form a cluster
  // How many threads share an item, if the plan chooses that and the rest of the grid does not show
  // it. A launch ignores it: it lets explain() and `make tune` tell such plans apart.
  int lanes = 0;
};

// A launch, as explain() and the tests see it.
struct LaunchRecord {
  const char* symbol;  // a mangled name that contains the kernel's name
  Grid grid;
  int launch_bound;  // the most threads that the kernel allows in a block
};

// The destination of launches: a stream on a card with these limits, or the log of a dry run.
struct Queue {
  Limits limits;
  void* stream = nullptr;
  std::vector<LaunchRecord>* dry_run = nullptr;  // If not null, launches are only recorded there.
};

// A GPU of this machine.
struct Device {
  std::string architecture;      // spelled as in `built` below, such as "gfx942" or "8.9"
  std::optional<Limits> limits;  // empty if the library has no code for this GPU
};

// `built` is the build's list of architectures, with spaces between them.
const Device& device_at(int index, std::string_view built);

}  // namespace hipgrad::hip
