// What the planning code knows about the GPU that a tensor is on.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <optional>
#include <string>

#include "hip/platform/runtime.h"

namespace hipgrad {

// Whether the library has kernels for the device's architecture.
bool has_code_for(c10::Device device);

// Returns the limits of the card that a dry run plans for, or else the limits of `device`. Raises
// if this build has no code for the device.
const hip::Limits& limits_of_card(c10::Device device);
// The same, with the changes of retune(). Plans get these.
hip::Limits limits_for(c10::Device device);

// For tests and measurements: from now on, these fields of every card's tuning have these values.
// Raises for an unknown field or an illegal value. Call it only while no call is under way.
void retune(const std::map<std::string, double>& values);

// For tests: while this is set, every device is reported as this device. Kernels still run on the
// real GPU, so these limits must not exceed the real limits. Set it only while no call is under
// way.
inline std::optional<hip::Device> pretended_device;

}  // namespace hipgrad
