// Splits the sum over the other points across blocks, as in split-K, and combines the partial
// results.
#include <utility>

#include "hip/common/sum_partials.h"
#include "hip/kernel_sums/strategies.h"
#include "hip/platform/tuning.h"
#include "hip/points/splits.h"
#include "hip/points/workspace.h"

namespace hipgrad::hip::kernel_sums {
namespace {

// The number of elements that one split writes to each output.
struct Counts {
  int64_t sums, gradients, shifts;

  explicit Counts(const Problem& problem) {
    const int64_t points = problem.entries * problem.own.count;
    shifts = problem.pass == Pass::kOnline ? points : 0;
    sums = problem.sums != nullptr ? points * problem.columns : shifts;
    gradients = problem.gradients != nullptr ? points * problem.gradients_per_point() : 0;
  }

  int64_t bytes(DType dtype) const { return (sums + gradients + shifts) * size_of(dtype); }
};

// Returns how many of the `count` other points each split should take, so that all splits together
// have enough threads to occupy the GPU. The result is a multiple of `step`. One split has
// `threads` threads.
int64_t others_to_fill(int64_t threads, int64_t count, int64_t step, const Limits& limits) {
  const int64_t card =
      int64_t{limits.tuning->kernel_sums.chunk_threads_per_unit} * limits.compute_units;
  return round_up(ceil_div(count, ceil_div(card, threads)), step);
}

Plan plan_chunk_rows(const Problem& problem, const Limits& limits) {
  // With more than kMostRounds rounds, a lane's running sum would accumulate too much rounding
  // error.
  constexpr int64_t kMostRounds = 128;
  const int64_t columns = problem.other.count;
  const int lanes = power_of_two_for(ceil_div(columns, kLaneColumns), limits.wave_size);
  const int64_t round = int64_t{lanes} * kLaneColumns;
  const int64_t threads = problem.entries * ceil_div(problem.own.count, kLaneRows) * lanes;
  const int64_t each =
      std::min(others_to_fill(threads, columns,
                              limits.tuning->kernel_sums.chunk_least_rounds * round, limits),
               kMostRounds * round);
  const int64_t splits = ceil_div(columns, each);
  return {splits, each, splits * Counts(problem).bytes(problem.dtype), 0, lanes};
}

int64_t stretch_partials(const ScaledProblem& problem, const Plan& plan) {
  return plan.splits * round_up(problem.rows.count, kStretchRows) / kStretchThreadRows;
}

// The side of the parts that has the own points.
int own_side(const Problem& problem) { return problem.pass == Pass::kColumnGradient ? 1 : 0; }

PartsLayout parts_of(const Problem& problem) {
  std::array sides{problem.own, problem.other};
  if (own_side(problem) == 1) std::swap(sides[0], sides[1]);
  const auto of_side = [&](int side) {
    const Matrix& points = sides[side].points;
    return Points{points.data, nullptr, sides[side].count, points.row_stride, 1};
  };
  const Dims<2> batch{
      {problem.entries, {sides[0].points.entry_stride, sides[1].points.entry_stride}}};
  return {problem.dtype,
          PartFormat::for_distances(problem.dtype, false),
          problem.features,
          {of_side(0), of_side(1)},
          batch,
          are_same(of_side(0), of_side(1), batch),
          1};
}

// One block is resident on a compute unit.
Plan plan_tiles(const Problem& problem, const Limits& limits) {
  const int64_t bytes = Counts(problem).bytes(problem.dtype),
                parts_bytes = TileWorkspace(problem, nullptr).end;
  const int64_t blocks = problem.entries * ceil_div(problem.own.count, kTileRows);
  const int64_t most = std::min({kMostPartialBytes / bytes + 2, int64_t{limits.compute_units},
                                 ceil_div(problem.other.count, kTileColumns)});
  const Split best = cheapest_split({problem.other.count, 1, most, kTileColumns}, [&](Split split) {
    return product(ceil_div(blocks * split.count, limits.compute_units),
                   split.length + limits.tuning->kernel_sums.tile_overhead);
  });
  const bool has_partials = best.count > 1 || problem.pass == Pass::kOnline;
  return {best.count,  best.length, parts_bytes + (has_partials ? best.count * bytes : 0),
          parts_bytes, 0,           limits.has_wgmma};
}

bool can_run(Strategy strategy, const Problem& problem, const Limits& limits) {
  if (strategy != Strategy::kTiles)
    return strategy == Strategy::kChunks || fits_registers(problem.features, problem.dtype);
  return limits.has_matrix_cores && limits.sums_integers_exactly &&
         problem.dtype == DType::kFloat32 && problem.features <= kMostTileFeatures &&
         !problem.kernel.scales_each_feature;
}

// The kernels with points in registers and the tiles visit every pair once for each group of
// columns. The cost of chunks hardly depends on the columns, or on the features that fit registers.
Strategy fastest(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->kernel_sums;
  const double pairs = product(problem.entries, problem.own.count, problem.other.count);
  if (!fits_registers(problem.features, problem.dtype)) {
    const bool is_large = pairs >= product(tuning.tile_column_pairs_per_unit, limits.compute_units);
    return can_run(Strategy::kTiles, problem, limits) &&
                   problem.columns <= (is_large ? tuning.most_tile_columns : 1) &&
                   std::min(problem.own.count, problem.other.count) >= tuning.least_tile_points
               ? Strategy::kTiles
               : Strategy::kChunks;
  }
  const int64_t groups = ceil_div(int64_t{problem.columns}, kMostColumns);
  if (groups <= 2) return Strategy::kRegisters;
  const double launches = product(tuning.launch_terms_per_unit, limits.compute_units);
  // A float64 term counts twice, and the general kernels spend more on the kernel function.
  constexpr int kGeneralTerms = 12;
  const int terms = (Registers::of(problem).features + kMostColumns) * size_of(problem.dtype) / 4 +
                    (is_gaussian(problem) ? 0 : kGeneralTerms);
  return product(groups, launches + pairs * terms) <= launches + pairs * tuning.chunk_pair_terms
             ? Strategy::kRegisters
             : Strategy::kChunks;
}

}  // namespace

Strategy strategy_for(const Problem& problem, const Limits& limits) {
  return choose_strategy(limits.tuning->kernel_sums.strategy, can_run, fastest, problem, limits);
}

int64_t most_chunk_bytes(int64_t input_bytes) {
  return std::min<int64_t>((16 << 20) + 7 * input_bytes / 2, 512 << 20);
}

bool suits_whole_rows(int64_t fitting, int64_t rows, int64_t features, const Limits& limits) {
  return fitting >=
         std::min(rows + 1, limits.tuning->kernel_sums.whole_rows_per_feature * features);
}

TileWorkspace::TileWorkspace(const Problem& problem, void* memory) : layout(parts_of(problem)) {
  WorkspaceLayout arrays{memory, layout.end};
  const auto at = [&](int64_t offset) -> const void* {
    return memory != nullptr ? static_cast<const char*>(memory) + offset : nullptr;
  };
  const auto place = [&](int side) {
    Stored stored{side == 1, at(layout.parts_at[side]), at(layout.norms_at[side]),
                  layout.point_strides().front().stride[side],
                  static_cast<uint32_t>(ceil_div(layout.points[side].count, kTileColumns))};
    arrays.reserve(stored.terms, problem.entries * stored.entry_tiles);
    return stored;
  };
  own = place(own_side(problem));
  other = place(1 - own_side(problem));
  end = arrays.end;
}

Plan plan(const Problem& problem, const Limits& limits) {
  if (problem.strategy == Strategy::kTiles) return plan_tiles(problem, limits);
  const auto& tuning = limits.tuning->kernel_sums;
  if (problem.chunk != nullptr && !is_gradient(problem.pass))
    return plan_chunk_rows(problem, limits);
  const int64_t bytes = Counts(problem).bytes(problem.dtype);
  const int64_t blocks =
      problem.entries * ceil_div(problem.own.count, kThreads * Registers::of(problem).points);
  constexpr int64_t kMostSplitsPerUnit = 8;  // More are not worth considering.
  // The documented workspace grows with the inputs, which a result of many columns can outweigh.
  const int64_t input_bytes = problem.entries * size_of(problem.dtype) *
                              (problem.own.count * problem.features +
                               problem.other.count * (problem.features + problem.columns));
  const int64_t room = kMostPartialBytes +
                       4 * (problem.pass == Pass::kProduct ? std::min(bytes, input_bytes) : bytes);
  const int64_t most =
      std::min({room / std::max<int64_t>(bytes, 1), problem.other.count / tuning.block_overhead,
                kMostSplitsPerUnit * limits.compute_units});
  const Split best = cheapest_split({problem.other.count, 1, most, kBatch}, [&](Split split) {
    // In the last wave of blocks, occupancy is too low to hide the latency of loads. That costs
    // about half a wave. This is no tuning: the Gaussian kernels that `make tune` times hide
    // latency by unrolling, and would trade away the occupancy that the general kernels need.
    constexpr int kBusyBlocks = 4;
    const int64_t on_a_unit =
        ceil_div(blocks * split.count, limits.compute_units) + kBusyBlocks / 2;
    return product(on_a_unit, split.length + tuning.block_overhead);
  });
  const bool has_partials = best.count > 1 || problem.pass == Pass::kOnline;
  return {best.count, best.length, has_partials ? best.count * bytes : 0};
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  const auto launch_pass = [&](const Outputs& outputs) {
    if (problem.strategy != Strategy::kTiles)
      return (plan.lanes > 0 ? launch_chunk_rows : launch_visit)(problem, plan, outputs, queue);
    const TileWorkspace stored(problem, workspace);
    launch_parts_for_distances(
        stored.layout, {.features_per_split = stored.layout.pitch, .allowed = kFloatDistanceError},
        workspace, queue);
    launch_point_terms(problem, stored, queue);
    launch_tiles(problem, plan, outputs, stored, queue);
  };
  if (plan.workspace_bytes == plan.parts_bytes)
    return launch_pass({problem.sums, problem.gradients});
  const Counts counts(problem);
  char* next = static_cast<char*>(workspace) + plan.parts_bytes;
  const auto take = [&](int64_t count) -> void* {
    return count == 0 ? nullptr
                      : std::exchange(next, next + plan.splits * count * size_of(problem.dtype));
  };
  const Outputs partial{take(counts.sums), take(counts.gradients), take(counts.shifts)};
  launch_pass(partial);
  if (problem.pass == Pass::kOnline) return launch_join(problem, partial, plan.splits, queue);
  if (counts.sums > 0)
    sum_partials({partial.sums, plan.splits, counts.sums, problem.sums, problem.dtype}, queue);
  if (counts.gradients > 0)
    sum_partials(
        {partial.gradients, plan.splits, counts.gradients, problem.gradients, problem.dtype},
        queue);
}

Plan plan(const ScaledProblem& problem, const Limits& limits) {
  if (problem.stretches == nullptr) return {};
  const int64_t threads = problem.entries * ceil_div(problem.rows.count, kStretchThreadRows) *
                          round_up(problem.features, kStretchFeatures);
  constexpr int kLeastColumns = 128;  // of a split
  const int64_t each = others_to_fill(threads, problem.columns.count, kLeastColumns, limits);
  Plan chosen{ceil_div(problem.columns.count, each), each};
  chosen.workspace_bytes = stretch_partials(problem, chosen) * problem.entries * problem.features *
                           size_of(problem.dtype);
  return chosen;
}

void run(const ScaledProblem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if (problem.stretches == nullptr) return launch_scaled_squares(problem, queue);
  launch_stretches(problem, plan, workspace, queue);
  sum_partials({workspace, stretch_partials(problem, plan), problem.entries * problem.features,
                problem.stretches, problem.dtype},
               queue);
}

}  // namespace hipgrad::hip::kernel_sums
