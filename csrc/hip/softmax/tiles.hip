// Short rows of odd length, and every layout that the other strategies do not take.
//
// A block copies a tile of rows to shared memory, each operand in the order that suits it: rows
// that follow each other as one run of vectors, others element by element along or across the
// rows. A few lanes then take each row, and the result leaves the same way. So operands need not
// agree on a layout. It is bound by memory when all are flat, and by address arithmetic otherwise.
#include "hip/common/flat_copy.h"
#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {
namespace {

// How one operand moves between global and shared memory.
struct Route {
  bool flat, across;
  int lanes_log2;  // neighbouring threads that go the way of `across`
  int pitch, at;   // of its rows in shared memory, and of the first in bytes
};

struct Tiles {
  int rows, columns;  // of a tile
  int lanes_log2, per_thread;
  Array<Route, 3> route;
  Indexer<3> row_start, column_offset;
};

struct Tile {
  int64_t first_row, first_column;
  int rows, columns;
};

template <bool kLoad, int kOperand, class T>
HIPGRAD_DEVICE void move(T* global, const Tiles& tiles, const Tile& tile) {
  constexpr int kBatch = 8;  // loads in flight
  const Route& route = tiles.route[kOperand];
  T* staged = reinterpret_cast<T*>(dynamic_shared() + route.at);
  if (route.flat) {
    T* first = global + tile.first_row * tile.columns;
    return kLoad ? load_flat<kThreads>(staged, first, tile.rows * tile.columns)
                 : store_flat<kThreads>(first, staged, tile.rows * tile.columns);
  }
  const int near = threadIdx.x & ((1 << route.lanes_log2) - 1),
            far = threadIdx.x >> route.lanes_log2;
  const int near_stride = 1 << route.lanes_log2, far_stride = kThreads >> route.lanes_log2;
  const int row_step = route.across ? near_stride : far_stride;
  const int column_step = route.across ? far_stride : near_stride;
  const bool linear = tiles.column_offset.is_linear();
  const int64_t stride = tiles.column_offset.outer_stride(kOperand);
#pragma unroll 1
  for (int r = route.across ? near : far; r < tile.rows; r += row_step) {
    T* row = global + tiles.row_start(tile.first_row + r)[kOperand];
    T* cell = staged + r * route.pitch;
    int c = route.across ? far : near;
    if (linear) {
      row += (tile.first_column + c) * stride;
#pragma unroll 1
      for (; c < tile.columns; c += kBatch * column_step) {
        T batch[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b, row += column_step * stride) {
          if (c + b * column_step >= tile.columns) continue;
          kLoad ? batch[b] = *row : * row = cell[c + b * column_step];
        }
#pragma unroll
        for (int b = 0; b < kBatch && kLoad; ++b) {
          if (c + b * column_step < tile.columns) cell[c + b * column_step] = batch[b];
        }
      }
    }
#pragma unroll 1
    for (; c < tile.columns; c += column_step) {
      T& element = row[tiles.column_offset(tile.first_column + c)[kOperand]];
      kLoad ? cell[c] = element : element = cell[c];
    }
  }
}

// Each thread holds at most kCount elements of a row, and at least kSure, which need no test. The
// fully general form is also the one that blends, and that takes rows in several parts.
template <int kCount, int kSure, class Op>
HIPGRAD_DEVICE void map_tile(const Args<Op>& args, const Tiles& tiles, const Tile& tile,
                             uint32_t part) {
  using Input = typename Op::Input;
  using Result = typename Op::Result;
  const Op& op = args.op;
  constexpr bool kGeneral = kCount == kTileElements && kSure == 0;
  const Phase phase = kGeneral ? args.phase : Phase::kWhole;
  const int lanes = 1 << tiles.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int count = (tile.columns - lane + lanes - 1) >> tiles.lanes_log2;
  const auto has = [&](int k) { return k < kSure || k < count; };
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kThreads >> tiles.lanes_log2) {
    // Spare lanes repeat the last row, since the whole wave has to reach the shuffles.
    const int wanted = first + (threadIdx.x >> tiles.lanes_log2);
    const int r = wanted < tile.rows ? wanted : tile.rows - 1;
    const auto cells = [&]<class T>(Tag<T>, int operand) {
      const Route& route = tiles.route[operand];
      return reinterpret_cast<T*>(dynamic_shared() + route.at) + r * route.pitch + lane;
    };
    HeldRow<Op, kCount> mine;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      const Input* cell = cells(Tag<Input>{}, i);
#pragma unroll
      for (int k = 0; k < kCount; ++k, cell += lanes)
        mine.items[k][i] = has(k) ? widen(*cell) : Op::padding()[i];
    }

