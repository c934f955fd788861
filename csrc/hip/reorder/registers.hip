// Copies and transposes whose sides are whole 16-byte vectors, and the general fallback.
//
// A thread loads a small tile as a few vectors, transposes the tile in registers, and stores the
// same number of vectors. A tile is square, or has a whole short dimension as one side (three
// colour channels, say), or is a single element. The tiles form a 2D grid, the "plane". Its first
// axis runs through the source's inner dimensions and its second axis through the target's, so that
// both the loads and the stores of a block are coalesced. Where odd rows are padded, a tile is one
// vector of the target, and is read from any address. The kernel is bound by memory bandwidth.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/reorder/readable.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

template <int kBytes>
struct alignas(kBytes) Chunk {
  using Word =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  Word word[kBytes / sizeof(Word)];

  // This copies word by word, because AMD's compiler would keep the destination of a whole-struct
  // copy in scratch memory instead of registers.
  HIPGRAD_DEVICE void copy(const Chunk& from) {
#pragma unroll
    for (size_t w = 0; w < kBytes / sizeof(Word); ++w) word[w] = from.word[w];
  }
};

struct Plane {
  Readable source;
  char* target;
  // The bytes from one of a tile's vectors to the next.
  int64_t source_stride, target_stride;
  // `present` is how many indices of the target's inner dimension exist in the source; the rest are
  // padded with zeros. With realigning, those indices count bytes. `writable` is how many of a
  // tile's vectors exist in the target.
  int64_t present, writable;
  int across_log2;  // log2 of a block's threads along the first axis
  int64_t first_count, second_count;
  Divider by_tiles;
  // For a position on its axis, each indexer gives the byte offsets in the source and the target,
  // and the index in the target's inner dimension.
  Indexer<3> first, second;
};

// Transposes a tile in registers, from kB rows of kA elements to kA rows of kB elements.
template <int kBytes, int kA, int kB, int kCount>
HIPGRAD_DEVICE auto turn(const Array<Chunk<kVectorBytes>, kCount>& tile) {
  constexpr int kWords = kVectorBytes / 4, kPiece = kBytes < 4 ? kBytes : 4;
  const auto word_at = [&](int byte) { return tile[byte / kVectorBytes].word[byte / 4 % kWords]; };
  const auto origin = [](int byte) {
    const int element = byte / kBytes;
    return (element % kB * kA + element / kB) * kBytes + byte % kBytes;
  };
  // Packs two pieces of kPiece bytes into the low end of a word. They are the pieces that belong at
  // byte offsets `low` and `high` of the transposed tile.
  const auto pair = [&](int low, int high) {
    const int a = origin(low) % 4, b = origin(high) % 4 + 4;
    const int selector = kPiece == 1 ? a | b << 4 : a | (a + 1) << 4 | b << 8 | (b + 1) << 12;
    return select_bytes(word_at(origin(low)), word_at(origin(high)), selector);
  };
  Array<Chunk<kVectorBytes>, kCount> transposed;
#pragma unroll
  for (int w = 0; w < kCount * kWords; ++w) {
    const int at = 4 * w;
    transposed[w / kWords].word[w % kWords] =
        kPiece == 4   ? word_at(origin(at))
        : kPiece == 2 ? pair(at, at + 2)
                      : select_bytes(pair(at, at + 1), pair(at + 2, at + 3), 0x5410);
  }
  return transposed;
}

// A tile of one element would leave a thread too few loads in flight, so a thread takes several.
template <int kA, int kB>
inline constexpr int kTilesPerThread = kA * kB == 1 ? 4 : 1;

// The first `present` bytes at an address with 16-bit alignment, followed by zeros.
class PaddedLoad {
 public:
  HIPGRAD_DEVICE void start(const Plane& plane, const char* source, int present) {
    source_ = source;
    present_ = present;
    is_wide_ = present > 0 && plane.source.allows_load(source - plane.source.data, present);
    if (is_wide_) load_.start(source, present);
  }

  HIPGRAD_DEVICE Chunk<kVectorBytes> finish() const {
    Chunk<kVectorBytes> vector{};
    if (is_wide_) {
      const auto words = bit_cast<Array<uint32_t, 4>>(load_.bytes());
#pragma unroll
      for (int w = 0; w < 4; ++w) vector.word[w] = words[w] & low_bytes_mask(present_ - 4 * w);
    } else if (present_ > 0) {
#pragma unroll
      for (int half = 0; half < kVectorBytes / 2; ++half) {
        if (2 * half >= present_) break;
        const uint32_t bits = reinterpret_cast<const uint16_t*>(source_)[half];
        vector.word[half / 2] |= bits << (half % 2 * 16);
      }
    }
    return vector;
  }

