// Fits the blocks of kTileRuns to a result and to shared memory, and their runs to the card.
#include <algorithm>
#include <utility>

#include "hip/gemm/run_layout.h"

namespace hipgrad::hip::gemm {
namespace {

// The size of the fewest equal parts of at most `most`.
int evenly(int64_t count, int most) {
  return static_cast<int>(ceil_div(count, ceil_div(count, most)));
}

// Whether there is a square of sums for each wave that the card holds.
bool fills(const Problem& problem, const Limits& limits) {
  return problem.batch * ceil_div(problem.m, kRunWaveSide) * ceil_div(problem.n, kRunWaveSide) >=
         int64_t{kRunWaves} * limits.compute_units;
}

struct Blocks {
  Runs runs{};
  int per_unit = 0;
  int64_t extent = 0, others = 0;  // in tiles: along the runs, and how many such lines there are

  int waves() const { return per_unit * runs.waves_down * runs.waves_across; }
};

Blocks blocks_of(const Problem& problem, const Limits& limits, int waves, int across, int depth) {
  constexpr int kReservedBytes = 1 << 10;  // of shared memory, for each block
  constexpr int64_t kLeastDown = 4;
  const bool tall = problem.bias.data == nullptr && problem.m > kRunWaveSide &&
                    (problem.m > 2 * kRunWaveSide || problem.n > kRunWaveSide) &&
                    fills(problem, limits);
  Runs runs{.wave_rows = kRunWaveSide * (tall ? 2 : 1)};
  runs.waves_across = evenly(ceil_div(problem.n, kRunWaveSide), across);
  runs.waves_down =
      evenly(ceil_div(problem.m, runs.wave_rows), std::max(waves / runs.waves_across, 1));
  runs.depth = kRunDepthStep * evenly(ceil_div(problem.k, kRunDepthStep), depth / kRunDepthStep);
  runs.tiles = 2;  // for the layout, any number above one

  // Going down keeps the right factor, and going through the batch a bias that the entries share.
  const int64_t down = ceil_div(problem.m, runs.waves_down * runs.wave_rows);
  const bool shares_bias =
      problem.batch > 1 && problem.bias.batch_stride == 0 && problem.bias.row_stride != 0;
  runs.go_down = !shares_bias && down >= std::min(kLeastDown, problem.batch);
  const int fitting =
      (limits.shared_bytes + kReservedBytes) / (RunLayout(problem, runs).bytes + kReservedBytes);
  return {runs, std::min(fitting, kRunWaves / (runs.waves_down * runs.waves_across)),
          runs.go_down ? down : problem.batch,
          (runs.go_down ? problem.batch : down) *
              ceil_div(problem.n, runs.waves_across * kRunWaveSide)};
}

// Of blocks with these bounds, those that keep the most waves on a compute unit. Among equals,
// small ones overlap their phases better, and large ones copy less of deep factors.
Blocks fullest(const Problem& problem, const Limits& limits, int across, int depth) {
  int least = kRunWaves / 4;
  while (least > 1 && blocks_of(problem, limits, least, across, depth).per_unit == 0) least /= 2;
  Blocks best;
  for (int waves = least; waves <= kRunWaves; waves *= 2) {
    const Blocks blocks = blocks_of(problem, limits, waves, across, depth);
    if (best.per_unit > 0 && blocks.extent * blocks.others < 3 * limits.compute_units / 4) break;
    if (blocks.waves() + (problem.k > kRunKeptDepth ? 1 : 0) > best.waves()) best = blocks;
  }
  return best;
}

// Each block pays for its start, and a last round that leaves the card half empty costs a whole
// one.
int run_length(const Blocks& blocks, int64_t steps, const Limits& limits) {
  constexpr int64_t kMostRounds = 4, kStartSteps = 2, kLongest = 1 << 16;
  const int64_t round = int64_t{blocks.per_unit} * limits.compute_units;
  int64_t best = 1, best_time = INT64_MAX;
  for (int64_t rounds = 1; rounds <= kMostRounds; ++rounds) {
    const int64_t parts = std::max<int64_t>(rounds * round / blocks.others, 1);
    const int64_t tiles = std::min(ceil_div(blocks.extent, parts), kLongest);
    const int64_t time = ceil_div(blocks.others * ceil_div(blocks.extent, tiles), round) *
                         (tiles * steps + kStartSteps);
    if (time < best_time) {
      best_time = time;
      best = tiles;
    }
  }
  return static_cast<int>(best);
}

}  // namespace

Runs plan_runs(const Problem& problem, const Limits& limits) {
  constexpr int kEnoughWaves = 7;
  // A block takes whole rows if it can, which then move as one. Lines that run along the sum waste
  // less on their misaligned ends if they are long.
  const int across = !fills(problem, limits) ? 2 : problem.n <= 8 * kRunWaveSide ? 8 : 4;
  const int depth = problem.k <= kRunKeptDepth || is_deep(problem.a) || !fills(problem, limits)
                        ? kRunKeptDepth
                        : 64;
  Blocks best = fullest(problem, limits, across, depth);
  // With little shared memory, ever smaller ones. The last fit any card.
  for (const auto& [narrower, shallower] : {std::pair{across, 64}, {4, 64}, {4, 32}, {2, 32}}) {
    if (best.waves() >= (fills(problem, limits) ? kEnoughWaves : 1)) break;
    const Blocks blocks = fullest(problem, limits, std::min(narrower, across), shallower);
    if (blocks.waves() > best.waves()) best = blocks;
  }
  best.runs.tiles = run_length(best, ceil_div(problem.k, best.runs.depth), limits);
  return best.runs;
}

}  // namespace hipgrad::hip::gemm
