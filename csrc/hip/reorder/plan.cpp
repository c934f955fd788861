// The reorder plan. It first merges adjacent elements into the widest ones that the layout allows.
// Aligned problems then stay in registers, and most others go through shared memory: in tiles if
// both operands have long runs, and else in boxes.
#include "hip/platform/tuning.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

// Whether an operand's address, and its strides in all dimensions but `inner` and `also`, are
// multiples of a vector of `width` elements.
bool is_vectorized(const Problem& problem, Operand operand, int width, size_t inner, size_t also) {
  const void* data = operand == kSource ? problem.source : problem.target;
  bool vectorized = is_aligned(
      data, int64_t{width} * (operand == kSource ? problem.element_bytes : problem.target_bytes()));
  for (size_t d = 0; d < problem.dims.size(); ++d) {
    vectorized &= d == inner || d == also || problem.dims[d].stride[operand] % width == 0;
  }
  return vectorized;
}

// If the innermost dimension is contiguous in both operands, merges adjacent elements into wider
// ones, up to a whole vector.
Problem widened(Problem problem) {
  Dim<2>& inner = problem.dims[0];
  while (problem.element_bytes < kVectorBytes && inner.stride[kSource] == 1 &&
         inner.size % 2 == 0 && problem.present % 2 == 0 &&
         is_vectorized(problem, kSource, 2, 0, 0) && is_vectorized(problem, kTarget, 2, 0, 0)) {
    problem.element_bytes *= 2;
    inner.size /= 2;
    problem.present /= 2;
    for (size_t d = 1; d < problem.dims.size(); ++d) {
      for (int64_t& stride : problem.dims[d].stride) stride /= 2;
    }
  }
  if (inner.size == 1 && problem.dims.size() > 1 && problem.dims[1].stride[kTarget] == 1) {
    problem.dims.erase(problem.dims.begin());
    problem.present = problem.dims[0].size;
  }
  return problem;
}

// Whether the source's storage extends at least `extra` elements past the source's last element.
bool is_readable(const Problem& problem, int64_t extra) {
  const int64_t last = last_offset(problem.dims, kSource) + extra;
  return static_cast<const char*>(problem.source) + last * problem.element_bytes <
         problem.readable_end;
}

std::optional<Plan> plan_registers(const Problem& problem, size_t transposed) {
  const int wide = kVectorBytes / problem.element_bytes;
  const Dim<2>&a = problem.dims[transposed], &b = problem.dims[0];
  const auto is_short = [&](int64_t side) {
    return side == wide || (side < wide && std::ranges::count(kNarrowSides, side) > 0);
  };
  const bool whole_a =
      a.size % wide == 0 && is_vectorized(problem, kSource, wide, transposed, transposed);
  const bool whole_b = b.size % wide == 0 && is_vectorized(problem, kTarget, wide, 0, 0);
  const auto tiled = [&](int64_t source_side, int64_t target_side) {
    return Plan{Plan::Strategy::kRegisters, problem, transposed, static_cast<int>(source_side),
                static_cast<int>(target_side)};
  };
  if (whole_a && whole_b) return tiled(wide, wide);
  if (whole_a && is_short(b.size) && a.stride[kTarget] == b.size &&
      is_vectorized(problem, kTarget, wide, 0, transposed)) {
    return tiled(wide, b.size);
  }
  // The source's short rows may have gaps between them, as in a partly filled block of channels.
  const int64_t row = b.stride[kSource];
  if (whole_b && is_short(row) && a.size <= row && problem.present == b.size &&
      is_vectorized(problem, kSource, wide, 0, transposed) && is_readable(problem, row - a.size)) {
    return tiled(row, wide);
  }
  return std::nullopt;
}

// Whether contiguous rows are padded to aligned vectors.
bool can_realign(const Problem& problem) {
  const Dim<2>& inner = problem.dims[0];
  const int wide = kVectorBytes / problem.element_bytes;
  return problem.element_bytes > 1 && problem.present < inner.size && wide > 1 &&
         inner.stride[kSource] == 1 && inner.size % wide == 0 &&
         is_vectorized(problem, kTarget, wide, 0, 0);
}

bool can_cast(const Problem& problem) {
  const int width = cast_width(problem);
  return problem.dims[0].stride[kSource] == 1 && problem.dims[0].size % width == 0 &&
         is_vectorized(problem, kSource, width, 0, 0) &&
         is_vectorized(problem, kTarget, width, 0, 0);
}

