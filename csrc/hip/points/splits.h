// Splits a sum over pairs or features across blocks, as in split-K. Plain C++.
#pragma once

#include <cmath>
#include <cstdint>

#include "hip/common/integer.h"

namespace hipgrad::hip {

// The limit on partial results is half of the 64 MiB of workspace that docs/accuracy.md allows. The
// second derivative needs the other half.
inline constexpr int64_t kMostPartialBytes = int64_t{32} << 20;

// A product of sizes for a cost model, which may be too large for an integer.
template <class... Factors>
double product(Factors... factors) {
  return (static_cast<double>(factors) * ...);
}

struct Split {
  int64_t count, length;  // how many splits there are, and how many terms each of them has
  double cost = INFINITY;
};

// The splits to consider for a sum of `terms` terms. `fewest` is tried even if it exceeds `most`.
struct SplitRange {
  int64_t terms, fewest, most;
  int64_t granule = 1;  // A split's length is a multiple of this.
};

// Returns the split with the least `cost_of(split)`, or the one with the fewest splits among equal
// costs. Wave quantization makes a cost jagged, so the search tries every small count, and larger
// counts in steps of 3%. An infinite cost rules a split out, and is returned if nothing is left.
template <class Cost>
Split cheapest_split(SplitRange range, const Cost& cost_of) {
  Split best{1, range.terms};
  for (int64_t wanted = range.fewest; wanted == range.fewest || wanted <= range.most;
       wanted += 1 + wanted / 32) {
    const int64_t length = round_up(ceil_div(range.terms, wanted), range.granule);
    Split split{ceil_div(range.terms, length), length};
    split.cost = cost_of(split);
    if (split.cost < best.cost) best = split;
  }
  return best;
}

}  // namespace hipgrad::hip
