// Gathers a source's elements for a vector of the dense targets that may cross rows.
#pragma once

#include "hip/common/element.h"
#include "hip/common/indexer.h"

namespace hipgrad::hip::elementwise {

// Constants for stepping through the elements of a vector in a ragged problem. A "plane" is the two
// innermost dimensions. It has at least a vector's worth of elements, so a vector may cross several
// row boundaries, but at most one plane boundary.
struct Ragged {
  Divider row, plane;
  uint32_t row_starts = 0;  // a bit for every multiple of the row length
  // Each source's stride to the next element within a row, and from a row's last element to the
  // first of the next row.
  Array<uint32_t, 3> step{}, row_step{};

  Ragged() = default;

  explicit Ragged(const Dims<5>& dims)
      : row(Divider::small(dims[0].size)), plane(Divider::small(dims[0].size * dims[1].size)) {
    for (int64_t bit = 0; bit < kVectorBytes; bit += dims[0].size) row_starts |= 1U << bit;
    for (int source = 0; source < 3; ++source) {
      step[source] = dims[0].stride[source];
      row_step[source] = dims[1].stride[source] - (dims[0].size - 1) * dims[0].stride[source];
    }
  }
};

// The source offsets of the elements of one vector in a ragged problem.
template <int kWidth, size_t kSources = 3>
class RaggedVector {
 public:
  RaggedVector() = default;

  template <int kRank>
  HIPGRAD_DEVICE RaggedVector(const Ragged& ragged, const Indexer<kSources, kRank>& offsets,
                              uint32_t index)
      : index_(index), to_plane_(until(ragged.plane)), first_(offsets.walk(index)) {
    const uint32_t to_row = until(ragged.row);
    if (to_row < kWidth) row_starts_ = ragged.row_starts << to_row;
    if (to_plane_ < kWidth) next_plane_ = offsets.walk(index + to_plane_);
  }

  // It reads `shift` elements further on in the source. A vector that passes the end of the problem
  // needs the source's `last` offset, and stops there.
  template <class S>
  HIPGRAD_DEVICE Vector<S, kWidth> gather(const Ragged& ragged, const S* data, int source,
                                          uint32_t shift, uint32_t last = UINT32_MAX) const {
    uint32_t offset = first_[source], e = 0;
    const uint32_t step = ragged.step[source], row_step = ragged.row_step[source];
    return Vector<S, kWidth>::gather([&] {
      const S* element = element_at(data, sizeof(S), std::min(offset + shift, last));
      ++e;
      offset += (row_starts_ >> e & 1) != 0 ? +row_step : +step;
      if (e == to_plane_) offset = next_plane_[source];
      return element;
    });
  }

 private:
  HIPGRAD_DEVICE uint32_t until(const Divider& multiple) const {
    return static_cast<uint32_t>(multiple.divisor()) - multiple.narrow(index_)[1];
  }

  uint32_t index_ = 0, to_plane_ = 0, row_starts_ = 0;
  Array<uint32_t, kSources> first_{}, next_plane_{};
};

}  // namespace hipgrad::hip::elementwise
