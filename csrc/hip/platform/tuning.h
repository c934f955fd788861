// The tunings of every plan, with one table for each family of cards. A plan gets its table as
// data, through Limits::tuning. Only plans include this file, so a change rebuilds no kernel.
//
// tuning.cpp gives each field's legal range, within which results keep their accuracy and launches
// stay legal. Limits that accuracy or the documented workspace need are constants of the plans.
//
// The defaults were fitted by hand on an H100. `make tune` searches for a card's own values, and
// prints its table for the end of this file.
//
// A "unit" is a compute unit (NVIDIA's SM). Names such as kRows are strategies of the family that
// the struct tunes. A comment above several constants describes them in order.
#pragma once

#include <cstdint>
#include <span>

#include "hip/platform/runtime.h"

namespace hipgrad::hip {

// A field that forces a strategy, for tests and for measurements. 0 leaves the choice to the plan,
// and n forces the strategy whose enum has the value n - 1.
using Forced = int;

template <class Strategy>
bool forces(Forced forced, Strategy strategy) {
  return forced - 1 == static_cast<int>(strategy);
}

// Returns the forced strategy if it `can_run` the problem, however slowly, and else the `fastest`.
template <class Strategy, class Problem>
Strategy choose_strategy(Forced forced, bool (*can_run)(Strategy, const Problem&, const Limits&),
                         Strategy (*fastest)(const Problem&, const Limits&), const Problem& problem,
                         const Limits& limits) {
  const auto strategy = static_cast<Strategy>(std::max(forced - 1, 0));
  return forced > 0 && can_run(strategy, problem, limits) ? strategy : fastest(problem, limits);
}

struct DistanceTuning {
  Forced strategy = 0, gradient_strategy = 0;

  // The cost model for splitting a sum over blocks. Its unit of time is one step of a tile's main
  // loop, which takes about a microsecond.
  //
  // With this many blocks on each compute unit, wave quantization does not matter.
  int plenty_blocks_per_unit = 16;
  // The memory latency that a compute unit fails to hide, in multiples of one block's run time.
  float exposed_blocks = 1;
  // The time of a block's prologue and epilogue, and of the launch that adds up the partial sums.
  float block_overhead = 0.5F, second_launch = 2;
  // The bytes of partial sums that cost one unit of time.
  float partial_bytes_per_step = 2e6;
  int join_norms_cost = 2;  // Partial norms take this many times as long.

  // Rough instruction counts, which choose between the tiled kernels and the kernels for few
  // points. A term is one feature of one pair of points.
  int tile_term = 2, tile_pair = 30, tile_weight = 24, tile_coordinate = 20;
  int lane_term = 10, thread_term = 40;

  // A compute unit's throughput in instructions and in bytes, and the factor by which the direct
  // gradient kernels are slower than their instruction counts predict.
  float instructions_per_cycle = 80, bytes_per_cycle = 10, gradient_slowdown = 1.4F;

  // kStrips needs `strip_pairs` pairs in a batch entry. If one side has fewer than `strip_points`
  // points, kSkinny is faster.
  int strip_pairs = 512, strip_points = 13;
  // For the distances, kStrips aims for `strip_pair_blocks_per_unit` blocks on each compute unit,
  // as long as a thread keeps `strip_thread_rows` rows.
  int strip_pair_blocks_per_unit = 16, strip_thread_rows = 16;
  // In the gradient, kStrips splits its sums until each compute unit has `strip_blocks_per_unit`
  // blocks, as long as each block keeps `strip_block_pairs` pairs.
  int strip_blocks_per_unit = 12, strip_block_pairs = 16384;
  // kSkinny needs this many points on the larger side: for the distances, and for the gradient in
  // float32 (float64 needs half as many).
  int skinny_least_many = 64, skinny_gradient_least_many = 16;
  // If a tile of kSkinny has few steps, a block takes several tiles, so that it can prefetch the
  // next one. It aims for `skinny_block_steps` steps, as long as a compute unit keeps
  // `skinny_blocks_per_unit` blocks.
  int skinny_block_steps = 8, skinny_blocks_per_unit = 8;
  // For half types with p=2 and at least `half_gram_features` features, kSkinny takes only up to
  // `half_skinny_points` points on the smaller side. With more points, matrix cores are faster.
  int half_gram_features = 128, half_skinny_points = 20;
  // The gradient uses kSkinny only if the smaller side has at most this many points per feature.
  // With more, computing each pair's weight costs more than the pair's terms.
  int skinny_points_per_feature = 2;

