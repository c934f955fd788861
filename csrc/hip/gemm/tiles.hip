// General matrix products, on matrix cores or, for a type that they do not support, on FMA units.
//
// A block computes one tile of one result, for one split of K, and each wave accumulates a part of
// that tile in registers, in the main loop of main_loop.h. The accumulators then go through an
// epilogue buffer, so that stores are coalesced whatever the row length. Large products are bound
// by the matrix cores, and products with a short K or a narrow result by memory.
#include "hip/gemm/tile_block.h"

namespace hipgrad::hip::gemm {
namespace {

// If kAllVectorized, both operands consist of aligned vectors, and no registers are spent on the
// other ways to copy them.
template <class T, Size kSize, bool kAllVectorized>
struct Shape {
  static constexpr bool kVectorized = kAllVectorized;
  static constexpr bool kSumsColumns = kVectorized && tiles_sum_columns(kSize, sizeof(T));
  static constexpr BlockTile kTile = BlockTile::of(kSize, sizeof(T));
  static constexpr int kRows = kTile.rows, kColumns = kTile.columns, kDepth = kTile.depth;
  static constexpr int kThreads = kTile.threads;
  // As many blocks share a compute unit as the registers for their accumulators allow.
  static constexpr int kBlocks = kSize == Size::kLarge    ? 1
                                 : kSize == Size::kMedium ? 2
                                 : sizeof(T) == 8         ? 3
                                                          : 4;

  // With 64 KiB of shared memory, 768 threads fit for the wide types, whose stages are small.
  // Without this bound, they would take a few registers too many for that.
  static constexpr int kRegisterBlocks =
      kSharedMemoryIsScarce && sizeof(T) > 2 ? 768 / kThreads : kBlocks;

  using Element = T;
  using Product = BlockProduct<T, kRows, kColumns, kThreads, kSize == Size::kLarge>;
  template <bool kKMajor>
  using A = Parts<OperandTile<T, kRows, kDepth, kKMajor>>;
  template <bool kKMajor>
  using B = Parts<OperandTile<T, kColumns, kDepth, kKMajor>>;
  using Stages = Pipeline<std::max(A<true>::kBytes, A<false>::kBytes) +
                              std::max(B<true>::kBytes, B<false>::kBytes),
                          kBlocks, NothingKept, kSize == Size::kLarge ? kLargeStages : 3>;

  // The epilogue buffer reuses the stages' shared memory, and holds this many rows at once.
  static constexpr int kBufferRows = kSize == Size::kLarge   ? kRows
                                     : kSharedMemoryIsScarce ? 32
                                                             : 64;
  static constexpr int kBufferPitch = kColumns + 8;
  static constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(RealOf<T>);
};

// Copies both operands of a tile, from index `begin` of K on.
template <class S, bool kAKMajor, bool kBKMajor>
class Loader {
 public:
  using T = typename S::Element;
  using A = typename S::template A<kAKMajor>;
  using B = typename S::template B<kBKMajor>;
  using Copies = BothCopies<TileLoader<typename A::PartTile, S::kThreads>,
                            TileLoader<typename B::PartTile, S::kThreads>>;

  HIPGRAD_DEVICE Loader(const TileArgs<S>& args, const OutputTile& tile, int64_t begin)
      : args_(args), rows_(tile.rows), columns_(tile.columns) {
    const OuterBatch::Offsets outer = args_in_loop(args).outer.offsets(tile.entry);
    a_ = args.a.data + (outer.a + args.a.offset(tile.entry, tile.row, begin));
    b_ = args.b.data + (outer.b + args.b.offset(tile.entry, tile.column, begin));
  }

  HIPGRAD_DEVICE void issue(Copies& copies, const OneTile<S::kDepth>& step,
                            const Stage<A, B>& stage) {
    const TileArgs<S>& args = S::kVectorized ? args_ : args_in_loop(args_);
    const auto start = [&]<class F>(TileLoader<F, S::kThreads>& copy, F tile,
                                    const Source<T>& source, const T*& first, int extent) {
      copy.issue(tile, source.template view<F, S::kVectorized>(first, extent, step.depth()),
                 stage.wants_b);
      const bool k_major = kCopiesAsync ? F::kKMajor : source.k_major;
      first += S::kDepth * (k_major ? source.step : source.line_stride);
    };
    start(copies.a, stage.a[0], args.a, a_, rows_);
    start(copies.b, stage.b[0], args.b, b_, columns_);
  }

