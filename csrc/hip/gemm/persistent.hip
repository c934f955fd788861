// Half-type products with a short K, or whose rows are no whole number of vectors, as in attention.
//
// >the offset of the first slot in shared memory, and to the second
#include "hip/common/constants.h"
#include "hip/gemm/lines.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kAcross = kPersistentWaveSide / kTileSide;  // 16 x 16 tiles in a row of a wave
constexpr int kAccumulators = kTileSide * kTileSide / kWave;

template <int kDown>
using WaveAccumulators = Array<Array<Array<float, kAccumulators>, kAcross>, kDown>;

template <class T>
struct Operand {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;
  // The strides from one step of K to the next, and from the last step to the next tile.
  int64_t step_stride, tile_stride;
  uint32_t skew_stride;    // from tile to tile
  int first, slot_stride;  // in shared memory
  int k_major;
  Lines lines;

  HIPGRAD_DEVICE const T* at(int64_t entry, int64_t row, int64_t column = 0) const {
    return data + entry * batch_stride + row * row_stride + column * column_stride;
  }
  HIPGRAD_DEVICE T* slot(int number) const {
    return reinterpret_cast<T*>(dynamic_shared()) + (first + number * slot_stride);
  }
  HIPGRAD_DEVICE bool moves(int tile) const { return tile == 0 || slot_stride != 0; }

  // Starts the copy of an operand's step, as PitchedOperand wants it.
  HIPGRAD_DEVICE void load(int number, const T* source, int extent, int depth) const {
    lines.load(slot(number), source,
               k_major ? extent : (depth + kPersistentDepthStep - 1) & -kPersistentDepthStep,
               k_major ? extent : depth, k_major ? depth : extent);
  }
  // The first element of a tile's window in a slot. `address` is where the block's first window
  // began in global memory.
  HIPGRAD_DEVICE const T* staged(int number, uint32_t address, int tile) const {
    return slot(number) + lines.skew(address + tile * skew_stride);
  }
  // A staged operand from row or column `index` on.
  HIPGRAD_DEVICE PitchedOperand<T> operand(const T* window, int index, int depth) const {
    return {window + (k_major ? index * lines.pitch : index), lines.pitch, depth, k_major != 0,
            lines.skew_mask == 0};
  }
};

template <class T>
struct Args {
  Divider by_across, by_down;
  SmallDivider by_waves;  // divides by the waves in a row of the block
  int64_t batch, m, result_stride;
  int n, k, depth;
  int rows, columns;  // of a tile
  // How many entries and rows a block covers, and the rows from one of its tiles to the next.
  int entry_span, row_span, row_step;
  Operand<T> a, b, bias;
  Lines epilogue_buffer;
  float alpha, beta;
  T* result;
};

struct Step {
  int tile, left, slot;  // `left` is how much of K remains, from this step on
};

template <int kDown, class T>
HIPGRAD_DEVICE void multiply(WaveAccumulators<kDown>& accumulators, PitchedOperand<T> a,
                             PitchedOperand<T> b) {
  using Unit = Tile<T>;
  static_assert(kPersistentDepthStep % Unit::kDepth == 0);
#pragma unroll 1
  do {
    typename Unit::B columns[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) columns[j] = Unit::load_b(b, j * kTileSide, 0);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const auto rows = Unit::load_a(a, i * kTileSide, 0);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) Unit::multiply(accumulators[i][j], rows, columns[j]);
    }
    a.advance(Unit::kDepth);
    b.advance(Unit::kDepth);
  } while (a.depth > 0);
}

// Calls f(i, j, e, row, column) for the first of each kAdjacent of this lane's accumulators.
template <class T, int kDown, int kAdjacent, class F>
HIPGRAD_DEVICE void for_each_accumulator(F f) {
#pragma unroll
  for (int tile = 0; tile < kDown * kAcross; ++tile) {
    const int i = tile % kDown, j = tile / kDown;
#pragma unroll
    for (int e = 0; e < kAccumulators; e += kAdjacent)
      f(i, j, e, i * kTileSide + Tile<T>::row(e), j * kTileSide + Tile<T>::column(e));
  }
}

