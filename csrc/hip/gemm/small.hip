// Many small matrices that follow each other in memory.
//
// A block copies a run of batch entries of both operands to shared memory without changing their
// layout, so the copy uses vectors whatever the matrices' size. A thread then computes four
// adjacent elements of a row of the result (one element, unless N and K are multiples of four), so
// the stores are coalesced too. In the backward, one such copy serves both operands' gradients and
// the bias's gradient. The kernels are bound by memory.
#include "hip/common/constants.h"
#include "hip/common/flat_copy.h"
#include "hip/common/indexer.h"
#include "hip/gemm/epilogue.h"

namespace hipgrad::hip::gemm {
namespace {

// A contiguous batch of matrices, and where a block stages its entries in shared memory.
template <class T>
struct Flat {
  const T* data;
  // The number of elements in one matrix, and the offset of the staged entries in shared memory.
  int size, at;

  HIPGRAD_DEVICE T* staged() const { return reinterpret_cast<T*>(dynamic_shared()) + at; }
  HIPGRAD_DEVICE void load(int64_t first, int entries) const {
    load_flat<kSmallThreads>(staged(), data + first * size, entries * size);
  }
};

template <class T>
struct Product {
  int m, n, k;
  Flat<T> a, b;
  bool a_k_major, b_k_major;
  Divider by_vectors, by_rows;
  Epilogue<T> epilogue;

  Product(const Problem& problem, int a_at, int b_at, int width)
      : m(static_cast<int>(problem.m)),
        n(static_cast<int>(problem.n)),
        k(static_cast<int>(problem.k)),
        a{static_cast<const T*>(problem.a.data), m * k, a_at},
        b{static_cast<const T*>(problem.b.data), n * k, b_at},
        a_k_major(is_k_major(problem.a)),
        b_k_major(is_k_major(problem.b)),
        by_vectors(Divider::small(n / width)),
        by_rows(Divider::small(m)),
        epilogue(problem, {.splits = 1}, nullptr, width) {}
};

template <int kWidth, class T>
HIPGRAD_DEVICE void multiply(const Product<T>& args, int64_t first, int entries) {
  using Loaded = Vector<T, kWidth>;
  const int m = args.m, n = args.n, k = args.k;
  const Epilogue<T>& epilogue = args.epilogue;
  const auto corner = epilogue.at(0, first, 0, 0);
#pragma unroll 1
  for (int index = threadIdx.x; index * kWidth < entries * m * n; index += kSmallThreads) {
    const auto by_vectors = args.by_vectors.narrow(index);
    const auto by_rows = args.by_rows.narrow(by_vectors[0]);
    const uint32_t entry = by_rows[0], row = by_rows[1], column = by_vectors[1] * kWidth;
    Loaded terms{};
    if (corner.adds_bias) {
      terms =
          epilogue.template read<kWidth>(corner.bias + entry * epilogue.bias_batch +
                                         row * epilogue.bias_row + column * epilogue.bias_column);
    }
    const T* a = args.a.staged() + entry * m * k + row * (args.a_k_major ? k : 1);
    const T* b = args.b.staged() + entry * n * k + column * (args.b_k_major ? k : 1);
    // Reading the columns of a K-major b at the same K index would cause bank conflicts. So each
    // thread starts its sum at a K index that depends on its column, and wraps around.
    int done = args.b_k_major && column < static_cast<uint32_t>(k) ? column : 0;
    typename Loaded::Values accumulators{};
#pragma unroll 2
    for (int rest = k; rest > 0; rest -= kWidth, done = done + kWidth < k ? done + kWidth : 0) {
      const Loaded left = args.a_k_major ? Loaded::load(a + done) : Loaded::gather(a + done * m, m);
      if (args.b_k_major) {
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const Loaded right = Loaded::load(b + c * k + done);
#pragma unroll
          for (int d = 0; d < kWidth; ++d) accumulators[c] += left[d] * right[d];
        }
      } else {
#pragma unroll
        for (int d = 0; d < kWidth; ++d) {
          const Loaded right = Loaded::load(b + (done + d) * n);
#pragma unroll
          for (int c = 0; c < kWidth; ++c) accumulators[c] += left[d] * right[c];
        }
      }
    }
    epilogue.write(epilogue.result() + corner.offset + index * kWidth, terms, accumulators);
  }
}

template <class T>
constexpr int kBlocks = sizeof(T) == 8 ? 3 : 5;  // blocks on a compute unit

template <class T, int kWidth>
HIPGRAD_KERNEL(kSmallThreads, kBlocks<T>)
gemm_small_kernel(Slice<kSmallThreads> slice, int64_t batch, int most, Product<T> product) {
  const Block block = slice.wait_for_previous_kernel();
  const int64_t first = int64_t{block.index} * most;
  const int entries = count_below(first, batch, most);
  product.a.load(first, entries);
  product.b.load(first, entries);
  await_copies();
  block_sync();
  multiply<kWidth>(product, first, entries);
}

template <class T>
struct BiasOutputs {
  RealOf<T> beta;
  T* scaled;
  RealOf<T>* column_sums;
};

template <class T, int kWidth>
HIPGRAD_KERNEL(kSmallThreads, kBlocks<T>)
gemm_small_gradients_kernel(Slice<kSmallThreads> slice, int64_t batch, int most, Product<T> left,
                            Product<T> right, BiasOutputs<T> bias) {
  const Block block = slice.wait_for_previous_kernel();
  using Loaded = Vector<T, kWidth>;
  const int64_t first = int64_t{block.index} * most;
  const int entries = count_below(first, batch, most);
  const Flat<T>& grad = left.a;
  grad.load(first, entries);
  left.b.load(first, entries);
  right.a.load(first, entries);
  await_copies();
  block_sync();
  multiply<kWidth>(left, first, entries);
  multiply<kWidth>(right, first, entries);

  if (bias.scaled != nullptr) {
#pragma unroll 1
    for (int at = threadIdx.x * kWidth; at < entries * grad.size; at += kSmallThreads * kWidth) {
      auto values = Loaded::load(grad.staged() + at).values();
#pragma unroll
      for (RealOf<T>& value : values.item) value *= bias.beta;
      Loaded::of(values).store(bias.scaled + first * grad.size + at);
    }
  }
  if (bias.column_sums == nullptr) return;
#pragma unroll 1
  for (int at = threadIdx.x; at < entries * right.n; at += kSmallThreads) {
    const int entry = right.by_vectors.narrow(at / kWidth)[0];
    const T* column = grad.staged() + entry * (grad.size - right.n) + at;
    RealOf<T> sum = 0;
#pragma unroll 4
    for (int row = 0; row < right.k; ++row) sum += widen(column[row * right.n]);
    bias.column_sums[first * right.n + at] = sum;
  }
}

}  // namespace