 private:
  const TileArgs<S>& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const T *a_, *b_;
  int rows_, columns_;
};

template <class S, bool kAKMajor, bool kBKMajor>
HIPGRAD_DEVICE void multiply(typename S::Product& product, const TileArgs<S>& args,
                             const OutputTile& tile, int64_t begin, int length) {
  Loader<S, kAKMajor, kBKMajor> loader(args, tile, begin);
  const OneTile<S::kDepth> walk{length};
  const bool idle = !S::Product::kWgmma && S::Product::lies_past(tile.rows, tile.columns);
  if constexpr (S::kSumsColumns) {
    ColumnSums<S> sums{args.column_sums != nullptr && tile.row == 0};
    main_loop(args.stages, walk, loader, product, sums, idle);
    if (sums.wanted) sums.store(args, tile);
  } else {
    main_loop(args.stages, walk, loader, product, NoHooks{}, idle);
  }
}

template <class T, Size kSize, bool kVectorized, class S = Shape<T, kSize, kVectorized>>
HIPGRAD_KERNEL(S::kThreads, S::kRegisterBlocks)
gemm_tiles_kernel(Slice<S::kThreads> slice, TileArgs<S> args) {
  const OutputTile tile = tile_of(slice.wait_and_group_by_chiplet(), args);

  // A long float32 or float64 sum is done in chunks, each of which is added to the stored result.
  // There are no registers for a second level of accumulators.
  constexpr bool kChunked = sizeof(T) > 2;
  const int64_t begin = tile.split * args.k_per_split;
  const int length = count_below(begin, args.k, static_cast<int>(args.k_per_split));
  int done = 0;
#pragma unroll 1
  do {
    const int chunk = kChunked ? std::min(length - done, +kLongestRunningSum) : length;
    typename S::Product product;
    if constexpr (!kCopiesAsync) {
      multiply<S, true, true>(product, args, tile, begin + done, chunk);
    } else if (args.a.k_major) {
      args.b.k_major ? multiply<S, true, true>(product, args, tile, begin + done, chunk)
                     : multiply<S, true, false>(product, args, tile, begin + done, chunk);
    } else {
      args.b.k_major ? multiply<S, false, true>(product, args, tile, begin + done, chunk)
                     : multiply<S, false, false>(product, args, tile, begin + done, chunk);
    }

    write_tile(product, args, tile, done > 0);
    done += chunk;
  } while (kChunked && done < length);
}

template <class T, Size kSize, bool kVectorized>
void launch_size(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  using S = Shape<T, kSize, kVectorized>;
  const TileArgs<S> args = args_of<S>(problem, plan, workspace, queue.limits);
  const Grid grid{count_blocks<S>(problem, plan), S::kThreads,
                  args.stages.shared_bytes(S::kBufferBytes, ceil_div(plan.k_per_split, S::kDepth))};
  launch<gemm_tiles_kernel<T, kSize, kVectorized>>(queue, grid, args);
}

}  // namespace

void launch_tiles(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2 && kHasLargeTiles) {
      if (plan.size == Size::kLarge)
        return launch_size<T, Size::kLarge, true>(problem, plan, workspace, queue);
    }
    if constexpr (sizeof(T) <= 4) {
      if (plan.size != Size::kSmall)
        return launch_size<T, Size::kMedium, true>(problem, plan, workspace, queue);
    }
    if constexpr (sizeof(T) == 2) {
      if (are_vectorized(problem))
        return launch_size<T, Size::kSmall, true>(problem, plan, workspace, queue);
    }
    launch_size<T, Size::kSmall, false>(problem, plan, workspace, queue);
  });
}

}  // namespace hipgrad::hip::gemm
