// Both gradients of many points against a few, from one visit to each pair.
//
// A thread keeps one feature of 32 of the many points (16 in float64) in registers, and loops over
// the few points. That loop gives the complete gradient of those coordinates. For the few points'
// gradient, each thread has private sums in shared memory, which the block adds up after its last
// step. The loads are scalar, so alignment does not affect the speed. The kernel is bound by
// reading the many points and writing their gradient, or by arithmetic once there are about 10 of
// the few points.
#include "hip/common/raw_values.h"
#include "hip/distance/point_ops.h"

namespace hipgrad::hip::distance {
namespace {

struct Skinny {
  SkinnyBlock shape;
  uint32_t splits, entries;
  int64_t points_per_split;
  SmallDivider by_few, by_groups, by_points;  // by_points divides by the points of a step.
  Sink of_few;
};

// The layout of a block's shared memory, as offsets in Real: the weights, the few points'
// coordinates, and each thread's sums for the few points.
struct Room {
  int pitch;  // the padded length of one group's weights for one of the few points
  int coordinates, sums, end;

  constexpr Room(SkinnyBlock shape, int few, int threads, int weights, int real_bytes)
      : pitch(shape.rows * weights + kVectorBytes / real_bytes),
        coordinates(few * shape.groups * pitch),
        sums(coordinates + few * shape.width),
        end(sums + few * threads) {}
};

template <class Op>
inline constexpr int kWeightsOf = sizeof(typename Op::Weights) / sizeof(typename Op::Real);

// Stages the weights of one step, which has `points` of the many points from `first` on. The loads
// of kBatch pairs are in flight together. Returns whether any of this thread's weights was out of
// range.
template <int kBatch, class Op>
HIPGRAD_DEVICE bool stage_weights(const Op& op, const Skinny& skinny, const PointArgs& args,
                                  const Room& room, const Array<int64_t, 4>& base, int64_t first,
                                  int points) {
  using Real = typename Op::Real;
  const int few = args.other.count, groups = skinny.shape.groups;
  const int step = groups * skinny_step(sizeof(Real)), threads = blockDim.x;
  const bool own_is_row = args.side == Side::kRow;
  bool failed = false;
#pragma unroll 1
  for (int index = thread_in_loop(); index < step * few; index += kBatch * threads) {
    const PointArgs& fresh = args_in_loop(args);
    // Adjacent threads read along a row of the pair arrays. Indices past the end are clamped to the
    // last pair.
    int row[kBatch], column[kBatch];
    const SmallDivider by_columns = own_is_row ? skinny.by_few : skinny.by_points;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int at = std::min(index + b * threads, step * few - 1);
      row[b] = by_columns(at);
      column[b] = at - row[b] * by_columns.divisor;
    }
    const auto read_pairs = [&](const void* array, DType dtype, const PairLayout& layout,
                                int64_t offset) {
      RawValues<Real, kBatch> raw;
      if (array == nullptr) return raw;
      raw.load(array, dtype, [&](auto* source, auto read) {
        const uint32_t row_stride = layout.row_stride, column_stride = layout.column_stride;
        source += offset + first * (own_is_row ? layout.row_stride : layout.column_stride);
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          read(b, source + (row[b] * row_stride + column[b] * column_stride),
               (own_is_row ? row[b] : column[b]) < points);
        }
      });
      return raw;
    };
    const auto raw_grads =
        read_pairs(fresh.grad, fresh.dtype, fresh.grad_layout, base[PointProblem::kGrad]);
    const auto distances =
        read_pairs(fresh.distance, DType::kFloat32, fresh.saved_layout, base[PointProblem::kSaved])
            .widened(DType::kFloat32);
    const auto grads = raw_grads.widened(fresh.dtype);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int point = own_is_row ? row[b] : column[b], other = own_is_row ? column[b] : row[b];
      const int r = skinny.by_groups(point), group = point - r * groups;
      const auto weights = op.weigh({grads[b], distances[b]}, failed);
      if (index + b * threads >= step * few) break;
      Real* target =
          reinterpret_cast<Real*>(dynamic_shared()) + (other * groups + group) * room.pitch;
#pragma unroll
      for (int w = 0; w < kWeightsOf<Op>; ++w) target[r * kWeightsOf<Op> + w] = weights[w];
    }
  }
  return failed;
}

