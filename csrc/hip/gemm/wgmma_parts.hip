// float32 products with WGMMA, with the arithmetic of float_parts.h.
//
// The kernel is persistent and warp-specialized. The producer warpgroup copies both operands to
// shared memory as float32, and splits B into parts there. Each of two consumer warpgroups takes 64
// rows of the tile, and splits A in registers, since shared memory has no bandwidth for its parts.
// The consumers take turns on the matrix cores (ping-pong), and the producer runs ahead into the
// block's next tile. It is bound by the matrix cores, or by the power that they draw.
//
// The block has one barrier in each step. Between barriers t - 1 and t:
//
//   the producer         starts the copies of A(t + 2) and B(t + 3), and splits B(t + 1)
//   the first consumer   adds up step t - 1, splits A(t), and multiplies step t
//   the second consumer  multiplies step t - 1, adds it up, and splits A(t)
#include "hip/gemm/float_parts.h"

#ifndef KNOB_HANDOVER
#define KNOB_HANDOVER 10
#endif
#ifndef KNOB_FENCE
#define KNOB_FENCE 1
#endif
#ifndef KNOB_NARROW
#define KNOB_NARROW 1
#endif
#ifndef KNOB_SKIP
#define KNOB_SKIP 0
#endif
#ifndef KNOB_PREFETCH
#define KNOB_PREFETCH 1
#endif

namespace hipgrad::hip::gemm {
namespace {

// The consumers compute a tile again in this shape.
using Shape = TileShape<float, Size::kMedium, false>;
using Args = TileArgs<Shape>;

constexpr int kWarpgroup = 128, kConsumers = Shape::kThreads, kAllThreads = kConsumers + kWarpgroup;
constexpr int kSide = Shape::kRows, kAhead = 3;
constexpr int kConsumerRegisters = 192, kProducerRegisters = 120;

// A step of one operand as float32, in the orientation that it has in global memory. Padded lines
// would make the copies fetch half of their sectors twice. So the vectors of a line are permuted
// by an XOR instead, with which fragments and whole columns are read without bank conflicts.
template <bool kIsKMajor>
struct Floats {
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kLines = kKMajor ? kSide : kPartsDepth;
  static constexpr int kLength = kKMajor ? kPartsDepth : kSide, kPitch = kLength;

  float* data;

  // Element `along` of line `line + down`. A constant `down` mostly becomes an immediate.
  HIPGRAD_DEVICE float* at(uint32_t line, uint32_t along, uint32_t down = 0) const {
    const uint32_t near = line + down % 8;
    const uint32_t turn = kKMajor ? near % 4 * 2 + near / 4 % 2 : near & 6;
    return data + (near * kLength + (along ^ turn * kVectorWidth<float>)) + down / 8 * 8 * kLength;
  }
  HIPGRAD_DEVICE float* cell(uint32_t index, uint32_t k) const {
    return kKMajor ? at(index, k) : at(k, index);
  }
};

using PartsOfB = Parts<OperandTile<BFloat16, kSide, kPartsDepth, true>, kFloatParts>;

// A position in a ring buffer of kSlots slots, which starts at byte kBegin of shared memory.
template <int kBegin, int kSlots, int kSlotBytes>
struct Ring {
  static constexpr int kEnd = kBegin + kSlots * kSlotBytes;

  int offset;

  // The slot of this step. The pipeline's prologue has negative steps.
  static HIPGRAD_DEVICE Ring at(int step) { return {kBegin + (step + kSlots) % kSlots * kSlotBytes}; }

  // Returns the slot, and moves on to the next.
  template <class T>
  HIPGRAD_DEVICE T* take() {
    char* const slot = dynamic_shared() + offset;
    offset = offset + kSlotBytes == kEnd ? kBegin : offset + kSlotBytes;
    return reinterpret_cast<T*>(slot);
  }
};

// Shared memory has three rings, and then an epilogue buffer for each consumer wave, which holds
// half of that wave's rows.
constexpr int kFloatBytes = kSide * kPartsDepth * sizeof(float);
using RingOfParts = Ring<0, kAhead, PartsOfB::kBytes>;
using RingOfB = Ring<RingOfParts::kEnd, kAhead, kFloatBytes>;
using RingOfA = Ring<RingOfB::kEnd, kAhead + 1, kFloatBytes>;
constexpr int kBufferRows = 8, kBufferPitch = kSide + 8;
constexpr int kBufferBytes = kBufferRows * kBufferPitch * sizeof(float);
constexpr int kSharedBytes = RingOfA::kEnd + kConsumers / kMinWave * kBufferBytes;

// A block takes the tiles first, first + step, ... that are below `end`.
struct TileRange {
  uint32_t first, step, end;
};

// Copies an operand step by step. The producer has no instructions to spare, so what a TileLoader
// would compute in each step is computed once for a tile.
template <bool kKMajor>
class OperandCopier {
 public:
  using Target = Floats<kKMajor>;

