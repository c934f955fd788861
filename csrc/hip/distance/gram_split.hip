// Centres points, splits them into bfloat16 parts and finds their squared norms. A wave takes a
// point, or a block does if that leaves the card empty. It is bound by latency.
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/distance/gram.h"
#include "hip/distance/staged_points.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kWidth = kVectorWidth<float>;  // neighbouring features of a lane
constexpr int kMostLanes = 512;              // A larger block would spill on gfx906.

struct Args {
  DType dtype;
  int features, parts;
  bool vectorized;  // whether a lane's features are one aligned vector
  int lanes_log2;   // of the lanes that share a point
  int64_t count;    // the points of all entries and both sides
  Array<Points, 2> points;
  Array<SplitPoints, 2> split;
  int* any_marked;
  Divider by_points;
  Indexer<2> batch;
};

HIPGRAD_DEVICE float median(float a, float b, float c) {
  return fmax(fmin(a, b), fmin(fmax(a, b), c));
}

// Subtracts the centre. Any centre gives right results, and a median of medians of nine points is
// also near the data, despite an outlier.
template <int kCount, class T>
HIPGRAD_DEVICE Array<float, kCount> centred(const T* values, const T* sample, int64_t spacing) {
  Vector<T, kCount> nine[9];
#pragma unroll
  for (int n = 0; n < 9; ++n, sample += spacing) nine[n] = Vector<T, kCount>::load(sample);
  auto result = Vector<T, kCount>::load(values).values();
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    const auto of_three = [&](int n) { return median(nine[n][e], nine[n + 3][e], nine[n + 6][e]); };
    const float centre = median(of_three(0), of_three(1), of_three(2));
    result[e] -= is_finite(centre) ? centre : 0;
  }
  return result;
}

HIPGRAD_KERNEL(kMostLanes, 1) gram_split_kernel(Slice<kMostLanes> slice, Args args) {
  const Block block = slice.wait_for_previous_kernel();
  const int lanes = 1 << args.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int64_t index = block.thread() >> args.lanes_log2;
  if (index >= args.count) return;
  if (index == 0 && lane == 0) *args.any_marked = 0;
  const Divider::Result position = args.by_points(index);
  const auto base = args.batch(position.quotient);
  const int side = position.remainder < args.points[1].count ? 1 : 0;
  const int64_t point = position.remainder - (side == 0 ? args.points[1].count : 0);
  const Points &own = args.points[side], &sampled = args.points[1];
  const SplitPoints& split = args.split[side];
  auto* parts = const_cast<BFloat16*>(split.at(position.quotient, point));
  const int64_t own_offset = (side == 0 ? base[0] : base[1]) + point * own.row_stride;
  const int64_t spacing = (sampled.count - 1) / 8 * sampled.row_stride;

  double norm = 0;
  with_stored<float>(args.dtype, [&]<class T>(Tag<T>) {
    const T* samples = static_cast<const T*>(sampled.data) + base[1];
    const T* values = static_cast<const T*>(own.data) + own_offset;
#pragma unroll 1
    for (int first = lane * kWidth; first < split.padded; first += kWidth * lanes) {
      Array<float, kWidth> rest{};
      if (!args.vectorized) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          const int feature = first + e < args.features ? first + e : 0;
          const float value = centred<1>(values + feature * own.feature_stride,
                                         samples + feature * sampled.feature_stride, spacing)[0];
          if (first + e < args.features) rest[e] = value;
        }
      } else if (first < args.features) {
        rest = centred<kWidth>(values + first, samples + first, spacing);
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        norm += rest[e] * rest[e];
        // Such a point's norm sends all its pairs to differences, and here it must spoil no others.
        if (!is_finite(rest[e] * rest[e])) rest[e] = 0;
      }
#pragma unroll 1
      for (int part = 0; part < args.parts; ++part) {
        const auto rounded = Vector<BFloat16, kWidth>::of(rest);
        rounded.store(parts + SplitPoints::offset_of(first, args.parts) + part * Gram::kDepth);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) rest[e] -= rounded[e];
      }
    }
  });
  norm = reduce_lanes(norm, kWave, Plus{});
  if (lanes > kWave) {
    auto& of_waves = shared<Array<double, kMostLanes / kWave>>();
    if (lane_id() == 0) of_waves[lane / kWave] = norm;
    __syncthreads();
    norm = reduce_lanes(of_waves[lane & (lanes / kWave - 1)], lanes / kWave, Plus{});
  }
  if (lane == 0) split.norms[position.quotient * split.count + point] = static_cast<float>(norm);
}

}  // namespace

std::array<SplitPoints, 2> split_points(const std::array<Points, 2>& points, bool same,
                                        const Dims<2>& batch, int64_t features, DType dtype,
                                        const Cells& cells, void* workspace, const Queue& queue) {
  const int64_t entries = count_of(batch);
  const SplitPoints second(workspace, entries, points[1].count, features, dtype);
  void* rest =
      static_cast<char*>(workspace) + Gram::split_bytes(entries * points[1].count, features, dtype);
  const SplitPoints first =
      same ? second : SplitPoints(rest, entries, points[0].count, features, dtype);
  const int64_t each = points[1].count + (same ? 0 : points[0].count);
  const int64_t spare = int64_t{2} * kMostLanes * queue.limits.compute_units / (entries * each);
  const int lanes = std::max(power_of_two_for(std::min(features / kWidth, spare), kMostLanes),
                             queue.limits.wave_size);
  const int threads = lanes > queue.limits.wave_size ? lanes : kThreads;
  const Args args{dtype,
                  static_cast<int>(features),
                  Gram::parts(dtype),
                  is_vectorized(points[0], features, dtype, 0, batch) &&
                      is_vectorized(points[1], features, dtype, 1, batch),
                  log2_of(lanes),
                  entries * each,
                  {points[0], points[1]},
                  {first, second},
                  cells.any,
                  Divider(each, entries * each, queue.limits),
                  Indexer<2>(batch, queue.limits)};
  launch<gram_split_kernel>(queue, {ceil_div(args.count * lanes, threads), threads}, args);
  return {first, second};
}

}  // namespace hipgrad::hip::distance
