// Half-type products that are shallow, or whose rows are no whole number of accesses: attention.
//
// One such tile is too little work to pay for finding it, or to hide the latency of its own copies.
// So a block takes a run of tiles, through the batch or down a result. The next step's factors
// travel to registers during the arithmetic, whatever their alignment, and a bias or a right factor
// that stays the same is read once. It is bound by the traffic of shared memory.
#include "hip/common/indexer.h"
#include "hip/gemm/stage.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kSide = kRunTileSide, kWaves = 4, kBlock = kWaves * kWave;

// Panels are square, so a factor is copied the same way whichever way it lies.
template <class T>
using Square = Panel<T, kSide, kSide>;
// Holds a tile of the bias on its way in, and of the result on its way out.
template <class T>
using Tray = Panel<T, kSide, kSide, false>;
// The host does not know which layout the device uses, and the padded one is larger.
constexpr int kPanelBytes = Tray<Half>::kBytes;

template <class T>
using Product = BlockProduct<T, kSide, kSide, kBlock>;

template <class T>
struct Args {
  Divider by_across, by_down;
  int64_t batch, m;
  int n, k;
  int entry_span, row_span, row_hop;           // of a run, and from one of its tiles to the next
  int64_t a_hop, b_hop, bias_hop, result_hop;  // from a tile to the next
  int64_t a_step, b_step;                      // from a step of the sum to the next
  bool keeps_b;                                // every step of it, for the whole run
  Source<T> a, b, bias;
  float alpha, beta;
  T* result;
};

template <class T>
HIPGRAD_DEVICE Window<T> window(const Source<T>& factor, const T* first, int extent, int depth) {
  return {first, factor.deep ? extent : depth, factor.deep ? depth : extent};
}

template <class T>
HIPGRAD_DEVICE void multiply(Product<T>& product, const Args<T>& args, Square<T> a, Square<T> b,
                             int depth) {
  const auto add = [&]<bool kDeepA, bool kDeepB>() {
    product.template add<kSide>(Factor<T, kSide, kSide, kDeepA>{a},
                                Factor<T, kSide, kSide, kDeepB>{b}, depth);
  };
  if (args.a.deep) {
    args.b.deep ? add.template operator()<true, true>() : add.template operator()<true, false>();
  } else {
    args.b.deep ? add.template operator()<false, true>() : add.template operator()<false, false>();
  }
}

// Threads lie along the rows, in kPasses passes of kWidth elements each.
template <int kWidth, int kPasses, class T>
HIPGRAD_DEVICE void write_tile(T* target, int pitch, Tray<T> tray, int rows, int columns) {
  constexpr int kAcross = kSide / kWidth / kPasses, kDown = kBlock / kAcross;
  const int row = thread_in_loop() / kAcross, column = thread_in_loop() % kAcross * kWidth;
  target += row * pitch + column;
#pragma unroll
  for (int down = 0; down < kSide; down += kDown) {
    if (down % kTileSide == 0 && down >= rows) break;
#pragma unroll
    for (int along = 0; along < kSide; along += kSide / kPasses) {
      const auto values = Pack<T, kWidth>::load(tray.below(row, column + along, down));
      if (down < rows - row && along < columns - column)
        values.store(target + int64_t{pitch} * down + along);
    }
  }
}

