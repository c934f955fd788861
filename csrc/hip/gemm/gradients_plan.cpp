// Plans the backward of a product, so that the gradients share their reads where that is faster.
#include <algorithm>
#include <utility>

#include "hip/gemm/boxes.h"
#include "hip/gemm/cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

using Strategy = GradientsPlan::Strategy;
using Bias = GradientsPlan::Bias;

// The bytes of the incoming gradient.
float grad_bytes(const Gradients& gradients) {
  const Problem& left = gradients.left;
  return static_cast<float>(left.batch * left.m * left.k * size_of(left.dtype));
}

// The time that the bias's gradient takes after the products.
float bias_cycles(const Gradients& gradients, Bias way, const Limits& limits) {
  if (!gradients.bias.wanted || way == Bias::kWhole) return 0;
  const Problem& left = gradients.left;
  // The sums of columns or rows are written and read again, unrounded.
  const auto terms = static_cast<float>(way == Bias::kColumnSums ? left.m : left.k);
  const float passes = way != Bias::kApart
                           ? 2.F * size_of(real_of(left.dtype)) / size_of(left.dtype) / terms
                       : gradients.bias.is_copy() ? 2.F
                                                  : 1.3F;
  const float launches = gradients.bias.sums_entries ? 2.F : 1.F;
  return launches * streaming_cycles(passes * grad_bytes(gradients) / launches, limits);
}

GradientsPlan plan_separately(const Gradients& gradients, const Limits& limits, Blas blas) {
  const Problem& right = gradients.right;
  GradientsPlan chosen{.left = route(gradients.left, limits, blas),
                       .right = route(right, limits, blas)};
  chosen.cycles =
      chosen.left.cycles + chosen.right.cycles + bias_cycles(gradients, Bias::kApart, limits);
  // As in route(), BLAS gets the benefit of the doubt where there is no bias.
  if (chosen.left.blas && chosen.right.blas && !gradients.bias.wanted)
    chosen.cycles *= limits.tuning->gemm.blas_handicap;
  // A result with one column is computed as its transpose, which has other column sums.
  if (!gradients.bias.wanted || !gradients.bias.sums_rows || right.n == 1) return chosen;
  if (const auto summing = route_with_column_sums(right, limits)) {
    const float cycles =
        chosen.left.cycles + summing->cycles + bias_cycles(gradients, Bias::kColumnSums, limits);
    if (cycles < chosen.cycles) {
      chosen.right = *summing;
      chosen.bias = Bias::kColumnSums;
      chosen.cycles = cycles;
    }
  }
  return chosen;
}

std::optional<GradientsPlan> plan_small(const Gradients& gradients, const Limits& limits) {
  const Problem &left = gradients.left, &right = gradients.right;
  // The kernel writes the scaled copy in the memory order of the incoming gradient, so the incoming
  // gradient must be row-major.
  const int entries = small_entries(left, limits, right.m * right.k);
  if (entries == 0 || small_entries(right, limits) == 0 || !is_k_major(left.a)) return std::nullopt;
  const BiasGradient& bias = gradients.bias;
  const Bias way = !bias.wanted     ? Bias::kApart
                   : bias.is_copy() ? Bias::kWhole
                   : bias.sums_rows ? Bias::kColumnSums
                                    : Bias::kApart;
  return GradientsPlan{
      .strategy = Strategy::kSmall,
      .bias = way,
      .entries = entries,
      .cycles = small_gradients_cycles(gradients, entries, way == Bias::kWhole, limits) +
                bias_cycles(gradients, way, limits)};
}

// Divides N evenly among tiles of this size. They are the splits of the first operand's gradient.
Plan split_into_tiles(const Gradients& gradients, Size size, const Limits& limits) {
  const Problem& right = gradients.right;
  // Aligned rows are cut at cache lines. Realigning takes a vector of the tile's width.
  constexpr int kLine = 64, kVector = 8;
  const bool realigns = limits.copies_async && !is_vectorized_operand(right, right.b, right.n);
  const int columns =
      BlockTile::of_gradients(size, limits.copies_async).columns - (realigns ? kVector : 0);
  Plan plan{};
  set_splits(plan, gradients.left, ceil_div(right.n, columns), realigns ? kVector : kLine);
  return plan;
}

