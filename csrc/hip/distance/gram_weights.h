// Computes the weights W = grad / distance for gram_points.hip: a tile of own points against the
// other points of each step in turn.
//
// Adjacent threads read along a row of the pair arrays, whether the own points are the rows or the
// columns. A thread takes adjacent other points, whose weights form one vector in the K-major tile
// of each part.
#pragma once

#include "hip/common/parts.h"
#include "hip/common/reduce.h"
#include "hip/distance/close_pairs.h"
#include "hip/distance/pair_patch.h"
#include "hip/platform/tile.h"

namespace hipgrad::hip::distance {

inline constexpr int kGramThreads = 512;

// For each own point, the running sum of its weights and the running sum of their squares, and for
// the whole tile the least distance above 0.
template <class Real>
struct WeightSums {
  Real plain[GramTiling::kOwn], squares[GramTiling::kOwn];
  uint32_t nearness;

  // A nearness is a distance's bits less 1, which wraps around for a distance of 0.
  static constexpr uint32_t kNoDistance = UINT32_MAX;
  static HIPGRAD_DEVICE uint32_t nearness_of(float distance) {
    return bit_cast<uint32_t>(distance) - 1;
  }
  HIPGRAD_DEVICE float nearest() const { return bit_cast<float>(nearness + 1); }
};

// Computes the weights of one thread's pairs, whose inputs stay in registers between fetch() and
// weigh(). T is the type of the incoming gradient.
template <class T, class Operand, bool kOwnIsRow>
class GramWeights {
  using Real = RealOf<T>;
  using Part = typename Operand::PartTile::Element;
  static constexpr int kDepth = Operand::kDepth, kAhead = 2;
  // kLanes threads share an own point. In a step, each thread has kOthers other points and kOwns
  // own points.
  static constexpr int kLanes = kOwnIsRow ? 16 : 8;
  static constexpr int kOthers = kDepth / kLanes, kOwnStride = kGramThreads / kLanes;
  static constexpr int kOwns = GramTiling::kOwn / kOwnStride;
  using Patch = std::conditional_t<kOwnIsRow, PairPatch<kOwns, kOthers, kOwnStride, 1>,
                                   PairPatch<kOthers, kOwns, 1, kOwnStride>>;
  static constexpr int kRows = kOwnIsRow ? kOwns : kOthers, kRowStride = kOwnIsRow ? kOwnStride : 1;

 public:
  using Values = Array<Array<Real, kOthers>, kOwns>;

  HIPGRAD_DEVICE GramWeights(const PointArgs& args, const Array<int64_t, 4>& offsets, int first_own,
                             int first_other)
      : row_(kOwnIsRow ? first_own + my_own() : first_other + my_other()),
        column_(kOwnIsRow ? first_other + my_other() : first_own + my_own()),
        grads_(static_cast<const T*>(args.grad) + offsets[PointProblem::kGrad] +
               args.grad_layout(row_, column_)),
        distances_(static_cast<const Real*>(args.distance) + offsets[PointProblem::kSaved] +
                   args.saved_layout(row_, column_)) {
    // A squared distance is not saved, and its weight is 2 * grad, which a distance of 0.5 gives.
#pragma unroll
    for (Real& distance : distance_.item) distance = 0.5;
  }

  // Starts the loads of the next step. Missing pairs get zeros.
  HIPGRAD_DEVICE void fetch(const PointArgs& args) {
    const int rows = (kOwnIsRow ? args.own.count : args.other.count) - row_;
    const int columns = (kOwnIsRow ? args.other.count : args.own.count) - column_;
    const uint32_t mask = Patch::present(
        rows, columns, args.side == Side::kBoth ? column_ - row_ : Patch::kNoDiagonal);
    // Each thread also prefetches one pair that is kAhead steps ahead, so that all pairs are in the
    // L2 cache when they are loaded. With WGMMA they are needed soon after, which would expose
    // the latency of a cache miss.
    const int down = threadIdx.x % kRows * kRowStride + (kOwnIsRow ? 0 : kAhead * kDepth);
    const int across = kOwnIsRow ? kAhead * kDepth : threadIdx.x / kRows % kOwns * kOwnStride;
    const auto read = [&]<class S>(const S*& source, const PairLayout& layout, auto& targets) {
      const auto step = static_cast<uint32_t>(layout.column_stride);
      Patch::for_each(source, ColumnWalk<uint32_t>(layout, row_, kRowStride), step, mask,
                      [&](int r, int c, const S* at, bool present) {
                        targets[kOwnIsRow ? r * kOthers + c : c * kOthers + r] =
                            present ? raw(at) : 0;
                      });
      const S* later = source + (ColumnWalk<uint32_t>(layout, row_, down).stride + across * step);
      if (kHasWgmma && down < rows && across < columns) prefetch(later);
      source += kOwnIsRow ? kDepth * step : ColumnWalk<uint32_t>(layout, row_, kDepth).stride;
    };
    read(grads_, args.grad_layout, grad_);
    if (args.distance != nullptr)
      read(distances_, {args.saved_layout.row_stride, 1, args.saved_layout.condensed}, distance_);
    (kOwnIsRow ? column_ : row_) += kDepth;
  }

