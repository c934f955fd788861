#include "hip/common/sum_partials.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip {

int most_wide_splits(int64_t blocks, const Limits& limits) {
  return blocks >= limits.compute_units ? limits.tuning->partial_sums.wide_splits
                                        : limits.tuning->partial_sums.small_wide_splits;
}

}  // namespace hipgrad::hip
