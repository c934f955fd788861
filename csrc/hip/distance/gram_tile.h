// One tile of Euclidean distances on matrix cores: the product, its error check, and what becomes
// of the pairs that fail.
#pragma once

#include "hip/common/main_loop.h"
#include "hip/common/sums.h"
#include "hip/distance/gram_plan.h"
#include "hip/distance/pair_ops.h"
#include "hip/points/gram_square.h"
#include "hip/points/pair_sums.h"

namespace hipgrad::hip::distance {

// A block recomputes up to this many pairs of a cell. With more, the direct kernel is faster.
inline constexpr int kMostRecomputed = kGramCell * kGramCell / 16;

template <class PartType, int kPartCount, int kTileSide>
struct PairShape {
  using Part = PartType;
  using Real = RealOf<Part>;
  static constexpr int kParts = kPartCount, kSide = kTileSide, kDepth = 128 / sizeof(Part) / kParts;
  // Shared memory limits a compute unit to a few blocks. With only 64 KiB, each block needs twice
  // the threads to keep occupancy up.
  static constexpr int kThreads = (kSharedMemoryIsScarce ? 4 : 2) * kSide;
  // With two parts and a large tile, the two sets of accumulators leave registers for only one
  // block on a compute unit.
  static constexpr int kBlocks = kParts == 2 && kSide > kGramCell ? 1
                                 : sizeof(Part) == 8              ? 384 / kThreads
                                                                  : 512 / kThreads;
  using Operand = Parts<OperandTile<Part, kSide, kDepth, true>, kParts>;
  using Product =
      BlockProduct<Part, kSide, kSide, kThreads, sizeof(Part) == 2, TileOfNormals<Part>>;
  using Sums = HighAndLowSums<Product, kParts>;
  using Stages = Pipeline<2 * Operand::kBytes, kBlocks>;

  // The shared memory of the epilogue, which reuses the space of the pipeline's stages.
  struct Buffer {
    static constexpr int kPitch = kSide + 8, kCells = kSide / kGramCell;
    // If shared memory has room for the whole tile of squared distances, the accumulators'
    // registers are free during the stores.
    static constexpr int kRows = kSharedMemoryIsScarce ? kGramCell : kSide;

    Real squares[kRows * kPitch];
    PointNorm<Real> norms[2][kSide];
    // With anchors, the points' thresholds are here, and those in `norms` pass every pair.
    struct Anchored {
      int anchor;
      Real least;
    } anchored[2][kSide];
    int has_anchors;
    // For each cell, row by row: how many pairs failed the bound, and the first of those as
    // row * kSide + column.
    int close_count[kCells * kCells];
    uint16_t close[kCells * kCells][kMostRecomputed];

    static HIPGRAD_DEVICE int cell_of(int row, int column) {
      return row / kGramCell * kCells + column / kGramCell;
    }
    HIPGRAD_DEVICE bool is_crowded(int cell) const { return close_count[cell] > kMostRecomputed; }

    // Lists a pair that failed, and returns whether its cell still has room.
    HIPGRAD_DEVICE bool list(int row, int column) {
      const int cell = cell_of(row, column), slot = atomicAdd(&close_count[cell], 1);
      if (slot < kMostRecomputed) close[cell][slot] = static_cast<uint16_t>(row * kSide + column);
      return slot < kMostRecomputed;
    }
  };

  static int shared_bytes(const Stages& stages, const PartsLayout& layout) {
    return stages.shared_bytes(sizeof(Buffer), ceil_div(layout.pitch, kDepth));
  }
};

struct GramArgs {
  uint32_t splits, cells_down, cells_across;
  int pitch;
  bool triangular;  // whether only the upper triangle is computed
  bool mirrored;    // whether the lower triangle gets a copy of it
  bool vectorized;  // whether the points allow aligned vector loads
  bool keeps_ties;  // as in PairProblem
  int lanes_log2;   // of the lanes that recompute a pair
  Array<const void*, 2> parts, norms;
  Indexer<2> points;  // maps a batch entry to each side's first point in the workspace
  Anchors anchors;

