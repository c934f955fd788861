// A set of points and a metric, as the distances, the neighbours and the sums over pairs describe
// them. Plain C++.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "hip/common/dims.h"
#include "hip/common/dtype.h"
#include "hip/common/integer.h"

namespace hipgrad::hip {

inline constexpr int64_t kAlignment = 256;  // of each array in a workspace

struct Metric {
  double p;
  bool squared;

  constexpr bool is_max() const { return p == std::numeric_limits<double>::infinity(); }
  // Whether the distance is a plain sum over features, with no root. Only the derivatives of the
  // other metrics need the distance itself.
  bool is_sum() const { return p == 0 || p == 1 || squared; }
  constexpr bool is_common() const { return p == 1 || p == 2; }  // as the norms' kCommon
  bool is_piecewise_linear() const { return p == 0 || p == 1 || is_max(); }
  bool needs_pow() const {
    return !(is_piecewise_linear() || p == 1.5 || p == 2 || p == 3 || p == 4);
  }
};

struct Points {
  const void* data;
  // The direction along which a derivative is taken, with the same strides as `data`. It is null
  // for the distance and for the gradient.
  const void* direction;
  int64_t count, row_stride, feature_stride;
  // If this is not null, a pair's value is its second derivative along both directions.
  const void* second_direction = nullptr;

  // Plane 0 is the points, and planes 1 and 2 are the directions.
  constexpr const void* plane(int index) const {
    return index == 0 ? data : index == 1 ? direction : second_direction;
  }
  bool operator==(const Points&) const = default;
};

inline bool are_same(const Points& a, const Points& b, const Dims<2>& batch) {
  const auto alike = [](const Dim<2>& dim) { return dim.stride[0] == dim.stride[1]; };
  return a == b && std::ranges::all_of(batch, alike);
}

// A condensed array, as in pdist, holds only the pairs with column > row. Its row points are a
// prefix of its column points (usually all of them).
constexpr int64_t pair_count(int64_t rows, int64_t columns, bool condensed) {
  return rows * columns - (condensed ? rows * (rows + 1) / 2 : 0);
}

// Whether each point's first `features` can be read as aligned vectors of `width` elements, in
// every batch entry.
template <class... Batches>
bool is_vectorized(const Points& points, int64_t features, int width, DType dtype, size_t operand,
                   const Batches&... batches) {
  const int bytes = width * size_of(dtype);
  return points.feature_stride == 1 && features % width == 0 && points.row_stride % width == 0 &&
         is_aligned(points.data, bytes) && is_aligned(points.direction, bytes) &&
         is_aligned(points.second_direction, bytes) && (steps_by(batches, operand, width) && ...);
}

}  // namespace hipgrad::hip