// The kernel of kTiles needs row-major matrices for the first operand and the incoming gradient. It
// has one size of tile for every card, and two wider ones for WGMMA.
std::optional<GradientsPlan> plan_tile_gradients(const Gradients& gradients, const Limits& limits) {
  const Problem& right = gradients.right;
  // Every 64 of K read the incoming gradient again, so beyond this, separate products are faster.
  constexpr int kLongestK = 256;
  if (!limits.has_matrix_cores || size_of(right.dtype) != 2 || is_k_major(right.a) ||
      is_k_major(right.b) || right.m > kLongestK)
    return std::nullopt;
  const BiasGradient& bias = gradients.bias;
  GradientsPlan plan{.strategy = Strategy::kTiles,
                     .bias = !bias.wanted        ? Bias::kApart
                             : bias.sums_rows    ? Bias::kColumnSums
                             : bias.sums_columns ? Bias::kRowSums
                                                 : Bias::kApart};
  const int64_t least_splits =
      ceil_div(right.k, longest_split(Plan::Strategy::kTiles, right.dtype, 1, limits));
  std::optional<GradientsPlan> best;
  for (const Size size : {Size::kSmall, Size::kMedium, Size::kLarge}) {
    const BlockTile tile = BlockTile::of_gradients(size, limits.copies_async);
    plan.left.plan = split_into_tiles(gradients, size, limits);
    const int64_t tiles = right.batch * ceil_div(right.m, tile.rows) * plan.left.plan.splits;
    // M is split until the blocks fill the card once or a few times, or not at all.
    int64_t tried = 0;
    for (const int blocks_per_unit : {0, 1, 2, 4}) {
      const int64_t splits = std::max(blocks_per_unit * limits.compute_units / tiles, least_splits);
      if (std::exchange(tried, splits) == splits) continue;
      plan.right.plan = {.size = size};
      set_splits(plan.right.plan, right, splits, tile.depth);
      plan.workspace_bytes = plan.left.plan.workspace_bytes + plan.right.plan.workspace_bytes;
      if (plan.workspace_bytes > kMostPartialBytes) break;
      plan.cycles = tile_gradients_cycles(gradients, plan, limits) +
                    bias_cycles(gradients, plan.bias, limits);
      if (!best || plan.cycles < best->cycles) best = plan;
    }
    if (!limits.has_wgmma || plan.left.plan.splits == 1) break;
  }
  return best;
}

std::optional<GradientsPlan> plan_boxes(const Gradients& gradients, const Limits& limits) {
  if (gradients.left.periods != gradients.right.periods) return std::nullopt;
  const auto with = [&](Bias way) -> std::optional<GradientsPlan> {
    const auto box = choose_box(BoxWork(gradients, way == Bias::kWhole, limits), limits);
    if (!box) return std::nullopt;
    return GradientsPlan{.strategy = Strategy::kBoxes,
                         .bias = way,
                         .box = box->shape,
                         .workspace_bytes = box->workspace_bytes,
                         .cycles = box->cycles + bias_cycles(gradients, way, limits)};
  };
  const BiasGradient& bias = gradients.bias;
  const Problem& left = gradients.left;
  const bool is_matrix = !bias.sums_rows && !bias.sums_columns && left.m > 1 && left.k > 1;
  // The bias's gradient has the orientation of the incoming gradient.
  if (!bias.wanted || (is_matrix && !is_k_major(left.a))) return with(Bias::kApart);
  const auto whole = with(Bias::kWhole);
  // The sums of a whole matrix over the batch can take more shared memory than they are worth.
  if (whole && !(is_matrix && bias.sums_entries)) return whole;
  const auto apart = with(Bias::kApart);
  return whole && (!apart || whole->cycles <= apart->cycles) ? whole : apart;
}

}  // namespace

GradientsPlan plan(const Gradients& gradients, const Limits& limits, Blas blas) {
  const Forced forced = limits.tuning->gemm.gradient_strategy;
  std::optional<GradientsPlan> best;
  const auto consider = [&](Strategy strategy, const std::optional<GradientsPlan>& other) {
    if (other && (!best || forces(forced, strategy) ||
                  (!forces(forced, best->strategy) && other->cycles < best->cycles)))
      best = other;
  };
  consider(Strategy::kSmall, plan_small(gradients, limits));
  consider(Strategy::kTiles, plan_tile_gradients(gradients, limits));
  if (has_short_side(gradients.left) || forces(forced, Strategy::kBoxes))
    consider(Strategy::kBoxes, plan_boxes(gradients, limits));
  // Separate products need no plans if the reads of the incoming gradient alone take too long.
  const float least = streaming_cycles(least_bytes(gradients.left), limits) +
                      streaming_cycles(least_bytes(gradients.right), limits) +
                      std::min(bias_cycles(gradients, Bias::kColumnSums, limits),
                               bias_cycles(gradients, Bias::kApart, limits));
  if (!best || forced != 0 || best->cycles > least)
    consider(Strategy::kSeparate, plan_separately(gradients, limits, blas));
  return *best;
}

void run(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
         const Queue& queue) {
  if (plan.strategy == Strategy::kSmall)
    return launch_small_gradients(gradients, plan.entries, queue);
  if (plan.strategy == Strategy::kTiles)
    return launch_tile_gradients(gradients, plan, workspace, queue);
  launch_boxes(BoxWork(gradients, plan.bias == Bias::kWhole, queue.limits), plan.box, workspace,
               queue);
}

}  // namespace hipgrad::hip::gemm
