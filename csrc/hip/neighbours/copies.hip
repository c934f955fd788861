// Finds the gallery's surplus copies: points that come after so many equal points that no query can
// return them. The first filter skips those, so zero padding and repeated points cause few ties.
//
// Equal points have equal PointNorms and anchors, which serve as their hashes. A hash table finds
// the first point with each hash, and the later ones are compared with it. Those that are equal are
// counted in bins of their distance in memory from the first, whose sizes grow geometrically. A
// point is surplus if the bins before its own hold enough copies. The kernels are bound by latency.
#include "hip/neighbours/search.h"
#include "hip/points/pair_sums.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kComparingLanes = 8;

struct CopiesArgs {
  EqualPoints copies;
  int64_t all;  // the points of all distinct batch entries
  Divider by_points;
  PointNorm<float>* norms;
  Anchors anchors;

  // The first of the slots of a point's batch entry.
  HIPGRAD_DEVICE EqualPoints::Slot* table_of(Divider::Result place) const {
    return copies.table + EqualPoints::kSlotsPerPoint * place.quotient * by_points.divisor();
  }
};

// An index is stored as a code, which is larger for a lower index, and 0 for none. The code of a
// code is the index again.
constexpr int code_of(int index) { return INT32_MAX - index; }

HIPGRAD_DEVICE int bin_of(int apart) {
  int bin = 0;
#pragma unroll
  for (int next = 1; next < EqualPoints::kBins; ++next) bin += apart >> 2 * next != 0 ? 1 : 0;
  return bin;
}

HIPGRAD_KERNEL(kBlock, 4) copies_clear_kernel(Slice<kBlock> slice, CopiesArgs args) {
  const int64_t item = slice.wait_for_previous_kernel().thread();
  if (item < EqualPoints::kSlotsPerPoint * args.all) args.copies.table[item] = {};
}

// Open addressing with linear probing. The slot that a hash gets depends on the order of the
// threads, but what the slot ends up holding does not.
HIPGRAD_KERNEL(kBlock, 4) copies_insert_kernel(Slice<kBlock> slice, CopiesArgs args) {
  const int64_t item = slice.wait_for_previous_kernel().thread();
  if (item >= args.all) return;
  const Divider::Result place = args.by_points(item);
  uint64_t hash = args.anchors.count(place.quotient) > 1 ? args.anchors.members[1][item].anchor : 0;
  const auto words = bit_cast<Array<uint32_t, 4>>(args.norms[item]);
#pragma unroll
  for (const uint32_t word : words.item) hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
  const auto slots = static_cast<uint32_t>(EqualPoints::kSlotsPerPoint * args.by_points.divisor());
  const int tag = static_cast<int>(hash >> 8) | 1;
  EqualPoints::Slot* const table = args.table_of(place);
  auto slot = static_cast<uint32_t>((hash >> 32) * slots >> 32);
#pragma unroll 1
  for (;; slot = slot + 1 == slots ? 0 : slot + 1) {
    const int held = atomicCAS(&table[slot].tag, 0, tag);
    if (held == 0 || held == tag) break;
  }
  atomicMax(&table[slot].first, code_of(static_cast<int>(place.remainder)));
  args.copies.apart[item] = static_cast<int>(slot);
  args.copies.counts[item] = {};
}

HIPGRAD_KERNEL(kBlock, 4)
copies_compare_kernel(Slice<kBlock> slice, CopiesArgs args, Search search) {
  const int64_t team = slice.wait_for_previous_kernel().thread() / kComparingLanes;
  const int64_t item = std::min(team, args.all - 1);
  const Divider::Result place = args.by_points(item);
  const bool leads = team < args.all && threadIdx.x % kComparingLanes == 0;
  int apart = 0;
  if (leads) {
    const int code = args.table_of(place)[args.copies.apart[item]].first;
    apart = static_cast<int>(place.remainder) - code_of(code);
  }
  apart = reduce_lanes<kComparingLanes>(apart, Plus{});
  const Points& gallery = search.gallery;
  const int64_t offset =
      search.batch(place.quotient)[Problem::kGallery] + place.remainder * gallery.row_stride;
  const float differing = sums_of_pair<float, 1>(
      {search.dtype, gallery.data, gallery.data, offset, offset - apart * gallery.row_stride,
       gallery.feature_stride, gallery.feature_stride, search.features, search.vectorized},
      apart > 0, kComparingLanes,
      [](auto& sums, float a, float b) { sums[0] += a == b ? 0 : 1; })[0];
  if (!leads) return;
  args.copies.apart[item] = differing == 0 ? apart : -1;
  if (differing == 0 && apart > 0) atomicAdd(&args.copies.counts[item - apart][bin_of(apart)], 1);
}

HIPGRAD_KERNEL(kBlock, 4) copies_mark_kernel(Slice<kBlock> slice, CopiesArgs args, int wanted) {
  const int64_t item = slice.wait_for_previous_kernel().thread();
  const int apart = item < args.all ? args.copies.apart[item] : 0;
  if (apart <= 0) return;
  int earlier = 1;
#pragma unroll 1
  for (int bin = bin_of(apart) - 1; bin >= 0; --bin)
    earlier += args.copies.counts[item - apart][bin];
  if (earlier >= wanted) args.norms[item].low = -args.norms[item].low;
}

}  // namespace

void launch_find_copies(const Problem& problem, const Chunk& chunk, const PartsLayout& layout,
                        void* workspace, const Queue& queue) {
  const int64_t all = layout.entries[1] * problem.gallery.count;
  const CopiesArgs args{
      chunk.copies, all, Divider(problem.gallery.count, all, queue.limits),
      reinterpret_cast<PointNorm<float>*>(static_cast<char*>(workspace) + layout.norms_at[1]),
      chunk.anchors};
  const auto grid = [&](int each) { return Grid{ceil_div(all * each, kBlock), kBlock}; };
  launch<copies_clear_kernel>(queue, grid(EqualPoints::kSlotsPerPoint), args);
  launch<copies_insert_kernel>(queue, grid(1), args);
  launch<copies_compare_kernel>(queue, grid(kComparingLanes), args, Search(problem, queue.limits));
  launch<copies_mark_kernel>(queue, grid(1), args, problem.wanted());
}

}  // namespace hipgrad::hip::neighbours
