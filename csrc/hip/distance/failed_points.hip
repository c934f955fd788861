// Computes the Euclidean gradient of single points again, from differences. These are the points
// that failed the check of gram_points.hip, in the tiles where most points passed. That happens by
// chance if the points spread in only a few directions.
//
// A block takes a group of a tile's failed points, and a slab of the tile's features. In each step,
// a thread finds the group's weights for one other point. Teams of 32 lanes then share out those
// points. The kernel is bound by the latency of the L2 cache, or by the FMA units if it has many
// blocks.
#include "hip/common/reduce.h"
#include "hip/distance/close_pairs.h"
#include "hip/distance/marks.h"
#include "hip/distance/point_slab.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kGroup = FailedPoints::kGroup, kRedoLanes = kMinWave, kRedoFeatures = 4;
constexpr int kRedoThreads = 512, kRedoTeams = kRedoThreads / kRedoLanes, kRedoBlocks = 1;
constexpr int kSlabFeatures = kRedoLanes * kRedoFeatures;

struct RedoBuffer {
  Vector<float, kGroup> weights[kRedoThreads];
  float sums[kRedoTeams][kGroup][kSlabFeatures];
  int rows[kGroup];  // within the tile, or -1 where the group has no point
};

// Returns the row of a tile's failed point number `rank`, or -1.
HIPGRAD_DEVICE int failed_row(const uint32_t* strips, int rank) {
#pragma unroll 1
  for (int strip = 0; strip < GramTiling::kStrips; ++strip) {
#pragma unroll 1
    for (uint32_t bits = strips[strip]; bits != 0; bits &= bits - 1) {
      if (rank-- == 0) return strip * GramTiling::kStrip + first_bit(bits);
    }
  }
  return -1;
}

// Leaves each team's sums in the buffer.
template <class T, bool kVectorized>
HIPGRAD_DEVICE void sum_differences(const PointArgs& points, const GramTiling::Share& share,
                                    int first_feature, RedoBuffer& buffer) {
  using Share = Slab<T, kVectorized, kRedoLanes, kRedoFeatures>;
  constexpr int kStep = GramTiling::step(sizeof(float)), kBatch = kVectorized ? 32 / sizeof(T) : 1;
  const int team = threadIdx.x / kRedoLanes, lane = threadIdx.x % kRedoLanes;
  const Share slab{first_feature + lane * kRedoFeatures, static_cast<int>(points.features)};
  const auto offsets = points.kept(share.entry);
  const auto own_of = [&](int n) { return share.first_own + std::max(buffer.rows[n], 0); };
  Array<Array<float, kRedoFeatures>, kGroup> own, totals{}, recent{};
#pragma unroll
  for (int n = 0; n < kGroup; ++n) {
    own[n] =
        slab.load(points.own, offsets[PointProblem::kOwn] + own_of(n) * points.own.row_stride)[0]
            .values();
  }
  const int end = std::min<int64_t>(share.end * kStep, points.other.count);
  Array<PairInputs<float>, kGroup> pairs;
  const auto fetch = [&](int other) {
    const PointArgs& args = args_in_loop(points);
#pragma unroll
    for (int n = 0; n < kGroup; ++n) {
      const bool exists = other < end && (args.side != Side::kBoth || other != own_of(n));
      pairs[n] = exists ? args.pair<float, false>(offsets, own_of(n), other) : PairInputs<float>{};
    }
  };
  fetch(share.begin * kStep + threadIdx.x);
#pragma unroll 1
  for (int first = share.begin * kStep; first < end; first += kRedoThreads) {
    const PointArgs& args = args_in_loop(points);
    Array<float, kGroup> weights;
#pragma unroll
    for (int n = 0; n < kGroup; ++n)
      weights[n] = pairs[n].distance == 0 ? 0 : scaled_quotient(pairs[n].grad, pairs[n].distance);
    fetch(first + kRedoThreads + threadIdx.x);
    block_sync();
    buffer.weights[threadIdx.x] = Vector<float, kGroup>::of(weights);
    block_sync();
    const int count = count_below(first, end, kRedoThreads);
#pragma unroll 1
    for (int at = team * kBatch; at < count; at += kRedoTeams * kBatch) {
      Array<typename Share::Loaded, kBatch> others;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        others[b] =
            slab.load(args.other, offsets[PointProblem::kOther] +
                                      std::min(first + at + b, end - 1) * args.other.row_stride);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const auto weight = buffer.weights[at + b];
#pragma unroll
        for (int term = 0; term < kGroup * kRedoFeatures; ++term) {
          const int n = term / kRedoFeatures, f = term % kRedoFeatures;
          recent[n][f] = fma(weight[n], own[n][f] - others[b][0][f], recent[n][f]);
        }
      }
    }
#pragma unroll
    for (int term = 0; term < kGroup * kRedoFeatures; ++term)
      fold(totals[term / kRedoFeatures][term % kRedoFeatures],
           recent[term / kRedoFeatures][term % kRedoFeatures]);
  }
