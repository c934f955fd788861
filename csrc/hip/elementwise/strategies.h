// What the plan and the kernels agree on.
#pragma once

#include "hip/common/integer.h"
#include "hip/elementwise/elementwise.h"

namespace hipgrad::hip::elementwise {

inline constexpr int kThreads = 256;
inline constexpr int kSumVectors = 4;  // that a thread has in flight for each source, at most

// Blocks of kSum on a compute unit.
constexpr int sum_blocks(int element_bytes) {
  return element_bytes == 8 ? 2 : element_bytes == 4 ? 3 : 4;
}
// Tiles with vectors have no registers for larger offsets along their loop.
inline constexpr int64_t kWideSumIndex = INT32_MAX;

// A thread of kTwoSums keeps a sum for each element of its vectors, so those are at most four
// wide.
inline constexpr int kTwoSumsThreads = 128;
inline constexpr int kTwoSumsVectors = 8;
inline constexpr int kTwoSumsRank =
    8;  // three index spaces of more would pass the limit on arguments
constexpr int two_sums_width(int element_bytes) { return element_bytes == 8 ? 2 : 4; }

inline bool sums_over(const Problem& problem, int side, const Dim<5>& dim) {
  return problem.targets[side].data != nullptr && dim.stride[kLeftTarget + side] == 0;
}

// The dimensions that pass `test`, with the innermost of all counted in vectors of `width`.
template <class Test>
Dims<5> dims_where(const Problem& problem, int width, Test test) {
  Dims<5> dims;
  for (const Dim<5>& dim : problem.dims) {
    if (!test(dim)) continue;
    dims.push_back(dim);
    if (&dim != problem.dims.data()) continue;
    dims[0].size /= width;
    for (int64_t& stride : dims[0].stride) stride *= width;
  }
  return dims;
}

inline Dims<5> summed_dims(const Step& step, int side) {
  return dims_where(step.problem, step.width,
                    [&](const Dim<5>& dim) { return sums_over(step.problem, side, dim); });
}

inline Dims<5> kept_dims(const Step& step) {
  return dims_where(step.problem, step.width, [&](const Dim<5>& dim) {
    return !sums_over(step.problem, 0, dim) && !sums_over(step.problem, 1, dim);
  });
}

// Where a kernel writes a sum: the gradient itself, or one array of partial sums for each split.
struct Sink {
  Target target;
  int64_t split_stride;
};

using Sinks = std::array<Sink, 2>;

void launch_map(const Step&, const Queue&);
void launch_sum(const Step&, const Sinks&, const Queue&);
void launch_two_sums(const Step&, const Sinks&, const Queue&);

}  // namespace hipgrad::hip::elementwise