void launch_small(const Problem& problem, const Plan& plan, void* /*workspace*/,
                  const Queue& queue) {
  const int b_at = plan.entries * problem.m * problem.k;
  const int end = b_at + plan.entries * problem.n * problem.k;
  const Grid grid{ceil_div(problem.batch, plan.entries), kSmallThreads,
                  end * size_of(problem.dtype)};
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    with_constant<1, kThreadSide>(has_small_vectors(problem) ? kThreadSide : 1, [&]<int kWidth>() {
      launch<gemm_small_kernel<T, kWidth>>(queue, grid, problem.batch, plan.entries,
                                           Product<T>(problem, 0, b_at, kWidth));
    });
  });
}

void launch_small_gradients(const Gradients& gradients, int entries, const Queue& queue) {
  const Problem &left = gradients.left, &right = gradients.right;
  const int b_at = entries * left.m * left.k, a_at = b_at + entries * left.n * left.k;
  const int end = a_at + entries * right.m * right.k;
  const Grid grid{ceil_div(left.batch, entries), kSmallThreads, end * size_of(left.dtype)};
  const int width = has_small_vectors(left) && has_small_vectors(right) ? kThreadSide : 1;
  with_element(left.dtype, [&]<class T>(Tag<T>) {
    const BiasOutputs<T> bias{static_cast<RealOf<T>>(gradients.beta),
                              static_cast<T*>(gradients.bias.result),
                              static_cast<RealOf<T>*>(right.column_sums)};
    with_constant<1, kThreadSide>(width, [&]<int kWidth>() {
      launch<gemm_small_gradients_kernel<T, kWidth>>(queue, grid, left.batch, entries,
                                                     Product<T>(left, 0, b_at, kWidth),
                                                     Product<T>(right, a_at, 0, kWidth), bias);
    });
  });
}

}  // namespace hipgrad::hip::gemm
