// Selects the k least distances in each short row of a chunk of the distance matrix, in registers.
//
// A "list" is a sorted run of at least k keys, of which each of its lanes holds kKeys. It takes in
// one batch of columns at a time, with a bitonic sort and a bitonic merge. If there are few rows,
// several lists share a row and are merged at the end. The kernel is bound by instruction
// throughput.
#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kKeys = ShortSelection::kLaneKeys;

// A lane's part of a list. A merge compares at decreasing distances, but shuffles go through
// increasing masks. So a lane's place in its list is its index with the bits reversed.
template <class Bits>
struct LaneKeys {
  Array<Key<Bits>, kKeys> keys;

  // Sorts any keys of a list of `lanes` lanes.
  HIPGRAD_DEVICE void sort(int lanes, bool descending) {
#pragma unroll
    for (int size = 2; size <= kKeys; size *= 2) {
      if (size == kKeys) reverse_order_if(lanes > 1 ? has_bit(lanes / 2) : descending);
      order_within_lane(size);
    }
    bool reversed = lanes > 1 ? has_bit(lanes / 2) : descending;
#pragma unroll 1
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
      const bool wanted = mask > 1 ? has_bit(mask / 2) : descending;
      reverse_order_if(reversed != wanted);
      merge_upwards(mask, lanes);
      reversed = wanted;
    }
    reverse_order_if(reversed);
  }

  // Keeps the lesser half of this list and of one in the opposite order, and sorts it.
  HIPGRAD_DEVICE void take_in(const LaneKeys& opposite, int lanes, bool descending) {
#pragma unroll
    for (int e = 0; e < kKeys; ++e) keys[e] = Least{}(keys[e], opposite.keys[e]);
    reverse_order_if(descending);
    merge_upwards(1, lanes);
    reverse_order_if(descending);
  }

  static HIPGRAD_DEVICE bool has_bit(int mask) { return (threadIdx.x & mask) != 0; }

 private:
  // With all their bits flipped, keys sort the other way.
  HIPGRAD_DEVICE void reverse_order_if(bool reverses) {
    const Bits flip = reverses ? ~Bits{0} : 0;
#pragma unroll
    for (Key<Bits>& key : keys.item) key = {key.index ^ flip, key.value ^ flip};
  }

  // Sorts each bitonic run of `size` keys of this lane. Runs alternate between the two orders.
  HIPGRAD_DEVICE void order_within_lane(int size) {
#pragma unroll
    for (int apart = kKeys / 2; apart > 0; apart /= 2) {
#pragma unroll
      for (int e = 0; e < kKeys; ++e) {
        if (apart >= size || (e & apart) != 0) continue;
        const Key<Bits> a = keys[e], b = keys[e + apart];
        const bool swaps = (e & size) == 0 ? b < a : a < b;
        keys[e] = swaps ? b : a;
        keys[e + apart] = swaps ? a : b;
      }
    }
  }

  // Sorts a bitonic run over the lanes that differ in the bits from `first_mask` on.
  HIPGRAD_DEVICE void merge_upwards(int first_mask, int lanes) {
    for_each_lane_mask(first_mask, lanes, [&](auto mask) {
#pragma unroll
      for (Key<Bits>& key : keys.item) {
        const Key<Bits> other = shuffle_xor(key, mask);
        if ((other < key) != has_bit(mask)) key = other;
      }
    });
    order_within_lane(kKeys);
  }
};

