// Computes the key of one query and one gallery point from their coordinates. A team of `lanes`
// adjacent lanes shares the work. All lanes of a wave must call these functions.
#pragma once

#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {

// Sums over the features, where `add(sums, a, b)` adds the terms of one feature. Every lane of the
// team gets the sums, which are 0 unless `wanted`.
template <class Real, size_t kSums, class Add>
HIPGRAD_DEVICE Array<Real, kSums> sums_of_pair(const Search& search, const Query& query,
                                               int64_t point, bool wanted, int lanes, Add add) {
  using Sums = Array<Real, kSums>;
  const int lane = threadIdx.x & (lanes - 1);
  Sums sums{};
  with_stored<Real>(search.dtype, [&]<class T>(Tag<T>) {
    if (!wanted) return;
    constexpr int kWidth = kVectorWidth<T>;
    const T* a = static_cast<const T*>(search.queries.data) + query.offset;
    const T* b = static_cast<const T*>(search.gallery.data) + query.gallery_offset +
                 point * search.gallery.row_stride;
    // The vectorized loop and the scalar loop add the same terms in the same order, so the result
    // does not depend on the layout.
    const int whole = search.vectorized ? search.features / kWidth * kWidth : 0;
    int first = lane * kWidth;
#pragma unroll 4
    for (; first < whole; first += lanes * kWidth) {
      const auto left = Vector<T, kWidth>::load(a + first),
                 right = Vector<T, kWidth>::load(b + first);
      Sums part{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) add(part, left[e], right[e]);
      sums = Plus{}(sums, part);
    }
#pragma unroll 1
    for (; first < search.features; first += lanes * kWidth) {
      Sums part{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const int f = std::min(first + e, search.features - 1);
        const Real x = widen(a[f * search.queries.feature_stride]),
                   y = widen(b[f * search.gallery.feature_stride]);
        if (f == first + e) add(part, x, y);
      }
      sums = Plus{}(sums, part);
    }
  });
  return reduce_lanes(sums, lanes, Plus{});
}

// The inner product of two rows, and their squared norms.
template <class Real>
HIPGRAD_DEVICE void add_products(Array<Real, 3>& sums, Real a, Real b) {
  sums = {{fma(a, b, sums[0]), fma(a, a, sums[1]), fma(b, b, sums[2])}};
}

// The same sums after each row was scaled by a power of two, which brings its squares into range.
// One lane does all the work.
template <class Real>
HIPGRAD_DEVICE Array<Real, 3> rescaled_products(const Search& search, const Query& query,
                                                int64_t point) {
  const int64_t row = query.gallery_offset + point * search.gallery.row_stride;
  const auto both = [&](int f) {
    return Array<Real, 2>{{coordinate<Real>(search, search.queries, query.offset, f),
                           coordinate<Real>(search, search.gallery, row, f)}};
  };
  Array<Real, 2> scales{{kSmallest<Real>, kSmallest<Real>}};
#pragma unroll 1
  for (int f = 0; f < search.features; ++f) {
    const auto x = both(f);
    scales = {{fmax(scales[0], fabs(x[0])), fmax(scales[1], fabs(x[1]))}};
  }
  for (Real& scale : scales.item) scale = 1 / power_of_two_below(fmin(scale, kLargest<Real> / 4));
  Array<Real, 3> total{}, recent{};
#pragma unroll 1
  for (int f = 0; f < search.features; ++f) {
    const auto x = both(f);
    add_products(recent, x[0] * scales[0], x[1] * scales[1]);
#pragma unroll
    for (int n = 0; n < 3; ++n) fold(total[n], recent[n]);
  }
  return Plus{}(total, recent);
}

// Returns 1 - cos. It is exactly 0 for equal rows, and 1 for a zero row.
template <class Real>
HIPGRAD_DEVICE Real cosine_distance(const Search& search, const Query& query, int64_t point,
                                    Array<Real, 3> sums) {
  constexpr Real kLeast = sizeof(Real) == 4 ? 1e-18 : 1e-150, kMost = 1 / kLeast;
  if (fmin(sums[1], sums[2]) < kLeast || fmax(sums[1], sums[2]) > kMost)
    sums = rescaled_products<Real>(search, query, point);
  const Real squares = sums[1] * sums[2];
  const Real distance = 1 - sums[0] / (squares == 0 ? 1 : sqrt(squares));
  return distance < 0 ? 0 : distance > 2 ? 2 : distance;
}

// float64 has filters only for the angular distances.
template <class Real, class Bits = BitsOfReal<Real>>
HIPGRAD_DEVICE Key<Bits> exact_key(const Search& search, const Query& query, int64_t point,
                                   int lanes) {
  const bool taken = query.takes(point);
  const auto index = static_cast<Bits>(point);
  if (sizeof(Real) == 4 && search.kind == Measure::kMinkowski) {
    const Real sum = sums_of_pair<Real, 1>(
        search, query, point, taken, lanes,
        [](auto& sums, Real a, Real b) { sums[0] = fma(a - b, a - b, sums[0]); })[0];
    if (!taken || sum != sum) return Key<Bits>::none();
    return {index, is_finite(sum) ? bit_cast<Bits>(sum)
                                  : overflowed_value<Bits>(search, query, static_cast<int>(point))};
  }
  const auto sums =
      sums_of_pair<Real, 3>(search, query, point, taken, lanes,
                            [](auto& all, Real a, Real b) { add_products(all, a, b); });
  if (!taken) return Key<Bits>::none();
  const bool is_cosine = search.kind == Measure::kCosine;
  // The difference from 0 gives both zeros one sign.
  const Real distance = is_cosine ? cosine_distance(search, query, point, sums) : 0 - sums[0];
  if (distance != distance) return Key<Bits>::none();
  return {index, is_cosine ? bit_cast<Bits>(distance) : ordered(distance)};
}

}  // namespace hipgrad::hip::neighbours