template <class T>
HIPGRAD_KERNEL(kBlock, kRunBlocks)
gemm_tile_runs_kernel(Slice slice, Args<T> args) {
  constexpr int kRun = Tile<T>::kRun;
  const auto by_across = args.by_across.narrow(slice.block());
  const auto by_down = args.by_down.narrow(by_across[0]);
  const int64_t entry = int64_t{by_down[0]} * args.entry_span;
  const int64_t row = int64_t{by_down[1]} * args.row_span, column = int64_t{by_across[1]} * kSide;
  const int columns = count_below(column, args.n, kSide);
  int rows_left = count_below(row, args.m, args.row_span);
  const int tiles = count_below(entry, args.batch, args.entry_span) * ceil_div(rows_left, kSide);

  const T* a = args.a.data + args.a.offset(entry, row, 0);
  const T* b = args.b.data + args.b.offset(entry, column, 0);
  const T* bias = args.bias.data + args.bias.offset(entry, row, column);
  T* result = args.result + (entry * args.m + row) * args.n + column;

  const auto slot = [](int i) { return reinterpret_cast<T*>(dynamic_shared() + i * kPanelBytes); };
  const Tray<T> tray{slot(0)};
  const Square<T> panel_a{slot(1)};
  const auto panel_b = [&](int k) { return Square<T>{slot(args.keeps_b && k > 0 ? 3 : 2)}; };

  Transfer<kBlock, Square<T>> next_a, next_b;
  const auto needs_b = [&](int tile) { return tile == 0 || !args.keeps_b; };
  const auto start = [&](int tile, int rows, int k) {
    const int depth = std::min(args.k - k, +kSide);
    next_a.start(args.a, window(args.a, a, std::min(rows, +kSide), depth));
    if (needs_b(tile)) next_b.start(args.b, window(args.b, b, columns, depth));
    a += k + kSide < args.k ? args.a_step : args.a_hop;
    b += k + kSide < args.k ? args.b_step : args.b_hop;
  };
  start(0, rows_left, 0);

  Array<Pack<T, kRun>, kSide * kSide / kBlock / kRun> terms{};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const int rows = std::min(rows_left, +kSide);
    rows_left -= args.row_hop;
    const bool new_bias = args.bias.data != nullptr && (tile == 0 || args.bias_hop != 0);
    if (new_bias) {
      if (tile > 0) __syncthreads();
      Transfer<kBlock, Tray<T>> transfer;
      transfer.start(args.bias, {bias, rows, columns});
      transfer.finish(args.bias, tray);
      bias += args.bias_hop;
    }

    Product<T> product;
    const bool busy = Product<T>::first_row(0) < rows && Product<T>::first_column(0) < columns;
#pragma unroll 1
    for (int k = 0; k < args.k; k += kSide) {
      if (k > 0) __syncthreads();
      next_a.finish(args.a, panel_a);
      if (needs_b(tile)) next_b.finish(args.b, panel_b(k));
      __syncthreads();
      const bool last = k + kSide >= args.k;
      if (tile + last < tiles) start(tile + last, last ? rows_left : rows, last ? 0 : k + kSide);
      if (busy) multiply(product, args, panel_a, panel_b(k), args.k - k);
    }

    if (new_bias) {
      product.for_each_run(tray, [&](int run, const T* cell, const auto&) {
        terms[run] = Pack<T, kRun>::load(cell);
      });
    }
    const auto lay_out = [&](auto result_of) {
      product.for_each_run(tray, [&](int run, T* cell, Array<float, kRun> sums) {
#pragma unroll
        for (int e = 0; e < kRun; ++e) sums[e] = result_of(sums[e], terms[run][e]);
        Pack<T, kRun>::of(sums).store(cell);
      });
    };
    if (busy && args.bias.data != nullptr) {
      lay_out([&](float sum, float term) { return args.alpha * sum + args.beta * term; });
    } else if (busy) {
      lay_out([&](float sum, float) { return args.alpha * sum; });
    }
    __syncthreads();
    args.n % kPerAccess<T> == 0 ? write_tile<kPerAccess<T>, 1>(result, args.n, tray, rows, columns)
                                : write_tile<1, 2>(result, args.n, tray, rows, columns);
    result += args.result_hop;
  }
}

template <class T>
void launch_type(const Problem& problem, const Plan& plan, const Queue& queue) {
  const Source<T> a(problem, problem.a, problem.m), b(problem, problem.b, problem.n);
  const Source<T> bias(problem.bias, {problem.batch, problem.m, problem.n}, true, problem.dtype);
  const int entry_span = plan.runs_down ? 1 : plan.run;
  const int row_span = kSide * (plan.runs_down ? plan.run : 1);
  const int entry_hop = plan.runs_down ? 0 : 1, row_hop = plan.runs_down ? kSide : 0;
  const int64_t across = ceil_div(problem.n, kSide), down = ceil_div(problem.m, row_span);
  const int64_t last_step = (problem.k - 1) / kSide * kSide;
  const bool keeps_b = b.offset(entry_hop, 0, 0) == 0 && problem.k <= kRunKeptDepth;
  const Args<T> args{.by_across = Divider::small(across),
                     .by_down = Divider::small(down),
                     .batch = problem.batch,
                     .m = problem.m,
                     .n = static_cast<int>(problem.n),
                     .k = static_cast<int>(problem.k),
                     .entry_span = entry_span,
                     .row_span = row_span,
                     .row_hop = row_hop,
                     .a_hop = a.offset(entry_hop, row_hop, -last_step),
                     .b_hop = b.offset(entry_hop, 0, -last_step),
                     .bias_hop = bias.offset(entry_hop, row_hop, 0),
                     .result_hop = (entry_hop * problem.m + row_hop) * problem.n,
                     .a_step = a.offset(0, 0, kSide),
                     .b_step = b.offset(0, 0, kSide),
                     .keeps_b = keeps_b,
                     .a = a,
                     .b = b,
                     .bias = bias,
                     .alpha = static_cast<float>(problem.alpha),
                     .beta = static_cast<float>(problem.beta),
                     .result = static_cast<T*>(problem.result)};
  const Grid grid{ceil_div(problem.batch, entry_span) * down * across,
                  kWaves * queue.limits.wave_size,
                  (keeps_b && problem.k > kSide ? 4 : 3) * kPanelBytes};
  launch<gemm_tile_runs_kernel<T>>(queue, grid, args);
}

}  // namespace

void launch_tile_runs(const Problem& problem, const Plan& plan, void* /*scratch*/,
                      const Queue& queue) {
  (problem.dtype == DType::kFloat16 ? launch_type<Half> : launch_type<BFloat16>)(problem, plan,
                                                                                 queue);
}

}  // namespace hipgrad::hip::gemm
