// Cuts an index space into boxes, which are tiles that span several dimensions, as in cuTT and TMA.
// Plain C++; box_copy.h has the device side.
//
// A block stages each operand's part of a box in shared memory. That part consists of segments,
// which are contiguous in global memory. A segment lies as far from an aligned address in shared
// memory as it does in global memory, so it moves in aligned vectors whatever its length and start.
// The pitches that achieve this are constants, so an element's place in shared memory is still
// linear in its coordinates. Kernels therefore compute on staged operands without knowing about
// alignment, and the operands need not agree on a layout.
#pragma once

#include <functional>

#include "hip/common/dims.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip {

inline constexpr int kBoxOperands = 5;
inline constexpr int kBoxRank = 5;  // the most dimensions in which a box is longer than 1
inline constexpr int kBoxCuts = 3;  // the most dimensions whose last box is shorter than the others
inline constexpr int kBoxVolume = 46000;  // Its square fits 31 bits, which SmallDivider needs.

struct BoxOperand {
  const void* data = nullptr;  // null for an operand that is not staged
  int element_bytes = 0;
};

// How one operand's part of a box lies in shared memory.
struct Staging {
  int at = 0, bytes = 0;    // its buffer
  bool vectorized = false;  // Otherwise the segments are strided or tiny, and move by elements.
  bool aligned = false;     // whether every segment of every box is whole aligned vectors
  // A segment has `length` elements, `step` apart. That is `unit` for each index of `last_dim`.
  int length = 1, unit = 1, last_dim = -1;
  int64_t step = 1;
  // The other dimensions, which number the segments.
  int outer_rank = 0;
  std::array<int, kBoxRank> outer{};
  std::array<int, 64> pitch{};  // in elements, for each dimension of the space
};

// How a block's threads share out a box. An item is a position in every dimension but `dim`, and
// one of `lanes` interleaved slices of that one. A thread takes an item at a time, and loops along
// it.
struct BoxLoop {
  int dim = 0, lanes = 1, items = 1;
  std::vector<int> order;  // the dimensions that number the items, fastest first; it includes `dim`
};

class Box {
 public:
  // Dimensions that a box should be long in. They are filled one after the other.
  struct Goal {
    std::vector<int> dims;
    int weight = 1;               // Goals grow so that their lengths times their weights are equal.
    int64_t enough = kBoxVolume;  // It grows no further from this length on.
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
  // Which of the kBoxCuts cut dimensions this is, or kBoxCuts if all boxes are equally long in it.
  int cut_index(int dim) const;

  // The dimensions that an operand has, from its innermost to its outermost.
  const std::vector<int>& order_of(int operand) const { return orders_[operand]; }
  // Those of `dims` that pass a test.
  static std::vector<int> select(std::vector<int> dims, const std::function<bool(int)>& test);
  // The one of `dims` in which the box is longest.
  int longest_of(const std::vector<int>& dims) const;

  // Lets `operand` overwrite the buffer of the earlier `source`, if the two lie alike in memory.
  // Returns whether they do.
  bool share_buffer(int operand, int source);
  Staging staging(int operand) const;
  int shared_bytes() const;

  // Sets one extent, unless the box would pass a limit of this file. Returns whether it did.
  bool resize(int dim, int64_t extent);
  // Lengthens the box towards its goals for as long as it `fits`.
  void grow(const std::vector<Goal>& goals, const std::function<bool(const Box&)>& fits);

  // The loop along `dim` that takes `threads` threads the fewest steps, if starting an item costs
  // `item_steps`. Adjacent threads get adjacent elements of `operands` where they can.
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

// The shared memory to aim for: `usual`, or less if a problem of `bytes` would then not give each
// compute unit `blocks_per_unit` blocks.
int box_budget(int usual, int64_t bytes, int blocks_per_unit, const Limits& limits);

}  // namespace hipgrad::hip
