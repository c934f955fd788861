// What the kernels of kTiles and kParts share: which tile a block takes, the sums of its second
// operand's columns, and the way of its product to the result. The type S gives the tile's shape.
#pragma once

#include "hip/common/main_loop.h"
#include "hip/gemm/epilogue.h"
#include "hip/gemm/outer_batch.h"
#include "hip/gemm/source.h"

namespace hipgrad::hip::gemm {

template <class S, class T = typename S::Element>
struct TileArgs {
  Divider by_tiles, by_splits;
  BandOrder<8> order;
  typename S::Stages stages;
  int64_t k, k_per_split;
  Source<T> a, b;
  Epilogue<T> epilogue;
  float* column_sums;
  int64_t batch;
  OuterBatch outer;

  // A split's range of K.
  HIPGRAD_DEVICE int64_t begin_of(uint32_t split) const { return split * k_per_split; }
  HIPGRAD_DEVICE int length_of(uint32_t split) const {
    return count_below(begin_of(split), k, static_cast<int>(k_per_split));
  }
};

// Here and below, `columns` is how many of a tile's columns are used.
template <class S, class T = typename S::Element>
TileArgs<S> args_of(const Problem& problem, const Plan& plan, void* workspace, const Limits& limits,
                    int columns = S::kColumns) {
  const int64_t across = ceil_div(problem.n, columns), down = ceil_div(problem.m, S::kRows);
  return {Divider::small(across * down),
          Divider::small(plan.splits),
          {down, across},
          typename S::Stages(limits),
          problem.k,
          plan.k_per_split,
          {problem, problem.a, problem.m},
          {problem, problem.b, problem.n},
          {problem, plan, workspace, kVectorWidth<T>},
          static_cast<float*>(problem.column_sums),
          problem.batch,
          {problem, limits}};
}

template <class S>
int64_t count_blocks(const Problem& problem, const Plan& plan, int columns = S::kColumns) {
  return problem.batch * plan.splits * ceil_div(problem.m, S::kRows) * ceil_div(problem.n, columns);
}

struct OutputTile {
  uint32_t entry, split, across;  // `across` numbers the tiles of a row
  int64_t row, column;
  int rows, columns;
};

template <class S>
HIPGRAD_DEVICE OutputTile tile_of(Block block, const TileArgs<S>& args, int columns = S::kColumns) {
  const auto by_tiles = args.by_tiles.narrow(block.index);
  const auto by_splits = args.by_splits.narrow(by_tiles[0]);
  const auto corner = args.order(by_tiles[1]);
  OutputTile tile{by_splits[0], by_splits[1], corner[1], int64_t{corner[0]} * S::kRows,
                  int64_t{corner[1]} * columns};
  tile.rows = count_below(tile.row, args.epilogue.m, S::kRows);
  tile.columns = count_below(tile.column, args.epilogue.n, columns);
  return tile;
}

// The sums of b over K, as a further product with a matrix of ones. The block's waves divide the
// columns among them, 16 at a time.
template <class S, class T = typename S::Element>
struct ColumnSums {
  using Unit = Tile<T>;
  static constexpr int kWaves = S::kThreads / kWave, kTiles = S::kColumns / kTileSide / kWaves;

  bool wanted;
  Array<Accumulators<T>, kTiles> accumulators{};

  static HIPGRAD_DEVICE int first(int j) { return (j * kWaves + threadIdx.x / kWave) * kTileSide; }

  template <class A, class B>
  HIPGRAD_DEVICE void on_operands(const OneTile<S::kDepth>& /*step*/, A /*a*/, B b) {
    if (!wanted) return;
#pragma unroll 1
    for (int k = 0; k < S::kDepth; k += Unit::kDepth) {
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        Unit::multiply(accumulators[j], ones<T, typename Unit::A>(),
                       Unit::load_b(b[0], first(j), k));
      }
    }
  }

  HIPGRAD_DEVICE void store(const TileArgs<S>& args, const OutputTile& tile) const {
    float* const target =
        args.column_sums + (tile.split * args.batch + tile.entry) * args.epilogue.n + tile.column;
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const int column = first(j) + Unit::column(e);
        if (Unit::row(e) == 0 && column < tile.columns) target[column] = accumulators[j][e];
      }
    }
  }
};

// A thread's share of the epilogue buffer, which holds the tile's rows from `first` on. Adjacent
// threads write adjacent parts of a row, of kPart elements, and each goes down the rows.
template <class S, int kPart, class T = typename S::Element>
class BufferWriter {
 public:
  using Real = RealOf<T>;