template <class Op>
HIPGRAD_KERNEL(kThreads, 4)
point_skinny_kernel(Slice<kThreads> slice, Op op, Skinny skinny, PointArgs args) {
  const Block block = slice.wait_for_previous_kernel();
  using Real = typename Op::Real;
  using Weights = typename Op::Weights;
  constexpr int kRows = skinny_step(sizeof(Real)), kWidth = kVectorWidth<Real>;
  constexpr int kWeights = kWeightsOf<Op>;
  const int thread = threadIdx.x, threads = blockDim.x, few = args.other.count;
  const int width = skinny.shape.width, groups = skinny.shape.groups, step = groups * kRows;
  const Room room(skinny.shape, few, threads, kWeights, sizeof(Real));
  Real* const staged = reinterpret_cast<Real*>(dynamic_shared());

  Digits digits{block.index};
  const int64_t first_feature = int64_t{digits.take(skinny.shape.across)} * width;
  const uint32_t split = digits.take(skinny.splits), entry = digits.rest;
  const auto base = args.kept.in_less_code(entry);
  const int features = count_below(first_feature, args.features, width);
  // Consecutive points go to consecutive groups of threads, so that a block's accesses are
  // contiguous.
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
    const int points = count_below(first, end, step);
    const int rows = active ? skinny.by_groups(points - group + groups - 1) : 0;
    RawValues<Real, kRows> raw;
    raw.load_strided(fresh.own.data, fresh.dtype,
                     base[PointProblem::kOwn] + (first + group) * fresh.own.row_stride +
                         (first_feature + feature) * fresh.own.feature_stride,
                     groups * fresh.own.row_stride, rows);

    Array<Real, kRows> sums{};
    const auto accumulate = [&](const auto& chosen) {
      if (!active) return;
      const auto own = raw.widened(fresh.dtype);
#pragma unroll 1
      for (int j = 0; j < few; ++j) {
        const Real other = staged[room.coordinates + j * width + feature];
        const Real* all_weights = staged + (j * groups + group) * room.pitch;
        Array<Real, 2> of_other{};
#pragma unroll
        for (int r = 0; r < kRows; r += kWidth) {
          const auto weights = bit_cast<Array<Weights, kWidth>>(
              Vector<Real, kWidth * kWeights>::load(all_weights + r * kWeights));
#pragma unroll
          for (int e = 0; e < kWidth; ++e) {
            const Real delta = own[r + e] - other;
            sums[r + e] = chosen.add_gradient(sums[r + e], weights[e], delta, 0);
            of_other[e % 2] = chosen.add_gradient(of_other[e % 2], weights[e], delta, 0);
          }
        }
        staged[room.sums + j * threads + thread] -= of_other[0] + of_other[1];
      }
    };
    block_sync();
    const bool failed = stage_weights<4>(op, skinny, args, room, base, first, points);
    if (!block_sync_any(failed)) {
      op.with_constant_p(accumulate);
    } else if constexpr (Op::kMayFail) {
      stage_weights<1>(op.wide_range(), skinny, args, room, base, first, points);
      block_sync();
      accumulate(op.wide_range());
    }

    const PointArgs& out = args_in_loop(args);
    if (out.sink.data == nullptr) continue;
    with_stored<Real>(out.sink.dtype, [&]<class T>(Tag<T>) {
      T* target = static_cast<T*>(out.sink.data) +
                  (entry * out.own.count + first + group) * out.features + first_feature + feature;
      auto* next = reinterpret_cast<char*>(target);
      const int64_t bytes = groups * out.features * sizeof(T);
#pragma unroll
      for (int r = 0; r < kRows; ++r, next += bytes) {
        const T rounded = narrow<T>(sums[r]);
        if (r < rows) *reinterpret_cast<T*>(next) = rounded;
      }
    });
  }

  block_sync();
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
  with_gradient_op(many, [&]<class Op>(Op op) {
    if constexpr (!Op::kCostly) {
      const Room room(shape, few, threads, kWeightsOf<Op>, real_bytes);
      launch<point_skinny_kernel<Op>>(
          queue, {entries * plan.splits * shape.across, threads, room.end * real_bytes}, op, skinny,
          PointArgs::of(many, of_many, queue.limits));
    }
  });
}

}  // namespace hipgrad::hip::distance