  // kMutual divides its work among `mutual_blocks_per_unit` blocks on each compute unit, and a
  // pair's weight takes it `mutual_weight` instructions.
  int mutual_blocks_per_unit = 3, mutual_weight = 30;
  // The most bytes of its partial sums. The documented workspace allows no more than the default.
  int mutual_partial_bytes = 32 << 20;
  // It replaces kStrips above `strip_euclidean_features` features, or `strip_norm_features` for
  // other norms, if the smaller side has `mutual_least_points` points.
  int strip_euclidean_features = 8, strip_norm_features = 2, mutual_least_points = 32;
  // Beside its estimate, that of the gradient on matrix cores counts this many times. Those have a
  // long epilogue for each pair, and cost more on clustered data.
  float gram_handicap = 1.5F;

  // Distances use matrix cores only if the direct kernels, which work from differences, would take
  // at least this many times Limits::launch_cycles.
  float gram_launches = 4;
  // Likewise, for the launches that keep clusters on the matrix cores and redo what fails there. A
  // gradient has the last of those only from `gradient_remedy_launches` on.
  float remedy_launches = 60, gradient_remedy_launches = 600;
  // Finding a point's anchor pays if the point is part of this many terms.
  int anchor_point_terms = 128'000;
  // Large tiles are used only if each compute unit gets `gram_large_tiles_per_unit` of them. If
  // points are stored as two parts, only one such block fits on a compute unit, so large tiles then
  // also need more than `gram_small_tile_features` features to amortize their epilogue.
  int gram_large_tiles_per_unit = 2, gram_small_tile_features = 128;
  // Large tiles must be at least this full, relative to small tiles.
  int gram_least_filled_percent = 75;
  // A pair fails the error bound, and is recomputed slowly, if its squared distance is under a
  // share of the sum of its points' squared norms. That share grows with the features of a split.
  // If the workspace allows, splits keep it under this.
  int gram_closer_percent = 40;
  // Split-K over the features aims for `gram_small_tiles_per_unit` small tiles on each compute
  // unit, as long as each split keeps `gram_split_bytes` bytes of a point's parts.
  int gram_small_tiles_per_unit = 2, gram_split_bytes = 1024;
  // The cost model of the gradient on matrix cores: the fixed cycles of a step of the main loop,
  // the further cycles for each product of 128 features in that step, and the cost of a block's
  // prologue and epilogue in steps.
  float gram_step_cycles = 1000, gram_product_cycles = 200, gram_block_steps = 4;
};

struct NeighbourTuning {
  Forced strategy = 0;

