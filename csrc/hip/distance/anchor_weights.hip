// Sums each own point's weights by the anchor of the other point. gram_points.hip multiplies only
// the residuals, and its epilogue needs these sums for the differences between the anchors.
//
// A block takes a strip of own points, over one split of the other points. In each step it writes a
// tile of weights to shared memory, and a mask of the other points for each anchor. A thread then
// adds up one own point's weights for two anchors. The kernel is bound by reading the pair arrays.
#include "hip/common/reduce.h"
#include "hip/distance/close_pairs.h"
#include "hip/distance/pair_walk.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kWeightThreads = 512, kWeightOwns = GramTiling::kStrip, kWeightOthers = 256;
constexpr int kWeightTeams = kWeightThreads / kWeightOwns,
              kTeamAnchors = kMostAnchors / kWeightTeams;

struct WeightTile {
  float weights[kWeightOthers][kWeightOwns + 1];  // The padding avoids bank conflicts.
  float squares[kWeightOthers];                   // of the other points' residuals
  int masks[kMostAnchors][kWeightOthers / 32];
  float rates[kWeightOwns];
  int anchors[kWeightOwns], lacks_close_pairs[kWeightOwns];
};

HIPGRAD_KERNEL(kWeightThreads, 2)
anchor_weights_kernel(Slice<kWeightThreads> slice, GramTiling gram, PointArgs points) {
  const uint32_t item = slice.wait_for_previous_kernel().index;
  constexpr int kStep = GramTiling::step(sizeof(float));
  const GramTiling::Share share = gram.share(item / GramTiling::kStrips * gram.across);
  const int first_own =
      share.first_own + static_cast<int>(item % GramTiling::kStrips) * kWeightOwns;
  const GradientAnchors& anchors = gram.anchors;
  if (first_own >= points.own.count || anchors.count(share.entry) == 1) return;

  auto& tile = shared<WeightTile>();
  const int thread = threadIdx.x, own = thread % kWeightOwns, team = thread / kWeightOwns;
  const auto offsets = points.kept(share.entry);
  const int my_anchor = anchors.of_own(points.own.count, share.entry, first_own + own).anchor;
  if (team == 0) {
    tile.rates[own] = close_rate(points, gram, share.entry, first_own + own);
    tile.anchors[own] = my_anchor;
    tile.lacks_close_pairs[own] = 0;
  }
  if (thread < kMostAnchors * kWeightOthers / 32)
    tile.masks[thread % kMostAnchors][thread / kMostAnchors] = 0;
  const int end = std::min<int64_t>(share.end * kStep, points.other.count);
  Array<float, kTeamAnchors> totals{}, recent{};
  float foreign = 0;
#pragma unroll 1
  for (int first = share.begin * kStep; first < end; first += kWeightOthers) {
    const PointArgs& args = args_in_loop(points);
    block_sync();
    const Membership* others = anchors.other + share.entry * args.other.count + first;
    if (thread < count_below(first, end, kWeightOthers)) {
      const Membership other = others[thread];
      tile.squares[thread] = other.square;
      atomicOr(&tile.masks[other.anchor][thread / 32], static_cast<int>(1U << thread % 32));
    }
    walk_strip<kWeightOwns, kWeightOthers, kWeightThreads>(
        args, offsets, first_own, first, [&](int of_own, int other, PairInputs<float> pair) {
          const float far = far_share(pair.distance, tile.rates[of_own]);
          tile.weights[other][of_own] = scaled_quotient(pair.grad * far, pair.distance);
          if (far < 1 && pair.distance > 0 && others[other].anchor != tile.anchors[of_own])
            atomicOr(&tile.lacks_close_pairs[of_own], 1);
        });
    block_sync();
#pragma unroll
    for (int n = 0; n < kTeamAnchors; ++n) {
      const int anchor = team + n * kWeightTeams;
      float of_squares = 0;
#pragma unroll 1
      for (int word = 0; word < kWeightOthers / 32; ++word) {
        float sum = 0;
#pragma unroll 1
        for (uint32_t bits = tile.masks[anchor][word]; bits != 0; bits &= bits - 1) {
          const int other = 32 * word + first_bit(bits);
          const float weight = tile.weights[other][own];
          sum += weight;
          of_squares += weight * weight * tile.squares[other];
        }
        recent[n] += sum;
      }
      fold(totals[n], recent[n]);
      if (anchor != my_anchor) foreign += of_squares;
      wave_sync();
      if (own < kWeightOthers / 32) tile.masks[anchor][own] = 0;
    }
  }

  AnchorWeights& result = anchors.weights[int64_t{item} * kWeightOwns + own];
#pragma unroll
  for (int n = 0; n < kTeamAnchors; ++n)
    result.sums[team + n * kWeightTeams] = totals[n] + recent[n];
  block_sync();
  tile.weights[team][own] = foreign;
  block_sync();
  if (team > 0) return;
#pragma unroll
  for (int other = 1; other < kWeightTeams; ++other) foreign += tile.weights[other][own];
  result.foreign_squares = foreign;
  result.lacks_close_pairs = tile.lacks_close_pairs[own];
}

}  // namespace

void launch_anchor_weights(const PointProblem& problem, const GramTiling& tiling,
                           const Queue& queue) {
  launch<anchor_weights_kernel>(queue, {tiling.marks.count / tiling.across, kWeightThreads}, tiling,
                                PointArgs::of(problem, {}, queue.limits));
}

}  // namespace hipgrad::hip::distance
