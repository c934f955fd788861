// Sums over pairs on the FMA units, for points with few features. With kFeatures = 0, the same
// kernel computes the gradient of a stored chunk of squared distances instead.
//
// A thread keeps a few own points and their sums in registers. All threads of a block loop over the
// same other points, which are staged in shared memory. When it reads points, the kernel is bound
// by instruction throughput: it takes two instructions for each pair and feature, and three in a
// gradient. When it reads a chunk of distances, it is bound by memory bandwidth.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/kernel_sums/evaluate.h"
#include "hip/points/point_loader.h"

namespace hipgrad::hip::kernel_sums {
namespace {

constexpr int kStaged = kThreads;  // other points in shared memory at once
constexpr int kFoldStages = 4;     // stages between two steps of the compensated summation

template <class Real>
struct Args {
  Evaluator<Real> evaluate;
  int features, columns, gradients_per_point;
  bool stretches;  // whether the pass is kStretch
  uint32_t tiles, entries;
  Matrix scales;  // present if each feature has its own scale
  int64_t others_per_split, self_offset;
  Side own, other;
  Real *chunk, *sums, *gradients, *shifts;
};

template <class R, int kFeatureCount, int kColumnCount, Pass kPass, bool kBiased, bool kGaussian>
class Visitor {
 public:
  using Real = R;
  static constexpr int kFeatures = kFeatureCount, kColumns = kColumnCount;
  static constexpr int kOwn =
      Registers::of(kFeatures, kColumns, kPass, sizeof(Real), kGaussian).points;
  static constexpr int kBlocks = kOwn * (kFeatures + kColumns) * sizeof(Real) <= 80 ? 4 : 2;
  // With a bias, the columns' values are ones, and are not read.
  static constexpr int kValues = kBiased && kPass != Pass::kColumnGradient ? 0 : kColumns;
  static constexpr int kOwnValues = is_gradient(kPass) && !(kBiased && kValues > 0) ? kColumns : 0;
  // A point is stored as its coordinates, then its level if there is a bias, and then its values.
  // The level is a base-4 exponent: a column's bias, or a row's shift.
  static constexpr int kLevel = kFeatures, kFirstValue = kLevel + kBiased;
  template <int kValueCount>
  using PointWith = Array<Real, std::max(kFeatures + kBiased + kValueCount, 1)>;
  using Point = PointWith<kValues>;
  static constexpr int kWidth = kVectorWidth<Real>,
                       kVectors = ceil_div(kFeatures + kBiased + kValues, kWidth);
  using Staged = Array<Vector<Real, kWidth>, kVectors>;
  using Scales = Array<Vector<Real, kWidth>, std::max(ceil_div(kFeatures, kWidth), 1)>;

  // `scales` is in shared memory. The barrier of the first stage() makes it readable.
  HIPGRAD_DEVICE Visitor(const Args<Real>& args, int64_t entry, int64_t first_own,
                         int64_t first_result, Scales& scales)
      : args_(args),
        scales_(scales),
        evaluate_(args.evaluate.for_entry(entry)),
        entry_(entry),
        first_own_(first_own),
        first_result_(first_result),
        owned_(count_below(first_own, args.own.count, kOwn * kThreads)) {
#pragma unroll
    for (int o = 0; o < kOwn; ++o)
      own_[o] =
          load<true, kOwnValues>(args_in_loop(args), first_own + std::min(slot(o), owned_ - 1));
    if (const int f = threadIdx.x; is_scaled() && f < kFeatures)
      scales[f / kWidth].word[f % kWidth] =
          read<Real>(args.scales, entry, 0, std::min(f, args.features - 1));
    if constexpr (kGaussian) {
      const auto shared_by_wave = [](float x) {
        return bit_cast<float>(uniform(bit_cast<uint32_t>(x)));
      };
      const Real scale = evaluate_.scale = shared_by_wave(evaluate_.scale);
      const bool has_square = scale > 1e-15F && scale < 1e15F;
      first_rate_ = shared_by_wave(has_square ? 1 : scale);
      rate_ = shared_by_wave((has_square ? scale * scale : scale) * (-kRate / 2));
      needs_slow_path_ = !has_square;
#pragma unroll
      for (int o = 0; o < kOwn && kDoublesShifts && !own_is_column(); ++o)
        needs_slow_path_ |= !is_finite(2 * own_[o][kLevel]);
    }
  }

