// The decisions before a product is planned: whether the vendor's BLAS takes the product, and
// whether its operands are first copied to aligned rows.
#include "hip/gemm/cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// An operand's copy in lines of whole vectors, as far as a plan can tell.
Matrix padded(const Matrix& operand, int64_t rows, const Problem& problem) {
  const int width = kVectorBytes / size_of(problem.dtype);
  const bool k_major = is_k_major(operand);
  const int64_t pitch = round_up(k_major ? problem.k : rows, width);
  // NOLINTBEGIN(performance-no-int-to-ptr): Nothing is read at these addresses.
  return {.data = reinterpret_cast<const void*>(kVectorBytes),
          .batch_stride = pitch * (k_major ? rows : problem.k),
          .row_stride = k_major ? pitch : 1,
          .column_stride = k_major ? 1 : pitch,
          .readable_begin = nullptr,
          .readable_end = reinterpret_cast<const void*>(INTPTR_MAX)};
  // NOLINTEND(performance-no-int-to-ptr)
}

// Only the larger tiles of half types gain enough from aligned operands to pay for a copy.
std::optional<Route> padded_route(Problem problem, const Limits& limits) {
  constexpr int kLeastSide = 32;
  constexpr float kPasses = 4;  // A copy of misaligned rows reaches half of the rate of memory.
  if (!limits.has_matrix_cores || size_of(problem.dtype) != 2 ||
      std::min({problem.m, problem.n, problem.k}) < kLeastSide || are_vectorized(problem)) {
    return std::nullopt;
  }
  Route route;
  const auto pad = [&](Matrix& operand, int64_t rows) {
    if (is_vectorized_operand(problem, operand, rows)) return false;
    operand = padded(operand, rows, problem);
    const auto bytes =
        static_cast<float>(problem.batch * operand.batch_stride * size_of(problem.dtype));
    route.cycles += streaming_cycles(kPasses * bytes, limits);
    return true;
  };
  route.padding = {pad(problem.a, problem.m), pad(problem.b, problem.n)};
  route.cycles += plan_tiles(problem, limits).cycles;
  return route;
}

}  // namespace

Route route(const Problem& problem, const Limits& limits, Blas blas) {
  const auto& tuning = limits.tuning->gemm;
  const Plan chosen = plan(problem, limits);
  Route best{.plan = chosen, .cycles = chosen.cycles};
  if (tuning.strategy == 0 || forces(tuning.strategy, Plan::Strategy::kTiles)) {
    if (const auto padding = padded_route(problem, limits);
        padding && padding->cycles < best.cycles)
      best = *padding;
  }
  // A product with few multiply-adds is bound by the host, and our launch is cheaper than BLAS's.
  const double terms =
      static_cast<double>(problem.batch * problem.m) * static_cast<double>(problem.n * problem.k);
  if (blas == Blas::kNever || terms < tuning.blas_least_terms) return best;
  const float cycles = blas_cycles(problem, blas, limits);
  // The estimates are off by a tenth or two. In doubt BLAS gets the products that it is made for,
  // and we keep the thin and the misaligned ones, on some of which it is many times slower.
  constexpr int kLeastSide = 16;
  constexpr float kMisalignedHandicap = 1.08F;
  const bool is_thin = std::min({problem.m, problem.n, problem.k}) < kLeastSide;
  const float handicap = is_thin                        ? tuning.thin_blas_handicap
                         : !suits_blas_layout(problem)  ? kMisalignedHandicap
                         : problem.bias.data == nullptr ? tuning.blas_handicap
                                                        : 1;
  return cycles * handicap < best.cycles ? Route{.blas = true, .cycles = cycles} : best;
}

std::optional<Route> route_with_column_sums(const Problem& problem, const Limits& limits) {
  const Forced forced = limits.tuning->gemm.strategy;
  if (forced != 0 && !forces(forced, Plan::Strategy::kTiles)) return std::nullopt;
  // The large tile cannot compute the column sums.
  const Plan chosen = plan_tiles(problem, limits, Size::kMedium);
  if (chosen.splits > 1 || !are_vectorized(problem) ||
      !tiles_sum_columns(chosen.size, size_of(problem.dtype)))
    return std::nullopt;
  return Route{.plan = chosen, .cycles = chosen.cycles};
}

}  // namespace hipgrad::hip::gemm
