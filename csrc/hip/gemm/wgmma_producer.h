// The producer warpgroup of wgmma_parts.hip, which fills the stages. While the matrix cores work,
// the other instructions issue at about half their usual rate, so it has none to spare.
#pragma once

#include "hip/gemm/wgmma_stages.h"

namespace hipgrad::hip::gemm::wgmma {

HIPGRAD_DEVICE uint32_t thread_in_warpgroup() { return threadIdx.x % kWarpgroup; }

// Copies an operand step by step, with zeros beyond its ends. What a TileLoader would compute in
// each step is computed once for a tile.
template <bool kKMajor>
class FloatsCopier {
 public:
  using Target = Floats<kKMajor>;

  // The tile has `extent` rows or columns, and `length` elements of K.
  template <class T>
  HIPGRAD_DEVICE void start(const Source<T>& source, const T* first, int extent, int length) {
    constexpr int kBytes = sizeof(T);
    in_vectors_ = source.vectorized && (kKMajor ? length : extent) % kWidth == 0;
    const auto mine = in_vectors_ ? place<kWidth>() : place<1>();
    next_ = reinterpret_cast<const char*>(first +
                                          (mine[0] * source.line_stride + mine[1] * source.step));
    copy_stride_ = source.line_stride * kBytes * (in_vectors_ ? kApart<kWidth> : kApart<1>);
    step_stride_ = kPartsDepth * (kKMajor ? source.step : source.line_stride) * kBytes;
    whole_steps_ = in_vectors_ && extent == kSide ? length / kPartsDepth : 0;
    extent_ = extent - mine[kKMajor ? 0 : 1];
    length_ = length - mine[kKMajor ? 1 : 0];
  }

  HIPGRAD_DEVICE void copy_step(Target target) {
    if (whole_steps_-- > 0) {
      copy<kWidth>(target, Target::kLines);
    } else {
      const int lines = (kKMajor ? length_ : extent_) <= 0 ? 0 : kKMajor ? extent_ : length_;
      in_vectors_ ? copy<kWidth>(target, lines) : copy<1>(target, lines);
    }
    next_ += step_stride_;
    length_ -= kPartsDepth;
  }

 private:
  static constexpr int kWidth = kVectorWidth<float>;
  // A thread copies kCount elements at the same place of lines that are this far apart.
  template <int kCount>
  static constexpr int kApart = kWarpgroup * kCount / Target::kLength;

  // This thread's first line, and that place.
  template <int kCount>
  static HIPGRAD_DEVICE Array<int, 2> place() {
    constexpr uint32_t kAcross = Target::kLength / kCount;
    return {static_cast<int>(thread_in_warpgroup() / kAcross),
            static_cast<int>(thread_in_warpgroup() % kAcross * kCount)};
  }

  // `lines` counts from this thread's first.
  template <int kCount>
  HIPGRAD_DEVICE void copy(Target target, int lines) const {
    const auto mine = place<kCount>();
    const char* source = next_;
#pragma unroll
    for (int down = 0; down < Target::kLines; down += kApart<kCount>, source += copy_stride_) {
      copy_async_if<kCount * sizeof(float)>(target.at(mine[0], mine[1], down), source,
                                            down < lines);
    }
  }

  const char* next_;
  int64_t copy_stride_, step_stride_;  // in bytes
  int extent_, length_;                // what is left of the tile, from this thread's first element
  int whole_steps_;                    // which need no bounds checks
  bool in_vectors_;
};

// Each thread splits one column.
template <class F>
HIPGRAD_DEVICE void split_columns(F floats, PartsOfB parts) {
  constexpr int kRun = F::kKMajor ? kVectorWidth<float> : 1, kWidth = kVectorWidth<BFloat16>;
  const uint32_t column = thread_in_warpgroup();
  Array<Vector<float, kRun>, kPartsDepth / kRun> runs;
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kRun) {
    runs[k / kRun] =
        Vector<float, kRun>::load(F::kKMajor ? floats.at(column, k) : floats.at(0, column, k));
  }
  const auto values = bit_cast<Array<Array<float, kWidth>, kPartsDepth / kWidth>>(runs);
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kWidth) {
    const auto split = scaled_parts(values[k / kWidth]);
#pragma unroll
    for (int part = 0; part < kFloatParts; ++part) split[part].store(parts[part].cell(column, k));
  }
}