  HIPGRAD_DEVICE bool is_idle() const { return wave_id() * kWave >= owned_; }

  template <bool kIsOwn, int kValueCount>
  HIPGRAD_DEVICE PointWith<kValueCount> load(const Args<Real>& args, int64_t row) const {
    const Side& side = kIsOwn ? args.own : args.other;
    PointWith<kValueCount> point{};
    const auto load_row = [&]<int kFirst, int kCount>(const Matrix& matrix, int present) {
      if constexpr (kCount > 0) {
        PointLoader<Real, kCount> loader;
        loader.issue(static_cast<const Real*>(matrix.data) + entry_ * matrix.entry_stride +
                         row * matrix.row_stride,
                     matrix.column_stride, present);
        const auto loaded = loader.point();
#pragma unroll
        for (int e = 0; e < kCount; ++e) point[kFirst + e] = loaded[e];
      }
    };
    load_row.template operator()<0, kFeatures>(side.points, args.features);
    load_row.template operator()<kFirstValue, kValueCount>(side.values, args.columns);
    if constexpr (kBiased && kIsOwn == (kPass == Pass::kColumnGradient)) {
      point[kLevel] = read<Real>(side.level, entry_, row, 0) * kLog4e<Real>;
      // A bias of -inf masks its point out, even if the coordinates are NaN or infinite.
#pragma unroll
      for (int f = 0; f < kFeatures; ++f)
        point[f] = point[kLevel] == -kInfinity<Real> ? 0 : point[f];
    } else if constexpr (kOnline) {
      point[kLevel] = kNoShift<Real>;
    } else if constexpr (kBiased) {
      point[kLevel] = read<Real>(side.level, entry_, row, 0);
      const Real sum = read<Real>(side.level, entry_, row, 1);
      point[kFirstValue] = sum == 0 ? 0 : fast_divide(point[kFirstValue], sum);
    }
    return point;
  }

  // Each thread of the block stores one point in shared memory. Returns whether any of the staged
  // points needs the slow path, because twice its shift is not finite.
  static HIPGRAD_DEVICE bool stage(const Point& point, Staged& staged) {
    block_sync();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Array<Real, kWidth> values{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (v * kWidth + e < kFeatures + kBiased + kValues) values[e] = point[v * kWidth + e];
      }
      staged[v] = Vector<Real, kWidth>::of(values);
    }
    if constexpr (kDoublesShifts && own_is_column())
      return block_sync_any(!is_finite(2 * point[kLevel]));
    block_sync();
    return false;
  }

  // Adds the terms of `count` staged points, the first of which has index `first` on the other
  // side.
  HIPGRAD_DEVICE void visit(const Staged* staged, int64_t first, int count, bool needs_slow_path) {
    // Staged point j is excluded from the sum of the own point in slot `self + j`.
    const int self = count_below(args_.self_offset + first_own_ - kStaged, first,
                                 2 * kStaged + kOwn * kThreads) -
                     kStaged;
    const int64_t pitch = args_.own.count;
    Real* const chunk =
        kFeatures == 0 ? args_.chunk + (entry_ * args_.other.count + first) * pitch + first_own_
                       : nullptr;
#pragma unroll 1
    for (int begin = 0; begin < count; begin += kBatch) {
      const int end = std::min(begin + kBatch, count);
      const bool plain = !needs_slow_path && !needs_slow_path_ && end - begin == kBatch &&
                         (self + end <= 0 || self + begin >= kOwn * kThreads);
      if (plain && visit_batch(staged + begin, chunk + (kFeatures == 0 ? begin * pitch : 0)))
        continue;
#pragma unroll 1
      for (int j = begin; j < end; ++j) {
        Real* const row = chunk + (kFeatures == 0 ? j * pitch : 0);
        add<true>(staged[j], read_chunk(row), row, self + j);
      }
    }
  }

