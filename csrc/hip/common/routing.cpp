#include "hip/common/routing.h"

#include "hip/platform/tuning.h"

namespace hipgrad::hip {

int64_t least_routed_bytes(const Limits& limits) {
  return int64_t{limits.tuning->routes.least_bytes_per_unit} * limits.compute_units;
}

}  // namespace hipgrad::hip
