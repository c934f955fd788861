// Searches for the shape of kBoxes with the least estimated time.
//
// A box takes as many whole batch entries as fit. If that is too much for shared memory, or leaves
// too few blocks, it keeps the shortest of M, N and K whole, cuts one of the others to one of a few
// sizes, and takes as much of the third as fits. The block walks along that third axis.
#include <algorithm>
#include <utility>

#include "hip/gemm/box_cost.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::gemm {
namespace {

// A carried sum adds one rounding error in each step, to those of the job's own running sum.
constexpr int kMostSteps = kLongestRunningSum / 4;

// Divides `size` into the fewest nearly equal parts of at most `most`, and returns a part's size.
// Unless there is only one part, that is a multiple of `granule`.
int evenly(int64_t size, int most, int granule) {
  if (size <= most) return static_cast<int>(size);
  const int64_t parts = ceil_div(size, std::max(most / granule, 1) * granule);
  return static_cast<int>(round_up(ceil_div(size, parts), granule));
}

class Search {
 public:
  Search(const BoxWork& work, const Limits& limits) : work_(&work), limits_(&limits) {
    std::ranges::sort(axes_, {}, [&](Axis axis) { return work.size[axis]; });
  }

  void try_jobs(bool on_waves) {
    const int element = size_of(work_->dtype);
    // The ends of an output's lines are stored by 16 threads for each of eight lines.
    const int least = std::max(element == 2 ? 128 : 64, 2 * limits_->wave_size);
    for (int threads = least; threads <= box_threads(element); threads *= 2) {
      try_blocks({{1, 1, 1, 1, 1}, kEntry, 1, threads, on_waves});
      if (is_tiny()) return;
    }
  }

  // The estimates of shared memory may have been too low, so the best few shapes are laid out.
  std::optional<BoxChoice> finish() const {
    std::optional<BoxChoice> best;
    for (const Candidate& candidate : candidates_) {
      if (candidate.cycles >= (best ? best->cycles : kNever)) break;
      const auto choice = laid_out(candidate);
      if (choice && (!best || choice->cycles < best->cycles)) best = choice;
    }
    return best;
  }

 private:
  struct Candidate {
    BoxShape shape{};
    Axis fitted = kEntry;  // the axis whose extent shared memory limits
    float cycles = kNever;
  };

  // Makes the box smaller until it fits.
  std::optional<BoxChoice> laid_out(Candidate candidate) const {
    const Axis axis = candidate.fitted;
    const int granule = granule_of(candidate.shape, axis);
    while (candidate.cycles < kNever) {
      BoxShape shape = candidate.shape;
      const BoxLayout layout(*work_, shape, *limits_);
      int& extent = shape.extent[axis];
      if (layout.bytes <= room_for(shape) || extent <= granule) {
        const int64_t workspace = layout.workspace_bytes(*work_);
        if (layout.bytes > limits_->shared_bytes || workspace > kMostPartialBytes) break;
        return BoxChoice{shape, candidate.cycles, workspace};
      }
      extent = evenly(work_->size[axis], extent - std::max(extent / 16, 1), granule);
      candidate = with_best_steps(shape, axis);
    }
    return std::nullopt;
  }

  int blocks_per_unit(const BoxShape& shape) const {
    const int element = size_of(work_->dtype);
    return box_blocks(element) * box_threads(element) / shape.threads;
  }
  int room_for(const BoxShape& shape) const {
    const int reserved = limits_->reserved_shared_bytes;
    return std::min((limits_->shared_bytes + reserved) / blocks_per_unit(shape) - reserved,
                    limits_->tuning->gemm.most_box_bytes);
  }
  // A box starts at an aligned vector of every line, and at a whole tile.
  static int granule_of(const BoxShape& shape, Axis axis) {
    return axis == kEntry ? 1 : shape.on_waves ? kBoxTileSide : 8;
  }
  // Whether all the work is one small box, for which the search would take longer than the kernel.
  bool is_tiny() const {
    const auto [entries, m, n, k, none] = work_->size;
    return std::max({entries, m, n, k}) <= 16 && work_->outer_entries() == 1;
  }

  void try_blocks(BoxShape shape) {
    const auto [shortest, middle, longest] = axes_;
    if (work_->size[longest] <= kLongestExtent) {
      for (const Axis axis : axes_) shape.extent[axis] = static_cast<int>(work_->size[axis]);
      if (try_fitting(shape, kEntry) > 1 || is_tiny()) return;
    }
    constexpr int kMostOfShortest = 128, kCutGranule = 32;
    shape.extent[shortest] = evenly(work_->size[shortest], kMostOfShortest, kCutGranule);
    for (const auto& [fitted, cut] : {std::pair{longest, middle}, {middle, longest}}) {
      shape.extent[cut] = 0;
      for (const int most : {4096, 512, 256, 128, 64, 32}) {
        const int extent = evenly(work_->size[cut], most, kCutGranule);
        if (std::exchange(shape.extent[cut], extent) == extent) continue;
        shape.walk = fitted;
        try_fitting(shape, fitted);
        shape.walk = kEntry;
        if (work_->shares_a_matrix()) try_fitting(shape, fitted);
      }
    }
  }

