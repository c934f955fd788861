// Rows whose result is contiguous, held in registers between the reduction and the map.
//
// A row belongs to a few lanes, a wave, a block or a cluster, whichever is the least that holds it.
// The result's row sets the alignment: the elements before its first whole vector and after its
// last go to one thread each, so odd lengths keep their vectors. It is bound by memory.
#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {
namespace {

struct Rows {
  int lanes, lanes_log2;  // The logarithm is used only if a wave holds several rows.
  int per_thread;
  bool clustered;
  Array<int64_t, 2> stride;  // the inputs' strides along a row
  Indexer<3> start;
};

// Joins the summaries of the waves that share a row. Each writes its own to every block.
template <class Op>
HIPGRAD_DEVICE auto join_waves(const Op& op, typename Op::Summary summary, int rank, int blocks) {
  auto& slots = shared<Array<typename Op::Summary, kMaxCluster * kMaxRowThreads / kMinWave>>();
  const int lane = threadIdx.x % kWave, waves = blockDim.x / kWave;
  auto* slot = &slots[rank * waves + threadIdx.x / kWave];
  if (blocks > 1) {
    cluster_wait();
    if (lane < blocks) *in_cluster_block(slot, lane) = summary;
    cluster_sync();
  } else {
    if (lane == 0) *slot = summary;
    __syncthreads();
  }
  summary = lane < blocks * waves ? slots[lane] : Op::nothing();
  for (int other = lane + kWave; other < blocks * waves; other += kWave) {
    summary = op(summary, slots[other]);
  }
  return reduce_lanes(summary, kWave, op);
}

template <class Op>
inline constexpr int kThreadsOf = max_row_threads(sizeof(typename Op::Input));

template <class Op>
HIPGRAD_KERNEL(kThreadsOf<Op>, 1)
softmax_rows_kernel(Slice<kThreadsOf<Op>> slice, Args<Op> args, Rows rows) {
  const Block block = slice.wait_for_previous_kernel();
  using Input = typename Op::Input;
  using Result = typename Op::Result;
  constexpr int kWidth = Op::kWidth, kInputs = Op::kInputs;
  constexpr int kCount = kRowVectors / kInputs;
  const Op& op = args.op;
  const Phase phase = args.phase;
  const bool clustered = rows.clustered;
  if (clustered) cluster_arrive();

  // Finds the row and the part of it. Spare lanes go on too, because the whole wave has to reach
  // the shuffles.
  const bool whole_block = rows.lanes == static_cast<int>(blockDim.x);
  const uint32_t number = args.number_of(block);
  const uint32_t part = whole_block ? number % args.parts : 0;
  const int lane = whole_block ? threadIdx.x : threadIdx.x & (rows.lanes - 1);
  const int64_t row = whole_block ? number / args.parts : block.thread() >> rows.lanes_log2;
  const int64_t length = row < args.rows ? args.length : 0;
  const auto start = rows.start(row < args.rows ? row : 0);

  // Finds this thread's vectors, and its element before or after the row's aligned vectors.
  Result* result = args.result + start[kResult];
  const int head = count_below(0, length, -address_in<Result>(result) & (kWidth - 1));
  const int64_t vectors = (length - head) / kWidth;
  const int span = rows.per_thread * rows.lanes;
  const int left = count_below(int64_t{part} * span, vectors, span) - lane;
  const auto has = [&](int k) { return k * rows.lanes < left; };
  const int64_t first = head + (int64_t{part} * span + lane) * kWidth;
  const int step = rows.lanes * kWidth;
  const int64_t loose = lane < head ? lane : lane + vectors * kWidth;
  const bool has_loose = part == 0 && loose < length;

  Vector<Input, kWidth> held[kCount][kInputs];
  auto loose_item = Op::padding();
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const int64_t stride = rows.stride[i];
    const Input* source = args.input[i] + start[i] + first * stride;
    if (stride == 1 && address_in<Input>(source) % kWidth == 0) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (has(k)) held[k][i] = Vector<Input, kWidth>::load(source + k * step);
      }
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (has(k)) held[k][i] = Vector<Input, kWidth>::gather(source + k * step * stride, stride);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    if (has_loose) loose_item[i] = widen(args.input[i][start[i] + loose * rows.stride[i]]);
  }

  typename Op::Summary summary;
  if (phase == Phase::kApply) {
    summary = args.summary(row);
  } else {
    const auto each = [&](auto take) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!has(k)) break;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) take(0, item_of<Op>(held[k], e));
      }
      take(0, loose_item);
    };
    const auto across = [&](auto x, auto combine) { return reduce_lanes(x, rows.lanes, combine); };
    summary = op.template summarize<1>(each, across)[0];
    if (whole_block) {
      summary = join_waves(op, summary, clustered ? part : 0, clustered ? args.parts : 1);
    }
    if (phase == Phase::kSummarize) {
      if (lane == 0) args.summary(row, part) = summary;
      return;
    }
  }

  const auto factors = op.factors(summary);
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (!has(k)) break;
    Array<typename Op::Real, kWidth> values;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[e] = op.apply(factors, item_of<Op>(held[k], e));
    args.template blend<kWidth>(result + first + k * step, values);
  }
  if (has_loose) args.template blend<1>(result + loose, {op.apply(factors, loose_item)});
}

}  // namespace

void launch_rows(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const Dim<3>& along = problem.reduced[0];
  const Rows rows{plan.lanes,
                  log2_of(plan.lanes),
                  plan.per_thread,
                  plan.clustered,
                  {along.stride[kInput], along.stride[kGrad]},
                  Indexer<3>(problem.kept, queue.limits)};
  const Grid grid{
      .blocks = ceil_div(count_of(problem.kept), plan.threads / plan.lanes) * plan.parts,
      .threads = plan.threads,
      .cluster = plan.clustered ? static_cast<int>(plan.parts) : 1};
  with_op(problem, [&]<class Op>(Op op) {
    launch<softmax_rows_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass, grid.blocks),
                                    rows);
  });
}

}  // namespace hipgrad::hip::softmax
