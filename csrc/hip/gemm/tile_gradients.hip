// Both gradients of a half-type product with a short K and long M and N, as in attention, from one
// read of the incoming gradient G.
//
// A block computes a tile of the second operand's gradient A^T G, which is 64 of K by up to 512 of
// N, as tiles.hip would. It also keeps that tile of the second operand B in shared memory. So each
// step's rows of G give G B^T too. That goes from the registers to the first operand's gradient,
// or to a partial result if N takes several tiles. With wide tiles and many steps, the kernel is
// bound by memory. Otherwise it is bound by the latency of a step, which has two products in a row.
#include "hip/gemm/tile_gradient_loader.h"

namespace hipgrad::hip::gemm {
namespace {

template <class T, Size kSize>
struct GradientShape {
  static constexpr BlockTile kTile = BlockTile::of_gradients(kSize, kCopiesAsync);
  static constexpr int kRows = kTile.rows, kColumns = kTile.columns, kDepth = kTile.depth;
  static constexpr int kThreads = kTile.threads;
  static constexpr int kBlocks = gradient_tile_blocks(kSize);

  using Element = T;
  using Product = BlockProduct<T, kRows, kColumns, kThreads, true>;
  // A and G keep their rows as lines on every card, since G is read in both directions anyway.
  using A = Parts<OperandTile<T, kRows, kDepth, false, false>>;
  using G = Parts<OperandTile<T, kColumns, kDepth, false, false>>;
  // The tile of the second operand, whose sum runs along N.
  template <bool kKMajor>
  using Kept = Parts<OperandTile<T, kRows, kColumns, kKMajor>>;
  using Stages = Pipeline<A::kBytes + G::kBytes, kBlocks, Array<char, Kept<true>::kBytes>,
                          kSize == Size::kSmall ? 3 : 2, kSize == Size::kSmall>;

  // With WGMMA a single warpgroup computes G B^T, because any other would read all of G again.
  static constexpr int kLeftThreads = kHasWgmma ? 128 : kThreads;
  using LeftProduct = BlockProduct<T, kDepth, kRows, kLeftThreads, true>;

  static constexpr int kBufferRows = kSharedMemoryIsScarce ? 16 : kRows;
  static constexpr int kBufferPitch = kColumns + 8;
  static constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(float);
};

// The main loop's epilogue, which computes G B^T and the sums for a bias from each step's G.
template <class S, class T = typename S::Element>
class GradientEpilogue {
 public:
  using Step = OneTile<S::kDepth>;

  ColumnSums<S> column_sums;

  HIPGRAD_DEVICE GradientEpilogue(const TileArgs<S>& right, const LeftArgs<T>& left,
                                  const OutputTile& tile)
      : column_sums{right.column_sums != nullptr && tile.row == 0},
        left_(left),
        first_row_((tile.across * right.batch + tile.entry) * right.k +
                   tile.split * right.k_per_split),
        first_column_(static_cast<int>(tile.row)),
        columns_(tile.rows) {}

  template <class A, class G>
  HIPGRAD_DEVICE void on_operands(const Step& step, A a, G grad) {
    if (wave_id() < S::kLeftThreads / kWave) write_left(step, grad.transposed());
    column_sums.on_operands(step, a, grad);
    if (args_in_loop(left_).row_sums != nullptr && first_column_ == 0)
      write_row_sums(step, grad.transposed());
  }

 private:
  using Product = typename S::LeftProduct;
  using Unit = Tile<T>;

  template <class G>
  HIPGRAD_DEVICE void write_left(const Step& step, G grad) const {
    if (!Product::kWgmma && Product::lies_past(step.depth(), columns_)) return;
    Product product;
    with_kept_operand<S>(args_in_loop(left_), [&](auto kept) { product.add(grad, kept); });
    const Epilogue<T>& epilogue = args_in_loop(left_).epilogue;
    const auto write_to = [&](auto* result) {
      result += (first_row_ + step.k) * epilogue.n;
      if (Unit::kAdjacent > 1 && epilogue.vectorized) {
        write_sums<Unit::kAdjacent>(product, result, epilogue, step.depth());
      } else {
        write_sums<1>(product, result, epilogue, step.depth());
      }
    };
    epilogue.is_split ? write_to(epilogue.partials()) : write_to(epilogue.result());
  }

  template <int kWidth, class Stored>
  HIPGRAD_DEVICE void write_sums(Product& product, Stored* corner, const Epilogue<T>& epilogue,
                                 int rows) const {
    const typename Product::Place own{};
    const int pitch = static_cast<int>(epilogue.n);
    const int own_row = opaque(own.row()), own_column = opaque(own.column());
    corner += own_row * pitch + own_column + first_column_;
#pragma unroll
    for (int j = 0; j < Product::kAcross; ++j) {
      if (j * kTileSide >= columns_ - own_column) break;
#pragma unroll
      for (int first = 0; first < Product::kDown * kLaneSums; first += kWidth) {
        const int i = first / kLaneSums, e = first % kLaneSums;
        const int row = i * kTileSide + (Unit::row(e) - Unit::row(0));
        const int column = j * kTileSide + (Unit::column(e) - Unit::column(0));
        Array<float, kWidth> values;
#pragma unroll
        for (int w = 0; w < kWidth; ++w) values[w] = epilogue.alpha * product.at({i, j, e + w});
        if (column < (row < rows - own_row ? columns_ - own_column : 0))
          Vector<Stored, kWidth>::of(values).store(corner + row * pitch + column);
      }
    }
  }

