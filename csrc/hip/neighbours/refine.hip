// The refinement, which turns a filter's summaries into the exact neighbours.
//
// A block takes one query. It first computes the exact distances of the spans with the k least
// bounds, which gives an upper limit on the k-th distance. It then computes the distances in every
// span and every whole group whose bound is not above that limit. A few lanes cooperate on each
// distance. The kernel is bound by the latency of the L2 cache.
//
// For k=1, the span with the least bound nearly always proves to hold the nearest point. A fast
// path checks this with only a few lanes for each query.
#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {
namespace {

using Neighbour = Key<uint32_t>;
constexpr int kBlock = kMostSelectThreads;

struct Refinement {
  Chunk chunk;
  SummaryLayout layout;
  int lanes_log2;
  uint32_t member_mask;
  // Bounds are multiplied by this factor, which is below 1, to allow for the rounding errors of the
  // filter's sum and of the refinement's sum.
  float slack;

  Refinement(const Problem& problem, const Chunk& tiles, SummaryLayout summaries)
      : chunk(tiles),
        layout(summaries),
        lanes_log2(log2_of(refining_lanes(problem))),
        member_mask(chunk.member_mask()),
        slack(std::max(1 - static_cast<float>(problem.features + 8) * 0x1p-23F, 0x1p-20F)) {}

  // Returns the least key value that a point covered by this bound can have. If the bound covers no
  // point, the result is the value of Neighbour::none().
  HIPGRAD_DEVICE uint32_t least_value(uint32_t bound) const {
    bound &= ~member_mask;
    return bound > kInfinityBits ? UINT32_MAX : bit_cast<uint32_t>(bit_cast<float>(bound) * slack);
  }
  HIPGRAD_DEVICE bool may_beat(uint32_t bound, Neighbour limit) const {
    const uint32_t value = least_value(bound);
    return value <= limit.value && value != UINT32_MAX;
  }
  HIPGRAD_DEVICE int64_t point_at(int position, int member) const {
    return layout.group_at(position) + int64_t{member} * chunk.groups;
  }
};

// Computes a gallery point's key from coordinate differences. All lanes of the wave must call this
// function, and each of the `lanes` lanes that cooperate on a point receives the key.
HIPGRAD_DEVICE Neighbour exact_key(const Search& search, const Query& query, int64_t point,
                                   int lanes) {
  const bool taken = query.takes(point);
  const int lane = threadIdx.x & (lanes - 1);
  float sum = 0;
  with_stored<float>(search.dtype, [&]<class T>(Tag<T>) {
    if (!taken) return;
    constexpr int kWidth = kVectorWidth<T>;
    const T* a = static_cast<const T*>(search.queries.data) + query.offset;
    const T* b = static_cast<const T*>(search.gallery.data) + query.gallery_offset +
                 point * search.gallery.row_stride;
    // The vectorized loop and the scalar loop add the same terms in the same order, so the result
    // does not depend on the layout.
    const int whole = search.vectorized ? search.features / kWidth * kWidth : 0;
    int first = lane * kWidth;
#pragma unroll 4
    for (; first < whole; first += lanes * kWidth) {
      const auto left = Vector<T, kWidth>::load(a + first),
                 right = Vector<T, kWidth>::load(b + first);
      float part = 0;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) part = fma(left[e] - right[e], left[e] - right[e], part);
      sum += part;
    }
#pragma unroll 1
    for (; first < search.features; first += lanes * kWidth) {
      float part = 0;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const int f = std::min(first + e, search.features - 1);
        const float delta = widen(a[f * search.queries.feature_stride]) -
                            widen(b[f * search.gallery.feature_stride]);
        if (f == first + e) part = fma(delta, delta, part);
      }
      sum += part;
    }
  });
  sum = reduce_lanes(sum, lanes, Plus{});
  if (!taken || sum != sum) return Neighbour::none();
  const auto index = static_cast<int>(point);
  return {static_cast<uint32_t>(index), is_finite(sum)
                                            ? bit_cast<uint32_t>(sum)
                                            : overflowed_value<uint32_t>(search, query, index)};
}

HIPGRAD_DEVICE void append(QueryList list, int query) {
  list.queries[atomicAdd(list.count, 1)] = query;
}

