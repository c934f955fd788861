// What host code may know about a GPU. Plain C++: it includes no vendor header.
#pragma once

#include <cstdint>

// A function for kernels. Where no GPU compiler runs, it is an ordinary one.
#if defined(__NVCC__) || defined(__HIP__)
#define HIPGRAD_DEVICE __device__ inline __attribute__((always_inline))
#else
#define HIPGRAD_DEVICE inline
#endif

namespace hipgrad::hip {

// The properties that a plan may choose by.
struct Limits {
  int wave_size;
  int compute_units;
  int shared_bytes;          // the most that one block may have
  int cluster_blocks;        // blocks that can read each other's shared memory; 1 without clusters
  int64_t max_blocks;        // in one launch, whatever the block size
  int64_t max_index32;       // the largest count for which 32-bit index arithmetic is used
  int launch_cycles = 4000;  // what even the shortest kernel takes
  bool overlaps_launches = false;  // whether a kernel may start before the last one has ended
};

// Where launches go.
struct Queue {
  Limits limits;
  void* stream;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // neighbouring blocks that run together
};

Limits limits_of(int device);

}  // namespace hipgrad::hip
