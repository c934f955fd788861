// Sums over pairs on matrix cores, for float32 points with up to 128 features and one column of
// values. No pair is stored.
//
// A block keeps a tile of own points, and loops over one split of the other points. Each step
// multiplies their parts as cdist does, and the epilogue turns the squared distances into weights W
// and adds those up. A gradient is rowsum(W) * a - W b, for which the step multiplies once more.
//
// Both formulas cancel for close pairs. So a squared distance that fails its bound is computed from
// differences. After each segment of the other points, a wave also estimates its gradients' errors.
// If one is too large, it redoes the segment with more terms from differences. "Sums over pairs" in
// docs/error-bounds.md has both checks. The kernel is bound by the matrix cores and by the
// instructions of the epilogue.
#include "hip/common/constants.h"
#include "hip/kernel_sums/tile_gradient.h"
#include "hip/kernel_sums/tile_weights.h"
#include "hip/points/gram_square.h"

namespace hipgrad::hip::kernel_sums {
namespace {

// The most threads of a block, which are those of the widest waves that the build may meet.
constexpr int kMostThreads = kTileRows / kTileSide * (kCopiesAsync ? 32 : 64);

using Walk = OneTile<kTileColumns>;  // K counts the other points.

// Copies the parts and the terms of each step's other points.
template <class Products>
struct Loader {
  using A = StagedTerms;
  using B = typename Products::Operand;

  struct Copies {
    typename Products::Copies parts;
    char* target;
    bool has_terms;
    Vector<float, 4> terms;

    HIPGRAD_DEVICE void commit() {
      parts.commit();
      if (!kCopiesAsync && has_terms) terms.store(reinterpret_cast<float*>(target));
    }
  };

  const TileArgs& all;  // NOLINT(*-ref-data-members): It lives for one segment.
  const Work& work;     // NOLINT(*-ref-data-members)

  HIPGRAD_DEVICE void issue(Copies& copies, const Walk& step, const Stage<A, B>& stage) const {
    const TileArgs& args = args_in_loop(all);
    const int depth = work.depth(step.k), thread = thread_in_loop();
    const Half* parts = args.parts_of(args.other, work.entry, work.first_other(step.k));
    copies.parts.issue(stage.b, TileView<Half>{parts, 2 * args.pitch, depth, args.pitch},
                       args.pitch, depth > 0);
    copies.target = stage.a.data + thread * kVectorBytes;
    copies.has_terms = depth > 0 && thread < int{sizeof(TileTerms)} / kVectorBytes;
    if (!copies.has_terms) return;
    const TileTerms* terms = args.other.terms + int64_t{work.entry} * args.other.entry_tiles +
                             (work.other_tile + step.k / kTileColumns);
    const float* source = reinterpret_cast<const float*>(terms) + thread * kTermsVector;
    if constexpr (kCopiesAsync) {
      copy_async(copies.target, source);
    } else {
      copies.terms = Vector<float, 4>::load(source);
    }
  }
};

// The epilogue. It multiplies too, so that its accumulators take registers only within a step.
template <int kFeatures, bool kGradient, bool kWgmma>
class TileVisitor {
 public:
  using Products = TileProducts<kFeatures, kWgmma>;
  using Operand = typename Products::Operand;

  HIPGRAD_DEVICE TileVisitor(const TileArgs& args, const Work& work)
      : args_(args), work_(work), weights_(args.evaluate.for_entry(work.entry)) {
    if (const int row = threadIdx.x; row < kTileRows) own()[row] = work.load_own(args, row);
    products_.load_own({args.parts_of(args.own, work.entry, work.first_own()), 2 * args.pitch,
                        work.rows, args.pitch},
                       args.pitch);
  }

  // Visits the segment until all its gradients keep the tolerance, and adds it to the outputs.
  HIPGRAD_DEVICE void add_segment(typename Products::Stages stages, bool is_first) {
    has_large_ = false;
#pragma unroll 1
    for (bool passes = false; !passes;) {
      weights_.restart();
      gradient_.restart();
      tile_ = {};
      Loader<Products> loader{args_, work_};
      NoProducts<typename Products::Product> nothing;
      main_loop(stages, Walk{work_.others + (kWgmma ? kTileColumns : 0)}, loader, nothing, *this);
      if (!kGradient) break;
      const bool fails = !gradient_.finish(args_in_loop(args_), work_, own());
      has_large_ |= wave_any(fails);
      passes = !block_sync_any(fails);
    }
    weights_.write(args_in_loop(args_), work_, own(), is_first);
    if (!kGradient) return;
    gradient_.write(
        args_in_loop(args_), work_, own(), is_first,
        [&](float sum, const OwnPoint& point) { return weights_.as_gradient(sum, point); });
  }