HIPGRAD_KERNEL(kBlock, 4)
refine_nearest_kernel(Slice<kBlock> slice, int team_log2, Refinement work, Search search) {
  const int64_t thread = slice.wait_for_previous_kernel().thread();
  const int team = 1 << team_log2, lane = threadIdx.x & (team - 1);
  const bool exists = thread >> team_log2 < work.chunk.queries;
  const int local = exists ? static_cast<int>(thread >> team_log2) : 0;
  const Query query(search, work.chunk.first_query + local);
  const Summary* summaries = work.chunk.summaries + int64_t{local} * work.chunk.groups;

  TwoLeast<uint32_t> bounds;
  Neighbour least = Neighbour::none();
#pragma unroll 4
  for (int position = lane; position < work.chunk.groups; position += team) {
    const Summary summary = summaries[position];
    bounds.add(summary.first);
    bounds.second = std::min(bounds.second, summary.second);
    least = Least{}(least, {static_cast<uint32_t>(position), summary.first});
  }
  const Neighbour mine = least;
  least = reduce_lanes(least, team, Least{});
  const uint32_t others = reduce_lanes(
      least < mine ? std::min(bounds.first, bounds.second) : bounds.second, team, Least{});

  const int member =
      (least.value & work.member_mask) + (lane >> work.lanes_log2) % work.layout.span;
  const Neighbour nearest =
      reduce_lanes(exact_key(search, query, work.point_at(static_cast<int>(least.index), member),
                             1 << work.lanes_log2),
                   team, Least{});
  if (!exists || lane > 0) return;
  if (work.may_beat(others, nearest)) return append(work.chunk.needs_refinement, local);
  store_neighbour(search, query, 0, nearest, nearest);
}

// Two work lists with the positions of summaries whose points still need exact distances. They are
// stored after the shortlist in shared memory.
struct Pending {
  enum Kind : uint8_t { kSpans, kGroups };  // a group's nearest span, or all its other members
  static constexpr int kBatch = 2;          // summaries that a thread tests in one round

  int* data;
  int capacity;

  static constexpr int capacity_for(const Selection& selection) {
    return std::max(2 * kBatch * selection.threads, selection.capacity / 2);
  }
  static constexpr int bytes(const Selection& selection) {
    return 2 * (capacity_for(selection) + 1) * sizeof(int);
  }

  HIPGRAD_DEVICE int& count(int kind) const { return data[kind]; }
  HIPGRAD_DEVICE int& at(int kind, int slot) const { return data[2 + kind * capacity + slot]; }
  // Appends a position, and returns whether the list could overflow in another round.
  HIPGRAD_DEVICE bool push(int kind, int position) const {
    const int slot = atomicAdd(&count(kind), 1);
    at(kind, slot) = position;
    return slot >= capacity - kBatch * static_cast<int>(blockDim.x);
  }
};

// Computes the exact keys of the points that the first `count` entries of one work list cover, and
// offers them to the shortlist.
HIPGRAD_DEVICE void look_into(Shortlist<uint32_t>& shortlist, const Pending& pending, int kind,
                              int count, const Summary* summaries, const Refinement& work,
                              const Search& search, const Query& query) {
  const int lanes = 1 << work.lanes_log2;
  const int each = kind == Pending::kSpans ? work.layout.span : work.chunk.members;
#pragma unroll 1
  for (int first = 0; first < count * each; first += blockDim.x >> work.lanes_log2) {
    const int item = first + (threadIdx.x >> work.lanes_log2), slot = item / each;
    int64_t point = INT32_MAX;
    if (slot < count) {
      const int position = pending.at(kind, slot), step = item - slot * each;
      const Summary summary = summaries[position];
      const int nearest = summary.first & work.member_mask;
      point = work.point_at(position, kind == Pending::kSpans ? nearest + step : step);
      // The best possible key includes the point's index. Among duplicate points, whose bounds tie
      // with the limit, that index alone rules out most candidates.
      const Neighbour best{
          static_cast<uint32_t>(point),
          work.least_value(kind == Pending::kSpans ? summary.first : summary.second)};
      const bool in_span = step >= nearest && step < nearest + work.layout.span;
      if (!(best < shortlist.limit()) || (kind == Pending::kGroups && in_span)) point = INT32_MAX;
    }
    const Neighbour key = exact_key(args_in_loop(search), query, point, lanes);
    shortlist.offer<1>({(threadIdx.x & (lanes - 1)) == 0 ? key : Neighbour::none()});
  }
}

