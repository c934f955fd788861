// The result, or both gradients when neither is summed.
//
// A thread takes a few vectors of the dense targets, and finds each source's place from their
// index. If the innermost dimension is no whole number of vectors ("ragged"), sources that lie
// like the targets keep their vectors, and the others are read element by element. It is
// bound by memory.
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

constexpr int kCount = 2;  // vectors of a thread

struct MapArgs {
  int64_t count;
  Number alpha;
  Array<Reader, 3> readers;
  Array<Target, 2> targets;
  // For the ragged case: the innermost dimension, and the step from its end to the next row.
  int64_t inner;
  bool high_rank;  // whether that step varies
  Divider by_inner;
  Array<int64_t, 3> wrap;
  Indexer<3> offsets;
};

// The offsets of elements `first`, `first + 1`, ..., with the first one repeated past the end.
template <int kWidth>
HIPGRAD_DEVICE Array<int64_t, kWidth> walk(const MapArgs& args, int source, int64_t first) {
  Array<int64_t, kWidth> offsets;
  offsets[0] = args.offsets(first)[source];
  const int present = count_below(first, args.count, kWidth);
  int left = count_below(args.by_inner(first).remainder, args.inner, kWidth);
  if (present < kWidth || (args.high_rank && left < kWidth)) {
#pragma unroll 1
    for (int e = 1; e < kWidth; ++e) {
      const int64_t offset = args.offsets(e < present ? first + e : first)[source];
#pragma unroll
      for (int place = 1; place < kWidth; ++place)
        offsets[place] = place == e ? offset : offsets[place];
    }
    return offsets;
  }
  const int row = count_below(0, args.inner, kWidth);
#pragma unroll
  for (int e = 1; e < kWidth; ++e) {
    const bool wraps = --left == 0;
    offsets[e] = offsets[e - 1] + (wraps ? args.wrap[source] : args.readers[source].stride);
    if (wraps) left = row;
  }
  return offsets;
}

template <class Op, class T, bool kBackward, bool kRagged>
HIPGRAD_KERNEL(kThreads, 4)
elementwise_map_kernel(Slice<kThreads> slice, MapArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = RealOf<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t first = (int64_t{block.index} * kThreads * kCount + threadIdx.x) * kWidth;
  if (first >= args.count) return;
  const auto index = [&](int k) { return first + k * kThreads * kWidth; };
  const auto whole = [&](int k) { return index(k) + kWidth <= args.count; };
  const auto start = [&](int k) { return k == 0 || index(k) < args.count ? index(k) : first; };

  Array<int64_t, 3> offsets[kCount];
#pragma unroll
  for (int k = 0; k < kCount && !kRagged; ++k) {
    offsets[k] = args.offsets(start(k));
  }
  const auto read = [&](int source) {
    const Reader& reader = args.readers[source];
    Held<T, kWidth, kCount> held(reader);
    if (source == kGrad ? !kBackward : kBackward && !kReadsOperands<Op>) return held;
    if constexpr (!kRagged) {
      held.load(reader, [&](int k) { return offsets[k][source]; });
    } else if (reader.mode == Reader::Mode::kVector && whole(kCount - 1)) {
      held.load(reader, index);
    } else {
      held.load_each(reader, [&](int k) { return walk<kWidth>(args, source, start(k)); });
    }
    return held;
  };
  const auto a = read(kLeft), b = read(kRight), grad = read(kGrad);

  const auto alpha = args.alpha.as<Real>();
#pragma unroll
  for (int side = 0; side < (kBackward ? 2 : 1); ++side) {
    const Target& target = args.targets[side];
    if (target.data == nullptr) continue;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Array<Real, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        values[e] = !kBackward  ? Op::value(a(k, e), b(k, e), alpha)
                    : side == 0 ? Op::left(grad(k, e), a(k, e), b(k, e), alpha)
                                : Op::right(grad(k, e), a(k, e), b(k, e), alpha);
      }
      if (whole(k)) {
        write<T>(target, index(k), values);
      } else if (kRagged) {
#pragma unroll
        for (int e = 0; e < kWidth - 1; ++e) {
          if (index(k) + e < args.count) write<T>(target, index(k) + e, Array<Real, 1>{values[e]});
        }
      }
    }
  }
}

}  // namespace

void launch_map(const Step& step, const Queue& queue) {
  const Problem& problem = step.problem;
  const Dims<5>& dims = problem.dims;
  const int64_t count = count_of(dims), inner = dims[0].size;
  const bool ragged = inner % step.width != 0;
  MapArgs args{count,
               problem.alpha,
               {},
               {problem.targets[0], problem.targets[1]},
               inner,
               dims.size() > 2,
               Divider(inner, count, queue.limits),
               {},
               Indexer<3>(strides_of<3>(dims, {kLeft, kRight, kGrad}), queue.limits)};
  for (const Operand source : {kLeft, kRight, kGrad}) {
    Reader& reader = args.readers[source] = Reader::of(problem, source, step.width);
    if (!ragged || reader.mode == Reader::Mode::kUniform) continue;
    const Dims<1> own = merged(strides_of<1>(dims, {source}));
    const bool flat =
        own.size() == 1 && own[0].stride[0] == 1 && is_aligned(reader.source.data, kVectorBytes);
    reader.mode = flat ? Reader::Mode::kVector : Reader::Mode::kGather;
    if (dims.size() > 1) args.wrap[source] = dims[1].stride[source] - (inner - 1) * reader.stride;
  }
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    const auto go = [&]<bool kBackward, bool kRagged>() {
      const Grid grid{ceil_div(count, kThreads * kCount * step.width), kThreads};
      launch<elementwise_map_kernel<Op, T, kBackward, kRagged>>(queue, grid, args);
    };
    with_flag(problem.backward, [&](auto backward) {
      with_flag(ragged, [&](auto is_ragged) { go.template operator()<backward, is_ragged>(); });
    });
  });
}

}  // namespace hipgrad::hip::elementwise
