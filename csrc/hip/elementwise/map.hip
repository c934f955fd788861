// The result, or both gradients when neither is summed, for aligned vectors.
//
// A thread takes a few vectors of the dense targets, and finds each source's offset from their
// index. The innermost dimension is a whole number of vectors, unless it is the only one. It is
// bound by memory.
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

constexpr int kVectors = 2;  // for each thread

struct MapArgs {
  int64_t count, in_vectors;  // all elements, and those that are in whole vectors
  Number alpha;
  Array<Reader, 3> readers;
  Array<Target, 2> targets;
  Indexer<3> offsets;
};

// Maps kCount vectors, which are a block's width apart from element `first` on and end before
// `end`.
template <class Op, class T, bool kBackward, int kWidth, int kCount>
HIPGRAD_DEVICE void map_vectors(const MapArgs& args, int64_t first, int64_t end) {
  using Real = RealOf<T>;
  if (first >= end) return;
  const auto index = [&](int k) { return first + k * kThreads * kWidth; };
  const auto exists = [&](int k) { return k == 0 || index(k) < end; };

  Array<int64_t, 3> offsets[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if constexpr (kWidth > 1) offsets[k] = args.offsets(exists(k) ? index(k) : first);
  }
  const auto read = [&](int source) {
    const Reader& reader = args.readers[source];
    Held<T, kWidth, kCount> held(reader);
    const auto offset = [&](int k) {
      return kWidth > 1 ? offsets[k][source] : first * reader.stride;
    };
    if (reads<Op, kBackward>(source)) held.load(reader, offset);
    return held;
  };
  const auto a = read(kLeft), b = read(kRight), grad = read(kGrad);

  const auto alpha = args.alpha.as<Real>();
#pragma unroll
  for (int side = 0; side < (kBackward ? 2 : 1); ++side) {
    if (args.targets[side].data == nullptr) continue;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Array<Real, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        values[e] = evaluate<Op, kBackward>(side, grad(k, e), a(k, e), b(k, e), alpha);
      if (exists(k)) write<T>(args.targets[side], index(k), values);
    }
  }
}

template <class Op, class T, bool kBackward>
HIPGRAD_KERNEL(kThreads, 4)
elementwise_map_kernel(Slice<kThreads> slice, MapArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t first = (int64_t{block.index} * kThreads * kVectors + threadIdx.x) * kWidth;
  map_vectors<Op, T, kBackward, kWidth, kVectors>(args, first, args.in_vectors);
  if (block.index == 0)
    map_vectors<Op, T, kBackward, 1, 1>(args, args.in_vectors + threadIdx.x, args.count);
}

}  // namespace

void launch_map(const Problem& problem, const Plan& /*plan*/, const Sinks& /*sinks*/,
                const Queue& queue) {
  const int64_t count = count_of(problem.dims);
  const MapArgs args{
      count,
      count - count % problem.width(),
      problem.alpha,
      {Reader::of(problem, kLeft), Reader::of(problem, kRight), Reader::of(problem, kGrad)},
      {problem.targets[0], problem.targets[1]},
      Indexer<3>(strides_of<3>(problem.dims, {kLeft, kRight, kGrad}), queue.limits)};
  const Grid grid{ceil_div(count, kThreads * kVectors * problem.width()), kThreads};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    with_flag(problem.backward, [&](auto backward) {
      launch<elementwise_map_kernel<Op, T, backward>>(queue, grid, args);
    });
  });
}

}  // namespace hipgrad::hip::elementwise
