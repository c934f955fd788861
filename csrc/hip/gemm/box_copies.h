// Copies a box's inputs to shared memory, and its outputs from there. All threads of the block call
// load() and store(). Offsets count bytes.
#pragma once

#include "hip/gemm/box_place.h"

namespace hipgrad::hip::gemm {

// The device's side of a CopyGrid.
class CopyWalk {
 public:
  // The units that a thread copies from one start. They are at `global` and `staged`, and then at
  // each stride from there while `staged` is below `end`. From `tail` on, a unit is not wholly
  // within its line.
  struct Run {
    uint32_t global;
    int staged, end, tail;
  };

  CopyWalk() = default;
  // `entry_jump` is what is added to `line_stride` from one batch entry to the next.
  CopyWalk(const CopyGrid& grid, int at, int pitch, int lines_per_entry, int64_t line_stride,
           int64_t entry_jump, int64_t unit_stride)
      : starts_(grid.starts()),
        first_thread_(grid.first_thread),
        by_across_(grid.across),
        by_lines_(lines_per_entry),
        at_(at),
        pitch_(pitch),
        line_stride_(line_stride),
        entry_jump_(entry_jump),
        unit_stride_(unit_stride),
        global_stride_(grid.goes_along
                           ? grid.across * unit_stride
                           : grid.down * line_stride + grid.down / lines_per_entry * entry_jump),
        staged_stride_(grid.goes_along ? grid.across * grid.unit : grid.down * pitch),
        goes_along_(grid.goes_along) {}

  HIPGRAD_DEVICE int first_start() const {
    return rotated(opaque(threadIdx.x), first_thread_, blockDim.x);
  }
  HIPGRAD_DEVICE bool has(int start) const { return start < starts_; }
  HIPGRAD_DEVICE uint32_t line_stride() const { return line_stride_; }
  HIPGRAD_DEVICE uint32_t global_stride() const { return global_stride_; }
  HIPGRAD_DEVICE int staged_stride() const { return staged_stride_; }
  HIPGRAD_DEVICE int staged_line(int line) const { return at_ + line * pitch_; }

  // Calls `f` with each of this thread's runs. `range_of(line)` gives the first byte of a line's
  // units, and the byte from which on no unit starts.
  template <int kUnit, class RangeOf, class F>
  HIPGRAD_DEVICE void for_each_run(int start, const BoxPart& part, RangeOf range_of, F f) const {
#pragma unroll 1
    do {
      int line = start;
      const int unit = take_digit(line, by_across_);
      const Array<int, 2> range = range_of(line);
      const int first = staged_line(line), along = range[0] + unit * kUnit;
      if (line >= part.lines || along >= range[1]) continue;
      const int whole = part.bytes - (kUnit - 1);
      f(Run{line * line_stride_ + by_lines_(line) * entry_jump_ + range[0] + unit * unit_stride_,
            first + along, goes_along_ ? first + range[1] : staged_line(part.lines),
            goes_along_     ? first + whole
            : along < whole ? INT32_MAX
                            : 0});
    } while (has(start += blockDim.x));
  }

 private:
  int starts_ = 0, first_thread_ = 0;
  SmallDivider by_across_{1}, by_lines_{1};
  int at_ = 0, pitch_ = 0;
  uint32_t line_stride_ = 0, entry_jump_ = 0, unit_stride_ = 0, global_stride_ = 0;
  int staged_stride_ = 0, goes_along_ = 0;
};

// Whatever its layout in global memory, an input gets aligned lines in shared memory. So a fragment
// or a thread's operands are always read as vectors.
template <class T>
class InputCopy {
 public:
  InputCopy() = default;
  InputCopy(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout, int index,
            const CopyGrid& grid)
      : matrix_(index) {
    const BoxInput& input = work.inputs[index];
    const int lines = shape.extent[input.lines];
    const int64_t line_stride = input.line_stride() * sizeof(T);
    data_ = static_cast<const char*>(input.matrix.data);
    step_ = input.stride[input.along] * sizeof(T);
    walk_ = CopyWalk(
        grid, layout.inputs[index].at, layout.inputs[index].pitch, lines, line_stride,
        input.is_merged(shape) ? 0 : input.stride[kEntry] * sizeof(T) - lines * line_stride,
        grid.unit * input.stride[input.along]);
    copy_ = static_cast<int>(input.copy);
    moves_ = input.has(shape.walk);
    reach_ = input.reach(shape) * sizeof(T);
    // A realigning load reads less than two vectors from its address on.
    const auto data = reinterpret_cast<intptr_t>(data_);
    first_safe_ =
        round_up(reinterpret_cast<intptr_t>(input.matrix.readable_begin), kVectorBytes) - data;
    first_unsafe_ = reinterpret_cast<intptr_t>(input.matrix.readable_end) - 2 * kVectorBytes - data;
    prefetches_ = moves_ != 0 && input.reach(shape) + 1 == shape.extent[input.entries] * lines *
                                                               shape.extent[input.along];
  }

