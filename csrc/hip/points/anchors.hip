// Chooses the anchors of each layer, and gives each point to one of them (anchors.h).
//
// To choose, a block compares 64 sampled points on 32 of their features. On most data few pairs are
// close, and both kernels end there. To assign, 32 lanes compute a point's distance from each
// anchor. The first kernel is bound by latency, and the second by the L1 cache.
#include <cmath>

#include "hip/common/indexer.h"
#include "hip/points/gram_parts.h"
#include "hip/points/pair_sums.h"

namespace hipgrad::hip {
namespace {

using Use = Anchors::Use;

constexpr int kAnchorThreads = 512, kAnchorLanes = kMinWave;
constexpr int kAnchorTeams = kAnchorThreads / kAnchorLanes;
constexpr int kSamples = 64, kSampleLanes = kAnchorThreads / kSamples, kRun = 4;
static_assert(kMostAnchors == kAnchorLanes);

// Anchors pay from about one close pair in a hundred on.
constexpr int kLeastClosePairs = 20;
// Pairs are "near" up to twice the distance. Around tight clusters few more are, but points that
// fill two or more dimensions have at least four times as many, and gain nothing from anchors.
constexpr int kMostNearPerClose = 3;
// With this many samples in clusters, those that are close to no other probably have clusters too.
constexpr int kMostlyClustered = 40;
// Gaps are loose bounds, which suit only queries that have a cluster.
constexpr int kClusteredForBounds = 48;
// A point joins an anchor that leaves it at most this share of its squared norm.
constexpr float kMostResidual = 0.125F;
// The squared norm of an anchor is far below that of a point which is too large for parts.
constexpr float kMostAnchorSquare = 1e30F;

struct AnchorArgs {
  DType dtype;
  int features, pitch, features_per_split;
  Array<Points, 2> sides;  // The second has no points if it repeats the first.
  Indexer<2> batch;
  Array<bool, 2> vectorized;
  const void* centres;  // null for the origin
  Anchors anchors;
  bool only_exact;  // whether a residual must fit the points' own type
};

// One layer's features of one side, and of the anchors.
struct AnchorLayer {
  const AnchorArgs& args;  // NOLINT(*-ref-data-members): It lives for one block.
  int64_t entry;
  int begin, features;

  HIPGRAD_DEVICE AnchorLayer(const AnchorArgs& all, uint32_t layer)
      : args(all),
        entry(layer / all.anchors.splits),
        begin(static_cast<int>(layer % all.anchors.splits) * all.features_per_split),
        features(std::min(all.features - begin, +all.features_per_split)) {}

  HIPGRAD_DEVICE const Points& points(int side) const { return args.sides[side]; }
  HIPGRAD_DEVICE int64_t point_at(int side, int64_t point) const {
    const auto base = args.batch(entry);
    return (side == 0 ? base[0] : base[1]) + point * points(side).row_stride +
           begin * points(side).feature_stride;
  }
  HIPGRAD_DEVICE int64_t anchor_at(int anchor) const {
    return (entry * kMostAnchors + anchor) * args.pitch + begin;
  }

  HIPGRAD_DEVICE PairOfRows point_and_anchor(int side, int64_t offset, int anchor) const {
    return {args.dtype, points(side).data, args.anchors.coordinates,
            offset,     anchor_at(anchor), points(side).feature_stride,
            1,          features,          args.vectorized[side]};
  }
  HIPGRAD_DEVICE PairOfRows two_points(int side, int64_t a, int64_t b) const {
    const Points& both = points(side);
    return {args.dtype,
            both.data,
            both.data,
            a,
            b,
            both.feature_stride,
            both.feature_stride,
            features,
            args.vectorized[side]};
  }
  HIPGRAD_DEVICE PairOfRows two_anchors(int a, int b) const {
    const void* both = args.anchors.coordinates;
    return {args.dtype, both, both, anchor_at(a), anchor_at(b), 1, 1, features, true};
  }

