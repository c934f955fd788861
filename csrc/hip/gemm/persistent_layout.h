// The layout of shared memory for a block of kPersistent. Plain C++, for 16-bit elements.
#pragma once

#include <algorithm>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

inline constexpr int kLineChunk = kVectorBytes / 2;

// The layout of a staged view of a matrix, as lines (rows or columns) that are `pitch` elements
// apart. If `skewed`, each line has the same misalignment as in global memory, so that it can still
// be copied in aligned vectors. If also `joined`, the lines follow each other without gaps in both
// memories, and are copied as one contiguous range.
struct LineLayout {
  // A line has `chunks` vectors, and one more if it is skewed. `size` is the whole buffer's size in
  // elements.
  int pitch, chunks, size;
  bool skewed, joined;

  // Whether this pitch causes at least three-way bank conflicts among eight consecutive lines.
  static constexpr bool crowds(int pitch) {
    const auto meets = [&](int apart) { return (apart * pitch + 3) % 64 < 7; };
    return meets(1) || meets(2) || meets(3);
  }

  // The layout for `lines` lines of a matrix whose lines have `extent` elements and are `stride`
  // apart. At most `most` elements of each line are staged.
  static constexpr LineLayout of(int lines, int64_t extent, int most, int64_t stride, bool skewed) {
    const int length =
        std::min<int64_t>(skewed ? extent : round_up(extent, kPersistentDepthStep), most);
    const int chunks = ceil_div(length, kLineChunk);
    const bool joined = skewed && length == extent && length == stride && !crowds(length);
    int pitch = joined   ? length
                : skewed ? (chunks + 1) * kLineChunk + stride % kLineChunk
                         : (chunks | 1) * kLineChunk;
    while (crowds(pitch)) pitch += kLineChunk;
    // A wave always reads the full side of its tile, even past the end of the last line, so the
    // buffer ends with spare room.
    const int size = round_up(lines * pitch + kLineChunk + 2 * kPersistentWaveSide, kLineChunk);
    return {pitch, chunks, size, skewed, joined};
  }
};

// Whether a matrix's rows (its columns, if `by_rows` is false) are contiguous, and can be read
// through the aligned vectors that cover them.
inline bool has_lines(const Matrix& matrix, bool by_rows) {
  return (by_rows ? matrix.column_stride : matrix.row_stride) == 1 &&
         is_aligned(matrix.readable_begin, kVectorBytes);
}

// Shared memory holds the epilogue buffer, and then the slots of each operand. With asynchronous
// copies an operand has two slots for double buffering, unless all of a block's tiles share the
// operand. A bias that all tiles share is staged in the epilogue buffer. An operand that is copied
// through registers is a K-major tile with kPanelDepth elements along K.
struct PersistentLayout {
  struct Slots {
    LineLayout lines;
    int first, stride;  // in elements
    bool kept;
  };

  Slots a, b, bias;
  LineLayout epilogue_buffer;
  int bytes;

  PersistentLayout(const Problem& problem, const Schedule& schedule, const Limits& limits) {
    const int rows = schedule.waves_down * schedule.wave_rows;
    const int columns = schedule.waves_across * kPersistentWaveSide;
    const auto view = [&](const Matrix& matrix, Extents extents, bool by_rows, int lines,
                          int length) {
      const bool skewed = has_lines(matrix, by_rows) &&
                          !is_vectorized(matrix, extents, by_rows, kLineChunk, problem.dtype);
      return LineLayout::of(lines, by_rows ? extents.columns : extents.rows, length,
                            by_rows ? matrix.row_stride : matrix.column_stride, skewed);
    };
    const auto operand = [&](const Matrix& matrix, int64_t extent, int side) {
      if (!limits.copies_async)
        return LineLayout{kPanelDepth, kPanelDepth / kLineChunk, side * kPanelDepth};
      const bool k_major = is_k_major(matrix);
      return view(matrix, {problem.batch, extent, problem.k}, k_major,
                  k_major ? side : schedule.depth, k_major ? schedule.depth : side);
    };
    epilogue_buffer =
        LineLayout::of(rows, problem.n, columns, problem.n, problem.n % kLineChunk != 0);
    const Matrix& terms = problem.bias;
    bias = {view(terms, {problem.batch, problem.m, problem.n}, true,
                 terms.row_stride == 0 ? 1 : rows, columns),
            0, 0, true};

    const auto stays = [&](const Matrix& matrix, int64_t stride_down) {
      return schedule.tiles == 1 || (schedule.go_down ? stride_down : matrix.batch_stride) == 0;
    };
    int end = std::max(epilogue_buffer.size, bias.lines.size);
    const auto add = [&](LineLayout lines, bool kept) {
      const bool doubled = limits.copies_async && !kept;
      const Slots slots{lines, end, doubled ? lines.size : 0, kept};
      end += (doubled ? 2 : 1) * lines.size;
      return slots;
    };
    const bool one_step = problem.k <= schedule.depth;
    a = add(operand(problem.a, problem.m, rows),
            stays(problem.a, problem.a.row_stride) && one_step);
    b = add(operand(problem.b, problem.n, columns), stays(problem.b, 0) && one_step);
    if (!stays(terms, terms.row_stride)) bias = add(bias.lines, false);
    bytes = end * size_of(problem.dtype);
  }
};

}  // namespace hipgrad::hip::gemm
