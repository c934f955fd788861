// Softmax of rows whose result is contiguous. A row stays in registers between the reduction and
// the computation of its results.
//
// A row belongs to a few lanes, a wave, a block or a cluster, whichever is the smallest that holds
// it. Vectors are aligned to the result's row. The "loose" elements before the first whole vector
// and after the last go to one thread each, so rows of odd length still use vector accesses. A
// causal row is read only up to its last visible element, and the rest of its result is filled with
// a constant. The kernel is bound by memory bandwidth.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

struct Rows {
  int lanes, lanes_log2;  // The logarithm is used only if a wave holds several rows.
  int per_thread;
  bool clustered;
  Array<int64_t, 2> stride;  // the inputs' strides along a row
  Indexer<4> start;
};

template <class Op>
struct Shared {
  Mailbox mailbox;
  typename Op::Summary slots[kMaxCluster * kMaxRowThreads / kMinWave];
};

// Joins the summaries of the waves that share a row. Each wave writes its summary to the shared
// memory of every block in the cluster.
template <class Op>
HIPGRAD_DEVICE auto join_waves(const Op& op, typename Op::Summary summary, int rank, int blocks) {
  auto& [mailbox, slots] = shared<Shared<Op>>();
  const int lane = threadIdx.x % kWave, waves = blockDim.x / kWave;
  auto* slot = &slots[rank * waves + threadIdx.x / kWave];
  if (blocks > 1) {
    Mailbox::await_openings();
    if (lane < blocks) mailbox.send(lane, slot, summary);
    mailbox.receive();
  } else {
    if (lane == 0) *slot = summary;
    block_sync();
  }
  summary = lane < blocks * waves ? slots[lane] : Op::nothing();
  for (int other = lane + kWave; other < blocks * waves; other += kWave) {
    summary = op(summary, slots[other]);
  }
  return reduce_lanes(summary, kWave, op);
}

// Thread `index` of `threads` does its share of setting `count` elements to `value`.
template <int kWidth, class Result>
HIPGRAD_DEVICE void fill(Result* first, int64_t count, RealOf<Result> value, int index,
                         int threads) {
  const int head = count_below(0, count, -address_in<Result>(first) & (kWidth - 1));
  const int64_t vectors = (count - head) / kWidth;
  typename Vector<Result, kWidth>::Values values;
#pragma unroll
  for (auto& each : values.item) each = value;
  const auto vector = Vector<Result, kWidth>::of(values);
#pragma unroll 1
  for (int64_t v = index; v < vectors; v += threads) vector.store_global(first + head + v * kWidth);
  const int64_t loose = index < head ? index : index + vectors * kWidth;
  if (loose < count) first[loose] = narrow<Result>(value);
}

template <class Op>
inline constexpr int kThreadsOf = max_row_threads(sizeof(typename Op::Input));

template <class Op>
HIPGRAD_KERNEL(kThreadsOf<Op>, 1)
softmax_rows_kernel(Slice<kThreadsOf<Op>> slice, Args<Op> args, Rows rows) {
  const Block block = slice.wait_and_reverse(args.reversed);
  using Result = typename Op::Result;
  constexpr int kWidth = Op::kWidth, kInputs = Op::kInputs;
  constexpr int kCount = kRowVectors / kInputs;
  const Op& op = args.op;
  const bool clustered = rows.clustered;
  if (clustered) {
    shared<Shared<Op>>().mailbox.open(args.parts * (blockDim.x / kWave) *
                                      sizeof(typename Op::Summary));
  }

  // Finds this thread's row, and its block's part of that row. Lanes without a row do not return,
  // because the whole wave has to reach the shuffles.
  const bool whole_block = rows.lanes == static_cast<int>(blockDim.x);
  const uint32_t part = whole_block ? block.index % args.parts : 0;
  const int lane = whole_block ? threadIdx.x : threadIdx.x & (rows.lanes - 1);
  const int64_t row = whole_block ? block.index / args.parts : block.thread() >> rows.lanes_log2;
  const bool exists = row < args.rows;
  const auto start = rows.start(exists ? row : 0);
  const int64_t key = start[kKey], length = exists ? args.visible(key) : 0;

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

  Loaded<Op> held[kCount];
  args.for_each_input([&]<int kOperand, class T>(const T* data) {
    const int64_t stride = rows.stride[kOperand];
    const T* source = data + start[kOperand] + first * stride;
    if (stride == 1 && address_in<T>(source) % kWidth == 0) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (has(k)) held[k].template of<kOperand>() = VectorOf<T, kWidth>::load(source + k * step);
      }
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (has(k))
          held[k].template of<kOperand>() =
              VectorOf<T, kWidth>::gather(source + k * step * stride, stride);
      }
    }
  });
  Array<typename Op::Real, 2> loose_values{};
  args.for_each_input([&]<int kOperand>(const auto* data) {
    if (has_loose)
      loose_values[kOperand] = widen(data[start[kOperand] + loose * rows.stride[kOperand]]);
  });
  const int target = op.target_of(key), to_target = target - static_cast<int>(first);
  const auto item = [&](int k, int e) {
    return held[k].item(op, e, {static_cast<int>(first) + k * step + e, to_target - k * step == e});
  };
  auto loose_item = Op::padding();
  if (has_loose)
    loose_item = op.item(loose_values[kInput], loose_values[kOther],
                         {static_cast<int>(loose), loose == target});

  typename Op::Summary summary;
  if (args.applies_only()) {
    summary = args.summary(exists ? row : 0, key);
  } else {
    const auto each = [&](auto take) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!has(k)) break;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) take(0, item(k, e));
      }
      take(0, loose_item);
    };
    const auto across = [&](auto x, auto combine) { return reduce_lanes(x, rows.lanes, combine); };
    summary = op.template summarize<1>(each, across)[0];
    if (whole_block) {
      summary = join_waves(op, summary, clustered ? part : 0, clustered ? args.parts : 1);
    }
    if (args.phase == Phase::kSummarize) {
      if (lane == 0) args.summary(row, key, part) = summary;
      return;
    }
  }

  if constexpr (Op::kWritesResult) {
    const auto factors = op.factors(summary, {key, target});
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (!has(k)) break;
      Array<typename Op::Real, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[e] = op.apply(factors, item(k, e));
      args.template blend<kWidth>(result + first + k * step, values);
    }
    if (has_loose) args.template blend<1>(result + loose, {op.apply(factors, loose_item)});
    if (args.is_causal() && exists) {
      fill<kWidth>(result + length, args.length - length, op.apply(factors, Op::padding()),
                   part * rows.lanes + lane, args.parts * rows.lanes);
    }
  } else {
    args.add_up(exists && lane == 0 ? op.finish(summary, {key, target}) : typename Args<Op>::Sums{},
                block);
  }
}

}  // namespace

void launch_rows(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const Dim<4>& along = problem.reduced[0];
  const Rows rows{plan.lanes,
                  log2_of(plan.lanes),
                  plan.per_thread,
                  plan.clustered,
                  {along.stride[kInput], along.stride[kOther]},
                  Indexer<4>(problem.kept, queue.limits)};
  const Grid grid{.blocks = plan.blocks,
                  .threads = plan.threads,
                  .cluster = plan.clustered ? static_cast<int>(plan.parts) : 1};
  with_op(problem, [&]<class Op>(Op op) {
    launch<softmax_rows_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass), rows);
  });
}

}  // namespace hipgrad::hip::softmax
