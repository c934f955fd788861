// Adds the terms of close pairs to a Euclidean gradient, from differences. gram_points.hip has left
// those pairs out, and has noted the strips of own points that have any.
//
// A block takes a strip, and a team of lanes takes one of its points. The block scans the saved
// distances, and each team lists its close pairs. When a list is full, the teams gather their
// listed points, one slab of features after the other. They go through the other points in the same
// order, and so share them in the L1 cache. The kernel is bound by reading the distances, or by the
// gathers if more than one pair in a hundred is close.
#include "hip/common/reduce.h"
#include "hip/distance/close_pairs.h"
#include "hip/distance/marks.h"
#include "hip/distance/pair_walk.h"
#include "hip/distance/point_slab.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kCloseStrip = GramTiling::kStrip, kTeamLanes = 16;
constexpr int kCloseThreads = kCloseStrip * kTeamLanes;
constexpr int kScanned = 32 * kTeamLanes;  // other points in a step: a word of bits for each lane
// Nearly every batch of gathers has a miss in the L1 cache, so long batches matter more than
// occupancy.
constexpr int kMostBatch = 12, kListed = 8 * kMostBatch, kLaneFeatures = 8;

struct alignas(8) Listed {
  int other;
  float weight;
};

struct CloseLists {
  int bits[kCloseStrip][kTeamLanes];
  float rates[kCloseStrip];
  // The padding keeps the teams of a wave in different banks.
  Listed pairs[kCloseStrip][kListed + 1];
};

// One item's own points and their results.
struct CloseStrip {
  Array<int64_t, 4> offsets;
  int64_t first_result;
  int first_own, rows;
  uint32_t first_mark;
  bool is_split;

  static HIPGRAD_DEVICE int team() { return thread_in_loop() / kTeamLanes; }
  static HIPGRAD_DEVICE int lane() { return thread_in_loop() % kTeamLanes; }

  // Leaves the strip's tile with this feature to the kernels that follow.
  HIPGRAD_DEVICE void mark(const GramTiling& tiling, int feature) const {
    tiling.marks.data[first_mark + feature / tiling.features * GramTiling::kStrips] = 1;
  }
};

// Adds the terms of a team's `count` listed pairs to its point's unrounded result. The last call
// writes the result in its own type.
template <class T, bool kVectorized>
HIPGRAD_DEVICE void add_listed(const GramTiling& tiling, const PointArgs& args,
                               const CloseStrip& strip, const Listed* list, int count,
                               bool is_last) {
  using Share = Slab<T, kVectorized, kTeamLanes, kLaneFeatures>;
  constexpr int kWidth = Share::kWidth, kBatch = kVectorized ? 2 * kMostBatch / sizeof(T) : 1;
  const int features = static_cast<int>(args.features), team = CloseStrip::team();
  const int64_t result = strip.first_result + team * args.features;
  float* const unrounded = tiling.unrounded_sink(strip.is_split) + result;
#pragma unroll 1
  for (Share slab{CloseStrip::lane() * kWidth, features}; slab.first < features;
       slab.first += kLaneFeatures * kTeamLanes) {
    const auto own = slab.load(args.own, strip.offsets[PointProblem::kOwn] +
                                             (strip.first_own + team) * args.own.row_stride);
    Array<float, kLaneFeatures> sums{};
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Array<Listed, kBatch> pairs;
      Array<typename Share::Loaded, kBatch> others;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        pairs[b] = list[first + b];
        others[b] = slab.load(args.other, strip.offsets[PointProblem::kOther] +
                                              pairs[b].other * args.other.row_stride);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
#pragma unroll
        for (int f = 0; f < kLaneFeatures; ++f) {
          const float delta = own[f / kWidth][f % kWidth] - others[b][f / kWidth][f % kWidth];
          sums[f] = fma(pairs[b].weight, delta, sums[f]);
        }
      }
    }
#pragma unroll
    for (int f = 0; f < kLaneFeatures; ++f)
      sums[f] = fma(sums[f], 1 / kGramWeightScale,
                    slab.feature(f) < features ? unrounded[slab.feature(f)] : 0);
    bool is_in_range = true;
#pragma unroll
    for (int f = 0; f < kLaneFeatures; ++f) {
      if (slab.feature(f) >= features) continue;
      is_in_range &= is_finite(sums[f]);
      if (sizeof(T) == 2 && is_last && !strip.is_split) {
        static_cast<T*>(tiling.sinks[0].data)[result + slab.feature(f)] = narrow<T>(sums[f]);
      } else {
        unrounded[slab.feature(f)] = sums[f];
      }
    }
    if (!is_in_range) strip.mark(tiling, slab.first);
  }
}

// Finds the weights of a team's listed pairs, and pads the list to whole batches with zeros.
HIPGRAD_DEVICE void weigh_listed(const PointArgs& args, const CloseStrip& strip, float rate,
                                 Listed* list, int count) {
  wave_sync();
#pragma unroll 2
  for (int slot = CloseStrip::lane(); slot < round_up(count, kMostBatch); slot += kTeamLanes) {
    const int other = list[std::min(slot, count - 1)].other;
    const auto pair =
        args.pair<float, false>(strip.offsets, strip.first_own + CloseStrip::team(), other);
    const float share = slot < count ? 1 - far_share(pair.distance, rate) : 0;
    list[slot].weight = scaled_quotient(share * pair.grad, pair.distance);
    if (slot >= count) list[slot].other = other;
  }
  wave_sync();
}

