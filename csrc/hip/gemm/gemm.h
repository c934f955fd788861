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

// A batch of matrices. For both operands, the "row" index is the one that the result keeps (M or
// N), and the "column" index is K.
struct Matrix {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;
  const void *readable_begin, *readable_end;  // the bounds of its storage
  // For a batch with several dimensions: after every Problem::periods[d] entries, the offset moves
  // by jumps[d] on top of what `batch_stride` and the jumps of inner dimensions give. A bias has no
  // jumps.
  std::array<int64_t, kOuterDims> jumps{};
};

struct Problem {
  DType dtype;
  int64_t batch, m, n, k;  // only k may be 0
  Matrix a, b, bias;       // a null bias is not read
  double alpha, beta;
  void* result;  // contiguous, and aligned to a vector
  // If not null, this array receives the sums of b over K, as [splits][batch][n] in
  // real_of(dtype). GradientsPlan says when the kernels compute them.
  void* column_sums = nullptr;
  // For each outer batch dimension that does not merge with the dimensions inside it, the number of
  // batch entries from one of its indices to the next. For a (batch, head) view, that is the number
  // of heads. Unused periods are 0.
  std::array<int64_t, kOuterDims> periods{};
};

// The size of a block's tile: 64 x 64, 128 x 128 or 128 x 256.
enum class Size : uint8_t { kSmall, kMedium, kLarge };

// The axes of a product. kNoAxis stands for a dimension that a matrix lacks: its size is 1 and its
// stride is 0.
enum Axis : uint8_t { kEntry, kM, kN, kK, kNoAxis };
template <class T>
using PerAxis = std::array<T, kNoAxis + 1>;

// The part of the work that a block of kBoxes takes.
struct BoxShape {
  PerAxis<int> extent;  // A box has several batch entries only if it has the whole of each.
  Axis walk;
  int steps;  // A block takes this many consecutive boxes along `walk`.
  int threads;
  bool on_waves;  // whether waves multiply on matrix cores, or threads with FMAs
};

struct Plan {
  enum class Strategy : uint8_t { kTiles, kBoxes, kThreads, kSmall, kOuter, kParts } strategy;
  Size size = Size::kSmall;
  int lanes = 1;                        // for kThreads, how many lanes share one sum over K
  int64_t splits = 1, k_per_split = 0;  // split-K
  int64_t workspace_bytes = 0;
  int entries = 1;  // for kSmall, how many batch entries a block takes
  // For kParts: if not 0, B is split beforehand, in panels of this many columns of tiles.
  int64_t panel_strips = 0;
  BoxShape box{};
  float cycles = 0;  // an estimate of its time
};

// `to_beat` is the time of the caller's alternative. If no plan can be faster, the result may not
// be the best one.
Plan plan(const Problem& problem, const Limits& limits, float to_beat);
// Plans kTiles, with tiles up to `largest`.
Plan plan_tiles(const Problem& problem, const Limits& limits, Size largest = Size::kLarge);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// Which operands are first copied to padded rows of aligned vectors, which the larger tiles need.
struct Padding {
  bool a, b;

  bool any() const { return a || b; }
};

// A product goes to the vendor's BLAS, or its operands are padded and it then runs in kTiles, or it
// runs as `plan` says.
struct Route {
  bool blas = false;
  Padding padding{};
  Plan plan{};
  float cycles = 0;
};

// Whether the vendor's BLAS may take a product, and whether it would use TF32 for float32.
enum class Blas : uint8_t { kNever, kExact, kTf32 };

Route route(const Problem& problem, const Limits& limits, Blas blas);

// The gradient of a bias: beta times the incoming gradient, summed over each dimension in which the
// bias is broadcast.
struct BiasGradient {
  bool wanted = false;
  bool sums_entries = false, sums_rows = false, sums_columns = false;
  void* result = nullptr;  // contiguous, and aligned to a vector

  bool is_copy() const { return !sums_entries && !sums_rows && !sums_columns; }
};

// The gradients of both operands and of the bias. The incoming gradient is `left.a`, and `right.b`.
// Neither product's K may be 0.
struct Gradients {
  Problem left, right;
  double beta;
  BiasGradient bias;
  // Like Problem::column_sums, for the sums of `left.a` over K, as [splits][batch][m].
  void* row_sums = nullptr;
};

struct GradientsPlan {
  // With kSeparate, the caller takes each product along its route. The other strategies compute
  // both in one kernel, which run() launches.
  enum class Strategy : uint8_t {
    kSeparate,
    kTiles,
    kBoxes,
    kSmall
  } strategy = Strategy::kSeparate;
  // What the kernels compute of the bias's gradient: nothing, Problem::column_sums of the right
  // product, Gradients::row_sums, or BiasGradient::result. The caller provides that array, and does
  // the rest.
  enum class Bias : uint8_t { kApart, kColumnSums, kRowSums, kWhole } bias = Bias::kApart;
  Route left{}, right{};  // for kSeparate; kTiles uses their plans
  int entries = 0;        // for kSmall, how many batch entries a block takes
  BoxShape box{};
  int64_t workspace_bytes = 0;
  float cycles = 0;
};

GradientsPlan plan(const Gradients& gradients, const Limits& limits, Blas blas);
void run(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
         const Queue& queue);

}  // namespace hipgrad::hip::gemm
