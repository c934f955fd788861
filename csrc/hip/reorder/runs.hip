// Transposes of any size and alignment, for elements of up to four bytes.
//
// A block takes a tile through shared memory. On each side the tile is a set of contiguous runs
// (one, if its rows follow each other), and threads move whole aligned words of those. A row starts
// in shared memory at the same place within a word as in the source, so words are copied as they
// are, and each word of the target is then gathered from elements. It is bound by that gathering
// for single bytes, and by memory otherwise.
#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

// How the threads cover one side. A thread keeps a place within the runs and hops over whole words'
// worth of runs, so that its alignment stays the same and its loop only adds. A flat tile is cut
// into runs of whole words for this.
struct Side {
  bool flat;
  int64_t stride;         // between runs
  int words, step;        // of a run; in runs
  SmallDivider by_lanes;  // the threads along a run

  Side(bool flat, int64_t stride, int length, int per_word)
      : flat(flat),
        stride(stride),
        words(ceil_div(length + (flat ? 0 : per_word - 1), per_word)),
        step(1),
        by_lanes(1) {
    const int phases = stride % per_word == 0 ? 1 : per_word;
    by_lanes = SmallDivider(ceil_div(words, ceil_div(words, kRunThreads / phases)));
    step = kRunThreads / by_lanes.divisor / phases * phases;
  }

  // Calls `visit(run, place)` for the words in this thread's first run. A word's place is that of
  // its first element, and is negative if the run starts within it.
  template <class T, class Visit>
  HIPGRAD_DEVICE void for_each_word(const T* tile, Visit visit) const {
    constexpr int kPerWord = kWordBytes / sizeof(T);
    const int run = by_lanes(threadIdx.x);
    const int skew = (address_in(tile) + run * static_cast<uint32_t>(stride)) % kPerWord;
#pragma unroll 1
    for (int word = threadIdx.x - run * by_lanes.divisor; word < words && run < step;
         word += by_lanes.divisor) {
      visit(run, word * kPerWord - skew);
    }
  }
};

// `a` runs along the source's inner dimension, and `b` along the target's.
struct Runs {
  const void *source, *readable_begin, *readable_end;
  void* target;
  int64_t size_a, size_b, present, stride_b;
  int tile_a, pitch;
  SmallDivider by_tile_b;
  Side from, to;
  Indexer<4> corner;  // offsets in the source and the target, a and b
};

template <class T>
HIPGRAD_KERNEL(kRunThreads, 12)
reorder_runs_kernel(Slice<kRunThreads> slice, Runs runs) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kPerWord = kWordBytes / sizeof(T);
  const auto corner = runs.corner(block.index);
  const T* source = static_cast<const T*>(runs.source) + corner[kSource];
  T* target = static_cast<T*>(runs.target) + corner[kTarget];
  const int tile_b = runs.by_tile_b.divisor;
  const int count_a = count_below(corner[2], runs.size_a, runs.tile_a);
  const int count_b = count_below(corner[3], runs.size_b, tile_b);
  const int present = count_below(corner[3], runs.present, tile_b);
  T* staged = reinterpret_cast<T*>(dynamic_shared()) + address_in(source) % kPerWord;

  // A word may hold elements from outside its run. Only at the storage's ends must they stay
  // unread.
  const Side &from = runs.from, &to = runs.to;
  if (present == count_b && source - kPerWord >= runs.readable_begin &&
      source + (count_b - 1) * runs.stride_b + count_a + kPerWord <= runs.readable_end) {
    const int pitch = from.flat ? static_cast<int>(from.stride) : runs.pitch;
    const int end = (count_b - 1) * runs.pitch + count_a;
    from.for_each_word(source, [&](int run, int place) {
      if (!from.flat && place >= count_a) return;
      const T* word = source + run * from.stride + place;
#pragma unroll 4
      for (int at = run * pitch + place; at < end; at += from.step * pitch) {
        copy_word_async(staged + at, word);
        word += from.step * from.stride;
      }
    });
  } else {
#pragma unroll 4
    for (int index = threadIdx.x; index < count_a * count_b; index += kRunThreads) {
      const int a = index % count_a, b = index / count_a;
      staged[b * runs.pitch + a] = b < present ? source[b * runs.stride_b + a] : 0;
    }
  }
  await_copies();
  __syncthreads();

  // Elements are numbered a * tile_b + b. One outside its run gets a number past the end.
  const int rows = to.flat ? kPerWord : 1;  // of a run
  const uint32_t end = count_a * tile_b;
  to.for_each_word(target, [&](int run, int place) {
    const T* cell[kPerWord];
    uint32_t number[kPerWord];
#pragma unroll
    for (int e = 0; e < kPerWord; ++e) {
      const int index = run * rows * tile_b + place + e;
      const int a = runs.by_tile_b(index + kPerWord * tile_b) - kPerWord;
      cell[e] = staged + (index - a * tile_b) * runs.pitch + a;
      number[e] = to.flat || (place + e >= 0 && place + e < count_b) ? index : end;
    }
    T* word = target + run * to.stride + place;
    int a = 0;
#pragma unroll 2
    for (int done = 0; run * rows * tile_b + done + (to.flat ? place : 0) < static_cast<int>(end);
         done += to.step * rows * tile_b, a += to.step * rows, word += to.step * to.stride) {
      if (number[0] + done < end && number[kPerWord - 1] + done < end) {
        uint32_t bits = 0;
#pragma unroll
        for (int e = 0; e < kPerWord; ++e) bits |= uint32_t{cell[e][a]} << (8 * sizeof(T) * e);
        *reinterpret_cast<uint32_t*>(word) = bits;
        continue;
      }
#pragma unroll
      for (int e = 0; e < kPerWord && kPerWord > 1; ++e) {
        if (number[e] + done < end) word[e] = cell[e][a];
      }
    }
  });
}

}  // namespace

