// A source, with the bounds of what kernels may read around it. Offsets are in bytes.
#pragma once

#include "hip/common/integer.h"
#include "hip/platform/device.h"
#include "hip/reorder/reorder.h"

namespace hipgrad::hip::reorder {

struct Readable {
  const char* data;
  int64_t bytes;

  explicit Readable(const Problem& problem)
      : data(static_cast<const char*>(problem.source)),
        bytes(static_cast<const char*>(problem.readable_end) - data) {}

  HIPGRAD_DEVICE bool holds(int64_t offset) const { return offset >= 0 && offset < bytes; }

  // Whether UnalignedLoads of `present` bytes stay inside, which they may not do at either end.
  HIPGRAD_DEVICE bool allows_load(int64_t offset, int present) const {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    return offset >= static_cast<int64_t>(-begin % kVectorBytes) &&
           UnalignedLoad::end_of_read(begin + offset + round_up(present, 2)) <= begin + bytes;
  }
};

}  // namespace hipgrad::hip::reorder
