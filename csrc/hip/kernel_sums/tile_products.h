// The two products of a step of tiles.hip: the own points by the other points, which gives the
// squared distances, and the pairs' weights by the other points, which gives the gradient.
//
// The own points are loaded once, and stay in registers as fragments. So the pipeline's stages hold
// only other points. WGMMA takes the weights from the registers that they are in. For other matrix
// instructions, they go through a small buffer in shared memory.
#pragma once

#include "hip/common/main_loop.h"
#include "hip/kernel_sums/tile_work.h"

namespace hipgrad::hip::kernel_sums {

inline constexpr int kTileThreads = kTileRows / kTileSide * kWave;

// The terms of a step's other points. They stand in the place of a stage's A operand.
struct StagedTerms {
  static constexpr int kDepth = kTileColumns, kBytes = round_up(sizeof(TileTerms), 1024);

  char* data;

  HIPGRAD_DEVICE const TileTerms& get() const { return *reinterpret_cast<const TileTerms*>(data); }
};

template <int kFeatures, bool kWgmma>
class TileProducts {
 public:
  using Operand = Parts<OperandTile<Half, kTileColumns, kFeatures, true>, 2>;
  using Copies = PartsLoader<Operand, kTileThreads>;
  using Product = BlockProduct<Half, kTileRows, kTileColumns, kTileThreads, kWgmma, Unit, true>;
  using Tiles = Array<Accumulators<float>, Product::kAcross>;

 private:
  static constexpr int kOperands = kTileRows / kTileColumns, kBufferDepth = 32;
  using Buffer = Parts<OperandTile<Half, kTileRows, kBufferDepth, true>, 2>;
  struct Kept {
    Array<char, kWgmma ? kVectorBytes : Buffer::kBytes> buffer;
    OwnPoint own[kTileRows];
  };

 public:
  using Stages = Pipeline<StagedTerms::kBytes + Operand::kBytes, 1, Kept,
                          kMostStepsAhead + (kWgmma ? 2 : 1), !kWgmma>;

  // All threads call this. `view` has the first parts of the block's own points.
  HIPGRAD_DEVICE void load_own(TileView<Half> view, int part_stride) {
    const int rows = view.lines;
#pragma unroll
    for (int index = 0; index < kOperands; ++index) {
      // An operand without any points repeats the first one.
      if (index * kTileColumns < rows) {
        view.first += index > 0 ? kTileColumns * view.line_stride : 0;
        view.lines = std::min(rows - index * kTileColumns, +kTileColumns);
      }
      const Operand operand{Stages::stage(0)};
      Copies copies;
      copies.issue(operand, view, part_stride, true);
      copies.commit();
      await_copies();
      block_sync();
      if (index == 0 || wave_id() * kTileSide / kTileColumns == index) read_own(operand);
      block_sync();
    }
  }

  // The products of the first parts go to `high`, and the other three to `low`, in the order that
  // SumLoss assumes. With `swaps`, the two mixed products change places. A pair then gets the same
  // bits whichever of its points is the own one.
  HIPGRAD_DEVICE void multiply_points(Operand others, bool swaps, Tiles& high, Tiles& low) const {
    swaps ? multiply_points<1>(others, high, low) : multiply_points<0>(others, high, low);
  }

  // Multiplies the weights, which must be within float16's range, by the other points' parts. It
  // calls `take(j, sums)` for each tile of 16 features.
  template <class Take>
  static HIPGRAD_DEVICE void multiply_weights(const Tiles& weights, Operand others, Take take) {
    constexpr int kSteps = kTileColumns / Unit::kDepth;
    const auto points = others.transposed();
    using Part = typename decltype(points)::PartTile;
    Array<Array<typename Unit::A, kSteps>, 2> parts;
    split(weights, parts);
    // The small products go first. That of the two second parts is below the representation error.
    const auto for_each_product = [](auto multiply) {
#pragma unroll
      for (int term = 0; term < 3 * kSteps; ++term)
        multiply(term / kSteps == 0 ? 1 : 0, term / kSteps == 1 ? 1 : 0, term % kSteps);
    };
    if constexpr (kWgmma) {
      // The sums of all features at once would take too many registers.
      constexpr int kTiles = Product::kAcross;
#pragma unroll
      for (int first = 0; first < kFeatures / kTileSide; first += kTiles) {
        const WgmmaOperand<Part> b(points[0], first * kTileSide);
        Array<Accumulators<float>, kTiles> sums;
        wgmma_batch([&] {
          for_each_product([&](int p, int q, int step) {
            const uint64_t descriptor = b.descriptor(step * Unit::kDepth, q);
            p == 1 && step == 0
                ? wgmma_multiply_fragment<Part, false>(sums, parts[p][step], descriptor)
                : wgmma_multiply_fragment<Part, true>(sums, parts[p][step], descriptor);
          });
        });
        await_wgmma<0>(sums);
#pragma unroll
        for (int j = 0; j < kTiles; ++j) take(first + j, sums[j]);
      }
    } else {
      const int zero = zero_in_loop();
#pragma unroll
      for (int j = 0; j < kFeatures / kTileSide; ++j) {
        limit_scheduling();
        Array<Array<typename Unit::B, kSteps>, 2> b;
#pragma unroll
        for (int n = 0; n < 2 * kSteps; ++n)
          b[n % 2][n / 2] = Unit::load_b(points[n % 2], zero + j * kTileSide, n / 2 * Unit::kDepth);
        Accumulators<float> sums{};
        for_each_product(
            [&](int p, int q, int step) { Unit::multiply(sums, parts[p][step], b[q][step]); });
        take(j, sums);
      }
    }
  }

