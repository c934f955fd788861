// Euclidean distances as |a|^2 + |b|^2 - 2ab, with the products on matrix cores. This suits many
// points on both sides with more than 16 features.
//
// A block takes a square tile of pairs and one split of the features. If a pair fails the error
// bound, as it does after catastrophic cancellation, one wave recomputes it from differences. If a
// 64 x 64 "cell" of the tile has many such pairs, the block only marks the cell, and pair_tiles.hip
// then recomputes the marked cells. The kernel is bound by the stores, or from a few hundred
// features on by the matrix cores and the L2 cache.
//
// The products of parts are added in an order that is not symmetric in a and b. So for cdist(x, x)
// only the upper triangle is computed, and each distance is stored on both sides of the diagonal.
#include "hip/common/constants.h"
#include "hip/common/main_loop.h"
#include "hip/common/sums.h"
#include "hip/distance/gram_plan.h"
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kCell = kGramCell;
// A block's waves recompute up to this many pairs of a cell. That is enough for the cell's
// diagonal, whose distances are 0 in cdist(x, x).
constexpr int kMostRecomputed = kCell;

template <class Part, int kParts, int kTileSide>
struct Shape {
  using Real = RealOf<Part>;
  static constexpr int kSide = kTileSide, kDepth = 128 / sizeof(Part) / kParts;
  // Shared memory limits a compute unit to a few blocks. With only 64 KiB, each block needs twice
  // the threads to keep occupancy up.
  static constexpr int kThreads = (kSharedMemoryIsScarce ? 4 : 2) * kSide;
  // With two parts and a large tile, the two sets of accumulators leave registers for only one
  // block on a compute unit.
  static constexpr int kBlocks = kParts == 2 && kSide > kCell ? 1
                                 : sizeof(Part) == 8          ? 384 / kThreads
                                                              : 512 / kThreads;
  using Operand = Parts<OperandTile<Part, kSide, kDepth, true>, kParts>;
  using Product =
      BlockProduct<Part, kSide, kSide, kThreads, sizeof(Part) == 2, TileOfNormals<Part>>;
  using Stages = Pipeline<2 * Operand::kBytes, kBlocks>;
};

struct PairTiling {
  uint32_t tiles, splits, across;
  BandOrder<16> order;
  int pitch;
  bool triangular;  // whether only the upper triangle is computed
  bool mirrored;    // whether the lower triangle gets a copy of it
  Array<const void*, 2> parts, norms;
  Indexer<2> points;  // maps a batch entry to each side's first point in the workspace
  uint8_t* marks;
  uint32_t cells_down, cells_across;
};

// The shared memory of the epilogue, which reuses the space of the pipeline's stages.
template <class Real, int kSide>
struct EpilogueBuffer {
  static constexpr int kPitch = kSide + 8, kCells = kSide / kCell;
  // If shared memory has room for the whole tile of squared distances, the accumulators' registers
  // are free during the stores.
  static constexpr int kRows = kSharedMemoryIsScarce ? kCell : kSide;

  Real squares[kRows * kPitch];
  PointNorm<Real> norms[2][kSide];
  int close_count[kCells];
  int close[kCells][kMostRecomputed];  // the pairs that failed the bound, as row * kSide + column
};

// Copies the parts of the tile's row points and column points.
template <class S, class Part>
struct Loader {
  using A = typename S::Operand;
  using B = A;
  using Copies = BothCopies<PartsLoader<A, S::kThreads>, PartsLoader<B, S::kThreads>>;

  Array<TileView<Part>, 2> sides;
  int pitch;

  HIPGRAD_DEVICE void issue(Copies& copies, const OneTile<S::kDepth>& step,
                            const Stage<A, B>& stage) {
    sides[0].length = sides[1].length = step.depth();
    copies.a.issue(stage.a, sides[0], pitch, stage.wants_a);
    copies.b.issue(stage.b, sides[1], pitch, stage.wants_b);
    for (TileView<Part>& side : sides.item) side.first += S::kDepth;
  }
};

// Turns the products into squared distances, in `sums.high`. A pair that fails the error bound, or
// whose result is NaN, gets -1.
template <class Product, int kParts, class Real, int kSide>
HIPGRAD_DEVICE void square_distances(HighAndLowSums<Product, kParts>& sums,
                                     const PointNorm<Real> (&norms)[2][kSide]) {
#pragma unroll
  for (int j = 0; j < Product::kAcross; ++j) {
#pragma unroll
    for (int i = 0; i < Product::kDown; ++i) {
      limit_scheduling();
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const typename Product::Place place{i, j, e};
        const PointNorm<Real> a = norms[0][place.row()], b = norms[1][place.column()];
        Real& value = sums.high.at(place);
        const Real scale = -a.scale * b.scale;
        // The cancellation in |a|^2 - ab and in |b|^2 - ab happens inside an FMA, so only the small
        // result of each is rounded.
        Real square = fma(scale, value, a.high) + fma(scale, value, b.high);
        if (kParts == 2) square += fma(2 * scale, sums.low.at(place), a.low + b.low);
        value = square > a.least + b.least ? square : -1;
      }
    }
  }
}