 private:
  UnalignedLoad load_{};
  const char* source_ = nullptr;
  int present_ = 0;
  bool is_wide_ = false;
};

// A tile is kA elements along the source's inner dimension by kB along the target's.
template <int kBytes, int kA, int kB, bool kRealigns>
HIPGRAD_KERNEL(kThreads, 2)
reorder_registers_kernel(Slice<kThreads> slice, Plane plane) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kThreadsLog2 = log2_of(kThreads);
  constexpr int kTiles = kTilesPerThread<kA, kB>;
  constexpr int kCount = kA < kB ? kA : kB;
  using Loaded = Chunk<kA * kB == 1 ? kBytes : kVectorBytes>;
  const int thread = threadIdx.x, down = kThreads >> plane.across_log2;
  const Divider::Result position = plane.by_tiles(block.index);

  // Where possible, threads are rearranged so that a wave is 8 tiles wide. The wave then reads
  // whole cache lines and writes whole sectors.
  int x = thread & ((1 << plane.across_log2) - 1), y = thread >> plane.across_log2;
  if (kA == kB && kA > 1 && plane.across_log2 > 3) {
    x = (thread & 7) | (thread >> (kThreadsLog2 - plane.across_log2) & ~7);
    y = thread >> 3 & (down - 1);
  }
  const int64_t first = (position.remainder << plane.across_log2) + x;
  const int64_t second = position.quotient * down * kTiles + y;
  const auto exists = [&](int t) {
    return first < plane.first_count && second + t * down < plane.second_count;
  };
  const auto base = plane.first(exists(0) ? first : 0);

  Array<Loaded, kCount> tiles[kTiles] = {};
  char* targets[kTiles] = {};
  [[maybe_unused]] PaddedLoad realigning[kTiles];
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    if (!exists(t)) continue;
    const auto offsets = plane.second(second + t * down);
    const char* source = plane.source.data + base[kSource] + offsets[kSource];
    targets[t] = plane.target + base[kTarget] + offsets[kTarget];
    const int present =
        count_below(base[2] + offsets[2], plane.present, kRealigns ? kBytes : kCount);
    if constexpr (kRealigns) {
      realigning[t].start(plane, source, present);
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k, source += plane.source_stride) {
        if (k < present) tiles[t][k].copy(Loaded(*reinterpret_cast<const Loaded*>(source)));
      }
    }
  }
  if constexpr (kRealigns) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) tiles[t][0].copy(realigning[t].finish());
  }
  if constexpr (kCount > 1) tiles[0] = turn<kBytes, kA, kB, kCount>(tiles[0]);

  if constexpr (kB < kA) {
    // A thread's vectors are adjacent in the target, so storing them directly would not coalesce.
    // The block redistributes them through shared memory, so that each store writes whole sectors.
    // An odd pitch avoids bank conflicts.
    constexpr int kPitch = kCount | 1;
    struct Shared {
      Loaded vectors[kThreads * kPitch];
      char* targets[kThreads];
    };
    Shared& dealt = shared<Shared>();
    dealt.targets[thread] = targets[0];
#pragma unroll
    for (int k = 0; k < kCount; ++k) dealt.vectors[thread * kPitch + k] = tiles[0][k];
    block_sync();
#pragma unroll
    for (int round = 0; round < kCount; ++round) {
      const int owner = (round * kThreads + thread) / kCount,
                k = (round * kThreads + thread) % kCount;
      auto* target = reinterpret_cast<Loaded*>(dealt.targets[owner]);
      if (target != nullptr) target[k] = dealt.vectors[owner * kPitch + k];
    }
  } else {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!exists(t) || k >= plane.writable) break;
        Loaded vector;
        vector.copy(tiles[t][k]);
        *reinterpret_cast<Loaded*>(targets[t] + k * plane.target_stride) = vector;
      }
    }
  }
}

