// Chooses the strategy, and the largest chunks that the workspace has room for.
#include <algorithm>
#include <tuple>

#include "hip/linear_loss/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::linear_loss {
namespace {

constexpr int kTileRows = gemm::BlockTile::of(gemm::Size::kMedium, 2).rows;
constexpr int64_t kMostChunkTokens = 1 << 20;
// BLAS is up to a fifth faster on a multiple of this many tokens, which its tiles and clusters
// divide.
constexpr int64_t kTokenGranule = 512;

// What a step may take beside its gradients, less what the tensors with a few numbers for each
// token or class take, and less the allocator's rounding.
int64_t room_of(const Problem& problem) {
  constexpr int64_t kDocumented = 512 << 20, kRounding = 6 << 20, kTokenBytes = 96,
                    kClassBytes = 16;
  const int64_t small = problem.tokens * kTokenBytes + problem.classes * kClassBytes;
  return kDocumented - kRounding - std::min(small, kDocumented / 4);
}

int64_t all_logit_bytes(const Problem& problem) {
  return problem.tokens * problem.classes * size_of(real_of(problem.dtype));
}

// While the sums for `rows` rows of the weight's gradient are formed, that gradient does not exist
// yet, so its memory counts as room.
int64_t room_beside_sums(const Problem& problem, int64_t rows) {
  if (rows == 0) return room_of(problem);
  const int64_t gradient = problem.classes * size_of(problem.dtype);
  return room_of(problem) + (gradient - rows * size_of(real_of(problem.dtype))) * problem.width;
}

// The size of the fewest equal parts of `count` that have at most `most` each. It is a multiple of
// `granule` if that is possible.
int64_t part_size(int64_t count, int64_t most, int64_t granule) {
  if (count <= most) return count;
  if (most < granule) return std::max<int64_t>(most, 1);
  return round_up(ceil_div(count, ceil_div(count, most / granule * granule)), granule);
}

// What a chunk with all classes needs for each token. Its logits and terms together have
// `logit_bytes` for each class.
int64_t bytes_of_token(const Problem& problem, int64_t logit_bytes, int strip, bool has_terms) {
  const int64_t real = size_of(real_of(problem.dtype));
  const int64_t scaled = scaled_input_fits_sums(problem.width) ? 0 : problem.width + kVectorBytes;
  const int64_t operands = problem.width * real + (scaled + 1) * size_of(problem.dtype);
  return round_up(problem.classes, kPitchGranule) * logit_bytes +
         ceil_div(problem.classes, strip) * (2 * real + (problem.smoothed ? 8 : 0)) +
         (has_terms ? operands : 0) + int64_t{sizeof(Token)};
}

// Whether a product of half types should itself round `rows` rows of a gradient, which are sums of
// `length` terms. If BLAS cannot do that, our own kernels do. They are slower, but for short sums
// by less than a pass over unrounded sums takes.
bool should_round(const Problem& problem, int64_t rows, int64_t length, bool suits_blas,
                  const Limits& limits) {
  constexpr int64_t kShortSum = 1024;
  return size_of(problem.dtype) == 2 &&
         (length <= kShortSum ||
          (suits_blas &&
           gemm::blas_rounds_once(problem.dtype, rows * problem.width, length, limits)));
}

bool tiles_can_run(const Problem& problem, const Limits& limits) {
  // The tiles' tanh has an absolute error of 1e-7, which the softcap multiplies.
  constexpr double kLargestSoftcap = 256;
  return limits.has_matrix_cores && size_of(problem.dtype) == 2 && !problem.smoothed &&
         problem.softcap <= kLargestSoftcap && problem.width <= INT32_MAX / 2;
}

}  // namespace

bool keeps_logits(const Problem& problem, int64_t gradient_bytes) {
  return all_logit_bytes(problem) <= std::min(gradient_bytes, room_of(problem) / 2);
}

int64_t early_classes(const Problem& problem, bool keeps_logits) {
  if (size_of(problem.dtype) > 2) return problem.classes;
  // With kept logits, a pass of its own costs little, and spares a large gradient its sums.
  constexpr int64_t kFewResults = 8 << 20;
  if (keeps_logits) return problem.classes * problem.width <= kFewResults ? problem.classes : 0;
  // Early terms lack their token's factor, and applying it rounds them once more. That is not worth
  // a product which takes no longer than some launches.
  constexpr double kLeastTerms = 0x1p34;
  const auto width = static_cast<double>(problem.width);
  if (static_cast<double>(problem.tokens * problem.classes) * width < kLeastTerms) return 0;
  // Times relative to a large product, as measured on an H100. Each chunk reads and writes the
  // sums, and more sums leave room for fewer tokens in a chunk.
  const double late = 2.1 + 260 / width;
  const int64_t row_bytes = problem.width * int64_t{sizeof(float)};
  const int64_t token_bytes = bytes_of_token(problem, 2, tile_strip(true, 0), /*has_terms=*/true);
  // A pass for the other classes costs this much however few they are, for its copy of the input.
  const double second_pass = 0.1 * static_cast<double>(problem.classes);
  int64_t best = 0;
  double best_gain = -second_pass;
  for (int64_t step = kTokenGranule; step < problem.tokens + kTokenGranule; step += kTokenGranule) {
    const int64_t left = room_of(problem) + problem.classes * row_bytes / 2 -
                         std::min(step, problem.tokens) * token_bytes;
    const int64_t fitting = std::min(left, room_of(problem)) / row_bytes;
    const int64_t rows = fitting >= problem.classes ? problem.classes : fitting / 256 * 256;
    if (rows <= 0) break;
    const double traffic = 1000.0 * static_cast<double>(ceil_div(problem.tokens, step)) /
                           static_cast<double>(problem.tokens);
    const double gain = static_cast<double>(rows) * (late - 0.85 - traffic) -
                        (rows < problem.classes ? second_pass : 0);
    if (gain > best_gain) std::tie(best, best_gain) = std::pair(rows, gain);
  }
  return best;
}

