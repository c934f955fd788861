// Prepares points for the matrix cores: subtracts a common centre or an anchor, splits each
// coordinate into parts, and writes the parts in aligned rows. For the distances it also finds each
// point's norm and its threshold for the error check (see docs/error-bounds.md).
//
// A group of lanes takes one split of one point's features. The kernels are bound by memory.
#include "hip/common/constants.h"
#include "hip/common/indexer.h"
#include "hip/common/parts.h"
#include "hip/common/reduce.h"
#include "hip/points/gram_parts.h"

namespace hipgrad::hip {
namespace {

using Centres = PartsRequest::Centres;

constexpr int kBlock = 256;

// The number of adjacent features that a lane takes at a time.
template <class Real>
constexpr int kWidthOf = 2 * kVectorWidth<Real>;

struct Source {
  Points points;
  Indexer<1> batch;
  Divider by_points;
  bool vectorized;
  int64_t items;  // batch entries x points x splits
  void *parts, *norms;
  const Membership* members;
};

struct Args {
  DType dtype;
  int features, pitch, parts;
  int features_per_split, lanes_log2;
  Divider by_splits;
  // The work in units of a block: that of the first side, of both sides, and of the whole grid.
  uint32_t first_blocks, blocks, grid_blocks;
  Array<Source, 2> sides;
  const void* centres;  // null if the points are not centred
  int64_t centre_stride;
  const int* only_if;
  Anchors anchors;
};

template <class Real>
HIPGRAD_DEVICE Real median(Real a, Real b, Real c) {
  return fmax(fmin(a, b), fmin(fmax(a, b), c));
}

// A thread finds the centre of one feature, as the median of medians of nine sampled points. Any
// centre gives correct results, and this choice stays near the data despite an outlier.
//
// If `only_exact`, centring should not round in the points' own type. A subtraction is exact if its
// operands are within a factor of two of each other, and also if the smaller one has only a few
// bits. So unless all samples are that near the median, the centre is at most twice the least of
// them, and is cut to whole sixteenths of the median's leading bit.
template <class Real>
HIPGRAD_KERNEL(kBlock, 1)
gram_centre_kernel(Slice<kBlock> slice, Source sampled, DType dtype, int features, Divider by_pitch,
                   int64_t count, bool only_exact, const int64_t* lengths, void* centres) {
  const int64_t index = slice.wait_for_previous_kernel().thread();
  if (index >= count) return;
  const auto [entry, feature] = by_pitch(index);
  const Points& points = sampled.points;
  const int64_t first =
      sampled.batch(entry)[0] + (feature < features ? feature : 0) * points.feature_stride;
  const int64_t last =
      lengths != nullptr ? count_below(1, lengths[entry], INT32_MAX) : points.count - 1;
  Real nine[9];
  with_stored<Real>(dtype, [&]<class T>(Tag<T>) {
#pragma unroll
    for (int n = 0; n < 9; ++n)
      nine[n] = widen(static_cast<const T*>(
          points.data)[first + n * std::min(last, points.count - 1) / 8 * points.row_stride]);
  });
  const auto of_three = [&](int n) { return median(nine[n], nine[n + 3], nine[n + 6]); };
  Real centre = median(of_three(0), of_three(1), of_three(2));
  Real most = fabs(centre);
  bool are_near = true;
#pragma unroll
  for (const Real x : nine) {
    most = fmin(most, fmax(centre < 0 ? -2 * x : 2 * x, Real{0}));
    are_near &= fabs(x - centre) <= fmin(fabs(x), fabs(centre));
  }
  const Real unit = power_of_two_below(fabs(centre)) / 16;
  if (only_exact && !are_near) centre = floor(most / unit) * (centre < 0 ? -unit : unit);
  store_as<Real>(centres, dtype, index, feature < features && is_finite(centre) ? centre : 0);
}

// A lane's share of one split of one point.
template <class Real>
struct LaneShare {
  static constexpr int kWidth = kWidthOf<Real>;
  using Values = Array<Real, kWidth>;

  const Args& args;
  const Source& side;
  int64_t item, point, offset;
  const void* centres;
  int64_t centre_offset;
  int begin, end;

