// A loss over strided rows that lie side by side, with any alignment.
//
// A thread takes one row, a part of one, or a few short ones, and adjacent threads take adjacent
// rows. So what is done once a row needs no exchange. That is much of the work of a loss with few
// classes. A gradient without saved summaries reads all but the shortest rows again, from the
// cache. It is bound by memory, or for half types nearly by instructions.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

struct Threads {
  int per_part;
  uint32_t tiles;             // blocks over the rows
  Array<uint32_t, 3> stride;  // along a row, in bytes
  Indexer<4> start;
};

// A 32-bit stride makes this one instruction.
template <class T>
HIPGRAD_DEVICE T* along(T* first, uint32_t stride, uint32_t position) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t{stride} * position);
}

// The same few positions of each of a thread's rows.
template <class Op, int kRows>
struct Chunk {
  static constexpr int kLength = kThreadElements / kRows;

  Array<const typename Op::Input*, kRows> input;
  Array<const typename Op::Other*, kRows> other;
  Array<int, kRows> target;
  typename Op::Real x[kRows][kLength], y[kRows][kLength];

  // Past the end of the row, its last element is read again.
  HIPGRAD_DEVICE void load(const Threads& threads, int first, int count) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      const int position = std::min(first + k, count - 1);
#pragma unroll
      for (int n = 0; n < kRows; ++n) {
        x[n][k] = widen(*along(input[n], threads.stride[kInput], position));
        y[n][k] = Op::kInputs == 2 ? widen(*along(other[n], threads.stride[kOther], position)) : 0;
      }
    }
  }

  // Calls `f(n, k, item)` for the elements that exist.
  template <class F>
  HIPGRAD_DEVICE void for_each(const Op& op, int first, int count, F f) const {
    const auto visit = [&](int present) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) {
        if (k >= present) break;
#pragma unroll
        for (int n = 0; n < kRows; ++n) f(n, k, op.item(x[n][k], y[n][k], target[n] - first == k));
      }
    };
    count - first >= kLength ? visit(kLength) : visit(count - first);
  }
};

template <class Op, int kRows>
HIPGRAD_KERNEL(kThreads, sizeof(typename Op::Real) == 8 ? 1
                         : Op::kInputs == 2             ? 2
                         : kRows == 1                   ? 4
                                                        : 3)
softmax_threads_kernel(Slice<kThreads> slice, Args<Op> args, Threads threads) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kLength = Chunk<Op, kRows>::kLength;
  const Op& op = args.op;
  Digits digits{args.number_of(block)};
  const int64_t first_row = int64_t{digits.take(threads.tiles)} * kThreads * kRows + threadIdx.x;
  const uint32_t part = digits.rest;
  const int begin = static_cast<int>(part) * threads.per_part;
  const int count = count_below(begin, args.length, threads.per_part);
  const auto exists = [&](int n) { return first_row + n * kThreads < args.rows; };

  // Spare threads repeat the last row, and store the same gradient.
  Chunk<Op, kRows> chunk;
  Array<int64_t, kRows> keys;
  Array<typename Op::Result*, kRows> results;
#pragma unroll
  for (int n = 0; n < kRows; ++n) {
    const auto start = threads.start(std::min(first_row + n * kThreads, args.rows - 1));
    chunk.input[n] = along(args.input + start[kInput], threads.stride[kInput], begin);
    chunk.other[n] = along(args.other + start[kOther], threads.stride[kOther], begin);
    results[n] = along(args.result + start[kResult], threads.stride[kResult], begin);
    keys[n] = start[kKey];
  }
  chunk.load(threads, 0, count);
#pragma unroll
  for (int n = 0; n < kRows; ++n) chunk.target[n] = op.target_of(keys[n]) - begin;

  Array<typename Op::Summary, kRows> summaries;
  if (args.applies_only()) {
#pragma unroll
    for (int n = 0; n < kRows; ++n) summaries[n] = args.summary(keys[n], keys[n]);
  } else {
#pragma unroll 1
    for (int first = 0; first < count; first += kLength) {
      if (first > 0) chunk.load(threads, first, count);
      const auto each = [&](auto take) {
        chunk.for_each(op, first, count, [&](int n, int /*k*/, auto item) { take(n, item); });
      };
      const auto found = op.template summarize<kRows>(each, [](auto x, auto) { return x; });
#pragma unroll
      for (int n = 0; n < kRows; ++n)
        summaries[n] = first == 0 ? found[n] : op(summaries[n], found[n]);
    }
  }
  if (args.phase == Phase::kSummarize) {
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      if (exists(n)) args.summary(keys[n], keys[n], part) = summaries[n];
    }
    return;
  }

  if constexpr (Op::kWritesResult) {
    Array<typename Op::Factors, kRows> factors;
#pragma unroll
    for (int n = 0; n < kRows; ++n) factors[n] = op.factors(summaries[n], keys[n]);
    // It starts with the chunk that it holds.
    const int held = args.applies_only() ? 0 : (count - 1) / kLength * kLength;
#pragma unroll 1
    for (int first = held; first >= 0 && first < count; first += held == 0 ? kLength : -kLength) {
      if (first != held) chunk.load(threads, first, count);
      chunk.for_each(op, first, count, [&](int n, int k, auto item) {
        *along(results[n], threads.stride[kResult], first + k) =
            narrow<typename Op::Result>(op.apply(factors[n], item));
      });
    }
  } else {
    typename Args<Op>::Sums sums{};
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      if (exists(n)) sums = Plus{}(sums, op.finish(summaries[n], keys[n]));
    }
    args.add_up(sums, block);
  }
}

}  // namespace

void launch_threads(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const auto bytes = [&](size_t operand) {
    return static_cast<uint32_t>(problem.reduced[0].stride[operand] *
                                 element_bytes(problem, operand));
  };
  const Threads threads{plan.per_thread,
                        static_cast<uint32_t>(plan.blocks / plan.parts),
                        {bytes(kInput), bytes(kOther), bytes(kResult)},
                        Indexer<4>(problem.kept, queue.limits)};
  with_element(problem.input_dtype, [&]<class X>(Tag<X>) {
    with_loss_op<X>(problem, [&]<class Op>(Op op) {
      with_constant<1, kMostThreadRows>(plan.lanes, [&]<int kRows>() {
        if constexpr (kRows == 1 || (sizeof(X) < 8 && !Op::kSmoothed))
          launch<softmax_threads_kernel<Op, kRows>>(queue, {plan.blocks, kThreads},
                                                    Args<Op>(op, problem, plan, pass), threads);
      });
    });
  });
}

}  // namespace hipgrad::hip::softmax
