// The gradients of both sides from one visit to each pair, on the schedule of mutual_plan.h.
//
// A thread keeps 8 own points x 2 or 4 features and their sums in registers, and 8 adjacent threads
// (a "group") cover a plane's features. Each step stages a few other points and the pairs' weights
// in shared memory, while the next step's loads are in flight. Each wave also has sums for those
// other points there. Its groups take turns on them, as in a systolic array, so no two groups add
// to the same sum at once. The kernel is bound by arithmetic.
#include "hip/common/constants.h"
#include "hip/common/raw_values.h"
#include "hip/distance/mutual_plan.h"
#include "hip/distance/point_ops.h"
#include "hip/platform/shared_tile.h"

namespace hipgrad::hip::distance {
namespace {

// A block's share of one strip.
struct MutualShare {
  Array<int64_t, 4> base;  // the operands' offsets in the batch entry
  int64_t entry, first_feature;
  int features;
  int first_own, owns;
  int begin, end;  // the other points
  int first_unit, slot;
};

template <class Op, int kWidth>
class MutualTile {
 public:
  using Real = typename Op::Real;
  using Weights = typename Op::Weights;
  using Features = Vector<Real, kWidth>;
  static constexpr int kAcross = MutualStrips::kAcross, kRows = MutualStrips::kThreadPoints;
  static constexpr int kOwn = MutualStrips::kPoints, kFeatures = kAcross * kWidth;
  static constexpr int kStep =
      MutualStrips::kUnitPoints / (kSharedMemoryIsScarce || sizeof(Real) == 8 ? 2 : 1);
  static constexpr int kWaves = kThreads / kWave, kGroups = kWave / kAcross;
  static constexpr int kWeights = sizeof(Weights) / sizeof(Real);
  // The padding spreads the weights of one own point over the banks.
  static constexpr int kPitch = kOwn + kVectorWidth<Real>;
  // Whether the distances of points with few features may not have been saved.
  static constexpr bool kMayRecompute =
      std::is_same_v<Op, Gradient<Euclidean<float>>> && kFeatures == kMostStripFeatures;

  HIPGRAD_DEVICE MutualTile(const Op& op, const PointArgs& args, const MutualShare& share, int wave)
      : op_(op), args_(args), share_(share), wave_(wave) {}

  HIPGRAD_DEVICE void run(const MutualPanel& panel) {
    fetch(share_.begin);
    load_own();
    for_each_other_sum([&](int index) {
#pragma unroll
      for (auto& sums : staged().step.sums) sums[index] = {};
    });
    auto* other_sums = static_cast<Features*>(panel.other_sums) +
                       share_.first_unit * MutualStrips::kUnitPoints * kAcross;
#pragma unroll 1
    for (int first = share_.begin; first < share_.end;
         first += kStep, other_sums += kStep * kAcross) {
      const bool failed = stage();
      if (first + kStep < share_.end) fetch(first + kStep);
      if constexpr (!Op::kMayFail) block_sync();
      if (!Op::kMayFail || !block_sync_any(failed)) {
        op_.with_constant_p([&](const auto& same) { accumulate<true>(same, first); });
      } else if constexpr (Op::kMayFail) {
        stage_slowly(first);
        block_sync();
        accumulate<false>(op_.wide_range(), first);
      }
      block_sync();
      for_each_other_sum([&](int index) {
        typename Features::Values total{};
#pragma unroll
        for (auto& sums : staged().step.sums) {
#pragma unroll
          for (int e = 0; e < kWidth; ++e) total[e] -= sums[index][e];
          sums[index] = {};
        }
        other_sums[index] = Features::of(total);
      });
    }
    store_own(panel);
  }

 private:
  union Shared {
    struct {
      Features others[kStep * kAcross], sums[kWaves][kStep * kAcross];
      Features own[kMayRecompute ? kOwn * kAcross : kAcross];
      alignas(kVectorBytes) Real weights[kWeights][kStep * kPitch];  // as [other][own]
    } step;
    Features results[kOwn / 2 * kAcross];
  };
  static HIPGRAD_DEVICE Shared& staged() { return shared<Shared>(); }

