// The first filter for a few queries of a half type. It multiplies the points as they are, so it
// reads the gallery once and copies nothing. It keeps the bounds of gram_bounds.h.
//
// A block takes one tile of queries, and loops over a few segments of the gallery. It sums each
// point's squared norm from the operands in shared memory. The kernel is bound by memory.
#include "hip/common/constants.h"
#include "hip/neighbours/gram_bounds.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kBlocks = 2, kMostDepth = 64;
// RDNA has too few registers for the copies of a deeper step.
constexpr int kDepth = kSharedMemoryIsScarce && kWave == 32 ? kMostDepth / 2 : kMostDepth;

template <class T, int kRows>
using Operand = Parts<OperandTile<T, kRows, kDepth, true>>;
template <class T>
using Product = BlockProduct<T, kLeanRows, kTile, kLeanThreads, true, Tile<T>, true>;
using Stages = Pipeline<(kLeanRows + kTile) * kMostDepth * sizeof(Half), kBlocks, HeldBoundTerms>;
using Walk = RowOfTiles<kDepth>;

struct Args {
  int blocks_per_tile, segments_per_block;
  uint32_t member_mask;
  BoundModel model;
  float truncation;  // a point's truncation error, over its squared norm
};

template <class T>
struct Loader {
  using A = Operand<T, kLeanRows>;
  using B = Operand<T, kTile>;
  using Copies = BothCopies<TileLoader<typename A::PartTile, kLeanThreads>,
                            TileLoader<typename B::PartTile, kLeanThreads>>;

  TileView<T> queries;
  const T* gallery;
  int64_t row_stride;
  Segments segments;
  GalleryTile tile;

  HIPGRAD_DEVICE void issue(Copies& copies, const Walk& step, const Stage<A, B>& stage) {
    const Segments::Tile points = segments.tile(tile.segment, tile.number);
    copies.b.issue(stage.b[0],
                   {gallery + points.first_point * row_stride + step.k,
                    segments.count() * row_stride, std::max(points.points, 1), step.depth()},
                   stage.wants_b);
    copies.a.issue(stage.a[0],
                   {queries.first + step.k, queries.line_stride, queries.lines, step.depth()},
                   stage.wants_a);
    if (step.ends_tile()) tile.advance(segments.tiles());
  }
};

// The squared norm and the largest magnitude of a row, which one thread sums.
struct RowSize {
  float square = 0, largest = 0;

  template <class Rows>
  HIPGRAD_DEVICE void add(Rows rows, int row) {
    constexpr int kWidth = kVectorWidth<Half>;
    Array<float, 2> parts{};
#pragma unroll
    for (int k = 0; k < kDepth; k += kWidth) {
      const auto vector = rows[0].template along_k<kWidth>(row, k);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        parts[e % 2] = fma(vector[e], vector[e], parts[e % 2]);
        largest = fmax(largest, fabs(vector[e]));
      }
    }
    square += parts[0] + parts[1];
  }

  HIPGRAD_DEVICE PointNorm<float> norm(float truncation) const {
    if (!(square < kMostSquare)) return {square, 0, 0, kInfinity<float>};
    return {square, 0, largest > 0 ? 1.0F : 0.0F, fma(square, truncation, kLeastSquare)};
  }
};

template <class T, bool kSigned>
struct Epilogue {
  const Args* args;
  Product<T>* product;
  Segments segments;
  bool idle;
  BoundsEpilogue<Product<T>, false, kSigned> bounds;
  RowSize of_query{}, of_point{};

  // The last threads take the gallery's points, since with few queries they have no products.
  static HIPGRAD_DEVICE int line() { return kLeanThreads - 1 - thread_in_loop(); }

  HIPGRAD_DEVICE void on_operands(const Walk& step, Operand<T, kLeanRows> queries,
                                  Operand<T, kTile> gallery) {
    if (step.tile == 0 && threadIdx.x < kLeanRows) of_query.add(queries, thread_in_loop());
    if (line() < kTile) of_point.add(gallery, line());
  }

