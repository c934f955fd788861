// Plans and runs Euclidean distances and their gradients on matrix cores.
#include "hip/distance/gram_plan.h"

#include <cmath>

#include "hip/common/sum_partials.h"
#include "hip/platform/tuning.h"
#include "hip/points/workspace.h"

namespace hipgrad::hip::distance {
namespace {

bool can_use_gram(const Metric& metric, int64_t features, const Points& points,
                  const Limits& limits) {
  return limits.has_matrix_cores && metric.p == 2 && points.direction == nullptr &&
         features > kMostStripFeatures && features <= GramTiling::kMostStride;
}

int64_t coordinate_bytes(const PartsLayout& layout) {
  const auto of_side = [&](int side) { return layout.entries[side] * layout.points[side].count; };
  return (of_side(0) + (layout.same ? 0 : of_side(1))) * layout.features * size_of(layout.dtype);
}

// docs/accuracy.md allows the workspace eight times the bytes of the points, beyond a fixed amount.
// The parts take less than four times, so the partial sums may take three times.
int64_t most_partial_bytes(const PartsLayout& layout) {
  return kMostPartialBytes + 3 * coordinate_bytes(layout);
}

PartsLayout layout_of(const PairProblem& problem, int64_t splits) {
  PartsLayout layout(problem.dtype,
                     PartFormat::for_distances(problem.result_dtype, problem.allows_tf32),
                     problem.features, {problem.rows, problem.columns}, problem.batch,
                     problem.is_symmetric(), splits);
  if (problem.keeps_ties) layout.sampled_side = 0;
  return layout;
}

// The relative error that a distance may have.
float allowed_error(const PairProblem& problem) {
  if (problem.result_dtype == DType::kFloat16) return 4e-4F;
  if (problem.result_dtype == DType::kBFloat16) return 2e-3F;
  return problem.allows_tf32 ? 4e-3F : kFloatDistanceError;
}

// The bound on the truncation error fails a pair whose squared distance is under this share of the
// sum of its points' squared norms.
float failing_share(const PairProblem& problem, PartFormat format, int64_t features,
                    const Limits& limits) {
  if (problem.dtype == DType::kFloat64) return 0;
  const SumLoss loss = SumLoss::of(format, features, limits);
  const float of_norm =
      loss.of_first + loss.of_second * loss.second_to_first * loss.second_to_first;
  return of_norm * static_cast<float>(features) / 32 / allowed_error(problem);
}

// Returns the most features that a split may have, so that the failing share is at most `share`.
int64_t longest_split(const PairProblem& problem, PartFormat format, float share,
                      const Limits& limits) {
  int64_t features = 8192;
  while (features > kFoldTerms && failing_share(problem, format, features, limits) > share)
    features /= 2;
  return features;
}

int64_t cell_count(const PairProblem& problem, int64_t splits) {
  return count_of(problem.batch) * splits * ceil_div(problem.rows.count, kGramCell) *
         ceil_div(problem.columns.count, kGramCell);
}

// Whether the direct kernels would take as long as this many launches. The remedies for what fails
// the error check cost launches even if nothing does.
bool takes_launches(double terms, DType dtype, float launches, const Limits& limits) {
  return direct_cycles(terms * limits.tuning->distance.tile_term, dtype, limits) >=
         product(launches, limits.launch_cycles);
}

// The arrays come after any partial distances.
GramWorkspace workspace_of(const PairProblem& problem, const PairPlan& plan,
                           const PartsLayout& layout, WorkspaceLayout& workspace,
                           const Limits& limits) {
  const int64_t bytes = problem.result_count() * size_of(real_of(problem.dtype));
  workspace.end = plan.splits > 1 ? round_up(plan.splits * bytes, kAlignment) : 0;
  const int64_t cells = cell_count(problem, plan.splits);
  const float share = failing_share(problem, layout.format,
                                    std::min(plan.features_per_split, problem.features), limits);
  GramWorkspace stored{&layout,
                       nullptr,
                       {nullptr, cells},
                       {.is_planned = plan.has_anchors,
                        .use = Anchors::Use::kDistances,
                        .closeness = std::clamp(1.5F * share, 1.0F / 192, 1.0F / 16),
                        .splits = static_cast<int>(plan.splits)}};
  workspace.reserve(stored.parts, layout.end, 1);
  workspace.reserve(stored.marks.data, cells);
  layout.reserve(stored.anchors, workspace);
  return stored;
}

PartsLayout layout_of(const GradientProblem& problem) {
  const auto batch =
      merged(strides_of<2>(problem.batch, {GradientProblem::kRows, GradientProblem::kColumns}));
  return {problem.dtype,
          PartFormat::for_gradient(problem.dtype, problem.allows_tf32),
          problem.features,
          problem.points,
          batch,
          are_same(problem.points[0], problem.points[1], batch),
          0};
}

// A bfloat16 point is already its own single part, so without anchors, aligned points need no copy
// in the workspace.
bool reads_in_place(const PartsLayout& layout, const GradientPlan& plan) {
  return !plan.has_anchors && layout.dtype == DType::kBFloat16 &&
         std::ranges::all_of(std::array{0, 1}, [&](int side) {
           return is_vectorized(layout.points[side], layout.features, kVectorBytes / 2,
                                layout.dtype, side, layout.batch);
         });
}

// Lays out the parts and the anchors, which both sides share. Samples are close at about the
// distance from which a product would fail its check. Only tight clusters have residuals that are
// exact in bfloat16.
Anchors shared_arrays(const PartsLayout& layout, const GradientPlan& plan,
                      WorkspaceLayout& workspace) {
  workspace.end = reads_in_place(layout, plan) ? 0 : layout.end;
  Anchors anchors{.is_planned = plan.has_anchors,
                  .use = Anchors::Use::kGradient,
                  .closeness = layout.dtype == DType::kFloat16    ? 1.0F / 16
                               : layout.dtype == DType::kBFloat16 ? 1.0F / 512
                                                                  : 1.0F / 128};
  layout.reserve(anchors, workspace);
  return anchors;
}

// Returns `problem` with its points replaced by their parts in `workspace`.
GradientProblem on_parts(GradientProblem problem, const PartsLayout& layout, void* workspace) {
  const int64_t stride = layout.format.count * layout.pitch;
  for (const int side : {0, 1}) {
    Points& points = problem.points[side];
    points = {static_cast<char*>(workspace) + layout.parts_at[side], nullptr, points.count, stride,
              1};
    int64_t entry_stride = points.count * stride;
    for (auto& dim : problem.batch) {
      if (dim.stride[side] == 0) continue;
      dim.stride[side] = entry_stride;
      entry_stride *= dim.size;
    }
  }
  return problem;
}

// The tiling of one side. The plan's splits need not have been chosen yet.
GramTiling tiling_of(const PointProblem& problem, const PointPlan& plan) {
  const int step = GramTiling::step(size_of(real_of(problem.dtype)));
  const int64_t across = ceil_div(problem.features, plan.tile_features);
  const int64_t down = ceil_div(problem.own.count, GramTiling::kOwn);
  const int64_t whole = plan.whole_tiles, split = count_of(problem.kept) * down - whole;
  const int64_t first_point = whole / down * problem.own.count + whole % down * GramTiling::kOwn;
  const int64_t first_split = first_point * problem.features;
  return {
      .features = plan.tile_features,
      .across = static_cast<uint32_t>(across),
      .down = static_cast<uint32_t>(down),
      .whole_tiles = static_cast<uint32_t>(whole),
      .split_tiles = static_cast<uint32_t>(split),
      .steps = static_cast<int>(count_of(problem.summed) * ceil_div(problem.other.count, step)),
      .steps_per_split = static_cast<int>(plan.steps_per_split),
      .first_split = first_split,
      .sinks = {{{problem.result, problem.result_dtype, nullptr, 0},
                 {nullptr, real_of(problem.dtype), nullptr, problem.result_count() - first_split}}},
      .marks = {nullptr, (whole + split * plan.splits) * across * GramTiling::kStrips}};
}

// The same for the precise kernel.
GramTiling precise_tiling_of(const PointProblem& problem, PointPlan plan) {
  plan.tile_features = GramTiling::kPreciseFeatures;
  return tiling_of(problem, plan);
}

// "The check of a gradient" in docs/error-bounds.md explains this estimate.
ErrorEstimate error_estimate(DType dtype, bool precise, int steps, const Limits& limits) {
  constexpr float kTermsMargin = 10;
  const auto length = static_cast<float>(steps);
  const auto relative = [&](float tolerance, float of_term, float of_sum) {
    return ErrorEstimate{kTermsMargin * of_term / tolerance, of_sum / tolerance};
  };
  if (dtype == DType::kFloat64) return relative(1e-12F, 1e-16F, 1e-15F * std::sqrt(length));
  // A sum that grows evenly has half of its final size on average, so an instruction counts as half
  // of the loss. A step has two instructions for each product of parts. In a precise kernel, each
  // step starts a new sum, whose only large terms come in its last two instructions. The sum has
  // half and then all of its final size there, which counts as three average instructions.
  const float of_instruction = limits.matrix_sum_loss / 2;
  // A centred float16 point may lose its last bits in two parts, and so may all its near copies.
  if (precise && dtype == DType::kFloat16) return relative(1e-3F, 3e-6F, 0x1p-14F);
  if (precise) return relative(dtype == DType::kFloat32 ? 2e-5F : 8e-3F, 5e-8F, 3 * of_instruction);
  return dtype == DType::kBFloat16 ? relative(8e-3F, 1.5e-5F, 4 * of_instruction * length)
                                   : relative(1e-3F, 7e-6F, 6 * of_instruction * length);
}

// The kernels that work beside the product take a pair's weight from its saved distance, and visit
// one batch entry.
bool has_saved_weights(const PointProblem& problem) {
  return problem.dtype != DType::kFloat64 && problem.distance != nullptr &&
         problem.summed.empty() && problem.result_dtype == problem.dtype;
}

// Returns one side's tilings for the first product and for the precise one, with their arrays.
std::array<GramTiling, 2> tilings_of(const PointProblem& problem, const PointPlan& plan,
                                     PartFormat format, const Anchors& anchors,
                                     WorkspaceLayout& workspace, const Limits& limits) {
  GramTiling first = tiling_of(problem, plan), precise = precise_tiling_of(problem, plan);
  workspace.reserve(first.sinks[1].data, plan.partial_bytes, 1);
  precise.sinks = first.sinks;
  const int steps = first.whole_tiles > 0 ? first.steps : first.steps_per_split;
  first.error = error_estimate(problem.dtype, format.count == 3, steps, limits);
  precise.error = error_estimate(problem.dtype, true, steps, limits);
  for (Marks* marks : {&first.marks, &precise.marks}) workspace.reserve(marks->data, marks->count);
  if (plan.separates_close_pairs) {
    ClosePairs& close = first.close;
    // The terms of the other pairs are large enough to pass the estimate.
    close.share = std::min(2 * first.error.of_terms + first.error.of_sum / 4, 0.25F);
    close.found.count = first.marks.count / first.across;
    workspace.reserve(close.found.data, close.found.count);
    close.unrounded = static_cast<float*>(problem.result);
    if (problem.dtype != DType::kFloat32) workspace.reserve(close.unrounded, first.first_split);
  }
  if (plan.redoes_points) {
    workspace.reserve(first.failed.bits, first.marks.count);
    first.failed.groups.count = first.marks.count / GramTiling::kStrips * FailedPoints::kMostGroups;
    workspace.reserve(first.failed.groups.data, first.failed.groups.count);
  }
  if (anchors.is_planned) {
    first.anchors = {anchors.counts, anchors.coordinates,
                     anchors.members[problem.side == Side::kRow ? 0 : 1],
                     anchors.members[problem.side == Side::kColumn ? 0 : 1]};
    workspace.reserve(first.anchors.weights, first.marks.count / first.across * GramTiling::kStrip);
    precise.anchors = first.anchors;
  }
  return {first, precise};
}

// The most steps that one split may have. Matrix cores truncate, so a sum in their accumulators
// shrinks a little with every step. float64 needs no limit, and neither do three parts, whose steps
// are added up by a compensated sum outside the matrix cores.
int64_t most_steps(DType dtype, PartFormat format, const Limits& limits) {
  if (dtype != DType::kBFloat16 && format.count != 2) return GramTiling::kMostCount;
  return (dtype == DType::kBFloat16 ? 2048 : 256) /
         (limits.matrix_sum_loss > kHopperSumLoss ? 2 : 1);
}

struct TimedPlan {
  PointPlan plan;
  double cycles = INFINITY;
};

// Tries each tile width and each number of splits, and returns the plan with the least estimated
// time. Only one block is resident on a compute unit.
TimedPlan plan_side(const PointProblem& problem, const PartsLayout& layout, const Limits& limits) {
  constexpr int kWideSharedBytes = 100 << 10;
  const auto& tuning = limits.tuning->distance;
  const int real_bytes = size_of(real_of(problem.dtype)), units = limits.compute_units;
  const int narrow = real_bytes == 8 ? 64 : 128;
  const bool has_wide = real_bytes == 4 && layout.format.count < 3 && limits.has_large_tiles &&
                        limits.shared_bytes >= kWideSharedBytes;
  TimedPlan best;
  for (int features = narrow; features <= (has_wide ? 2 : 1) * narrow; features *= 2) {
    PointPlan plan{.strategy = PointPlan::Strategy::kGram, .tile_features = features};
    const GramTiling all = tiling_of(problem, plan);
    const int64_t across = all.across, tiles = all.split_tiles, steps = all.steps;
    const int64_t fewest = ceil_div(steps, most_steps(problem.dtype, layout.format, limits));
    const int products =
        layout.format.count * (layout.format.count + 1) / 2 + (layout.format.count == 1);
    const double step_cycles =
        tuning.gram_step_cycles + tuning.gram_product_cycles * products * features / narrow;
    const auto cycles_of = [&](int64_t blocks, int64_t each) {
      return static_cast<double>(ceil_div(blocks * across, units)) *
             (static_cast<double>(each) + tuning.gram_block_steps) * step_cycles;
    };
    const auto with_split = [&](int64_t whole, Split split) {
      plan.whole_tiles = whole;
      plan.steps_per_split = split.length;
      plan.splits = split.count;
      plan.partial_bytes =
          plan.splits * tiling_of(problem, plan).sinks[1].split_stride * real_bytes;
      double cycles = cycles_of(whole, steps);
      if (whole < tiles) {
        cycles += cycles_of((tiles - whole) * plan.splits, plan.steps_per_split) +
                  limits.launch_cycles +
                  static_cast<double>(plan.partial_bytes) / (tuning.bytes_per_cycle * units);
      }
      return TimedPlan{plan, plan.partial_bytes <= most_partial_bytes(layout) ? cycles : INFINITY};
    };
    const auto consider = [&](const TimedPlan& other) {
      if (other.cycles < best.cycles) best = other;
    };
    if (fewest == 1) consider(with_split(tiles, {1, steps}));
    if (steps == 1) continue;
    const int64_t in_full_rounds = fewest == 1 ? tiles * across / units * units / across : 0;
    const Split split =
        cheapest_split({steps, std::max<int64_t>(fewest, 2),
                        std::min(steps, std::max<int64_t>(2 * fewest, 2 * units))},
                       [&](Split each) { return with_split(in_full_rounds, each).cycles; });
    if (std::isfinite(split.cost)) consider(with_split(in_full_rounds, split));
  }
  return best;
}

}  // namespace

std::optional<PairPlan> plan_gram(const PairProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  if (!can_use_gram(problem.metric, problem.features, problem.rows, limits) ||
      problem.columns.count > UINT32_MAX / kGramCell) {
    return std::nullopt;
  }
  const auto format = PartFormat::for_distances(problem.result_dtype, problem.allows_tf32);
  const auto tiles = [&](int side) {
    return count_of(problem.batch) * PairTile{side, 0}.count(problem.rows.count,
                                                             problem.columns.count,
                                                             problem.is_symmetric());
  };
  const bool large =
      problem.dtype != DType::kFloat64 &&
      tiles(2 * kGramCell) >= int64_t{tuning.gram_large_tiles_per_unit} * limits.compute_units &&
      4 * tiles(2 * kGramCell) * tuning.gram_least_filled_percent <= 100 * tiles(kGramCell) &&
      problem.features > tuning.gram_small_tile_features * (format.count - 1);

  // The error bound grows with the features of a split, so short splits leave fewer pairs to be
  // recomputed.
  const auto splits_for = [&](int percent) {
    const float share = static_cast<float>(percent) / 100;
    return ceil_div(problem.features, longest_split(problem, format, share, limits));
  };
  const int64_t bytes = problem.result_count() * size_of(real_of(problem.dtype));
  const int64_t most = std::max<int64_t>(most_partial_bytes(layout_of(problem, 0)) / bytes, 1);
  // Unrelated points are at about 100%, and must pass the bound.
  constexpr int kUnrelatedPercent = 70;
  if (splits_for(kUnrelatedPercent) > most) return std::nullopt;
  const int64_t filling =
      int64_t{tuning.gram_small_tiles_per_unit} * limits.compute_units / tiles(kGramCell);
  const int64_t useful =
      problem.features * size_of(format.part) * format.count / tuning.gram_split_bytes;
  const int64_t wanted =
      std::min(most, std::max(splits_for(tuning.gram_closer_percent), std::min(filling, useful)));
  const int64_t each = round_up(ceil_div(problem.features, wanted), kFoldTerms);
  const int64_t splits = ceil_div(problem.features, each);
  const PartsLayout layout = layout_of(problem, splits);
  PairPlan plan{.strategy = PairPlan::Strategy::kGram,
                .splits = splits,
                .features_per_split = each,
                .gram_side = (large ? 2 : 1) * kGramCell,
                .has_anchors = layout.suits_anchors(splits, limits) &&
                               takes_launches(product(problem.result_count(), problem.features),
                                              problem.dtype, tuning.remedy_launches, limits)};
  WorkspaceLayout workspace{};
  workspace_of(problem, plan, layout, workspace, limits);
  plan.workspace_bytes = workspace.end;
  return plan;
}

void run_gram(const PairProblem& problem, const PairPlan& plan, const Sink& sink, void* workspace,
              const Queue& queue) {
  const PartsLayout layout = layout_of(problem, plan.splits);
  WorkspaceLayout arrays{workspace};
  const GramWorkspace stored = workspace_of(problem, plan, layout, arrays, queue.limits);
  launch_parts_for_distances(layout,
                             {.features_per_split = plan.features_per_split,
                              .allowed = allowed_error(problem),
                              .anchors = stored.anchors},
                             stored.parts, queue);
  launch_gram_pairs(problem, plan, stored, sink, queue);
  launch_marked_pair_tiles(problem, plan, sink, stored.marks, queue);
}

std::optional<TimedGradientPlan> plan_gram(const GradientProblem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  const int64_t stride =
      std::max({problem.grad_layout.row_stride, problem.grad_layout.column_stride,
                problem.saved_layout.row_stride});
  const int64_t most_points = std::max(problem.points[0].count, problem.points[1].count);
  if (!can_use_gram(problem.metric, problem.features, problem.points[0], limits) ||
      stride > GramTiling::kMostStride ||
      count_of(problem.batch) * most_points > GramTiling::kMostCount) {
    return std::nullopt;
  }
  const PartsLayout layout = layout_of(problem);
  const double terms = product(count_of(problem.batch), problem.points[0].count,
                               problem.points[1].count, problem.features);
  const bool is_large = takes_launches(terms, problem.dtype, tuning.remedy_launches, limits);
  const bool has_all_remedies =
      is_large && takes_launches(terms, problem.dtype, tuning.gradient_remedy_launches, limits);
  GradientPlan chosen{.has_second_product = size_of(problem.dtype) == 2 && is_large,
                      .has_anchors = has_all_remedies &&
                                     has_saved_weights(PointProblem(problem, 0)) &&
                                     layout.suits_anchors(1, limits)};
  WorkspaceLayout shared{};
  const Anchors anchors = shared_arrays(layout, chosen, shared);
  const int64_t parts_bytes = reads_in_place(layout, chosen) ? 0 : layout.end;
  double cycles = parts_bytes == 0
                      ? 0
                      : 2.0 * limits.launch_cycles +
                            static_cast<double>(parts_bytes + coordinate_bytes(layout)) /
                                (tuning.bytes_per_cycle * limits.compute_units);
  for (int index = 0; index < problem.sides(); ++index) {
    const PointProblem side(problem, index);
    const TimedPlan timed = plan_side(side, layout, limits);
    if (!std::isfinite(timed.cycles)) return std::nullopt;
    chosen.sides[index] = timed.plan;
    cycles += timed.cycles + limits.launch_cycles;
    // In half types, close pairs cost a float32 copy of the result, which is small beside the pair
    // arrays only if there are enough other points.
    chosen.sides[index].separates_close_pairs =
        is_large && has_saved_weights(side) && side.other.count >= side.features;
    chosen.sides[index].redoes_points = has_all_remedies && has_saved_weights(side);
    WorkspaceLayout workspace = shared;
    tilings_of(side, chosen.sides[index], layout.format, anchors, workspace, limits);
    chosen.workspace_bytes = std::max(chosen.workspace_bytes, workspace.end);
  }
  return TimedGradientPlan{chosen, cycles};
}

// The workspace holds what the sides share, and then one side's arrays.
void run_gram(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
              const Queue& queue) {
  const PartsLayout layout = layout_of(problem);
  WorkspaceLayout shared{workspace};
  const Anchors anchors = shared_arrays(layout, plan, shared);
  const bool in_place = reads_in_place(layout, plan);
  if (!in_place) launch_parts_for_gradient(layout, anchors, workspace, queue);
  const GradientProblem parts = in_place ? problem : on_parts(problem, layout, workspace);
  for (const int index : {0, 1}) {
    if (problem.results[index] == nullptr) continue;
    const PointProblem side(problem, index);
    WorkspaceLayout arrays = shared;
    auto [tiling, precise] =
        tilings_of(side, plan.sides[index], layout.format, anchors, arrays, queue.limits);
    if (plan.has_anchors) launch_anchor_weights(side, tiling, queue);
    launch_gram_points(PointProblem(parts, index), layout.format, tiling, queue);
    if (plan.sides[index].separates_close_pairs) {
      // Only a bfloat16 point is exact in its parts, as the precise product of close pairs needs.
      launch_close_pairs(side, tiling, problem.dtype == DType::kBFloat16, queue);
    }
    if (plan.sides[index].redoes_points) launch_failed_points(side, tiling, queue);
    if (plan.has_second_product) {
      launch_gram_points_again(PointProblem(parts, index), tiling, precise, queue);
      tiling = precise;
    }
    launch_marked_point_tiles(side, tiling, queue);
    if (tiling.split_tiles == 0) continue;
    sum_partials({tiling.sinks[1].data, plan.sides[index].splits, tiling.sinks[1].split_stride,
                  static_cast<char*>(side.result) + tiling.first_split * size_of(side.result_dtype),
                  side.result_dtype},
                 queue);
  }
}

}  // namespace hipgrad::hip::distance
