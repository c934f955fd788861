// The tuning constants of every plan, with one table for each family of architectures. No value
// here affects a result's accuracy or a launch's legality. Only plans include this file, so a
// change rebuilds no kernel.
//
// The defaults were measured on an H100. To tune for another card, override them in its table at
// the end of this file.
#pragma once

#include <cstdint>

#include "hip/platform/runtime.h"

namespace hipgrad::hip {

struct DistanceTuning {
  // The cost model for splitting a sum over blocks. Its unit of time is one step of a tile, which
  // takes about a microsecond.
  int plenty_blocks_per_unit = 16;  // With this many, a partial last wave no longer matters.
  double exposed_blocks = 1;        // A compute unit waits for memory for this many blocks' time.
  double block_overhead = 0.5, second_launch = 2;
  double partial_bytes_per_step = 2e6;

  // Rough instruction counts, which choose between tiles and the strategies for few points.
  int tile_term = 2, tile_pair = 30, tile_weight = 24, tile_coordinate = 20;
  int lane_term = 10, lane_setup = 100, thread_term = 40, thread_setup = 100;
  int terms_per_lane = 16;         // A lane needs this many features to pay for its setup.
  int splittable_features = 1024;  // From here on, splits fill the card better than small tiles.

  // What a compute unit does in a cycle, and how much slower the gradient's tiles are than counted.
  double instructions_per_cycle = 80, bytes_per_cycle = 10, gradient_slowdown = 1.4;

  // Strips need this many pairs in a batch entry. With fewer points on a side, kSkinny is faster.
  int strip_pairs = 512, strip_points = 13;
  int strip_setup = 1000;  // a thread's instructions for one batch entry of the gradient
  // The gradient's sums are split for this many blocks, while each has this many pairs.
  int strip_blocks_per_unit = 12, strip_block_pairs = 16384;
  // From this many features on, matrix cores take half types with more than this many points a
  // side.
  int half_gram_features = 128, half_skinny_points = 20;
  int skinny_points_per_feature = 2;  // With more, the gradient's weights outweigh its terms.

  int blas_float64_features = 256;  // With more, enable() leaves p=2 to ATen's product.

  // Matrix cores take the distances if the direct kernels would need the time of this many
  // launches.
  double gram_launches = 4;
  // Large tiles need this many for each compute unit. With two parts, a block has a unit to itself,
  // and they also need more than this many features to hide its epilogue.
  int gram_large_tiles_per_unit = 2, gram_small_tile_features = 128;
  // The features are split for this many small tiles, while a point's parts have this many bytes.
  int gram_small_tiles_per_unit = 2, gram_split_bytes = 1024;
  // The gradient's cycles for a step, and for each product of 128 features in it. A block's start
  // and end count as some more steps.
  double gram_step_cycles = 1000, gram_product_cycles = 200, gram_block_steps = 4;
};

struct NeighbourTuning {
  // A smaller problem is bound by its launches, of which the windows need the fewest.
  int filter_terms_per_unit = 200'000;
  int direct_features = 8;  // With more, the filter runs on matrix cores.
  int skinny_queries = 20;  // Up to this many, the distances' kernels read the gallery only once.
  // What a group's summary costs, and what a refined point costs beside its features, in bytes
  // read.
  double summary_bytes = 48, refined_bytes = 32;
  // The same for a pair of a window, and for each of its features in float32.
  double window_pair_bytes = 16, window_feature_bytes = 0.08;
  int direct_blocks_per_unit = 8, gram_blocks_per_unit = 16;  // what the filters aim for
  // The matrix cores bound whole spans if the gallery has this many points for each byte refined.
  double span_points_per_byte = 16;
  int gram_least_steps = 8;            // A block needs this many to pay for filling its pipeline.
  int select_threads_per_unit = 1024;  // With fewer, a query gets more threads.
  // The direct filter takes over from a query that has to search more than one in this many groups.
  int hopeless_share = 8;
};

struct KernelSumsTuning {
  int busy_blocks = 4;            // A compute unit needs this many to hide their loads.
  int block_overhead = 48;        // what a block's start and end cost, in other points
  int most_chunked_columns = 96;  // With more columns of values, products on windows are faster.
  int window_threads_per_unit = 2048;  // A pass over a window is split until it has this many.
};

struct GemmTuning {
  // algo="auto" keeps a product up to this K, and gives a longer one to BLAS. A bias raises the
  // limit, because ATen passes over the result once more for it. These are fitted to the steps of
  // 1500 random products on an H100.
  struct LongestK {
    int plain, biased;
  };
  LongestK half_aligned{0, 512}, half_misaligned{256, 256};
  // kThreads also keeps a result of up to this many elements, whatever its K.
  struct Skinny {
    LongestK longest_k;
    int any_k_result;
  } half_skinny{{16, 32}, 16}, wide_skinny{{4, 16}, 128};
  // Aligned or padded operands, where cuBLAS meets rows that are not aligned and is slow.
  LongestK half_realigned{INT32_MAX, INT32_MAX};
  // Up to this side of the result, copies to aligned rows cost more than they gain over BLAS.
  int padded_blas_side = 256;
  LongestK float_aligned{0, 128}, wide_other{0, 16};
  // Up to this K of the forward, a read that the bias's gradient saves outweighs faster products.
  int column_sums_longest_k = 128;
  // A product with fewer multiply-adds is bound by its launch, and ours is the cheaper one.
  double blas_least_terms = 1 << 24;
  // The multiply-adds for each element that pay for a copy: to aligned rows, and to the single
  // batch stride that BLAS takes.
  double terms_per_padded_element = 160, blas_terms_per_copied_element = 128;

