// Chooses between a filter and the chunked distance matrix, and runs the filters.
#include <cmath>
#include <utility>

#include "hip/neighbours/strategies.h"
#include "hip/platform/tuning.h"
#include "hip/points/splits.h"

namespace hipgrad::hip::neighbours {
namespace {

using Strategy = Plan::Strategy;

constexpr int kMostGroups = 32768;  // The summaries of one tile of queries then take 32 MiB.
// With more members in a group, a member's index would take too many of a bound's low bits.
constexpr int kMostMembers = 2048;
constexpr int kDirectGroups = 2 * kTileGroups;  // groups in one block of the direct filter

PartsLayout parts_of(const Problem& problem) {
  const Dims<2> batch =
      merged(strides_of<2>(problem.batch, {Problem::kQueries, Problem::kGallery}));
  return {problem.dtype,
          {DType::kFloat16, 1},
          problem.features,
          {problem.queries, problem.gallery},
          batch,
          are_same(problem.queries, problem.gallery, batch),
          1};
}

int64_t tiles_per_entry(const Problem& problem) { return ceil_div(problem.queries.count, kTile); }

int wanted(const Problem& problem) { return problem.k + (problem.excludes_self ? 1 : 0); }

double point_cost(const Problem& problem, const NeighbourTuning& tuning) {
  return static_cast<double>(problem.features * size_of(problem.dtype)) + tuning.refined_bytes;
}

// A collision is two of a query's neighbours in one group, which forces a search of the whole
// group. This estimates how many points a query refines because of collisions, times groups^2.
double collisions(const Problem& problem, const NeighbourTuning& tuning) {
  const double k = wanted(problem);
  return tuning.searched_collisions * (k * k - 0.9) * static_cast<double>(problem.gallery.count);
}

// Chooses the number of groups. More groups mean fewer collisions but more summaries, so the choice
// balances these two costs.
int groups_for(const Problem& problem, bool gram, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int64_t points = problem.gallery.count;
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  const int unit = gram ? kTileGroups : kDirectGroups;
  const auto balanced = static_cast<int64_t>(std::cbrt(
      2 * collisions(problem, tuning) * point_cost(problem, tuning) / tuning.summary_bytes));
  const int64_t filling =
      unit * ceil_div(tuning.least_blocks_per_unit * limits.compute_units, tiles);
  const int64_t groups = round_up(
      std::max({balanced, filling, points / kMostMembers, int64_t{2} * wanted(problem)}), unit);
  // Adjust the number of groups so that each group consists of whole spans.
  const int64_t spans = std::max<int64_t>(points / (groups * kSpan), 1);
  return static_cast<int>(
      std::min<int64_t>(round_up(ceil_div(points, spans * kSpan), unit), kMostGroups));
}

bool can_run(Strategy strategy, const Problem& problem, const Limits& limits) {
  const bool gram = strategy == Strategy::kGramFilter;
  return strategy == Strategy::kChunks ||
         (problem.metric.p == 2 && problem.dtype != DType::kFloat64 &&
          (!gram || limits.has_matrix_cores) &&
          groups_for(problem, gram, limits) >= 2 * wanted(problem));
}

Strategy fastest(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const bool gram = problem.features > tuning.direct_features;
  const Strategy filter = gram ? Strategy::kGramFilter : Strategy::kDirectFilter;
  const auto points = static_cast<double>(problem.gallery.count);
  const double terms = product(
      problem.query_count(), points,
      std::min<int64_t>(problem.features, tuning.filter_most_terms) + tuning.filter_pair_terms);
  if (terms < product(tuning.filter_terms_per_unit, limits.compute_units) ||
      (gram && problem.queries.count <= tuning.skinny_queries) ||
      !can_run(filter, problem, limits)) {
    return Strategy::kChunks;
  }
  const double groups = groups_for(problem, gram, limits);
  const double refined = product(wanted(problem), gram ? tuning.refined_per_neighbour : kSpan) +
                         collisions(problem, tuning) / groups / groups;
  const double per_feature = problem.dtype == DType::kFloat32 ? tuning.chunk_feature_bytes : 0;
  return refined * point_cost(problem, tuning) + groups * tuning.summary_bytes <
                 points * (tuning.chunk_pair_bytes + product(per_feature, problem.features))
             ? filter
             : Strategy::kChunks;
}

// Lays out the workspace for chunks of `tiles` tiles, from offset `end` on.
Chunk chunk_in(const Problem& problem, int groups, int64_t tiles, char* workspace, int64_t& end) {
  const int64_t queries = tiles * std::min<int64_t>(problem.queries.count, kTile);
  const auto reserve = [&]<class T>(T*& array, int64_t count) {
    const int64_t start = std::exchange(end, end + round_up(count * int{sizeof(T)}, kAlignment));
    array = workspace != nullptr ? reinterpret_cast<T*>(workspace + start) : nullptr;
  };
  Chunk chunk{
      .tiles_per_entry = tiles_per_entry(problem),
      .groups = groups,
      .members = static_cast<int>(round_up(ceil_div(problem.gallery.count, groups), kSpan))};
  reserve(chunk.summaries, queries * groups);
  for (QueryList* list : {&chunk.needs_refinement, &chunk.fallback}) {
    reserve(list->count, 1);
    reserve(list->queries, queries);
  }
  reserve(chunk.marks, tiles);
  return chunk;
}

int segments_per_block(const Problem& problem, const Chunk& chunk, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int segments = chunk.groups / kTileGroups;
  const int64_t steps = chunk.members / kSpan * ceil_div(problem.features, 64);
  const int blocks = ceil_div(tuning.gram_blocks_per_unit * limits.compute_units, chunk.tiles);
  const int enough = static_cast<int>(ceil_div(tuning.gram_least_steps, steps));
  return ceil_div(segments, ceil_div(segments, std::max(segments / blocks, enough)));
}

// Returns whether the filter on matrix cores should keep one bound for each span instead of each
// point. That saves comparisons in the filter, but gives the refinement more points to compute.
bool suits_spans(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const bool fits_a_team = wanted(problem) > 1 || refining_lanes(problem) * kSpan <= kMostTeamLanes;
  return fits_a_team &&
         static_cast<double>(problem.gallery.count) >=
             tuning.span_points_per_byte * wanted(problem) * point_cost(problem, tuning);
}

void refine(const Problem& problem, const Chunk& chunk, SummaryLayout layout, int most_searched,
            const Queue& queue) {
  const bool single = wanted(problem) == 1;
  if (single) launch_refine_nearest(problem, chunk, layout, queue);
  launch_refine(problem, chunk, layout, single ? chunk.needs_refinement : QueryList{},
                most_searched, queue);
}

}  // namespace

int64_t input_bytes(const Problem& problem) {
  const auto parts = parts_of(problem);
  return (parts.entries[0] * problem.queries.count + parts.entries[1] * problem.gallery.count) *
         problem.features * size_of(problem.dtype);
}

int refining_lanes(const Problem& problem) {
  constexpr int kLaneBytes = 4 * kVectorBytes;  // whose loads are in flight together
  return power_of_two_for(ceil_div(problem.features * size_of(problem.dtype), kLaneBytes),
                          kMostTeamLanes);
}

Selection Selection::of(int64_t items, int64_t keys, int k, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int card = tuning.select_threads_per_unit * limits.compute_units;
  const int64_t useful = std::max<int64_t>(std::min(card / items, keys / tuning.select_thread_keys),
                                           std::min<int64_t>(k, keys) / 2);
  const int threads = std::max(power_of_two_for(useful, kMostSelectThreads), limits.wave_size);
  return {threads, std::max(power_of_two_for(2 * k, 4 * kMostNeighbours), 2 * threads),
          static_cast<int>(std::min<int64_t>(items, tuning.select_rounds * card / threads))};
}

Plan plan(const Problem& problem, const Limits& limits) {
  const Strategy strategy =
      choose_strategy(limits.tuning->neighbours.strategy, can_run, fastest, problem, limits);
  if (strategy == Strategy::kChunks)
    return {strategy, 0, 0, chunk_workspace_bytes(problem, limits)};
  const bool gram = strategy == Strategy::kGramFilter;
  const int groups = groups_for(problem, gram, limits);

  // The documented workspace limit includes 8 times the size of the inputs. The float16 parts take
  // less than 3 times that size, which leaves room for these summaries.
  const int64_t most_bytes = std::min<int64_t>((56 << 20) + 4 * input_bytes(problem), 256 << 20);
  const int64_t tile_bytes =
      std::min<int64_t>(problem.queries.count, kTile) * (groups + 2) * int{sizeof(Summary)};
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  Plan chosen{strategy, groups, ceil_div(tiles, ceil_div(tiles, most_bytes / tile_bytes)),
              gram ? parts_of(problem).end : 0};
  chunk_in(problem, groups, chosen.chunk_tiles, nullptr, chosen.workspace_bytes);
  return chosen;
}

// The workspace holds the float16 parts, if the filter uses matrix cores, and then the arrays of
// one chunk of queries.
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (plan.strategy == Strategy::kChunks) return run_chunks(problem, workspace, queue);
  const bool gram = plan.strategy == Strategy::kGramFilter;
  const auto parts = parts_of(problem);
  if (gram) launch_parts_for_distances(parts, parts.pitch, /*allowed=*/1, workspace, queue);

