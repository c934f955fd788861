// Computes a value for each pair, when there are many points on both sides.
//
// A block takes a square tile of pairs and one split of the features, which it stages in shared
// memory one step at a time. A thread keeps 8 x 4 accumulators in registers (4 x 2 in small tiles),
// so that twelve vector reads of shared memory feed 128 terms. A thread's pairs are interleaved
// with its neighbours' pairs, which makes both those reads and the global stores contiguous. The
// kernel is bound by arithmetic, or by the stores if there are very few features.
#include "hip/distance/marks.h"
#include "hip/distance/pair_ops.h"
#include "hip/distance/pair_patch.h"
#include "hip/points/staged_points.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kBlocks = 4;  // resident blocks per compute unit

struct Tiling {
  // `tiles` counts the tiles of one batch entry, and `across` the tiles in one row of tiles.
  uint32_t splits, tiles, across;
  bool rows_vectorized, columns_vectorized;
};

template <class Op, bool kSmall>
inline constexpr PairTile kTileOf = PairTile::of(sizeof(typename Op::Real), Op::kCostly || kSmall);

// Computes one tile for one split. `corner` is the tile's position, in units of tiles. With
// `only_failed`, it replaces only the negative squares that gram_pairs.hip left.
template <class Op, bool kSmall>
HIPGRAD_DEVICE void do_tile(const Op& op, const Tiling& tiling, const PairArgs& args,
                            uint32_t entry, uint32_t split, Position corner,
                            bool only_failed = false) {
  using Real = typename Op::Real;
  constexpr int kSide = kTileOf<Op, kSmall>.side;
  // With only 64 KiB of shared memory, a large tile or an op with directions stages half as many
  // features at once, so that enough blocks fit on a compute unit.
  constexpr bool kHalves = kSharedMemoryIsScarce && (kSide > 32 || Op::kPlanes > 1);
  constexpr int kStep = kTileOf<Op, kSmall>.step / (kHalves ? 2 : 1);
  constexpr int kRowStride = PairTile::kRowThreads, kColumnStride = PairTile::kColumnThreads;
  constexpr int kRows = kSide / kRowStride, kColumns = kSide / kColumnStride;
  constexpr int kPairs = kRows * kColumns;
  using Staged = StagedPoints<Real, kSide, kStep, kThreads>;
  struct Shared {
    Staged rows[Op::kPlanes], columns[Op::kPlanes];
  };
  Shared& staged = shared<Shared>();

  const int64_t first_row = corner.row * kSide, first_column = corner.column * kSide;
  const int rows = count_below(first_row, args.rows.count, kSide);
  const int columns = count_below(first_column, args.columns.count, kSide);
  const auto base = args.batch.in_less_code(entry);
  const int64_t row_offset = base[0] + first_row * args.rows.row_stride;
  const int64_t column_offset = base[1] + first_column * args.columns.row_stride;
  const int64_t begin = split * args.features_per_split, end = args.split_end(begin);

  // These map each of this thread's pairs q to its place in the tile.
  const int my_row = threadIdx.x / kColumnStride, my_column = threadIdx.x % kColumnStride;
  const auto row_of = [&](int q) { return my_row + q / kColumns * kRowStride; };
  const auto column_of = [&](int q) { return my_column + q % kColumns * kColumnStride; };
  const auto present = [&] {
    using Mine = PairPatch<kRows, kColumns, kRowStride, kColumnStride>;
    const bool on_diagonal = args.layout.condensed && corner.row == corner.column;
    return Mine::present(rows - my_row, columns - my_column,
                         on_diagonal ? my_column - my_row : Mine::kNoDiagonal);
  };
  const PairLayout layout{args.layout.row_stride, 1, args.layout.condensed};
  const auto index_of = [&](int q) {
    return entry * args.pairs + layout(first_row + row_of(q), first_column + column_of(q));
  };

  const auto sweep = [&]<class Combine>(Combine combine, auto add) {
    Array<Real, kPairs> total{}, recent{};
    for (int64_t k = begin; k < end; k += kStep) {
      const int features = count_below(k, end, kStep);
      const Patch row_patch{row_offset + k * args.rows.feature_stride, rows, features,
                            tiling.rows_vectorized};
      const Patch column_patch{column_offset + k * args.columns.feature_stride, columns, features,
                               tiling.columns_vectorized};
      block_sync();
#pragma unroll 1
      for (int plane = 0; plane < Op::kPlanes; ++plane) {
        staged.rows[plane].stage(args.rows.plane(plane), args.dtype, args.rows, row_patch);
        staged.columns[plane].stage(args.columns.plane(plane), args.dtype, args.columns,
                                    column_patch);
      }
      await_copies();
      block_sync();

      with_constant_p(op.norm, [&](const auto& norm) {
#pragma unroll 1
        for (int feature = 0; feature < features; feature += Staged::kWidth) {
          typename Staged::Features a[Op::kPlanes], b[Op::kPlanes][kColumns];
#pragma unroll
          for (int plane = 0; plane < Op::kPlanes; ++plane) {
#pragma unroll
            for (int c = 0; c < kColumns; ++c)
              b[plane][c] = staged.columns[plane].vector(column_of(c), feature);
          }
#pragma unroll
          for (int first = 0; first < kPairs; first += kColumns) {
            limit_scheduling();
#pragma unroll
            for (int plane = 0; plane < Op::kPlanes; ++plane)
              a[plane] = staged.rows[plane].vector(row_of(first), feature);
#pragma unroll
            for (int e = 0; e < Staged::kWidth; ++e) {
#pragma unroll
              for (int c = 0; c < kColumns; ++c) {
                Real motion = 1;
#pragma unroll
                for (int plane = 1; plane < Op::kPlanes; ++plane)
                  motion *= a[plane][e] - b[plane][c][e];
                recent[first + c] =
                    add(norm, first + c, recent[first + c], a[0][e] - b[0][c][e], motion);
              }
            }
          }
        }
      });

      if (std::is_same_v<Combine, Plus> && (k + kStep) % kFoldTerms == 0 && k + kStep < end) {
#pragma unroll
        for (int q = 0; q < kPairs; ++q) fold(total[q], recent[q]);
      }
    }
#pragma unroll
    for (int q = 0; q < kPairs; ++q) total[q] = combine(total[q], recent[q]);
    return total;
  };
  const auto saved = [&](int q) { return present() >> q & 1 ? args.saved<Real>(index_of(q)) : 0; };
  const auto pairs = op.template run<kPairs>(sweep, saved);

  const Sink& sink = args.sink;
  const int64_t split_offset = split * sink.split_stride;
  const uint32_t all = present();
  uint32_t stored = all;
#pragma unroll 8
  for (int q = 0; q < (only_failed ? kPairs : 0); ++q) {
    const Real* const squares = static_cast<const Real*>(sink.data) + split_offset;
    const Real square = (all >> q & 1) != 0 ? squares[index_of(q)] : 0;
    if (!(square < 0)) stored &= ~(1U << q);
  }
  const auto store_all = [&]<class T>(T* target) {
    ColumnWalk<int64_t> walk(layout, first_row + my_row, kRowStride);
    target += split_offset + index_of(0);
#pragma unroll
    for (int first = 0; first < kPairs; first += kColumns, walk.advance()) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const T rounded = narrow<T>(pairs.value[first + c]);
        if ((stored >> (first + c) & 1) != 0) target[walk.offset + c * kColumnStride] = rounded;
      }
    }
  };
  with_stored<Real>(sink.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2) store_all(static_cast<T*>(sink.data));
  });
  if (void* wide = size_of(sink.dtype) == 2 ? sink.unrounded : sink.data)
    store_all(static_cast<Real*>(wide));

  // Pairs whose sums overflowed or underflowed are computed again.
  const uint32_t failed = pairs.out_of_range & stored;