// Leaves the query's neighbours in the shortlist and returns true. Returns false instead if the
// query would have to search more than `most_searched` whole groups.
HIPGRAD_DEVICE bool search_summaries(Shortlist<uint32_t>& shortlist, const Pending& pending,
                                     const Summary* summaries, int most_searched,
                                     const Refinement& work, const Search& search,
                                     const Query& query) {
  const int thread = threadIdx.x, threads = blockDim.x, groups = work.chunk.groups;
  const auto bound_key = [&](int position, uint32_t bound) {
    return (bound & ~work.member_mask) > kInfinityBits
               ? Neighbour::none()
               : Neighbour{static_cast<uint32_t>(position), bound};
  };
  shortlist.reset(search.k + (search.excludes_self ? 1 : 0));
  shortlist.scan(groups,
                 [&](int position) { return bound_key(position, summaries[position].first); });
  const Neighbour last_taken = shortlist.limit();
  for (int rank = thread; rank < shortlist.size(); rank += threads)
    pending.at(Pending::kSpans, rank) = static_cast<int>(shortlist[rank].index);
  int spans = shortlist.size(), searched = 0;
  shortlist.reset(search.k);

#pragma unroll 1
  for (int first = 0;;) {
    most_searched -= searched;
    if (most_searched < 0) return false;
    if (thread < 2) pending.count(thread) = 0;
#pragma unroll 1
    for (int kind = 0; kind < 2; ++kind)
      look_into(shortlist, pending, kind, kind == Pending::kSpans ? spans : searched, summaries,
                work, search, query);
    shortlist.trim();
    if (first >= groups) return true;

    bool crowded = false;
#pragma unroll 1
    do {
      const int at = first + Pending::kBatch * thread;
      first += Pending::kBatch * threads;
      if (at >= groups) continue;
      const auto words =
          Vector<float, 2 * Pending::kBatch>::load(reinterpret_cast<const float*>(summaries + at));
#pragma unroll
      for (int b = 0; b < Pending::kBatch; ++b) {
        const Summary summary{bit_cast<uint32_t>(words[2 * b]),
                              bit_cast<uint32_t>(words[2 * b + 1])};
        if (!work.may_beat(summary.first, shortlist.limit())) continue;
        if (last_taken < bound_key(at + b, summary.first))
          crowded |= pending.push(Pending::kSpans, at + b);
        if (work.may_beat(summary.second, shortlist.limit()))
          crowded |= pending.push(Pending::kGroups, at + b);
      }
    } while (!block_sync_any(crowded) && first < groups);
    spans = pending.count(Pending::kSpans);
    searched = pending.count(Pending::kGroups);
    block_sync();
  }
}

HIPGRAD_KERNEL(kBlock, 4)
refine_kernel(Slice<kBlock> slice, Selection selection, QueryList list, int most_searched,
              Refinement work, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  const Chunk& chunk = work.chunk;
  Shortlist<uint32_t> shortlist(selection.capacity);
  const Pending pending{
      reinterpret_cast<int*>(dynamic_shared() + Shortlist<uint32_t>::bytes(selection.capacity)),
      Pending::capacity_for(selection)};
  int items = chunk.queries;
  if (list.count != nullptr) items = std::min(items, +*list.count);
#pragma unroll 1
  for (int item = block.index; item < items; item += selection.blocks) {
    const int local = list.count != nullptr ? list.queries[item] : item;
    const Query query(args_in_loop(search), chunk.first_query + local);
    if (search_summaries(shortlist, pending, chunk.summaries + int64_t{local} * chunk.groups,
                         most_searched, work, search, query)) {
      for (int rank = threadIdx.x; rank < search.k; rank += blockDim.x)
        store_neighbour(args_in_loop(search), query, rank, shortlist[rank], shortlist[0]);
    } else if (threadIdx.x == 0) {
      const Chunk& fresh = args_in_loop(work).chunk;
      const Divider::Result place = args_in_loop(search).by_queries(query.number);
      fresh.marks[place.quotient * fresh.tiles_per_entry + place.remainder / kTile -
                  fresh.first_tile] = 1;
      append(fresh.fallback, local);
    }
  }
}

}  // namespace

void launch_refine_nearest(const Problem& problem, const Chunk& chunk, SummaryLayout layout,
                           const Queue& queue) {
  // A query gets enough lanes to compute all members of a span at once, and more lanes if it has
  // many summaries to scan.
  const int team = power_of_two_for(
      std::max(refining_lanes(problem) * layout.span, chunk.groups / 8), kMostTeamLanes);
  launch<refine_nearest_kernel>(queue, {ceil_div(int64_t{chunk.queries} * team, kBlock), kBlock},
                                log2_of(team), Refinement(problem, chunk, layout),
                                Search(problem, queue.limits));
}

void launch_refine(const Problem& problem, const Chunk& chunk, SummaryLayout layout, QueryList list,
                   int most_searched, const Queue& queue) {
  const int64_t loads = std::max(chunk.groups, 4 * problem.k * refining_lanes(problem));
  auto selection = Selection::of(chunk.queries, loads, problem.k + 1, queue.limits);
  if (list.count != nullptr)
    selection.blocks = ceil_div(selection.blocks, 4);  // A list usually holds few queries.
  launch<refine_kernel>(
      queue,
      {selection.blocks, selection.threads,
       Shortlist<uint32_t>::bytes(selection.capacity) + Pending::bytes(selection)},
      selection, list, most_searched, Refinement(problem, chunk, layout),
      Search(problem, queue.limits));
}

}  // namespace hipgrad::hip::neighbours