// The element of each operand at which a tile starts, for index `begin` of K.
HIPGRAD_DEVICE const float* start_of_a(const TileArgs<Shape>& args, const OutputTile& tile,
                                       int64_t begin) {
  return args.a.data +
         (args.outer.offsets(tile.entry).a + args.a.offset(tile.entry, tile.row, begin));
}
HIPGRAD_DEVICE const float* start_of_b(const TileArgs<Shape>& args, const OutputTile& tile,
                                       int64_t begin) {
  return args.b.data +
         (args.outer.offsets(tile.entry).b + args.b.offset(tile.entry, tile.column, begin));
}

// Supplies the parts of B from its floats. It splits a step two steps after its copies have
// started. So its first two splits are of leftovers, which are never multiplied.
template <bool kKMajor>
class SplittingSupply {
 public:
  HIPGRAD_DEVICE void start(const Args& args, const OutputTile& tile, int64_t begin, int length) {
    copier_.start(args.tiles.b, start_of_b(args.tiles, tile, begin), tile.columns, length);
  }

  HIPGRAD_DEVICE void step() {
    copier_.copy_step({floats_.slot<float>()});
    floats_.advance();
    parts_.advance();
    split_columns(Floats<kKMajor>{floats_.slot<float>()}, {parts_.slot<char>()});
  }

 private:
  FloatsCopier<kKMajor> copier_;
  RingOfB floats_{kFloatsOfA};
  RingOfParts parts_{kFloatsOfB};
};

// Supplies the parts of B from Args::parts_of_b, in copies of kBytes.
template <int kBytes = kVectorBytes>
class CopyingSupply {
 public:
  HIPGRAD_DEVICE void start(const Args& args, const OutputTile& tile, int64_t begin, int length) {
    const int64_t step =
        (tile.entry * args.strips + tile.across) * args.steps + begin / kPartsDepth;
    next_ = args.parts_of_b + step * PartsOfB::kBytes + thread_in_warpgroup() * kBytes;
    exists_ = length > 0;
  }

  HIPGRAD_DEVICE void step() {
    char* const target = parts_.slot<char>() + thread_in_warpgroup() * kBytes;
#pragma unroll
    for (int at = 0; at < PartsOfB::kBytes; at += kWarpgroup * kBytes)
      copy_async_if<kBytes>(target + at, next_ + at, exists_);
    next_ += PartsOfB::kBytes;
    parts_.advance();
  }

 private:
  const char* next_;
  bool exists_;
  RingOfParts parts_{kFloatsOfA};
};

template <bool kAKMajor, class SupplyOfB>
HIPGRAD_DEVICE void produce_with(const Args& args, uint32_t index) {
  FloatsCopier<kAKMajor> a;
  RingOfA ring{kBuffers};
  SupplyOfB b;
#pragma unroll 1
  for (bool drains = false; !drains; index += args.blocks) {
    // After the block's last tile, the pipeline drains with copies that read nothing.
    drains = index >= args.count;
    const OutputTile tile = args.tile(drains ? 0 : index);
    const int64_t begin = args.tiles.begin_of(tile.split);
    const int length = drains ? 0 : args.tiles.length_of(tile.split);
    a.start(args.tiles.a, start_of_a(args.tiles, tile, begin), tile.rows, length);
    b.start(args, tile, begin, length);
    int steps = drains ? kAhead : ceil_div(length, kPartsDepth);
#pragma unroll 1
    do {
      a.copy_step({ring.slot<float>()});
      ring.advance();
      b.step();
      await_copies<1>();
      block_sync();
    } while (--steps > 0);
  }
  await_copies();
}

// Loads the block's tiles, from number `first` on.
template <bool kAKMajor>
HIPGRAD_DEVICE void produce(const Args& args, uint32_t first) {
  if (args.parts_of_b != nullptr) {
    produce_with<kAKMajor, CopyingSupply<>>(args, first);
  } else if (args.tiles.b.k_major) {
    produce_with<kAKMajor, SplittingSupply<true>>(args, first);
  } else {
    produce_with<kAKMajor, SplittingSupply<false>>(args, first);
  }
}

}  // namespace hipgrad::hip::gemm::wgmma
