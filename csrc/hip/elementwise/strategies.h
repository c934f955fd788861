// Constants and helpers that the elementwise plan and its kernels share.
#pragma once

#include "hip/common/integer.h"
#include "hip/elementwise/elementwise.h"

namespace hipgrad::hip::elementwise {

inline constexpr int kThreads = 256;
// The most vectors that a thread of kSum has in flight for each source.
inline constexpr int kSumVectors = 4;

// How many blocks of kSum fit a compute unit.
constexpr int sum_blocks(int element_bytes) {
  return element_bytes == 8 ? 2 : element_bytes == 4 ? 3 : 4;
}
// kSum and kTwoSums use 32-bit offsets, because they have no registers to spare for wider ones.
inline constexpr int64_t kMostSumIndex = INT32_MAX;

// A thread of kTwoSums has kSlots vectors in flight, and indexes up to kTwoSumsRank dimensions.
inline constexpr int kSlots = 8, kTwoSumsRank = 8;

// Each element of the kSlots vectors needs a register for its accumulator, so half types use 8-byte
// vectors. A single float64 is as long as those.
constexpr int two_sums_width(int element_bytes) { return element_bytes == 8 ? 1 : 4; }
constexpr int two_sums_blocks(int width, int element_bytes) {
  return element_bytes == 8 ? 1 : width > 1 ? 2 : 3;
}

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

// The dimensions that pass `test`. The problem's innermost dimension, if it is among them, is
// counted in vectors of `width` elements.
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

// The dimensions that neither side is summed over.
inline Dims<5> common_dims(const Problem& problem, int width) {
  return dims_where(problem, width, [&](const auto& dim) {
    return !sums_over(problem, 0, dim) && !sums_over(problem, 1, dim);
  });
}

// The dimensions that the gradient of `side` is summed over if `summed`, and otherwise the rest.
inline Dims<5> dims_of(const Problem& problem, int side, bool summed, int width = 1) {
  return dims_where(problem, width,
                    [&](const auto& dim) { return sums_over(problem, side, dim) == summed; });
}

// The indices of the dimensions that dims_of() returns.
inline std::vector<int> indices_of(const Problem& problem, int side, bool summed) {
  std::vector<int> found;
  for (int dim = 0; dim < std::ssize(problem.dims); ++dim) {
    if (sums_over(problem, side, problem.dims[dim]) == summed) found.push_back(dim);
  }
  return found;
}

// Whether the innermost dimension is not a whole number of vectors, so that vectors of the dense
// targets would cross from one row into the next.
inline bool is_ragged(const Problem& problem) {
  return problem.dims.size() > 1 && problem.dims[0].size % problem.width() != 0;
}

// Whether a source has the layout of the dense targets, and starts at a vector-aligned address.
inline bool is_dense(const Problem& problem, size_t source) {
  int64_t stride = 1;
  for (const Dim<5>& dim : problem.dims) {
    if (dim.stride[source] != stride) return false;
    stride *= dim.size;
  }
  const Source& described = problem.sources[source];
  return is_aligned(described.data, int64_t{problem.width()} * described.element_bytes());
}

// Joins every `fold` rows of a problem with two dimensions into one row.
inline Problem folded(Problem problem, int fold) {
  if (fold == 1) return problem;
  problem.dims[0].size *= fold;
  problem.dims[1].size /= fold;
  for (int64_t& stride : problem.dims[1].stride) stride *= fold;
  return problem;
}

// Where a kernel writes a sum: the gradient itself, or one array of partial sums for each split.
struct Sink {
  Target target;
  int64_t split_stride;
};

using Sinks = std::array<Sink, 2>;

void launch_map(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_sum(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_two_sums(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_boxes(const Problem&, const Plan&, const Sinks&, const Queue&);

}  // namespace hipgrad::hip::elementwise
