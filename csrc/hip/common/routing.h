// What the plans of all families say to enable(). Plain C++.
#pragma once

#include "hip/platform/runtime.h"

namespace hipgrad::hip {

// A call that moves fewer bytes is bound by its launch, and gains nothing from a faster kernel.
int64_t least_routed_bytes(const Limits& limits);

}  // namespace hipgrad::hip
