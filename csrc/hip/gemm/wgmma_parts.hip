// float32 products with WGMMA, with the arithmetic of float_parts.h.
//
// The kernel is persistent and warp-specialized. A producer warpgroup copies both operands to
// shared memory as float32, and splits B into parts there. Each of two consumer warpgroups takes 64
// rows of the tile, and splits A in registers, since shared memory has no bandwidth for its parts.
// The consumers take turns on the matrix cores (ping-pong), and the producer runs ahead into the
// block's next tile. The block has one barrier in each step. Between barriers t - 1 and t:
//
//   the producer         starts the copies of step t + 3, and splits B(t + 1)
//   the first consumer   adds up step t - 1, splits A(t), and starts to multiply step t
//   the second consumer  multiplies step t - 1, adds it up, and splits A(t)
//
// It is bound by the instructions that split, and in a long run by the card's power limit. So for a
// tall result, another kernel splits B once beforehand, one panel of columns at a time.
#include "hip/gemm/wgmma_consumer.h"
#include "hip/gemm/wgmma_producer.h"

namespace hipgrad::hip::gemm::wgmma {
namespace {

constexpr int kAllThreads = kConsumers + kWarpgroup;
constexpr int kConsumerRegisters = 192, kProducerRegisters = 120;

// A block splits one step of one strip.
template <bool kKMajor>
HIPGRAD_KERNEL(kWarpgroup, 4)
gemm_split_kernel(Slice<kWarpgroup> slice, Args args) {
  const uint32_t index = slice.wait_for_previous_kernel().index, strip = index / args.steps;
  const int64_t begin = int64_t{index % args.steps} * kPartsDepth;
  const OutputTile tile{.entry = strip / args.strips,
                        .column = args.first_column + int64_t{strip % args.strips} * kSide};
  const PartsOfB parts{dynamic_shared()};
  const Floats<kKMajor> floats{reinterpret_cast<float*>(dynamic_shared() + PartsOfB::kBytes)};
  FloatsCopier<kKMajor> copier;
  copier.start(args.tiles.b, start_of_b(args.tiles, tile, begin),
               count_below(tile.column, args.tiles.epilogue.n, kSide),
               count_below(begin, args.tiles.k, kPartsDepth));
  copier.copy_step(floats);
  await_copies();
  block_sync();
  split_columns(floats, parts);
  block_sync();
  using Words = Vector<float, kVectorWidth<float>>;
  auto* const target =
      reinterpret_cast<Words*>(args.parts_of_b + int64_t{index} * PartsOfB::kBytes);
#pragma unroll
  for (int at = 0; at < PartsOfB::kBytes / kVectorBytes; at += kWarpgroup)
    target[at + threadIdx.x] = reinterpret_cast<const Words*>(parts.data)[at + threadIdx.x];
}

template <bool kAKMajor>
HIPGRAD_KERNEL(kAllThreads, 1)
gemm_wgmma_parts_kernel(Slice<kAllThreads> slice, Args args) {
  slice.wait_for_previous_kernel();
  // Each role asks again for the block's index, which would be spilled if they shared it.
  const auto first = [&] { return slice.wait_for_previous_kernel().index; };
  if constexpr (!kHasWgmma) {
    stop_program("This architecture has another kernel for float32 products.");
  } else if (threadIdx.x >= kConsumers) {
    set_warpgroup_registers<kProducerRegisters, false>();
    produce<kAKMajor>(args, first());
    leave_block();
  } else {
    set_warpgroup_registers<kConsumerRegisters, true>();
    consume<kAKMajor>(args, first());
    block_sync();
#pragma unroll 1
    for (int bit = 0; bit < kMostTilesOfBlock && *failures() >> bit != 0; ++bit) {
      if ((*failures() >> bit & 1) != 0)
        compute_tile<Loops::kOne>(args.tiles, args.tile(first() + bit * args.blocks));
    }
  }
}

// The kernels are left out of a build that has no architecture for them.
template <bool kIsBuilt = kHasLargeTiles>
void launch_panel(const Problem& problem, const Args& args, const Queue& queue) {
  if constexpr (kIsBuilt) {
    if (args.parts_of_b != nullptr) {
      const Grid grid{problem.batch * args.strips * args.steps, kWarpgroup,
                      PartsOfB::kBytes + kFloatsBytes};
      args.tiles.b.k_major ? launch<gemm_split_kernel<true>>(queue, grid, args)
                           : launch<gemm_split_kernel<false>>(queue, grid, args);
    }
    const Grid grid{args.blocks, kAllThreads, kSharedBytes};
    args.tiles.a.k_major ? launch<gemm_wgmma_parts_kernel<true>>(queue, grid, args)
                         : launch<gemm_wgmma_parts_kernel<false>>(queue, grid, args);
  }
}

}  // namespace
}  // namespace hipgrad::hip::gemm::wgmma

namespace hipgrad::hip::gemm {

void launch_wgmma_parts(const Problem& problem, const Plan& plan, void* workspace,
                        const Queue& queue) {
  const int64_t down = ceil_div(problem.m, kPartsSide), across = ceil_div(problem.n, kPartsSide);
  const int64_t panel = plan.panel_strips > 0 ? plan.panel_strips : across;
  char* const parts_of_b = plan.panel_strips > 0
                               ? static_cast<char*>(workspace) + partial_bytes_of(problem, plan)
                               : nullptr;
  for (int64_t first = 0; first < across; first += panel) {
    const int64_t strips = std::min(panel, across - first);
    const int64_t count = problem.batch * plan.splits * down * strips;
    wgmma::Args args{args_of<wgmma::Shape>(problem, plan, workspace, queue.limits),
                     first * kPartsSide,
                     static_cast<uint32_t>(count),
                     static_cast<uint32_t>(count_persistent_blocks(count, plan, queue.limits)),
                     parts_of_b,
                     static_cast<uint32_t>(strips),
                     static_cast<uint32_t>(ceil_div(problem.k, kPartsDepth))};
    args.tiles.by_tiles = Divider::small(down * strips);
    args.tiles.order = {down, strips};
    wgmma::launch_panel(problem, args, queue);
  }
}

}  // namespace hipgrad::hip::gemm
