// A binary operation with broadcasting, or its gradients: the problem, its plan and the launcher.
// Plain C++.
#pragma once

#include <array>
#include <string_view>

#include "hip/common/box.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::elementwise {

// Strides are kept for the three sources and then the two targets.
enum Operand : uint8_t { kLeft, kRight, kGrad, kLeftTarget, kRightTarget };

struct Source {
  const void* data;  // null for a number, and for an operand that is not read
  double number;
  // It may be wider than the type of the problem only for a single element.
  DType dtype;
  // If not 0, the elements are bytes and `dtype` does not count. It is 255 for uint8. It is 1 for
  // bool, where any byte but 0 stands for 1.
  float largest_byte;

  int element_bytes() const { return largest_byte != 0 ? 1 : size_of(dtype); }
};

// Dense in the order of the dimensions. A gradient has stride 0 along those that it is summed over.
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
  std::array<Target, 2> targets;  // forward, the first is the result
  Dims<5> dims;                   // merged, and at least one

  int width() const { return kVectorBytes / size_of(dtype); }
};

struct Plan {
  enum class Strategy : uint8_t { kMap, kSum, kTwoSums, kBoxes } strategy;
  int side = 0;           // the gradient whose sums a block keeps while it loops
  int64_t per_split = 1;  // how many vectors, or how many boxes, a block loops over
  // For kSum: the threads over the dimensions that are kept, and over those that are summed.
  int across = 1, along = 1;
  // For kTwoSums: those, the threads over the own side's sum, and the elements of a vector.
  int depth = 1, width = 1;
  // For kBoxes.
  Box box;
  int threads = 0;
  // For each gradient: how many partial sums each element has, and their offset in the workspace.
  std::array<int64_t, 2> splits{1, 1}, workspace_at{};
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::elementwise
