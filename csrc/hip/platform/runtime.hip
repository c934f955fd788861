#include <vector>

#include "hip/platform/device.h"

namespace hipgrad::hip {

Limits limits_of(int device) {
  static const std::vector<Limits> all = [] {
    std::vector<Limits> found(vendor::device_count());
    for (int index = 0; index < std::ssize(found); ++index)
      found[index] = vendor::query_limits(index);
    return found;
  }();
  return all.at(device);
}

}  // namespace hipgrad::hip
