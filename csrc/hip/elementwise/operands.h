// Reads and writes operands whose type and layout are known only at run time. Each choice of type
// or layout is a uniform branch around a batch of vectors, so one kernel serves every combination.
#pragma once

#include "hip/common/constants.h"
#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/elementwise/operations.h"
#include "hip/elementwise/strategies.h"

namespace hipgrad::hip::elementwise {

// The scale keeps the inverse a normal number. All but two multiplications depend on the divisor
// alone, so the compiler computes them once for all quotients that share it.
template <>
HIPGRAD_DEVICE float quotient(const float& a, const float& b) {
  const float scale = fabs(b) > 0x1p126F ? 0.25F : fabs(b) < kSmallest<float> ? 0x1p24F : 1;
  return a * scale * fast_inverse(b * scale);
}

// Calls `f` with the element type of `dtype`, which is T or narrower.
template <class T, class F>
HIPGRAD_DEVICE void with_narrower(DType dtype, F f) {
  if constexpr (sizeof(T) == 2) {
    f(Tag<T>{});
  } else if constexpr (sizeof(T) == 4) {
    with_stored<float>(dtype, f);
  } else {
    with_any(dtype, f);
  }
}

// Describes how to load one vector of a source. The source has a single value (kUniform), or the
// vector's elements are contiguous and aligned (kVector), are one broadcast element (kRepeat), or
// must be loaded one by one (kGather).
struct Reader {
  enum class Mode : uint8_t { kUniform, kVector, kRepeat, kGather };

  Source source;
  Number number;
  Mode mode;
  int64_t stride;

  static Reader of(const Problem& problem, size_t operand) {
    return of(problem, operand, problem.width());
  }

  static Reader of(const Problem& problem, size_t operand, int width) {
    const Source& source = problem.sources[operand];
    const int64_t stride = problem.dims[0].stride[operand];
    const Mode mode = has_vectors(problem, operand, width) ? Mode::kVector
                      : stride == 0                        ? Mode::kRepeat
                                                           : Mode::kGather;
    return {source, source.number, is_uniform(problem, operand) ? Mode::kUniform : mode, stride};
  }

  template <class S>
  HIPGRAD_DEVICE RealOf<S> value_of(S element) const {
    if constexpr (sizeof(S) == 1) return fmin(widen(element), source.largest_byte);
    return widen(element);
  }

  // The one value of a uniform source. It may be wider than T, so it is never rounded to T.
  template <class Real>
  HIPGRAD_DEVICE Real uniform() const {
    auto value = number.as<Real>();
    if (mode != Mode::kUniform || source.data == nullptr) return value;
    if (source.largest_byte != 0) return value_of(*static_cast<const uint8_t*>(source.data));
    with_any(source.dtype, [&]<class S>(Tag<S>) {
      value = static_cast<Real>(widen(*static_cast<const S*>(source.data)));
    });
    return value;
  }

  // Calls `f` with the source's element type. T represents every value of that type exactly.
  template <class T, class F>
  HIPGRAD_DEVICE void with_type(F f) const {
    source.largest_byte != 0 ? f(Tag<uint8_t>{}) : with_narrower<T>(source.dtype, f);
  }
};

// A thread's kCount vectors of one source.
template <class T, int kWidth, int kCount>
class Held {
 public:
  using Real = RealOf<T>;

  HIPGRAD_DEVICE explicit Held(const Reader& reader)
      : is_uniform_(reader.mode == Reader::Mode::kUniform), uniform_(reader.uniform<Real>()) {}

  // Vector `k` starts at element offset(k), which must be safe to read even if wanted(k) is false.
  template <class Offset, class Wanted>
  HIPGRAD_DEVICE void load(const Reader& reader, Offset offset, Wanted wanted) {
    if (is_uniform_) return;
    reader.with_type<T>([&]<class S>(Tag<S>) {
      const auto* data = static_cast<const S*>(reader.source.data);
      using Loaded = Vector<S, kWidth>;
      if (kWidth == 1 || reader.mode == Reader::Mode::kVector) {
        fill(reader, [&](int k) { return wanted(k) ? Loaded::load(data + offset(k)) : Loaded{}; });
      } else if (std::is_same_v<S, T> && reader.mode == Reader::Mode::kRepeat) {
        fill(reader, [&](int k) { return Loaded::gather(data + offset(k), 0); });
      } else {
        fill(reader, [&](int k) { return Loaded::gather(data + offset(k), reader.stride); });
      }
    });
  }

