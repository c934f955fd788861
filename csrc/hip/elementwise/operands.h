// Reads and writes operands whose type and layout are known only at run time. Each choice is a
// uniform branch around a batch of vectors, so one kernel serves every mix of them.
#pragma once

#include "hip/common/constants.h"
#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/elementwise/operations.h"
#include "hip/elementwise/strategies.h"

namespace hipgrad::hip::elementwise {

template <>
HIPGRAD_DEVICE float quotient(const float& a, const float& b) {
  return fast_divide(a, b);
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

// How the elements of one vector lie in a source.
struct Reader {
  enum class Mode : uint8_t { kUniform, kVector, kRepeat, kGather };

  Source source;
  Number number;
  Mode mode;
  int64_t stride;

  static Reader of(const Problem& problem, size_t operand) {
    const int width = problem.width();
    const Source& source = problem.sources[operand];
    const Dims<5>& dims = problem.dims;
    const int64_t stride = dims[0].stride[operand];
    const auto aligned = [&](const Dim<5>& dim) { return dim.stride[operand] % width == 0; };
    Mode mode = stride == 0 ? Mode::kRepeat : Mode::kGather;
    if (stride == 1 && std::all_of(dims.begin() + 1, dims.end(), aligned) &&
        is_aligned(source.data, int64_t{width} * source.element_bytes())) {
      mode = Mode::kVector;
    }
    return {source, source.number, is_uniform(problem, operand) ? Mode::kUniform : mode, stride};
  }

  // The one value of a uniform source. It may be wider than T, so it is never rounded to T.
  template <class Real>
  HIPGRAD_DEVICE Real uniform() const {
    auto value = number.as<Real>();
    if (mode != Mode::kUniform || source.data == nullptr) return value;
    if (source.bytes) return *static_cast<const uint8_t*>(source.data);
    with_any(source.dtype, [&]<class S>(Tag<S>) {
      value = static_cast<Real>(widen(*static_cast<const S*>(source.data)));
    });
    return value;
  }

  // Calls `f` with the source's element type, which T holds exactly.
  template <class T, class F>
  HIPGRAD_DEVICE void with_type(F f) const {
    source.bytes ? f(Tag<uint8_t>{}) : with_narrower<T>(source.dtype, f);
  }
};

// A thread's kCount vectors of one source.
template <class T, int kWidth, int kCount>
class Held {
 public:
  using Real = RealOf<T>;

  HIPGRAD_DEVICE explicit Held(const Reader& reader)
      : is_uniform_(reader.mode == Reader::Mode::kUniform), uniform_(reader.uniform<Real>()) {}

  // Vector `k` starts at element offset(k).
  template <class Offset>
  HIPGRAD_DEVICE void load(const Reader& reader, Offset offset) {
    if (is_uniform_) return;
    reader.with_type<T>([&]<class S>(Tag<S>) {
      const auto* data = static_cast<const S*>(reader.source.data);
      using Loaded = Vector<S, kWidth>;
      Loaded loaded[kCount];
      if (kWidth == 1 || reader.mode == Reader::Mode::kVector) {
#pragma unroll
        for (int k = 0; k < kCount; ++k) loaded[k] = Loaded::load(data + offset(k));
      } else if (std::is_same_v<S, T> && reader.mode == Reader::Mode::kRepeat) {
#pragma unroll
        for (int k = 0; k < kCount; ++k) loaded[k] = Loaded::gather(data + offset(k), 0);
      } else {
#pragma unroll
        for (int k = 0; k < kCount; ++k)
          loaded[k] = Loaded::gather(data + offset(k), reader.stride);
      }
#pragma unroll
      for (int k = 0; k < kCount; ++k) vectors_[k] = converted<T>(loaded[k]);
    });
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
    Vector<S, kWidth>::of(narrower).store(static_cast<S*>(target.data) + offset);
  });
}

// The result if not kBackward, and else the gradient of one side.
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

template <class Op>
inline constexpr bool kReadsOperands =
    Op::kReads[0].left || Op::kReads[0].right || Op::kReads[1].left || Op::kReads[1].right;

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
