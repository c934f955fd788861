// A matrix in shared memory, laid out for the matrix instructions' reads.
#pragma once

#include "hip/platform/vector.h"

namespace hipgrad::hip {

// Whether tiles must be sized so that several blocks fit in 64 KiB. That holds for the cards that
// have no asynchronous copies.
inline constexpr bool kSharedMemoryIsScarce = !kCopiesAsync;

// A tile has kLines lines of kLength elements. A line is a row or a column of the matrix, whichever
// is stored contiguously.
template <class T, int kLineCount, int kLineLength>
struct SharedTile {
  using Element = T;
  static constexpr int kLines = kLineCount, kLength = kLineLength;
  static constexpr int kChunk = kVectorWidth<T>;
  static constexpr bool kSwizzled = sizeof(T) == 2;
  static constexpr int kPitch = kSwizzled ? (kLength < 64 ? kLength : 64) : kLength + kChunk;
  static constexpr int kBytes =
      sizeof(T) * (kSwizzled ? kLines * kLength : kLines * kPitch + kLines / 8 * kChunk);

  T* data;

  // 16-bit tiles are swizzled and wider types are padded. Both layouts avoid bank conflicts when
  // lanes read the same position of nearby lines. A swizzled tile is cut into strips that are 128
  // bytes wide, and the vectors within a strip are permuted by an XOR with the line's number. A
  // padded tile has one spare vector after each line, and another after every eight lines.
  static HIPGRAD_DEVICE uint32_t offset(uint32_t line, uint32_t along) {
    if constexpr (kSwizzled) {
      // A transposing copy through registers writes lines that are eight apart at the same time, so
      // such lines need different swizzle patterns too.
      const uint32_t pattern = line * kPitch / 64 ^ (kCopiesAsync ? 0 : line / 8 * 2);
      const uint32_t turn = pattern % (kPitch / kChunk) * kChunk;
      return (along / kPitch * kLines + line) * kPitch + (along % kPitch ^ turn);
    } else {
      return line * kPitch + line / 8 * kChunk + along;
    }
  }

  HIPGRAD_DEVICE T* at(uint32_t line, uint32_t along) const { return data + offset(line, along); }

  // Equals at(line + down, along), but is written so that the compiler sees that the layout repeats
  // every few lines. For a constant `down`, most of the offset then becomes an immediate.
  HIPGRAD_DEVICE T* below(uint32_t line, uint32_t along, uint32_t down) const {
    constexpr uint32_t kPeriod = kCopiesAsync ? 8 : 32;
    return at(line + down % kPeriod, along) + offset(down - down % kPeriod, 0);
  }

  // How many elements of a line a loader must write if the first `length` have data. The rest of
  // them are zeros.
  static constexpr int filled(int /*length*/) { return kLength; }
};

// An operand of a product: kExtent rows of A or columns of B, by kDepth elements along K. An
// asynchronous copy keeps the orientation that the operand has in global memory. A copy through
// registers makes the operand K-major, so that a lane reads its fragment as one vector.
template <class T, int kExtent, int kTileDepth, bool kSourceIsKMajor,
          bool kIsKMajor = kSourceIsKMajor || !kCopiesAsync>
struct OperandTile
    : SharedTile<T, kIsKMajor ? kExtent : kTileDepth, kIsKMajor ? kTileDepth : kExtent> {
  static constexpr int kDepth = kTileDepth;
  static constexpr bool kKMajor = kIsKMajor;  // whether its lines run along K
  // The same memory, read with its rows or columns as K.
  using Transposed = OperandTile<T, kDepth, kExtent, !kKMajor, !kKMajor>;

  HIPGRAD_DEVICE T* cell(uint32_t index, uint32_t k) const {
    return kKMajor ? this->at(index, k) : this->at(k, index);
  }

  // Elements (index, k), ..., (index, k + kCount - 1).
  template <int kCount>
  HIPGRAD_DEVICE Vector<T, kCount> along_k(uint32_t index, uint32_t k) const {
    static_assert(kKMajor);
    return Vector<T, kCount>::load(cell(index, k));
  }
};

}  // namespace hipgrad::hip
