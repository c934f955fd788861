// The constants start from the counts of instructions in the machine code, and are then fitted to
// the times of 38000 shapes on an H100. So they also stand for stalls and bank conflicts.
#include "hip/gemm/box_cost.h"

#include <utility>

namespace hipgrad::hip::gemm {
namespace {

constexpr float kStartCycles = 1900;

float real(int64_t count) { return static_cast<float>(count); }

// The share of further bytes that memory moves for lines of `length` bytes that are cut from longer
// ones. It is larger if the cuts fall within sectors.
float waste_of_cuts(float length, int64_t stride_bytes) {
  return (stride_bytes % 64 == 0 ? 9.92F : 45.5F) / length;
}

}  // namespace

float estimated_bytes(const BoxWork& work, const BoxShape& shape, const Limits& limits) {
  const int element = size_of(work.dtype), sum = size_of(real_of(work.dtype));
  const PerAxis<int>& extent = shape.extent;
  float bytes = kHeaderBytes;
  for (const BoxInput& input : work.inputs) {
    if (input.matrix.data == nullptr) continue;
    bytes += real(extent[input.entries]) * real(extent[input.lines]) *
             real(line_pitch(extent[input.along] * element));
  }
  const int workers = shape.threads / (shape.on_waves ? limits.wave_size : 1);
  for (int index = 0; index < kMostOutputs; ++index) {
    const BoxOutput& output = work.outputs[index];
    if (!output.exists) continue;
    const int side = index == kThird ? 1 : shape.on_waves ? kBoxTileSide : kThreadJobSide;
    const auto elements = [&](int granule) {
      return real(extent[output.entries]) * real(round_up(extent[output.rows], granule)) *
             real(round_up(extent[output.columns], granule));
    };
    const auto is_cut = [&](Axis axis) {
      return work.sums_over(index, axis) && extent[axis] < work.size[axis];
    };
    const bool is_partial = std::ranges::any_of(kAxes, is_cut);
    // The buffer of a carried output reuses the inputs' memory.
    const float slots = elements(side) * real(sum);
    bytes += is_cut(shape.walk) ? slots : elements(1) * real(is_partial ? sum : element);
    // Split sums have a slot for each worker.
    const float split_slots = real(int64_t{workers} * side * side * sum);
    if (index != kThird && 2 * slots <= split_slots && work.size[output.sum] >= int64_t{8} * side)
      bytes += std::min(split_slots, kMostSplits * slots);
  }
  return bytes;
}

float least_box_cycles(float bytes, const Limits& limits) {
  return kStartCycles + streaming_cycles(bytes, limits);
}

BoxCost::BoxCost(const BoxWork& work, const BoxShape& shape, const Limits& limits)
    : work_(&work),
      limits_(&limits),
      walk_(shape.walk),
      on_waves_(shape.on_waves),
      element_(real(size_of(work.dtype))),
      lanes_(real(limits.wave_size)),
      waves_(real(shape.threads) / lanes_),
      walks_(real(work.outer_entries())) {
  constexpr float kStepLoop = 78.7F, kFirstDescription = 404.F;
  for (const Axis axis : {kEntry, kM, kN, kK, kNoAxis}) {
    extent_[axis] = real(shape.extent[axis]);
    boxes_[axis] = groups(real(work.size[axis]), extent_[axis]);
    walks_ *= axis == walk_ ? 1 : boxes_[axis];
  }
  add(each_, waves_, kStepLoop);
  add(once_, 1, kFirstDescription);
  for (const BoxInput& input : work.inputs) {
    if (input.matrix.data != nullptr) add_load(input);
  }
  for (int index = 0; index < kMostOutputs; ++index) {
    if (!work.outputs[index].exists) continue;
    Spent& finishing = work.sums_over(index, walk_) ? once_ : each_;
    if (index == kThird) {
      add_bias_gradient(finishing);
    } else if (takes_strips(work, shape)) {
      add_strips();
    } else {
      add_product(work.outputs[index], real(waves_for(work, shape, index, limits)), finishing);
    }
    add_store(index, finishing);
  }
}

void BoxCost::add(Spent& spent, float waves, float instructions, float overlap) const {
  spent.instructions += waves * instructions;
  spent.chain += groups(waves, waves_) * instructions / overlap;
}

void BoxCost::add_load(const BoxInput& input) {
  constexpr float kStart = 36.4F;
  constexpr std::array kForVector{8.13F, 25.6F, 44.9F, 54.8F, 117.F};  // for each way to Copy
  const float lines = extent_[input.entries] * extent_[input.lines];
  const float length = extent_[input.along] * element_;
  const float units_of_vector = real(kVectorBytes / unit_of(input.copy));
  const float units = lines * groups(length, kVectorBytes) * units_of_vector;
  const float waves = std::min(groups(units, kWantedRun * lanes_), waves_);
  Spent& spent = input.has(walk_) ? each_ : once_;
  add(spent, waves,
      kStart + groups(units, waves * lanes_) * kForVector.at(static_cast<size_t>(input.copy)) /
                   units_of_vector);
  spent.bytes += lines * length;

  const float entries =
      input.entries == kEntry ? real(work_->size[kEntry] * work_->outer_entries()) : 1;
  const float bytes =
      entries * real(work_->size[input.lines] * work_->size[input.along]) * element_;
  const int64_t stride = input.line_stride() * size_of(work_->dtype);
  least_bytes_ += bytes * (1 + (boxes_[input.along] > 1 ? waste_of_cuts(length, stride) : 0));
}

void BoxCost::add_store(int index, Spent& finishing) {
  constexpr float kStart = 95.2F, kForVector = 3.56F, kForEnds = 18.5F;
  const BoxOutput& output = work_->outputs[index];
  const float lines = extent_[output.entries] * extent_[output.rows];
  const float length = extent_[output.columns] * element_, units = lines * length / kVectorBytes;
  const float waves = std::min(groups(units, kWantedRun * lanes_), waves_);
  const int64_t stride = work_->size[output.columns] * size_of(work_->dtype);
  const bool is_cut = boxes_[output.columns] > 1, has_ends = is_cut && stride % kVectorBytes != 0;
  add(finishing, waves,
      kStart + groups(units, waves * lanes_) * kForVector +
          (has_ends ? lines / waves * kForEnds : 0));
  finishing.bytes += lines * length;

  const float elements = real(work_->elements_of(output));
  least_bytes_ += elements * element_ * (1 + (is_cut ? waste_of_cuts(length, stride) : 0));
  sum_bytes_[index] = elements * real(size_of(real_of(work_->dtype)));
  sharing_[index] = output.has(kEntry) ? 1 : real(work_->outer_entries());
  for (const Axis axis : kAxes)
    sharing_[index] *= axis != walk_ && work_->sums_over(index, axis) ? boxes_[axis] : 1;
}

void BoxCost::add_product(const BoxOutput& output, float own_waves, Spent& finishing) {
  constexpr float kStart = 106.F, kStartFromSlots = 214.F;
  constexpr float kForBias = 6.14F, kToSlot = 49.1F, kFromSlot = 7.94F;  // for each tile
  const float rows = extent_[output.rows], columns = extent_[output.columns];
  const float lanes = on_waves_ ? 1 : lanes_, workers = own_waves * lanes;
  // A thread's job counts as one tile.
  const float side = on_waves_ ? kBoxTileSide : kThreadJobSide;
  const auto job_side = [&](float extent) {
    return on_waves_ ? real(wave_job_side(static_cast<int>(extent))) : side;
  };
  float jobs = extent_[kEntry] * groups(rows, job_side(rows)) * groups(columns, job_side(columns));
  float tiles = job_side(rows) * job_side(columns) / (side * side);
  if (2 * jobs <= workers) jobs *= std::exchange(tiles, 1);
  const float depth = extent_[output.sum];
  const float most_splits =
      std::min<float>(depth / real(least_split_depth(on_waves_)), kMostSplits);
  const float splits = std::max(std::min(whole_part(workers / jobs), most_splits), 1.F);

  // The threads of a few jobs with many splits read with bank conflicts.
  const float sum = on_waves_ ? 40.5F + groups(depth, side * splits) * (19.1F + 5.34F * tiles)
                              : (65.5F + depth / splits *
                                             (element_ == 4   ? 17.F
                                              : element_ == 2 ? 22.9F
                                                              : 27.F)) *
                                    (splits > 1 && jobs < 8 ? 1.12F : 1);
  const float rounding = writes_runs(*work_, output, on_waves_) ? (on_waves_ ? 18.F : 20.1F)
                                                                : (on_waves_ ? 43.F : 73.2F);
  const float write = tiles * (rounding + (work_->has_bias() ? kForBias : 0));
  const bool has_slots = splits > 1 || (&finishing == &once_ && boxes_along() > 1);
  // Two products with waves of their own run side by side.
  add(each_, std::min(groups(jobs * splits, lanes), own_waves),
      kStart + groups(jobs * splits, workers) * (sum + (has_slots ? tiles * kToSlot : write)),
      own_waves < waves_ ? 2 : 1);
  if (!has_slots) return;
  add(finishing, std::min(groups(jobs, lanes), waves_),
      kStartFromSlots + groups(jobs, workers) * (splits * tiles * kFromSlot + write));
}

void BoxCost::add_strips() {
  constexpr float kStart = 37.1F, kStartOfRun = 102.F, kForStep = 14.2F, kForBias = 21.1F;
  const float strips = extent_[kEntry] * groups(extent_[kN], 2 * kBoxTileSide);
  const float down = groups(extent_[kM], kBoxTileSide);
  // As in BoxLayout, a strip has as many runs as fill the waves one to three times.
  const float job = (writes_runs(*work_, work_->outputs[0], true) ? 35.1F : 74.5F) +
                    real(power_of_two_for(ceil_div(work_->size[kK], kBoxTileSide), 4)) * kForStep +
                    (work_->inputs[kThird].has(kM) ? kForBias : 0);
  float least = kNever;
  for (const int rounds : {1, 2, 3}) {
    const float parts = std::clamp<float>(whole_part(real(rounds) * waves_ / strips), 1, down);
    least =
        std::min(least, groups(strips * parts, waves_) * (kStartOfRun + groups(down, parts) * job));
  }
  add(each_, std::min(strips * down, waves_), kStart + least);
}

void BoxCost::add_bias_gradient(Spent& finishing) {
  constexpr float kStart = 121.F, kForElement = 2.2F, kStartFromSlots = 85.1F, kFromSlot = 13.2F;
  const BoxInput& grad = work_->inputs[kThird];
  const BoxOutput& output = work_->outputs[kThird];
  const float width = kVectorBytes / element_;
  const float jobs =
      extent_[output.entries] * extent_[output.rows] * groups(extent_[output.columns], width);
  const float terms =
      extent_[kEntry] * extent_[grad.lines] * groups(extent_[grad.along], width) / jobs;
  const float splits = std::max(std::min(waves_ * lanes_ / jobs, most_bias_splits(terms)), 1.F);
  add(each_, groups(jobs * splits, lanes_), kStart + terms / splits * width * kForElement);
  if (splits > 1 || &finishing == &once_)
    add(finishing, groups(jobs, lanes_), kStartFromSlots + splits * kFromSlot);
}

float BoxCost::cycles(float steps, float blocks_per_unit) const {
  const float units = real(limits_->compute_units);
  const float parts = groups(boxes_along(), steps), blocks = walks_ * parts;
  float partial_bytes = 0, summing = 0;
  for (int index = 0; index < kMostOutputs; ++index) {
    const float partials = sharing_[index] * (work_->sums_over(index, walk_) ? parts : 1);
    if (partials <= 1) continue;
    partial_bytes += partials * sum_bytes_[index];
    summing += summing_cycles(partials * sum_bytes_[index], *limits_);
  }
  if (partial_bytes > kMostPartialBytes) return kNever;

  // The cycles of a compute unit for an instruction, and those of one wave on its own.
  constexpr float kIssue = 0.38F, kDependent = 3.59F;
  const float mean_steps = boxes_along() / parts;
  const float issue =
      groups(blocks, units) * (once_.instructions + mean_steps * each_.instructions) * kIssue;

  // A block waits for its loads, which take longest before it can prefetch.
  const float step = 910.F + each_.chain * kDependent + each_.bytes / 64.4F;
  const float block = once_.chain * kDependent + (once_.bytes + each_.bytes) / 45.7F + steps * step;
  // The last wave of blocks takes longer than its share, because few blocks then hide its latency.
  const float rounds = std::max(blocks / (units * blocks_per_unit), 1.F);
  const float latency = (rounds + 1.15F * (groups(rounds, 1) - rounds)) * block;

  // What several blocks read comes mostly from the L2 cache.
  const float repeated =
      std::max(blocks * (once_.bytes + mean_steps * each_.bytes) - least_bytes_, 0.F);
  const float memory =
      memory_cycles(1.08F * least_bytes_ + 0.0861F * repeated + 1.26F * partial_bytes, *limits_);
  return kStartCycles + overlapped(issue, latency, memory) + 0.926F * step + summing;
}

}  // namespace hipgrad::hip::gemm
