// Selects the k least distances in each row of a chunk of the distance matrix.
//
// A block takes one row, or one split of a row. If a query's gallery is spread over several blocks
// or chunks, each block writes a list of its k best keys, and a second kernel merges the lists. The
// chunk is in the L2 cache, so the selection is bound by instruction throughput.
#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {
namespace {

HIPGRAD_DEVICE int64_t query_of(const Search& search, const DistanceChunk& chunk, int row) {
  return (chunk.first_entry + row / chunk.rows) * search.queries.count + chunk.first_row +
         row % chunk.rows;
}

// Writes the shortlist to `list`, or to the final results if `list` is null.
template <class Bits>
HIPGRAD_DEVICE void hand_over(const Shortlist<Bits>& shortlist, const Search& search, int64_t query,
                              Key<Bits>* list) {
  for (int rank = threadIdx.x; rank < search.k; rank += blockDim.x) {
    if (list != nullptr) {
      list[rank] = shortlist[rank];
    } else {
      store_neighbour(search, query, rank, shortlist[rank], shortlist[0]);
    }
  }
}

template <class Real, class Bits>
HIPGRAD_KERNEL(kBlock, 4)
select_kernel(Slice<kBlock> slice, Selection selection, DistanceChunk chunk, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  Shortlist<Bits> shortlist(selection.capacity);
  const int each = ceil_div(chunk.columns, chunk.splits);
#pragma unroll 1
  for (int item = block.index; item < chunk.entries * chunk.rows * chunk.splits;
       item += selection.blocks) {
    const int row = item / chunk.splits, begin = item % chunk.splits * each;
    const Query query = Query::numbered(args_in_loop(search), query_of(search, chunk, row));
    const int first = static_cast<int>(chunk.first_column) + begin;
    const int count = count_below(first, query.points, count_below(begin, chunk.columns, each));
    const Real* distances = static_cast<const Real*>(chunk.distances) +
                            (row + int64_t{1}) * chunk.pitch - chunk.columns + begin;
    const auto key_of = [&](int at) {
      const Real distance = distances[at];
      const bool taken = distance >= 0 && first + at != query.self;
      return taken ? Key<Bits>{static_cast<Bits>(first + at), bit_cast<Bits>(distance)}
                   : Key<Bits>::none();
    };
    shortlist.reset(search.k);
    shortlist.scan(count, key_of);
    if (search.keys_are_squares && shortlist.size() > 0 &&
        shortlist[shortlist.size() - 1].value == kInfinityBitsOf<Bits>) {
      shortlist.reset(search.k);
      shortlist.template scan<1>(count, [&](int at) {
        Key<Bits> key = key_of(at);
        if (key.value == kInfinityBitsOf<Bits>)
          key.value = overflowed_value<Bits>(search, query, first + at);
        return key;
      });
    }
    auto* lists = static_cast<Key<Bits>*>(chunk.lists);
    hand_over(shortlist, args_in_loop(search), query.number,
              lists != nullptr ? lists + int64_t{item + row} * search.k : nullptr);
  }
}

template <class Bits>
HIPGRAD_KERNEL(kBlock, 4)
merge_lists_kernel(Slice<kBlock> slice, Selection selection, DistanceChunk chunk, Search search) {
  const Block block = slice.wait_for_previous_kernel();
  Shortlist<Bits> shortlist(selection.capacity);
  const bool is_last = chunk.first_column + chunk.columns == search.gallery.count;
#pragma unroll 1
  for (int row = block.index; row < chunk.entries * chunk.rows; row += selection.blocks) {
    auto* lists =
        static_cast<Key<Bits>*>(chunk.lists) + int64_t{row} * (chunk.splits + 1) * search.k;
    shortlist.reset(search.k);
    shortlist.scan((chunk.splits + (chunk.first_column > 0 ? 1 : 0)) * search.k,
                   [&](int at) { return lists[at]; });
    hand_over(shortlist, search, query_of(search, chunk, row),
              is_last ? nullptr : lists + chunk.splits * search.k);
  }
}

}  // namespace

void launch_select(const Problem& problem, const DistanceChunk& chunk, const Queue& queue) {
  const Search search(problem, queue.limits);
  const int rows = chunk.entries * chunk.rows;
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    using Bits = BitsOfReal<Real>;
    const auto start = [&]<auto kKernel>(int items, int keys) {
      const auto selection = Selection::of(items, keys, problem.k, queue.limits);
      launch<kKernel>(
          queue, {selection.blocks, selection.threads, Shortlist<Bits>::bytes(selection.capacity)},
          selection, chunk, search);
    };
    start.template operator()<select_kernel<Real, Bits>>(rows * chunk.splits,
                                                         chunk.columns / chunk.splits);
    if (chunk.lists != nullptr)
      start.template operator()<merge_lists_kernel<Bits>>(rows, (chunk.splits + 1) * problem.k);
  });
}

}  // namespace hipgrad::hip::neighbours