  // A larger tile must be at least this full, relative to the smallest tile.
  double least_filled = 0.8;
  // The large tile is alone on its compute unit, so only a long K hides its prologue and epilogue.
  int large_least_k = 256;
  // A result of at most this many elements would fill under a sixth of the smallest tile.
  int small_result = 24 * 24;

  // Where the strategies for thin products cross over, from timing each on 1400 random products.
  int short_k = 24, tiny_result = 48;
  // Half types leave kOuter for a result this narrow, or for a larger one with misaligned rows.
  int outer_narrow_n = 12, outer_odd_result = 16384;
  // Without matrix cores: the longest side for kSmall, and the longest short side for kThreads.
  int small_side = 32, threads_side = 12;
  // With them: the largest problem for kSmall, and the least result that kThreads takes for a long
  // K.
  int small_half_result = 384, small_half_terms = 4096, threads_half_result = 1024;
  int small_block_bytes = 24 << 10, small_blocks_per_unit = 4;  // what kSmall aims for

  // Split-K aims for this many threads or small tiles on a compute unit.
  int threads_per_unit = 1024, tiles_per_unit = 5, persistent_tiles_per_unit = 2;
  int least_steps_per_split = 8;
  int terms_per_lane = 32;  // A lane needs this much of K to pay for the shuffles.

  // The persistent schedule.
  int persistent_longest_k = 512;   // for two misaligned K-major operands
  int persistent_least_down = 4;    // Blocks walk down a result if it has this many rows of tiles.
  int persistent_most_rounds = 4;   // of blocks that fill the card
  int persistent_start_steps = 2;   // what a block's start costs, in steps of K
  int persistent_enough_waves = 7;  // on a compute unit; with fewer, smaller blocks are tried
};

struct SoftmaxTuning {
  // kRows spreads rows over more threads while a compute unit would have fewer than this.
  int least_threads_per_unit = 512;
  int largest_lone_block = 512;  // A row that needs more threads takes a cluster of smaller blocks.
  // A shorter row is mostly misaligned ends, and goes to kBoxes.
  int shortest_misaligned_row_bytes = 512;
  // The vectors that a thread of kColumns parks. They leave room for four blocks on a compute unit,
  // or for three.
  int usual_parked_vectors = 10, most_parked_vectors = 16;

  // A loss gives each thread its own rows if adjacent rows fill this many bytes, or this many if it
  // reads half types one by one. Aligned rows of the next lengths go to kColumns.
  int least_thread_run_bytes = 64, least_half_run_bytes = 512;
  int shortest_column = 12, shortest_half_column = 128;
  // Longer rows are cut into parts of at least this length, to fill the card this many times.
  int longest_thread_row = 256, shortest_thread_part = 64, thread_rounds = 12;

