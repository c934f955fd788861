// An index space that several operands share, each with its own strides. Plain C++.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace hipgrad::hip {

template <size_t kOperands>
struct Dim {
  int64_t size;
  std::array<int64_t, kOperands> stride;  // in elements
};

// Innermost dimension first.
template <size_t kOperands>
using Dims = std::vector<Dim<kOperands>>;

template <size_t kOperands>
int64_t count_of(const Dims<kOperands>& dims) {
  int64_t count = 1;
  for (const auto& dim : dims) count *= dim.size;
  return count;
}

// The strides of `operands` alone, in that order. Any further strides are 0.
template <size_t kCount, size_t kOperands>
Dims<kCount> strides_of(const Dims<kOperands>& dims, std::initializer_list<int> operands) {
  Dims<kCount> chosen(dims.size());
  for (size_t d = 0; d < dims.size(); ++d) {
    chosen[d].size = dims[d].size;
    for (size_t i = 0; i < operands.size(); ++i)
      chosen[d].stride[i] = dims[d].stride[operands.begin()[i]];
  }
  return chosen;
}

// Drops dimensions of size 1, and joins neighbours that every operand steps through as one.
template <size_t kOperands>
Dims<kOperands> merged(Dims<kOperands> dims) {
  const auto continues = [](const Dim<kOperands>& inner, const Dim<kOperands>& outer) {
    return std::ranges::equal(inner.stride, outer.stride,
                              [&](int64_t in, int64_t out) { return in * inner.size == out; });
  };
  size_t rank = 0;
  for (const auto dim : dims) {
    if (dim.size == 1) continue;
    if (rank > 0 && continues(dims[rank - 1], dim)) {
      dims[rank - 1].size *= dim.size;
    } else {
      dims[rank++] = dim;
    }
  }
  dims.resize(rank);
  return dims;
}

// Sorts the dimensions by one operand's strides, and merges them. The result has at least one
// dimension, even for a single element.
template <size_t kOperands>
Dims<kOperands> in_memory_order(Dims<kOperands> dims, size_t operand) {
  std::ranges::sort(dims, {}, [&](const auto& dim) { return dim.stride[operand]; });
  dims = merged(std::move(dims));
  if (dims.empty()) dims.push_back({1, {}});
  return dims;
}

// The offset of an operand's last element.
template <size_t kOperands>
int64_t last_offset(const Dims<kOperands>& dims, size_t operand) {
  int64_t last = 0;
  for (const auto& dim : dims) last += (dim.size - 1) * dim.stride[operand];
  return last;
}

// Whether every index and every offset is at most `limit`.
template <size_t kOperands>
bool fits_32_bits(const Dims<kOperands>& dims, int64_t limit) {
  bool fits = count_of(dims) <= limit;
  for (size_t i = 0; i < kOperands; ++i) fits &= last_offset(dims, i) <= limit;
  return fits;
}

// Whether every stride of `operand` is a multiple of `elements`.
template <size_t kOperands>
bool steps_by(const Dims<kOperands>& dims, size_t operand, int64_t elements) {
  return std::ranges::all_of(dims,
                             [&](const auto& dim) { return dim.stride[operand] % elements == 0; });
}

}  // namespace hipgrad::hip
