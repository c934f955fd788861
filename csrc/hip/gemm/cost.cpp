#include "hip/gemm/cost.h"

#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

struct Sizes {
  float batch, m, n, k, element;

  explicit Sizes(const Problem& problem)
      : batch(static_cast<float>(problem.batch)),
        m(static_cast<float>(problem.m)),
        n(static_cast<float>(problem.n)),
        k(static_cast<float>(problem.k)),
        element(static_cast<float>(size_of(problem.dtype))) {}

  bool is_half() const { return element == 2; }
  float result_bytes() const { return batch * m * n * element; }
};

float units_of(const Limits& limits) { return static_cast<float>(limits.compute_units); }

float bytes_of(const Matrix& matrix, const Sizes& sizes, float rows, float columns) {
  if (matrix.data == nullptr) return 0;
  return sizes.element * (matrix.batch_stride == 0 ? 1 : sizes.batch) *
         (matrix.row_stride == 0 ? 1 : rows) * (matrix.column_stride == 0 ? 1 : columns);
}

// On a card without matrix cores, a half type is multiplied as float32 is.
bool uses_matrix_cores(DType dtype, const Limits& limits) {
  return size_of(dtype) == 2 && limits.has_matrix_cores;
}

// The multiply-adds of a compute unit in a cycle, in a large product.
float terms_per_cycle(DType dtype, const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  if (dtype == DType::kFloat64) return tuning.double_terms_per_cycle;
  return uses_matrix_cores(dtype, limits) ? tuning.half_terms_per_cycle
                                          : tuning.float_terms_per_cycle;
}

bool has_aligned_result(const Problem& problem) {
  return problem.n * size_of(problem.dtype) % kVectorBytes == 0;
}

// The time for `threads` threads that each run this many instructions.
float issue_cycles(float threads, float instructions, const Limits& limits) {
  constexpr float kLanesPerCycle = 80;
  return threads * instructions / (kLanesPerCycle * units_of(limits));
}

// The time of a step along K whose loads nothing hides.
constexpr float kStepLatency = 1250;

float tiles_cycles(const Problem& problem, const Plan& plan, const Limits& limits) {
  constexpr float kStart = 4600;
  // How much longer than at the card's rate each size of tile takes, in a half type on matrix cores
  // and otherwise. The last factors are for misaligned operands.
  constexpr std::array<std::array<float, 2>, 4> kSlowdown{
      {{2.6F, 1.34F}, {2.06F, 1.28F}, {0.92F, 1}, {2.43F, 1.2F}}};
  const Sizes x(problem);
  const BlockTile tile = BlockTile::of(plan.size, size_of(problem.dtype));
  const auto rows = static_cast<float>(tile.rows), columns = static_cast<float>(tile.columns);
  const auto depth = static_cast<float>(tile.depth);
  const size_t type = uses_matrix_cores(problem.dtype, limits) ? 0 : 1;
  // Without WGMMA, the large tile has the instructions of the medium one.
  const Size like = plan.size == Size::kLarge && !limits.has_wgmma ? Size::kMedium : plan.size;
  const float slowdown = kSlowdown.at(static_cast<size_t>(like))[type] *
                         (are_vectorized(problem) ? 1 : kSlowdown.back()[type]);
  const float step = depth * slowdown / terms_per_cycle(problem.dtype, limits);
  // No other block overlaps the epilogue of the large tile.
  const float epilogue = (has_aligned_result(problem) ? 0.15F : 0.22F) *
                         (plan.size == Size::kLarge ? 1.3F : 1) *
                         (problem.bias.row_stride != 0 ? 1.7F : 1);
  const float steps = groups(static_cast<float>(plan.k_per_split), depth);
  const float blocks =
      x.batch * groups(x.m, rows) * groups(x.n, columns) * static_cast<float>(plan.splits);
  return kStart +
         overlapped(1.09F * memory_cycles(least_bytes(problem), limits),
                    groups(blocks, units_of(limits)) * rows * columns * (steps * step + epilogue),
                    steps * kStepLatency);
}

