// Finds the reads that the gradients of a product can share.
#include <algorithm>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {
namespace {

GradientsPlan plan_with(const Gradients& gradients, bool column_sums, Limits limits) {
  const Problem &left = gradients.left, &right = gradients.right;
  // The scaled copy is written as the incoming gradient lies.
  if (is_deep(left.a) && small_entries(right, limits) > 0) {
    if (const int entries = small_entries(left, limits, right.m * right.k)) return {entries};
  }
  const Plan of_left = plan(left, limits);
  // A single row of tiles is bound by memory, so the largest gains less than another read costs.
  if (column_sums && right.m <= BlockTile::of(Size::kLarge, 2).rows) {
    limits.shared_bytes = std::min(limits.shared_bytes, kLargeSharedBytes - 1);
  }
  const Plan of_right = plan(right, limits);
  return {0, of_left, of_right, std::max(of_left.scratch_bytes, of_right.scratch_bytes)};
}

}  // namespace

Extras extras_of(const Gradients& gradients, const Limits& limits) {
  const GradientsPlan chosen = plan_with(gradients, true, limits);
  if (chosen.entries > 0) return {.scaled = true, .column_sums = true};
  return {.scaled = false,
          .column_sums = chosen.right.strategy == Plan::Strategy::kTiles &&
                         chosen.right.splits == 1 && are_packed(gradients.right) &&
                         tiles_sum_columns(chosen.right.size, size_of(gradients.right.dtype))};
}

GradientsPlan plan(const Gradients& gradients, const Limits& limits) {
  return plan_with(gradients, gradients.right.column_sums != nullptr, limits);
}

void run(const Gradients& gradients, const GradientsPlan& plan, void* scratch, const Queue& queue) {
  if (plan.entries > 0) return launch_small_gradients(gradients, plan.entries, queue);
  run(gradients.left, plan.left, scratch, queue);
  run(gradients.right, plan.right, scratch, queue);
}

}  // namespace hipgrad::hip::gemm
