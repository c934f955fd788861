// What the plans and the kernels of a search agree on. Plain C++.
//
// A filter deals the gallery into groups: point j is member j / groups of group j % groups, so that
// points which are stored together fall into different groups. For each query and group it writes a
// Summary. The refinement then computes, from differences, every distance that the summaries cannot
// rule out.
#pragma once

#include "hip/distance/gram_plan.h"
#include "hip/neighbours/neighbours.h"

namespace hipgrad::hip::neighbours {

using distance::kAlignment;

// The queries of a tile, and the gallery points of a tile on matrix cores.
inline constexpr int kTile = 128;
// A tile of the gallery has this many groups, and kSpan members of each.
inline constexpr int kTileGroups = 16, kSpan = kTile / kTileGroups;

// Lower bounds on a query's squared distances to a group, as the bits of floats. `first` is for its
// nearest span of members, whose first member's number replaces its low bits. `second` is for all
// the others. A bound that is NaN stands for no point.
struct alignas(8) Summary {
  uint32_t first, second;
};

// Some queries of a chunk, in no order.
struct QueryList {
  int* count;
  int* queries;
};

// The tiles of queries that are searched together, and their part of the workspace.
struct Chunk {
  int64_t first_tile, first_query, tiles_per_entry;
  int tiles, queries;
  int groups, members;
  Summary* summaries;  // [query][group]
  // Queries whose nearest point was not settled at once, and those that the matrix cores could not
  // narrow down. The first filter empties both lists, and clears the marks.
  QueryList unsettled, hopeless;
  uint8_t* marks;  // a byte for each tile that has a hopeless query

  constexpr uint32_t member_mask() const { return power_of_two_for(members, 1 << 30) - 1; }
};

// How a filter has laid out its summaries.
struct SummaryLayout {
  int span;      // the members that Summary::first stands for
  int segments;  // If not 0, summary s * kTileGroups + c is that of group s + c * segments.

  static constexpr SummaryLayout direct() { return {kSpan, 0}; }
  static constexpr SummaryLayout gram(int groups, bool spans) {
    return {spans ? kSpan : 1, groups / kTileGroups};
  }

  constexpr int group_at(int position) const {
    return segments == 0 ? position : position / kTileGroups + position % kTileGroups * segments;
  }
};

// A block that keeps the least of many keys.
struct Selection {
  int threads, capacity;  // Both are powers of two.
  int blocks;

  // For `items` selections, each of the `k` least of `keys` keys.
  static Selection of(int64_t items, int64_t keys, int k, const Limits& limits);
};

inline constexpr int kMostSelectThreads = 256;
inline constexpr int kMostTeamLanes = 32;  // that reduce by shuffles, on any card

// The lanes that share one distance in the refinement.
int refining_lanes(const Problem& problem);

// With `only_marked`, it does just the tiles that have a hopeless query.
void launch_direct_filter(const Problem&, const Chunk&, bool only_marked, const Queue&);
void launch_gram_filter(const Problem&, const Chunk&, const distance::PartsLayout&,
                        const void* parts, int segments_per_block, SummaryLayout, const Queue&);
// Finds the single nearest point where one look at the summaries settles it.
void launch_refine_nearest(const Problem&, const Chunk&, SummaryLayout, const Queue&);
// Does the queries in `list`, or all if it is empty. A query that has to search more than
// `most_searched` whole groups is left as hopeless.
void launch_refine(const Problem&, const Chunk&, SummaryLayout, QueryList list, int most_searched,
                   const Queue&);

// A box of the distance matrix: all of it is in `distances`, as [entry][row][column].
struct DistanceWindow {
  int64_t first_entry, first_row, first_column;
  int entries, rows, columns;
  int splits;  // blocks that share a row
  const void* distances;
  // [entry][row][splits + 1][k] keys, the last of which are the best of the windows before. It is
  // null if one block sees a query's whole gallery.
  void* lists;
};

void launch_select(const Problem&, const DistanceWindow&, const Queue&);

int64_t window_workspace_bytes(const Problem&, const Limits&);
void run_windows(const Problem&, void* workspace, const Queue&);

// The bytes of the distinct points of both sides.
int64_t input_bytes(const Problem& problem);

// For each row of a gradient that is a scatter.
struct alignas(8) RowScale {
  int exponent;  // the largest biased exponent of its finite terms
  int terms;
};

// A 32-bit word of a scatter's workspace has the flags of this many elements.
inline constexpr int kFlagsPerWord = 16;

}  // namespace hipgrad::hip::neighbours
