// Points with few features in shared memory, from where a thread reads a whole point at once.
#pragma once

#include "hip/common/constants.h"
#include "hip/distance/strategies.h"
#include "hip/points/norms.h"
#include "hip/points/point_loader.h"

namespace hipgrad::hip::distance {

// A thread uses kUsed features of a point. Adjacent threads may read points that are up to kApart
// apart.
template <class Real, int kUsed, int kApart = 1>
struct alignas(kVectorBytes) StagedStrip {
  static constexpr int kFeatures = Strip::of(kUsed, sizeof(Real)).features;
  static constexpr int kPoints = Strip::of(kFeatures, sizeof(Real)).staged;
  // A pitch of an odd number of vectors puts adjacent points in different banks.
  static constexpr int kPitch = (kFeatures / kVectorWidth<Real> | 1) * kVectorWidth<Real>;

  // One more vector of padding after every kApart points avoids bank conflicts between threads that
  // read kApart points apart.
  static constexpr int kGap = kApart > 1 ? kVectorWidth<Real> : 0;

  Real cell[kPoints * kPitch + kPoints / kApart * kGap];

  static HIPGRAD_DEVICE uint32_t offset_of(uint32_t point) {
    return point * kPitch + point / kApart * kGap;
  }

  // Reads point `first + later`. Unless `later` is 0, `first` must be a multiple of kApart.
  HIPGRAD_DEVICE Array<Real, kUsed> operator()(int first, int later = 0) const {
    constexpr int kRead = round_up(kUsed, kVectorWidth<Real>);
    const auto all = Vector<Real, kRead>::load(&cell[offset_of(first) + offset_of(later)]);
    Array<Real, kUsed> used;
#pragma unroll
    for (int f = 0; f < kUsed; ++f) used[f] = all[f];
    return used;
  }

  // Stages `count` points from index `first` on, with zeros for missing points and features. All
  // threads must call this function, which begins and ends with a barrier.
  HIPGRAD_DEVICE void stage(DType dtype, const Points& points, int64_t features, int64_t offset,
                            int64_t first, int count) {
    const int present = count_below(first, points.count, count);
    block_sync();
#pragma unroll 1
    for (int point = thread_in_loop(); point < count; point += kThreads) {
      PointLoader<Real, kFeatures> loader;
      loader.issue(points.data, dtype, offset + (first + point) * points.row_stride,
                   points.feature_stride, point < present ? static_cast<int>(features) : 0);
      Vector<Real, kFeatures>::of(loader.point(dtype)).store(&cell[offset_of(point)]);
    }
    block_sync();
  }
};

// On the host: calls `f` with the number of features that a kernel computes on. That is the padded
// size of 4, 8 or 16, but the most common case, Euclidean in float32, also has kernels for 2, 3, 6
// and 12.
template <class Op, class F>
void with_strip_features(int64_t features, F&& f) {
  using Real = typename Op::Real;
  using Norm = decltype(Op::norm);
  const int padded = Strip::of(features, sizeof(Real)).features;
  if constexpr (std::is_same_v<Norm, Euclidean<float>>) {
    const int fewer = features <= 2 ? 2 : padded / 4 * 3;
    if (features <= fewer) return with_constant<2, 3, 6, 12>(fewer, f);
  }
  if constexpr (Strip::takes(Op::kCostly, sizeof(Real))) {
    with_constant<4, 8, kMostStripFeatures>(padded, [&]<int kPadded>() {
      if constexpr (kPadded <= Strip::most_features(Norm::kCommon, sizeof(Real)))
        f.template operator()<kPadded>();
    });
  }
}

}  // namespace hipgrad::hip::distance
