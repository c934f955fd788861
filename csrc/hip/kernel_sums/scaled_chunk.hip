// The kernels for chunks of the distance matrix when each feature has its own lengthscale, and the
// points do not fit in registers. Coordinates are subtracted first and scaled afterwards, so points
// far from the origin lose no precision.
//
// For the squared radii, a block takes a square tile of pairs, and a thread takes 4 x 4 of those
// pairs. For the gradient of the lengthscales, a thread takes one feature of a few rows, and loops
// over the columns. Both kernels are bound by instruction throughput: the first takes three
// instructions for each pair and feature, and the second takes four.
#include "hip/common/indexer.h"
#include "hip/kernel_sums/evaluate.h"

namespace hipgrad::hip::kernel_sums {
namespace {

constexpr int kBlock = 256;
constexpr int kSide = 64, kEach = 4, kAcross = kSide / kEach, kDepth = 16;
constexpr int kStagedColumns = 32;
static_assert(kAcross * kAcross == kBlock);
static_assert(kStretchRows / kStretchThreadRows * kStretchFeatures == kBlock);

// A line of a tile in shared memory, padded against bank conflicts.
template <class Real>
struct alignas(kVectorBytes) Line {
  Real item[kSide + 4];
};

template <class Real>
HIPGRAD_KERNEL(kBlock, 2)
scaled_squares_kernel(Slice<kBlock> slice, ScaledProblem problem, uint32_t down, uint32_t across) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const int64_t first_column = int64_t{digits.take(across)} * kSide;
  const int64_t first_row = int64_t{digits.take(down)} * kSide, entry = digits.rest;
  struct Stage {
    Line<Real> rows[kDepth], columns[kDepth];
    Real scales[kDepth];
  };
  auto& stage = shared<Stage>();
  const int thread = threadIdx.x, row = thread / kAcross * kEach, column = thread % kAcross;

  Array<Array<Real, kEach>, kEach> totals{}, recent{};
#pragma unroll 1
  for (int first = 0; first < problem.features; first += kDepth) {
    const int slot = thread % kDepth, feature = std::min(first + slot, problem.features - 1);
    const auto load = [&](const Side& side, int64_t point) {
      const Real x = read<Real>(side.points, entry, std::min(point, side.count - 1), feature);
      return first + slot < problem.features ? x : 0;
    };
    block_sync();
#pragma unroll
    for (int pass = 0; pass < kSide * kDepth / kBlock; ++pass) {
      const int point = pass * kBlock / kDepth + thread / kDepth;
      stage.rows[slot].item[point] = load(problem.rows, first_row + point);
      stage.columns[slot].item[point] = load(problem.columns, first_column + point);
    }
    if (thread < kDepth) stage.scales[slot] = read<Real>(problem.scales, entry, 0, feature);
    block_sync();
#pragma unroll kWideUnroll
    for (int f = 0; f < kDepth; ++f) {
      const auto own = Vector<Real, kEach>::load(stage.rows[f].item + row);
#pragma unroll
      for (int pair = 0; pair < kEach * kEach; ++pair) {
        const int r = pair % kEach, c = pair / kEach;
        const Real delta = (own[r] - stage.columns[f].item[column + c * kAcross]) * stage.scales[f];
        recent[r][c] = fma(delta, delta, recent[r][c]);
      }
    }
#pragma unroll
    for (int pair = 0; pair < kEach * kEach; ++pair)
      fold(totals[pair / kEach][pair % kEach], recent[pair / kEach][pair % kEach]);
  }

