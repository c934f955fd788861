// One product of a box, from the staged inputs to the output's buffer.
#pragma once

#include "hip/gemm/box_jobs.h"

namespace hipgrad::hip::gemm {

// What a block does for an output in one pass over its jobs.
enum class Pass : uint8_t {
  kFirstSums,    // computes the sums, and writes them to the slots or, without slots, to the buffer
  kFurtherSums,  // computes the sums, and adds them to the slots
  kFromSlots,    // adds up the slots, and writes the result to the buffer
};

// Only the product of a forward (kForward) may have a bias, or take strips.
template <class T, bool kForward>
class BoxProduct {
 public:
  using Real = RealOf<T>;

  BoxProduct() = default;
  BoxProduct(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout, int index,
             int first_worker)
      : first_worker_(first_worker) {
    const BoxOutput& output = work.outputs[index];
    const BoxLayout::Output& jobs = layout.outputs[index];
    const bool spreads_rows = !shape.on_waves && work.inputs[output.left].along == output.sum;
    const bool spreads_columns = !shape.on_waves && work.inputs[output.right].along == output.sum;
    layout_.row_step = spreads_rows ? jobs.count.down : 1;
    layout_.column_step = spreads_columns ? jobs.count.across : 1;
    job_rows_ = spreads_rows ? 1 : jobs.rows;
    job_columns_ = spreads_columns ? 1 : jobs.columns;

    const int side = shape.on_waves ? kTileSide : kThreadJobSide;
    const auto factor = [&](int number, Axis rows, Axis sum, int step) {
      const BoxInput& input = work.inputs[number];
      const BoxLayout::Input& staged = layout.inputs[number];
      const auto stride = [&](Axis axis) -> int {
        return axis == input.along ? sizeof(T) : axis == input.lines ? staged.pitch : 0;
      };
      const bool k_major = input.along == sum, is_bias = sum != output.sum;
      int last = staged.at + (shape.extent[input.entries] - 1) * staged.entry_pitch;
      if (k_major || is_bias) last += (shape.extent[input.lines] - 1) * staged.pitch;
      if (!k_major || is_bias) last += (staged.chunks - 1) * kVectorBytes;
      return Factor{.at = staged.at,
                    .entry_pitch = staged.entry_pitch,
                    .pitch = staged.pitch,
                    .index_stride = stride(rows),
                    .k_stride = stride(sum),
                    .part_stride = (shape.on_waves ? kTileSide : step) * stride(rows),
                    .split_stride = jobs.splits * side * stride(sum),
                    .last = last,
                    .k_major = k_major};
    };
    layout_.a = factor(output.left, output.rows, output.sum, layout_.row_step);
    layout_.b = factor(output.right, output.columns, output.sum, layout_.column_step);
    if (work.has_bias()) layout_.bias = factor(kThird, kM, kN, layout_.row_step);
    layout_.result_pitch = jobs.pitch;
    layout_.splits = jobs.splits;
    result_at_ = jobs.at;
    result_entry_pitch_ = shape.extent[output.rows] * jobs.pitch;
    result_bytes_ = jobs.element_bytes;

    const JobCounts& runs = jobs.runs;
    const int adjacent = shape.on_waves ? runs.across : adjacent_jobs(runs.across);
    by_adjacent_ = SmallDivider(adjacent);
    by_down_ = SmallDivider(runs.down);
    by_across_ = SmallDivider(runs.across / adjacent);
    by_entries_ = SmallDivider(runs.entries);
    runs_ = runs.all();
    goes_down_ = runs.down < jobs.count.down;
    goes_across_ = runs.across < jobs.count.across;
    const int rows = goes_down_ ? runs.down * job_rows_ : 0;
    const int columns = goes_across_ ? runs.across * job_columns_ : 0;
    const int entries = goes_down_ || goes_across_ ? 0 : runs.entries;
    step_ = offsets_of(entries, rows, columns);
    run_axis_ = goes_down_ ? output.rows : goes_across_ ? output.columns : kEntry;
    distance_ = entries + rows + columns;
    run_end_ = goes_down_     ? jobs.count.down * job_rows_
               : goes_across_ ? jobs.count.across * job_columns_
                              : jobs.count.entries;

    strip_depth_ = takes_strips(work, shape) ? shape.extent[kK] : 0;
    rows_ = output.rows;
    columns_ = output.columns;
    sum_ = output.sum;
    slots_at_ = jobs.slotted ? jobs.slots_at : 0;
    slots_ = jobs.slots();
    writes_runs_ = writes_runs(work, output, shape.on_waves);
    alpha_ = static_cast<Real>(work.alpha);
    beta_ = static_cast<Real>(work.beta);
  }

