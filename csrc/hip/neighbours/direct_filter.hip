// The filter that computes its bounds from coordinate differences, on the FMA units. It suits
// points with few features.
//
// A block handles 64 queries and 32 groups. A thread handles 8 queries and one group, and processes
// one span of that group's members at a time. The kernel is bound by instruction throughput: it
// takes two instructions for each pair and feature, and one more for each pair.
#include "hip/common/constants.h"
#include "hip/neighbours/filter.h"
#include "hip/points/point_loader.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kGroups = 32, kOwn = 8;  // a block's groups, and a thread's queries
static_assert(kBlock == kGroups * kSpan);
constexpr int kQueries = kBlock / kGroups * kOwn;
constexpr int kStaged = 8;  // features in a stage

using Quad = Vector<float, 4>;

struct Staged {
  Quad gallery[kStaged][kSpan / 4][kGroups];
  Quad queries[kStaged][kQueries / 4];
};

// A thread's share of a stage: one gallery point, and a few coordinates of one query.
struct StageLoader {
  static constexpr int kOfQuery = kStaged * kQueries / kBlock;

  PointLoader<float, kStaged> gallery;
  bool exists;
  Array<float, kOfQuery> query;

  HIPGRAD_DEVICE void load_point(const Search& search, int features, int64_t offset, int feature,
                                 bool in_gallery) {
    const int64_t stride = search.gallery.feature_stride;
    exists = in_gallery;
    if (!exists) return;
    gallery.issue(search.gallery.data, search.dtype, offset + feature * stride, stride,
                  features - feature);
  }

  HIPGRAD_DEVICE void load_query(const Search& search, int64_t offset, int feature) {
#pragma unroll
    for (int e = 0; e < kOfQuery; ++e) {
      const int f =
          std::min<int>(feature + threadIdx.x / kQueries * kOfQuery + e, search.features - 1);
      query[e] = load_as<float>(search.queries.data, search.dtype,
                                offset + f * search.queries.feature_stride);
    }
  }

  HIPGRAD_DEVICE void commit(Staged& stage, DType dtype, int depth, bool with_queries) const {
    const int thread = threadIdx.x, member = thread / kGroups;
    // A point past the end of the gallery gets a NaN coordinate, so that it is never the nearest.
    auto point = gallery.point(dtype);
    if (!exists) point[0] = std::numeric_limits<float>::quiet_NaN();
#pragma unroll
    for (int f = 0; f < kStaged; ++f) {
      if (f < depth) stage.gallery[f][member / 4][thread % kGroups].word[member % 4] = point[f];
    }
#pragma unroll
    for (int e = 0; e < kOfQuery; ++e) {
      if (with_queries)
        stage.queries[thread / kQueries * kOfQuery + e][thread % kQueries / 4].word[thread % 4] =
            query[e];
    }
  }
};

using Sums = Array<Array<float, kSpan>, kOwn>;

template <bool kFirst>
HIPGRAD_DEVICE void add_feature(Sums& sums, const Staged& stage, int f) {
  const int group = threadIdx.x % kGroups, set = threadIdx.x / kGroups;
  const Quad members[] = {stage.gallery[f][0][group], stage.gallery[f][1][group]};
#pragma unroll
  for (int h = 0; h < kOwn / 4; ++h) {
    const Quad queries = stage.queries[f][2 * set + h];
#pragma unroll
    for (int pair = 0; pair < 4 * kSpan; ++pair) {
      const int q = pair / kSpan, member = pair % kSpan;
      const float delta = queries[q] - members[member / 4][member % 4];
      float& sum = sums[4 * h + q][member];
      sum = kFirst ? delta * delta : fma(delta, delta, sum);
    }
  }
}

