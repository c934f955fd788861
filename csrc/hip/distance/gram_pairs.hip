// Euclidean distances as |a|^2 + |b|^2 - 2ab, with the products on matrix cores. This suits many
// points on both sides with more than 16 features.
//
// A block takes a square tile of pairs and one split of the features. If a pair fails the error
// bound, as it does after catastrophic cancellation, a few lanes recompute it from differences. If
// a 64 x 64 "cell" of the tile has many such pairs, the block only marks the cell, for
// pair_tiles.hip. The kernel is bound by the stores, or from a few hundred features on by the
// matrix cores and the L2 cache.
//
// The products of parts are added in an order that is not symmetric in a and b. So for cdist(x, x)
// only the upper triangle is computed, and each distance is stored on both sides of the diagonal.
#include "hip/distance/gram_tile.h"

namespace hipgrad::hip::distance {
namespace {

struct PairTiling {
  uint32_t tiles, across;
  BandOrder<16> order;
  uint8_t* marks;
};

template <class Part, int kParts, int kSide, class S = PairShape<Part, kParts, kSide>>
HIPGRAD_KERNEL(S::kThreads, S::kBlocks)
gram_pairs_kernel(Slice<S::kThreads> slice, Euclidean<RealOf<Part>> norm, typename S::Stages stages,
                  PairTiling tiling, GramArgs gram, PairArgs args) {
  Digits digits{slice.wait_and_group_by_chiplet().index};
  require_matrix_cores();
  using Real = typename S::Real;
  using Buffer = typename S::Buffer;
  constexpr int kBlock = S::kThreads, kRowStride = kBlock / kSide, kCell = kGramCell;
  const int thread = threadIdx.x, column = thread % kSide;
  const uint32_t number = digits.take(tiling.tiles);
  const auto banded = tiling.order(number);
  const Position corner =
      gram.triangular ? triangle_position(number, tiling.across) : Position{banded[0], banded[1]};
  typename S::Sums sums;

  GramTile<S>(gram, args, digits.rest, corner).find_squares(stages, gram, args, sums);
  // The tile is described again, so that it takes no registers during the product.
  const auto again = [](int64_t index) { return uniform(opaque(static_cast<int>(index))); };
  const GramTile<S> tile(gram, args, again(digits.rest), {again(corner.row), again(corner.column)});
  Buffer& buffer = tile.buffer();
  sums.high.template store_to_shared<Buffer::kRows, Buffer::kPitch>(buffer.squares, 0);
  if (uniform(buffer.has_anchors)) tile.note_anchors(args_in_loop(gram), args_in_loop(args));

#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kCell) {
    if (Buffer::kRows < kSide && first > 0) {
      block_sync();
      sums.high.template store_to_shared<Buffer::kRows, Buffer::kPitch>(buffer.squares, first);
    }
    if (Buffer::kRows < kSide || first == 0) block_sync();
    Real* const squares = buffer.squares + first % Buffer::kRows * Buffer::kPitch;
    if (uniform(buffer.has_anchors)) {
      tile.add_cross_terms(args_in_loop(gram), args_in_loop(args), squares, first);
      block_sync();
    }

    // A thread walks down its column, kRowStride rows at a time.
    const int start = thread / kSide, end = tile.rows_of_column(first, column);
    Real least = 0;
    const auto store_column = [&]<class T, bool kUnrounded>() {
      ColumnWalk<uint32_t> walk(args.layout, tile.first_row + first + start, kRowStride);
      const int64_t index = tile.index_of(args, first + start, column);
      T* const target = static_cast<T*>(args.sink.data) + index;
      Real* const unrounded = static_cast<Real*>(args.sink.unrounded) + (kUnrounded ? index : 0);
#pragma unroll 8
      for (int r = start; r < end; r += kRowStride, walk.advance()) {
        const Real square = squares[r * Buffer::kPitch + column];
        least = fmin(least, square);
        const Real distance = norm.finish(square, {});
        target[walk.offset] = narrow<T>(distance);
        if (kUnrounded) unrounded[walk.offset] = distance;
      }
    };
    with_stored<Real>(args.sink.dtype, [&]<class T>(Tag<T>) {
      if constexpr (sizeof(T) == 2) {
        if (args.sink.unrounded != nullptr) return store_column.template operator()<T, true>();
      }
      store_column.template operator()<T, false>();
    });
    if (least < 0) {
      uint32_t failed = 0;  // a bit for each of this thread's rows
#pragma unroll 8
      for (int r = start; r < end; r += kRowStride)
        failed |= (squares[r * Buffer::kPitch + column] < 0 ? 1U : 0U) << r / kRowStride;
      while (failed != 0 && buffer.list(first + start + first_bit(failed) * kRowStride, column))
        failed &= failed - 1;
    }

    // Eight adjacent threads write consecutive elements of one mirrored row, which fill a 32-byte
    // sector in float32.
#pragma unroll 1
    for (int c = thread / 8; gram.mirrored && c < tile.columns; c += kBlock / 8) {
      const int stop = tile.rows_of_column(first, c);
#pragma unroll 4
      for (int r = thread % 8; r < stop; r += 8) {
        store(args.sink, tile.mirror_of(args, first + r, c),
              norm.finish(squares[r * Buffer::kPitch + c], {}));
      }
    }
    block_sync();  // Below, other threads overwrite the pairs that failed the error bound.

#pragma unroll 1
    for (int c = tile.on_diagonal ? first / kCell : 0; c * kCell < tile.columns; ++c) {
      const bool is_crowded = buffer.is_crowded(Buffer::cell_of(first, c * kCell));
      if (thread == 0) tile.mark(args_in_loop(gram), tiling.marks, first, c, is_crowded);
    }
  }
  tile.recompute(norm, args_in_loop(gram), args);
}

}  // namespace

void launch_gram_pairs(const PairProblem& problem, const PairPlan& plan,
                       const GramWorkspace& stored, const Sink& sink, const Queue& queue) {
  const PartsLayout& layout = *stored.layout;
  const int64_t rows = problem.rows.count, columns = problem.columns.count;
  const int64_t tiles = PairTile{plan.gram_side, 0}.count(rows, columns, layout.same);
  const int64_t across = ceil_div(columns, plan.gram_side);
  const PairTiling tiling{static_cast<uint32_t>(tiles),
                          static_cast<uint32_t>(across),
                          {ceil_div(rows, plan.gram_side), across},
                          stored.marks.data};
  const auto start = [&]<class S>(S /*shape*/) {
    const typename S::Stages stages(queue.limits);
    const Grid grid{count_of(problem.batch) * plan.splits * tiles, S::kThreads,
                    S::shared_bytes(stages, layout)};
    launch<gram_pairs_kernel<typename S::Part, S::kParts, S::kSide>>(
        queue, grid, Euclidean<typename S::Real>{{2}, problem.metric.squared}, stages, tiling,
        GramArgs(problem, plan, stored, queue.limits),
        PairArgs::of(problem, plan, sink, queue.limits));
  };
  plan.gram_side == kGramCell ? with_pair_shape<kGramCell>(layout.format, start)
                              : with_pair_shape<2 * kGramCell>(layout.format, start);
}

}  // namespace hipgrad::hip::distance
