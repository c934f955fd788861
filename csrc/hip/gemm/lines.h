// Moves windows of 16-bit matrices between global memory and a LineLayout. All threads of the block
// call these.
//
// A thread keeps its place along the lines and hops over a multiple of eight of them. Those are all
// aligned alike, so its loop only adds.
#pragma once

#include "hip/common/indexer.h"
#include "hip/common/pack.h"
#include "hip/gemm/run_layout.h"

namespace hipgrad::hip::gemm {

struct Lines {
  int pitch, chunks, skew_mask, joined;
  int hop, places;  // lines and chunks that the block covers at once
  SmallDivider by_chunks;
  int wide;              // whether it moves in whole accesses
  int64_t stride, step;  // in global memory: from line to line, and along one
  int64_t global_hop;
  int staged_hop;
  uintptr_t readable_end;  // of the whole accesses of the storage

  Lines(const LineLayout& layout, const Matrix& matrix, bool by_rows, int threads)
      : pitch(layout.pitch),
        chunks(layout.chunks),
        skew_mask(layout.skewed ? kLineChunk - 1 : 0),
        joined(layout.joined),
        hop(layout.skewed ? std::max(threads / chunks & -kLineChunk, kLineChunk)
                          : std::max(threads / chunks, 1)),
        places(hop * chunks),
        by_chunks(chunks),
        wide(has_lines(matrix, by_rows)),
        stride(by_rows ? matrix.row_stride : matrix.column_stride),
        step(by_rows ? matrix.column_stride : matrix.row_stride),
        global_hop(hop * stride),
        staged_hop(hop * pitch),
        readable_end(reinterpret_cast<uintptr_t>(matrix.readable_end) / kAccessBytes *
                     kAccessBytes) {}

  // Where the first element of a window lies in shared memory, from the low bits of its address.
  HIPGRAD_DEVICE int skew(uint32_t address) const { return address & skew_mask; }

  // Starts the copy of `present` lines of `length` elements. Unless they are skewed, zeros follow
  // to the end of each line, and in the rest of `count` lines.
  template <class T>
  HIPGRAD_DEVICE void load(T* staged, const T* first, int count, int present, int length) const {
    // A storage may end within an access, and its last window then moves element by element.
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
        for (; line < end; line += hop, source += global_hop, target += staged_hop)
          copy_async(target, source, elements * sizeof(T));
      }
#pragma unroll 1
      for (; line < end; line += hop, target += staged_hop)
        gather(first + (line * stride + along * step), elements).store(target);
#pragma unroll 1
      for (; line < count && skew_mask == 0; line += hop, target += staged_hop)
        Pack<T, kLineChunk>{}.store(target);
    };
    // After the usual places come the further chunks of skewed lines, a thread each.
#pragma unroll 1
    for (int place = thread_in_loop(); place < places + (skew_mask != 0 ? present : 0);
         place += blockDim.x) {
      const bool further = place >= places;
      const int line = further ? place - places : by_chunks(place);
      copy_chunks(line, further ? chunks : place - line * chunks, further ? line + 1 : present);
    }
  }

  template <class T>
  HIPGRAD_DEVICE void store(T* first, const T* staged, int count, int length) const {
    staged += skew(address_in(first));
    if (joined) return store_joined(first, staged, count * length);
#pragma unroll 1
    for (int place = thread_in_loop(); place < places; place += blockDim.x) {
      int line = by_chunks(place);
      T* target = first + line * stride;
      const int along = head_of(target) + (place - line * chunks) * kLineChunk;
      if (along + kLineChunk > length) continue;
      const T* source = staged + line * pitch + along;
#pragma unroll 1
      for (target += along; line < count; line += hop, target += global_hop, source += staged_hop)
        Pack<T, kLineChunk>::load(source).store(target);
    }
    if (skew_mask == 0) return;
#pragma unroll 1
    for (uint32_t place = thread_in_loop(); place < hop * kEnds; place += blockDim.x) {
      int line = place / kEnds;
      T* target = first + line * stride;
      const int along = end_of(target, length, place % kEnds);
      if (along >= length) continue;
      const T* source = staged + line * pitch + along;
#pragma unroll 1
      for (target += along; line < count; line += hop, target += global_hop, source += staged_hop)
        *target = *source;
    }
  }

 private:
  static constexpr uint32_t kEnds = 2 * kLineChunk;  // more than a line has outside whole accesses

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
      if (at >= 0) Pack<T, kLineChunk>::load(staged + at).store(first + at);
    });
    if (threadIdx.x >= kEnds) return;
    if (const int at = end_of(first, end, thread_in_loop()); at < end) first[at] = staged[at];
  }

  template <class T>
  HIPGRAD_DEVICE Pack<T, kLineChunk> gather(const T* source, int elements) const {
    Array<T, kLineChunk> values{};
#pragma unroll
    for (int e = 0; e < kLineChunk; ++e, source += step) {
      if (e < elements) values[e] = *source;
    }
    return bit_cast<Pack<T, kLineChunk>>(values);
  }

  // The elements before a line's first whole access.
  template <class T>
  static HIPGRAD_DEVICE int head_of(const T* line) {
    return -address_in(line) % kLineChunk;
  }

  // The place of one of the elements before or after a line's whole accesses, or one past its end.
  template <class T>
  static HIPGRAD_DEVICE int end_of(const T* line, int length, int number) {
    const int head = head_of(line);
    return number < head ? number : number + (std::max(length - head, 0) & -kLineChunk);
  }
};

}  // namespace hipgrad::hip::gemm
