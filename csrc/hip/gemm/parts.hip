// float32 products on matrix cores without WGMMA, with the arithmetic of float_parts.h.
//
// A block computes one tile as in tiles.hip, from float32 operands in shared memory. Each wave
// splits its fragments in registers as it reads them, so parts take no shared memory. It is bound
// by the matrix cores, and by the instructions that split.
#include "hip/gemm/float_parts.h"

namespace hipgrad::hip::gemm {
namespace {

// A tile of tile.h for float32 operands. Its accumulators are the scaled totals.
template <class Unit>
struct PartsTile {
  static constexpr int kDepth = Unit::kDepth, kAdjacent = Unit::kAdjacent;
  using A = Array<typename Unit::A, kFloatParts>;
  using B = Array<typename Unit::B, kFloatParts>;

  static HIPGRAD_DEVICE int row(int e) { return Unit::row(e); }
  static HIPGRAD_DEVICE int column(int e) { return Unit::column(e); }

  template <class F>
  static HIPGRAD_DEVICE A load_a(const F& operand, int first, int k) {
    return bit_cast<A>(scaled_parts(Unit::floats_of_a(operand, first, k)));
  }
  template <class F>
  static HIPGRAD_DEVICE B load_b(const F& operand, int first, int k) {
    return bit_cast<B>(scaled_parts(Unit::floats_of_b(operand, first, k)));
  }

  static HIPGRAD_DEVICE void multiply(Accumulators<float>& totals, const A& a, const B& b) {
    Accumulators<float> sums{};
#pragma unroll
    for (int order = kFloatParts - 1; order >= 0; --order) {
#pragma unroll
      for (int p = 0; p <= order; ++p) Unit::multiply(sums, a[p], b[order - p]);
    }
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) totals[e] += sums[e];
  }
};

using PartsShape = TileShape<float, Size::kMedium, false, kPartsDepth>;

template <class Part, class S = PartsShape>
HIPGRAD_KERNEL(S::kThreads, 1)
gemm_parts_kernel(Slice<S::kThreads> slice, TileArgs<S> args) {
  const OutputTile tile = tile_of(slice.wait_and_group_by_chiplet(), args);
  if constexpr (kHasExactMatrixCores && !kHasWgmma) {
    BlockProduct<float, S::kRows, S::kColumns, S::kThreads, false, PartsTile<Tile<Part>>> totals;
    multiply(totals, args, tile, args.begin_of(tile.split), args.length_of(tile.split));
    if (!block_sync_any(unscale(totals))) return write_tile(totals, args, tile, false);
    compute_tile<Loops::kOne>(args, tile);
  } else {
    stop_program("This architecture has another kernel for float32 products.");
  }
}

}  // namespace

void launch_parts(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  const auto args = args_of<PartsShape>(problem, plan, workspace, queue.limits);
  launch<gemm_parts_kernel<BFloat16>>(queue, grid_of(problem, plan, args), args);
}

}  // namespace hipgrad::hip::gemm
