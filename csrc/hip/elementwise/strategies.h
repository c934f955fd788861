// What the plan and the kernels agree on.
#pragma once

#include "hip/common/integer.h"
#include "hip/elementwise/elementwise.h"

namespace hipgrad::hip::elementwise {

inline constexpr int kThreads = 256;
inline constexpr int kSumVectors =
    4;  // the most that a thread of kSum has in flight for each source

// How many blocks of kSum fit a compute unit.
constexpr int sum_blocks(int element_bytes) {
  return element_bytes == 8 ? 2 : element_bytes == 4 ? 3 : 4;
}
// kSum has no registers for larger offsets along its loop.
inline constexpr int64_t kMostSumIndex = INT32_MAX;

inline bool sums_over(const Problem& problem, int side, const Dim<5>& dim) {
  return problem.backward && problem.targets[side].data != nullptr &&
         dim.stride[kLeftTarget + side] == 0;
}

inline bool is_summed(const Problem& problem, int side) {
  return std::ranges::any_of(problem.dims,
                             [&](const auto& dim) { return sums_over(problem, side, dim); });
}

// Whether a source has the same value everywhere.
inline bool is_uniform(const Problem& problem, size_t source) {
  return std::ranges::all_of(problem.dims,
                             [&](const auto& dim) { return dim.stride[source] == 0; });
}

// The dimensions that one side is summed over, or else the others. The innermost dimension of the
// problem is counted in vectors of `width`.
inline Dims<5> dims_of(const Problem& problem, int side, bool summed, int width = 1) {
  Dims<5> dims;
  for (const Dim<5>& dim : problem.dims) {
    if (sums_over(problem, side, dim) != summed) continue;
    dims.push_back(dim);
    if (&dim != problem.dims.data()) continue;
    dims[0].size /= width;
    for (int64_t& stride : dims[0].stride) stride *= width;
  }
  return dims;
}

// The same, as the indices of the dimensions.
inline std::vector<int> indices_of(const Problem& problem, int side, bool summed) {
  std::vector<int> found;
  for (int dim = 0; dim < std::ssize(problem.dims); ++dim) {
    if (sums_over(problem, side, problem.dims[dim]) == summed) found.push_back(dim);
  }
  return found;
}

// Where a kernel writes a sum: the gradient itself, or one array of partial sums for each split.
struct Sink {
  Target target;
  int64_t split_stride;
};

using Sinks = std::array<Sink, 2>;

void launch_map(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_sum(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_boxes(const Problem&, const Plan&, const Sinks&, const Queue&);

}  // namespace hipgrad::hip::elementwise
