// Constants and helpers that the elementwise plan and its kernels share.
#pragma once

#include <optional>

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

// A thread of kTwoSums has up to kSlots vectors of a row, and indexes up to kTwoSumsRank
// dimensions.
inline constexpr int kSlots = 8, kTwoSumsRank = 8;

// Each element of the kSlots vectors needs a register for its accumulator, so half types use 8-byte
// vectors. A single float64 is as long as those.
constexpr int two_sums_width(int element_bytes) { return element_bytes == 8 ? 1 : 4; }
constexpr int two_sums_blocks(int width, int element_bytes) {
  return width > 1 || element_bytes == 8 ? 2 : 3;
}
// How many rows a thread has in flight, in 32 registers.
constexpr int two_sums_rows(int width, int element_bytes) {
  return 16 / std::max(width * element_bytes, 4);
}

// kSpans indexes up to this many dimensions.
inline constexpr int kSpanRank = 8;
// How many vectors of a span a thread has, and how many blocks fit on a compute unit.
constexpr int span_vectors(int element_bytes, bool reads_operands) {
  return element_bytes == 4 ? 4 : reads_operands ? 2 : 3;
}
constexpr int span_blocks(int element_bytes, bool reads_operands) {
  return element_bytes == 4 && reads_operands ? 3 : 4;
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

// The dimensions of kTwoSums: those that its main loop sums over for the own `side`, those that its
// lanes sum over for the other side, and the rest. If only one side is summed, the other kind of
// dimension stands for all those that this side keeps.
struct TwoSumsDims {
  Dims<5> own, other, common;

  TwoSumsDims(const Problem& problem, int side, int width) {
    const auto is_for = [&](int which, const Dim<5>& dim) {
      return is_summed(problem, which) ? sums_over(problem, which, dim)
                                       : !sums_over(problem, 1 - which, dim);
    };
    own = dims_where(problem, width, [&](const auto& dim) { return is_for(side, dim); });
    other = dims_where(problem, width, [&](const auto& dim) { return is_for(1 - side, dim); });
    common = dims_where(problem, width,
                        [&](const auto& dim) { return !is_for(0, dim) && !is_for(1, dim); });
  }
};

// The dimensions that the gradient of `side` is summed over if `summed`, and otherwise the rest.
inline Dims<5> dims_of(const Problem& problem, int side, bool summed, int width = 1) {
  return dims_where(problem, width,
                    [&](const auto& dim) { return sums_over(problem, side, dim) == summed; });
}

// The most terms in one running sum, whose rounding error grows with its length.
inline constexpr int64_t kMostTerms = 256;
// Partial sums may take kSmallWorkspace bytes, or kWorkspaceShare of the incoming gradient's size
// if that is more.
inline constexpr double kWorkspaceShare = 0.04, kSmallWorkspace = 4 << 20;

inline int64_t target_count(const Problem& problem, int side) {
  return count_of(dims_of(problem, side, false));
}

// How many partial sums each element of a gradient may have.
inline int64_t affordable_splits(const Problem& problem, int side) {
  const auto bytes = static_cast<double>(count_of(problem.dims) * size_of(problem.dtype));
  return static_cast<int64_t>(std::max(kWorkspaceShare * bytes, kSmallWorkspace)) /
         (size_of(real_of(problem.dtype)) * target_count(problem, side));
}

// How many splits a sum should have, up to `most`, if each split takes `blocks` blocks. The aim is
// a grid of `rounds` times as many blocks as the card can run at once.
int64_t wanted_splits(const Problem& problem, int side, int64_t blocks, int64_t most,
                      int resident_per_unit, int rounds, const Limits& limits);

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

// Whether a source consists of aligned vectors along the innermost dimension.
inline bool has_vectors(const Problem& problem, size_t source, int width) {
  const auto aligned = [&](const Dim<5>& dim) { return dim.stride[source] % width == 0; };
  const Source& described = problem.sources[source];
  return problem.dims[0].stride[source] == 1 &&
         std::all_of(problem.dims.begin() + 1, problem.dims.end(), aligned) &&
         is_aligned(described.data, int64_t{width} * described.element_bytes());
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

// Returns nothing if kTwoSums cannot run the problem, or lacks the workspace for it.
std::optional<Plan> plan_two_sums(const Problem&, const Limits&);
// Whether that plan is faster than kBoxes.
bool suits_two_sums(const Problem&, const Plan&, const Limits&);
// Returns nothing if kSpans cannot run the problem, or lacks the workspace for it.
std::optional<Plan> plan_spans(const Problem&, const Limits&);
// Whether that plan is faster than the `rival` plan of kSum or kTwoSums, or else than kBoxes.
bool suits_spans(const Problem&, const Plan&, const std::optional<Plan>& rival, const Limits&);

void launch_map(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_sum(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_two_sums(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_spans(const Problem&, const Plan&, const Sinks&, const Queue&);
void launch_boxes(const Problem&, const Plan&, const Sinks&, const Queue&);

}  // namespace hipgrad::hip::elementwise
