// The kinds of job that a box's products are made of. Offsets count bytes of shared memory.
//
// A worker, which is a wave or a thread, takes a run of jobs that are evenly spaced. It constructs
// a job once for the run, so that the loop over the run only increments a few addresses.
//
//   multiply()              sets the sums to the job's split of the product
//   load_bias(beta)         sets the terms to beta times the bias
//   write<Stored, kWidth>() rounds the sums into the output's buffer, kWidth at a time
//   slot(slots, ...)        says where each four sums go in the slots
#pragma once

#include "hip/gemm/box_place.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip::gemm {

// A staged input, as a factor of a product or as its bias. `index` stands for a row of the left
// factor or of the bias, or for a column of the right factor, and `k` for the other dimension.
struct Factor {
  int at, entry_pitch, pitch;
  int index_stride, k_stride;
  int part_stride;   // from one of a job's tiles, or of its thread's rows, to the next
  int split_stride;  // from one of a split's steps to the next
  int last;          // the last line or vector that has K index 0
  int k_major;
};

// What all jobs of a product share.
struct JobLayout {
  Factor a, b, bias;
  int result_pitch;
  int splits;
  int row_step, column_step;  // the distances between a thread's rows, and between its columns
};

struct JobPlace {
  int a, b, bias, result;  // where the job's corner is in each
  int rows, columns;       // how far the product extends from that corner

  HIPGRAD_DEVICE void advance(const JobPlace& step) {
    a += step.a;
    b += step.b;
    bias += step.bias;
    result += step.result;
    rows -= step.rows;
    columns -= step.columns;
  }
};

// Calls `f` with the layouts of both factors as constants.
template <class F>
HIPGRAD_DEVICE void with_layouts(const JobLayout& layout, F f) {
  if (layout.a.k_major) {
    layout.b.k_major ? f.template operator()<true, true>() : f.template operator()<true, false>();
  } else {
    layout.b.k_major ? f.template operator()<false, true>() : f.template operator()<false, false>();
  }
}

// A sum runs backwards, so that its only incomplete step is the first, which also clears the sums.
// This is the K index of a split's first step. It is negative if the split has no steps.
template <int kDepth>
HIPGRAD_DEVICE int last_step_of(int split, int depth) {
  return ((depth - 1) & -kDepth) - split * kDepth;
}

// One wave computes kDown x kAcross tiles on matrix cores. Rows and columns outside the box are
// computed from other staged data, and are never written.
template <class T, int kDown, int kAcross>
class WaveJob {
 public:
  using Unit = Tile<T>;
  static constexpr int kRun = Unit::kAdjacent;
  static constexpr int kTileSums = kTileSide * kTileSide / kWave,
                       kSums = kDown * kAcross * kTileSums;

  static HIPGRAD_DEVICE int worker() { return uniform(threadIdx.x / kWave); }
  static HIPGRAD_DEVICE int workers() { return blockDim.x / kWave; }

  JobPlace place;  // of this lane's share
  Array<float, kSums> sums, terms;

  HIPGRAD_DEVICE WaveJob(const JobLayout& layout, const JobPlace& corner, int split, int depth,
                         int result_bytes)
      : place(corner), terms{}, k_(last_step_of<Unit::kDepth>(split, depth)) {
    const int lane = opaque(lane_id());
    const auto start = [&](const Factor& factor, Array<int, 2> own, int& at) {
      const int along_k = (k_ + own[1]) * factor.k_stride;
      at += own[0] * factor.index_stride + along_k;
      return Reader{
          opaque(factor.last + along_k + (factor.k_major != 0 ? 0 : own[0] % 8 * sizeof(T))),
          k_ < 0 ? 0 : depth - k_ - own[1]};
    };
    a_ = start(layout.a, Unit::place_in_a(lane, layout.a.k_major), place.a);
    b_ = start(layout.b, Unit::place_in_b(lane, layout.b.k_major), place.b);
    const Array<int, 2> in_bias = place_in_sums<T>(lane, layout.bias.k_major);
    place.bias += in_bias[0] * layout.bias.index_stride + in_bias[1] * layout.bias.k_stride;
    place.result += Unit::row(0) * layout.result_pitch + Unit::column(0) * result_bytes;
    place.rows -= Unit::row(0);
    place.columns -= Unit::column(0);
  }

