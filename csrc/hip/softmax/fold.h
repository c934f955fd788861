// Lets kColumns take dense strided rows whose stride is not a whole number of sectors.
//
// A batch entry is a matrix of [positions][rows]. Every `fold` positions make up whole sectors, so
// the entry is also a matrix with `fold` times as many "folded rows" and aligned strides. That
// matrix starts at a sector, up to a sector before the entry. A folded row has every `fold`-th
// element of one row, and so counts as a part of that row.
#pragma once

#include "hip/common/indexer.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {

class Fold {
 public:
  // Where some adjacent folded rows are.
  struct Group {
    int64_t entry, first;  // the batch entry, and the first folded row's index in it
    int skew;              // the elements from the folded matrix's start to the entry's
  };
  struct Part {
    int64_t row;
    uint32_t index;  // from 0 to `fold`
  };

  Fold(const Problem& problem, int fold, const Limits& limits)
      : fold_(fold),
        skew_mask_(fold_unit(problem) - 1),
        elements_(problem.kept[0].size * problem.reduced[0].size),
        by_rows_(Divider::small(problem.kept[0].size)),
        by_folded_rows_(problem.kept[0].size * fold, count_of(problem.kept) * fold, limits) {}

  constexpr int fold() const { return fold_; }
  constexpr int64_t elements() const { return elements_; }  // of a batch entry

  HIPGRAD_DEVICE Group group_of(int64_t folded_row) const {
    const auto [entry, first] = by_folded_rows_(folded_row);
    return {entry, first, static_cast<int>(entry * elements_ & skew_mask_)};
  }

  // The row that a group's folded row number `e` is a part of.
  HIPGRAD_DEVICE Part part_of(const Group& group, int e) const {
    const auto divided = by_rows_.narrow(static_cast<uint32_t>(group.first) + e);
    const int row = static_cast<int>(divided[1]) - group.skew;
    return {(group.entry + (row < 0 ? 1 : 0)) * by_rows_.divisor() + row, divided[0]};
  }

 private:
  int fold_, skew_mask_;
  int64_t elements_;
  Divider by_rows_, by_folded_rows_;
};

}  // namespace hipgrad::hip::softmax