  // A vector that a line ends in is copied element by element, and with it all others.
  HIPGRAD_DEVICE void start_tile(const Source<float>& source, const float* first, int extent,
                                 int length) {
    in_vectors_ = source.vectorized && (kKMajor ? length : extent) % kWidth == 0;
    const auto mine = in_vectors_ ? place<kWidth>() : place<1>();
    const int apart = (in_vectors_ ? kWidth : 1) * kWarpgroup / Target::kLength;
    copy_stride_ = apart * source.line_stride * sizeof(float);
    step_stride_ = kPartsDepth * (kKMajor ? source.step : source.line_stride) * sizeof(float);
    next_ = reinterpret_cast<const char*>(first + (mine[0] * source.line_stride + mine[1] * source.step));
    extent_ = extent - mine[kKMajor ? 0 : 1];
    depth_ = length - mine[kKMajor ? 1 : 0];
  }

  HIPGRAD_DEVICE void copy_step(Target target) {
    const int lines = (kKMajor ? depth_ : extent_) <= 0 ? 0 : kKMajor ? extent_ : depth_;
    in_vectors_ ? copy<kWidth>(target, lines) : copy<1>(target, lines);
    next_ += step_stride_;
    depth_ -= kPartsDepth;
  }

 private:
  static constexpr int kWidth = kVectorWidth<float>;

  // The first line of this thread, and where in each line its kCount elements are.
  template <int kCount>
  static HIPGRAD_DEVICE Array<int, 2> place() {
    constexpr uint32_t kAcross = Target::kLength / kCount;
    const uint32_t thread = threadIdx.x % kWarpgroup;
    return {static_cast<int>(thread / kAcross), static_cast<int>(thread % kAcross * kCount)};
  }

  template <int kCount>
  HIPGRAD_DEVICE void copy(Target target, int lines) const {
    constexpr int kApart = kWarpgroup * kCount / Target::kLength;
    const auto mine = place<kCount>();
    const char* source = next_;
#pragma unroll
    for (int down = 0; down < Target::kLines; down += kApart, source += copy_stride_)
      copy_async_if<kCount * sizeof(float)>(target.at(mine[0], mine[1], down), source, down < lines);
  }

  const char* next_;
  int64_t copy_stride_, step_stride_;  // in bytes
  int extent_, depth_;  // how much of the tile is left beyond this thread's first element
  bool in_vectors_;
};

// Each thread of the producer takes one column.
template <class F>
HIPGRAD_DEVICE void split_b(F floats, PartsOfB parts) {
  constexpr int kRun = F::kKMajor ? kVectorWidth<float> : 1, kWidth = kVectorWidth<BFloat16>;
  const uint32_t column = threadIdx.x % kWarpgroup;
  Array<Vector<float, kRun>, kPartsDepth / kRun> runs;
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kRun)
    runs[k / kRun] = Vector<float, kRun>::load(F::kKMajor ? floats.at(column, k) : floats.at(0, column, k));
  const auto values = bit_cast<Array<Array<float, kWidth>, kPartsDepth / kWidth>>(runs);
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kWidth) {
    const auto split = scaled_parts(values[k / kWidth]);
#pragma unroll
    for (int part = 0; part < kFloatParts; ++part) split[part].store(parts[part].cell(column, k));
  }
}

// The consumers would otherwise wait for memory at each row of a bias.
HIPGRAD_DEVICE void prefetch_bias(const Epilogue<float>& epilogue, const OutputTile& tile) {
  const int row = threadIdx.x % kWarpgroup;
  const auto cursor = epilogue.at(tile.split, tile.entry, tile.row + row, tile.column);
  if (cursor.adds_bias && epilogue.bias_column == 1 && row < (epilogue.bias_row == 0 ? 1 : tile.rows))
    prefetch_range(reinterpret_cast<const char*>(cursor.bias), tile.columns * sizeof(float));
}

