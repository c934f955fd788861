// Further centres for points in tight clusters. Plain C++.
//
// A product of points loses the digits of pairs that are much closer to each other than to their
// centre. If samples show that such pairs are common, some of the samples become "anchors", and the
// points near an anchor are centred on it. What is left of a point is its "residual". Anchor 0 is
// the common centre, which keeps all other points. docs/error-bounds.md has the formulas.
#pragma once

#include "hip/platform/array.h"
#include "hip/points/workspace.h"

namespace hipgrad::hip {

inline constexpr int kMostAnchors = 32;

// What is known of a point, over one split of its features.
struct Membership {
  int anchor;
  float square;  // the residual's squared norm
  // For kBounds. The squared distance of two points with different anchors is at least that of
  // their residuals' parts, plus both points' gaps.
  float gap;
};

// A point's share of what the anchors add to a squared distance, if the other point has a given
// anchor. Both members are 0 for the point's own anchor.
template <class Real>
struct alignas(2 * sizeof(Real)) CrossTerm {
  Real value;
  Real threshold;  // is added to the pair's threshold in the error check
};

// For a pair with two anchors, the points' own thresholds count this many times, and the cross
// terms lower the threshold by this share of themselves.
inline constexpr double kCrossThresholds = 16.0 / 7, kCrossTermShare = 1.0 / 7;

// Each batch entry has anchors of its own, and so has each split of its features. Together those
// are called a "layer". No side may be broadcast.
struct Anchors {
  enum class Use : uint8_t { kDistances, kGradient, kBounds };

  bool is_planned = false;
  Use use = Use::kDistances;
  // Two samples are close if their squared distance is under this share of the sum of their squared
  // norms.
  float closeness = 0;
  int splits = 1;
  // For each layer, the number of anchors. If that is 1, its other arrays are not written.
  int* counts = nullptr;
  void* coordinates = nullptr;      // [entry][anchor][pitch], in the points' type
  void* squares = nullptr;          // [layer][anchor][anchor], their squared distances
  Array<Membership*, 2> members{};  // for each side, [layer][point]
  Array<void*, 2> cross_terms{};    // for kDistances, [layer][anchor][point]

  constexpr int count(int64_t layer) const { return is_planned ? counts[layer] : 1; }
};

}  // namespace hipgrad::hip
