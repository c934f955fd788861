// Integer helpers for host and device code. Plain C++.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace hipgrad::hip {

template <class A, class B>
constexpr std::common_type_t<A, B> ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr std::common_type_t<A, B> round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The least power of two that is at least `count`, or `most` (a power of two) if that is smaller.
constexpr int power_of_two_for(int64_t count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

constexpr int log2_of(int64_t power) { return std::countr_zero(static_cast<uint64_t>(power)); }

// How many of the `most` indices from `first` on are below `end`.
template <class A, class B>
constexpr int count_below(A first, B end, int most) {
  using Index = std::conditional_t<std::is_same_v<A, int> && std::is_same_v<B, int>, int, int64_t>;
  const Index left = static_cast<Index>(end) - static_cast<Index>(first);
  return left >= most ? most : left > 0 ? static_cast<int>(left) : 0;
}

inline bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace hipgrad::hip
