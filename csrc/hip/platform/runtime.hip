#include <limits>
#include <vector>

#include "hip/platform/device.h"

namespace hipgrad::hip {

Limits limits_of(int device) {
  static const std::vector<Limits> all = [] {
    std::vector<Limits> found(vendor::device_count());
    for (size_t index = 0; index < found.size(); ++index) {
      found[index] = vendor::query_limits(static_cast<int>(index));
      found[index].max_index32 = std::numeric_limits<int32_t>::max();
    }
    return found;
  }();
  return all.at(device);
}

}  // namespace hipgrad::hip
