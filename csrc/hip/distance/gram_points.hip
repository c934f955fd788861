// The Euclidean gradient as rowsum(W) * a - W b, with W = grad / distance, on matrix cores.
//
// A block owns a tile of points and features, and walks over one split of the other points. Three
// steps are under way at once: one is multiplied, the next has its piece of W formed in shared
// memory, and the third's pairs are on their way to registers. A cell of W with a close pair is
// left out and marked, and point_tiles.hip then sums the marked cells from differences. It is bound
// by the instructions that form W, and without WGMMA by the matrix cores too.
#include "hip/common/constants.h"
#include "hip/distance/gram_accumulators.h"
#include "hip/distance/gram_weights.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kSide = Gram::kPointSide, kCell = Gram::kPointCell;
constexpr int kCells = kSide / kCell, kEveryCell = (1 << kCells) - 1;
constexpr int kBlock = GramWeights<float, 3>::kThreads;
constexpr int kBufferRows = 64, kBufferPitch = kSide + 8;
// After a step with a close pair in every cell, this many more are marked without being read.
constexpr int kBlindSteps = 7;

struct Tiling {
  uint32_t across, down, splits;
  int steps, steps_per_split;
  int stages;  // With two stages, W is formed during the products.
  SplitPoints own, other;
  Cells cells;
};

// This is at the start of shared memory. The stages follow it, aligned for WGMMA, and at the end
// the epilogue buffer takes their place.
struct alignas(1024) Notes {
  float least_distance[kSide], row_sums[kSide];
  // Each word has a bit for each cell with a close pair. Three consecutive steps use different
  // words.
  int marked[3];
};

template <class T, int kParts>
HIPGRAD_KERNEL(kBlock, 1)
gram_points_kernel(Slice<kBlock> slice, Tiling tiling, PointArgs args) {
  const Block block = slice.wait_and_group_by_chiplet();
  require_matrix_cores();
  using Weights = GramWeights<T, kParts>;
  using Product = typename GramAccumulators<Weights, kParts>::Product;
  Notes& notes = *reinterpret_cast<Notes*>(dynamic_shared());
  char* const room = dynamic_shared() + sizeof(Notes);
  const int thread = threadIdx.x;
  Digits digits{block.index};
  const int first_feature = digits.take(tiling.across) * kSide;
  const int first_own = digits.take(tiling.down) * kSide;
  const uint32_t split = digits.take(tiling.splits), entry = digits.rest;
  const int rows = count_below(first_own, args.own.count, kSide);

  // A norm out of range gives NaN, with which every pair counts as close.
  if (thread < kSide) {
    const float norm = tiling.own.norm(entry, first_own + thread);
    notes.least_distance[thread] =
        norm < Gram::kMostSquare ? sqrt(norm * Gram::kLeastPointShare + Gram::kLeastSquare) : NAN;
  }
  if (thread < 3) notes.marked[thread] = 0;

  const int past_end = kEveryCell & -(1 << ceil_div(rows, kCell));
  const auto mark = [&](int step, int count, int cells) {
    const int cell = thread_in_loop() % kCells, ahead = thread_in_loop() / kCells;
    if (ahead >= count || first_feature != 0 || cell * kCell >= rows) return;
    const Cells& marks = args_in_loop(tiling).cells;
    marks(entry, first_own / kCell + cell, step + ahead) = cells >> cell & 1;
    if (cells != past_end) *marks.any = 1;
  };
  const BFloat16* const others = tiling.other.at(entry, 0) + first_feature * kParts;
  constexpr int kLoading = OtherPoints<kParts>::kExtent;  // the threads that load the other points
  const bool loads = wave_id() * kWave < kLoading;
  const auto window_of = [&](int first) {
    const SplitPoints& other = args_in_loop(tiling).other;
    return Window<BFloat16>{others + int64_t{first} * other.stride, other.stride,
                            std::min(static_cast<int>(other.count) - first, +kCell),
                            std::min(other.stride - first_feature * kParts, +kLoading),
                            OtherPoints<kParts>::kKMajor};
  };
  GramAccumulators<Weights, kParts> accumulators;
  constexpr int kNone = -1;
  int formed = kNone, fetched = kNone, next = split * tiling.steps_per_split;
  const int end = next + count_below(next, tiling.steps, tiling.steps_per_split);
  Weights weights(args, entry, first_own);
  int turn = 0, slot = 0;
#pragma unroll 1
  while (next < end || fetched != kNone || formed != kNone) {
    await_copies();
    accumulators.product.publish();
    __syncthreads();
    const int marked = formed == kNone ? kEveryCell : uniform(notes.marked[turn]) | past_end;
    if (thread == 0) notes.marked[turn == 0 ? 2 : turn - 1] = 0;
    turn = turn == 2 ? 0 : turn + 1;
    if (formed != kNone) {
      if (marked == kEveryCell) {
        fetched = kNone;
        next = std::min(formed + 1 + kBlindSteps, end);
      }
      mark(formed, marked == kEveryCell ? next - formed : 1, marked);
    }

    const GramStage<kParts> full{room + slot * GramStage<kParts>::kBytes};
    slot ^= tiling.stages - 1;
    const GramStage<kParts> empty{room + slot * GramStage<kParts>::kBytes};
    const bool by_rows = weights.own_is_row(formed * kCell);
    TileLoader<OtherPoints<kParts>, kLoading> loader;
    loader.issue({empty.others()}, window_of(fetched * kCell), loads && fetched != kNone);
    if (marked != kEveryCell) accumulators.start(full, by_rows, marked, tiling.stages == 2);
    const Weights arrived = weights;
    // publish() waits for loads, so with WGMMA they start a whole step before it.
    if (Product::kWgmma && next < end) weights.fetch(args_in_loop(args), next * kCell);
    if (!kCopiesAsync && tiling.stages == 1) __syncthreads();
    loader.commit();
    if (fetched != kNone) {
      const int close = arrived.form(fetched * kCell, empty.weights(), notes.least_distance);
      if (close != 0) atomicOr(&notes.marked[turn], close);
    }
    if (!Product::kWgmma && next < end) weights.fetch(args_in_loop(args), next * kCell);
    // If this wait were conditional, the compiler would wait after each WGMMA instruction.
    if (Product::kWgmma || marked != kEveryCell)
      accumulators.finish(full, by_rows, marked, tiling.stages == 2);
    formed = fetched;
    fetched = next < end ? next++ : kNone;
  }

#pragma unroll
  for (int i = 0; i < Product::kDown; ++i) {
#pragma unroll
    for (int e = 0; e < kTileSide * kTileSide / kWave; ++e) {
      if (accumulators.sums_rows(i) && GramUnit::column(e) == 0)
        notes.row_sums[Product::first_row(i) + GramUnit::row(e)] = accumulators.row_sums[e];
    }
  }
  auto* buffer = reinterpret_cast<float*>(room);
#pragma unroll 1
  for (int first = 0; first < rows; first += kBufferRows) {
    constexpr int kWidth = kVectorWidth<float>, kAcross = kSide / kWidth;
    constexpr int kRowStride = kBlock / kAcross, kCount = kBufferRows / kRowStride;
    const int row = thread_in_loop() / kAcross, column = thread_in_loop() % kAcross * kWidth;
    const int feature = first_feature + column;
    const int count = feature < args.features ? rows - first - row : 0;
    const int64_t point = first_own + first + row;
    // A coordinate that does not exist reads the first one again, so that no branch separates the
    // loads.
    const BFloat16* parts =
        tiling.own.at(entry, 0) +
        (count > 0 ? point * tiling.own.stride + SplitPoints::offset_of(feature, kParts) : 0);
    Array<float, kWidth> own[kCount] = {};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int at = n * kRowStride < count ? n * kRowStride * tiling.own.stride : 0;
#pragma unroll
      for (int p = kParts - 1; p >= 0; --p) {
        const auto part = Vector<BFloat16, kWidth>::load(parts + at + p * Gram::kDepth);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) own[n][e] += part[e];
      }
    }
    __syncthreads();
    accumulators.product.template spill<kBufferRows, kBufferPitch>(buffer, first);
    __syncthreads();
    float* target = static_cast<float*>(args.sink.data) + split * args.sink.split_stride +
                    (entry * args.own.count + point) * args.features + feature;
