// The definitions that the search's planning code and its kernels share. Plain C++.
//
// A filter divides the gallery into groups round-robin, so that points which are adjacent in memory
// fall into different groups: point j is member j / groups of group j % groups. For each query and
// group, the filter writes a Summary with two lower bounds. The refinement then computes, from
// differences, every distance that those bounds cannot rule out.
#pragma once

#include "hip/neighbours/neighbours.h"
#include "hip/platform/array.h"
#include "hip/points/gram_parts.h"

namespace hipgrad::hip::neighbours {

// The number of queries in a tile. The filter on matrix cores also tiles the gallery by this size.
inline constexpr int kTile = 128;
// A gallery tile covers kTileGroups groups, with kSpan consecutive members of each. Such a run of
// members is called a span.
inline constexpr int kTileGroups = 16, kSpan = kTile / kTileGroups;

// Two lower bounds on a query's squared distances to the members of one group, stored as float
// bits. `first` is the bound of the group's nearest span, and its low bits are replaced by the
// index of that span's first member. `second` is the bound of all other members. A bound is NaN if
// it covers no point.
struct alignas(8) Summary {
  uint32_t first, second;
};

// An unordered list of some of a chunk's queries.
struct QueryList {
  int* count;
  int* queries;
};

// A chunk of query tiles that are searched together, and the workspace arrays that they use.
struct Chunk {
  int64_t first_tile, first_query, tiles_per_entry;
  int tiles, queries;
  int groups, members;
  Summary* summaries;  // [query][group]
  // The first list holds the queries for which the k=1 fast path could not prove its candidate to
  // be the nearest. The second holds the queries whose bounds from the matrix cores were too loose,
  // and which fall back to the direct filter. The chunk's first filter kernel resets whichever of
  // these lists and marks the strategy uses.
  QueryList needs_refinement, fallback;
  uint8_t* marks;  // a byte for each tile, set if any of its queries falls back

  constexpr uint32_t member_mask() const { return power_of_two_for(members, 1 << 30) - 1; }
};

// How a filter has laid out its summaries.
struct SummaryLayout {
  int span;  // the number of members that Summary::first covers
  // If this is 0, the summaries are in the order of their groups. Otherwise, the summary at
  // position s * kTileGroups + c belongs to group s + c * segments.
  int segments;

  static constexpr SummaryLayout direct() { return {kSpan, 0}; }
  static constexpr SummaryLayout gram(int groups, bool spans) {
    return {spans ? kSpan : 1, groups / kTileGroups};
  }

  constexpr int group_at(int position) const {
    return segments == 0 ? position : position / kTileGroups + position % kTileGroups * segments;
  }
};

// The launch configuration of a kernel in which a block selects the k least of many keys.
struct Selection {
  int threads, capacity;  // a block's threads and its shortlist's size, both powers of two
  int blocks;

  // Returns the configuration for `items` independent selections of the `k` least of `keys` keys.
  static Selection of(int64_t items, int64_t keys, int k, const Limits& limits);
};

inline constexpr int kMostSelectThreads = 256;
// The largest number of lanes that can reduce by shuffles on every card.
inline constexpr int kMostTeamLanes = 32;

// Returns how many lanes cooperate on one distance in the refinement.
int refining_lanes(const Problem& problem);

// With `only_marked`, the filter processes only the tiles in which a query has fallen back.
void launch_direct_filter(const Problem&, const Chunk&, bool only_marked, const Queue&);
void launch_gram_filter(const Problem&, const Chunk&, const PartsLayout&, const void* parts,
                        int segments_per_block, SummaryLayout, const Queue&);
// The k=1 fast path. It finds the nearest point of each query for which one pass over the summaries
// is enough, and lists the remaining queries for the general refinement.
void launch_refine_nearest(const Problem&, const Chunk&, SummaryLayout, const Queue&);
// Refines the queries in `list`, or all of the chunk's queries if the list is null. A query that
// would have to search more than `most_searched` whole groups is instead listed for the fallback.
void launch_refine(const Problem&, const Chunk&, SummaryLayout, QueryList list, int most_searched,
                   const Queue&);

// A chunk of the distance matrix. `distances` holds the whole chunk, as [entry][row][column].
struct DistanceChunk {
  int64_t first_entry, first_row, first_column;
  int entries, rows, columns;
  int splits;  // the number of blocks that share a row
  const void* distances;
  // Partial results, as [entry][row][splits + 1][k] keys. A row has one list for each split, and a
  // last list with the k best keys of the earlier chunks. The pointer is null if one block sees a
  // query's whole gallery.
  void* lists;
};

void launch_select(const Problem&, const DistanceChunk&, const Queue&);

int64_t chunk_workspace_bytes(const Problem&, const Limits&);
void run_chunks(const Problem&, void* workspace, const Queue&);

// Returns the size of the queries and the gallery in bytes, counting broadcast points only once.
int64_t input_bytes(const Problem& problem);

// The statistics that set the fixed-point scale of one row of a scattered gradient.
struct alignas(8) RowScale {
  int exponent;  // the largest biased exponent among the row's finite terms
  int terms;
};

// A 32-bit word of a scatter's workspace holds the infinity flags of this many elements.
inline constexpr int kFlagsPerWord = 16;

}  // namespace hipgrad::hip::neighbours
