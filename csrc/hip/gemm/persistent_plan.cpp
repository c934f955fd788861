// Plans the persistent schedule. It fits a block's shape to the result and to shared memory, and
// chooses the number of tiles per block so that the grid suits the card.
#include <algorithm>
#include <utility>

#include "hip/gemm/persistent_layout.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// Divides `count` into the fewest nearly equal parts of at most `most`, and returns a part's size.
int evenly(int64_t count, int most) {
  return static_cast<int>(ceil_div(count, ceil_div(count, most)));
}

int waves_per_unit(const Limits& limits) { return kPersistentThreads / limits.wave_size; }

// Whether the problem is large enough for full occupancy, with one 32 x 32 tile for each wave.
bool occupies_card(const Problem& problem, const Limits& limits) {
  return problem.batch * ceil_div(problem.m, kPersistentWaveSide) *
             ceil_div(problem.n, kPersistentWaveSide) >=
         int64_t{waves_per_unit(limits)} * limits.compute_units;
}

struct Blocks {
  Schedule schedule{};
  int per_unit = 0;
  // There are `extent` tiles in the direction in which a block advances (down the result, or
  // through the batch), and `others` such sequences of tiles.
  int64_t extent = 0, others = 0;

  int waves() const { return per_unit * schedule.waves_down * schedule.waves_across; }
};

Blocks blocks_of(const Problem& problem, const Limits& limits, int waves, int across, int depth) {
  const auto& tuning = limits.tuning->gemm;
  Schedule schedule{.waves_across = evenly(ceil_div(problem.n, kPersistentWaveSide), across)};
  // A tall wave computes 64 rows, but with copies through registers a wave loads only one panel of
  // 32 rows. So such copies need at least two waves side by side, to load all rows of tall waves.
  const bool tall =
      problem.bias.data == nullptr && problem.m > kPersistentWaveSide &&
      (schedule.waves_across > 1 || (problem.m > 2 * kPersistentWaveSide && limits.copies_async)) &&
      occupies_card(problem, limits);
  schedule.wave_rows = kPersistentWaveSide * (tall ? 2 : 1);
  schedule.waves_down =
      evenly(ceil_div(problem.m, schedule.wave_rows), std::max(waves / schedule.waves_across, 1));
  schedule.depth = kPersistentDepthStep *
                   evenly(ceil_div(problem.k, kPersistentDepthStep), depth / kPersistentDepthStep);
  schedule.tiles = 2;  // PersistentLayout only needs to know that a block has several tiles.

  // A block that advances down a result reuses the right operand. A block that advances through the
  // batch reuses a bias that is broadcast over the batch.
  const int64_t down = ceil_div(problem.m, schedule.waves_down * schedule.wave_rows);
  const bool shares_bias =
      problem.batch > 1 && problem.bias.batch_stride == 0 && problem.bias.row_stride != 0;
  schedule.go_down =
      !shares_bias && down >= std::min<int64_t>(tuning.persistent_least_down, problem.batch);
  const int fitting =
      (limits.shared_bytes + limits.reserved_shared_bytes) /
      (PersistentLayout(problem, schedule, limits).bytes + limits.reserved_shared_bytes);
  return {schedule,
          std::min(fitting, waves_per_unit(limits) / (schedule.waves_down * schedule.waves_across)),
          schedule.go_down ? down : problem.batch,
          (schedule.go_down ? problem.batch : down) *
              ceil_div(problem.n, schedule.waves_across * kPersistentWaveSide)};
}

// Finds the block shape with the highest occupancy, among those with at most `across` waves side by
// side and a step of at most `depth` along K. A tie goes to the smaller block, because small blocks
// overlap each other's phases better. For a long K it goes to the larger block, which copies less.
Blocks fullest(const Problem& problem, const Limits& limits, int across, int depth) {
  const auto& tuning = limits.tuning->gemm;
  int least = waves_per_unit(limits) / tuning.persistent_most_blocks;
  while (least > 1 && blocks_of(problem, limits, least, across, depth).per_unit == 0) least /= 2;
  Blocks best;
  for (int waves = least; waves <= waves_per_unit(limits); waves *= 2) {
    const Blocks blocks = blocks_of(problem, limits, waves, across, depth);
    if (best.per_unit > 0 &&
        blocks.extent * blocks.others < tuning.least_busy_percent * limits.compute_units / 100)
      break;
    if (blocks.waves() + (problem.k > kPersistentKeptDepth ? 1 : 0) > best.waves()) best = blocks;
  }
  return best;
}

// Chooses how many tiles a block takes. More blocks cost more prologues, and because of wave
// quantization, a partial last wave of blocks costs as much as a full wave.
int tiles_per_block(const Blocks& blocks, int64_t steps, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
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
  const auto& tuning = limits.tuning->gemm;
  // A block spans whole rows of the result if it can, because such rows are copied as one
  // contiguous range. A long step along K makes K-major lines waste less on their misaligned ends.
  const int across = !occupies_card(problem, limits) ? tuning.persistent_small_across
                     : problem.n <= tuning.persistent_whole_across * kPersistentWaveSide
                         ? tuning.persistent_whole_across
                         : tuning.persistent_usual_across;
  const bool deep =
      problem.k <= kPersistentKeptDepth || is_k_major(problem.a) || !occupies_card(problem, limits);
  const int depth = deep && limits.copies_async ? kPersistentKeptDepth : kPanelDepth;
  Blocks best = fullest(problem, limits, across, depth);
  // If shared memory limits occupancy, this loop tries ever smaller blocks. The last shape fits on
  // every card.
  for (const auto& [narrower, shallower] : {std::pair{across, 64}, {4, 64}, {4, 32}, {2, 32}}) {
    if (best.waves() >= (occupies_card(problem, limits) ? tuning.persistent_enough_waves : 1))
      break;
    const Blocks blocks = fullest(problem, limits, std::min(narrower, across), shallower);
    if (blocks.waves() > best.waves()) best = blocks;
  }
  best.schedule.tiles = tiles_per_block(best, ceil_div(problem.k, best.schedule.depth), limits);
  // A block advances through the batch with a single stride, so its entries must all have the same
  // index in the outer batch dimensions.
  while (!best.schedule.go_down && problem.periods[0] % best.schedule.tiles != 0)
    --best.schedule.tiles;
  return best.schedule;
}

}  // namespace hipgrad::hip::gemm
