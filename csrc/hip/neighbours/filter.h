// What all filters share: their tiles of queries and of the gallery, and what they keep of a group.
#pragma once

#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {

inline constexpr float kRoundedUp = 1.01F;  // a margin for the rounding of an error itself

// Returns the grid of a filter whose blocks loop over `items`. Usually its list is empty, so many
// items get only one wave of blocks. Their number is odd, which spreads one tile's items over all
// of them.
inline int blocks_for_listed(const Chunk& chunk, int items, int per_unit, const Limits& limits) {
  constexpr int kFewWaves = 4;
  const int wave = per_unit * limits.compute_units;
  return chunk.source == kNoList || items <= kFewWaves * wave ? items : (wave - 1) | 1;
}

// One tile of a chunk's queries.
struct QueryTile {
  int64_t entry, first_row;
  int rows;                              // how many real queries it has, which may be none
  int points;                            // of the entry's gallery
  int64_t query_offset, gallery_offset;  // of the entry
  int64_t first_local;                   // the number of its first query within the chunk
  const int* listed;                     // its queries, if they come from a list

  HIPGRAD_DEVICE QueryTile(const Search& search, const Chunk& chunk, int tile)
      : entry((chunk.first_tile + tile) / chunk.tiles_per_entry),
        first_row((chunk.first_tile + tile - entry * chunk.tiles_per_entry) * kTile),
        points(search.points_of(entry)) {
    const bool has_list = chunk.source != kNoList;
    int64_t count = search.queries_of(entry);
    if (has_list) count = chunk.records[entry].listed[chunk.source];
    rows = count_below(first_row, count, kTile);
    const auto base = search.batch(entry);
    query_offset = base[Problem::kQueries];
    gallery_offset = base[Problem::kGallery];
    const int64_t first = entry * search.queries.count + first_row;
    first_local = first - chunk.first_query;
    listed = has_list ? chunk.list(chunk.source) + first : nullptr;
  }

  // Leaves only `count` rows, from row `first` on.
  HIPGRAD_DEVICE void narrow(int first, int count) {
    rows = count_below(first, rows, count);
    first_row += first;
    first_local += first;
    if (listed != nullptr) listed += first;
  }

  // The row of the entry's queries that row `row` of the tile stands for.
  HIPGRAD_DEVICE int64_t query_at(int row) const {
    return listed != nullptr ? listed[row] : first_row + row;
  }

  template <class S>
  HIPGRAD_DEVICE S* summaries(const Chunk& chunk) const {
    return static_cast<S*>(chunk.summaries) + first_local * chunk.groups;
  }

  // One block of the first filter calls this for each tile.
  HIPGRAD_DEVICE void reset_lists(const Chunk& chunk) const {
    if (threadIdx.x > 0) return;
    if (first_local == 0) *chunk.needs_refinement.count = 0;
    if (first_row == 0) chunk.records[entry] = {};
    if (first_row == 0 && entry == 0) chunk.is_used[0] = chunk.is_used[1] = 0;
  }
};

// The tiles of the gallery. Segment s consists of the points whose index is s modulo the number of
// segments, so column c of each of its tiles belongs to group s + c % kTileGroups * segments.
class Segments {
 public:
  HIPGRAD_DEVICE Segments(int points, int count)
      : count_(count),
        tiles_(std::max(ceil_div(points, kTile * count), 1)),
        shortest_(points / count),
        longer_(points % count) {}

  HIPGRAD_DEVICE int count() const { return count_; }
  HIPGRAD_DEVICE int tiles() const { return tiles_; }  // of each segment

  // The points of a tile are count() apart. A tile without any has the first point 0.
  struct Tile {
    int first_point, points;
  };

  HIPGRAD_DEVICE Tile tile(int segment, int number) const {
    const int points = count_below(number * kTile, shortest_ + (segment < longer_ ? 1 : 0), kTile);
    return {points > 0 ? segment + number * kTile * count_ : 0, points};
  }

 private:
  // Each segment has `shortest_` points, except that the first `longer_` segments have one more.
  int count_, tiles_, shortest_, longer_;
};

// Tracks the two smallest of the integers that are added.
template <class Integer>
struct TwoLeast {
  Integer first = std::numeric_limits<Integer>::max(), second = first;

  HIPGRAD_DEVICE void add(Integer x) {
    second = std::min(second, std::max(first, x));
    first = std::min(first, x);
  }
  // `low` must not be above `high`.
  HIPGRAD_DEVICE void add(Integer low, Integer high) {
    second = std::min(std::min(second, high), std::max(first, low));
    first = std::min(first, low);
  }
};

// Tracks the two least keys of a group, whose members must come in order.
template <class Bits>
struct LeastKeys {
  static constexpr Bits kNone = ~Bits{0};
  static constexpr uint32_t kHalf = 0xffff;

  TwoLeast<Bits> keys;
  int member = 0;

  HIPGRAD_DEVICE void add(Bits key, int of_member) {
    member = key < keys.first ? of_member : member;
    keys.add(key);
  }

  // Adds the keys of other members of the group.
  HIPGRAD_DEVICE void join(const LeastKeys& other) {
    if (other.keys.first < keys.first || (other.keys.first == keys.first && other.member < member))
      member = other.member;
    keys.add(other.keys.first, other.keys.second);
  }

  // Keys from `end` on stand for no point.
  HIPGRAD_DEVICE KeySummary<Bits> summary(Bits end) const {
    // The conversion may round up, so a gap that it cannot hold is first made smaller.
    const Bits gap = keys.second - keys.first;
    const uint32_t high = bit_cast<uint32_t>(static_cast<float>(gap - (gap >> 8))) & ~kHalf;
    return {keys.first < end ? keys.first : kNone, (keys.second < end ? high : ~kHalf) | member};
  }

  static HIPGRAD_DEVICE int member_of(KeySummary<Bits> summary) { return summary.rest & kHalf; }
  // Returns a lower bound, which equals the first key only if the second key does.
  static HIPGRAD_DEVICE Bits second_of(KeySummary<Bits> summary) {
    const uint32_t high = summary.rest & ~kHalf;
    return high == ~kHalf ? kNone : summary.first + static_cast<Bits>(bit_cast<float>(high));
  }
};

}  // namespace hipgrad::hip::neighbours
