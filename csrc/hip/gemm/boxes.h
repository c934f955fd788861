// What the plan and the kernel of kBoxes share: the work, a box's shape, and where a block keeps
// its box in shared memory. Plain C++.
//
// The forward and the backward of a product have the same three matrices, which are (M, K), (N, K)
// and (M, N). A box is a range of each of those axes and of the batch. A block stages the parts of
// the three matrices that lie in its box, and computes from them one product or all the gradients.
#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

inline constexpr std::array kAxes{kEntry, kM, kN, kK};
inline constexpr int kInputs = 3, kMostOutputs = 3;

// The most threads in a block, and how many such blocks the registers allow on a compute unit.
constexpr int box_threads(int element_bytes) { return element_bytes == 8 ? 128 : 512; }
constexpr int box_blocks(int element_bytes) { return element_bytes == 8 ? 3 : 1; }
// A job is a piece of a product. A wave's job has up to 2 x 2 tiles for matrix cores, and a
// thread's job is a square that it computes with FMAs.
inline constexpr int kBoxTileSide = 16, kThreadJobSide = 4;
inline constexpr int kHeaderBytes = 416;  // at the start of shared memory
// Longer lines would overflow the kernel's SmallDividers.
inline constexpr int kLongestExtent = 1 << 14;

// The pitch of staged lines of this many bytes. With an odd number of vectors, eight consecutive
// lines are in different banks. Lines of two vectors are not padded, because their copies would
// then take more passes through shared memory than their reads save.
constexpr int line_pitch(int bytes) {
  const int vectors = ceil_div(bytes, kVectorBytes);
  return (vectors == 2 ? vectors : vectors | 1) * kVectorBytes;
}

// The rows or columns of a wave's job, for a product that has `extent` of them.
constexpr int wave_job_side(int extent) {
  return extent <= 16 || (extent > 32 && extent <= 48) ? 16 : 32;
}

// Every split of a job's sum costs a slot, and one thread or wave adds up the slots.
inline constexpr int kMostSplits = 32;
constexpr int least_split_depth(bool on_waves) { return on_waves ? 128 : 16; }
// For the bias's gradient, the square root balances the loop over terms against the loop over
// splits.
inline float most_bias_splits(float terms) { return std::min(std::sqrt(terms), terms / 8); }

// Starting a run of copies costs as much as several copies, so a thread should have this many.
inline constexpr int kWantedRun = 8;

// How many of a row's `across` thread jobs go to adjacent lanes. With two, each vector of either
// operand is read by neighbouring lanes, which halves its passes through shared memory.
constexpr int adjacent_jobs(int across) { return across % 2 == 0 ? 2 : across; }

// How a block copies an input. The first three ways are asynchronous.
enum class Copy : uint8_t {
  kVectors,  // aligned vectors
  kHalfVectors,
  kWords,      // aligned words of four bytes
  kRealigned,  // vectors from any address, through registers
  kElements,
};

constexpr int unit_of(Copy copy) {
  return copy == Copy::kWords ? 4 : copy == Copy::kHalfVectors ? kVectorBytes / 2 : kVectorBytes;
}

// A batch of matrices that is read. Its lines are its rows or its columns, whichever are closer to
// contiguous. `along` runs along a line, and `lines` from one line to the next.
struct BoxInput {
  Matrix matrix{};
  Axis entries = kNoAxis, lines = kNoAxis, along = kNoAxis;
  PerAxis<int64_t> stride{};
  Copy copy{};

  bool has(Axis axis) const { return axis == entries || axis == lines || axis == along; }
  int64_t line_stride() const { return stride[lines == kNoAxis ? entries : lines]; }
  // Whether the lines of a box are evenly spaced through all its entries.
  bool is_merged(const BoxShape& shape) const {
    return shape.extent[entries] == 1 || stride[kEntry] == shape.extent[lines] * line_stride();
  }
  // The offset from the first element of its part in a box to the last.
  int64_t reach(const BoxShape& shape) const {
    int64_t offset = 0;
    for (const Axis axis : {entries, lines, along})
      offset += (shape.extent[axis] - 1) * stride[axis];
    return offset;
  }
};

// A contiguous batch of matrices that is written. It is summed over each axis that it lacks.
struct BoxOutput {
  bool exists = false;
  void* data = nullptr;
  Axis entries = kEntry, rows = kNoAxis, columns = kNoAxis;
  // For a product: the axis of its sum, and the inputs that give its rows and its columns.
  Axis sum = kNoAxis;
  int left = 0, right = 0;

  bool has(Axis axis) const { return axis == entries || axis == rows || axis == columns; }
};

// The third input is the bias in the forward, and the incoming gradient in the backward. The third
// output is the bias's gradient. Either may be absent.
inline constexpr int kThird = 2;

struct BoxWork {
  DType dtype;
  // kEntry is the innermost batch dimension, and `outer` has the sizes of the others.
  PerAxis<int64_t> size;
  std::array<int64_t, kOuterDims> outer;
  std::array<BoxInput, kInputs> inputs;
  std::array<BoxOutput, kMostOutputs> outputs;
  int products;  // 1 in the forward, and 2 in the backward
  double alpha, beta;

  BoxWork(const Problem& problem, const Limits& limits);
  BoxWork(const Gradients& gradients, bool with_bias, const Limits& limits);

