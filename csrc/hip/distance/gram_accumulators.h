// The products of the Euclidean gradient: a step of weights against a step of other points.
#pragma once

#include "hip/distance/gram.h"

namespace hipgrad::hip::distance {

// The two operands in shared memory.
template <int kParts>
struct GramStage {
  using Others = SplitOperand<kParts, Gram::kPointSide, false>;
  static constexpr int kBytes =
      Others::kBytes + SplitOperand<kParts, Gram::kPointSide, true>::kBytes;

  char* data;

  HIPGRAD_DEVICE Others others() const { return {data}; }
  HIPGRAD_DEVICE char* weights() const { return data + Others::kBytes; }
};

// The other points' tiles as one target of the tile loader. Its rows are the parts of the features,
// in the order that SplitPoints has them.
template <int kParts>
struct OtherPoints {
  using Element = BFloat16;
  using Parts = typename GramStage<kParts>::Others;
  static constexpr bool kKMajor = Parts::Part::kKMajor;
  static constexpr int kExtent = kParts * Gram::kPointSide;
  static constexpr int kLines = kKMajor ? kExtent : Gram::kDepth;
  static constexpr int kLength = kKMajor ? Gram::kDepth : kExtent;

  Parts parts;

  HIPGRAD_DEVICE BFloat16* below(uint32_t line, uint32_t along, uint32_t down) const {
    const uint32_t index = kKMajor ? line + down : along, run = index / Gram::kDepth;
    const uint32_t feature = run / kParts * Gram::kDepth + index % Gram::kDepth;
    return kKMajor ? parts[run % kParts].at(feature, along)
                   : parts[run % kParts].below(line, feature, down);
  }
  HIPGRAD_DEVICE BFloat16* at(uint32_t line, uint32_t along) const { return below(line, along, 0); }
  static constexpr int filled(int /*length*/) { return kLength; }
};

// A block's W b and rowsum(W), without the cells whose bit is in `marked`. Each step is started and
// then finished, and the block forms the next W in between.
template <class Weights, int kParts>
struct GramAccumulators {
  using Product =
      BlockProduct<BFloat16, Gram::kPointSide, Gram::kPointSide, Weights::kThreads, true>;

  Product product;
  Accumulators<BFloat16> row_sums{};
  WgmmaStep<Product> step;
  int wave = wave_id();

  // The waves that have the same rows share out the row sums, which are products with ones.
  HIPGRAD_DEVICE bool sums_rows(int i) const {
    static_assert(Product::kDown <= Product::kWavesAcross);
    return row_tile(i) % Product::kWavesAcross == Product::wave_column(wave);
  }

  // Without WGMMA, a wave multiplies either in start() or in finish(). If `late_waves`, half of the
  // waves choose finish(), so that the matrix cores always have work.
  HIPGRAD_DEVICE void start(GramStage<kParts> stage, bool own_is_row, int marked, bool late_waves) {
    with_weights(stage, own_is_row, [&](auto weights) {
      if constexpr (Product::kWgmma) {
        step.start(weights, stage.others());
      } else if (!is_late(late_waves)) {
        multiply(weights, stage, marked);
      }
    });
  }

  HIPGRAD_DEVICE void finish(GramStage<kParts> stage, bool own_is_row, int marked,
                             bool late_waves) {
    if constexpr (Product::kWgmma) {
      step.finish(product, is_wanted(0, marked));
      if (!is_wanted(0, marked) || !sums_rows(0)) return;
      with_weights(stage, own_is_row, [&](auto weights) {
#pragma unroll
        for (int k = 0; k < Gram::kPointCell; k += GramUnit::kDepth) {
          Array<GramUnit::A, kParts> parts;
#pragma unroll
          for (int p = 0; p < kParts; ++p)
            parts[p] = GramUnit::load_a(weights[p], Product::first_row(0), k);
          add_row_sums(parts);
        }
      });
    } else if (is_late(late_waves)) {
      with_weights(stage, own_is_row, [&](auto weights) { multiply(weights, stage, marked); });
    }
  }

 private:
  HIPGRAD_DEVICE int row_tile(int i) const { return Product::wave_row(wave) * Product::kDown + i; }
  HIPGRAD_DEVICE bool is_late(bool late_waves) const {
    return late_waves && Product::wave_row(wave) % 2 == 1;
  }
  HIPGRAD_DEVICE bool is_wanted(int i, int marked) const {
    return (marked >> row_tile(i) * kTileSide / Gram::kPointCell & 1) == 0;
  }

  template <class F>
  static HIPGRAD_DEVICE void with_weights(GramStage<kParts> stage, bool own_is_row, F f) {
    own_is_row&& kCopiesAsync ? f(typename Weights::template OperandTile<true>{stage.weights()})
                              : f(typename Weights::template OperandTile<false>{stage.weights()});
  }

  template <class OperandTile>
  HIPGRAD_DEVICE void multiply(OperandTile weights, GramStage<kParts> stage, int marked) {
    add_split_products(
        product, weights, stage.others(), [&](int i) { return is_wanted(i, marked); },
        [&](int i, const auto& parts) {
          if (sums_rows(i)) add_row_sums(parts);
        });
  }

  HIPGRAD_DEVICE void add_row_sums(const Array<GramUnit::A, kParts>& parts) {
    Accumulators<BFloat16> accumulators{};
#pragma unroll
    for (int p = kParts - 1; p >= 0; --p)
      GramUnit::multiply(accumulators, parts[p], ones<BFloat16, GramUnit::B>());
#pragma unroll
    for (int e = 0; e < kTileSide * kTileSide / kWave; ++e) row_sums[e] += accumulators[e];
  }
};

}  // namespace hipgrad::hip::distance
