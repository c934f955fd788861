// Computes both gradients when one of them is summed and the other operands are dense, for any
// sizes and any pattern of summed dimensions.
//
// A block takes a "span", which is a contiguous range of the dense operands (see Span). It works on
// aligned vectors as kMap does, and keeps an accumulator for each element. It loops over spans that
// have the same alignment and the same elements of the broadcast operand. At the end the
// accumulators go to shared memory, where a few lanes add up those of each kept element. The kernel
// is bound by memory bandwidth.
#include <numeric>

#include "hip/common/box_index.h"
#include "hip/elementwise/operands.h"
#include "hip/elementwise/ragged.h"

namespace hipgrad::hip::elementwise {
namespace {

using Index = uint32_t;  // The plan ensures that no index exceeds kMostSumIndex.

// What a block's number gives: the offsets of its first span in the dense operands and in the sums,
// and that span's indices in the cut dimension and in the loop's dimension.
enum Start : uint8_t { kInDense, kInSums, kInCut, kInLoop };

struct Spans {
  Index count, last_own;  // the elements of a dense operand, and the last offset in the own one
  Index cut_size, loop_size;
  Index dense_step, cut_step, loop_step;
  int extent, unit;  // of a span: its indices of the cut dimension, and the elements of each
  // A thread first adds up groups of adjacent accumulators, which belong to one sum.
  int group_log2;
  // A span has `unit_sums` sums for each of its first `kept_extent` indices of the cut dimension.
  int unit_sums, kept_extent;
  // The terms of a sum lie along several `lines`, which have `terms` terms that are `pitch` apart.
  int terms, pitch, lanes_log2;
  BoxIndexer<int, 1> sums, lines;
  Ragged ragged;
  Indexer<1, kSpanRank> own;
  Indexer<4, kSpanRank + 1> start;
};

// A thread's vectors of a dense source.
template <class T, int kWidth, int kCount>
struct DenseVectors {
  Vector<T, kWidth> vectors[kCount] = {};

  // Behind a branch, a load would wait for the one before it. So these read only whole vectors that
  // exist, and finish() mends a tensor's last vector if that is incomplete.
  template <class First>
  HIPGRAD_DEVICE void start(const Reader& reader, Index count, First first) {
    const auto* data = static_cast<const T*>(reader.source.data);
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      vectors[k] =
          Vector<T, kWidth>::load(data + std::min(first(k), (count / kWidth - 1) * kWidth));
  }

  template <class First>
  HIPGRAD_DEVICE void finish(const Reader& reader, Index count, First first) {
    const auto* data = static_cast<const T*>(reader.source.data);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (Index at = first(k); at + kWidth > count)
        vectors[k] = Vector<T, kWidth>::gather([&] { return data + std::min(at++, count - 1); });
#pragma unroll
      for (auto& word : vectors[k].word) await_load(word);
    }
  }

