#pragma once

namespace hipgrad::routing {

// Sends ATen's own operators to our kernels, or stops doing so. The caller holds a lock.
void set_enabled(bool enabled);

}  // namespace hipgrad::routing