  template <class Real>
  HIPGRAD_DEVICE Real centre(int feature) const {
    return args.centres == nullptr
               ? 0
               : load_as<Real>(args.centres, args.dtype, entry * args.pitch + begin + feature);
  }
};

struct Sample {
  int64_t offset;
  int partner;   // the first other sample that it is close to, or kSamples
  int close;     // the number of such samples
  int near;      // the same for near samples, with the close ones
  bool follows;  // whether it is close or equal to an earlier sample
  float square, to_partner;
};

struct Samples {
  // The padding keeps the rows that a wave reads in different banks.
  Vector<float, kRun> runs[kSamples][kSampleLanes + 1];
  Sample item[kSamples];
  int of_anchor[kMostAnchors];

  struct Totals {
    int close_pairs, near_pairs, clustered;
  };

  HIPGRAD_DEVICE Totals totals() const {
    const int lane = threadIdx.x % kAnchorLanes;
    Array<int, 3> sums{};
#pragma unroll
    for (int n = 0; n < kSamples; n += kAnchorLanes) {
      const Sample& sample = item[n + lane];
      sums = Plus{}(sums, {{sample.close, sample.near, sample.close > 0 ? 1 : 0}});
    }
    sums = reduce_lanes<kAnchorLanes>(sums, Plus{});
    return {sums[0] / 2, sums[1] / 2, sums[2]};
  }

