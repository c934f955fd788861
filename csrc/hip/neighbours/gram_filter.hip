// The first filter for points with many features. It takes one product of their parts, which are
// scaled float16 approximations, and keeps lower bounds on the distances (gram_bounds.h).
//
// A block takes one tile of queries, and loops over a few segments of the gallery. With many
// features the kernel is bound by the matrix cores and the L2 cache, and with few features by the
// comparisons in the epilogue.
#include <cmath>

#include "hip/common/constants.h"
#include "hip/neighbours/gram_bounds.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kBlocks = 2;

template <int kDepth>
using OperandOf = Parts<OperandTile<Half, kTile, kDepth, true>>;
using Product = BlockProduct<Half, kTile, kTile, kBlock, true, TileOfNormals<Half>, true>;

struct FilterTerms {
  HeldBoundTerms bounds;
  HeldGaps gaps;
  int is_anchored;
};

template <int kDepth>
using Stages = Pipeline<2 * OperandOf<kDepth>::kBytes, kBlocks, FilterTerms>;

struct Args {
  int segments_per_block;
  uint32_t member_mask;
  BoundModel model;
  PartsArgs stored;
  Anchors anchors;
};

// Copies the parts of the queries and of each gallery tile in turn, and writes their terms.
template <int kDepth>
class Loader {
 public:
  using A = OperandOf<kDepth>;
  using B = A;
  using Copies = BothCopies<TileLoader<typename A::PartTile, kBlock>,
                            typename GalleryParts<B, kBlock>::Copies>;

  // `first_points` are the first query of the block and the first gallery point of its entry.
  HIPGRAD_DEVICE Loader(const Args& args, int64_t entry, int rows, Array<int64_t, 2> first_points,
                        Segments segments, int first_segment)
      : args_(args),
        queries_(args.stored.parts[0] + first_points[0] * args.stored.pitch),
        rows_(rows),
        gallery_(args.stored, first_points[1], segments, first_segment) {
    if (const int thread = threadIdx.x; thread < kTile) {
      FilterTerms& terms = Stages<kDepth>::kept();
      const int64_t query = first_points[0] + std::min(thread, rows - 1);
      const bool is_anchored = args.anchors.count(entry) > 1;
      args.model.set_query(terms.bounds, thread, args.stored.norms[0][query]);
      if (is_anchored) terms.gaps.queries[thread] = HeldGaps::of(args.anchors.members[0][query]);
      if (thread == 0) terms.is_anchored = is_anchored;
    }
  }

  HIPGRAD_DEVICE void issue(Copies& copies, const RowOfTiles<kDepth>& step,
                            const Stage<A, B>& stage) {
    gallery_.issue(copies.b, step, stage.b, stage.wants_b,
                   [&](const GalleryTile& tile, const PointNorm<float>& norm, int64_t point) {
                     FilterTerms& terms = Stages<kDepth>::kept();
                     if (tile.number == 0) largest_error_ = 0;
                     args_.model.set_point(terms.bounds.gallery[tile.held], threadIdx.x, norm,
                                           largest_error_);
                     if (terms.is_anchored)
                       terms.gaps.gallery[tile.held][threadIdx.x] =
                           HeldGaps::of(args_.anchors.members[1][point]);
                   });
    copies.a.issue(stage.a[0], {queries_ + step.k, args_.stored.pitch, rows_, step.depth()},
                   stage.wants_a);
  }

 private:
  const Args& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const Half* queries_;
  int rows_;
  GalleryParts<B, kBlock> gallery_;
  float largest_error_ = 0;
};

template <int kDepth, bool kSpans, bool kSigned>
struct Epilogue {
  const Product* product;
  BoundsEpilogue<Product, kSpans, kSigned> bounds;

  HIPGRAD_DEVICE void after_tile(const RowOfTiles<kDepth>& /*step*/) {
    const FilterTerms& terms = Stages<kDepth>::kept();
    bounds.add(*product, terms.bounds, false, uniform(terms.is_anchored) ? &terms.gaps : nullptr);
  }
};

template <int kDepth, bool kSpans, bool kSigned>
HIPGRAD_KERNEL(kBlock, kBlocks)
gram_filter_kernel(Slice<kBlock> slice, Stages<kDepth> stages, Args args, Chunk chunk,
                   Search search) {
  Digits digits{slice.wait_and_group_by_chiplet().index};
  require_matrix_cores();
  const QueryTile tile(search, chunk, digits.take(chunk.tiles));
  const int first_segment = digits.rest * args.segments_per_block;
  if (first_segment == 0) tile.reset_lists(chunk);
  if (tile.rows == 0) return;

  auto first_points = args.stored.points(tile.entry);
  first_points[0] += tile.first_row;
  const Segments segments(tile.points, chunk.segments());
  const int own = count_below(first_segment, segments.count(), args.segments_per_block);
  Loader<kDepth> loader(args, tile.entry, tile.rows, first_points, segments, first_segment);
  Product product;
  main_loop(stages, RowOfTiles<kDepth>{own * segments.tiles(), args.stored.pitch}, loader, product,
            Epilogue<kDepth, kSpans, kSigned>{
                &product, {chunk, tile, args.member_mask, first_segment, segments.tiles()}});
}

}  // namespace

void launch_gram_filter(const Problem& problem, const Chunk& chunk, StoredParts parts,
                        int segments_per_block, SummaryLayout summaries, const Queue& queue) {
  // This counts the roundings in a lane's sum of squares, in the reduction over lanes, and in
  // forming a pair's value.
  const int64_t roundings = 8 + problem.features / 256 + 5 + 5;
  // An uncentred half type loses only the elements that are subnormal after scaling.
  const float of_query = (problem.dtype == DType::kFloat32 ? 0x1p-11F : 0) +
                         0x1p-24F * std::sqrt(static_cast<float>(problem.features));
  const Args args{segments_per_block, chunk.member_mask(),
                  BoundModel(problem, roundings, of_query, queue.limits),
                  PartsArgs(parts, queue.limits), chunk.anchors};
  const auto start = [&]<int kDepth, bool kSigned>() {
    const Stages<kDepth> stages(queue.limits);
    const Grid grid{int64_t{chunk.tiles} * ceil_div(chunk.segments(), segments_per_block), kBlock,
                    stages.shared_bytes()};
    with_flag(summaries.span > 1, [&](auto spans) {
      launch<gram_filter_kernel<kDepth, spans, kSigned>>(queue, grid, stages, args, chunk,
                                                         Search(problem, queue.limits));
    });
  };
  // With 64 KiB of shared memory, deeper stages would leave room for only one resident block.
  constexpr int kShallow = 32, kDeep = kSharedMemoryIsScarce ? kShallow : 64;
  if (problem.measure.kind == Measure::kInnerProduct) return start.operator()<kDeep, true>();
  parts.layout->pitch > kShallow ? start.operator()<kDeep, false>()
                                 : start.operator()<kShallow, false>();
}

}  // namespace hipgrad::hip::neighbours