    typename Op::Summary summary;
    if (phase == Phase::kApply) {
      summary = args.summary(tile.first_row + r);
    } else {
      summary = mine.summarize(op, lanes);
    }
    if (r != wanted) continue;
    if (phase == Phase::kSummarize) {
      if (lane == 0) args.summary(tile.first_row + r, part) = summary;
      continue;
    }

    const auto factors = op.factors(summary);
    const bool blends = kGeneral && args.beta != 0;
    Result* cell = cells(Tag<Result>{}, kResult);
#pragma unroll
    for (int k = 0; k < kCount; ++k, cell += lanes) {
      if (!has(k)) continue;
      const auto value = kGeneral ? op.apply(factors, mine.items[k]) : mine.result(op, factors, k);
      *cell = narrow<Result>(blends ? value + args.beta * widen(*cell) : value);
    }
  }
}

// Picks the form of map_tile() for the row length, in steps of kStep elements a thread.
template <int kStep, int kCount = kStep, class Op>
HIPGRAD_DEVICE void map_whole_rows(const Args<Op>& args, const Tiles& tiles, const Tile& tile) {
  if (kCount == kTileElements || tiles.per_thread <= kCount) {
    map_tile<kCount, kCount - kStep>(args, tiles, tile, 0);
  } else if constexpr (kCount < kTileElements) {
    map_whole_rows<kStep, kCount + kStep>(args, tiles, tile);
  }
}

template <class Op>
HIPGRAD_KERNEL(kThreads, sizeof(typename Op::Real) == 8 ? 2 : 4)
softmax_tiles_kernel(Slice<kThreads> slice, Args<Op> args, Tiles tiles) {
  const Block block = slice.wait_for_previous_kernel();
  using Input = typename Op::Input;
  const uint32_t number = args.number_of(block), part = number % args.parts;
  Tile tile{int64_t{number / args.parts} * tiles.rows, int64_t{part} * tiles.columns, 0, 0};
  tile.rows = count_below(tile.first_row, args.rows, tiles.rows);
  tile.columns = count_below(tile.first_column, args.length, tiles.columns);
  const bool writes = args.phase != Phase::kSummarize;

  move<true, kInput>(const_cast<Input*>(args.input[kInput]), tiles, tile);
  if constexpr (Op::kInputs > 1)
    move<true, kGrad>(const_cast<Input*>(args.input[kGrad]), tiles, tile);
  if (writes && args.beta != 0) move<true, kResult>(args.result, tiles, tile);
  await_copies();
  __syncthreads();

  // Padding costs as much as an element, and the narrower the type, the less time there is for it.
  constexpr int kBytes = sizeof(Input) + sizeof(typename Op::Result);
  if (kBytes > 8 || args.phase != Phase::kWhole || args.beta != 0) {
    map_tile<kTileElements, 0>(args, tiles, tile, part);
  } else {
    map_whole_rows<kBytes == 4 ? 2 : 4>(args, tiles, tile);
  }

  __syncthreads();
  if (writes) move<false, kResult>(args.result, tiles, tile);
}

}  // namespace

void launch_tiles(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const auto columns = static_cast<int>(
      std::min<int64_t>(count_of(problem.reduced), int64_t{plan.lanes} * plan.per_thread));
  Tiles tiles{plan.tile_rows,
              columns,
              log2_of(plan.lanes),
              plan.per_thread,
              {},
              Indexer<3>(problem.kept, queue.limits),
              Indexer<3>(problem.reduced, queue.limits)};
  Grid grid{ceil_div(count_of(problem.kept), plan.tile_rows) * plan.parts, kThreads};
  for (const Operand operand : {kInput, kGrad, kResult}) {
    if (operand == kGrad && !problem.backward) continue;
    const bool flat = plan.parts == 1 && is_flat(problem, operand);
    const bool across = runs_across(problem, operand);
    const int lanes = across ? power_of_two_for(plan.tile_rows / 2 + 1, kThreads)
                             : power_of_two_for(ceil_div(columns, 4), queue.limits.wave_size);
    // An odd pitch puts the same column of neighbouring rows in different banks.
    const int pitch = flat ? columns : columns | 1;
    tiles.route[operand] = {flat, across, log2_of(lanes), pitch, grid.shared_bytes};
    grid.shared_bytes +=
        round_up(plan.tile_rows * pitch * element_bytes(problem, operand), kVectorBytes);
  }
  with_op(problem, [&]<class Op>(Op op) {
    launch<softmax_tiles_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass, grid.blocks),
                                     tiles);
  });
}

}  // namespace hipgrad::hip::softmax
