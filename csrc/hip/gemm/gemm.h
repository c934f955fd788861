// result = alpha * a * b + beta * bias, over a batch: the problem, its plan and the launcher.
// Plain C++.
#pragma once

#include <cstdint>

#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::gemm {

// A batch of matrices. For both factors, "row" is the index that the result keeps, and "column" the
// one that is summed over.
struct Matrix {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;
  const void *readable_begin, *readable_end;  // the storage around it
};

struct Problem {
  DType dtype;
  int64_t batch, m, n, k;  // only k may be 0
  Matrix a, b, bias;       // a null bias is not read
  double alpha, beta;
  void* result;  // contiguous
  // If not null, gets the sums of b over k: [batch][n], in real_of(dtype). See Extras.
  void* column_sums = nullptr;
};

// The tiles of a block: 64 x 64, 128 x 128 and 128 x 256.
enum class Size : uint8_t { kSmall, kMedium, kLarge };

// The blocks of kTileRuns.
struct Runs {
  int wave_rows, waves_down, waves_across;
  int depth;  // of a step of the sum
  int tiles;
  bool go_down;  // a result, and not through the batch
};

struct Plan {
  enum class Strategy : uint8_t { kTiles, kTileRuns, kThreads, kSmall, kOuter } strategy;
  Size size;
  int lanes;  // that share a sum, for kThreads
  int64_t splits, k_per_split;
  int64_t scratch_bytes;
  int entries = 1;  // of the batch in a block, for kSmall
  Runs runs{};
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* scratch, const Queue& queue);

// The gradients of both factors. The incoming gradient is `left.a`, and `right.b`.
struct Gradients {
  Problem left, right;
  double beta;
  void* scaled = nullptr;  // if not null, gets beta times the incoming gradient; contiguous
};

// What the kernels of a Gradients can give towards the bias's gradient, from reads that they do
// anyway. Only these may be asked for.
struct Extras {
  bool scaled, column_sums;
};

struct GradientsPlan {
  int entries;  // of the batch in a block, if one kernel does it all; else 0
  Plan left, right;
  int64_t scratch_bytes;
};

Extras extras_of(const Gradients& gradients, const Limits& limits);
GradientsPlan plan(const Gradients& gradients, const Limits& limits);
void run(const Gradients& gradients, const GradientsPlan& plan, void* scratch, const Queue& queue);

// Whether a product is so large in every direction that the vendor's library is the faster one.
bool suits_blas(const Problem& problem);

}  // namespace hipgrad::hip::gemm