  GramArgs(const PairProblem& problem, const PairPlan& plan, const GramWorkspace& stored,
           const Limits& limits)
      : splits(static_cast<uint32_t>(plan.splits)),
        cells_down(static_cast<uint32_t>(ceil_div(problem.rows.count, kGramCell))),
        cells_across(static_cast<uint32_t>(ceil_div(problem.columns.count, kGramCell))),
        pitch(static_cast<int>(stored.layout->pitch)),
        triangular(stored.layout->same),
        mirrored(triangular && !problem.condensed),
        vectorized(true),
        keeps_ties(problem.keeps_ties),
        points(stored.layout->point_strides(), limits),
        anchors(stored.anchors) {
    const PartsLayout& layout = *stored.layout;
    const int size = size_of(problem.dtype);
    const int64_t bytes = std::min(plan.features_per_split, problem.features) * size;
    lanes_log2 = log2_of(power_of_two_for(ceil_div(bytes, 4 * kVectorBytes), kMinWave));
    for (const int side : {0, 1}) {
      parts[side] = static_cast<const char*>(stored.parts) + layout.parts_at[side];
      norms[side] = static_cast<const char*>(stored.parts) + layout.norms_at[side];
      vectorized &= is_vectorized(layout.points[side], 0, kVectorBytes / size, problem.dtype, side,
                                  problem.batch);
    }
  }
};

// A block's tile. `layer` counts the splits of all batch entries.
template <class S>
struct GramTile {
  using Real = typename S::Real;
  using Buffer = typename S::Buffer;
  static constexpr int kSide = S::kSide;

  uint32_t layer, split, entry;
  int64_t first_row, first_column, first_feature, first_pair;
  int rows, columns;
  int diagonal;  // Pair (r, c) of the tile is computed if r + diagonal < c.
  bool on_diagonal;
  Array<int64_t, 2> first_points;  // of the entry, in the workspace

  HIPGRAD_DEVICE GramTile(const GramArgs& gram, const PairArgs& args, uint32_t of_layer,
                          Position corner)
      : layer(of_layer),
        split(layer % gram.splits),
        entry(layer / gram.splits),
        first_row(corner.row * kSide),
        first_column(corner.column * kSide),
        first_feature(split * args.features_per_split),
        first_pair(split * args.sink.split_stride + entry * args.pairs),
        rows(count_below(first_row, args.rows.count, kSide)),
        columns(count_below(first_column, args.columns.count, kSide)),
        on_diagonal(gram.triangular && corner.row == corner.column),
        first_points(gram.points(entry)) {
    diagonal = !on_diagonal ? -kSide : gram.mirrored ? -1 : 0;
  }

  static HIPGRAD_DEVICE Buffer& buffer() { return *S::Stages::template buffer<Buffer>(); }

  HIPGRAD_DEVICE int64_t index_of(const PairArgs& args, int r, int c) const {
    return first_pair + args.layout(first_row + r, first_column + c);
  }
  HIPGRAD_DEVICE int64_t mirror_of(const PairArgs& args, int r, int c) const {
    return first_pair + (first_column + c) * args.layout.row_stride + first_row + r;
  }
  // How many rows of the cell that starts at row `first` have a pair in column `c`.
  HIPGRAD_DEVICE int rows_of_column(int first, int c) const {
    return c < columns ? count_below(first, rows, count_below(first + diagonal, c, kGramCell)) : 0;
  }

  // Leaves the squared distances in `sums.high`, and the points' norms in the buffer. A pair that
  // fails the error bound gets -1. With anchors, those are the residuals' squared distances, which
  // are not checked yet.
  HIPGRAD_DEVICE void find_squares(typename S::Stages stages, const GramArgs& gram,
                                   const PairArgs& args, typename S::Sums& sums) const {
    using Part = typename S::Part;
    const int thread = threadIdx.x;
    const int64_t row_point = first_points[0] + first_row,
                  column_point = first_points[1] + first_column;
    const bool of_column = thread / kSide == 1;
    const int my_point = std::min(thread % kSide, (of_column ? columns : rows) - 1);
    const auto* norms = static_cast<const Real*>(of_column ? gram.norms[1] : gram.norms[0]);
    const int64_t my_item =
        ((of_column ? column_point : row_point) + my_point) * gram.splits + split;
    const auto mine = Vector<Real, 4>::load(norms + 4 * my_item).values();
    const int anchors = gram.anchors.count(layer);
    const auto view = [&](int side, int64_t point, int count) {
      const int64_t stride = S::kParts * gram.pitch;
      return TileView<Part>{
          static_cast<const Part*>(gram.parts[side]) + point * stride + first_feature, stride,
          count};
    };
    Loader loader{{view(0, row_point, rows), view(1, column_point, columns)}, gram.pitch};
    const int length =
        count_below(first_feature, gram.pitch, static_cast<int>(args.features_per_split));
    main_loop(stages, OneTile<S::kDepth>{length}, loader, sums);

    block_sync();
    const bool is_anchored = anchors > 1;
    if (thread == 0) buffer().has_anchors = is_anchored;
    if (thread < 2 * kSide) {
      buffer().norms[thread / kSide][thread % kSide] = {mine[0], mine[1], mine[2],
                                                        is_anchored ? -kInfinity<Real> : mine[3]};
    }
    if (thread < Buffer::kCells * Buffer::kCells) buffer().close_count[thread] = 0;
    block_sync();
    check(sums);
  }