  // With WGMMA, the second warpgroup weighs each tile a step late, so that one warpgroup multiplies
  // while the other weighs. The walk then has one more step.
  HIPGRAD_DEVICE void on_operands(const Walk& step, StagedTerms terms, Operand others) {
    if constexpr (kWgmma) {
      const int late = uniform(Products::Product::warpgroup_row() > 0 ? 1 : 0);
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        const int k = step.k - late * kTileColumns;
        if (turn == late) {
          if (step.k < work_.others) find_squares(step.k, terms.get(), others);
        } else if (k >= 0 && k < work_.others) {
          const StagedTerms held = late != 0 ? previous_ : terms;
          add_tile(k, held.get(), {held.data + StagedTerms::kBytes});
          tile_ = {};  // This frees its registers during the gradient's product.
        }
      }
      previous_ = terms;
    } else {
      find_squares(step.k, terms.get(), others);
      add_tile(step.k, terms.get(), others);
    }
  }

 private:
  static HIPGRAD_DEVICE OwnPoint* own() { return Products::Stages::kept().own; }

  // This lane's pairs of a slot that exist, and for which `test(n)` holds.
  template <class Test>
  HIPGRAD_DEVICE Columns pairs_where(int k, int slot, Test test) const {
    const int present = row_of(slot) < work_.rows ? work_.depth(k) - Unit::column(0) : 0;
    return Columns::where([&](int n) { return test(n) && offset_of(n) < present; });
  }

  HIPGRAD_DEVICE void find_squares(int k, const TileTerms& terms, Operand others) {
    typename Products::Tiles high, low;
    products_.multiply_points(others, args_in_loop(args_).pass == Pass::kColumnGradient, high, low);
    Array<PointNorm<float>, kSlots> norms;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) norms[slot] = own()[row_of(slot)].norm;
    Array<float, kSlots> nearest;
    for_each_pair([&](int slot, int n) {
      const PointNorm<float> other{term_at(terms, TileTerms::kHigh, n),
                                   term_at(terms, TileTerms::kLow, n),
                                   term_at(terms, TileTerms::kScale, n)};
      const float square = tile_.squares[slot][n] =
          square_of(norms[slot], other, in_slot(high, slot, n), in_slot(low, slot, n));
      nearest[slot] = n == 0 ? square : fmin(nearest[slot], square);
    });
    // Only a point without parts gives NaN, and its threshold is infinite.
    bool all_pass = true;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      all_pass &= nearest[slot] > norms[slot].least + terms.largest_least;
    tile_.failed = {};
    if (!wave_any(!all_pass)) return;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      tile_.failed[slot] = pairs_where(k, slot, [&](int n) {
        const float least = norms[slot].least + term_at(terms, TileTerms::kLeast, n);
        return !(tile_.squares[slot][n] > least);
      });
      work_.differences<kFeatures>(args_in_loop(args_), k, slot)
          .replace_squares(tile_.failed[slot], tile_.squares[slot]);
    }
  }

  HIPGRAD_DEVICE void add_tile(int k, const TileTerms& terms, Operand others) {
    const TileArgs& args = args_in_loop(args_);
    const int self = count_below(work_.first_other(k) - kTileRows,
                                 work_.first_own() + args.self_offset, kTileRows + kTileColumns) -
                     kTileRows;
    Pairs weights = weights_.add(args.pass, own(), terms, work_.depth(k), self, tile_.squares);
    if constexpr (kGradient) add_gradient(k, terms, weights, others);
  }

  HIPGRAD_DEVICE void add_gradient(int k, const TileTerms& terms, Pairs& weights, Operand others) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Columns direct = tile_.failed[slot];
      if (has_large_) {
        const float large = own()[row_of(slot)].large;
        direct = pairs_where(k, slot, [&](int n) {
          return !(fabs(weights[slot][n]) * size_at(terms, n) <= large) || direct.has(n);
        });
      }
      if (!wave_any(!direct.is_empty())) continue;
      work_.differences<kFeatures>(args_in_loop(args_), k, slot)
          .move_terms(direct, weights[slot], gradient_.totals(slot));
    }
    gradient_.add(terms, weights, others);
  }

  // A tile that has been multiplied and not yet weighed.
  struct Multiplied {
    Pairs squares;
    Array<Columns, kSlots> failed;  // the pairs whose squares came from differences
  };

  const TileArgs& args_;  // NOLINT(*-ref-data-members): It lives for one block.
  const Work& work_;      // NOLINT(*-ref-data-members)
  Products products_;
  TileWeights<kGradient> weights_;
  TileGradient<kFeatures, Products> gradient_;
  bool has_large_ = false;  // whether one of the wave's points has a finite OwnPoint::large
  Multiplied tile_;
  StagedTerms previous_{};
};

