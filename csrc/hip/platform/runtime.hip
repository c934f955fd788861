// Queries each GPU's properties once, and caches them.
#include <future>
#include <mutex>
#include <vector>

#include "hip/platform/device.h"

namespace hipgrad::hip {
namespace {

// This kernel is never launched. It is compiled for the same architectures as all other kernels, so
// the driver can be asked which of the build's code runs on a card.
__global__ void probe_kernel() {}

}  // namespace

// A device is queried only on its first use, because the query may create a context on it. The
// query runs on another thread, so that the caller's current device does not change.
const Device& device_at(int index, std::string_view built) {
  struct Slot {
    std::once_flag asked;
    Device device;
  };
  static std::vector<Slot> slots(vendor::device_count());
  Slot& slot = slots.at(index);
  std::call_once(slot.asked, [&] {
    slot.device =
        std::async(std::launch::async, vendor::query_device, index, built, probe_kernel).get();
  });
  return slot.device;
}

}  // namespace hipgrad::hip