  template <class Offset>
  HIPGRAD_DEVICE void load(const Reader& reader, Offset offset) {
    load(reader, offset, [](int) { return true; });
  }

  // Takes vector `k` from `read(k)`. All loads are issued before the first conversion, so that they
  // are in flight together.
  template <class Read>
  HIPGRAD_DEVICE void fill(const Reader& reader, Read read) {
    decltype(read(0)) loaded[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) loaded[k] = read(k);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if constexpr (sizeof(loaded[k]) == kWidth) {
        typename Vector<T, kWidth>::Values values;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) values[e] = reader.value_of(loaded[k].word[e]);
        vectors_[k] = Vector<T, kWidth>::of(values);
      } else {
        vectors_[k] = converted<T>(loaded[k]);
      }
    }
  }

  // In a loop, this keeps the compiler from holding what it derives from the vectors in registers.
  HIPGRAD_DEVICE void hide() {
#pragma unroll
    for (auto& vector : vectors_) {
      auto words = bit_cast<Array<int, sizeof(vector) / 4>>(vector);
#pragma unroll
      for (int& word : words.item) word = opaque(word);
      vector = bit_cast<Vector<T, kWidth>>(words);
    }
  }

  HIPGRAD_DEVICE Real operator()(int k, int e) const {
    return is_uniform_ ? uniform_ : vectors_[k][e];
  }

 private:
  Vector<T, kWidth> vectors_[kCount] = {};
  bool is_uniform_;
  Real uniform_;
};

// Writes to an aligned offset in a target whose type is T or narrower.
template <class T, size_t kWidth>
HIPGRAD_DEVICE void write(const Target& target, int64_t offset,
                          const Array<RealOf<T>, kWidth>& values) {
  with_narrower<T>(target.dtype, [&]<class S>(Tag<S>) {
    typename Vector<S, kWidth>::Values narrower;
#pragma unroll
    for (size_t e = 0; e < kWidth; ++e) narrower[e] = static_cast<RealOf<S>>(values[e]);
    Vector<S, kWidth>::of(narrower).store_global(static_cast<S*>(target.data) + offset);
  });
}

// The result in the forward, or the gradient term of `side` in the backward.
template <class Op, bool kBackward, class Real>
HIPGRAD_DEVICE Real evaluate(int side, Real grad, Real a, Real b, Real alpha) {
  return !kBackward  ? Op::value(a, b, alpha)
         : side == 0 ? Op::left(grad, a, b, alpha)
                     : Op::right(grad, a, b, alpha);
}

// The gradient of side kSide, from the operand of that side and the other one.
template <class Op, int kSide, class Real>
HIPGRAD_DEVICE Real gradient(Real grad, Real own, Real other, Real alpha) {
  return kSide == 0 ? Op::left(grad, own, other, alpha) : Op::right(grad, other, own, alpha);
}

// The order of the operands in kSum and kTwoSums. The "own" side is the one whose gradient the main
// loop accumulates, and kIncoming is the gradient of the result.
enum Role : uint8_t { kOwn, kOther, kIncoming, kOtherTarget, kOwnTarget };

struct SumArgs {
  int side;
  Number alpha;
  Reader own, other, grad;
  Sink own_sink, other_sink;

  static SumArgs of(const Problem& problem, int side, int width, const Sinks& sinks) {
    return {side,
            problem.alpha,
            Reader::of(problem, side, width),
            Reader::of(problem, 1 - side, width),
            Reader::of(problem, kGrad, width),
            sinks[side],
            sinks[1 - side]};
  }
};

inline Limits always_narrow(Limits limits) {
  limits.max_index32 = kMostSumIndex;
  return limits;
}

// Whether a kernel ever reads this source.
template <class Op, bool kBackward>
constexpr bool reads(int source) {
  return source == kGrad ? kBackward : !kBackward || kReadsOperands<Op>;
}

template <class F>
void with_kernel_types(const Problem& problem, F&& f) {
  with_operation(problem.operation, [&](auto op) {
    with_element(problem.dtype, [&](auto element) { f(op, element); });
  });
}

}  // namespace hipgrad::hip::elementwise