  // Takes one step of each compensated sum, or finishes it if this is the `last`. The totals are
  // kept in the outputs in global memory, which leaves more registers for the points. Only the
  // online softmax pass keeps its totals in registers, because it has to rescale them.
  HIPGRAD_DEVICE void fold_sums(bool first, bool last) {
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      const Args<Real>& args = args_in_loop(args_);
      const int64_t point = first_result_ + o * kThreads + thread_in_loop();
      if (slot(o) >= owned_) continue;
      if constexpr (kOnline) {
        fold(online_totals_[o], sums_[o][0]);
        if (!last) continue;
        args.sums[point] = online_totals_[o] + sums_[o][0];
        args.shifts[point] = own_[o][kLevel];
      } else {
        if (kHasSums && args.sums != nullptr)
          update(args.sums + point * args.columns, args.columns, sums_[o], first, last, {1, 1});
        const int count = args.gradients_per_point;
        if (kHasGradients && args.gradients != nullptr)
          update(args.gradients + point * count, count, gradients_[o], first, last,
                 {2 * common_factor(o) * evaluate_.scale, evaluate_.scale});
      }
    }
  }

 private:
  static constexpr bool kGradient = is_gradient(kPass), kOnline = kPass == Pass::kOnline;
  static constexpr bool kHasSums = !kGradient || kPass == Pass::kColumnGradient;
  static constexpr bool kHasGradients = kGradient && kFeatures > 0;
  static constexpr int kGradients = kFeatures == 0 || kPass == Pass::kStretch ? 1 : kFeatures;
  // The fast path computes 4^(exponent + shift) as 2^fma(exponent, 2, 2 * shift), which needs no
  // extra instruction to square the power. This works only if twice the shift is finite.
  static constexpr bool kDoublesShifts = kGaussian && kBiased && kGradient;
  static constexpr Real kRate = kBiased ? kLog4e<Real> : kLog2e<Real>;
  using Squares = Array<Real, kOwn>;
  // Two factors for a finished sum. They are applied one after the other, because their product may
  // be out of range.
  using Factors = Array<Real, 2>;

  static constexpr bool own_is_column() { return kPass == Pass::kColumnGradient; }
  static HIPGRAD_DEVICE int slot(int o) { return o * kThreads + threadIdx.x; }
  HIPGRAD_DEVICE bool is_scaled() const {
    return !kGaussian && kFeatures > 0 && args_.scales.data != nullptr;
  }

  // Returns the factor that all of an own point's gradient terms share, which is therefore left out
  // of the inner loop. The terms are those of the gradient with respect to the squared radii.
  HIPGRAD_DEVICE Real common_factor(int o) const {
    return (kGaussian ? Real{-0.5} : 1) * (kOwnValues == 1 ? own_[o][kFirstValue] : 1);
  }

  // Updates a row of totals in global memory. All loads are issued before the first store, because
  // otherwise each load would have to wait for the preceding store.
  template <size_t kCount>
  static HIPGRAD_DEVICE void update(Real* row, int count, Array<Real, kCount>& recent, bool first,
                                    bool last, Factors factors) {
    const int stored = first ? 0 : count;
    if (!last) factors = {1, 1};
    Array<Real, kCount> totals;
#pragma unroll
    for (int e = 0; e < int{kCount}; ++e) totals[e] = e < stored ? row[e] : 0;
#pragma unroll
    for (int e = 0; e < int{kCount}; ++e) {
      fold(totals[e], recent[e]);
      const Real total = totals[e] * factors[0] * factors[1];
      if (e < count) row[e] = total;
    }
  }

  HIPGRAD_DEVICE Squares read_chunk(const Real* row) const {
    Squares squares{};
#pragma unroll
    for (int o = 0; o < kOwn && kFeatures == 0; ++o)
      squares[o] = row[std::min(slot(o), owned_ - 1)];
    return squares;
  }

  // The fast path for one batch of other points. It uses the online softmax of Milakov and
  // Gimelshein with lazy rescaling: the shifts stay fixed for the whole batch. If a sum then grows
  // too large, the function restores the sums and returns false, and the caller repeats the batch
  // on the slow path.
  HIPGRAD_DEVICE bool visit_batch(const Staged* staged, Real* chunk) {
    // With many columns, unrolling over two points would take all of CDNA's registers.
    constexpr int kUnrolled = !kGaussian                    ? (kFeatures > 0       ? 1
                                                               : sizeof(Real) == 4 ? 8
                                                                                   : 2)
                              : kFeatures + kColumns <= 4   ? 8
                              : kColumns > 4 && kWave == 64 ? 1
                                                            : 2 * kWideUnroll;
    constexpr Real kMostGrowth = 1 << 16;
    const auto before = sums_;
    const int64_t pitch = kFeatures == 0 ? args_.own.count : 0;
#pragma unroll 1
    for (int first = 0; first < kBatch; first += kUnrolled) {
      Array<Squares, kUnrolled> squares;
#pragma unroll
      for (int j = 0; j < kUnrolled; ++j) squares[j] = read_chunk(chunk + (first + j) * pitch);
#pragma unroll
      for (int j = 0; j < kUnrolled; ++j) {
        if (kFeatures > 0 && (kFeatures > 3 || kColumns > 4 || kWave == 32)) limit_scheduling();
        add<false>(staged[first + j], squares[j], chunk + (first + j) * pitch, -1);
      }
    }
    bool in_range = true;
#pragma unroll
    for (int o = 0; o < kOwn && kOnline; ++o) in_range &= fabs(sums_[o][0]) < kMostGrowth;
    if (!in_range) sums_ = before;
    return in_range;
  }