// kFeatures is the number of features for 2-D and 3-D points, and 0 if the number is known only at
// run time.
template <int kFeatures>
HIPGRAD_DEVICE void summarise(const Search& search, const Chunk& chunk, uint32_t member_mask,
                              const QueryTile& tile, int first_row, int first_group) {
  auto& stages = shared<Array<Staged, 2>>();
  const int thread = threadIdx.x, group = first_group + thread % kGroups;
  const int own_row = first_row + thread / kGroups * kOwn;
  const int64_t query_offset =
      tile.query_offset +
      (tile.first_row + std::min(first_row + thread % kQueries, tile.rows - 1)) *
          search.queries.row_stride;
  const int members = ceil_div(tile.points, chunk.groups);
  const int features = kFeatures > 0 ? kFeatures : search.features;
  const bool one_stage = features <= kStaged;

  StageLoader loader{};
  int next_point = group < chunk.groups ? group + thread / kGroups * chunk.groups : tile.points;
  const auto load = [&](int feature, bool with_queries) {
    loader.load_point(search, features,
                      tile.gallery_offset + next_point * search.gallery.row_stride, feature,
                      next_point < tile.points);
    if (with_queries) loader.load_query(search, query_offset, feature);
  };
  load(0, true);

  Array<TwoLeast<uint32_t>, kOwn> least;
  int slot = 0;
#pragma unroll 1
  for (int member = 0; member < members; member += kSpan) {
    Sums sums;
    int feature = 0;
#pragma unroll 1
    do {
      const int depth = std::min(features - feature, +kStaged);
      const bool is_last = feature + kStaged >= features;
      loader.commit(stages[slot], search.dtype, depth, !one_stage || member < 2 * kSpan);
      block_sync();
      if (is_last) next_point += kSpan * chunk.groups;
      load(is_last ? 0 : feature + kStaged, !one_stage);
      if (own_row < tile.rows) {
        if (feature == 0) add_feature<true>(sums, stages[slot], 0);
#pragma unroll
        for (int f = 1; f < kFeatures; ++f) add_feature<false>(sums, stages[slot], f);
#pragma unroll 1
        for (int f = feature == 0 ? 1 : 0; f < depth && kFeatures == 0; ++f)
          add_feature<false>(sums, stages[slot], f);
      }
      slot ^= 1;
      feature += kStaged;
    } while (feature < features);
    if (own_row >= tile.rows) continue;
#pragma unroll
    for (int q = 0; q < kOwn; ++q) {
      // Compared as unsigned integers, non-negative floats keep their order, and NaN comes last.
      auto nearest = bit_cast<uint32_t>(sums[q][0]);
#pragma unroll
      for (int e = 1; e < kSpan; ++e) nearest = std::min(nearest, bit_cast<uint32_t>(sums[q][e]));
      least[q].add((nearest & ~member_mask) | member);
    }
  }
#pragma unroll
  for (int q = 0; q < kOwn; ++q) {
    if (own_row + q < tile.rows && group < chunk.groups)
      tile.summaries<Summary>(chunk)[(own_row + q) * chunk.groups + group] = {least[q].first,
                                                                              least[q].second};
  }
}

template <int kFeatures>
HIPGRAD_KERNEL(kBlock, 2)
direct_filter_kernel(Slice<kBlock> slice, uint32_t member_mask, Chunk chunk, Search search) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const int first_row = digits.take(kTile / kQueries) * kQueries;
  const QueryTile tile(search, chunk, digits.take(chunk.tiles));
  if (first_row == 0 && digits.rest == 0) tile.reset_lists(chunk);
  if (first_row < tile.rows)
    summarise<kFeatures>(search, chunk, member_mask, tile, first_row, digits.rest * kGroups);
}

}  // namespace

void launch_direct_filter(const Problem& problem, const Chunk& chunk, const Queue& queue) {
  const int blocks = chunk.tiles * (kTile / kQueries) * ceil_div(chunk.groups, kGroups);
  const bool fixed = problem.features == 2 || problem.features == 3;
  with_constant<0, 2, 3>(fixed ? static_cast<int>(problem.features) : 0, [&]<int kFeatures>() {
    launch<direct_filter_kernel<kFeatures>>(queue, {blocks, kBlock}, chunk.member_mask(), chunk,
                                            Search(problem, queue.limits));
  });
}

}  // namespace hipgrad::hip::neighbours