  // This thread's pairs in a step, as a column of the pair arrays. Adjacent threads read along a
  // row.
  struct Column {
    int row, column, row_step;
  };
  HIPGRAD_DEVICE bool own_is_row() const { return args_.side == Side::kRow; }
  HIPGRAD_DEVICE Column my_column() const {
    const int thread = thread_in_loop();
    return own_is_row() ? Column{thread / kStep, thread % kStep, kThreads / kStep}
                        : Column{0, thread, 1};
  }

  HIPGRAD_DEVICE int lane() const { return threadIdx.x % kAcross; }
  HIPGRAD_DEVICE int group() const { return wave_ * kGroups + threadIdx.x % kWave / kAcross; }
  HIPGRAD_DEVICE bool recomputes() const {
    if constexpr (kMayRecompute) return args_.distance == nullptr && !op_.norm.squared;
    return false;
  }

  template <class F>
  static HIPGRAD_DEVICE void for_each_other_sum(F f) {
    if (threadIdx.x < kStep * kAcross) f(threadIdx.x);
  }

  HIPGRAD_DEVICE void load_own() {
    const Points& points = args_.own;
    const int row = group() * kRows, feature = lane() * kWidth;
    RawValues<Real, kRows * kWidth> raw;
    raw.load(points.data, args_.dtype, [&](auto* source, auto read) {
      source += share_.base[PointProblem::kOwn] + (share_.first_own + row) * points.row_stride +
                (share_.first_feature + feature) * points.feature_stride;
#pragma unroll
      for (int r = 0; r < kRows; ++r, source += points.row_stride) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          read(r * kWidth + e, source + e * points.feature_stride,
               row + r < share_.owns && feature + e < share_.features);
        }
      }
    });
    own_ = raw.widened(args_.dtype);
    block_sync();  // The block's last share may still be reading its results.
    if (!recomputes()) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      staged().step.own[(row + r) * kAcross + lane()] = row_of(own_, r);
  }

