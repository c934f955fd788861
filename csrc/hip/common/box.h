// Cuts an index space into boxes, which are tiles that span several dimensions, as in cuTT and TMA.
// Plain C++; box_copy.h has the device side.
//
// A block stages each operand's part of a box in shared memory. That part consists of segments,
// which are contiguous in global memory. A segment has the same misalignment in shared memory as in
// global memory, so it is copied in aligned vectors whatever its length and start. The pitches that
// achieve this are the same for all boxes, so an element's offset in shared memory is still linear
// in its coordinates. Kernels therefore compute on staged operands without knowing about alignment,
// and the operands need not agree on a layout.
#pragma once

#include <functional>

#include "hip/common/dims.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip {

inline constexpr int kSectorBytes = 32;  // the unit in which caches are read and written

inline constexpr int kBoxOperands = 5;
inline constexpr int kBoxRank = 5;  // the most dimensions in which a box is longer than 1
// The most cut dimensions. A dimension is cut if its last box is shorter than its other boxes.
inline constexpr int kBoxCuts = 3;
// The most elements in a box. The square of this number fits in 31 bits, as SmallDivider requires.
inline constexpr int kBoxVolume = 46000;

struct BoxOperand {
  const void* data = nullptr;  // null for an operand that is not staged
  int element_bytes = 0;
};

// How one operand's part of a box lies in shared memory.
struct Staging {
  int at = 0, bytes = 0;  // the offset and the size of the operand's buffer, in bytes
  // Whether segments are copied in vectors. Strided or tiny segments are copied element by element.
  bool vectorized = false;
  bool aligned = false;  // whether every segment of every box consists of whole aligned vectors
  // A segment has `length` elements, which are `step` apart in global memory. Its outermost
  // dimension is `last_dim`, and it has `unit` elements for each index of that dimension.
  int length = 1, unit = 1, last_dim = -1;
  int64_t step = 1;
  // The box's dimensions outside a segment, which enumerate the segments.
  int outer_rank = 0;
  std::array<int, kBoxRank> outer{};
  std::array<int, 64> pitch{};  // in elements, for each dimension of the space
};

// How a block's threads divide a box into work items. An item is a position in every dimension
// except `dim`, and one of `lanes` interleaved slices of `dim`. A thread takes one item at a time,
// and loops over the item's slice.
struct BoxLoop {
  int dim = 0, lanes = 1, items = 1;
  // The dimensions that enumerate the items, fastest first, including `dim`.
  std::vector<int> order;
};

class Box {
 public:
  // A list of dimensions in which a box should be long. grow() extends the box over the whole of
  // one dimension before it starts on the next. A goal's length is the product of the box's extents
  // in those dimensions so far.
  struct Goal {
    std::vector<int> dims;
    int weight = 1;               // grow() keeps length times weight about equal for all goals.
    int64_t enough = kBoxVolume;  // A goal stops growing at this length.
  };

  Box() = default;
  // A box of one element.
  Box(Dims<kBoxOperands> dims, const std::array<BoxOperand, kBoxOperands>& operands);

  const Dims<kBoxOperands>& dims() const { return dims_; }
  const BoxOperand& operand(int index) const { return operands_[index]; }
  int extent(int dim) const { return extent_[dim]; }
  int64_t boxes_along(int dim) const;
  int64_t boxes() const;
  int volume() const;
  // The index of `dim` among the cut dimensions, or kBoxCuts if all boxes are equally long in it.
  int cut_index(int dim) const;

  // The dimensions along which an operand is not broadcast, from its innermost to its outermost.
  const std::vector<int>& order_of(int operand) const { return orders_[operand]; }
  // The members of `dims` that pass `test`.
  static std::vector<int> select(std::vector<int> dims, const std::function<bool(int)>& test);
  // The member of `dims` in which the box is longest.
  int longest_of(const std::vector<int>& dims) const;

  // Lets `operand` reuse the buffer of the earlier operand `source`, if both have the same element
  // size, strides and misalignment. Returns whether the buffer is shared.
  bool share_buffer(int operand, int source);
  Staging staging(int operand) const;
  int shared_bytes() const;

  // Sets one extent, unless the box would then exceed kBoxVolume, kBoxRank or kBoxCuts. Returns
  // whether the extent was set.
  bool resize(int dim, int64_t extent);
  // Lengthens the box towards its goals for as long as it `fits`.
  void grow(const std::vector<Goal>& goals, const std::function<bool(const Box&)>& fits);

  // Plans the loop along `dim` that `threads` threads finish in the fewest steps, if starting an
  // item costs `item_steps` steps. Adjacent threads get adjacent elements of `operands` where
  // possible.
  BoxLoop loop_along(int dim, const std::vector<int>& operands, int threads, int item_steps) const;

 private:
  Staging lay_out(int operand) const;
  int64_t longer_extent(int dim, int quarters) const;

  Dims<kBoxOperands> dims_;
  std::array<BoxOperand, kBoxOperands> operands_;
  std::array<std::vector<int>, kBoxOperands> orders_;
  std::array<int, kBoxOperands> buffer_of_{0, 1, 2, 3, 4};
  std::vector<int> extent_;
};

// The shared memory to aim for in a block. It is `usual`, or less if a problem of `bytes` bytes
// would otherwise give each compute unit fewer than `blocks_per_unit` blocks.
int box_budget(int usual, int64_t bytes, int blocks_per_unit, const Limits& limits);

}  // namespace hipgrad::hip
