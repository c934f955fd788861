// Gathers what tiles.hip needs of each point, so that its pipeline only has to copy. A block takes
// one tile of points. The kernel is bound by latency.
#include "hip/common/indexer.h"
#include "hip/kernel_sums/evaluate.h"
#include "hip/kernel_sums/tile_lanes.h"

namespace hipgrad::hip::kernel_sums {
namespace {

struct TermsOfSide {
  Side side;
  bool is_column, has_normalizers;
  uint32_t tiles;        // of a batch entry
  int64_t entry_points;  // from one entry's norms to the next
  const PointNorm<float>* norms;
  TileTerms* terms;
};

// Adapts a point's threshold for a squared distance to the kernel function. A sharp one magnifies
// the error, so its threshold is higher. A broad one that is smooth needs only an absolute bound,
// unless the squared distance is a factor, as in the lengthscale's gradient.
HIPGRAD_DEVICE float threshold_for(float least, const Evaluator<float>& evaluate, bool stretches) {
  constexpr float kSharpFactor = 16;
  bool is_smooth = false;
  with_profile(evaluate.profile, [&]<class Profile>(Profile) { is_smooth = Profile::kSmooth; });
  const float half_square = evaluate.lengthscale * evaluate.lengthscale / 2;
  const float slack = is_smooth && !stretches ? fmin(half_square / kSharpFactor, kMostSquare) : 0;
  return fmax(least - slack, kSharpFactor * least - half_square);
}

HIPGRAD_KERNEL(kTileColumns, 8)
point_terms_kernel(Slice<kTileColumns> slice, uint32_t own_blocks, Evaluator<float> evaluate,
                   bool stretches, Array<TermsOfSide, 2> sides) {
  const uint32_t block = slice.wait_for_previous_kernel().index;
  const TermsOfSide& of = sides[block < own_blocks ? 0 : 1];
  const uint32_t tile = block < own_blocks ? block : block - own_blocks;
  const Side& side = of.side;
  const int64_t entry = tile / of.tiles, first = int64_t{tile % of.tiles} * kTileColumns;
  const PointNorm<float>* norms = of.norms + entry * of.entry_points;
  const auto point_at = [&](int column) { return std::min(first + column, side.count - 1); };
  const int column = threadIdx.x;
  const int64_t point = point_at(column);
  const PointNorm<float> norm = norms[point];
  float level = 0, value = 1;
  if (side.level.data != nullptr && of.is_column) {
    level = read<float>(side.level, entry, point, 0) * kLog4e<float>;
  } else if (side.values.data != nullptr) {
    value = read<float>(side.values, entry, point, 0);
  }
  if (of.has_normalizers) {
    const float sum = read<float>(side.level, entry, point, 1);
    level = read<float>(side.level, entry, point, 0);
    value = sum == 0 ? 0 : fast_divide(value, sum);
  }
  const auto threshold = [&, own = evaluate.for_entry(entry)](float least) {
    return threshold_for(least, own, stretches);
  };
  const float terms[] = {norm.high, norm.low, norm.scale, threshold(norm.least), level, value};
#pragma unroll
  for (int term = 0; term < TileTerms::kTerms; ++term)
    of.terms[tile].of[term][place_of(column)] = first + column < side.count ? terms[term] : 0;
  const float of_two = fmax(norm.least, norms[point_at(column ^ kMinWave)].least);
  const float largest = reduce_lanes<kMinWave>(of_two, Max{});
  if (column == 0) of.terms[tile].largest_least = threshold(largest);
}

}  // namespace

void launch_point_terms(const Problem& problem, const TileWorkspace& stored, const Queue& queue) {
  const auto of_side = [&](const Side& side, const TileWorkspace::Stored& at) {
    return TermsOfSide{side,
                       at.is_column,
                       !at.is_column && side.level.data != nullptr && problem.pass != Pass::kOnline,
                       at.entry_tiles,
                       at.entry_points,
                       static_cast<const PointNorm<float>*>(at.norms),
                       at.terms};
  };
  const Array<TermsOfSide, 2> sides{of_side(problem.own, stored.own),
                                    of_side(problem.other, stored.other)};
  const auto blocks = [&](int which) { return problem.entries * sides[which].tiles; };
  launch<point_terms_kernel>(queue, {blocks(0) + blocks(1), kTileColumns},
                             static_cast<uint32_t>(blocks(0)), Evaluator<float>(problem.kernel),
                             problem.pass == Pass::kStretch, sides);
}

}  // namespace hipgrad::hip::kernel_sums
