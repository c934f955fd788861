// Computes a value for each coordinate, when each point is in many pairs.
//
// A block owns a tile of points and features, and loops over one split of the other points. Each
// step stages the other points' features and the pairs' weights in shared memory. A thread keeps
// its own coordinates and their sums in registers (up to 8 points x 4 features). Only the splits
// are added across blocks. So each pair is visited twice, once for each of its points, where
// mutual_tiles.hip needs partial sums to visit it once. Wide tiles are bound by arithmetic, and
// narrow tiles by reading the pair arrays.
#include "hip/distance/marks.h"
#include "hip/distance/pair_walk.h"
#include "hip/points/staged_points.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kBlocks = 3;  // resident blocks per compute unit

struct Tiling {
  uint32_t across, down, splits;  // `across` tiles cover the features, `down` the own points
  int64_t steps, steps_per_split;
  Divider by_entry;  // maps a step to its summed batch entry
  bool own_vectorized, other_vectorized;
};

// What a block does.
struct Work {
  int64_t entry, first_own, first_feature;
  int64_t begin, end;  // steps
  void* sink;
  DType sink_dtype;
  int64_t sink_offset;
};

// The weights of kOwn own points against kOthers other points in shared memory, stored as
// [other][own].
template <class Op, int kOwn, int kOthers, int kPerThread>
struct alignas(kVectorBytes) StagedWeights {
  using Real = typename Op::Real;
  using Weights = typename Op::Weights;
  static constexpr int kCount = sizeof(Weights) / sizeof(Real);
  // The pitch has the least padding that keeps a thread's vector read aligned. The padding reduces
  // bank conflicts when the weights are written transposed.
  static constexpr int kPitch =
      kOwn + (kPerThread < kVectorWidth<Real> ? kPerThread : kVectorWidth<Real>);

  Real cell[kCount][kOthers * kPitch];

  HIPGRAD_DEVICE Array<Weights, kPerThread> read(int other, int first_own) const {
    Array<Weights, kPerThread> weights;
#pragma unroll
    for (int w = 0; w < kCount; ++w) {
      const auto vector = Vector<Real, kPerThread>::load(&cell[w][other * kPitch + first_own]);
#pragma unroll
      for (int r = 0; r < kPerThread; ++r) weights[r][w] = vector[r];
    }
    return weights;
  }

  // Stages one step's weights, and returns whether any of this thread's weights was out of range.
  HIPGRAD_DEVICE bool stage(const Op& op, const PointArgs& args, const Array<int64_t, 4>& base,
                            int64_t first_own, int64_t first_other) {
    bool failed = false;
    const auto walk = [&]<bool kOwnIsRow>() {
      walk_pairs<kOwnIsRow, kOwn, kOthers, kThreads, Op::kPlanes == 2, Real>(
          args, base, first_own, first_other,
          [&](int row, int down, int column, PairInputs<Real> pair) {
            const Weights weights = op.weigh(pair, failed);
            const int slot =
                kOwnIsRow ? column * kPitch + row + down : (row + down) * kPitch + column;
#pragma unroll
            for (int w = 0; w < kCount; ++w) cell[w][slot] = weights[w];
          });
    };
    const Sides sides = args.sides(first_own, kOwn, first_other, kOthers);
    if (sides.row) walk.template operator()<true>();
    if (sides.column) walk.template operator()<false>();
    return failed;
  }

  // Like stage(), but written for small code and not for speed. This is the fallback for the rare
  // step that has a weight out of range.
  template <class WideOp>
  HIPGRAD_DEVICE void stage_slowly(const WideOp& op, const PointArgs& args,
                                   const Array<int64_t, 4>& base, int64_t first_own,
                                   int64_t first_other) {
#pragma unroll 1
    for (uint32_t index = thread_in_loop(); index < kOwn * kOthers; index += kThreads) {
      const int64_t own = first_own + index % kOwn, other = first_other + index / kOwn;
      const bool exists = own < args.own.count && other < args.partners(own) &&
                          !(args.side == Side::kBoth && own == other);
      bool failed = false;
      cell[0][index / kOwn * kPitch + index % kOwn] =
          exists ? op.weigh(args.pair<Real, false>(base, own, other), failed)[0] : 0;
    }
  }
};

