// The refinement, which turns a filter's summaries into the exact neighbours.
//
// A block takes one query. It first computes the exact distances of the spans with the k least
// values, which gives an upper limit on the k-th distance. It then computes the distances in every
// span and every whole group that the limit does not rule out. A few lanes cooperate on each
// distance. The kernel is bound by the latency of the L2 cache.
//
// For k=1, the span with the least bound nearly always proves to hold the nearest point. A fast
// path checks this with only a few lanes for each query.
#include "hip/common/constants.h"
#include "hip/neighbours/exact_key.h"
#include "hip/neighbours/summaries.h"

namespace hipgrad::hip::neighbours {
namespace {

template <bool kAngular>
HIPGRAD_KERNEL(kBlock, 4)
refine_nearest_kernel(Slice<kBlock> slice, int team_log2, Refinement work, Search search) {
  const int64_t thread = slice.wait_for_previous_kernel().thread();
  using Neighbour = Key<uint32_t>;
  const int team = 1 << team_log2, lane = threadIdx.x & (team - 1);
  const bool exists = thread >> team_log2 < work.chunk.queries;
  const int local = exists ? static_cast<int>(thread >> team_log2) : 0;
  const Query query = Query::numbered(search, work.chunk.first_query + local);
  const int groups = query.is_padding ? 0 : work.chunk.groups;
  const Summary* summaries =
      static_cast<const Summary*>(work.chunk.summaries) + int64_t{local} * groups;

  TwoLeast<uint32_t> bounds;
  Neighbour least = Neighbour::none();
#pragma unroll 4
  for (int position = lane; position < groups; position += team) {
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
  const int64_t point = work.point_at(groups > 0 ? static_cast<int>(least.index) : 0, member);
  const Neighbour nearest = reduce_lanes(
      exact_key<float, kAngular>(search, query, point, 1 << work.lanes_log2), team, Least{});
  if (!exists || lane > 0) return;
  if (BoundReader<kAngular>(work, 0, local).may_beat({0, others}, nearest)) {
    const QueryList list = work.chunk.needs_refinement;
    list.queries[atomicAdd(list.count, 1)] = local;
  } else {
    store_neighbour(search, query.number, 0, nearest, nearest);
  }
}

// Two work lists with the positions of summaries whose points still need exact distances. They are
// stored after the shortlist in shared memory.
struct Pending {
  enum Kind : uint8_t { kSpans, kGroups };  // a group's nearest span, or all its other members
  static constexpr int kBatch = 2;          // summaries that a thread tests in one round

  int* data;
  int capacity;

  static constexpr int capacity_for(const Selection& selection) {
    return std::max(2 * kBatch * selection.threads, selection.capacity / 2 + 1);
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

// The search of one query's summaries by a whole block.
template <class Reader>
struct QuerySearch {
  using Real = typename Reader::Real;
  using Bits = BitsOfReal<Real>;
  using Item = Key<Bits>;
  using Stored = typename Reader::Stored;

  Shortlist<Bits>& shortlist;
  const Pending& pending;
  const Refinement& work;
  const Search& search;
  const Query& query;
  const Stored* summaries;
  Reader reader;
  bool is_undecided = false;

  // Leaves the query's neighbours in the shortlist and returns true. Returns false instead if the
  // query would have to search more than `most_searched` whole groups, or if the reader
  // cannot decide on a point.
  HIPGRAD_DEVICE bool run(int most_searched) {
    const int thread = threadIdx.x, groups = work.chunk.groups;
    shortlist.reset(search.k + (search.excludes_self ? 1 : 0));
    shortlist.scan(groups,
                   [&](int position) { return reader.rank(work, position, summaries[position]); });
    const Item last_taken = shortlist.limit();
    reader.set_last_taken(last_taken);
    for (int rank = thread; rank < shortlist.size(); rank += blockDim.x)
      pending.at(Pending::kSpans, rank) = reader.position_of(work, shortlist[rank]);
    int spans = shortlist.size(), searched = 0;
    shortlist.reset(search.k);

#pragma unroll 1
    for (int first = 0;;) {
      most_searched -= searched;
      if (most_searched < 0 && !reader.is_final()) return false;
      if (thread < 2) pending.count(thread) = 0;
#pragma unroll 1
      for (int kind = 0; kind < 2; ++kind)
        look_into(kind, kind == Pending::kSpans ? spans : searched);
      shortlist.trim();
      if (reader.is_final() && block_sync_any(is_undecided)) return false;
      if (first >= groups) return true;
      if (first == 0) reader.set_first_limit(shortlist.limit());

      bool crowded = false;
#pragma unroll 1
      do {
        const int at = first + Pending::kBatch * thread;
        first += Pending::kBatch * blockDim.x;
        if (at < groups) crowded |= list_candidates(at, last_taken);
      } while (!block_sync_any(crowded) && first < groups);
      spans = pending.count(Pending::kSpans);
      searched = pending.count(Pending::kGroups);
      block_sync();
    }
  }

 private:
  // Lists what the summaries from position `at` on cannot rule out, and returns whether a work list
  // is nearly full.
  HIPGRAD_DEVICE bool list_candidates(int at, Item last_taken) const {
    struct alignas(kVectorBytes) Batch {
      Stored item[Pending::kBatch];
    };
    const Batch batch = *reinterpret_cast<const Batch*>(summaries + at);
    bool crowded = false;
#pragma unroll
    for (int b = 0; b < Pending::kBatch; ++b) {
      const Stored summary = batch.item[b];
      const auto may_beat = [&](int64_t point, Bits value) {
        return reader.may_beat({static_cast<Bits>(point), value}, shortlist.limit());
      };
      if (!may_beat(0, reader.first(summary))) continue;
      const Item rank = reader.rank(work, at + b, summary);
      if ((last_taken < rank || !rank.exists()) &&
          may_beat(work.point_at(at + b, reader.member(summary)), reader.first(summary)))
        crowded |= pending.push(Pending::kSpans, at + b);
      if (may_beat(reader.lowest_of_second(summary, work, at + b), reader.second(summary)))
        crowded |= pending.push(Pending::kGroups, at + b);
    }
    return crowded;
  }

  // Computes the exact keys of the points that the first `count` entries of one work list cover,
  // and offers them to the shortlist.
  HIPGRAD_DEVICE void look_into(int kind, int count) {
    const int lanes = 1 << work.lanes_log2;
    const int each = kind == Pending::kSpans ? work.layout.span : work.chunk.members;
#pragma unroll 1
    for (int first = 0; first < count * each; first += blockDim.x >> work.lanes_log2) {
      const int item = first + (threadIdx.x >> work.lanes_log2), slot = item / each;
      int64_t point = INT32_MAX;
      if (slot < count) {
        const int position = pending.at(kind, slot), step = item - slot * each;
        const Stored summary = summaries[position];
        const int nearest = reader.member(summary);
        point = work.point_at(position, kind == Pending::kSpans ? nearest + step : step);
        const Item stored{static_cast<Bits>(point),
                          kind == Pending::kSpans ? reader.first(summary) : reader.second(summary)};
        const bool in_span = step >= nearest && step < nearest + work.layout.span;
        if (!reader.may_beat(stored, shortlist.limit()) || (kind == Pending::kGroups && in_span))
          point = INT32_MAX;
      }
      Item key = exact_key<Real, Reader::kAngular>(args_in_loop(search), query, point, lanes);
      if ((threadIdx.x & (lanes - 1)) > 0) key = Item::none();
      if (reader.is_final() && kind == Pending::kGroups && key.exists()) {
        const int position = pending.at(kind, slot);
        const Stored summary = summaries[position];
        const Item first_key{static_cast<Bits>(work.point_at(position, reader.member(summary))),
                             reader.first(summary)};
        const Admission admission = reader.admits(args_in_loop(search), query, key, first_key);
        is_undecided |= admission == Admission::kUndecided;
        if (admission != Admission::kAdmitted) key = Item::none();
      }
      shortlist.template offer<1>({key});
    }
  }
};

// The other readers need more registers.
template <class Reader>
constexpr int kBlocksOf = std::is_same_v<Reader, BoundReader<false>> ? 4 : 3;

template <class Reader>
HIPGRAD_KERNEL(kBlock, kBlocksOf<Reader>)
refine_kernel(Slice<kBlock> slice, Selection selection, QueryList list, int most_searched,
              Refinement work, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  using Bits = BitsOfReal<typename Reader::Real>;
  if (work.chunk.source != kNoList && work.chunk.is_used[work.chunk.source] == 0) return;
  Shortlist<Bits> shortlist(selection.capacity);
  const Pending pending{
      reinterpret_cast<int*>(dynamic_shared() + Shortlist<Bits>::bytes(selection.capacity)),
      Pending::capacity_for(selection)};
  int items = work.chunk.queries;
  if (list.count != nullptr) items = std::min(items, +*list.count);
#pragma unroll 1
  for (int item = block.index; item < items; item += selection.blocks) {
    const Chunk& chunk = args_in_loop(work).chunk;
    const int local = list.count != nullptr ? list.queries[item] : item;
    const Divider::Result place = args_in_loop(search).by_queries(chunk.first_query + local);
    const int64_t entry = place.quotient;
    int64_t row = place.remainder;
    if (chunk.source != kNoList) {
      if (row >= chunk.records[entry].listed[chunk.source]) continue;
      row = chunk.list(chunk.source)[chunk.first_query + local];
    }
    const Query query(args_in_loop(search), entry, row);
    const auto* summaries = static_cast<const typename Reader::Stored*>(chunk.summaries) +
                            int64_t{local} * chunk.groups;
    if (query.is_padding) shortlist.reset(search.k);
    if (query.is_padding || QuerySearch<Reader>{shortlist, pending, work, search, query, summaries,
                                                Reader(work, entry, local)}
                                .run(most_searched)) {
      for (int rank = threadIdx.x; rank < search.k; rank += blockDim.x)
        store_neighbour(args_in_loop(search), query.number, rank, shortlist[rank], shortlist[0]);
    } else if (threadIdx.x == 0) {
      const Chunk& fresh = args_in_loop(work).chunk;
      const Divider::Result own = args_in_loop(search).by_queries(query.number);
      const int slot = atomicAdd(&fresh.records[own.quotient].listed[fresh.target()], 1);
      fresh.list(fresh.target())[query.number - own.remainder + slot] =
          static_cast<int>(own.remainder);
      if (slot == 0) atomicOr(&fresh.is_used[fresh.target()], 1);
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
  with_flag(problem.measure.is_angular(), [&](auto angular) {
    launch<refine_nearest_kernel<angular>>(
        queue, {ceil_div(int64_t{chunk.queries} * team, kBlock), kBlock}, log2_of(team),
        Refinement(problem, chunk, Summaries::kBounds, layout), Search(problem, queue.limits));
  });
}

void launch_refine(const Problem& problem, const Chunk& chunk, Summaries summaries,
                   SummaryLayout layout, QueryList list, int most_searched, const Queue& queue) {
  const int64_t loads = std::max(chunk.groups, 4 * problem.k * refining_lanes(problem));
  // A later stage usually has no queries. refine_nearest_kernel lists a few in a hundred.
  constexpr int kListedPerUnit = 8, kQueriesPerListed = 64;
  const int few = kListedPerUnit * queue.limits.compute_units;
  const int expected = chunk.source != kNoList ? few
                       : list.count != nullptr ? std::max(few, chunk.queries / kQueriesPerListed)
                                               : INT32_MAX;
  const auto selection =
      Selection::of(std::min(chunk.queries, expected), loads, problem.k + 1, queue.limits);
  const auto start = [&]<class Reader>() {
    using Bits = BitsOfReal<typename Reader::Real>;
    launch<refine_kernel<Reader>>(
        queue,
        {selection.blocks, selection.threads,
         Shortlist<Bits>::bytes(selection.capacity) + Pending::bytes(selection)},
        selection, list, most_searched, Refinement(problem, chunk, summaries, layout),
        Search(problem, queue.limits));
  };
  if (problem.dtype == DType::kFloat64) return start.operator()<KeyReader<double, true>>();
  with_flag(problem.measure.is_angular(), [&](auto angular) {
    summaries == Summaries::kBounds ? start.template operator()<BoundReader<angular>>()
                                    : start.template operator()<KeyReader<float, angular>>();
  });
}

}  // namespace hipgrad::hip::neighbours