// Loads the keys of columns `first`, `first + apart`, and so on.
template <class Real, class Bits = BitsOfReal<Real>>
HIPGRAD_DEVICE LaneKeys<Bits> load_keys(const Search& search, const Query& query,
                                        const Real* distances, int first, int apart) {
  LaneKeys<Bits> batch;
  bool overflows = false;
#pragma unroll
  for (int e = 0; e < kKeys; ++e) {
    const int column = first + e * apart;
    const Real distance = query.takes(column) ? distances[column] : -1;
    batch.keys[e] = distance >= 0 ? Key<Bits>{static_cast<Bits>(column), bit_cast<Bits>(distance)}
                                  : Key<Bits>::none();
    overflows |= distance == kInfinity<Real>;
  }
  // The keys take turns in the first place, because registers cannot be indexed.
#pragma unroll 1
  for (int turn = 0; turn < kKeys && overflows && search.keys_are_squares; ++turn) {
    Key<Bits> key = batch.keys[0];
    if (key.value == kInfinityBitsOf<Bits>)
      key.value = overflowed_value<Bits>(search, query, static_cast<int>(key.index));
#pragma unroll
    for (int e = 0; e < kKeys; ++e) batch.keys[e] = e + 1 < kKeys ? batch.keys[e + 1] : key;
  }
  return batch;
}

template <class Real>
HIPGRAD_KERNEL(kBlock, sizeof(Real) == 4 ? 4 : 2)
select_short_kernel(Slice<kBlock> slice, ShortSelection shape, SmallDivider by_k,
                    int64_t first_query, int rows, const Real* distances, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  using Bits = BitsOfReal<Real>;
  const int team = 1 << shape.team_log2, lanes = shape.list_lanes, lane = threadIdx.x & (team - 1);
  const int first_row = block.index * (kBlock >> shape.team_log2);
  const int own_row = threadIdx.x >> shape.team_log2, row = std::min(first_row + own_row, rows - 1);
  const Query query = Query::numbered(search, first_query + row);
  const auto columns = static_cast<int>(search.gallery.count);

  // Lists that will be merged with each other are kept in opposite orders.
  const auto descends = [&](int mask) { return mask < team && LaneKeys<Bits>::has_bit(mask); };
  LaneKeys<Bits> least;
#pragma unroll 1
  for (int first = 0; first < columns; first += team * kKeys) {
    auto batch = load_keys(search, query, distances + int64_t{row} * columns, first + lane, team);
    batch.sort(lanes, descends(lanes) == (first == 0));
    if (first == 0) {
      least = batch;
    } else {
      least.take_in(batch, lanes, descends(lanes));
    }
  }
  for_each_lane_mask(lanes, team, [&](auto mask) {
    least.take_in(shuffle_xor(least, mask), lanes, descends(2 * mask));
  });

  // The keys pass through shared memory, so that adjacent threads store adjacent neighbours.
  auto& sorted = shared<Array<Key<Bits>, kBlock * kKeys>>();
  int place = 0;
  for (int mask = 1; mask < lanes; mask *= 2) place = 2 * place + ((lane & mask) != 0 ? 1 : 0);
#pragma unroll
  for (int e = 0; e < kKeys; ++e) {
    const int rank = place * kKeys + e;
    if (lane < lanes && rank < search.k) sorted[own_row * search.k + rank] = least.keys[e];
  }
  block_sync();
  const int count = count_below(first_row, rows, kBlock >> shape.team_log2) * search.k;
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += kBlock) {
    const int local = by_k(at), rank = at - local * search.k;
    store_neighbour(search, first_query + first_row + local, rank, sorted[at], sorted[at - rank]);
  }
}

}  // namespace

void launch_select_short(const Problem& problem, const DistanceChunk& chunk, ShortSelection shape,
                         const Queue& queue) {
  const int rows = chunk.entries * chunk.rows;
  const Grid grid{.blocks = ceil_div(rows, kBlock >> shape.team_log2),
                  .threads = kBlock,
                  .lanes = 1 << shape.team_log2};
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    launch<select_short_kernel<Real>>(queue, grid, shape, SmallDivider(problem.k),
                                      chunk.first_entry * problem.queries.count + chunk.first_row,
                                      rows, static_cast<const Real*>(chunk.distances),
                                      Search(problem, queue.limits));
  });
}

}  // namespace hipgrad::hip::neighbours
