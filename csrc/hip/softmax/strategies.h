// Constants and helpers that the softmax plan and its kernels share.
#pragma once

#include <algorithm>

#include "hip/common/integer.h"
#include "hip/softmax/softmax.h"

namespace hipgrad::hip::softmax {

inline constexpr int kThreads = 256;
inline constexpr int kMaxRowThreads = 1024;
// On gfx906, a block of kMaxRowThreads leaves a thread too few registers for float64.
constexpr int max_row_threads(int element_bytes) {
  return element_bytes == 8 ? kMaxRowThreads / 2 : kMaxRowThreads;
}

// How many vectors a thread keeps in registers, over all inputs. Eight vectors leave room for 1024
// threads on a compute unit. kShortRows keeps fewer vectors, to allow twice as many threads.
inline constexpr int kRowVectors = 8;
inline constexpr int kShortRowVectors = 2;  // for each input
// A thread of kBoxes keeps this many bytes of a row in registers at once, in the arithmetic type.
inline constexpr int kHeldBytes = 64;
inline constexpr int kMaxBoxThreads = 256;
// A thread of kThreadRows has up to kThreadBytes of loads in flight, from one row or from
// kThreadWidth adjacent rows.
inline constexpr int kThreadBytes = 64, kThreadWidth = 4;

// A row that no block or cluster can hold is read twice. kSummarize computes the summaries of its
// parts, and kApply computes the results after those summaries were joined. kWhole does both in one
// launch.
enum class Phase : uint8_t { kWhole, kSummarize, kApply };

struct Pass {
  Phase phase;
  void* summaries;     // of each part of each row; joining overwrites the first part's
  void* partial_sums;  // for a loss: each wave's sums of losses and of weights
};

// A block of the loss's last kernel adds up this many partial sums.
inline constexpr int kTotalSpan = 1 << 15;

inline int inputs_of(const Problem& problem) {
  return problem.other_type == OtherType::kNone ? 1 : 2;
}

// A loss in float64 or with smoothing has kernels only for the most general strategies, which are
// still far ahead of ATen. A float64 softmax needs the others to keep up with ATen on short rows.
inline bool is_rare(const Problem& problem) {
  return problem.loss && (problem.input_dtype == DType::kFloat64 || problem.loss->smoothing != 0);
}

// The forward of a loss gives a number for each row, and no result for each element.
inline bool writes_result(const Problem& problem) { return problem.backward || !problem.loss; }

inline int element_bytes(const Problem& problem, size_t operand) {
  if (operand == kResult) return size_of(problem.result_dtype);
  const OtherType type = operand == kOther ? problem.other_type : OtherType::kLikeInput;
  if (type == OtherType::kBool) return 1;
  return size_of(type == OtherType::kReal ? real_of(problem.input_dtype) : problem.input_dtype);
}

// How many elements a vector has. All operands use the count of the widest type.
inline int width_of(const Problem& problem) {
  return kVectorBytes / std::max({element_bytes(problem, kInput), element_bytes(problem, kOther),
                                  element_bytes(problem, kResult)});
}

inline int summary_bytes(const Problem& problem) {
  const int terms = problem.loss       ? loss_terms(problem.loss->smoothing != 0)
                    : problem.backward ? 1
                                       : 2;
  return terms * size_of(real_of(problem.input_dtype));
}

// How many rows a box of kBoxes covers, in whole or in part.
inline int rows_of(const Problem& problem, const Box& box) {
  int rows = box.volume();
  for (int dim = 0; dim < std::ssize(problem.reduced); ++dim) rows /= box.extent(dim);
  return rows;
}

inline constexpr int kMailboxBytes = 8;

// The bytes of shared memory that follow a box's operands. They hold a spare vector that lanes
// without a row read, and in a cluster the mailbox and the summaries that it delivers.
inline int exchange_bytes(const Problem& problem, const Box& box, int cluster) {
  const int exchanged = kMailboxBytes + cluster * rows_of(problem, box) * summary_bytes(problem);
  return kVectorBytes + (cluster > 1 ? exchanged : 0);
}

// Whether an operand consists of aligned vectors along the first dimension of `inner`.
inline bool has_vectors(const Problem& problem, size_t operand, const Space& inner,
                        const Space& outer, int width) {
  return inner[0].size % width == 0 && inner[0].stride[operand] == 1 &&
         steps_by(Space(inner.begin() + 1, inner.end()), operand, width) &&
         steps_by(outer, operand, width) &&
         is_aligned(problem.data[operand], int64_t{width} * element_bytes(problem, operand));
}

inline bool has_vectors_across(const Problem& problem, size_t operand) {
  return has_vectors(problem, operand, problem.kept, problem.reduced, width_of(problem));
}

// The elements that a folded matrix's strides and start are multiples of (see fold.h).
inline int fold_unit(const Problem& problem) {
  return kSectorBytes / std::min(size_of(problem.input_dtype), size_of(problem.result_dtype));
}

// The problem as fold.h sees it. Its first and last vectors may reach into other batch entries.
inline Problem folded(Problem problem, int fold) {
  if (fold == 1) return problem;
  Dim<4>&across = problem.kept[0], &along = problem.reduced[0];
  const int64_t elements = across.size * along.size;
  const int skew = problem.kept.size() > 1 ? fold_unit(problem) - 1 : 0;
  across.size *= fold;
  along.size = ceil_div(elements + skew, across.size);
  for (int64_t& stride : along.stride) stride *= fold;
  return problem;
}

// Whether neighbouring rows of an operand are closer in memory than a row's own elements.
inline bool runs_across(const Problem& problem, size_t operand) {
  const int64_t between = problem.kept[0].stride[operand];
  return between != 0 && between < problem.reduced[0].stride[operand];
}

void launch_short_rows(const Problem&, const Plan&, Pass, const Queue&);
void launch_rows(const Problem&, const Plan&, Pass, const Queue&);
void launch_columns(const Problem&, const Plan&, Pass, const Queue&);
void launch_boxes(const Problem&, const Plan&, Pass, const Queue&);
void launch_threads(const Problem&, const Plan&, Pass, const Queue&);
void launch_tiny_rows(const Problem&, const Plan&, Pass, const Queue&);
void launch_join(const Problem&, const Plan&, Pass, const Queue&);
void launch_total(const Problem&, const Plan&, void* partial_sums, const Queue&);

}  // namespace hipgrad::hip::softmax
