// Maps a linear index to each operand's offset, without hardware division.
#pragma once

#include <bit>
#include <stdexcept>
#include <string>

#include "hip/common/dims.h"
#include "hip/platform/array.h"
#include "hip/platform/device.h"

namespace hipgrad::hip {

// Division by a constant as a multiplication and a shift (Granlund and Montgomery), in 32 bits when
// the launch's indices allow it.
class Divider {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divider() = default;

  // The numerators must be below `count`.
  Divider(int64_t divisor, int64_t count, const Limits& limits)
      : divisor_(divisor),
        shift_(static_cast<int>(std::bit_width(static_cast<uint64_t>(divisor - 1)))),
        wide_(std::max(count, divisor) > limits.max_index32) {
    const auto excess = static_cast<unsigned __int128>((uint64_t{1} << shift_) - divisor);
    magic_ = static_cast<uint64_t>((excess << (wide_ ? 64 : 32)) / divisor) + 1;
  }

  // A divider for indices within a block or a grid, which always have 32 bits.
  static Divider small(int64_t divisor) { return {divisor, 0, Limits{}}; }

  constexpr int64_t divisor() const { return divisor_; }

  HIPGRAD_DEVICE Result operator()(int64_t numerator) const {
    if (wide_) {
      const auto n = static_cast<uint64_t>(numerator);
      const auto quotient = static_cast<int64_t>((__umul64hi(n, magic_) + n) >> shift_);
      return {quotient, numerator - quotient * divisor_};
    }
    const auto result = narrow(static_cast<uint32_t>(numerator));
    return {result[0], result[1]};
  }

  // The 32-bit form. It needs a count within the limit for 32-bit indices.
  HIPGRAD_DEVICE Array<uint32_t, 2> narrow(uint32_t numerator) const {
    const uint32_t quotient =
        (__umulhi(numerator, static_cast<uint32_t>(magic_)) + numerator) >> shift_;
    return {quotient, numerator - quotient * static_cast<uint32_t>(divisor_)};
  }

 private:
  int64_t divisor_ = 1;
  uint64_t magic_ = 1;
  int shift_ = 0;
  bool wide_ = false;
};

// Division of numbers within a tile. The numerator times the divisor must be below 2^31.
struct SmallDivider {
  int divisor;
  uint32_t magic;

  explicit SmallDivider(int by) : divisor(by), magic(UINT32_MAX / (2 * by) + 1) {}

  HIPGRAD_DEVICE int operator()(int numerator) const { return __umulhi(2 * numerator, magic); }
};

// Removes the least significant digit from a number, and returns it.
HIPGRAD_DEVICE int take_digit(int& number, const SmallDivider& base) {
  const int rest = base(number), digit = number - rest * base.divisor;
  number = rest;
  return digit;
}

// The address of element `position` of an array whose stride is in bytes. With 32 bits for both, it
// takes one instruction.
template <class T>
HIPGRAD_DEVICE T* element_at(T* first, uint32_t stride, uint32_t position) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t{stride} * position);
}

// Splits a block's index into mixed-radix digits, starting with the least significant digit.
struct Digits {
  uint32_t rest;

  HIPGRAD_DEVICE uint32_t take(uint32_t base) {
    const uint32_t digit = rest % base;
    rest /= base;
    return digit;
  }
};

// The most dimensions that may remain after merging. PyTorch's own GPU kernels have the same limit.
inline constexpr int kMaxRank = 25;

inline void check_rank(size_t rank, size_t most = kMaxRank) {
  if (rank <= most) return;
  throw std::runtime_error("hipgrad: too many dimensions to index: more than " +
                           std::to_string(most) + " are left after merging");
}

template <size_t kOperands, int kRank = kMaxRank>
class Indexer {
 public:
  using Offsets = Array<int64_t, kOperands>;

  Indexer() = default;

  // The space must not be empty.
  Indexer(const Dims<kOperands>& dims, const Limits& limits)
      : inner_rank_(std::max(static_cast<int>(dims.size()) - 1, 0)),
        narrow_(fits_32_bits(dims, limits.max_index32)) {
    check_rank(dims.size(), kRank);
    const int64_t count = count_of(dims);
    for (int d = 0; d < std::ssize(dims); ++d) {
      if (d < inner_rank_) inner_[d].size = Divider(dims[d].size, count, limits);
      std::ranges::copy(dims[d].stride, (d < inner_rank_ ? inner_[d].stride : outer_stride_).item);
    }
  }

  HIPGRAD_DEVICE Offsets operator()(int64_t index) const {
    if (!narrow_) return walk(index);
    const auto narrow = walk(static_cast<uint32_t>(index));
    Offsets offsets;
#pragma unroll
    for (size_t operand = 0; operand < kOperands; ++operand) offsets[operand] = narrow[operand];
    return offsets;
  }

  // The same in a third of the code, for a space that is rarely indexed or has few dimensions.
  HIPGRAD_DEVICE Offsets in_less_code(int64_t index) const { return walk(index); }

  // The index may be uint32_t only if the space fits_32_bits().
  template <class Index>
  HIPGRAD_DEVICE Array<Index, kOperands> walk(Index index) const {
    Array<Index, kOperands> offsets{};
    const auto advance = [&](const Offsets& stride, Index steps) {
#pragma unroll
      for (size_t operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += steps * static_cast<Index>(stride[operand]);
      }
    };
    const auto take = [&](const Inner& dim) {
      if constexpr (sizeof(Index) == 4) {
        const auto result = dim.size.narrow(index);
        advance(dim.stride, result[1]);
        index = result[0];
      } else {
        const Divider::Result result = dim.size(index);
        advance(dim.stride, result.remainder);
        index = result.quotient;
      }
    };
    // Most spaces have few dimensions, and their constants then need no indexed loads.
    constexpr int kUnrolled = sizeof(Index) == 4 ? 2 : 0;
    if (kUnrolled > 0 && inner_rank_ > 0) take(inner_[0]);
    if (kUnrolled > 1 && inner_rank_ > 1) take(inner_[1]);
#pragma unroll 1
    for (int d = kUnrolled; d < inner_rank_; ++d) take(inner_[d]);
    advance(outer_stride_, index);
    return offsets;
  }

  HIPGRAD_DEVICE int64_t outer_stride(size_t operand) const { return outer_stride_[operand]; }

 private:
  struct Inner {
    Divider size;
    Offsets stride{};
  };

  int inner_rank_ = 0;
  bool narrow_ = true;
  Offsets outer_stride_{};
  Inner inner_[kRank - 1];
};

}  // namespace hipgrad::hip
