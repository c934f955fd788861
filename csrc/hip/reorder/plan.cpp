// Widens the elements as far as the layout allows, and then picks the widest tile that fits.
#include <optional>

#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

// Whether vectors of `width` elements are aligned in an operand, wherever the dimensions other
// than `inner` and `also` lead.
bool is_vectorized(const Problem& problem, Operand operand, int width, size_t inner, size_t also) {
  const void* data = operand == kSource ? problem.source : problem.target;
  bool vectorized = is_aligned(data, int64_t{width} * problem.element_bytes);
  for (size_t d = 0; d < problem.dims.size(); ++d) {
    vectorized &= d == inner || d == also || problem.dims[d].stride[operand] % width == 0;
  }
  return vectorized;
}

// Where the innermost dimension stays, neighbours move as one element.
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

// Whether the source may be read `extra` elements past its last.
bool is_readable(const Problem& problem, int64_t extra) {
  int64_t last = extra;
  for (const auto& dim : problem.dims) last += (dim.size - 1) * dim.stride[kSource];
  return static_cast<const char*>(problem.source) + last * problem.element_bytes <
         problem.readable_end;
}

std::optional<Plan> plan_registers(const Problem& problem, size_t turned) {
  const int wide = kVectorBytes / problem.element_bytes;
  const Dim<2>&a = problem.dims[turned], &b = problem.dims[0];
  const auto is_short = [&](int64_t side) {
    return side == wide || (side < wide && std::ranges::count(kNarrowSides, side) > 0);
  };
  const bool whole_a = a.size % wide == 0 && is_vectorized(problem, kSource, wide, turned, turned);
  const bool whole_b = b.size % wide == 0 && is_vectorized(problem, kTarget, wide, 0, 0);
  const auto tiled = [&](int64_t source_side, int64_t target_side) {
    return Plan{Plan::Strategy::kRegisters, problem, turned, static_cast<int>(source_side),
                static_cast<int>(target_side)};
  };
  if (whole_a && whole_b) return tiled(wide, wide);
  if (whole_a && is_short(b.size) && a.stride[kTarget] == b.size &&
      is_vectorized(problem, kTarget, wide, 0, turned)) {
    return tiled(wide, b.size);
  }
  // The source's short rows may have a gap, as a block of channels that is not full has.
  const int64_t row = b.stride[kSource];
  if (whole_b && is_short(row) && a.size <= row && problem.present == b.size &&
      is_vectorized(problem, kSource, wide, 0, turned) && is_readable(problem, row - a.size)) {
    return tiled(row, wide);
  }
  return std::nullopt;
}

std::optional<Plan> plan_runs(const Problem& problem, size_t turned) {
  // Under a word a thread, single elements are faster.
  constexpr int kTileBytes = 16 * kRunThreads * kWordBytes, kLeastBytes = kRunThreads * kWordBytes;
  constexpr int kRunBytes = 128;  // the least worth cutting a dimension into
  const int bytes = problem.element_bytes;
  const int64_t size_a = problem.dims[turned].size, size_b = problem.dims[0].size;
  if (bytes > kWordBytes || size_a * size_b * bytes < kLeastBytes) return std::nullopt;

  const auto cut = [](int64_t size, int64_t most) { return ceil_div(size, ceil_div(size, most)); };
  const int run = kRunBytes / bytes, elements = kTileBytes / bytes;
  int64_t tile_b = cut(size_b, 2 * run);
  const int64_t tile_a = cut(size_a, std::max<int64_t>(elements / tile_b, run));
  if (tile_b < size_b)
    tile_b = cut(size_b, std::clamp<int64_t>(elements / tile_a, run, elements / 8));
  return Plan{Plan::Strategy::kRuns, problem, turned, static_cast<int>(tile_a),
              static_cast<int>(tile_b)};
}

}  // namespace

Plan plan(const Problem& given, const Limits& /*limits*/) {
  const Problem problem = widened(given);
  const auto found =
      std::ranges::find(problem.dims, 1, [](const auto& dim) { return dim.stride[kSource]; });
  if (found != problem.dims.begin() && found != problem.dims.end()) {
    const auto turned = static_cast<size_t>(found - problem.dims.begin());
    if (auto chosen = plan_registers(problem, turned)) return *chosen;
    if (auto chosen = plan_runs(problem, turned)) return *chosen;
  }
  return {Plan::Strategy::kRegisters, problem, 0, 1, 1};
}

void run(const Problem& /*problem*/, const Plan& plan, void* /*workspace*/, const Queue& queue) {
  (plan.strategy == Plan::Strategy::kRuns ? launch_runs : launch_registers)(plan, queue);
}

}  // namespace hipgrad::hip::reorder
