// Plans the backward of a product, so that the gradients share their reads where that is faster.
#include <algorithm>

#include "hip/gemm/boxes.h"
#include "hip/gemm/cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

using Strategy = GradientsPlan::Strategy;
using Bias = GradientsPlan::Bias;

// The bytes of the incoming gradient.
float grad_bytes(const Gradients& gradients) {
  const Problem& left = gradients.left;
  return static_cast<float>(left.batch * left.m * left.k * size_of(left.dtype));
}

// The time that the bias's gradient takes after the products.
float bias_cycles(const Gradients& gradients, Bias way, const Limits& limits) {
  if (!gradients.bias.wanted || way == Bias::kWhole) return 0;
  const Problem& left = gradients.left;
  // Column sums are written and read again, unrounded.
  const float passes =
      way == Bias::kColumnSums
          ? 2.F * size_of(real_of(left.dtype)) / size_of(left.dtype) / static_cast<float>(left.m)
      : gradients.bias.is_copy() ? 2.F
                                 : 1.3F;
  const float launches = gradients.bias.sums_entries ? 2.F : 1.F;
  return launches * streaming_cycles(passes * grad_bytes(gradients) / launches, limits);
}

GradientsPlan plan_separately(const Gradients& gradients, const Limits& limits, Blas blas) {
  const Problem& right = gradients.right;
  GradientsPlan chosen{.left = route(gradients.left, limits, blas),
                       .right = route(right, limits, blas)};
  chosen.cycles =
      chosen.left.cycles + chosen.right.cycles + bias_cycles(gradients, Bias::kApart, limits);
  // As in route(), BLAS gets the benefit of the doubt where there is no bias.
  if (chosen.left.blas && chosen.right.blas && !gradients.bias.wanted)
    chosen.cycles *= limits.tuning->gemm.blas_handicap;
  // A result with one column is computed as its transpose, which has other column sums.
  if (!gradients.bias.wanted || !gradients.bias.sums_rows || right.n == 1) return chosen;
  if (const auto summing = route_with_column_sums(right, limits)) {
    const float cycles =
        chosen.left.cycles + summing->cycles + bias_cycles(gradients, Bias::kColumnSums, limits);
    if (cycles < chosen.cycles) {
      chosen.right = *summing;
      chosen.bias = Bias::kColumnSums;
      chosen.cycles = cycles;
    }
  }
  return chosen;
}

std::optional<GradientsPlan> plan_small(const Gradients& gradients, const Limits& limits) {
  const Problem &left = gradients.left, &right = gradients.right;
  // The kernel writes the scaled copy in the memory order of the incoming gradient, so the incoming
  // gradient must be row-major.
  const int entries = small_entries(left, limits, right.m * right.k);
  if (entries == 0 || small_entries(right, limits) == 0 || !is_k_major(left.a)) return std::nullopt;
  const BiasGradient& bias = gradients.bias;
  const Bias way = !bias.wanted     ? Bias::kApart
                   : bias.is_copy() ? Bias::kWhole
                   : bias.sums_rows ? Bias::kColumnSums
                                    : Bias::kApart;
  return GradientsPlan{
      .strategy = Strategy::kSmall,
      .bias = way,
      .entries = entries,
      .cycles = small_gradients_cycles(gradients, entries, way == Bias::kWhole, limits) +
                bias_cycles(gradients, way, limits)};
}

std::optional<GradientsPlan> plan_boxes(const Gradients& gradients, const Limits& limits) {
  if (gradients.left.periods != gradients.right.periods) return std::nullopt;
  const auto with = [&](Bias way) -> std::optional<GradientsPlan> {
    const auto box = choose_box(BoxWork(gradients, way == Bias::kWhole, limits), limits);
    if (!box) return std::nullopt;
    return GradientsPlan{.strategy = Strategy::kBoxes,
                         .bias = way,
                         .box = box->shape,
                         .workspace_bytes = box->workspace_bytes,
                         .cycles = box->cycles + bias_cycles(gradients, way, limits)};
  };
  const BiasGradient& bias = gradients.bias;
  const Problem& left = gradients.left;
  const bool is_matrix = !bias.sums_rows && !bias.sums_columns && left.m > 1 && left.k > 1;
  // The bias's gradient has the orientation of the incoming gradient.
  if (!bias.wanted || (is_matrix && !is_k_major(left.a))) return with(Bias::kApart);
  const auto whole = with(Bias::kWhole);
  // The sums of a whole matrix over the batch can take more shared memory than they are worth.
  if (whole && !(is_matrix && bias.sums_entries)) return whole;
  const auto apart = with(Bias::kApart);
  return whole && (!apart || whole->cycles <= apart->cycles) ? whole : apart;
}

}  // namespace

GradientsPlan plan(const Gradients& gradients, const Limits& limits, Blas blas) {
  const Forced forced = limits.tuning->gemm.gradient_strategy;
  std::optional<GradientsPlan> best;
  const auto consider = [&](Strategy strategy, const std::optional<GradientsPlan>& other) {
    if (other && (!best || forces(forced, strategy) ||
                  (!forces(forced, best->strategy) && other->cycles < best->cycles)))
      best = other;
  };
  consider(Strategy::kSmall, plan_small(gradients, limits));
  if (has_short_side(gradients.left) || forces(forced, Strategy::kBoxes))
    consider(Strategy::kBoxes, plan_boxes(gradients, limits));
  // Separate products need no plans if the reads of the incoming gradient alone take too long.
  const float least = streaming_cycles(least_bytes(gradients.left), limits) +
                      streaming_cycles(least_bytes(gradients.right), limits) +
                      std::min(bias_cycles(gradients, Bias::kColumnSums, limits),
                               bias_cycles(gradients, Bias::kApart, limits));
  if (!best || forced != 0 || best->cycles > least)
    consider(Strategy::kSeparate, plan_separately(gradients, limits, blas));
  return *best;
}

void run(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
         const Queue& queue) {
  if (plan.strategy == Strategy::kSmall)
    return launch_small_gradients(gradients, plan.entries, queue);
  launch_boxes(BoxWork(gradients, plan.bias == Bias::kWhole, queue.limits), plan.box, workspace,
               queue);
}

}  // namespace hipgrad::hip::gemm