  // Writes the points' anchors and thresholds to the buffer.
  HIPGRAD_DEVICE void note_anchors(const GramArgs& gram, const PairArgs& args) const {
    const int thread = thread_in_loop(), side = thread / kSide;
    if (side >= 2) return;
    const int64_t point = (side == 0 ? first_row : first_column) +
                          std::min(thread % kSide, (side == 0 ? rows : columns) - 1);
    const int64_t points = side == 0 ? args.rows.count : args.columns.count;
    const auto* norms = static_cast<const PointNorm<Real>*>(gram.norms[side]);
    buffer().anchored[side][thread % kSide] = {
        gram.anchors.members[side][layer * points + point].anchor,
        norms[(entry * points + point) * gram.splits + split].least};
  }

  // Adds the anchors' terms to the `squares` of the cells from row `first` on, and checks them. A
  // thread walks down a column.
  HIPGRAD_DEVICE void add_cross_terms(const GramArgs& gram, const PairArgs& args, Real* squares,
                                      int first) const {
    const int column = threadIdx.x % kSide, end = rows_of_column(first, column);
    const auto of_column = buffer().anchored[1][column];
    const auto terms = [&](int side) {
      return static_cast<const CrossTerm<Real>*>(gram.anchors.cross_terms[side]);
    };
    const int64_t first_anchor = int64_t{layer} * kMostAnchors;
    const auto* row_terms =
        terms(0) + (first_anchor + of_column.anchor) * args.rows.count + first_row + first;
    const auto* column_terms = terms(1) + first_anchor * args.columns.count + first_column + column;
#pragma unroll 4
    for (int r = threadIdx.x / kSide; r < end; r += S::kThreads / kSide) {
      const auto of_row = buffer().anchored[0][first + r];
      const CrossTerm<Real> a = row_terms[r], b = column_terms[of_row.anchor * args.columns.count];
      Real& value = squares[r * Buffer::kPitch + column];
      const Real times = of_row.anchor == of_column.anchor ? 1 : Real{kCrossThresholds};
      const Real least = times * (of_row.least + of_column.least) + (a.threshold + b.threshold);
      value = value == -1 ? -1 : checked(value + (a.value + b.value), least);
    }
  }

  // Sets the mark of the cell in row `first` and in cell column `c` of the tile.
  HIPGRAD_DEVICE void mark(const GramArgs& gram, uint8_t* marks, int first, int c,
                           bool value) const {
    const int64_t down = (first_row + first) / kGramCell, across = first_column / kGramCell + c;
    marks += int64_t{layer} * gram.cells_down * gram.cells_across;
    if (gram.triangular) marks[across * gram.cells_across + down] = gram.mirrored && value;
    marks[down * gram.cells_across + across] = value;
  }

