// Half-type products that are shallow, or whose rows are no whole number of accesses: attention.
//
// One such tile is too little work to pay for finding it, or to hide the latency of its own copies.
// So a block takes a run of tiles, through the batch or down a result, and its copies run a step
// ahead, from one tile into the next. Each wave has 32 or 64 rows of 32 sums, and the plan fits a
// block's waves to the result. Misaligned lines stay so in shared memory, and lanes gather their
// elements from there. It is bound by instructions and by the traffic of shared memory.
#include "hip/common/constants.h"
#include "hip/gemm/lines.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kAcross = kRunWaveSide / kTileSide;  // tiles of a wave
constexpr int kSums = kTileSide * kTileSide / kWave;

template <int kDown>
using WaveSums = Array<Array<Array<float, kSums>, kAcross>, kDown>;

template <class T>
struct Operand {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;
  int64_t step_hop, tile_hop;  // to the next step of the sum, and from its last to the next tile
  uint32_t skew_hop;           // from tile to tile
  int first, slot_hop;         // in shared memory
  int deep;
  Lines lines;

  HIPGRAD_DEVICE const T* at(int64_t entry, int64_t row, int64_t column = 0) const {
    return data + entry * batch_stride + row * row_stride + column * column_stride;
  }
  HIPGRAD_DEVICE T* slot(int number) const {
    return reinterpret_cast<T*>(dynamic_shared()) + (first + number * slot_hop);
  }
  HIPGRAD_DEVICE bool moves(int tile) const { return tile == 0 || slot_hop != 0; }

  // Starts the copy of a factor's step, as PitchedFactor wants it.
  HIPGRAD_DEVICE void load(int number, const T* source, int extent, int depth) const {
    lines.load(slot(number), source, deep ? extent : (depth + kRunDepthStep - 1) & -kRunDepthStep,
               deep ? extent : depth, deep ? depth : extent);
  }
  // The first element of a tile's window in a slot, for a run that began at `address`.
  HIPGRAD_DEVICE const T* staged(int number, uint32_t address, int tile) const {
    return slot(number) + lines.skew(address + tile * skew_hop);
  }
  // A staged factor from row or column `index` on.
  HIPGRAD_DEVICE PitchedFactor<T> factor(const T* window, int index, int depth) const {
    return {window + (deep ? index * lines.pitch : index), lines.pitch, depth, deep != 0,
            lines.skew_mask == 0};
  }
};

template <class T>
struct Args {
  Divider by_across, by_down;
  SmallDivider by_waves;  // across
  int64_t batch, m, result_hop;
  int n, k, depth;
  int rows, columns;                  // of a tile
  int entry_span, row_span, row_hop;  // of a run, and from one of its tiles to the next
  Operand<T> a, b, bias;
  Lines tray;
  float alpha, beta;
  T* result;
};

struct Step {
  int tile, left, slot;  // `left` is of the sum, from this step on
};

template <int kDown, class T>
HIPGRAD_DEVICE void multiply(WaveSums<kDown>& sums, PitchedFactor<T> a, PitchedFactor<T> b) {
  using Unit = Tile<T>;
  static_assert(kRunDepthStep % Unit::kDepth == 0);
#pragma unroll 1
  do {
    typename Unit::B columns[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) columns[j] = Unit::load_b(b, j * kTileSide, 0);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const auto rows = Unit::load_a(a, i * kTileSide, 0);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) Unit::multiply(sums[i][j], rows, columns[j]);
    }
    a.advance(Unit::kDepth);
    b.advance(Unit::kDepth);
  } while (a.depth > 0);
}

// Calls f(i, j, e, row, column) for every kRun-th of this lane's sums.
template <class T, int kDown, int kRun, class F>
HIPGRAD_DEVICE void for_each_sum(F f) {
#pragma unroll
  for (int tile = 0; tile < kDown * kAcross; ++tile) {
    const int i = tile % kDown, j = tile / kDown;
#pragma unroll
    for (int e = 0; e < kSums; e += kRun)
      f(i, j, e, i * kTileSide + Tile<T>::row(e), j * kTileSide + Tile<T>::column(e));
  }
}

