// The PTX instructions that move data between memory and lanes. Nothing here is shared with the
// tile code that calls them, so a wrong lane layout or descriptor there gives a wrong product.
#include "cuda/ptx.h"

#include <cstring>

#include "matrix_sums.h"

namespace emulator {
namespace {

constexpr int kDepth = 16;  // of a matrix instruction on 16-bit operands

// In every matrix instruction, the lanes form eight groups of four. A group holds one row of each
// 8 x 8 block of D, and each of its lanes two adjacent columns.
int row_of(int accumulator) { return lane() / 4 + accumulator / 2 % 2 * 8; }
int column_of(int accumulator) { return accumulator / 4 * 8 + lane() % 4 * 2 + accumulator % 2; }

float widen(uint16_t bits, bool bfloat16) {
  return bfloat16 ? value_of(static_cast<short>(bits)) : value_of(std::bit_cast<_Float16>(bits));
}

using Line = std::array<uint16_t, kDepth>;  // a row of A or a column of B
using Values = std::array<float, kDepth>;

Values widen(const Line& line, bool bfloat16) {
  Values values;
  for (int k = 0; k < kDepth; ++k) values[k] = widen(line[k], bfloat16);
  return values;
}

void accumulate(float& sum, const Values& a, const Values& b) {
  std::array<double, kDepth> products;
#pragma GCC unroll 16
  for (int k = 0; k < kDepth; ++k) products[k] = double{a[k]} * b[k];
  sum = add_products(sum, products);
}

// Reads row or column `index` of a WGMMA operand. Shared memory holds the operand in groups of
// eight lines, each as wide as the swizzle. The lines run along K, unless it is transposed.
Line read_line(WgmmaMatrix matrix, uint32_t index) {
  const auto field = [&](int bit) -> uint32_t { return (matrix.descriptor >> bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t mode = matrix.descriptor >> 62, width = 256 >> mode;
  expect(mode != 0, "the emulator has no WGMMA without a swizzle");
  Line line;
  // Eight elements along a line of shared memory stay together under the swizzle.
  const uint32_t run = matrix.transposed ? 1 : 8;
  for (uint32_t k = 0; k < kDepth; k += run) {
    const uint32_t down = matrix.transposed ? k : index, along = matrix.transposed ? index : k;
    const uint32_t address = start + down / 8 * stride + down % 8 * width +
                             2 * along / width * leading + 2 * along % width;
    const uint32_t swizzled = address ^ address / 128 % (width / 16) * 16;
    std::memcpy(&line[k], shared_bytes_at(swizzled, 2 * run), 2 * run);
  }
  return line;
}

// The two rows of A that this thread's accumulators need.
std::array<Line, 2> read_rows(WgmmaMatrix a) {
  const int first_row = static_cast<int>(threadIdx.x) / 32 % 4 * 16;
  return {read_line(a, first_row + row_of(0)), read_line(a, first_row + row_of(2))};
}

// Their columns of B.
std::vector<Line> read_columns(WgmmaMatrix b, int accumulators) {
  std::vector<Line> lines;
  for (int e = 0; e < accumulators; e += 4) {
    for (const int next : {0, 1}) lines.push_back(read_line(b, column_of(e + next)));
  }
  return lines;
}

// `rows_of_a()` is called when the instruction starts, and again when it ends.
template <class Rows>
void start_wgmma(bool bfloat16, std::vector<float*> d, Rows rows_of_a, WgmmaMatrix b, bool adds) {
  const auto count = static_cast<int>(d.size());
  defer(Unit::kWgmma, [=, d = std::move(d), a = rows_of_a(), columns = read_columns(b, count)] {
    expect(a == rows_of_a() && columns == read_columns(b, count),
           "an operand changed while WGMMA was reading it");
    const Values rows[] = {widen(a[0], bfloat16), widen(a[1], bfloat16)};
    for (int c = 0; c < count / 2; ++c) {
      const Values column = widen(columns[c], bfloat16);
      for (const int r : {0, 1}) {
        float& sum = *d[c / 2 * 4 + 2 * r + c % 2];
        if (!adds) sum = 0;
        accumulate(sum, rows[r], column);
      }
    }
  });
}

}  // namespace

int64_t& pending_bytes(uint32_t mbarrier) {
  expect(mbarrier % sizeof(int64_t) == 0, "an mbarrier is misaligned");
  return *reinterpret_cast<int64_t*>(shared_bytes_at(mbarrier, sizeof(int64_t)));
}

void st_async(uint32_t address, uint32_t word, uint32_t mbarrier) {
  constexpr uint32_t kOffset = (1U << kRankShift) - 1;
  const int rank = static_cast<int>(address >> kRankShift) - 1;
  expect(address >> kRankShift == mbarrier >> kRankShift, "a store signals another block");
  std::memcpy(in_cluster_block(shared_bytes_at(address & kOffset, sizeof(word)), rank), &word,
              sizeof(word));
  *static_cast<int64_t*>(in_cluster_block(&pending_bytes(mbarrier & kOffset), rank)) -=
      sizeof(word);
}

void cp_async(uint32_t address, const void* source, size_t bytes, size_t present) {
  expect(address % bytes == 0 && reinterpret_cast<uintptr_t>(source) % bytes == 0,
         "an asynchronous copy is misaligned");
  expect(present <= bytes, "an asynchronous copy reads more than it writes");
  std::array<std::byte, 16> data{};
  std::copy_n(static_cast<const std::byte*>(source), present, data.begin());
  std::byte* target = shared_bytes_at(address, bytes);
  std::fill_n(target, bytes, kPoison);
  defer(Unit::kCopy, [=] {
    for (size_t i = 0; i < bytes; ++i) {
      expect(target[i] == kPoison || target[i] == data[i],
             "shared memory was written while a copy to it was under way");
      target[i] = data[i];
    }
  });
}

std::array<uint32_t, 4> ldmatrix(uint32_t address, bool transposed) {
  expect(address % 16 == 0, "a row of ldmatrix is misaligned");
  // No lane may read its row before the other lanes have made their earlier writes.
  exchange(&address, 0);
  std::array<uint16_t, 8> row;
  std::memcpy(&row, shared_bytes_at(address, sizeof(row)), sizeof(row));
  const auto row_in = offer(row);
  std::array<uint32_t, 4> words{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (const int e : {0, 1}) {
      const int i = transposed ? column_of(e) : row_of(e),
                j = transposed ? row_of(e) : column_of(e);
      words[matrix] |= uint32_t{row_in(8 * matrix + i)[j]} << 16 * e;
    }
  }
  return words;
}

void mma_m16n8k16(bool bfloat16, const std::array<float*, 4>& d, const std::array<uint32_t, 4>& a,
                  const std::array<uint32_t, 2>& b) {
  const std::array<uint32_t, 6> words{a[0], a[1], a[2], a[3], b[0], b[1]};
  std::array<float, 12> mine;
  for (int i = 0; i < 12; ++i) mine[i] = widen(words[i / 2] >> i % 2 * 16, bfloat16);
  const auto held_by = offer(mine);
  for (int e = 0; e < 4; ++e) {
    const int i = row_of(e), j = column_of(e);
    Values row, column;
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      row[k] = held_by(i % 8 * 4 + k % 8 / 2)[k / 8 * 4 + i / 8 * 2 + k % 2];
      column[k] = held_by(j * 4 + k % 8 / 2)[8 + k / 8 * 2 + k % 2];
    }
    accumulate(*d[e], row, column);
  }
}

void mma_m16n8k8(const std::array<double*, 4>& d, const std::array<double, 4>& a,
                 const std::array<double, 2>& b) {
  const auto held_by = offer(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int e = 0; e < 4; ++e) {
    const int i = row_of(e), j = column_of(e);
    for (int k = 0; k < 8; ++k) {
      *d[e] = fma(held_by(i % 8 * 4 + k % 4)[k / 4 * 2 + i / 8], held_by(j * 4 + k % 4)[4 + k / 4],
                  *d[e]);
    }
  }
}

void mma_m8n8k4(const std::array<double*, 2>& d, double a, double b) {
  const auto held_by = offer(std::array{a, b});
  for (const int e : {0, 1}) {
    for (int k = 0; k < 4; ++k)
      *d[e] = fma(held_by(row_of(e) * 4 + k)[0], held_by(column_of(e) * 4 + k)[1], *d[e]);
  }
}

void wgmma(bool bfloat16, std::vector<float*> d, WgmmaMatrix a, WgmmaMatrix b) {
  start_wgmma(bfloat16, std::move(d), [=] { return read_rows(a); }, b, true);
}

void wgmma(bool bfloat16, std::vector<float*> d, const std::array<uint32_t, 4>& a, WgmmaMatrix b,
           bool adds) {
  const auto held_by = offer(a);
  std::array<Line, 2> rows;
  for (const int r : {0, 1}) {
    for (int k = 0; k < kDepth; ++k)
      rows[r][k] = held_by(lane() / 4 * 4 + k % 8 / 2)[k / 8 * 2 + r] >> k % 2 * 16;
  }
  start_wgmma(bfloat16, std::move(d), [=] { return rows; }, b, adds);
}

}  // namespace emulator
