// Chooses a strategy and a tile by the shape of the result, and splits long sums.
#include <algorithm>
#include <array>
#include <utility>

#include "hip/common/sum_partials.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {
namespace {

// A result of one column is the same memory as its transpose, of one row, which threads prefer.
Problem oriented(Problem problem) {
  if (problem.n == 1) {
    std::swap(problem.m, problem.n);
    std::swap(problem.a, problem.b);
    std::swap(problem.bias.row_stride, problem.bias.column_stride);
  }
  return problem;
}

int64_t tile_count(const Problem& problem, const BlockTile& tile) {
  return problem.batch * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns);
}

// The largest tile that is mostly filled, and of which there are enough for the card.
Size tile_size(const Problem& problem, const Limits& limits) {
  constexpr double kLeastFilled = 0.8;   // of what the small tile fills
  constexpr int64_t kLargeLeastK = 512;  // alone on its unit, nothing hides its start and its end
  const int bytes = size_of(problem.dtype);
  const auto area = [&](Size size) {
    const BlockTile tile = BlockTile::of(size, bytes);
    return static_cast<double>(tile_count(problem, tile)) * tile.rows * tile.columns;
  };
  const auto suits = [&](Size size) {
    return area(Size::kSmall) >= kLeastFilled * area(size) &&
           4 * tile_count(problem, BlockTile::of(size, bytes)) >= int64_t{3} * limits.compute_units;
  };
  if (!are_packed(problem)) return Size::kSmall;
  if (bytes == 2 && limits.shared_bytes >= kLargeSharedBytes && problem.k >= kLargeLeastK &&
      suits(Size::kLarge)) {
    return Size::kLarge;
  }
  return bytes <= 4 && suits(Size::kMedium) ? Size::kMedium : Size::kSmall;
}

constexpr int64_t kSmallResult = 24 * 24;  // under a sixth of the small tile

// Whether a batch of factors is one aligned run of memory.
bool is_flat(const Matrix& factor, int64_t rows, int64_t k) {
  const bool deep = is_deep(factor);
  return is_aligned(factor.data, kAccessBytes) && factor.batch_stride == rows * k &&
         (rows == 1 || factor.row_stride == (deep ? k : 1)) &&
         (k == 1 || factor.column_stride == (deep ? 1 : rows));
}

// Splits the sum into whole steps, until there are `wanted` workers or a split has too few steps.
void split(Plan& plan, const Problem& problem, int64_t workers, int64_t wanted, int64_t step) {
  constexpr int64_t kLeastSteps = 8;
  // A running sum drifts with its length. kTiles restarts its sums by itself, and the tolerance of
  // half types is wide enough for 32 times the terms.
  const bool short_sums = plan.strategy == Plan::Strategy::kThreads && size_of(problem.dtype) > 2;
  const int64_t longest = int64_t{kLongestRunningSum} * (short_sums ? plan.lanes : 32);
  const int64_t steps = std::max<int64_t>(ceil_div(problem.k, step), 1);
  const int64_t splits = std::max(
      {std::min(wanted / workers, steps / kLeastSteps), ceil_div(problem.k, longest), int64_t{1}});
  plan.k_per_split = ceil_div(steps, splits) * step;
  plan.splits = ceil_div(steps * step, plan.k_per_split);
  if (plan.splits == 1) return;
  plan.scratch_bytes =
      plan.splits * problem.batch * problem.m * problem.n * size_of(real_of(problem.dtype));
}

// Aligned factors do better in the ring of kTiles, once they are deep enough to fill it. So do two
// misaligned ones that lie along a long sum, whose elements kTileRuns gathers from crowded banks.
bool suits_runs(const Problem& problem) {
  constexpr int64_t kLongSum = 512;
  if (size_of(problem.dtype) != 2 || problem.n > kLongestLine) return false;
  if (!are_packed(problem)) {
    return problem.k < kLongSum || !is_deep(problem.a) || !is_deep(problem.b);
  }
  return problem.k <= kRunKeptDepth &&
         (problem.bias.data == nullptr || problem.bias.column_stride == 1);
}

}  // namespace

