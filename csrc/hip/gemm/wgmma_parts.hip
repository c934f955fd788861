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
#define KNOB_FENCE 0
#endif
#ifndef KNOB_NARROW
#define KNOB_NARROW 1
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
constexpr int kSide = Shape::kRows, kStages = 3;
constexpr int kConsumerRegisters = 208, kProducerRegisters = 88;

template <bool kKMajor>
using Floats = OperandTile<float, kSide, kPartsDepth, kKMajor>;
using PartsOfB = Parts<OperandTile<BFloat16, kSide, kPartsDepth, true>, kFloatParts>;

// Shared memory has a ring of the parts of B, a ring of the floats of A and B, and an epilogue
// buffer for each consumer wave, which holds half of that wave's rows.
struct Memory {
  static constexpr int kFloatBytes = std::max(Floats<true>::kBytes, Floats<false>::kBytes);
  static constexpr int kBufferRows = 8, kBufferPitch = kSide + 4;
  static constexpr int kFloats = kStages * PartsOfB::kBytes;
  static constexpr int kBuffers = kFloats + kStages * 2 * kFloatBytes;
  static constexpr int kBytes =
      kBuffers + kConsumers / kMinWave * kBufferRows * kBufferPitch * sizeof(float);

  static HIPGRAD_DEVICE int next(int slot) { return slot + 1 == kStages ? 0 : slot + 1; }

  static HIPGRAD_DEVICE PartsOfB parts(int slot) {
    return {dynamic_shared() + slot * PartsOfB::kBytes};
  }
  static HIPGRAD_DEVICE float* a(int slot) { return at(kFloats + slot * kFloatBytes); }
  static HIPGRAD_DEVICE float* b(int slot) { return a(kStages + slot); }
  static HIPGRAD_DEVICE float* buffer() {
    return at(kBuffers) + wave_id() * kBufferRows * kBufferPitch;
  }

 private:
  static HIPGRAD_DEVICE float* at(int offset) {
    return reinterpret_cast<float*>(dynamic_shared() + offset);
  }
};

// A block takes the tiles first, first + step, ... that are below `end`.
struct TileRange {
  uint32_t first, step, end;
};

// Calls `f` with the floats at `data`, in the orientation that they have in `source`.
template <class F>
HIPGRAD_DEVICE void with_floats(const Source<float>& source, float* data, F f) {
  source.k_major ? f(Floats<true>{{data}}) : f(Floats<false>{{data}});
}

// The producer's position in one operand.
struct OperandStep {
  const float* first;
  int extent, rest;  // `rest` is how much of the tile's K is left, and is not positive at the end

  HIPGRAD_DEVICE bool exists() const { return rest > 0; }

  HIPGRAD_DEVICE void copy(const Source<float>& source, float* target) const {
    if (!exists()) return;
    with_floats(source, target, [&]<class F>(F floats) {
      TileLoader<F, kWarpgroup>(threadIdx.x % kWarpgroup)
          .issue(floats, source.view<F>(first, extent, std::min(rest, +kPartsDepth)));
    });
  }

  HIPGRAD_DEVICE void advance(const Source<float>& source) {
    first += kPartsDepth * (source.k_major ? source.step : source.line_stride);
    rest -= kPartsDepth;
  }
};

// Each thread of the producer takes one column.
template <class F>
HIPGRAD_DEVICE void split_b(F floats, PartsOfB parts) {
  constexpr int kWidth = kVectorWidth<BFloat16>;
  const uint32_t column = threadIdx.x % kWarpgroup;
  Array<Vector<float, kWidth>, kPartsDepth / kWidth> values;
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kWidth) {
    const float* source = floats.cell(column, k);
    values[k / kWidth] = F::kKMajor ? Vector<float, kWidth>::load(source)
                                    : Vector<float, kWidth>::gather(source, F::kPitch);
  }