// Recomputes one distance from differences. All lanes of a wave work on it together.
template <class Real>
HIPGRAD_DEVICE Real recompute_by_wave(const Euclidean<Real>& norm, const PairArgs& args,
                                      int64_t row, int64_t column, int64_t begin, int64_t end) {
  Real sum = 0;
  with_stored<Real>(args.dtype, [&]<class T>(Tag<T>) {
#pragma unroll 4
    for (int64_t k = begin + lane_id(); k < end; k += kWave) {
      const Real delta =
          widen(static_cast<const T*>(args.rows.data)[row + k * args.rows.feature_stride]) -
          widen(static_cast<const T*>(args.columns.data)[column + k * args.columns.feature_stride]);
      sum += delta * delta;
    }
  });
  sum = reduce_lanes(sum, kWave, Plus{});
  return norm.is_in_range(sum, {}) ? norm.finish(sum, {})
                                   : args.recompute(row, column, begin, end, norm.p);
}

template <class Part, int kParts, int kSide, class S = Shape<Part, kParts, kSide>>
HIPGRAD_KERNEL(S::kThreads, S::kBlocks)
gram_pairs_kernel(Slice<S::kThreads> slice, Euclidean<RealOf<Part>> norm, typename S::Stages stages,
                  PairTiling tiling, PairArgs args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  using Real = typename S::Real;
  using Buffer = EpilogueBuffer<Real, kSide>;
  constexpr int kBlock = S::kThreads, kRowStride = kBlock / kSide;
  const int thread = threadIdx.x;
  Digits digits{block.index};
  const uint32_t tile = digits.take(tiling.tiles), layer = digits.rest;
  const uint32_t split = digits.take(tiling.splits), entry = digits.rest;
  const auto banded = tiling.order(tile);
  const Position corner =
      tiling.triangular ? triangle_position(tile, tiling.across) : Position{banded[0], banded[1]};
  const int64_t first_row = corner.row * kSide, first_column = corner.column * kSide;
  const int rows = count_below(first_row, args.rows.count, kSide);
  const int columns = count_below(first_column, args.columns.count, kSide);
  const int64_t begin = split * args.features_per_split;

  const auto first_points = tiling.points(entry);
  const int64_t row_point = first_points[0] + first_row,
                column_point = first_points[1] + first_column;
  const bool of_column = thread / kSide == 1;
  const int my_point = std::min(thread % kSide, (of_column ? columns : rows) - 1);
  const auto* norms = static_cast<const Real*>(of_column ? tiling.norms[1] : tiling.norms[0]);
  const int64_t my_item =
      ((of_column ? column_point : row_point) + my_point) * tiling.splits + split;
  const auto my_norm = Vector<Real, 4>::load(norms + 4 * my_item).values();
  const auto view = [&](int side, int64_t point, int count) {
    const int64_t stride = kParts * tiling.pitch;
    return TileView<Part>{static_cast<const Part*>(tiling.parts[side]) + point * stride + begin,
                          stride, count};
  };
  Loader<S, Part> loader{{view(0, row_point, rows), view(1, column_point, columns)}, tiling.pitch};
  HighAndLowSums<typename S::Product, kParts> sums;
  const int length = count_below(begin, tiling.pitch, static_cast<int>(args.features_per_split));
  main_loop(stages, OneTile<S::kDepth>{length}, loader, sums);

  auto& buffer = *S::Stages::template buffer<Buffer>();
  block_sync();
  if (thread < 2 * kSide)
    buffer.norms[thread / kSide][thread % kSide] = {my_norm[0], my_norm[1], my_norm[2], my_norm[3]};
  block_sync();
  square_distances(sums, buffer.norms);
  sums.high.template store_to_shared<Buffer::kRows, Buffer::kPitch>(buffer.squares, 0);

  const int column = thread % kSide;
  // Pair (r, c) of the tile is computed if r + diagonal < c.
  const bool on_diagonal = tiling.triangular && corner.row == corner.column;
  const int diagonal = !on_diagonal ? -kSide : tiling.mirrored ? -1 : 0;
  const int64_t first_pair = split * args.sink.split_stride + entry * args.pairs;
  const auto index_of = [&](int r, int c) {
    return first_pair + args.layout(first_row + r, first_column + c);
  };
  const auto mirror_of = [&](int r, int c) {
    return first_pair + (first_column + c) * args.layout.row_stride + first_row + r;
  };
#pragma unroll 1
  for (int first = 0; first < rows; first += kCell) {
    if (first > 0) block_sync();
    if (Buffer::kRows < kSide && first > 0)
      sums.high.template store_to_shared<Buffer::kRows, Buffer::kPitch>(buffer.squares, first);
    if (thread < Buffer::kCells) buffer.close_count[thread] = 0;
    block_sync();
    Real* const squares = buffer.squares + first % Buffer::kRows * Buffer::kPitch;

    // A thread walks down its column, kRowStride rows at a time.
    const int end = column < columns
                        ? count_below(first, rows, count_below(first + diagonal, column, kCell))
                        : 0;
    const int start = thread / kSide;
    Real least = 0;
    const auto store_column = [&]<class T, bool kUnrounded>() {
      ColumnWalk<uint32_t> walk(args.layout, first_row + first + start, kRowStride);
      const int64_t index = index_of(first + start, column);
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
    const int cell = column / kCell;
#pragma unroll 1
    for (int r = start; least < 0 && r < end; r += kRowStride) {
      if (squares[r * Buffer::kPitch + column] >= 0) continue;
      const int slot = atomicAdd(&buffer.close_count[cell], 1);
      if (slot >= kMostRecomputed) break;
      buffer.close[cell][slot] = (first + r) * kSide + column;
    }

    // Eight adjacent threads write consecutive elements of one mirrored row, which fill a 32-byte
    // sector in float32.
#pragma unroll 1
    for (int c = thread / 8; tiling.mirrored && c < columns; c += kBlock / 8) {
      const int stop = count_below(first, rows, count_below(first + diagonal, c, kCell));
#pragma unroll 4
      for (int r = thread % 8; r < stop; r += 8)
        store(args.sink, mirror_of(first + r, c), norm.finish(squares[r * Buffer::kPitch + c], {}));
    }
    block_sync();  // Below, other threads overwrite the pairs that failed the error bound.

#pragma unroll 1
    for (int c = on_diagonal ? first / kCell : 0; c * kCell < columns; ++c) {
      const int count = buffer.close_count[c];
      if (thread == 0) {
        const PairTiling& fresh = args_in_loop(tiling);
        const int64_t down = (first_row + first) / kCell, across = first_column / kCell + c;
        uint8_t* marks = fresh.marks + int64_t{layer} * fresh.cells_down * fresh.cells_across;
        if (fresh.triangular)
          marks[across * fresh.cells_across + down] = fresh.mirrored && count > kMostRecomputed;
        marks[down * fresh.cells_across + across] = count > kMostRecomputed;
      }
#pragma unroll 1
      for (int next = thread / kWave; next < count && count <= kMostRecomputed;
           next += kBlock / kWave) {
        const int r = buffer.close[c][next] / kSide, at = buffer.close[c][next] % kSide;
        const PairArgs& fresh = args_in_loop(args);
        const auto base = fresh.batch(entry);
        const Real distance =
            recompute_by_wave(norm, fresh, base[0] + (first_row + r) * fresh.rows.row_stride,
                              base[1] + (first_column + at) * fresh.columns.row_stride, begin,
                              fresh.split_end(begin));
        if (lane_id() > 0) continue;
        store(args.sink, index_of(r, at), distance);
        if (tiling.mirrored) store(args.sink, mirror_of(r, at), distance);
      }
    }
  }
}

}  // namespace