#pragma unroll 1
  for (int q = 0; q < kPairs && failed >> q != 0; ++q) {
    if ((failed >> q & 1) == 0) continue;
    store(sink, split_offset + index_of(q),
          args.recompute(row_offset + row_of(q) * args.rows.row_stride,
                         column_offset + column_of(q) * args.columns.row_stride, begin, end,
                         op.norm.p));
  }
}

template <class Op, bool kSmall>
HIPGRAD_KERNEL(kThreads, kBlocks)
pair_tiles_kernel(Slice<kThreads> slice, Op op, Tiling tiling, PairArgs args) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const uint32_t split = digits.take(tiling.splits), tile = digits.take(tiling.tiles);
  do_tile<Op, kSmall>(op, tiling, args, digits.rest, split,
                      args.layout.condensed ? triangle_position(tile, tiling.across)
                                            : Position{tile / tiling.across, tile % tiling.across});
}

// The number of tiles along one side of a cell, the square of pairs that gram_pairs.hip can mark
// for recomputation.
template <class Op>
inline constexpr int kPerCell = kGramCell / kTileOf<Op, false>.side;

template <class Op>
HIPGRAD_KERNEL(kThreads, kBlocks)
marked_pair_tiles_kernel(Slice<kThreads> slice, Op op, MarkedItems items, Divider by_cells,
                         bool only_failed, Tiling tiling, PairArgs args) {
  items.for_each(slice.wait_for_previous_kernel(), [&](int64_t item) {
    constexpr int kEach = kPerCell<Op>, kSide = kTileOf<Op, false>.side;
    const Tiling& fresh = args_in_loop(tiling);
    const PairArgs& pairs = args_in_loop(args);
    const Divider::Result position = args_in_loop(by_cells)(item / (kEach * kEach));
    Digits layer{static_cast<uint32_t>(position.quotient)};
    const auto cell = static_cast<uint32_t>(position.remainder);
    const Position corner{cell / fresh.across * kEach + item / kEach % kEach,
                          cell % fresh.across * kEach + item % kEach};
    if (corner.row * kSide >= pairs.rows.count || corner.column * kSide >= pairs.columns.count ||
        (pairs.layout.condensed && corner.row > corner.column)) {
      return;
    }
    const uint32_t split = layer.take(fresh.splits);
    do_tile<Op, false>(op, fresh, pairs, layer.rest, split, corner, only_failed);
  });
}

