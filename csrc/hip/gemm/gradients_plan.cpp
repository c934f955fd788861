// Plans the backward of a product, so that the gradients share their reads where they can.
#include <algorithm>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {
namespace {

GradientsPlan plan_with(const Gradients& gradients, bool column_sums, const Limits& limits) {
  const Problem &left = gradients.left, &right = gradients.right;
  const Plan of_left = plan(left, limits);
  // The large tile cannot compute the column sums. A result with a single row of tiles is bound by
  // memory, so there the large tile would gain less than a second read of the incoming gradient
  // costs.
  const bool one_row = column_sums && right.m <= BlockTile::of(Size::kLarge, 2).rows;
  const Plan of_right = plan(right, limits, one_row ? Size::kMedium : Size::kLarge);
  // The fused kernel writes the scaled copy in the memory order of the incoming gradient, so the
  // incoming gradient must be row-major.
  const bool is_small =
      of_left.strategy == Plan::Strategy::kSmall && of_right.strategy == Plan::Strategy::kSmall;
  if (is_small && is_k_major(left.a)) {
    if (const int entries = small_entries(left, limits, right.m * right.k)) return {entries};
  }
  return {0, of_left, of_right, std::max(of_left.workspace_bytes, of_right.workspace_bytes)};
}

}  // namespace

Extras extras_of(const Gradients& gradients, const Limits& limits) {
  const GradientsPlan chosen = plan_with(gradients, true, limits);
  if (chosen.entries > 0) return {.scaled = true, .column_sums = true};
  // A result with one column is computed as its transpose, which has other column sums.
  return {.scaled = false,
          .column_sums = gradients.right.n > 1 && chosen.right.strategy == Plan::Strategy::kTiles &&
                         chosen.right.splits == 1 && are_vectorized(gradients.right) &&
                         tiles_sum_columns(chosen.right.size, size_of(gradients.right.dtype))};
}

GradientsPlan plan(const Gradients& gradients, const Limits& limits) {
  return plan_with(gradients, gradients.right.column_sums != nullptr, limits);
}

void run(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
         const Queue& queue) {
  if (plan.entries > 0) return launch_small_gradients(gradients, plan.entries, queue);
  run(gradients.left, plan.left, workspace, queue);
  run(gradients.right, plan.right, workspace, queue);
}

}  // namespace hipgrad::hip::gemm
