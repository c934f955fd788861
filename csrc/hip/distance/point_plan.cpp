// Chooses a strategy and a number of splits for the gradients, and runs them. Costs are rough
// instruction counts.
#include <algorithm>

#include "hip/common/sum_partials.h"
#include "hip/distance/gram_plan.h"
#include "hip/distance/mutual_plan.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::distance {
namespace {

using Strategy = PointPlan::Strategy;

int real_bytes_of(const PointProblem& problem) { return size_of(real_of(problem.dtype)); }

int side_with_many(const GradientProblem& problem) {
  return problem.points[0].count >= problem.points[1].count ? 0 : 1;
}

// Whether the offsets in the pair arrays fit in 32 bits within one step of point_skinny.hip.
bool has_short_strides(const PointProblem& many) {
  constexpr int64_t kMostPoints = kThreads * skinny_step(4), kReach = INT32_MAX;
  return std::ranges::all_of(std::array{many.grad_layout, many.saved_layout},
                             [&](PairLayout layout) {
                               if (many.side == Side::kColumn)
                                 std::swap(layout.row_stride, layout.column_stride);
                               return layout.row_stride <= kReach / kMostPoints &&
                                      layout.column_stride <= kReach / kMostSkinnyPoints;
                             });
}

// Returns nothing if kSkinny cannot run the problem. The few points may be broadcast over the whole
// batch. Each batch entry then counts as one more split of their sums.
std::optional<GradientPlan> plan_skinny(const GradientProblem& problem, const Limits& limits) {
  if (problem.condensed || problem.points[0].direction != nullptr ||
      (problem.distance == nullptr && !problem.metric.is_sum())) {
    return std::nullopt;
  }
  const PointProblem many(problem, side_with_many(problem)),
      few(problem, 1 - side_with_many(problem));
  const int real_bytes = real_bytes_of(many);
  if (!fits_skinny(many.metric, many.dtype, few.own.count) || !many.summed.empty() ||
      !has_short_strides(many) || !(few.kept.empty() || few.summed.empty())) {
    return std::nullopt;
  }
  const auto block =
      SkinnyBlock::of(many.metric, real_bytes, many.features, many.own.count, few.own.count);
  const int64_t entries = count_of(many.kept),
                bytes = entries * few.own.count * many.features * real_bytes;
  const int64_t steps = ceil_div(many.own.count, block.groups * block.rows);
  const int64_t each = steps_per_split(entries * block.across, steps, bytes, limits);
  const int64_t splits = ceil_div(steps, each);
  const PointPlan both{Strategy::kSkinny, splits, each,
                       splits > 1 || !few.summed.empty() ? splits * bytes : 0};
  return GradientPlan{{both, both}, both.partial_bytes};
}

void run_skinny(const GradientProblem& problem, const PointPlan& plan, void* workspace,
                const Queue& queue) {
  const PointProblem many(problem, side_with_many(problem)),
      few(problem, 1 - side_with_many(problem));
  const bool has_partials = plan.partial_bytes > 0 && few.result != nullptr;
  launch_point_skinny(
      many, plan, {many.result, many.result_dtype},
      has_partials ? Sink{workspace, real_of(few.dtype)} : Sink{few.result, few.result_dtype},
      queue);
  if (!has_partials) return;
  sum_partials({workspace, plan.splits * count_of(few.summed), few.result_count(), few.result,
                few.result_dtype},
               queue);
}

PointPlan plan_strips(const PointProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  constexpr int64_t kMostOthers = 1 << 30;
  const Strip strip = Strip::of_gradient(problem.metric, problem.features, problem.dtype);
  const int64_t bytes = problem.result_count() * real_bytes_of(problem);
  const int64_t summed = count_of(problem.summed), others = problem.other.count;
  // A condensed array takes a launch for each side of the diagonal. Half of the blocks of each
  // launch have no pairs, so the plan asks for twice as many.
  const int launches = problem.side == Side::kBoth ? 2 : 1;
  PointPlan plan{.strategy = Strategy::kStrips, .splits = 0};
  for (const bool own_is_row : {true, false}) {
    if (problem.side == (own_is_row ? Side::kColumn : Side::kRow)) continue;
    const auto lanes = StripLanes::of(strip, own_is_row, problem.own.count, others);
    const int owns = lanes.own * strip.own_points, batch = lanes.other * StripLanes::kBatch;
    const int64_t blocks = count_of(problem.kept) * ceil_div(problem.own.count, owns);
    const int64_t wanted = std::max<int64_t>(
        std::min({int64_t{tuning.strip_blocks_per_unit} * launches * limits.compute_units / blocks,
                  summed * others * owns / tuning.strip_block_pairs,
                  kMostPartialBytes / launches / bytes}),
        1);
    StripSplit& split = plan.strips[own_is_row];
    split.entries_per_split = ceil_div(summed, std::min(wanted, summed));
    split.summed_splits = ceil_div(summed, split.entries_per_split);
    split.others_per_split =
        std::min(round_up(ceil_div(others, wanted / split.summed_splits), batch), kMostOthers);
    split.splits = ceil_div(others, split.others_per_split);
    plan.splits += split.splits * split.summed_splits;
  }
  plan.partial_bytes = plan.splits > 1 ? plan.splits * bytes : 0;
  return plan;
}

struct CostedPlan {
  PointPlan plan;
  double cost;
};

CostedPlan plan_direct(const PointProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  const int real_bytes = real_bytes_of(problem);
  const bool plain = problem.own.direction == nullptr,
             costly = problem.metric.needs_pow() || !plain;
  const int64_t summed = count_of(problem.summed), count = problem.result_count();
  const auto tiles_of = [&](const PointTile& tile) {
    return count_of(problem.kept) * ceil_div(problem.own.count, tile.rows) *
           ceil_div(problem.features, tile.features);
  };
  const auto steps_of = [&](const PointTile& tile) {
    return summed * ceil_div(problem.other.count, tile.step);
  };
  const auto cost_of = [&](Width width) {
    const PointTile tile = PointTile::of(width, real_bytes, costly);
    const double per_row =
        product(steps_of(tile), tile.step, tile.features * tuning.tile_term + tuning.tile_weight) +
        tile.features * tuning.tile_coordinate;
    return product(tiles_of(tile), tile.rows, per_row);
  };
  const Width width = std::ranges::min(
      {Width::kWide, Width::kMedium,
       plain && Strip::takes(costly, real_bytes) ? Width::kMedium : Width::kNarrow},
      {}, cost_of);

  // point_threads.hip does not use compensated summation, so it takes only short sums. Only
  // point_strips.hip can recompute distances that were not saved.
  const int64_t terms = summed * problem.other.count;
  const bool has_distances = problem.distance != nullptr || problem.metric.is_sum();
  const bool can_threads = terms <= kFoldTerms && has_distances;
  const bool can_strips = plain && Strip::suits(problem.metric, problem.features, problem.dtype);
  // A thread's instructions before its first term. A strip spends them on each batch entry.
  constexpr int kThreadSetup = 100, kStripSetup = 1000;
  const double of_threads = product(count, terms * tuning.thread_term + kThreadSetup);
  const double of_strips = product(count_of(problem.kept), summed, kThreads, kStripSetup);
  Strategy strategy = can_strips ? Strategy::kStrips : Strategy::kTiles;
  if (can_threads && (can_strips ? of_threads <= of_strips : of_threads < cost_of(width)))
    strategy = Strategy::kThreads;
  for (const auto& [forced, can_run] : {std::pair{Strategy::kTiles, has_distances},
                                        {Strategy::kThreads, can_threads},
                                        {Strategy::kStrips, can_strips}}) {
    if (can_run && forces(tuning.gradient_strategy, forced)) strategy = forced;
  }
  if (strategy == Strategy::kStrips) return {plan_strips(problem, limits), of_strips};
  if (strategy == Strategy::kThreads) return {{Strategy::kThreads}, of_threads};
  const PointTile tile = PointTile::of(width, real_bytes, costly);
  const int64_t each = steps_per_split(tiles_of(tile), steps_of(tile), count * real_bytes, limits);
  const int64_t splits = ceil_div(steps_of(tile), each);
  return {{Strategy::kTiles, splits, each, splits > 1 ? splits * count * real_bytes : 0, width},
          cost_of(width)};
}

// Plans each side on its own, and adds their time to `cycles`.
GradientPlan plan_sides(const GradientProblem& problem, const Limits& limits, double& cycles) {
  GradientPlan direct{};
  for (int index = 0; index < problem.sides(); ++index) {
    const auto [chosen, cost] = plan_direct(PointProblem(problem, index), limits);
    direct.sides[index] = chosen;
    direct.workspace_bytes = std::max(direct.workspace_bytes, chosen.partial_bytes);
    cycles +=
        direct_cycles(cost * limits.tuning->distance.gradient_slowdown, problem.dtype, limits);
  }
  return direct;
}

// Returns nothing if no strategy is forced, or if that strategy can run neither side.
std::optional<GradientPlan> plan_forced(const GradientProblem& problem, const Limits& limits) {
  const Forced forced = limits.tuning->distance.gradient_strategy;
  if (forced == 0) return std::nullopt;
  if (forces(forced, Strategy::kSkinny)) return plan_skinny(problem, limits);
  if (forces(forced, Strategy::kGram) || forces(forced, Strategy::kMutual)) {
    const auto timed =
        forces(forced, Strategy::kGram) ? plan_gram(problem, limits) : plan_mutual(problem, limits);
    return timed ? std::optional(timed->plan) : std::nullopt;
  }
  double cycles = 0;
  const GradientPlan direct = plan_sides(problem, limits, cycles);
  const bool obeys = forces(forced, direct.sides[0].strategy) ||
                     forces(forced, direct.sides[problem.sides() - 1].strategy);
  return obeys ? std::optional(direct) : std::nullopt;
}

void run_direct(const PointProblem& problem, const PointPlan& plan, void* workspace,
                const Queue& queue) {
  const int64_t count = problem.result_count();
  const Sink sink = plan.splits > 1 ? Sink{workspace, real_of(problem.dtype), nullptr, count}
                                    : Sink{problem.result, problem.result_dtype, nullptr, 0};
  constexpr std::array kLaunchers{launch_point_tiles, launch_point_threads, launch_point_strips};
  kLaunchers[static_cast<size_t>(plan.strategy)](problem, plan, sink, queue);
  if (plan.splits > 1)
    sum_partials({workspace, plan.splits, count, problem.result, problem.result_dtype}, queue);
}

}  // namespace