  // If a term is the largest so far, adopts that term's shift, `wanted`, and rescales the sums.
  HIPGRAD_DEVICE void lower_shift(int o, Real wanted) {
    Real& shift = own_[o][kLevel];
    if (!(wanted < shift)) return;
    const Real next = fmax(wanted, -kNoShift<Real>), rescale = power_of_four(next - shift);
    online_totals_[o] *= rescale;
    sums_[o][0] *= rescale;
    shift = next;
  }

  // Adds one staged point's terms to the sums of all own points. On the slow path (kSlowPath), the
  // own point in slot `left_out` skips the staged point, the shifts are updated after every term,
  // and scales and shifts may have any magnitude. The fast and slow paths round an exponent
  // identically.
  template <bool kSlowPath>
  HIPGRAD_DEVICE void add(const Staged& staged, Squares squares, Real* chunk_row, int left_out) {
    const auto other = unpacked(staged);
    Array<Array<Real, std::max(kFeatures, 1)>, kOwn> deltas;
    // AMD's compiler would spill registers if it could hoist the scales out of the loop over the
    // points, or the differences out of the branch below. args_in_loop() prevents both.
    const auto measure = [&](auto scaled) {
      const auto point = scaled ? unpacked(args_in_loop(staged)) : other;
      const auto scales = unpacked(scaled ? args_in_loop(scales_) : scales_);
#pragma unroll
      for (int o = 0; o < kOwn; ++o) {
#pragma unroll
        for (int f = 0; f < kFeatures; ++f) {
          deltas[o][f] = own_[o][f] - point[f];
          const Real delta = scaled ? deltas[o][f] * scales[f] : deltas[o][f];
          squares[o] = f == 0 ? delta * delta : fma(delta, delta, squares[o]);
        }
      }
    };
    is_scaled() ? measure(std::true_type{}) : measure(std::false_type{});
    Array<Real, kOwn> gradient_terms{};
    Array<Terms<Real>, kOwn> terms;
    if constexpr (!kGaussian) terms = evaluate_(squares);
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      if (kSlowPath && slot(o) == left_out) {
        if (kFeatures == 0 && kGradient && slot(o) < owned_) chunk_row[slot(o)] = 0;
        continue;
      }
      if constexpr (kGaussian) terms[o] = {1, kSlowPath ? squares[o] * first_rate_ : squares[o], 1};
      Real power;
      if constexpr (kBiased) {
        if constexpr (kSlowPath && kOnline) terms[o].exponent = online_exponent(terms[o]);
        const Real exponent =
            fma(terms[o].exponent, rate_, own_is_column() ? own_[o][kLevel] : other[kLevel]);
        if constexpr (kSlowPath && kOnline)
          lower_shift(o, kGaussian ? -exponent : shift_for(exponent, terms[o].factor));
        const Real shift = own_is_column() ? other[kLevel] : own_[o][kLevel];
        power = kDoublesShifts && !kSlowPath ? power_of_two(fma(exponent, Real{2}, 2 * shift))
                : kGaussian                  ? power_of_four(exponent + shift)
                                             : shifted_power(exponent, shift);
      } else {
        power = power_of_two(terms[o].exponent * rate_);
      }
      const Real weight = terms[o].factor * power;
      Real gradient_term = terms[o].slope * power;
      if constexpr (kValues == 1) {
        gradient_term *= other[kFirstValue];
      } else if constexpr (kOwnValues > 1) {
        Real dot = own_[o][kFeatures] * other[kFeatures];
#pragma unroll
        for (int c = kFeatures + 1; c < kFeatures + kColumns; ++c)
          dot = fma(own_[o][c], other[c], dot);
        gradient_term *= dot;
      }
#pragma unroll
      for (int c = 0; c < kColumns && kHasSums; ++c)
        sums_[o][c] =
            kValues == 0 ? sums_[o][c] + weight : fma(weight, other[kFirstValue + c], sums_[o][c]);
      gradient_terms[o] = gradient_term;
      if (kFeatures == 0 && kGradient && slot(o) < owned_)
        chunk_row[slot(o)] = gradient_term * common_factor(o);
    }
    if constexpr (kHasGradients) {
      const auto add_each = [&](int count, auto factors_of) {
#pragma unroll
        for (int o = 0; o < kOwn; ++o) {
          if (kSlowPath && slot(o) == left_out) continue;
#pragma unroll
          for (int f = 0; f < kGradients; ++f) {
            if (f >= count) break;
            const Factors factors = factors_of(gradient_terms[o], deltas[o][f], squares[o], f);
            gradients_[o][f] = fma(factors[0], factors[1], gradients_[o][f]);
          }
        }
      };
      if (kGaussian ? kPass != Pass::kStretch : !args_.stretches) {
        add_each(kGradients, [](Real term, Real delta, Real, int) { return Factors{term, delta}; });
      } else if (is_scaled()) {
        const auto scales = unpacked(args_in_loop(scales_));
        add_each(kGradients, [&](Real term, Real delta, Real, int f) {
          return Factors{term * delta * scales[f], delta};
        });
      } else {
        // A pair whose weight is 0 must add 0, and not NaN, even if its squared distance overflows.
        add_each(1, [](Real term, Real, Real square, int) {
          return Factors{term, static_cast<Real>(fmin(square, kLargest<Real>))};
        });
      }
    }
  }

  // Reads whole vectors from shared memory. Copied as one wide Vector, a point takes more of CDNA's
  // registers.
  template <size_t kCount>
  static HIPGRAD_DEVICE auto unpacked(const Array<Vector<Real, kWidth>, kCount>& vectors) {
    Array<Real, kCount * kWidth> elements;
#pragma unroll
    for (int v = 0; v < int{kCount}; ++v) {
      const auto vector = vectors[v];
#pragma unroll
      for (int e = 0; e < kWidth; ++e) elements[v * kWidth + e] = vector[e];
    }
    return elements;
  }

  const Args<Real>& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const Scales& scales_;    // NOLINT(*-ref-data-members)
  Evaluator<Real> evaluate_;
  // `rate_` converts a term's exponent to base 2 or 4. The Gaussian path also folds the squared
  // scale into `rate_`. If that square is out of range, `rate_` holds one factor of the scale, and
  // `first_rate_` holds the other, which is applied first.
  Real rate_ = kRate, first_rate_ = 1;
  bool needs_slow_path_ = false;
  int64_t entry_, first_own_, first_result_;
  int owned_;
  Array<PointWith<kOwnValues>, kOwn> own_;
  Array<Array<Real, kColumns>, kOwn> sums_{};
  Array<Array<Real, kGradients>, kOwn> gradients_{};
  Array<Real, kOwn> online_totals_{};
};