#pragma unroll
  for (int term = 0; term < kGroup * kRedoFeatures; ++term) {
    const int n = term / kRedoFeatures, f = term % kRedoFeatures;
    buffer.sums[team][n][lane * kRedoFeatures + f] = totals[n][f] + recent[n][f];
  }
}

template <class T>
HIPGRAD_KERNEL(kRedoThreads, kRedoBlocks)
failed_points_kernel(Slice<kRedoThreads> slice, MarkedItems items, bool vectorized, GramTiling gram,
                     PointArgs points) {
  const Block block = slice.wait_for_previous_kernel();
  auto& buffer = shared<RedoBuffer>();
  items.for_each<kRedoThreads>(block, [&](int64_t item) {
    const GramTiling& tiling = args_in_loop(gram);
    const int64_t mark = item >> items.per_mark_log2;
    const int64_t tiles = tiling.marks.count / GramTiling::kStrips,
                  first_strip = mark % tiles * GramTiling::kStrips;
    const GramTiling::Share share = tiling.share(mark % tiles);
    const int first_feature =
        share.first_feature +
        static_cast<int>(item - (mark << items.per_mark_log2)) * kSlabFeatures;
    if (first_feature >= points.features) return;
    if (const int n = threadIdx.x; n < kGroup)
      buffer.rows[n] =
          failed_row(tiling.failed.bits + first_strip, static_cast<int>(mark / tiles) * kGroup + n);
    block_sync();
    vectorized ? sum_differences<T, true>(args_in_loop(points), share, first_feature, buffer)
               : sum_differences<T, false>(args_in_loop(points), share, first_feature, buffer);
    block_sync();

    const PointArgs& args = args_in_loop(points);
    const Sink& sink = args_in_loop(gram).sinks[share.is_split];
    const int f = threadIdx.x % kSlabFeatures;
#pragma unroll 1
    for (int n = threadIdx.x / kSlabFeatures; n < kGroup; n += kRedoThreads / kSlabFeatures) {
      const int row = buffer.rows[n];
      if (row < 0 || first_feature + f >= args.features) break;
      float sum = 0;
#pragma unroll
      for (int team = 0; team < kRedoTeams; ++team) sum += buffer.sums[team][n][f];
      if (!is_finite(sum)) gram.marks.data[first_strip + row / GramTiling::kStrip] = 1;
      store_as(sink.data, sink.dtype,
               share.sink_offset +
                   (share.entry * args.own.count + share.first_own + row) * args.features +
                   first_feature + f,
               sum * (1 / kGramWeightScale));
    }
  });
}

}  // namespace

void launch_failed_points(const PointProblem& problem, const GramTiling& tiling,
                          const Queue& queue) {
  const MarkedItems items(tiling.failed.groups, tiling.features / kSlabFeatures, kRedoBlocks,
                          queue.limits);
  with_element(problem.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) < 8) {
      launch<failed_points_kernel<T>>(queue, {items.blocks, kRedoThreads}, items,
                                      has_vectorized_slabs(problem), tiling,
                                      PointArgs::of(problem, {}, queue.limits));
    }
  });
}

}  // namespace hipgrad::hip::distance