  static HIPGRAD_DEVICE Features row_of(const Array<Real, kRows * kWidth>& values, int r) {
    Features vector;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) vector.word[e] = values[r * kWidth + e];
    return vector;
  }

  // Starts the loads of the step whose first other point is `first`. What is missing becomes zero.
  HIPGRAD_DEVICE void fetch(int first) {
    const PointArgs& args = args_in_loop(args_);
    const int others = std::min(share_.end - first, +kStep);
    const int other = thread_in_loop() / kFeatures, feature = thread_in_loop() % kFeatures;
    next_others_.load(args.other.data, args.dtype, [&](auto* source, auto read) {
      constexpr int kDown = kThreads / kFeatures;
      source += share_.base[PointProblem::kOther] + (first + other) * args.other.row_stride +
                (share_.first_feature + feature) * args.other.feature_stride;
#pragma unroll
      for (int b = 0; b < kStep / kDown; ++b, source += kDown * args.other.row_stride)
        read(b, source, other + b * kDown < others && feature < share_.features);
    });

    const Column mine = my_column();
    const uint32_t row = (own_is_row() ? +share_.first_own : first) + mine.row;
    const int column = (own_is_row() ? first : +share_.first_own) + mine.column;
    int present = own_is_row() ? ceil_div(share_.owns - mine.row, kThreads / kStep) : others;
    if (mine.column >= (own_is_row() ? others : +share_.owns)) present = 0;
    if (args.side == Side::kBoth) present = std::min(present, column - static_cast<int>(row));
    // A row of a condensed array is one element shorter than the row before it.
    const uint32_t shrinks = args.side == Side::kBoth ? 1 : 0;
    const int64_t along = column - shrinks * ((uint64_t{row} * (row + 1) >> 1) + 1);
    const auto read_column = [&](const PairLayout& layout, int64_t base) {
      return [&, base](auto* source, auto read) {
        const auto down = static_cast<uint32_t>(layout.row_stride);
        const auto across = static_cast<uint32_t>(layout.column_stride);
        source += base + static_cast<int64_t>(uint64_t{row} * down) + along * across;
        // `stride` is the mean of the first b rows' strides in bytes, as in an arithmetic series.
        const uint32_t half = shrinks * across * (sizeof(*source) / 2);
        uint32_t stride = mine.row_step * down * sizeof(*source) - (2 * row + 1) * half;
        const int count = opaque(present);
#pragma unroll
        for (int b = 0; b < kStep; ++b, stride -= half)
          read(b, element_at(source, opaque(stride), b), b < count);
      };
    };
    next_grads_.load(args.grad, args.dtype,
                     read_column(args.grad_layout, share_.base[PointProblem::kGrad]));
    if (std::is_same_v<Op, Gradient<Manhattan<Real>>> || args.distance == nullptr) return;
    next_distances_.load(args.distance, DType::kFloat32,
                         read_column(args.saved_layout, share_.base[PointProblem::kSaved]));
  }

  // Moves what fetch() loaded to shared memory. Returns whether a weight was out of range.
  HIPGRAD_DEVICE bool stage() {
    auto& step = staged().step;
    const auto others = next_others_.widened(args_.dtype);
#pragma unroll
    for (int b = 0; b < kStep * kFeatures / kThreads; ++b)
      reinterpret_cast<Real*>(step.others)[b * kThreads + threadIdx.x] = others[b];

    const Column mine = my_column();
    const auto grads = next_grads_.widened(args_.dtype);
    auto distances = next_distances_.widened(DType::kFloat32);
    // Failures are counted in an integer. As bools, they would be lane masks in scalar registers.
    int failures = 0;
    if constexpr (kMayRecompute) {
      if (recomputes()) distances = recompute(mine, failures);
    }
    const int next = own_is_row() ? mine.row_step : kPitch;
    int at = own_is_row() ? mine.column * kPitch + mine.row : mine.column;
    op_.with_constant_p([&](const auto& same) {
#pragma unroll
      for (int b = 0; b < kStep; ++b, at += next) {
        bool failed = false;
        const Weights weights = same.weigh({grads[b], distances[b]}, failed);
        failures |= failed ? 1 : 0;
        await_load(failures);
#pragma unroll
        for (int w = 0; w < kWeights; ++w) step.weights[w][at] = weights[w];
      }
    });
    return failures != 0;
  }

  // The Euclidean distances of this thread's pairs, from the points in shared memory.
  HIPGRAD_DEVICE Array<Real, kStep> recompute(const Column& mine, int& failures) const {
    using Four = Vector<Real, 4>;
    const auto* own = reinterpret_cast<const Real*>(staged().step.own);
    const auto* others = reinterpret_cast<const Real*>(staged().step.others);
    const Real* const rows = (own_is_row() ? own : others) + mine.row * kFeatures;
    const Real* const column = (own_is_row() ? others : own) + mine.column * kFeatures;
    block_sync();
    Array<Real, kStep> squares{};
#pragma unroll 1
    for (int feature = 0; feature < share_.features; feature += 4) {
      const Four a = Four::load(column + feature);
#pragma unroll
      for (int b = 0; b < kStep; ++b) {
        const Four other = Four::load(rows + b * mine.row_step * kFeatures + feature);
#pragma unroll
        for (int e = 0; e < 4; ++e) squares[b] = op_.norm.add(squares[b], a[e] - other[e], {});
      }
    }
#pragma unroll
    for (Real& square : squares.item) {
      // After an overflow this is NaN, which weigh() reports.
      const Real distance = square * fast_rsqrt(fmax(square, kSmallest<Real>));
      const bool underflows = (square > 0) & (square < kSmallest<Real> * Real{0x1p26});
      failures |= underflows ? 1 : 0;
      await_load(failures);
      square = distance;
    }
    return squares;
  }

  // The fallback for the rare step that has a weight out of range, written for small code.
  HIPGRAD_DEVICE void stage_slowly(int first) const {
    const PointArgs& args = args_in_loop(args_);
    auto& step = staged().step;
    const int mine = thread_in_loop(), own = share_.first_own + mine;
#pragma unroll 1
    for (int other = 0; other < kStep; ++other) {
      Real weight = 0;
      if (mine < share_.owns && first + other < share_.end &&
          (args.side != Side::kBoth || first + other < own)) {
        auto pair = args.pair<Real, false>(share_.base, own, first + other);
        if (recomputes()) {
          pair.distance = rescaled_norm(0, kFeatures, 1, Real{2}, [&](int64_t feature) {
            return reinterpret_cast<const Real*>(step.own)[mine * kFeatures + feature] -
                   reinterpret_cast<const Real*>(step.others)[other * kFeatures + feature];
          });
        }
        bool failed = false;
        weight = op_.wide_range().weigh(pair, failed)[0];
      }
      step.weights[0][other * kPitch + mine] = weight;
    }
  }

  // Adds the terms of kCount other points, which are kGroups apart.
  template <int kCount, class Chosen>
  HIPGRAD_DEVICE void add_terms(const Chosen& op, int other) {
    auto& step = staged().step;
    Features points[kCount], sums[kCount];
    Vector<Real, kRows> weights[kCount][kWeights];
    const auto index = [&](int u) { return (other + u * kGroups) * kAcross + lane(); };
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      points[u] = step.others[index(u)];
      sums[u] = step.sums[wave_][index(u)];
#pragma unroll
      for (int w = 0; w < kWeights; ++w) {
        weights[u][w] = Vector<Real, kRows>::load(
            &step.weights[w][(other + u * kGroups) * kPitch + group() * kRows]);
      }
    }
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Weights of_pair;
#pragma unroll
        for (int w = 0; w < kWeights; ++w) of_pair[w] = weights[u][w][r];
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          const Real delta = own_[r * kWidth + e] - points[u][e];
          sums_[r * kWidth + e] = op.add_gradient(sums_[r * kWidth + e], of_pair, delta, 0);
          sums[u].word[e] = op.add_gradient(sums[u][e], of_pair, delta, 0);
        }
      }
      step.sums[wave_][index(u)] = sums[u];
    }
  }

  template <bool kUnrolls, class Chosen>
  HIPGRAD_DEVICE void accumulate(const Chosen& op, int first) {
    constexpr int kEach = kStep / kGroups;
    constexpr int kBatch = sizeof(Features) < kVectorBytes && kEach > 1 ? 2 : 1;
    // A wave has kWave own points. It has no pairs past the last point, or below the diagonal.
    const int first_of_wave = wave_ * kWave;
    if (first_of_wave >= share_.owns ||
        (args_.side == Side::kBoth && share_.first_own + first_of_wave + kWave <= first + 1)) {
      return;
    }
    const int others = std::min(share_.end - first, +kStep);
#pragma unroll 1
    for (int turn = 0; turn < kGroups; ++turn) {
      const int mine = (group() + turn) & (kGroups - 1);
      if constexpr (kUnrolls) {
#pragma unroll
        for (int done = 0; done < kStep; done += kBatch * kGroups) {
          if (done > 0 && done >= others) break;
          add_terms<kBatch>(op, mine + done);
        }
      } else {
#pragma unroll 1
        for (int done = 0; done < others; done += kGroups) add_terms<1>(op, mine + done);
      }
      wave_sync();
    }
  }

  // The sums pass through shared memory in two halves, so that adjacent threads store adjacent
  // features whatever the alignment.
  HIPGRAD_DEVICE void store_own(const MutualPanel& panel) const {
    if (panel.own_sums != nullptr) {
      auto* target = static_cast<Features*>(panel.own_sums) +
                     (share_.slot * kOwn + group() * kRows) * kAcross + lane();
#pragma unroll
      for (int r = 0; r < kRows; ++r) target[r * kAcross] = row_of(sums_, r);
      return;
    }
    const PointArgs& args = args_in_loop(args_);
    if (args.sink.data == nullptr) return;
    constexpr int kHalf = kRows / 2;
    const int feature = thread_in_loop() % kFeatures;
    const int64_t first = (share_.entry * args.own.count + share_.first_own) * args.features +
                          share_.first_feature + feature;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      block_sync();
#pragma unroll
      for (int r = 0; r < kHalf; ++r)
        staged().results[(group() * kHalf + r) * kAcross + lane()] =
            row_of(sums_, half * kHalf + r);
      block_sync();
      with_stored<Real>(args.sink.dtype, [&]<class T>(Tag<T>) {
#pragma unroll 1
        for (uint32_t row = thread_in_loop() / kFeatures; row < kOwn / 2;
             row += kThreads / kFeatures) {
          const int own = row / kHalf * kRows + half * kHalf + row % kHalf;
          if (own >= share_.owns || feature >= share_.features) break;
          static_cast<T*>(args.sink.data)[first + own * args.features] =
              narrow<T>(reinterpret_cast<const Real*>(staged().results)[row * kFeatures + feature]);
        }
      });
    }
  }

  const Op& op_;           // NOLINT(*-ref-data-members): It lives within one kernel.
  const PointArgs& args_;  // NOLINT(*-ref-data-members)
  MutualShare share_;
  int wave_;
  Array<Real, kRows * kWidth> own_, sums_{};
  RawValues<Real, kStep> next_grads_, next_distances_;
  RawValues<Real, kStep * kFeatures / kThreads> next_others_;
};

