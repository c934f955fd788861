// Softmax and its gradient over any dimensions: the problem, its plan and the launcher. Plain C++.
//
// A "row" is the set of elements that are normalised together, however it lies in memory. Both
// directions reduce each row to a small summary, and then map each element with that summary.
#pragma once

#include <array>

#include "hip/common/dims.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::softmax {

// Forward, the input is x. Backward, it is the saved result, and there is also its gradient.
enum Operand : uint8_t { kInput, kGrad, kResult };

struct Problem {
  bool backward, log;
  bool fast;           // forward: without subtracting the maximum
  double unscale;      // backward: what the saved result must be multiplied by to be a softmax
  double alpha, beta;  // result = alpha * value + beta * result
  // The same type, or float32 on the softmax's side and a half type on the other.
  DType input_dtype, result_dtype;
  std::array<const void*, 3> data;  // forward, kGrad repeats kInput
  Dims<3> reduced, kept;            // merged, and neither without a dimension
};

struct Plan {
  enum class Strategy : uint8_t { kShortRows, kRows, kColumns, kTiles } strategy;
  int threads;     // in a block
  int lanes;       // threads along a row; for kColumns, across the rows
  int per_thread;  // vectors along a row; for kTiles, elements
  int tile_rows;   // for kTiles
  int64_t parts;   // blocks that share a row
  bool clustered;  // whether those exchange summaries on the chip, or else between kernels
  int64_t workspace_bytes;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::softmax