  int64_t end = gram ? parts.end : 0;
  Chunk chunk =
      chunk_in(problem, plan.groups, plan.chunk_tiles, static_cast<char*>(workspace), end);
  const int64_t tiles = count_of(problem.batch) * chunk.tiles_per_entry;
  const auto first_query = [&](int64_t tile) {
    return tile / chunk.tiles_per_entry * problem.queries.count +
           tile % chunk.tiles_per_entry * kTile;
  };
  // A query falls back to the direct filter if its refinement would have to search more than a
  // share of the groups, plus a few. Even with tight bounds, a group is searched whole if it holds
  // two of a query's neighbours, so the threshold also allows for these collisions.
  constexpr int kShare = 8, kSpareGroups = 4;
  const int most_searched =
      plan.groups / kShare + kSpareGroups + 2 * problem.k * problem.k / plan.groups;
  const auto layout = SummaryLayout::gram(plan.groups, suits_spans(problem, queue.limits));
  for (chunk.first_tile = 0; chunk.first_tile < tiles; chunk.first_tile += chunk.tiles) {
    chunk.tiles = static_cast<int>(std::min(plan.chunk_tiles, tiles - chunk.first_tile));
    chunk.first_query = first_query(chunk.first_tile);
    chunk.queries =
        static_cast<int>(first_query(chunk.first_tile + chunk.tiles) - chunk.first_query);
    if (gram) {
      launch_gram_filter(problem, chunk, parts, workspace,
                         segments_per_block(problem, chunk, queue.limits), layout, queue);
      refine(problem, chunk, layout, most_searched, queue);
      launch_direct_filter(problem, chunk, /*only_marked=*/true, queue);
      launch_refine(problem, chunk, SummaryLayout::direct(), chunk.fallback, INT32_MAX, queue);
    } else {
      launch_direct_filter(problem, chunk, /*only_marked=*/false, queue);
      refine(problem, chunk, SummaryLayout::direct(), INT32_MAX, queue);
    }
  }
}

GradientPlan plan(const GradientProblem& problem, const Limits& /*limits*/) {
  const bool scatters = problem.of_gallery || problem.result_rows < problem.query_count();
  const int64_t elements = problem.result_rows * problem.features;
  const int64_t words = problem.result_rows + elements + ceil_div(elements, 2 * kFlagsPerWord);
  return {scatters, scatters ? words * int{sizeof(RowScale)} : 0};
}

}  // namespace hipgrad::hip::neighbours
