// The name and the legal range of each field of Tuning.
#include "hip/platform/tuning.h"

#include <array>
#include <bit>
#include <cmath>

namespace hipgrad::hip {
namespace {

template <class Field>
constexpr void assign(Field& field, double value) {
  field = static_cast<Field>(value);
}

constexpr double count_words(std::string_view words) {
  return static_cast<double>(std::ranges::count(words, ' ') + 1);
}

#define FIELD(kind, path, least, most, ...)                                           \
  TuningField {                                                                       \
    #path, TuningField::Kind::kind, least, most,                                      \
        [](const Tuning& tuning) -> double { return tuning.path; },                   \
        [](Tuning& tuning, double value) { assign(tuning.path, value); }, __VA_ARGS__ \
  }
#define FORCED(path, strategies) FIELD(kInteger, path, 0, count_words(strategies), strategies)
#define BOX_SHAPE(path)                                        \
  FIELD(kPowerOfTwo, path.segment_bytes, 32, 512),             \
      FIELD(kInteger, path.shared_bytes, 16 << 10, 128 << 10), \
      FIELD(kInteger, path.cluster, 1, kMaxCluster)

constexpr std::array kFields{
    FORCED(softmax.strategy, "short_rows rows columns boxes threads tiny_rows"),
    FIELD(kInteger, softmax.most_short_loss_vectors, 1, 128),
    FIELD(kInteger, softmax.least_threads_per_unit, 64, 2048),
    FIELD(kPowerOfTwo, softmax.largest_lone_block, 256, 512),
    FIELD(kInteger, softmax.shortest_misaligned_row_bytes, 16, 8192),
    FIELD(kInteger, softmax.usual_staged_vectors, 2, 16),
    FIELD(kInteger, softmax.most_staged_vectors, 2, 32),
    FIELD(kPowerOfTwo, softmax.split_lanes, 4, 64),
    FIELD(kInteger, softmax.longest_clustered_row, 1, 4096),
    FIELD(kInteger, softmax.least_column_run_bytes, 16, 256),
    FIELD(kInteger, softmax.least_mask_uses, 1, 1024),
    FIELD(kInteger, softmax.least_thread_run_bytes, 4, 1024),
    FIELD(kInteger, softmax.least_half_run_bytes, 4, 4096),
    FIELD(kInteger, softmax.shortest_column, 1, 1024),
    FIELD(kInteger, softmax.shortest_half_column, 1, 1024),
    FIELD(kInteger, softmax.longest_thread_row, 16, 4096),
    FIELD(kInteger, softmax.shortest_thread_part, 48, 1024),
    FIELD(kInteger, softmax.thread_rounds, 1, 32),
    FIELD(kInteger, softmax.box_bytes, 4 << 10, 64 << 10),
    FIELD(kInteger, softmax.blocks_per_unit, 1, 32),
    FIELD(kInteger, softmax.box_bytes_per_thread, 32, 1024),
    FIELD(kInteger, softmax.held_element_cost, 1, 100),
    FIELD(kInteger, softmax.reread_element_cost, 1, 100),
    FIELD(kInteger, softmax.row_cost, 0, 500),
    FIELD(kInteger, softmax.shuffle_cost, 0, 100),
    FIELD(kInteger, softmax.loss_row_cost, 0, 500),
    FIELD(kInteger, softmax.reread_row_factor, 1, 8),
    FIELD(kPowerOfTwo, softmax.split_segment_bytes, 32, 256),
    FIELD(kPowerOfTwo, softmax.apply_segment_bytes, 32, 1024),
    FIELD(kInteger, softmax.split_box_bytes, 16 << 10, 64 << 10),
    BOX_SHAPE(softmax.box_shapes[0]),
    BOX_SHAPE(softmax.box_shapes[1]),
    BOX_SHAPE(softmax.box_shapes[2]),
    BOX_SHAPE(softmax.box_shapes[3]),
    BOX_SHAPE(softmax.box_shapes[4]),
    BOX_SHAPE(softmax.box_shapes[5]),

    FORCED(elementwise.strategy, "map sum two_sums boxes spans"),
    FIELD(kPowerOfTwo, elementwise.span_threads, 64, 256),
    FIELD(kInteger, elementwise.span_rounds, 1, 32),
    FIELD(kInteger, elementwise.span_iterations, 1, 32),
    FIELD(kInteger, elementwise.least_row_sum_bytes, 16, 1024),
    FIELD(kInteger, elementwise.least_span_terms, 1, 1024),
    FIELD(kInteger, elementwise.most_element_loads, 0, 24),
    FIELD(kInteger, elementwise.map_vectors, 2, 64),
    FIELD(kInteger, elementwise.most_map_rereads, 1, 64),
    FIELD(kInteger, elementwise.map_blocks_per_unit, 0, 64),
    FIELD(kPowerOfTwo, elementwise.least_along, 1, 32),
    FIELD(kPowerOfTwo, elementwise.least_across, 4, 256),
    FIELD(kInteger, elementwise.most_splits, 64, 8192),
    FIELD(kInteger, elementwise.vectors_per_thread, 2, 64),
    FIELD(kInteger, elementwise.sum_rounds, 1, 16),
    FIELD(kInteger, elementwise.box_rounds, 1, 16),
    FIELD(kPowerOfTwo, elementwise.run_bytes, 32, 512),
    FIELD(kReal, elementwise.block_iterations, 0, 32),
    FIELD(kReal, elementwise.launch_iterations, 0, 32),
    FIELD(kReal, elementwise.exposed_share, 0, 4),
    FIELD(kInteger, elementwise.least_one_sum_run_bytes, 2, 1 << 20),
    FIELD(kInteger, elementwise.least_one_sum_rows, 1, 1024),
    FIELD(kPowerOfTwo, elementwise.box_threads, 64, 256),
    FIELD(kInteger, elementwise.box_bytes, 8 << 10, 48 << 10),
    FIELD(kInteger, elementwise.blocks_per_unit, 1, 32),
    FIELD(kInteger, elementwise.segment_bytes_per_term, 2, 128),

    FORCED(reorder.strategy, "registers cast boxes tiles"),
    FIELD(kInteger, reorder.tile_rows, 48, 256),
    FIELD(kInteger, reorder.least_filled_percent, 0, 100),
    FIELD(kInteger, reorder.misaligned_filled_percent, 0, 100),
    FIELD(kInteger, reorder.least_segment_bytes, 16, 1 << 16),
    FIELD(kInteger, reorder.least_column_bytes, 16, 4096),
    FIELD(kPowerOfTwo, reorder.threads, 64, 256),
    FIELD(kInteger, reorder.box_bytes, 4 << 10, 128 << 10),
    FIELD(kInteger, reorder.blocks_per_unit, 1, 32),
    FIELD(kPowerOfTwo, reorder.large_box_scale, 1, 4),
    FIELD(kInteger, reorder.target_segment_ratio, 1, 16),
    FIELD(kInteger, reorder.aligned_segment_ratio, 1, 16),
    FIELD(kInteger, reorder.item_steps, 1, 64),

    FORCED(distance.strategy, "tiles lanes strips skinny gram"),
    FORCED(distance.gradient_strategy, "tiles threads strips skinny gram mutual"),
    FIELD(kInteger, distance.plenty_blocks_per_unit, 1, 64),
    FIELD(kReal, distance.exposed_blocks, 0, 8),
    FIELD(kReal, distance.block_overhead, 0, 8),
    FIELD(kReal, distance.second_launch, 0, 20),
    FIELD(kReal, distance.partial_bytes_per_step, 1e5, 1e8),
    FIELD(kInteger, distance.join_norms_cost, 1, 16),
    FIELD(kInteger, distance.tile_term, 1, 16),
    FIELD(kInteger, distance.tile_pair, 1, 200),
    FIELD(kInteger, distance.tile_weight, 1, 200),
    FIELD(kInteger, distance.tile_coordinate, 1, 200),
    FIELD(kInteger, distance.lane_term, 1, 100),
    FIELD(kInteger, distance.thread_term, 1, 200),
    FIELD(kReal, distance.instructions_per_cycle, 8, 512),
    FIELD(kReal, distance.bytes_per_cycle, 1, 64),
    FIELD(kReal, distance.gradient_slowdown, 0.5, 4),
    FIELD(kInteger, distance.strip_pairs, 1, 1 << 16),
    FIELD(kInteger, distance.strip_points, 1, 33),
    FIELD(kInteger, distance.strip_pair_blocks_per_unit, 1, 64),
    FIELD(kInteger, distance.strip_thread_rows, 1, 128),
    FIELD(kInteger, distance.strip_blocks_per_unit, 1, 64),
    FIELD(kInteger, distance.strip_block_pairs, 1 << 10, 1 << 20),
    FIELD(kInteger, distance.skinny_least_many, 1, 1024),
    FIELD(kInteger, distance.skinny_gradient_least_many, 1, 1024),
    FIELD(kInteger, distance.skinny_block_steps, 1, 64),
    FIELD(kInteger, distance.skinny_blocks_per_unit, 1, 64),
    FIELD(kInteger, distance.half_gram_features, 17, 4096),
    FIELD(kInteger, distance.half_skinny_points, 0, 32),
    FIELD(kInteger, distance.skinny_points_per_feature, 1, 32),
    FIELD(kInteger, distance.mutual_blocks_per_unit, 1, 16),
    FIELD(kInteger, distance.mutual_weight, 1, 200),
    FIELD(kInteger, distance.mutual_partial_bytes, 64 << 10, 32 << 20),
    FIELD(kInteger, distance.strip_euclidean_features, 0, 16),
    FIELD(kInteger, distance.strip_norm_features, 0, 16),
    FIELD(kInteger, distance.mutual_least_points, 1, 1024),
    FIELD(kReal, distance.gram_handicap, 0.25, 8),
    FIELD(kReal, distance.gram_launches, 0, 64),
    FIELD(kReal, distance.remedy_launches, 0, 1000),
    FIELD(kReal, distance.gradient_remedy_launches, 0, 1000),
    FIELD(kInteger, distance.anchor_point_terms, 0, 1 << 20),
    FIELD(kInteger, distance.gram_large_tiles_per_unit, 0, 16),
    FIELD(kInteger, distance.gram_small_tile_features, 0, 4096),
    FIELD(kInteger, distance.gram_least_filled_percent, 25, 100),
    FIELD(kInteger, distance.gram_closer_percent, 10, 100),
    FIELD(kInteger, distance.gram_small_tiles_per_unit, 1, 16),
    FIELD(kInteger, distance.gram_split_bytes, 256, 16 << 10),
    FIELD(kReal, distance.gram_step_cycles, 1, 1e4),
    FIELD(kReal, distance.gram_product_cycles, 0, 1e4),
    FIELD(kReal, distance.gram_block_steps, 0, 64),

    FORCED(neighbours.strategy, "direct_filter gram_filter select in_place_filter direct_keys"),
    FIELD(kInteger, neighbours.filter_terms_per_unit, 0, 1 << 24),
    FIELD(kInteger, neighbours.filter_most_terms, 16, 4096),
    FIELD(kInteger, neighbours.filter_pair_terms, 0, 256),
    FIELD(kInteger, neighbours.direct_features, 0, 32),
    FIELD(kInteger, neighbours.in_place_queries, 0, 1024),
    FIELD(kInteger, neighbours.gram_keys_features, 0, 256),
    FIELD(kInteger, neighbours.gram_keys_queries, 0, 1024),
    FIELD(kInteger, neighbours.gram_keys_terms_per_unit, 0, 1 << 28),
    FIELD(kInteger, neighbours.groups_per_searched, 2, 1024),
    FIELD(kInteger, neighbours.short_gram_keys_terms_per_unit, 0, 1 << 30),
    FIELD(kInteger, neighbours.short_row_points, 0, 4096),
    FIELD(kInteger, neighbours.short_row_points_per_neighbour, 0, 64),
    FIELD(kInteger, neighbours.skinny_queries, 0, 128),
    FIELD(kReal, neighbours.summary_bytes, 4, 512),
    FIELD(kReal, neighbours.refined_bytes, 0, 512),
    FIELD(kReal, neighbours.refined_per_neighbour, 1, 8),
    FIELD(kReal, neighbours.searched_collisions, 0.1, 2),
    FIELD(kReal, neighbours.chunk_pair_bytes, 1, 128),
    FIELD(kReal, neighbours.chunk_feature_bytes, 0, 1),
    FIELD(kInteger, neighbours.least_blocks_per_unit, 1, 32),
    FIELD(kInteger, neighbours.gram_blocks_per_unit, 1, 64),
    FIELD(kReal, neighbours.span_points_per_byte, 0, 1024),
    FIELD(kInteger, neighbours.gram_least_steps, 1, 64),
    FIELD(kInteger, neighbours.select_threads_per_unit, 256, 2048),
    FIELD(kInteger, neighbours.select_thread_keys, 1, 64),
    FIELD(kInteger, neighbours.select_rounds, 1, 16),
    FIELD(kPowerOfTwo, neighbours.chunk_rows, 128, 1024),
    FIELD(kInteger, neighbours.split_points, 2048, 1 << 16),
    FIELD(kInteger, neighbours.split_points_per_neighbour, 8, 128),

    FORCED(kernel_sums.strategy, "visit chunks tiles"),
    FIELD(kInteger, kernel_sums.block_overhead, 8, 1024),
    FIELD(kInteger, kernel_sums.chunk_pair_terms, 0, 1000),
    FIELD(kInteger, kernel_sums.launch_terms_per_unit, 0, 100'000'000),
    FIELD(kInteger, kernel_sums.chunk_threads_per_unit, 256, 4096),
    FIELD(kInteger, kernel_sums.chunk_least_rounds, 1, 64),
    FIELD(kInteger, kernel_sums.whole_rows_per_feature, 1, 64),
    FIELD(kInteger, kernel_sums.most_tile_columns, 0, 8),
    FIELD(kInteger, kernel_sums.least_tile_points, 1, 512),
    FIELD(kInteger, kernel_sums.tile_column_pairs_per_unit, 0, 1'000'000),
    FIELD(kInteger, kernel_sums.tile_overhead, 16, 1024),

    FORCED(gemm.strategy, "tiles boxes threads small outer parts"),
    FORCED(gemm.gradient_strategy, "separate tiles boxes small"),
    FORCED(gemm.box_jobs, "waves threads"),
    FIELD(kReal, gemm.bytes_per_cycle, 1, 64),
    FIELD(kReal, gemm.half_terms_per_cycle, 64, 8192),
    FIELD(kReal, gemm.float_terms_per_cycle, 16, 512),
    FIELD(kReal, gemm.double_terms_per_cycle, 1, 512),
    FIELD(kReal, gemm.parts_terms_per_cycle, 0, 2048),
    FIELD(kReal, gemm.wgmma_parts_terms_per_cycle, 0, 2048),
    FIELD(kReal, gemm.blas_misaligned_slowdown, 1, 16),
    FIELD(kReal, gemm.blas_handicap, 0.25, 4),
    FIELD(kReal, gemm.thin_blas_handicap, 0.25, 4),
    FIELD(kReal, gemm.parts_blas_handicap, 0.25, 4),
    FIELD(kReal, gemm.blas_least_terms, 0, 1e12),
    FIELD(kInteger, gemm.least_filled_percent, 25, 100),
    FIELD(kInteger, gemm.least_busy_percent, 0, 400),
    FIELD(kInteger, gemm.large_least_k, 64, 8192),
    FIELD(kInteger, gemm.parts_block_steps, 1, 4096),
    FIELD(kInteger, gemm.parts_panel_bytes, 0, 64 << 20),
    FIELD(kInteger, gemm.most_box_bytes, 4 << 10, 256 << 10),
    FIELD(kInteger, gemm.small_block_bytes, 4 << 10, 48 << 10),
    FIELD(kInteger, gemm.small_blocks_per_unit, 1, 16),
    FIELD(kInteger, gemm.threads_per_unit, 128, 2048),
    FIELD(kInteger, gemm.tiles_per_unit, 1, 8),
    FIELD(kInteger, gemm.least_steps_per_split, 2, 64),
    FIELD(kInteger, gemm.terms_per_lane, 4, 256),

    FORCED(linear_loss.strategy, "tiles rows"),
    FIELD(kInteger, linear_loss.chunk_bytes, 16 << 10, INT32_MAX),
    FIELD(kInteger, linear_loss.large_least_classes, 1, 1 << 20),
    FIELD(kInteger, linear_loss.block_overhead_steps, 0, 32),

    FIELD(kInteger, partial_sums.wide_splits, 1, 128),
    FIELD(kInteger, partial_sums.small_wide_splits, 1, 32),

    FIELD(kInteger, routes.least_bytes_per_unit, 0, 4 << 20),
    FIELD(kInteger, routes.blas_float64_features, 0, INT32_MAX),
};
static_assert(kFields.size() * 4 == sizeof(Tuning), "Each field has 4 bytes, and needs a range.");

}  // namespace

bool TuningField::allows(double value) const {
  if (!(value >= least && value <= most)) return false;
  return kind == Kind::kReal ||
         (value == std::floor(value) &&
          (kind == Kind::kInteger || std::has_single_bit(static_cast<uint32_t>(value))));
}

std::span<const TuningField> tuning_fields() { return kFields; }

}  // namespace hipgrad::hip
