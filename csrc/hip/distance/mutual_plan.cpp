// Cuts the work of mutual_plan.h into panels that fit the workspace, and runs them.
#include "hip/distance/mutual_plan.h"

#include <numeric>

#include "hip/platform/tuning.h"

namespace hipgrad::hip::distance {
namespace {

// A block keeps plain running sums over this many units. Even if all 512 terms round the same way,
// the error stays under the 2e-5 that we promise.
constexpr int kMostBlockUnits = 512 / MutualStrips::kUnitPoints;

int own_side(const GradientProblem& problem) {
  return problem.condensed || problem.points[0].count >= problem.points[1].count ? 0 : 1;
}

class MutualSchedule {
 public:
  MutualSchedule(const GradientProblem& problem, int features, const Limits& limits)
      : row_bytes_(features * size_of(real_of(problem.dtype))),
        resident_(limits.tuning->distance.mutual_blocks_per_unit * limits.compute_units),
        most_bytes_(limits.tuning->distance.mutual_partial_bytes) {
    const auto [few, many] = std::minmax(problem.points[0].count, problem.points[1].count);
    const MutualStrips all{static_cast<int>(many), static_cast<int>(few), problem.condensed};
    const auto tiles = static_cast<int>(ceil_div(problem.features, features));
    whole_ = {all,
              features,
              static_cast<uint32_t>(tiles),
              0,
              static_cast<int>(count_of(problem.batch)) * tiles,
              0,
              all.count()};
    has_whole_strips_ = !all.condensed && all.units_of(0) <= kMostBlockUnits &&
                        3 * product(whole_.planes, whole_.strips) >= 2.0 * resident_;
    const auto most_planes =
        longest(whole_.planes, [&](int planes) { return fits(planes, 0, whole_.strips); });
    if (most_planes > 0) {
      planes_ = ceil_div(whole_.planes, ceil_div(whole_.planes, most_planes));
      cuts_.push_back(whole_.strips);
      return;
    }
    carried_bytes_ = int64_t{all.condensed ? all.owns : all.others} * row_bytes_;
    // With a single strip in each panel, the carried totals would double the traffic.
    if (!fits(1, std::max(whole_.strips - 2, 0), std::min(whole_.strips, 2))) return;
    while (cuts_.back() < whole_.strips) {
      const int first = cuts_.back();
      const int strips =
          longest(whole_.strips - first, [&](int count) { return fits(1, first, count); });
      if (strips == 0) return;
      cuts_.push_back(first + strips);
    }
  }

  bool is_possible() const { return cuts_.back() == whole_.strips; }
  bool has_whole_strips() const { return has_whole_strips_; }
  int64_t panels() const { return ceil_div(whole_.planes, planes_) * (std::ssize(cuts_) - 1); }
  double units() const { return product(whole_.planes, whole_.all.units_before(whole_.strips)); }

  int64_t workspace_bytes() const {
    int64_t most = 0;
    for (size_t cut = 1; cut < cuts_.size(); ++cut) {
      // The last panel may have fewer planes, and yet more blocks.
      for (const int planes : {planes_, (whole_.planes - 1) % planes_ + 1})
        most = std::max(most, bytes_of(panel(planes, cuts_[cut - 1], cuts_[cut] - cuts_[cut - 1])));
    }
    return most;
  }

  template <class F>
  void for_each_panel(char* workspace, F f) const {
    for (int plane = 0; plane < whole_.planes; plane += planes_) {
      for (size_t cut = 1; cut < cuts_.size(); ++cut) {
        MutualPanel each = panel(std::min(planes_, whole_.planes - plane), cuts_[cut - 1],
                                 cuts_[cut] - cuts_[cut - 1]);
        each.first_plane = plane;
        each.carried = workspace;
        each.other_sums = workspace + carried_bytes_;
        if (!has_whole_strips_) each.own_sums = workspace + own_sums_at(each);
        f(each);
      }
    }
  }

 private:
  // The largest count up to `most` that passes `test`, by bisection, or 0.
  template <class Test>
  static int longest(int most, Test test) {
    int passed = 0;
    for (int failed = most + 1, count = most; failed - passed > 1;
         count = std::midpoint(passed, failed)) {
      (test(count) ? passed : failed) = count;
    }
    return passed;
  }

  int64_t units_between(int first_strip, int strips) const {
    return whole_.all.units_before(first_strip + strips) - whole_.all.units_before(first_strip);
  }

  // Its blocks fill the card a whole number of times.
  MutualPanel panel(int planes, int first_strip, int strips) const {
    MutualPanel made = whole_;
    made.planes = planes;
    made.first_strip = first_strip;
    made.strips = strips;
    made.plane_units = static_cast<int>(units_between(first_strip, strips));
    const int rounds = ceil_div(made.units(), resident_ * kMostBlockUnits);
    made.block_units =
        has_whole_strips_ ? made.all.units_of(0) : ceil_div(made.units(), rounds * resident_);
    return made;
  }