// Writes the wave's first `columns` columns to the epilogue buffer, kAdjacent neighbours at a time
// if kPaired.
template <bool kPaired, int kDown, class T, class Value>
HIPGRAD_DEVICE void lay_out(T* corner, int pitch, int columns, Value value) {
  constexpr int kAdjacent = kPaired ? Tile<T>::kAdjacent : 1;
  for_each_accumulator<T, kDown, kAdjacent>([&](int i, int j, int e, int row, int column) {
    Array<float, kAdjacent> values;
#pragma unroll
    for (int r = 0; r < kAdjacent; ++r) values[r] = value(i, j, e + r);
    const auto rounded = Vector<T, kAdjacent>::of(values);
    if (column < columns) rounded.store(corner + row * pitch + column);
  });
}

template <class T, int kRows, bool kBiased>
HIPGRAD_KERNEL(kPersistentWaves* kWave, 1)
gemm_persistent_kernel(Slice<kPersistentWaves * kWave> slice, Args<T> args) {
  const Block block = slice.wait_for_previous_kernel();
  require_matrix_cores();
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
    return std::min(all_rows - tile * args.row_step, args.rows);
  };
  const int wave = threadIdx.x / kWave, wave_row = args.by_waves(wave) * kRows;
  const int wave_column = wave * kPersistentWaveSide - args.by_waves(wave) * args.columns;

  const T *a = args.a.at(entry, row), *b = args.b.at(entry, column);
  const T* bias = args.bias.at(entry, row, column);
  const uint32_t a_start = address_in(a), b_start = address_in(b), bias_start = address_in(bias);
  const auto has_new_bias = [&](int tile) { return kBiased && args.bias.moves(tile); };
  T* result = args.result + (entry * args.m + row) * args.n + column;
  T* const epilogue_buffer = reinterpret_cast<T*>(dynamic_shared());

  const auto load = [&](const Step& step) {
    const int rows = rows_of(step.tile), depth = std::min(step.left, args.depth);
    const bool last = step.left <= args.depth;
    if (args.a.moves(step.tile)) args.a.load(step.slot, a, rows, depth);
    if (args.b.moves(step.tile)) args.b.load(step.slot, b, columns, depth);
    a += last ? args.a.tile_stride : args.a.step_stride;
    b += last ? args.b.tile_stride : args.b.step_stride;
    if (!last || !has_new_bias(step.tile)) return;
    const int count = args.bias.row_stride == 0 ? 1 : rows;
    args.bias.lines.load(args.bias.slot(step.slot), bias, count, count, columns);
    bias += args.bias.tile_stride;
  };

  WaveAccumulators<kDown> accumulators{}, terms{};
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
      const auto left = args.a.operand(args.a.staged(now.slot, a_start, now.tile), wave_row, depth);
      const auto right =
          args.b.operand(args.b.staged(now.slot, b_start, now.tile), wave_column, depth);
      with_layout(left, [&](PitchedOperand<T> x) {
        with_layout(right, [&](PitchedOperand<T> y) { multiply<kDown>(accumulators, x, y); });
      });
    }
    if (!ends_tile) continue;

    if (has_new_bias(now.tile)) {
      const int pitch = args.bias.row_stride == 0 ? 0 : args.bias.lines.pitch;
      const T* corner =
          args.bias.staged(now.slot, bias_start, now.tile) + wave_row * pitch + wave_column;
      if (busy) {
        for_each_accumulator<T, kDown, 1>([&](int i, int j, int e, int down, int across) {
          terms[i][j][e] = args.beta * widen(corner[down * pitch + across]);
        });
      }
      if (args.bias.slot_stride == 0) __syncthreads();  // The bias is in the epilogue buffer.
    }
    if (busy) {
      const int pitch = args.epilogue_buffer.pitch;
      T* corner = epilogue_buffer + args.epilogue_buffer.skew(address_in(result)) +
                  wave_row * pitch + wave_column;
      const auto value = [&](int i, int j, int e) {
        return kBiased ? fma(args.alpha, accumulators[i][j][e], terms[i][j][e])
                       : args.alpha * accumulators[i][j][e];
      };
      args.n % 2 == 0 ? lay_out<true, kDown>(corner, pitch, columns - wave_column, value)
                      : lay_out<false, kDown>(corner, pitch, columns - wave_column, value);
    }
    accumulators = {};
    __syncthreads();
    args.epilogue_buffer.store(result, epilogue_buffer, rows, columns);
    result += args.result_stride;
  }
}

