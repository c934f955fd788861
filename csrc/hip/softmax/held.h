// The types in which a thread holds its part of a row in registers.
#pragma once

#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {

// The counterpart of Vector for a boolean mask. It packs four elements into a register.
template <int kSize>
struct alignas(kSize) Flags {
  std::conditional_t<kSize == 2, uint16_t, uint32_t> word[ceil_div(kSize, 4)];

  static HIPGRAD_DEVICE Flags load(const uint8_t* source) {
    return *reinterpret_cast<const Flags*>(source);
  }

  static HIPGRAD_DEVICE Flags gather(const uint8_t* source, int64_t stride) {
    Flags flags{};
#pragma unroll
    for (int e = 0; e < kSize; ++e) flags.word[e / 4] |= uint32_t{source[e * stride]} << e % 4 * 8;
    return flags;
  }

  HIPGRAD_DEVICE bool operator[](int e) const { return (word[e / 4] & 0xffU << e % 4 * 8) != 0; }
};

template <class T, int kSize>
using VectorOf = std::conditional_t<std::is_same_v<T, uint8_t>, Flags<kSize>, Vector<T, kSize>>;

// One vector of each input.
template <class Op>
struct Loaded {
  Vector<typename Op::Input, Op::kWidth> input;
  VectorOf<typename Op::Other, Op::kWidth> other;

  template <int kOperand>
  HIPGRAD_DEVICE auto& of() {
    if constexpr (kOperand == kInput) {
      return input;
    } else {
      return other;
    }
  }

  HIPGRAD_DEVICE typename Op::Item item(const Op& op, int e, Place place) const {
    return op.item(input[e], Op::kInputs == 2 ? other[e] : 0, place);
  }
};

// One lane's items of a row that fits in the registers of one wave. summarize() keeps the
// exponentials in `terms`, so that result() need not compute them again.
template <class Op, int kCount>
struct HeldRow {
  using Real = typename Op::Real;

  typename Op::Item items[kCount];
  Real terms[kCount];

  HIPGRAD_DEVICE typename Op::Summary summarize(const Op& op, int lanes) {
    const auto each = [&](auto take) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if constexpr (std::is_void_v<decltype(take(0, items[k]))>) {
          take(0, items[k]);
        } else {
          terms[k] = take(0, items[k]);
        }
      }
    };
    const auto across = [&](auto x, auto combine) { return reduce_lanes(x, lanes, combine); };
    return op.template summarize<1>(each, across)[0];
  }

  // The result for item `k`. summarize() must have been called first.
  HIPGRAD_DEVICE Real result(const Op& op, typename Op::Factors factors, int k) const {
    if constexpr (Op::kScalesTerms) {
      return terms[k] * factors.scale;
    } else {
      return op.apply(factors, items[k]);
    }
  }
};

}  // namespace hipgrad::hip::softmax
