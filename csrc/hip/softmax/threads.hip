// Cross-entropy over strided rows that lie side by side in memory, with any alignment.
//
// A thread takes one vector's worth of adjacent rows, or a single row if they are misaligned, and
// loops over their whole length or over one part of it. So the work that is done once per row needs
// no communication between threads, and with few classes that is much of the work. A backward
// without saved summaries reads all but the shortest rows a second time, from the cache. The kernel
// is bound by memory bandwidth, or with few classes by instruction throughput.
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

struct Threads {
  int per_part;
  Divider tiles;                         // how many blocks it takes to cover the rows
  uint32_t input_stride, result_stride;  // along a row, in bytes
  int64_t key_step;                      // the key's stride between a vector's rows
  Indexer<4> start;
};

// kLength consecutive positions of each of a thread's kRows rows, in registers.
template <class Op, int kRows, int kLength>
struct Chunk {
  static constexpr int kGroup = std::max(kLength / 4, 2);

  const typename Op::Input* input;
  int begin;  // the position of the part's first element
  Array<int, kRows> target;
  Vector<typename Op::Input, kRows> x[kLength]{};

  // The loads are issued in groups of kGroup, with no branch inside a group. A position past the
  // end of the row loads the row's last element again.
  HIPGRAD_DEVICE void load(const Threads& threads, int first, int count) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      if (k >= kGroup && first + k / kGroup * kGroup >= count) continue;
      const int position = std::min(first + k, count - 1);
      x[k] = Vector<typename Op::Input, kRows>::load(
          element_at(input, threads.input_stride, position));
    }
  }

  // Calls `f(k, items)` for the positions that exist.
  template <class F>
  HIPGRAD_DEVICE void for_each(const Op& op, int first, int count, F f) const {
    const auto visit = [&](int present) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) {
        if (k >= present) continue;
        Array<typename Op::Item, kRows> items;
#pragma unroll
        for (int n = 0; n < kRows; ++n)
          items[n] = op.item(x[k][n], 0, {begin + first + k, target[n] - first == k});
        f(k, items);
      }
    };
    count - first >= kLength ? visit(kLength) : visit(count - first);
  }
};

// How many blocks must fit on a compute unit, for a chunk of this many bytes.
template <class Op>
constexpr int threads_blocks(int chunk_bytes) {
  if (sizeof(typename Op::Real) == 8) return 2;
  return (Op::kRare || kWave == 64 ? 3 : 4) - (chunk_bytes > kThreadBytes ? 1 : 0);
}

