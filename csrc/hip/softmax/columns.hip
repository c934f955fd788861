// Strided rows that lie side by side, as the channels of an NCHW tensor do.
//
// A thread takes one vector of neighbouring rows, at every few positions along them, and parks
// what it reads in shared memory. A block's threads lie first across the rows, so that it reads
// whole cache lines, and then along them. Longer rows take a cluster. It is bound by memory.
//
// With 64 KiB, a block that holds whole rows may leave a compute unit fewer than 8 waves. That
// costs less than reading the rows twice.
#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {
namespace {

struct Columns {
  int across, across_log2;  // threads
  int per_thread;
  bool clustered;
  int summaries_at;          // in shared memory, after the parked inputs
  Array<int64_t, 3> stride;  // along a row
  Indexer<3> start;          // of each group of rows
};

template <class Op>
HIPGRAD_KERNEL(kThreads, 3)
softmax_columns_kernel(Slice<kThreads> slice, Args<Op> args, Columns columns) {
  const Block block = slice.wait_for_previous_kernel();
  using Summary = typename Op::Summary;
  using Factors = typename Op::Factors;
  constexpr int kWidth = Op::kWidth, kInputs = Op::kInputs;
  using Loaded = Vector<typename Op::Input, kWidth>;
  const Op& op = args.op;
  if (columns.clustered) cluster_arrive();

  const int thread = threadIdx.x;
  const uint32_t number = args.number_of(block), part = number % args.parts;
  const int x = thread & (columns.across - 1), down = kThreads >> columns.across_log2;
  const int64_t first_group = int64_t{number / args.parts} * columns.across;
  const bool active = (first_group + x) * kWidth < args.rows;
  const auto start = columns.start(active ? first_group + x : 0);
  const int span = columns.per_thread * down;
  const int64_t first = int64_t{part} * span + (thread >> columns.across_log2);
  const int count = active ? ceil_div(count_below(first, args.length, span), down) : 0;

  // Only the thread that parked a vector reads it, so these need no barrier.
  Loaded* parked = reinterpret_cast<Loaded*>(dynamic_shared()) + thread;
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const auto* source = args.input[i] + start[i] + first * columns.stride[i];
#pragma unroll 4
    for (int k = 0; k < count; ++k, source += down * columns.stride[i]) {
      if constexpr (sizeof(Loaded) == kVectorBytes) {
        copy_async(&parked[(k * kInputs + i) * kThreads], source);
      } else {
        parked[(k * kInputs + i) * kThreads] = Loaded::load(source);
      }
    }
  }
  await_copies();
  const auto read = [&](int k) {
    Array<Loaded, kInputs> vectors;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) vectors[i] = parked[(k * kInputs + i) * kThreads];
    return vectors;
  };

  // A "layer" is the threads of one row that can shuffle. The block's row (x, e) is at e * across +
  // x.
  const int tile_rows = columns.across * kWidth;
  const int layer_threads = columns.across > kWave ? columns.across : kWave;
  const int layers = kThreads / layer_threads;
  auto* layered = reinterpret_cast<Summary*>(dynamic_shared() + columns.summaries_at);
  Summary* from_blocks = layered + layers * tile_rows;
  const auto row_of = [&](int index) {
    return (first_group + (index & (columns.across - 1))) * kWidth + (index >> columns.across_log2);
  };
  const auto join = [&](const Summary* summaries, int parts, int index) {
    Summary summary = summaries[index];
    for (int p = 1; p < parts; ++p) summary = op(summary, summaries[p * tile_rows + index]);
    return summary;
  };

  if (args.phase != Phase::kApply) {
    const auto each = [&](auto take) {
#pragma unroll 2
      for (int k = 0; k < count; ++k) {
        const auto vectors = read(k);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) take(e, item_of<Op>(vectors, e));
      }
    };
    const auto summaries = op.template summarize<kWidth>(each, [&](auto value, auto combine) {
      return reduce_lanes(value, kWave, combine, columns.across);
    });
    if (thread % layer_threads < columns.across) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        layered[thread / layer_threads * tile_rows + e * columns.across + x] = summaries[e];
      }
    }
    __syncthreads();
  }
  if (columns.clustered) {
    cluster_wait();
    for (int index = thread; index < tile_rows; index += kThreads) {
      const Summary summary = join(layered, layers, index);
      for (uint32_t rank = 0; rank < args.parts; ++rank) {
        *in_cluster_block(&from_blocks[part * tile_rows + index], rank) = summary;
      }
    }
    cluster_sync();
  }

  // Each row's factors take the place of its first summary.
  static_assert(sizeof(Factors) == sizeof(Summary));
  for (int index = thread; index < tile_rows && args.phase != Phase::kSummarize;
       index += kThreads) {
    const int64_t row = row_of(index);
    const Summary summary = args.phase == Phase::kApply ? args.summary(row < args.rows ? row : 0)
                            : columns.clustered         ? join(from_blocks, args.parts, index)
                                                        : join(layered, layers, index);
    layered[index] = bit_cast<Summary>(op.factors(summary));
  }
  if (args.phase == Phase::kSummarize) {
    for (int index = thread; index < tile_rows; index += kThreads) {
      if (row_of(index) < args.rows)
        args.summary(row_of(index), part) = join(layered, layers, index);
    }
    return;
  }
  __syncthreads();

  Factors factors[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) factors[e] = bit_cast<Factors>(layered[e * columns.across + x]);
  auto* target = args.result + start[kResult] + first * columns.stride[kResult];
#pragma unroll 2
  for (int k = 0; k < count; ++k, target += down * columns.stride[kResult]) {
    const auto vectors = read(k);
    Array<typename Op::Real, kWidth> values;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[e] = op.apply(factors[e], item_of<Op>(vectors, e));
    args.template blend<kWidth>(target, values);
  }
}

}  // namespace

void launch_columns(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const int width = width_of(problem);
  Dims<3> groups = problem.kept;
  groups[0] = {groups[0].size / width, {width, width, width}};
  const auto& stride = problem.reduced[0].stride;
  with_op(problem, [&]<class Op>(Op op) {
    const int parked_bytes =
        plan.per_thread * Op::kInputs * kThreads * width * sizeof(typename Op::Input);
    const int cluster = plan.clustered ? static_cast<int>(plan.parts) : 1;
    const int layers = kThreads / std::max(plan.lanes, queue.limits.wave_size);
    const int summaries = (layers + (plan.clustered ? cluster : 0)) * plan.lanes * width;
    const Grid grid{ceil_div(count_of(groups), plan.lanes) * plan.parts, kThreads,
                    parked_bytes + summaries * static_cast<int>(sizeof(typename Op::Summary)),
                    cluster};
    const Columns columns{plan.lanes,
                          log2_of(plan.lanes),
                          plan.per_thread,
                          plan.clustered,
                          parked_bytes,
                          {stride[kInput], stride[kGrad], stride[kResult]},
                          Indexer<3>(groups, queue.limits)};
    launch<softmax_columns_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass, grid.blocks),
                                       columns);
  });
}

}  // namespace hipgrad::hip::softmax
