// The epilogue scales the accumulators, adds the bias through its strides, and stores the result.
#pragma once

#include "hip/common/element.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// With split-K, each split writes its partial result unrounded, and the first one adds the bias.
template <class T>
struct Epilogue {
  using Real = RealOf<T>;

  const T* bias;
  int64_t bias_batch, bias_row, bias_column;
  Real alpha, beta;
  T* result;
  Real* partials;
  int64_t m, n, split_stride;
  // Whether the result, and the bias, consist of aligned vectors of the kernel's width.
  bool vectorized, bias_vectorized;

  Epilogue(const Problem& problem, const Plan& plan, void* workspace, int width)
      : bias(static_cast<const T*>(problem.bias.data)),
        bias_batch(problem.bias.batch_stride),
        bias_row(problem.bias.row_stride),
        bias_column(problem.bias.column_stride),
        alpha(static_cast<Real>(problem.alpha)),
        beta(static_cast<Real>(problem.beta)),
        result(static_cast<T*>(problem.result)),
        partials(plan.splits > 1 ? static_cast<Real*>(workspace) : nullptr),
        m(problem.m),
        n(problem.n),
        split_stride(problem.batch * m * n),
        vectorized(n % width == 0),
        bias_vectorized(
            is_vectorized(problem.bias, {problem.batch, m, n}, true, width, problem.dtype)) {}

  // A position in the result.
  struct Cursor {
    const T* bias;  // null if there is none to add
    int64_t offset;
  };

  HIPGRAD_DEVICE Cursor at(int64_t split, int64_t entry, int64_t row, int64_t column) const {
    const T* term = bias + entry * bias_batch + row * bias_row + column * bias_column;
    return {bias != nullptr && split == 0 ? term : nullptr,
            split * split_stride + (entry * m + row) * n + column};
  }

  template <int kWidth>
  HIPGRAD_DEVICE Vector<T, kWidth> read(const T* terms) const {
    return kWidth == 1 || bias_vectorized ? Vector<T, kWidth>::load(terms)
                                          : Vector<T, kWidth>::gather(terms, bias_column);
  }

  template <class Target, int kWidth>
  HIPGRAD_DEVICE void write(Target* target, const Vector<T, kWidth>& terms,
                            typename Vector<T, kWidth>::Values accumulators) const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) accumulators[e] = alpha * accumulators[e] + beta * terms[e];
    Vector<Target, kWidth>::of(accumulators).store(target);
  }

  // Writes a vector in each of `count` rows that are `row_step` apart. `next()` gives their
  // accumulators.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void write_column(Cursor cursor, int count, int row_step, Next next) const {
    // The bias of this many rows is loaded before any is used.
    constexpr int kBatch = kWidth == 1 ? 8 : kWideUnroll;
    const T* terms = cursor.bias;
    const int64_t target_stride = row_step * n, terms_stride = row_step * bias_row;
    if (partials != nullptr) {
#pragma unroll 1
      for (int row = 0; row < count; ++row) {
        write(partials + cursor.offset + row * target_stride,
              terms != nullptr ? read<kWidth>(terms + row * terms_stride) : Vector<T, kWidth>{},
              next());
      }
      return;
    }

    T* target = result + cursor.offset;
    if (terms == nullptr || bias_row == 0) {
      const auto same = terms != nullptr && count > 0 ? read<kWidth>(terms) : Vector<T, kWidth>{};
#pragma unroll 4
      for (int row = 0; row < count; ++row, target += target_stride) write(target, same, next());
      return;
    }
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      Vector<T, kWidth> batch[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b, terms += terms_stride) {
        if (b < count) batch[b] = read<kWidth>(terms);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b, target += target_stride) {
        if (b < count) write(target, batch[b], next());
      }
    }
  }

  // Adds further accumulators to what write_column() stored, which must not have been rounded.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void add_to_column(Cursor cursor, int count, int row_step, Next next) const {
    Real* target = (partials != nullptr ? partials : result) + cursor.offset;
#pragma unroll 4
    for (int row = 0; row < count; ++row, target += row_step * n) {
      auto values = Vector<Real, kWidth>::load(target);
      const auto accumulators = next();
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values.word[e] += alpha * accumulators[e];
      values.store(target);
    }
  }
};

}  // namespace hipgrad::hip::gemm