template <class T>
void launch_type(const Problem& problem, const Schedule& schedule, const Queue& queue) {
  const PersistentLayout layout(problem, schedule);
  const int rows = schedule.waves_down * schedule.wave_rows,
            columns = schedule.waves_across * kPersistentWaveSide;
  const int threads = schedule.waves_down * schedule.waves_across * queue.limits.wave_size;
  const int entry_span = schedule.go_down ? 1 : schedule.tiles;
  const int row_span = rows * (schedule.go_down ? schedule.tiles : 1);
  const int entry_step = schedule.go_down ? 0 : 1, row_step = schedule.go_down ? rows : 0;
  const int64_t across = ceil_div(problem.n, columns), down = ceil_div(problem.m, row_span);
  const int64_t last_step = (problem.k - 1) / schedule.depth * schedule.depth;
  const auto operand = [&](const Matrix& matrix, const PersistentLayout::Slots& slots, bool by_rows,
                           int rows_down, int64_t columns_back) {
    const int64_t stride = entry_step * matrix.batch_stride + rows_down * matrix.row_stride;
    return Operand<T>{.data = static_cast<const T*>(matrix.data),
                      .batch_stride = matrix.batch_stride,
                      .row_stride = matrix.row_stride,
                      .column_stride = matrix.column_stride,
                      .step_stride = schedule.depth * matrix.column_stride,
                      .tile_stride = stride - columns_back * matrix.column_stride,
                      .skew_stride = static_cast<uint32_t>(stride),
                      .first = slots.first,
                      .slot_stride = slots.stride,
                      .k_major = by_rows,
                      .lines = {slots.lines, matrix, by_rows, threads}};
  };
  const Args<T> args{.by_across = Divider::small(across),
                     .by_down = Divider::small(down),
                     .by_waves = SmallDivider(schedule.waves_across),
                     .batch = problem.batch,
                     .m = problem.m,
                     .result_stride = (entry_step * problem.m + row_step) * problem.n,
                     .n = static_cast<int>(problem.n),
                     .k = static_cast<int>(problem.k),
                     .depth = schedule.depth,
                     .rows = rows,
                     .columns = columns,
                     .entry_span = entry_span,
                     .row_span = row_span,
                     .row_step = row_step,
                     .a = operand(problem.a, layout.a, is_k_major(problem.a), row_step, last_step),
                     .b = operand(problem.b, layout.b, is_k_major(problem.b), 0, last_step),
                     .bias = operand(problem.bias, layout.bias, true, row_step, 0),
                     .epilogue_buffer = {layout.epilogue_buffer,
                                         {.row_stride = problem.n, .column_stride = 1},
                                         true,
                                         threads},
                     .alpha = static_cast<float>(problem.alpha),
                     .beta = static_cast<float>(problem.beta),
                     .result = static_cast<T*>(problem.result)};
  const Grid grid{ceil_div(problem.batch, entry_span) * down * across, threads, layout.bytes};
  if (problem.bias.data != nullptr) {
    return launch<gemm_persistent_kernel<T, kPersistentWaveSide, true>>(queue, grid, args);
  }
  with_constant<kPersistentWaveSide, 2 * kPersistentWaveSide>(schedule.wave_rows, [&]<int kRows>() {
    launch<gemm_persistent_kernel<T, kRows, false>>(queue, grid, args);
  });
}

}  // namespace

void launch_persistent(const Problem& problem, const Plan& plan, void* /*workspace*/,
                       const Queue& queue) {
  (problem.dtype == DType::kFloat16 ? launch_type<Half>
                                    : launch_type<BFloat16>)(problem, plan.schedule, queue);
}

}  // namespace hipgrad::hip::gemm
