// The plan of kTwoSums: how a wave's lanes are arranged, and how the main loop is split.
#include <cmath>

#include "hip/elementwise/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::elementwise {
namespace {

// Whether the only gradient is a sum, which reads nothing but the incoming gradient.
bool only_sums_gradient(const Problem& problem) {
  return (is_summed(problem, 0) || is_summed(problem, 1)) && is_uniform(problem, kLeft) &&
         is_uniform(problem, kRight) &&
         (problem.targets[0].data == nullptr || problem.targets[1].data == nullptr);
}

// The kernel reads an incoming gradient of the problem's type, and writes no sum that is wider than
// its arithmetic.
bool has_plain_types(const Problem& problem) {
  const Source& grad = problem.sources[kGrad];
  return grad.data != nullptr && grad.dtype == problem.dtype &&
         std::ranges::none_of(problem.targets, [&](const Target& target) {
           return target.data != nullptr && size_of(target.dtype) > size_of(real_of(problem.dtype));
         });
}

// Arranges the lanes of a wave for kTwoSums. Returns false if the partial sums of the other side
// would take too much workspace.
bool arrange_lanes(Plan& plan, const Problem& problem, const TwoSumsDims& dims,
                   const Limits& limits) {
  const int64_t kept = count_of(dims.common), other = count_of(dims.other);
  const auto innermost = [](const Dims<5>& some) {
    return some.empty() ? INT64_MAX : some[0].stride[kGrad];
  };
  const bool has_sum = is_summed(problem, 1 - plan.side);
  const int64_t wanted = ceil_div(other, kSlots);
  // If the innermost dimension is kept, adjacent lanes read a contiguous run of it. A shorter run
  // leaves more lanes for the other side's sum, which then has fewer tiles and so fewer partial
  // sums.
  for (int run = limits.tuning->elementwise.run_bytes; run >= kSectorBytes; run /= 2) {
    const int lanes =
        power_of_two_for(run / (plan.width * size_of(problem.dtype)), limits.wave_size);
    const int beside =
        innermost(dims.common) < innermost(dims.other) ? power_of_two_for(kept, lanes) : 1;
    plan.along = power_of_two_for(wanted, limits.wave_size / beside);
    plan.across = innermost(dims.common) < innermost(dims.own)
                      ? power_of_two_for(kept, limits.wave_size / plan.along)
                      : 1;
    const int64_t tiles = ceil_div(wanted, plan.along);
    plan.slots = static_cast<int>(ceil_div(other, tiles * plan.along));
    plan.splits[1 - plan.side] = has_sum ? ceil_div(other, plan.along * plan.slots) : 1;
    if (!has_sum || tiles <= std::max<int64_t>(affordable_splits(problem, 1 - plan.side), 1))
      return true;
  }
  return false;
}

// Chooses how many threads of a block, and how many blocks, share the main loop of kTwoSums.
void split_loop(Plan& plan, const Problem& problem, const TwoSumsDims& dims, const Limits& limits) {
  constexpr int kMostDepth = 64;
  const auto& tuning = limits.tuning->elementwise;
  const int bytes = size_of(problem.dtype), rows = two_sums_rows(plan.width, bytes);
  const int lanes = plan.across * plan.along, resident = two_sums_blocks(plan.width, bytes);
  const int64_t own = count_of(dims.own);
  const int64_t teams = ceil_div(count_of(dims.common), plan.across) *
                        ceil_div(count_of(dims.other), plan.along * plan.slots);
  const bool has_sum = is_summed(problem, plan.side);
  const int64_t affordable = has_sum ? affordable_splits(problem, plan.side) : own;
  // The iterations that one split's partial sums cost, which are written and read.
  const double of_partials = 2.0 * static_cast<double>(target_count(problem, plan.side)) *
                             size_of(real_of(problem.dtype)) /
                             (kThreads * rows * plan.slots * plan.width * bytes) /
                             limits.compute_units;
  // A team fills a wave if the main loop's next rows are the next in memory.
  const int most_depth =
      power_of_two_for(ceil_div(own, rows), std::min(kThreads / lanes, kMostDepth));
  double least = INFINITY;
  for (int depth = std::min(plan.across > 1 ? 1 : limits.wave_size / lanes, most_depth);
       depth <= most_depth; depth *= 2) {
    const int64_t iterations = ceil_div(own, depth * rows);
    const int64_t blocks = ceil_div(teams * lanes * depth, kThreads);
    const int64_t fewest = ceil_div(iterations * rows, kMostTerms);
    const int64_t most =
        std::min({iterations, affordable, ceil_div(32 * limits.compute_units, blocks)});
    for (int64_t wanted = fewest; wanted <= std::max(fewest, most); wanted += 1 + wanted / 16) {
      const int64_t each = ceil_div(iterations, wanted), splits = ceil_div(iterations, each);
      const auto per_unit = static_cast<double>(
          ceil_div(ceil_div(teams * splits * lanes * depth, kThreads), limits.compute_units));
      double cost = (std::max<double>(per_unit, resident - 1) + tuning.exposed_share * resident) *
                    (static_cast<double>(each) + tuning.block_iterations);
      if (has_sum && splits > 1)
        cost += tuning.launch_iterations + of_partials * static_cast<double>(splits);
      if (has_sum && splits > std::max<int64_t>(affordable, 1)) cost *= static_cast<double>(splits);
      if (cost >= least) continue;
      least = cost;
      plan.depth = depth;
      plan.per_split = each * depth * rows;
      plan.splits[plan.side] = has_sum ? splits : 1;
    }
  }
}

}  // namespace

