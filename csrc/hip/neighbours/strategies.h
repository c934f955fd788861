// The definitions that the search's planning code and its kernels share. Plain C++.
//
// A filter divides the gallery into groups round-robin, so that points which are adjacent in memory
// fall into different groups: point j is member j / groups of group j % groups. For each query and
// group, the filter writes a summary of the two least values. The refinement then computes every
// distance that the summaries cannot rule out.
//
// A search has up to three stages, each with a filter and a refinement. A query for which a stage
// would have to search too many groups is listed for the next one. The first filter finds cheap
// lower bounds. The later ones find keys, which are accurate enough to rank points and break ties.
#pragma once

#include "hip/neighbours/neighbours.h"
#include "hip/platform/array.h"
#include "hip/points/gram_parts.h"
#include "hip/points/workspace.h"

namespace hipgrad::hip::neighbours {

inline constexpr int kBlock = 256;  // the threads of a block, or for a selection the most threads
// The number of queries in a tile. The filter on matrix cores also tiles the gallery by this size.
inline constexpr int kTile = 128;
// A gallery tile covers kTileGroups groups, with kSpan consecutive members of each. Such a run of
// members is called a span.
inline constexpr int kTileGroups = 16, kSpan = kTile / kTileGroups;

// Two lower bounds on a query's squared distances to the members of one group, stored as float
// bits. `first` is the bound of the group's nearest span, and its low bits are replaced by the
// index of that span's first member. `second` is the bound of all other members. A bound is NaN if
// it covers no point. For an angular distance, the bounds are on the values of its Keys.
struct alignas(8) Summary {
  uint32_t first, second;
};

// The two least keys of one group. `rest` has the member with the first key in its low half, and
// in its high half the second key's distance from the first, as a bfloat16 that was rounded down.
// That distance is 0 only if the keys are equal, and has all bits set if there is no second key.
template <class Bits>
struct alignas(2 * sizeof(Bits)) KeySummary {
  Bits first;
  uint32_t rest;
};

// The relative error from which the gram keys' thresholds are derived (t in docs/error-bounds.md).
inline constexpr float kKeyTolerance = 2e-6F;
// This is added to a squared norm before a threshold is divided by it.
inline constexpr float kTinySquare = 1e-20F;

// What the stages record about one batch entry. The first filter resets it.
struct EntryRecord {
  Array<int, 2> listed;  // how many queries each list has
  // For the gram keys, as float bits: the gallery's largest threshold, or for an angular distance
  // its largest squared norm, and its largest ratio of a threshold to a squared norm.
  int largest, threshold_share;
};

// The threshold and the norm of a query, which the gram keys pass to their refinement.
struct alignas(8) QueryError {
  float threshold, norm;
};

// An unordered list of some of a chunk's queries.
struct QueryList {
  int* count;
  int* queries;
};

// The arrays in which copies.hip finds the gallery's equal points. They are null if it does not
// run.
struct EqualPoints {
  static constexpr int kSlotsPerPoint = 2, kBins = 12;
  struct alignas(8) Slot {
    int tag, first;  // a hash, and the code of the first point that has it
  };

  Slot* table;
  Array<int, kBins>* counts;  // [entry][point]
  // For each point, how far before it the first equal point is. That is 0 if it has no earlier
  // copy, and negative if that is unknown.
  int* apart;
  int64_t entry_stride;
};

inline constexpr int kNoList = -1;

// A chunk of query tiles that are searched together, and the workspace arrays that they use. After
// the first stage, the rows of a tile are slots of its batch entry's list.
struct Chunk {
  int64_t first_tile, first_query, tiles_per_entry;
  int tiles, queries;
  int groups, members;
  void* summaries;     // [query][group]
  QueryError* errors;  // [query]
  // The queries for which the k=1 fast path could not prove its candidate to be the nearest. The
  // filter resets this list.
  QueryList needs_refinement;
  int source;            // the list from which this stage takes its queries
  Array<int*, 2> lists;  // each as [entry][slot], in any order
  EntryRecord* records;  // [entry]
  int* is_used;          // for each list, whether any entry has a query in it
  EqualPoints copies;
  Anchors anchors;  // of the first filter