  // The weights of the step that was fetched last. A close pair, or one at distance 0, gets 0.
  // `close_rates` has a rate for each own point of the tile.
  HIPGRAD_DEVICE Values weigh(const float* close_rates) {
    const float* const rates = close_rates + my_own();
    Values weights;
    Array<Real, kOwns> farthest;
#pragma unroll
    for (int index = 0; index < kOwns * kOthers; ++index) {
      const int own = index / kOthers;
      const Real distance = distance_[index], grad = widened(grad_[index]);
      Real& weight = weights[own][index % kOthers];
      if constexpr (sizeof(Real) == 8) {
        weight = distance == 0 ? 0 : grad * (fast_inverse(distance) * kGramWeightScale);
      } else {
        weight = scaled_quotient(grad * far_share(distance, rates[own * kOwnStride]), distance);
        farthest[own] = index % kOthers == 0 ? distance : fmax(farthest[own], distance);
        nearness_ = std::min(nearness_, WeightSums<Real>::nearness_of(distance));
      }
    }
    // A distance from kGramMostDistance on overflows here, and makes the sum of squares NaN. That
    // fails the error check, and takes no register.
#pragma unroll
    for (int own = 0; own < kOwns && sizeof(Real) == 4; ++own)
      squares_[own] =
          fma(farthest[own] * (0x1p127F / kGramMostDistance * 2), Real{0}, squares_[own]);
    return weights;
  }

  // Writes the weights' parts, and adds the weights to this thread's sums.
  HIPGRAD_DEVICE void store(const Values& weights, Operand tiles) {
#pragma unroll
    for (int own = 0; own < kOwns; ++own) {
#pragma unroll
      for (const Real weight : weights[own].item) {
        recent_[own] += weight;
        squares_[own] += weight * weight;
      }
      if constexpr (Operand::kCount == 3) fold(total_[own], recent_[own]);
      const auto target = [&](int part) {
        return tiles[part].below(my_own(), my_other(), own * kOwnStride);
      };
      if constexpr (sizeof(Part) == 8) {
        Vector<Part, kOthers>::of(weights[own]).store(target(0));
      } else {
        for_each_truncated_part<Operand::kCount>(
            weights[own], [&](int index, const auto& part) { part.store(target(index)); });
      }
    }
  }

  // Adds all threads' sums to `sums`, with `room` as scratch space in shared memory. There is a
  // barrier before `room` is written, and another after it has been read.
  HIPGRAD_DEVICE void finish(WeightSums<Real>& sums, char* room) const {
    auto& of_lanes = *reinterpret_cast<Array<Real[GramTiling::kOwn][kLanes + 1], 2>*>(room);
    block_sync();
#pragma unroll
    for (int own = 0; own < kOwns; ++own) {
      const int at = my_own() + own * kOwnStride, lane = my_other() / kOthers;
      of_lanes[0][at][lane] = total_[own] + recent_[own];
      of_lanes[1][at][lane] = squares_[own];
    }
    if constexpr (sizeof(Real) == 4) {
      const auto least = [](uint32_t a, uint32_t b) { return std::min(a, b); };
      const uint32_t of_wave = reduce_lanes<kWave>(nearness_, least);
      if (lane_id() == 0) atomicMin(&sums.nearness, of_wave);
    }
    block_sync();
    if (const uint32_t thread = thread_in_loop(); thread < 2 * GramTiling::kOwn) {
      const int kind = thread / GramTiling::kOwn, own = thread % GramTiling::kOwn;
      Real sum = 0;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) sum += of_lanes[kind][own][lane];
      (kind == 0 ? sums.plain : sums.squares)[own] += sum;
    }
    block_sync();
  }

 private:
  static HIPGRAD_DEVICE int my_own() {
    return kOwnIsRow ? thread_in_loop() / kLanes : thread_in_loop() % kOwnStride;
  }
  static HIPGRAD_DEVICE int my_other() {
    return (kOwnIsRow ? thread_in_loop() % kLanes : thread_in_loop() / kOwnStride) * kOthers;
  }

  // A 16-bit value is loaded into a whole register, and is converted only when it is used.
  template <class S>
  static HIPGRAD_DEVICE auto raw(const S* source) {
    if constexpr (sizeof(S) == 2) {
      return load_zero_extended(&source->bits);
    } else {
      return *source;
    }
  }
  static HIPGRAD_DEVICE Real widened(Real value) { return value; }
  static HIPGRAD_DEVICE Real widened(uint32_t bits) {
    return widen(T{static_cast<uint16_t>(bits)});
  }

  int row_, column_;
  const T* grads_;
  const Real* distances_;
  Array<std::conditional_t<sizeof(T) == 2, uint32_t, T>, kOwns * kOthers> grad_;
  Array<Real, kOwns * kOthers> distance_;
  Array<Real, kOwns> total_{}, recent_{}, squares_{};
  uint32_t nearness_ = WeightSums<Real>::kNoDistance;
};

}  // namespace hipgrad::hip::distance