  // Tries as much of `axis` as fits, or less if that would leave compute units without a block.
  // Returns the extent that it tried, or 0.
  int try_fitting(BoxShape shape, Axis axis) {
    const int64_t size = work_->size[axis];
    const int granule = granule_of(shape, axis);
    const auto bytes_with = [&](int64_t extent) {
      shape.extent[axis] = static_cast<int>(std::min(extent, size));
      return estimated_bytes(*work_, shape, *limits_);
    };
    const auto room = static_cast<float>(room_for(shape));
    const float least = bytes_with(granule);
    if (least > room) return 0;
    // The bytes grow nearly in proportion.
    constexpr int kProbe = 8;
    const auto probed = static_cast<float>(std::min<int64_t>(size, kProbe * granule) - granule);
    const float each = probed > 0 ? (bytes_with(kProbe * granule) - least) / probed : 0;
    const float most =
        std::min<float>(kLongestExtent, granule + (room - least) / std::max(each, 1.F));

    float others = static_cast<float>(work_->outer_entries());
    for (const Axis other : kAxes) {
      if (other != axis) others *= static_cast<float>(work_->size[other]) / shape.extent[other];
    }
    const float blocks = static_cast<float>(blocks_per_unit(shape) * limits_->compute_units);
    const float spread = std::max<float>(static_cast<float>(size) * others / blocks, granule);
    const auto try_at_most = [&](float extent) {
      const int whole = static_cast<int>(extent);
      const bool in_jobs = shape.on_waves && axis != kEntry && whole >= 64;
      shape.extent[axis] = evenly(size, whole, in_jobs ? 2 * granule : granule);
      const Candidate candidate = with_best_steps(shape, axis);
      if (candidate.cycles >= candidates_.back().cycles) return;
      candidates_.back() = candidate;
      std::ranges::sort(candidates_, {}, &Candidate::cycles);
    };
    try_at_most(std::min(most, 4 * spread));
    if (spread < most) try_at_most(spread + static_cast<float>(granule - 1));
    return shape.extent[axis];
  }

  // Offsets within a box have 32 bits.
  bool has_short_offsets(const BoxShape& shape) const {
    const int64_t most = INT32_MAX / size_of(real_of(work_->dtype)) / 2;
    return std::ranges::all_of(work_->inputs,
                               [&](const BoxInput& input) { return input.reach(shape) < most; }) &&
           std::ranges::all_of(work_->outputs, [&](const BoxOutput& output) {
             return shape.extent[output.rows] * work_->size[output.columns] < most;
           });
  }

  Candidate with_best_steps(BoxShape shape, Axis fitted) const {
    Candidate best;
    if (!has_short_offsets(shape)) return best;
    const BoxCost cost(*work_, shape, *limits_);
    const auto per_unit = static_cast<float>(blocks_per_unit(shape));
    const float filling = per_unit * static_cast<float>(limits_->compute_units) / cost.walks();
    float tried = 0;
    // The walk is divided among as many blocks as fill the card a few times, or not at all, or into
    // single boxes.
    for (const float parts : {1.F, filling, 2 * filling, 4 * filling, cost.boxes_along()}) {
      const float steps =
          std::min<float>(groups(cost.boxes_along(), std::max(whole_part(parts), 1.F)), kMostSteps);
      if (std::exchange(tried, steps) == steps) continue;
      const float cycles = cost.cycles(steps, per_unit);
      shape.steps = static_cast<int>(steps);
      if (cycles < best.cycles) best = {shape, fitted, cycles};
    }
    return best;
  }

  const BoxWork* work_;
  const Limits* limits_;
  std::array<Axis, 3> axes_{kM, kN, kK};  // from the shortest to the longest
  std::array<Candidate, 3> candidates_;   // the best so far, in order
};

}  // namespace

std::optional<BoxChoice> choose_box(const BoxWork& work, const Limits& limits) {
  const Forced forced = limits.tuning->gemm.box_jobs;
  const bool has_waves = limits.has_matrix_cores && size_of(work.dtype) == 2;
  // If two of the three axes are very short, a tile for matrix cores is nearly all padding.
  const auto [entries, m, n, k, none] = work.size;
  const bool is_thin = std::min({m * n, m * k, n * k}) <= 32;
  Search search(work, limits);
  if (has_waves && !forces(forced, BoxJobs::kThreads)) search.try_jobs(true);
  if (!has_waves || forces(forced, BoxJobs::kThreads) || (is_thin && forced == 0))
    search.try_jobs(false);
  return search.finish();
}

}  // namespace hipgrad::hip::gemm