  // The last waves each sum 16 rows, as a product with a matrix of ones.
  template <class G>
  HIPGRAD_DEVICE void write_row_sums(const Step& step, G grad) const {
    const int first = (S::kThreads / kWave - 1 - wave_id()) * kTileSide;
    if (first >= step.depth()) return;
    Accumulators<T> sums{};
#pragma unroll 4
    for (int k = 0; k < S::kColumns; k += Unit::kDepth)
      Unit::multiply(sums, Unit::load_a(grad[0], first, k), ones<T, typename Unit::B>());
    float* const target = args_in_loop(left_).row_sums + (first_row_ + step.k);
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) {
      const int row = first + Unit::row(e);
      if (Unit::column(e) == 0 && row < step.depth()) target[row] = sums[e];
    }
  }

  const LeftArgs<T>& left_;  // NOLINT(*-ref-data-members): It lives for one block.
  // The block's part of G B^T. Its rows are counted through all entries and partial results.
  int64_t first_row_;
  int first_column_, columns_;
};

template <class T, Size kSize, class S = GradientShape<T, kSize>>
HIPGRAD_KERNEL(S::kThreads, S::kBlocks)
gemm_tile_gradients_kernel(Slice<S::kThreads> slice, TileArgs<S> right, LeftArgs<T> left) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  OutputTile tile = tile_of(block, right, left.columns);
  const int64_t begin = tile.split * right.k_per_split;
  const OneTile<S::kDepth> walk{count_below(begin, right.k, static_cast<int>(right.k_per_split))};
  const T* const kept = left.b.data + (left.outer.offsets(tile.entry).b +
                                       left.b.offset(tile.entry, tile.row, tile.column));
  with_kept_operand<S>(left, [&]<class Operand>(Operand operand) {
    TileLoader<typename Operand::PartTile, S::kThreads> loader;
    start_copy<S>(loader, operand[0], left.b, kept, tile.rows, tile.columns, true);
    loader.commit();
  });

  typename S::Product product;
  GradientEpilogue<S> epilogue(right, left, tile);
  const bool idle = !S::Product::kWgmma && S::Product::lies_past(tile.rows, tile.columns);
  GradientLoader<S> loader(right, left, tile, kept);
  main_loop(right.stages, walk, loader, product, epilogue, idle);
  // The tile is found again, so that the loop need not keep it in registers.
  tile = tile_of({static_cast<uint32_t>(opaque(block.index))}, args_in_loop(right),
                 args_in_loop(left).columns);
  if (epilogue.column_sums.wanted) epilogue.column_sums.store(args_in_loop(right), tile);
  write_tile(product, right, tile, false);
}

template <class T, Size kSize>
void launch_gradient_size(const Gradients& gradients, const GradientsPlan& plan,
                          void* left_workspace, void* right_workspace, const Queue& queue) {
  using S = GradientShape<T, kSize>;
  const Problem& problem = gradients.left;
  const int columns = static_cast<int>(plan.left.plan.k_per_split);
  const TileArgs<S> right =
      args_of<S>(gradients.right, plan.right.plan, right_workspace, queue.limits, columns);
  const LeftArgs<T> left{{problem, problem.b, problem.n},
                         {problem, queue.limits},
                         {problem, plan.left.plan, left_workspace, 2},
                         static_cast<float*>(gradients.row_sums),
                         columns};
  const Grid grid{
      count_blocks<S>(gradients.right, plan.right.plan, columns), S::kThreads,
      right.stages.shared_bytes(S::kBufferBytes, ceil_div(plan.right.plan.k_per_split, S::kDepth))};
  launch<gemm_tile_gradients_kernel<T, kSize>>(queue, grid, right, left);
}

}  // namespace

void launch_tile_gradients(const Gradients& gradients, const GradientsPlan& plan, void* workspace,
                           const Queue& queue) {
  void* const of_right = static_cast<char*>(workspace) + plan.left.plan.workspace_bytes;
  with_element(gradients.left.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2) {
      const auto launch_as = [&]<Size kSize>() {
        if (plan.right.plan.size == kSize)
          launch_gradient_size<T, kSize>(gradients, plan, workspace, of_right, queue);
      };
      launch_as.template operator()<Size::kSmall>();
      if constexpr (kHasLargeTiles) {
        launch_as.template operator()<Size::kMedium>();
        launch_as.template operator()<Size::kLarge>();
      }
    }
  });
  sum_splits(gradients.left, plan.left.plan, workspace, queue);
  sum_splits(gradients.right, plan.right.plan, of_right, queue);
}

}  // namespace hipgrad::hip::gemm
