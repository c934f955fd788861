// How a block computes one tile of a product: the tile's shape, its loader, and the loop over K.
#pragma once

#include "hip/gemm/tile_block.h"

namespace hipgrad::hip::gemm {

// If kAllVectorized, both operands consist of aligned vectors, and no registers are spent on the
// other ways to copy them.
template <class T, Size kSize, bool kAllVectorized,
          int kStep = BlockTile::of(kSize, sizeof(T)).depth>
struct TileShape {
  static constexpr bool kVectorized = kAllVectorized;
  static constexpr bool kSumsColumns = kVectorized && tiles_sum_columns(kSize, sizeof(T));
  // A larger tile has no registers for the addresses of all ways to copy.
  static constexpr bool kRecomputesAddresses = !kVectorized && kSize != Size::kSmall;
  static constexpr BlockTile kTile = BlockTile::of(kSize, sizeof(T));
  static constexpr int kRows = kTile.rows, kColumns = kTile.columns, kDepth = kStep;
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

// A block for each tile and split.
template <class S>
Grid grid_of(const Problem& problem, const Plan& plan, const TileArgs<S>& args) {
  return {count_blocks<S>(problem, plan), S::kThreads,
          args.stages.shared_bytes(S::kBufferBytes, ceil_div(plan.k_per_split, S::kDepth))};
}

// With asynchronous copies, each orientation of the operands has a main loop of its own. Code that
// seldom runs can do with one, which copies single elements.
enum class Loops : uint8_t { kForEachLayout, kOne };

// Copies both operands of a tile, from index `begin` of K on.
template <class S, bool kAKMajor, bool kBKMajor, bool kByElements>
class OperandsLoader {
 public:
  using T = typename S::Element;
  using A = typename S::template A<kAKMajor>;
  using B = typename S::template B<kBKMajor>;
  using Copies = BothCopies<TileLoader<typename A::PartTile, S::kThreads>,
                            TileLoader<typename B::PartTile, S::kThreads>>;

  HIPGRAD_DEVICE OperandsLoader(const TileArgs<S>& args, const OutputTile& tile, int64_t begin)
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
      if constexpr (S::kRecomputesAddresses) copy = TileLoader<F, S::kThreads>(opaque(threadIdx.x));
      copy.issue(tile,
                 kByElements ? source.template view_of_elements<F>(first, extent, step.depth())
                             : source.template view<F, S::kVectorized>(first, extent, step.depth()),
                 stage.wants_b);
      const bool k_major = kCopiesAsync && !kByElements ? F::kKMajor : source.k_major;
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

template <bool kAKMajor, bool kBKMajor, bool kByElements = false, class S, class Product>
HIPGRAD_DEVICE void multiply_as(Product& product, const TileArgs<S>& args, const OutputTile& tile,
                                int64_t begin, int length) {
  OperandsLoader<S, kAKMajor, kBKMajor, kByElements> loader(args, tile, begin);
  const OneTile<S::kDepth> walk{length};
  const bool idle = !Product::kWgmma && Product::lies_past(tile.rows, tile.columns);
  if constexpr (S::kSumsColumns) {
    ColumnSums<S> sums{args.column_sums != nullptr && tile.row == 0};
    main_loop(args.stages, walk, loader, product, sums, idle);
    if (sums.wanted) sums.store(args, tile);
  } else {
    main_loop(args.stages, walk, loader, product, NoHooks{}, idle);
  }
}

// Adds a tile's products over `length` elements of K, from index `begin` on.
template <Loops kLoops = Loops::kForEachLayout, class S, class Product>
HIPGRAD_DEVICE void multiply(Product& product, const TileArgs<S>& args, const OutputTile& tile,
                             int64_t begin, int length) {
  if constexpr (!kCopiesAsync || kLoops == Loops::kOne) {
    multiply_as<true, true, kCopiesAsync>(product, args, tile, begin, length);
  } else if (args.a.k_major) {
    args.b.k_major ? multiply_as<true, true>(product, args, tile, begin, length)
                   : multiply_as<true, false>(product, args, tile, begin, length);
  } else {
    args.b.k_major ? multiply_as<false, true>(product, args, tile, begin, length)
                   : multiply_as<false, false>(product, args, tile, begin, length);
  }
}

// Computes a tile over its split of K, and writes it.
template <Loops kLoops = Loops::kForEachLayout, class S>
HIPGRAD_DEVICE void compute_tile(const TileArgs<S>& args, const OutputTile& tile) {
  // A long float32 or float64 sum is done in chunks, each of which is added to the stored result.
  // There are no registers for a second level of accumulators.
  constexpr bool kChunked = sizeof(typename S::Element) > 2;
  const int64_t begin = args.begin_of(tile.split);
  const int length = args.length_of(tile.split);
  int done = 0;
#pragma unroll 1
  do {
    const int chunk = kChunked ? std::min(length - done, +kLongestRunningSum) : length;
    typename S::Product product;
    multiply<kLoops>(product, args, tile, begin + done, chunk);
    write_tile(product, args, tile, done > 0);
    done += chunk;
  } while (kChunked && done < length);
}

}  // namespace hipgrad::hip::gemm
