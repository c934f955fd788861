// A consumer warpgroup of wgmma_parts.hip, which computes and writes 64 rows of each tile.
#pragma once

#include "hip/gemm/wgmma_stages.h"

namespace hipgrad::hip::gemm::wgmma {

template <bool kAKMajor, class Product = BlockProduct<BFloat16, kSide, kSide, kConsumers, true>>
class Consumer {
 public:
  HIPGRAD_DEVICE explicit Consumer(const Args& args)
      : args_(args.tiles),
        parts_{args.parts_of_b != nullptr ? kFloatsOfA : kFloatsOfB},
        is_second_(uniform(threadIdx.x / kWarpgroup) != 0) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) block_sync();
    fetch_a();
  }

  // Returns whether one of this thread's results is not finite.
  HIPGRAD_DEVICE bool compute(const OutputTile& tile) {
    const int steps = ceil_div(args_.length_of(tile.split), kPartsDepth);
    if (is_second_ && tile.rows <= kSide / 2) {
      skip(steps);
      return false;
    }
    Product totals;
    tile.columns <= kSide / 2 ? add_steps<Product::kAcross / 2>(totals, steps)
                              : add_steps<Product::kAcross>(totals, steps);
    const bool failed = unscale(totals);
    write(totals, tile);
    return failed;
  }

 private:
  using Unit = typename Product::Unit;
  static constexpr int kHalves = kPartsDepth / Unit::kDepth;
  using Fragments = Array<Array<typename Unit::A, kFloatParts>, kHalves>;

  // Starts the reads of the next step's A.
  HIPGRAD_DEVICE void fetch_a() {
    const Floats<kAKMajor> floats{a_.slot<float>()};
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      fetched_[half] = Unit::floats_of_a(floats, Product::first_row(0), half * Unit::kDepth);
    a_.advance();
  }

  HIPGRAD_DEVICE Fragments split_a() const {
    Fragments fragments;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      auto words =
          bit_cast<Array<uint32_t, sizeof(fragments[0]) / 4>>(scaled_parts(fetched_[half]));
      // If a part were computed between WGMMA instructions, the compiler would wait after each.
#pragma unroll
      for (uint32_t& word : words.item) word = opaque(word);
      fragments[half] = bit_cast<Array<typename Unit::A, kFloatParts>>(words);
    }
    return fragments;
  }

  // Starts the products of parts p and q with p + q = kOrder. The highest order restarts the sums.
  template <int kOrder, class Sums, class B>
  static HIPGRAD_DEVICE void multiply(Sums& sums, const Fragments& a, const B& b) {
#pragma unroll
    for (int term = 0; term < (kOrder + 1) * kHalves; ++term) {
      const int p = term / kHalves, half = term % kHalves;
      const uint64_t descriptor = b.descriptor(half * Unit::kDepth, kOrder - p);
      kOrder == kFloatParts - 1 && term == 0
          ? wgmma_multiply_fragment<PartsOfB::PartTile, false>(sums, a[half][p], descriptor)
          : wgmma_multiply_fragment<PartsOfB::PartTile, true>(sums, a[half][p], descriptor);
    }
  }

  // Adds to the first kTiles tiles of each wave.
  template <int kTiles, class Part = PartsOfB::PartTile>
  HIPGRAD_DEVICE void add_steps(Product& totals, int steps) {
#pragma unroll 1
    do {
      const Fragments a = split_a();
      const WgmmaOperand<Part> b(PartsOfB{parts_.slot<char>()}[0], 0);
      parts_.advance();
      Array<Accumulators<float>, kTiles> sums;
      if (is_second_) block_sync();
      // In the producer, this fence would delay the barrier.
      publish_to_wgmma();
      wgmma_batch([&] { multiply<2>(sums, a, b); },
                  [&] {
                    multiply<1>(sums, a, b);
                    multiply<0>(sums, a, b);
                  });
      // The first consumer hands over halfway, so that the matrix cores never run out of work.
      await_wgmma<1>(sums);
      if (!is_second_) block_sync();
      fetch_a();
      await_wgmma<0>(sums);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
#pragma unroll
        for (int e = 0; e < kLaneSums; ++e) totals.accumulators[0][j][e] += sums[j][e];
      }
    } while (--steps > 0);
  }

  HIPGRAD_DEVICE void skip(int steps) {
#pragma unroll 1
    do {
      parts_.advance();
      block_sync();
      fetch_a();
    } while (--steps > 0);
  }

  // Each wave writes whole rows through a buffer of its own, so it needs no barrier.
  HIPGRAD_DEVICE void write(const Product& totals, const OutputTile& tile) const {
    auto* const buffer =
        reinterpret_cast<float*>(dynamic_shared() + kBuffers + wave_id() * kBufferBytes);
#pragma unroll
    for (int half = 0; half < kTileSide / kBufferRows; ++half) {
      const int first = Product::first_row(0) + half * kBufferRows;
      if (first >= tile.rows) break;
      wave_sync();
#pragma unroll
      for (int j = 0; j < Product::kAcross; ++j) {
        const auto& sums = totals.accumulators[0][j];
#pragma unroll
        for (int e = 2 * half; e < kLaneSums; e += 4) {
          Vector<float, 2>{sums[e], sums[e + 1]}.store(buffer + Unit::row(0) * kBufferPitch +
                                                       j * kTileSide + Unit::column(e));
        }
      }
      wave_sync();
      args_.epilogue.vectorized ? write_rows<kVectorWidth<float>>(buffer, tile, first)
                                : write_rows<1>(buffer, tile, first);
    }
  }

  template <int kWidth>
  HIPGRAD_DEVICE void write_rows(const float* buffer, const OutputTile& tile, int first) const {
    const Epilogue<float>& epilogue = args_.epilogue;
#pragma unroll 1
    for (int column = lane_id() * kWidth; column < tile.columns; column += kWave * kWidth) {
      int row = 0;
      epilogue.write_column<kWidth>(
          epilogue.at(tile.split, tile.entry, tile.row + first, tile.column + column),
          count_below(first, tile.rows, kBufferRows), 1, [&] {
            return Vector<float, kWidth>::load(buffer + row++ * kBufferPitch + column).values();
          });
    }
  }

  const TileArgs<Shape>& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  RingOfA a_{kBuffers};
  RingOfParts parts_;
  Array<Array<float, 8>, kHalves> fetched_;
  bool is_second_;
};

// Computes the block's tiles, from number `index` on, and marks the failures.
template <bool kAKMajor>
HIPGRAD_DEVICE void consume(const Args& args, uint32_t index) {
  if (threadIdx.x == 0) *failures() = 0;
  Consumer<kAKMajor> consumer(args);
#pragma unroll 1
  for (int bit = 0; index < args.count; index += args.blocks, ++bit) {
    if (consumer.compute(args.tile(index))) atomicOr(failures(), 1 << bit);
  }
}

}  // namespace hipgrad::hip::gemm::wgmma
