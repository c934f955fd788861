// Distances of many points with at most 16 features, for p=1 and p=2. For the other norms,
// pair_tiles.hip is about as fast.
//
// A block takes a rectangle of pairs (a "strip"). A thread keeps up to four column points in
// registers and loops over the row points, which are in shared memory. The kernel is bound by the
// stores, or by arithmetic for a half type with about 8 features or more.
#include "hip/distance/pair_ops.h"
#include "hip/distance/staged_strip.h"

namespace hipgrad::hip::distance {
namespace {

template <class Op, int kFeatures>
HIPGRAD_KERNEL(kThreads, kFeatures * sizeof(typename Op::Real) <= 32 ? 6 : 4)
pair_strips_kernel(Slice<kThreads> slice, Op op, PairStrips strips, PairArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr int kColumns = Strip::of(kFeatures, sizeof(Real)).pair_points;
  const int lanes = strips.column_lanes, columns = lanes * kColumns;
  Digits digits{block.index};
  const int64_t first_column = int64_t{digits.take(strips.across)} * columns;
  const int64_t first_row = int64_t{digits.take(strips.down)} * strips.rows;
  const uint32_t entry = digits.rest;
  if (args.layout.condensed && first_column + columns <= first_row) return;
  const auto base = args.batch.in_less_code(entry);

  auto& staged = shared<StagedStrip<Real, kFeatures>>();
  const int my_row = threadIdx.x / lanes, my_column = threadIdx.x % lanes;
  staged.stage(args.dtype, args.columns, args.features, base[1], first_column, columns);
  Array<Real, kFeatures> b[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) b[c] = staged(my_column + c * lanes);
  staged.stage(args.dtype, args.rows, args.features, base[0], first_row, strips.rows);
  if (my_row >= strips.row_lanes) return;

  // Column c of this thread has a pair in the rows before ends[c].
  const int64_t column = first_column + my_column;
  const int rows = count_below(first_row, args.rows.count, strips.rows);
  int ends[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const int64_t at = column + c * lanes;
    ends[c] = at >= args.columns.count ? 0
              : args.layout.condensed  ? count_below(first_row, at, rows)
                                       : rows;
  }
  const auto pairs_of = [&](int r) {
    const auto a = staged(r);
    const auto sweep = [&](auto /*combine*/, auto add) {
      Array<Real, kColumns> sums{};
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
#pragma unroll
        for (int f = 0; f < kFeatures; ++f)
          sums[c] = add(op.norm, c, sums[c], a[f] - b[c][f], Real{0});
      }
      return sums;
    };
    return op.template run<kColumns>(sweep, nullptr);
  };
  const auto index_of = [&](int r) {
    return entry * args.pairs + args.layout(first_row + r, column);
  };

  uint32_t out_of_range = 0;
  const auto store_rows = [&]<class T, bool kUnrounded>() {
    ColumnWalk<uint32_t> walk(args.layout, first_row + my_row, strips.row_lanes);
    T* target = static_cast<T*>(args.sink.data) + index_of(my_row);
    Real* unrounded = static_cast<Real*>(args.sink.unrounded) + (kUnrounded ? index_of(my_row) : 0);
#pragma unroll 1
    for (int r = my_row; r < rows; r += strips.row_lanes, walk.stride -= walk.shrink) {
      const auto pairs = pairs_of(r);
      out_of_range |= pairs.out_of_range;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const T rounded = narrow<T>(pairs.value[c]);
        const uint32_t across = c * lanes;
        if (r < ends[c]) target[across] = rounded;
        if (kUnrounded && r < ends[c]) unrounded[across] = pairs.value[c];
      }
      target += walk.stride;
      if (kUnrounded) unrounded += walk.stride;
    }
  };
  with_stored<Real>(args.sink.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2) {
      if (args.sink.unrounded != nullptr) return store_rows.template operator()<T, true>();
    }
    store_rows.template operator()<T, false>();
  });

#pragma unroll 1
  // A thread that saw a sum overflow or underflow finds those pairs again and recomputes them.
  for (int r = my_row; out_of_range != 0 && r < rows; r += strips.row_lanes) {
    const uint32_t of_row = pairs_of(r).out_of_range;
#pragma unroll 1
    for (int c = 0; of_row >> c != 0; ++c) {
      const PairArgs& fresh = args_in_loop(args);
      const int64_t row = first_row + r, at = column + c * lanes;
      if ((of_row >> c & 1) == 0 || at >= fresh.columns.count ||
          (fresh.layout.condensed && at <= row))
        continue;
      store(fresh.sink, index_of(r) + c * lanes,
            fresh.recompute(base[0] + row * fresh.rows.row_stride,
                            base[1] + at * fresh.columns.row_stride, 0, fresh.features, op.norm.p));
    }
  }
}

}  // namespace

void launch_pair_strips(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                        const Queue& queue) {
  const PairStrips& strips = plan.strips;
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    if constexpr (Norm::kCommon) {
      with_strip_features<Distance<Norm>>(problem.features, [&]<int kFeatures>() {
        launch<pair_strips_kernel<Distance<Norm>, kFeatures>>(
            queue, {count_of(problem.batch) * strips.down * strips.across, kThreads},
            Distance<Norm>{norm}, strips, PairArgs::of(problem, plan, sink, queue.limits));
      });
    }
  });
}

}  // namespace hipgrad::hip::distance
