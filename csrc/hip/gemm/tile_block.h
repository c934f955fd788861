// The parts of a block of kTiles that its two kernels share: which tile the block takes, the sums
// of its second operand's columns, and the way of its product to the result. The type S gives the
// tile's shape.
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

// Adjacent threads write adjacent vectors of a row, or adjacent elements if the rows are not
// aligned.
template <class S, int kWidth, class T>
HIPGRAD_DEVICE void write_buffer(const Epilogue<T>& epilogue, const OutputTile& tile, int first,
                                 bool adds) {
  using Real = RealOf<T>;
  constexpr int kAcross = S::kColumns / kWidth, kDown = S::kThreads / kAcross;
  const int row = thread_in_loop() / kAcross, column = thread_in_loop() % kAcross * kWidth;
  if (column >= tile.columns) return;
  const uint32_t rows = std::min(tile.rows - first, +S::kBufferRows);
  const Real* accumulators = S::Stages::template buffer<Real>() + row * S::kBufferPitch + column;
  const auto cursor =
      epilogue.at(tile.split, tile.entry, tile.row + first + row, tile.column + column);
  const int count = (rows - row + kDown - 1) / kDown;
  const auto next = [&] {
    const auto values = Vector<Real, kWidth>::load(accumulators).values();
    accumulators += kDown * S::kBufferPitch;
    return values;
  };
  if constexpr (sizeof(T) > 2) {
    if (adds) return epilogue.template add_to_column<kWidth>(cursor, count, kDown, next);
  }
  epilogue.template write_column<kWidth>(cursor, count, kDown, next);
}

// Writes a tile through the epilogue buffer, or with `adds` adds it to what was written before.
template <class S, class T = typename S::Element>
HIPGRAD_DEVICE void write_tile(const typename S::Product& product, const TileArgs<S>& args,
                               const OutputTile& tile, bool adds) {
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += S::kBufferRows) {
    block_sync();
    product.template store_to_shared<S::kBufferRows, S::kBufferPitch>(
        S::Stages::template buffer<RealOf<T>>(), first);
    block_sync();
    const Epilogue<T>& epilogue = args_in_loop(args).epilogue;
    if (!epilogue.vectorized) {
      write_buffer<S, 1>(epilogue, tile, first, adds);
    } else if (sizeof(T) == 2 && epilogue.is_split) {
      // Eight unrounded sums would take two stores, each of which writes half of every sector.
      write_buffer<S, kVectorWidth<RealOf<T>>>(epilogue, tile, first, adds);
    } else {
      write_buffer<S, kVectorWidth<T>>(epilogue, tile, first, adds);
    }
  }
}

}  // namespace hipgrad::hip::gemm
