// Splits the other points over blocks, and joins the splits.
#include <cmath>
#include <utility>

#include "hip/common/sum_partials.h"
#include "hip/distance/strategies.h"
#include "hip/kernel_sums/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::kernel_sums {
namespace {

// The elements of each result, for one split.
struct Counts {
  int64_t sums, pulls, shifts;

  explicit Counts(const Problem& problem) {
    const int64_t points = problem.entries * problem.own.count;
    sums = problem.sums != nullptr ? points * problem.columns : 0;
    pulls = problem.pulls != nullptr ? points * problem.features : 0;
    shifts = problem.shifts != nullptr ? points : 0;
  }
};

}  // namespace

bool suits_registers(int64_t features, int64_t columns, DType dtype, const Limits& limits) {
  return fits_registers(features, dtype) &&
         columns <= tuning_for(limits).kernel_sums.most_chunked_columns;
}

Plan plan(const Problem& problem, const Limits& limits) {
  const auto& tuning = tuning_for(limits).kernel_sums;
  const Counts counts(problem);
  const int64_t bytes = (counts.sums + counts.pulls + counts.shifts) * size_of(problem.dtype);
  const int64_t blocks =
      problem.entries * ceil_div(problem.own.count, kThreads * Registers::of(problem).points);
  const int64_t most =
      std::min({(distance::kMostPartialBytes + 4 * bytes) / std::max<int64_t>(bytes, 1),
                problem.other.count / tuning.block_overhead, int64_t{8} * limits.compute_units});
  Plan best{};
  double least = INFINITY;
  for (int64_t wanted = 1; wanted == 1 || wanted <= most; wanted += 1 + wanted / 16) {
    const int64_t each = round_up(ceil_div(problem.other.count, wanted), kBatch),
                  splits = ceil_div(problem.other.count, each);
    // The last blocks of a compute unit run with too little company, which costs about half a
    // round.
    const int64_t on_a_unit =
        ceil_div(blocks * splits, limits.compute_units) + tuning.busy_blocks / 2;
    const double time = distance::product(on_a_unit, each + tuning.block_overhead);
    if (time >= least) continue;
    least = time;
    best = {splits, each, splits > 1 || problem.pass == Pass::kOnline ? splits * bytes : 0};
  }
  return best;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (plan.workspace_bytes == 0) return launch_visit(problem, plan, queue);
  const Counts counts(problem);
  char* next = static_cast<char*>(workspace);
  const auto take = [&](int64_t count) -> void* {
    return count == 0 ? nullptr
                      : std::exchange(next, next + plan.splits * count * size_of(problem.dtype));
  };
  Problem partial = problem;
  partial.sums = take(counts.sums);
  partial.pulls = take(counts.pulls);
  partial.shifts = take(counts.shifts);
  launch_visit(partial, plan, queue);
  if (problem.pass == Pass::kOnline) return launch_join(problem, partial, plan.splits, queue);
  if (counts.sums > 0)
    sum_partials({partial.sums, plan.splits, counts.sums, problem.sums, problem.dtype}, queue);
  if (counts.pulls > 0)
    sum_partials({partial.pulls, plan.splits, counts.pulls, problem.pulls, problem.dtype}, queue);
}

}  // namespace hipgrad::hip::kernel_sums
