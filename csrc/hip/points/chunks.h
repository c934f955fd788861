// Walks over a batch of distance matrices in chunks, to bound the memory of work that needs a
// temporary for each pair of points. Plain C++.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace hipgrad::hip {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct ChunkShape {
  int64_t entries, rows, columns;
};

// A chunk: a range of each batch dimension (innermost first), of the rows and of the columns. Its
// batch entries are consecutive, from number `first_entry` on.
struct PairChunk {
  std::vector<Range> batch;
  Range rows, columns;
  int64_t first_entry = 0;

  int64_t entries() const {
    int64_t count = 1;
    for (const Range& range : batch) count *= range.size();
    return count;
  }
};

// Calls `visit` with chunks of at most the shape `most`, which cover `rows` x `columns` pairs in
// each entry of a batch with these sizes (innermost first). The chunks come in row-major order.
template <class Visit>
void for_each_chunk(const std::vector<int64_t>& batch, int64_t rows, int64_t columns,
                    ChunkShape most, const Visit& visit) {
  int64_t entries = 1;
  for (const int64_t size : batch) entries *= size;
  for (PairChunk chunk{}; chunk.first_entry < entries; chunk.first_entry += chunk.entries()) {
    // A dimension can have more than one index only if the chunk spans all dimensions inside it.
    chunk.batch.clear();
    int64_t outer = chunk.first_entry, room = most.entries;
    for (const int64_t size : batch) {
      const int64_t index = outer % size, taken = std::min(size - index, room);
      chunk.batch.push_back({index, index + taken});
      outer /= size;
      room = taken == size ? room / size : 1;
    }
    for (int64_t row = 0; row < rows; row += most.rows) {
      chunk.rows = {row, std::min(row + most.rows, rows)};
      for (int64_t column = 0; column < columns; column += most.columns) {
        chunk.columns = {column, std::min(column + most.columns, columns)};
        visit(chunk);
      }
    }
  }
}

}  // namespace hipgrad::hip
