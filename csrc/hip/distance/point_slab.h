// A lane's share of a slab of a point's features, for the kernels that gather points.
#pragma once

#include "hip/common/element.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// kLanes lanes share the slab, and each has kFeatures of it, from its feature `first` on.
template <class T, bool kVectorized, int kLanes, int kFeatures>
struct Slab {
  static constexpr int kWidth = std::min(kVectorWidth<T>, kFeatures), kVectors = kFeatures / kWidth;
  using Loaded = Array<Vector<T, kWidth>, kVectors>;

  int first, features;

  HIPGRAD_DEVICE int feature(int f) const {
    return first + f / kWidth * kWidth * kLanes + f % kWidth;
  }

  // In place of a feature past the end, it reads one that exists.
  HIPGRAD_DEVICE Loaded load(const Points& points, int64_t offset) const {
    const T* const point = static_cast<const T*>(points.data) + offset;
    Loaded loaded;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kVectorized) {
        loaded[v] = loaded[v].load(point + std::min(feature(v * kWidth), features - kWidth));
      } else {
        int f = v * kWidth;
        loaded[v] = loaded[v].gather(
            [&] { return point + std::min(feature(f++), features - 1) * points.feature_stride; });
      }
    }
    return loaded;
  }
};

// Whether both sides allow vectorized slabs.
inline bool has_vectorized_slabs(const PointProblem& problem) {
  const auto is_aligned = [&](const Points& points, size_t operand) {
    return is_vectorized(points, problem.features, kVectorBytes / size_of(problem.dtype),
                         problem.dtype, operand, problem.kept);
  };
  return is_aligned(problem.own, PointProblem::kOwn) &&
         is_aligned(problem.other, PointProblem::kOther);
}

}  // namespace hipgrad::hip::distance
