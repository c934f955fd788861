// Adds up the partial sums that mutual_tiles.hip left for one panel, in a fixed order.
//
// A block takes a few points of one plane. Adjacent threads read adjacent vectors, and a few layers
// of threads divide a point's partial sums among them. Most of those are still in the L2 cache, so
// the kernel is bound by latency, which the layers help to hide.
#include "hip/common/indexer.h"
#include "hip/common/reduce.h"
#include "hip/distance/mutual_plan.h"

namespace hipgrad::hip::distance {
namespace {

constexpr int kTotalThreads = 256;
constexpr int kTotalBatch = 8;  // loads that a thread has in flight

struct MutualTotals {
  bool adds_own, adds_others;
  int begin, end, carried;  // the points, and how many of them have a carried total
  int layers_log2, features_log2;
  uint32_t blocks_per_plane;
  // The result, or the panel's carried totals.
  void* target;
  DType dtype;
  int64_t entry_stride, row_stride, features;
};

template <class Real>
HIPGRAD_KERNEL(kTotalThreads, 4)
mutual_totals_kernel(Slice<kTotalThreads> slice, MutualPanel panel, MutualTotals totals) {
  Digits digits{slice.wait_for_previous_kernel().index};
  constexpr int kWidth = kVectorWidth<Real>;
  using Sums = Vector<Real, kWidth>;
  const MutualStrips& all = panel.all;
  const int layers = 1 << totals.layers_log2, elements = kTotalThreads * kWidth / layers;
  const int layer = threadIdx.x / (elements / kWidth), element = threadIdx.x * kWidth % elements;
  const int first_point =
      totals.begin + digits.take(totals.blocks_per_plane) * (elements >> totals.features_log2);
  const int plane = static_cast<int>(digits.rest);
  const int point = first_point + (element >> totals.features_log2);
  const auto at = [&](const void* array, int row) {
    return static_cast<const Real*>(array) + (row << totals.features_log2) +
           (element & (panel.features - 1));
  };

  typename Sums::Values total{}, recent{};
  const auto add_up = [&](int begin, int end, auto address) {
#pragma unroll 1
    for (int first = begin + layer; first < end; first += kTotalBatch * layers) {
      Sums batch[kTotalBatch] = {};
#pragma unroll
      for (int b = 0; b < kTotalBatch; ++b) {
        if (first + b * layers < end) batch[b] = Sums::load(address(first + b * layers));
      }
#pragma unroll
      for (const Sums& sums : batch) recent = Plus{}(recent, sums.values());
#pragma unroll
      for (int e = 0; e < kWidth; ++e) fold(total[e], recent[e]);
    }
  };
  if (point < totals.end) {
    const int strip = all.strip_of(point);
    if (layer == 0 && point < totals.carried)
      recent = Sums::load(at(panel.carried, point)).values();
    if (totals.adds_others && point < all.others) {
      add_up(all.condensed && strip > panel.first_strip ? +strip : +panel.first_strip,
             panel.first_strip + panel.strips, [&](int each) {
               return at(panel.other_sums,
                         panel.first_unit(plane, each) * MutualStrips::kUnitPoints + point);
             });
    }
    if (totals.adds_own && strip >= panel.first_strip) {
      const int unit = panel.first_unit(plane, strip);
      add_up(unit / panel.block_units, ceil_div(unit + all.units_of(strip), panel.block_units),
             [&](int block) {
               return at(panel.own_sums, panel.slot(block, plane, strip) * MutualStrips::kPoints +
                                             point - all.begin(strip));
             });
    }
  }

  auto& staged = shared<Array<Sums, kTotalThreads>>();
  staged[threadIdx.x] = Sums::of(Plus{}(total, recent));
  block_sync();
  Digits place{static_cast<uint32_t>(panel.first_plane + plane)};
  const int64_t tile = place.take(panel.planes_per_entry);
  const int64_t feature =
      (panel.ends_planes() || !totals.adds_others ? tile << totals.features_log2 : 0) +
      (threadIdx.x & (panel.features - 1));
#pragma unroll 1
  for (int index = threadIdx.x; index < elements; index += kTotalThreads) {
    const int row = first_point + (index >> totals.features_log2);
    if (row >= totals.end || feature >= totals.features) break;
    Real sum = 0;
#pragma unroll 1
    for (int each = 0; each < layers; ++each)
      sum += reinterpret_cast<const Real*>(&staged)[each * elements + index];
    store_as(totals.target, totals.dtype,
             place.rest * totals.entry_stride + row * totals.row_stride + feature, sum);
  }
}

}  // namespace

void launch_mutual_totals(const PointProblem& side, bool is_own, const MutualPanel& panel,
                          const Queue& queue) {
  const MutualStrips& all = panel.all;
  const DType real = real_of(side.dtype);
  const int begin = all.begin(panel.first_strip), end = all.begin(panel.first_strip + panel.strips);
  MutualTotals totals{.adds_own = is_own || all.condensed,
                      .adds_others = !is_own,
                      .begin = is_own ? begin : 0,
                      .end = is_own || all.condensed ? end : all.others,
                      .features_log2 = log2_of(panel.features),
                      .target = side.result,
                      .dtype = side.result_dtype,
                      .entry_stride = side.own.count * side.features,
                      .row_stride = side.features,
                      .features = side.features};
  if (!is_own && panel.first_strip > 0) totals.carried = all.condensed ? begin : all.others;
  if (!is_own && !panel.ends_planes()) {
    totals.target = panel.carried;
    totals.dtype = real;
    totals.entry_stride = 0;
    totals.row_stride = totals.features = panel.features;
  }
  const int most_points = kTotalThreads * kVectorBytes / (panel.features * size_of(real));
  const int terms = is_own ? all.units_of(0) / panel.block_units : panel.strips;
  const int layers = power_of_two_for(terms / (2 * kTotalBatch), most_points);
  totals.layers_log2 = log2_of(layers);
  totals.blocks_per_plane = ceil_div(totals.end - totals.begin, most_points / layers);
  with_real(real, [&]<class Real>(Tag<Real>) {
    launch<mutual_totals_kernel<Real>>(
        queue, {int64_t{panel.planes} * totals.blocks_per_plane, kTotalThreads}, panel, totals);
  });
}

}  // namespace hipgrad::hip::distance
