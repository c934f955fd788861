// Distances of many points to a few: queries against a gallery, or points against centres.
//
// A block takes tiles of 128 of the many points, and one split of the features. A thread pairs two
// of the tile's points with half of the few points. Both sides pass through shared memory, and the
// next step's coordinates are prefetched into registers during the arithmetic. The loads are
// scalar, so alignment does not affect the speed. The kernel is bound by reading the many points,
// or by arithmetic once there are about 8 of the few points.
//
// With 64 KiB of shared memory, the tiles limit occupancy to fewer than 8 waves per compute unit.
// Each wave has a whole step's loads in flight, which makes up for the low occupancy.
#include "hip/common/constants.h"
#include "hip/common/raw_values.h"
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Skinny {
  Points many, few;
  bool few_are_columns;
  uint32_t splits, down;
  int tiles;       // how many tiles a block takes, one after the other
  int lanes_log2;  // log2 of the number of adjacent threads that read one point
  SmallDivider by_few;
};

// Fewer accumulators leave room for more blocks.
template <class Norm, int kFew>
HIPGRAD_KERNEL(kThreads, kFew * sizeof(typename Norm::Real) <= 64 ? 4 : 3)
pair_skinny_kernel(Slice<kThreads> slice, Norm norm, Skinny skinny, PairArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Norm::Real;
  using Combine = typename Norm::Combine;
  constexpr int kStep = skinny_step(sizeof(Real));
  constexpr int kWidth = kVectorWidth<Real>, kPitch = kStep + kWidth;
  // The few points are padded to kFew, and the padding is skipped in groups of this many points.
  constexpr int kGroup = 4;
  using Features = Vector<Real, kWidth>;
  struct alignas(kVectorBytes) Shared {
    Real many[kThreads * kPitch], few[kFew * kPitch];
  };
  Shared& staged = shared<Shared>();

  Digits digits{block.index};
  const uint32_t split = digits.take(skinny.splits);
  const int64_t first_point = int64_t{digits.take(skinny.down)} * skinny.tiles * kThreads;
  const uint32_t entry = digits.rest;
  const auto base = args.batch(entry);
  const int64_t many_offset =
      (skinny.few_are_columns ? base[0] : base[1]) + first_point * skinny.many.row_stride;
  const int64_t few_offset = skinny.few_are_columns ? base[1] : base[0];
  const int64_t begin = split * args.features_per_split;
  const int features = static_cast<int>(args.split_end(begin) - begin), few = skinny.few.count;
  const int points = count_below(first_point, skinny.many.count, skinny.tiles * kThreads);

  const int thread = threadIdx.x, lanes = 1 << skinny.lanes_log2, down = kThreads / lanes;
  const int my_feature = thread & (lanes - 1), my_row = thread >> skinny.lanes_log2;
  RawValues<Real, kStep> next_many;
  constexpr int kFewRounds = ceil_div(kFew * kStep, kThreads);
  RawValues<Real, kFewRounds> next_few;
  // Missing features are zeros. Missing points may be anything, since their sums are not stored.
  const auto fetch_side = [&](auto& raw, const Points& side, int64_t offset, int count, int k) {
    if (k + my_feature >= features) return void(raw = {});
    const int rounds =
        (std::min(count, +kThreads) - my_row + down - 1) >> (log2_of(kThreads) - skinny.lanes_log2);
    raw.load_strided(
        side.data, args.dtype,
        offset + my_row * side.row_stride + (begin + k + my_feature) * side.feature_stride,
        down * side.row_stride, rounds, lanes);
  };
  const auto fetch = [&](int first, int k) {
    if (first >= points) return;
    const Skinny& fresh = args_in_loop(skinny);
    fetch_side(next_many, fresh.many, many_offset + first * fresh.many.row_stride, points - first,
               k);
    fetch_side(next_few, fresh.few, few_offset, few, k);
  };
  const auto commit = [&] {
    const auto of_many = next_many.widened(args.dtype);
    const auto of_few = next_few.widened(args.dtype);
    const int first = my_row * kPitch + my_feature;
    const auto store_many = [&](int rounds, int stride) {
#pragma unroll
      for (int round = 0; round < kStep; ++round) {
        if (round % kWidth == 0 && round >= rounds) break;
        staged.many[first + round * stride] = of_many[round];
      }
    };
    // In the usual case of kStep lanes per point, the offsets are compile-time constants.
    lanes == kStep ? store_many(kStep, kThreads / kStep * kPitch)
                   : store_many(lanes, down * kPitch);
#pragma unroll
    for (int round = 0; round < kFewRounds; ++round) {
      if (my_row + round * down < kFew) staged.few[first + round * down * kPitch] = of_few[round];
    }
  };

  // This thread takes two points from each group of the few points.
  constexpr int kHalf = kThreads / 2;
  const int my_point = thread % kHalf, my_few = thread / kHalf * 2;
  fetch(0, 0);
#pragma unroll 1
  for (int first = 0; first < points; first += kThreads) {
    Array<Real, kFew> total{}, recent{};
#pragma unroll 1
    for (int k = 0; k < features; k += kStep) {
      block_sync();
      commit();
      block_sync();
      const bool last = k + kStep >= features;
      fetch(last ? first + kThreads : first, last ? 0 : k + kStep);
      const auto add_step = [&](auto count) {
#pragma unroll 1
        for (int feature = 0; feature < std::min(features - k, +kStep); feature += kWidth) {
          const Features a[2] = {
              Features::load(&staged.many[my_point * kPitch + feature]),
              Features::load(&staged.many[(my_point + kHalf) * kPitch + feature])};
          const int present = count();
#pragma unroll
          for (int group = 0; group < kFew; group += kGroup) {
            if (group >= present) continue;
#pragma unroll
            for (int j = 0; j < kGroup / 2; ++j) {
              const auto b = Features::load(&staged.few[(group + my_few + j) * kPitch + feature]);
#pragma unroll
              for (int e = 0; e < 2 * kWidth; ++e) {
                Real& sum = recent[group + 2 * j + e % 2];
                sum = norm.add(sum, a[e % 2][e / 2] - b[e / 2], {});
              }
            }
          }
        }
      };
      // If no group is skipped, a constant count removes the branches between groups, so that their
      // shared-memory reads overlap the arithmetic.
      if (kFew * sizeof(Real) <= 64 && few > kFew - kGroup) {
        add_step([] { return kFew; });
      } else {
        add_step([&] { return static_cast<int>(args_in_loop(skinny).few.count); });
      }
      if (std::is_same_v<Combine, Plus> && (k + kStep) % kFoldTerms == 0) {
#pragma unroll
        for (int j = 0; j < kFew; ++j) fold(total[j], recent[j]);
      }
    }

    // The epilogue rearranges the sums in shared memory, so that the global stores coalesce.
    block_sync();
#pragma unroll
    for (int group = 0; group < kFew; group += kGroup) {
#pragma unroll
      for (int point = 0; point < 2; ++point) {
        Vector<Real, 2> sums;
#pragma unroll
        for (int j = 0; j < 2; ++j)
          sums.word[j] = Combine{}(total[group + 2 * j + point], recent[group + 2 * j + point]);
        sums.store(&staged.many[(my_point + point * kHalf) * kPitch + group + my_few]);
      }
    }
    block_sync();
    const PairArgs& fresh = args_in_loop(args);
    const int rows = std::min(points - first, +kThreads);
    const int64_t point_stride = skinny.few_are_columns ? few : 1;
    const int64_t index_stride = skinny.few_are_columns ? kThreads : skinny.many.count;
    int64_t index = split * fresh.sink.split_stride + entry * fresh.pairs +
                    (first_point + first) * point_stride + thread;
#pragma unroll 1
    for (int round = 0; round < few; ++round, index += index_stride) {
      const int flat = round * kThreads + thread;
      const int row = skinny.few_are_columns ? skinny.by_few(flat) : thread;
      const int j = skinny.few_are_columns ? flat - row * few : round;
      if (row >= rows) break;
      const Real sum = staged.many[row * kPitch + j];
      Real distance = norm.finish(sum, {});
      if (!norm.is_in_range(sum, {})) {
        const Skinny& sides = args_in_loop(skinny);
        const int64_t of_many = many_offset + (first + row) * sides.many.row_stride;
        const int64_t of_few = few_offset + j * sides.few.row_stride;
        distance = args_in_loop(args).recompute(sides.few_are_columns ? of_many : of_few,
                                                sides.few_are_columns ? of_few : of_many, begin,
                                                begin + features, norm.p);
      }
      store(fresh.sink, index, distance);
    }
  }
}

}  // namespace

