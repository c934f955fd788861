// The tensors' parts in one chunk of the distance matrix.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <utility>

#include "hip/points/chunks.h"
#include "hip/points/points.h"

namespace hipgrad {

class Chunk {
 public:
  // The limit on a chunk's size. A chunk counts one element for each pair, and `per_point` elements
  // for each of its rows and columns.
  struct Bound {
    int64_t elements;
    int64_t per_point = 0;
    bool whole_rows = false;  // If set, a chunk has all columns, even if one row is too large.
  };

  // Calls `visit` with chunks that cover a [..., rows, columns] array of this shape. If the array
  // is `condensed`, as pdist's result is, a chunk's columns run from its first row to the last
  // point, so that its pairs are contiguous.
  template <class Visit>
  static void cover(at::IntArrayRef shape, Bound most, const Visit& visit, bool condensed = false) {
    const std::vector<int64_t> batch(shape.rbegin() + 2, shape.rend());
    const hip::ChunkShape whole{c10::multiply_integers(batch),
                                shape[shape.size() - 2] - (condensed ? 1 : 0), shape.back()};
    most.whole_rows |= condensed;
    hip::for_each_chunk(batch, whole.rows, whole.columns, fitted(whole, most),
                        [&](const hip::PairChunk& ranges) { visit(Chunk(ranges, condensed)); });
  }

  int64_t elements(int64_t per_point) const {
    return elements_of({ranges_.entries(), ranges_.rows.size(), ranges_.columns.size()}, per_point);
  }
  int64_t first_row() const { return ranges_.rows.begin; }
  int64_t first_column() const { return ranges_.columns.begin; }

  // Returns the chunk's batch entries of a tensor whose last two dimensions do not index points.
  at::Tensor entries(const at::Tensor& tensor) const { return in_batch(tensor, 2); }
  // These three return the chunk's part of a tensor that has the shape of the first points, of the
  // second points, and of the result, respectively.
  at::Tensor rows(const at::Tensor& points) const { return cut(entries(points), -2, ranges_.rows); }
  at::Tensor columns(const at::Tensor& points) const {
    return cut(entries(points), -2, ranges_.columns);
  }
  at::Tensor pairs(const at::Tensor& result) const {
    if (!condensed_) return cut(rows(result), -1, ranges_.columns);
    const auto before = [&](int64_t rows) {
      return hip::pair_count(rows, ranges_.columns.end, true);
    };
    return cut(in_batch(result, 1), -1, {before(ranges_.rows.begin), before(ranges_.rows.end)});
  }

 private:
  Chunk(hip::PairChunk ranges, bool condensed) : ranges_(std::move(ranges)), condensed_(condensed) {
    if (condensed) ranges_.columns.begin = ranges_.rows.begin;
  }

  static int64_t elements_of(hip::ChunkShape shape, int64_t per_point) {
    return shape.entries * (shape.rows * shape.columns + (shape.rows + shape.columns) * per_point);
  }

  // Halves a shape until it is within the limit: first the batch, and then the rows or the columns,
  // whichever are more. A long side stays a multiple of the kernels' largest tile.
  static hip::ChunkShape fitted(hip::ChunkShape shape, Bound most) {
    constexpr int64_t kTile = 128;
    while (elements_of(shape, most.per_point) > most.elements) {
      int64_t& side = shape.entries > 1                                ? shape.entries
                      : shape.columns > shape.rows && !most.whole_rows ? shape.columns
                                                                       : shape.rows;
      if (side <= 1) break;
      side = hip::round_up(hip::ceil_div(side, 2), side > 16 * kTile ? kTile : 1);
    }
    return shape;
  }

  static at::Tensor cut(const at::Tensor& tensor, int64_t dim, hip::Range range) {
    return tensor.narrow(dim, range.begin, range.size());
  }

  at::Tensor in_batch(at::Tensor tensor, int64_t trailing) const {
    for (int64_t inner = 0; inner < tensor.dim() - trailing; ++inner) {
      const int64_t dim = -1 - trailing - inner;
      if (tensor.size(dim) != 1) tensor = cut(tensor, dim, ranges_.batch[inner]);
    }
    return tensor;
  }

  hip::PairChunk ranges_;
  bool condensed_;
};

}  // namespace hipgrad
