// The elementwise plan. Problems without a sum, problems with one sum over whole vectors or dense
// operands, and most problems that write nothing but sums stay in registers. All others go through
// boxes in shared memory. Long sums are split over blocks.
#include <numeric>
#include <optional>

#include "hip/common/sum_partials.h"
#include "hip/elementwise/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::elementwise {
namespace {

using Strategy = Plan::Strategy;

// A few consecutive rows of a dense matrix make up whole vectors, so its column sums can be taken
// over such longer rows first. Returns how many rows to join, or 1 if that cannot be done.
int rows_to_fold(const Problem& problem, int side) {
  constexpr int kLeastRows = 16;  // Fewer would not pay for the partial sums.
  const auto joins = [&](Operand source) {
    return is_uniform(problem, source) || is_dense(problem, source);
  };
  if (problem.dims.size() != 2 || sums_over(problem, side, problem.dims[0]) ||
      !std::ranges::all_of(std::array{kLeft, kRight, kGrad}, joins)) {
    return 1;
  }
  const int fold =
      problem.width() / static_cast<int>(std::gcd(problem.dims[0].size, problem.width()));
  const int64_t rows = problem.dims[1].size;
  return rows % fold == 0 && rows / fold >= kLeastRows && affordable_splits(problem, side) >= fold
             ? fold
             : 1;
}

Plan plan_sum(const Problem& given, const Limits& limits) {
  const auto& tuning = limits.tuning->elementwise;
  const int side = is_summed(given, 0) ? 0 : 1;
  Plan plan{.strategy = Strategy::kSum, .side = side, .fold = rows_to_fold(given, side)};
  const Problem problem = folded(given, plan.fold);
  const int64_t kept = count_of(dims_of(problem, side, false, problem.width()));
  const int64_t summed = count_of(dims_of(problem, side, true, problem.width()));
  if (sums_over(problem, side, problem.dims[0])) {
    plan.along = std::max(power_of_two_for(ceil_div(summed, tuning.vectors_per_thread), kThreads),
                          power_of_two_for(summed, tuning.least_along));
    plan.across = kThreads / plan.along;
  } else {
    const int spare = kThreads / power_of_two_for(summed / tuning.vectors_per_thread, kThreads);
    const int64_t run = problem.dims[0].size / problem.width();
    // If the innermost dimension is shorter than a cache line, the rest of the line holds the next
    // terms of the sum. So few threads go across, and the threads after them take those terms.
    plan.across = static_cast<int>(
        run * kVectorBytes < tuning.run_bytes
            ? std::min(std::max(spare / run, int64_t{1}) * run, kept)
            : ceil_div(kept, ceil_div(kept, std::max(tuning.least_across, spare))));
    plan.along = kThreads / plan.across;
  }

  const int64_t terms = ceil_div(summed, plan.along);
  const int64_t splits = wanted_splits(
      problem, side, ceil_div(kept, plan.across), 2 * terms / tuning.vectors_per_thread,
      sum_blocks(size_of(problem.dtype)), tuning.sum_rounds, limits);
  plan.per_split =
      round_up(std::min(ceil_div(terms, splits), kMostTerms), kSumVectors) * plan.along;
  plan.splits[side] = ceil_div(summed, plan.per_split) * plan.fold;
  return plan;
}

// Threads loop if no source is as large as the result, or if a large one is read several times.
Plan plan_map(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->elementwise;
  const int64_t count = count_of(problem.dims), outer = problem.dims.back().size;
  const auto is_broadcast = [&](Operand source) {
    return std::ranges::any_of(problem.dims, [&](auto& dim) { return dim.stride[source] == 0; });
  };
  const auto is_reread = [&](Operand source) {
    return outer <= tuning.most_map_rereads && problem.dims.back().stride[source] == 0 &&
           std::ranges::count(problem.dims, 0, [&](auto& dim) { return dim.stride[source]; }) == 1;
  };
  // A thread's vectors are aligned, and at least a block's vectors apart. They are whole cache
  // lines apart if the dimension is long enough for that.
  const int64_t inner = count / outer, block = int64_t{kThreads} * problem.width();
  const auto whole = [&](int64_t elements) { return elements / std::gcd(inner, elements); };
  const int64_t filling =
      count / block / std::max(tuning.map_blocks_per_unit * limits.compute_units, 1);
  const int64_t vectors =
      std::min<int64_t>(tuning.map_vectors, std::max<int64_t>(filling / 2 * 2, 2));
  const int64_t line = whole(8 * problem.width());
  const int64_t apart =
      round_up(ceil_div(block, inner), outer >= vectors * line ? line : whole(problem.width()));
  // float64 is too rare to deserve the kernels.
  const bool loops =
      !problem.backward && problem.dtype != DType::kFloat64 && outer >= 2 * apart &&
      ((is_broadcast(kLeft) && is_broadcast(kRight)) || is_reread(kLeft) || is_reread(kRight));
  return {.strategy = Strategy::kMap,
          .per_split = apart,
          .slots = loops ? static_cast<int>(vectors) : 1};
}

// A box of one element. It stages the sources that vary, and the targets that are not sums.
Box empty_box(const Problem& problem) {
  std::array<BoxOperand, kBoxOperands> operands{};
  for (const Operand source : {kLeft, kRight, kGrad}) {
    if (!is_uniform(problem, source))
      operands[source] = {problem.sources[source].data, problem.sources[source].element_bytes()};
  }
  for (const int side : {0, 1}) {
    if (!is_summed(problem, side))
      operands[kLeftTarget + side] = {problem.targets[side].data,
                                      size_of(problem.targets[side].dtype)};
  }
  Box box(problem.dims, operands);
  // A target can reuse a source's buffer, because a thread reads an element of every source before
  // it writes that element of a target.
  std::vector<int> unused{kGrad, kLeft, kRight};
  for (const Operand target : {kLeftTarget, kRightTarget}) {
    if (operands[target].data == nullptr) continue;
    const auto taken =
        std::ranges::find_if(unused, [&](int source) { return box.share_buffer(target, source); });
    if (taken != unused.end()) unused.erase(taken);
  }
  return box;
}

Plan plan_boxes(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->elementwise;
  const std::array summed{indices_of(problem, 0, true), indices_of(problem, 1, true)};
  const int bytes = size_of(problem.dtype), real_bytes = size_of(real_of(problem.dtype));
  Plan plan{.strategy = Strategy::kBoxes, .box = empty_box(problem), .threads = tuning.box_threads};
  Box& box = plan.box;
  // With two sums, blocks loop over the longer sum. The shorter sum gets a partial sum from each
  // box.
  const auto terms = [&](int side) {
    return summed[side].empty() ? 0 : count_of(dims_of(problem, side, true));
  };
  const int own = plan.side = terms(1) > terms(0) ? 1 : 0;

  // A box needs long segments, and enough terms of each sum to pay for its accumulators.
  std::vector<int> all(problem.dims.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Box::Goal> goals{{all, bytes}};
  for (const Operand source : {kLeft, kRight, kGrad}) {
    const std::vector<int>& order = box.order_of(source);
    if (!std::ranges::is_sorted(order)) goals.push_back({order, bytes});
  }
  goals.push_back({summed[own], tuning.segment_bytes_per_term});
  constexpr int kSegmentBytesPerOtherTerm = 4;
  goals.push_back({summed[1 - own], kSegmentBytesPerOtherTerm});
  const int budget =
      box_budget(tuning.box_bytes, count_of(problem.dims) * bytes, tuning.blocks_per_unit, limits);
  const auto fits = [&](const Box& larger) {
    int total = larger.shared_bytes();
    for (const std::vector<int>& dims : summed) {
      if (!dims.empty())
        total += larger.volume() / larger.extent(larger.longest_of(dims)) * real_bytes;
    }
    return total <= budget;
  };
  const auto boxes_along = [&](int side) {
    int64_t count = 1;
    for (const int dim : summed[side]) count *= box.boxes_along(dim);
    return count;
  };
  box.grow(goals, fits);
  if (summed[own].empty()) return plan;

  // With a small box, the other side may need more partial sums than the workspace allows. The box
  // is then grown again, and takes enough terms of that side's sum before any other goal.
  const int64_t allowed = std::max<int64_t>(affordable_splits(problem, 1 - own), 1);
  for (int64_t least = ceil_div(terms(1 - own), allowed);
       boxes_along(1 - own) > allowed && least < 2 * terms(1 - own); least *= 2) {
    box = empty_box(problem);
    box.grow({{.dims = summed[1 - own], .enough = least}}, fits);
    box.grow(goals, fits);
  }
  const int64_t loop = boxes_along(own);
  const int64_t splits = wanted_splits(problem, own, box.boxes() / loop, loop,
                                       tuning.blocks_per_unit, tuning.box_rounds, limits);
  plan.per_split = std::min(ceil_div(loop, splits), kMostTerms);
  plan.splits[own] = ceil_div(loop, plan.per_split);
  plan.splits[1 - own] = boxes_along(1 - own);
  return plan;
}

// Whether a source is contiguous along some dimension, but not along the innermost one.
bool is_transposed(const Problem& problem, Operand source) {
  return problem.dims[0].stride[source] > 1 &&
         std::ranges::any_of(problem.dims,
                             [&](const auto& dim) { return dim.stride[source] == 1; });
}

bool can_map(const Problem& problem, const Limits& limits) {
  return !is_summed(problem, 0) && !is_summed(problem, 1) &&
         (!is_ragged(problem) || (problem.dims[0].size * problem.dims[1].size >= problem.width() &&
                                  fits_32_bits(problem.dims, limits.max_index32)));
}

bool can_sum(const Problem& problem) {
  const int side = is_summed(problem, 0) ? 0 : 1;
  return is_summed(problem, 0) != is_summed(problem, 1) &&
         (problem.dims[0].size % problem.width() == 0 || rows_to_fold(problem, side) > 1) &&
         fits_32_bits(dims_of(problem, side, true), kMostSumIndex);
}

// Returns nothing if no strategy is forced, or if that strategy cannot run the problem.
std::optional<Plan> plan_forced(const Problem& problem, const Limits& limits) {
  using enum Strategy;
  const Forced forced = limits.tuning->elementwise.strategy;
  if (forces(forced, kMap) && can_map(problem, limits)) return plan_map(problem, limits);
  if (forces(forced, kSum) && can_sum(problem)) return plan_sum(problem, limits);
  if (forces(forced, kTwoSums)) return plan_two_sums(problem, limits);
  if (forces(forced, kSpans)) return plan_spans(problem, limits);
  return forces(forced, kBoxes) ? std::optional(plan_boxes(problem, limits)) : std::nullopt;
}

// How many loads of single elements kMap needs for each vector.
int64_t element_loads(const Problem& problem) {
  const auto by_elements = [&](Operand source) {
    return is_ragged(problem) && !is_uniform(problem, source) && !is_dense(problem, source);
  };
  return std::ranges::count_if(std::array{kLeft, kRight, kGrad}, by_elements) * problem.width();
}

Plan choose(const Problem& problem, const Limits& limits) {
  if (const auto forced = plan_forced(problem, limits)) return *forced;
  if (is_transposed(problem, kLeft) || is_transposed(problem, kRight) ||
      is_transposed(problem, kGrad)) {
    return plan_boxes(problem, limits);
  }
  if (can_map(problem, limits)) {
    const Plan map = plan_map(problem, limits);
    const bool loads_few = element_loads(problem) <= limits.tuning->elementwise.most_element_loads;
    return loads_few || map.slots > 1 ? map : plan_boxes(problem, limits);
  }
  std::optional<Plan> rival =
      can_sum(problem) ? plan_sum(problem, limits) : plan_two_sums(problem, limits);
  if (rival && rival->strategy == Strategy::kTwoSums && !suits_two_sums(problem, *rival, limits))
    rival.reset();
  const auto spans = plan_spans(problem, limits);
  if (spans && suits_spans(problem, *spans, rival, limits)) return *spans;
  return rival ? *rival : plan_boxes(problem, limits);
}

}  // namespace

int64_t wanted_splits(const Problem& problem, int side, int64_t blocks, int64_t most,
                      int resident_per_unit, int rounds, const Limits& limits) {
  const int64_t affordable = affordable_splits(problem, side);
  const int64_t round = int64_t{resident_per_unit} * limits.compute_units;
  int64_t wanted = std::min({ceil_div(rounds * round, blocks), most, affordable,
                             int64_t{limits.tuning->elementwise.most_splits}});
  // Round down to whole waves of blocks, to avoid the tail effect of a partly filled last wave.
  if (wanted * blocks > round) wanted = wanted * blocks / round * round / blocks;
  return std::max<int64_t>(wanted, 1);
}

Plan plan(const Problem& problem, const Limits& limits) {
  Plan plan = choose(problem, limits);
  for (const int side : {0, 1}) {
    if (plan.splits[side] == 1) continue;
    plan.workspace_at[side] = plan.workspace_bytes;
    const int64_t sums = plan.splits[side] * target_count(problem, side);
    plan.workspace_bytes += round_up(sums * size_of(real_of(problem.dtype)), kVectorBytes);
  }
  return plan;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  const DType real = real_of(problem.dtype);
  Sinks sinks{{{problem.targets[0], 0}, {problem.targets[1], 0}}};
  for (const int side : {0, 1}) {
    if (plan.splits[side] == 1) continue;
    sinks[side] = {{static_cast<char*>(workspace) + plan.workspace_at[side], real},
                   target_count(problem, side)};
  }
  constexpr std::array kLaunchers{launch_map, launch_sum, launch_two_sums, launch_boxes,
                                  launch_spans};
  kLaunchers[static_cast<size_t>(plan.strategy)](problem, plan, sinks, queue);
  const auto partials = [&](int side) {
    const Target& target = problem.targets[side];
    return Partials{sinks[side].target.data,
                    plan.splits[side],
                    sinks[side].split_stride,
                    target.data,
                    target.dtype,
                    real};
  };
  if (plan.splits[0] > 1 && plan.splits[1] > 1) {
    sum_partials(partials(0), partials(1), queue);
  } else if (plan.splits[0] > 1 || plan.splits[1] > 1) {
    sum_partials(partials(plan.splits[0] > 1 ? 0 : 1), queue);
  }
}

}  // namespace hipgrad::hip::elementwise