float parts_cycles(const Problem& problem, const Plan& plan, const Limits& limits) {
  constexpr float kSide = kPartsSide, kSplitStart = 1900;
  // These are shares of a step's usual time.
  constexpr float kForMisalignedA = 0.21F, kForMisalignedB = 0.16F, kForSplitB = -0.16F;
  const Sizes x(problem);
  const bool is_presplit = plan.panel_strips > 0;
  const float down = groups(x.m, kSide), across = groups(x.n, kSide);
  // The products of an empty half of a tile are skipped.
  const float filled = groups(x.m, kSide / 2) * groups(x.n, kSide / 2) / (4 * down * across);
  const auto if_misaligned = [&](const Matrix& operand, int64_t rows, float share) {
    return limits.copies_async && !is_vectorized_operand(problem, operand, rows) ? share : 0;
  };
  // A rate of 0 means that the strategy was forced.
  const float step =
      kSide * kSide * kPartsDepth / std::max(parts_rate(limits), 1.F) *
      (0.48F + 0.52F * filled + if_misaligned(problem.a, problem.m, kForMisalignedA) +
       (is_presplit ? kForSplitB : if_misaligned(problem.b, problem.n, kForMisalignedB)));
  const float epilogue = 2750 + x.m * x.n / (down * across) *
                                    (has_aligned_result(problem) ? 0.11F : 0.23F) *
                                    (problem.bias.row_stride != 0 ? 4.F : 1.F);
  const float tile = groups(static_cast<float>(plan.k_per_split), kPartsDepth) * step + epilogue;

  const float width = is_presplit ? static_cast<float>(plan.panel_strips) : across;
  const float panels = groups(across, width);
  const auto rounds_of = [&](float strips) {
    return groups(x.batch * static_cast<float>(plan.splits) * down * strips, units_of(limits));
  };
  const float rounds = (panels - 1) * rounds_of(width) + rounds_of(across - (panels - 1) * width);
  // The split reads 4 bytes for each 6 that it writes.
  const float split_bytes = across * static_cast<float>(strip_bytes(problem)) * 10 / 6;
  return panels * kLeastPartsCycles +
         (is_presplit ? panels * kSplitStart + memory_cycles(split_bytes, limits) : 0) +
         overlapped(1.09F * memory_cycles(least_bytes(problem), limits), rounds * tile, 0);
}

float threads_cycles(const Problem& problem, const Plan& plan, const Limits& limits) {
  constexpr float kStart = 4200;
  const Sizes x(problem);
  // The instructions that reading a piece of an operand is worth.
  const auto piece = [&](const Matrix& operand, int64_t rows) {
    const bool along_k = is_k_major(operand);
    const bool in_vectors = (along_k ? problem.k : rows) % kThreadSide == 0 &&
                            is_vectorized(operand, {problem.batch, rows, problem.k}, along_k,
                                          kThreadSide, problem.dtype);
    const bool is_scattered = along_k && plan.lanes < kThreadSide && problem.k > 8;
    return static_cast<float>(std::min<int64_t>(rows, kThreadSide)) * (in_vectors ? 8.F : 41.F) *
           (is_scattered ? 1.27F : 1);
  };
  const float step =
      piece(problem.a, problem.m) + piece(problem.b, problem.n) + (problem.m == 1 ? 75.F : 170.F);
  // The stores of misaligned rows, and of many short rows, are scattered.
  const bool is_coalesced = problem.n % kThreadSide == 0 && (problem.n > 8 || problem.m <= 8);
  const float epilogue = 64 + std::min<float>(x.m, kThreadSide) * (is_coalesced ? 60.F : 225.F);
  const auto lanes = static_cast<float>(plan.lanes);
  const float steps = groups(static_cast<float>(plan.k_per_split), kThreadSide * lanes);
  const float threads = x.batch * groups(x.m, kThreadSide) * groups(x.n, kThreadSide) * lanes *
                        static_cast<float>(plan.splits);
  return kStart + overlapped(1.08F * memory_cycles(least_bytes(problem), limits),
                             issue_cycles(threads, steps * step + epilogue, limits),
                             steps * kStepLatency);
}

// kSmall computes these products, which have the same batch, in one kernel.
float small_cycles(std::initializer_list<const Problem*> products, int entries, float bytes,
                   const Limits& limits) {
  constexpr float kStart = 3400, kBlocksPerUnit = 5, kCyclesPerInstruction = 3.2F;
  const bool in_vectors = std::ranges::all_of(
      products, [](const Problem* problem) { return has_small_vectors(*problem); });
  float instructions = 0, chain = 0;  // of a block, and of one of its threads
  for (const Problem* problem : products) {
    const Sizes x(*problem);
    const float threads = static_cast<float>(entries) * x.m * x.n / (in_vectors ? kThreadSide : 1);
    const float each = 60 + x.k * (!in_vectors ? 13 : x.is_half() ? 11.4F : 4.9F);
    instructions += threads * each;
    chain += groups(threads, kSmallThreads) * each;
  }
  const float blocks = groups(Sizes(**products.begin()).batch, static_cast<float>(entries));
  return kStart +
         overlapped(
             0.96F * memory_cycles(bytes, limits), issue_cycles(blocks, instructions, limits),
             groups(blocks, kBlocksPerUnit * units_of(limits)) * chain * kCyclesPerInstruction);
}

