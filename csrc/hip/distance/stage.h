// Copies a tile of points, of any layout and element type, into shared memory.
#pragma once

#include "hip/common/element.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// Whether the features consist of aligned vectors, in every batch entry.
template <class... Batches>
bool is_vectorized(const Points& points, int64_t features, DType dtype, size_t operand,
                   const Batches&... batches) {
  const int width = kVectorBytes / size_of(real_of(dtype));
  const int bytes = width * size_of(dtype);
  return points.feature_stride == 1 && features % width == 0 && points.row_stride % width == 0 &&
         is_aligned(points.data, bytes) && is_aligned(points.direction, bytes) &&
         is_aligned(points.second_direction, bytes) && (steps_by(batches, operand, width) && ...);
}

// The part of a Points that a tile covers.
struct Patch {
  int64_t offset;      // the offset of its first element
  int rows, features;  // how many of them exist
  bool vectorized;
};

// Rows are a vector longer than their data, so that neighbouring rows start in different banks.
template <class Real, int kRows, int kFeatures>
struct alignas(kVectorBytes) StagedPoints {
  static constexpr int kWidth = kVectorWidth<Real>;
  static constexpr int kPitch = kFeatures + kWidth;
  using Features = Vector<Real, kWidth>;

  Real cell[kRows * kPitch];

  HIPGRAD_DEVICE Features vector(int row, int feature) const {
    return Features::load(&cell[row * kPitch + feature]);
  }

  // Missing rows become zeros, and so do missing features up to the end of their vector. Later
  // features may be left as they were. All threads of the block call it, and call await_copies()
  // before the barrier.
  HIPGRAD_DEVICE void stage(const void* data, DType dtype, const Points& points, Patch patch) {
    with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
      const T* source = static_cast<const T*>(data) + patch.offset;
      patch.vectorized ? stage_vectors(source, points, patch)
                       : stage_elements(source, points, patch);
    });
  }

 private:
  template <class T>
  HIPGRAD_DEVICE void stage_vectors(const T* source, const Points& points, Patch patch) {
    constexpr int kAcross = kFeatures / kWidth;
    constexpr int kDown = kThreads / kAcross;
    constexpr int kRounds = ceil_div(kRows, kDown);
    const int row = threadIdx.x / kAcross;
    const int feature = threadIdx.x % kAcross * kWidth;
    if (row >= kRows || feature >= patch.features) return;
    source += row * points.row_stride + feature;
    if constexpr (std::is_same_v<T, Real>) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round, source += kDown * points.row_stride) {
        copy_async(&cell[(row + round * kDown) * kPitch + feature], source,
                   row + round * kDown < patch.rows ? kVectorBytes : 0);
      }
      return;
    }
    Vector<T, kWidth> loaded[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += kDown * points.row_stride) {
      if (row + round * kDown < patch.rows) loaded[round] = Vector<T, kWidth>::load(source);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Features::of(loaded[round].values()).store(&cell[(row + round * kDown) * kPitch + feature]);
    }
  }

  // Neighbouring threads take neighbouring features, or neighbouring rows where those are closer in
  // memory or the features are too few. Either way a thread then walks with a constant stride.
  template <class T>
  HIPGRAD_DEVICE void stage_elements(const T* source, const Points& points, Patch patch) {
    constexpr int kBatch = kRows * kFeatures / kThreads < 8 ? 1 : 8;  // loads in flight
    const int thread = threadIdx.x;
    const bool down = points.row_stride < points.feature_stride || patch.features <= kWidth;
    const int row = down ? thread % kRows : thread / kFeatures;
    const int feature = down ? thread / kRows : thread % kFeatures;
    const int step = down ? kThreads / kRows : kThreads / kFeatures;
    const int64_t source_stride = step * (down ? points.feature_stride : points.row_stride);
    const int cell_stride = down ? step : step * kPitch;
    const int end = down ? round_up(patch.features, kWidth) : kRows;
    const bool inside = row < patch.rows && feature < patch.features;
    const int present = !inside ? 0 : down ? patch.features : patch.rows;

    source += row * points.row_stride + feature * points.feature_stride;
    Real* target = &cell[row * kPitch + feature];
#pragma unroll 1
    for (int index = down ? feature : row; index < end; index += kBatch * step) {
      T loaded[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b, source += source_stride) {
        if (index + b * step < present) loaded[b] = *source;
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b, target += cell_stride) {
        if (index + b * step < end) *target = widen(loaded[b]);
      }
    }
  }
};

}  // namespace hipgrad::hip::distance
