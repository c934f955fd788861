// Copies an operand's lines, of any alignment and stride, into a tile.
#pragma once

#include "hip/common/product.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// An operand in global memory, as lines that run along K if it is K-major.
template <class T>
struct Source {
  const T* data;
  uintptr_t readable_begin, readable_end;  // the bounds of the aligned vectors in its storage
  int64_t batch_stride, line_stride, step;
  bool k_major, vectorized;
  // Whether its lines are contiguous, and those of one tile are within 32-bit offsets of each
  // other.
  bool has_lines;
  // Whether its storage starts or ends in the middle of a vector.
  bool ragged_ends;

  Source(const Problem& problem, const Matrix& matrix, int64_t rows)
      : data(static_cast<const T*>(matrix.data)),
        readable_begin(round_up(reinterpret_cast<uintptr_t>(matrix.readable_begin), kVectorBytes)),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end) / kVectorBytes *
                     kVectorBytes),
        batch_stride(matrix.batch_stride),
        line_stride(is_k_major(matrix) ? matrix.row_stride : matrix.column_stride),
        step(is_k_major(matrix) ? matrix.column_stride : matrix.row_stride),
        k_major(is_k_major(matrix)),
        vectorized(is_vectorized_operand(problem, matrix, rows)),
        has_lines(step == 1 && line_stride <= kLongestLine),
        ragged_ends(!is_aligned(matrix.readable_begin, kVectorBytes) ||
                    !is_aligned(matrix.readable_end, kVectorBytes)) {}

  constexpr int64_t offset(int64_t entry, int64_t row, int64_t column) const {
    return entry * batch_stride + (k_major ? row : column) * line_stride +
           (k_major ? column : row) * step;
  }
};

// The part of a source that one tile gets. The rest of the tile becomes zeros.
template <class T>
struct Window {
  const T* first;
  int lines, length;
};

template <int kThreads, class P, class T>
HIPGRAD_DEVICE void copy_elements(const P& shared_tile, const Source<T>& source,
                                  const Window<T>& window) {
#pragma unroll 4
  for (uint32_t index = threadIdx.x; index < P::kLines * P::kLength; index += kThreads) {
    const int line = index / P::kLength, along = index % P::kLength;
    const bool present = line < window.lines && along < window.length;
    *shared_tile.at(line, along) =
        present ? window.first[line * source.line_stride + along * source.step] : T{};
  }
}

// Whether the aligned vectors around a window's lines are all within its storage.
template <class T>
HIPGRAD_DEVICE bool can_cut(const Source<T>& source, const Window<T>& window) {
  if (!source.has_lines || !source.ragged_ends) return source.has_lines;
  const T* end = window.first + ((window.lines - 1) * source.line_stride + window.length);
  return reinterpret_cast<uintptr_t>(window.first) >= source.readable_begin &&
         reinterpret_cast<uintptr_t>(end) <= source.readable_end;
}

// Copies contiguous lines of 16-bit elements that have any alignment. Each vector is shifted out of
// the two aligned vectors around it.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void copy_cut(const P& shared_tile, const Source<T>& source,
                             const Window<T>& window) {
  using Chunk = Vector<T, P::kChunk>;
  constexpr int kAcross = P::kLength / P::kChunk, kDown = kThreads / kAcross;
  constexpr int kRounds = P::kLines / kDown;
  static_assert(kDown % P::kChunk == 0, "which aligns all lines of a thread alike");
  const int line = thread_in_loop() / kAcross, along = thread_in_loop() % kAcross * P::kChunk;
  const int present = std::min(window.length - along, +P::kChunk);
  const int lines = present > 0 ? window.lines - line : 0;  // counted from this thread's first line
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
    chunk.store(shared_tile.below(line, along, round * kDown));
  }
}

// Starts the copy of a window, the fastest way that its source allows.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void stage(const P& shared_tile, const Source<T>& source, const Window<T>& window) {
  if (source.vectorized) {
    return copy_tile<kThreads>(shared_tile, window.first, source.line_stride, window.lines,
                               window.length);
  }
  if constexpr (sizeof(T) == 2) {
    if (can_cut(source, window)) return copy_cut<kThreads>(shared_tile, source, window);
  }
  copy_elements<kThreads>(shared_tile, source, window);
}

}  // namespace hipgrad::hip::gemm
