// Copies a tile of points, of any layout and element type, into shared memory.
#pragma once

#include "hip/common/element.h"
#include "hip/common/tile_loader.h"
#include "hip/points/points.h"

namespace hipgrad::hip {

// The part of a Points that a tile covers.
struct Patch {
  int64_t offset;      // the offset of its first element
  int rows, features;  // how many of the tile's rows and features exist
  bool vectorized;
};

// Each row is padded by one vector, so that adjacent rows start in different banks.
template <class Real, int kRows, int kFeatures, int kThreads>
struct alignas(kVectorBytes) StagedPoints {
  static constexpr int kWidth = kVectorWidth<Real>;
  static constexpr int kPitch = kFeatures + kWidth;
  using Features = Vector<Real, kWidth>;

  Real cell[kRows * kPitch];

  HIPGRAD_DEVICE Features vector(int row, int feature) const {
    return Features::load(&cell[row * kPitch + feature]);
  }

  // Missing rows become zeros, and so do missing features up to the end of their vector. Later
  // features may keep stale values. All threads of the block must call this function, and then
  // await_copies() before the barrier.
  HIPGRAD_DEVICE void stage(const void* data, DType dtype, const Points& points, Patch patch) {
    with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
      const auto load = [&](const TileView<T>& view) {
        TileLoader<Target, kThreads, T> loader(thread_in_loop() % kThreads);
        loader.issue({cell}, view);
        loader.commit();
      };
      const T* first = static_cast<const T*>(data) + patch.offset;
      if (patch.vectorized) return load({first, points.row_stride, patch.rows, patch.features});
      // Adjacent threads take adjacent rows if rows are closer in memory than features are, or if
      // the features fit in one vector.
      const bool down = points.row_stride < points.feature_stride || patch.features <= kWidth;
      load({first, down ? points.feature_stride : points.row_stride,
            down ? patch.features : patch.rows, down ? patch.rows : patch.features, down,
            Way::kElements, down ? points.row_stride : points.feature_stride});
    });
  }

 private:
  struct Target {
    using Element = Real;
    static constexpr int kLines = kRows, kLength = kFeatures;

    Real* data;

    HIPGRAD_DEVICE Real* at(int row, int feature) const { return data + row * kPitch + feature; }
    HIPGRAD_DEVICE Real* below(int row, int feature, int down) const {
      return at(row + down, feature);
    }
    static constexpr int filled(int features) { return round_up(features, kWidth); }
  };
};

}  // namespace hipgrad::hip