  HIPGRAD_DEVICE void multiply(const JobLayout& layout) {
    Array<int, kDown> a;
    Array<int, kAcross> b;
#pragma unroll
    for (int i = 0; i < kDown; ++i) a[i] = std::min(place.a + i * layout.a.part_stride, a_.last);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) b[j] = std::min(place.b + j * layout.b.part_stride, b_.last);
    const auto step = [&](bool a_k_major, bool b_k_major, int rest_of_a, int rest_of_b) {
      Array<typename Unit::A, kDown> rows;
      Array<typename Unit::B, kAcross> columns;
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        rows[i] = Unit::load_pitched(a[i], layout.a.pitch, a_k_major, rest_of_a);
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        columns[j] = Unit::load_pitched(b[j], layout.b.pitch, b_k_major, rest_of_b);
      auto tiles = bit_cast<Array<Accumulators<T>, kDown * kAcross>>(sums);
#pragma unroll
      for (int tile = 0; tile < kDown * kAcross; ++tile)
        Unit::multiply(tiles[tile], rows[tile / kAcross], columns[tile % kAcross]);
      sums = bit_cast<decltype(sums)>(tiles);
    };
    sums = {};
    step(layout.a.k_major, layout.b.k_major, a_.rest, b_.rest);
    const int k_step = layout.splits * Unit::kDepth;
    if (k_ < k_step) return;
    with_layouts(layout, [&]<bool kAKMajor, bool kBKMajor>() {
      int k = k_;
#pragma unroll 1
      do {
#pragma unroll
        for (int& at : a.item) at -= layout.a.split_stride * (Unit::kDepth / kTileSide);
#pragma unroll
        for (int& at : b.item) at -= layout.b.split_stride * (Unit::kDepth / kTileSide);
        step(kAKMajor, kBKMajor, Unit::kDepth, Unit::kDepth);
      } while ((k -= k_step) >= k_step);
    });
  }

  HIPGRAD_DEVICE void load_bias(const JobLayout& layout, float beta) {
    const Factor& bias = layout.bias;
#pragma unroll
    for (int tile = 0; tile < kDown * kAcross; ++tile) {
      const int at = place.bias + tile / kAcross * bias.part_stride +
                     tile % kAcross * kTileSide * bias.k_stride;
      const Accumulators<T> values = load_sums<T>(at, bias.index_stride, bias.k_major, bias.last);
#pragma unroll
      for (int e = 0; e < kTileSums; ++e) terms[tile * kTileSums + e] = beta * values[e];
    }
  }

  // With kMostAreInside, a job that lies wholly inside the box is written without bounds checks.
  template <class Stored, int kWidth, bool kMostAreInside = (kDown * kAcross > 2),
            bool kIsInside = false>
  HIPGRAD_DEVICE void write(const JobLayout& layout) const {
    if constexpr (kMostAreInside && sizeof(Stored) == 2) {
      if (place.rows + Unit::row(0) >= kDown * kTileSide &&
          place.columns + Unit::column(0) >= kAcross * kTileSide)
        return write<Stored, kWidth, false, true>(layout);
    }
    char* const corner = shared_at<char>(place.result);
#pragma unroll
    for (int first = 0; first < kSums; first += kWidth) {
      const int tile = first / kTileSums, e = first % kTileSums;
      const int row = tile / kAcross * kTileSide + (Unit::row(e) - Unit::row(0));
      const int column = tile % kAcross * kTileSide + (Unit::column(e) - Unit::column(0));
      Array<float, kWidth> values;
#pragma unroll
      for (int w = 0; w < kWidth; ++w) values[w] = sums[first + w];
      const auto rounded = Vector<Stored, kWidth>::of(values);
      Stored* const line = reinterpret_cast<Stored*>(corner + row * layout.result_pitch);
      if (kIsInside || column < (row < place.rows ? place.columns : 0))
        rounded.store(line + column);
    }
  }

  static HIPGRAD_DEVICE int slot(int job, int /*jobs*/, int vector) {
    return (job * (kSums / 4) + vector) * kWave + lane_id();
  }

 protected:
  struct Reader {
    int last;  // the last address that this lane may read in the first step
    int rest;  // how many elements of K there are from this lane's place in the first step on
  };

  int k_;
  Reader a_, b_;
};