template <int kFeatures, bool kGradient, bool kWgmma>
HIPGRAD_KERNEL(kMostThreads, 1)
sum_tiles_kernel(Slice<kMostThreads> slice, typename TileProducts<kFeatures, kWgmma>::Stages stages,
                 TileArgs args) {
  Digits digits{slice.wait_and_group_by_chiplet().index};
  if constexpr (kHasExactMatrixCores && kWgmma == kHasWgmma) {
    Work work;
    work.own_tile = digits.take(args.own_tiles);
    work.layer = digits.rest;
    work.entry = digits.take(args.entries);
    work.rows = count_below(work.first_own(), args.own.count, kTileRows);
    TileVisitor<kFeatures, kGradient, kWgmma> visitor(args, work);
    const uint32_t first = digits.rest * args.tiles_per_split;
#pragma unroll 1
    for (work.other_tile = first;; work.other_tile += kSegment / kTileColumns) {
      const TileArgs& fresh = args_in_loop(args);
      const int64_t end = (int64_t{first} + fresh.tiles_per_split) * kTileColumns;
      work.others = count_below(work.first_other(0), std::min(end, +fresh.other.count), kSegment);
      if (work.others == 0) break;
      visitor.add_segment(stages, work.other_tile == first);
    }
  }
}

}  // namespace

void launch_tiles(const Problem& problem, const Plan& plan, const Outputs& outputs,
                  const TileWorkspace& stored, const Queue& queue) {
  const auto of_side = [](const Side& side, const TileWorkspace::Stored& at) {
    return TileSide{side.points,     side.count, static_cast<const Half*>(at.parts),
                    at.entry_points, at.terms,   at.entry_tiles};
  };
  // A term has a margin of 5 for the worst element.
  constexpr float kTolerance = 2e-5F, kOfTerm = 5 * 5e-7F, kOfRoundings = 6e-7F;
  const TileArgs args{
      .evaluate = Evaluator<float>(problem.kernel),
      .pass = problem.pass,
      .features = problem.features,
      .pitch = static_cast<int>(stored.layout.pitch),
      .own_tiles = static_cast<uint32_t>(ceil_div(problem.own.count, kTileRows)),
      .entries = static_cast<uint32_t>(problem.entries),
      .tiles_per_split = static_cast<uint32_t>(plan.others_per_split / kTileColumns),
      .self_offset = offset_or_none(problem.self_offset),
      .own = of_side(problem.own, stored.own),
      .other = of_side(problem.other, stored.other),
      .error_of_term = kOfTerm / kTolerance,
      .error_of_sum = (2 * queue.limits.matrix_sum_loss + kOfRoundings) / kTolerance,
      .sums = static_cast<float*>(outputs.sums),
      .gradients = static_cast<float*>(outputs.gradients),
      .shifts = static_cast<float*>(outputs.shifts)};
  const bool multiplies = problem.gradients != nullptr && problem.pass != Pass::kStretch;
  constexpr int kFewer = kMostTileFeatures / 2;
  with_constant<kFewer, kMostTileFeatures>(
      problem.features <= kFewer ? kFewer : kMostTileFeatures, [&]<int kFeatures>() {
        with_flag(multiplies, [&](auto gradient) {
          with_flag(plan.has_warpgroups, [&](auto wgmma) {
            const typename TileProducts<kFeatures, wgmma>::Stages stages(queue.limits);
            launch<sum_tiles_kernel<kFeatures, gradient, wgmma>>(
                queue,
                {args.own_tiles * problem.entries * plan.splits,
                 kTileRows / kTileSide * queue.limits.wave_size, stages.shared_bytes()},
                stages, args);
          });
        });
      });
}

}  // namespace hipgrad::hip::kernel_sums