// Writes the wave's first `columns` columns to the tray, kRun neighbours at a time if kPaired.
template <bool kPaired, int kDown, class T, class Value>
HIPGRAD_DEVICE void lay_out(T* corner, int pitch, int columns, Value value) {
  constexpr int kRun = kPaired ? Tile<T>::kRun : 1;
  for_each_sum<T, kDown, kRun>([&](int i, int j, int e, int row, int column) {
    Array<float, kRun> values;
#pragma unroll
    for (int r = 0; r < kRun; ++r) values[r] = value(i, j, e + r);
    const auto rounded = Pack<T, kRun>::of(values);
    if (column < columns) rounded.store(corner + row * pitch + column);
  });
}

template <class T, int kRows, bool kBiased>
HIPGRAD_KERNEL(kRunWaves* kWave, 1)
gemm_tile_runs_kernel(Slice<kRunWaves * kWave> slice, Args<T> args) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kDown = kRows / kTileSide;
  const auto by_across = args.by_across.narrow(block.index);
  const auto by_down = args.by_down.narrow(by_across[0]);
  const int64_t entry = int64_t{by_down[0]} * args.entry_span;
  const int64_t row = int64_t{by_down[1]} * args.row_span;
  const int column = by_across[1] * args.columns;
  const int columns = count_below(column, args.n, args.columns);
  const int all_rows = count_below(row, args.m, args.row_span);
  const int tiles = count_below(entry, args.batch, args.entry_span) * ceil_div(all_rows, args.rows);
  const auto rows_of = [&](int tile) {
    return std::min(all_rows - tile * args.row_hop, args.rows);
  };
  const int wave = threadIdx.x / kWave, wave_row = args.by_waves(wave) * kRows;
  const int wave_column = wave * kRunWaveSide - args.by_waves(wave) * args.columns;

  const T *a = args.a.at(entry, row), *b = args.b.at(entry, column);
  const T* bias = args.bias.at(entry, row, column);
  const uint32_t a_start = address_in(a), b_start = address_in(b), bias_start = address_in(bias);
  const auto has_new_bias = [&](int tile) { return kBiased && args.bias.moves(tile); };
  T* result = args.result + (entry * args.m + row) * args.n + column;
  T* const tray = reinterpret_cast<T*>(dynamic_shared());

  const auto load = [&](const Step& step) {
    const int rows = rows_of(step.tile), depth = std::min(step.left, args.depth);
    const bool last = step.left <= args.depth;
    if (args.a.moves(step.tile)) args.a.load(step.slot, a, rows, depth);
    if (args.b.moves(step.tile)) args.b.load(step.slot, b, columns, depth);
    a += last ? args.a.tile_hop : args.a.step_hop;
    b += last ? args.b.tile_hop : args.b.step_hop;
    if (!last || !has_new_bias(step.tile)) return;
    const int count = args.bias.row_stride == 0 ? 1 : rows;
    args.bias.lines.load(args.bias.slot(step.slot), bias, count, count, columns);
    bias += args.bias.tile_hop;
  };

  WaveSums<kDown> sums{}, terms{};
  // The first round only copies.
#pragma unroll 1
  for (Step next{-1, 0, 0}; next.tile < tiles;) {
    const Step now = next;
    const bool ends_tile = now.left <= args.depth;
    next = {now.tile + ends_tile, ends_tile ? args.k : now.left - args.depth, now.slot ^ 1};
    await_copies();
    __syncthreads();
    if (next.tile < tiles) load(next);
    if (now.tile < 0) continue;

    const int rows = rows_of(now.tile);
    const bool busy = wave_row < rows && wave_column < columns;
    if (busy) {
      const int depth = std::min(now.left, args.depth);
      const auto left = args.a.factor(args.a.staged(now.slot, a_start, now.tile), wave_row, depth);
      const auto right =
          args.b.factor(args.b.staged(now.slot, b_start, now.tile), wave_column, depth);
      with_layout(left, [&](PitchedFactor<T> x) {
        with_layout(right, [&](PitchedFactor<T> y) { multiply<kDown>(sums, x, y); });
      });
    }
    if (!ends_tile) continue;

    if (has_new_bias(now.tile)) {
      const int pitch = args.bias.row_stride == 0 ? 0 : args.bias.lines.pitch;
      const T* corner =
          args.bias.staged(now.slot, bias_start, now.tile) + wave_row * pitch + wave_column;
      if (busy) {
        for_each_sum<T, kDown, 1>([&](int i, int j, int e, int down, int across) {
          terms[i][j][e] = args.beta * widen(corner[down * pitch + across]);
        });
      }
      if (args.bias.slot_hop == 0) __syncthreads();  // it is in the tray
    }
    if (busy) {
      const int pitch = args.tray.pitch;
      T* corner = tray + args.tray.skew(address_in(result)) + wave_row * pitch + wave_column;
      const auto value = [&](int i, int j, int e) {
        return kBiased ? fma(args.alpha, sums[i][j][e], terms[i][j][e])
                       : args.alpha * sums[i][j][e];
      };
      args.n % 2 == 0 ? lay_out<true, kDown>(corner, pitch, columns - wave_column, value)
                      : lay_out<false, kDown>(corner, pitch, columns - wave_column, value);
    }
    sums = {};
    __syncthreads();
    args.tray.store(result, tray, rows, columns);
    result += args.result_hop;
  }
}

