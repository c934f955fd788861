// Plans the persistent schedule. It fits the blocks to the result and to shared memory, and their
// number of tiles to the card.
#include <algorithm>
#include <utility>

#include "hip/gemm/persistent_layout.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// The size of the fewest equal parts of at most `most`.
int evenly(int64_t count, int most) {
  return static_cast<int>(ceil_div(count, ceil_div(count, most)));
}

int waves_per_unit(const Limits& limits) { return kPersistentThreads / limits.wave_size; }

// Whether the result has a square of accumulators for each wave that the card holds.
bool fills(const Problem& problem, const Limits& limits) {
  return problem.batch * ceil_div(problem.m, kPersistentWaveSide) *
             ceil_div(problem.n, kPersistentWaveSide) >=
         int64_t{waves_per_unit(limits)} * limits.compute_units;
}

struct Blocks {
  Schedule schedule{};
  int per_unit = 0;
  // The result has `extent` tiles in the direction that blocks walk, and `others` such lines of
  // tiles.
  int64_t extent = 0, others = 0;

  int waves() const { return per_unit * schedule.waves_down * schedule.waves_across; }
};

Blocks blocks_of(const Problem& problem, const Limits& limits, int waves, int across, int depth) {
  const auto& tuning = tuning_for(limits).gemm;
  // NVIDIA's driver reserves this much shared memory for each block.
  const int reserved_bytes = limits.architecture == Architecture::kNvidia ? 1 << 10 : 0;
  Schedule schedule{.waves_across = evenly(ceil_div(problem.n, kPersistentWaveSide), across)};
  // Through registers, a wave loads one panel of rows. So tall waves must be two abreast.
  const bool tall = problem.bias.data == nullptr && problem.m > kPersistentWaveSide &&
                    (schedule.waves_across > 1 ||
                     (problem.m > 2 * kPersistentWaveSide && limits.copies_async())) &&
                    fills(problem, limits);
  schedule.wave_rows = kPersistentWaveSide * (tall ? 2 : 1);
  schedule.waves_down =
      evenly(ceil_div(problem.m, schedule.wave_rows), std::max(waves / schedule.waves_across, 1));
  schedule.depth = kPersistentDepthStep *
                   evenly(ceil_div(problem.k, kPersistentDepthStep), depth / kPersistentDepthStep);
  schedule.tiles = 2;  // The layout only asks whether there are several.

  // A block that walks down a result reuses the right operand. One that walks through the batch
  // reuses a bias that the entries share.
  const int64_t down = ceil_div(problem.m, schedule.waves_down * schedule.wave_rows);
  const bool shares_bias =
      problem.batch > 1 && problem.bias.batch_stride == 0 && problem.bias.row_stride != 0;
  schedule.go_down =
      !shares_bias && down >= std::min<int64_t>(tuning.persistent_least_down, problem.batch);
  const int fitting = (limits.shared_bytes + reserved_bytes) /
                      (PersistentLayout(problem, schedule, limits).bytes + reserved_bytes);
  return {schedule,
          std::min(fitting, waves_per_unit(limits) / (schedule.waves_down * schedule.waves_across)),
          schedule.go_down ? down : problem.batch,
          (schedule.go_down ? problem.batch : down) *
              ceil_div(problem.n, schedule.waves_across * kPersistentWaveSide)};
}

// Among the block shapes within these bounds, this finds the one that keeps the most waves on a
// compute unit. If they tie, small blocks overlap their phases better, and large ones copy less
// when K is long.
Blocks fullest(const Problem& problem, const Limits& limits, int across, int depth) {
  int least = waves_per_unit(limits) / 4;
  while (least > 1 && blocks_of(problem, limits, least, across, depth).per_unit == 0) least /= 2;
  Blocks best;
  for (int waves = least; waves <= waves_per_unit(limits); waves *= 2) {
    const Blocks blocks = blocks_of(problem, limits, waves, across, depth);
    if (best.per_unit > 0 && blocks.extent * blocks.others < 3 * limits.compute_units / 4) break;
    if (blocks.waves() + (problem.k > kPersistentKeptDepth ? 1 : 0) > best.waves()) best = blocks;
  }
  return best;
}

// Each block pays for its start, and a last round that leaves the card half empty costs a whole
// one.
int tiles_per_block(const Blocks& blocks, int64_t steps, const Limits& limits) {
  const auto& tuning = tuning_for(limits).gemm;
  constexpr int64_t kLongest = 1 << 16;
  const int64_t round = int64_t{blocks.per_unit} * limits.compute_units;
  int64_t best = 1, best_time = INT64_MAX;
  for (int64_t rounds = 1; rounds <= tuning.persistent_most_rounds; ++rounds) {
    const int64_t parts = std::max<int64_t>(rounds * round / blocks.others, 1);
    const int64_t tiles = std::min(ceil_div(blocks.extent, parts), kLongest);
    const int64_t time = ceil_div(blocks.others * ceil_div(blocks.extent, tiles), round) *
                         (tiles * steps + tuning.persistent_start_steps);
    if (time < best_time) {
      best_time = time;
      best = tiles;
    }
  }
  return static_cast<int>(best);
}

}  // namespace

Schedule plan_schedule(const Problem& problem, const Limits& limits) {
  const auto& tuning = tuning_for(limits).gemm;
  // A block takes whole rows if it can, because those are then copied as one piece. K-major lines
  // waste less on their misaligned ends if they are long.
  const int across = !fills(problem, limits) ? 2 : problem.n <= 8 * kPersistentWaveSide ? 8 : 4;
  const bool deep =
      problem.k <= kPersistentKeptDepth || is_k_major(problem.a) || !fills(problem, limits);
  const int depth = deep && limits.copies_async() ? kPersistentKeptDepth : kPanelDepth;
  Blocks best = fullest(problem, limits, across, depth);
  // With little shared memory, this tries ever smaller blocks. The last ones fit any card.
  for (const auto& [narrower, shallower] : {std::pair{across, 64}, {4, 64}, {4, 32}, {2, 32}}) {
    if (best.waves() >= (fills(problem, limits) ? tuning.persistent_enough_waves : 1)) break;
    const Blocks blocks = fullest(problem, limits, std::min(narrower, across), shallower);
    if (blocks.waves() > best.waves()) best = blocks;
  }
  best.schedule.tiles = tiles_per_block(best, ceil_div(problem.k, best.schedule.depth), limits);
  // A walk through the batch has one stride, so it must not cross into the next period.
  while (!best.schedule.go_down && problem.periods[0] % best.schedule.tiles != 0)
    --best.schedule.tiles;
  return best.schedule;
}

}  // namespace hipgrad::hip::gemm
