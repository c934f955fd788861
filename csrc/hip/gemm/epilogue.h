// The epilogue scales the accumulators, adds the bias through its strides, and stores the result.
#pragma once

#include "hip/common/element.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// With split-K, each split writes its partial result unrounded, and the first split adds the bias.
template <class T>
struct Epilogue {
  using Real = RealOf<T>;

  const T* bias;
  int64_t bias_batch, bias_row, bias_column;
  Real alpha, beta;
  void* output;  // the result, or the partial results with split-K
  bool is_split;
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
        output(plan.splits > 1 ? workspace : problem.result),
        is_split(plan.splits > 1),
        m(problem.m),
        n(problem.n),
        split_stride(problem.batch * m * n),
        vectorized(n % width == 0),
        bias_vectorized(vectorized && is_vectorized(problem.bias, {problem.batch, m, n}, true,
                                                    width, problem.dtype)) {}

  HIPGRAD_DEVICE T* result() const { return static_cast<T*>(output); }
  HIPGRAD_DEVICE Real* partials() const { return static_cast<Real*>(output); }

  // A position in the result.
  struct Cursor {
    const T* bias;
    bool adds_bias;
    int64_t offset;
  };

  HIPGRAD_DEVICE Cursor at(int64_t split, int64_t entry, int64_t row, int64_t column) const {
    return {bias + entry * bias_batch + row * bias_row + column * bias_column,
            bias != nullptr && split == 0, split * split_stride + (entry * m + row) * n + column};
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
    if constexpr (std::is_same_v<Target, float> && kWidth == kVectorWidth<float>) {
      Vector<float, kWidth>::of(accumulators).store_global(target);
    } else {
      Vector<Target, kWidth>::of(accumulators).store(target);
    }
  }

  // Writes a vector in each of `count` rows that are `row_step` apart. `next()` gives their
  // accumulators.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void write_column(Cursor cursor, int count, int row_step, Next next) const {
    const int64_t target_stride = row_step * n;
    if (!is_split && (!cursor.adds_bias || bias_row == 0)) {
      auto same = cursor.adds_bias && count > 0 ? read<kWidth>(cursor.bias) : Vector<T, kWidth>{};
      await_load(same);
      T* target = result() + cursor.offset;
#pragma unroll 4
      for (int row = 0; row < count; ++row, target += target_stride) write(target, same, next());
      return;
    }
    constexpr int kBatch = kBatchOf<kWidth>;
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      Array<Vector<T, kWidth>, kBatch> terms{};
      if (cursor.adds_bias) {
        const auto read_all = [&](auto read_one) {
          terms = read_rows<kBatch>(cursor.bias, row_step * bias_row, count, read_one);
        };
        if (kWidth == 1 || bias_vectorized) {
          read_all([](const T* at) { return Vector<T, kWidth>::load(at); });
        } else if (bias_column == 0) {
          read_all([](const T* at) { return Vector<T, kWidth>::gather(at, 0); });
        } else {
          read_all([&](const T* at) { return Vector<T, kWidth>::gather(at, bias_column); });
        }
        cursor.bias += kBatch * row_step * bias_row;
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b, cursor.offset += target_stride) {
        if (b >= count) continue;
        const auto accumulators = next();
        is_split ? write(partials() + cursor.offset, terms[b], accumulators)
                 : write(result() + cursor.offset, terms[b], accumulators);
      }
    }
  }

  // Adds further accumulators to what write_column() stored, which must not have been rounded.
  template <int kWidth, class Next>
  HIPGRAD_DEVICE void add_to_column(Cursor cursor, int count, int row_step, Next next) const {
    // The batch is small, because the tile's other accumulators still occupy registers.
    constexpr int kBatch = 2;
    Real* target = partials() + cursor.offset;
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      auto sums = read_rows<kBatch>(target, row_step * n, count,
                                    [](const Real* at) { return Vector<Real, kWidth>::load(at); });
#pragma unroll
      for (int b = 0; b < kBatch; ++b, target += row_step * n) {
        if (b >= count) continue;
        const auto accumulators = next();
#pragma unroll
        for (int e = 0; e < kWidth; ++e) sums[b].word[e] += alpha * accumulators[e];
        sums[b].store(target);
      }
    }
  }

 private:
  // The bias of this many rows is loaded before any is used.
  template <int kWidth>
  static constexpr int kBatchOf = kWidth == 1 ? 8 : std::max(kWideUnroll, 2);

  // Past `count` rows, the last row is read again, so that no branch separates the loads.
  template <int kBatch, class S, class Read>
  static HIPGRAD_DEVICE auto read_rows(const S* first, int64_t stride, int count, Read read_one) {
    Array<decltype(read_one(first)), kBatch> rows;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      rows[b] = read_one(first);
      if (b + 1 < count) first += stride;
    }
#pragma unroll
    for (auto& row : rows.item) await_load(row);
    return rows;
  }
};

}  // namespace hipgrad::hip::gemm
