// Which boxes a block of kBoxes takes, and where they are in each matrix.
//
// One thread for each matrix works that out, a step ahead, and writes it to the start of shared
// memory. If every thread did so, it would cost more instructions than the copies do.
#pragma once

#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/gemm/boxes.h"

namespace hipgrad::hip::gemm {

// The grid's dimensions: the axes of a box, and then the outer batch dimensions.
inline constexpr int kGridRank = kNoAxis + kOuterDims;
// The matrices are numbered with the inputs first, and then the outputs.
inline constexpr int kFirstOutput = kInputs, kMatrices = kInputs + kMostOutputs;

// The object at this byte of shared memory.
template <class T>
HIPGRAD_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(dynamic_shared() + offset);
}

// A matrix's part in a box. Its lines are counted through all of the box's batch entries.
struct alignas(kVectorBytes) BoxPart {
  int64_t offset;  // in bytes
  int lines, bytes;

  // How far an output's part is from an aligned address. The output itself is aligned.
  HIPGRAD_DEVICE int skew() const { return static_cast<int>(offset & (kVectorBytes - 1)); }
};

struct BoxStep {
  Array<BoxPart, kMatrices> parts;
  Array<int, kNoAxis + 1> extents;
};

struct BoxHeader {
  Vector<float, 4> zeros;  // for the fragments of the matrix instructions past the end of a sum
  int steps;
  int is_first_along_k;  // Of the blocks along K, the first adds the bias or computes its gradient.
  int walk_length;
  // While a step is described, the two before it are being loaded and stored.
  Array<BoxStep, 3> ring;

  static HIPGRAD_DEVICE BoxHeader& get() { return *shared_at<BoxHeader>(0); }
};
static_assert(sizeof(BoxHeader) == kHeaderBytes);

// The share of the block's threads that a copy or a product starts with. Small matrices leave most
// waves without work, so each starts at another wave.
HIPGRAD_DEVICE int rotated(int worker, int first, int workers) {
  return worker - first + (worker < first ? workers : 0);
}

class BoxGrid {
 public:
  // How a matrix's part depends on the block and on the step. Strides count bytes.
  struct Placement {
    Array<int64_t, kGridRank> block_strides;
    int64_t step_stride;
    int entries, lines, along;  // axes
    int element_bytes;
    bool joined;  // whether the part counts as a single line
  };

  BoxGrid(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout)
      : walk_(shape.walk), by_walk_extent_(Divider::small(shape.extent[shape.walk])) {
    for (const Axis axis : kAxes) {
      by_blocks_[axis] = Divider::small(layout.blocks[axis]);
      size_[axis] = work.size[axis];
      extent_[axis] = shape.extent[axis];
      span_[axis] = extent_[axis] * (axis == shape.walk ? shape.steps : 1);
    }
    by_blocks_[kNoAxis] = Divider::small(work.outer[0]);
    for (int index = 0; index < kFirstOutput; ++index) {
      place_input(work, index);
      place_output(work, layout, index);
    }
  }

  // Describes the block's first step. Only the first kMatrices threads call this function.
  HIPGRAD_DEVICE void describe_first(Block block) const {
    // Consecutive blocks take adjacent parts of the same rows.
    constexpr Array<int, kGridRank - 1> kOrder{kN, kK, kM, kEntry, kNoAxis};
    BoxHeader& header = BoxHeader::get();
    const Placement& placement = placements_[threadIdx.x];
    Extents extents;
    int64_t offset = 0;
    uint32_t rest = block.index;
#pragma unroll
    for (int d = 0; d < kGridRank - 1; ++d) {
      const int axis = kOrder[d];
      const auto digits = by_blocks_[axis].narrow(rest);
      rest = digits[0];
      offset += digits[1] * placement.block_strides[axis];
      if (axis == kNoAxis) break;
      const int length = count_below(int64_t{digits[1]} * span_[axis], size_[axis], span_[axis]);
      extents[axis] = std::min(length, +extent_[axis]);
      if (threadIdx.x > 0) continue;
      if (axis == kK) header.is_first_along_k = digits[1] == 0 ? 1 : 0;
      if (axis == walk_) {
        header.walk_length = length;
        header.steps = by_walk_extent_.narrow(length - 1)[0] + 1;
      }
    }
    if (threadIdx.x == 0) header.zeros = {};
    describe(header.ring[0], offset + rest * placement.block_strides[kGridRank - 1], extents);
  }

