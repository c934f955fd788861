// Where a block of kTileRuns keeps things in shared memory. Plain C++, for 16-bit elements.
#pragma once

#include <algorithm>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

inline constexpr int kLineChunk = kAccessBytes / 2;

// A window of a matrix, as lines that are `pitch` elements apart. If `skewed`, each line is as far
// from an aligned address as it is in global memory, so that it still moves in whole accesses. If
// also `joined`, the lines follow each other in both memories, and move as one.
struct LineLayout {
  int pitch, chunks, size;  // chunks of a line, besides one more if skewed; elements in all
  bool skewed, joined;

  // Whether three or more of eight neighbouring lines would meet in a bank.
  static constexpr bool crowds(int pitch) {
    const auto meets = [&](int apart) { return (apart * pitch + 3) % 64 < 7; };
    return meets(1) || meets(2) || meets(3);
  }

  // Lines of `extent` elements, of which a window has up to `most`.
  static constexpr LineLayout of(int lines, int64_t extent, int most, int64_t stride, bool skewed) {
    const int length = std::min<int64_t>(skewed ? extent : round_up(extent, kRunDepthStep), most);
    const int chunks = ceil_div(length, kLineChunk);
    const bool joined = skewed && length == extent && length == stride && !crowds(length);
    int pitch = joined   ? length
                : skewed ? (chunks + 1) * kLineChunk + stride % kLineChunk
                         : (chunks | 1) * kLineChunk;
    while (crowds(pitch)) pitch += kLineChunk;
    // A wave reads its whole side, also where the last line is shorter.
    const int size = round_up(lines * pitch + kLineChunk + 2 * kRunWaveSide, kLineChunk);
    return {pitch, chunks, size, skewed, joined};
  }
};

// Whether a matrix's rows, or else its columns, can be read in the aligned accesses around them.
inline bool has_lines(const Matrix& matrix, bool by_rows) {
  return (by_rows ? matrix.column_stride : matrix.row_stride) == 1 &&
         is_aligned(matrix.readable_begin, kAccessBytes);
}

// The tray that a tile of the result leaves through, and then two slots for each operand. One that
// stays the same for a whole run has a single slot, which for the bias is the tray.
struct RunLayout {
  struct Slots {
    LineLayout lines;
    int first, hop;  // in elements
  };

  Slots a, b, bias;
  LineLayout tray;
  int bytes;

  RunLayout(const Problem& problem, const Runs& runs) {
    const int rows = runs.waves_down * runs.wave_rows;
    const int columns = runs.waves_across * kRunWaveSide;
    const auto window = [&](const Matrix& matrix, Extents extents, bool by_rows, int lines,
                            int length) {
      const bool skewed = has_lines(matrix, by_rows) &&
                          !is_packed(matrix, extents, by_rows, kLineChunk, problem.dtype);
      return LineLayout::of(lines, by_rows ? extents.columns : extents.rows, length,
                            by_rows ? matrix.row_stride : matrix.column_stride, skewed);
    };
    const auto factor = [&](const Matrix& matrix, int64_t extent, int side) {
      const bool deep = is_deep(matrix);
      return window(matrix, {problem.batch, extent, problem.k}, deep, deep ? side : runs.depth,
                    deep ? runs.depth : side);
    };
    tray = LineLayout::of(rows, problem.n, columns, problem.n, problem.n % kLineChunk != 0);
    const Matrix& terms = problem.bias;
    bias = {window(terms, {problem.batch, problem.m, problem.n}, true,
                   terms.row_stride == 0 ? 1 : rows, columns),
            0, 0};

    const auto stays = [&](const Matrix& matrix, int64_t stride_down) {
      return runs.tiles == 1 || (runs.go_down ? stride_down : matrix.batch_stride) == 0;
    };
    int end = std::max(tray.size, bias.lines.size);
    const auto add = [&](LineLayout lines, bool kept) {
      const Slots slots{lines, end, kept ? 0 : lines.size};
      end += (kept ? 1 : 2) * lines.size;
      return slots;
    };
    const bool one_step = problem.k <= runs.depth;
    a = add(factor(problem.a, problem.m, rows), stays(problem.a, problem.a.row_stride) && one_step);
    b = add(factor(problem.b, problem.n, columns), stays(problem.b, 0) && one_step);
    if (!stays(terms, terms.row_stride)) bias = add(bias.lines, false);
    bytes = end * size_of(problem.dtype);
  }
};

}  // namespace hipgrad::hip::gemm
