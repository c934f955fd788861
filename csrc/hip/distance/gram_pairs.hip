// Euclidean distances as |a|^2 + |b|^2 - 2ab, with the products on matrix cores.
//
// A block takes a square tile of pairs. A pair whose result has cancelled is done again from
// differences, by a wave. If a cell of the tile has many such pairs, the block only marks it, and
// pair_tiles.hip then computes the marked cells. It is bound by the matrix cores and the L2 cache.
//
// The products of parts are added in an order that is not symmetric in a and b. So for cdist(x, x)
// only the upper triangle is computed, and each distance is stored on both sides of the diagonal.
#include "hip/common/constants.h"
#include "hip/distance/gram.h"
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kCell = Gram::kPairCell;
// A wave redoes up to this many pairs of a cell. That covers its diagonal, as in cdist(x, x).
constexpr int kMostRedone = kCell;

// Shared memory allows few blocks on a compute unit. With 64 KiB they need more threads to fill it.
template <int kSide>
constexpr int kBlockOf = (kSharedMemoryIsScarce ? 4 : 2) * kSide;
constexpr int kThreadsPerUnit = 512;

struct Tiling {
  uint32_t tiles, across;
  int stages;
  bool triangular;  // whether only the upper triangle is computed
  bool mirrored;    // whether the lower triangle gets a copy of it
  // A squared distance is kept only if it is at least this share of |a|^2 + |b|^2.
  float least_share;
  SplitPoints rows, columns;
  Cells cells;
};

// What a block keeps while it writes one row of cells.
template <int kSide>
struct EpilogueBuffer {
  static constexpr int kPitch = kSide + 8, kCells = kSide / kCell;
  // Where there is room for all products at once, they take no registers during the writing.
  static constexpr int kRows = kHasLargeTiles ? kSide : kCell;

  float products[kRows * kPitch];
  float row_norms[kCell];
  int close_count[kCells];
  int close[kCells][kMostRedone];  // as row * kSide + column
};

// One distance from differences, by a whole wave.
HIPGRAD_DEVICE float redo_by_wave(const PairArgs& args, int64_t row, int64_t column) {
  float sum = 0;
  with_stored<float>(args.dtype, [&]<class T>(Tag<T>) {
#pragma unroll 8
    for (int k = lane_id(); k < args.features; k += kWave) {
      const float delta =
          widen(static_cast<const T*>(args.rows.data)[row + k * args.rows.feature_stride]) -
          widen(static_cast<const T*>(args.columns.data)[column + k * args.columns.feature_stride]);
      sum += delta * delta;
    }
  });
  return reduce_lanes(sum, kWave, Plus{});
}

