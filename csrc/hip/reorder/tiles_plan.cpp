// The plan of kTiles: which dimensions make up a matrix, and how large a tile is.
#include <numeric>

#include "hip/platform/tuning.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

// The dimensions that make up one contiguous run of an operand, from the innermost on.
std::vector<int> run_of(const Dims<2>& dims, Operand operand) {
  std::vector<int> run;
  for (int64_t length = 1; run.size() < kTileRank; length *= dims[run.back()].size) {
    const auto next = std::ranges::find_if(
        dims, [&](const auto& dim) { return dim.size > 1 && dim.stride[operand] == length; });
    if (next == dims.end()) break;
    run.push_back(static_cast<int>(next - dims.begin()));
  }
  return run;
}

int64_t length_of(const Problem& problem, const std::vector<int>& dims) {
  int64_t length = 1;
  for (const int dim : dims) length *= problem.dims[dim].size;
  return length;
}

// Completes a tiling whose row and column dimensions are set.
void size_tiles(Tiling& tiling, const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->reorder;
  const int bytes = problem.element_bytes, width = kVectorBytes / bytes;
  const int sector = kSectorBytes / bytes, next = static_cast<int>(tiling.row_dims.size());
  const int64_t rows = length_of(problem, tiling.row_dims);
  const int64_t columns = length_of(problem, tiling.column_dims);

  // Every column starts at a multiple of this many elements from a sector's start.
  int64_t granule = std::gcd(reinterpret_cast<uintptr_t>(problem.target) / bytes, sector);
  // Likewise for the rows, and the source's vectors.
  int64_t source_granule = std::gcd(reinterpret_cast<uintptr_t>(problem.source) / bytes, width);
  for (int dim = 0; dim < std::ssize(problem.dims); ++dim) {
    if (dim >= next) granule = std::gcd(granule, problem.dims[dim].stride[kTarget]);
    if (std::ranges::count(tiling.column_dims, dim) > 0) continue;
    source_granule = std::gcd(source_granule, problem.dims[dim].stride[kSource]);
    if (dim >= next) tiling.batch_dims.push_back(dim);
  }
  tiling.halo = sector - static_cast<int>(granule);
  tiling.wraps = problem.dims[next].stride[kTarget] == rows && rows >= sector;
  tiling.is_aligned = source_granule == width;

  // Tiles divide the matrix evenly, at whole lines or sectors where they can. At least three blocks
  // fit on a compute unit, and a thread looks up each row.
  const auto even_part = [](int64_t whole, int most, int unit) {
    return static_cast<int>(round_up(ceil_div(whole, ceil_div(whole, most / unit * unit)), unit));
  };
  const int room = std::min({tuning.tile_rows * (bytes == 1 ? 2 : 1), kThreads,
                             limits.shared_bytes / 3 / kStagedRowBytes});
  const int line = 4 * sector;
  const bool has_lines = tiling.halo == 0 && rows % line == 0 && room >= line;
  tiling.own_rows = even_part(rows + tiling.halo, room - tiling.halo, has_lines ? line : sector);
  // A misaligned row is staged with the rest of its first vector.
  tiling.columns = even_part(
      columns, kTileRowBytes / bytes - width + static_cast<int>(source_granule),
      tiling.is_aligned && columns % sector == 0 ? sector : static_cast<int>(source_granule));
  // A block takes about as long for a smaller tile as for one of `tile_rows` whole rows.
  tiling.filled = static_cast<double>(rows) /
                  (ceil_div(rows + tiling.halo, tiling.own_rows) *
                   std::max(tiling.own_rows + tiling.halo, tuning.tile_rows)) *
                  static_cast<double>(columns * bytes) /
                  (ceil_div(columns, tiling.columns) * kTileRowBytes);
}

}  // namespace

std::optional<Plan> plan_tiles(const Problem& problem, const Limits& limits) {
  // A thread without a row reads the source's first vector.
  if (static_cast<const char*>(problem.source) + kVectorBytes > problem.readable_end)
    return std::nullopt;
  const std::vector<int> in_target = run_of(problem.dims, kTarget);
  const std::vector<int> in_source = run_of(problem.dims, kSource);
  // The two runs meet in a dimension that only one of them can have. This tries each length of the
  // target's run, and lets the source's run have the rest.
  std::optional<Tiling> best;
  for (int count = 1; count <= std::ssize(in_target) && in_target[count - 1] == count - 1;
       ++count) {
    Tiling tiling{.row_dims{in_target.begin(), in_target.begin() + count},
                  .column_dims{in_source.begin(), std::ranges::find_if(in_source, [&](int dim) {
                                 return dim < count;
                               })}};
    if (tiling.column_dims.empty()) break;
    size_tiles(tiling, problem, limits);
    if (!best || tiling.filled > best->filled) best = std::move(tiling);
  }
  if (!best) return std::nullopt;
  return Plan{.strategy = Plan::Strategy::kTiles, .problem = problem, .tiling = std::move(*best)};
}

bool suits_tiles(const Plan& plan, const Box& box, const Limits& limits) {
  const auto& tuning = limits.tuning->reorder;
  const bool cuts_sectors =
      plan.tiling.halo > 0 &&
      box.staging(kTarget).length * plan.problem.element_bytes < tuning.least_segment_bytes;
  return 100 * plan.tiling.filled >=
             (cuts_sectors ? tuning.misaligned_filled_percent : tuning.least_filled_percent) &&
         length_of(plan.problem, plan.tiling.row_dims) * plan.problem.element_bytes >=
             tuning.least_column_bytes;
}

}  // namespace hipgrad::hip::reorder
