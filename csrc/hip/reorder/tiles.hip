// Transposes of any alignment, where both operands have long contiguous runs.
//
// The problem is a batch of matrices (see Tiling). A block loads a tile's rows from the source into
// shared memory, and realigns them on the way. A thread then gathers vectors of one column, and
// stores them. The kernel is bound by memory bandwidth.
//
// Writing part of a sector is slow, so the tile is skewed: each column starts at a sector of the
// target, up to `halo` rows before the tile's nominal start. Rows before a matrix's first one are
// the last rows of the column that precedes this one in the target.
#include "hip/common/indexer.h"
#include "hip/reorder/convert.h"
#include "hip/reorder/readable.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

constexpr int kRowVectors = kTileRowBytes / kVectorBytes;
constexpr int64_t kOdd = int64_t{1} << 62;  // marks a row's offset (see load_rows())

using Words = Vector<uint32_t, 4>;

// The values of the indexers. Offsets are in bytes.
enum Value : uint8_t { kInTarget, kInNext, kInSource, kRow, kColumn };

struct Tiles {
  Readable source;
  char* target;
  int64_t rows, columns;  // of a matrix
  int own_rows, halo, tile_columns;
  bool is_aligned;  // whether each row of a tile starts at a vector of the source
  // The size of the target's dimension that follows the rows, and its stride in the source. The
  // value kInNext is an index of that dimension.
  int64_t next_size, next_stride;
  Indexer<1, kTileRank> row;
  Indexer<2, kTileRank> column;
  Indexer<5> tile;
};

// A vector of the elements read(0), read(1) and so on. If `swapped`, those of each pair trade
// places.
template <class Bits, class Read>
HIPGRAD_DEVICE Words pack(Read read, bool swapped = false) {
  Words vector;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    if constexpr (sizeof(Bits) == 1) {
      vector.word[w] = select_bytes(select_bytes(read(4 * w), read(4 * w + 1), 0x40),
                                    select_bytes(read(4 * w + 2), read(4 * w + 3), 0x40),
                                    swapped ? 0x4501 : 0x5410);
    } else if constexpr (sizeof(Bits) == 2) {
      vector.word[w] = select_bytes(read(2 * w), read(2 * w + 1), swapped ? 0x1054 : 0x5410);
    } else if constexpr (sizeof(Bits) == 4) {
      vector.word[w] = read(w);
    } else {
      vector.word[w] = read(w / 2) >> w % 2 * 32;
    }
  }
  return vector;
}

// A byte of the tile in shared memory. The halves of each odd row are swapped, so that two lanes
// can read one column without a bank conflict.
HIPGRAD_DEVICE char* staged(int row, int byte) {
  return dynamic_shared() + row * kTileRowBytes + (byte ^ (row & 1) * (kTileRowBytes / 2));
}

