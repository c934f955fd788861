// Points with few features in shared memory, from where a thread reads a whole point at once.
#pragma once

#include "hip/common/constants.h"
#include "hip/common/raw_values.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

template <class Real, int kFeatures>
struct alignas(kVectorBytes) StagedStrip {
  static constexpr int kPoints = Strip::of(kFeatures, sizeof(Real)).staged;
  // An odd number of vectors puts neighbouring points in different banks.
  static constexpr int kPitch = (kFeatures / kVectorWidth<Real> | 1) * kVectorWidth<Real>;

  Real cell[kPoints * kPitch];

  HIPGRAD_DEVICE Array<Real, kFeatures> operator[](int point) const {
    return Vector<Real, kFeatures>::load(&cell[point * kPitch]).values();
  }

  // Stages `count` points from number `first` on, with zeros for missing points and features. All
  // threads call it, and it has barriers at both ends.
  HIPGRAD_DEVICE void stage(DType dtype, const Points& points, int64_t features, int64_t offset,
                            int64_t first, int count) {
    constexpr int kDown = kThreads / kFeatures, kBatch = std::min(kPoints / kDown, 8);
    const int feature = thread_in_loop() % kFeatures, down = thread_in_loop() / kFeatures;
    const int present = feature < features ? count_below(first, points.count, count) : 0;
    offset += (first + down) * points.row_stride + feature * points.feature_stride;
    __syncthreads();
#pragma unroll 1
    for (int point = down; point < count; point += kBatch * kDown) {
      RawValues<Real, kBatch> raw;
      raw.load(points.data, dtype, [&](auto* source, auto read) {
#pragma unroll
        for (int b = 0; b < kBatch; ++b, offset += kDown * points.row_stride)
          read(b, source + offset, point + b * kDown < present);
      });
      const auto values = raw.widened(dtype);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) cell[(point + b * kDown) * kPitch + feature] = values[b];
    }
    __syncthreads();
  }
};

// On the host: calls `f` with the strip's number of features.
template <class F>
void with_strip_features(const Strip& strip, F&& f) {
  with_constant<4, 8, kMostStripFeatures>(strip.features, f);
}

}  // namespace hipgrad::hip::distance
