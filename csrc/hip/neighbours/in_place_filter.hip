// The first filter for a few queries of a half type. It multiplies the points as they are, so it
// reads the gallery once and copies nothing. It keeps the bounds of gram_bounds.h.
//
// A block takes one tile of queries, and loops over a few segments of the gallery. It sums each
// point's squared norm from the operands in shared memory. The kernel is bound by memory.
#include "hip/common/constants.h"
#include "hip/neighbours/gram_bounds.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kBlocks = 2, kDepth = 64;

template <class T>
using Operand = Parts<OperandTile<T, kTile, kDepth, true>>;
template <class T>
using Product = BlockProduct<T, kTile, kTile, kBlock, true, Tile<T>, true>;
using Stages = Pipeline<2 * Operand<Half>::kBytes, kBlocks, HeldBoundTerms>;
using Walk = RowOfTiles<kDepth>;

struct Args {
  int segments_per_block;
  uint32_t member_mask;
  BoundModel model;
  float truncation;  // a point's truncation error, over its squared norm
};

template <class T>
struct Loader {
  using A = Operand<T>;
  using B = A;
  using Copy = TileLoader<typename A::PartTile, kBlock>;
  using Copies = BothCopies<Copy, Copy>;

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

template <class T, bool kSigned>
struct Epilogue {
  const Args* args;
  Product<T>* product;
  Segments segments;
  bool idle;
  BoundsEpilogue<Product<T>, false, kSigned> bounds;
  RowSize<float> of_query{}, of_point{};

  HIPGRAD_DEVICE void on_operands(const Walk& step, Operand<T> queries, Operand<T> gallery) {
    if (step.tile == 0) measure(of_query, queries);
    measure(of_point, gallery);
  }

  HIPGRAD_DEVICE void after_tile(const Walk& step) {
    HeldBoundTerms& terms = Stages::kept();
    const GalleryTile& tile = bounds.tile();
    const int line = threadIdx.x / 2;
    const bool writes = threadIdx.x % 2 == 0;
    if (step.tile == 0) {
      const PointNorm<float> query = norm_of(of_query.take());
      if (writes) args->model.set_query(terms, line, query);
    }
    const PointNorm<float> point = norm_of(of_point.take());
    const bool exists = line < segments.tile(tile.segment, tile.number).points;
    float error = 0;
    if (writes)
      args->model.set_point(terms.gallery[tile.held], line, exists ? point : absent_point(), error);
    block_sync();
    // A point that is out of range has a factor of 0, whose product with its sum must not be NaN.
    if (!idle) {
      product->for_each([](auto /*place*/, float& sum) {
        sum = fmin(fmax(sum, -kLargest<float>), kLargest<float>);
      });
    }
    bounds.add(*product, terms, idle);
  }

 private:
  static HIPGRAD_DEVICE void measure(RowSize<float>& size, Operand<T> operand) {
    constexpr int kWidth = kVectorWidth<T>;
    const uint32_t thread = thread_in_loop();
    size.add<kDepth / kWidth / 2>([&](int index) {
      return operand[0].template along_k<kWidth>(thread / 2,
                                                 thread % 2 * kDepth / 2 + index * kWidth);
    });
  }

  HIPGRAD_DEVICE PointNorm<float> norm_of(RowSize<float> size) const {
    if (!(size.square < kMostSquare)) return {size.square, 0, 0, kInfinity<float>};
    return {size.square, 0, size.largest > 0 ? 1.0F : 0.0F,
            fma(size.square, args->truncation, kLeastSquare)};
  }
};

template <class T, bool kSigned>
HIPGRAD_KERNEL(kBlock, kBlocks)
in_place_filter_kernel(Slice<kBlock> slice, Stages stages, Args args, Chunk chunk, Search search) {
  Digits digits{slice.wait_and_group_by_chiplet().index};
  require_matrix_cores();
  const QueryTile tile(search, chunk, digits.take(chunk.tiles));
  const int first_segment = digits.rest * args.segments_per_block;
  if (first_segment == 0) tile.reset_lists(chunk);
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
  const int64_t roundings = kDepth / 2 + ceil_div(problem.features, kDepth) + 6;
  const Args args{
      segments_per_block, chunk.member_mask(), BoundModel(problem, roundings, 0, queue.limits),
      queue.limits.matrix_sum_loss * static_cast<float>(ceil_div(problem.features, 16))};
  const Stages stages(queue.limits);
  const Grid grid{int64_t{chunk.tiles} * ceil_div(chunk.segments(), segments_per_block), kBlock,
                  stages.shared_bytes()};
  with_half(problem.dtype, [&]<class T>(Tag<T>) {
    with_flag(problem.measure.kind == Measure::kInnerProduct, [&](auto is_signed) {
      launch<in_place_filter_kernel<T, is_signed>>(queue, grid, stages, args, chunk,
                                                   Search(problem, queue.limits));
    });
  });
}

}  // namespace hipgrad::hip::neighbours
