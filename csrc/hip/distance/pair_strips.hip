// Distances of many points with at most four features.
//
// A block takes a strip of pairs, a few rows by many columns. A thread keeps four column points in
// registers and walks down the rows, which are in shared memory. It is bound by the stores.
#include "hip/common/element.h"
#include "hip/distance/pair_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Strips {
  uint32_t across, down;
};

template <class Op>
HIPGRAD_KERNEL(kThreads, 6)
pair_strips_kernel(Slice<kThreads> slice, Op op, Strips strips, PairArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  constexpr int kFeatures = PairStrip::kFeatures, kColumns = PairStrip::kThreadColumns;
  static_assert(PairStrip::kRows * kFeatures == kThreads);

  const int64_t first_column = int64_t{block.index % strips.across} * PairStrip::kColumns;
  const int64_t first_row = int64_t{block.index / strips.across % strips.down} * PairStrip::kRows;
  const uint32_t entry = block.index / strips.across / strips.down;
  if (args.layout.condensed && first_column + PairStrip::kColumns <= first_row) return;
  const auto base = args.batch(entry);
  const auto coordinate = [&](const Points& points, int64_t offset, int64_t point, int feature) {
    offset += point * points.row_stride + feature * points.feature_stride;
    const bool present = point < points.count && feature < args.features;
    return present ? load_as<Real>(points.data, args.dtype, offset) : 0;
  };

  auto& staged = shared<Array<Vector<Real, kFeatures>, PairStrip::kRows>>();
  const int thread = threadIdx.x;
  staged[thread / kFeatures].word[thread % kFeatures] =
      coordinate(args.rows, base[0], first_row + thread / kFeatures, thread % kFeatures);
  const int64_t column = first_column + thread;
  Real b[kColumns][kFeatures];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      b[c][f] = coordinate(args.columns, base[1], column + c * kThreads, f);
    }
  }
  __syncthreads();

  // The end of the columns, and the diagonal in the first row, are counted from this thread's first
  // column.
  const int end = count_below(column, args.columns.count, PairStrip::kColumns);
  const int64_t to_diagonal = args.layout.condensed ? first_row - column : -PairStrip::kRows;
  const int diagonal = to_diagonal < -PairStrip::kRows ? -PairStrip::kRows : to_diagonal;
  const int rows = count_below(first_row, args.rows.count, PairStrip::kRows);
  int64_t index = entry * args.pairs + args.layout(first_row, column);
  int64_t stride = args.layout(first_row + 1, column) - args.layout(first_row, column);
#pragma unroll 1
  for (int r = 0; r < rows; ++r, index += stride, stride -= args.layout.condensed ? 1 : 0) {
    const auto a = staged[r];
    const auto sweep = [&](auto /*combine*/, auto add) {
      Array<Real, kColumns> sums{};
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
#pragma unroll
        for (int f = 0; f < kFeatures; ++f) sums[c] = add(c, sums[c], a[f] - b[c][f], Real{0});
      }
      return sums;
    };
    const auto result = op.template run<kColumns>(sweep, nullptr);
    const auto exists = [&](int c) { return c * kThreads < end && c * kThreads > diagonal + r; };
    store_pairs(
        args.sink, 0, result, exists, [&](int c) { return index + c * kThreads; },
        [&](int c) {
          return args.redo(base[0] + (first_row + r) * args.rows.row_stride,
                           base[1] + (column + c * kThreads) * args.columns.row_stride, 0,
                           args.features, op.norm.p);
        });
  }
}

}  // namespace

void launch_pair_strips(const PairProblem& problem, const PairPlan& plan, const Sink& sink,
                        const Queue& queue) {
  const int64_t across = ceil_div(problem.columns.count, PairStrip::kColumns);
  const int64_t down = ceil_div(problem.rows.count, PairStrip::kRows);
  const Strips strips{static_cast<uint32_t>(across), static_cast<uint32_t>(down)};
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    launch<pair_strips_kernel<Distance<Norm>>>(
        queue, {count_of(problem.batch) * down * across, kThreads}, Distance<Norm>{norm}, strips,
        PairArgs::of(problem, plan, sink, queue.limits));
  });
}

}  // namespace hipgrad::hip::distance
