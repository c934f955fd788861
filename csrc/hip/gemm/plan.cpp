// Chooses a strategy and a tile by the shape of the result, and applies split-K if the result alone
// gives too few blocks to occupy the card.
#include <algorithm>
#include <array>
#include <utility>

#include "hip/common/sum_partials.h"
#include "hip/gemm/boxes.h"
#include "hip/gemm/cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// Transposes a problem whose result has one column. Such a result has the same layout as its
// transpose, and kThreads is faster on a single row.
Problem oriented(const Problem& given) {
  Problem problem = given;
  if (problem.n == 1) {
    std::swap(problem.m, problem.n);
    std::swap(problem.a, problem.b);
    std::swap(problem.bias.row_stride, problem.bias.column_stride);
  }
  return problem;
}

// The largest tile size that wastes little on padding, and still gives blocks to most compute
// units.
Size tile_size(const Problem& problem, const Limits& limits, Size largest) {
  const auto& tuning = limits.tuning->gemm;
  const int bytes = size_of(problem.dtype);
  const auto area = [&](Size size) {
    const BlockTile tile = BlockTile::of(size, bytes);
    return static_cast<double>(tile_count(problem, tile)) * tile.rows * tile.columns;
  };
  const auto suits = [&](Size size) {
    return 100 * area(Size::kSmall) >= tuning.least_filled_percent * area(size) &&
           100 * tile_count(problem, BlockTile::of(size, bytes)) >=
               int64_t{tuning.least_busy_percent} * limits.compute_units;
  };
  if (!are_vectorized(problem)) return Size::kSmall;
  if (largest == Size::kLarge && bytes == 2 && limits.has_large_tiles &&
      limits.shared_bytes >= kLargeSharedBytes && problem.k >= tuning.large_least_k &&
      suits(Size::kLarge)) {
    return Size::kLarge;
  }
  return largest != Size::kSmall && bytes <= 4 && suits(Size::kMedium) ? Size::kMedium
                                                                       : Size::kSmall;
}

// Whether a batch of operands is contiguous and aligned as a whole.
bool is_flat(const Matrix& operand, int64_t rows, int64_t k) {
  const bool k_major = is_k_major(operand);
  return is_aligned(operand.data, kVectorBytes) && operand.batch_stride == rows * k &&
         (rows == 1 || operand.row_stride == (k_major ? k : 1)) &&
         (k == 1 || operand.column_stride == (k_major ? 1 : rows));
}

// Plans split-K. Each split has `workers` threads or tiles and a whole number of steps of K. Splits
// are added until there are `wanted` workers in all, or until a split would have too few steps.
void split_k(Plan& plan, const Problem& problem, const Limits& limits, int64_t workers,
             int64_t wanted, int64_t step) {
  const auto& tuning = limits.tuning->gemm;
  const int64_t longest = longest_split(plan.strategy, problem.dtype, plan.lanes, limits);
  const int64_t steps = ceil_div(problem.k, step);
  const int64_t splits = std::max({std::min(wanted / workers, steps / tuning.least_steps_per_split),
                                   ceil_div(problem.k, longest), int64_t{1}});
  set_splits(plan, problem, splits, step);
}

Plan plan_threads(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  constexpr int kTinyResult = 48, kShortK = 24;
  Plan plan{Plan::Strategy::kThreads};
  const int64_t groups =
      problem.batch * ceil_div(problem.m, kThreadSide) * ceil_div(problem.n, kThreadSide);
  const int64_t wanted = int64_t{tuning.threads_per_unit} * limits.compute_units;
  if (is_k_major(problem.m > problem.n ? problem.a : problem.b) ||
      problem.m * problem.n <= kThreadSide) {
    plan.lanes = power_of_two_for(problem.k / tuning.terms_per_lane, limits.wave_size);
  } else if (problem.m * problem.n <= kTinyResult && problem.k > kShortK) {
    // With one lane for each sum, the few threads of a batch entry would not read a whole sector.
    plan.lanes = kThreadSide;
  }
  split_k(plan, problem, limits, groups * plan.lanes, wanted, int64_t{kThreadSide} * plan.lanes);
  plan.cycles = cycles_of(problem, plan, limits);
  return plan;
}

// Returns nothing if the strategy cannot run the problem.
std::optional<Plan> plan_as(Plan::Strategy strategy, const Problem& problem, const Limits& limits) {
  using enum Plan::Strategy;
  if (strategy == kTiles) return plan_tiles(problem, limits);
  if (strategy == kThreads) return plan_threads(problem, limits);
  if (strategy == kParts) return plan_parts(problem, limits);
  if (strategy == kBoxes) {
    const auto box = problem.k > 0 ? choose_box(BoxWork(problem, limits), limits) : std::nullopt;
    if (!box) return std::nullopt;
    return Plan{.strategy = kBoxes,
                .workspace_bytes = box->workspace_bytes,
                .box = box->shape,
                .cycles = box->cycles};
  }
  Plan plan{.strategy = strategy,
            .entries = strategy == kSmall ? small_entries(problem, limits) : 1};
  if (strategy == kSmall ? plan.entries == 0 : problem.k > kThreadSide) return std::nullopt;
  plan.cycles = cycles_of(problem, plan, limits);
  return plan;
}

}  // namespace

