// Copies misaligned lines of 16-bit elements to a tile asynchronously, in two phases. It needs
// kCopiesAsync.
//
// start() copies the aligned vectors around each line. When they have arrived, finish() shifts the
// line into place within the tile. So a line must be at least a vector shorter than the tile's.
// Unlike TileLoader's way through registers, this one never waits for global memory.
#pragma once

#include "hip/common/tile_loader.h"

namespace hipgrad::hip {

// A wave takes whole lines. They are a multiple of eight apart, and so are equally misaligned.
template <class Target, int kThreads>
class Realigner {
 public:
  using T = typename Target::Element;
  static constexpr int kWidth = kVectorWidth<T>, kLongestLine = Target::kLength - kWidth;

  // The view's lines must be contiguous. Unless its way is Way::kUnalignedVectors, the vectors that
  // reach beyond either end of the view are read as elements.
  HIPGRAD_DEVICE void start(const Target& tile, const TileView<T>& view) const {
    const int skew = skew_of(view);
    const T* const first = view.first + (own_line() * view.line_stride + own_along() - skew);
    const auto copy = [&](int index, auto copy_vector) {
      const int down = down_of(index), across = across_of(index);
      const int present = count_below(own_along() + across, view.length + skew, kWidth);
      copy_vector(tile.below(own_line(), own_along() + across, down),
                  first + (down * view.line_stride + across),
                  own_line() + down < view.lines ? present : 0);
    };
    const auto whole = [](T* target, const T* source, int present) {
      copy_async(target, source, present * sizeof(T));
    };
    if (view.way == Way::kUnalignedVectors) {
#pragma unroll
      for (int index = 0; index < kVectors; ++index) copy(index, whole);
      return;
    }
    const T* const end = view.first + ((view.lines - 1) * view.line_stride + view.length);
#pragma unroll 1
    for (int index = 0; index < kVectors; ++index) {
      copy(index, [&](T* target, const T* source, int present) {
        if (present == 0 || (source >= view.first && source + kWidth <= end))
          return whole(target, source, present);
#pragma unroll
        for (int e = 0; e < kWidth; ++e)
          target[e] = e < present && source + e >= view.first ? source[e] : T{};
      });
    }
  }

  // Call it after await_copies(), and before the barrier. Of the view's `first`, only the
  // misalignment matters.
  HIPGRAD_DEVICE void finish(const Target& tile, const TileView<T>& view) const {
    const int skew = skew_of(view);
    if (skew == 0) return;
    const uint32_t selector = skew % 2 == 0 ? 0x3210 : 0x5432;
    const auto at = [&](int index, int further) {
      return reinterpret_cast<Words*>(
          tile.below(own_line(), own_along() + across_of(index) + further, down_of(index)));
    };
    wave_sync();
    const auto shift_by = [&]<int kWords>() {
      constexpr int kBatch = std::min(kVectors, 4);  // vectors that are read before any is written
#pragma unroll
      for (int first = 0; first < kVectors; first += kBatch) {
        Array<Words, kBatch> shifted;
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          Array<Words, 2> pair{};
          if (own_along() + across_of(first + b) < view.length)
            pair = {*at(first + b, 0), *at(first + b, kWidth)};
          const auto words = bit_cast<Array<uint32_t, 8>>(pair);
#pragma unroll
          for (int w = 0; w < 4; ++w)
            shifted[b].word[w] = select_bytes(words[w + kWords], words[w + kWords + 1], selector);
        }
        wave_sync();
#pragma unroll
        for (int b = 0; b < kBatch; ++b) *at(first + b, 0) = shifted[b];
      }
    };
    if (skew < 4) {
      skew < 2 ? shift_by.template operator()<0>() : shift_by.template operator()<1>();
    } else {
      skew < 6 ? shift_by.template operator()<2>() : shift_by.template operator()<3>();
    }
  }

 private:
  using Words = Vector<uint32_t, 4>;
  static constexpr int kWaves = kThreads / kWave;
  static constexpr int kLanes = std::min(Target::kLength / kWidth, kWave);  // along a line
  // How many vectors a thread has in a line, and in all.
  static constexpr int kAcross = Target::kLength / kWidth / kLanes;
  static constexpr int kVectors = Target::kLines * Target::kLength / kWidth / kThreads;
  static_assert(sizeof(T) == 2 && kWaves % kWidth == 0);

  HIPGRAD_DEVICE int own_line() const {
    return thread_ / kWave + thread_ % kWave / kLanes * kWaves;
  }
  HIPGRAD_DEVICE int own_along() const { return thread_ % kLanes * kWidth; }

  // How many elements the wave's lines start after an aligned address.
  HIPGRAD_DEVICE int skew_of(const TileView<T>& view) const {
    return (address_in(view.first) + thread_ / kWave * static_cast<uint32_t>(view.line_stride)) %
           kWidth;
  }

  // The distance of a thread's vector number `index` from its first.
  static constexpr int down_of(int index) { return index / kAcross * (kThreads / kLanes); }
  static constexpr int across_of(int index) { return index % kAcross * kLanes * kWidth; }

  uint32_t thread_ = opaque(threadIdx.x);
};

}  // namespace hipgrad::hip