#pragma unroll
    for (int n = 0; n < kCount && n * kRowStride < count;
         ++n, target += kRowStride * args.features) {
      const int r = row + n * kRowStride;
      auto values = Vector<float, kWidth>::load(buffer + r * kBufferPitch + column);
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        values.word[e] =
            fma(notes.row_sums[first + r], own[n][e], -values[e]) * (1 / Gram::kWeightScale);
      if (args.features % kWidth == 0) {
        values.store(target);
        continue;
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (feature + e < args.features) target[e] = values[e];
      }
    }
  }
}

}  // namespace

void launch_gram_points(const PointProblem& problem, const PointPlan& plan, const Sink& sink,
                        const Cells& cells, void* workspace, const Queue& queue) {
  const Dims<2> batch = strides_of<2>(problem.kept, {PointProblem::kOwn, PointProblem::kOther});
  const auto [own, other] =
      split_points({problem.own, problem.other}, problem.side == Side::kBoth, batch,
                   problem.features, problem.dtype, cells, workspace, queue);
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) <= 4) {
      constexpr int kParts = Gram::parts(sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat16);
      constexpr int kNotesBytes = sizeof(Notes), kStageBytes = GramStage<kParts>::kBytes;
      constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(float);
      const Tiling tiling{static_cast<uint32_t>(ceil_div(problem.features, kSide)),
                          static_cast<uint32_t>(ceil_div(own.count, kSide)),
                          static_cast<uint32_t>(plan.gram_splits),
                          static_cast<int>(ceil_div(other.count, kCell)),
                          static_cast<int>(plan.gram_steps_per_split),
                          pipeline_stages(2, kNotesBytes + kStageBytes, 1, queue.limits),
                          own,
                          other,
                          cells};
      const Grid grid{count_of(batch) * plan.gram_splits * tiling.down * tiling.across, kBlock,
                      kNotesBytes + std::max(tiling.stages * kStageBytes, kBufferBytes)};
      launch<gram_points_kernel<T, kParts>>(queue, grid, tiling,
                                            PointArgs::of(problem, sink, queue.limits));
    }
  });
}

}  // namespace hipgrad::hip::distance
