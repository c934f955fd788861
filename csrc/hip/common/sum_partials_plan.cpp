#include "hip/common/sum_partials.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip {

int most_wide_splits(int64_t blocks, const Limits& limits) {
  return blocks >= limits.compute_units ? limits.tuning->wide_sum_splits
                                        : limits.tuning->small_wide_sum_splits;
}

}  // namespace hipgrad::hip