template <int kParts, int kSide>
HIPGRAD_KERNEL(kBlockOf<kSide>, kThreadsPerUnit / kBlockOf<kSide>)
gram_pairs_kernel(Slice<kBlockOf<kSide>> slice, Euclidean<float> norm, Tiling tiling,
                  PairArgs args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  constexpr int kBlock = kBlockOf<kSide>, kRowStride = kBlock / kSide;
  using Side = SplitOperand<kParts, kSide, true>;
  const int thread = threadIdx.x;
  const uint32_t tile = block.index % tiling.tiles, entry = block.index / tiling.tiles;
  const Position corner = tiling.triangular ? triangle_position(tile, tiling.across)
                                            : Position{tile / tiling.across, tile % tiling.across};
  const int64_t first_row = corner.row * kSide, first_column = corner.column * kSide;
  const int rows = count_below(first_row, args.rows.count, kSide);
  const int columns = count_below(first_column, args.columns.count, kSide);

  // A step's loads overlap the arithmetic of the step before.
  const int padded = tiling.rows.padded;
  const auto staged = [&](int k, int side) {
    return Side{dynamic_shared() +
                ((k / Gram::kDepth & (tiling.stages - 1)) * 2 + side) * Side::kBytes};
  };
  const BFloat16* next_rows = tiling.rows.at(entry, first_row);
  const BFloat16* next_columns = tiling.columns.at(entry, first_column);
  using Product = BlockProduct<BFloat16, kSide, kSide, kBlock, true>;
  Product product;
  using Loaders = Array<TileLoader<typename Side::Part, kBlock>, 2 * kParts>;
  const auto issue = [&](Loaders& loaders, int k) {
    const int stride = tiling.rows.stride;
#pragma unroll
    for (int p = 0; p < kParts; ++p, next_rows += Gram::kDepth, next_columns += Gram::kDepth) {
      loaders[2 * p].issue(staged(k, 0)[p], {next_rows, stride, rows, Gram::kDepth}, k < padded);
      loaders[2 * p + 1].issue(staged(k, 1)[p], {next_columns, stride, columns, Gram::kDepth},
                               k < padded);
    }
  };
  const auto commit = [](Loaders& loaders) {
#pragma unroll
    for (auto& loader : loaders.item) loader.commit();
  };
  Loaders of_first_step;
  issue(of_first_step, 0);
  commit(of_first_step);
#pragma unroll 1
  for (int k = 0; k < padded; k += Gram::kDepth) {
    await_copies();
    product.publish();
    __syncthreads();
    Loaders loaders;
    issue(loaders, k + Gram::kDepth);
    if constexpr (Product::kWgmma) {
      WgmmaStep<Product> step;
#pragma unroll
      for (int first = 0; first < Product::kAcross; first += WgmmaStep<Product>::kTiles) {
        step.start(staged(k, 0), staged(k, 1), first);
        step.finish(product, true, first);
      }
    } else {
      add_split_products(
          product, staged(k, 0), staged(k, 1), [](int) { return true; }, [](int, const auto&) {});
    }
    if (!kCopiesAsync && tiling.stages == 1) __syncthreads();
    commit(loaders);
  }

  auto& buffer = *reinterpret_cast<EpilogueBuffer<kSide>*>(dynamic_shared());
  const int column = thread % kSide;
  const float column_norm = tiling.columns.norm(entry, first_column + column);
  // Pair (r, c) of the tile is computed if r + diagonal < c.
  const bool on_diagonal = tiling.triangular && corner.row == corner.column;
  const int diagonal = !on_diagonal ? -kSide : tiling.mirrored ? -1 : 0;
  const auto index_of = [&](int r, int c) {
    return entry * args.pairs + args.layout(first_row + r, first_column + c);
  };
  const auto mirror_of = [&](int r, int c) {
    return entry * args.pairs + (first_column + c) * args.layout.row_stride + first_row + r;
  };
  constexpr int kBufferRows = EpilogueBuffer<kSide>::kRows, kPitch = EpilogueBuffer<kSide>::kPitch;
  __syncthreads();
  product.template spill<kBufferRows, kPitch>(buffer.products, 0);
#pragma unroll 1
  for (int first = 0; first < rows; first += kCell) {
    if (first > 0) __syncthreads();
    if (kBufferRows < kSide && first > 0)
      product.template spill<kBufferRows, kPitch>(buffer.products, first);
    if (thread < kCell)
      buffer.row_norms[thread] = tiling.rows.norm(entry, first_row + first + thread);
    if (thread < EpilogueBuffer<kSide>::kCells) buffer.close_count[thread] = 0;
    __syncthreads();

    // A thread walks down its column, kRowStride rows at a time. A comparison with NaN counts as
    // close.
    const int end = column < columns
                        ? count_below(first, rows, count_below(first + diagonal, column, kCell))
                        : 0;
    const int start = thread / kSide;
    ColumnWalk<int64_t> walk(args.layout, first_row + first + start, kRowStride);
    walk.offset = index_of(first + start, column);
    uint32_t close = 0;
    with_stored<float>(args.sink.dtype, [&]<class T>(Tag<T>) {
#pragma unroll 4
      for (int r = start; r < end; r += kRowStride, walk.advance()) {
        const float norms = buffer.row_norms[r] + column_norm;
        float& product = buffer.products[(first % kBufferRows + r) * kPitch + column];
        const float square = norms - 2 * product;
        if (!(square > tiling.least_share * norms + Gram::kLeastSquare &&
              norms < Gram::kMostSquare)) {
          close |= 1U << (r / kRowStride);
        }
        const float distance = norm.finish(square, {});
        if (tiling.mirrored) product = distance;
        static_cast<T*>(args.sink.data)[walk.offset] = narrow<T>(distance);
        if (sizeof(T) == 2 && args.sink.unrounded != nullptr) {
          static_cast<float*>(args.sink.unrounded)[walk.offset] = distance;
        }
      }
    });
    const int cell = column / kCell;
    int slot = close == 0 ? kMostRedone : atomicAdd(&buffer.close_count[cell], __popc(close));
    for (int r = start; close != 0 && slot < kMostRedone; r += kRowStride, close >>= 1) {
      if (close & 1) buffer.close[cell][slot++] = (first + r) * kSide + column;
    }
    __syncthreads();

    if (tiling.mirrored) {
      // Eight neighbouring threads write a sector of one mirrored row.
#pragma unroll 1
      for (int c = thread / 8; c < columns; c += kBlock / 8) {
        const int stop = count_below(first, rows, count_below(first + diagonal, c, kCell));
#pragma unroll 4
        for (int r = thread % 8; r < stop; r += 8) {
          store(args.sink, mirror_of(first + r, c),
                buffer.products[(first % kBufferRows + r) * kPitch + c]);
        }
      }
      __syncthreads();  // Close pairs are written again below, by other threads.
    }

#pragma unroll 1
    for (int c = on_diagonal ? first / kCell : 0; c * kCell < columns; ++c) {
      const int count = buffer.close_count[c];
      if (thread == 0) {
        const int64_t cell_row = (first_row + first) / kCell,
                      cell_column = first_column / kCell + c;
        tiling.cells(entry, cell_row, cell_column) = count > kMostRedone;
        if (tiling.mirrored) tiling.cells(entry, cell_column, cell_row) = count > kMostRedone;
      }
#pragma unroll 1
      for (int next = thread / kWave; next < count && count <= kMostRedone;
           next += kBlock / kWave) {
        const int r = buffer.close[c][next] / kSide, at = buffer.close[c][next] % kSide;
        const PairArgs& fresh = args_in_loop(args);
        const auto base = fresh.batch(entry);
        const int64_t a = base[0] + (first_row + r) * fresh.rows.row_stride;
        const int64_t b = base[1] + (first_column + at) * fresh.columns.row_stride;
        const float sum = redo_by_wave(fresh, a, b);
        if (lane_id() > 0) continue;
        const float distance = norm.trusts(sum, {}) ? norm.finish(sum, {})
                                                    : fresh.redo(a, b, 0, fresh.features, norm.p);
        store(args.sink, index_of(r, at), distance);
        if (tiling.mirrored) store(args.sink, mirror_of(r, at), distance);
      }
    }
  }
}

}  // namespace

