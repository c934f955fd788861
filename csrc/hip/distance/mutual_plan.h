// The schedule of the gradient that visits each pair once, and adds its terms to both of its points
// (as N-body codes do, by Newton's third law). Plain C++.
//
// The side with more points is the "own" side, and is cut into strips. A "plane" is one tile of
// features in one batch entry, and a "unit" of work is one strip against a few other points in one
// plane. As in stream-K, all units form one sequence (by plane, strip and other point), and each
// block takes an equal range of it, which balances a triangle as well as a rectangle.
//
// Every unit writes partial sums for its other points. To bound their memory, a launch takes only a
// "panel" of the sequence: some whole planes, or some strips of one plane. A second kernel adds up
// each panel's partial sums, and carries the totals over to the plane's next panel.
#pragma once

#include <optional>

#include "hip/distance/strategies.h"

namespace hipgrad::hip::distance {

// The strips of a plane.
struct MutualStrips {
  static constexpr int kAcross = 8;        // threads along the features
  static constexpr int kThreadPoints = 8;  // a thread's own points
  static constexpr int kPoints = kThreads / kAcross * kThreadPoints, kUnitPoints = 16;

  int owns, others;
  bool condensed;  // If so, the own points are the columns, and only earlier points are their
                   // others.

  constexpr int count() const { return ceil_div(owns, kPoints); }
  // In a triangle the first strip has the fewest pairs, so that is the one to be short.
  constexpr int shortfall() const { return condensed ? -owns & (kPoints - 1) : 0; }
  constexpr int strip_of(int own) const { return (own + shortfall()) / kPoints; }
  constexpr int begin(int strip) const { return count_below(shortfall(), strip * kPoints, +owns); }
  constexpr int others_of(int strip) const {
    return condensed ? count_below(0, begin(strip + 1), +others) : +others;
  }
  constexpr int units_of(int strip) const { return ceil_div(others_of(strip), kUnitPoints); }

  constexpr int64_t units_before(int strip) const {
    constexpr int kGrowth = kPoints / kUnitPoints;
    const int first = units_of(0), most = ceil_div(others, kUnitPoints);
    const int64_t growing = count_below(0, strip, ceil_div(most - first, kGrowth));
    return growing * (first + (growing - 1) * (kGrowth / 2)) + (strip - growing) * most;
  }
};

// The work of one launch, and its arrays. Each array has a row of `features` numbers for a point.
struct MutualPanel {
  MutualStrips all;
  int features;  // of a plane
  uint32_t planes_per_entry;
  int first_plane, planes, first_strip, strips;
  int plane_units = 0, block_units = 0;
  void* other_sums = nullptr;  // [unit][kUnitPoints]
  // [slot][kPoints]. It is null if each block has a whole strip, and writes that strip's results.
  void* own_sums = nullptr;
  void* carried = nullptr;  // [other point]: the totals of the plane's earlier panels

  constexpr int units() const { return planes * plane_units; }
  constexpr int blocks() const { return ceil_div(units(), block_units); }
  constexpr bool ends_planes() const { return first_strip + strips == all.count(); }

  // `plane` counts from the panel's first plane, and `strip` from the plane's first strip.
  constexpr int first_unit(int plane, int strip) const {
    return plane * plane_units +
           static_cast<int>(all.units_before(strip) - all.units_before(first_strip));
  }
  // Where a block leaves its share of a strip's sums. Along the sequence of units, the block or the
  // strip grows from each share to the next, so their sum is unique.
  constexpr int slot(int block, int plane, int strip) const {
    return block + plane * strips + strip - first_strip;
  }
};

// The width of the narrow tile, which is the only one in float64. The wide tile has twice as many.
inline constexpr int kMutualFeatures = 2 * MutualStrips::kAcross;

// The instructions that add one feature of one pair to both points. A square root counts as three.
constexpr int mutual_term(const Metric& metric) {
  return metric.p == 2 ? 3 : metric.p == 1.5 ? 7 : metric.p == 3 ? 4 : 5;
}

// Returns nothing if the strategy cannot run the problem.
std::optional<TimedGradientPlan> plan_mutual(const GradientProblem& problem, const Limits& limits);
void run_mutual(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
                const Queue& queue);

void launch_mutual_tiles(const PointProblem& own, const MutualPanel& panel, const Queue& queue);
// Writes the results of a panel's own points, or of its other points. A condensed problem has only
// the latter, which get both kinds of partial sums.
void launch_mutual_totals(const PointProblem& side, bool is_own, const MutualPanel& panel,
                          const Queue& queue);

}  // namespace hipgrad::hip::distance