void launch_pair_skinny(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                        const Queue& queue) {
  const bool few_are_columns = problem.columns.count <= problem.rows.count;
  const Points& many = few_are_columns ? problem.rows : problem.columns;
  const Points& few = few_are_columns ? problem.columns : problem.rows;
  const int real_bytes = size_of(real_of(problem.dtype)), step = skinny_step(real_bytes);
  const int64_t tiles = ceil_div(many.count, kThreads), entries = count_of(problem.batch);
  const int lanes = std::max(power_of_two_for(problem.features, step), kVectorBytes / real_bytes);
  const Skinny skinny{many,
                      few,
                      few_are_columns,
                      static_cast<uint32_t>(plan.splits),
                      static_cast<uint32_t>(ceil_div(tiles, plan.tiles_per_block)),
                      plan.tiles_per_block,
                      log2_of(lanes),
                      SmallDivider(static_cast<int>(few.count))};
  const auto start = [&]<int kFew, class Norm>(Norm norm) {
    launch<pair_skinny_kernel<Norm, kFew>>(queue, {entries * skinny.down * plan.splits, kThreads},
                                           norm, skinny,
                                           PairArgs::of(problem, plan, sink, queue.limits));
  };
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    using Real = typename Norm::Real;
    constexpr int kMost = most_skinny_points(sizeof(Real));
    if constexpr (Norm::kCommon) {
      with_constant<kMost / 4, kMost / 2, kMost>(
          std::max(power_of_two_for(few.count, kMost), kMost / 4),
          [&]<int kFew>() { start.template operator()<kFew>(norm); });
    } else if constexpr (std::is_same_v<Norm, IntegerPowerNorm<Real>>) {
      // With with_constant_p() in the kernel, nvcc would copy the prefetched registers in each
      // step.
      with_constant<3, 4>(static_cast<int>(norm.p), [&]<int kP>() {
        start.template operator()<kMost>(IntegerPowerNorm<Real, kP>{{kP}});
      });
    } else if constexpr (!Norm::kScaled) {
      start.template operator()<kMost>(norm);
    }
  });
}

}  // namespace hipgrad::hip::distance
