// Divides a box's outputs into jobs, and lays the box out in shared memory.
#include <algorithm>
#include <cmath>

#include "hip/gemm/boxes.h"

namespace hipgrad::hip::gemm {
namespace {

// Whether this pitch, in 16-bit elements, puts three of eight consecutive rows in the same banks.
bool crowds(int pitch) {
  const auto meets = [&](int apart) { return (apart * pitch + 3) % 64 < 7; };
  return pitch > 16 && (meets(1) || meets(2) || meets(3));
}

// Chooses the pitch of an output's buffer, for `columns` of the `length` elements of each row.
void lay_out_rows(BoxLayout::Output& output, int columns, int64_t length, bool on_waves) {
  const int width = kVectorBytes / output.element_bytes;
  const int chunks = ceil_div(columns, width), skew = static_cast<int>(length % width);
  int pitch = 0;
  if (skew == 0) {
    // A wave writes eight rows at once, and adjacent threads write two vectors of four rows.
    pitch = (on_waves || chunks % 4 == 0 ? chunks | 1 : chunks) * width;
  } else {
    const auto is_slow = [&](int elements) { return width == 8 && crowds(elements); };
    pitch = columns == length && !is_slow(columns) ? columns : (chunks + 1) * width + skew;
    while (is_slow(pitch)) pitch += width;
  }
  output.joined = pitch == length && columns == length;
  output.pitch = pitch * output.element_bytes;
}

// Chooses the direction and the length of the runs that keep the workers busy most evenly.
void plan_runs(BoxLayout::Output& jobs, int workers, int pair, bool in_strips) {
  int best = INT32_MAX;
  for (const auto along : {&JobCounts::entries, &JobCounts::down, &JobCounts::across}) {
    if (in_strips && along != &JobCounts::down) continue;
    const int count = jobs.count.*along, others = jobs.count.all() / count * jobs.splits;
    const int granule = along != &JobCounts::entries && count % pair == 0 ? pair : 1;
    for (const int rounds : {1, 2, 3}) {
      const int runs = std::clamp(rounds * workers / others / granule * granule, granule, count);
      const int length = ceil_div(count, runs);
      // Starting a run costs about as much as a job with a short sum, or three of a strip.
      const int cost = ceil_div(others * runs, workers) * (length + (in_strips ? 3 : 1));
      if (cost >= best) continue;
      best = cost;
      jobs.runs = jobs.count;
      jobs.runs.*along = round_up(ceil_div(count, length), granule);
      jobs.run_length = length;
    }
  }
}

// Divides a product into jobs. If there are fewer jobs than workers, their sums are split.
void plan_product(BoxLayout::Output& jobs, const BoxOutput& output, const BoxShape& shape,
                  int waves, bool in_strips, const Limits& limits) {
  const int rows = shape.extent[output.rows], columns = shape.extent[output.columns];
  const int depth = shape.extent[output.sum];
  const int workers = waves * (shape.on_waves ? 1 : limits.wave_size);
  jobs.count.entries = shape.extent[kEntry];
  const auto divide = [&](int job_rows, int job_columns) {
    jobs.rows = job_rows;
    jobs.columns = job_columns;
    jobs.count.down = ceil_div(rows, job_rows);
    jobs.count.across = ceil_div(columns, job_columns);
  };
  if (in_strips) {
    divide(kBoxTileSide, 2 * kBoxTileSide);
  } else if (shape.on_waves) {
    divide(wave_job_side(rows), wave_job_side(columns));
    // Smaller jobs need fewer slots than split sums do.
    if (2 * jobs.count.all() <= workers) divide(kBoxTileSide, jobs.columns);
    if (2 * jobs.count.all() <= workers) divide(kBoxTileSide, kBoxTileSide);
  } else {
    divide(kThreadJobSide, kThreadJobSide);
    // Even counts keep the neighbouring lanes that share their reads in step.
    if (jobs.count.down > 7) jobs.count.down = round_up(jobs.count.down, 2);
    if (jobs.count.across > 7) jobs.count.across = round_up(jobs.count.across, 2);
  }
  jobs.splits = std::max(std::min({workers / jobs.count.all(),
                                   depth / least_split_depth(shape.on_waves), kMostSplits}),
                         ceil_div(depth, kLongestRunningSum));
  plan_runs(jobs, workers, shape.on_waves ? 1 : 2, in_strips);
}

// A job of the bias's gradient computes one vector of it.
void plan_bias_gradient(BoxLayout::Output& jobs, const BoxWork& work, const BoxShape& shape) {
  const BoxInput& grad = work.inputs[kThird];
  const BoxOutput& output = work.outputs[kThird];
  jobs.rows = 1;
  jobs.columns = kVectorBytes / size_of(work.dtype);
  jobs.count.entries = shape.extent[output.entries];
  jobs.count.down = shape.extent[output.rows];
  jobs.count.across = ceil_div(shape.extent[output.columns], jobs.columns);
  const int lines =
      shape.extent[kEntry] * shape.extent[grad.lines] / (jobs.count.entries * jobs.count.down);
  const int vectors = ceil_div(shape.extent[grad.along], jobs.columns) / jobs.count.across;
  const int terms = lines * vectors;
  jobs.splits_along = vectors > lines;
  const int balanced = static_cast<int>(most_bias_splits(static_cast<float>(terms)));
  jobs.splits = std::max({std::min(shape.threads / jobs.count.all(), balanced),
                          ceil_div(terms, kLongestRunningSum), 1});
  jobs.runs = jobs.count;
  jobs.run_length = 1;
}

}  // namespace

BoxLayout::BoxLayout(const BoxWork& work, const BoxShape& shape, const Limits& limits) {
  const int element = size_of(work.dtype);
  for (const Axis axis : {kEntry, kM, kN, kK, kNoAxis}) {
    blocks[axis] = ceil_div(work.size[axis],
                            int64_t{shape.extent[axis]} * (axis == shape.walk ? shape.steps : 1));
  }

  int end = kHeaderBytes, end_of_factors = 0;
  for (int index = 0; index < kInputs; ++index) {
    const BoxInput& input = work.inputs[index];
    if (input.matrix.data == nullptr) continue;
    const int chunks = ceil_div(shape.extent[input.along], kVectorBytes / element);
    const int pitch = line_pitch(shape.extent[input.along] * element),
              entry_size = shape.extent[input.lines] * pitch;
    inputs[index] = {end, pitch, input.entries == kEntry ? entry_size : 0, chunks};
    end += shape.extent[input.entries] * entry_size;
    if (index < kThird || work.products == 2) end_of_factors = end;
  }

  const int real = size_of(real_of(work.dtype));
  int reused = kHeaderBytes;
  for (int index = 0; index < kMostOutputs; ++index) {
    const BoxOutput& described = work.outputs[index];
    if (!described.exists) continue;
    Output& output = outputs[index];
    output.partials = described.has(kEntry) ? 1 : work.outer_entries();
    for (const Axis axis : kAxes) output.partials *= work.sums_over(index, axis) ? blocks[axis] : 1;
    output.element_bytes = output.partials > 1 ? real : element;
    index == kThird ? plan_bias_gradient(output, work, shape)
                    : plan_product(output, described, shape, waves_for(work, shape, index, limits),
                                   takes_strips(work, shape), limits);
    output.carried = shape.steps > 1 && work.sums_over(index, shape.walk);
    output.slotted = output.carried || output.splits > 1;
    output.slots_at = end;
    if (output.slotted) end += output.slots() * output.rows * output.columns * real;

    lay_out_rows(output, shape.extent[described.columns], work.size[described.columns],
                 shape.on_waves && index != kThird);
    const int rows = shape.extent[described.entries] * shape.extent[described.rows];
    const int size = round_up(rows * output.pitch, kVectorBytes) + kVectorBytes;
    // An output that is written from its slots after the last step can overwrite the inputs.
    const bool is_last = output.carried || (output.slotted && shape.steps == 1);
    int& next = is_last && reused + size <= end_of_factors ? reused : end;
    output.at = next;
    next += size;
  }
  bytes = end;
}

int64_t BoxLayout::partial_bytes(const BoxWork& work, int output) const {
  const int64_t partials = outputs[output].partials;
  if (partials <= 1) return 0;
  const int64_t each = work.elements_of(work.outputs[output]) * size_of(real_of(work.dtype));
  return round_up(partials * each, kVectorBytes);
}

int waves_for(const BoxWork& work, const BoxShape& shape, int product, const Limits& limits) {
  const int waves = shape.threads / limits.wave_size;
  if (work.products == 1) return waves;
  // The time of a product, up to a factor. Writing a tile costs about as much as four steps.
  const auto weight = [&](const BoxOutput& output) {
    const int side = shape.on_waves ? kBoxTileSide : kThreadJobSide;
    const auto tiles = [&](Axis axis) { return (shape.extent[axis] + side - 1) >> log2_of(side); };
    return static_cast<float>(tiles(output.rows) * tiles(output.columns)) *
           static_cast<float>(tiles(output.sum) + (shape.on_waves ? 4 : 1));
  };
  const float first = weight(work.outputs[0]), share = first / (first + weight(work.outputs[1]));
  const int of_first =
      std::clamp(static_cast<int>(std::lround(share * static_cast<float>(waves))), 1, waves - 1);
  const float longest = std::max(share / of_first, (1 - share) / (waves - of_first)) * waves;
  constexpr float kMostImbalance = 1.35F;
  if (longest > kMostImbalance) return waves;
  return product == 0 ? of_first : waves - of_first;
}

}  // namespace hipgrad::hip::gemm