  // The filters need this many terms (pairs times features, roughly) for each compute unit. A
  // smaller problem is launch-bound, and selecting from chunks of cdist needs the fewest launches.
  int filter_terms_per_unit = 200'000;
  // In that count, a pair has at most `filter_most_terms` terms, plus `filter_pair_terms`.
  int filter_most_terms = 256, filter_pair_terms = 32;
  int direct_features = 8;  // With more features, the filter runs on matrix cores.
  // A few queries do not pay for a copy of the gallery. Up to `in_place_queries`, matrix cores read
  // a half type in place. Up to `skinny_queries`, the FMA units take any other points.
  int in_place_queries = 128, skinny_queries = 20;
  // The gram keys come before the direct keys if a problem has this many queries, and enough terms
  // for each compute unit. With few features the direct keys are no cliff, so it needs more terms.
  int gram_keys_queries = 65, gram_keys_features = 160;
  int gram_keys_terms_per_unit = 16'000'000, short_gram_keys_terms_per_unit = 200'000'000;
  // A query goes on to the next filter if it would have to search one of so many groups whole.
  int groups_per_searched = 160;
  // Up to this length, plus so much for each neighbour, a row of distances is sorted in registers.
  int short_row_points = 128, short_row_points_per_neighbour = 8;
  // The cost model, in bytes read: the cost of one group's summary, and the overhead of refining
  // one point on top of reading its features.
  float summary_bytes = 48, refined_bytes = 32;
  // How many points the filter on matrix cores leaves to refine for each neighbour, and the share
  // of collisions (two neighbours in one group) that make a query search the whole group.
  float refined_per_neighbour = 1.2F, searched_collisions = 0.75F;
  // In the same units, the cost of one pair in a chunk of cdist, and of each of the pair's features
  // if they are float32.
  float chunk_pair_bytes = 16, chunk_feature_bytes = 0.08F;
  // The number of groups gives a filter at least `least_blocks_per_unit` blocks on each compute
  // unit. The filter on matrix cores merges its blocks' work down to `gram_blocks_per_unit`.
  int least_blocks_per_unit = 4, gram_blocks_per_unit = 16;
  // The filter on matrix cores keeps one bound for each span of adjacent points, instead of one for
  // each point, if the gallery has this many points for each byte that refining a query reads.
  float span_points_per_byte = 16;
  // A block of the filter on matrix cores needs this many steps to amortize its pipeline's
  // prologue.
  int gram_least_steps = 8;
  // The selection gives each query more threads until a compute unit has this many threads.
  int select_threads_per_unit = 1024;
  // A thread of the selection needs `select_thread_keys` keys, and the grid has at most
  // `select_rounds` waves of blocks, which loop over the queries.
  int select_thread_keys = 4, select_rounds = 4;
  // A long gallery is cut into pieces that are short enough for a chunk of cdist to have
  // `chunk_rows` queries. A row is split over blocks as long as each gets `split_points` points,
  // plus `split_points_per_neighbour` for each neighbour.
  int chunk_rows = 512, split_points = 4096, split_points_per_neighbour = 16;
};

struct KernelSumsTuning {
  Forced strategy = 0;

  // A block's prologue and epilogue take as long as this many points of its main loop.
  int block_overhead = 48;
  // The cost model for many columns of values, in terms: a term is one feature or one column of one
  // pair, with the points in registers. These are the cost of a pair in a chunk of the weight
  // matrix, and that of a step's launches for each compute unit.
  int chunk_pair_terms = 170, launch_terms_per_unit = 1'400'000;
  // A pass over a chunk of the distance matrix is split until a compute unit has this many threads.
  int chunk_threads_per_unit = 2048;
  int chunk_least_rounds = 4;  // A split of such a pass needs this many rounds over a row.
  // A chunk of whole rows reads all column points. That read costs too much if the chunk has fewer
  // than this many rows for each feature.
  int whole_rows_per_feature = 4;
  // Tiles on matrix cores visit all pairs once for each column of values, and waste the rows and
  // the columns that a small side does not fill. Beyond these limits, chunks are faster.
  int most_tile_columns = 3, least_tile_points = 48;
  // Each column also has its own launches, so a second one needs this many pairs.
  int tile_column_pairs_per_unit = 50'000;
  // A tile's prologue and epilogue take as long as this many points of its main loop.
  int tile_overhead = 192;
};

struct GemmTuning {
  Forced strategy = 0, gradient_strategy = 0;
  Forced box_jobs = 0;  // whether waves or threads multiply in kBoxes