  // Groups past the end repeat the last group's work, since the whole wave has to reach the
  // shuffles.
  HIPGRAD_DEVICE LaneShare(const Args& all, Block block)
      : args(all), side(all.sides[block.index < all.first_blocks ? 0 : 1]) {
    if (block.index >= args.first_blocks) block.index -= args.first_blocks;
    item = std::min(block.thread() >> args.lanes_log2, side.items - 1);
    const Divider::Result of_split = args.by_splits(item),
                          of_point = side.by_points(of_split.quotient);
    point = of_split.quotient;
    offset = side.batch(of_point.quotient)[0] + of_point.remainder * side.points.row_stride;
    centres = args.centres;
    centre_offset = of_point.quotient * args.centre_stride;
    begin = static_cast<int>(of_split.remainder) * args.features_per_split;
    end = std::min(begin + args.features_per_split, args.pitch);
    begin += (threadIdx.x & (lanes() - 1)) * kWidth;

    const Anchors& anchors = args.anchors;
    const int64_t layer =
        of_point.quotient * anchors.splits + (anchors.splits > 1 ? of_split.remainder : 0);
    if (anchors.count(layer) == 1) return;
    const int anchor = side.members[layer * side.points.count + of_point.remainder].anchor;
    centres = anchors.coordinates;
    centre_offset = (of_point.quotient * kMostAnchors + anchor) * args.pitch;
  }

  HIPGRAD_DEVICE int lanes() const { return 1 << args.lanes_log2; }

  // Calls `f(first, values)` for each of this lane's runs of kWidth features. `first` is the run's
  // first feature, and `values` are its centred coordinates.
  template <class F>
  HIPGRAD_DEVICE void for_each(F f) const {
    with_stored<Real>(args.dtype, [&]<class T>(Tag<T>) {
#pragma unroll 1
      for (int first = begin; first < end; first += kWidth << args.lanes_log2) {
        Values shift{};
        if (centres != nullptr)
          shift = Vector<T, kWidth>::load(static_cast<const T*>(centres) + centre_offset + first)
                      .values();
        Values values = load<T>(first);
        const int present = args.features - first;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) values[e] = e < present ? values[e] - shift[e] : 0;
        f(first, values);
      }
    });
  }

  template <class T>
  HIPGRAD_DEVICE Values load(int first) const {
    const T* source = static_cast<const T*>(side.points.data) + offset;
    const int present = args.features - first;
    if (side.vectorized && present >= kWidth)
      return Vector<T, kWidth>::load(source + first).values();
    Values values{};
    if (present <= 0) return values;
    // Past the end, the last coordinate is read again, so that no branch separates the loads.
    const T* next = source + first * side.points.feature_stride;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      values[e] = widen(*next);
      if (e + 1 < present) next += side.points.feature_stride;
    }
    return values;
  }

  template <class Part>
  HIPGRAD_DEVICE void store(int part, int first, const Vector<Part, kWidth>& vector) const {
    vector.store(static_cast<Part*>(side.parts) + (point * args.parts + part) * args.pitch + first);
  }

  HIPGRAD_DEVICE void store(const PointNorm<Real>& norm) const {
    if ((threadIdx.x & (lanes() - 1)) == 0) static_cast<PointNorm<Real>*>(side.norms)[item] = norm;
  }
};

// A launch that is usually not needed has a small grid, whose blocks loop over the work.
template <class F>
HIPGRAD_DEVICE void for_each_block(Block first, const Args& args, F f) {
  if (args.only_if != nullptr && *args.only_if == 0) return;
#pragma unroll 1
  for (uint32_t index = first.index; index < args.blocks; index += args.grid_blocks)
    f(Block{index});
}

// Each part is the remainder after subtracting the earlier parts, rounded to bfloat16.
HIPGRAD_KERNEL(kBlock, 6) gram_bfloat16_parts_kernel(Slice<kBlock> slice, Args args) {
  const LaneShare<float> share(args, slice.wait_for_previous_kernel());
  share.for_each([&](int first, auto rest) {
#pragma unroll 1
    for (int part = 0; part < args.parts; ++part)
      share.store(part, first, take_rounded<BFloat16>(rest));
  });
}

HIPGRAD_DEVICE void write_float64_parts(const Args& args, Block block) {
  const LaneShare<double> share(args, block);
  constexpr double kLeast = 1e-280, kMost = 1e300;  // as kLeastSquare and kMostSquare
  double norm = 0, largest = 0;
  share.for_each([&](int first, const auto& values) {
    share.store(0, first, Vector<double, kWidthOf<double>>::of(values));
#pragma unroll
    for (const double value : values.item) {
      norm += value * value;
      largest = fmax(largest, fabs(value));
    }
  });
  if (share.side.norms == nullptr) return;
  norm = reduce_lanes(norm, share.lanes(), Plus{});
  largest = reduce_lanes(largest, share.lanes(), Max{});
  // float64 sums round to nearest, so their error grows as the square root of their length.
  const double least_share =
      (8 + sqrtf(static_cast<float>(args.features_per_split))) * 0x1p-53 / 1e-12;
  const double least = largest > 0 ? least_share * norm + kLeast : -kSmallest<double>;
  share.store({norm, 0, 1, norm < kMost ? least : kInfinity<double>});
}

