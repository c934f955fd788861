// Rows of a few aligned vectors.
//
// A few lanes take a row, two vectors each, and keep it unpacked in registers. For the shortest
// rows a lane has one vector of two rows instead, so that each instruction covers whole sectors.
// That leaves so little work for a thread that it takes many of them to reach the speed of memory,
// its bound.
#include "hip/softmax/ops.h"

namespace hipgrad::hip::softmax {
namespace {

struct Rows {
  int lanes_log2;
  int vectors;
  Indexer<3> start;
};

template <class Op, int kCount>
HIPGRAD_KERNEL(kThreads, sizeof(typename Op::Real) == 8 ? 4
                         : Op::kInputs == 1             ? 6
                                                        : 5)
softmax_short_rows_kernel(Slice<kThreads> slice, Args<Op> args, Rows rows) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr int kWidth = Op::kWidth, kRows = kShortRowVectors / kCount;
  using Loaded = Vector<typename Op::Input, kWidth>;
  const Op& op = args.op;

  // Spare lanes go on too, because the whole wave has to reach the shuffles.
  const int lanes = 1 << rows.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t first_row =
      (int64_t{block.index} * kRows * kThreads + threadIdx.x) >> rows.lanes_log2;
  const auto offset = [&](int k) { return (k * lanes + lane) * kWidth; };

  Loaded held[kRows][kCount][Op::kInputs];
  int left[kRows];
  typename Op::Result* target[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = first_row + (r * kThreads >> rows.lanes_log2);
    const auto start = rows.start(row < args.rows ? row : 0);
    left[r] = row < args.rows ? rows.vectors - lane : 0;
    target[r] = args.result + start[kResult];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      typename Loaded::Values padding;
#pragma unroll
      for (Real& value : padding.item) value = Op::padding()[i];
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        held[r][k][i] = Loaded::of(padding);
        if (k * lanes < left[r]) held[r][k][i] = Loaded::load(args.input[i] + start[i] + offset(k));
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    HeldRow<Op, kCount * kWidth> mine;
#pragma unroll
    for (int n = 0; n < kCount * kWidth; ++n)
      mine.items[n] = item_of<Op>(held[r][n / kWidth], n % kWidth);
    const auto factors = op.factors(mine.summarize(op, lanes));
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Array<Real, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[e] = mine.result(op, factors, k * kWidth + e);
      if (k * lanes < left[r]) args.template blend<kWidth>(target[r] + offset(k), values);
    }
  }
}

}  // namespace

void launch_short_rows(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const Rows rows{log2_of(plan.lanes),
                  static_cast<int>(problem.reduced[0].size / width_of(problem)),
                  Indexer<3>(problem.kept, queue.limits)};
  const int per_block = kThreads / plan.lanes * kShortRowVectors / plan.per_thread;
  const Grid grid{ceil_div(count_of(problem.kept), per_block), kThreads};
  with_op(problem, [&]<class Op>(Op op) {
    with_constant<1, kShortRowVectors>(plan.per_thread, [&]<int kCount>() {
      launch<softmax_short_rows_kernel<Op, kCount>>(
          queue, grid, Args<Op>(op, problem, plan, pass, grid.blocks), rows);
    });
  });
}

}  // namespace hipgrad::hip::softmax
