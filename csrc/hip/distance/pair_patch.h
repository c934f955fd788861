// A small rectangle (a "patch") of a pair array, which one thread has in its registers.
#pragma once

#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// The patch's rows are kDown apart in the array, and its columns are kAcross apart.
template <int kRows, int kColumns, int kDown = 1, int kAcross = 1>
struct PairPatch {
  // The `gap` of an array that is not condensed.
  static constexpr int kNoDiagonal = 1 << 30;

  static constexpr uint32_t kAll = UINT32_MAX >> (32 - kRows * kColumns);

  // Returns a row-major mask with a bit for each pair that exists. From the patch's corner on, the
  // array has `rows` rows and `columns` columns. `gap` is the corner's column minus its row.
  static HIPGRAD_DEVICE uint32_t present(int rows, int columns, int gap) {
    constexpr int kLastRow = (kRows - 1) * kDown, kLastColumn = (kColumns - 1) * kAcross;
    if (kLastRow < std::min(rows, gap) && kLastColumn < columns) return kAll;
    uint32_t mask = 0;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int end = c * kAcross < columns ? std::min(rows, gap + c * kAcross) : 0;
      const int count = std::min(std::max(end + kDown - 1, 0) / kDown, +kRows);
      // This mask has the first bit of each row set.
      constexpr uint32_t kFirstColumn = kAll / ((1U << kColumns) - 1);
      using Bits = std::conditional_t<kAll == UINT32_MAX, uint64_t, uint32_t>;
      mask |= (kFirstColumn & static_cast<uint32_t>((Bits{1} << count * kColumns) - 1)) << c;
    }
    return mask;
  }

  // Calls `read(row, column, address, is_present)` for each pair. `walk` steps by kDown rows.
  template <class T, class Offset, class Read>
  static HIPGRAD_DEVICE void for_each(const T* first, ColumnWalk<Offset> walk, Offset column_stride,
                                      uint32_t mask, Read read) {
    const auto* corner = reinterpret_cast<const char*>(first);
    // With addresses computed in bytes, the compiler sees which of them differ by constants.
    const auto read_all = [&](auto bytes, uint32_t bits) {
#pragma unroll
      for (int r = 0; r < kRows; ++r, walk.advance()) {
        const char* next = corner + int64_t{sizeof(T)} * walk.offset;
#pragma unroll
        for (int c = 0; c < kColumns; ++c, next += bytes)
          read(r, c, reinterpret_cast<const T*>(next), (bits >> (r * kColumns + c) & 1) != 0);
      }
    };
    constexpr int kBytes = kAcross * sizeof(T);
    if (mask == kAll && column_stride == 1) {
      read_all(std::integral_constant<int, kBytes>{}, kAll);
    } else {
      read_all(int64_t{kBytes} * column_stride, mask);
    }
  }
};

}  // namespace hipgrad::hip::distance
