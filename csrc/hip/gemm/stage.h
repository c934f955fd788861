// Copies a matrix's lines, of any alignment and stride, into a panel.
#pragma once

#include "hip/common/product.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// A matrix as lines, which are its rows if it is `deep`: a factor's then run along the sum.
template <class T>
struct Source {
  const T* data;
  uintptr_t readable_begin, readable_end;  // the whole accesses of its storage
  int64_t batch_stride, line_stride, step;
  bool deep, packed;
  bool has_lines;    // contiguous ones, within 32-bit offsets of each other in a panel
  bool ragged_ends;  // whether its storage has more than those whole accesses

  Source(const Matrix& matrix, Extents extents, bool by_rows, DType dtype)
      : data(static_cast<const T*>(matrix.data)),
        readable_begin(round_up(reinterpret_cast<uintptr_t>(matrix.readable_begin), kAccessBytes)),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end) / kAccessBytes *
                     kAccessBytes),
        batch_stride(matrix.batch_stride),
        line_stride(by_rows ? matrix.row_stride : matrix.column_stride),
        step(by_rows ? matrix.column_stride : matrix.row_stride),
        deep(by_rows),
        packed(is_packed(matrix, extents, by_rows, kPerAccess<T>, dtype)),
        has_lines(step == 1 && line_stride <= kLongestLine),
        ragged_ends(!is_aligned(matrix.readable_begin, kAccessBytes) ||
                    !is_aligned(matrix.readable_end, kAccessBytes)) {}

  Source(const Problem& problem, const Matrix& factor, int64_t rows)
      : Source(factor, {problem.batch, rows, problem.k}, is_deep(factor), problem.dtype) {}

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

// A copy of 16-bit elements that waits in registers between start() and finish(). Contiguous lines
// may start anywhere: each chunk is cut out of the two aligned accesses around it. Whole tiles past
// the last line are left as they are, as no product reads them for a result that is stored.
template <int kThreads, class P, class T = typename P::Element>
class Transfer {
 public:
  HIPGRAD_DEVICE void start(const Source<T>& source, const Window<T>& window) {
    window_ = window;
    wide_ = source.has_lines;
    const auto stride = static_cast<int>(source.line_stride);
    if (wide_ && source.ragged_ends) {
      const T* end = window.first + ((window.lines - 1) * stride + window.length);
      wide_ = reinterpret_cast<uintptr_t>(window.first) >= source.readable_begin &&
              reinterpret_cast<uintptr_t>(end) <= source.readable_end;
    }
    if (!wide_) return;
    const int offset = line() * stride + along();
    skew_ = (address_in(window.first) + offset) % P::kChunk;
    const T* chunk = window.first + (offset - skew_);
    const int lines = own_lines();
    const bool straddles = skew_ + present() > P::kChunk;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const T* pair = chunk + int64_t{stride} * (round * kDown);
      if (round * kDown < lines) loaded_[round][0] = Chunk::load(pair);
      if (round * kDown < lines && straddles) loaded_[round][1] = Chunk::load(pair + P::kChunk);
    }
  }

  HIPGRAD_DEVICE void finish(const Source<T>& source, const P& panel) const {
    if (!wide_) return copy_elements<kThreads>(panel, source, window_);
    if (source.packed && window_.length % P::kChunk == 0) {
      return store(panel, [](const auto& loaded) { return loaded[0]; });
    }
    Chunk mask;
#pragma unroll
    for (int w = 0; w < Chunk::kWords; ++w) {
      mask.word[w] = uint64_t{~0U} >> std::clamp(32 * (w + 1) - 16 * present(), 0, 32);
    }
    store(panel, [&](const auto& loaded) {
      auto words = bit_cast<Array<uint32_t, 8>>(loaded);
#pragma unroll
      for (int w = 0; w < 6; ++w) words[w] = skew_ & 4 ? words[w + 2] : words[w];
#pragma unroll
      for (int w = 0; w < 5; ++w) words[w] = skew_ & 2 ? words[w + 1] : words[w];
      Chunk chunk;
#pragma unroll
      for (int w = 0; w < Chunk::kWords; ++w) {
        chunk.word[w] =
            select_bytes(words[w], words[w + 1], skew_ & 1 ? 0x5432 : 0x3210) & mask.word[w];
      }
      return chunk;
    });
  }

 private:
  using Chunk = Pack<T, P::kChunk>;
  static constexpr int kAcross = P::kLength / P::kChunk, kDown = kThreads / kAcross;
  static constexpr int kRounds = P::kLines / kDown;
  static_assert(kDown % kTileSide == 0, "which also aligns all lines of a thread alike");

  static HIPGRAD_DEVICE int line() { return thread_in_loop() / kAcross; }
  static HIPGRAD_DEVICE int along() { return thread_in_loop() % kAcross * P::kChunk; }
  HIPGRAD_DEVICE int present() const { return std::min(window_.length - along(), +P::kChunk); }

  // From this thread's first line on, or none if it is past their end.
  HIPGRAD_DEVICE int own_lines() const { return present() > 0 ? window_.lines - line() : 0; }

  template <class Cut>
  HIPGRAD_DEVICE void store(const P& panel, Cut cut) const {
    const int lines = own_lines();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round * kDown >= window_.lines) break;
      Chunk chunk = cut(loaded_[round]);
      const uint32_t exists = (round * kDown - lines) >> 31;  // a mask costs less than a branch
#pragma unroll
      for (uint32_t& word : chunk.word) word &= exists;
      chunk.store(panel.below(line(), along(), round * kDown));
    }
  }

  Window<T> window_{};
  bool wide_ = false;
  int skew_ = 0;
  Array<Array<Chunk, 2>, kRounds> loaded_{};
};

// Starts the copy of a window, the fastest way that its source allows.
template <int kThreads, class P, class T>
HIPGRAD_DEVICE void stage(const P& panel, const Source<T>& source, const Window<T>& window) {
  if (source.packed) {
    copy_panel<kThreads>(panel, window.first, source.line_stride, window.lines, window.length);
  } else if constexpr (sizeof(T) == 2) {
    Transfer<kThreads, P> transfer;
    transfer.start(source, window);
    transfer.finish(source, panel);
  } else {
    copy_elements<kThreads>(panel, source, window);
  }
}

}  // namespace hipgrad::hip::gemm