template <class Op, int kRows, int kLength>
HIPGRAD_KERNEL(kThreads, threads_blocks<Op>(kRows * kLength * sizeof(typename Op::Input)))
softmax_threads_kernel(Slice<kThreads> slice, Args<Op> args, Threads threads) {
  const Block block = slice.wait_and_reverse(args.reversed);
  const Op& op = args.op;
  const auto place = threads.tiles.narrow(block.index);
  const int64_t first_row = (int64_t{place[1]} * kThreads + threadIdx.x) * kRows;
  const uint32_t part = place[0];
  const int begin = static_cast<int>(part) * threads.per_part;
  const int count = count_below(begin, args.length, threads.per_part);
  // In the forward, threads without a row repeat the first rows, because the whole wave has to
  // reach the shuffles.
  const bool exists = first_row < args.rows;
  if (Op::kWritesResult && !exists) return;
  const auto start = threads.start(exists ? first_row : 0);
  const auto key_of = [&](int n) { return start[kKey] + n * threads.key_step; };

  Chunk<Op, kRows, kLength> chunk;
  chunk.input = element_at(args.input + start[kInput], threads.input_stride, begin);
  chunk.begin = begin;
  chunk.load(threads, 0, count);
#pragma unroll
  for (int n = 0; n < kRows; ++n) chunk.target[n] = op.target_of(key_of(n)) - begin;
  const auto row_of = [&](int n) { return Row{key_of(n), chunk.target[n] + begin}; };

  Array<typename Op::Summary, kRows> summaries;
  if (args.applies_only()) {
#pragma unroll
    for (int n = 0; n < kRows; ++n) summaries[n] = args.summary(first_row + n, key_of(n));
  } else {
#pragma unroll 1
    for (int first = 0; first < count; first += kLength) {
      if (first > 0) chunk.load(threads, first, count);
      const auto each = [&](auto take) {
        chunk.for_each(op, first, count, [&](int /*k*/, const auto& items) {
#pragma unroll
          for (int n = 0; n < kRows; ++n) take(n, items[n]);
        });
      };
      auto found = op.template summarize<kRows>(each, [](auto x, auto) { return x; });
#pragma unroll
      for (int n = 0; n < kRows && first > 0; ++n) found[n] = op(summaries[n], found[n]);
      summaries = found;
    }
  }
  if (args.phase == Phase::kSummarize) {
#pragma unroll
    for (int n = 0; n < kRows && exists; ++n)
      args.summary(first_row + n, key_of(n), part) = summaries[n];
    return;
  }

  if constexpr (Op::kWritesResult) {
    Array<typename Op::Factors, kRows> factors;
#pragma unroll
    for (int n = 0; n < kRows; ++n) factors[n] = op.factors(summaries[n], row_of(n));
    auto* const result = element_at(args.result + start[kResult], threads.result_stride, begin);
    // The loop starts with the chunk that is still in registers.
    const int held = args.applies_only() ? 0 : (count - 1) / kLength * kLength;
#pragma unroll 1
    for (int first = held; first >= 0 && first < count; first += held == 0 ? kLength : -kLength) {
      if (first != held) chunk.load(threads, first, count);
      chunk.for_each(op, first, count, [&](int k, const auto& items) {
        Array<typename Op::Real, kRows> values;
#pragma unroll
        for (int n = 0; n < kRows; ++n) values[n] = op.apply(factors[n], items[n]);
        args.template blend<kRows>(element_at(result, threads.result_stride, first + k), values);
      });
    }
  } else {
    typename Args<Op>::Sums sums{};
#pragma unroll
    for (int n = 0; n < kRows && exists; ++n)
      sums = Plus{}(sums, op.finish(summaries[n], row_of(n)));
    args.add_up(sums, block);
  }
}

template <class X>
constexpr int chunk_length(int rows) {
  return kThreadBytes / std::max<int>(rows * sizeof(X), 4);
}

}  // namespace

void launch_threads(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const auto bytes = [&](size_t operand) {
    return static_cast<uint32_t>(problem.reduced[0].stride[operand] *
                                 element_bytes(problem, operand));
  };
  const Threads threads{plan.per_thread,
                        Divider::small(plan.blocks / plan.parts),
                        bytes(kInput),
                        bytes(kResult),
                        problem.kept[0].stride[kKey],
                        Indexer<4>(problem.kept, queue.limits)};
  with_element(problem.input_dtype, [&]<class X>(Tag<X>) {
    with_loss_op<X>(problem, [&]<class Op>(Op op) {
      const auto start = [&]<int kRows, int kLength>() {
        launch<softmax_threads_kernel<Op, kRows, kLength>>(
            queue, {plan.blocks, kThreads}, Args<Op>(op, problem, plan, pass), threads);
      };
      if constexpr (Op::kRare) {
        start.template operator()<1, chunk_length<X>(1)>();
      } else {
        // Unused positions in a chunk still cost instructions, so the shortest rows get a shorter
        // chunk.
        constexpr int kShort = 4;
        with_constant<1, kThreadWidth>(plan.lanes, [&]<int kRows>() {
          constexpr int kUsual = chunk_length<X>(kRows);
          const int64_t length = problem.reduced[0].size;
          // The backward holds longer chunks of vectors, so that it reads fewer of them twice.
          if constexpr (Op::kWritesResult && kRows > 1) {
            if (length > kUsual && pass.phase == Phase::kWhole)
              return start.template operator()<kRows, 2 * kUsual>();
          }
          length <= kShort ? start.template operator()<kRows, kShort>()
                           : start.template operator()<kRows, kUsual>();
        });
      }
    });
  });
}

}  // namespace hipgrad::hip::softmax