  // `skew` is the misalignment of the output's buffer.
  template <bool kOnWaves>
  HIPGRAD_DEVICE void run(Pass pass, const BoxStep& step, int skew) const {
    if constexpr (!kOnWaves) {
      take_runs<ThreadJob<T>>(pass, step, skew);
    } else if constexpr (std::is_same_v<Tile<T>, FmaTile<T>>) {
      require_matrix_cores();
    } else if (kForward && strip_depth_ != 0) {
      if constexpr (kForward) {
        strip_depth_ <= 16   ? take_runs<StripJob<T, 16>>(pass, step, skew)
        : strip_depth_ <= 32 ? take_runs<StripJob<T, 32>>(pass, step, skew)
                             : take_runs<StripJob<T, kMostStripDepth>>(pass, step, skew);
      }
    } else if (job_rows_ == kTileSide) {
      job_columns_ == kTileSide ? take_runs<WaveJob<T, 1, 1>>(pass, step, skew)
                                : take_runs<WaveJob<T, 1, 2>>(pass, step, skew);
    } else {
      job_columns_ == kTileSide ? take_runs<WaveJob<T, 2, 1>>(pass, step, skew)
                                : take_runs<WaveJob<T, 2, 2>>(pass, step, skew);
    }
  }

 private:
  constexpr JobPlace offsets_of(int entry, int row, int column) const {
    const auto offset = [&](const Factor& factor, int index) {
      return entry * factor.entry_pitch + index * factor.index_stride;
    };
    return {offset(layout_.a, row),
            offset(layout_.b, column),
            offset(layout_.bias, row) + column * layout_.bias.k_stride,
            entry * result_entry_pitch_ + row * layout_.result_pitch + column * result_bytes_,
            row,
            column};
  }

  // Each phase reloads its constants, because they are too many to keep in scalar registers.
  HIPGRAD_DEVICE const BoxProduct& reloaded() const { return args_in_loop(*this); }

  template <class Job>
  HIPGRAD_DEVICE void take_runs(Pass pass, const BoxStep& step, int skew) const {
    const int count = runs_ * (pass == Pass::kFromSlots ? 1 : layout_.splits);
#pragma unroll 1
    for (int index = rotated(Job::worker(), first_worker_, Job::workers()); index < count;
         index += Job::workers())
      reloaded().template take_run<Job>(pass, step, skew, index);
  }

  template <class Job>
  HIPGRAD_DEVICE void take_run(Pass pass, const BoxStep& step, int skew, int index) const {
    int split = index;
    const int within = take_digit(split, by_adjacent_);
    const int row = take_digit(split, by_down_) * job_rows_;
    const int column =
        (take_digit(split, by_across_) * by_adjacent_.divisor + within) * job_columns_;
    const int entry = take_digit(split, by_entries_);
    const int entries = step.extents[kEntry], rows = step.extents[rows_],
              columns = step.extents[columns_];
    if (entry >= entries || row >= rows || column >= columns) return;
    JobPlace corner{layout_.a.at, layout_.b.at, layout_.bias.at, result_at_ + skew, rows, columns};
    corner.advance(offsets_of(entry, row, column));
    Job job(layout_, corner, split, pass == Pass::kFromSlots ? 0 : step.extents[sum_],
            result_bytes_);
    // How far the box extends from the job's corner, in the direction of the run.
    int left = std::min(+step.extents[run_axis_], +run_end_) - (goes_down_     ? +row
                                                                : goes_across_ ? +column
                                                                               : +entry);
    bool loads_bias = kForward && layout_.bias.at != 0 && BoxHeader::get().is_first_along_k != 0;
    if constexpr (kIsStripJob<Job>) {
      Job::kRun > 1 && writes_runs_ ? go_down_strip<Job::kRun>(job, left, loads_bias)
                                    : go_down_strip<1>(job, left, loads_bias);
    } else {
#pragma unroll 1
      do {
        job.multiply(reloaded().layout_);
        const BoxProduct& product = reloaded();
        if (product.slots_at_ != 0) {
          product.exchange_with_slots(job, pass, index);
          index += product.runs_ * product.layout_.splits;
        }
        if (product.slots_at_ == 0 || pass == Pass::kFromSlots) product.finish(job, loads_bias);
        const BoxProduct& run = reloaded();
        job.place.advance(run.step_);
        left -= run.distance_;
      } while (left > 0);
    }
  }