  // The rates of a compute unit, from which the plans estimate the time of each strategy: the bytes
  // that it gets from memory, and the multiply-adds of a large product in each type.
  float bytes_per_cycle = 13;
  float half_terms_per_cycle = 1650, float_terms_per_cycle = 112, double_terms_per_cycle = 120;
  // The same for float32 in kParts, without and with WGMMA. It is 0 on a card whose FMA units or
  // float32 matrix instruction are no slower, and plans then leave kParts out.
  float parts_terms_per_cycle = 0, wgmma_parts_terms_per_cycle = 245;
  // How much longer BLAS takes for a half-type product if a row is not aligned to 16 bytes.
  float blas_misaligned_slowdown = 4.5F;
  // With algo="auto", BLAS takes a product if its estimated time, times a handicap, is below ours.
  // The first is for regular products without a bias, the second for thin ones, and the third is
  // the least against kParts.
  float blas_handicap = 0.75F, thin_blas_handicap = 1, parts_blas_handicap = 0.9F;
  // A product with fewer multiply-adds is launch-bound, and our launch is cheaper than BLAS's.
  float blas_least_terms = 1 << 24;

  // A larger tile is used only if its utilization (the share of the tiles' area that lies inside
  // the result) is at least this share of the smallest tile's utilization.
  int least_filled_percent = 80;
  // A larger tile must leave work for this share of the compute units.
  int least_busy_percent = 75;
  // Only one block of the large tile fits on a compute unit, so it needs a K this long to amortize
  // its prologue and epilogue.
  int large_least_k = 256;

  // With WGMMA, a block of kParts takes tiles for about this many steps along K, and a panel of B's
  // parts has at most this many bytes.
  int parts_block_steps = 256, parts_panel_bytes = 64 << 20;

  int most_box_bytes = 256 << 10;  // the most shared memory that a block of kBoxes aims for
  int small_block_bytes = 24 << 10, small_blocks_per_unit = 4;  // what kSmall aims for

  // Split-K aims for this many threads or small tiles on a compute unit.
  int threads_per_unit = 1024, tiles_per_unit = 5;
  int least_steps_per_split = 8;
  int terms_per_lane = 32;  // A lane needs this much of K to amortize the shuffle reduction.
};

struct LinearLossTuning {
  Forced strategy = 0;

  // The most bytes of a chunk. The documented workspace limits them too.
  int chunk_bytes = INT32_MAX;
  // With WGMMA, the large tile takes no longer than the medium one does, unless it is half empty.
  int large_least_classes = 129;
  // A block's prologue, and a tile's epilogue, each take as long as this many steps of the main
  // loop.
  int block_overhead_steps = 3;
};

struct SoftmaxTuning {
  Forced strategy = 0;

  // A single-pass loss has a high fixed cost per row. So with more vectors than this, or a number
  // that leaves lanes idle, it goes to kRows, which gives a row fewer lanes than kShortRows does.
  int most_short_loss_vectors = 16;
  // kRows spreads each row over more threads until a compute unit has this many threads.
  int least_threads_per_unit = 512;
  int largest_lone_block = 512;  // A row that needs more threads takes a cluster of smaller blocks.
  // A misaligned row that is shorter than this consists mostly of its ends, and goes to kBoxes. A
  // loss has more to do for each row, and needs twice the length.
  int shortest_misaligned_row_bytes = 512;
  // How many vectors a thread of kColumns keeps in shared memory: usually, and at most.
  int usual_staged_vectors = 10, most_staged_vectors = 16;
  int split_lanes = 16;  // the threads across the rows in kColumns, if the rows are read twice
  // Misaligned strided rows that a cluster of kBoxes can hold stay there up to this length after
  // folding (see fold.h).
  int longest_clustered_row = 160;
  // kColumns leaves short rows to kBoxes unless those that lie side by side span this many bytes.
  int least_column_run_bytes = 64;
  // The layout of a mask hardly matters if each of its elements is read this many times.
  int least_mask_uses = 8;

