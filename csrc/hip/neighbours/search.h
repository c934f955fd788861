// The kernel arguments that describe a search, and the device helpers that its kernels share.
#pragma once

#include <bit>

#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/neighbours/shortlist.h"

namespace hipgrad::hip::neighbours {

template <class Bits>
using RealOfBits = std::conditional_t<sizeof(Bits) == 4, float, double>;

template <class Real>
using BitsOfReal = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

template <class Bits>
inline constexpr Bits kInfinityBitsOf = std::bit_cast<Bits>(kInfinity<RealOfBits<Bits>>);
inline constexpr uint32_t kInfinityBits = kInfinityBitsOf<uint32_t>;

template <class Bits>
inline constexpr Bits kSignBit = ~(~Bits{0} >> 1);

// Maps a float of either sign to bits that have its order.
template <class Real>
HIPGRAD_DEVICE BitsOfReal<Real> ordered(Real x) {
  using Bits = BitsOfReal<Real>;
  const auto bits = bit_cast<Bits>(x);
  return bits ^ ((bits & kSignBit<Bits>) != 0 ? ~Bits{0} : kSignBit<Bits>);
}

template <class Bits>
HIPGRAD_DEVICE RealOfBits<Bits> from_ordered(Bits bits) {
  return bit_cast<RealOfBits<Bits>>(bits ^
                                    ((bits & kSignBit<Bits>) != 0 ? kSignBit<Bits> : ~Bits{0}));
}

// The key of a pair whose angular distance a filter cannot compute, because a norm is out of range.
// It is ordered(-infinity), so such a point is never ruled out.
template <class Bits>
inline constexpr Bits kUnknownKey = ~(kInfinityBitsOf<Bits> | kSignBit<Bits>);

struct Search {
  Measure::Kind kind;
  DType dtype;
  int features, k;
  Points queries, gallery;
  // For p=2 the keys are squared distances. Their root is taken on output, unless squared distances
  // were requested.
  bool keys_are_squares, takes_root;
  bool vectorized;  // whether query and gallery rows allow aligned vector loads
  bool excludes_self;
  int64_t self_offset;
  const int64_t *lengths, *query_lengths;
  void *distances, *unrounded;
  int64_t* indices;
  Divider by_queries;
  Indexer<2> batch;

  Search(const Problem& problem, const Limits& limits)
      : kind(problem.measure.kind),
        dtype(problem.dtype),
        features(static_cast<int>(problem.features)),
        k(problem.k),
        queries(problem.queries),
        gallery(problem.gallery),
        keys_are_squares(kind == Measure::kMinkowski && problem.measure.metric.p == 2),
        takes_root(keys_are_squares && !problem.measure.metric.squared),
        vectorized(
            is_vectorized(queries, 0, kVectorBytes / size_of(dtype), dtype, 0, problem.batch) &&
            is_vectorized(gallery, 0, kVectorBytes / size_of(dtype), dtype, 1, problem.batch)),
        excludes_self(problem.excludes_self),
        self_offset(problem.self_offset),
        lengths(problem.lengths),
        query_lengths(problem.query_lengths),
        distances(problem.distances),
        unrounded(problem.unrounded),
        indices(problem.indices),
        by_queries(queries.count, problem.query_count(), limits),
        batch(problem.batch, limits) {}

  HIPGRAD_DEVICE int points_of(int64_t entry) const {
    const auto all = static_cast<int>(gallery.count);
    return lengths != nullptr ? count_below(0, lengths[entry], all) : all;
  }
  HIPGRAD_DEVICE int64_t queries_of(int64_t entry) const {
    const int64_t all = queries.count;
    return query_lengths != nullptr ? std::min(+query_lengths[entry], +all) : all;
  }
};

// One query. Its number counts the queries of all batch entries.
struct Query {
  int64_t number, offset, gallery_offset;
  bool is_padding;
  int points;  // the number of valid points in this query's gallery, which is 0 for padding
  int self;    // the point to leave out, or -1