  HIPGRAD_DEVICE int matrix() const { return matrix_; }
  // An input that lacks the axis of the block's walk is loaded only in the first step.
  HIPGRAD_DEVICE bool moves() const { return moves_; }

  // One thread calls this for the next step's part, whose loads then find it in the L2 cache.
  HIPGRAD_DEVICE void prefetch(const BoxPart& part) const {
    if (prefetches_ != 0) prefetch_range(data_ + part.offset, part.lines * part.bytes);
  }

  // Call await_copies() before the barrier that follows. Without `pads`, the lines are as long as
  // in the step before, whose zeros are still in place.
  HIPGRAD_DEVICE void load(const BoxPart& described, bool pads) const {
    const int start = walk_.first_start();
    if (!walk_.has(start)) return;
    const BoxPart part = described;
    if constexpr (kCopiesAsync) {
      if (is(Copy::kVectors)) return load_async<kVectorBytes>(start, part, false);
      if (is(Copy::kHalfVectors)) return load_async<kVectorBytes / 2>(start, part, pads);
      if constexpr (sizeof(T) < 8) {
        if (is(Copy::kWords)) return load_async<4>(start, part, pads);
      }
    }
    // Vectors from this offset on are read as elements, so that no load leaves the storage.
    uint32_t unsafe = 0;
    if (kCopiesAsync && sizeof(T) > 2) return;
    if (is(Copy::kRealigned) && part.offset >= first_safe_ && part.offset < first_unsafe_) {
      unsafe = static_cast<uint32_t>(std::min<int64_t>(first_unsafe_ - part.offset, INT32_MAX));
      load_realigned(start, part, unsafe);
    }
    if (unsafe <= reach_) load_elements(start, part, unsafe);
  }

 private:
  using Run = CopyWalk::Run;

  HIPGRAD_DEVICE bool is(Copy copy) const { return copy_ == static_cast<int>(copy); }

  // Lines are filled with zeros up to a whole vector.
  template <int kUnit, class F>
  HIPGRAD_DEVICE void for_each_run(int start, const BoxPart& part, F f) const {
    const int padded = (part.bytes + kVectorBytes - 1) & -kVectorBytes;
    walk_.for_each_run<kUnit>(
        start, part, [&](int /*line*/) { return Array<int, 2>{0, padded}; }, f);
  }

  template <int kUnit>
  HIPGRAD_DEVICE void load_async(int start, const BoxPart& part, bool pads) const {
    for_each_run<kUnit>(start, part, [&](Run run) {
      const char* source = data_ + part.offset + run.global;
      const int whole = std::min(run.end, run.tail);
#pragma unroll 1
      for (; run.staged + 3 * walk_.staged_stride() < whole;) {
#pragma unroll
        for (int b = 0; b < 4;
             ++b, run.staged += walk_.staged_stride(), source += walk_.global_stride())
          copy_async<kUnit>(shared_at<char>(run.staged), source);
      }
#pragma unroll 1
      for (; run.staged < whole;
           run.staged += walk_.staged_stride(), source += walk_.global_stride())
        copy_async<kUnit>(shared_at<char>(run.staged), source);
      if constexpr (kUnit < kVectorBytes) {
#pragma unroll 1
        for (; pads && run.staged < run.end; run.staged += walk_.staged_stride())
          *shared_at<Vector<uint32_t, kUnit / 4>>(run.staged) = {};
      }
    });
  }

  HIPGRAD_DEVICE void load_realigned(int start, const BoxPart& part, uint32_t unsafe) const {
    constexpr int kBatch = 4;  // vectors whose loads a thread has in flight
    Array<uint32_t, 4> tail;   // the mask of a line's last vector
#pragma unroll
    for (int w = 0; w < 4; ++w) tail[w] = low_bytes_mask(part.bytes % kVectorBytes - 4 * w);
    for_each_run<kVectorBytes>(start, part, [&](Run run) {
      if (run.global >= unsafe) return;
      // A run's stride is a whole number of vectors, so all its loads have the same misalignment.
      const char* const first = data_ + part.offset + run.global;
      const uint32_t room = unsafe - run.global;
      uint32_t offset = 0;
#pragma unroll 1
      do {
        Array<RepeatedUnalignedLoad, kBatch> loads;
        Array<bool, kBatch> wanted;
#pragma unroll
        for (int b = 0; b < kBatch; ++b, offset += walk_.global_stride()) {
          // A load that is not wanted reads the first vector again, so no branch separates the
          // loads.
          wanted[b] = (run.staged + b * walk_.staged_stride() < run.end) & (offset < room);
          loads[b].start(first, wanted[b] ? offset : 0);
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b, run.staged += walk_.staged_stride()) {
          await_load(loads[b]);
          auto words = bit_cast<Array<uint32_t, 4>>(loads[b].bytes(first));
          if (run.staged >= run.tail) {
#pragma unroll
            for (int w = 0; w < 4; ++w) words[w] &= tail[w];
          }
          if (wanted[b])
            *shared_at<Vector<uint32_t, 4>>(run.staged) = bit_cast<Vector<uint32_t, 4>>(words);
        }
      } while (run.staged < run.end);
    });
  }

