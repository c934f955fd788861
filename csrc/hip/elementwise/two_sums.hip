// Both gradients, when each is summed over dimensions of its own, as in an outer product.
//
// A group of lanes takes a tile: places of the kept dimensions by places that the other side sums
// over. It loops over one split of the places that its own side sums over. The own sums stay in
// registers, and each round's sums for the other side go through shuffles, so there is no barrier.
// It is bound by memory latency: more groups would need more workspace for their partial sums.
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

struct Walk {
  bool rows;  // whether the other side sums over the innermost dimension
  int across_log2, along_log2;
  int per_split;
  int64_t kept_count, own_count, other_count, groups;
  Divider by_kept_tiles, by_other_tiles;
  Indexer<5, kTwoSumsRank> kept, own, other;
};

template <class Op, class T, int kWidth>
HIPGRAD_KERNEL(kTwoSumsThreads, kReadsOperands<Op> ? 2 : 3)
elementwise_two_sums_kernel(Slice<kTwoSumsThreads> slice, SumArgs args, Walk walk) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = RealOf<T>;
  constexpr int kCount = kTwoSumsVectors;
  const int across = 1 << walk.across_log2, along = 1 << walk.along_log2;
  const int x = threadIdx.x & (across - 1), y = threadIdx.x >> walk.across_log2 & (along - 1);
  const int64_t group = block.thread() >> (walk.across_log2 + walk.along_log2);
  const Divider::Result by_kept = walk.by_kept_tiles(group < walk.groups ? group : 0);
  const Divider::Result by_other = walk.by_other_tiles(by_kept.quotient);
  const int64_t place = by_kept.remainder * across + x, tile = by_other.remainder;
  const int64_t split = by_other.quotient, first = split * walk.per_split;
  const bool active = group < walk.groups && place < walk.kept_count;
  const auto base = walk.kept(active ? place : 0);

  const int64_t first_other = tile * along * kCount + y;
  const int left = active ? count_below(first_other, walk.other_count, along * kCount) : 0;
  const auto has = [&](int k) { return k * along < left; };
  const auto at = [&](int k) { return walk.other(has(k) ? first_other + k * along : 0); };
  int64_t grad_at[kCount], own_at[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const auto offsets = at(k);
    grad_at[k] = base[kIncoming] + offsets[kIncoming];
    own_at[k] = base[kOwn] + offsets[kOwn];
  }
  Held<T, kWidth, kCount> own(args.own), grad(args.grad);
  Held<T, kWidth, 1> other(args.other);
  if (kReadsOperands<Op>) own.load(args.own, [&](int k) { return own_at[k]; });

  const auto store = [&](const Sink& sink, int64_t split, int64_t index, Real sum) {
    store_any(sink.target.data, sink.target.dtype, split * sink.split_stride + index, sum);
  };
  const auto alpha = args.alpha.as<Real>();
  const int rounds = count_below(first, walk.own_count, walk.per_split);
  Array<Real, kWidth> sums[kCount] = {};
  // Each round reads the next one's gradient, which keeps loads in flight during the shuffles.
  auto next_offsets = walk.own(first);
  auto next_grad = grad;
  const auto read_next = [&] {
    next_grad.load(args.grad, [&](int k) { return grad_at[k] + next_offsets[kIncoming]; });
  };
  read_next();
#pragma unroll 1
  for (int round = 0; round < walk.per_split;
       ++round) {  // the whole wave has to reach the shuffles
    const auto offsets = next_offsets;
    grad = next_grad;
    if (round + 1 < rounds) {
      next_offsets = walk.own(first + round + 1);
      read_next();
    }
    if (kReadsOperands<Op>) {
      other.load(args.other, [&](int) { return base[kOther] + offsets[kOther]; });
    }
    Array<Real, kWidth> values{};
    const auto consume = [&]<int kSide>() {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!has(k) || round >= rounds) continue;
        limit_scheduling();
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          sums[k][e] += gradient<Op, kSide>(grad(k, e), own(k, e), other(0, e), alpha);
          values[e] += gradient<Op, 1 - kSide>(grad(k, e), other(0, e), own(k, e), alpha);
        }
      }
    };
    args.side == 0 ? consume.template operator()<0>() : consume.template operator()<1>();

#pragma unroll
    for (int e = 1; e < kWidth; ++e) values[0] += walk.rows ? values[e] : 0;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (e > 0 && walk.rows) break;
      const Real sum = reduce_lanes(values[e], across * along, Plus{}, across);
      if (y > 0 || !active || round >= rounds) continue;
      store(args.other_sink, tile, base[kOtherTarget] + offsets[kOtherTarget] + e, sum);
    }
  }

  // The sums move up to the first place, as an unrolled loop would be most of the kernel's code.
#pragma unroll 1
  for (int k = 0; has(k); ++k) {
    const int64_t index = base[kOwnTarget] + at(k)[kOwnTarget];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) store(args.own_sink, split, index + e, sums[0][e]);
#pragma unroll
    for (int later = 1; later < kCount; ++later) sums[later - 1] = sums[later];
  }
}

}  // namespace

void launch_two_sums(const Step& step, const Sinks& sinks, const Queue& queue) {
  const Problem& problem = step.problem;
  const int side = step.side;
  const std::array<int, 5> roles{side, 1 - side, kGrad, kRightTarget - side, kLeftTarget + side};
  const Dims<5> kept = strides_of(kept_dims(step), roles);
  const Dims<5> own = strides_of(summed_dims(step, side), roles);
  const Dims<5> other = strides_of(summed_dims(step, 1 - side), roles);
  const int64_t kept_tiles = ceil_div(count_of(kept), step.across);
  const int64_t groups = kept_tiles * step.splits[0] * step.splits[1];
  const Walk walk{sums_over(problem, 1 - side, problem.dims[0]),
                  log2_of(step.across),
                  log2_of(step.along),
                  static_cast<int>(step.per_split),
                  count_of(kept),
                  count_of(own),
                  count_of(other),
                  groups,
                  Divider(kept_tiles, groups, queue.limits),
                  Divider(step.splits[1 - side], groups, queue.limits),
                  {kept, queue.limits},
                  {own, queue.limits},
                  {other, queue.limits}};
  const Grid grid{ceil_div(groups * step.across * step.along, kTwoSumsThreads), kTwoSumsThreads};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    with_flag(step.width > 1, [&](auto wide) {
      launch<elementwise_two_sums_kernel<Op, T, (wide ? two_sums_width(sizeof(T)) : 1)>>(
          queue, grid, SumArgs::of(step, sinks), walk);
    });
  });
}

}  // namespace hipgrad::hip::elementwise
