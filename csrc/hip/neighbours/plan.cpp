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
constexpr int kMostDirectKeyFeatures = 32;      // They take a single step of the gram keys.
constexpr int kDirectGroups = 2 * kTileGroups;  // groups in one block of the direct filter

PartsLayout parts_of(const Problem& problem, int parts = 1) {
  return {problem.dtype,
          {DType::kFloat16, parts},
          problem.features,
          {problem.queries, problem.gallery},
          problem.batch,
          are_same(problem.queries, problem.gallery, problem.batch),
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
int groups_for(const Problem& problem, Strategy strategy, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int64_t points = problem.gallery.count;
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  const int unit = strategy == Strategy::kDirectFilter ? kDirectGroups : kTileGroups;
  const auto balanced = static_cast<int64_t>(std::cbrt(
      2 * collisions(problem, tuning) * point_cost(problem, tuning) / tuning.summary_bytes));
  const int64_t filling =
      unit * ceil_div(tuning.least_blocks_per_unit * limits.compute_units, tiles);
  const int64_t needed = std::max({balanced, points / kMostMembers, int64_t{2} * wanted(problem)});
  const int64_t groups = round_up(std::max(needed, filling), unit);
  // Adjust the number of groups so that each group consists of whole spans. An angular distance has
  // no other strategy for a small gallery, so there a group may have less than a span.
  // Where the groups only have to fill the card, a few more would add a nearly empty wave of
  // blocks.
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
      (!is_angular && groups_for(problem, strategy, limits) < 2 * wanted(problem))) {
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
      product(wanted(problem),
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
  return plan.strategy == Strategy::kGramFilter ? parts_of(problem).end : 0;
}

int summary_bytes(const Problem& problem) { return 2 * size_of(real_of(problem.dtype)); }

// Lays out the workspace after the parts, and sets `end` to its size.
Chunk chunk_in(const Problem& problem, const Plan& plan, char* workspace, int64_t& end) {
  const int64_t queries = plan.chunk_tiles * std::min<int64_t>(problem.queries.count, kTile);
  end = end_of_parts(problem, plan);
  const auto reserve = [&]<class T>(T*& array, int64_t count, int each) {
    const int64_t start = std::exchange(end, end + round_up(count * each, kAlignment));
    array = workspace != nullptr ? static_cast<T*>(static_cast<void*>(workspace + start)) : nullptr;
  };
  Chunk chunk{
      .tiles_per_entry = tiles_per_entry(problem),
      .groups = plan.groups,
      .members = static_cast<int>(round_up(ceil_div(problem.gallery.count, plan.groups), kSpan))};
  reserve(chunk.summaries, queries * plan.groups, summary_bytes(problem));
  if (plan.strategy == Strategy::kDirectKeys) return chunk;
  reserve(chunk.needs_refinement.count, 1, sizeof(int));
  reserve(chunk.needs_refinement.queries, queries, sizeof(int));
  reserve(chunk.is_used, 2, sizeof(int));
  reserve(chunk.records, count_of(problem.batch), sizeof(EntryRecord));
  reserve(chunk.lists[0], problem.query_count(), sizeof(int));
  if (!plan.has_gram_keys) return chunk;
  reserve(chunk.lists[1], problem.query_count(), sizeof(int));
  reserve(chunk.errors, queries, sizeof(QueryError));
  return chunk;
}

int segments_per_block(const Problem& problem, const Chunk& chunk, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int segments = chunk.segments();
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

// Runs the stages of a search with a filter.
class Stages {
 public:
  Stages(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue)
      : problem_(problem), plan_(plan), workspace_(workspace), queue_(queue) {
    int64_t end = 0;
    chunk_ = chunk_in(problem, plan, static_cast<char*>(workspace), end);
    chunk_.source = chunk_.target = kNoList;
  }

  void find_bounds() {
    const Limits& limits = queue_.limits;
    const bool has_parts = plan_.strategy == Strategy::kGramFilter;
    const PartsLayout parts = parts_of(problem_);
    if (has_parts) prepare(parts, /*allowed=*/1, Centres::kFind, nullptr);
    const SummaryLayout layout =
        plan_.strategy == Strategy::kDirectFilter
            ? SummaryLayout::direct()
            : SummaryLayout::segmented(plan_.groups, has_parts && suits_spans(problem_, limits));
    for_each_chunk([&](const Chunk& chunk) {
      const int segments = segments_per_block(problem_, chunk, limits);
      if (has_parts) {
        launch_gram_filter(problem_, chunk, {&parts, workspace_}, segments, layout, queue_);
      } else if (plan_.strategy == Strategy::kInPlaceFilter) {
        launch_in_place_filter(problem_, chunk, segments, queue_);
      } else {
        launch_direct_filter(problem_, chunk, queue_);
      }
      const bool single = wanted(problem_) == 1;
      if (single) launch_refine_nearest(problem_, chunk, layout, queue_);
      launch_refine(problem_, chunk, Summaries::kBounds, layout,
                    single ? chunk.needs_refinement : QueryList{}, most_searched(), queue_);
    });
  }

  void find_gram_keys() {
    const PartsLayout parts = parts_of(problem_, 2);
    prepare(parts, kKeyTolerance,
            plan_.strategy == Strategy::kGramFilter ? Centres::kKeep : Centres::kFind,
            chunk_.is_used);
    for_each_chunk([&](const Chunk& chunk) {
      launch_gram_keys(problem_, chunk, {&parts, workspace_}, queue_);
      refine_keys(chunk, Summaries::kGramKeys, most_searched());
    });
  }

  void find_direct_keys() {
    for_each_chunk([&](const Chunk& chunk) {
      launch_direct_keys(problem_, chunk, queue_);
      refine_keys(chunk, Summaries::kDirectKeys, INT32_MAX);
    });
  }

 private:
  using Centres = PartsRequest::Centres;

  // An angle depends on the origin, so its points are not centred.
  void prepare(const PartsLayout& parts, float allowed, Centres centres, const int* only_if) const {
    launch_parts_for_distances(parts,
                               {parts.pitch,
                                allowed,
                                problem_.measure.is_angular() ? Centres::kNone : centres,
                                {problem_.query_lengths, problem_.lengths},
                                only_if},
                               workspace_, queue_);
  }

  void refine_keys(const Chunk& chunk, Summaries summaries, int most) const {
    launch_refine(problem_, chunk, summaries, SummaryLayout::segmented(plan_.groups, false), {},
                  most, queue_);
  }

  // A query goes on to the next stage if its refinement would have to search more than a share of
  // the groups, plus a few. Even with tight bounds, a group is searched whole if it holds two of a
  // query's neighbours, so the threshold also allows for these collisions.
  int most_searched() const {
    constexpr double kSpareGroups = 2, kDeviations = 4;
    const double collided = product(2, problem_.k, problem_.k) / plan_.groups;
    return plan_.groups / queue_.limits.tuning->neighbours.groups_per_searched +
           static_cast<int>(kSpareGroups + collided + kDeviations * std::sqrt(collided));
  }

  // Runs one stage, which takes its queries from the list of the stage before.
  template <class Visit>
  void for_each_chunk(const Visit& visit) {
    Chunk& chunk = chunk_;
    chunk.source = chunk.target++;
    const int64_t tiles = count_of(problem_.batch) * chunk.tiles_per_entry;
    const auto first_query = [&](int64_t tile) {
      return tile / chunk.tiles_per_entry * problem_.queries.count +
             tile % chunk.tiles_per_entry * kTile;
    };
    for (chunk.first_tile = 0; chunk.first_tile < tiles; chunk.first_tile += chunk.tiles) {
      chunk.tiles = static_cast<int>(std::min(plan_.chunk_tiles, tiles - chunk.first_tile));
      chunk.first_query = first_query(chunk.first_tile);
      chunk.queries =
          static_cast<int>(first_query(chunk.first_tile + chunk.tiles) - chunk.first_query);
      visit(chunk);
    }
  }

  // NOLINTBEGIN(*-ref-data-members): It lives for one call.
  const Problem& problem_;
  const Plan& plan_;
  void* workspace_;
  const Queue& queue_;
  // NOLINTEND(*-ref-data-members)
  Chunk chunk_;
};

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
              groups_for(problem, strategy, limits)};

  // The documented workspace limit includes 8 times the size of the inputs. The float16 parts take
  // less than 4 times that size, which leaves room for these summaries.
  const int64_t most_bytes = std::min<int64_t>((56 << 20) + 3 * input_bytes(problem), 256 << 20);
  const int64_t tile_bytes = std::min<int64_t>(problem.queries.count, kTile) * (chosen.groups + 2) *
                             summary_bytes(problem);
  const int64_t tiles = count_of(problem.batch) * tiles_per_entry(problem);
  chosen.chunk_tiles =
      ceil_div(tiles, ceil_div(tiles, std::max<int64_t>(most_bytes / tile_bytes, 1)));
  chunk_in(problem, chosen, nullptr, chosen.workspace_bytes);
  return chosen;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (plan.strategy == Strategy::kChunks) return run_chunks(problem, workspace, queue);
  Stages stages(problem, plan, workspace, queue);
  if (plan.strategy != Strategy::kDirectKeys) stages.find_bounds();
  if (plan.has_gram_keys) stages.find_gram_keys();
  stages.find_direct_keys();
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