void launch_gram_pairs(const PairProblem& problem, const PairPlan& plan, const PartsLayout& layout,
                       const Sink& sink, const Marks& marks, void* workspace, const Queue& queue) {
  const int64_t rows = problem.rows.count, columns = problem.columns.count;
  const int64_t tiles = PairTile{plan.gram_side, 0}.count(rows, columns, layout.same);
  const char* base = static_cast<const char*>(workspace);
  const int64_t across = ceil_div(columns, plan.gram_side);
  const PairTiling tiling{static_cast<uint32_t>(tiles),
                          static_cast<uint32_t>(plan.splits),
                          static_cast<uint32_t>(across),
                          {ceil_div(rows, plan.gram_side), across},
                          static_cast<int>(layout.pitch),
                          layout.same,
                          layout.same && !problem.condensed,
                          {base + layout.parts_at[0], base + layout.parts_at[1]},
                          {base + layout.norms_at[0], base + layout.norms_at[1]},
                          Indexer<2>(layout.point_strides(), queue.limits),
                          marks.data,
                          static_cast<uint32_t>(ceil_div(rows, kCell)),
                          static_cast<uint32_t>(ceil_div(columns, kCell))};
  const auto launch_shape = [&]<class Part, int kParts, int kSide>() {
    using S = Shape<Part, kParts, kSide>;
    using Real = typename S::Real;
    const typename S::Stages stages(queue.limits);
    const Grid grid{count_of(problem.batch) * plan.splits * tiles, S::kThreads,
                    stages.shared_bytes(sizeof(EpilogueBuffer<Real, kSide>),
                                        ceil_div(layout.pitch, S::kDepth))};
    launch<gram_pairs_kernel<Part, kParts, kSide>>(
        queue, grid, Euclidean<Real>{{2}, problem.metric.squared}, stages, tiling,
        PairArgs::of(problem, plan, sink, queue.limits));
  };
  if (problem.dtype == DType::kFloat64) return launch_shape.operator()<double, 1, kCell>();
  with_constant<1, 2>(layout.format.count, [&]<int kParts>() {
    with_constant<kCell, 2 * kCell>(plan.gram_side, [&]<int kSide>() {
      launch_shape.template operator()<Half, kParts, kSide>();
    });
  });
}

}  // namespace hipgrad::hip::distance