  HIPGRAD_DEVICE void after_tile(const Walk& step) {
    HeldBoundTerms& terms = Stages::kept();
    const GalleryTile& tile = bounds.tile();
    if (step.tile == 0 && threadIdx.x < kLeanRows)
      args->model.set_query(terms, threadIdx.x, of_query.norm(args->truncation));
    if (line() < kTile) {
      const bool exists = line() < segments.tile(tile.segment, tile.number).points;
      float error = 0;
      args->model.set_point(terms.gallery[tile.held], line(),
                            exists ? of_point.norm(args->truncation) : absent_point(), error);
    }
    of_point = {};
    block_sync();
    // A point that is out of range has a factor of 0, whose product with its sum must not be NaN.
    if (!idle) {
      product->for_each([](auto /*place*/, float& sum) {
        sum = fmin(fmax(sum, -kLargest<float>), kLargest<float>);
      });
    }
    bounds.add(*product, terms, idle);
  }
};

template <class T, bool kSigned>
HIPGRAD_KERNEL(kBlock, kBlocks)
in_place_filter_kernel(Slice<kBlock> slice, Stages stages, Args args, Chunk chunk, Search search) {
  Digits digits{slice.wait_and_group_by_chiplet().index};
  require_matrix_cores();
  const int first_row = digits.take(args.blocks_per_tile) * kLeanRows;
  QueryTile tile(search, chunk, digits.take(chunk.tiles));
  const int first_segment = digits.rest * args.segments_per_block;
  if (first_segment == 0 && first_row == 0) tile.reset_lists(chunk);
  tile.narrow(first_row, kLeanRows);
  if (tile.rows == 0) return;

  const Segments segments(tile.points, chunk.segments());
  const int own = count_below(first_segment, segments.count(), args.segments_per_block);
  const T* queries = static_cast<const T*>(search.queries.data) + tile.query_offset +
                     tile.first_row * search.queries.row_stride;
  Loader<T> loader{{queries, search.queries.row_stride, tile.rows},
                   static_cast<const T*>(search.gallery.data) + tile.gallery_offset,
                   search.gallery.row_stride,
                   segments,
                   {first_segment}};
  Product<T> product;
  const bool idle = uniform(Product<T>::lies_past(tile.rows, kTile)) != 0;
  main_loop(stages, Walk{own * segments.tiles(), search.features}, loader, product,
            Epilogue<T, kSigned>{&args,
                                 &product,
                                 segments,
                                 idle,
                                 {chunk, tile, args.member_mask, first_segment, segments.tiles()}},
            idle);
}

}  // namespace

void launch_in_place_filter(const Problem& problem, const Chunk& chunk, int segments_per_block,
                            const Queue& queue) {
  // This counts the roundings in a thread's sum for one step, in its sum over the steps, and in
  // forming a pair's value.
  const int64_t roundings = kMostDepth / 2 + ceil_div(problem.features, kMostDepth / 2) + 7;
  const Args args{
      ceil_div(count_below(0, problem.queries.count, kTile), kLeanRows), segments_per_block,
      chunk.member_mask(), BoundModel(problem, roundings, 0, queue.limits),
      queue.limits.matrix_sum_loss * static_cast<float>(ceil_div(problem.features, 16))};
  const Stages stages(queue.limits);
  const Grid grid{
      int64_t{args.blocks_per_tile} * chunk.tiles * ceil_div(chunk.segments(), segments_per_block),
      lean_threads(queue.limits), stages.shared_bytes()};
  with_half(problem.dtype, [&]<class T>(Tag<T>) {
    with_flag(problem.measure.kind == Measure::kInnerProduct, [&](auto is_signed) {
      launch<in_place_filter_kernel<T, is_signed>>(queue, grid, stages, args, chunk,
                                                   Search(problem, queue.limits));
    });
  });
}

}  // namespace hipgrad::hip::neighbours