template <class V>
HIPGRAD_KERNEL(kThreads, V::kBlocks)
visit_pairs_kernel(Slice<kThreads> slice, Args<typename V::Real> args) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const int64_t first_own = int64_t{digits.take(args.tiles)} * V::kOwn * kThreads;
  const int64_t first_result = digits.rest * args.own.count + first_own;
  const int64_t entry = digits.take(args.entries), begin = digits.rest * args.others_per_split;
  const int64_t end = std::min(begin + args.others_per_split, args.other.count);
  struct Shared {
    Array<typename V::Staged, kStaged> points;
    typename V::Scales scales;
  };
  auto& [staged, scales] = shared<Shared>();
  V visitor(args, entry, first_own, first_result, scales);
  int stages = 0;
#pragma unroll 1
  for (int64_t first = begin; first < end; first += kStaged) {
    const int count = count_below(first, end, kStaged);
    const auto point = visitor.template load<false, V::kValues>(
        args_in_loop(args), first + std::min<int>(threadIdx.x, count - 1));
    const bool needs_slow_path = V::stage(point, staged[threadIdx.x]);
    if (visitor.is_idle()) continue;
    visitor.visit(staged.item, first, count, needs_slow_path);
    const bool last = first + kStaged >= end;
    if (++stages % kFoldStages == 0 || last) visitor.fold_sums(stages <= kFoldStages, last);
  }
}