int64_t target_row_bytes(const Problem& problem) {
  return problem.dims[0].size * problem.target_bytes();
}

// A wave of kRegisters stores square tiles in runs of two sectors. Returns whether the target's
// rows cut so many of those runs that shared memory is faster.
bool cuts_runs(const Plan& plan) {
  constexpr int kRun = 2 * kSectorBytes;
  const int64_t row = target_row_bytes(plan.problem);
  return plan.source_side == plan.target_side && row > kRun &&
         row % (row > 2 * kRun && row < 8 * kRun ? kRun : kSectorBytes) != 0;
}

// The box grows along the inner dimensions of both operands, so that both move long segments.
Plan plan_boxes(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->reorder;
  const int from = problem.element_bytes, to = problem.target_bytes();
  const int scale = from == 1 || problem.conversion ? tuning.large_box_scale : 1;
  const int budget = box_budget(tuning.box_bytes * scale, count_of(problem.dims) * (from + to),
                                ceil_div(tuning.blocks_per_unit, scale), limits);
  Box box(strides_of<kBoxOperands>(problem.dims, {kSource, kTarget}),
          {{{problem.source, from}, {problem.target, to}}});
  const int ratio = target_row_bytes(problem) % kSectorBytes == 0 ? tuning.aligned_segment_ratio
                                                                  : tuning.target_segment_ratio;
  box.grow({{box.order_of(kTarget), to}, {box.order_of(kSource), from * ratio}},
           [&](const Box& larger) { return larger.shared_bytes() <= budget; });
  return {.strategy = Plan::Strategy::kBoxes,
          .problem = problem,
          .box = std::move(box),
          .threads = std::min(tuning.threads * scale, kThreads),
          .item_steps = tuning.item_steps};
}

}  // namespace

bool beats_plain_copy(const Problem& problem) {
  const auto is_contiguous = [](const Dim<2>& dim) { return dim.stride[kSource] == 1; };
  return std::ranges::any_of(problem.dims, is_contiguous) && problem.dims[0].size > 1 &&
         (problem.dims.size() > 1 || (problem.conversion && can_cast(problem)));
}

Plan plan(const Problem& given, const Limits& limits) {
  using enum Plan::Strategy;
  const auto is_forced = [&](Plan::Strategy strategy) {
    return forces(limits.tuning->reorder.strategy, strategy);
  };
  // kRegisters cannot convert, and kCast cannot do anything else.
  if (given.conversion)
    return can_cast(given) && !is_forced(kBoxes) ? Plan{kCast, given} : plan_boxes(given, limits);

  const Problem problem = widened(given);
  // kBoxes cannot pad with zeros, and has no kernel for elements that are whole vectors.
  const bool can_box =
      problem.present == problem.dims[0].size && problem.element_bytes < kVectorBytes;
  if (can_box && is_forced(kBoxes)) return plan_boxes(problem, limits);
  if (const auto tiles = can_box && is_forced(kTiles) ? plan_tiles(problem, limits) : std::nullopt)
    return *tiles;

  const auto inner =
      std::ranges::find(problem.dims, 1, [](const auto& dim) { return dim.stride[kSource]; });
  const auto registers = inner != problem.dims.begin() && inner != problem.dims.end()
                             ? plan_registers(problem, inner - problem.dims.begin())
                             : std::nullopt;
  // Shared memory gains nothing if the source has no contiguous dimension, or if a box is tiny.
  if (can_box && inner != problem.dims.end() && !is_forced(kRegisters) &&
      (!registers || cuts_runs(*registers))) {
    Plan boxes = plan_boxes(problem, limits);
    if (const auto tiles = plan_tiles(problem, limits);
        tiles && suits_tiles(*tiles, boxes.box, limits))
      return *tiles;
    // Boxes take too many instructions to beat registers on small elements.
    if (boxes.box.volume() >= boxes.threads && (!registers || problem.element_bytes >= 4))
      return boxes;
  }
  if (registers) return *registers;
  return {.strategy = kRegisters, .problem = problem, .realigns = can_realign(problem)};
}

void run(const Problem& /*problem*/, const Plan& plan, void* /*workspace*/, const Queue& queue) {
  constexpr std::array kLaunchers{launch_registers, launch_cast, launch_boxes, launch_tiles};
  kLaunchers[static_cast<size_t>(plan.strategy)](plan, queue);
}

}  // namespace hipgrad::hip::reorder
