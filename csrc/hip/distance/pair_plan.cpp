// Chooses a strategy and a number of splits for the distances, and runs them. Costs are rough
// instruction counts.
#include <algorithm>

#include "hip/common/sum_partials.h"
#include "hip/distance/gram_plan.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::distance {
namespace {

using Strategy = PairPlan::Strategy;

int64_t tile_count(const PairProblem& problem, int side) {
  return count_of(problem.batch) *
         PairTile{side, 0}.count(problem.rows.count, problem.columns.count, problem.condensed);
}

// Each split takes its own root, so distances that should be equal would differ in their last bit.
bool forbids_splits(const PairProblem& problem) {
  return problem.keeps_ties && !problem.metric.is_sum() && !problem.metric.is_max();
}

// Splits the features into whole steps, for a strategy that has `blocks` blocks without splits.
PairPlan with_splits(PairPlan plan, const PairProblem& problem, int64_t blocks, int64_t step,
                     const Limits& limits) {
  const int64_t bytes = problem.result_count() * size_of(real_of(problem.dtype));
  plan.features_per_split =
      forbids_splits(problem)
          ? round_up(problem.features, step)
          : step * steps_per_split(
                       blocks, ceil_div(problem.features, step), bytes, limits,
                       problem.metric.is_sum() ? 1 : limits.tuning->distance.join_norms_cost);
  plan.splits = ceil_div(problem.features, plan.features_per_split);
  plan.workspace_bytes = plan.splits > 1 ? plan.splits * bytes : 0;
  return plan;
}

bool is_plain(const PairProblem& problem) { return problem.rows.direction == nullptr; }
int64_t fewer_points(const PairProblem& problem) {
  return std::min(problem.rows.count, problem.columns.count);
}
int64_t more_points(const PairProblem& problem) {
  return std::max(problem.rows.count, problem.columns.count);
}

// kTiles and kLanes can run any problem. The plans of the other strategies are empty if they
// cannot.
std::optional<PairPlan> plan_strips(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  if (!is_plain(problem) || !problem.metric.is_common() || problem.features > kMostStripFeatures ||
      problem.columns.count > Strip::kMostColumns) {
    return std::nullopt;
  }
  const Strip strip = Strip::of(problem.features, size_of(real_of(problem.dtype)));
  const int64_t needed = ceil_div(problem.columns.count, strip.pair_points);
  const int most_lanes = strip.staged / strip.pair_points;
  const int64_t across = ceil_div(needed, most_lanes);
  // One or two strips across share the columns evenly. With more strips, each has the full width,
  // so that a row is taken by whole waves.
  const int lanes = across > 2 ? most_lanes : static_cast<int>(ceil_div(needed, across));
  const int row_lanes = kThreads / lanes;
  const int64_t strips_of_rows =
      ceil_div(int64_t{tuning.strip_pair_blocks_per_unit} * limits.compute_units,
               count_of(problem.batch) * across);
  const int64_t wanted = std::max(ceil_div(problem.rows.count, strips_of_rows),
                                  int64_t{tuning.strip_thread_rows} * row_lanes);
  const int64_t down = ceil_div(problem.rows.count, std::min<int64_t>(wanted, strip.staged));
  return PairPlan{.strategy = Strategy::kStrips,
                  .features_per_split = problem.features,
                  .strips = {static_cast<uint32_t>(across), static_cast<uint32_t>(down), lanes,
                             row_lanes, static_cast<int>(ceil_div(problem.rows.count, down))}};
}

int64_t skinny_tiles(const PairProblem& problem) {
  return count_of(problem.batch) * ceil_div(more_points(problem), kThreads);
}

std::optional<PairPlan> plan_skinny(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  if (!is_plain(problem) || problem.condensed ||
      !fits_skinny(problem.metric, problem.dtype, fewer_points(problem))) {
    return std::nullopt;
  }
  const int step = skinny_step(size_of(real_of(problem.dtype)));
  const int64_t tiles = skinny_tiles(problem);
  PairPlan plan = with_splits({.strategy = Strategy::kSkinny}, problem, tiles, step, limits);
  plan.tiles_per_block = static_cast<int>(std::max<int64_t>(
      std::min(tuning.skinny_block_steps / ceil_div(plan.features_per_split, step),
               tiles / (int64_t{tuning.skinny_blocks_per_unit} * limits.compute_units)),
      1));
  return plan;
}

// kTiles or kLanes, before the features are split.
struct Direct {
  PairPlan plan;
  int64_t blocks, step;
  double instructions;

