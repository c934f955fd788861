// Computes the result, or both gradients when neither is summed.
//
// A thread takes a few aligned vectors of the dense targets, and computes each source's offset from
// the vector's index. A problem is "ragged" if its rows are not a whole number of vectors. A dense
// source is then still read in vectors, and any other source element by element. The kernel is
// bound by memory bandwidth.
//
// If the sources are much smaller than the result, those offsets would take the time. A thread then
// "loops": its vectors differ only in the outermost dimension, so it computes the offsets once, and
// reads a source that is broadcast along that dimension once.
#include "hip/elementwise/operands.h"
#include "hip/elementwise/ragged.h"

namespace hipgrad::hip::elementwise {
namespace {

constexpr int kVectors = 2;  // that a thread has in flight

struct MapArgs {
  int64_t count, in_vectors;  // all elements, and those that are in whole vectors
  // If threads loop: the elements from one of a thread's vectors to the next, in the targets and in
  // each source, how many vectors a thread has, and a divider by the vectors in a step.
  int64_t step;
  Array<int64_t, 3> source_steps;
  int vectors;
  Divider by_step;
  Number alpha;
  Array<Reader, 3> readers;
  Array<Target, 2> targets;
  Ragged ragged;
  Indexer<3> offsets;
};

// Computes kCount vectors from element `first` on, or with kLoops any number, kCount at a time.
// Vectors from element `end` on are skipped.
template <class Op, class T, bool kBackward, bool kRagged, bool kLoops, int kWidth, int kCount>
HIPGRAD_DEVICE void map_vectors(const MapArgs& args, int64_t first, int64_t end) {
  using Real = RealOf<T>;
  if (first >= end) return;
  int64_t start = first;
  const auto index = [&](int k) { return start + k * (kLoops ? +args.step : kThreads * kWidth); };
  const auto exists = [&](int k) { return k == 0 || index(k) < end; };
  const auto readable = [&](int k) { return exists(k) ? index(k) : start; };

  std::conditional_t<kRagged, RaggedVector<kWidth>, Array<int64_t, 3>> found[kLoops ? 1 : kCount];
#pragma unroll
  for (int k = 0; k < (kLoops ? 1 : kCount); ++k) {
    if constexpr (kRagged) {
      found[k] = {args.ragged, args.offsets, static_cast<uint32_t>(readable(k))};
    } else {
      found[k] = args.offsets(readable(k));
    }
  }
  using Source = Held<T, kWidth, kCount>;
  Source a(args.readers[kLeft]), b(args.readers[kRight]), grad(args.readers[kGrad]);
  Array<int64_t, 3> moved{};  // how far each source has advanced from `found`
  const auto alpha = args.alpha.as<Real>();

#pragma unroll 1
  for (;; start = index(kCount)) {
    const MapArgs& fresh = kLoops ? args_in_loop(args) : args;
    const auto read = [&](Source& held, int source) {
      const Reader& reader = fresh.readers[source];
      const int64_t step = kLoops ? fresh.source_steps[source] : 0;
      if (!reads<Op, kBackward>(source) || reader.mode == Reader::Mode::kUniform ||
          (step == 0 && start != first)) {
        return;
      }
      const auto shift = [&](int k) { return moved[source] + (exists(k) ? k * step : 0); };
      if constexpr (kRagged) {
        reader.with_type<T>([&]<class S>(Tag<S>) {
          const auto* data = static_cast<const S*>(reader.source.data);
          if (reader.mode == Reader::Mode::kVector) {
            held.fill(reader, [&](int k) { return Vector<S, kWidth>::load(data + readable(k)); });
          } else {
            held.fill(reader, [&](int k) {
              return found[kLoops ? 0 : k].gather(fresh.ragged, data, source, shift(k));
            });
          }
        });
      } else {
        held.load(reader, [&](int k) { return found[kLoops ? 0 : k][source] + shift(k); });
      }
      moved[source] += kCount * step;
    };
    read(a, kLeft);
    read(b, kRight);
    read(grad, kGrad);

#pragma unroll
    for (int side = 0; side < (kBackward ? 2 : 1); ++side) {
      if (fresh.targets[side].data == nullptr) continue;
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        Array<Real, kWidth> values;
#pragma unroll
        for (int e = 0; e < kWidth; ++e)
          values[e] = evaluate<Op, kBackward>(side, grad(k, e), a(k, e), b(k, e), alpha);
        if (exists(k)) write<T>(fresh.targets[side], index(k), values);
      }
    }
    if (!kLoops || !exists(kCount)) return;
  }
}

template <class Op, class T, bool kBackward, bool kRagged, bool kLoops>
HIPGRAD_KERNEL(kThreads, kRagged&& kBackward ? 3 : 4)
elementwise_map_kernel(Slice<kThreads> slice, MapArgs args) {
  const Block block = slice.wait_and_reverse(kBackward);
  constexpr int kWidth = kVectorWidth<T>;
  int64_t first = (int64_t{block.index} * kThreads * kVectors + threadIdx.x) * kWidth;
  int64_t end = args.in_vectors;
  if constexpr (kLoops) {
    const auto [chunk, vector] = args.by_step(block.thread());
    const int64_t span = args.step * args.vectors;
    first = chunk * span + vector * kWidth;
    end = std::min(first + span, +end);
  }
  map_vectors<Op, T, kBackward, kRagged, kLoops, kWidth, kVectors>(args, first, end);
  if (block.index != 0) return;
  map_vectors<Op, T, kBackward, false, false, 1, 1>(args, args.in_vectors + threadIdx.x,
                                                    args.count);
}

// In a ragged problem, only a dense source is read in vectors.
Reader reader_of(const Problem& problem, Operand source) {
  Reader reader = Reader::of(problem, source);
  if (is_ragged(problem) && reader.mode != Reader::Mode::kUniform)
    reader.mode = is_dense(problem, source) ? Reader::Mode::kVector : Reader::Mode::kGather;
  return reader;
}

}  // namespace

