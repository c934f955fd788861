// Both gradients of many points against a few, from one visit to each pair.
//
// A thread has one feature of 32 of the many points in registers, and walks over the few points.
// That gives the whole gradient of those coordinates. The few points' sums are in shared memory,
// where each thread has its own, and a block adds them up after all its steps. Coordinates are read
// one by one, so any alignment is as fast. It is bound by reading and writing the many points, or
// from about 10 of the few on by arithmetic.
#include "hip/common/raw_values.h"
#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Skinny {
  SkinnyBlock shape;
  uint32_t splits, entries;
  int64_t points_per_split;
  SmallDivider by_few, by_groups, by_points;  // The last divides by the points of a step.
  Sink of_few;
};

// A block's shared memory, as offsets in Real.
struct Room {
  int pitch;  // of one group's weights for one of the few points
  int coordinates, sums, end;

  constexpr Room(SkinnyBlock shape, int few, int threads, int weights, int real_bytes)
      : pitch(shape.rows * weights + kVectorBytes / real_bytes),
        coordinates(few * shape.groups * pitch),
        sums(coordinates + few * shape.width),
        end(sums + few * threads) {}
};

template <class Op>
inline constexpr int kWeightsOf = sizeof(typename Op::Weights) / sizeof(typename Op::Real);

template <class Op>
HIPGRAD_KERNEL(kThreads, 4)
point_skinny_kernel(Slice<kThreads> slice, Op op, Skinny skinny, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  using Weights = typename Op::Weights;
  constexpr int kRows = skinny_step(sizeof(Real)), kWidth = kVectorWidth<Real>;
  constexpr int kWeights = kWeightsOf<Op>, kBatch = 4;
  const int thread = threadIdx.x, threads = blockDim.x, few = args.other.count;
  const int width = skinny.shape.width, groups = skinny.shape.groups, step = groups * kRows;
  const Room room(skinny.shape, few, threads, kWeights, sizeof(Real));
  Real* const staged = reinterpret_cast<Real*>(dynamic_shared());

  Digits digits{block.index};
  const int64_t first_feature = int64_t{digits.take(skinny.shape.across)} * width;
  const uint32_t split = digits.take(skinny.splits), entry = digits.rest;
  const auto base = args.kept(entry);
  const int features = count_below(first_feature, args.features, width);
  // The groups take turns at consecutive points, so that a block's accesses are contiguous.
  const int group = thread / width, feature = thread % width;
  const bool active = group < groups && feature < features;

#pragma unroll 4
  for (int j = 0; j < few; ++j) {
    staged[room.sums + j * threads + thread] = 0;
    if (thread >= features) continue;
    staged[room.coordinates + j * width + thread] =
        args.coordinate<Real>(args.other, base[PointProblem::kOther], j, first_feature + thread);
  }

  const int64_t begin = split * skinny.points_per_split;
  const int64_t end = std::min(begin + skinny.points_per_split, args.own.count);
#pragma unroll 1
  for (int64_t first = begin; first < end; first += step) {
    const PointArgs& fresh = args_in_loop(args);
    const int points = count_below(first, end, step), present = active ? points - group : 0;
    RawValues<Real, kRows> raw;
    raw.load(fresh.own.data, fresh.dtype, [&](auto* source, auto read) {
      source += base[PointProblem::kOwn] + (first + group) * fresh.own.row_stride +
                (first_feature + feature) * fresh.own.feature_stride;
#pragma unroll
      for (int r = 0; r < kRows; ++r, source += groups * fresh.own.row_stride)
        read(r, source, r * groups < present);
    });

    __syncthreads();
    const bool own_is_row = fresh.side == Side::kRow;
#pragma unroll 1
    for (int index = thread; index < step * few; index += kBatch * threads) {
      const PointArgs& arrays = args_in_loop(args);
      int point[kBatch], other[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int at = index + b * threads;
        const int outer = own_is_row ? skinny.by_few(at) : skinny.by_points(at);
        point[b] = own_is_row ? outer : at - outer * step;
        other[b] = own_is_row ? at - outer * few : outer;
      }
      const auto pairs_of = [&](const PairLayout& layout, int64_t offset, bool wanted) {
        const int64_t own_stride = own_is_row ? layout.row_stride : layout.column_stride;
        const int64_t other_stride = own_is_row ? layout.column_stride : layout.row_stride;
        return [=, &point, &other](auto* source, auto read) {
          source += offset + first * own_stride;
#pragma unroll
          for (int b = 0; b < kBatch; ++b) {
            read(b, source + point[b] * own_stride + other[b] * other_stride,
                 wanted && point[b] < points && other[b] < few);
          }
        };
      };
      RawValues<Real, kBatch> raw_grads, raw_distances;
      raw_grads.load(arrays.grad, arrays.dtype,
                     pairs_of(arrays.grad_layout, base[PointProblem::kGrad], true));
      raw_distances.load(
          arrays.distance, DType::kFloat32,
          pairs_of(arrays.saved_layout, base[PointProblem::kSaved], arrays.distance != nullptr));
      const auto grads = raw_grads.widened(arrays.dtype);
      const auto distances = raw_distances.widened(DType::kFloat32);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (index + b * threads >= step * few) break;
        const int r = skinny.by_groups(point[b]), of_group = point[b] - r * groups;
        bool failed = false;
        const Weights weights = op.weigh({grads[b], distances[b]}, failed);
#pragma unroll
        for (int w = 0; w < kWeights; ++w)
          staged[(other[b] * groups + of_group) * room.pitch + r * kWeights + w] = weights[w];
      }
    }
    __syncthreads();
    if (!active) continue;

    const auto own = raw.widened(fresh.dtype);
    Array<Real, kRows> sums{};
#pragma unroll 1
    for (int j = 0; j < few; ++j) {
      const Real other = staged[room.coordinates + j * width + feature];
      const Real* all_weights = staged + (j * groups + group) * room.pitch;
      Array<Real, kWidth> of_other{};
#pragma unroll
      for (int r = 0; r < kRows; r += kWidth) {
        const auto weights = bit_cast<Array<Weights, kWidth>>(
            Vector<Real, kWidth * kWeights>::load(all_weights + r * kWeights));
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          const Real delta = own[r + e] - other;
          sums[r + e] = op.pull(sums[r + e], weights[e], delta, 0);
          of_other[e] = op.pull(of_other[e], weights[e], delta, 0);
        }
      }
#pragma unroll
      for (int e = 1; e < kWidth; ++e) of_other[0] += of_other[e];
      staged[room.sums + j * threads + thread] -= of_other[0];
    }

    const PointArgs& out = args_in_loop(args);
    if (out.sink.data == nullptr) continue;
    with_stored<Real>(out.sink.dtype, [&]<class T>(Tag<T>) {
      T* target = static_cast<T*>(out.sink.data) +
                  (entry * out.own.count + first + group) * out.features + first_feature + feature;
#pragma unroll
      for (int r = 0; r < kRows; ++r, target += groups * out.features) {
        if (r * groups < present) *target = narrow<T>(sums[r]);
      }
    });
  }

  __syncthreads();
  if (skinny.of_few.data == nullptr || !active) return;
  const int64_t offset =
      (int64_t{split} * skinny.entries + entry) * few * args.features + first_feature + feature;