  // Recomputes the listed pairs of all cells that are not crowded, from differences.
  HIPGRAD_DEVICE void recompute(const Euclidean<Real>& norm, const GramArgs& gram,
                                const PairArgs& pairs) const {
    int count = 0;
#pragma unroll
    for (int cell = 0; cell < Buffer::kCells * Buffer::kCells; ++cell) count += listed_in(cell);
    const int lanes = 1 << gram.lanes_log2;
#pragma unroll 1
    for (int first = wave_id() * kWave >> gram.lanes_log2; first < count;
         first += S::kThreads >> gram.lanes_log2) {
      const int next = first + (lane_id() >> gram.lanes_log2);
      const auto [r, c] = listed(std::min(next, count - 1));
      const PairArgs& args = args_in_loop(pairs);
      const PairOfRows pair = points_of(gram, args, r, c);
      const Real sum = squared_distance<Real>(pair, next < count, lanes);
      if (next >= count || (threadIdx.x & (lanes - 1)) > 0) continue;
      const Real distance =
          norm.is_in_range(sum, {})
              ? norm.finish(sum, {})
              : args.recompute(pair.a_offset - first_feature * pair.a_stride,
                               pair.b_offset - first_feature * pair.b_stride, first_feature,
                               first_feature + pair.features, norm.p);
      store(args.sink, index_of(args, r, c), distance);
      if (gram.mirrored) store(args.sink, mirror_of(args, r, c), distance);
    }
    if (!gram.keeps_ties || count == 0) return;

    // An equal column may be in a crowded cell, so these pairs need that kernel's order of terms.
    // It is slower here, and a sum of 0 is the same in any order.
    block_sync();
#pragma unroll 1
    for (int next = thread_in_loop(); next < count; next += S::kThreads) {
      const auto [r, c] = listed(next);
      const PairArgs& args = args_in_loop(pairs);
      Real& square = static_cast<Real*>(args.sink.data)[index_of(args, r, c)];
      if (square != 0)
        square = squared_distance_in_order<Real, kFoldTerms>(points_of(gram, args, r, c));
    }
  }

 private:
  struct Place {
    int row, column;
  };

  static HIPGRAD_DEVICE int listed_in(int cell) {
    return buffer().is_crowded(cell) ? 0 : buffer().close_count[cell];
  }

  // The listed pair with this number, counted over all cells that are not crowded.
  static HIPGRAD_DEVICE Place listed(int number) {
    int cell = 0;
    while (number >= listed_in(cell)) number -= listed_in(cell++);
    const int pair = buffer().close[cell][number];
    return {pair / kSide, pair % kSide};
  }

  // The two points of pair (r, c), over this tile's split.
  HIPGRAD_DEVICE PairOfRows points_of(const GramArgs& gram, const PairArgs& args, int r,
                                      int c) const {
    const auto base = args.batch(entry);
    const Points &a = args.rows, &b = args.columns;
    return {args.dtype,
            a.data,
            b.data,
            base[0] + (first_row + r) * a.row_stride + first_feature * a.feature_stride,
            base[1] + (first_column + c) * b.row_stride + first_feature * b.feature_stride,
            a.feature_stride,
            b.feature_stride,
            static_cast<int>(args.split_end(first_feature) - first_feature),
            gram.vectorized};
  }

  // Copies the parts of the tile's row points and column points.
  struct Loader {
    using A = typename S::Operand;
    using B = A;
    using Copies = BothCopies<PartsLoader<A, S::kThreads>, PartsLoader<B, S::kThreads>>;

    Array<TileView<typename S::Part>, 2> sides;
    int pitch;

    HIPGRAD_DEVICE void issue(Copies& copies, const OneTile<S::kDepth>& step,
                              const Stage<A, B>& stage) {
      sides[0].length = sides[1].length = step.depth();
      copies.a.issue(stage.a, sides[0], pitch, stage.wants_a);
      copies.b.issue(stage.b, sides[1], pitch, stage.wants_b);
      for (auto& side : sides.item) side.first += S::kDepth;
    }
  };

  // With float16 parts, only a point with a NaN gives NaN, which is then the right result.
  static HIPGRAD_DEVICE Real checked(Real square, Real least) {
    return (sizeof(Real) == 4 ? !(square <= least) : square > least) ? square : -1;
  }

  static HIPGRAD_DEVICE void check(typename S::Sums& sums) {
    using Product = typename S::Product;
    const auto& norms = buffer().norms;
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
          const Real square =
              S::kParts == 2 ? square_of(a, b, value, sums.low.at(place)) : square_of(a, b, value);
          value = checked(square, a.least + b.least);
        }
      }
    }
  }
};

// On the host: calls `f` with the shape for a format of parts, and tiles of kSide.
template <int kSide, class F>
void with_pair_shape(PartFormat format, F f) {
  if constexpr (kSide == kGramCell) {
    if (format.part == DType::kFloat64) return f(PairShape<double, 1, kSide>{});
  }
  format.count == 2 ? f(PairShape<Half, 2, kSide>{}) : f(PairShape<Half, 1, kSide>{});
}

}  // namespace hipgrad::hip::distance