// Assigns the dimensions to the plane's two axes. The axes take turns: the first axis takes the
// remaining dimension that is innermost in the source, and the second axis the one that is
// innermost in the target. The first axis stops once it is long enough for a block.
std::array<Dims<3>, 2> axes_of(Dims<3> dims) {
  // The remaining dimensions go to the outer end of the second axis, so that the blocks that run at
  // the same time cover contiguous ranges of both operands.
  const auto long_enough = [](int64_t count) {
    return count >= 64 || (count >= 16 && count % 8 == 0);
  };
  std::array<Dims<3>, 2> axes;
  std::erase_if(dims, [](const auto& dim) { return dim.size == 1; });
  for (size_t turn = kSource; !dims.empty(); turn = 1 - turn) {
    if (turn == kSource && long_enough(count_of(axes[turn])) && axes[kTarget].size() < kMaxRank) {
      continue;
    }
    const auto next = std::ranges::min_element(dims, {}, [&](const auto& dim) {
      return static_cast<uint64_t>(dim.stride[turn] - 1);  // a stride of 0 comes last
    });
    axes[turn].push_back(*next);
    dims.erase(next);
  }
  return axes;
}

template <int kBytes, int kA, int kB, bool kRealigns = false>
void launch_plane(const Plan& plan, const Queue& queue) {
  constexpr int kSquareAcross = 16;
  const Problem& problem = plan.problem;
  const int bytes = problem.element_bytes, index_unit = kRealigns ? bytes : 1;
  Dims<3> dims;
  for (const auto& [size, stride] : problem.dims) {
    const int side = dims.empty() ? kB * kBytes / bytes : dims.size() == plan.transposed ? kA : 1;
    const int64_t index = dims.empty() && problem.present < size ? side * index_unit : 0;
    dims.push_back({ceil_div(size, side),
                    {stride[kSource] * side * bytes, stride[kTarget] * side * bytes, index}});
  }
  const auto [first, second] = axes_of(dims);

  // All threads of a block lie along the first axis if that axis is innermost in both operands.
  const bool straight =
      kA != kB || (kA == 1 && !first.empty() && first[0].stride[kTarget] <= kVectorBytes &&
                   first[0].size >= kSquareAcross);
  const int down = power_of_two_for(ceil_div(count_of(second), kTilesPerThread<kA, kB>),
                                    straight ? 1 : kThreads / kSquareAcross);
  int across = power_of_two_for(count_of(first), kThreads / down);
  while (across > kMaxWave && 8 * count_of(first) < 7 * round_up(count_of(first), across))
    across /= 2;
  const int64_t tiles = ceil_div(count_of(first), across);
  const int64_t blocks =
      tiles * ceil_div(count_of(second), kThreads / across * kTilesPerThread<kA, kB>);
  const Dim<2>& transposed = problem.dims[plan.transposed];
  const bool padded = problem.present < problem.dims[0].size;
  const Plane plane{Readable(problem),
                    static_cast<char*>(problem.target),
                    kA < kB ? kVectorBytes : problem.dims[0].stride[kSource] * kBytes,
                    transposed.stride[kTarget] * kBytes,
                    padded ? problem.present * index_unit : kVectorBytes,
                    transposed.size,
                    log2_of(across),
                    count_of(first),
                    count_of(second),
                    Divider(tiles, blocks, queue.limits),
                    Indexer<3>(first, queue.limits),
                    Indexer<3>(second, queue.limits)};
  launch<reorder_registers_kernel<kBytes, kA, kB, kRealigns>>(queue, {blocks, kThreads}, plane);
}

}  // namespace

void launch_registers(const Plan& plan, const Queue& queue) {
  if (plan.realigns) return launch_plane<kVectorBytes, 1, 1, true>(plan, queue);
  with_constant<1, 2, 4, 8, 16>(plan.problem.element_bytes, [&]<int kBytes>() {
    constexpr int kWide = kVectorBytes / kBytes;
    if (plan.source_side == plan.target_side) {
      return plan.source_side == 1 ? launch_plane<kBytes, 1, 1>(plan, queue)
                                   : launch_plane<kBytes, kWide, kWide>(plan, queue);
    }
    with_one_of<kNarrowSides>(std::min(plan.source_side, plan.target_side), [&]<int kNarrow>() {
      if constexpr (kNarrow < kWide) {
        plan.source_side == kNarrow ? launch_plane<kBytes, kNarrow, kWide>(plan, queue)
                                    : launch_plane<kBytes, kWide, kNarrow>(plan, queue);
      }
    });
  });
}

}  // namespace hipgrad::hip::reorder