PointProblem::PointProblem(const GradientProblem& problem, int index)
    : metric(problem.metric),
      dtype(problem.dtype),
      features(problem.features),
      own(problem.points[problem.condensed ? 1 : index]),
      other(problem.points[1 - index]),
      side(problem.condensed ? Side::kBoth
           : index == 0      ? Side::kRow
                             : Side::kColumn),
      pair_rows(problem.points[0].count),
      grad(problem.grad),
      distance(problem.distance),
      tangent(problem.tangent),
      grad_layout(problem.grad_layout),
      saved_layout(problem.saved_layout),
      result(problem.results[index]),
      result_dtype(problem.result_dtype) {
  for (const auto& [size, stride] : problem.batch) {
    (stride[GradientProblem::kRowsResult + index] != 0 ? kept : summed)
        .push_back({size,
                    {stride[index], stride[1 - index], stride[GradientProblem::kGrad],
                     stride[GradientProblem::kSaved]}});
  }
  kept = merged(std::move(kept));
  summed = merged(std::move(summed));
}

GradientPlan plan(const GradientProblem& problem, const Limits& limits) {
  if (const auto forced = plan_forced(problem, limits)) return *forced;
  const auto& tuning = limits.tuning->distance;
  const auto [few, many] = std::minmax(problem.points[0].count, problem.points[1].count);
  const bool has_few = suits_skinny(problem.metric, problem.dtype, problem.features, few, limits);
  const bool skinny_is_fast =
      has_few && few <= tuning.skinny_points_per_feature * problem.features &&
      many * size_of(real_of(problem.dtype)) >= int64_t{4} * tuning.skinny_gradient_least_many;
  if (const auto skinny = skinny_is_fast ? plan_skinny(problem, limits) : std::nullopt)
    return *skinny;
  double cycles = 0;
  const GradientPlan direct = plan_sides(problem, limits, cycles);
  if (has_few) return direct;
  // kMutual always computes both gradients, where the others take half the time for one.
  const bool wants_all =
      problem.condensed || (problem.results[0] != nullptr && problem.results[1] != nullptr);
  // The tiles' estimate is for p=2. Other norms' terms are costlier there, as they are in kMutual.
  TimedGradientPlan best{direct, cycles * mutual_term(problem.metric) / mutual_term({2})};
  if (const auto gram = plan_gram(problem, limits); gram && gram->cycles < best.cycles)
    best = {gram->plan, gram->cycles * tuning.gram_handicap};
  // kStrips has no estimate. It wins while kMutual's narrow tile would be mostly padding.
  if (direct.sides[0].strategy == Strategy::kStrips) {
    const int most_features =
        problem.metric.p == 2 ? tuning.strip_euclidean_features : tuning.strip_norm_features;
    if (problem.dtype == DType::kFloat64 || problem.features <= most_features ||
        few < tuning.mutual_least_points || !wants_all) {
      return direct;
    }
    best.cycles = INFINITY;
  }
  const auto mutual = plan_mutual(problem, limits);
  return mutual && mutual->cycles * (wants_all ? 1 : 2) < best.cycles ? mutual->plan : best.plan;
}

void run(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
         const Queue& queue) {
  if (plan.sides[0].strategy == Strategy::kGram) return run_gram(problem, plan, workspace, queue);
  if (plan.sides[0].strategy == Strategy::kMutual)
    return run_mutual(problem, plan, workspace, queue);
  if (plan.sides[0].strategy == Strategy::kSkinny)
    return run_skinny(problem, plan.sides[0], workspace, queue);
  for (const int index : {0, 1}) {
    if (problem.results[index] != nullptr)
      run_direct(PointProblem(problem, index), plan.sides[index], workspace, queue);
  }
}

}  // namespace hipgrad::hip::distance
