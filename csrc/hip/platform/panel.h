// A matrix in shared memory, laid out for the matrix instructions' reads.
#pragma once

#include "hip/common/pack.h"

namespace hipgrad::hip {

// kLines lines of kLength elements. A line runs the way that the matrix does in global memory.
template <class T, int kLineCount, int kLineLength, bool kMaySwizzle = kSwizzles>
struct Panel {
  using Element = T;
  static constexpr int kLines = kLineCount, kLength = kLineLength;
  static constexpr int kChunk = kPerAccess<T>;
  static constexpr bool kSwizzled = sizeof(T) == 2 && kMaySwizzle;
  static constexpr int kPitch = kSwizzled ? (kLength < 64 ? kLength : 64) : kLength + kChunk;
  static constexpr int kBytes =
      sizeof(T) * (kSwizzled ? kLines * kLength : kLines * kPitch + kLines / 8 * kChunk);

  T* data;

  // Both layouts put the same chunk of nearby lines in different banks. A swizzled one is cut into
  // strips of 128 bytes, whose chunks are permuted by the line. The other is padded, by a chunk a
  // line and another every eight lines.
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

// An operand of a product: kExtent rows of A or columns of B, by kDepth along the sum.
template <class T, int kExtent, int kDepth, bool kLinesAreDeep>
struct Factor : Panel<T, kLinesAreDeep ? kExtent : kDepth, kLinesAreDeep ? kDepth : kExtent> {
  static constexpr bool kDeep = kLinesAreDeep;  // whether its lines run along the sum

  HIPGRAD_DEVICE T* cell(uint32_t index, uint32_t k) const {
    return kDeep ? this->at(index, k) : this->at(k, index);
  }

  // Elements (index, k), ..., (index, k + kCount - 1).
  template <int kCount>
  HIPGRAD_DEVICE Pack<T, kCount> along_depth(uint32_t index, uint32_t k) const {
    if constexpr (kDeep) {
      return Pack<T, kCount>::load(cell(index, k));
    } else {
      static_assert(!Factor::kSwizzled);
      return Pack<T, kCount>::gather(cell(index, k), Factor::kPitch);
    }
  }
};

// A 16-bit operand whose lines are any number of elements apart. If `aligned`, they start at whole
// accesses, and hold zeros from `depth` on. If not, what they hold from there on is ignored.
template <class T>
struct PitchedFactor {
  const T* data;
  int pitch, depth;
  bool deep, aligned;

  HIPGRAD_DEVICE const T* cell(int index, int k) const {
    return data + (deep ? index * pitch + k : k * pitch + index);
  }
  HIPGRAD_DEVICE void advance(int k) {
    data = cell(0, k);
    depth -= k;
  }

  template <int kCount>
  HIPGRAD_DEVICE Pack<T, kCount> along_depth(int index, int k) const {
    const T* first = cell(index, k);
    if (deep && aligned) return Pack<T, kCount>::load(first);
    const int hop = deep ? 1 : pitch;
    Pack<T, kCount> pack;
#pragma unroll
    for (int e = 0; e < kCount; e += 2) {
      pack.word[e / 2] = join_halves(first[e * hop].bits, first[(e + 1) * hop].bits, depth - k - e);
    }
    return pack;
  }
};

}  // namespace hipgrad::hip
