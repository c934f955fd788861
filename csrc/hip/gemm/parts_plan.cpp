// Plans kParts: how K is split, and whether B is split into parts beforehand.
#include <algorithm>
#include <utility>

#include "hip/gemm/cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// Users rely on a matrix times its own transpose being exactly symmetric. With parts it would not
// be, because the two halves would add their products of parts in different orders.
bool is_gram_matrix(const Problem& problem) {
  const Matrix &a = problem.a, &b = problem.b;
  return problem.m == problem.n && a.data == b.data && a.row_stride == b.row_stride &&
         a.column_stride == b.column_stride;
}

void keep_faster(std::optional<Plan>& best, Plan plan, const Problem& problem,
                 const Limits& limits) {
  plan.cycles = cycles_of(problem, plan, limits);
  if (!best || plan.cycles < best->cycles) best = plan;
}

// Each panel ends with a round of tiles that may leave compute units idle, so a panel that is a
// little narrower than the widest can be faster.
void consider_panels(std::optional<Plan>& best, Plan plan, const Problem& problem,
                     const Limits& limits) {
  constexpr int kWidths = 4;
  if (!limits.has_wgmma || problem.m <= kPartsSide) return;
  const int64_t across = ceil_div(problem.n, kPartsSide), partial_bytes = plan.workspace_bytes;
  // The panel and the partial results together stay within the bound of the workspace.
  const int64_t room =
      std::min<int64_t>(limits.tuning->gemm.parts_panel_bytes, kMostPartialBytes - partial_bytes);
  const int64_t widest = std::min(room / strip_bytes(problem), across);
  const int64_t narrowest = widest == across ? across : std::max<int64_t>(widest - kWidths + 1, 1);
  for (plan.panel_strips = widest; plan.panel_strips >= narrowest; --plan.panel_strips) {
    plan.workspace_bytes = partial_bytes + plan.panel_strips * strip_bytes(problem);
    keep_faster(best, plan, problem, limits);
  }
}

}  // namespace

// Few blocks run at once, so the last round of tiles can leave much of the card idle. K is split
// wherever that pays for its partial results.
std::optional<Plan> plan_parts(const Problem& problem, const Limits& limits) {
  constexpr int kMostRounds = 8;
  if (problem.dtype != DType::kFloat32 || problem.k == 0 || !limits.has_matrix_cores ||
      !limits.sums_integers_exactly || is_gram_matrix(problem))
    return std::nullopt;
  const int64_t tiles = tile_count(problem, BlockTile::of(Size::kMedium, sizeof(float)));
  const int64_t least_splits =
      ceil_div(problem.k, longest_split(Plan::Strategy::kParts, problem.dtype, 1, limits));
  if (tiles > INT32_MAX / least_splits) return std::nullopt;
  std::optional<Plan> best;
  int64_t tried = 0;
  for (int64_t rounds = 0; rounds <= kMostRounds; ++rounds) {
    const int64_t splits = std::max(rounds * limits.compute_units / tiles, least_splits);
    if (std::exchange(tried, splits) == splits) continue;
    Plan plan{Plan::Strategy::kParts, Size::kMedium};
    set_splits(plan, problem, splits, kPartsDepth);
    if (best && plan.workspace_bytes > kMostPartialBytes) break;
    keep_faster(best, plan, problem, limits);
    consider_panels(best, plan, problem, limits);
    if (plan.k_per_split == kPartsDepth) break;
  }
  return best;
}

// A persistent block hides the latency between its tiles. But if another kernel holds a compute
// unit, the product waits for all of a block's work. So the grid has several rounds of blocks.
int64_t count_persistent_blocks(int64_t tiles, const Plan& plan, const Limits& limits) {
  const int64_t each =
      std::clamp<int64_t>(limits.tuning->gemm.parts_block_steps / (plan.k_per_split / kPartsDepth),
                          1, kMostTilesOfBlock);
  return std::min(tiles, round_up(ceil_div(tiles, each), limits.compute_units));
}

}  // namespace hipgrad::hip::gemm
