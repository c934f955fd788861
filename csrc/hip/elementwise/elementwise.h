// A binary operation with broadcasting, or its gradients: the problem, its plan and the launcher.
// Plain C++.
#pragma once

#include <array>
#include <string_view>

#include "hip/common/box.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::elementwise {

// The order of a dimension's strides: the three sources, and then the two targets. The kernels call
// the left operand and its gradient "side" 0, and the right ones side 1.
enum Operand : uint8_t { kLeft, kRight, kGrad, kLeftTarget, kRightTarget };

struct Source {
  const void* data;  // null for a number, and for an operand that is not read
  double number;
  // `dtype` may be wider than the problem's type only if the source is a single element.
  DType dtype;
  // If this is not 0, the elements are bytes that are clamped to this value, and `dtype` is
  // ignored. It is 255 for uint8, and 1 for bool, where any nonzero byte stands for 1.
  float largest_byte;

  int element_bytes() const { return largest_byte != 0 ? 1 : size_of(dtype); }
};

// A result or a gradient. It is dense in the order of the problem's dimensions, except that a
// gradient has stride 0 along the dimensions that it is summed over.
struct Target {
  void* data;  // null if not wanted
  DType dtype;
};

struct Problem {
  std::string_view operation;
  double alpha;
  DType dtype;  // of the result, and of its gradient
  bool backward;
  std::array<Source, 3> sources;
  std::array<Target, 2> targets;  // In the forward, the first target is the result.
  Dims<5> dims;                   // merged, and at least one

  int width() const { return kVectorBytes / size_of(dtype); }
};

// A span of kSpans covers the dimensions inside `cut`, and `extent` indices of that dimension.
struct Span {
  int cut = 0, extent = 1;
  // The summed dimension that blocks loop over, if any, and how many of them take its spans in
  // turn.
  int loop = -1;
  int64_t loop_blocks = 1;
};

struct Plan {
  enum class Strategy : uint8_t { kMap, kSum, kTwoSums, kBoxes, kSpans } strategy;
  int side = 0;  // the gradient that a block accumulates in its main loop
  // How many vectors, rows or boxes a block loops over. For kMap, it is how many indices of the
  // outermost dimension lie between the vectors of a thread that loops.
  int64_t per_split = 1;
  // For kSum and kTwoSums: how many threads lie across the kept dimensions, and how many along the
  // summed dimensions. In kTwoSums, `along` is for the sum of the side other than `side`.
  int across = 1, along = 1;
  // For kSum: how many consecutive rows it treats as one. Each has partial sums of its own.
  int fold = 1;
  // For kTwoSums: how many threads share the sum of `side`, and how many elements a vector has.
  int depth = 1, width = 1;
  // How many vectors of a row a thread of kTwoSums has, or how many a thread of kMap loops over.
  int slots = 1;
  Box box;          // for kBoxes
  Span span;        // for kSpans
  int threads = 0;  // for either of them
  // For each gradient: how many partial sums each element has, and their offset in the workspace.
  std::array<int64_t, 2> splits{1, 1}, workspace_at{};
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::elementwise
