// Lays out arrays in a workspace. Plain C++.
#pragma once

#include <utility>

#include "hip/points/points.h"

namespace hipgrad::hip {

// A plan passes no memory, and only reads `end`. The arrays are then null.
struct WorkspaceLayout {
  void* memory;
  int64_t end = 0;

  template <class T>
  void reserve(T*& array, int64_t count, int bytes_each) {
    const int64_t start = std::exchange(end, end + round_up(count * bytes_each, kAlignment));
    void* const place = memory != nullptr ? static_cast<char*>(memory) + start : nullptr;
    array = static_cast<T*>(place);
  }

  template <class T>
  void reserve(T*& array, int64_t count) {
    reserve(array, count, sizeof(T));
  }
};

}  // namespace hipgrad::hip
