// result = alpha * a * b + beta * bias, over a batch: the problem, its plan and the launcher.
// Plain C++.
#pragma once

#include <array>
#include <cstdint>

#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::gemm {

// The batch dimensions beyond the innermost that the kernels can address.
inline constexpr int kOuterDims = 2;

// A batch of matrices. For both operands, "row" is the index that the result keeps, and "column"
// the one that is summed over.
struct Matrix {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;
  const void *readable_begin, *readable_end;  // the bounds of its storage
  // Each time that one of Problem::periods has passed, its offset moves this much further than the
  // strides within that period say. A bias has no jumps.
  std::array<int64_t, kOuterDims> jumps{};
};

struct Problem {
  DType dtype;
  int64_t batch, m, n, k;  // only k may be 0
  Matrix a, b, bias;       // a null bias is not read
  double alpha, beta;
  void* result;  // contiguous, and aligned to a vector
  // If not null, gets the sums of b over k: [batch][n], in real_of(dtype). See Extras.
  void* column_sums = nullptr;
  // For each outer batch dimension that does not merge with those inside it, the entries from one
  // of its indices to the next, as the heads of a (batch, head) view. The rest are 0.
  std::array<int64_t, kOuterDims> periods{};
};

// The tiles of a block: 64 x 64, 128 x 128 and 128 x 256.
enum class Size : uint8_t { kSmall, kMedium, kLarge };

// The persistent schedule: the shape of a block, and which tiles it takes.
struct Schedule {
  int wave_rows, waves_down, waves_across;
  int depth;  // the length of one step along K
  int tiles;  // how many tiles a block takes
  // If set, a block's tiles lie below each other in one result. Otherwise they have the same
  // position in consecutive batch entries.
  bool go_down;
};

struct Plan {
  enum class Strategy : uint8_t { kTiles, kPersistent, kThreads, kSmall, kOuter } strategy;
  Size size;
  int lanes;                    // for kThreads, how many lanes share one sum over K
  int64_t splits, k_per_split;  // split-K
  int64_t workspace_bytes;
  int entries = 1;  // for kSmall, how many batch entries a block takes
  Schedule schedule{};
};

Plan plan(const Problem& problem, const Limits& limits, Size largest_tile = Size::kLarge);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// The gradients of both operands. The incoming gradient is `left.a`, and `right.b`.
struct Gradients {
  Problem left, right;
  double beta;
  // If not null, this contiguous array gets beta times the incoming gradient.
  void* scaled = nullptr;
};

// What the gradients' kernels can compute for the bias's gradient from data that they read anyway.
// A caller may ask only for these.
struct Extras {
  bool scaled, column_sums;
};

struct GradientsPlan {
  // If one kernel computes all gradients, how many batch entries a block takes. Otherwise 0.
  int entries;
  Plan left, right;
  int64_t workspace_bytes;
};

Extras extras_of(const Gradients& gradients, const Limits& limits);
GradientsPlan plan(const Gradients& gradients, const Limits& limits);
void run(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
         const Queue& queue);

// The operands that are worth copying to rows of aligned vectors, which allow the larger tiles.
struct Padding {
  bool a, b;

  bool any() const { return a || b; }
};

Padding padding_for(const Problem& problem, const Limits& limits);

// Whether the vendor's library may be the faster one: for a product, or for either gradient.
// `column_sums` says that our kernels would also compute those.
bool suits_blas(const Problem& problem, const Limits& limits);
bool suits_blas(const Gradients& gradients, bool column_sums, const Limits& limits);

}  // namespace hipgrad::hip::gemm
