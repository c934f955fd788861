// Copies a rectangular view of a matrix from global memory to a tile in shared memory, as one stage
// of a software pipeline:
//
//   loader.issue(tile, view);    // starts all of the stage's loads
//   ...                          // computes on the stage before
//   loader.commit();             // needs a barrier before it, if that stage is in the same tile
//   await_copies();
//   block_sync();
//
// With kCopiesAsync, issue() starts the whole copy, so no thread may still be reading the tile.
// Otherwise the vectors wait in registers, and commit() masks, converts and transposes them on
// their way into the tile. The part of the tile that the view does not cover is filled with zeros.
#pragma once

#include "hip/common/integer.h"
#include "hip/platform/shared_tile.h"

namespace hipgrad::hip {

// The widest loads that can read a view's lines. For vector loads, the whole last vector of each
// line must be readable, even if the line ends within it.
enum class Way : uint8_t { kAlignedVectors, kUnalignedVectors, kElements };

// A view of the part of a matrix that goes into one tile: `lines` lines (rows or columns) of
// `length` elements. Both counts are at least 1.
template <class T>
struct TileView {
  const T* first;
  int64_t line_stride;
  int lines, length;
  bool transposed = false;  // whether the view's lines are perpendicular to the tile's lines
  Way way = Way::kAlignedVectors;
  int64_t step = 1;  // the stride along a line, for Way::kElements
};

// An out-of-bounds load reads this vector instead, so that no branch separates the loads.
[[maybe_unused]] static __device__ Vector<float, 4> zero_vector;

// kThreads threads together copy elements of type T into a Target, which has the members of a
// SharedTile. Only 16-bit elements may be converted to another type, and their lines must consist
// of whole aligned vectors. With kCopiesAsync, only Way::kElements can transpose.
template <class Target, int kThreads, class T = typename Target::Element>
class TileLoader {
 public:
  // `thread` is this thread's index among the kThreads.
  HIPGRAD_DEVICE explicit TileLoader(uint32_t thread = threadIdx.x) : thread_(thread) {}

  // If `wanted` is false, the view may be invalid, and neither issue() nor commit() copies
  // anything.
  HIPGRAD_DEVICE void issue(const Target& tile, const TileView<T>& view, bool wanted = true) {
    tile_ = tile;
    view_ = view;
    wanted_ = wanted;
    if (!wanted) return;
    if (view.way == Way::kElements) {
      if (kCopiesAsync) copy_elements();
    } else if constexpr (!kCopiesAsync) {
      load_vectors();
    } else if (kConverts || (sizeof(T) == 2 && view.way == Way::kUnalignedVectors)) {
#pragma unroll
      for (int first = 0; first < kRounds; first += kHeld) {
        load_vectors(first);
        store_vectors(first);
      }
    } else if (view.way == Way::kAlignedVectors) {
      copy_vectors_async();
    } else if constexpr (sizeof(T) > 2) {
      copy_lines_async();
    }
  }

  HIPGRAD_DEVICE void commit() {
    if constexpr (!kCopiesAsync && !kConverts) {
#pragma unroll
      for (UnalignedLoad& load : loaded_) await_load(load);
    }
    if (kCopiesAsync || !wanted_) return;
    view_.way == Way::kElements ? copy_elements() : store_vectors();
  }

 private:
  using Element = typename Target::Element;
  static constexpr bool kConverts = !std::is_same_v<T, Element>;
  static constexpr int kWidth = kVectorWidth<Element>;
  static constexpr int kLines = Target::kLines, kLength = Target::kLength;
  // A thread copies the vector at the same position in each of kRounds lines, which are kDown
  // apart.
  static constexpr int kAcross = kLength / kWidth, kDown = kThreads / kAcross;
  static constexpr int kRounds = ceil_div(kLines, kDown);
  static constexpr bool kHasIdleThreads = kDown > kLines;
  // How many vectors a thread holds at once. On NVIDIA, a misaligned one takes nine registers.
  static constexpr int kHeld = kCopiesAsync && !kConverts ? std::min(kRounds, 4) : kRounds;
  static_assert(kRounds % kHeld == 0);
  static_assert(kThreads % kAcross == 0 && (kHasIdleThreads || kLines % kDown == 0));
  // To transpose, a thread reads kRounds consecutive lines instead, which gives it kRounds adjacent
  // elements for each of kWidth lines of the tile. Adjacent threads then read 64 contiguous bytes,
  // and write without bank conflicts.
  static constexpr bool kTransposes =
      !kCopiesAsync && !kConverts && !kHasIdleThreads && kRounds * sizeof(T) >= 4;
  static constexpr int kStrip = 4, kGroups = kLength / kRounds;

  using Loaded = Vector<T, kWidth>;

  // Where a thread's vectors are in the view, and how many elements of each vector are in bounds.
  struct Share {
    int line, line_step, along, present;
  };

  HIPGRAD_DEVICE bool is_transposed() const { return kTransposes && view_.transposed; }

  HIPGRAD_DEVICE Share share() const {
    const uint32_t strip = thread_ / (kStrip * kGroups);
    const int line = is_transposed() ? thread_ / kStrip % kGroups * kRounds : thread_ / kAcross;
    const int along =
        (is_transposed() ? strip * kStrip + thread_ % kStrip : thread_ % kAcross) * kWidth;
    return {line, is_transposed() ? 1 : kDown, along, count_below(along, view_.length, kWidth)};
  }