  // Likewise describes step number `step`, which follows `last`.
  HIPGRAD_DEVICE void describe_next(BoxStep& next, const BoxStep& last, int step) const {
    Extents extents;
#pragma unroll
    for (int axis = 0; axis < kNoAxis; ++axis) {
      const int whole = extent_[axis], rest = BoxHeader::get().walk_length - step * whole;
      const int along_walk = std::min(rest, whole), unchanged = last.extents[axis];
      extents[axis] = axis == walk_ ? +along_walk : +unchanged;
    }
    const uint32_t matrix = thread_in_loop();
    describe(next, last.parts[matrix].offset + placements_[matrix].step_stride, extents);
  }

 private:
  using Extents = Array<int, kNoAxis>;

  HIPGRAD_DEVICE void describe(BoxStep& step, int64_t offset, const Extents& extents) const {
    const auto extent_of = [&](int axis) {
      int extent = 1;
#pragma unroll
      for (int each = 0; each < kNoAxis; ++each) extent = axis == each ? extents[each] : extent;
      return extent;
    };
    const uint32_t thread = thread_in_loop();
    const Placement& placement = placements_[thread];
    const int lines = extent_of(placement.entries) * extent_of(placement.lines);
    const int bytes = extent_of(placement.along) * placement.element_bytes;
    step.parts[thread] =
        placement.joined ? BoxPart{offset, 1, lines * bytes} : BoxPart{offset, lines, bytes};
    if (thread <= kNoAxis) step.extents[thread] = extent_of(thread);
  }

  // `stride` has the strides of the matrix's elements.
  void set_strides(Placement& placement, const PerAxis<int64_t>& stride) const {
    for (const Axis axis : kAxes)
      placement.block_strides[axis] = stride[axis] * span_[axis] * placement.element_bytes;
    placement.step_stride = stride[walk_] * extent_[walk_] * placement.element_bytes;
  }

  void place_input(const BoxWork& work, int index) {
    const BoxInput& input = work.inputs[index];
    Placement& placement = placements_[index];
    placement = {{}, 0, input.entries, input.lines, input.along, size_of(work.dtype), false};
    set_strides(placement, input.stride);
    for (int dim = 0; dim < kOuterDims; ++dim) {
      placement.block_strides[kNoAxis + dim] =
          work.outer_stride(input.matrix, dim) * placement.element_bytes;
    }
  }

  void place_output(const BoxWork& work, const BoxLayout& layout, int index) {
    const BoxOutput& output = work.outputs[index];
    const BoxLayout::Output& buffer = layout.outputs[index];
    Placement& placement = placements_[kFirstOutput + index];
    placement = {{},           0, output.entries, output.rows, output.columns, buffer.element_bytes,
                 buffer.joined};
    PerAxis<int64_t> stride{};
    stride[output.columns] = 1;
    stride[output.rows] = work.size[output.columns];
    stride[output.entries] = work.size[output.rows] * work.size[output.columns];
    set_strides(placement, stride);
    placement.block_strides[kNoAxis] = stride[kEntry] * work.size[kEntry] * buffer.element_bytes;
    placement.block_strides[kNoAxis + 1] = placement.block_strides[kNoAxis] * work.outer[0];
    // Each block along a summed dimension of the grid has a partial result of its own.
    int64_t partial_stride = work.elements_of(output) * buffer.element_bytes;
    for (int d = 0; d < kGridRank; ++d) {
      if (!work.sums_over(index, d < kNoAxis ? static_cast<Axis>(d) : kEntry)) continue;
      placement.block_strides[d] = partial_stride;
      partial_stride *= d < kNoAxis ? layout.blocks[d] : work.outer[d - kNoAxis];
    }
  }

  Array<Divider, kGridRank - 1> by_blocks_;
  Array<int64_t, kNoAxis> size_;
  Extents extent_, span_;  // of a box, and of all the boxes of a block
  int walk_;
  Divider by_walk_extent_;
  Array<Placement, kMatrices> placements_;
};

}  // namespace hipgrad::hip::gemm