  int64_t own_sums_at(const MutualPanel& panel) const {
    return carried_bytes_ + int64_t{panel.units()} * MutualStrips::kUnitPoints * row_bytes_;
  }
  int64_t bytes_of(const MutualPanel& panel) const {
    const int slots = has_whole_strips_ ? 0 : panel.blocks() + panel.planes * panel.strips;
    return own_sums_at(panel) + int64_t{slots} * MutualStrips::kPoints * row_bytes_;
  }
  bool fits(int planes, int first_strip, int strips) const {
    // The first test keeps the count of units within 32 bits.
    return product(planes, units_between(first_strip, strips), row_bytes_) <= most_bytes_ &&
           bytes_of(panel(planes, first_strip, strips)) <= most_bytes_;
  }

  int row_bytes_, resident_, most_bytes_;
  MutualPanel whole_{};
  bool has_whole_strips_ = false;
  int planes_ = 1;            // of a panel
  std::vector<int> cuts_{0};  // the strips at which a plane's panels begin and end
  int64_t carried_bytes_ = 0;
};

bool can_run_mutual(const GradientProblem& problem) {
  // The kernel steps over 8 or 16 rows of a pair array with 32-bit strides in bytes.
  constexpr int64_t kMostCount = 1 << 30, kMostStride = kMostCount / 64;
  const auto is_broadcast = [&](const Dim<6>& dim) {
    return dim.stride[GradientProblem::kRowsResult] == 0 ||
           (!problem.condensed && dim.stride[GradientProblem::kColumnsResult] == 0);
  };
  const bool has_distances =
      problem.distance != nullptr || problem.metric.is_sum() || problem.dtype != DType::kFloat64;
  return problem.points[0].direction == nullptr && !problem.metric.needs_pow() && has_distances &&
         std::ranges::none_of(problem.batch, is_broadcast) &&
         std::max(problem.points[0].count, problem.points[1].count) <= kMostCount &&
         product(count_of(problem.batch), problem.features) <= kMostCount &&
         std::max({problem.grad_layout.row_stride, problem.saved_layout.row_stride,
                   problem.grad_layout.column_stride}) <= kMostStride &&
         (!problem.condensed ||
          product(problem.points[1].count, problem.grad_layout.column_stride) <= kMostStride);
}

}  // namespace

std::optional<TimedGradientPlan> plan_mutual(const GradientProblem& problem, const Limits& limits) {
  if (!can_run_mutual(problem)) return std::nullopt;
  const auto& tuning = limits.tuning->distance;
  const bool recomputes = problem.distance == nullptr && !problem.metric.is_sum();
  const auto pair_instructions = [&](int features) {
    return features * mutual_term(problem.metric) +
           tuning.mutual_weight * (problem.metric.p == 1 ? 1 : 2) +
           (recomputes ? static_cast<int>(problem.features) : 0);
  };
  const int features = std::ranges::min(
      {problem.dtype == DType::kFloat64 ? kMutualFeatures : 2 * kMutualFeatures, kMutualFeatures},
      {}, [&](int width) { return ceil_div(problem.features, width) * pair_instructions(width); });
  const MutualSchedule schedule(problem, features, limits);
  if (!schedule.is_possible()) return std::nullopt;

  const PointPlan both{.strategy = PointPlan::Strategy::kMutual, .tile_features = features};
  const double instructions = schedule.units() * MutualStrips::kPoints * MutualStrips::kUnitPoints *
                              pair_instructions(features);
  return TimedGradientPlan{{{both, both}, schedule.workspace_bytes()},
                           direct_cycles(instructions, problem.dtype, limits) +
                               product(schedule.panels(), limits.launch_cycles)};
}

void run_mutual(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
                const Queue& queue) {
  const PointProblem own(problem, own_side(problem));
  const PointProblem other(problem, problem.condensed ? 0 : 1 - own_side(problem));
  const MutualSchedule schedule(problem, plan.sides[0].tile_features, queue.limits);
  schedule.for_each_panel(static_cast<char*>(workspace), [&](const MutualPanel& panel) {
    launch_mutual_tiles(own, panel, queue);
    if (other.result != nullptr) launch_mutual_totals(other, /*is_own=*/false, panel, queue);
    if (own.result != nullptr && !problem.condensed && !schedule.has_whole_strips())
      launch_mutual_totals(own, /*is_own=*/true, panel, queue);
  });
}

}  // namespace hipgrad::hip::distance