// Stages the first `row_bytes` of each row. `starts` has the rows' offsets in the source, less
// kOdd for an "odd" row, which is read element by element. Those are the rows near an end of the
// source, and those of the preceding column, whose alignment differs from the others'.
template <class Bits>
HIPGRAD_DEVICE void load_rows(const Tiles& tiles, const int64_t* starts, int rows, int row_bytes,
                              bool has_odd_rows) {
  constexpr int kDown = kThreads / kRowVectors, kBatch = kCopiesAsync ? 2 : 4;
  const int along = threadIdx.x % kRowVectors * kVectorBytes, first = threadIdx.x / kRowVectors;
  const char* const source = tiles.source.data;
  const auto slot = [&](int down) {
    return reinterpret_cast<Words*>(staged(first, along) + down * kTileRowBytes);
  };
  const auto skew_of = [&](int64_t start) { return address_in(source + start) % kVectorBytes; };
  char* const unshifted = dynamic_shared() + first * kTileRowBytes + along;

  // Asynchronous copies fetch the aligned vectors around each row, which are shifted afterwards.
  if constexpr (kCopiesAsync) {
    char* const landing = tiles.is_aligned ? staged(first, along) : unshifted;
#pragma unroll 4
    for (int down = 0; first + down < rows; down += kDown) {
      const int64_t start = starts[first + down];
      const int at = along - skew_of(start);
      if (start >= 0 && at < row_bytes)
        copy_async(landing + down * kTileRowBytes, source + start + at);
    }
  }
#pragma unroll 1
  for (int down = 0; has_odd_rows && first + down < rows; down += kDown) {
    const int64_t start = starts[first + down];
    if (start >= 0) continue;
    *slot(down) = pack<Bits>([&](int e) {
      const int64_t offset = start + kOdd + along + e * int{sizeof(Bits)};
      return tiles.source.holds(offset) ? *reinterpret_cast<const Bits*>(source + offset) : Bits{};
    });
  }
  if constexpr (kCopiesAsync) {
    await_copies();
    wave_sync();
  }
#pragma unroll 1
  for (int done = 0; done < rows && !(kCopiesAsync && tiles.is_aligned); done += kBatch * kDown) {
    UnalignedLoad loads[kBatch];
    bool loaded[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int down = done + b * kDown;
      const int64_t start = starts[std::min(first + down, rows - 1)];
      loaded[b] = first + down < rows && start >= 0 && along < row_bytes;
      const int present = std::min(row_bytes - along, +kVectorBytes);
      if constexpr (!kCopiesAsync) {
        // Behind a branch, a load would wait for the one before it.
        loads[b].start(source + (loaded[b] ? start + along : 0), present);
      } else if (loaded[b]) {
        loads[b].start(unshifted + down * kTileRowBytes + skew_of(start), present);
      }
    }
    if constexpr (kCopiesAsync) wave_sync();
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (loaded[b]) *slot(done + b * kDown) = bit_cast<Words>(loads[b].bytes());
    }
  }
}

template <class Bits>
HIPGRAD_KERNEL(kThreads, kCopiesAsync ? 6 : 4)
reorder_tiles_kernel(Slice<kThreads> slice, Tiles tiles) {
  const Block block = slice.wait_and_group_by_chiplet();
  constexpr int kBytes = sizeof(Bits), kWidth = kVectorBytes / kBytes;
  constexpr int kColumns = kTileRowBytes / kBytes, kSector = kSectorBytes / kBytes;
  const auto corner = tiles.tile(block.index);
  const int64_t first_row = corner[kRow] - tiles.halo;
  const int rows = count_below(first_row, tiles.rows, tiles.own_rows + tiles.halo);
  const int columns = count_below(corner[kColumn], tiles.columns, tiles.tile_columns);

  auto* starts =
      reinterpret_cast<int64_t*>(dynamic_shared() + (tiles.own_rows + tiles.halo) * kTileRowBytes);
  bool is_odd = false;
  if (static_cast<int>(threadIdx.x) < rows) {
    const int64_t row = first_row + threadIdx.x;
    const int64_t wrapped = row < 0 ? std::max<int64_t>(row + tiles.rows, 0) : row;
    const int64_t start =
        corner[kInSource] + tiles.row(wrapped)[0] - (row < 0 ? tiles.next_stride : 0);
    is_odd = row < 0 || !tiles.source.allows_load(start, columns * kBytes);
    starts[threadIdx.x] = is_odd ? start - kOdd : start;
  }
  load_rows<Bits>(tiles, starts, rows, columns * kBytes, block_sync_any(is_odd));

  // Two lanes store the halves of a sector. The next lanes have a column in the next bank.
  constexpr int kPerBank = std::max(4 / kBytes, 1), kBanks = kColumns / kPerBank;
  const int half = threadIdx.x % 2, group = threadIdx.x / 2;
  const int column = group % kBanks * kPerBank + group % kColumns / kBanks;
  const auto place = tiles.column(corner[kColumn] + std::min(column, columns - 1));
  Bits* const target =
      reinterpret_cast<Bits*>(tiles.target + corner[kInTarget] + place[kInTarget]) + first_row;
  const auto skew_at = [&](int row) {
    return static_cast<int>(address_in(target + row) % kSector);
  };

  // A sector that holds the end of one column and the start of the next belongs to the latter.
  const int64_t next = corner[kInNext] + place[kInNext];
  const int first = tiles.halo - skew_at(tiles.halo);
  const int begin = corner[kRow] == 0 && next == 0 ? tiles.halo : first;
  const int end =
      std::min(first + tiles.own_rows, next + 1 < tiles.next_size ? rows - skew_at(rows) : rows);
  block_sync();
  if (column >= columns) return;

  // The second lane reads small elements with each pair swapped, and so from the other banks.
  constexpr int kStep = kThreads / kColumns * kWidth;
  const int swap = kBytes < 4 ? half : 0;
  int row = first + (group / kColumns * 2 + half) * kWidth;
  const char* even = staged(row + swap, column * kBytes);
  const char* odd = staged(row + 1 - swap, column * kBytes);
#pragma unroll 1
  for (; row < end; row += kStep, even += kStep * kTileRowBytes, odd += kStep * kTileRowBytes) {
    if (row >= begin && row + kWidth <= end) {
      const auto read = [&](int e) {
        return *reinterpret_cast<const Bits*>((e % 2 == 0 ? even : odd) +
                                              e / 2 * 2 * kTileRowBytes);
      };
      pack<Bits>(read, swap).store_global(reinterpret_cast<uint32_t*>(target + row));
      continue;
    }
#pragma unroll 1
    for (int at = std::max(row, begin); at < std::min(row + kWidth, end); ++at)
      target[at] = *reinterpret_cast<const Bits*>(staged(at, column * kBytes));
  }
}

}  // namespace

