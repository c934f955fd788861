// The search that works for any metric. The distance kernels compute one chunk of the distance
// matrix at a time, and select.hip or select_short.hip keeps the k least distances of each row.
#include "hip/points/chunks.h"

#include <optional>

#include "hip/distance/distance.h"
#include "hip/neighbours/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::neighbours {
namespace {

// The shape of the largest chunk, and the sizes of the first two arrays in the workspace: a chunk's
// distances, followed by its lists of partial results.
struct ChunkSizes {
  int64_t entries, rows, columns;
  int splits;
  int64_t distance_bytes, list_bytes;

  ChunkSizes(const Problem& problem, const Limits& limits) {
    const auto& tuning = limits.tuning->neighbours;
    const int64_t least_rows = tuning.chunk_rows;
    const int real_bytes = size_of(real_of(problem.dtype));
    const int64_t pairs =
        std::min<int64_t>((20 << 20) + input_bytes(problem) / 2, 256 << 20) / real_bytes;
    const auto evenly = [](int64_t all, int64_t most, int64_t multiple) {
      const int64_t whole = most >= multiple ? most / multiple * multiple : most;
      return all <= most ? all
                         : std::min(round_up(ceil_div(all, ceil_div(all, whole)), multiple), whole);
    };
    const int64_t n = problem.queries.count, points = problem.gallery.count;
    columns = evenly(points, pairs / std::min(n, least_rows), kTile);
    rows = evenly(n, columns < points ? least_rows : pairs / columns, kTile);
    entries =
        rows < n || columns < points ? 1 : evenly(count_of(problem.batch), pairs / (n * points), 1);
    const int card = tuning.select_threads_per_unit * limits.compute_units;
    splits = static_cast<int>(std::max<int64_t>(
        std::min(card / kBlock / (entries * rows),
                 columns / (tuning.split_points + tuning.split_points_per_neighbour * problem.k)),
        1));
    distance_bytes = round_up(entries * rows * columns * real_bytes, kAlignment);
    const int64_t lists = splits > 1 || columns < points ? entries * rows * (splits + 1) : 0;
    list_bytes = round_up(lists * problem.k * 2 * real_bytes, kAlignment);
  }
};

// Calls `visit` with each chunk, and with the problem that computes the chunk's distances.
template <class Visit>
void for_each_problem(const Problem& problem, const ChunkSizes& most, const Visit& visit) {
  // For p=2 the chunks hold squared distances, and only the selected ones have their root taken.
  const Metric metric{problem.measure.metric.p, problem.measure.metric.p == 2};
  const auto visit_chunk = [&](const PairChunk& chunk) {
    Dims<2> batch = problem.batch;
    const auto part = [&](const Points& all, int side, Range range) {
      int64_t offset = range.begin * all.row_stride;
      for (size_t dim = 0; dim < batch.size(); ++dim)
        offset += chunk.batch[dim].begin * batch[dim].stride[side];
      return Points{static_cast<const char*>(all.data) + offset * size_of(problem.dtype), nullptr,
                    range.size(), all.row_stride, all.feature_stride};
    };
    for (size_t dim = 0; dim < batch.size(); ++dim) batch[dim].size = chunk.batch[dim].size();
    // The last chunk of a row reaches back to the width of the others, so that it has their plan.
    const Range columns{chunk.columns.end - most.columns, chunk.columns.end};
    visit(DistanceChunk{chunk.first_entry, chunk.rows.begin, chunk.columns.begin,
                        static_cast<int>(chunk.entries()), static_cast<int>(chunk.rows.size()),
                        static_cast<int>(chunk.columns.size()), static_cast<int>(most.columns),
                        most.splits},
          distance::PairProblem{.metric = metric,
                                .dtype = problem.dtype,
                                .features = problem.features,
                                .rows = part(problem.queries, 0, chunk.rows),
                                .columns = part(problem.gallery, 1, columns),
                                .batch = merged(batch),
                                .result_dtype = real_of(problem.dtype),
                                .keeps_ties = true});
  };
  std::vector<int64_t> sizes;
  for (const auto& dim : problem.batch) sizes.push_back(dim.size);
  for_each_chunk(sizes, problem.queries.count, problem.gallery.count,
                 {most.entries, most.rows, most.columns}, visit_chunk);
}

// Returns nothing if the chunk's rows are better selected from by whole blocks.
std::optional<ShortSelection> short_selection(const Problem& problem, const DistanceChunk& chunk,
                                              const Limits& limits) {
  const auto& tuning = limits.tuning->neighbours;
  constexpr int kKeys = ShortSelection::kLaneKeys;
  // Keys of float64 take twice the instructions to sort.
  const int longest =
      (tuning.short_row_points + tuning.short_row_points_per_neighbour * problem.k) /
      (problem.dtype == DType::kFloat64 ? 2 : 1);
  if (chunk.lists != nullptr || chunk.columns > longest || problem.k > kKeys * kMostTeamLanes) {
    return std::nullopt;
  }
  const int lanes = power_of_two_for(ceil_div(problem.k, kKeys), kMostTeamLanes);
  const int filling =
      tuning.select_threads_per_unit * limits.compute_units / (chunk.entries * chunk.rows);
  const int team = power_of_two_for(std::min(filling, chunk.columns / (2 * kKeys)), kMostTeamLanes);
  return ShortSelection{lanes, log2_of(std::max(lanes, team))};
}

}  // namespace

int64_t chunk_workspace_bytes(const Problem& problem, const Limits& limits) {
  const ChunkSizes most(problem, limits);
  int64_t bytes = 0;
  for_each_problem(problem, most,
                   [&](const DistanceChunk& /*chunk*/, const distance::PairProblem& pairs) {
                     bytes = std::max(bytes, plan(pairs, limits).workspace_bytes);
                   });
  return most.distance_bytes + most.list_bytes + bytes;
}

void run_chunks(const Problem& problem, void* workspace, const Queue& queue) {
  const ChunkSizes most(problem, queue.limits);
  char* const lists = static_cast<char*>(workspace) + most.distance_bytes;
  for_each_problem(problem, most, [&](DistanceChunk chunk, distance::PairProblem pairs) {
    chunk.distances = pairs.result = workspace;
    chunk.lists = most.list_bytes > 0 ? lists : nullptr;
    run(pairs, plan(pairs, queue.limits), lists + most.list_bytes, queue);
    const auto shape = short_selection(problem, chunk, queue.limits);
    shape ? launch_select_short(problem, chunk, *shape, queue)
          : launch_select(problem, chunk, queue);
  });
}

}  // namespace hipgrad::hip::neighbours
