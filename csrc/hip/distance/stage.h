// Copies a tile of points, of any layout and element type, into shared memory.
#pragma once

#include "hip/common/pack.h"
#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// Whether every group of `group` features is one aligned access, in every batch entry.
template <class... Batches>
bool is_packed(const Points& points, int64_t features, DType dtype, size_t operand,
               const Batches&... batches) {
  const int group = kAccessBytes / size_of(real_of(dtype));
  const int bytes = group * size_of(dtype);
  return points.feature_stride == 1 && features % group == 0 && points.row_stride % group == 0 &&
         is_aligned(points.data, bytes) && is_aligned(points.direction, bytes) &&
         is_aligned(points.second_direction, bytes) && (steps_by(batches, operand, group) && ...);
}

// The part of a Points that a tile covers.
struct Patch {
  int64_t offset;      // of its first element
  int rows, features;  // that exist
  bool packed;
};

// Rows are an access longer than their data, so that neighbouring rows start in different banks.
template <class Real, int kRows, int kFeatures>
struct alignas(kAccessBytes) StagedPoints {
  static constexpr int kGroup = kPerAccess<Real>;
  static constexpr int kPitch = kFeatures + kGroup;
  using Group = Pack<Real, kGroup>;

  Real cell[kRows * kPitch];

  HIPGRAD_DEVICE Group group(int row, int feature) const {
    return Group::load(&cell[row * kPitch + feature]);
  }

  // Missing rows become zeros, and so do missing features up to the end of their group. Later
  // features may be left as they were. All threads of the block call it, and await_copies() before
  // the barrier.
  HIPGRAD_DEVICE void stage(const void* data, DType dtype, const Points& points, Patch patch) {
    with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
      const T* source = static_cast<const T*>(data) + patch.offset;
      patch.packed ? stage_groups(source, points, patch) : stage_elements(source, points, patch);
    });
  }

 private:
  template <class T>
  HIPGRAD_DEVICE void stage_groups(const T* source, const Points& points, Patch patch) {
    constexpr int kAcross = kFeatures / kGroup;
    constexpr int kDown = kThreads / kAcross;
    constexpr int kRounds = ceil_div(kRows, kDown);
    const int row = threadIdx.x / kAcross;
    const int feature = threadIdx.x % kAcross * kGroup;
    if (row >= kRows || feature >= patch.features) return;
    source += row * points.row_stride + feature;
    if constexpr (std::is_same_v<T, Real>) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round, source += kDown * points.row_stride) {
        copy_async(&cell[(row + round * kDown) * kPitch + feature], source,
                   row + round * kDown < patch.rows ? kAccessBytes : 0);
      }
      return;
    }
    Pack<T, kGroup> loaded[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round, source += kDown * points.row_stride) {
      if (row + round * kDown < patch.rows) loaded[round] = Pack<T, kGroup>::load(source);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Group::of(loaded[round].values()).store(&cell[(row + round * kDown) * kPitch + feature]);
    }
  }

  // Neighbouring threads take neighbouring features, or neighbouring rows where those are closer in
  // memory or the features are too few. Either way a thread then walks with a constant stride.
  template <class T>
  HIPGRAD_DEVICE void stage_elements(const T* source, const Points& points, Patch patch) {
    constexpr int kBatch = kRows * kFeatures / kThreads < 8 ? 1 : 8;  // loads in flight
    const int thread = threadIdx.x;
    const bool down = points.row_stride < points.feature_stride || patch.features <= kGroup;
    const int row = down ? thread % kRows : thread / kFeatures;
    const int feature = down ? thread / kRows : thread % kFeatures;
    const int hop = down ? kThreads / kRows : kThreads / kFeatures;
    const int64_t source_hop = hop * (down ? points.feature_stride : points.row_stride);
    const int cell_hop = down ? hop : hop * kPitch;
    const int end = down ? round_up(patch.features, kGroup) : kRows;
    const bool inside = row < patch.rows && feature < patch.features;
    const int present = !inside ? 0 : down ? patch.features : patch.rows;

    source += row * points.row_stride + feature * points.feature_stride;
    Real* target = &cell[row * kPitch + feature];
#pragma unroll 1
    for (int place = down ? feature : row; place < end; place += kBatch * hop) {
      T loaded[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b, source += source_hop) {
        if (place + b * hop < present) loaded[b] = *source;
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b, target += cell_hop) {
        if (place + b * hop < end) *target = widen(loaded[b]);
      }
    }
  }
};

}  // namespace hipgrad::hip::distance