  // A loss over strided rows gives each thread whole rows if the rows that lie side by side span
  // `least_thread_run_bytes`, or `least_half_run_bytes` if half types are read element by element.
  int least_thread_run_bytes = 64, least_half_run_bytes = 512;
  // From these row lengths on (the second is for half types), aligned rows go to kColumns instead.
  int shortest_column = 12, shortest_half_column = 128;
  // With one thread per row, rows longer than `longest_thread_row` are split into parts of at least
  // `shortest_thread_part` elements. The split aims for `thread_rounds` times
  // `least_threads_per_unit` threads on each compute unit.
  int longest_thread_row = 256, shortest_thread_part = 64, thread_rounds = 12;

  int box_bytes = 24 << 10;  // the shared memory of a block whose rows are short
  // Small problems get smaller boxes, so that each compute unit has this many blocks.
  int blocks_per_unit = 8;
  int box_bytes_per_thread = 192;
  // Rough instruction counts, which choose how many lanes share a row of a box: for an element that
  // its lane keeps in a register, for one whose exponential is computed twice, for a row, and for a
  // round of the shuffle reduction.
  int held_element_cost = 12, reread_element_cost = 19, row_cost = 50, shuffle_cost = 16;
  // A loss's cost for a row, and how many times as much a row costs if it is not kept in registers.
  int loss_row_cost = 400, reread_row_factor = 3;
  // The segment length and the shared memory of a box whose rows are split over blocks, and so are
  // read twice. Long parts of rows mean few partial softmax summaries.
  int split_segment_bytes = 128, split_box_bytes = 36 << 10;
  // The segment length of a loss's backward, which needs no summaries of parts.
  int apply_segment_bytes = 512;
  // The box shapes that hold whole rows on the chip, from the fastest to the slowest. Each gives
  // the segment length to aim for, a block's most shared memory, and the most blocks in a cluster.
  struct BoxShape {
    int segment_bytes, shared_bytes, cluster;
  } box_shapes[6] = {{256, 36 << 10, 1}, {128, 74 << 10, 1}, {128, 55 << 10, 8},
                     {64, 74 << 10, 8},  {64, 112 << 10, 8}, {32, 112 << 10, 8}};
};

struct ElementwiseTuning {
  Forced strategy = 0;

  // kMap reads the sources of a ragged problem element by element, unless they are dense. With more
  // such loads for each vector, kBoxes is faster unless the threads loop.
  int most_element_loads = 8;
  // A thread of kMap loops over up to `map_vectors` vectors, as long as each compute unit keeps
  // `map_blocks_per_unit` blocks.
  int map_vectors = 16, map_blocks_per_unit = 8;
  // A source that is read more often than this is small, and so stays in the cache.
  int most_map_rereads = 8;
  // The fewest adjacent threads of kSum in a row sum (four read two whole sectors), and in a column
  // sum.
  int least_along = 4, least_across = 32;
  int most_splits = 2048;  // A single block adds up all partial sums of an element.
  // A thread of kSum needs this many vectors to amortize the block's final reduction.
  int vectors_per_thread = 16;
  // How many waves of blocks each strategy aims for. A few waves reduce the tail effect.
  int sum_rounds = 4, box_rounds = 3;
  int run_bytes = 128;  // the contiguous bytes that adjacent lanes should read, for coalescing
  // The cost model of kTwoSums, in iterations of one block: a block's prologue and epilogue, the
  // launch that adds up partial sums, and the latency that a compute unit fails to hide, as a share
  // of the blocks that it holds.
  float block_iterations = 3, launch_iterations = 2, exposed_share = 0.5F;
  // kTwoSums also takes a single sum of the incoming gradient, if its lanes read contiguous runs of
  // this many bytes, and its main loop has this many rows.
  int least_one_sum_run_bytes = 32, least_one_sum_rows = 16;

  // A block of kSpans has `span_threads` threads, unless more let its span cover another dimension.
  // The grid aims for `span_rounds` waves of blocks, as long as each loops `span_iterations` times.
  int span_threads = 128, span_rounds = 3, span_iterations = 4;
  // kSpans replaces kSum if that would sum shorter runs than this, which do not coalesce. It also
  // does for products and quotients of half types, if a sum has `least_span_terms` terms in each
  // span.
  int least_row_sum_bytes = 64, least_span_terms = 8;