  HIPGRAD_DEVICE void load_elements(int start, const BoxPart& part, uint32_t from) const {
    constexpr int kWidth = kVectorWidth<T>;
    for_each_run<kVectorBytes>(start, part, [&](Run run) {
#pragma unroll 1
      for (; run.staged < run.end;
           run.staged += walk_.staged_stride(), run.global += walk_.global_stride()) {
        if (run.global < from) continue;
        const int present = run.staged < run.tail ? kWidth : part.bytes / sizeof(T) % kWidth;
        const char* source = data_ + part.offset + run.global;
        Array<T, kWidth> elements{};
#pragma unroll
        for (int e = 0; e < kWidth; ++e, source += step_) {
          if (e < present) elements[e] = *reinterpret_cast<const T*>(source);
        }
        bit_cast<Vector<T, kWidth>>(elements).store(shared_at<T>(run.staged));
      }
    });
  }

  CopyWalk walk_;
  const char* data_ = nullptr;
  uint32_t step_ = 0;   // from one element of a line to the next
  uint32_t reach_ = 0;  // the offset of a box's last element
  int copy_ = 0;        // a Copy, in a whole word so that an instruction can take it as its operand
  int matrix_ = 0, moves_ = 0, prefetches_ = 0;
  int64_t first_safe_ = 0, first_unsafe_ = 0;  // offsets at which a realigning load may start
};

// An output's buffer, and its place in the result or among the partial results.
template <class T>
class OutputCopy {
 public:
  OutputCopy() = default;
  OutputCopy(const BoxWork& work, const BoxLayout& layout, int index, const CopyGrid& grid,
             void* partials) {
    const BoxLayout::Output& buffer = layout.outputs[index];
    const int64_t line_stride = work.size[work.outputs[index].columns] * buffer.element_bytes;
    data_ = static_cast<char*>(buffer.partials > 1 ? partials : work.outputs[index].data);
    walk_ = CopyWalk(grid, buffer.at, buffer.pitch, 1, line_stride, 0, kVectorBytes);
    aligned_ = line_stride % kVectorBytes == 0;
  }

  HIPGRAD_DEVICE void store(const BoxPart& described) const {
    const int start = walk_.first_start();
    if (aligned_ && !walk_.has(start)) return;
    const BoxPart part = described;
    char* const first = data_ + part.offset;
    const int shift = part.skew();
    // The bytes before a line's first aligned vector.
    const auto head_of = [&](uint32_t line) -> int {
      return -(shift + line * walk_.line_stride()) % kVectorBytes;
    };
    const auto range_of = [&](int line) {
      return Array<int, 2>{head_of(line), part.bytes - (kVectorBytes - 1)};
    };
    using Unit = Vector<uint32_t, 4>;
    if (walk_.has(start)) {
      walk_.for_each_run<kVectorBytes>(start, part, range_of, [&](CopyWalk::Run run) {
        char* target = first + run.global;
#pragma unroll 1
        for (; run.staged + 3 * walk_.staged_stride() < run.end;) {
          Array<Unit, 4> units;
#pragma unroll
          for (int b = 0; b < 4; ++b, run.staged += walk_.staged_stride())
            units[b] = *shared_at<Unit>(run.staged + shift);
#pragma unroll
          for (int b = 0; b < 4; ++b, target += walk_.global_stride())
            *reinterpret_cast<Unit*>(target) = units[b];
        }
#pragma unroll 1
        for (; run.staged < run.end;
             run.staged += walk_.staged_stride(), target += walk_.global_stride())
          *reinterpret_cast<Unit*>(target) = *shared_at<Unit>(run.staged + shift);
      });
    }
    if (aligned_) return;

    // A line has fewer than this many elements before and after its aligned vectors. A thread keeps
    // its place among those, and strides over lines that have the same misalignment.
    constexpr int kEnds = 2 * kVectorWidth<T>;
    const int down = blockDim.x / kEnds, number = threadIdx.x % kEnds * sizeof(T);
    int line = opaque(threadIdx.x / kEnds);
    if (line >= part.lines) return;
    const int head = head_of(line);
    const int along = number + (number < head ? 0 : std::max(part.bytes - head, 0) & -kVectorBytes);
    if (along >= part.bytes) return;
#pragma unroll 2
    for (; line < part.lines; line += down) {
      *reinterpret_cast<T*>(first + (line * walk_.line_stride() + along)) =
          *shared_at<T>(walk_.staged_line(line) + shift + along);
    }
  }

 private:
  CopyWalk walk_;
  char* data_ = nullptr;
  int aligned_ = 0;
};

}  // namespace hipgrad::hip::gemm