template <class Op, Width kTileWidth>
inline constexpr PointTile kTileOf =
    PointTile::of(kTileWidth, sizeof(typename Op::Real), Op::kCostly);

// With only 64 KiB of shared memory, a step of 32 other points is staged in two halves. A wide tile
// then also stages its own points in two halves.
template <class Op, Width kTileWidth>
inline constexpr int kPartsOf = kSharedMemoryIsScarce && kTileOf<Op, kTileWidth>.step == 32 ? 2 : 1;

template <class Op, Width kTileWidth>
HIPGRAD_DEVICE void do_tile(const Op& op, const Tiling& tiling, const PointArgs& args,
                            const Work& work) {
  using Real = typename Op::Real;
  constexpr PointTile kTile = kTileOf<Op, kTileWidth>;
  constexpr int kRows = kTile.thread_rows, kWidth = kTile.thread_features;
  constexpr int kParts = kPartsOf<Op, kTileWidth>, kStep = kTile.step / kParts;
  constexpr int kOwnRows = kTile.rows / (kTileWidth == Width::kWide ? kParts : 1);
  constexpr int kAcross = kTile.features / kWidth;
  constexpr int kLast = Op::kPlanes - 1;
  constexpr int kUnroll = Op::kCostly ? 1 : kWideUnroll;
  using OwnPoints = StagedPoints<Real, kOwnRows, kTile.features, kThreads>;
  using OtherPoints = StagedPoints<Real, kStep, kTile.features, kThreads>;
  using PairWeights = StagedWeights<Op, kTile.rows, kStep, kRows>;
  using Features = typename OwnPoints::Features;
  union Shared {
    OwnPoints own;
    struct {
      OtherPoints others[Op::kPlanes];
      PairWeights weights;
    } step;
  };
  Shared& staged = shared<Shared>();

  const int64_t first_own = work.first_own, first_feature = work.first_feature, entry = work.entry;
  const int rows = count_below(first_own, args.own.count, kTile.rows);
  const int features = count_below(first_feature, args.features, kTile.features);
  const auto base = args.kept.in_less_code(entry);
  const auto patch_of = [&](const Points& points, int64_t offset, int64_t first, int count,
                            bool vectorized) {
    return Patch{offset + first * points.row_stride + first_feature * points.feature_stride, count,
                 features, vectorized};
  };

  // Threads past the last feature compute on whatever shared memory holds, and store nothing.
  const uint32_t thread = thread_in_loop();
  const int my_row = thread / kAcross * kRows, my_feature = thread % kAcross * kWidth;
  Features own[Op::kPlanes][kRows];
#pragma unroll
  for (int plane = 0; plane < Op::kPlanes; ++plane) {
#pragma unroll 1
    for (int first = 0; first < kTile.rows; first += kOwnRows) {
      if (first > 0 && first >= rows) break;
      if (plane > 0 || first > 0) block_sync();
      staged.own.stage(args.own.plane(plane), args.dtype, args.own,
                       patch_of(args.own, base[PointProblem::kOwn], first_own + first,
                                std::min(rows - first, +kOwnRows), tiling.own_vectorized));
      await_copies();
      block_sync();
      // Threads whose rows were in an earlier half keep their values. Threads whose rows are in a
      // later half read the wrong rows here, and overwrite them in that half's iteration.
      if (my_row < first) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        own[plane][r] = staged.own.vector(my_row % kOwnRows + r, my_feature);
    }
  }

  typename Features::Values total[kRows] = {}, recent[kRows] = {};
  uint32_t done = 0;
  for (int64_t step = work.begin; step < work.end; ++step) {
    const auto [summed, step_in_entry] = tiling.by_entry(step);
    const int64_t first_other = step_in_entry * kStep;
    const int others = count_below(first_other, args.partners(first_own), kStep);
    if (others == 0) continue;
    const auto offsets = args.offsets(base, summed);

    block_sync();
#pragma unroll 1
    for (int plane = 0; plane < Op::kPlanes; ++plane) {
      staged.step.others[plane].stage(args.other.plane(plane), args.dtype, args.other,
                                      patch_of(args.other, offsets[PointProblem::kOther],
                                               first_other, others, tiling.other_vectorized));
    }
    const bool failed = staged.step.weights.stage(op, args, offsets, first_own, first_other);
    await_copies();

    const auto accumulate = [&]<int kCount>(const auto& chosen) {
#pragma unroll 1
      for (int first = 0; first < others; first += kCount) {
#pragma unroll
        for (int u = 0; u < kCount; ++u) {
          const auto weights = staged.step.weights.read(first + u, my_row);
          const Features b = staged.step.others[0].vector(first + u, my_feature);
          const Features b_motion = staged.step.others[kLast].vector(first + u, my_feature);
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
#pragma unroll
            for (int e = 0; e < kWidth; ++e) {
              recent[r][e] = chosen.add_gradient(recent[r][e], weights[r], own[0][r][e] - b[e],
                                                 own[kLast][r][e] - b_motion[e]);
            }
          }
        }
      }
    };
    if constexpr (!Op::kMayFail) block_sync();
    if (!Op::kMayFail || !block_sync_any(failed)) {
      op.with_constant_p([&](const auto& same) { accumulate.template operator()<kUnroll>(same); });
    } else if constexpr (Op::kMayFail) {
      staged.step.weights.stage_slowly(op.wide_range(), args, offsets, first_own, first_other);
      block_sync();
      accumulate.template operator()<1>(op.wide_range());
    }

    if (++done % (kFoldTerms / kStep) == 0) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) fold(total[r][e], recent[r][e]);
      }
    }
  }

  if (my_feature >= features) return;
  const int64_t offset = work.sink_offset +
                         (entry * args.own.count + first_own + my_row) * args.features +
                         first_feature + my_feature;
  with_stored<Real>(work.sink_dtype, [&]<class T>(Tag<T>) {
    T* target = static_cast<T*>(work.sink) + offset;
#pragma unroll
    for (int r = 0; r < kRows; ++r, target += args.features) {
      if (my_row + r >= rows) break;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) total[r][e] += recent[r][e];
      if (args.features % kWidth == 0) {
        Vector<T, kWidth>::of(total[r]).store(target);
        continue;
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (my_feature + e < features) target[e] = narrow<T>(total[r][e]);
      }
    }
  });
}

