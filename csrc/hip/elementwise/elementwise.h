// A binary operation with broadcasting, or its gradients: the problem, its plan and the launcher.
// Plain C++.
#pragma once

#include <array>
#include <string_view>

#include "hip/common/dims.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::elementwise {

// Strides are kept for the three sources and then the two targets.
enum Operand : uint8_t { kLeft, kRight, kGrad, kLeftTarget, kRightTarget };

struct Source {
  const void* data;  // null for a number, and for an operand that is not read
  double number;
  DType dtype;  // wider than the problem's only for a single element
  bool bytes;   // bool or uint8, in place of `dtype`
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
};

// One launch, and the sums of its partial results.
struct Step {
  enum class Strategy : uint8_t { kMap, kSum, kTwoSums } strategy;
  Problem problem;
  int side = 0;           // the gradient that a thread sums in its loop
  int width = 1;          // elements in a vector
  int across = 1;         // threads over the dimensions that are not summed
  int along = 1;          // threads over those that are; for kTwoSums, over the other side's
  int64_t period = 0;     // if several short rows were joined into one, their length
  int64_t per_split = 1;  // places of the loop in one split
  // For each gradient: the partial sums for each of its elements, and their place in the workspace.
  std::array<int64_t, 2> splits{1, 1}, workspace_at{};
};

struct Plan {
  struct Total {
    Target target;
    int64_t workspace_at, splits, count;
  };
  std::vector<Step> steps;
  std::vector<Total> totals;
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::elementwise
