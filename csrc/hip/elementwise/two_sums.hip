// Computes both gradients when each is summed over different dimensions, as in an outer product. It
// also takes a single sum of the incoming gradient whose rows are not aligned vectors.
//
// A "team" is a group of threads within a block, with three axes. `across` covers the dimensions
// that neither side sums over, `along` covers the other side's summed dimensions, and `depth`
// covers the own side's summed dimensions, whose positions ("rows") the team loops over (see Role
// in operands.h). A thread takes up to kSlots vectors of a few rows at once, and has an accumulator
// of the own side's sum for each element of a row. The other side's terms are reduced by shuffles,
// so the loop has no barrier. At the end, the team reduces its accumulators over `depth` in shared
// memory. The kernel is bound by memory bandwidth, or by instruction throughput for a division.
#include "hip/common/raw_values.h"
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

using Index = uint32_t;  // The plan ensures that no index exceeds kMostSumIndex.

struct Walk {
  bool sums_vectors;  // whether the other side sums over the innermost dimension
  int across_log2, along_log2, depth_log2;
  int slots, per_split;
  int thread_step, row_step;  // the rows between adjacent threads, and between a thread's own rows
  Index kept_count, own_count, other_count, teams;
  Divider by_kept_tiles, by_other_tiles;
  Indexer<5, kTwoSumsRank> kept, own, other;
};

// A vector whose load no instruction waits for until an element is used.
template <class T, int kWidth>
struct RawVector {
  std::conditional_t<kWidth == 1, RealOf<T>, Vector<T, kWidth>> bits;

  HIPGRAD_DEVICE void load(const T* source) {
    if constexpr (kWidth == 1) {
      bits = load_raw(source);
    } else {
      bits = Vector<T, kWidth>::load(source);
    }
  }
  HIPGRAD_DEVICE RealOf<T> operator[](int e) const {
    if constexpr (kWidth > 1) {
      return bits[e];
    } else {
      return widen_raw<T>(bits);
    }
  }
};

template <class Real, size_t kWidth>
HIPGRAD_DEVICE void store_sums(const Sink& sink, Index split, Index index,
                               const Array<Real, kWidth>& sums) {
  write<Real>(sink.target, split * sink.split_stride + index, sums);
}

template <class Op, class T, int kWidth>
HIPGRAD_KERNEL(kThreads, kWave == 64 ? 2 : two_sums_blocks(kWidth, sizeof(T)))
elementwise_two_sums_kernel(Slice<kThreads> slice, SumArgs args, Walk walk) {
  const Block block = slice.wait_and_reverse();
  using Real = RealOf<T>;
  using Sums = Array<Real, kWidth>;
  constexpr int kRows = two_sums_rows(kWidth, sizeof(T));
  const int across = 1 << walk.across_log2, along = 1 << walk.along_log2;
  const int depth = 1 << walk.depth_log2, lanes_log2 = walk.across_log2 + walk.along_log2;
  const int x = threadIdx.x & (across - 1), y = threadIdx.x >> walk.across_log2 & (along - 1);
  const int z = threadIdx.x >> lanes_log2 & (depth - 1);
  const auto team = static_cast<Index>(block.thread() >> (lanes_log2 + walk.depth_log2));
  const auto by_kept = walk.by_kept_tiles.narrow(team < walk.teams ? team : 0);
  const auto by_other = walk.by_other_tiles.narrow(by_kept[0]);
  const Index position = by_kept[1] * across + x, tile = by_other[1], split = by_other[0];
  const bool active = team < walk.teams && position < walk.kept_count;
  const auto base = walk.kept.walk(active ? position : 0);

  // A missing slot or row reads one that exists, so that no branch separates the loads.
  const Index first_other = tile * along * walk.slots + y;
  const int span = active ? count_below(first_other, walk.other_count, along * walk.slots) : 0;
  const int slots = (span + along - 1) >> walk.along_log2;
  const auto slot = [&](int k) {
    return walk.other.walk(slots > 0 ? first_other + std::min(k, slots - 1) * along : 0);
  };
  Index grad_at[kSlots], own_at[kSlots];
#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    const auto offsets = slot(k);
    grad_at[k] = base[kIncoming] + offsets[kIncoming];
    own_at[k] = base[kOwn] + offsets[kOwn];
  }
  Held<T, kWidth, kSlots> own(args.own);
  Held<T, kWidth, kRows> other(args.other);
  if (kReadsOperands<Op>) own.load(args.own, [&](int k) { return own_at[k]; });

  const auto alpha = args.alpha.as<Real>();
  Sums sums[kSlots] = {};
  // Every lane runs the same number of iterations, because the whole wave must reach the shuffles.
