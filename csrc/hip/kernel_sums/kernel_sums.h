// The problems, plans and launchers for sums of a kernel function K over all pairs of points. Plain
// C++.
//
// The pair of row point i and column point j has the weight K(i, j). With a bias, the weights are a
// softmax: K(i, j) * exp(bias[j]) is divided by its sum over the row, and the columns' values count
// as ones. All arrays have one batch dimension.
//
// A row's sum is stored as its normalizer, which consists of two numbers: a shift, as in online
// softmax, and the sum of K(i, j) * exp(bias[j]) * 4^shift. A sharp kernel function magnifies the
// last bit of a squared distance, so a normalizer is valid only for bit-identical squared
// distances.
#pragma once

#include <cstdint>
#include <optional>

#include "hip/common/dtype.h"
#include "hip/kernel_sums/profiles.h"

namespace hipgrad::hip::kernel_sums {

// A strided array, indexed as [entry][point][column]. It is absent if `data` is null.
struct Matrix {
  const void* data;
  int64_t entry_stride, row_stride, column_stride;
};

struct Kernel {
  int profile;
  double lengthscale;
  // If present, this array holds the scales, which are the inverse lengthscales, and `lengthscale`
  // is 1. Each batch entry has either one scale, or one for each feature.
  Matrix scales{};
  bool scales_each_feature = false;
};

struct Side {
  int64_t count;
  Matrix points, values;
  Matrix level;  // the rows' normalizers, or the columns' bias
};

// In every pass, each point of one side (the own points) gets a sum over all points of the other
// side (the other points).
enum class Pass : uint8_t {
  kProduct,  // the weights times the other side's values
  kOnline,   // the rows' normalizers
  // These two passes give the gradient of sum(weight * dot(own values, other values)) with respect
  // to the own points. The column pass also gives the gradient with respect to the own values.
  kRowGradient,
  kColumnGradient,
  // Each row's contribution to the gradient of the lengthscales, except for a final factor that the
  // caller applies. This pass is like kRowGradient, but multiplies each term by its coordinate
  // difference once more. With a single lengthscale, it also sums over the features.
  kStretch,
};

inline constexpr int kMostColumns = 12;  // the most columns of values in one problem

// Whether points with this many features fit in a thread's registers.
constexpr bool fits_registers(int64_t features, DType dtype) {
  return features <= (dtype == DType::kFloat64 ? 8 : 32);
}

// The documented workspace's share for chunks, which leaves room for the distance operators' own.
int64_t most_chunk_bytes(int64_t input_bytes);
// Whether chunks should have whole rows, if a chunk has room for `fitting` of all `rows`.
bool suits_whole_rows(int64_t fitting, int64_t rows, int64_t features, const Limits& limits);

// The points stay in registers, or chunks of the distance matrix are stored, or matrix cores
// compute tiles of it that are not stored. The first and the last take a few columns of values at a
// time.
enum class Strategy : uint8_t { kRegisters, kChunks, kTiles };

constexpr int most_columns(Strategy strategy) {
  return strategy == Strategy::kTiles ? 1 : kMostColumns;
}

// For kTiles, a point must consist of aligned vectors of this many features, with zeros at its end.
inline constexpr int kTileVector = 4;

struct Problem {
  Strategy strategy;
  Kernel kernel;
  Pass pass;
  DType dtype;  // float32 or float64
  int64_t entries;
  int features, columns;
  Side own, other;
  std::optional<int64_t> self_offset;  // Own point i leaves out other point i + self_offset.
  // If not null, this is a chunk of squared distances, as [entry][row][column], which is read
  // instead of the points. There must then be one column of values. The only gradient pass over a
  // chunk is kColumnGradient, which overwrites it with the gradient with respect to the squared
  // radii.
  void* chunk;
  // These outputs, the sums and the gradients, are contiguous, and null if they are not wanted.
  // With a scale for each feature, the caller must still multiply the gradients by the squared
  // scales.
  void *sums, *gradients;
  // The outputs of kOnline. `normalizers` receives each row's normalizer. If `logs` is not null, it
  // receives each row's logsumexp. In both arrays, batch entries are `entry_rows` rows apart. If
  // `continues` is set, the normalizers already hold the result for earlier columns, and are
  // updated.
  void *normalizers, *logs;
  int64_t entry_rows;
  bool continues;

  int gradients_per_point() const {
    return pass == Pass::kStretch && !kernel.scales_each_feature ? 1 : features;
  }
};

// Chooses for a whole call, so `problem` may have any number of features and of columns.
Strategy strategy_for(const Problem& problem, const Limits& limits);

struct Plan {
  int64_t splits, others_per_split;
  int64_t workspace_bytes;
  int64_t parts_bytes = 0;      // The workspace starts with the points' parts, if it has any.
  int lanes = 0;                // If not 0, this many lanes share each row of a chunk of distances.
  bool has_warpgroups = false;  // for kTiles, whether they multiply with WGMMA
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// Turns a chunk of squared distances into weights. This serves problems with many columns of
// values, where a matrix product then multiplies the weights by the values.
struct WeightsProblem {
  Kernel kernel;
  DType dtype;
  int64_t entries, rows, columns;
  std::optional<int64_t> self_offset;
  void* chunk;  // The squared distances, which are overwritten with the weights.
  // If not null, this holds the gradient with respect to the weights, and is overwritten with the
  // gradient with respect to the squared radii.
  void* grad;
};

struct WeightsPlan {
  int64_t workspace_bytes = 0;
};

inline WeightsPlan plan(const WeightsProblem& /*problem*/, const Limits& /*limits*/) { return {}; }
void run(const WeightsProblem& problem, const WeightsPlan& plan, void* workspace,
         const Queue& queue);

// The distance operators cannot apply a separate lengthscale to each feature. For such
// lengthscales, this problem either computes a chunk of squared radii (squared distances in
// lengthscales), or reduces a chunk's gradient to the gradient of the lengthscales.
struct ScaledProblem {
  DType dtype;
  int64_t entries;
  int features;
  Side rows, columns;
  Matrix scales;
  // If `stretches` is null, the chunk receives the squared radii. Otherwise it is an input, and
  // holds the gradient with respect to the squared radii.
  void* chunk;
  // Indexed as [entry][feature], this is the sum over pairs of 2 * gradient * scale * difference^2.
  void* stretches;
};

Plan plan(const ScaledProblem& problem, const Limits& limits);
void run(const ScaledProblem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::kernel_sums