Plan plan(const Problem& problem, const Pass& pass, const Limits& limits) {
  using enum Plan::Strategy;
  const auto& tuning = limits.tuning->linear_loss;
  const bool on_tiles =
      tiles_can_run(problem, limits) && !pass.keeps_logits && !forces(tuning.strategy, kRows);
  Plan plan{on_tiles ? kTiles : kRows};
  plan.is_large = on_tiles && limits.has_wgmma && limits.shared_bytes >= gemm::kLargeSharedBytes &&
                  problem.classes >= tuning.large_least_classes;
  plan.strip = on_tiles ? tile_strip(plan.is_large, limits.wave_size) : kRowStrip;

  const int64_t element = size_of(problem.dtype), real = size_of(real_of(problem.dtype));
  const int64_t logit_bytes =
      (pass.has_terms ? element : 0) + (on_tiles || pass.keeps_logits ? 0 : real);
  // The products of the wide types may take 64 MiB each for a workspace and for a partial result.
  const int64_t held =
      (element > 2 ? 128 << 20 : 0) + (pass.keeps_logits ? all_logit_bytes(problem) : 0);
  const int64_t room =
      std::min<int64_t>(room_beside_sums(problem, pass.summed_rows) - held, tuning.chunk_bytes);
  if (pass.has_all_classes) {
    const int64_t token_bytes = bytes_of_token(problem, logit_bytes, plan.strip, pass.has_terms);
    const int64_t most = std::min(room / token_bytes, kMostChunkTokens);
    plan.tokens =
        part_size(problem.tokens, most, most < 2 * kTokenGranule ? kTileRows : kTokenGranule);
    plan.classes = problem.classes;
    if (!pass.keeps_logits) return plan;
    // Terms from kept logits have no factor but their unit, which takes a kernel of its own. BLAS
    // is slow on rows of terms that end within a vector.
    const bool has_unit = problem.dtype == DType::kFloat16;
    plan.rounds_input =
        element > 2 || ((!has_unit || problem.width % 8 == 0) &&
                        should_round(problem, plan.tokens, problem.classes,
                                     !has_unit && problem.classes % 8 == 0, limits));
    plan.rounds_weight = plan.tokens == problem.tokens &&
                         should_round(problem, problem.classes, plan.tokens, true, limits);
    return plan;
  }
  // A sum over this many tokens hides the traffic of its result.
  constexpr int64_t kLongSum = 16384;
  const int64_t token_bytes = (problem.width + kVectorBytes) * element + int64_t{sizeof(Token)};
  const int64_t all_classes = round_up(problem.classes, kPitchGranule) * logit_bytes;
  const int64_t most_tokens =
      std::min({std::max(kLongSum, room / 2 / all_classes), room / 4 / token_bytes,
                room / 2 / (kPitchGranule * logit_bytes), kMostChunkTokens});
  plan.tokens = part_size(problem.tokens, most_tokens, kTileRows);
  const auto classes_with = [&](int64_t sum_bytes) {
    const int64_t most =
        (room - plan.tokens * token_bytes) / (plan.tokens * logit_bytes + sum_bytes);
    return part_size(round_up(problem.classes, kPitchGranule),
                     std::max<int64_t>(most, kPitchGranule), most < 256 ? kPitchGranule : 256);
  };
  plan.rounds_weight = plan.tokens == problem.tokens &&
                       should_round(problem, classes_with(0), plan.tokens, true, limits);
  plan.classes = classes_with(element > 2 || plan.rounds_weight ? 0 : problem.width * real);
  return plan;
}

// With the inverse of a sum's length, all that its terms lose to underflow is less than the least
// float16 number. A sum over classes counts less, since weights are small. The unit is no smaller
// than that, because the rest of a token's unit multiplies its input, which must not overflow. At
// 2^-14, that product is about as large as the token's share of the weight's gradient.
double least_unit(const Problem& problem) {
  if (problem.dtype != DType::kFloat16) return 1;
  const int64_t length = std::max({problem.tokens, problem.classes / 64, int64_t{256}});
  return 1.0 / power_of_two_for(length, 1 << 14);
}

// Longer runs spread a block's prologue over more tiles, but leave more of the card idle in the
// last wave of blocks.
int tiles_per_block(const Chunk& chunk, bool is_large, const Limits& limits) {
  constexpr int kLongestRun = 48;
  const gemm::BlockTile tile = gemm::BlockTile::of(tile_size(is_large), 2);
  const int64_t down = ceil_div(chunk.tokens, tile.rows);
  const int across = ceil_div(chunk.classes, tile.columns);
  const auto steps_with = [&](int run) {
    const int64_t waves =
        ceil_div(down * ceil_div(across, run), limits.compute_units * (is_large ? 1 : 2));
    const int overhead = limits.tuning->linear_loss.block_overhead_steps;
    return waves * (run * (ceil_div(chunk.width, tile.depth) + overhead) + overhead);
  };
  int best = 1;
  for (int run = 2; run <= std::min(across, kLongestRun); ++run)
    best = steps_with(run) < steps_with(best) ? run : best;
  return best;
}

}  // namespace hipgrad::hip::linear_loss
