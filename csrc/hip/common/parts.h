// Floats as sums of 16-bit "parts", which matrix cores can multiply. docs/error-bounds.md has the
// formats and their errors.
#pragma once

#include "hip/platform/shared_tile.h"

namespace hipgrad::hip {

// An operand in shared memory: one OperandTile for each part. An operand that is not split has a
// single part.
template <class Tile, int kParts = 1>
struct Parts {
  using PartTile = Tile;
  static constexpr int kCount = kParts, kDepth = Tile::kDepth, kBytes = kParts * Tile::kBytes;

  char* data;

  HIPGRAD_DEVICE Tile operator[](int part) const {
    return {{reinterpret_cast<typename Tile::Element*>(data + part * Tile::kBytes)}};
  }

  // The same memory, as the operand whose K is this one's rows or columns.
  HIPGRAD_DEVICE Parts<typename Tile::Transposed, kParts> transposed() const { return {data}; }
};

// Rounds `rest` to Part, and leaves the remainder in `rest`. Some matrix cores flush float16
// subnormals, so those stay in the remainder.
template <class Part, size_t kCount>
HIPGRAD_DEVICE Vector<Part, kCount> take_rounded(Array<float, kCount>& rest) {
  constexpr float kLeastNormalHalf = 0x1p-14F;
  Array<float, kCount> normal;
#pragma unroll
  for (int e = 0; e < int{kCount}; ++e)
    normal[e] = std::is_same_v<Part, Half> && fabs(rest[e]) < kLeastNormalHalf ? 0 : rest[e];
  const auto part = Vector<Part, kCount>::of(normal);
#pragma unroll
  for (int e = 0; e < int{kCount}; ++e) rest[e] -= part[e];
  return part;
}

// Rounds `rest` to integers, and leaves the remainder in `rest`. Integers up to 2^11 are exact in
// float16, and matrix cores sum their products exactly.
template <size_t kCount>
HIPGRAD_DEVICE Array<float, kCount> take_integers(Array<float, kCount>& rest) {
  Array<float, kCount> whole;
#pragma unroll
  for (int e = 0; e < int{kCount}; ++e) {
    whole[e] = rintf(rest[e]);
    rest[e] -= whole[e];
  }
  return whole;
}

// Splits values into kParts bfloat16 parts by truncation, which takes fewer instructions than
// rounding. Three such parts hold a float exactly. With only two, the second is first scaled up by
// the mean loss of truncation, which removes the bias. With kRounds, half a unit is added before
// each part but the last is cut off, so those are rounded to nearest, and a NaN may show only in
// the last. It calls `take(index, part)` with each part in turn.
template <int kParts, bool kRounds = false, size_t kCount, class Take>
HIPGRAD_DEVICE void for_each_truncated_part(Array<float, kCount> rest, Take take) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const float raise = kParts == 2 && part == 1 ? 1.0028F : 1;
    Array<uint32_t, kCount> bits;
    Vector<BFloat16, kCount> truncated;
#pragma unroll
    for (int e = 0; e < int{kCount}; ++e) {
      bits[e] = bit_cast<uint32_t>(rest[e] * raise) + (kRounds && part + 1 < kParts ? 0x8000 : 0);
      rest[e] -= bit_cast<float>(bits[e] & 0xffff0000);
      if (e % 2 == 1) truncated.word[e / 2] = select_bytes(bits[e - 1], bits[e], 0x7632);
    }
    take(part, truncated);
  }
}

}  // namespace hipgrad::hip