HIPGRAD_KERNEL(kBlock, 4)
gram_float64_parts_kernel(Slice<kBlock> slice, Args args) {
  for_each_block(slice.wait_for_previous_kernel(), args,
                 [&](Block block) { write_float64_parts(args_in_loop(args), block); });
}

// Each point is scaled by a power of two, to a norm between about 2^11 and 2^12. With two parts,
// the first is the scaled point rounded to integers, whose products the matrix cores sum exactly.
template <int kParts>
HIPGRAD_DEVICE void write_float16_parts(const Args& args, Block block, float allowed,
                                        SumLoss loss) {
  const LaneShare<float> share(args, block);
  constexpr int kWidth = kWidthOf<float>;
  constexpr float kRoundoff = 0x1p-24F;
  float norm = kLeastSquare, largest = 0;
  share.for_each([&](int /*first*/, const auto& values) {
#pragma unroll
    for (const float value : values.item) {
      norm += value * value;
      largest = fmax(largest, fabs(value));
    }
  });
  norm = reduce_lanes(norm, share.lanes(), Plus{});
  largest = reduce_lanes(largest, share.lanes(), Max{});
  const bool fits = norm < kMostSquare;
  // The factor is 0.515 and not 0.5, so that the norm stays under 2^12 after rounding to integers.
  const float bound = fmax(0.515F * norm * fast_rsqrt(norm), largest);
  const float scale = power_of_two_below(bound) * 0x1p-10F;
  const float inverse = inverse_of_power_of_two(scale);

  // kCarried and kCarriedLast sum the running squared norms of the first and the second part over
  // the matrix instructions, which take 16 features each. The features within a group of 32 may be
  // added in any order, so each counts from the start of its group.
  enum : uint8_t { kHigh, kLow, kLost, kCarried, kCarriedLast };
  const auto instructions_from = [&](int first) {
    const int count = 2 * (ceil_div(share.end, 32) - first / 32);
    // With two parts, a group takes six instructions on the second accumulator. The first two have
    // only the smallest product, so a third of the feature's own group is not counted.
    return static_cast<float>(count) - (kParts == 2 ? 2.0F / 3 : 0);
  };
  Array<float, 5> sums{};
  share.for_each([&](int first, auto rest) {
#pragma unroll
    for (float& value : rest.item) value = fits ? value * inverse : 0;
    const auto whole = kParts == 2 ? take_integers(rest) : Array<float, kWidth>{};
    const auto last = take_rounded<Half>(rest);
    if (kParts == 2) share.store(0, first, Vector<Half, kWidth>::of(whole));
    share.store(kParts - 1, first, last);
    float high = 0, of_last = 0;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      high += kParts == 2 ? whole[e] * whole[e] : last[e] * last[e];
      sums[kLost] += rest[e] * rest[e];
      if (kParts == 1) continue;
      sums[kLow] += last[e] * fma(2.0F, whole[e], last[e]);
      of_last += last[e] * last[e];
    }
    sums[kHigh] += high;
    sums[kCarried] += high * instructions_from(first);
    sums[kCarriedLast] += of_last * instructions_from(first);
  });
  sums = reduce_lanes(sums, share.lanes(), Plus{});

  // `representation_error` is the representation error: how far the sum of the parts is from the
  // centred point. `truncated` is the truncation error: this point's share of what the matrix
  // cores' sums can lose from a squared distance. docs/error-bounds.md calls them e and c.
  const float representation_error = sqrt(sums[kLost]) + kRoundoff * sqrt(sums[kHigh]);
  const float reach = representation_error / allowed;
  const float truncated = loss.of_first * sums[kCarried] + loss.of_second * sums[kCarriedLast];
  const float least = (2 * reach * reach + truncated / allowed) * scale * scale + kLeastSquare;
  const float low = (kParts == 2 ? sums[kLow] * scale : representation_error) * scale;
  if (!fits) return share.store({norm, 0, 0, kInfinity<float>});
  if (largest == 0) return share.store({0, 0, 0, -kSmallest<float>});
  share.store({sums[kHigh] * scale * scale, low, scale, least});
}

template <int kParts>
HIPGRAD_KERNEL(kBlock, 5)
gram_float16_parts_kernel(Slice<kBlock> slice, Args args, float allowed, SumLoss loss) {
  for_each_block(slice.wait_for_previous_kernel(), args, [&](Block block) {
    write_float16_parts<kParts>(args_in_loop(args), block, allowed, loss);
  });
}