template <bool kAKMajor, bool kBKMajor>
HIPGRAD_DEVICE void produce(const Args& args, TileRange tiles) {
  OperandCopier<kAKMajor> a;
  OperandCopier<kBKMajor> b;
  auto for_a = RingOfA::at(0);
  auto for_b = RingOfB::at(0), landed_b = RingOfB::at(1 - kAhead);
  auto for_parts = RingOfParts::at(1 - kAhead);
#pragma unroll 1
  for (bool drains = false; !drains; tiles.first += tiles.step) {
    // After the last tile, the pipeline drains with copies that read nothing.
    drains = tiles.first >= tiles.end;
    const OutputTile tile = tile_of({drains ? 0 : tiles.first}, args);
    const OuterBatch::Offsets outer = args.outer.offsets(tile.entry);
    const int64_t begin = args.begin_of(tile.split);
    const int length = drains ? 0 : args.length_of(tile.split);
    a.start_tile(args.a, args.a.data + (outer.a + args.a.offset(tile.entry, tile.row, begin)),
                 tile.rows, length);
    b.start_tile(args.b, args.b.data + (outer.b + args.b.offset(tile.entry, tile.column, begin)),
                 tile.columns, length);
    int steps = drains ? kAhead : ceil_div(length, kPartsDepth);
    if (KNOB_PREFETCH && !drains) prefetch_bias(args.epilogue, tile);
#pragma unroll 1
    do {
      a.copy_step({for_a.take<float>()});
      b.copy_step({for_b.take<float>()});
      split_b(Floats<kBKMajor>{landed_b.take<float>()}, {for_parts.take<char>()});
      if (KNOB_FENCE == 0) publish_to_wgmma();
      await_copies<1>();
      block_sync();
    } while (--steps > 0);
  }
  await_copies();
}

template <class Product, bool kAKMajor>
class Consumer {
 public:
  HIPGRAD_DEVICE explicit Consumer(const Args& args)
      : args_(args), is_second_(uniform(threadIdx.x / kWarpgroup) != 0) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) block_sync();
    load_a();
  }

  // Returns whether one of this thread's results is not finite.
  HIPGRAD_DEVICE bool compute(const OutputTile& tile) {
    const int steps = ceil_div(args_.length_of(tile.split), kPartsDepth);
    if (is_second_ && tile.rows <= kSide / 2) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        parts_.take<char>();
        block_sync();
        load_a();
      }
      return false;
    }
    Product totals;
    if (KNOB_NARROW && tile.columns <= kSide / 2) {
      add_steps<Product::kAcross / 2>(totals, steps);
    } else {
      add_steps<Product::kAcross>(totals, steps);
    }
    const bool failed = unscale(totals);
    write(totals, tile);
    return failed;
  }

 private:
  using Unit = typename Product::Unit;
  static constexpr int kHalves = kPartsDepth / Unit::kDepth;
  using Fragments = Array<Array<typename Unit::A, kFloatParts>, kHalves>;
  // The first consumer passes the barrier before this many of its 12 instructions have started, so
  // that the matrix cores never run out of work.
  static constexpr int kHandover = KNOB_HANDOVER;

  HIPGRAD_DEVICE void load_a() {
    const Floats<kAKMajor> floats{a_.take<float>()};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      values[half] = Unit::floats_of_a(floats, Product::first_row(0),
                                       half * Unit::kDepth);
    }
  }

  HIPGRAD_DEVICE Fragments split_a() const {
    Array<uint32_t, sizeof(Fragments) / 4> words = bit_cast<decltype(words)>(
        Array<decltype(scaled_parts(values[0])), kHalves>{scaled_parts(values[0]),
                                                          scaled_parts(values[1])});
    // No part may be computed between the WGMMA instructions.
#pragma unroll
    for (uint32_t& word : words.item) word = opaque(word);
    return bit_cast<Fragments>(words);
  }

  // Adds to the first kTiles tiles of each wave.
  template <int kTiles>
  HIPGRAD_DEVICE void add_steps(Product& totals, int steps) {
    Array<Accumulators<float>, kTiles> sums;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Fragments a = split_a();
      const WgmmaOperand<typename Product::B> b(PartsOfB{parts_.take<char>()}[0], 0);
      if (is_second_) block_sync();
      if (KNOB_FENCE == 1) publish_to_wgmma();
      wgmma_batch([&] {
        int index = 0;
#pragma unroll
        for (int order = kFloatParts - 1; order >= 0; --order) {
#pragma unroll
          for (int term = 0; term < (order + 1) * kHalves; ++term) {
            const int p = term / kHalves, half = term % kHalves;
            const uint64_t descriptor = b.descriptor(half * Unit::kDepth, order - p);
            index == 0 ? wgmma_multiply_fragment<kTiles, false>(sums, a[half][p], descriptor)
                       : wgmma_multiply_fragment<kTiles, true>(sums, a[half][p], descriptor);
            if (++index == kHandover) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
          }
        }
      });
      if (kHandover < 12) await_wgmma<1>(sums);
      if (!is_second_) block_sync();
      load_a();
      await_wgmma<0>(sums);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
#pragma unroll
        for (int e = 0; e < kLaneSums; ++e) totals.accumulators[0][j][e] += sums[j][e];
      }
    }
  }

  // Each wave writes whole rows through its own buffer.
  HIPGRAD_DEVICE void write(const Product& totals, const OutputTile& tile) const {
    constexpr int kRows = kBufferRows, kPitch = kBufferPitch;
    const Epilogue<float>& epilogue = args_.epilogue;
    float* const buffer = reinterpret_cast<float*>(dynamic_shared() + RingOfA::kEnd + wave_id() * kBufferBytes);
#pragma unroll
    for (int half = 0; half < kTileSide / kRows; ++half) {
      const int first = Product::first_row(0) + half * kRows;
      if (first >= tile.rows) break;
      wave_sync();
#pragma unroll
      for (int j = 0; j < Product::kAcross; ++j) {
#pragma unroll
        for (int e = 2 * half; e < kLaneSums; e += 4) {
          const auto& sums = totals.accumulators[0][j];
          Vector<float, 2>{sums[e], sums[e + 1]}.store(
              buffer + Unit::row(0) * kPitch + j * kTileSide + Unit::column(e));
        }
      }
      wave_sync();
      const auto write_columns = [&]<int kWidth>(engine::Index<kWidth> /*width*/) {
#pragma unroll 1
        for (int column = lane_id() * kWidth; column < tile.columns; column += kWave * kWidth) {
          const float* next = buffer + column - kPitch;
          epilogue.write_column<kWidth>(
              epilogue.at(tile.split, tile.entry, tile.row + first, tile.column + column),
              std::min(tile.rows - first, +kRows), 1,
              [&] { return Vector<float, kWidth>::load(next += kPitch).values(); });
        }
      };
      epilogue.vectorized ? write_columns(engine::Index<4>{}) : write_columns(engine::Index<1>{});
    }
  }

  const Args& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  Array<Array<float, 8>, kHalves> values;
  bool is_second_;
  RingOfA a_ = RingOfA::at(0);
  RingOfParts parts_ = RingOfParts::at(0);
};

