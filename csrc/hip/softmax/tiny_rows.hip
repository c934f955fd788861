// Softmax of dense rows so short that a vector holds several, as in a choice between two classes.
//
// A thread takes a few vectors, and processes their rows in its own registers. The kernel is bound
// by memory bandwidth.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

// Processes kCount vectors of kSize elements, which are a block's vectors apart and start before
// `end`.
template <int kLength, int kSize, int kCount, class Op>
HIPGRAD_DEVICE void map_tiny_rows(const Args<Op>& args, int64_t first, int64_t end) {
  using Inputs = Vector<typename Op::Input, kSize>;
  const auto index = [&](int k) { return first + k * kThreads * kSize; };
  Inputs inputs[kCount] = {}, others[kCount] = {};
#pragma unroll
  for (int k = 0; k < kCount && index(k) < end; ++k) {
    inputs[k] = Inputs::load(args.input + index(k));
    if constexpr (Op::kInputs == 2) others[k] = Inputs::load(args.other + index(k));
  }
#pragma unroll
  for (int k = 0; k < kCount && index(k) < end; ++k) {
    Array<typename Op::Real, kSize> values;
#pragma unroll
    for (int start = 0; start < kSize; start += kLength) {
      HeldRow<Op, kLength> row;
#pragma unroll
      for (int e = 0; e < kLength; ++e)
        row.items[e] = args.op.item(inputs[k][start + e], others[k][start + e], {});
      const auto factors = args.op.factors(row.summarize(args.op, 1), {});
#pragma unroll
      for (int e = 0; e < kLength; ++e) values[start + e] = row.result(args.op, factors, e);
    }
    Vector<typename Op::Result, kSize>::of(values).store_global(args.result + index(k));
  }
}

template <class Op, int kLength>
HIPGRAD_KERNEL(kThreads, 4)
softmax_tiny_rows_kernel(Slice<kThreads> slice, Args<Op> args) {
  const Block block = slice.wait_and_reverse(args.reversed);
  const int64_t count = args.rows * kLength, in_vectors = count - count % Op::kWidth;
  map_tiny_rows<kLength, Op::kWidth, kShortRowVectors>(
      args, (int64_t{block.index} * kShortRowVectors * kThreads + threadIdx.x) * Op::kWidth,
      in_vectors);
  if (block.index == 0)
    map_tiny_rows<kLength, kLength, 1>(args, in_vectors + threadIdx.x * kLength, count);
}

}  // namespace

void launch_tiny_rows(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  with_op(problem, [&]<class Op>(Op op) {
    with_constant<2, 4>(static_cast<int>(problem.reduced[0].size), [&]<int kLength>() {
      if constexpr (kLength < Op::kWidth && !Op::kFused && !Op::kLoss) {
        launch<softmax_tiny_rows_kernel<Op, kLength>>(queue, {plan.blocks, kThreads},
                                                      Args<Op>(op, problem, plan, pass));
      }
    });
  });
}

}  // namespace hipgrad::hip::softmax
