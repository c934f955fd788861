// Index arithmetic for the boxes of box.h: from a block to its box, and from a thread to its items.
#pragma once

#include "hip/common/box.h"
#include "hip/common/indexer.h"
#include "hip/common/integer.h"

namespace hipgrad::hip {

// How long one box is in each cut dimension, as 16-bit fields of one value.
struct BoxCounts {
  uint64_t bits = uint64_t{0xffff} << 16 * kBoxCuts;

  // A dimension that is not cut has the index kBoxCuts, whose count is larger than any extent.
  HIPGRAD_DEVICE int operator[](int cut_index) const { return bits >> 16 * cut_index & 0xffff; }
};

// Maps the number of a box to the offset of its first element (its corner) in each of the first
// kOperands operands.
template <size_t kOperands>
class BoxGrid {
 public:
  struct Corner {
    Array<int64_t, kOperands> offset;  // in elements
    BoxCounts counts;

    // Indexing `offset` at run time would move it from registers to scratch memory.
    HIPGRAD_DEVICE int64_t offset_of(int operand) const {
      int64_t found = 0;
#pragma unroll
      for (int i = 0; i < int{kOperands}; ++i) found |= offset[i] & -int64_t{operand == i};
      return found;
    }
  };

  // Boxes are numbered along `order`, which lists the dimensions, fastest first. `adjust(dim,
  // strides)` may change how far an operand's corner moves from one box to the next.
  template <class Adjust>
  BoxGrid(const Box& box, const std::vector<int>& order, Adjust adjust) {
    if (box.boxes() > INT32_MAX)
      throw std::runtime_error("hipgrad: the problem is too large to index");
    for (const int dim : order) {
      if (box.boxes_along(dim) == 1) continue;
      check_rank(rank_ + 1);
      Axis& axis = axes_[rank_++];
      axis.boxes = Divider::small(box.boxes_along(dim));
      for (size_t i = 0; i < kOperands; ++i)
        axis.stride[i] = box.dims()[dim].stride[i] * box.extent(dim);
      adjust(dim, axis.stride);
      if (const int cut = box.cut_index(dim); cut < kBoxCuts) {
        const uint64_t extent = box.extent(dim);
        full_.bits |= extent << 16 * cut;
        axis.shortfall = (extent - box.dims()[dim].size % extent) << 16 * cut;
      }
    }
  }

  BoxGrid(const Box& box, const std::vector<int>& order) : BoxGrid(box, order, [](int, auto&) {}) {}

  HIPGRAD_DEVICE Corner operator()(uint32_t number) const {
    Corner corner{{}, full_};
    const auto take = [&](const Axis& axis) {
      const auto divided = axis.boxes.narrow(number);
      number = divided[0];
#pragma unroll
      for (size_t i = 0; i < kOperands; ++i) corner.offset[i] += divided[1] * axis.stride[i];
      if (divided[1] + 1 == static_cast<uint32_t>(axis.boxes.divisor()))
        corner.counts.bits -= axis.shortfall;
    };
    // Most grids have few dimensions, and their constants then need no indexed loads.
    if (rank_ > 0) take(axes_[0]);
    if (rank_ > 1) take(axes_[1]);
#pragma unroll 1
    for (int d = 2; d < rank_; ++d) take(axes_[d]);
    return corner;
  }

 private:
  struct Axis {
    Divider boxes;
    uint64_t shortfall = 0;  // how much shorter the last box is, as BoxCounts
    Array<int64_t, kOperands> stride{};
  };

  int rank_ = 0;
  BoxCounts full_;
  Axis axes_[kMaxRank];
};

// Maps a linear index over some dimensions of a box to kValues offsets.
template <class Offset, size_t kValues, int kRank = kBoxRank>
class BoxIndexer {
 public:
  using Offsets = Array<Offset, kValues>;
  struct Found {
    Offsets offset;
    bool inside;  // false if the index is out of bounds in a partial box
  };

