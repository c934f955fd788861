// Products in which a block's tile would be mostly padding: a matrix times a few vectors, and
// batches of small matrices that small.hip does not take, such as those that are not contiguous and
// aligned.
//
// A thread keeps 4 x 4 accumulators (1 x 4 for a single row) and reads 4 x 4 pieces of the operands
// straight from global memory, as vectors along whichever dimension is contiguous. One block
// therefore covers many small matrices. Where the large operand is K-major, a few lanes share the
// sum over K. The kernel is bound by memory, or for matrices near 16 x 16 by the L1 cache.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/gemm/epilogue.h"
#include "hip/gemm/outer_batch.h"

namespace hipgrad::hip::gemm {
namespace {

constexpr int kSide = kThreadSide;

template <class T>
struct ThreadSource {
  enum class Way : uint8_t { kElements, kAlongSum, kAcrossSum };

  const T* data;
  int64_t batch_stride, row_stride, column_stride;
  Way way = Way::kElements;

  ThreadSource(const Problem& problem, const Matrix& operand, int64_t rows)
      : data(static_cast<const T*>(operand.data)),
        batch_stride(operand.batch_stride),
        row_stride(operand.row_stride),
        column_stride(operand.column_stride) {
    const Extents extents{problem.batch, rows, problem.k};
    if (problem.k % kSide == 0 && is_vectorized(operand, extents, true, kSide, problem.dtype)) {
      way = Way::kAlongSum;
    } else if (rows % kSide == 0 && is_vectorized(operand, extents, false, kSide, problem.dtype)) {
      way = Way::kAcrossSum;
    }
  }
};

// kRows rows of an operand by kSide elements of K, in their stored type. Converting them only on
// use keeps the loads of both operands in flight together.
template <class T, int kRows>
struct Piece {
  using Way = typename ThreadSource<T>::Way;
  using Loaded = Vector<T, kSide>;

  Loaded vectors[kRows] = {};

  HIPGRAD_DEVICE Piece(const ThreadSource<T>& source, const T* first, int rows, int depth) {
    if (source.way != Way::kElements) {
      const bool along = source.way == Way::kAlongSum;
#pragma unroll
      for (int r = 0; r < kRows; ++r, first += along ? source.row_stride : source.column_stride) {
        if (r < (along ? rows : depth)) vectors[r] = Loaded::load(first);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r, first += source.row_stride) {
      Array<T, kSide> elements{};
#pragma unroll
      for (int d = 0; d < kSide; ++d) {
        if (r < rows && d < depth) elements[d] = first[d * source.column_stride];
      }
      vectors[r] = bit_cast<Loaded>(elements);
    }
  }

  template <bool kTransposed>
  HIPGRAD_DEVICE RealOf<T> get(int row, int k) const {
    if constexpr (kTransposed && kRows == kSide) return vectors[k][row];
    return vectors[row][k];
  }
};

template <class T>
struct Args {
  int lanes_log2, k_per_split;
  int64_t k, groups;
  Divider by_across, by_down, by_splits;
  ThreadSource<T> a, b;
  Epilogue<T> epilogue;
  OuterBatch outer;
};

template <class T, int kRows>
HIPGRAD_KERNEL(kThreads, sizeof(T) == 8 ? 2
                         : kRows == 1   ? 5
                                        : 4)
gemm_threads_kernel(Slice<kThreads> slice, Args<T> args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = RealOf<T>;
  using Way = typename ThreadSource<T>::Way;
  const Epilogue<T>& epilogue = args.epilogue;
  const int lanes = 1 << args.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t group = block.thread() >> args.lanes_log2;
  // Threads without work do not return early, because the whole wave must reach the shuffles.
  const bool active = group < args.groups;
  const Divider::Result across = args.by_across(active ? group : 0);
  const Divider::Result down = args.by_down(across.quotient);
  const Divider::Result split = args.by_splits(down.quotient);
  const int64_t entry = split.quotient, row = down.remainder * kRows,
                column = across.remainder * kSide;
  const int rows = count_below(row, epilogue.m, kRows),
            columns = count_below(column, epilogue.n, kSide);
  const int64_t begin = split.remainder * args.k_per_split + lane * kSide;
  const int length = active ? count_below(begin, args.k, args.k_per_split - lane * kSide) : 0;

  const auto cursor = epilogue.at(split.remainder, entry, row, column);
  const OuterBatch::Offsets outer = args.outer.offsets(entry);
  const T* a = args.a.data + outer.a + entry * args.a.batch_stride + row * args.a.row_stride +
               begin * args.a.column_stride;
  const T* b = args.b.data + outer.b + entry * args.b.batch_stride + column * args.b.row_stride +
               begin * args.b.column_stride;
  Array<Real, kSide> accumulators[kRows] = {};
  const auto sweep = [&]<bool kTransposedA, bool kTransposedB>() {
    constexpr int kBatch = kRows == 1 ? 2 : 1;  // steps whose loads are in flight
    const int k_stride = lanes * kSide;
    const auto read = [&](int k) {
      const int depth = count_below(k, length, kSide);
      const std::pair<Piece<T, kRows>, Piece<T, kSide>> pieces(
          Piece<T, kRows>(args.a, a, depth > 0 ? rows : 0, depth),
          Piece<T, kSide>(args.b, b, depth > 0 ? columns : 0, depth));
      a += k_stride * args.a.column_stride;
      b += k_stride * args.b.column_stride;
      return pieces;
    };
    const auto add = [&](const auto& pieces, int k) {
#pragma unroll
      for (int d = 0; d < kSide; ++d) {
        if (kRows > 1 && k + d >= length) break;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
          for (int c = 0; c < kSide; ++c) {
            accumulators[r][c] += pieces.first.template get<kTransposedA>(r, d) *
                                  pieces.second.template get<kTransposedB>(c, d);
          }
        }
      }
    };
#pragma unroll 1
    for (int k = 0; k < length; k += kBatch * k_stride) {
      const auto pieces = read(k);
      if constexpr (kBatch == 2) add(read(k + k_stride), k + k_stride);
      add(pieces, k);
    }
  };
  const bool transposed_b = args.b.way == Way::kAcrossSum;
  if (kRows > 1 && args.a.way == Way::kAcrossSum) {
    transposed_b ? sweep.template operator()<true, true>()
                 : sweep.template operator()<true, false>();
  } else {
    transposed_b ? sweep.template operator()<false, true>()
                 : sweep.template operator()<false, false>();
  }

