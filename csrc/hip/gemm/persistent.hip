// Half-type products with a short K, or whose rows are not a whole number of vectors, as in
// attention.
//
// A block computes several tiles on a persistent schedule, and the plan fits the block's shape to
// the result. Each wave accumulates 32 x 32 or 64 x 32 results. The loads for the next step of K
// overlap the current step's arithmetic, even across the end of a tile. An operand or a bias that
// all of a block's tiles share is loaded once. The result goes through an epilogue buffer in shared
// memory, so that it is stored in whole vectors whatever its row length. The kernel is bound by
// instruction issue and by the bandwidth of shared memory.
//
// With 64 KiB of shared memory, a narrow result may leave a compute unit with fewer than 8 waves.
// That occupancy still keeps the memory busy, because each wave has up to two panels of 4 KiB in
// flight while it computes.
#include "hip/common/constants.h"
#include "hip/gemm/lines.h"
#include "hip/gemm/outer_batch.h"
#include "hip/gemm/source.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kAcross = kPersistentWaveSide / kTileSide;  // 16 x 16 tiles in a row of a wave
constexpr int kAccumulators = kTileSide * kTileSide / kWave;

template <int kDown>
using WaveAccumulators = Array<Array<Array<float, kAccumulators>, kAcross>, kDown>;

struct Step {
  int tile, left, slot;  // `left` is how much of K remains, from this step on
};

// A panel is the part of an operand that one wave loads, on cards that copy through registers.
template <class T>
using Panel = OperandTile<T, kPersistentWaveSide, kPanelDepth, true>;

template <class T>
struct Operand {
  Source<T> source;
  // The strides from one step of K to the next, and from the last step to the next tile.
  int64_t step_stride, tile_stride;
  uint32_t skew_stride;    // the low bits of the stride between tiles, for their misalignment
  int first, slot_stride;  // the first slot's offset in shared memory, and the slots' stride
  // `kept` says that all of a block's tiles share this operand. `k_major` repeats source.k_major
  // for a and b. Both are ints, because an instruction can take a whole word of the kernel's
  // arguments as its operand, but not a bool.
  int kept, k_major;
  Lines lines;

  HIPGRAD_DEVICE T* slot(int number) const {
    return reinterpret_cast<T*>(dynamic_shared()) + (first + number * slot_stride);
  }
  HIPGRAD_DEVICE bool moves(int tile) const { return tile == 0 || !kept; }

  // The first element of a step's data in its slot of shared memory. `address` has the low bits of
  // the global address of the block's first view of this operand.
  HIPGRAD_DEVICE const T* staged(const Step& step, uint32_t address) const {
    return slot(step.slot) + lines.skew(address + step.tile * skew_stride);
  }
  // A staged operand from row or column `index` on.
  HIPGRAD_DEVICE PitchedOperand<T> pitched(const T* view, int index, int depth) const {
    return {view + (k_major ? index * lines.pitch : index), lines.pitch, depth, k_major != 0,
            lines.skew_mask == 0};
  }
  HIPGRAD_DEVICE Panel<T> panel(int index) const { return {{slot(0) + index * kPanelDepth}}; }

  // Starts the loads of a step, from `offset` in the operand. An asynchronous copy cannot realign,
  // so with kCopiesAsync the whole block copies lines that keep their misalignment. Otherwise this
  // wave loads the panel that begins at row or column `index`, provided that `index` is below
  // `extent`.
  HIPGRAD_DEVICE void issue(TileLoader<Panel<T>, kWave>& loader, const Step& step, int64_t offset,
                            int extent, int index, int depth) const {
    const T* view = source.data + offset;
    if constexpr (!kCopiesAsync) {
      const int rows = std::min(extent - index, +kPersistentWaveSide);
      loader.issue(panel(index), source.template view<Panel<T>>(view, rows, depth),
                   moves(step.tile) && rows > 0);
    } else if (moves(step.tile)) {
      lines.load(slot(step.slot), view,
                 k_major ? extent : (depth + kPersistentDepthStep - 1) & -kPersistentDepthStep,
                 k_major ? extent : depth, k_major ? depth : extent);
    }
  }
};

