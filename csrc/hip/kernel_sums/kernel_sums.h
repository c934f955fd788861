// Sums of a kernel function over all pairs: problems, plans and launchers. Plain C++.
//
// Row point i and column point j have the weight K(i, j). With a bias, the weight is
// K(i, j) * exp(bias[j]) over the sum of its row, and the columns' values count as ones. All arrays
// have one batch dimension.
//
// That sum is kept as a row's normalizer, which is two numbers: a shift, and the sum of
// K(i, j) * exp(bias[j]) * 4^shift. A sharp kernel magnifies the last bit of a squared distance, so
// a normalizer is right only for the very squares that it came from.
#pragma once

#include <cstdint>
#include <optional>

#include "hip/common/dtype.h"
#include "hip/kernel_sums/profiles.h"

namespace hipgrad::hip::kernel_sums {

// [entry][point][column], or no array if `data` is null.
struct Matrix {
  const void* data;
  int64_t entry_stride, row_stride, column_stride;
};

struct Kernel {
  int profile;
  double lengthscale;
  // If there is an array, it has the inverse of each entry's lengthscale, or of one for each
  // feature, and `lengthscale` is 1.
  Matrix scales{};
  bool scales_each_feature = false;
};

struct Side {
  int64_t count;
  Matrix points, values;
  Matrix level;  // the rows' normalizers, or the columns' bias
};

// Each own point sums over all other points.
enum class Pass : uint8_t {
  kProduct,  // the weights times the other side's values
  kOnline,   // the rows' normalizers
  // The gradient of sum(weight * dot(own values, other values)) by the own points. The columns also
  // get that by their values.
  kRowGradient,
  kColumnGradient,
  // Each row's share of the gradient by the lengthscales, but for a last factor. It is like
  // kRowGradient, with each term multiplied by its difference again, and for one lengthscale summed
  // over the features.
  kStretch,
};

inline constexpr int kMostColumns = 12;  // of values, in one problem

// Whether points with this many features fit in a thread's registers.
constexpr bool fits_registers(int64_t features, DType dtype) {
  return features <= (dtype == DType::kFloat64 ? 8 : 32);
}

// Whether that is the faster way, even if the columns have to be done a few at a time.
bool suits_registers(int64_t features, int64_t columns, DType dtype, const Limits& limits);

struct Problem {
  Kernel kernel;
  Pass pass;
  DType dtype;  // float32 or float64
  int64_t entries;
  int features, columns;
  Side own, other;
  std::optional<int64_t> self_offset;  // Own point i leaves out other point i + self_offset.
  // If not null, the squared distances as [entry][row][column]. They stand in for the points, and
  // there is one column of values. Its only gradient pass is kColumnGradient, which replaces them
  // with the gradient by the squared radii.
  void* window;
  // These are dense, and null if they are not wanted. With a scale for each feature, `pulls` are
  // yet to be multiplied by their squares.
  void *sums, *pulls;
  // For kOnline: each row's normalizer, and if not null the logarithm of its sum without the shift.
  // Their entries are `entry_rows` rows apart. If `continues`, they hold the result for earlier
  // columns.
  void *normalizers, *logs;
  int64_t entry_rows;
  bool continues;

  int pulls_per_point() const {
    return pass == Pass::kStretch && !kernel.scales_each_feature ? 1 : features;
  }
};

struct Plan {
  int64_t splits, others_per_split;
  int64_t workspace_bytes;
  int lanes = 0;  // If not 0, this many lanes walk along each row of a window.
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// For many columns of values, whose products are left to the matrix products.
struct WeightsProblem {
  Kernel kernel;
  DType dtype;
  int64_t entries, rows, columns;
  std::optional<int64_t> self_offset;
  void* window;  // The squared distances, which become the weights.
  void* grad;  // If not null, the gradient by the weights, which becomes that by the squared radii.
};

struct WeightsPlan {
  int64_t workspace_bytes = 0;
};

inline WeightsPlan plan(const WeightsProblem& /*problem*/, const Limits& /*limits*/) { return {}; }
void run(const WeightsProblem& problem, const WeightsPlan& plan, void* workspace,
         const Queue& queue);

// The distances' operators have no lengthscale for each feature, so these fill and read its
// windows.
struct ScaledProblem {
  DType dtype;
  int64_t entries;
  int features;
  Side rows, columns;
  Matrix scales;
  // Without `stretches`, it gets the squared radii. Otherwise it holds the gradient by them.
  void* window;
  // [entry][feature]: the sum over the pairs of 2 * gradient * scale * difference^2.
  void* stretches;
};

Plan plan(const ScaledProblem& problem, const Limits& limits);
void run(const ScaledProblem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::kernel_sums