  PairPlan split(const PairProblem& problem, const Limits& limits) const {
    return with_splits(plan, problem, blocks, step, limits);
  }
};

Direct on_tiles(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  const int real_bytes = size_of(real_of(problem.dtype));
  const bool costly = problem.metric.needs_pow() || !is_plain(problem);
  // Small tiles raise the occupancy of a small problem. With many features, splitting those over
  // blocks does that better.
  constexpr int64_t kSplittableFeatures = 1024, kLargeTilesPerUnit = 2;
  const bool small_tiles =
      problem.metric.p == 2 && real_bytes == 4 && !costly &&
      problem.features < kSplittableFeatures &&
      tile_count(problem, kGramCell) < kLargeTilesPerUnit * limits.compute_units;
  const PairTile tile = PairTile::of(real_bytes, costly || small_tiles);
  const int64_t tiles = tile_count(problem, tile.side);
  return {
      {.strategy = Strategy::kTiles, .small_tiles = small_tiles},
      tiles,
      tile.step,
      product(tiles, tile.side, tile.side, problem.features * tuning.tile_term + tuning.tile_pair)};
}

// Several lanes share a pair and read along its features. If adjacent points are closer in memory
// than adjacent features, each lane takes its own pair instead, so that loads coalesce.
Direct on_lanes(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  constexpr int64_t kLaneStep = 8;  // terms in one round of loads
  // A lane's setup, in instructions, and the features that amortize it.
  constexpr int64_t kLaneSetup = 100, kTermsPerLane = 16;
  const Points& longer =
      problem.rows.count > problem.columns.count ? problem.rows : problem.columns;
  const int lanes = longer.feature_stride <= longer.row_stride
                        ? power_of_two_for(problem.features / kTermsPerLane, limits.wave_size)
                        : 1;
  const int64_t pairs = problem.result_count();
  return {{.strategy = Strategy::kLanes, .lanes = lanes},
          ceil_div(pairs * lanes, kThreads),
          lanes * kLaneStep,
          product(pairs, problem.features * tuning.lane_term + lanes * kLaneSetup)};
}

std::optional<PairPlan> plan_forced(const PairProblem& problem, const Limits& limits) {
  const Forced forced = limits.tuning->distance.strategy;
  if (forces(forced, Strategy::kTiles)) return on_tiles(problem, limits).split(problem, limits);
  if (forces(forced, Strategy::kLanes)) return on_lanes(problem, limits).split(problem, limits);
  if (forces(forced, Strategy::kStrips)) return plan_strips(problem, limits);
  if (forces(forced, Strategy::kSkinny)) return plan_skinny(problem, limits);
  return forces(forced, Strategy::kGram) ? plan_gram(problem, limits) : std::nullopt;
}

}  // namespace

PairPlan plan(const PairProblem& problem, const Limits& limits) {
  if (const auto forced = plan_forced(problem, limits)) return *forced;
  const auto& tuning = limits.tuning->distance;
  const int64_t few = fewer_points(problem), many = more_points(problem);
  // If a strategy may not split, and has too few blocks to occupy half the GPU, the plan uses
  // kLanes, which spreads each pair over several lanes.
  const auto occupies_card = [&](int64_t blocks) {
    return !forbids_splits(problem) || 2 * blocks >= limits.compute_units;
  };
  const bool has_few = suits_skinny(problem.metric, problem.dtype, problem.features, few, limits);
  const auto skinny =
      has_few && many >= tuning.skinny_least_many && occupies_card(skinny_tiles(problem))
          ? plan_skinny(problem, limits)
          : std::nullopt;
  if (product(few, many) >= tuning.strip_pairs && (few >= tuning.strip_points || !skinny)) {
    if (const auto strips = plan_strips(problem, limits)) return *strips;
  }
  if (skinny) return *skinny;

  const Direct tiles = on_tiles(problem, limits), lanes = on_lanes(problem, limits);
  const double cycles =
      direct_cycles(std::min(tiles.instructions, lanes.instructions), problem.dtype, limits);
  if (!has_few && cycles >= product(tuning.gram_launches, limits.launch_cycles)) {
    if (const auto gram = plan_gram(problem, limits)) return *gram;
  }
  return (tiles.instructions < lanes.instructions && occupies_card(tiles.blocks) ? tiles : lanes)
      .split(problem, limits);
}

void run(const PairProblem& problem, const PairPlan& plan, void* workspace, const Queue& queue) {
  const int64_t count = problem.result_count();
  const Sink sink = plan.splits > 1
                        ? Sink{workspace, real_of(problem.dtype), nullptr, count}
                        : Sink{problem.result, problem.result_dtype, problem.unrounded, 0};
  if (plan.strategy == PairPlan::Strategy::kGram) {
    run_gram(problem, plan, sink, workspace, queue);
  } else {
    constexpr std::array kLaunchers{launch_pair_tiles, launch_pair_lanes, launch_pair_strips,
                                    launch_pair_skinny};
    kLaunchers[static_cast<size_t>(plan.strategy)](problem, plan, sink, queue);
  }
  if (plan.splits == 1) return;
  if (problem.metric.is_sum() || problem.rows.direction != nullptr) {
    sum_partials({workspace, plan.splits, count, problem.result, problem.result_dtype}, queue);
  } else {
    launch_join_norms(problem, plan, sink, queue);
  }
}

bool suits_blas(DType dtype, int64_t features, const Limits& limits) {
  return dtype == DType::kFloat64 && features > limits.tuning->routes.blas_float64_features;
}

}  // namespace hipgrad::hip::distance
