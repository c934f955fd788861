// An operand in global memory, as the tile loader reads it.
#pragma once

#include "hip/common/tile_loader.h"
#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

// The operand's lines run along K if it is K-major, and otherwise along M or N.
template <class T>
struct Source {
  const T* data;
  uintptr_t readable_begin, readable_end;  // its storage, from the first aligned address on
  int64_t batch_stride, line_stride, step;
  bool k_major, vectorized;

  Source(const Problem& problem, const Matrix& matrix, int64_t rows)
      : data(static_cast<const T*>(matrix.data)),
        readable_begin(round_up(reinterpret_cast<uintptr_t>(matrix.readable_begin), kVectorBytes)),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end)),
        batch_stride(matrix.batch_stride),
        line_stride(is_k_major(matrix) ? matrix.row_stride : matrix.column_stride),
        step(is_k_major(matrix) ? matrix.column_stride : matrix.row_stride),
        k_major(is_k_major(matrix)),
        vectorized(is_vectorized_operand(problem, matrix, rows)) {}

  constexpr int64_t offset(int64_t entry, int64_t row, int64_t column) const {
    return entry * batch_stride + (k_major ? row : column) * line_stride +
           (k_major ? column : row) * step;
  }

  // The view of `extent` rows by `depth` elements of K from `first` on, for loading into the
  // OperandTile type Target. With kVectorized, the caller guarantees that `vectorized` is true.
  template <class Target, bool kVectorized = false>
  HIPGRAD_DEVICE TileView<T> view(const T* first, int extent, int depth) const {
    const bool along_k = kCopiesAsync ? Target::kKMajor : k_major;
    TileView<T> view{first, line_stride, along_k ? extent : depth, along_k ? depth : extent,
                     along_k != Target::kKMajor};
    if (kVectorized || vectorized) return view;
    const T* end = first + ((view.lines - 1) * line_stride + view.length);
    const bool readable =
        reinterpret_cast<uintptr_t>(first) >= readable_begin &&
        UnalignedLoad::end_of_read(reinterpret_cast<uintptr_t>(end)) <= readable_end;
    view.way = step == 1 && readable ? Way::kUnalignedVectors : Way::kElements;
    view.step = step;
    return view;
  }

  // Like view(), for a Target of either orientation.
  template <class Target>
  HIPGRAD_DEVICE TileView<T> view_of_elements(const T* first, int extent, int depth) const {
    return {first,
            line_stride,
            k_major ? extent : depth,
            k_major ? depth : extent,
            k_major != Target::kKMajor,
            Way::kElements,
            step};
  }
};

}  // namespace hipgrad::hip::gemm