  HIPGRAD_DEVICE BufferWriter(const Epilogue<T>& epilogue, const OutputTile& tile, int first)
      : epilogue_(epilogue),
        row_(thread_in_loop() / kAcross),
        place_(thread_in_loop() % kAcross),
        count_((std::min<uint32_t>(tile.rows - first, +S::kBufferRows) - row_ + kDown - 1) / kDown),
        columns_(tile.columns),
        start_(epilogue.at(tile.split, tile.entry, tile.row + first + row_, tile.column)) {}

  // For single elements, or for rows that consist of aligned vectors.
  HIPGRAD_DEVICE void write(bool adds) const {
    if (place_ * kPart < columns_) write_column<kPart>(place_ * kPart, adds);
  }

  // Stores that cover part of a sector are several times slower. So this writes the aligned vectors
  // within misaligned rows, and only their ends as elements.
  HIPGRAD_DEVICE void write_realigned() const {
    static_assert(kAcross >= 2 * kPart, "Each element at the ends needs a thread.");
    static_assert(kDown % kPart == 0, "A thread's rows must be equally misaligned.");
    const int head = std::min<int>(-start_.offset & (kPart - 1), columns_);
    const int tail = head + (columns_ - head) / kPart * kPart;
    if (head + place_ * kPart < tail) write_column<kPart, true>(head + place_ * kPart, false);
    const int end = place_ < head ? place_ : tail + place_ - head;
    if (end < columns_) write_column<1>(end, false);
  }

 private:
  static constexpr int kAcross = S::kColumns / kPart, kDown = S::kThreads / kAcross;

  template <int kWidth, bool kIsShifted = false>
  HIPGRAD_DEVICE void write_column(int column, bool adds) const {
    const Real* sums = S::Stages::template buffer<Real>() + row_ * S::kBufferPitch + column;
    const auto next = [&] {
      const Real* const from = sums;
      sums += kDown * S::kBufferPitch;
      if constexpr (kIsShifted) {
        return load_shifted<kWidth>(from, column % 4);
      } else {
        return Vector<Real, kWidth>::load(from).values();
      }
    };
    auto cursor = start_;
    cursor.offset += column;
    cursor.bias += column * epilogue_.bias_column;
    if constexpr (sizeof(T) > 2) {
      if (adds) return epilogue_.template add_to_column<kWidth>(cursor, count_, kDown, next);
    }
    epilogue_.template write_column<kWidth>(cursor, count_, kDown, next);
  }

  // Reads sums that start `skew` elements after an aligned vector.
  template <int kWidth>
  static HIPGRAD_DEVICE Array<Real, kWidth> load_shifted(const Real* from, int skew) {
    const auto around = Vector<Real, kWidth + 4>::load(from - skew);
    const auto near = [&](int e) { return (skew & 2) != 0 ? around[e + 2] : around[e]; };
    Array<Real, kWidth> sums;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] = (skew & 1) != 0 ? near(e + 1) : near(e);
    return sums;
  }

  const Epilogue<T>& epilogue_;  // NOLINT(*-ref-data-members): It lives for one buffer.
  int row_, place_, count_, columns_;
  typename Epilogue<T>::Cursor start_;
};

// Writes a tile through the epilogue buffer, or with `adds` adds it to what was written before.
template <class S, class Product, class T = typename S::Element>
HIPGRAD_DEVICE void write_tile(const Product& product, const TileArgs<S>& args,
                               const OutputTile& tile, bool adds) {
  // A narrower tile's rows are mostly ends.
  constexpr bool kRealigns = sizeof(T) == 2 && S::kColumns >= 128;
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += S::kBufferRows) {
    block_sync();
    product.template store_to_shared<S::kBufferRows, S::kBufferPitch>(
        S::Stages::template buffer<RealOf<T>>(), first);
    block_sync();
    const Epilogue<T>& epilogue = args_in_loop(args).epilogue;
    if (epilogue.vectorized && (sizeof(T) > 2 || !epilogue.is_split)) {
      BufferWriter<S, kVectorWidth<T>>(epilogue, tile, first).write(adds);
    } else if (epilogue.vectorized) {
      // Eight unrounded sums would take two stores, each of which writes half of every sector.
      BufferWriter<S, kVectorWidth<RealOf<T>>>(epilogue, tile, first).write(adds);
    } else if (!kRealigns || epilogue.is_split) {
      BufferWriter<S, 1>(epilogue, tile, first).write(adds);
    } else if constexpr (kRealigns) {
      BufferWriter<S, kVectorWidth<T>>(epilogue, tile, first).write_realigned();
    }
  }
}

}  // namespace hipgrad::hip::gemm
