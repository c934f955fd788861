// Chooses a strategy and a number of splits, and runs them. Costs are rough instruction counts.
#include <algorithm>
#include <cmath>

#include "hip/common/sum_partials.h"
#include "hip/distance/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::distance {
namespace {

// Half of the 64 MiB of workspace that the manual allows: the second derivative needs the rest.
constexpr int64_t kMaxPartialBytes = int64_t{32} << 20;

// How to split the `steps` that each of `blocks` blocks has to do; returns the steps of one split.
// Splitting fills an empty card and evens out the last wave, and costs a pass over the partials.
// Times are in steps, of about a microsecond.
int64_t steps_per_split(int64_t blocks, int64_t steps, int64_t partial_bytes,
                        const Limits& limits) {
  const auto& tuning = tuning_for(limits).distance;
  const int64_t most =
      std::min({steps, ceil_div(tuning.plenty_blocks_per_unit * limits.compute_units, blocks),
                kMaxPartialBytes / partial_bytes});
  int64_t best = steps;
  double best_time = INFINITY;
  for (int64_t wanted = 1; wanted <= most; wanted += 1 + wanted / 16) {
    const int64_t each = ceil_div(steps, wanted);
    const int64_t splits = ceil_div(steps, each);
    const auto per_unit = static_cast<double>(ceil_div(blocks * splits, limits.compute_units));
    double time =
        (per_unit + tuning.exposed_blocks) * (static_cast<double>(each) + tuning.block_overhead);
    if (splits > 1) {
      time += tuning.second_launch +
              static_cast<double>(splits * partial_bytes) / tuning.partial_bytes_per_step;
    }
    if (time < best_time) {
      best_time = time;
      best = each;
    }
  }
  return best;
}

int64_t result_count(const PairProblem& problem) {
  return count_of(problem.batch) *
         pair_count(problem.rows.count, problem.columns.count, problem.condensed);
}

int64_t result_count(const PointProblem& problem) {
  return count_of(problem.kept) * problem.own.count * problem.features;
}

template <class... Factors>
double product(Factors... factors) {
  return (static_cast<double>(factors) * ...);
}

struct Range {
  int64_t least, most;
};

// Whether there are enough features, points and work for matrix cores to pay. Clustered points
// waste their pass, so it has to be short beside the direct kernels. Each batch entry is split into
// parts on its own, so a broadcast batch would multiply the workspace.
template <size_t kOperands>
bool suits_gram(Metric metric, DType dtype, int64_t features, Range allowed, const Points& a,
                const Points& b, const Dims<kOperands>& batch, const Limits& limits) {
  const auto& tuning = tuning_for(limits).distance;
  const auto distinct = [](const auto& dim) { return dim.stride[0] != 0 && dim.stride[1] != 0; };
  return limits.has_matrix_cores && metric.p == 2 && dtype != DType::kFloat64 &&
         a.direction == nullptr && features >= allowed.least && features <= allowed.most &&
         std::min(a.count, b.count) >= tuning.gram_points && std::ranges::all_of(batch, distinct) &&
         product(count_of(batch), a.count, b.count, features) >=
             tuning.gram_terms_per_cycle * limits.launch_cycles * limits.compute_units;
}

// The workspace of a plan with matrix cores: the split points, then the marks, then any partial
// sums.
struct GramWorkspace {
  static constexpr int kFlagBytes = sizeof(*Cells::any);

  int64_t down, across, marks_at, partials_at;

  GramWorkspace(int64_t entries, const Points& a, const Points& b, bool same, int64_t features,
                DType dtype, int cell)
      : down(ceil_div(a.count, cell)),
        across(ceil_div(b.count, cell)),
        marks_at(Gram::split_bytes(entries * b.count, features, dtype) +
                 (same ? 0 : Gram::split_bytes(entries * a.count, features, dtype))),
        partials_at(marks_at + round_up(entries * down * across + kFlagBytes, kVectorBytes)) {}

  explicit GramWorkspace(const PairProblem& problem)
      : GramWorkspace(count_of(problem.batch), problem.rows, problem.columns,
                      problem.is_symmetric(), problem.features, problem.dtype, Gram::kPairCell) {}

  explicit GramWorkspace(const PointProblem& problem)
      : GramWorkspace(count_of(problem.kept), problem.own, problem.other,
                      problem.side == Side::kBoth, problem.features, problem.dtype,
                      Gram::kPointCell) {}

