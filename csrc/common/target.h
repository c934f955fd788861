// What differs between build targets. module.cpp defines it.
#pragma once

#include <c10/core/DispatchKey.h>

namespace hipgrad {

// The backend whose tensors run the kernels: the GPU, or the CPU under the emulator.
c10::DispatchKey kernel_key();

}  // namespace hipgrad
