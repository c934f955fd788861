#pragma once

#include <cstddef>

namespace hipgrad::hip {

// std::array without the library's debug assertions, which device code cannot call.
template <class T, size_t kSize>
struct Array {
  T item[kSize];

  constexpr T& operator[](size_t index) { return item[index]; }
  constexpr const T& operator[](size_t index) const { return item[index]; }
};

}  // namespace hipgrad::hip
