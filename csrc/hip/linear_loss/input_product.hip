// The input's gradient in float16, as the product of complete terms and the weight.
//
// It is the tile of gemm/tiles.hip, which here multiplies each row by its token's unit before it
// rounds. Only the device knows those units, so BLAS cannot do that. It serves few classes, and is
// then bound by its stores about as much as by the matrix cores.
#include "hip/gemm/tile_loop.h"
#include "hip/linear_loss/strategies.h"

namespace hipgrad::hip::linear_loss {
namespace {

template <bool kIsLarge, class S = gemm::TileShape<Half, tile_size(kIsLarge), true>>
HIPGRAD_KERNEL(S::kThreads, S::kBlocks)
linear_loss_input_product_kernel(Slice<S::kThreads> slice, gemm::TileArgs<S> args,
                                 const Token* state) {
  const gemm::OutputTile tile = tile_of(slice.wait_and_group_by_chiplet(), args);
  typename S::Product product;
  // If ptxas may move the zeros into the loop, it waits after each WGMMA instruction.
  product.template await<0>();
  gemm::multiply_as<true, false>(product, args, tile, 0, args.length_of(0));
  product.for_each([&](auto place, float& sum) {
    sum *= static_cast<float>(state[tile.row + std::min(place.row(), tile.rows - 1)].factor);
  });
  write_tile(product, args, tile, /*adds=*/false);
}

template <bool kIsLarge>
void launch_size(const gemm::Problem& problem, const Token* state, const Queue& queue) {
  using S = gemm::TileShape<Half, tile_size(kIsLarge), true>;
  const gemm::Plan plan{.k_per_split = problem.k};
  const auto args = gemm::args_of<S>(problem, plan, nullptr, queue.limits);
  launch<linear_loss_input_product_kernel<kIsLarge>>(queue, grid_of(problem, plan, args), args,
                                                     state);
}

}  // namespace

void launch_input_product(const Chunk& chunk, void* gradient, const Queue& queue) {
  const auto matrix = [](const void* first, int64_t lines, int64_t pitch, bool is_k_major) {
    const Half* const end = static_cast<const Half*>(first) + lines * pitch;
    return gemm::Matrix{first, 0, is_k_major ? pitch : 1, is_k_major ? 1 : pitch, first, end};
  };
  const gemm::Problem problem{.dtype = DType::kFloat16,
                              .batch = 1,
                              .m = chunk.tokens,
                              .n = chunk.width,
                              .k = chunk.classes,
                              .a = matrix(chunk.terms, chunk.tokens, chunk.pitch, true),
                              .b = matrix(chunk.weight, chunk.classes, chunk.weight_pitch, false),
                              .alpha = 1,
                              .result = gradient};
  if constexpr (kHasLargeTiles) {
    if (plan_tiles(problem, queue.limits).size == gemm::Size::kLarge)
      return launch_size<kHasLargeTiles>(problem, chunk.state, queue);
  }
  launch_size<false>(problem, chunk.state, queue);
}

}  // namespace hipgrad::hip::linear_loss
