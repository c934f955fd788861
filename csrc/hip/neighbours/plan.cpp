// Chooses between a filter and the chunked distance matrix, and sizes the groups and the workspace.
#include <cmath>

#include "hip/neighbours/strategies.h"
#include "hip/platform/tuning.h"
#include "hip/points/splits.h"

namespace hipgrad::hip::neighbours {
namespace {

using Strategy = Plan::Strategy;

constexpr int kMostGroups = 32768;  // The summaries of one tile of queries then take 32 MiB.
// With more members in a group, a member's index would take too many of a bound's low bits.
constexpr int kMostMembers = 2048;
constexpr int kMostDirectKeyFeatures = 32;      // They take a single step of the gram keys.
constexpr int kDirectGroups = 2 * kTileGroups;  // groups in one block of the direct filter

int64_t tiles_per_entry(const Problem& problem) { return ceil_div(problem.queries.count, kTile); }

double point_cost(const Problem& problem, const NeighbourTuning& tuning) {
  return static_cast<double>(problem.features * size_of(problem.dtype)) + tuning.refined_bytes;
}

// A collision is two of a query's neighbours in one group, which forces a search of the whole
// group. This estimates how many points a query refines because of collisions, times groups^2.
double collisions(const Problem& problem, const NeighbourTuning& tuning) {
  const double k = problem.wanted();
  return tuning.searched_collisions * (k * k - 0.9) * static_cast<double>(problem.gallery.count);
}

// Chooses the number of groups. More groups mean fewer collisions but more summaries, so the choice
// balances these two costs.
int groups_for(const Problem& problem, Strategy strategy, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int64_t points = problem.gallery.count;
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  const int unit = strategy == Strategy::kDirectFilter ? kDirectGroups : kTileGroups;
  const auto balanced = static_cast<int64_t>(std::cbrt(
      2 * collisions(problem, tuning) * point_cost(problem, tuning) / tuning.summary_bytes));
  const int64_t filling =
      unit * ceil_div(tuning.least_blocks_per_unit * limits.compute_units, tiles);
  const int64_t needed = std::max({balanced, points / kMostMembers, int64_t{2} * problem.wanted()});
  const int64_t groups = round_up(std::max(needed, filling), unit);
  // Adjust the number of groups so that each group consists of whole spans. An angular distance has
  // no other strategy for a small gallery, so there a group may have less than a span. Where the
  // groups only have to fill the card, a few more would add a nearly empty wave of blocks.
  const bool is_streamed =
      strategy == Strategy::kInPlaceFilter || strategy == Strategy::kDirectKeys;
  const int64_t spans = is_streamed && filling >= 2 * needed
                            ? ceil_div(points, groups * kSpan)
                            : std::max<int64_t>(points / (groups * kSpan), 1);
  const int64_t least = problem.measure.is_angular() ? std::min(needed, points) : 1;
  return static_cast<int>(std::min<int64_t>(
      round_up(std::max(ceil_div(points, spans * kSpan), least), unit), kMostGroups));
}

bool can_run(Strategy strategy, const Problem& problem, const Limits& limits) {
  const bool is_angular = problem.measure.is_angular();
  if (strategy == Strategy::kChunks) return !is_angular;
  if (strategy == Strategy::kDirectKeys && is_angular) return true;
  // The lists hold a query's row in 32 bits.
  if (problem.measure.metric.p != 2 || problem.dtype == DType::kFloat64 ||
      problem.queries.count > INT32_MAX ||
      (!is_angular && groups_for(problem, strategy, limits) < 2 * problem.wanted())) {
    return false;
  }
  const auto is_aligned = [&](const Points& points, int operand) {
    return is_vectorized(points, problem.features, kVectorBytes / 2, problem.dtype, operand,
                         problem.batch);
  };
  switch (strategy) {
    case Strategy::kDirectFilter:
      return !is_angular;
    case Strategy::kGramFilter:
      return limits.has_matrix_cores;
    case Strategy::kInPlaceFilter:
      return limits.has_matrix_cores && size_of(problem.dtype) == 2 &&
             is_aligned(problem.queries, Problem::kQueries) &&
             is_aligned(problem.gallery, Problem::kGallery);
    default:
      return true;
  }
}

double terms_of(const Problem& problem, const NeighbourTuning& tuning) {
  return product(
      problem.query_count(), problem.gallery.count,
      std::min<int64_t>(problem.features, tuning.filter_most_terms) + tuning.filter_pair_terms);
}

// Returns the filter that suits the features and the number of queries.
Strategy filter_for(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  if (problem.features <= tuning.direct_features) return Strategy::kDirectFilter;
  if (problem.queries.count <= tuning.in_place_queries &&
      can_run(Strategy::kInPlaceFilter, problem, limits)) {
    return Strategy::kInPlaceFilter;
  }
  return problem.queries.count <= tuning.skinny_queries ? Strategy::kDirectKeys
                                                        : Strategy::kGramFilter;
}

Strategy fastest(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const Strategy filter = filter_for(problem, limits);
  const bool is_large =
      terms_of(problem, tuning) >= product(tuning.filter_terms_per_unit, limits.compute_units);
  const bool can_filter = is_large && can_run(filter, problem, limits);
  if (problem.measure.is_angular()) return can_filter ? filter : Strategy::kDirectKeys;
  if (!can_filter || filter == Strategy::kDirectKeys) return Strategy::kChunks;
  const auto points = static_cast<double>(problem.gallery.count);
  const double groups = groups_for(problem, filter, limits);
  const double refined =
      product(problem.wanted(),
              filter == Strategy::kDirectFilter ? kSpan : tuning.refined_per_neighbour) +
      collisions(problem, tuning) / groups / groups;
  const double per_feature = problem.dtype == DType::kFloat32 ? tuning.chunk_feature_bytes : 0;
  return refined * point_cost(problem, tuning) + groups * tuning.summary_bytes <
                 points * (tuning.chunk_pair_bytes + product(per_feature, problem.features))
             ? filter
             : Strategy::kChunks;
}

// The gram keys cost three launches even if no query needs them, and a copy of the gallery. They
// are accurate enough only if the products of the first parts are summed exactly.
bool suits_gram_keys(const Problem& problem, Strategy strategy, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const double terms = product(problem.query_count(), problem.gallery.count, problem.features);
  const double least = problem.features >= tuning.gram_keys_features
                           ? tuning.gram_keys_terms_per_unit
                           : tuning.short_gram_keys_terms_per_unit;
  return (strategy == Strategy::kGramFilter || strategy == Strategy::kInPlaceFilter) &&
         limits.sums_integers_exactly && problem.features > kMostDirectKeyFeatures &&
         problem.queries.count >= tuning.gram_keys_queries && terms >= least * limits.compute_units;
}

// Where the parts end in the workspace. Those of the gram keys overwrite those of the first filter.
int64_t end_of_parts(const Problem& problem, const Plan& plan) {
  if (plan.has_gram_keys) return parts_of(problem, 2).end;
  return plan.strategy == Strategy::kGramFilter ? parts_of(problem, 1).end : 0;
}

int summary_bytes(const Problem& problem) { return 2 * size_of(real_of(problem.dtype)); }

// Returns whether the filter on matrix cores should keep one bound for each span instead of each
// point. That saves comparisons in the filter, but gives the refinement more points to compute.
bool suits_spans(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const bool fits_a_team =
      problem.wanted() > 1 || refining_lanes(problem) * kSpan <= kMostTeamLanes;
  return fits_a_team &&
         static_cast<double>(problem.gallery.count) >=
             tuning.span_points_per_byte * problem.wanted() * point_cost(problem, tuning);
}

}  // namespace

PartsLayout parts_of(const Problem& problem, int parts) {
  return {problem.dtype,
          {DType::kFloat16, parts},
          problem.features,
          {problem.queries, problem.gallery},
          problem.batch,
          are_same(problem.queries, problem.gallery, problem.batch),
          1};
}

Chunk chunk_in(const Problem& problem, const Plan& plan, WorkspaceLayout& workspace) {
  const int64_t queries = plan.chunk_tiles * std::min<int64_t>(problem.queries.count, kTile);
  workspace.end = end_of_parts(problem, plan);
  Chunk chunk{
      .tiles_per_entry = tiles_per_entry(problem),
      .groups = plan.groups,
      .members = static_cast<int>(round_up(ceil_div(problem.gallery.count, plan.groups), kSpan))};
  workspace.reserve(chunk.summaries, queries * plan.groups, summary_bytes(problem));
  if (plan.strategy == Strategy::kDirectKeys) return chunk;
  workspace.reserve(chunk.needs_refinement.count, 1);
  workspace.reserve(chunk.needs_refinement.queries, queries);
  workspace.reserve(chunk.is_used, 2);
  workspace.reserve(chunk.records, count_of(problem.batch));
  workspace.reserve(chunk.lists[0], problem.query_count());
  if (!plan.has_gram_keys) return chunk;
  workspace.reserve(chunk.lists[1], problem.query_count());
  workspace.reserve(chunk.errors, queries);
  // One product tells the points of looser clusters apart without anchors.
  chunk.anchors = {
      .is_planned = plan.has_anchors, .use = Anchors::Use::kBounds, .closeness = 1.0F / 256};
  const PartsLayout parts = parts_of(problem, 1);
  parts.reserve(chunk.anchors, workspace);
  const int64_t galleries = parts.entries[1];
  if (plan.strategy != Strategy::kGramFilter ||
      (galleries > 1 && galleries < count_of(problem.batch))) {
    return chunk;
  }
  const int64_t points = galleries * problem.gallery.count;
  workspace.reserve(chunk.copies.table, EqualPoints::kSlotsPerPoint * points);
  workspace.reserve(chunk.copies.counts, points);
  workspace.reserve(chunk.copies.apart, points);
  chunk.copies.entry_stride = galleries > 1 ? problem.gallery.count : 0;
  return chunk;
}

int64_t input_bytes(const Problem& problem) {
  const auto parts = parts_of(problem, 1);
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
  const int threads = std::max(power_of_two_for(useful, kBlock), limits.wave_size);
  return {threads, std::max(power_of_two_for(2 * k, 2 * kMostNeighbours), 2 * threads),
          static_cast<int>(std::min<int64_t>(items, tuning.select_rounds * card / threads))};
}

Plan plan(const Problem& problem, const Limits& limits) {
  const Strategy strategy =
      choose_strategy(limits.tuning->neighbours.strategy, can_run, fastest, problem, limits);
  if (strategy == Strategy::kChunks)
    return {.strategy = strategy, .workspace_bytes = chunk_workspace_bytes(problem, limits)};
  Plan chosen{strategy, suits_gram_keys(problem, strategy, limits),
              strategy == Strategy::kGramFilter && suits_spans(problem, limits),
              groups_for(problem, strategy, limits)};
  chosen.has_anchors = strategy == Strategy::kGramFilter && chosen.has_gram_keys &&
                       !problem.measure.is_angular() &&
                       parts_of(problem, 1).suits_anchors(1, limits);

  // The documented workspace limit includes 8 times the size of the inputs. The float16 parts take
  // less than 4 times that size, which leaves room for these summaries.
  const int64_t most_bytes = std::min<int64_t>((56 << 20) + 3 * input_bytes(problem), 256 << 20);
  const int64_t tile_bytes = std::min<int64_t>(problem.queries.count, kTile) * (chosen.groups + 2) *
                             summary_bytes(problem);
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  chosen.chunk_tiles =
      ceil_div(tiles, ceil_div(tiles, std::max<int64_t>(most_bytes / tile_bytes, 1)));
  WorkspaceLayout layout{};
  chunk_in(problem, chosen, layout);
  chosen.workspace_bytes = layout.end;
  return chosen;
}

// The workspace holds the arrays of a scatter, and then for the cosine the inverse norms.
GradientPlan plan(const GradientProblem& problem, const Limits& /*limits*/) {
  const bool scatters = problem.of_gallery || problem.result_rows < problem.query_count();
  const int64_t elements = problem.result_rows * problem.features;
  const int64_t words = problem.result_rows + elements + ceil_div(elements, 2 * kFlagsPerWord);
  const int64_t scatter_bytes = scatters ? round_up(words, 2) * int{sizeof(RowScale)} : 0;
  const int64_t norms =
      problem.measure.kind == Measure::kCosine ? 2 * problem.query_count() * (problem.k + 1) : 0;
  return {scatters, scatter_bytes, scatter_bytes + norms * size_of(real_of(problem.dtype))};
}

}  // namespace hipgrad::hip::neighbours