std::optional<Plan> plan_two_sums(const Problem& problem, const Limits& limits) {
  const auto in_both_sums = [&](const auto& dim) {
    return sums_over(problem, 0, dim) && sums_over(problem, 1, dim);
  };
  const bool has_both = is_summed(problem, 0) && is_summed(problem, 1);
  if (!(has_both || only_sums_gradient(problem)) || !has_plain_types(problem) ||
      problem.dims.size() > kTwoSumsRank || !fits_32_bits(problem.dims, kMostSumIndex) ||
      std::ranges::any_of(problem.dims, in_both_sums)) {
    return std::nullopt;
  }
  // The sum over the inner dimensions is reduced across lanes, and the main loop runs over the
  // outer sum.
  const auto inner = std::ranges::find_if(problem.dims, [&](const auto& dim) {
    return sums_over(problem, 0, dim) || sums_over(problem, 1, dim);
  });
  const int inner_side = sums_over(problem, 0, *inner) ? 0 : 1;
  Plan plan{Plan::Strategy::kTwoSums,
            has_both || inner == problem.dims.begin() ? 1 - inner_side : inner_side};
  const int width = two_sums_width(size_of(problem.dtype));
  plan.width = has_vectors(problem, kGrad, width) && problem.dims[0].size % width == 0 ? width : 1;
  const TwoSumsDims dims(problem, plan.side, plan.width);
  if (!arrange_lanes(plan, problem, dims, limits)) return std::nullopt;
  split_loop(plan, problem, dims, limits);
  return plan;
}

bool suits_two_sums(const Problem& problem, const Plan& plan, const Limits& limits) {
  if (is_summed(problem, 0) && is_summed(problem, 1)) return true;
  const auto& tuning = limits.tuning->elementwise;
  // Plain row sums need too many shuffles, unless a row is short and fills a lane or two.
  // Elsewhere, short runs would not coalesce.
  const bool is_fast =
      problem.dims.size() == 2 && is_summed(problem, 1 - plan.side)
          ? plan.along <= 2 && 2 * plan.slots > kSlots
          : problem.dims[0].size * size_of(problem.dtype) >= tuning.least_one_sum_run_bytes;
  return is_fast && plan.splits[1 - plan.side] <= tuning.most_splits &&
         count_of(TwoSumsDims(problem, plan.side, plan.width).own) >= tuning.least_one_sum_rows;
}

}  // namespace hipgrad::hip::elementwise
