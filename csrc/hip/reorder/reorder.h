// A copy from any strides to any others, which may convert between float types: the problem, its
// plan and the launcher. Plain C++.
#pragma once

#include <cstdint>
#include <optional>

#include "hip/common/box.h"
#include "hip/common/dtype.h"

namespace hipgrad::hip::reorder {

enum Operand : uint8_t { kSource, kTarget };

struct Conversion {
  DType from, to;
  bool rounds_once;  // Otherwise float64 is rounded to float32 on its way to a half type.
};

struct Problem {
  int element_bytes;  // of the source
  std::optional<Conversion> conversion;
  const void* source;
  const void* readable_end;  // the end of the source's storage
  void* target;
  // At least one dimension, innermost in the target first. The first has stride 1 in the target.
  Dims<2> dims;
  // How many indices of the first dimension the source has. The target gets zeros for the others.
  int64_t present;

  int target_bytes() const { return conversion ? size_of(conversion->to) : element_bytes; }
};

// kTiles sees a problem as a batch of matrices. A row of such a matrix is contiguous in the source,
// and a column in the target. Either may run through several dimensions.
struct Tiling {
  // The dimensions that count the rows, which are the target's first ones, the columns, and the
  // rest.
  std::vector<int> row_dims, column_dims, batch_dims;
  // A tile writes `own_rows` elements of each of its `columns`, and loads `halo` more rows for
  // that.
  int own_rows = 0, halo = 0, columns = 0;
  bool wraps = false;  // whether a column's end and the next one's start are adjacent in the target
  bool is_aligned = false;  // whether every row of a tile starts at a vector of the source
  double filled = 0;        // the share of the tiles' room that the elements take
};

struct Plan {
  enum class Strategy : uint8_t { kRegisters, kCast, kBoxes, kTiles } strategy;
  Problem problem;  // with adjacent elements merged into the widest possible ones
  // For kRegisters: `transposed` is the dimension that is innermost in the source. A thread's tile
  // has `source_side` elements along that dimension, and `target_side` along dimension 0.
  size_t transposed = 0;
  int source_side = 1, target_side = 1;
  bool realigns = false;  // whether a tile is one vector, which is misaligned in the source
  // For kBoxes.
  Box box;
  int threads = 0, item_steps = 0;
  Tiling tiling;  // for kTiles
  int64_t workspace_bytes = 0;
};

// Whether these kernels are faster than an element-by-element copy, or than memcpy where memcpy can
// do the job.
bool beats_plain_copy(const Problem& problem);

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::reorder
