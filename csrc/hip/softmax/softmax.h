// Softmax and its gradient over any dimensions: the problem, its plan and the launcher. Plain C++.
//
// A "row" is the set of elements that are normalised together, however it lies in memory. Both
// directions reduce each row to a small summary, and then map each element with that summary. The
// summaries of two parts of a row can be joined, which is the online softmax of Milakov and
// Gimelshein.
#pragma once

#include <array>

#include "hip/common/box.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::softmax {

// Forward, the input is x. Backward, it is the saved result, and there is also its gradient.
enum Operand : uint8_t { kInput, kGrad, kResult };

struct Problem {
  bool backward, log;
  bool fast;           // The forward does not subtract the maximum.
  double unscale;      // The backward multiplies the saved result by this to get a softmax.
  double alpha, beta;  // result = alpha * value + beta * result
  // The same type, or float32 on the softmax's side and a half type on the other.
  DType input_dtype, result_dtype;
  std::array<const void*, 3> data;  // forward, kGrad repeats kInput
  Dims<3> reduced, kept;            // both merged, and neither empty
};

struct Plan {
  enum class Strategy : uint8_t { kShortRows, kRows, kColumns, kBoxes } strategy;
  int threads;        // in a block
  int lanes;          // how many threads share a row; for kColumns, how many lie across the rows
  int per_thread;     // how many vectors of a row a thread takes; for kBoxes, how many elements
  int64_t parts = 1;  // how many blocks share a row
  bool clustered = false;  // Those exchange their summaries in a cluster, or else between kernels.
  // For kBoxes. The reduced dimensions come first, and rows run along the first of those.
  Box box;
  int64_t rows = 0;  // how many rows have summaries in the workspace
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::softmax
