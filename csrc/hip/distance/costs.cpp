// The cost model that the distances' and the gradients' plans share.

#include <algorithm>

#include "hip/distance/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::distance {

// Splitting a sum over more blocks occupies idle compute units and reduces wave quantization, but
// costs a second pass over the partial sums. The unit of time is one step of a kernel's main loop,
// which takes about a microsecond.
int64_t steps_per_split(int64_t blocks, int64_t steps, int64_t partial_bytes, const Limits& limits,
                        int join_cost) {
  const auto& tuning = limits.tuning->distance;
  const int64_t most =
      std::min({steps, ceil_div(tuning.plenty_blocks_per_unit * limits.compute_units, blocks),
                kMostPartialBytes / partial_bytes});
  const auto time_of = [&](Split split) {
    const auto per_unit = static_cast<double>(ceil_div(blocks * split.count, limits.compute_units));
    const double time = (per_unit + tuning.exposed_blocks) *
                        (static_cast<double>(split.length) + tuning.block_overhead);
    return split.count == 1
               ? time
               : time + tuning.second_launch +
                     product(split.count, partial_bytes, join_cost) / tuning.partial_bytes_per_step;
  };
  return cheapest_split({steps, 1, most}, time_of).length;
}

bool fits_skinny(const Metric& metric, DType dtype, int64_t points) {
  return !metric.needs_pow() && points <= most_skinny_points(size_of(real_of(dtype)));
}

bool suits_skinny(const Metric& metric, DType dtype, int64_t features, int64_t points,
                  const Limits& limits) {
  const auto& tuning = limits.tuning->distance;
  const bool has_cheap_products = limits.has_matrix_cores && metric.p == 2 && size_of(dtype) == 2 &&
                                  features >= tuning.half_gram_features;
  return fits_skinny(metric, dtype, points) &&
         (!has_cheap_products || points <= tuning.half_skinny_points);
}

double direct_cycles(double instructions, DType dtype, const Limits& limits) {
  return instructions * (dtype == DType::kFloat64 ? 2 : 1) /
         (limits.tuning->distance.instructions_per_cycle * limits.compute_units);
}

}  // namespace hipgrad::hip::distance