  constexpr uint32_t member_mask() const { return power_of_two_for(members, 1 << 30) - 1; }
  constexpr int* list(int which) const { return which == 0 ? lists[0] : lists[1]; }
  constexpr int segments() const { return groups / kTileGroups; }
  // The list for the queries that this stage gives up on.
  constexpr int target() const { return source + 1; }
};

PartsLayout parts_of(const Problem& problem, int parts);
// Lays out the arrays of the stages, after the parts.
Chunk chunk_in(const Problem& problem, const Plan& plan, WorkspaceLayout& workspace);

// How a filter has laid out its summaries.
struct SummaryLayout {
  int span;  // the number of members that Summary::first covers
  // If this is 0, the summaries are in the order of their groups. Otherwise, the summary at
  // position s * kTileGroups + c belongs to group s + c * segments.
  int segments;

  static constexpr SummaryLayout direct() { return {kSpan, 0}; }
  static constexpr SummaryLayout segmented(int groups, bool spans) {
    return {spans ? kSpan : 1, groups / kTileGroups};
  }

  constexpr int group_at(int position) const {
    return segments == 0 ? position : position / kTileGroups + position % kTileGroups * segments;
  }
  constexpr int position_of(int group) const {
    return segments == 0 ? group : group % segments * kTileGroups + group / segments;
  }
};

// The launch configuration of a kernel in which a block selects the k least of many keys.
struct Selection {
  int threads, capacity;  // a block's threads and its shortlist's size, both powers of two
  int blocks;

  // Returns the configuration for `items` independent selections of the `k` least of `keys` keys.
  static Selection of(int64_t items, int64_t keys, int k, const Limits& limits);
};

// The largest number of lanes that can reduce by shuffles on every card.
inline constexpr int kMostTeamLanes = 32;

// Returns how many lanes cooperate on one distance in the refinement.
int refining_lanes(const Problem& problem);

// The parts of both sides in the workspace.
struct StoredParts {
  const PartsLayout* layout;
  const void* workspace;
};

// Sets the sign of PointNorm::low for the gallery's points that have too many earlier copies.
void launch_find_copies(const Problem&, const Chunk&, const PartsLayout&, void* workspace,
                        const Queue&);
// The filters that find bounds.
void launch_direct_filter(const Problem&, const Chunk&, const Queue&);
void launch_gram_filter(const Problem&, const Chunk&, StoredParts, int segments_per_block,
                        SummaryLayout, const Queue&);
void launch_in_place_filter(const Problem&, const Chunk&, int segments_per_block, const Queue&);
// The filters that find keys. Their summaries are segmented, without spans.
void launch_gram_keys(const Problem&, const Chunk&, StoredParts, const Queue&);
void launch_direct_keys(const Problem&, const Chunk&, const Queue&);

// The k=1 fast path after a filter that finds bounds. It finds the nearest point of each query for
// which one pass over the summaries is enough, and lists the others for the general refinement.
void launch_refine_nearest(const Problem&, const Chunk&, SummaryLayout, const Queue&);

enum class Summaries : uint8_t { kBounds, kGramKeys, kDirectKeys };

// Refines the queries in `list`, or all of the chunk's queries if the list is null. A query that
// would have to search more than `most_searched` whole groups goes to the chunk's target instead.
void launch_refine(const Problem&, const Chunk&, Summaries, SummaryLayout, QueryList list,
                   int most_searched, const Queue&);

// A chunk of the distance matrix. `distances` is [entry][row][pitch], and the chunk's columns are
// the last ones of each row.
struct DistanceChunk {
  int64_t first_entry, first_row, first_column;
  int entries, rows, columns, pitch;
  int splits;  // the number of blocks that share a row
  const void* distances;
  // Partial results, as [entry][row][splits + 1][k] keys. A row has one list for each split, and a
  // last list with the k best keys of the earlier chunks. The pointer is null if one block sees a
  // query's whole gallery.
  void* lists;
};

// How lanes share the rows of a chunk that has whole rows, if those are sorted in registers.
struct ShortSelection {
  static constexpr int kLaneKeys = 8;

  int list_lanes;  // enough for k keys
  int team_log2;   // of the lanes that share a row
};

void launch_select_short(const Problem&, const DistanceChunk&, ShortSelection, const Queue&);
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