template <class Op, int kWidth>
HIPGRAD_KERNEL(kThreads, 3)
mutual_tiles_kernel(Slice<kThreads> slice, Op op, MutualPanel whole, PointArgs args) {
  const int block = static_cast<int>(slice.wait_for_previous_kernel().index);
  // Waves skip the work that they have no pairs in. Their parts rotate from block to block, so that
  // the rest is spread over the SIMDs.
  const int wave = (wave_id() + block) % (kThreads / kWave);
  const int end = std::min((block + 1) * whole.block_units, whole.units());
#pragma unroll 1
  for (int unit = block * whole.block_units; unit < end;) {
    const MutualPanel& panel = args_in_loop(whole);
    const int plane = unit / panel.plane_units;
    int strip = panel.first_strip;
#pragma unroll 1
    for (int past = strip + panel.strips; past - strip > 1;) {
      const int middle = (strip + past) / 2;
      const bool is_later = panel.first_unit(plane, middle) > unit;
      past = is_later ? middle : past;
      strip = is_later ? strip : middle;
    }
    const int skipped = unit - panel.first_unit(plane, strip);
    const int units = std::min(end - unit, panel.all.units_of(strip) - skipped);
    Digits digits{static_cast<uint32_t>(panel.first_plane + plane)};
    const int64_t first_feature = int64_t{digits.take(panel.planes_per_entry)} * panel.features;
    const int first_own = panel.all.begin(strip);
    const MutualShare share{
        args_in_loop(args).kept.in_less_code(digits.rest),
        digits.rest,
        first_feature,
        count_below(first_feature, args.features, panel.features),
        first_own,
        panel.all.begin(strip + 1) - first_own,
        skipped * MutualStrips::kUnitPoints,
        std::min((skipped + units) * MutualStrips::kUnitPoints, panel.all.others_of(strip)),
        unit,
        panel.slot(block, plane, strip)};
    MutualTile<Op, kWidth>(op, args, share, wave).run(whole);
    unit += units;
  }
}

}  // namespace

void launch_mutual_tiles(const PointProblem& own, const MutualPanel& panel, const Queue& queue) {
  const PointArgs args = PointArgs::of(own, {own.result, own.result_dtype}, queue.limits);
  with_gradient_op(own, [&]<class Op>(const Op& op) {
    with_constant<2, 4>(panel.features / MutualStrips::kAcross, [&]<int kWidth>() {
      if constexpr (!Op::kCostly && kWidth <= kVectorWidth<typename Op::Real>)
        launch<mutual_tiles_kernel<Op, kWidth>>(queue, {panel.blocks(), kThreads}, op, panel, args);
    });
  });
}

}  // namespace hipgrad::hip::distance