float outer_cycles(const Problem& problem, const Limits& limits) {
  constexpr float kStart = 2800, kCyclesPerInstruction = 4.6F;
  const Sizes x(problem);
  const float width = has_aligned_result(problem) ? kVectorBytes / x.element : 1;
  const float depth = problem.k > 1 ? kThreadSide : 1;
  // The stores of short rows are scattered.
  const float row_bytes = x.n * x.element, scatter = row_bytes < 32 ? 16 : row_bytes < 64 ? 6 : 1;
  const float row = (13 + depth * (2.9F + 0.73F * width)) * scatter;
  const float each = 100 + 8 * x.k * width + std::min<float>(x.m, kOuterRows) * row;
  const float threads = x.batch * groups(x.m, kOuterRows) * x.n / width;
  return kStart + overlapped(1.04F * memory_cycles(least_bytes(problem), limits),
                             issue_cycles(threads, each, limits), each * kCyclesPerInstruction);
}

}  // namespace

float memory_cycles(float bytes, const Limits& limits) {
  return bytes / (limits.tuning->gemm.bytes_per_cycle * units_of(limits));
}

float streaming_cycles(float bytes, const Limits& limits) {
  return static_cast<float>(limits.launch_cycles) + memory_cycles(bytes, limits);
}

float summing_cycles(float bytes, const Limits& limits) {
  constexpr float kStart = 3350;
  return bytes > 0 ? kStart + 0.87F * memory_cycles(bytes, limits) : 0;
}

float least_bytes(const Problem& problem) {
  const Sizes x(problem);
  return bytes_of(problem.a, x, x.m, x.k) + bytes_of(problem.b, x, x.n, x.k) +
         bytes_of(problem.bias, x, x.m, x.n) + x.result_bytes();
}

float parts_rate(const Limits& limits) {
  const auto& tuning = limits.tuning->gemm;
  return limits.has_wgmma ? tuning.wgmma_parts_terms_per_cycle : tuning.parts_terms_per_cycle;
}

float cycles_of(const Problem& problem, const Plan& plan, const Limits& limits) {
  const auto partial_bytes = static_cast<float>(partial_bytes_of(problem, plan));
  // The partial results of kParts are large enough for their writes to count too.
  const float passes = plan.strategy == Plan::Strategy::kParts ? 1.5F : 1;
  const float summing = plan.splits > 1 ? streaming_cycles(passes * partial_bytes, limits) : 0;
  switch (plan.strategy) {
    case Plan::Strategy::kTiles:
      return tiles_cycles(problem, plan, limits) + summing;
    case Plan::Strategy::kParts:
      return parts_cycles(problem, plan, limits) + summing;
    case Plan::Strategy::kThreads:
      return threads_cycles(problem, plan, limits) + summing;
    case Plan::Strategy::kSmall:
      return small_cycles({&problem}, plan.entries, least_bytes(problem), limits);
    default:
      return outer_cycles(problem, limits);
  }
}

