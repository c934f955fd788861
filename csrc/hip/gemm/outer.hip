// Products with K up to 4, which are outer products or sums of a few outer products.
//
// A thread keeps its columns of the second operand in registers, and loops over 16 rows of the
// result. It writes one vector of each row, or one element if the rows are misaligned. The kernel
// is bound by those stores.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/gemm/epilogue.h"
#include "hip/gemm/outer_batch.h"

namespace hipgrad::hip::gemm {
namespace {

template <class T>
struct Args {
  int k;
  int64_t threads;
  Divider by_across, by_down;
  Matrix a, b;
  Epilogue<T> epilogue;
  OuterBatch outer;
};

template <class T, int kWidth, int kDepth>
HIPGRAD_KERNEL(kThreads, 5)
gemm_outer_kernel(Slice<kThreads> slice, Args<T> args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = RealOf<T>;
  if (block.thread() >= args.threads) return;
  const Divider::Result across = args.by_across(block.thread());
  const Divider::Result down = args.by_down(across.quotient);
  const int64_t entry = down.quotient, row = down.remainder * kOuterRows,
                column = across.remainder * kWidth;
  const OuterBatch::Offsets outer = args.outer.offsets(entry);
  const auto first = [&](const Matrix& operand, int64_t index) {
    return static_cast<const T*>(operand.data) + entry * operand.batch_stride +
           index * operand.row_stride;
  };

  Array<Real, kWidth> right[kDepth] = {};
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    if (d >= args.k) break;
    right[d] = Vector<T, kWidth>::gather(first(args.b, column) + outer.b + d * args.b.column_stride,
                                         args.b.row_stride)
                   .values();
  }
  const T* left = first(args.a, row) + outer.a;
  args.epilogue.template write_column<kWidth>(
      args.epilogue.at(0, entry, row, column), count_below(row, args.epilogue.m, kOuterRows), 1,
      [&] {
        Array<Real, kWidth> accumulators{};
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const Real value = d < args.k ? widen(left[d * args.a.column_stride]) : 0;
#pragma unroll
          for (int e = 0; e < kWidth; ++e) accumulators[e] += value * right[d][e];
        }
        left += args.a.row_stride;
        return accumulators;
      });
}

}  // namespace

void launch_outer(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    with_flag(problem.n % kVectorWidth<T> == 0, [&](auto wide) {
      constexpr int kWidth = wide ? kVectorWidth<T> : 1;
      const int64_t across = problem.n / kWidth, down = ceil_div(problem.m, kOuterRows);
      const int64_t threads = problem.batch * down * across;
      const Args<T> args{static_cast<int>(problem.k),
                         threads,
                         {across, threads, queue.limits},
                         {down, threads, queue.limits},
                         problem.a,
                         problem.b,
                         {problem, plan, workspace, kWidth},
                         {problem, queue.limits}};
      const Grid grid{ceil_div(threads, kThreads), kThreads};
      if (problem.k <= 1) return launch<gemm_outer_kernel<T, kWidth, 1>>(queue, grid, args);
      launch<gemm_outer_kernel<T, kWidth, kThreadSide>>(queue, grid, args);
    });
  });
}

}  // namespace hipgrad::hip::gemm