template <class T>
void launch_type(const Problem& problem, const Runs& runs, const Queue& queue) {
  const RunLayout layout(problem, runs);
  const int rows = runs.waves_down * runs.wave_rows, columns = runs.waves_across * kRunWaveSide;
  const int threads = runs.waves_down * runs.waves_across * queue.limits.wave_size;
  const int entry_span = runs.go_down ? 1 : runs.tiles;
  const int row_span = rows * (runs.go_down ? runs.tiles : 1);
  const int entry_hop = runs.go_down ? 0 : 1, row_hop = runs.go_down ? rows : 0;
  const int64_t across = ceil_div(problem.n, columns), down = ceil_div(problem.m, row_span);
  const int64_t last_step = (problem.k - 1) / runs.depth * runs.depth;
  const auto operand = [&](const Matrix& matrix, const RunLayout::Slots& slots, bool by_rows,
                           int rows_down, int64_t columns_back) {
    const int64_t hop = entry_hop * matrix.batch_stride + rows_down * matrix.row_stride;
    return Operand<T>{.data = static_cast<const T*>(matrix.data),
                      .batch_stride = matrix.batch_stride,
                      .row_stride = matrix.row_stride,
                      .column_stride = matrix.column_stride,
                      .step_hop = runs.depth * matrix.column_stride,
                      .tile_hop = hop - columns_back * matrix.column_stride,
                      .skew_hop = static_cast<uint32_t>(hop),
                      .first = slots.first,
                      .slot_hop = slots.hop,
                      .deep = by_rows,
                      .lines = {slots.lines, matrix, by_rows, threads}};
  };
  const Args<T> args{
      .by_across = Divider::small(across),
      .by_down = Divider::small(down),
      .by_waves = SmallDivider(runs.waves_across),
      .batch = problem.batch,
      .m = problem.m,
      .result_hop = (entry_hop * problem.m + row_hop) * problem.n,
      .n = static_cast<int>(problem.n),
      .k = static_cast<int>(problem.k),
      .depth = runs.depth,
      .rows = rows,
      .columns = columns,
      .entry_span = entry_span,
      .row_span = row_span,
      .row_hop = row_hop,
      .a = operand(problem.a, layout.a, is_deep(problem.a), row_hop, last_step),
      .b = operand(problem.b, layout.b, is_deep(problem.b), 0, last_step),
      .bias = operand(problem.bias, layout.bias, true, row_hop, 0),
      .tray = {layout.tray, {.row_stride = problem.n, .column_stride = 1}, true, threads},
      .alpha = static_cast<float>(problem.alpha),
      .beta = static_cast<float>(problem.beta),
      .result = static_cast<T*>(problem.result)};
  const Grid grid{ceil_div(problem.batch, entry_span) * down * across, threads, layout.bytes};
  if (problem.bias.data != nullptr) {
    return launch<gemm_tile_runs_kernel<T, kRunWaveSide, true>>(queue, grid, args);
  }
  with_constant<kRunWaveSide, 2 * kRunWaveSide>(runs.wave_rows, [&]<int kRows>() {
    launch<gemm_tile_runs_kernel<T, kRows, false>>(queue, grid, args);
  });
}

}  // namespace

void launch_tile_runs(const Problem& problem, const Plan& plan, void* /*scratch*/,
                      const Queue& queue) {
  (problem.dtype == DType::kFloat16 ? launch_type<Half> : launch_type<BFloat16>)(problem, plan.runs,
                                                                                 queue);
}

}  // namespace hipgrad::hip::gemm