  HIPGRAD_DEVICE void copy_vectors_async() const {
    const Share mine = share();
    const int line = mine.line, along = mine.along, present = mine.present;
    if (kHasIdleThreads && line >= kLines) return;
    const T* source = view_.first + (line * view_.line_stride + along);
    const auto copy_all = [&](auto bytes_of) {
#pragma unroll
      for (int down = 0; down < kLines; down += kDown, source += kDown * view_.line_stride)
        copy_async(tile_.below(line, along, down), source, bytes_of(down));
    };
    // A copy whose size is a constant takes a third of the instructions.
    if (view_.lines == kLines && view_.length == kLength) {
      copy_all([](int /*down*/) { return kVectorBytes; });
    } else {
      copy_all(
          [&](int down) -> int { return line + down < view_.lines ? present * sizeof(T) : 0; });
    }
  }

  // Copies contiguous lines element by element, with fewer instructions than copy_elements().
  HIPGRAD_DEVICE void copy_lines_async() const {
    if constexpr (kLength > kThreads || kLines * kLength < kThreads) {
      copy_elements();
    } else {
      constexpr int kApart = kThreads / kLength;
      const int line = thread_ / kLength, along = thread_ % kLength;
      const int lines = along < view_.length ? view_.lines - line : 0;
      const T* source = view_.first + (line * view_.line_stride + along);
#pragma unroll
      for (int down = 0; down < kLines; down += kApart, source += kApart * view_.line_stride)
        copy_async_if<sizeof(T)>(tile_.below(line, along, down), source, down < lines);
    }
  }

  HIPGRAD_DEVICE void load_vectors(int first_round = 0) {
    const auto [line, line_step, along, present] = share();
    const int lines = present > 0 ? view_.lines - line : 0;
    const T* next = view_.first + ((line + first_round * line_step) * view_.line_stride + along);
#pragma unroll
    for (int round = 0; round < kHeld; ++round, next += line_step * view_.line_stride) {
      const T* source = (first_round + round) * line_step < lines
                            ? next
                            : reinterpret_cast<const T*>(&zero_vector);
      if constexpr (kConverts) {
        loaded_[round] = Loaded::load(source);
      } else {
        loaded_[round].start(source, present * sizeof(T));
      }
    }
  }

  HIPGRAD_DEVICE void store_vectors(int first_round = 0) const {
    const auto [line, line_step, along, present] = share();
    if (kHasIdleThreads && line >= kLines) return;
    Array<Loaded, kHeld> vectors;
#pragma unroll
    for (int round = 0; round < kHeld; ++round) {
      if constexpr (kConverts) {
        vectors[round] = loaded_[round];
      } else {
        auto words = bit_cast<Array<uint32_t, 4>>(loaded_[round].bytes());
#pragma unroll
        for (int w = 0; w < 4; ++w) words[w] &= low_bytes_mask(present * int{sizeof(T)} - 4 * w);
        vectors[round] = bit_cast<Loaded>(words);
      }
    }
    if constexpr (kTransposes) {
      if (view_.transposed) return store_transposed(vectors, along, line);
    }
#pragma unroll
    for (int round = 0; round < kHeld; ++round)
      converted<Element>(vectors[round])
          .store(tile_.below(line, along, (first_round + round) * kDown));
  }

  // Element e of every vector goes to line `line + e` of the tile.
  HIPGRAD_DEVICE void store_transposed(const Array<Loaded, kRounds>& vectors, int line,
                                       int along) const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      Vector<T, kRounds> column;
#pragma unroll
      for (int w = 0; w < column.kWords; ++w) {
        if constexpr (sizeof(T) == 2) {
          column.word[w] = select_bytes(vectors[2 * w].word[e / 2], vectors[2 * w + 1].word[e / 2],
                                        e % 2 == 0 ? 0x5410 : 0x7632);
        } else {
          column.word[w] = vectors[w].word[e];
        }
      }
      column.store(tile_.at(line + e, along));
    }
  }

  // Adjacent threads copy adjacent elements of a line of the view, and then loop over the lines.
  HIPGRAD_DEVICE void copy_elements() const {
    constexpr int kBatch = kLines * kLength / kThreads < 8 ? 1 : 8;  // loads in flight
    constexpr int kOfLines = std::min(kLines, kThreads), kOfLength = std::min(kLength, kThreads);
    const bool transposed = view_.transposed;
    const int first_line = transposed ? thread_ / kOfLines : thread_ / kOfLength;
    const int line_step = transposed ? kThreads / kOfLines : kThreads / kOfLength;
    const int end = transposed ? Target::filled(view_.lines) : kLines;
    int along = transposed ? thread_ % kOfLines : thread_ % kOfLength;
#pragma unroll 1
    do {
      const int lines = along < view_.length ? view_.lines : 0;
      const T* source = view_.first + (first_line * view_.line_stride + along * view_.step);
      const auto target = [&](int line) {
        return tile_.at(transposed ? along : line, transposed ? line : along);
      };
#pragma unroll 1
      for (int first = first_line; first < end; first += kBatch * line_step) {
        T loaded[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; ++b, source += line_step * view_.line_stride) {
          const int line = first + b * line_step;
          if constexpr (kCopiesAsync && sizeof(T) >= 4) {
            if (line < end) copy_async_if<sizeof(T)>(target(line), source, line < lines);
          } else if (line < lines) {
            loaded[b] = *source;
          }
        }
#pragma unroll
        for (int b = 0; b < kBatch && !(kCopiesAsync && sizeof(T) >= 4); ++b) {
          const int line = first + b * line_step;
          if (line < end) *target(line) = converted<Element>(Vector<T, 1>{loaded[b]}).word[0];
        }
      }
      along += kThreads;
    } while (std::max(kLines, kLength) > kThreads && along < (transposed ? kLines : kLength));
  }

  uint32_t thread_;
  bool wanted_;
  Target tile_;
  TileView<T> view_;
  std::conditional_t<kConverts, Loaded, UnalignedLoad> loaded_[kHeld];
};

}  // namespace hipgrad::hip