#pragma unroll 1
  for (int j = group; j < few; j += groups) {
    Real sum = 0;
    for (int g = 0; g < groups; ++g) sum += staged[room.sums + j * threads + g * width + feature];
    store_as(skinny.of_few.data, skinny.of_few.dtype, offset + j * args.features, sum);
  }
}

}  // namespace

void launch_point_skinny(const PointProblem& many, const PointPlan& plan, const Sink& of_many,
                         const Sink& of_few, const Queue& queue) {
  const int real_bytes = size_of(real_of(many.dtype)), few = static_cast<int>(many.other.count);
  const auto shape = SkinnyBlock::of(many.metric, real_bytes, many.features, many.own.count, few);
  const int threads = round_up(shape.width * shape.groups, queue.limits.wave_size);
  const int step = shape.groups * shape.rows;
  const int64_t entries = count_of(many.kept);
  const Skinny skinny{shape,
                      static_cast<uint32_t>(plan.splits),
                      static_cast<uint32_t>(entries),
                      plan.steps_per_split * step,
                      SmallDivider(few),
                      SmallDivider(shape.groups),
                      SmallDivider(step),
                      of_few};
  with_gradient_op(many, [&]<class Plain>(Plain plain) {
    if constexpr (!Plain::kCostly) {
      // The weights are few beside the terms, so they always take the form that cannot fail.
      const auto op = plain.wide_range();
      using Op = std::remove_const_t<decltype(op)>;
      const Room room(shape, few, threads, kWeightsOf<Op>, real_bytes);
      launch<point_skinny_kernel<Op>>(
          queue, {entries * plan.splits * shape.across, threads, room.end * real_bytes}, op, skinny,
          PointArgs::of(many, of_many, queue.limits));
    }
  });
}

}  // namespace hipgrad::hip::distance