 private:
  static constexpr int kGroup = 32, kOwnSteps = kFeatures / Unit::kDepth;

  // With this in their indices, AMD's compiler does not keep the fragments' addresses in registers
  // throughout the main loop.
  static HIPGRAD_DEVICE int zero_in_loop() { return kCopiesAsync ? 0 : opaque(0) & 1; }

  HIPGRAD_DEVICE void read_own(Operand operand) {
#pragma unroll
    for (int n = 0; n < 2 * kOwnSteps; ++n) {
      own_[n % 2][n / 2] =
          Unit::load_a(operand[n % 2], Product::first_row(0) % kTileColumns, n / 2 * Unit::kDepth);
    }
  }

  template <int kFirst>
  HIPGRAD_DEVICE void multiply_points(Operand others, Tiles& high, Tiles& low) const {
    constexpr int kSteps = kGroup / Unit::kDepth;
    // Calls `add(is_high, p, q, step)` for the instructions of one group of features.
    const auto for_each_product = [](auto add) {
      constexpr int kOwn[] = {1, kFirst, 1 - kFirst, 0}, kOther[] = {1, 1 - kFirst, kFirst, 0};
#pragma unroll
      for (int n = 0; n < 4 * kSteps; ++n)
        add(n / kSteps == 3, kOwn[n / kSteps], kOther[n / kSteps], n % kSteps);
    };
    if constexpr (kWgmma) {
      using Part = typename Operand::PartTile;
      const WgmmaOperand<Part> b(others[0], 0);
      wgmma_batch([&] {
#pragma unroll
        for (int group = 0; group < kOwnSteps; group += kSteps) {
          for_each_product([&](bool is_high, int p, int q, int step) {
            const uint64_t descriptor = b.descriptor((group + step) * Unit::kDepth, q);
            Tiles& sums = is_high ? high : low;
            group + step == 0 && p == q
                ? wgmma_multiply_fragment<Part, false>(sums, own_[p][group + step], descriptor)
                : wgmma_multiply_fragment<Part, true>(sums, own_[p][group + step], descriptor);
          });
        }
      });
      await_wgmma<0>(high);
      await_wgmma<0>(low);
    } else {
      high = low = {};
      const int zero = zero_in_loop();
#pragma unroll
      for (int group = 0; group < kOwnSteps; group += kSteps) {
        limit_scheduling();
#pragma unroll
        for (int j = 0; j < kTileColumns / kTileSide; ++j) {
          Array<Array<typename Unit::B, kSteps>, 2> b;
#pragma unroll
          for (int n = 0; n < 2 * kSteps; ++n) {
            b[n % 2][n / 2] =
                Unit::load_b(others[n % 2], zero + j * kTileSide, (group + n / 2) * Unit::kDepth);
          }
          for_each_product([&](bool is_high, int p, int q, int step) {
            Unit::multiply(is_high ? high[j] : low[j], own_[p][group + step], b[q][step]);
          });
        }
      }
    }
  }

  // Splits the weights into the fragments of two float16 parts.
  template <class Fragments>
  static HIPGRAD_DEVICE void split(const Tiles& weights, Fragments& parts) {
    const auto parts_of = []<size_t kCount>(Array<float, kCount> rest) {
      const auto first = Vector<Half, kCount>::of(rest);
#pragma unroll
      for (int e = 0; e < int{kCount}; ++e) rest[e] -= first[e];
      return Array<Vector<Half, kCount>, 2>{first, Vector<Half, kCount>::of(rest)};
    };
    if constexpr (kWgmma) {
      // The accumulators have the layout of a fragment. If a part were computed between WGMMA
      // instructions, the compiler would wait after each.
#pragma unroll
      for (int j = 0; j < kTileColumns / kTileSide; ++j) {
        const auto both = parts_of(weights[j]);
#pragma unroll
        for (int w = 0; w < 8; ++w) parts[w / 4][j][w % 4] = opaque(both[w / 4].word[w % 4]);
      }
    } else {
      const Buffer buffer{Stages::kept().buffer.item};
      const int first_row = thread_in_loop() / kWave * kTileSide;
      constexpr int kWidth = Unit::kAdjacent, kTiles = kBufferDepth / kTileSide;
#pragma unroll
      for (int first = 0; first < kTileColumns; first += kBufferDepth) {
        wave_sync();
#pragma unroll
        for (int n = 0; n < kTiles * kLaneSums; n += kWidth) {
          const int j = n / kLaneSums, e = n % kLaneSums;
          Array<float, kWidth> adjacent;
#pragma unroll
          for (int r = 0; r < kWidth; ++r) adjacent[r] = weights[first / kTileSide + j][e + r];
          const auto both = parts_of(adjacent);
#pragma unroll
          for (int part = 0; part < 2; ++part) {
            both[part].store(
                buffer[part].cell(first_row + Unit::row(e), j * kTileSide + Unit::column(e)));
          }
        }
        wave_sync();
#pragma unroll
        for (int n = 0; n < 2 * kBufferDepth / Unit::kDepth; ++n) {
          parts[n % 2][first / Unit::kDepth + n / 2] =
              Unit::load_a(buffer[n % 2], first_row, n / 2 * Unit::kDepth);
        }
      }
    }
  }

  Array<Array<typename Unit::A, kOwnSteps>, 2> own_;
};

}  // namespace hipgrad::hip::kernel_sums
