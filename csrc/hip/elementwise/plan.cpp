// Chooses kernels by which gradients are summed, and splits the sums over blocks.
#include <numeric>

#include "hip/common/sum_partials.h"
#include "hip/elementwise/strategies.h"

namespace hipgrad::hip::elementwise {
namespace {

constexpr int64_t kMostTerms = 256;       // in one running sum, which drifts with its length
constexpr double kWorkspaceShare = 0.04;  // of the incoming gradient, unless that is small
constexpr double kSmallWorkspace = 1 << 18;

bool is_summed(const Problem& problem, int side) {
  return std::ranges::any_of(problem.dims,
                             [&](const auto& d) { return sums_over(problem, side, d); });
}

int64_t target_count(const Problem& problem, int side) {
  return count_of(
      dims_where(problem, 1, [&](const auto& d) { return !sums_over(problem, side, d); }));
}

// How many partial sums of each element of a gradient fit the workspace, beside `used` others.
int64_t affordable_splits(const Problem& problem, int side, int64_t used = 0) {
  const auto bytes = static_cast<double>(count_of(problem.dims) * size_of(problem.dtype));
  const auto sums = static_cast<int64_t>(std::max(kWorkspaceShare * bytes, kSmallWorkspace)) /
                    size_of(real_of(problem.dtype));
  return std::max<int64_t>((sums - used) / target_count(problem, side), 1);
}

Step plan_sum(const Problem& problem, int side, int width, int64_t period, const Limits& limits) {
  constexpr int64_t kBlocksPerUnit = 12;   // a few rounds of blocks even out their finishing times
  constexpr int64_t kMostPartials = 2048;  // of one element: a single block adds those up
  constexpr int kRowTerms = 4 * kSumVectors;  // enough to pay for the final reduction
  constexpr int kLine = 32;                   // neighbouring threads over the columns

  Step step{Step::Strategy::kSum, problem, side, width};
  step.period = period;
  const int64_t kept = count_of(kept_dims(step));
  const int64_t summed = count_of(summed_dims(step, side));
  if (sums_over(problem, side, problem.dims[0])) {
    step.along = power_of_two_for(ceil_div(summed, kRowTerms), kThreads);
    step.along = std::max(step.along, power_of_two_for(std::min<int64_t>(summed, 4), 4));
    step.across = kThreads / step.along;
  } else {
    const int widest = std::max(kLine, kThreads / power_of_two_for(summed / kRowTerms, kThreads));
    step.across = static_cast<int>(ceil_div(kept, ceil_div(kept, widest)));
    step.along = kThreads / step.across;
  }

  const int64_t joined = period > 0 ? problem.dims[0].size / period : 1;
  const int64_t terms = ceil_div(summed, step.along);
  const int64_t tiles = ceil_div(kept, step.across);
  int64_t wanted =
      std::min({ceil_div(kBlocksPerUnit * limits.compute_units, tiles), 2 * terms / kRowTerms,
                kMostPartials / joined, affordable_splits(problem, side)});
  // IntegerPowerNorm rounds of blocks, so that the last one does not leave the card half empty.
  const int64_t round = int64_t{sum_blocks(size_of(problem.dtype))} * limits.compute_units;
  if (wanted * tiles > round) wanted = wanted * tiles / round * round / tiles;
  const int64_t each = std::min(ceil_div(terms, std::max<int64_t>(wanted, 1)), kMostTerms);
  step.per_split = round_up(each, kSumVectors) * step.along;
  step.splits[side] = ceil_div(summed, step.per_split) * joined;
  return step;
}

// Dense rows that are no whole number of vectors, against one broadcast row: some of them together
// are. Returns how many, or 1 if the problem is of another kind.
int64_t rows_to_join(const Problem& problem, int side, int width) {
  constexpr int64_t kLongestRow = 1 << 20, kLeastRows = 256;
  const Dims<5>& dims = problem.dims;
  if (dims.size() != 2 || sums_over(problem, side, dims[0]) || dims[0].size > kLongestRow ||
      dims[1].size < kLeastRows) {
    return 1;
  }
  for (const int operand : {1 - side, int{kGrad}}) {
    if (dims[1].stride[operand] != dims[0].stride[operand] * dims[0].size) return 1;
  }
  return width / std::gcd(dims[0].size, width);
}

// The rows of a two-dimensional problem from `first` on.
Problem rows_from(Problem problem, int64_t first) {
  const auto skip = [&](auto* data, size_t operand, int bytes) {
    using Byte = std::conditional_t<std::is_same_v<decltype(data), void*>, char, const char>;
    return data ? static_cast<Byte*>(data) + first * problem.dims[1].stride[operand] * bytes
                : nullptr;
  };
  for (size_t i = 0; i < problem.sources.size(); ++i) {
    Source& source = problem.sources[i];
    source.data = skip(source.data, i, source.bytes ? 1 : size_of(source.dtype));
  }
  for (size_t side = 0; side < problem.targets.size(); ++side) {
    Target& target = problem.targets[side];
    target.data = skip(target.data, kLeftTarget + side, size_of(target.dtype));
  }
  problem.dims[1].size -= first;
  return problem;
}

std::vector<Step> plan_one_sum(const Problem& problem, int side, const Limits& limits) {
  const auto summed =
      dims_where(problem, 1, [&](const auto& d) { return sums_over(problem, side, d); });
  const int width = fits_32_bits(summed, kWideSumIndex) ? kVectorBytes / size_of(problem.dtype) : 1;
  const int64_t inner = problem.dims[0].size;
  const int64_t joined = rows_to_join(problem, side, width);
  if (joined == 1) return {plan_sum(problem, side, inner % width == 0 ? width : 1, 0, limits)};

  Problem wide = problem;
  wide.dims[0].size *= joined;
  wide.dims[1].size /= joined;
  for (int64_t& stride : wide.dims[1].stride) stride *= joined;
  std::vector steps{plan_sum(wide, side, width, inner, limits)};
  if (problem.dims[1].size % joined != 0) {
    steps.push_back(plan_sum(rows_from(problem, wide.dims[1].size * joined), side, 1, 0, limits));
  }
  return steps;
}

Step plan_two_sums(const Problem& problem, const Limits& limits) {
  constexpr int kLeastAcross = 4;  // neighbouring lanes, which then read whole sectors
  constexpr int64_t kWavesPerUnit = 32, kLeastRounds = 8;

  const auto innermost_summed = std::ranges::find_if(problem.dims, [&](const auto& dim) {
    return sums_over(problem, 0, dim) || sums_over(problem, 1, dim);
  });
  const int side = sums_over(problem, 0, *innermost_summed) ? 1 : 0;
  const int wide = two_sums_width(size_of(problem.dtype));
  Step step{Step::Strategy::kTwoSums, problem, side, problem.dims[0].size % wide == 0 ? wide : 1};
  const int64_t kept = count_of(kept_dims(step));
  const int64_t own = count_of(summed_dims(step, side));
  const int64_t other = count_of(summed_dims(step, 1 - side));

  const bool rows = innermost_summed == problem.dims.begin();
  const int least_across = rows ? 1 : kLeastAcross;
  step.along = power_of_two_for(ceil_div(other, kTwoSumsVectors),
                                limits.wave_size / power_of_two_for(kept, least_across));
  step.across = rows ? 1 : power_of_two_for(kept, limits.wave_size / step.along);
  const int64_t tiles = ceil_div(other, step.along * kTwoSumsVectors);
  step.splits[1 - side] = tiles;

  const int64_t lanes = round_up(kept, step.across) * tiles * step.along;
  const int64_t used = tiles > 1 ? tiles * target_count(problem, 1 - side) : 0;
  const int64_t wanted =
      std::min({ceil_div(kWavesPerUnit * limits.compute_units * limits.wave_size, lanes),
                ceil_div(own, kLeastRounds), affordable_splits(problem, side, used)});
  step.per_split = std::min(ceil_div(own, wanted), kMostTerms);
  step.splits[side] = ceil_div(own, step.per_split);
  return step;
}

// Adds steps that give the same gradients, and room for their partial sums.
void add_steps(Plan& plan, const Problem& problem, std::vector<Step> steps) {
  for (const int side : {0, 1}) {
    int64_t splits = 0;
    for (const Step& step : steps) splits += step.splits[side];
    for (Step& step : steps) step.workspace_at[side] = -1;
    if (!is_summed(problem, side) || splits == 1) continue;
    const int64_t count = target_count(problem, side);
    plan.totals.push_back({problem.targets[side], plan.workspace_bytes, splits, count});
    for (Step& step : steps) {
      step.workspace_at[side] = plan.workspace_bytes;
      plan.workspace_bytes += step.splits[side] * count * size_of(real_of(problem.dtype));
    }
  }
  std::ranges::move(steps, std::back_inserter(plan.steps));
}

}  // namespace

Plan plan(const Problem& problem, const Limits& limits) {
  Plan plan;
  const std::array summed{is_summed(problem, 0), is_summed(problem, 1)};
  if (!summed[0] && !summed[1]) {
    plan.steps.push_back({Step::Strategy::kMap, problem, 0, kVectorBytes / size_of(problem.dtype)});
  } else if (summed[0] != summed[1]) {
    add_steps(plan, problem, plan_one_sum(problem, summed[0] ? 0 : 1, limits));
  } else if (problem.dims.size() <= kTwoSumsRank) {
    add_steps(plan, problem, {plan_two_sums(problem, limits)});
  } else {
    for (const int side : {0, 1}) {
      Problem alone = problem;
      alone.targets[1 - side].data = nullptr;
      add_steps(plan, alone, plan_one_sum(alone, side, limits));
    }
  }
  return plan;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  const DType real = real_of(problem.dtype);
  for (const Step& step : plan.steps) {
    if (step.strategy == Step::Strategy::kMap) return launch_map(step, queue);
    Sinks sinks;
    for (const int side : {0, 1}) {
      const int64_t at = step.workspace_at[side];
      sinks[side] = {
          at < 0 ? step.problem.targets[side] : Target{static_cast<char*>(workspace) + at, real},
          target_count(step.problem, side)};
    }
    (step.strategy == Step::Strategy::kSum ? launch_sum : launch_two_sums)(step, sinks, queue);
  }
  for (const auto& [target, at, splits, count] : plan.totals) {
    sum_partials(
        {static_cast<char*>(workspace) + at, splits, count, target.data, target.dtype, real},
        queue);
  }
}

}  // namespace hipgrad::hip::elementwise
