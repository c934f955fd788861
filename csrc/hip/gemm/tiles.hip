// General matrix products, on matrix cores or, for a type that they do not support, on FMA units.
//
// A block computes one tile of one result, for one split of K, and each wave accumulates a part of
// that tile in registers, in the main loop of main_loop.h. The accumulators then go through an
// epilogue buffer, so that stores are coalesced whatever the row length. Large products are bound
// by the matrix cores, and products with a short K or a narrow result by memory.
#include "hip/gemm/tile_loop.h"

namespace hipgrad::hip::gemm {
namespace {

template <class T, Size kSize, bool kVectorized, class S = TileShape<T, kSize, kVectorized>>
HIPGRAD_KERNEL(S::kThreads, S::kRegisterBlocks)
gemm_tiles_kernel(Slice<S::kThreads> slice, TileArgs<S> args) {
  compute_tile(args, tile_of(slice.wait_and_group_by_chiplet(), args));
}

template <class T, Size kSize, bool kVectorized>
void launch_size(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  using S = TileShape<T, kSize, kVectorized>;
  const TileArgs<S> args = args_of<S>(problem, plan, workspace, queue.limits);
  launch<gemm_tiles_kernel<T, kSize, kVectorized>>(queue, grid_of(problem, plan, args), args);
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
