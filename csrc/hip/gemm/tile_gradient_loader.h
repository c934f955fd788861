// The copies of tile_gradients.hip, which names the matrices A, B and G, and defines the shape S.
#pragma once

#include "hip/common/realigner.h"
#include "hip/gemm/tile_block.h"

namespace hipgrad::hip::gemm {

// For the product G B^T, whose splits are the tiles along N.
template <class T>
struct LeftArgs {
  Source<T> b;
  OuterBatch outer;
  Epilogue<T> epilogue;
  float* row_sums;
  int columns;  // of a split
};

// Calls `f` with the tile of B in shared memory, whose type says how it is oriented.
template <class S, class F>
HIPGRAD_DEVICE void with_kept_operand(const LeftArgs<typename S::Element>& left, F f) {
  char* const start = S::Stages::kept().item;
  if (!kCopiesAsync || left.b.k_major) {
    f(typename S::template Kept<true>{start});
  } else {
    f(typename S::template Kept<false>{start});
  }
}

// Whether misaligned lines leave room to be realigned within the tile F.
template <class S, class F, class T>
HIPGRAD_DEVICE bool realigns(const Source<T>& source, const TileView<T>& view) {
  return !source.vectorized && source.step == 1 &&
         view.length <= Realigner<F, S::kThreads>::kLongestLine;
}

// Starts the copy of `extent` by `depth` elements to a tile. kLeavesRoom says that the plan has
// made sure of the room to realign, which spares the registers of the other way for misaligned
// lines.
template <class S, bool kLeavesRoom = false, class F, class T>
HIPGRAD_DEVICE void start_copy(TileLoader<F, S::kThreads>& loader, F tile, const Source<T>& source,
                               const T* first, int extent, int depth, bool wanted) {
  TileView<T> view = source.template view<F>(first, extent, depth);
  if constexpr (kCopiesAsync) {
    if (wanted && realigns<S, F>(source, view))
      return Realigner<F, S::kThreads>().start(tile, view);
    if (kLeavesRoom) view.way = source.vectorized ? Way::kAlignedVectors : Way::kElements;
  }
  loader.issue(tile, view, wanted);
}

// Realigns the tile after its copy has arrived, if start_copy() left that to do.
template <class S, class F, class T>
HIPGRAD_DEVICE void finish_copy(F tile, const Source<T>& source, const T* first, int extent,
                                int depth) {
  if constexpr (kCopiesAsync) {
    const TileView<T> view = source.template view<F, true>(first, extent, depth);
    if (realigns<S, F>(source, view)) Realigner<F, S::kThreads>().finish(tile, view);
  }
}

// Copies A and G in each step. The copy of B from `kept` arrives with the first.
template <class S>
class GradientLoader {
 public:
  using T = typename S::Element;
  using A = typename S::A;
  using B = typename S::G;
  using Copies = BothCopies<TileLoader<typename A::PartTile, S::kThreads>,
                            TileLoader<typename B::PartTile, S::kThreads>>;
  using Step = OneTile<S::kDepth>;

  HIPGRAD_DEVICE GradientLoader(const TileArgs<S>& right, const LeftArgs<T>& left,
                                const OutputTile& tile, const T* kept)
      : right_(right), left_(left), kept_(kept), rows_(tile.rows), columns_(tile.columns) {
    const OuterBatch::Offsets outer = right.outer.offsets(tile.entry);
    const int64_t begin = tile.split * right.k_per_split;
    a_ = right.a.data + (outer.a + right.a.offset(tile.entry, tile.row, begin));
    grad_ = right.b.data + (outer.b + right.b.offset(tile.entry, tile.column, begin));
  }

  HIPGRAD_DEVICE void issue(Copies& copies, const Step& step, const Stage<A, B>& stage) {
    const TileArgs<S>& right = args_in_loop(right_);
    // The copies compute their addresses anew in each step, since keeping those would spill.
    const int thread = opaque(threadIdx.x);
    copies = {decltype(copies.a)(thread), decltype(copies.b)(thread)};
    start_copy<S>(copies.a, stage.a[0], right.a, a_, rows_, step.depth(), stage.wants_a);
    start_copy<S, true>(copies.b, stage.b[0], right.b, grad_, columns_, step.depth(),
                        stage.wants_b);
    a_ += S::kDepth * right.a.line_stride;
    grad_ += S::kDepth * right.b.line_stride;
  }

  // A step moves the addresses by whole vectors, so they keep their misalignment.
  HIPGRAD_DEVICE void on_arrival(const Step& step, const Stage<A, B>& stage) const {
    finish_copy<S>(stage.a[0], right_.a, a_, rows_, step.depth());
    finish_copy<S>(stage.b[0], right_.b, grad_, columns_, step.depth());
    if (step.k > 0) return;
    with_kept_operand<S>(
        left_, [&](auto kept) { finish_copy<S>(kept[0], left_.b, kept_, rows_, columns_); });
  }

 private:
  // NOLINTBEGIN(*-ref-data-members): It lives for one block.
  const TileArgs<S>& right_;
  const LeftArgs<T>& left_;
  // NOLINTEND(*-ref-data-members)
  const T *a_, *grad_, *kept_;
  int rows_, columns_;
};

}  // namespace hipgrad::hip::gemm