  template <int kWidth, class Job>
  HIPGRAD_DEVICE void go_down_strip(Job& job, int left, bool loads_bias) const {
#pragma unroll 1
    do {
      job.multiply(reloaded().layout_);
      const BoxProduct& run = reloaded();
      run.scale(job, loads_bias);
      job.template write<T, kWidth, true>(run.layout_);
      job.place.advance({run.step_.a, 0, run.step_.bias, run.step_.result, run.step_.rows, 0});
      left -= run.distance_;
    } while (left > 0);
  }

  // The bias is loaded again only if it differs between the jobs of a run.
  template <class Job>
  HIPGRAD_DEVICE void scale(Job& job, bool& loads_bias) const {
    if (loads_bias) {
      job.load_bias(layout_, beta_);
      loads_bias = step_.bias != 0;
    }
#pragma unroll
    for (int e = 0; e < Job::kSums; ++e)
      job.sums[e] = kForward ? fma(alpha_, job.sums[e], job.terms[e]) : alpha_ * job.sums[e];
  }

  template <class Job>
  HIPGRAD_DEVICE void finish(Job& job, bool& loads_bias) const {
    scale(job, loads_bias);
    if (Job::kRun > 1 && writes_runs_ && result_bytes_ == sizeof(T)) {
      job.template write<T, Job::kRun>(layout_);
    } else if (sizeof(T) > 2 || result_bytes_ == sizeof(T)) {
      job.template write<T, 1>(layout_);
    } else {
      job.template write<Real, 1>(layout_);
    }
  }

  template <class Job>
  HIPGRAD_DEVICE void exchange_with_slots(Job& job, Pass pass, int slot) const {
    using Slot = Vector<Real, 4>;
    Slot* const slots = shared_at<Slot>(slots_at_);
    const int terms = pass == Pass::kFromSlots     ? layout_.splits
                      : pass == Pass::kFurtherSums ? 1
                                                   : 0;
    [[maybe_unused]] constexpr int kUnroll = Job::kSums <= 16 ? 4 : 1;
#pragma unroll kUnroll
    for (int term = 0; term < terms; ++term) {
#pragma unroll
      for (int e = 0; e < Job::kSums; e += 4) {
        const Slot earlier = slots[Job::slot(slot + term * runs_, slots_, e / 4)];
#pragma unroll
        for (int w = 0; w < 4; ++w) job.sums[e + w] += earlier[w];
      }
    }
    if (pass == Pass::kFromSlots) return;
#pragma unroll
    for (int e = 0; e < Job::kSums; e += 4) {
      slots[Job::slot(slot, slots_, e / 4)] = {job.sums[e], job.sums[e + 1], job.sums[e + 2],
                                               job.sums[e + 3]};
    }
  }

  JobLayout layout_{};
  // From its least significant digit on, a run's number gives its place among a few adjacent runs,
  // its row, the rest of its column, its batch entry and its split.
  SmallDivider by_adjacent_{1}, by_down_{1}, by_across_{1}, by_entries_{1};
  int job_rows_ = 0, job_columns_ = 0;  // from one job's corner to the next
  int runs_ = 0, first_worker_ = 0;
  // A run goes down, across, or through the entries. Its jobs are `distance_` apart in that
  // direction, and start below `run_end_`.
  int goes_down_ = 0, goes_across_ = 0, run_axis_ = 0, distance_ = 0, run_end_ = 0;
  JobPlace step_{};
  int strip_depth_ = 0;  // the length of the sum if the jobs are StripJobs, and otherwise 0
  int rows_ = 0, columns_ = 0, sum_ = 0;  // axes
  int result_at_ = 0, result_entry_pitch_ = 0, result_bytes_ = 0;
  int slots_at_ = 0, slots_ = 0;  // `slots_at_` is 0 if there are none
  int writes_runs_ = 0;           // whether a job's adjacent sums can be stored together
  Real alpha_ = 0, beta_ = 0;
};

}  // namespace hipgrad::hip::gemm
