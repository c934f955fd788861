// Computes the key of one query and one gallery point from their coordinates. A team of `lanes`
// adjacent lanes shares the work. All lanes of a wave must call these functions.
#pragma once

#include "hip/neighbours/search.h"
#include "hip/points/pair_sums.h"

namespace hipgrad::hip::neighbours {

HIPGRAD_DEVICE PairOfRows pair_of(const Search& search, const Query& query, int64_t point) {
  return {search.dtype,
          search.queries.data,
          search.gallery.data,
          query.offset,
          query.gallery_offset + point * search.gallery.row_stride,
          search.queries.feature_stride,
          search.gallery.feature_stride,
          search.features,
          search.vectorized};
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

template <class Real, bool kAngular, class Bits = BitsOfReal<Real>>
HIPGRAD_DEVICE Key<Bits> exact_key(const Search& search, const Query& query, int64_t point,
                                   int lanes) {
  const bool taken = query.takes(point);
  const auto index = static_cast<Bits>(point);
  if (!kAngular) {
    const Real sum = squared_distance<Real>(pair_of(search, query, point), taken, lanes);
    if (!taken || is_nan(sum)) return Key<Bits>::none();
    return {index, is_finite(sum) ? bit_cast<Bits>(sum)
                                  : overflowed_value<Bits>(search, query, static_cast<int>(point))};
  }
  const auto sums =
      sums_of_pair<Real, 3>(pair_of(search, query, point), taken, lanes,
                            [](auto& all, Real a, Real b) { add_products(all, a, b); });
  if (!taken) return Key<Bits>::none();
  const bool is_cosine = search.kind == Measure::kCosine;
  // The difference from 0 gives both zeros one sign.
  const Real distance = is_cosine ? cosine_distance(search, query, point, sums) : 0 - sums[0];
  if (is_nan(distance)) return Key<Bits>::none();
  return {index, is_cosine ? bit_cast<Bits>(distance) : ordered(distance)};
}

}  // namespace hipgrad::hip::neighbours
