// Softmax of contiguous rows that consist of a few aligned vectors.
//
// A few lanes share a row. Each lane takes two vectors, and keeps them in registers in the
// arithmetic type. For the shortest rows, a lane instead takes one vector from each of two rows, so
// that each load and store covers whole 32-byte sectors. The kernel is bound by memory bandwidth,
// and needs high occupancy to reach it, because a thread has so few loads in flight.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

struct Rows {
  int lanes_log2;
  Indexer<4> start;
};

// The padding that replaces a vector that is not loaded. A fused op is padded later instead, after
// the elements have become items.
template <class Op, int kOperand, class T>
HIPGRAD_DEVICE VectorOf<T, Op::kWidth> padding_vector() {
  if constexpr (Op::kFused) {
    return {};
  } else {
    typename Vector<T, Op::kWidth>::Values padding;
#pragma unroll
    for (auto& value : padding.item) value = Op::padding()[kOperand];
    return Vector<T, Op::kWidth>::of(padding);
  }
}

template <class Op>
inline constexpr int kBlocksOf = sizeof(typename Op::Real) == 8   ? 4
                                 : Op::kInputs == 1 && !Op::kLoss ? 6
                                                                  : 5;

template <class Op, int kCount>
HIPGRAD_KERNEL(kThreads, kBlocksOf<Op>)
softmax_short_rows_kernel(Slice<kThreads> slice, Args<Op> args, Rows rows) {
  const Block block = slice.wait_and_reverse(args.reversed);
  using Real = typename Op::Real;
  constexpr int kWidth = Op::kWidth, kRows = kShortRowVectors / kCount;
  const Op& op = args.op;

  // Lanes without a row do not return, because the whole wave has to reach the shuffles.
  const int lanes = 1 << rows.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t first_row =
      (int64_t{block.index} * kRows * kThreads + threadIdx.x) >> rows.lanes_log2;
  const auto offset = [&](int k) { return (k * lanes + lane) * kWidth; };

  Loaded<Op> held[kRows][kCount];
  int length[kRows], visible[kRows], target[kRows];
  int64_t key[kRows];
  typename Op::Result* result[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = first_row + (r * kThreads >> rows.lanes_log2);
    const bool exists = row < args.rows;
    const auto start = rows.start(exists ? row : 0);
    key[r] = start[kKey];
    length[r] = exists ? static_cast<int>(args.length) : 0;
    visible[r] = exists ? static_cast<int>(args.visible(key[r])) : 0;
    result[r] = args.result + start[kResult];
    args.for_each_input([&]<int kOperand, class T>(const T* data) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        auto& vector = held[r][k].template of<kOperand>();
        vector = padding_vector<Op, kOperand, T>();
        if (offset(k) < visible[r]) vector = vector.load(data + start[kOperand] + offset(k));
      }
    });
    target[r] = op.target_of(key[r]);
  }

  [[maybe_unused]] typename Args<Op>::Sums sums{};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    HeldRow<Op, kCount * kWidth> mine;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      auto* items = mine.items + k * kWidth;
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        items[e] = held[r][k].item(op, e, {offset(k) + e, target[r] - offset(k) == e});
      const int count = visible[r] - offset(k);
      if ((Op::kFused || args.is_causal()) && count < kWidth) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          if (e >= count) items[e] = Op::padding();
        }
      }
    }
    const auto summary = mine.summarize(op, lanes);
    if constexpr (Op::kWritesResult) {
      const auto factors = op.factors(summary, {key[r], target[r]});
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        Array<Real, kWidth> values;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) values[e] = mine.result(op, factors, k * kWidth + e);
        if (offset(k) < length[r]) args.template blend<kWidth>(result[r] + offset(k), values);
      }
    } else if (lane == 0 && length[r] > 0) {
      sums = Plus{}(sums, op.finish(summary, {key[r], target[r]}));
    }
  }
  if constexpr (!Op::kWritesResult) args.add_up(sums, block);
}

}  // namespace

void launch_short_rows(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const Rows rows{log2_of(plan.lanes), Indexer<4>(problem.kept, queue.limits)};
  const Grid grid{plan.blocks, kThreads};
  with_op(problem, [&]<class Op>(Op op) {
    with_constant<1, kShortRowVectors>(plan.per_thread, [&]<int kCount>() {
      if constexpr (!Op::kRare)
        launch<softmax_short_rows_kernel<Op, kCount>>(queue, grid,
                                                      Args<Op>(op, problem, plan, pass), rows);
    });
  });
}

}  // namespace hipgrad::hip::softmax