template <class Real>
Args<Real> args_of(const Problem& problem, const Plan& plan, const Outputs& outputs,
                   int64_t tiles) {
  const auto array = [](void* data) { return static_cast<Real*>(data); };
  return {.evaluate = Evaluator<Real>(problem.kernel),
          .features = problem.features,
          .columns = problem.columns,
          .gradients_per_point = problem.gradients_per_point(),
          .stretches = problem.pass == Pass::kStretch,
          .tiles = static_cast<uint32_t>(tiles),
          .entries = static_cast<uint32_t>(problem.entries),
          .scales = problem.kernel.scales_each_feature ? problem.kernel.scales : Matrix{},
          .others_per_split = plan.others_per_split,
          .self_offset = offset_or_none(problem.self_offset),
          .own = problem.own,
          .other = problem.other,
          .chunk = array(problem.chunk),
          .sums = array(outputs.sums),
          .gradients = array(outputs.gradients),
          .shifts = array(outputs.shifts)};
}

template <class Real, int kFeatures, int kColumns, Pass kPass, bool kBiased>
void launch_pass(const Problem& problem, const Plan& plan, const Outputs& outputs,
                 const Queue& queue) {
  const auto start = [&]<class V>(Tag<V>) {
    const int64_t tiles = ceil_div(problem.own.count, V::kOwn * kThreads);
    launch<visit_pairs_kernel<V>>(queue, {tiles * problem.entries * plan.splits, kThreads},
                                  args_of<Real>(problem, plan, outputs, tiles));
  };
  if constexpr (kFeatures > 0 && sizeof(Real) == 4 &&
                Registers::of(kFeatures, kColumns, kPass, 4, true).columns == kColumns) {
    if (is_gaussian(problem))
      return start(Tag<Visitor<Real, kFeatures, kColumns, kPass, kBiased, true>>{});
  }
  // One general kernel computes all gradients. A bias makes the rows differ from the columns.
  constexpr Pass kGeneral = !is_gradient(kPass) || kPass == Pass::kColumnGradient ? kPass
                            : kBiased ? Pass::kRowGradient
                                      : Pass::kColumnGradient;
  start(Tag<Visitor<Real, kFeatures, kColumns, kGeneral, kBiased, false>>{});
}

template <class Real, int kFeatures, int kColumns, bool kBiased>
void launch_shape(const Problem& problem, const Plan& plan, const Outputs& outputs,
                  const Queue& queue) {
  const auto start = [&]<Pass kPass>() {
    launch_pass<Real, kFeatures, kColumns, kPass, kBiased>(problem, plan, outputs, queue);
  };
  // For a chunk of distances, only the column gradient is instantiated. Its result, the gradient
  // with respect to the squared radii, serves both the rows and the columns.
  if constexpr (kFeatures > 0) {
    constexpr Pass kForward = kBiased ? Pass::kOnline : Pass::kProduct;
    if (problem.pass == kForward) return start.template operator()<kForward>();
    if (problem.pass == Pass::kRowGradient) return start.template operator()<Pass::kRowGradient>();
    if (problem.pass == Pass::kStretch) return start.template operator()<Pass::kStretch>();
  }
  start.template operator()<Pass::kColumnGradient>();
}

}  // namespace

void launch_visit(const Problem& problem, const Plan& plan, const Outputs& outputs,
                  const Queue& queue) {
  const Registers registers = Registers::of(problem);
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    with_constant<0, 3, 8, 16, 32>(registers.features, [&]<int kFeatures>() {
      if constexpr (fits_registers(kFeatures,
                                   sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64)) {
        if (problem.other.level.data != nullptr)
          return launch_shape<Real, kFeatures, 1, true>(problem, plan, outputs, queue);
        with_constant<1, 4, kMostColumns>(registers.columns, [&]<int kColumns>() {
          if constexpr (kColumns == 1 || (kFeatures > 0 && (kColumns != 4 || sizeof(Real) == 4)))
            launch_shape<Real, kFeatures, kColumns, false>(problem, plan, outputs, queue);
        });
      }
    });
  });
}

}  // namespace hipgrad::hip::kernel_sums