void launch_runs(const Plan& plan, const Queue& queue) {
  const Problem& problem = plan.problem;
  const int per_word = kWordBytes / problem.element_bytes;
  const Dim<2>&a = problem.dims[plan.turned], &b = problem.dims[0];
  const int tile_a = plan.source_side, tile_b = plan.target_side;
  const auto side = [&](bool flat, int64_t stride, int length, int flat_length) {
    return flat ? Side(true, flat_length, flat_length, per_word)
                : Side(false, stride, length, per_word);
  };
  const Side from = side(tile_a == a.size && b.stride[kSource] == a.size, b.stride[kSource], tile_a,
                         kRunThreads * per_word);
  const Side to = side(tile_b == b.size && a.stride[kTarget] == b.size, a.stride[kTarget], tile_b,
                       tile_b * per_word);
  // Rows keep their place within a word, share no word, and are an odd number of words apart.
  const int spaced = (ceil_div(tile_a + 2 * (per_word - 1), per_word) | 1) * per_word;
  const int pitch = from.flat ? tile_a : spaced + static_cast<int>(from.stride % per_word);

  // Tiles that share cache lines on either side run together.
  Dims<4> corners;
  for (const Dim<2>& dim : problem.dims) {
    const int tile = &dim == &a ? tile_a : &dim == &b ? tile_b : 1;
    corners.push_back({ceil_div(dim.size, tile),
                       {dim.stride[kSource] * tile, dim.stride[kTarget] * tile,
                        &dim == &a ? tile : 0, &dim == &b ? tile : 0}});
  }
  std::ranges::sort(corners, {},
                    [](const auto& dim) { return std::min(dim.stride[0], dim.stride[1]); });
  const Runs runs{problem.source,
                  problem.readable_begin,
                  problem.readable_end,
                  problem.target,
                  a.size,
                  b.size,
                  problem.present,
                  b.stride[kSource],
                  tile_a,
                  pitch,
                  SmallDivider(tile_b),
                  from,
                  to,
                  Indexer<4>(merged(corners), queue.limits)};
  const Grid grid{count_of(corners), kRunThreads,
                  tile_b * pitch * problem.element_bytes + 2 * kWordBytes};
  if (problem.element_bytes == 1) return launch<reorder_runs_kernel<uint8_t>>(queue, grid, runs);
  if (problem.element_bytes == 2) return launch<reorder_runs_kernel<uint16_t>>(queue, grid, runs);
  launch<reorder_runs_kernel<uint32_t>>(queue, grid, runs);
}

}  // namespace hipgrad::hip::reorder