Tiling tiling_of(const PairProblem& problem, const PairPlan& plan, int side) {
  const auto vectorized = [&](const Points& points, size_t operand) {
    return is_vectorized(points, problem.features, kVectorBytes / size_of(real_of(problem.dtype)),
                         problem.dtype, operand, problem.batch);
  };
  return {static_cast<uint32_t>(plan.splits),
          static_cast<uint32_t>(PairTile{side, 0}.count(problem.rows.count, problem.columns.count,
                                                        problem.condensed)),
          static_cast<uint32_t>(ceil_div(problem.columns.count, side)), vectorized(problem.rows, 0),
          vectorized(problem.columns, 1)};
}

}  // namespace

void launch_pair_tiles(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                       const Queue& queue) {
  const auto launch_op = [&]<bool kSmall, class Op>(Op op) {
    const Tiling tiling = tiling_of(problem, plan, kTileOf<Op, kSmall>.side);
    launch<pair_tiles_kernel<Op, kSmall>>(
        queue, {count_of(problem.batch) * tiling.tiles * plan.splits, kThreads}, op, tiling,
        PairArgs::of(problem, plan, sink, queue.limits));
  };
  with_pair_op(problem, [&]<class Op>(Op op) {
    if constexpr (std::is_same_v<Op, Distance<Euclidean<float>>>) {
      if (plan.small_tiles) return launch_op.template operator()<true>(op);
    }
    launch_op.template operator()<false>(op);
  });
}

void launch_marked_pair_tiles(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                              const Marks& marks, const Queue& queue) {
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    using Op = Distance<Euclidean<Real>>;
    const MarkedItems items(marks, kPerCell<Op> * kPerCell<Op>, kBlocks, queue.limits);
    const int64_t cells = marks.count / (count_of(problem.batch) * plan.splits);
    launch<marked_pair_tiles_kernel<Op>>(
        queue, {items.blocks, kThreads}, Op{{{2}, problem.metric.squared}}, items,
        Divider(cells, marks.count, queue.limits), problem.keeps_ties,
        tiling_of(problem, plan, kGramCell), PairArgs::of(problem, plan, sink, queue.limits));
  });
}

}  // namespace hipgrad::hip::distance
