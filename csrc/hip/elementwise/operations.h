// The binary operations. Plain C++: the same formulas run on numbers in the kernels, and on tensors
// in the CPU entry and in second derivatives.
//
// An operation gives its value and the gradients of its left and right operands, and says which
// operands each gradient reads, so that no other is saved.
#pragma once

#include <array>
#include <string_view>
#include <tuple>

#include "hip/platform/runtime.h"

namespace hipgrad::hip::elementwise {

// The kernels specialize this for float with a faster division, which is accurate to 2 ulp.
template <class V>
HIPGRAD_DEVICE V quotient(const V& a, const V& b) {
  return a / b;
}

struct Reads {
  bool left, right;
};

struct Add {
  static constexpr std::string_view kName = "add";
  static constexpr std::array<Reads, 2> kReads = {{{false, false}, {false, false}}};

  template <class V, class S>
  static HIPGRAD_DEVICE V value(const V& a, const V& b, S alpha) {
    return a + alpha * b;
  }
  template <class V, class S>
  static HIPGRAD_DEVICE V left(const V& grad, const V& /*a*/, const V& /*b*/, S /*alpha*/) {
    return grad;
  }
  template <class V, class S>
  static HIPGRAD_DEVICE V right(const V& grad, const V& /*a*/, const V& /*b*/, S alpha) {
    return alpha * grad;
  }
};

struct Mul {
  static constexpr std::string_view kName = "mul";
  static constexpr std::array<Reads, 2> kReads = {{{false, true}, {true, false}}};

  template <class V, class S>
  static HIPGRAD_DEVICE V value(const V& a, const V& b, S /*alpha*/) {
    return a * b;
  }
  template <class V, class S>
  static HIPGRAD_DEVICE V left(const V& grad, const V& /*a*/, const V& b, S /*alpha*/) {
    return grad * b;
  }
  template <class V, class S>
  static HIPGRAD_DEVICE V right(const V& grad, const V& a, const V& /*b*/, S /*alpha*/) {
    return grad * a;
  }
};

struct Div {
  static constexpr std::string_view kName = "div";
  static constexpr std::array<Reads, 2> kReads = {{{false, true}, {true, true}}};

  template <class V, class S>
  static HIPGRAD_DEVICE V value(const V& a, const V& b, S /*alpha*/) {
    return a / b;
  }
  template <class V, class S>
  static HIPGRAD_DEVICE V left(const V& grad, const V& /*a*/, const V& b, S /*alpha*/) {
    return quotient(grad, b);
  }
  // This divides twice, because b * b could overflow or underflow where the gradient does not.
  template <class V, class S>
  static HIPGRAD_DEVICE V right(const V& grad, const V& a, const V& b, S /*alpha*/) {
    return -grad * quotient(quotient(a, b), b);
  }
};

template <class Op>
inline constexpr bool kReadsOperands =
    Op::kReads[0].left || Op::kReads[0].right || Op::kReads[1].left || Op::kReads[1].right;

using Operations = std::tuple<Add, Mul, Div>;

// Calls `f` with the operation of that name, and returns whether there is one.
template <class F>
bool with_operation(std::string_view name, F&& f) {
  return std::apply([&](auto... op) { return ((op.kName == name && (f(op), true)) || ...); },
                    Operations{});
}

}  // namespace hipgrad::hip::elementwise