  HIPGRAD_DEVICE float operator()(int k, int e) const { return vectors[k][e]; }
};

// Writes the sums of each 2^`group_log2` adjacent values to their place among all such sums.
template <size_t kCount>
HIPGRAD_DEVICE void stage(const Array<float, kCount>& values, int vector, int group_log2) {
  if constexpr (kCount > 1) {
    if (group_log2 > 0) {
      Array<float, kCount / 2> pairs;
#pragma unroll
      for (size_t e = 0; e < kCount / 2; ++e) pairs[e] = values[2 * e] + values[2 * e + 1];
      return stage(pairs, vector, group_log2 - 1);
    }
  }
  Vector<float, kCount>::of(values).store(reinterpret_cast<float*>(dynamic_shared()) +
                                          vector * kCount);
}

// Adds up the terms of `count` sums in a fixed order, and writes those from `first` on.
HIPGRAD_DEVICE void write_sums(const Spans& spans, const float* staged, int count,
                               const Target& target, Index first) {
  const int lanes = 1 << spans.lanes_log2, lane = threadIdx.x & (lanes - 1);
  // If a wave stores many sums at once, they start at a sector.
  const int skew = lanes <= 2 && count > kWave ? first % (kSectorBytes / sizeof(Half)) : 0;
#pragma unroll 1
  for (int done = -skew; done < count; done += blockDim.x >> spans.lanes_log2) {
    const int index = done + (threadIdx.x >> spans.lanes_log2);
    const bool exists = index >= 0 && index < count;
    const float* const terms = staged + spans.sums(exists ? index : 0, {}).offset[0];
    float sum = 0;
#pragma unroll 1
    for (int line = 0; exists && line < spans.lines.count(); ++line) {
      const float* const along = terms + spans.lines(line, {}).offset[0];
#pragma unroll 4
      for (int term = lane; term < spans.terms; term += lanes) sum += along[term * spans.pitch];
    }
    sum = reduce_lanes(sum, lanes, Plus{});
    if (lanes > kWave) {  // The plan then gives every sum its lanes at once.
      auto* const of_waves = reinterpret_cast<float*>(dynamic_shared()) + threadIdx.x / kWave;
      block_sync();
      if (threadIdx.x % kWave == 0) *of_waves = sum;
      block_sync();
      for (int wave = 1; lane == 0 && exists && wave < lanes / kWave; ++wave) sum += of_waves[wave];
    }
    if (exists && lane == 0) store_any(target.data, target.dtype, first + index, sum);
  }
}

template <class Op, class T>
HIPGRAD_KERNEL(kThreads, span_blocks(sizeof(T), kReadsOperands<Op>))
elementwise_spans_kernel(Slice<kThreads> slice, SumArgs args, Spans spans) {
  const Block block = slice.wait_and_reverse();
  constexpr int kWidth = kVectorWidth<T>, kCount = span_vectors(sizeof(T), kReadsOperands<Op>);
  using Values = Array<float, kWidth>;
  const auto start = spans.start.walk(block.index);
  // The block's vectors start at a sector, `skew` elements before the span.
  const int skew = start[kInDense] % (kSectorBytes / sizeof(T));
  const auto vector = [&](int k) { return static_cast<int>(k * blockDim.x + thread_in_loop()); };
  Index origin = start[kInDense] - skew, cut_left = spans.cut_size - start[kInCut];
  const int count = spans.unit_sums * std::min<Index>(spans.kept_extent, cut_left);

  Held<T, kWidth, kCount> own(args.own);
  if (kReadsOperands<Op> && args.own.mode != Reader::Mode::kUniform) {
    own.fill(args.own, [&](int k) {
      const Index first =
          std::min(origin + vector(k) * kWidth, (spans.count - 1) / kWidth * kWidth);
      return RaggedVector<kWidth, 1>(spans.ragged, spans.own, first)
          .gather(spans.ragged, static_cast<const T*>(args.own.source.data), 0, 0, spans.last_own);
    });
  }

  const auto alpha = args.alpha.as<float>();
  Values sums[kCount] = {};
#pragma unroll 1
  for (Index at = start[kInLoop]; at < spans.loop_size;
       at += spans.loop_step, origin += spans.dense_step, cut_left -= spans.cut_step) {
    if constexpr ((sizeof(T) == 2 || kWave == 64) && kReadsOperands<Op>) own.hide();
    const int end = skew + std::min<Index>(spans.extent, cut_left) * spans.unit;
    const auto readable = [&](int k) {
      return origin + (vector(k) * kWidth < end ? vector(k) * kWidth : 0);
    };
    DenseVectors<T, kWidth, kCount> grad, other;
    grad.start(args.grad, spans.count, readable);
    if (kReadsOperands<Op>) other.start(args.other, spans.count, readable);
    grad.finish(args.grad, spans.count, readable);
    if (kReadsOperands<Op>) other.finish(args.other, spans.count, readable);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int first = vector(k) * kWidth;
      if (first >= end) break;
      Values terms, values;
      const auto compute = [&]<int kSide>() {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          terms[e] = gradient<Op, kSide>(grad(k, e), own(k, e), other(k, e), alpha);
          values[e] = gradient<Op, 1 - kSide>(grad(k, e), other(k, e), own(k, e), alpha);
        }
      };
      args.side == 0 ? compute.template operator()<0>() : compute.template operator()<1>();
      T* const target = static_cast<T*>(args.other_sink.target.data);
      if (first >= skew && first + kWidth <= end) {
        sums[k] = Plus{}(sums[k], terms);
        if (target != nullptr)
          Vector<T, kWidth>::of(values).store_global(target + (origin + first));
        continue;
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (first + e < skew || first + e >= end) continue;
        sums[k][e] += terms[e];
        if (target != nullptr) target[origin + first + e] = narrow<T>(values[e]);
      }
    }
  }

#pragma unroll
  for (int k = 0; k < kCount; ++k) stage(sums[k], vector(k), spans.group_log2);
  block_sync();
  write_sums(spans, reinterpret_cast<const float*>(dynamic_shared()) + (skew >> spans.group_log2),
             count, args.own_sink.target, start[kInSums]);
}

}  // namespace