  HIPGRAD_DEVICE Query(const Search& search, int64_t entry, int64_t row)
      : number(entry * search.queries.count + row), is_padding(row >= search.queries_of(entry)) {
    const auto base = search.batch(entry);
    offset = base[Problem::kQueries] + row * search.queries.row_stride;
    gallery_offset = base[Problem::kGallery];
    points = is_padding ? 0 : search.points_of(entry);
    const int64_t own = row + search.self_offset;
    self = search.excludes_self && own >= 0 && own < points ? static_cast<int>(own) : -1;
  }

  static HIPGRAD_DEVICE Query numbered(const Search& search, int64_t number) {
    const Divider::Result place = search.by_queries(number);
    return {search, place.quotient, place.remainder};
  }

  HIPGRAD_DEVICE bool takes(int64_t point) const { return point < points && point != self; }
};

// If a squared distance overflows, it is recomputed from coordinates that are multiplied by this
// scale. The key's value is then the bits of infinity plus the bits of that scaled square, so such
// keys sort after all finite keys, and still in order of distance.
template <class Real>
inline constexpr Real kOverflowScale = sizeof(Real) == 4 ? 0x1p-80 : 0x1p-600;

template <class Real>
HIPGRAD_DEVICE Real coordinate(const Search& search, const Points& side, int64_t row, int feature) {
  return load_as<Real>(side.data, search.dtype, row + feature * side.feature_stride);
}

template <class Bits>
HIPGRAD_DEVICE Bits overflowed_value(const Search& search, const Query& query, int point) {
  using Real = RealOfBits<Bits>;
  const int64_t row = query.gallery_offset + point * search.gallery.row_stride;
  Real sum = 0;
#pragma unroll 1
  for (int f = 0; f < search.features; ++f) {
    const Real delta =
        coordinate<Real>(search, search.queries, query.offset, f) * kOverflowScale<Real> -
        coordinate<Real>(search, search.gallery, row, f) * kOverflowScale<Real>;
    sum += delta * delta;
  }
  return kInfinityBitsOf<Bits> + bit_cast<Bits>(sum);
}

template <class Real>
HIPGRAD_DEVICE bool has_nan(const Search& search, const Query& query) {
  bool found = false;
#pragma unroll 1
  for (int f = 0; f < search.features && !found && !query.is_padding; ++f) {
    const Real x = coordinate<Real>(search, search.queries, query.offset, f);
    found = is_nan(x);
  }
  return found;
}

// Writes one neighbour's distance and index. The distance of a missing neighbour is infinity, or
// NaN if the query has a NaN coordinate. A query with a NaN has no neighbours at all, so the
// coordinates are checked only if `nearest` is missing too.
template <class Bits>
HIPGRAD_DEVICE void store_neighbour(const Search& search, int64_t query, int rank, Key<Bits> key,
                                    Key<Bits> nearest) {
  using Real = RealOfBits<Bits>;
  const bool overflowed = key.value >= kInfinityBitsOf<Bits>;
  Real distance = overflowed ? kInfinity<Real> : bit_cast<Real>(key.value);
  if (search.takes_root && key.exists()) {
    distance = sqrt(bit_cast<Real>(key.value - (overflowed ? kInfinityBitsOf<Bits> : 0))) *
               (overflowed ? 1 / kOverflowScale<Real> : 1);
  }
  if (search.kind == Measure::kInnerProduct && key.exists()) distance = from_ordered(key.value);
  if (!nearest.exists() && has_nan<Real>(search, Query::numbered(search, query)))
    distance = std::numeric_limits<Real>::quiet_NaN();
  const int64_t at = query * search.k + rank;
  store_as(search.distances, search.dtype, at, distance);
  if (search.unrounded != nullptr) static_cast<Real*>(search.unrounded)[at] = distance;
  search.indices[at] = key.exists() ? static_cast<int64_t>(key.index) : -1;
}

}  // namespace hipgrad::hip::neighbours