  int box_threads = 128;
  int box_bytes = 26 << 10;  // the shared memory of a block
  int blocks_per_unit = 8;   // how many such blocks fit on a compute unit
  // For this many bytes of segment length, a box gets one term of the sum that blocks loop over.
  int segment_bytes_per_term = 16;
};

struct ReorderTuning {
  Forced strategy = 0;

  // The most rows of a tile of kTiles, halo included. A tile of single bytes has twice as many.
  int tile_rows = 128;
  // kTiles needs a matrix with columns this long, since boxes merge shorter ones into long
  // segments.
  int least_column_bytes = 256;
  // The matrix must fill this much of its tiles. The second is for where boxes would write many
  // partial sectors, because their segments are misaligned and shorter than `least_segment_bytes`.
  int least_filled_percent = 70, misaligned_filled_percent = 40, least_segment_bytes = 1024;

  // The rest is for kBoxes.
  int threads = 128;
  int box_bytes = 27 << 10;  // the shared memory of a block, for the source and the target
  // Small problems get smaller boxes, so that each compute unit has this many blocks.
  int blocks_per_unit = 8;
  // For single bytes and for conversions, a box and its block are this many times as large.
  int large_box_scale = 2;
  // The target's segments are this many times as long as the source's, because writing part of a
  // sector costs more than reading part of a sector.
  int target_segment_ratio = 3;
  int aligned_segment_ratio = 1;  // the same, if the target's rows are whole sectors
  int item_steps = 12;  // Finding an item of a box costs as much as moving this many elements.
};

struct PartialSumsTuning {
  // A thread of sum_partials that adds up all splits stalls on memory once for every four. It takes
  // up to `wide_splits` splits if its grid has a block for every compute unit, which hides that
  // latency, and otherwise up to `small_wide_splits`.
  int wide_splits = 24, small_wide_splits = 8;
};

// Which calls enable() takes from ATen.
struct RoutesTuning {
  // It routes a call that moves at least this many bytes for each compute unit, which takes about
  // five microseconds.
  int least_bytes_per_unit = 112 << 10;
  // With more float64 features than this, it leaves p=2 to ATen's matrix product. The tuner asks
  // for more, since its problems are small and the host's time counts. But at 1024, thousands of
  // points on each side take up to 1.8 times as long as in ATen.
  int blas_float64_features = 256;
};

struct Tuning {
  SoftmaxTuning softmax;
  ElementwiseTuning elementwise;
  ReorderTuning reorder;
  DistanceTuning distance;
  NeighbourTuning neighbours;
  KernelSumsTuning kernel_sums;
  GemmTuning gemm;
  LinearLossTuning linear_loss;
  PartialSumsTuning partial_sums;
  RoutesTuning routes;
};

// What `make tune` found on an H100 and an H200.
inline constexpr Tuning kNvidiaTuning = [] {
  Tuning tuning;
  tuning.softmax.usual_staged_vectors = 16;
  tuning.softmax.most_staged_vectors = 22;
  tuning.softmax.shortest_half_column = 179;
  tuning.softmax.longest_thread_row = 1024;
  tuning.softmax.blocks_per_unit = 11;
  tuning.softmax.split_box_bytes = 65536;
  tuning.softmax.box_shapes[0].shared_bytes = 73728;
  tuning.elementwise.box_rounds = 12;
  tuning.distance.plenty_blocks_per_unit = 64;
  tuning.distance.strip_points = 3;
  tuning.distance.strip_pair_blocks_per_unit = 64;
  tuning.distance.skinny_points_per_feature = 4;
  tuning.distance.gram_closer_percent = 29;
  tuning.neighbours.gram_least_steps = 4;
  tuning.neighbours.select_threads_per_unit = 731;
  tuning.neighbours.select_thread_keys = 8;
  tuning.neighbours.select_rounds = 16;
  tuning.neighbours.chunk_rows = 256;
  tuning.gemm.small_block_bytes = 17554;
  tuning.gemm.threads_per_unit = 512;
  tuning.gemm.tiles_per_unit = 4;
  return tuning;
}();

// An A100 has half the FMA units of later cards for its matrix cores, so kParts pays even without
// WGMMA. These rates follow from its published figures, and from that kernel's time on an H100.
inline constexpr Tuning kA100Tuning = [] {
  Tuning tuning = kNvidiaTuning;
  tuning.gemm.float_terms_per_cycle = 58;
  tuning.gemm.parts_terms_per_cycle = 95;
  return tuning;
}();

// Nothing has been measured on an AMD card yet, so these values follow from an MI300X's figures. A
// compute unit has 64 KiB of LDS, and needs 10 KiB of loads in flight and 8 waves to hide their
// latency. So boxes are sized for three blocks of four waves on a compute unit, and kColumns for
// two blocks. The plans themselves scale their grids and splits with the 304 compute units.
// AMD's loads need no alignment, so its BLAS should lose little on misaligned rows. Thin products
// stay with our kernels unless the estimates are far apart.
inline constexpr Tuning kCdnaTuning = [] {
  Tuning tuning;
  tuning.softmax.usual_staged_vectors = 6;
  tuning.softmax.most_staged_vectors = 8;
  tuning.softmax.box_bytes = 20480;
  tuning.softmax.box_bytes_per_thread = 96;
  tuning.elementwise.box_threads = 256;
  tuning.elementwise.box_bytes = 20480;
  tuning.elementwise.blocks_per_unit = 3;
  tuning.reorder.threads = 256;
  tuning.reorder.box_bytes = 20480;
  tuning.reorder.blocks_per_unit = 3;
  tuning.reorder.large_box_scale = 1;
  tuning.distance.mutual_blocks_per_unit = 4;
  tuning.gemm.bytes_per_cycle = 7;
  tuning.gemm.half_terms_per_cycle = 1000;
  tuning.gemm.blas_misaligned_slowdown = 1.25;
  tuning.gemm.thin_blas_handicap = 2;
  tuning.gemm.small_block_bytes = 20480;
  tuning.gemm.small_blocks_per_unit = 3;
  return tuning;
}();

// gfx950's 160 KiB of LDS are enough for NVIDIA's box sizes, but its waves have 64 lanes as on
// other CDNA cards. It is the first whose bfloat16 MFMA is well over six times as fast as that for
// float32, which kParts needs.
inline constexpr Tuning kLargeLdsTuning = [] {
  Tuning tuning;
  tuning.softmax.box_bytes_per_thread = 96;
  tuning.elementwise.box_threads = 256;
  tuning.elementwise.blocks_per_unit = 6;
  tuning.reorder.threads = 256;
  tuning.reorder.blocks_per_unit = 6;
  tuning.distance.mutual_blocks_per_unit = 4;
  tuning.gemm.bytes_per_cycle = 11;
  tuning.gemm.half_terms_per_cycle = 2000;
  tuning.gemm.parts_terms_per_cycle = 150;
  tuning.gemm.blas_misaligned_slowdown = 1.25;
  tuning.gemm.thin_blas_handicap = 2;
  return tuning;
}();

inline constexpr Tuning kRdnaTuning = kCdnaTuning;

// A field of Tuning under its name, such as "softmax.box_bytes", and its legal values.
struct TuningField {
  enum class Kind : uint8_t { kInteger, kPowerOfTwo, kReal };

  const char* name;
  Kind kind;
  double least, most;
  double (*get)(const Tuning&);
  void (*set)(Tuning&, double);
  // For a Forced field, the strategies' names in the order of their enum, with spaces between them.
  const char* strategies = "";

  bool allows(double value) const;
};

std::span<const TuningField> tuning_fields();

}  // namespace hipgrad::hip
