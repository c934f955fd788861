// Runs a search: each stage's filter and refinement, on one chunk of the queries at a time.
#include <cmath>

#include "hip/neighbours/strategies.h"
#include "hip/platform/tuning.h"
#include "hip/points/splits.h"

namespace hipgrad::hip::neighbours {
namespace {

int segments_per_block(const Problem& problem, const Chunk& chunk, const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  const int segments = chunk.segments();
  const int64_t steps = chunk.members / kSpan * ceil_div(problem.features, 64);
  const int blocks = ceil_div(tuning.gram_blocks_per_unit * limits.compute_units, chunk.tiles);
  const int enough = static_cast<int>(ceil_div(tuning.gram_least_steps, steps));
  return ceil_div(segments, ceil_div(segments, std::max(segments / blocks, enough)));
}

class Stages {
 public:
  Stages(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue)
      : problem_(problem), plan_(plan), workspace_(workspace), queue_(queue) {
    WorkspaceLayout layout{workspace};
    chunk_ = chunk_in(problem, plan, layout);
    chunk_.source = kNoList;
  }

  void find_bounds() {
    const Limits& limits = queue_.limits;
    const bool has_parts = plan_.strategy == Plan::Strategy::kGramFilter;
    const PartsLayout parts = parts_of(problem_, 1);
    if (has_parts) prepare(parts, /*allowed=*/1, Centres::kFind, nullptr, chunk_.anchors);
    if (chunk_.copies.table != nullptr)
      launch_find_copies(problem_, chunk_, parts, workspace_, queue_);
    const SummaryLayout layout = plan_.strategy == Plan::Strategy::kDirectFilter
                                     ? SummaryLayout::direct()
                                     : SummaryLayout::segmented(plan_.groups, plan_.has_spans);
    for_each_chunk([&](const Chunk& chunk) {
      const int segments = segments_per_block(problem_, chunk, limits);
      if (has_parts) {
        launch_gram_filter(problem_, chunk, {&parts, workspace_}, segments, layout, queue_);
      } else if (plan_.strategy == Plan::Strategy::kInPlaceFilter) {
        launch_in_place_filter(problem_, chunk, segments, queue_);
      } else {
        launch_direct_filter(problem_, chunk, queue_);
      }
      const bool single = problem_.wanted() == 1;
      if (single) launch_refine_nearest(problem_, chunk, layout, queue_);
      launch_refine(problem_, chunk, Summaries::kBounds, layout,
                    single ? chunk.needs_refinement : QueryList{}, most_searched(), queue_);
    });
  }

  void find_gram_keys() {
    const PartsLayout parts = parts_of(problem_, 2);
    prepare(parts, kKeyTolerance,
            plan_.strategy == Plan::Strategy::kGramFilter ? Centres::kKeep : Centres::kFind,
            chunk_.is_used, {});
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
  void prepare(const PartsLayout& parts, float allowed, Centres centres, const int* only_if,
               const Anchors& anchors) const {
    launch_parts_for_distances(parts,
                               {parts.pitch,
                                allowed,
                                problem_.measure.is_angular() ? Centres::kNone : centres,
                                {problem_.query_lengths, problem_.lengths},
                                only_if,
                                anchors},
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
    chunk.source = chunk.target();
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

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (plan.strategy == Plan::Strategy::kChunks) return run_chunks(problem, workspace, queue);
  Stages stages(problem, plan, workspace, queue);
  if (plan.strategy != Plan::Strategy::kDirectKeys) stages.find_bounds();
  if (plan.has_gram_keys) stages.find_gram_keys();
  stages.find_direct_keys();
}

}  // namespace hipgrad::hip::neighbours
