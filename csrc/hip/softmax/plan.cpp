// Chooses a strategy from the layout, and the smallest set of threads that holds a row.
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {
namespace {

using Strategy = Plan::Strategy;

template <class Test>
bool every_operand(Test test) {
  return test(kInput) && test(kGrad) && test(kResult);
}

int inputs_of(const Problem& problem) { return problem.backward ? 2 : 1; }

// Whether every operand is made of aligned vectors along the first of `inner`.
bool is_vectorized(const Problem& problem, const Dims<3>& inner, const Dims<3>& outer) {
  const int width = width_of(problem);
  const Dims<3> rest(inner.begin() + 1, inner.end());
  return inner[0].size % width == 0 && every_operand([&](size_t operand) {
           return inner[0].stride[operand] == 1 && steps_by(rest, operand, width) &&
                  steps_by(outer, operand, width) &&
                  is_aligned(problem.data[operand],
                             int64_t{width} * element_bytes(problem, operand));
         });
}

Plan plan_rows(const Problem& problem, bool vectorized, const Limits& limits) {
  const int width = width_of(problem);
  const int64_t vectors = std::max<int64_t>(problem.reduced[0].size / width, 1);
  const auto shared_by = [&](Strategy strategy, int threads, int lanes, int64_t parts) {
    const auto per_thread = static_cast<int>(ceil_div(vectors, lanes * parts));
    return Plan{strategy, threads, lanes, per_thread, 0, parts, false, 0};
  };
  if (vectorized && vectors <= int64_t{kShortRowVectors} * limits.wave_size) {
    // One vector is half a sector, so a row of two has a lane for each.
    const int lanes = power_of_two_for(
        std::max<int64_t>(ceil_div(vectors, kShortRowVectors), std::min<int64_t>(vectors, 2)),
        limits.wave_size);
    return shared_by(Strategy::kShortRows, kThreads, lanes, 1);
  }

  // Spread rows over more threads while the card would be half empty.
  const int64_t spare = limits.compute_units * int64_t{kMaxRowThreads} / 2 / count_of(problem.kept);
  const int64_t needed = ceil_div(vectors, kRowVectors / inputs_of(problem));
  const int64_t threads = std::max(needed, std::min({spare, vectors, int64_t{kThreads}}));
  if (threads <= limits.wave_size) {
    // A lane for each loose element, at either end.
    const int lanes =
        power_of_two_for(std::max<int64_t>(threads, vectorized ? 1 : 2 * width), kThreads);
    return shared_by(Strategy::kRows, kThreads / 2, lanes, 1);
  }
  if (threads > int64_t{kMaxRowThreads} * limits.cluster_blocks) {
    return shared_by(Strategy::kRows, kThreads, kThreads, ceil_div(threads, kThreads));
  }
  // Several small blocks on a compute unit overlap their loads, arithmetic and stores.
  const int parts = static_cast<int>(std::min<int64_t>(
      threads <= 2 * kThreads ? 1 : ceil_div(threads, kThreads), limits.cluster_blocks));
  const auto lanes = static_cast<int>(round_up(ceil_div(threads, parts), limits.wave_size));
  Plan chosen = shared_by(Strategy::kRows, lanes, lanes, parts);
  chosen.clustered = parts > 1;
  return chosen;
}

Plan plan_columns(const Problem& problem, const Limits& limits) {
  constexpr int kLine = 8, kSector = 2;  // in vectors
  constexpr int kSummaryBytes = 24 << 10;
  // Vectors that a thread parks, over all inputs: enough for four blocks a compute unit, or three.
  const int most = std::min(16, (limits.shared_bytes - kSummaryBytes) / (kThreads * kVectorBytes));
  const int usual = std::min(most, 10);

  const int64_t length = problem.reduced[0].size;
  const int widest = power_of_two_for(count_of(problem.kept) / width_of(problem), kThreads);
  const auto shaped = [&](int across, int64_t parts) {
    const auto per_thread = static_cast<int>(ceil_div(length, parts * (kThreads / across)));
    return Plan{Strategy::kColumns, kThreads, across, per_thread, 0, parts, false, 0};
  };
  const auto fits = [&](int across, int parts, int vectors) {
    return length <= int64_t{vectors} / inputs_of(problem) * parts * (kThreads / across);
  };
  for (int across = widest; across >= std::min(kLine, widest); across /= 2) {
    if (fits(across, 1, usual)) return shaped(across, 1);
  }
  // Half lines cost less than a larger cluster, and single sectors less than a second read.
  for (const int narrowest : {kLine / 2, kSector}) {
    for (int parts = 1; parts <= limits.cluster_blocks; parts *= 2) {
      for (int across = std::min(kLine, widest); across >= std::min(narrowest, widest);
           across /= 2) {
        if (!fits(across, parts, most)) continue;
        Plan chosen = shaped(across, parts);
        chosen.clustered = parts > 1;
        return chosen;
      }
    }
  }
  const int across = std::min(kLine, widest);
  return shaped(across, ceil_div(length, usual / inputs_of(problem) * (kThreads / across)));
}

Plan plan_tiles(const Problem& problem, const Limits& limits) {
  constexpr int kLeastRows = 16;  // whole vectors for a flat tile, whole sectors across the rows
  constexpr int kMostBytes = 50 << 10;
  constexpr int kBlocksPerUnit = 4;  // below that, smaller tiles fill the card better

  const int bytes =
      inputs_of(problem) * size_of(problem.input_dtype) + size_of(problem.result_dtype);
  const int64_t length = count_of(problem.reduced);
  const int longest = std::min(kTileElements * limits.wave_size, kMostBytes / kLeastRows / bytes);
  const auto columns = static_cast<int>(ceil_div(length, ceil_div(length, longest)));
  const int lanes = power_of_two_for(ceil_div(columns, kTileElements), limits.wave_size);
  const int per_thread = ceil_div(columns, lanes);

  const int at_once = kThreads / lanes;
  const int64_t wanted = count_of(problem.kept) / (int64_t{kBlocksPerUnit} * limits.compute_units);
  const int room = kMostBytes / ((columns | 1) * bytes);
  const int rows = std::min<int64_t>(room, std::max<int64_t>(wanted, at_once));
  const int granule = std::max(rows >= at_once ? at_once : 0, kLeastRows);
  return {Strategy::kTiles,
          kThreads,
          lanes,
          per_thread,
          std::max(rows / granule * granule, kLeastRows),
          ceil_div(length, lanes * per_thread),
          false,
          0};
}

Plan choose(const Problem& problem, const Limits& limits) {
  constexpr int kShortestRagged = 64;  // below it, a row's loose ends are most of its work
  if (problem.reduced.size() > 1) return plan_tiles(problem, limits);
  if (is_vectorized(problem, problem.reduced, problem.kept))
    return plan_rows(problem, true, limits);
  if (is_vectorized(problem, problem.kept, problem.reduced)) return plan_columns(problem, limits);

  const Dim<3>& along = problem.reduced[0];
  const bool flat = every_operand([&](size_t operand) { return is_flat(problem, operand); });
  const Plan tiles = plan_tiles(problem, limits);
  const bool ragged_rows =
      along.stride[kResult] == 1 && along.size >= kShortestRagged && !(flat && tiles.parts == 1) &&
      every_operand([&](size_t operand) { return !runs_across(problem, operand); });
  return ragged_rows ? plan_rows(problem, false, limits) : tiles;
}

}  // namespace

Plan plan(const Problem& problem, const Limits& limits) {
  Plan chosen = choose(problem, limits);
  if (chosen.parts > 1 && !chosen.clustered) {
    const int summary_bytes = 2 * size_of(real_of(problem.input_dtype));
    chosen.workspace_bytes = count_of(problem.kept) * chosen.parts * summary_bytes;
  }
  return chosen;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  constexpr std::array kLaunchers{launch_short_rows, launch_rows, launch_columns, launch_tiles};
  const auto launch = kLaunchers[static_cast<size_t>(plan.strategy)];
  if (plan.workspace_bytes == 0) return launch(problem, plan, {Phase::kWhole, nullptr}, queue);
  launch(problem, plan, {Phase::kSummarize, workspace}, queue);
  launch_join(problem, plan, workspace, queue);
  launch(problem, plan, {Phase::kApply, workspace}, queue);
}

}  // namespace hipgrad::hip::softmax