void launch_gram_pairs(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                       const Cells& cells, void* workspace, const Queue& queue) {
  const auto [rows, columns] =
      split_points({problem.rows, problem.columns}, problem.is_symmetric(), problem.batch,
                   problem.features, problem.dtype, cells, workspace, queue);
  const int64_t tiles =
      PairTile{plan.gram_side, 0}.count(rows.count, columns.count, problem.is_symmetric());
  Tiling tiling{static_cast<uint32_t>(tiles),
                static_cast<uint32_t>(ceil_div(columns.count, plan.gram_side)),
                1,
                problem.is_symmetric(),
                problem.is_symmetric() && !problem.condensed,
                Gram::least_share(problem.features, problem.dtype),
                rows,
                columns,
                cells};
  const PairArgs args = PairArgs::of(problem, plan, sink, queue.limits);
  with_constant<2, 3>(Gram::parts(problem.dtype), [&]<int kParts>() {
    with_constant<kCell, 2 * kCell>(plan.gram_side, [&]<int kSide>() {
      constexpr int kStageBytes = 2 * SplitOperand<kParts, kSide, true>::kBytes;
      tiling.stages =
          pipeline_stages(2, kStageBytes, kThreadsPerUnit / kBlockOf<kSide>, queue.limits);
      const Grid grid{count_of(problem.batch) * tiles, kBlockOf<kSide>,
                      std::max<int>(tiling.stages * kStageBytes, sizeof(EpilogueBuffer<kSide>))};
      launch<gram_pairs_kernel<kParts, kSide>>(
          queue, grid, Euclidean<float>{{2}, problem.metric.squared}, tiling, args);
    });
  });
}

}  // namespace hipgrad::hip::distance