template <class T>
struct Args {
  Divider by_across, by_down;
  SmallDivider by_waves;  // divides by the waves in a row of the block
  int64_t batch, m, result_stride;
  int n, k, depth;
  int rows, columns, waves;  // of a block
  // How many entries and rows a block covers, and the rows from one of its tiles to the next.
  int entry_span, row_span, row_step;
  Operand<T> a, b, bias;
  Lines epilogue_buffer;
  float alpha, beta;
  T* result;
  OuterBatch outer;
};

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

// Writes the wave's first `columns` columns to the epilogue buffer. With kPaired, each store writes
// kAdjacent adjacent elements.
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

// A block's state as it iterates over its tiles. Each phase of a step takes the kernel's arguments
// as a parameter and reloads them, because they are too many to keep in scalar registers.
template <class T, int kRows, bool kBiased>
class Walk {
 public:
  using Loader = TileLoader<Panel<T>, kWave>;

  HIPGRAD_DEVICE Walk(const Args<T>& args, Block block) : wave_(wave_id()) {
    const auto by_across = args.by_across.narrow(block.index);
    const auto by_down = args.by_down.narrow(by_across[0]);
    const int64_t entry = int64_t{by_down[0]} * args.entry_span;
    const int64_t row = int64_t{by_down[1]} * args.row_span;
    column_ = by_across[1] * args.columns;
    all_rows_ = count_below(row, args.m, args.row_span);
    tiles_ = count_below(entry, args.batch, args.entry_span) * ceil_div(all_rows_, args.rows);
    wave_row_ = args.by_waves(wave_) * kRows;
    wave_column_ = wave_ * kPersistentWaveSide - args.by_waves(wave_) * args.columns;
    const OuterBatch::Offsets outer = args.outer.offsets(entry);
    a_ = outer.a + args.a.source.offset(entry, row + panel_of_a(), 0);
    b_ = outer.b + args.b.source.offset(entry, column_ + panel_of_b(args), 0);
    bias_ = args.bias.source.offset(entry, row, column_);
    starts_ = {address_in(args.a.source.data + a_), address_in(args.b.source.data + b_),
               address_in(args.bias.source.data + bias_)};
    result_ = (entry * args.m + row) * args.n + column_;
  }

  HIPGRAD_DEVICE bool has(const Step& step) const { return step.tile < tiles_; }

  HIPGRAD_DEVICE void issue(const Args<T>& args, const Step& step, Loader& of_a, Loader& of_b) {
    const int depth = std::min(step.left, args.depth);
    args.a.issue(of_a, step, a_, has(step) ? rows_of(args, step) : 0, panel_of_a(), depth);
    args.b.issue(of_b, step, b_, has(step) ? columns_of(args) : 0, panel_of_b(args), depth);
    const bool last = step.left <= args.depth;
    a_ += last ? args.a.tile_stride : args.a.step_stride;
    b_ += last ? args.b.tile_stride : args.b.step_stride;
  }

  // A tile's bias is loaded together with the tile's last step.
  HIPGRAD_DEVICE void load_bias(const Args<T>& args, const Step& step) {
    if (!kBiased || !has(step) || step.left > args.depth || !args.bias.moves(step.tile)) return;
    const int count = args.bias.lines.stride == 0 ? 1 : rows_of(args, step);
    args.bias.lines.load(args.bias.slot(step.slot), args.bias.source.data + bias_, count, count,
                         columns_of(args));
    bias_ += args.bias.tile_stride;
  }

  HIPGRAD_DEVICE void multiply(const Args<T>& args, const Step& step) {
    if (!is_busy(args, step)) return;
    const int depth = std::min(step.left, args.depth);
    if constexpr (kCopiesAsync) {
      const auto left = args.a.pitched(args.a.staged(step, starts_[0]), wave_row_, depth);
      const auto right = args.b.pitched(args.b.staged(step, starts_[1]), wave_column_, depth);
      left.with_layout([&](PitchedOperand<T> a) {
        right.with_layout([&](PitchedOperand<T> b) { multiply_pitched(a, b); });
      });
    } else {
#pragma unroll
      for (int k = 0; k < kPanelDepth; k += Unit::kDepth) {
        if (k < depth) multiply_at(args.a.panel(wave_row_), args.b.panel(wave_column_), k);
      }
    }
  }