  // Adds a dimension outside the earlier ones.
  void add(int extent, int cut_index, const Offsets& stride) {
    if (extent == 1) return;
    if (count_ > 1) inner_[inner_rank_++] = outer_;
    outer_ = {SmallDivider(extent), cut_index, stride};
    count_ *= extent;
  }

  constexpr int count() const { return count_; }
  constexpr bool is_linear() const { return inner_rank_ == 0; }

  // Returns a cheaper equivalent of operator() for one box, with its constants in registers. It
  // requires is_linear().
  HIPGRAD_DEVICE auto linear(BoxCounts counts) const {
    return [stride = outer_.stride, end = counts[outer_.cut_index]](int index) {
      Found found{{}, index < end};
#pragma unroll
      for (size_t i = 0; i < kValues; ++i)
        found.offset[i] = static_cast<uint32_t>(index) * stride[i];
      return found;
    };
  }

  HIPGRAD_DEVICE Found operator()(int index, BoxCounts counts) const {
    Found found{{}, true};
    const auto advance = [&](const Axis& axis, int coordinate) {
      found.inside &= coordinate < counts[axis.cut_index];
#pragma unroll
      for (size_t i = 0; i < kValues; ++i)
        found.offset[i] += static_cast<uint32_t>(coordinate) * axis.stride[i];
    };
    const auto take = [&](const Axis& axis) { advance(axis, take_digit(index, axis.extent)); };
    // Most boxes need one or two dimensions here, whose constants then need no indexed loads.
    if (inner_rank_ > 0) {
      take(inner_[0]);
#pragma unroll 1
      for (int d = 1; d < inner_rank_; ++d) take(inner_[d]);
    }
    advance(outer_, index);
    return found;
  }

 private:
  struct Axis {
    SmallDivider extent{1};
    int cut_index = kBoxCuts;
    Offsets stride{};
  };

  int count_ = 1, inner_rank_ = 0;
  Axis outer_, inner_[kRank - 1];
};

// A BoxLoop on the device, with an offset for each of kValues arrays in shared memory.
template <size_t kValues>
class BoxItems {
 public:
  using Offsets = Array<int, kValues>;
  struct Item {
    Offsets offset;  // of the item's first element
    int length;      // 0 if the item is out of bounds in a partial box
  };

  BoxItems() = default;

  // `pitches(dim)` gives the arrays' pitches in a dimension.
  template <class Pitches>
  BoxItems(const Box& box, const BoxLoop& loop, Pitches pitches)
      : step(pitches(loop.dim)),
        extent_(box.extent(loop.dim)),
        cut_index_(box.cut_index(loop.dim)),
        lanes_log2_(log2_of(loop.lanes)) {
    for (const int dim : loop.order) {
      Array<int, kValues + 1> stride{};
      std::ranges::copy(pitches(dim).item, stride.item);
      stride[kValues] = dim == loop.dim ? 1 : 0;
      dim == loop.dim ? indexer_.add(loop.lanes, kBoxCuts, stride)
                      : indexer_.add(box.extent(dim), box.cut_index(dim), stride);
    }
    for (int& each : step.item) each *= loop.lanes;
  }

  constexpr int count() const { return indexer_.count(); }

  HIPGRAD_DEVICE Item operator()(int index, BoxCounts counts) const {
    const auto found = indexer_(index, counts);
    const int left = std::min(extent_, counts[cut_index_]) - found.offset[kValues];
    Item item{{}, found.inside ? (left + (1 << lanes_log2_) - 1) >> lanes_log2_ : 0};
#pragma unroll
    for (size_t i = 0; i < kValues; ++i) item.offset[i] = found.offset[i];
    return item;
  }

  Offsets step{};  // from one element of an item to the next

 private:
  int extent_ = 1, cut_index_ = kBoxCuts, lanes_log2_ = 0;
  // The last of these offsets is the item's first index along the loop's dimension.
  BoxIndexer<int, kValues + 1> indexer_;
};

}  // namespace hipgrad::hip