// The rounding error of a running sum grows with its length.
int64_t longest_split(Plan::Strategy strategy, DType dtype, int lanes, const Limits& limits) {
  if (strategy == Plan::Strategy::kParts)
    return int64_t{kLongestRunningSum} * parts_restart_depth(limits);
  // A split may have 32 times the usual terms in kTiles, which restarts its float32 and float64
  // sums by itself, and for half types, whose tolerance is wide enough.
  const bool on_threads = strategy == Plan::Strategy::kThreads;
  const int64_t longest =
      int64_t{kLongestRunningSum} * (on_threads && size_of(dtype) > 2 ? lanes : 32);
  if (on_threads || dtype != DType::kFloat16) return longest;
  // Matrix cores truncate their sums. This limit keeps that error within half of float16's
  // tolerance, for a sum that grows evenly.
  return std::min(longest, static_cast<int64_t>(16 * 1e-3F / limits.matrix_sum_loss));
}

void set_splits(Plan& plan, const Problem& problem, int64_t splits, int64_t step) {
  const int64_t steps = std::max<int64_t>(ceil_div(problem.k, step), 1);
  plan.k_per_split = ceil_div(steps, splits) * step;
  plan.splits = ceil_div(steps * step, plan.k_per_split);
  if (plan.splits == 1) return;
  plan.workspace_bytes = round_up(
      plan.splits * problem.batch * problem.m * problem.n * size_of(real_of(problem.dtype)),
      kVectorBytes);
}

int small_entries(const Problem& problem, const Limits& limits, int64_t others) {
  const auto& tuning = limits.tuning->gemm;
  // A block takes a multiple of this many entries, which keeps its first address aligned.
  constexpr int kGranule = 8;
  // kMostResult keeps the indices within a block's results small.
  constexpr int64_t kMostBytes = 48 << 10, kMostResult = 1024;
  const int64_t bytes = ((problem.m + problem.n) * problem.k + others) * size_of(problem.dtype);
  if (problem.m * problem.n > kMostResult || problem.k == 0 || problem.periods[0] != 0 ||
      problem.batch < int64_t{2} * kGranule || kGranule * bytes > kMostBytes ||
      !is_flat(problem.a, problem.m, problem.k) || !is_flat(problem.b, problem.n, problem.k)) {
    return 0;
  }
  const int64_t entries =
      std::min(tuning.small_block_bytes / bytes,
               problem.batch / (tuning.small_blocks_per_unit * limits.compute_units));
  return std::max(static_cast<int>(entries) / kGranule, 1) * kGranule;
}

Plan plan_tiles(const Problem& given, const Limits& limits, Size largest) {
  const Problem problem = oriented(given);
  Plan plan{Plan::Strategy::kTiles, tile_size(problem, limits, largest)};
  const BlockTile tile = BlockTile::of(plan.size, size_of(problem.dtype));
  const int64_t wanted = plan.size == Size::kSmall
                             ? int64_t{limits.tuning->gemm.tiles_per_unit} * limits.compute_units
                             : 1;
  split_k(plan, problem, limits, tile_count(problem, tile), wanted, tile.depth);
  plan.cycles = cycles_of(problem, plan, limits);
  return plan;
}

Plan plan(const Problem& given, const Limits& limits, float to_beat) {
  using enum Plan::Strategy;
  const Forced forced = limits.tuning->gemm.strategy;
  const Problem problem = oriented(given);
  if (forced != 0) {
    if (const auto chosen = plan_as(static_cast<Plan::Strategy>(forced - 1), problem, limits))
      return *chosen;
  }
  Plan best = plan_tiles(problem, limits);
  const auto consider = [&](Plan::Strategy strategy) {
    if (const auto other = plan_as(strategy, problem, limits); other && other->cycles < best.cycles)
      best = *other;
  };
  for (const Plan::Strategy strategy : {kThreads, kSmall, kOuter}) consider(strategy);
  if (parts_rate(limits) > 0 && best.cycles > kLeastPartsCycles) consider(kParts);
  // The search for a box takes microseconds, so it is skipped if no box could win.
  if (has_short_side(problem) &&
      least_box_cycles(least_bytes(problem), limits) < std::min(best.cycles, to_beat))
    consider(kBoxes);
  return best;
}

void run(const Problem& given, const Plan& plan, void* workspace, const Queue& queue) {
  using enum Plan::Strategy;
  const Problem problem = oriented(given);
  if (plan.strategy == kBoxes)
    return launch_boxes(BoxWork(problem, queue.limits), plan.box, workspace, queue);
  const auto parts = queue.limits.has_wgmma ? launch_wgmma_parts : launch_parts;
  (plan.strategy == kTiles     ? launch_tiles
   : plan.strategy == kParts   ? parts
   : plan.strategy == kThreads ? launch_threads
   : plan.strategy == kOuter   ? launch_outer
                               : launch_small)(problem, plan, workspace, queue);
  sum_splits(problem, plan, workspace, queue);
}

void sum_splits(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (plan.splits == 1) return;
  sum_partials({workspace, plan.splits, problem.batch * problem.m * problem.n, problem.result,
                problem.dtype},
               queue);
}

}  // namespace hipgrad::hip::gemm