  auto* const chunk = static_cast<Real*>(problem.chunk);
#pragma unroll
  for (int pair = 0; pair < kEach * kEach; ++pair) {
    const int r = pair / kEach, c = pair % kEach;
    const int64_t i = first_row + row + r, j = first_column + column + c * kAcross;
    if (i < problem.rows.count && j < problem.columns.count)
      chunk[(entry * problem.rows.count + i) * problem.columns.count + j] =
          totals[r][c] + recent[r][c];
  }
}

template <class Real>
HIPGRAD_KERNEL(kBlock, 2)
stretches_kernel(Slice<kBlock> slice, ScaledProblem problem, uint32_t across, uint32_t down,
                 int64_t columns_per_split, Real* partials) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const int thread = threadIdx.x, row = thread / kStretchFeatures * kStretchThreadRows;
  const int wanted = digits.take(across) * kStretchFeatures + thread % kStretchFeatures;
  const int feature = std::min(wanted, problem.features - 1);
  const int64_t entry = digits.take(problem.entries), strip = digits.rest;
  const int64_t first_row = int64_t{digits.take(down)} * kStretchRows;
  const int64_t begin = digits.rest * columns_per_split;
  const int64_t end = std::min(begin + columns_per_split, problem.columns.count);
  const int rows = count_below(first_row, problem.rows.count, kStretchRows);
  const Real* const grads = static_cast<const Real*>(problem.chunk) +
                            (entry * problem.rows.count + first_row) * problem.columns.count;
  const Real scale = read<Real>(problem.scales, entry, 0, feature);
  Array<Real, kStretchThreadRows> own;
#pragma unroll
  for (int r = 0; r < kStretchThreadRows; ++r)
    own[r] =
        read<Real>(problem.rows.points, entry, first_row + std::min(row + r, rows - 1), feature);

  auto& staged = shared<Array<Line<Real>, kStagedColumns>>();
  Real total = 0, recent = 0;
#pragma unroll 1
  for (int64_t first = begin; first < end; first += kStagedColumns) {
    const int columns = count_below(first, end, kStagedColumns);
    block_sync();
#pragma unroll
    for (int pass = 0; pass < kStretchRows * kStagedColumns / kBlock; ++pass) {
      const int r = pass * kBlock / kStagedColumns + thread / kStagedColumns,
                c = thread % kStagedColumns;
      staged[c].item[r] =
          r < rows && c < columns ? grads[r * problem.columns.count + first + c] : 0;
    }
    block_sync();
#pragma unroll 4
    for (int c = 0; c < columns; ++c) {
      const Real other = read<Real>(problem.columns.points, entry, first + c, feature);
      const auto weights = Vector<Real, kStretchThreadRows>::load(staged[c].item + row);
      Real added = 0;
      // The weight is multiplied in first, so a pair whose weight is 0 adds 0 even if its squared
      // difference would overflow.
#pragma unroll
      for (int r = 0; r < kStretchThreadRows; ++r)
        added = fma(weights[r] * (own[r] - other) * scale, own[r] - other, added);
      recent += added;
    }
    fold(total, recent);
  }
  const int64_t partial = (strip * kStretchRows + row) / kStretchThreadRows;
  if (wanted < problem.features)
    partials[(partial * problem.entries + entry) * problem.features + feature] =
        2 * (total + recent);
}

}  // namespace

void launch_scaled_squares(const ScaledProblem& problem, const Queue& queue) {
  const int64_t down = ceil_div(problem.rows.count, kSide),
                across = ceil_div(problem.columns.count, kSide);
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<scaled_squares_kernel<Real>>(queue, {problem.entries * down * across, kBlock}, problem,
                                        static_cast<uint32_t>(down), static_cast<uint32_t>(across));
  });
}

void launch_stretches(const ScaledProblem& problem, const Plan& plan, void* partials,
                      const Queue& queue) {
  const int64_t across = ceil_div(problem.features, kStretchFeatures),
                down = ceil_div(problem.rows.count, kStretchRows);
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<stretches_kernel<Real>>(queue, {across * problem.entries * down * plan.splits, kBlock},
                                   problem, static_cast<uint32_t>(across),
                                   static_cast<uint32_t>(down), plan.others_per_split,
                                   static_cast<Real*>(partials));
  });
}

}  // namespace hipgrad::hip::kernel_sums