  // Writes the tile that `step` ends to the epilogue buffer.
  HIPGRAD_DEVICE void finish_tile(const Args<T>& args, const Step& step) {
    const bool busy = is_busy(args, step);
    if (kBiased && args.bias.moves(step.tile)) {
      const int pitch = args.bias.lines.stride == 0 ? 0 : args.bias.lines.pitch;
      const T* corner = args.bias.staged(step, starts_[2]) + wave_row_ * pitch + wave_column_;
      if (busy) {
        for_each_accumulator<T, kDown, 1>([&](int i, int j, int e, int down, int across) {
          terms_[i][j][e] = args.beta * widen(corner[down * pitch + across]);
        });
      }
      // A bias that all tiles share is staged in the epilogue buffer, which is overwritten next.
      if (args.bias.kept) block_sync();
    }
    if (busy) {
      const int pitch = args.epilogue_buffer.pitch, columns = columns_of(args) - wave_column_;
      T* corner = reinterpret_cast<T*>(dynamic_shared()) +
                  args.epilogue_buffer.skew(address_in(args.result + result_)) + wave_row_ * pitch +
                  wave_column_;
      const auto value = [&](int i, int j, int e) {
        return kBiased ? fma(args.alpha, accumulators_[i][j][e], terms_[i][j][e])
                       : args.alpha * accumulators_[i][j][e];
      };
      Unit::kAdjacent > 1 && args.n % 2 == 0 ? lay_out<true, kDown>(corner, pitch, columns, value)
                                             : lay_out<false, kDown>(corner, pitch, columns, value);
    }
    accumulators_ = {};
  }

  HIPGRAD_DEVICE void store_tile(const Args<T>& args, const Step& step) {
    args.epilogue_buffer.store(args.result + result_, reinterpret_cast<const T*>(dynamic_shared()),
                               rows_of(args, step), columns_of(args));
    result_ += args.result_stride;
  }

 private:
  using Unit = Tile<T>;
  static constexpr int kDown = kRows / kTileSide;

  // The first row of a, and the first column of b, that this wave loads. With copies through
  // registers, the block's first waves load the panels of a, and its last waves load the panels of
  // b.
  HIPGRAD_DEVICE int panel_of_a() const { return kCopiesAsync ? 0 : wave_ * kPersistentWaveSide; }
  HIPGRAD_DEVICE int panel_of_b(const Args<T>& args) const {
    return kCopiesAsync ? 0 : (args.waves - 1 - wave_) * kPersistentWaveSide;
  }
  HIPGRAD_DEVICE int rows_of(const Args<T>& args, const Step& step) const {
    return std::min(all_rows_ - step.tile * args.row_step, args.rows);
  }
  HIPGRAD_DEVICE int columns_of(const Args<T>& args) const {
    return std::min(args.n - column_, args.columns);
  }
  HIPGRAD_DEVICE bool is_busy(const Args<T>& args, const Step& step) const {
    return wave_row_ < rows_of(args, step) && wave_column_ < columns_of(args);
  }

  // Accumulates a * b over the depth of one matrix instruction, from K index `k` on.
  template <class F>
  HIPGRAD_DEVICE void multiply_at(const F& a, const F& b, int k) {
    typename Unit::B columns[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) columns[j] = Unit::load_b(b, j * kTileSide, k);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const auto rows = Unit::load_a(a, i * kTileSide, k);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) Unit::multiply(accumulators_[i][j], rows, columns[j]);
    }
  }

  HIPGRAD_DEVICE void multiply_pitched(PitchedOperand<T> a, PitchedOperand<T> b) {
    static_assert(kPersistentDepthStep % Unit::kDepth == 0);
#pragma unroll 1
    do {
      multiply_at(a, b, 0);
      a.advance(Unit::kDepth);
      b.advance(Unit::kDepth);
    } while (a.depth > 0);
  }

  int wave_, wave_row_, wave_column_;
  int column_, all_rows_, tiles_;
  // The offsets of the next loads of a, b and the bias, and of the next tile of the result. If
  // these were pointers, nvcc would lose track of their being in global memory.
  int64_t a_, b_, bias_, result_;
  Array<uint32_t, 3> starts_;  // the low address bits of the first loads of a, b and the bias
  WaveAccumulators<kDown> accumulators_{}, terms_{};
};

