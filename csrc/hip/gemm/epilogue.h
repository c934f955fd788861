// From sums to the result: scales them, adds the bias through its strides, and stores them.
#pragma once

#include "hip/common/pack.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// With several splits, each writes its partial result unrounded, and the first one adds the bias.
template <class T>
struct Epilogue {
  using Real = RealOf<T>;

  const T* bias;
  int64_t bias_batch, bias_row, bias_column;
  Real alpha, beta;
  T* result;
  Real* partials;
  int64_t m, n, split_stride;
  bool packed, bias_packed;  // whether runs of the kernel's width are aligned accesses

  Epilogue(const Problem& problem, const Plan& plan, void* scratch, int width)
      : bias(static_cast<const T*>(problem.bias.data)),
        bias_batch(problem.bias.batch_stride),
        bias_row(problem.bias.row_stride),
        bias_column(problem.bias.column_stride),
        alpha(static_cast<Real>(problem.alpha)),
        beta(static_cast<Real>(problem.beta)),
        result(static_cast<T*>(problem.result)),
        partials(plan.splits > 1 ? static_cast<Real*>(scratch) : nullptr),
        m(problem.m),
        n(problem.n),
        split_stride(problem.batch * m * n),
        packed(n % width == 0),
        bias_packed(is_packed(problem.bias, {problem.batch, m, n}, true, width, problem.dtype)) {}

  // A place in the result.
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
  HIPGRAD_DEVICE Pack<T, kWidth> read(const T* terms) const {
    return kWidth == 1 || bias_packed ? Pack<T, kWidth>::load(terms)
                                      : Pack<T, kWidth>::gather(terms, bias_column);
  }

  template <class Target, int kWidth>
  HIPGRAD_DEVICE void write(Target* target, const Pack<T, kWidth>& terms,
                            typename Pack<T, kWidth>::Values sums) const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] = alpha * sums[e] + beta * terms[e];
    Pack<Target, kWidth>::of(sums).store(target);
  }

  // Writes kWidth neighbours in each of `count` rows that are `hop` apart. `next()` gives their
  // sums.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void write_column(Cursor cursor, int count, int hop, Next next) const {
    constexpr int kBatch = kWidth == 1 ? 8 : kWideUnroll;  // rows whose bias is in flight
    const T* terms = cursor.bias;
    const int64_t target_hop = hop * n, terms_hop = hop * bias_row;
    if (partials != nullptr) {
#pragma unroll 1
      for (int row = 0; row < count; ++row) {
        write(partials + cursor.offset + row * target_hop,
              terms != nullptr ? read<kWidth>(terms + row * terms_hop) : Pack<T, kWidth>{}, next());
      }
      return;
    }

    T* target = result + cursor.offset;
    if (terms == nullptr || bias_row == 0) {
      const auto same = terms != nullptr && count > 0 ? read<kWidth>(terms) : Pack<T, kWidth>{};
#pragma unroll 4
      for (int row = 0; row < count; ++row, target += target_hop) write(target, same, next());
      return;
    }
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      Pack<T, kWidth> batch[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b, terms += terms_hop) {
        if (b < count) batch[b] = read<kWidth>(terms);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b, target += target_hop) {
        if (b < count) write(target, batch[b], next());
      }
    }
  }

  // Adds further accumulators to what write_column() stored, which must not have been rounded.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void add_to_column(Cursor cursor, int count, int hop, Next next) const {
    Real* target = (partials != nullptr ? partials : result) + cursor.offset;
#pragma unroll 4
    for (int row = 0; row < count; ++row, target += hop * n) {
      auto values = Pack<Real, kWidth>::load(target);
      const auto sums = next();
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values.word[e] += alpha * sums[e];
      values.store(target);
    }
  }
};

}  // namespace hipgrad::hip::gemm
