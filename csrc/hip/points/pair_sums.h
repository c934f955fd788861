// Sums over the features of one pair of points, straight from global memory.
#pragma once

#include "hip/common/reduce.h"
#include "hip/points/points.h"

namespace hipgrad::hip {

// Where the two points are, and how many features they have from there on.
struct PairOfRows {
  DType dtype;
  const void *a, *b;
  int64_t a_offset, b_offset, a_stride, b_stride;
  int features;
  bool vectorized;  // whether both allow aligned vector loads
};

// `add(sums, a, b)` adds the terms of one feature. A team of `lanes` adjacent lanes shares the
// work, and each of them gets the sums, which are 0 unless `wanted`. All lanes of a wave must call
// this.
template <class Real, size_t kSums, class Add>
HIPGRAD_DEVICE Array<Real, kSums> sums_of_pair(const PairOfRows& pair, bool wanted, int lanes,
                                               Add add) {
  using Sums = Array<Real, kSums>;
  // A caller's loop would otherwise keep the addresses for all three types in registers.
  const int team = opaque(lanes), lane = opaque(threadIdx.x) & (team - 1);
  Sums sums{};
  with_stored<Real>(pair.dtype, [&]<class T>(Tag<T>) {
    if (!wanted) return;
    constexpr int kWidth = kVectorWidth<T>;
    const T* a = static_cast<const T*>(pair.a) + pair.a_offset;
    const T* b = static_cast<const T*>(pair.b) + pair.b_offset;
    // The vectorized loop and the scalar loop add the same terms in the same order, so the result
    // does not depend on the layout.
    const int whole = pair.vectorized ? pair.features / kWidth * kWidth : 0;
    int first = lane * kWidth;
#pragma unroll 4
    for (; first < whole; first += team * kWidth) {
      const auto left = Vector<T, kWidth>::load(a + first),
                 right = Vector<T, kWidth>::load(b + first);
      Sums part{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) add(part, left[e], right[e]);
      sums = Plus{}(sums, part);
    }
#pragma unroll 1
    for (; first < pair.features; first += team * kWidth) {
      // Past the end, the last coordinates are read again, so that no branch separates the loads.
      const int present = pair.features - first;
      const T *x = a + first * pair.a_stride, *y = b + first * pair.b_stride;
      Sums part{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const Real left = widen(*x), right = widen(*y);
        if (e < present) add(part, left, right);
        if (e + 1 < present) x += pair.a_stride, y += pair.b_stride;
      }
      sums = Plus{}(sums, part);
    }
  });
  return reduce_lanes(sums, lanes, Plus{});
}

template <class Real>
HIPGRAD_DEVICE Real squared_distance(const PairOfRows& pair, bool wanted, int lanes) {
  return sums_of_pair<Real, 1>(pair, wanted, lanes, [](auto& sums, Real a, Real b) {
    sums[0] = fma(a - b, a - b, sums[0]);
  })[0];
}

// The same in one thread, in the order of the features and with a fold() after every kFolded terms.
// So it has the bits that a tile of pairs gets.
template <class Real, int kFolded>
HIPGRAD_DEVICE Real squared_distance_in_order(const PairOfRows& pair) {
  Real total = 0, recent = 0;
  const auto add = [&](Real delta) { recent = fma(delta, delta, recent); };
  with_stored<Real>(pair.dtype, [&]<class T>(Tag<T>) {
    constexpr int kWidth = kVectorWidth<T>;
    const T* a = static_cast<const T*>(pair.a) + pair.a_offset;
    const T* b = static_cast<const T*>(pair.b) + pair.b_offset;
#pragma unroll 1
    for (int f = 0; f < pair.features;) {
      if (f > 0) fold(total, recent);
      const int end = std::min(f + kFolded, pair.features);
      const int whole = pair.vectorized ? end / kWidth * kWidth : 0;
#pragma unroll 4
      for (; f < whole; f += kWidth) {
        const auto left = Vector<T, kWidth>::load(a + f), right = Vector<T, kWidth>::load(b + f);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) add(left[e] - right[e]);
      }
#pragma unroll 4
      for (; f < end; ++f) add(widen(a[f * pair.a_stride]) - widen(b[f * pair.b_stride]));
    }
  });
  return total + recent;
}

}  // namespace hipgrad::hip