// A wave's job of 16 x 32 for a sum of more than kDepth / 2 and up to kDepth terms, or of up to 16.
// Its run goes down a strip of the result, and keeps the right factor's fragments in registers.
template <class T, int kDepth>
class StripJob : public WaveJob<T, 1, 2> {
 public:
  HIPGRAD_DEVICE StripJob(const JobLayout& layout, const JobPlace& corner, int /*split*/, int depth,
                          int result_bytes)
      : WaveJob<T, 1, 2>(layout, corner, 0, depth, result_bytes) {
#pragma unroll
    for (int j = 0; j < 2; ++j)
      columns_[j] = load(layout.b, this->place.b + j * layout.b.part_stride, this->b_);
  }

  HIPGRAD_DEVICE void multiply(const JobLayout& layout) {
    const Fragments rows = load(layout.a, this->place.a, this->a_);
    Array<Accumulators<T>, 2> tiles{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int j = 0; j < 2; ++j) Unit::multiply(tiles[j], rows[step], columns_[j][step]);
    }
    this->sums = bit_cast<decltype(this->sums)>(tiles);
  }

 private:
  using Unit = Tile<T>;
  static constexpr int kSteps = ceil_div(kDepth, Unit::kDepth);
  using Fragments = Array<typename Unit::A, kSteps>;

  HIPGRAD_DEVICE Fragments load(const Factor& factor, int at,
                                const typename WaveJob<T, 1, 2>::Reader& reader) const {
    Fragments fragments;
    const auto load_all = [&](bool k_major) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int back = step * Unit::kDepth;
        const bool exists = 2 * back <= kDepth || back <= this->k_;
        const int rest = step == 0 ? reader.rest : exists ? Unit::kDepth : 0;
        fragments[step] = Unit::load_pitched(std::min(at, reader.last) - back * factor.k_stride,
                                             factor.pitch, k_major, rest);
      }
    };
    factor.k_major != 0 ? load_all(true) : load_all(false);
    return fragments;
  }

  Array<Fragments, 2> columns_;
};

template <class Job>
inline constexpr bool kIsStripJob = false;
template <class T, int kDepth>
inline constexpr bool kIsStripJob<StripJob<T, kDepth>> = true;

// One thread computes 4 x 4 results with FMAs, and reads both factors as vectors of four. Its rows
// of a K-major factor are interleaved with those of the other jobs, so that adjacent threads read
// adjacent lines, which are in different banks.
template <class T>
class ThreadJob {
 public:
  using Real = RealOf<T>;
  static constexpr int kSide = kThreadJobSide, kRun = kSide, kSums = kSide * kSide;

  static HIPGRAD_DEVICE int worker() { return opaque(threadIdx.x); }
  static HIPGRAD_DEVICE int workers() { return blockDim.x; }

  JobPlace place;
  Array<Real, kSums> sums, terms;

  HIPGRAD_DEVICE ThreadJob(const JobLayout& layout, const JobPlace& corner, int split, int depth,
                           int /*result_bytes*/)
      : place(corner), terms{}, k_(last_step_of<kSide>(split, depth)), rest_(depth - k_) {
    place.a += k_ * layout.a.k_stride;
    place.b += k_ * layout.b.k_stride;
    last_of_a_ = opaque(layout.a.last + k_ * layout.a.k_stride);
    last_of_b_ = opaque(layout.b.last + k_ * layout.b.k_stride);
  }

