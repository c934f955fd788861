// Which pairs gram_points.hip leaves out of its product, for close_pairs.hip to add from
// differences.
//
// The product's two terms cancel for a pair that is close, compared with the usual distance. The
// kernels hold that threshold as a "rate", which is kCloseOffset divided by it.
#pragma once

#include "hip/distance/gram_plan.h"
#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {

// Weights are scaled up, so that their smallest parts stay normal numbers for any normal gradient
// and any distance up to kGramMostDistance. float64 has enough range to need no such limit.
inline constexpr float kGramWeightScale = 0x1p32F, kGramMostDistance = 0x1p24F;

// With the highest rate, only distances up to 2e-31 are close.
inline constexpr float kCloseOffset = 0x1p24F, kHighestRate = 0x1p126F;

// The share of a pair's weight that the product takes: 0 up to the threshold, and 1 from its next
// float on. Comparisons have half the throughput of this saturating FMA.
HIPGRAD_DEVICE float far_share(float distance, float rate) {
  return fmin(fmax(fma(distance, rate, -kCloseOffset), 0.0F), 1.0F);
}

HIPGRAD_DEVICE float scaled_quotient(float grad, float distance) {
  return grad * fast_inverse(fma(distance, 1 / kGramWeightScale, kSmallest<float>));
}

// Returns the median of nine sampled distances.
HIPGRAD_DEVICE float usual_distance(const PointArgs& args, const Array<int64_t, 4>& offsets) {
  constexpr int kSamples = 9;
  const float* saved = static_cast<const float*>(args.distance) + offsets[PointProblem::kSaved];
  Array<float, kSamples> distances;
#pragma unroll
  for (int n = 0; n < kSamples; ++n) {
    // The two sides' samples are out of step, in case those are the same points.
    const int64_t own = n * (args.own.count - 1) / (kSamples - 1);
    int64_t other = (n + 4) % kSamples * (args.other.count - 1) / (kSamples - 1);
    if (args.side == Side::kBoth && other == own) other = own == 0 ? 1 : 0;
    const bool is_row = args.side == Side::kBoth ? own < other : args.side == Side::kRow;
    distances[n] = saved[args.saved_layout(is_row ? own : other, is_row ? other : own)];
  }
  // Each round of a bubble sort moves the largest of the rest to the end.
#pragma unroll
  for (int end = kSamples - 1; end >= kSamples / 2; --end) {
#pragma unroll
    for (int n = 0; n < end; ++n) {
      const float less = fmin(distances[n], distances[n + 1]);
      distances[n + 1] = fmax(distances[n], distances[n + 1]);
      distances[n] = less;
    }
  }
  return distances[kSamples / 2];
}

// Returns the rate of an own point. Its threshold is a share of the usual distance in its batch
// entry, or in its cluster if it has an anchor. A poor threshold costs only time.
HIPGRAD_DEVICE float close_rate(const PointArgs& args, const GramTiling& tiling, uint32_t entry,
                                int own) {
  if (tiling.close.found.data == nullptr) return kHighestRate;
  const int anchors = tiling.anchors.count(entry);
  float usual = usual_distance(args, args.kept(entry));
  if (anchors > 1) {
    const Membership member = tiling.anchors.of_own(args.own.count, entry, own);
    if (member.anchor > 0) usual = sqrt(2 * member.square);
  }
  const float rate = kCloseOffset * fast_inverse(tiling.close.share * usual);
  return rate > 0 ? fmin(rate, kHighestRate) : kHighestRate;
}

}  // namespace hipgrad::hip::distance