void launch_map(const Problem& problem, const Plan& plan, const Sinks& /*sinks*/,
                const Queue& queue) {
  const int64_t count = count_of(problem.dims);
  const Dim<5>& outer = problem.dims.back();
  const int64_t step = count / outer.size * plan.per_split;
  const bool loops = plan.slots > 1;
  const int64_t span = step * plan.slots, chunks = (count - 1) / span;
  const int64_t elements =
      loops ? chunks * step + std::min(count - chunks * span, step) : ceil_div(count, kVectors);
  const Grid grid{.blocks = ceil_div(elements, kThreads * problem.width()),
                  .threads = kThreads,
                  .lanes = loops ? plan.slots : 0};
  const MapArgs args{
      count,
      count - count % problem.width(),
      step,
      {outer.stride[kLeft] * plan.per_split, outer.stride[kRight] * plan.per_split,
       outer.stride[kGrad] * plan.per_split},
      plan.slots,
      Divider(ceil_div(step, problem.width()), grid.blocks * kThreads, queue.limits),
      problem.alpha,
      {reader_of(problem, kLeft), reader_of(problem, kRight), reader_of(problem, kGrad)},
      {problem.targets[0], problem.targets[1]},
      is_ragged(problem) ? Ragged(problem.dims) : Ragged(),
      Indexer<3>(strides_of<3>(problem.dims, {kLeft, kRight, kGrad}), queue.limits)};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    with_flag(problem.backward, [&](auto backward) {
      with_flag(is_ragged(problem), [&](auto ragged) {
        if constexpr (!backward && sizeof(T) < 8) {
          if (loops)
            return launch<elementwise_map_kernel<Op, T, false, ragged, true>>(queue, grid, args);
        }
        launch<elementwise_map_kernel<Op, T, backward, ragged, false>>(queue, grid, args);
      });
    });
  });
}

}  // namespace hipgrad::hip::elementwise