float tile_gradients_cycles(const Gradients& gradients, const GradientsPlan& plan,
                            const Limits& limits) {
  constexpr float kStart = 5770.F;
  // The cycles of a block that has its compute unit to itself, for each size of tile.
  constexpr std::array kStartAndEnd{3700.F, 4950.F, 9700.F}, kStep{1350.F, 1940.F, 3590.F};
  constexpr std::array kToRealign{637.F, 1260.F, 2000.F};
  constexpr float kForMisalignedA = 480.F, kForBias = 292.F, kForSecondBlock = 0.426F;
  const Problem& right = gradients.right;
  const Plan& tiling = plan.right.plan;
  const Sizes x(right);
  const BlockTile tile = BlockTile::of_gradients(tiling.size, limits.copies_async);
  const auto size = static_cast<size_t>(tiling.size);
  const float down = groups(x.m, static_cast<float>(tile.rows)), rows = x.m / down;
  const auto across = static_cast<float>(plan.left.plan.splits);
  const auto splits = static_cast<float>(tiling.splits);

  const bool realigns = !is_vectorized_operand(right, right.b, right.n);
  const float step = kStep.at(size) + (realigns ? kToRealign.at(size) : 0) +
                     (is_vectorized_operand(right, right.a, right.m) ? 0 : kForMisalignedA) +
                     (plan.bias == GradientsPlan::Bias::kApart ? 0 : kForBias) +
                     rows * (right.m % 2 == 0 ? 12.3F : 41.6F);
  const float block = kStartAndEnd.at(size) + rows * (has_aligned_result(right) ? 5.44F : 26.4F) +
                      groups(x.k, static_cast<float>(tile.depth)) / splits * step;
  const float blocks = x.batch * down * across * splits / units_of(limits);
  const auto resident = static_cast<float>(gradient_tile_blocks(tiling.size));
  const float rounds = std::max(blocks / resident, 1.F);
  const float latency = (rounds + 0.856F * (groups(rounds, 1) - rounds)) * block *
                        (blocks > 1 && resident > 1 ? 1 + kForSecondBlock : 1);

  const float grad = x.batch * x.n * x.k * x.element, first = x.batch * x.m * x.k * x.element;
  const float repeated = (down - 1) * grad + (across - 1) * first + (splits - 1) * x.result_bytes();
  const float bytes = grad + 2 * (first + x.result_bytes()) + 0.504F * repeated +
                      1.51F * static_cast<float>(plan.workspace_bytes);
  const float arithmetic = 2 * groups(blocks, 1) * x.k / splits *
                           static_cast<float>(tile.rows * tile.columns) *
                           (limits.has_wgmma ? 1 : 2) / terms_per_cycle(right.dtype, limits);
  return kStart + overlapped(memory_cycles(bytes, limits), latency, arithmetic) +
         summing_cycles(static_cast<float>(plan.left.plan.workspace_bytes), limits) +
         summing_cycles(static_cast<float>(tiling.workspace_bytes), limits);
}

float small_gradients_cycles(const Gradients& gradients, int entries, bool copies,
                             const Limits& limits) {
  const Sizes x(gradients.left);
  const float elements = 2 * x.n * (x.m + x.k) + (copies ? 2.F : 1.F) * x.m * x.k;
  return small_cycles({&gradients.left, &gradients.right}, entries, x.batch * elements * x.element,
                      limits);
}

bool suits_blas_layout(const Problem& problem) {
  return size_of(problem.dtype) > 2 || (are_vectorized(problem) && has_aligned_result(problem));
}

float blas_copy_cycles(const Problem& problem, const Limits& limits) {
  const Sizes x(problem);
  float cycles = 0;
  if (problem.bias.data != nullptr) cycles += streaming_cycles(3 * x.result_bytes(), limits);
  if (problem.periods[0] != 0)
    cycles += 2 * streaming_cycles(2 * x.batch * (x.m + x.n) * x.k * x.element, limits);
  return cycles;
}

float blas_cycles(const Problem& problem, Blas blas, const Limits& limits) {
  constexpr float kStart = 4800;
  const auto& tuning = limits.tuning->gemm;
  const Sizes x(problem);
  const bool on_cores = uses_matrix_cores(problem.dtype, limits);
  const float slowdown = suits_blas_layout(problem) ? 1 : tuning.blas_misaligned_slowdown;
  const float rate = blas == Blas::kTf32 && problem.dtype == DType::kFloat32
                         ? tuning.half_terms_per_cycle / 2
                         : terms_per_cycle(problem.dtype, limits);
  // The multiply-adds that a batch entry is worth, with the padding of tiles and their epilogues. A
  // matrix times a vector has kernels of its own.
  const auto padded = [&](float size) {
    const float usual = std::max(size + 20, 34.F);
    // For float32, there are few tiles narrower than 64.
    return problem.dtype == DType::kFloat32 && size > 32 ? (usual + 64 * groups(size, 64)) / 2
                                                         : usual;
  };
  const float side = std::min(x.m, x.n);
  const float terms =
      side == 1 ? std::max({x.m, x.n, 93.F}) * (on_cores ? 8400.F : 280.F)
                : padded(x.m) * padded(x.n) * slowdown * (1.22F * x.k + (on_cores ? 82.F : 29.F));
  // A batch has no split-K, and each of its entries takes a block.
  constexpr float kBlockCycles = 700;
  const float latency =
      std::max(side == 1 || x.batch == 1 ? 0 : x.k * (on_cores ? 4.5F * slowdown : 66),
               side == 1 ? 0 : x.batch * kBlockCycles / units_of(limits));
  const float memory = memory_cycles(least_bytes(problem), limits) * std::max(1.06F, slowdown / 3);
  return kStart + overlapped(memory, x.batch * terms / (rate * units_of(limits)), latency) +
         blas_copy_cycles(problem, limits);
}

}  // namespace hipgrad::hip::gemm
