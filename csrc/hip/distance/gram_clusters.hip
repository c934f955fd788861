// A second product for the cells that gram_pairs.hip marked, which are full of close pairs.
//
// By now each point has been centred on the leader of its cluster (gram_parts.h). Two points with
// the same leader have kept their distance, and are small beside it, so they now pass the error
// bound. A block loops over marked cells, and replaces only the results that failed before. What
// still fails is recomputed or marked, as before. The kernel is bound by the L2 cache.
#include "hip/distance/gram_tile.h"
#include "hip/distance/marks.h"

namespace hipgrad::hip::distance {
namespace {

// Whether a stored result stands for a pair that failed. It is Euclidean::finish() of -1.
HIPGRAD_DEVICE bool has_failed(float stored) { return stored < 0; }
HIPGRAD_DEVICE bool has_failed(double stored) { return !(stored >= 0); }

template <class S>
HIPGRAD_DEVICE void replace_failed(const GramTile<S>& tile, const Euclidean<typename S::Real>& norm,
                                   const GramArgs& gram, const PairArgs& args,
                                   const Clusters& clusters) {
  using Real = typename S::Real;
  constexpr int kRowStride = S::kThreads / kGramCell;
  auto& buffer = tile.buffer();
  const int column = threadIdx.x % kGramCell, start = threadIdx.x / kGramCell;
  const int end = tile.rows_of_column(0, column);
  if (start >= end) return;

  uint32_t failed = 0;  // a bit for each of this thread's rows
  with_stored<Real>(args.sink.dtype, [&]<class T>(Tag<T>) {
    ColumnWalk<uint32_t> walk(args.layout, tile.first_row + start, kRowStride);
    const T* stored = static_cast<const T*>(args.sink.data) + tile.index_of(args, start, column);
#pragma unroll 16
    for (int r = start; r < end; r += kRowStride, walk.advance())
      failed |= (has_failed(widen(stored[walk.offset])) ? 1U : 0U) << r / kRowStride;
  });
  const int* of_rows = clusters.leaders[0] + tile.first_points[0] + tile.first_row;
  const int leader = clusters.leaders[1][tile.first_points[1] + tile.first_column + column];
#pragma unroll 1
  for (; failed != 0; failed &= failed - 1) {
    const int r = start + first_bit(failed) * kRowStride;
    const Real square = buffer.squares[r * S::Buffer::kPitch + column];
    if (square < 0 || of_rows[r] != leader) {
      if (!buffer.list(r, column)) return;
      continue;
    }
    store(args.sink, tile.index_of(args, r, column), norm.finish(square, {}));
    if (gram.mirrored) store(args.sink, tile.mirror_of(args, r, column), norm.finish(square, {}));
  }
}

template <class Part, int kParts, class S = PairShape<Part, kParts, kGramCell>>
HIPGRAD_KERNEL(S::kThreads, S::kBlocks)
gram_clusters_kernel(Slice<S::kThreads> slice, Euclidean<RealOf<Part>> norm,
                     typename S::Stages stages, MarkedItems items, Divider by_cells,
                     uint8_t* later_marks, Clusters clusters, GramArgs gram, PairArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  require_matrix_cores();
  if (*clusters.is_used == 0) return;
  items.for_each_marked(block, [&](int64_t item) {
    const GramArgs& fresh = args_in_loop(gram);
    const Divider::Result place = args_in_loop(by_cells)(item);
    Digits cell{static_cast<uint32_t>(place.remainder)};
    const int64_t across = cell.take(fresh.cells_across);
    if (fresh.triangular && cell.rest > across) return;
    const GramTile<S> tile(fresh, args_in_loop(args), static_cast<uint32_t>(place.quotient),
                           {cell.rest, across});
    typename S::Sums sums;
    tile.find_squares(stages, fresh, args_in_loop(args), sums);
    auto& buffer = tile.buffer();
    sums.high.template store_to_shared<kGramCell, S::Buffer::kPitch>(buffer.squares, 0);
    block_sync();
    replace_failed(tile, norm, args_in_loop(gram), args_in_loop(args), args_in_loop(clusters));
    block_sync();
    if (!buffer.is_crowded(0)) return tile.recompute(norm, args_in_loop(gram), args);
    if (threadIdx.x == 0) tile.mark(args_in_loop(gram), later_marks, 0, 0, true);
  });
}

}  // namespace

void launch_gram_clusters(const PairProblem& problem, const PairPlan& plan,
                          const GramWorkspace& stored, const Sink& sink, const Queue& queue) {
  const PartsLayout& layout = *stored.layout;
  const GramArgs gram(problem, plan, layout, stored.parts, queue.limits);
  with_pair_shape<kGramCell>(layout.format, [&]<class S>(S /*shape*/) {
    const typename S::Stages stages(queue.limits);
    const MarkedItems items(stored.marks, 1, S::kBlocks, queue.limits);
    launch<gram_clusters_kernel<typename S::Part, S::kParts>>(
        queue, {items.blocks, S::kThreads, S::shared_bytes(stages, layout)},
        Euclidean<typename S::Real>{{2}, problem.metric.squared}, stages, items,
        Divider(int64_t{gram.cells_down} * gram.cells_across, stored.marks.count, queue.limits),
        stored.later_marks.data, stored.clusters, gram,
        PairArgs::of(problem, plan, sink, queue.limits));
  });
}

}  // namespace hipgrad::hip::distance