  int box_bytes = 24 << 10;  // the shared memory of a block whose rows are short
  int blocks_per_unit = 8;   // Small problems get smaller boxes, to give a compute unit this many.
  int box_bytes_per_thread = 192;
  // The boxes of rows that are read twice. Long parts keep the summaries few.
  int split_segment_bytes = 128, split_box_bytes = 36 << 10;
  // Ways to hold whole rows on the chip, from the fastest to the slowest.
  struct BoxShape {
    int segment_bytes, shared_bytes, cluster;
  } box_shapes[6] = {{256, 36 << 10, 1}, {128, 74 << 10, 1}, {128, 55 << 10, 8},
                     {64, 74 << 10, 8},  {64, 112 << 10, 8}, {32, 112 << 10, 8}};
};

struct ElementwiseTuning {
  int vectors_per_thread = 16;  // A thread of kSum needs this many to pay for the final reduction.
  // A few rounds of blocks even out their finishing times.
  int sum_rounds = 4, two_sums_rounds = 2, box_rounds = 3;
  int run_bytes = 128;  // what adjacent lanes should read together
  int least_terms = 8;  // A thread of kTwoSums needs this many rounds to pay for its setup.

  int box_threads = 128;
  int box_bytes = 26 << 10;  // the shared memory of a block
  int blocks_per_unit = 8;   // how many of those fit a compute unit
  // A box grows so that it has one term of the sum that blocks loop over for this many bytes of its
  // segments, and likewise for a second sum.
  int segment_bytes_per_term = 16, segment_bytes_per_other_term = 4;
};

struct ReorderTuning {
  int threads = 256;
  int box_bytes = 54 << 10;  // the shared memory of a block, for the source and the target
  int blocks_per_unit = 4;   // Small problems get smaller boxes, to give a compute unit this many.
  int byte_box_bytes = 74 << 10;  // Single bytes need a larger box to pay for finding its items.
  // The target's segments are this many times as long as the source's, because a partly written
  // sector costs more than a partly used one.
  int target_segment_ratio = 3;
};

struct Tuning {
  SoftmaxTuning softmax;
  ElementwiseTuning elementwise;
  ReorderTuning reorder;
  DistanceTuning distance;
  NeighbourTuning neighbours;
  KernelSumsTuning kernel_sums;
  GemmTuning gemm;
  // enable() takes calls from this size on. A compute unit moves it in about five microseconds.
  int routed_bytes_per_unit = 112 << 10;
};

inline constexpr Tuning kNvidiaTuning{};

// Nothing has been measured on an AMD card yet, so these follow from an MI300X's figures. A compute
// unit has 64 KiB of LDS, and needs 10 KiB of loads in flight and 8 waves to hide their latency. So
// a box leaves room for three blocks of four waves, and a block of kColumns for two. The plans
// themselves scale their grids and splits with the 304 compute units. Long products go to AMD's
// BLAS, whatever their alignment.
inline constexpr Tuning kCdnaTuning{
    .softmax = {.usual_parked_vectors = 6,
                .most_parked_vectors = 8,
                .box_bytes = 20 << 10,
                .box_bytes_per_thread = 96},
    .elementwise = {.box_threads = 256, .box_bytes = 20 << 10, .blocks_per_unit = 3},
    .reorder = {.box_bytes = 20 << 10, .blocks_per_unit = 3, .byte_box_bytes = 20 << 10},
    .gemm = {.half_misaligned = {64, 256},
             .half_realigned = {64, 256},
             .small_block_bytes = 20 << 10,
             .small_blocks_per_unit = 3,
             .persistent_enough_waves = 8}};
// gfx950's 160 KiB of LDS hold NVIDIA's boxes, and its waves are as wide as before.
inline constexpr Tuning kLargeLdsTuning{
    .softmax = {.box_bytes_per_thread = 96},
    .elementwise = {.box_threads = 256, .blocks_per_unit = 6},
    .gemm = {
        .half_misaligned = {64, 256}, .half_realigned = {64, 256}, .persistent_enough_waves = 8}};
inline constexpr Tuning kRdnaTuning = kCdnaTuning;

constexpr const Tuning& tuning_for(const Limits& limits) {
  switch (limits.architecture) {
    case Architecture::kCdna:
      return limits.shared_bytes > 64 << 10 ? kLargeLdsTuning : kCdnaTuning;
    case Architecture::kRdna:
      return kRdnaTuning;
    default:
      return kNvidiaTuning;
  }
}

}  // namespace hipgrad::hip
