// Moves windows of 16-bit matrices between global memory and a LineLayout. All threads of the block
// call these.
//
// A thread keeps its position along the lines, and steps over a multiple of eight lines. Those all
// have the same alignment, so its loop only adds.
#pragma once

#include "hip/common/element.h"
#include "hip/common/indexer.h"
#include "hip/gemm/persistent_layout.h"

namespace hipgrad::hip::gemm {

struct Lines {
  int pitch, chunks, skew_mask, joined;
  int line_step, indices;  // how many lines, and how many chunks, the block covers at once
  SmallDivider by_chunks;
  int wide;  // whether the lines can be copied in vectors
  // The strides in global memory, from line to line and along a line.
  int64_t stride, step;
  int64_t global_stride;
  int staged_stride;
  uintptr_t readable_end;  // the end of the last aligned vector in the storage

  Lines(const LineLayout& layout, const Matrix& matrix, bool by_rows, int threads)
      : pitch(layout.pitch),
        chunks(layout.chunks),
        skew_mask(layout.skewed ? kLineChunk - 1 : 0),
        joined(layout.joined),
        line_step(layout.skewed ? std::max(threads / chunks & -kLineChunk, kLineChunk)
                                : std::max(threads / chunks, 1)),
        indices(line_step * chunks),
        by_chunks(chunks),
        wide(has_lines(matrix, by_rows)),
        stride(by_rows ? matrix.row_stride : matrix.column_stride),
        step(by_rows ? matrix.column_stride : matrix.row_stride),
        global_stride(line_step * stride),
        staged_stride(line_step * pitch),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end) / kVectorBytes *
                     kVectorBytes) {}

  // Where the first element of a window lies in shared memory, from the low bits of its address.
  HIPGRAD_DEVICE int skew(uint32_t address) const { return address & skew_mask; }

  // Starts the copy of `present` lines of `length` elements. Unless they are skewed, zeros follow
  // to the end of each line, and in the rest of `count` lines.
  template <class T>
  HIPGRAD_DEVICE void load(T* staged, const T* first, int count, int present, int length) const {
    // A storage may end within a vector, and its last window then moves element by element.
    const bool whole = wide && reinterpret_cast<uintptr_t>(
                                   first + ((present - 1) * stride + length)) <= readable_end;
    if (joined) {
      const int end = present * length;
      staged += skew(address_in(first));
      return for_each_joined(first, end, [&](int at) {
        whole || at + kLineChunk <= end ? copy_async(staged + at, first + at)
                                        : gather(first + at, end - at).store(staged + at);
      });
    }
    const auto copy_chunks = [&](int line, int chunk, int end) {
      const int begin = skew(address_in(first)) + line * pitch;
      const int along = chunk * kLineChunk - (begin & (kLineChunk - 1));
      const int elements = count_below(along, length, kLineChunk);
      T* target = staged + begin + along;
      if (whole) {
        const T* source = first + (line * stride + along);
#pragma unroll 1
        for (; line < end; line += line_step, source += global_stride, target += staged_stride)
          copy_async(target, source, elements * sizeof(T));
      }
#pragma unroll 1
      for (; line < end; line += line_step, target += staged_stride)
        gather(first + (line * stride + along * step), elements).store(target);
#pragma unroll 1
      for (; line < count && skew_mask == 0; line += line_step, target += staged_stride)
        Vector<T, kLineChunk>{}.store(target);
    };
    // A skewed line has one more chunk. After the usual chunks, a thread takes each of those.
#pragma unroll 1
    for (int index = thread_in_loop(); index < indices + (skew_mask != 0 ? present : 0);
         index += blockDim.x) {
      const bool further = index >= indices;
      const int line = further ? index - indices : by_chunks(index);
      copy_chunks(line, further ? chunks : index - line * chunks, further ? line + 1 : present);
    }
  }

  template <class T>
  HIPGRAD_DEVICE void store(T* first, const T* staged, int count, int length) const {
    staged += skew(address_in(first));
    if (joined) return store_joined(first, staged, count * length);
#pragma unroll 1
    for (int index = thread_in_loop(); index < indices; index += blockDim.x) {
      int line = by_chunks(index);
      T* target = first + line * stride;
      const int along = head_of(target) + (index - line * chunks) * kLineChunk;
      if (along + kLineChunk > length) continue;
      const T* source = staged + line * pitch + along;
#pragma unroll 1
      for (target += along; line < count;
           line += line_step, target += global_stride, source += staged_stride)
        Vector<T, kLineChunk>::load(source).store(target);
    }
    if (skew_mask == 0) return;
#pragma unroll 1
    for (uint32_t index = thread_in_loop(); index < line_step * kEnds; index += blockDim.x) {
      int line = index / kEnds;
      T* target = first + line * stride;
      const int along = end_of(target, length, index % kEnds);
      if (along >= length) continue;
      const T* source = staged + line * pitch + along;
#pragma unroll 1
      for (target += along; line < count;
           line += line_step, target += global_stride, source += staged_stride)
        *target = *source;
    }
  }

 private:
  // A line has fewer than this many elements outside its aligned vectors.
  static constexpr uint32_t kEnds = 2 * kLineChunk;

  // Calls f(at) for this thread's aligned chunks that overlap [0, end). Waves take whole cache
  // lines, which enter shared memory in a fraction of the passes.
  template <class T, class F>
  static HIPGRAD_DEVICE void for_each_joined(const T* first, int end, F f) {
    constexpr int kCacheLine = 128 / sizeof(T);
    int at = thread_in_loop() * kLineChunk - address_in(first) % kCacheLine;
#pragma unroll 1
    for (; at < end; at += blockDim.x * kLineChunk) {
      if (at > -kLineChunk) f(at);
    }
  }

  template <class T>
  static HIPGRAD_DEVICE void store_joined(T* first, const T* staged, int end) {
    for_each_joined(first, end - (kLineChunk - 1), [&](int at) {
      if (at >= 0) Vector<T, kLineChunk>::load(staged + at).store(first + at);
    });
    if (threadIdx.x >= kEnds) return;
    if (const int at = end_of(first, end, thread_in_loop()); at < end) first[at] = staged[at];
  }

  template <class T>
  HIPGRAD_DEVICE Vector<T, kLineChunk> gather(const T* source, int elements) const {
    Array<T, kLineChunk> values{};
#pragma unroll
    for (int e = 0; e < kLineChunk; ++e, source += step) {
      if (e < elements) values[e] = *source;
    }
    return bit_cast<Vector<T, kLineChunk>>(values);
  }

  // The elements before a line's first whole vector.
  template <class T>
  static HIPGRAD_DEVICE int head_of(const T* line) {
    return -address_in(line) % kLineChunk;
  }

  // The index of one of the elements before or after a line's aligned vectors. If there are not
  // that many, it is past the line's end.
  template <class T>
  static HIPGRAD_DEVICE int end_of(const T* line, int length, int number) {
    const int head = head_of(line);
    return number < head ? number : number + (std::max(length - head, 0) & -kLineChunk);
  }
};

}  // namespace hipgrad::hip::gemm