// Tiles of the same own points have consecutive block indices, so their reads of the pair arrays
// share the cache.
template <class Op, Width kTileWidth>
HIPGRAD_KERNEL(kThreads, kBlocks)
point_tiles_kernel(Slice<kThreads> slice, Op op, Tiling tiling, PointArgs args) {
  Digits digits{slice.wait_for_previous_kernel().index};
  constexpr PointTile kTile = kTileOf<Op, kTileWidth>;
  const int64_t first_feature = int64_t{digits.take(tiling.across)} * kTile.features;
  const int64_t first_own = int64_t{digits.take(tiling.down)} * kTile.rows;
  const int64_t split = digits.take(tiling.splits), begin = split * tiling.steps_per_split;
  do_tile<Op, kTileWidth>(op, tiling, args,
                          {digits.rest, first_own, first_feature, begin,
                           std::min(begin + tiling.steps_per_split, tiling.steps), args.sink.data,
                           args.sink.dtype, split * args.sink.split_stride});
}

// Recomputes from differences each strip of points that gram_points.hip marked as too inaccurate,
// and overwrites what that kernel wrote for the strip.
template <class Op>
HIPGRAD_KERNEL(kThreads, kBlocks)
marked_point_tiles_kernel(Slice<kThreads> slice, Op op, MarkedItems items, GramTiling gram,
                          Tiling tiling, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr PointTile kTile = kTileOf<Op, Width::kWide>;
  constexpr int kParts = kPartsOf<Op, Width::kWide>;
  static_assert(kTile.rows == GramTiling::kStrip &&
                kTile.step == GramTiling::step(sizeof(typename Op::Real)));
  items.for_each(block, [&](int64_t item) {
    const GramTiling& fresh = args_in_loop(gram);
    const PointArgs& points = args_in_loop(args);
    const int64_t mark = item >> items.per_mark_log2;
    const GramTiling::Share share = fresh.share(mark / GramTiling::kStrips);
    const int64_t first_feature =
        share.first_feature + (item - (mark << items.per_mark_log2)) * kTile.features;
    if (first_feature >= points.features) return;
    const Sink& sink = fresh.sinks[share.is_split];
    do_tile<Op, Width::kWide>(
        op, args_in_loop(tiling), points,
        {share.entry, share.first_own + mark % GramTiling::kStrips * kTile.rows, first_feature,
         int64_t{share.begin} * kParts, int64_t{share.end} * kParts, sink.data, sink.dtype,
         share.sink_offset});
  });
}

