// Many small matrices that follow each other in memory.
//
// A block copies a stretch of both batches to shared memory as it lies, in wide accesses whatever
// the matrices' size. A thread then takes four neighbours of a result's row (one, for odd sizes),
// so the stores are contiguous too. It is bound by memory.
#include "hip/common/constants.h"
#include "hip/common/flat_copy.h"
#include "hip/common/indexer.h"
#include "hip/gemm/epilogue.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kBlock = 256;

template <class T>
struct Args {
  int64_t batch;
  int entries, m, n, k;  // of a block
  const T *a, *b;
  bool deep_a, deep_b;
  Divider by_runs, by_rows;
  Epilogue<T> epilogue;
};

template <class T, int kWidth>
HIPGRAD_KERNEL(kBlock, sizeof(T) == 8 ? 3 : 5)
gemm_small_kernel(Slice slice, Args<T> args) {
  using Run = Pack<T, kWidth>;
  const int64_t first = int64_t{slice.block()} * args.entries;
  const int entries = count_below(first, args.batch, args.entries);
  const int m = args.m, n = args.n, k = args.k;
  T* all_a = reinterpret_cast<T*>(dynamic_shared());
  T* all_b = all_a + args.entries * m * k;
  load_flat<kBlock>(all_a, args.a + first * (m * k), entries * m * k);
  load_flat<kBlock>(all_b, args.b + first * (n * k), entries * n * k);
  await_copies();
  __syncthreads();

  const Epilogue<T>& epilogue = args.epilogue;
  const auto corner = epilogue.at(0, first, 0, 0);
#pragma unroll 1
  for (int run = threadIdx.x; run * kWidth < entries * m * n; run += kBlock) {
    const auto by_runs = args.by_runs.narrow(run);
    const auto by_rows = args.by_rows.narrow(by_runs[0]);
    const uint32_t entry = by_rows[0], row = by_rows[1], column = by_runs[1] * kWidth;
    Run terms{};
    if (corner.bias != nullptr) {
      terms =
          epilogue.template read<kWidth>(corner.bias + entry * epilogue.bias_batch +
                                         row * epilogue.bias_row + column * epilogue.bias_column);
    }
    const T* a = all_a + entry * m * k + row * (args.deep_a ? k : 1);
    const T* b = all_b + entry * n * k + column * (args.deep_b ? k : 1);
    // Columns that run along the sum would share banks, so each starts at a place of its own.
    int done = args.deep_b && column < static_cast<uint32_t>(k) ? column : 0;
    typename Run::Values sums{};
#pragma unroll 2
    for (int rest = k; rest > 0; rest -= kWidth, done = done + kWidth < k ? done + kWidth : 0) {
      const Run left = args.deep_a ? Run::load(a + done) : Run::gather(a + done * m, m);
      if (args.deep_b) {
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const Run right = Run::load(b + c * k + done);
#pragma unroll
          for (int d = 0; d < kWidth; ++d) sums[c] += left[d] * right[d];
        }
      } else {
#pragma unroll
        for (int d = 0; d < kWidth; ++d) {
          const Run right = Run::load(b + (done + d) * n);
#pragma unroll
          for (int c = 0; c < kWidth; ++c) sums[c] += left[d] * right[c];
        }
      }
    }
    epilogue.write(epilogue.result + corner.offset + run * kWidth, terms, sums);
  }
}

}  // namespace

void launch_small(const Problem& problem, const Plan& plan, void* scratch, const Queue& queue) {
  const auto m = static_cast<int>(problem.m), n = static_cast<int>(problem.n),
             k = static_cast<int>(problem.k);
  const Grid grid{ceil_div(problem.batch, plan.entries), kBlock,
                  plan.entries * (m + n) * k * size_of(problem.dtype)};
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    with_flag(n % kThreadSide == 0 && k % kThreadSide == 0, [&](auto wide) {
      constexpr int kWidth = wide ? kThreadSide : 1;
      const Args<T> args{problem.batch,
                         plan.entries,
                         m,
                         n,
                         k,
                         static_cast<const T*>(problem.a.data),
                         static_cast<const T*>(problem.b.data),
                         is_deep(problem.a),
                         is_deep(problem.b),
                         Divider::small(n / kWidth),
                         Divider::small(m),
                         {problem, plan, scratch, kWidth}};
      launch<gemm_small_kernel<T, kWidth>>(queue, grid, args);
    });
  });
}

}  // namespace hipgrad::hip::gemm
