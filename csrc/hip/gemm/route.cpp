// The decisions before a product is planned: whether the vendor's BLAS takes the product, and
// whether its operands are first copied to aligned rows.
#include "hip/gemm/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

double inverse(int64_t size) { return 1 / static_cast<double>(size); }

}  // namespace

Padding padding_for(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  // A short K suits the persistent schedule, and a narrow result cannot fill the larger tiles.
  if (!limits.has_matrix_cores || size_of(problem.dtype) != 2 ||
      problem.k <= kPersistentKeptDepth || std::min(problem.m, problem.n) < kPersistentWaveSide) {
    return {};
  }
  const Padding misaligned{!is_vectorized_operand(problem, problem.a, problem.m),
                           !is_vectorized_operand(problem, problem.b, problem.n)};
  const double copied_per_term =
      (misaligned.a ? inverse(problem.n) : 0) + (misaligned.b ? inverse(problem.m) : 0);
  return copied_per_term * tuning.terms_per_padded_element <= 1 ? misaligned : Padding{};
}

bool suits_blas(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  const double terms = static_cast<double>(problem.batch * problem.m) *
                       static_cast<double>(problem.n) * static_cast<double>(problem.k);
  if (terms < tuning.blas_least_terms) return false;
  const int bytes = size_of(problem.dtype);
  if (problem.periods[0] != 0) {
    const double moved_per_term = inverse(problem.m) + inverse(problem.n) + inverse(problem.k);
    // BLAS needs a single batch stride. This many multiply-adds per element amortize the copy.
    constexpr double kTermsPerCopiedElement = 128;
    return bytes > 2 && moved_per_term * kTermsPerCopiedElement <= 1;
  }

  const auto exceeds = [&](GemmTuning::LongestK longest) {
    return problem.k > (problem.bias.data == nullptr ? longest.plain : longest.biased);
  };
  const Plan::Strategy strategy = plan(problem, limits).strategy;
  if (strategy == Plan::Strategy::kSmall || strategy == Plan::Strategy::kOuter) return false;
  if (strategy == Plan::Strategy::kThreads) {
    const GemmTuning::Skinny& skinny = bytes == 2 ? tuning.half_skinny : tuning.wide_skinny;
    return problem.m * problem.n > skinny.any_k_result && exceeds(skinny.longest_k);
  }
  const bool aligned = are_vectorized(problem);
  if (bytes > 2) return exceeds(aligned && bytes == 4 ? tuning.float_aligned : tuning.wide_other);
  if (aligned && problem.n % (kVectorBytes / bytes) == 0) return exceeds(tuning.half_aligned);
  if (aligned) return exceeds(tuning.half_realigned);
  if (!padding_for(problem, limits).any()) return exceeds(tuning.half_misaligned);
  return std::min(problem.m, problem.n) <= tuning.padded_blas_side ||
         exceeds(tuning.half_realigned);
}

bool suits_blas(const Gradients& gradients, bool column_sums, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  if (column_sums && gradients.left.n <= tuning.column_sums_longest_k) return false;
  return suits_blas(gradients.left, limits) || suits_blas(gradients.right, limits);
}

}  // namespace hipgrad::hip::gemm