  Cells cells(void* workspace) const {
    auto* flag = static_cast<uint8_t*>(workspace) + marks_at;
    return {flag + kFlagBytes, down, across, reinterpret_cast<int*>(flag)};
  }
};

int64_t tile_count(const PairProblem& problem, int side) {
  return count_of(problem.batch) *
         PairTile{side, 0}.count(problem.rows.count, problem.columns.count, problem.condensed);
}

// Whether tiles of this side are too few for a compute unit to overlap two.
bool are_few(const PairProblem& problem, int side, const Limits& limits) {
  return tile_count(problem, side) < int64_t{2} * limits.compute_units;
}

PairPlan plan_gram(const PairProblem& problem, const Limits& limits) {
  return {.strategy = PairPlan::Strategy::kTiles,
          .lanes = 1,
          .splits = 1,
          .features_per_split = problem.features,
          .workspace_bytes = GramWorkspace(problem).partials_at,
          .small_tiles = are_few(problem, Gram::kPairCell, limits),
          .gram_side = Gram::kPairCell * (are_few(problem, 2 * Gram::kPairCell, limits) ? 1 : 2)};
}

// The steps of a split for the gradient on matrix cores, whose blocks have a compute unit each.
int64_t gram_steps_per_split(int64_t tiles, int64_t steps, int64_t most_splits,
                             const Limits& limits) {
  const auto& tuning = tuning_for(limits).distance;
  const auto time = [&](int64_t splits) {
    return product(ceil_div(tiles * splits, limits.compute_units),
                   ceil_div(steps, splits) + tuning.gram_block_overhead);
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= std::min(most_splits, steps); ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return ceil_div(steps, best);
}

// Each kernel gets half of the room for partial sums.
PointPlan plan_gram(const PointProblem& problem, const Limits& limits) {
  const int64_t steps = ceil_div(problem.other.count, Gram::kPointCell);
  const int64_t bytes = result_count(problem) * size_of(DType::kFloat32);
  const int64_t blocks = count_of(problem.kept) * ceil_div(problem.features, Gram::kPointSide);
  const auto tiles = [&](int rows) { return blocks * ceil_div(problem.own.count, rows); };
  const int64_t direct = steps_per_split(tiles(Gram::kPointCell), steps, 2 * bytes, limits);
  const int64_t gram =
      gram_steps_per_split(tiles(Gram::kPointSide), steps, kMaxPartialBytes / 2 / bytes, limits);
  const int64_t splits = ceil_div(steps, direct), gram_splits = ceil_div(steps, gram);
  return {PointPlan::Strategy::kTiles,
          Width::kWide,
          splits,
          direct,
          GramWorkspace(problem).partials_at + (splits + gram_splits) * bytes,
          gram_splits,
          gram};
}

}  // namespace

PairPlan plan(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = tuning_for(limits).distance;
  constexpr int kLaneStep = 8;             // terms in one round of loads
  constexpr int kMostGramFeatures = 2048;  // Past this, the error bound would keep few pairs.

  // Matrix cores do not split the features, so their tiles have to fill the card.
  if (suits_gram(problem.metric, problem.dtype, problem.features,
                 {tuning.gram_features, kMostGramFeatures}, problem.rows, problem.columns,
                 problem.batch, limits) &&
      4 * tile_count(problem, Gram::kPairCell) >= int64_t{3} * limits.compute_units) {
    return plan_gram(problem, limits);
  }
  if (problem.features <= PairStrip::kFeatures && problem.rows.direction == nullptr &&
      problem.columns.count >= PairStrip::kColumns) {
    return {PairPlan::Strategy::kStrips, 1, 1, problem.features, 0};
  }
  const int real_bytes = size_of(real_of(problem.dtype));
  const bool costly = problem.metric.needs_pow() || problem.rows.direction != nullptr;
  const bool small_tiles = problem.metric.p == 2 && real_bytes == 4 && !costly &&
                           problem.features < tuning.splittable_features &&
                           are_few(problem, PairTile::of(real_bytes, false).side, limits);
  const PairTile tile = PairTile::of(real_bytes, costly || small_tiles);
  const int64_t tiles = tile_count(problem, tile.side);
  const int64_t pairs = result_count(problem);

  // Lanes read along the features, unless neighbouring points are closer in memory than they are.
  const Points& longer =
      problem.rows.count > problem.columns.count ? problem.rows : problem.columns;
  const int lanes =
      longer.feature_stride <= longer.row_stride
          ? power_of_two_for(problem.features / tuning.terms_per_lane, limits.wave_size)
          : 1;

  const bool tiled =
      product(tiles, tile.side, tile.side, problem.features * tuning.tile_term + tuning.tile_pair) <
      product(pairs, problem.features * tuning.lane_term + int64_t{lanes} * tuning.lane_setup);
  const int64_t step = tiled ? tile.step : lanes * kLaneStep;
  const int64_t blocks = tiled ? tiles : ceil_div(pairs * lanes, kThreads);
  const int64_t each =
      step * steps_per_split(blocks, ceil_div(problem.features, step), pairs * real_bytes, limits);
  const int64_t splits = ceil_div(problem.features, each);
  return {.strategy = tiled ? PairPlan::Strategy::kTiles : PairPlan::Strategy::kLanes,
          .lanes = lanes,
          .splits = splits,
          .features_per_split = each,
          .workspace_bytes = splits > 1 ? splits * pairs * real_bytes : 0,
          .small_tiles = small_tiles};
}

void run(const PairProblem& problem, const PairPlan& plan, void* workspace, const Queue& queue) {
  const int64_t count = result_count(problem);
  const Sink sink = plan.splits > 1
                        ? Sink{workspace, real_of(problem.dtype), nullptr, count}
                        : Sink{problem.result, problem.result_dtype, problem.unrounded, 0};
  if (plan.strategy == PairPlan::Strategy::kTiles) {
    const Cells cells = plan.gram_side > 0 ? GramWorkspace(problem).cells(workspace) : Cells{};
    if (plan.gram_side > 0) launch_gram_pairs(problem, plan, sink, cells, workspace, queue);
    launch_pair_tiles(problem, plan, sink, cells, queue);
  } else if (plan.strategy == PairPlan::Strategy::kStrips) {
    launch_pair_strips(problem, plan, sink, queue);
  } else {
    launch_pair_lanes(problem, plan, sink, queue);
  }
  if (plan.splits == 1) return;
  if (problem.metric.is_sum() || problem.rows.direction != nullptr) {
    sum_partials({workspace, plan.splits, count, problem.result, problem.result_dtype}, queue);
  } else {
    launch_join_norms(problem, plan, sink, queue);
  }
}

PointPlan plan(const PointProblem& problem, const Limits& limits) {
  const auto& tuning = tuning_for(limits).distance;
  // Squared distances are not saved, so their gradient could not tell the close pairs.
  const int64_t stride =
      std::max({problem.grad_layout.row_stride, problem.grad_layout.column_stride,
                problem.saved_layout.row_stride});
  if (!problem.metric.squared && problem.summed.empty() && stride <= Gram::kMostStride &&
      std::max(problem.own.count, problem.other.count) <= Gram::kMostPoints &&
      suits_gram(problem.metric, problem.dtype, problem.features,
                 {tuning.gram_features, Gram::kMostFeatures}, problem.own, problem.other,
                 problem.kept, limits)) {
    return plan_gram(problem, limits);
  }
  const int real_bytes = size_of(real_of(problem.dtype));
  const bool costly = problem.metric.needs_pow() || problem.own.direction != nullptr;
  const int64_t summed = count_of(problem.summed);
  const int64_t count = result_count(problem);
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
  const Width width = std::ranges::min({Width::kWide, Width::kMedium, Width::kNarrow}, {}, cost_of);

  // A thread keeps one running sum, so it takes short ones only.
  const int64_t terms = summed * problem.other.count;
  if (terms <= kFoldTerms &&
      product(count, terms * tuning.thread_term + tuning.thread_setup) < cost_of(width)) {
    return {PointPlan::Strategy::kThreads, width, 1, terms, 0};
  }
  const PointTile tile = PointTile::of(width, real_bytes, costly);
  const int64_t each = steps_per_split(tiles_of(tile), steps_of(tile), count * real_bytes, limits);
  const int64_t splits = ceil_div(steps_of(tile), each);
  return {PointPlan::Strategy::kTiles, width, splits, each,
          splits > 1 ? splits * count * real_bytes : 0};
}

void run(const PointProblem& problem, const PointPlan& plan, void* workspace, const Queue& queue) {
  const int64_t count = result_count(problem);
  if (plan.gram_splits > 0) {
    const GramWorkspace layout(problem);
    auto* partials = reinterpret_cast<float*>(static_cast<char*>(workspace) + layout.partials_at);
    const auto sink = [&](int64_t first) {
      return Sink{partials + first * count, DType::kFloat32, nullptr, count};
    };
    const Cells cells = layout.cells(workspace);
    launch_gram_points(problem, plan, sink(0), cells, workspace, queue);
    launch_point_tiles(problem, plan, sink(plan.gram_splits), cells, queue);
    return sum_partials({.data = partials,
                         .splits = plan.gram_splits + plan.splits,
                         .count = count,
                         .result = problem.result,
                         .dtype = problem.result_dtype,
                         .has_all = cells.any,
                         .fewer_splits = plan.gram_splits},
                        queue);
  }
  const Sink sink = plan.splits > 1 ? Sink{workspace, real_of(problem.dtype), nullptr, count}
                                    : Sink{problem.result, problem.result_dtype, nullptr, 0};
  if (plan.strategy == PointPlan::Strategy::kTiles) {
    launch_point_tiles(problem, plan, sink, {}, queue);
  } else {
    launch_point_threads(problem, sink, queue);
  }
  if (plan.splits > 1) {
    sum_partials({workspace, plan.splits, count, problem.result, problem.result_dtype}, queue);
  }
}

}  // namespace hipgrad::hip::distance