// Launches the kernels that find centres and anchors, and returns the arguments and the grid for
// the parts.
std::pair<Args, Grid> begin_parts(const PartsLayout& layout, const PartsRequest& request,
                                  bool only_exact, void* workspace, const Queue& queue) {
  char* const base = static_cast<char*>(workspace);
  const int64_t features_per_split = request.features_per_split;
  const int64_t splits = ceil_div(layout.features, features_per_split);
  const int width = 2 * kVectorBytes / size_of(real_of(layout.dtype));
  const int lanes =
      power_of_two_for(ceil_div(std::min(features_per_split, layout.pitch), width), kMinWave);
  const auto source = [&](int side) {
    Dims<1> distinct = strides_of<1>(layout.batch, {side});
    std::erase_if(distinct, [](const Dim<1>& dim) { return dim.stride[0] == 0; });
    const Points& points = layout.points[side];
    const int64_t count = layout.entries[side] * points.count;
    return Source{
        points,
        Indexer<1>(distinct, queue.limits),
        Divider(points.count, count, queue.limits),
        is_vectorized(points, 0, kVectorBytes / size_of(layout.dtype), layout.dtype, 0, distinct),
        layout.same && side == 1 ? 0 : count * splits,
        base + layout.parts_at[side],
        base + layout.norms_at[side],
        request.anchors.members[side]};
  };
  const Array<Source, 2> sides{source(0), source(1)};
  const auto blocks = [&](int side) { return ceil_div(sides[side].items * lanes, kBlock); };
  constexpr int64_t kBlocksPerUnit = 4;
  const int64_t all = blocks(0) + blocks(1);
  const int64_t grid =
      request.only_if != nullptr ? std::min(all, kBlocksPerUnit * queue.limits.compute_units) : all;
  if (request.centres == Centres::kFind) {
    const int sampled = layout.sampled_side;
    with_real(layout.dtype, [&]<class Real>(Tag<Real>) {
      const int64_t count = layout.centres * layout.pitch;
      launch<gram_centre_kernel<Real>>(queue, {ceil_div(count, kBlock), kBlock}, sides[sampled],
                                       layout.dtype, static_cast<int>(layout.features),
                                       Divider(layout.pitch, count, queue.limits), count,
                                       only_exact, request.lengths[sampled], workspace);
    });
  }
  const void* centres = request.centres != Centres::kNone ? base : nullptr;
  if (request.anchors.is_planned) launch_find_anchors(layout, request, centres, queue);
  return {Args{layout.dtype, static_cast<int>(layout.features), static_cast<int>(layout.pitch),
               layout.format.count, static_cast<int>(features_per_split), log2_of(lanes),
               Divider(splits, std::max(sides[0].items, sides[1].items), queue.limits),
               static_cast<uint32_t>(blocks(0)), static_cast<uint32_t>(all),
               static_cast<uint32_t>(grid), sides, centres, layout.centres > 1 ? layout.pitch : 0,
               request.only_if, request.anchors},
          Grid{grid, kBlock}};
}

}  // namespace

void launch_parts_for_distances(const PartsLayout& layout, const PartsRequest& request,
                                void* workspace, const Queue& queue) {
  const bool only_exact = size_of(layout.dtype) == 2 && layout.format.count == 1;
  const auto [args, grid] = begin_parts(layout, request, only_exact, workspace, queue);
  const auto loss = SumLoss::of(
      layout.format, std::min(request.features_per_split, layout.features), queue.limits);
  if (layout.dtype == DType::kFloat64) return launch<gram_float64_parts_kernel>(queue, grid, args);
  with_constant<1, 2>(layout.format.count, [&, args = args, grid = grid]<int kParts>() {
    launch<gram_float16_parts_kernel<kParts>>(queue, grid, args, request.allowed, loss);
  });
}

// bfloat16 points have no common centre, because their single part is exact and their tolerance is
// wide.
void launch_parts_for_gradient(const PartsLayout& layout, const Anchors& anchors, void* workspace,
                               const Queue& queue) {
  constexpr int kFeaturesPerSplit = 256;  // one round of a group's loads, or two of float64
  const Centres centres = layout.dtype == DType::kBFloat16 ? Centres::kNone : Centres::kFind;
  auto [args, grid] = begin_parts(layout,
                                  {.features_per_split = kFeaturesPerSplit,
                                   .allowed = 1,
                                   .centres = centres,
                                   .anchors = anchors},
                                  false, workspace, queue);
  for (Source& side : args.sides.item) side.norms = nullptr;
  layout.dtype == DType::kFloat64 ? launch<gram_float64_parts_kernel>(queue, grid, args)
                                  : launch<gram_bfloat16_parts_kernel>(queue, grid, args);
}

}  // namespace hipgrad::hip
