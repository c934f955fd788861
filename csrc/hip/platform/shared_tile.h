// A matrix in shared memory, laid out for the matrix instructions' reads.
#pragma once

#include "hip/platform/vector.h"

namespace hipgrad::hip {

// A tile has kLines lines of kLength elements. A line is a row or a column, whichever is contiguous
// in global memory.
template <class T, int kLineCount, int kLineLength, bool kMaySwizzle = kSwizzles>
struct SharedTile {
  using Element = T;
  static constexpr int kLines = kLineCount, kLength = kLineLength;
  static constexpr int kChunk = kVectorWidth<T>;
  static constexpr bool kSwizzled = sizeof(T) == 2 && kMaySwizzle;
  static constexpr int kPitch = kSwizzled ? (kLength < 64 ? kLength : 64) : kLength + kChunk;
  static constexpr int kBytes =
      sizeof(T) * (kSwizzled ? kLines * kLength : kLines * kPitch + kLines / 8 * kChunk);

  T* data;

  // Both layouts avoid bank conflicts between the same vector of nearby lines. A swizzled tile is
  // cut into strips of 128 bytes, whose vectors are permuted according to the line. A padded tile
  // has one spare vector after each line, and another after every eight lines.
  static HIPGRAD_DEVICE uint32_t offset(uint32_t line, uint32_t along) {
    if constexpr (kSwizzled) {
      const uint32_t turn = line * kPitch / 64 % (kPitch / kChunk) * kChunk;
      return (along / kPitch * kLines + line) * kPitch + (along % kPitch ^ turn);
    } else {
      return line * kPitch + line / 8 * kChunk + along;
    }
  }

  HIPGRAD_DEVICE T* at(uint32_t line, uint32_t along) const { return data + offset(line, along); }

  // The same as at(line + down, along). The layout repeats every eight lines, which this shows to
  // the compiler: for a constant `down`, most of it is then part of the instruction.
  HIPGRAD_DEVICE T* below(uint32_t line, uint32_t along, uint32_t down) const {
    return at(line + down % 8, along) + down / 8 * (8 * kPitch + (kSwizzled ? 0 : kChunk));
  }
};

// An operand of a product: kExtent rows of A or columns of B, by kDepth elements along K.
template <class T, int kExtent, int kDepth, bool kIsKMajor>
struct OperandTile : SharedTile<T, kIsKMajor ? kExtent : kDepth, kIsKMajor ? kDepth : kExtent> {
  static constexpr bool kKMajor = kIsKMajor;  // whether its lines run along K

  HIPGRAD_DEVICE T* cell(uint32_t index, uint32_t k) const {
    return kKMajor ? this->at(index, k) : this->at(k, index);
  }

  // Elements (index, k), ..., (index, k + kCount - 1).
  template <int kCount>
  HIPGRAD_DEVICE Vector<T, kCount> along_k(uint32_t index, uint32_t k) const {
    if constexpr (kKMajor) {
      return Vector<T, kCount>::load(cell(index, k));
    } else {
      static_assert(!OperandTile::kSwizzled);
      return Vector<T, kCount>::gather(cell(index, k), OperandTile::kPitch);
    }
  }
};

// A 16-bit operand whose pitch is known only at run time. If `aligned`, its lines start at aligned
// vectors and hold zeros from K index `depth` on. Otherwise, whatever they hold from there on is
// masked.
template <class T>
struct PitchedOperand {
  const T* data;
  int pitch, depth;
  bool k_major, aligned;

  HIPGRAD_DEVICE const T* cell(int index, int k) const {
    return data + (k_major ? index * pitch + k : k * pitch + index);
  }
  HIPGRAD_DEVICE void advance(int k) {
    data = cell(0, k);
    depth -= k;
  }

  template <int kCount>
  HIPGRAD_DEVICE Vector<T, kCount> along_k(int index, int k) const {
    const T* first = cell(index, k);
    if (k_major && aligned) return Vector<T, kCount>::load(first);
    const int stride = k_major ? 1 : pitch;
    Vector<T, kCount> vector;
#pragma unroll
    for (int e = 0; e < kCount; e += 2) {
      vector.word[e / 2] =
          join_halves(first[e * stride].bits, first[(e + 1) * stride].bits, depth - k - e);
    }
    return vector;
  }
};

}  // namespace hipgrad::hip
