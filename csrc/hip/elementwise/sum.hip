// Computes both gradients when one of them is summed over broadcast dimensions, and the innermost
// dimension is a whole number of vectors, or becomes one when the plan joins a few rows.
//
// A thread owns one position in the kept dimensions, and holds the broadcast operand's value and
// the accumulators for that position in registers. The thread loops over one split of the summed
// dimensions, and writes the other gradient as it goes. For coalescing, adjacent threads follow the
// innermost dimension, whether it is kept (a column sum) or summed (a row sum). At the end, the
// block adds up its threads' accumulators in a fixed order. The kernel is bound by memory
// bandwidth.
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

struct Walk {
  // Whether the innermost dimension is summed.
  bool rows;
  bool plain;  // whether the loop only adds up aligned vectors at a constant stride
  int across, along;
  uint32_t tiles;  // how many blocks it takes to cover the kept dimensions
  int64_t kept_count, summed_count, per_split;
  Indexer<4> kept, summed;
};

// The fast path for the gradient of a bias. It adds `factor` times each of `count` vectors that are
// `stride` apart. This loop has no stores, so it needs twice as many loads in flight as the general
// loop to keep the memory system busy.
template <class T, class Real, size_t kWidth>
HIPGRAD_DEVICE void add_up(Array<Real, kWidth>& sums, const T* source, int64_t stride, int count,
                           Real factor) {
  constexpr int kBatch = 2 * kSumVectors;
#pragma unroll 1
  for (; count > 0; count -= kBatch) {
    Vector<T, kWidth> batch[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      batch[k] = Vector<T, kWidth>::load(source);
      if (k + 1 < count) source += stride;  // Past the end, the last vector is read again.
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (k >= count) continue;
#pragma unroll
      for (size_t e = 0; e < kWidth; ++e) sums[e] += factor * batch[k][e];
    }
  }
}