  int64_t outer_entries() const { return outer[0] * outer[1]; }
  // The stride of an input along an outer batch dimension.
  int64_t outer_stride(const Matrix& matrix, int dim) const {
    const int64_t first = size[kEntry] * matrix.batch_stride + matrix.jumps[0];
    return dim == 0 ? first : outer[0] * first + matrix.jumps[1];
  }
  bool has_bias() const { return products == 1 && inputs[kThird].matrix.data != nullptr; }
  bool has_bias_gradient() const { return outputs[kThird].exists; }
  // Whether a whole matrix is the same for all batch entries, or is summed over them.
  bool shares_a_matrix() const;
  // Whether an output is a sum over `axis`. The bias's gradient does not depend on K.
  bool sums_over(int output, Axis axis) const {
    return !outputs[output].has(axis) && (output != kThird || axis != kK);
  }
  int64_t elements_of(const BoxOutput& output) const {
    return (output.entries == kEntry ? outer_entries() * size[kEntry] : 1) * size[output.rows] *
           size[output.columns];
  }
};

// Whether a job's adjacent sums are adjacent and aligned in the output, and can be stored together.
inline bool writes_runs(const BoxWork& work, const BoxOutput& output, bool on_waves) {
  const int64_t length = work.size[output.columns];
  return on_waves ? length % 2 == 0
                  : length % kThreadJobSide == 0 && work.inputs[output.right].along != output.sum;
}

// Whether a forward's waves go down strips of 32 columns, with the second operand in registers.
inline constexpr int kMostStripDepth = 64;
inline bool takes_strips(const BoxWork& work, const BoxShape& shape) {
  return shape.on_waves && work.products == 1 && work.size[kK] <= kMostStripDepth &&
         shape.extent[kK] == work.size[kK] &&
         std::min(shape.extent[kM], shape.extent[kN]) > kBoxTileSide;
}

struct JobCounts {
  int entries, down, across;

  int all() const { return entries * down * across; }
};

// Offsets and pitches count bytes.
struct BoxLayout {
  // The lines of an input start at aligned vectors, and their last vectors are filled with zeros.
  struct Input {
    int at, pitch, entry_pitch, chunks;  // a chunk is one vector of a line
  };

  // An output waits in a buffer whose rows have the same misalignment as in global memory. If they
  // are `joined`, they follow each other without gaps in both memories.
  struct Output {
    int at, pitch;
    bool joined;
    // If several blocks share its sums, each writes one of this many partial results.
    int64_t partials;
    int element_bytes;  // Partial results are not rounded.
    int rows, columns;  // of a job
    // The grid of its jobs, and the grid of the first jobs of the runs. The two differ in at most
    // one dimension, along which each run takes `run_length` jobs.
    JobCounts count, runs;
    int run_length;
    int splits;         // how many workers share a job's sum
    bool splits_along;  // for the bias's gradient: whether they share each line, or take turns at
                        // lines
    // Sums that are split, or carried from step to step, wait in slots, unrounded.
    bool slotted, carried;
    int slots_at;

    int slots() const { return runs.all() * run_length * splits; }
  };

  std::array<Input, kInputs> inputs{};
  std::array<Output, kMostOutputs> outputs{};
  PerAxis<int64_t> blocks{};  // how many blocks there are along each axis
  int bytes = 0;

  BoxLayout(const BoxWork& work, const BoxShape& shape, const Limits& limits);

  int64_t all_blocks(const BoxWork& work) const {
    return work.outer_entries() * blocks[kEntry] * blocks[kM] * blocks[kN] * blocks[kK];
  }
  // The bytes of one output's partial results.
  int64_t partial_bytes(const BoxWork& work, int output) const;
  int64_t workspace_bytes(const BoxWork& work) const {
    return partial_bytes(work, 0) + partial_bytes(work, 1) + partial_bytes(work, kThird);
  }
};

// How many of a block's waves compute a product. The two products of a backward get waves of their
// own if that balances them, because a wave then starts one run in each step and not two.
int waves_for(const BoxWork& work, const BoxShape& shape, int product, const Limits& limits);

// How threads share a copy. They start at a grid of `down` lines by `across` units, and each then
// moves on by the size of that grid, either along its line or down the lines. So the loop of a copy
// only increments its addresses.
struct CopyGrid {
  int unit;  // in bytes
  int down, across;
  bool goes_along;
  int first_thread = 0;

  int starts() const { return down * across; }
};

CopyGrid grid_to_load(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout,
                      int input);
CopyGrid grid_to_store(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout,
                       int output);

enum class BoxJobs : uint8_t { kWaves, kThreads };

struct BoxChoice {
  BoxShape shape;
  float cycles;  // an estimate of its time
  int64_t workspace_bytes;
};

// With no side this short, a product is bound by arithmetic, and is left to the tiles.
inline bool has_short_side(const Problem& problem) {
  return std::min({problem.m, problem.n, problem.k}) <= 512;
}

// No shape takes less time than this, for work that moves this many bytes.
float least_box_cycles(float bytes, const Limits& limits);
// Returns the shape with the least estimated time, or nothing if no shape is legal.
std::optional<BoxChoice> choose_box(const BoxWork& work, const Limits& limits);
void launch_boxes(const BoxWork&, const BoxShape&, void* workspace, const Queue&);

}  // namespace hipgrad::hip::gemm