  HIPGRAD_DEVICE bool need_anchors(Use use) const {
    const Totals all = totals();
    return all.close_pairs >= kLeastClosePairs &&
           all.near_pairs <= kMostNearPerClose * all.close_pairs &&
           (use != Use::kBounds || all.clustered >= kClusteredForBounds);
  }
};

// Compares all samples on a few runs of features. Equal points cancel in a distance, but they have
// no weight in a gradient, and the neighbours skip their copies.
template <class Real>
HIPGRAD_DEVICE void compare_samples(const AnchorLayer& layer, int side, int64_t count,
                                    Samples& samples) {
  const int own = threadIdx.x / kSampleLanes, lane = threadIdx.x % kSampleLanes;
  // Multiples of the golden ratio are evenly spread, and fall in step with no period of the data.
  const uint32_t position = own * 0x9e3779b9U;
  const int64_t offset = layer.point_at(side, position * static_cast<uint64_t>(count) >> 32);
  const Points& points = layer.points(side);
  Array<float, kRun> run;
  float square = 0;
#pragma unroll
  for (int e = 0; e < kRun; ++e) {
    const int feature = std::min(lane * layer.features / kSampleLanes + e, layer.features - 1);
    run[e] = static_cast<float>(
        load_as<Real>(points.data, layer.args.dtype, offset + feature * points.feature_stride) -
        layer.centre<Real>(feature));
    square += run[e] * run[e];
  }
  square = reduce_lanes<kSampleLanes>(square, Plus{});
  samples.runs[own][lane] = Vector<float, kRun>::of(run);
  if (lane == 0) samples.item[own].square = square;
  block_sync();

  Array<float, kSamples / kSampleLanes> apart{};
#pragma unroll 2
  for (int r = 0; r < kSampleLanes; ++r) {
    const auto mine = samples.runs[own][r];
#pragma unroll
    for (int n = 0; n < kSamples / kSampleLanes; ++n) {
      const auto theirs = samples.runs[n * kSampleLanes + lane][r];
#pragma unroll
      for (int e = 0; e < kRun; ++e) apart[n] += (mine[e] - theirs[e]) * (mine[e] - theirs[e]);
    }
  }
  const Anchors& anchors = layer.args.anchors;
  int first = kSamples, partner = kSamples, close = 0, near = 0;
#pragma unroll
  for (int n = kSamples / kSampleLanes - 1; n >= 0; --n) {
    const int other = n * kSampleLanes + lane;
    const float most = other == own ? 0 : anchors.closeness * (square + samples.item[other].square);
    if (apart[n] < most) first = other;
    if (apart[n] == 0 && anchors.use != Use::kDistances) continue;
    if (apart[n] < 4 * most) ++near;
    if (!(apart[n] < most)) continue;
    partner = other;
    ++close;
  }
  const auto least = [](int a, int b) { return std::min(a, b); };
  first = reduce_lanes<kSampleLanes>(first, least);
  partner = reduce_lanes<kSampleLanes>(partner, least);
  close = reduce_lanes<kSampleLanes>(close, Plus{});
  near = reduce_lanes<kSampleLanes>(near, Plus{});
  if (lane == 0) {
    Sample& sample = samples.item[own];
    sample.offset = offset;
    sample.partner = partner;
    sample.close = close;
    sample.near = near;
    sample.follows = first < own;
  }
  block_sync();
}

// Points can be close on a few features by chance, so each sample is compared with its partner once
// more, on all features. Anchor 0 must have been written.
template <class Real>
HIPGRAD_DEVICE void confirm_samples(const AnchorLayer& layer, int side, Samples& samples) {
#pragma unroll 1
  for (int own = threadIdx.x / kAnchorLanes; own < kSamples; own += kAnchorTeams) {
    Sample& sample = samples.item[own];
    const int64_t partner = samples.item[sample.partner % kSamples].offset;
    const auto square = static_cast<float>(
        squared_distance<Real>(layer.point_and_anchor(side, sample.offset, 0), true, kAnchorLanes));
    const auto apart = static_cast<float>(squared_distance<Real>(
        layer.two_points(side, sample.offset, partner), sample.partner < kSamples, kAnchorLanes));
    if (threadIdx.x % kAnchorLanes > 0) continue;
    if (!(apart < 2 * layer.args.anchors.closeness * square)) sample.close = 0;
    sample.follows |= !(square > kLeastSquare && square < kMostAnchorSquare);
    sample.to_partner = apart;
  }
  block_sync();
}

// Takes the first sample of each cluster, and then maybe samples that are close to no other.
// Returns the number of anchors.
HIPGRAD_DEVICE int pick_anchors(Samples& samples) {
  const bool takes_single = samples.totals().clustered >= kMostlyClustered;
  int count = 1;
#pragma unroll 1
  for (int turn = 0; turn < (takes_single ? 2 : 1) * kSamples && count < kMostAnchors; ++turn) {
    const Sample& sample = samples.item[turn % kSamples];
    if (sample.follows || (sample.close > 0) != (turn < kSamples)) continue;
    if (threadIdx.x == 0) samples.of_anchor[count] = turn % kSamples;
    ++count;
  }
  block_sync();
  return count;
}

// A subtraction is exact if its operands are within a factor of two of each other. So for exact
// residuals, an anchor has zeros in place of the coordinates that are not far above the spread of
// its cluster.
template <class Real>
HIPGRAD_DEVICE void write_anchors(const AnchorLayer& layer, int side, int count,
                                  const Samples& samples) {
  constexpr float kLeastSpreads = 10;
  const AnchorArgs& args = layer.args;
  const Points& points = layer.points(side);
#pragma unroll 1
  for (int anchor = 1 + threadIdx.x / kAnchorLanes; anchor < count; anchor += kAnchorTeams) {
    const Sample& sample = samples.item[samples.of_anchor[anchor]];
    const float apart = (sample.close > 0 ? sample : samples.item[samples.of_anchor[1]]).to_partner;
    const float least =
        args.only_exact ? kLeastSpreads * sqrt(apart / static_cast<float>(layer.features)) : 0;
#pragma unroll 4
    for (int f = threadIdx.x % kAnchorLanes; f < layer.features; f += kAnchorLanes) {
      const auto x =
          load_as<Real>(points.data, args.dtype, sample.offset + f * points.feature_stride);
      store_as<Real>(args.anchors.coordinates, args.dtype, layer.anchor_at(anchor) + f,
                     fabs(x) < least ? 0 : x);
    }
  }
}

template <class Real>
HIPGRAD_KERNEL(kAnchorThreads, 1)
choose_anchors_kernel(Slice<kAnchorThreads> slice, int side, const int64_t* lengths,
                      AnchorArgs args) {
  const uint32_t index = slice.wait_for_previous_kernel().index;
  const AnchorLayer layer(args_in_loop(args), index);
  const Anchors& anchors = layer.args.anchors;
  auto& samples = shared<Samples>();
  int64_t points = layer.points(side).count;
  if (lengths != nullptr) points = count_below(0, lengths[layer.entry], static_cast<int>(points));
  compare_samples<Real>(layer, side, points, samples);
  if (threadIdx.x == 0) anchors.counts[index] = 1;
  if (!samples.need_anchors(anchors.use)) return;

#pragma unroll 1
  for (int f = threadIdx.x; f < layer.features; f += kAnchorThreads)
    store_as(anchors.coordinates, args.dtype, layer.anchor_at(0) + f, layer.centre<Real>(f));
  block_sync();
  confirm_samples<Real>(layer, side, samples);
  if (!samples.need_anchors(anchors.use)) return;
  const int count = pick_anchors(samples);
  if (threadIdx.x == 0) anchors.counts[index] = count;
  write_anchors<Real>(layer, side, count, samples);
  // A gradient reads whole vectors of the anchors.
  if (const int f = layer.features + threadIdx.x % kAnchorLanes;
      anchors.use == Use::kGradient && f < args.pitch) {
    for (int anchor = threadIdx.x / kAnchorLanes; anchor < count; anchor += kAnchorTeams)
      store_as<Real>(anchors.coordinates, args.dtype, layer.anchor_at(anchor) + f, 0);
  }
  if (anchors.use == Use::kGradient) return;
  block_sync();

  // Rows a and count - 1 - a of the lower triangle together have count + 1 pairs.
  Real* const squares =
      static_cast<Real*>(anchors.squares) + int64_t{index} * kMostAnchors * kMostAnchors;
  const int pairs = ceil_div(count, 2) * (count + 1);
#pragma unroll 1
  for (int first = 0; first < pairs; first += kAnchorTeams) {
    const int pair = std::min<int>(first + threadIdx.x / kAnchorLanes, pairs - 1);
    const int row = pair / (count + 1), column = pair % (count + 1);
    const int a = column <= row ? row : count - 1 - row,
              b = column <= row ? column : column - row - 1;
    const Real square = squared_distance<Real>(layer.two_anchors(a, b), true, kAnchorLanes);
    if (threadIdx.x % kAnchorLanes == 0)
      squares[a * kMostAnchors + b] = squares[b * kMostAnchors + a] = square;
  }
}

// Whether a point's residual fits bfloat16. All lanes of a wave must call this.
template <class Real>
HIPGRAD_DEVICE bool has_exact_residual(const PairOfRows& pair) {
  if constexpr (sizeof(Real) == 8) {
    return true;
  } else {
    return sums_of_pair<float, 1>(pair, true, kAnchorLanes, [](auto& inexact, float a, float b) {
             inexact[0] += (bit_cast<uint32_t>(a - b) & 0xffff) != 0 ? 1 : 0;
           })[0] == 0;
  }
}

// `error` is the relative error of a squared distance from an anchor, over the allowed error.
template <class Real>
HIPGRAD_KERNEL(kAnchorThreads, 2)
assign_anchors_kernel(Slice<kAnchorThreads> slice, uint32_t blocks_per_layer, Real error,
                      AnchorArgs args) {
  Digits digits{slice.wait_for_previous_kernel().index};
  const int64_t block = digits.take(blocks_per_layer), index = digits.rest;
  const int count = args.anchors.counts[index], lane = threadIdx.x % kAnchorLanes;
  if (count == 1) return;
  const int64_t rows = args.sides[0].count, all = rows + args.sides[1].count;
#pragma unroll 1
  for (int64_t first = block * kAnchorTeams; first < all;
       first += blocks_per_layer * kAnchorTeams) {
    const AnchorLayer layer(args_in_loop(args), digits.rest);
    const Anchors& anchors = layer.args.anchors;
    // Teams past the end repeat the last point, since the whole wave has to reach the shuffles.
    const int64_t item = std::min(first + threadIdx.x / kAnchorLanes, all - 1);
    const int side = item < rows ? 0 : 1;
    const int64_t point = item - side * rows, offset = layer.point_at(side, point);

    // Lane k keeps the squared distance from anchor k.
    Real mine = 0, to_centre = 0, least = 0;
    int nearest = 0;
#pragma unroll 1
    for (int anchor = 0; anchor < count; ++anchor) {
      const Real square =
          squared_distance<Real>(layer.point_and_anchor(side, offset, anchor), true, kAnchorLanes);
      if (anchor == 0) to_centre = square, least = kMostResidual * square;
      if (anchor == lane) mine = square;
      if (square < least) least = square, nearest = anchor;
    }
    if (args.only_exact && !has_exact_residual<Real>(layer.point_and_anchor(side, offset, nearest)))
      nearest = 0;
    const Real residual = nearest > 0 ? least : to_centre;

    const bool is_other = lane < count && lane != nearest && anchors.use != Use::kGradient;
    CrossTerm<Real> term{};
    Real lowest = kInfinity<Real>;  // the cross term less its rounding error
    if (is_other) {
      constexpr Real kUnderflow = sizeof(Real) == 4 ? kLeastSquare : 1e-280;
      const Real half =
          static_cast<const Real*>(
              anchors.squares)[(index * kMostAnchors + nearest) * kMostAnchors + lane] /
          2;
      const Real value = mine - residual - half;
      const Real rounding = error * (mine + residual + half) + kUnderflow;
      lowest = value - rounding;
      term = {value, rounding - value * Real{kCrossTermShare}};
      if (!is_finite(lowest)) term = {0, kInfinity<Real>}, lowest = -kInfinity<Real>;
    }
    const int64_t points = layer.points(side).count;
    if (anchors.use == Use::kDistances && lane < count) {
      static_cast<CrossTerm<Real>*>(
          anchors.cross_terms[side])[(index * kMostAnchors + lane) * points + point] = term;
    }
    // One float16 part is within 2^-10 of a residual, which can take 2^-8 of its squared norm from
    // the squared distance of two residuals. A point whose squares overflow needs no gap.
    const auto gap =
        static_cast<float>(-reduce_lanes<kAnchorLanes>(-lowest, Max{}) - residual * Real{0x1p-8});
    if (lane == 0) {
      anchors.members[side][index * points + point] = {nearest, static_cast<float>(residual),
                                                       is_finite(gap) ? gap : 0};
    }
  }
}

}  // namespace

void launch_find_anchors(const PartsLayout& layout, const PartsRequest& request,
                         const void* centres, const Queue& queue) {
  const Anchors& anchors = request.anchors;
  const int64_t features = anchors.splits > 1 ? request.features_per_split : layout.features;
  const int width = kVectorBytes / size_of(layout.dtype);
  const auto is_aligned = [&](int side) {
    return is_vectorized(layout.points[side], 0, width, layout.dtype, side, layout.batch);
  };
  AnchorArgs args{layout.dtype,
                  static_cast<int>(layout.features),
                  static_cast<int>(layout.pitch),
                  static_cast<int>(features),
                  {{layout.points[0], layout.points[1]}},
                  Indexer<2>(layout.batch, queue.limits),
                  {{is_aligned(0), is_aligned(1)}},
                  centres,
                  anchors,
                  layout.format.part == DType::kBFloat16 && layout.format.count == 1};
  const int sampled = layout.sampled_side;
  const int64_t layers = layout.entries[0] * anchors.splits;

  // A lane adds up its vectors in turn. The other roundings are those of a difference, within a
  // vector, over the lanes, and of the cross terms. A gap then gives its last bits to its anchor.
  const double roundings = 20 + static_cast<double>(features) / (kAnchorLanes * width);
  const double error = layout.dtype == DType::kFloat64 ? roundings * 0x1p-53 / 1e-12
                       : anchors.use == Use::kBounds   ? roundings * 0x1p-24 + 0x1p-16
                                                       : roundings * 0x1p-24 / request.allowed;
  with_real(layout.dtype, [&]<class Real>(Tag<Real>) {
    launch<choose_anchors_kernel<Real>>(queue, {layers, kAnchorThreads}, sampled,
                                        request.lengths[sampled], args);
    if (layout.same) args.sides[1].count = 0;
    const int64_t blocks =
        std::min(ceil_div(args.sides[0].count + args.sides[1].count, kAnchorTeams),
                 ceil_div(int64_t{2} * queue.limits.compute_units, layers));
    launch<assign_anchors_kernel<Real>>(queue, {layers * blocks, kAnchorThreads},
                                        static_cast<uint32_t>(blocks), static_cast<Real>(error),
                                        args);
  });
}

}  // namespace hipgrad::hip