#pragma unroll
  for (int k = 0; k < kPartsDepth; k += kWidth) {
    const auto split = scaled_parts(values[k / kWidth].values());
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

HIPGRAD_DEVICE void produce(const Args& args, TileRange tiles) {
  // The copies of A are a step behind those of B.
  OperandStep a{}, b{}, previous_a{};
  OutputTile tile;
  // Bit i says whether B was copied i iterations ago.
  uint32_t copied = 0;
  int slot = 0;
#pragma unroll 1
  do {
    if (!b.exists() && tiles.first < tiles.end) {
      tile = tile_of({tiles.first}, args);
      const OuterBatch::Offsets outer = args.outer.offsets(tile.entry);
      const int64_t begin = args.begin_of(tile.split);
      const int length = args.length_of(tile.split);
      a = {args.a.data + (outer.a + args.a.offset(tile.entry, tile.row, begin)), tile.rows, length};
      b = {args.b.data + (outer.b + args.b.offset(tile.entry, tile.column, begin)), tile.columns,
           length};
      tiles.first += tiles.step;
    }
    const int next = Memory::next(slot);
    previous_a.copy(args.a, Memory::a(Memory::next(next)));
    b.copy(args.b, Memory::b(slot));
    if (KNOB_PREFETCH && b.exists() && b.rest <= kPartsDepth) prefetch_bias(args.epilogue, tile);
    copied = copied << 1 | (b.exists() ? 1 : 0);
    previous_a = a;
    a.advance(args.a);
    b.advance(args.b);
    if ((copied & 4) != 0)
      with_floats(args.b, Memory::b(next), [&](auto floats) { split_b(floats, Memory::parts(next)); });
    if (KNOB_FENCE == 0) publish_to_wgmma();
    await_copies<1>();
    block_sync();
    slot = next;
  } while ((copied & 7) != 0);
}

// The rows of each group of eight are permuted, so that a wave reads its fragments of A without
// bank conflicts.
HIPGRAD_DEVICE uint32_t row_in_memory(uint32_t row) { return row / 8 * 8 + row % 4 * 2 + row / 4 % 2; }

template <class F>
struct PermutedRows : F {
  HIPGRAD_DEVICE float* cell(uint32_t row, uint32_t k) const {
    return F::cell(row_in_memory(row), k);
  }
};

template <class Product>
class Consumer {
 public:
  HIPGRAD_DEVICE explicit Consumer(const Args& args)
      : args_(args), is_second_(uniform(threadIdx.x / kWarpgroup) != 0) {
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) block_sync();
  }

  // Returns whether one of this thread's results is not finite.
  HIPGRAD_DEVICE bool compute(const OutputTile& tile) {
    const int steps = ceil_div(args_.length_of(tile.split), kPartsDepth);
    if (is_second_ && tile.rows <= kSide / 2) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, slot_ = Memory::next(slot_)) block_sync();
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

  HIPGRAD_DEVICE Fragments split_a() const {
    Array<Array<float, 8>, kHalves> values;
    with_floats(args_.a, Memory::a(slot_), [&]<class F>(F floats) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        values[half] =
            Unit::floats_of_a(PermutedRows<F>{floats}, Product::first_row(0), half * Unit::kDepth);
      }
    });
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
    for (int step = 0; step < steps; ++step, slot_ = Memory::next(slot_)) {
      const Fragments a = split_a();
      const WgmmaOperand<typename Product::B> b(Memory::parts(slot_)[0], 0);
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
            if (++index == kHandover && !is_second_) block_sync();
          }
        }
      });
      if (kHandover > 12 && !is_second_) block_sync();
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
    constexpr int kRows = Memory::kBufferRows, kPitch = Memory::kBufferPitch;
    const Epilogue<float>& epilogue = args_.epilogue;
    float* const buffer = Memory::buffer();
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
              buffer + row_in_memory(Unit::row(0)) * kPitch + j * kTileSide + Unit::column(e));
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
  bool is_second_;
  int slot_ = 0;
};

template <class S>
struct Totals : BlockProduct<BFloat16, S::kRows, S::kColumns, S::kThreads, true> {
  using B = PartsOfB::PartTile;
};

template <class S>
HIPGRAD_KERNEL(kAllThreads, 1)
gemm_wgmma_parts_kernel(Slice<kAllThreads> slice, TileArgs<S> args, uint32_t blocks,
                        uint32_t count) {
  const TileRange tiles{slice.wait_for_previous_kernel().index, blocks, count};
  if constexpr (!kHasWgmma) {
    stop_program("This architecture has another kernel for float32 products.");
  } else if (threadIdx.x >= kConsumers) {
    set_warpgroup_registers<kProducerRegisters, false>();
    produce(args, tiles);
    leave_block();
  } else {
    set_warpgroup_registers<kConsumerRegisters, true>();
    Consumer<Totals<S>> consumer(args);
    uint32_t failed = 0;  // a bit for each of the block's tiles
    static_assert(kMostTilesOfBlock <= 32);
#pragma unroll 1
    for (uint32_t index = tiles.first, bit = 1; index < tiles.end; index += tiles.step, bit <<= 1)
      failed |= consumer.compute(tile_of({index}, args)) ? bit : 0;
#pragma unroll 1
    for (uint32_t index = tiles.first; block_sync_any(failed != 0); index += tiles.step, failed >>= 1) {
      if (block_sync_any((failed & 1) != 0)) compute_tile<Loops::kOne>(args, tile_of({index}, args));
    }
  }
}

template <class S>
void launch_shape(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  if constexpr (kHasLargeTiles) {
    launch<gemm_wgmma_parts_kernel<S>>(queue, {plan.blocks, kAllThreads, Memory::kBytes},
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