  HIPGRAD_DEVICE void multiply(const JobLayout& layout) {
    if (k_ < 0) {
      sums = {};
      return;
    }
    with_layouts(layout, [&]<bool kAKMajor, bool kBKMajor>() {
      Piece<kAKMajor> a(layout.a, place.a, last_of_a_);
      Piece<kBKMajor> b(layout.b, place.b, last_of_b_);
      const auto add = [&](int d, bool clears) {
#pragma unroll
        for (int e = 0; e < kSums; ++e) {
          const Real left = a.get(e / kSide, d), right = b.get(e % kSide, d);
          sums[e] = fma(left, right, clears ? Real{0} : sums[e]);
        }
      };
#pragma unroll
      for (int d = 0; d < kSide; ++d) {
        if (d > 0 && d >= rest_) break;
        a.load_for(d);
        b.load_for(d);
        add(d, d == 0);
      }
      const int k_step = layout.splits * kSide;
#pragma unroll 1
      for (int k = k_; k >= k_step; k -= k_step) {
        a.load_next(layout.a);
        b.load_next(layout.b);
#pragma unroll
        for (int d = 0; d < kSide; ++d) add(d, false);
      }
    });
  }

  HIPGRAD_DEVICE void load_bias(const JobLayout& layout, Real beta) {
    const Factor& bias = layout.bias;
    const int apart = layout.column_step * bias.k_stride;
    const auto load = [&](auto row_at) {
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        const auto values = row_at(place.bias + i * bias.part_stride);
#pragma unroll
        for (int j = 0; j < kSide; ++j) terms[i * kSide + j] = beta * values[j];
      }
    };
    const int last = bias.last + kVectorBytes - sizeof(T);
    const auto term_at = [&](int at) { return widen(*shared_at<T>(std::min(at, last))); };
    if (apart == sizeof(T)) {
      load([&](int at) {
        return Loaded::load(shared_at<T>(std::min<int>(at, last & -int{alignof(Loaded)})));
      });
    } else if (apart == 0) {
      load([&](int at) {
        const Real term = term_at(at);
        return Array<Real, kSide>{term, term, term, term};
      });
    } else {
      load([&](int at) {
        return Array<Real, kSide>{term_at(at), term_at(at + apart), term_at(at + 2 * apart),
                                  term_at(at + 3 * apart)};
      });
    }
  }

  template <class Stored, int kWidth>
  HIPGRAD_DEVICE void write(const JobLayout& layout) const {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (i > 0 && i * layout.row_step >= place.rows) break;
      Stored* const line =
          shared_at<Stored>(place.result + i * layout.row_step * layout.result_pitch);
#pragma unroll
      for (int j = 0; j < kSide; j += kWidth) {
        Array<Real, kWidth> values;
#pragma unroll
        for (int w = 0; w < kWidth; ++w) values[w] = sums[i * kSide + j + w];
        const int column = j * layout.column_step;
        if (j == 0 || column < place.columns)
          Vector<Stored, kWidth>::of(values).store(line + column);
      }
    }
  }

  static HIPGRAD_DEVICE int slot(int job, int jobs, int vector) { return vector * jobs + job; }

 private:
  using Loaded = Vector<T, kSide>;

  // Four rows of a factor by four elements of K, as vectors along the factor's lines.
  template <bool kKMajor>
  class Piece {
   public:
    HIPGRAD_DEVICE Piece(const Factor& factor, int corner, int last) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        at_[i] =
            kKMajor ? std::min(corner + i * factor.part_stride, last) : corner + i * factor.pitch;
    }

    HIPGRAD_DEVICE Real get(int row, int k) const {
      return kKMajor ? vectors_[row][k] : vectors_[k][row];
    }

    // Loads what element `k` needs beyond the elements before it.
    HIPGRAD_DEVICE void load_for(int k) {
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        if (kKMajor ? k == 0 : i == k) vectors_[i] = Loaded::load(shared_at<T>(at_[i]));
      }
    }

    HIPGRAD_DEVICE void load_next(const Factor& factor) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        vectors_[i] = Loaded::load(shared_at<T>(at_[i] -= factor.split_stride));
    }

   private:
    Array<int, kSide> at_;
    Array<Loaded, kSide> vectors_;
  };

  int k_, rest_;  // the K index of the first step, and how many elements there are from it on
  int last_of_a_, last_of_b_;
};

}  // namespace hipgrad::hip::gemm