void launch_spans(const Problem& problem, const Plan& plan, const Sinks& sinks,
                  const Queue& queue) {
  const Span& span = plan.span;
  const int side = plan.side, rank = static_cast<int>(problem.dims.size());
  const auto is_sum = [&](int dim) { return sums_over(problem, side, problem.dims[dim]); };
  const auto extent_of = [&](int dim) { return dim == span.cut ? span.extent : 1; };
  std::vector<int64_t> dense{1};
  for (const auto& dim : problem.dims) dense.push_back(dense.back() * dim.size);

  // Along the summed dimensions outside a span, each block has its own partial sums.
  Dims<4> grid;
  int64_t next_partials = sinks[side].split_stride;
  for (int dim = span.cut; dim < rank; ++dim) {
    const int64_t extent = extent_of(dim);
    const int64_t blocks =
        dim == span.loop ? span.loop_blocks : ceil_div(problem.dims[dim].size, extent);
    grid.push_back({blocks,
                    {dense[dim] * extent,
                     is_sum(dim) ? std::exchange(next_partials, next_partials * blocks)
                                 : problem.dims[dim].stride[kLeftTarget + side] * extent,
                     dim == span.cut ? extent : 0, dim == span.loop ? extent : 0}});
  }
  const int64_t loop_step = span.loop < 0 ? 1 : span.loop_blocks * extent_of(span.loop);

  // The span's dimensions as they lie in shared memory, after the groups were added up.
  const auto inner = static_cast<int>(span.cut == 0 ? std::gcd(span.extent, dense[1]) : dense[1]);
  const int group = is_sum(0) ? std::gcd(inner, problem.width()) : 1;
  const auto size_of_dim = [&](int dim) {
    return static_cast<int>(dim == span.cut ? span.extent : problem.dims[dim].size) /
           (dim == 0 ? group : 1);
  };
  const auto pitch_of = [&](int dim) {
    return dim == 0 ? 1 : static_cast<int>(dense[dim]) / group;
  };
  int longest = -1;
  for (int dim = 0; dim <= span.cut; ++dim) {
    if (is_sum(dim) && (longest < 0 || size_of_dim(dim) > size_of_dim(longest))) longest = dim;
  }
  BoxIndexer<int, 1> sums, lines;
  for (int dim = 0; dim <= span.cut; ++dim) {
    if (dim != longest)
      (is_sum(dim) ? lines : sums).add(size_of_dim(dim), kBoxCuts, {pitch_of(dim)});
  }
  const int terms = longest < 0 ? 1 : size_of_dim(longest);
  const int lanes =
      power_of_two_for(std::min(plan.threads / sums.count(), terms / 2) + 1, 2 * kThreads) / 2;
  const int kept_extent = is_sum(span.cut) ? 1 : span.extent;

  const Dims<1> own = strides_of<1>(problem.dims, {side});
  const Limits limits = always_narrow(queue.limits);
  const Spans spans{static_cast<Index>(dense.back()),
                    static_cast<Index>(last_offset(own, 0)),
                    static_cast<Index>(problem.dims[span.cut].size),
                    static_cast<Index>(span.loop < 0 ? 1 : problem.dims[span.loop].size),
                    static_cast<Index>(span.loop < 0 ? 0 : loop_step * dense[span.loop]),
                    static_cast<Index>(span.loop == span.cut ? loop_step : 0),
                    static_cast<Index>(loop_step),
                    span.extent,
                    static_cast<int>(dense[span.cut]),
                    log2_of(group),
                    sums.count() / kept_extent,
                    kept_extent,
                    terms,
                    longest < 0 ? 0 : pitch_of(longest),
                    log2_of(std::max(lanes, 1)),
                    sums,
                    lines,
                    rank > 1 ? Ragged(strides_of<5>(problem.dims, {side})) : Ragged(),
                    {own, limits},
                    {grid, limits}};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    if constexpr (sizeof(T) < 8) {
      const int floats =
          plan.threads * span_vectors(sizeof(T), kReadsOperands<Op>) * problem.width() / group;
      launch<elementwise_spans_kernel<Op, T>>(
          queue, {count_of(grid), plan.threads, floats * int{sizeof(float)}},
          SumArgs::of(problem, side, problem.width(), sinks), spans);
    }
  });
}

}  // namespace hipgrad::hip::elementwise
