// Copies a factor's lines, of any alignment and stride, into a panel.
#pragma once

#include "hip/common/product.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// A factor as lines, which run along the sum if it is `deep`.
template <class T>
struct Source {
  const T* data;
  uintptr_t readable_begin, readable_end;  // the whole accesses of its storage
  int64_t batch_stride, line_stride, step;
  bool deep, packed;
  bool has_lines;    // contiguous ones, within 32-bit offsets of each other in a panel
  bool ragged_ends;  // whether its storage has more than those whole accesses

  Source(const Problem& problem, const Matrix& matrix, int64_t rows)
      : data(static_cast<const T*>(matrix.data)),
        readable_begin(round_up(reinterpret_cast<uintptr_t>(matrix.readable_begin), kAccessBytes)),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end) / kAccessBytes *
                     kAccessBytes),
        batch_stride(matrix.batch_stride),
        line_stride(is_deep(matrix) ? matrix.row_stride : matrix.column_stride),
        step(is_deep(matrix) ? matrix.column_stride : matrix.row_stride),
        deep(is_deep(matrix)),
        packed(is_packed_factor(problem, matrix, rows)),
        has_lines(step == 1 && line_stride <= kLongestLine),
        ragged_ends(!is_aligned(matrix.readable_begin, kAccessBytes) ||
                    !is_aligned(matrix.readable_end, kAccessBytes)) {}

  constexpr int64_t offset(int64_t entry, int64_t row, int64_t column) const {
    return entry * batch_stride + (deep ? row : column) * line_stride +
           (deep ? column : row) * step;
  }
};

// The part of a source that one panel gets. The rest of the panel becomes zeros.
template <class T>
struct Window {
  const T* first;
  int lines, length;
};

template <int kThreads, class P, class T>
HIPGRAD_DEVICE void copy_elements(const P& panel, const Source<T>& source,
                                  const Window<T>& window) {
#pragma unroll 4
  for (uint32_t index = threadIdx.x; index < P::kLines * P::kLength; index += kThreads) {
    const int line = index / P::kLength, along = index % P::kLength;
    const bool present = line < window.lines && along < window.length;
    *panel.at(line, along) =
        present ? window.first[line * source.line_stride + along * source.step] : T{};
  }
}

// Whether the aligned accesses around a window's lines are all within its storage.
template <class T>
HIPGRAD_DEVICE bool can_cut(const Source<T>& source, const Window<T>& window) {
  if (!source.has_lines || !source.ragged_ends) return source.has_lines;
  const T* end = window.first + ((window.lines - 1) * source.line_stride + window.length);
  return reinterpret_cast<uintptr_t>(window.first) >= source.readable_begin &&
         reinterpret_cast<uintptr_t>(end) <= source.readable_end;
}

// For contiguous lines of 16-bit elements that start anywhere: each chunk is cut out of the two
// aligned accesses around it.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void copy_cut(const P& panel, const Source<T>& source, const Window<T>& window) {
  using Chunk = Pack<T, P::kChunk>;
  constexpr int kAcross = P::kLength / P::kChunk, kDown = kThreads / kAcross;
  constexpr int kRounds = P::kLines / kDown;
  static_assert(kDown % P::kChunk == 0, "which aligns all lines of a thread alike");
  const int line = thread_in_loop() / kAcross, along = thread_in_loop() % kAcross * P::kChunk;
  const int present = std::min(window.length - along, +P::kChunk);
  const int lines = present > 0 ? window.lines - line : 0;  // from this thread's first on
  const auto stride = static_cast<int>(source.line_stride);
  const int skew = (address_in(window.first) + line * stride + along) % P::kChunk;

  Array<Array<Chunk, 2>, kRounds> loaded{};
  const T* pair = window.first + (line * stride + along - skew);
#pragma unroll
  for (int round = 0; round < kRounds; ++round, pair += int64_t{stride} * kDown) {
    if (round * kDown >= lines) continue;
    loaded[round][0] = Chunk::load(pair);
    if (skew + present > P::kChunk) loaded[round][1] = Chunk::load(pair + P::kChunk);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    auto words = bit_cast<Array<uint32_t, 8>>(loaded[round]);
#pragma unroll
    for (int w = 0; w < 6; ++w) words[w] = skew & 4 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < 5; ++w) words[w] = skew & 2 ? words[w + 1] : words[w];
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < Chunk::kWords; ++w) {
      const uint32_t mask = low_bytes_mask(2 * present - 4 * w);
      chunk.word[w] = select_bytes(words[w], words[w + 1], skew & 1 ? 0x5432 : 0x3210) & mask;
    }
    chunk.store(panel.below(line, along, round * kDown));
  }
}

// Starts the copy of a window, the fastest way that its source allows.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void stage(const P& panel, const Source<T>& source, const Window<T>& window) {
  if (source.packed) {
    return copy_panel<kThreads>(panel, window.first, source.line_stride, window.lines,
                                window.length);
  }
  if constexpr (sizeof(T) == 2) {
    if (can_cut(source, window)) return copy_cut<kThreads>(panel, source, window);
  }
  copy_elements<kThreads>(panel, source, window);
}

}  // namespace hipgrad::hip::gemm