template <class S>
struct Totals : BlockProduct<BFloat16, S::kRows, S::kColumns, S::kThreads, true> {
  using B = PartsOfB::PartTile;
};

// Returns a bit for each of the block's tiles, which is set if this thread's results are not finite.
template <class S, bool kAKMajor>
HIPGRAD_DEVICE uint32_t consume(const Args& args, TileRange tiles) {
  static_assert(kMostTilesOfBlock <= 32);
  Consumer<Totals<S>, kAKMajor> consumer(args);
  uint32_t failed = 0;
#pragma unroll 1
  for (uint32_t bit = 1; tiles.first < tiles.end; tiles.first += tiles.step, bit <<= 1)
    failed |= consumer.compute(tile_of({tiles.first}, args)) ? bit : 0;
  return failed;
}

template <class S>
HIPGRAD_KERNEL(kAllThreads, 1)
gemm_wgmma_parts_kernel(Slice<kAllThreads> slice, TileArgs<S> args, uint32_t blocks,
                        uint32_t count) {
  const auto range = [&] { return TileRange{slice.wait_for_previous_kernel().index, blocks, count}; };
  if constexpr (!kHasWgmma) {
    stop_program("This architecture has another kernel for float32 products.");
  } else if (threadIdx.x >= kConsumers) {
    set_warpgroup_registers<kProducerRegisters, false>();
    const TileRange tiles = range();
    if (args.a.k_major) {
      args.b.k_major ? produce<true, true>(args, tiles) : produce<true, false>(args, tiles);
    } else {
      args.b.k_major ? produce<false, true>(args, tiles) : produce<false, false>(args, tiles);
    }
    leave_block();
  } else {
    set_warpgroup_registers<kConsumerRegisters, true>();
    const TileRange tiles = range();
    uint32_t failed = args.a.k_major ? consume<S, true>(args, tiles) : consume<S, false>(args, tiles);
#pragma unroll 1
    for (uint32_t index = range().first; block_sync_any(failed != 0); index += tiles.step, failed >>= 1) {
      if (block_sync_any((failed & 1) != 0)) compute_tile<Loops::kOne>(args, tile_of({index}, args));
    }
  }
}

template <class S>
void launch_shape(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if constexpr (kHasLargeTiles) {
    launch<gemm_wgmma_parts_kernel<S>>(queue, {plan.blocks, kAllThreads, kSharedBytes},
                                       args_of<S>(problem, plan, workspace, queue.limits),
                                       plan.blocks, count_blocks<S>(problem, plan));
  }
}

}  // namespace

void launch_wgmma_parts(const Problem& problem, const Plan& plan, void* workspace,
                        const Queue& queue) {
  launch_shape<Shape>(problem, plan, workspace, queue);
}

}  // namespace hipgrad::hip::gemm
