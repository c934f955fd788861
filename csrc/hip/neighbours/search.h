// A search as its kernels take it, and one query's view of it.
#pragma once

#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/neighbours/shortlist.h"

namespace hipgrad::hip::neighbours {

inline constexpr uint32_t kInfinityBits = 0x7f800000;

struct Search {
  DType dtype;
  int features, k;
  Points queries, gallery;
  bool squared;
  bool vectorized;  // whether the rows of both sides start with aligned vectors
  bool excludes_self;
  int64_t self_offset;
  const int64_t* lengths;
  void *distances, *unrounded;
  int64_t* indices;
  Divider by_queries;
  Indexer<3> batch;

  Search(const Problem& problem, const Limits& limits)
      : dtype(problem.dtype),
        features(static_cast<int>(problem.features)),
        k(problem.k),
        queries(problem.queries),
        gallery(problem.gallery),
        squared(problem.metric.squared),
        vectorized(
            is_vectorized(queries, 0, kVectorBytes / size_of(dtype), dtype, 0, problem.batch) &&
            is_vectorized(gallery, 0, kVectorBytes / size_of(dtype), dtype, 1, problem.batch)),
        excludes_self(problem.excludes_self),
        self_offset(problem.self_offset),
        lengths(problem.lengths),
        distances(problem.distances),
        unrounded(problem.unrounded),
        indices(problem.indices),
        by_queries(queries.count, problem.query_count(), limits),
        batch(problem.batch, limits) {}
};

// A query, numbered over all batch entries.
struct Query {
  int64_t number, offset, gallery_offset;
  int points;  // the real ones of its gallery
  int self;    // the point to leave out, or -1

  HIPGRAD_DEVICE Query(const Search& search, int64_t query) : number(query) {
    const Divider::Result place = search.by_queries(query);
    const auto base = search.batch(place.quotient);
    offset = base[Problem::kQueries] + place.remainder * search.queries.row_stride;
    gallery_offset = base[Problem::kGallery];
    points = static_cast<int>(search.gallery.count);
    if (search.lengths != nullptr)
      points = count_below(0, search.lengths[base[Problem::kLengths]], points);
    const int64_t own = place.remainder + search.self_offset;
    self = search.excludes_self && own >= 0 && own < points ? static_cast<int>(own) : -1;
  }

  HIPGRAD_DEVICE bool takes(int64_t point) const { return point < points && point != self; }
};

// The value of a key whose squared distance overflows is kInfinityBits, plus the bits of the square
// of this share of the distance. So such keys still order by distance.
inline constexpr float kOverflowScale = 0x1p-80F;

HIPGRAD_DEVICE uint32_t overflowed_value(const Search& search, const Query& query, int point) {
  const int64_t row = query.gallery_offset + point * search.gallery.row_stride;
  float sum = 0;
#pragma unroll 1
  for (int f = 0; f < search.features; ++f) {
    const float a = load_as<float>(search.queries.data, search.dtype,
                                   query.offset + f * search.queries.feature_stride);
    const float b =
        load_as<float>(search.gallery.data, search.dtype, row + f * search.gallery.feature_stride);
    const float delta = a * kOverflowScale - b * kOverflowScale;
    sum += delta * delta;
  }
  return kInfinityBits + bit_cast<uint32_t>(sum);
}

// Writes a neighbour. With `takes_root`, the key holds a squared distance and the result does not.
template <class Bits>
HIPGRAD_DEVICE void store_neighbour(const Search& search, int64_t query, int rank, Key<Bits> key,
                                    bool takes_root) {
  using Real = std::conditional_t<sizeof(Bits) == 4, float, double>;
  Real distance = key.exists() ? bit_cast<Real>(key.value) : kInfinity<Real>;
  if constexpr (sizeof(Bits) == 4) {
    const bool overflowed = key.exists() && key.value >= kInfinityBits;
    if (overflowed)
      distance = takes_root ? bit_cast<float>(key.value - kInfinityBits) : kInfinity<float>;
    if (takes_root) distance = sqrtf(distance) * (overflowed ? 1 / kOverflowScale : 1);
  }
  const int64_t at = query * search.k + rank;
  store_as(search.distances, search.dtype, at, distance);
  if (search.unrounded != nullptr) static_cast<Real*>(search.unrounded)[at] = distance;
  search.indices[at] = key.exists() ? static_cast<int64_t>(key.index) : -1;
}

// The two least of many integers.
template <class Integer>
struct TwoLeast {
  Integer first = std::numeric_limits<Integer>::max(), second = first;

  HIPGRAD_DEVICE void add(Integer x) {
    second = std::min(second, std::max(first, x));
    first = std::min(first, x);
  }
  // `low` must not be above `high`.
  HIPGRAD_DEVICE void add(Integer low, Integer high) {
    second = std::min(std::min(second, high), std::max(first, low));
    first = std::min(first, low);
  }
};

// A tile of a chunk's queries, as a filter sees it.
struct QueryTile {
  int64_t entry, first_row;
  int rows;
  Query first;
  Summary* summaries;

  HIPGRAD_DEVICE QueryTile(const Search& search, const Chunk& chunk, int tile)
      : entry((chunk.first_tile + tile) / chunk.tiles_per_entry),
        first_row((chunk.first_tile + tile - entry * chunk.tiles_per_entry) * kTile),
        rows(count_below(first_row, search.queries.count, kTile)),
        first(search, entry * search.queries.count + first_row),
        summaries(chunk.summaries + (first.number - chunk.first_query) * chunk.groups) {}
};

}  // namespace hipgrad::hip::neighbours
