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
  constexpr float kPasses = 2.4F;  // A copy reads and writes, at a little under the rate of memory.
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

// The large tile reaches about 85% of BLAS's best rate, and the estimate of BLAS is too high for
// the largest products. So on aligned rows, that tile must save the rest in ATen's copies.
bool loses_on_arithmetic(const Route& ours, const Problem& problem, const Limits& limits) {
  constexpr float kLeadOfBlas = 0.15F;
  return ours.plan.size == Size::kLarge && suits_blas_layout(problem) &&
         blas_copy_cycles(problem, limits) < kLeadOfBlas * ours.cycles;
}

// The estimates are off by a tenth or two. In doubt BLAS gets the products that it is made for, but
// not the thin and the misaligned ones, on some of which it is many times slower.
float blas_handicap(const Problem& problem, const Limits& limits) {
  constexpr int kLeastSide = 16;
  constexpr float kMisalignedHandicap = 1.08F;
  const auto& tuning = limits.tuning->gemm;
  if (std::min({problem.m, problem.n, problem.k}) < kLeastSide) return tuning.thin_blas_handicap;
  if (!suits_blas_layout(problem)) return kMisalignedHandicap;
  return problem.bias.data == nullptr ? tuning.blas_handicap : 1;
}

// The fastest route through our own kernels. `to_beat` is as for plan().
Route own_route(const Problem& problem, const Limits& limits, float to_beat) {
  const Plan chosen = plan(problem, limits, to_beat);
  const Forced forced = limits.tuning->gemm.strategy;
  if (forced == 0 || forces(forced, Plan::Strategy::kTiles)) {
    const auto padding = padded_route(problem, limits);
    if (padding && padding->cycles < chosen.cycles) return *padding;
  }
  return {.plan = chosen, .cycles = chosen.cycles};
}

}  // namespace

Route route(const Problem& problem, const Limits& limits, Blas blas) {
  // A product with few multiply-adds is bound by the host, and our launch is cheaper than BLAS's.
  const double terms =
      static_cast<double>(problem.batch * problem.m) * static_cast<double>(problem.n * problem.k);
  if (blas == Blas::kNever || terms < limits.tuning->gemm.blas_least_terms)
    return own_route(problem, limits, kNever);
  const Route library{.blas = true, .cycles = blas_cycles(problem, blas, limits)};
  const float to_beat = library.cycles * blas_handicap(problem, limits);
  const Route ours = own_route(problem, limits, to_beat);
  if (ours.plan.strategy == Plan::Strategy::kParts) {
    const float least = library.cycles * limits.tuning->gemm.parts_blas_handicap;
    // Someone who allowed TF32 has asked for its speed.
    return blas == Blas::kTf32 || std::max(to_beat, least) < ours.cycles ? library : ours;
  }
  return to_beat < ours.cycles || loses_on_arithmetic(ours, problem, limits) ? library : ours;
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

// BLAS may split sums and round each split, unless its tiles fill the card several times.
bool blas_rounds_once(DType dtype, int64_t results, int64_t k, const Limits& limits) {
  constexpr int64_t kShortSum = 4096;
  constexpr BlockTile kTile = BlockTile::of(Size::kLarge, 2);
  const int64_t waves = results / (int64_t{kTile.rows} * kTile.columns * limits.compute_units);
  return waves >= (k <= kShortSum ? 2 : 4) &&
         k <= longest_split(Plan::Strategy::kTiles, dtype, 1, limits);
}

}  // namespace hipgrad::hip::gemm