template <class T, int kRows, bool kBiased>
HIPGRAD_KERNEL(kPersistentThreads, 1)
gemm_persistent_kernel(Slice<kPersistentThreads> slice, Args<T> args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  Walk<T, kRows, kBiased> walk(args, block);
  // The first iteration is the pipeline's prologue, and only loads.
#pragma unroll 1
  for (Step next{-1, 0, 0}; walk.has(next);) {
    const Step now = next;
    const bool ends_tile = now.left <= args.depth, writes = ends_tile && now.tile >= 0;
    next = {now.tile + ends_tile, ends_tile ? args.k : now.left - args.depth, now.slot ^ 1};
    await_copies();
    block_sync();
    TileLoader<Panel<T>, kWave> of_a(thread_in_loop() % kWave), of_b(thread_in_loop() % kWave);
    if (walk.has(next) || !kCopiesAsync) walk.issue(args_in_loop(args), next, of_a, of_b);
    if (kCopiesAsync) walk.load_bias(args, next);
    if (now.tile >= 0) walk.multiply(args_in_loop(args), now);
    if (writes) walk.finish_tile(args_in_loop(args), now);
    if (writes || !kCopiesAsync) block_sync();
    of_a.commit();
    of_b.commit();
    if (!kCopiesAsync) walk.load_bias(args_in_loop(args), next);
    if (writes) walk.store_tile(args_in_loop(args), now);
  }
}

template <class T>
void launch_type(const Problem& problem, const Schedule& schedule, const Queue& queue) {
  const PersistentLayout layout(problem, schedule, queue.limits);
  const int rows = schedule.waves_down * schedule.wave_rows,
            columns = schedule.waves_across * kPersistentWaveSide;
  const int threads = schedule.waves_down * schedule.waves_across * queue.limits.wave_size;
  const int entry_span = schedule.go_down ? 1 : schedule.tiles;
  const int row_span = rows * (schedule.go_down ? schedule.tiles : 1);
  const int entry_step = schedule.go_down ? 0 : 1, row_step = schedule.go_down ? rows : 0;
  const int64_t across = ceil_div(problem.n, columns), down = ceil_div(problem.m, row_span);
  const int64_t last_step = (problem.k - 1) / schedule.depth * schedule.depth;
  const auto operand = [&](const Matrix& matrix, int64_t extent,
                           const PersistentLayout::Slots& slots, bool by_rows, int rows_down,
                           int64_t columns_back) {
    const int64_t stride = entry_step * matrix.batch_stride + rows_down * matrix.row_stride;
    return Operand<T>{.source = {problem, matrix, extent},
                      .step_stride = schedule.depth * matrix.column_stride,
                      .tile_stride = stride - columns_back * matrix.column_stride,
                      .skew_stride = static_cast<uint32_t>(stride),
                      .first = slots.first,
                      .slot_stride = slots.stride,
                      .kept = slots.kept,
                      .k_major = by_rows,
                      .lines = {slots.lines, matrix, by_rows, threads}};
  };
  const Args<T> args{
      .by_across = Divider::small(across),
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
      .waves = schedule.waves_down * schedule.waves_across,
      .entry_span = entry_span,
      .row_span = row_span,
      .row_step = row_step,
      .a = operand(problem.a, problem.m, layout.a, is_k_major(problem.a), row_step, last_step),
      .b = operand(problem.b, problem.n, layout.b, is_k_major(problem.b), 0, last_step),
      .bias = operand(problem.bias, problem.m, layout.bias, true, row_step, 0),
      .epilogue_buffer = {layout.epilogue_buffer,
                          {.row_stride = problem.n, .column_stride = 1},
                          true,
                          threads},
      .alpha = static_cast<float>(problem.alpha),
      .beta = static_cast<float>(problem.beta),
      .result = static_cast<T*>(problem.result),
      .outer = {problem, queue.limits}};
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