  if (lanes > 1) {
#pragma unroll
    for (int e = 0; e < kRows * kSide; ++e) {
      accumulators[e / kSide][e % kSide] =
          reduce_lanes(accumulators[e / kSide][e % kSide], lanes, Plus{});
    }
  }
  if (!active || lane > 0) return;
  const auto write = [&](auto* target) {
    const T* terms = cursor.bias;
#pragma unroll
    for (int r = 0; r < kRows; ++r, target += epilogue.n) {
      if (r >= rows) break;
      const auto read = [&]<int kWidth>(int c) {
        return cursor.adds_bias ? epilogue.template read<kWidth>(terms + r * epilogue.bias_row +
                                                                 c * epilogue.bias_column)
                                : Vector<T, kWidth>{};
      };
      if (epilogue.vectorized) {
        epilogue.write(target, read.template operator()<kSide>(0), accumulators[r]);
        continue;
      }
#pragma unroll
      for (int c = 0; c < kSide; ++c) {
        if (c < columns)
          epilogue.write(target + c, read.template operator()<1>(c), {accumulators[r][c]});
      }
    }
  };
  const int64_t offset = cursor.offset;
  epilogue.is_split ? write(epilogue.partials() + offset) : write(epilogue.result() + offset);
}

}  // namespace

void launch_threads(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  const int64_t across = ceil_div(problem.n, kSide), down = ceil_div(problem.m, kSide);
  const int64_t groups = problem.batch * plan.splits * down * across;
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    const Args<T> args{log2_of(plan.lanes),
                       static_cast<int>(plan.k_per_split),
                       problem.k,
                       groups,
                       {across, groups, queue.limits},
                       {down, groups, queue.limits},
                       {plan.splits, groups, queue.limits},
                       {problem, problem.a, problem.m},
                       {problem, problem.b, problem.n},
                       {problem, plan, workspace, kSide},
                       {problem, queue.limits}};
    with_flag(problem.m == 1, [&](auto single) {
      launch<gemm_threads_kernel<T, (single ? 1 : kSide)>>(
          queue, {ceil_div(groups * plan.lanes, kThreads), kThreads}, args);
    });
  });
}

}  // namespace hipgrad::hip::gemm