#pragma unroll 1
  for (int done = 0; done < walk.per_split; done += depth * kRows) {
    if constexpr (kWidth > 1 && kReadsOperands<Op>) own.hide();
    const Walk& fresh = args_in_loop(walk);
    const SumArgs& operands = args_in_loop(args);
    const Index first_row = split * fresh.per_split + done + z * fresh.thread_step;
    const auto row = [&](int r) { return first_row + r * fresh.row_step; };
    const auto exists = [&](int r) { return row(r) < fresh.own_count; };
    RawVector<T, kWidth> grad[kRows][kSlots];
    Index other_at[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto offsets = fresh.own.walk(std::min(row(r), fresh.own_count - 1));
      const T* source = static_cast<const T*>(operands.grad.source.data);
      other_at[r] = base[kOther] + offsets[kOther];
#pragma unroll
      for (int k = 0; k < kSlots; ++k) grad[r][k].load(source + (offsets[kIncoming] + grad_at[k]));
    }
    if (kReadsOperands<Op>) other.load(operands.other, [&](int r) { return other_at[r]; });

    Array<Real, kRows * kWidth> terms{};
    const auto consume = [&]<int kSide>() {
#pragma unroll
      for (int k = 0; k < kSlots; ++k) {
        if (k >= slots) break;
        limit_scheduling();
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
          for (int e = 0; e < kWidth; ++e) {
            const Real g = grad[r][k][e], mine = own(k, e), others = other(r, e);
            const Real sum = sums[k][e] + gradient<Op, kSide>(g, mine, others, alpha);
            sums[k][e] = r == 0 || exists(r) ? sum : sums[k][e];
            terms[r * kWidth + e] += gradient<Op, 1 - kSide>(g, others, mine, alpha);
          }
        }
        // Finishing a slot's sums here frees the registers of its terms.
#pragma unroll
        for (Real& sum : sums[k].item) await_load(sum);
#pragma unroll
        for (Real& term : terms.item) await_load(term);
      }
    };
    if (exists(0))
      operands.side == 0 ? consume.template operator()<0>() : consume.template operator()<1>();

    // Each row's total is stored by another lane, so that adjacent rows share a store.
    const auto finish = [&]<size_t kCount>(Array<Real, kCount> totals) {
      constexpr int kEach = kCount / kRows;
      totals = reduce_lanes(totals, across * along, Plus{}, across);
#pragma unroll 1
      for (int r = y; r < kRows && active && exists(r); r += along) {
        Array<Real, kEach> chosen;
#pragma unroll
        for (int i = 0; i < int{kCount}; ++i)
          chosen[i % kEach] = i < kEach || i / kEach == r ? totals[i] : chosen[i % kEach];
        store_sums(operands.other_sink, tile,
                   base[kOtherTarget] + fresh.own.walk(row(r))[kOtherTarget], chosen);
      }
    };
    if (operands.other_sink.target.data == nullptr) continue;
    if (kWidth > 1 && fresh.sums_vectors) {
      Array<Real, kRows> of_rows{};
#pragma unroll
      for (int i = 0; i < kRows * kWidth; ++i) of_rows[i / kWidth] += terms[i];
      finish(of_rows);
    } else {
      finish(terms);
    }
  }
  if (args.own_sink.target.data == nullptr) return;

  using Staged = Vector<Real, kWidth>;
  auto& staged = shared<Array<Array<Staged, kThreads>, kSlots>>();
#pragma unroll
  for (int k = 0; k < kSlots; ++k) staged[k][threadIdx.x] = Staged::of(sums[k]);
  block_sync();
#pragma unroll 1
  for (int k = z; k < slots; k += depth) {
    Sums total{};
    for (int level = 0; level < depth; ++level)
      total = Plus{}(total, staged[k][threadIdx.x + ((level - z) << lanes_log2)].values());
    store_sums(args.own_sink, split, base[kOwnTarget] + slot(k)[kOwnTarget], total);
  }
}

}  // namespace

void launch_two_sums(const Problem& problem, const Plan& plan, const Sinks& sinks,
                     const Queue& queue) {
  const int side = plan.side, rows = two_sums_rows(plan.width, size_of(problem.dtype));
  const auto by_role = [&](const Dims<5>& dims) {
    return strides_of<5>(dims, {side, 1 - side, kGrad, kRightTarget - side, kLeftTarget + side});
  };
  const TwoSumsDims dims(problem, side, plan.width);
  const Dims<5> kept = by_role(dims.common), own = by_role(dims.own), other = by_role(dims.other);
  const int64_t kept_tiles = ceil_div(count_of(kept), plan.across);
  const int64_t other_tiles = ceil_div(count_of(other), plan.along * plan.slots);
  const int64_t teams = kept_tiles * other_tiles * ceil_div(count_of(own), plan.per_split);
  const Limits limits = always_narrow(queue.limits);
  // Short rows are read by adjacent threads, for coalescing.
  const bool interleaves =
      plan.across * plan.along * plan.width * size_of(problem.dtype) < kSectorBytes;
  const Grid grid{.blocks = ceil_div(teams * plan.across * plan.along * plan.depth, kThreads),
                  .threads = kThreads,
                  .lanes = plan.depth};
  const Walk walk{sums_over(problem, 1 - side, problem.dims[0]),
                  log2_of(plan.across),
                  log2_of(plan.along),
                  log2_of(plan.depth),
                  plan.slots,
                  static_cast<int>(plan.per_split),
                  interleaves ? 1 : rows,
                  interleaves ? plan.depth : 1,
                  static_cast<Index>(count_of(kept)),
                  static_cast<Index>(count_of(own)),
                  static_cast<Index>(count_of(other)),
                  static_cast<Index>(teams),
                  Divider::small(kept_tiles),
                  Divider::small(other_tiles),
                  {kept, limits},
                  {own, limits},
                  {other, limits}};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    with_flag(plan.width > 1, [&](auto wide) {
      launch<elementwise_two_sums_kernel<Op, T, (wide ? two_sums_width(sizeof(T)) : 1)>>(
          queue, grid, SumArgs::of(problem, side, plan.width, sinks), walk);
    });
  });
}

}  // namespace hipgrad::hip::elementwise
