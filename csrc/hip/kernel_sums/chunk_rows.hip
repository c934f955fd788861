// Sums the kernel function along the rows of a chunk of squared distances, for one column of values
// or for a logsumexp with a bias.
//
// A group of lanes takes a few rows and one split of the columns, so that a column's value or bias
// is loaded once for all those rows. The kernel is bound by memory bandwidth.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/kernel_sums/evaluate.h"

namespace hipgrad::hip::kernel_sums {
namespace {

template <class Real>
struct ChunkRowsArgs {
  Evaluator<Real> evaluate;
  int lanes_log2;
  int64_t groups, entries, rows, columns, columns_per_split, self_offset;
  Divider by_splits, by_strips;
  Matrix of_columns;  // the columns' values, or their bias
  const Real* chunk;
  Real *sums, *shifts;
};

template <class Real>
using Round = Array<Real, kLaneColumns>;

template <class Real>
HIPGRAD_DEVICE Real weighted_sum(const Array<Terms<Real>, kLaneColumns>& terms,
                                 const Round<Real>& values,
                                 const Array<bool, kLaneColumns>& counts) {
  Real sum = 0;
#pragma unroll
  for (int e = 0; e < kLaneColumns; ++e) {
    const Real weight = terms[e].factor * fast_exp2(terms[e].exponent * kLog2e<Real>);
    if (counts[e]) sum = fma(weight, values[e], sum);
  }
  return sum;
}

template <class Real, bool kBiased>
HIPGRAD_KERNEL(kThreads, sizeof(Real) == 4 ? 6 : 2)
chunk_rows_kernel(Slice<kThreads> slice, ChunkRowsArgs<Real> args) {
  const int64_t group = slice.wait_for_previous_kernel().thread() >> args.lanes_log2;
  const int lanes = 1 << args.lanes_log2, lane = threadIdx.x & (lanes - 1);
  // Groups past the end repeat the last group's work, since the whole wave must reach the shuffles.
  const auto [rest, split] = args.by_splits(std::min(group, args.groups - 1));
  const auto [entry, strip] = args.by_strips(rest);
  const int64_t first_row = strip * kLaneRows, begin = split * args.columns_per_split;
  const int rows = count_below(first_row, args.rows, kLaneRows);
  const int columns = count_below(begin, args.columns, static_cast<int>(args.columns_per_split));
  // Row r leaves out column `self + r` of the split.
  const int self =
      count_below(begin - kLaneRows, first_row + args.self_offset, columns + kLaneRows) - kLaneRows;
  const Real* const corner = args.chunk + (entry * args.rows + first_row) * args.columns + begin;
  const Evaluator<Real> evaluate = args.evaluate.for_entry(entry);

  Array<Real, kLaneRows> sums{}, shifts;
#pragma unroll
  for (Real& shift : shifts.item) shift = kNoShift<Real>;
#pragma unroll 1
  for (int first = lane; first < columns; first += kLaneColumns * lanes) {
    // Past the end, the last row or column is read again, so that no branch separates the loads.
    Array<Round<Real>, kLaneRows> squares;
    Round<Real> of_columns;
#pragma unroll
    for (int e = 0; e < kLaneColumns; ++e) {
      const int column = std::min(first + e * lanes, columns - 1);
      of_columns[e] =
          read<Real>(args.of_columns, entry, begin + column, 0) * (kBiased ? kLog4e<Real> : 1);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r)
        squares[r][e] = corner[std::min(r, rows - 1) * args.columns + column];
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const auto terms = evaluate(squares[r]);
      Array<bool, kLaneColumns> counts;
#pragma unroll
      for (int e = 0; e < kLaneColumns; ++e)
        counts[e] = first + e * lanes < columns && first + e * lanes != self + r;
      if constexpr (!kBiased) {
        sums[r] += weighted_sum(terms, of_columns, counts);
      } else if (evaluate.profile == kGaussianProfile || evaluate.profile == kLaplacianProfile) {
        add_biased<true>(shifts[r], sums[r], terms, of_columns, counts);
      } else {
        add_biased<false>(shifts[r], sums[r], terms, of_columns, counts);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const Real shift = kBiased ? -reduce_lanes(-shifts[r], lanes, Max{}) : 0;
    const Real sum =
        reduce_lanes(sums[r] * (kBiased ? power_of_four(shift - shifts[r]) : 1), lanes, Plus{});
    if (lane > 0 || r >= rows || group >= args.groups) continue;
    const int64_t at = (split * args.entries + entry) * args.rows + first_row + r;
    args.sums[at] = sum;
    if (kBiased) args.shifts[at] = shift;
  }
}

}  // namespace

void launch_chunk_rows(const Problem& problem, const Plan& plan, const Outputs& outputs,
                       const Queue& queue) {
  const int64_t strips = ceil_div(problem.own.count, kLaneRows);
  const int64_t groups = problem.entries * strips * plan.splits;
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    with_flag(problem.pass == Pass::kOnline, [&](auto biased) {
      launch<chunk_rows_kernel<Real, biased>>(
          queue, {ceil_div(groups * plan.lanes, kThreads), kThreads},
          ChunkRowsArgs<Real>{
              Evaluator<Real>(problem.kernel), log2_of(plan.lanes), groups, problem.entries,
              problem.own.count, problem.other.count, plan.others_per_split,
              offset_or_none(problem.self_offset), Divider(plan.splits, groups, queue.limits),
              Divider(strips, groups, queue.limits),
              biased ? problem.other.level : problem.other.values,
              static_cast<const Real*>(problem.chunk), static_cast<Real*>(outputs.sums),
              static_cast<Real*>(outputs.shifts)});
    });
  });
}

}  // namespace hipgrad::hip::kernel_sums