// Returns a bit for each of this lane's 32 other points in the step from `first` on, which is set
// if it is close to the team's point. There must be a barrier between two calls.
HIPGRAD_DEVICE uint32_t scan(CloseLists& lists, const PointArgs& args, const CloseStrip& strip,
                             int first, int end) {
  walk_strip<kCloseStrip, kScanned, kCloseThreads>(
      args, strip.offsets, strip.first_own, first, [&](int own, int other, PairInputs<float> pair) {
        if (pair.distance > 0 && far_share(pair.distance, lists.rates[own]) < 1 &&
            first + other < end)
          atomicOr(&lists.bits[own][other / 32], static_cast<int>(1U << other % 32));
      });
  block_sync();
  int& word = lists.bits[CloseStrip::team()][CloseStrip::lane()];
  const int bits = word;
  word = 0;
  return bits;
}

// Moves as many of the team's `bits` to its list as fit, in order. Bit 0 stands for point `first`.
HIPGRAD_DEVICE void append(uint32_t& bits, int first, Listed* list, int& count) {
  int slot = count, total = __popc(bits);
  for_each_lane_mask(1, kTeamLanes, [&](auto mask) {
    const int of_others = shuffle_xor(total, mask);
    if ((CloseStrip::lane() & mask) != 0) slot += of_others;
    total += of_others;
  });
#pragma unroll 1
  for (; bits != 0 && slot < kListed; bits &= bits - 1)
    list[slot++].other = first + first_bit(bits);
  count = std::min(count + total, +kListed);
}

// If a list is full within the first `dense_within` other points, the strip is only marked.
template <class T>
HIPGRAD_KERNEL(kCloseThreads, 1)
close_pairs_kernel(Slice<kCloseThreads> slice, MarkedItems items, bool vectorized, int dense_within,
                   GramTiling gram, PointArgs points) {
  const Block block = slice.wait_for_previous_kernel();
  auto& lists = shared<CloseLists>();
  lists.bits[CloseStrip::team()][CloseStrip::lane()] = 0;
  items.for_each<kCloseThreads>(block, [&](int64_t item) {
    constexpr int kStrips = GramTiling::kStrips, kStep = GramTiling::step(sizeof(float));
    const GramTiling& tiling = args_in_loop(gram);
    const PointArgs& args = args_in_loop(points);
    const auto first_block = static_cast<uint32_t>(item / kStrips * tiling.across);
    const GramTiling::Share share = tiling.share(first_block);
    const int number = static_cast<int>(item % kStrips);
    const int first_own = share.first_own + number * kCloseStrip;
    const CloseStrip strip{
        args.kept(share.entry),
        share.sink_offset + (share.entry * args.own.count + first_own) * args.features,
        first_own,
        count_below(first_own, args.own.count, kCloseStrip),
        first_block * kStrips + number,
        share.is_split};
    if (strip.rows == 0) return;
    const float rate = close_rate(args, tiling, share.entry, first_own + CloseStrip::team());
    if (CloseStrip::lane() == 0) lists.rates[CloseStrip::team()] = rate;
    block_sync();
    const int begin = share.begin * kStep;
    const int end = std::min<int64_t>(share.end * kStep, args.other.count);
    Listed* const list = lists.pairs[CloseStrip::team()];
    int count = 0, first = begin;
    uint32_t bits = 0;
#pragma unroll 1
    for (bool is_full = false;;) {
      if (!is_full) bits = scan(lists, args_in_loop(points), strip, first, end);
      append(bits, first + 32 * CloseStrip::lane(), list, count);
      is_full = block_sync_any(bits != 0);
      if (is_full && first - begin < dense_within) {
#pragma unroll 1
        for (int tile = threadIdx.x; tile < static_cast<int>(tiling.across); tile += kCloseThreads)
          strip.mark(args_in_loop(gram), tile * tiling.features);
        return;
      }
      if (!is_full) first += kScanned;
      const bool is_last = first >= end;
      if (!is_full && !is_last) continue;
      weigh_listed(args_in_loop(points), strip, rate, list, count);
      if (CloseStrip::team() < strip.rows && (count > 0 || is_last)) {
        const auto add = [&]<bool kVectorized>() {
          add_listed<T, kVectorized>(args_in_loop(gram), args_in_loop(points), strip, list, count,
                                     is_last);
        };
        vectorized ? add.template operator()<true>() : add.template operator()<false>();
      }
      if (is_last) return;
      count = 0;
      wave_sync();
    }
  });
}

}  // namespace

void launch_close_pairs(const PointProblem& problem, const GramTiling& tiling, bool leaves_dense,
                        const Queue& queue) {
  // From this share of close pairs on, a precise product is faster than the gathers.
  constexpr int kDensePercent = 8;
  const MarkedItems items(tiling.close.found, 1, 1, queue.limits);
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) < 8) {
      launch<close_pairs_kernel<T>>(queue, {items.blocks, kCloseThreads}, items,
                                    has_vectorized_slabs(problem),
                                    leaves_dense ? 100 * kListed / kDensePercent - kScanned : 0,
                                    tiling, PointArgs::of(problem, {}, queue.limits));
    }
  });
}

}  // namespace hipgrad::hip::distance
