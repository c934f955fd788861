// A block's copy of contiguous, aligned elements between global and shared memory.
#pragma once

#include "hip/common/element.h"

namespace hipgrad::hip {

// Call await_copies() before the barrier that follows.
template <int kThreads, class T>
HIPGRAD_DEVICE void load_flat(T* staged, const T* global, int count) {
  const int whole = count & -kVectorWidth<T>;
#pragma unroll 2
  for (int at = threadIdx.x * kVectorWidth<T>; at < whole; at += kThreads * kVectorWidth<T>) {
    copy_async(staged + at, global + at);
  }
  if (const int at = whole + threadIdx.x; at < count) staged[at] = global[at];
}

template <int kThreads, class T>
HIPGRAD_DEVICE void store_flat(T* global, const T* staged, int count) {
  const int whole = count & -kVectorWidth<T>;
#pragma unroll 2
  for (int at = threadIdx.x * kVectorWidth<T>; at < whole; at += kThreads * kVectorWidth<T>) {
    Vector<T, kVectorWidth<T>>::load(staged + at).store(global + at);
  }
  if (const int at = whole + threadIdx.x; at < count) global[at] = staged[at];
}

}  // namespace hipgrad::hip