void launch_tiles(const Plan& plan, const Queue& queue) {
  const Problem& problem = plan.problem;
  const Tiling& tiling = plan.tiling;
  const int bytes = problem.element_bytes;
  const int next = static_cast<int>(tiling.row_dims.size());
  const auto values_of = [&](const std::vector<int>& chosen) {
    Dims<5> dims;
    for (const int d : chosen) {
      const auto& [size, stride] = problem.dims[d];
      dims.push_back(
          {size,
           {stride[kTarget] * bytes, tiling.wraps && d == next ? 1 : 0, stride[kSource] * bytes}});
    }
    return dims;
  };
  const Dims<5> rows = values_of(tiling.row_dims), columns = values_of(tiling.column_dims);
  // Neighbouring tiles share cache lines. The shorter side goes first, so that all run close in
  // time.
  Dims<5> grid{
      {ceil_div(count_of(columns), tiling.columns),
       {0, 0, tiling.columns * bytes, 0, tiling.columns}},
      {ceil_div(count_of(rows) + tiling.halo, tiling.own_rows), {0, 0, 0, tiling.own_rows, 0}}};
  if (grid[1].size < grid[0].size) std::swap(grid[0], grid[1]);
  std::ranges::copy(values_of(tiling.batch_dims), std::back_inserter(grid));

  const Tiles tiles{Readable(problem),
                    static_cast<char*>(problem.target),
                    count_of(rows),
                    count_of(columns),
                    tiling.own_rows,
                    tiling.halo,
                    tiling.columns,
                    tiling.is_aligned,
                    tiling.wraps ? problem.dims[next].size : 1,
                    tiling.wraps ? problem.dims[next].stride[kSource] * bytes : 0,
                    {strides_of<1>(rows, {kInSource}), queue.limits},
                    {strides_of<2>(columns, {kInTarget, kInNext}), queue.limits},
                    {merged(grid), queue.limits}};
  const int shared_bytes = (tiling.own_rows + tiling.halo) * kStagedRowBytes;
  with_bits(bytes, [&]<class Bits>(Tag<Bits>) {
    launch<reorder_tiles_kernel<Bits>>(queue, {count_of(grid), kThreads, shared_bytes}, tiles);
  });
}

}  // namespace hipgrad::hip::reorder
