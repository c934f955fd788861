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
};

// The tiles of a block: 64 x 64, 128 x 128 and 128 x 256.
enum class Size : uint8_t { kSmall, kMedium, kLarge };

struct Plan {
  enum class Strategy : uint8_t { kTiles, kTileRuns, kThreads, kSmall, kOuter } strategy;
  Size size;
  int lanes;  // that share a sum, for kThreads
  int64_t splits, k_per_split;
  int64_t scratch_bytes;
  int entries = 1;  // of the batch in a block, for kSmall
  // For kTileRuns: the tiles of a block, and whether they go down a result or through the batch.
  int run = 1;
  bool runs_down = false;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* scratch, const Queue& queue);

// Whether a product is so large in every direction that the vendor's library is the faster one.
bool suits_blas(const Problem& problem);

}  // namespace hipgrad::hip::gemm