template <class Op, Width kTileWidth>
Tiling tiling_of(const PointProblem& problem, const PointPlan& plan, const Limits& limits) {
  constexpr PointTile kTile = kTileOf<Op, kTileWidth>;
  constexpr int kParts = kPartsOf<Op, kTileWidth>;
  const int64_t steps_per_entry = ceil_div(problem.other.count, kTile.step) * kParts;
  const int64_t steps = count_of(problem.summed) * steps_per_entry;
  const auto vectorized = [&](const Points& points, size_t operand) {
    return is_vectorized(points, problem.features, kTile.thread_features, problem.dtype, operand,
                         problem.kept, problem.summed);
  };
  return {static_cast<uint32_t>(ceil_div(problem.features, kTile.features)),
          static_cast<uint32_t>(ceil_div(problem.own.count, kTile.rows)),
          static_cast<uint32_t>(plan.splits),
          steps,
          plan.steps_per_split * kParts,
          Divider(steps_per_entry, steps, limits),
          vectorized(problem.own, PointProblem::kOwn),
          vectorized(problem.other, PointProblem::kOther)};
}

}  // namespace

void launch_point_tiles(const PointProblem& problem, const PointPlan& plan, const Sink& sink,
                        const Queue& queue) {
  with_point_op(problem, [&]<class Op>(const Op& op) {
    const auto launch_width = [&]<Width kTileWidth>() {
      const Tiling tiling = tiling_of<Op, kTileWidth>(problem, plan, queue.limits);
      launch<point_tiles_kernel<Op, kTileWidth>>(
          queue, {count_of(problem.kept) * plan.splits * tiling.down * tiling.across, kThreads}, op,
          tiling, PointArgs::of(problem, sink, queue.limits));
    };
    // Narrow tiles exist only for the Hessian-vector product and for a float64 pow. All other
    // gradients with so few features use point_strips.hip.
    if constexpr (Op::kPlanes > 1 || (Op::kCostly && sizeof(typename Op::Real) == 8)) {
      if (plan.width == Width::kNarrow) return launch_width.template operator()<Width::kNarrow>();
    }
    plan.width == Width::kWide ? launch_width.template operator()<Width::kWide>()
                               : launch_width.template operator()<Width::kMedium>();
  });
}

void launch_marked_point_tiles(const PointProblem& problem, const GramTiling& gram,
                               const Queue& queue) {
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    using Op = Gradient<Euclidean<Real>>;
    const MarkedItems items(gram.marks, gram.features / kTileOf<Op, Width::kWide>.features, kBlocks,
                            queue.limits);
    launch<marked_point_tiles_kernel<Op>>(queue, {items.blocks, kThreads},
                                          Op{{{2}, problem.metric.squared}}, items, gram,
                                          tiling_of<Op, Width::kWide>(problem, {}, queue.limits),
                                          PointArgs::of(problem, {}, queue.limits));
  });
}

}  // namespace hipgrad::hip::distance