int small_entries(const Problem& problem, const Limits& limits, int64_t others) {
  constexpr int kGranule = 8;  // entries, which keep every block's start aligned
  constexpr int64_t kUsualBytes = 24 << 10, kMostBytes = 48 << 10, kBlocksPerUnit = 4;
  const int64_t bytes = ((problem.m + problem.n) * problem.k + others) * size_of(problem.dtype);
  if (problem.m * problem.n > kSmallResult || problem.k == 0 ||
      problem.batch < int64_t{2} * kGranule || kGranule * bytes > kMostBytes ||
      !is_flat(problem.a, problem.m, problem.k) || !is_flat(problem.b, problem.n, problem.k)) {
    return 0;
  }
  const int64_t entries =
      std::min(kUsualBytes / bytes, problem.batch / (kBlocksPerUnit * limits.compute_units));
  return std::max(static_cast<int>(entries) / kGranule, 1) * kGranule;
}

Plan plan(const Problem& given, const Limits& limits) {
  constexpr int64_t kLeastOuterSide = 16;
  constexpr int64_t kThreadsPerUnit = 1024, kTilesPerUnit = 2;
  constexpr int64_t kTermsPerLane = 32;  // enough to pay for the shuffles

  const Problem problem = oriented(given);
  Plan chosen{Plan::Strategy::kThreads, Size::kSmall, 1, 1, 0, 0};
  if ((chosen.entries = small_entries(problem, limits)) > 0) {
    chosen.strategy = Plan::Strategy::kSmall;
    return chosen;
  }
  if (problem.k <= kThreadSide && std::min(problem.m, problem.n) >= kLeastOuterSide) {
    chosen.strategy = Plan::Strategy::kOuter;
    return chosen;
  }
  if (std::min({problem.m, problem.n, problem.k}) <= kThreadSide ||
      problem.m * problem.n <= kSmallResult) {
    const int64_t groups =
        problem.batch * ceil_div(problem.m, kThreadSide) * ceil_div(problem.n, kThreadSide);
    const int64_t wanted = kThreadsPerUnit * limits.compute_units;
    if (is_deep(problem.m > problem.n ? problem.a : problem.b) ||
        problem.m * problem.n <= kThreadSide) {
      chosen.lanes = power_of_two_for(problem.k / kTermsPerLane, limits.wave_size);
    }
    split(chosen, problem, groups * chosen.lanes, wanted, int64_t{kThreadSide} * chosen.lanes);
    return chosen;
  }
  chosen.strategy = Plan::Strategy::kTiles;
  chosen.size = tile_size(problem, limits);
  const BlockTile tile = BlockTile::of(chosen.size, size_of(problem.dtype));
  const int64_t wanted = chosen.size == Size::kSmall ? kTilesPerUnit * limits.compute_units : 1;
  split(chosen, problem, tile_count(problem, tile), wanted, tile.depth);
  if (chosen.splits == 1 && suits_runs(problem)) {
    chosen.strategy = Plan::Strategy::kTileRuns;
    chosen.runs = plan_runs(problem, limits);
  }
  return chosen;
}

void run(const Problem& given, const Plan& plan, void* scratch, const Queue& queue) {
  const Problem problem = oriented(given);
  constexpr std::array kLaunchers{launch_tiles, launch_tile_runs, launch_threads, launch_small,
                                  launch_outer};
  kLaunchers[static_cast<size_t>(plan.strategy)](problem, plan, scratch, queue);
  if (plan.splits == 1) return;
  sum_partials(
      {scratch, plan.splits, problem.batch * problem.m * problem.n, problem.result, problem.dtype},
      queue);
}

bool suits_blas(const Problem& problem) {
  // Multiply-adds for each element moved. Above these, arithmetic bounds the product.
  constexpr double kHalfIntensity = 160, kWideIntensity = 32;
  const auto inverse = [](int64_t size) { return 1 / static_cast<double>(size); };
  return problem.k > 0 && 1 / (inverse(problem.m) + inverse(problem.n) + inverse(problem.k)) >=
                              (size_of(problem.dtype) == 2 ? kHalfIntensity : kWideIntensity);
}

}  // namespace hipgrad::hip::gemm
