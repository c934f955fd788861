// Sums of a kernel function over all pairs: problems, plans and launchers. Plain C++.
//
// Row point i and column point j have the weight K(i, j) * exp(bias[j]) * 2^shift[i], where the
// bias and the shift are both there or both absent. With them, the columns' values must be ones.
// All arrays have one batch dimension.
#pragma once

#include <cstdint>
#include <optional>

#include "hip/common/dtype.h"
#include "hip/kernel_sums/profiles.h"

namespace hipgrad::hip::kernel_sums {

struct Kernel {
  int profile;
  double lengthscale;
};

// [entry][point][column], or no array if `data` is null.
struct Matrix {
  const void* data;
  int64_t entry_stride, row_stride, column_stride;
};

struct Side {
  int64_t count;
  Matrix points, values;
  Matrix level;  // the rows' shift, or the columns' bias
};

// Each own point sums over all other points.
enum class Pass : uint8_t {
  kProduct,  // the weights times the other side's values
  kOnline,   // the same, for rows. It chooses their shifts so that the sums stay in range.
  // The gradient of sum(weight * dot(own values, other values)) by the own points. The columns also
  // get that by their values.
  kRowGradient,
  kColumnGradient,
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
  // If not null, the squared distances as [entry][other][own]. They stand in for the points, and
  // there is one column. A gradient pass replaces them with the gradient by them.
  void* window;
  // These are dense, and null if they are not wanted.
  void *sums, *pulls;
  // For kOnline, its shifts and sums have these strides between entries. If `continues`, they hold
  // the result for earlier points.
  void* shifts;
  int64_t entry_stride;
  bool continues;
};

struct Plan {
  int64_t splits, others_per_split;
  int64_t workspace_bytes;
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
  void* grad;    // If not null, the gradient by the weights, which becomes that by the squares.
};

struct WeightsPlan {
  int64_t workspace_bytes = 0;
};

inline WeightsPlan plan(const WeightsProblem& /*problem*/, const Limits& /*limits*/) { return {}; }
void run(const WeightsProblem& problem, const WeightsPlan& plan, void* workspace,
         const Queue& queue);

}  // namespace hipgrad::hip::kernel_sums