template <class Op, class T>
HIPGRAD_KERNEL(kThreads, std::min(sum_blocks(sizeof(T)), kWave == 64 ? 3 : 4))
elementwise_sum_kernel(Slice<kThreads> slice, SumArgs args, Walk walk) {
  const Block block = slice.wait_and_reverse();
  using Real = RealOf<T>;
  using Index = uint32_t;  // The plan ensures that no index exceeds kMostSumIndex.
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kCount = kSumVectors / (sizeof(T) == 2 && kReadsOperands<Op> ? 2 : 1);
  const int thread = threadIdx.x;
  const int x = walk.rows ? thread / walk.along : thread % walk.across;
  const int y = walk.rows ? thread % walk.along : thread / walk.across;
  const int64_t split = block.index / walk.tiles;
  const int64_t first_position = int64_t{block.index % walk.tiles} * walk.across;
  const int64_t position = first_position + x, first = split * walk.per_split + y;
  const bool active = position < walk.kept_count && y < walk.along;
  const int span = active ? count_below(first, walk.summed_count, walk.per_split - y) : 0;
  const auto base = walk.kept(active ? position : 0);

  Held<T, kWidth, 1> own(args.own);
  Held<T, kWidth, kCount> other(args.other), grad(args.grad);
  if (kReadsOperands<Op>) own.load(args.own, [&](int) { return base[kOwn]; });

  const auto alpha = args.alpha.as<Real>();
  Array<Real, kWidth> sums{};
  const bool plain = !kReadsOperands<Op> && walk.plain;
  if (plain) {
    const int64_t stride = walk.summed.outer_stride(kIncoming);
    const Real factor = args.side == 0 ? gradient<Op, 0>(Real{1}, {}, {}, alpha)
                                       : gradient<Op, 1>(Real{1}, {}, {}, alpha);
    add_up(sums, static_cast<const T*>(args.grad.source.data) + base[kIncoming] + first * stride,
           walk.along * stride, ceil_div(span, walk.along), factor);
  }
#pragma unroll 1
  for (int done = 0; !plain && done < span; done += kCount * walk.along) {
    if constexpr (sizeof(T) == 2 && kReadsOperands<Op>) own.hide();
    const auto has = [&](int k) { return done + k * walk.along < span; };
    Array<Index, 4> offsets[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      offsets[k] =
          walk.summed.walk(static_cast<Index>(first) + (has(k) ? done + k * walk.along : done));
    }
    grad.load(args.grad, [&](int k) { return base[kIncoming] + offsets[k][kIncoming]; });
    if (kReadsOperands<Op>) {
      other.load(args.other, [&](int k) { return base[kOther] + offsets[k][kOther]; });
    }
    const auto consume = [&]<int kSide>() {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!has(k)) break;
        Array<Real, kWidth> values;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          sums[e] += gradient<Op, kSide>(grad(k, e), own(0, e), other(k, e), alpha);
          values[e] = gradient<Op, 1 - kSide>(grad(k, e), other(k, e), own(0, e), alpha);
        }
        if (args.other_sink.target.data == nullptr) continue;
        write<T>(args.other_sink.target, base[kOtherTarget] + offsets[k][kOtherTarget], values);
      }
    };
    args.side == 0 ? consume.template operator()<0>() : consume.template operator()<1>();
  }

  auto* staged = reinterpret_cast<Real*>(&shared<Array<Vector<Real, kWidth>, kThreads>>());
  const auto store = [&](int64_t index, Real sum) {
    const Sink& sink = args.own_sink;
    store_any(sink.target.data, sink.target.dtype, split * sink.split_stride + index, sum);
  };
  if (walk.rows) {
#pragma unroll
    for (int e = 1; e < kWidth; ++e) sums[0] += sums[e];
    Real sum = reduce_lanes(sums[0], walk.along, Plus{});
    if (walk.along > kWave) {
      staged[thread] = sum;
      block_sync();
      for (int wave = kWave; wave < walk.along && y == 0; wave += kWave)
        sum += staged[thread + wave];
    }
    if (y == 0 && active) store(position, sum);
    return;
  }
  // A tree reduction halves the rows of threads until few enough remain for a serial loop.
  constexpr int kFewRows = 16;
  using Staged = Vector<Real, kWidth>;
  const auto at = [&](int row) { return &staged[(row * walk.across + x) * kWidth]; };
  Staged::of(sums).store(at(y));
  block_sync();
  int rows = walk.along;
  for (; rows > kFewRows; rows = (rows + 1) / 2) {
    if (const int other_row = y + (rows + 1) / 2; other_row < rows) {
      sums = Plus{}(sums, Staged::load(at(other_row)).values());
      Staged::of(sums).store(at(y));
    }
    block_sync();
  }
  const int columns = count_below(first_position, walk.kept_count, walk.across) * kWidth;
  for (int column = thread; column < columns; column += kThreads) {
    Real sum = 0;
    for (int row = 0; row < rows; ++row) sum += staged[row * walk.across * kWidth + column];
    store(first_position * kWidth + column, sum);
  }
}

}  // namespace

void launch_sum(const Problem& given, const Plan& plan, const Sinks& sinks, const Queue& queue) {
  const Problem problem = folded(given, plan.fold);
  const int side = plan.side;
  const auto by_role = [&](bool summed) {
    return strides_of<4>(dims_of(problem, side, summed, problem.width()),
                         {side, 1 - side, kGrad, kRightTarget - side});
  };
  const Dims<4> kept = by_role(false), summed = by_role(true);
  const int64_t tiles = ceil_div(count_of(kept), plan.across);
  SumArgs args = SumArgs::of(problem, side, problem.width(), sinks);
  args.own_sink.split_stride *= plan.fold;
  const int64_t blocks = tiles * plan.splits[side] / plan.fold;
  const Walk walk{sums_over(problem, side, problem.dims[0]),
                  summed.size() == 1 && args.grad.mode == Reader::Mode::kVector &&
                      args.other_sink.target.data == nullptr,
                  plan.across,
                  plan.along,
                  static_cast<uint32_t>(tiles),
                  count_of(kept),
                  count_of(summed),
                  plan.per_split,
                  Indexer<4>(kept, queue.limits),
                  Indexer<4>(summed, always_narrow(queue.limits))};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    launch<elementwise_sum_kernel<Op, T>>(queue, {blocks, kThreads}, args, walk);
  });
}

}  // namespace hipgrad::hip::elementwise
