// The gradients of the neighbours' distances with respect to the queries or the gallery.
//
// A thread takes one feature of one query, and loops over that query's neighbours. The kernel is
// bound by the gather of the neighbours' rows. For the queries' gradient, each thread sums its own
// terms.
//
// For the cosine, a first kernel finds the inverse norm of each query and of each of its
// neighbours.
//
// The gallery's gradient is a scatter-add, as is the gradient of broadcast queries. It is summed in
// fixed point, because integer atomics give the same bits in any order. A first pass counts each
// row's terms and finds their largest exponent, and these two numbers set the scale of the row's
// 64-bit sums. A term that is not finite is not added, but sets flags for its element.
#include "hip/common/indexer.h"
#include "hip/neighbours/strategies.h"
#include "hip/points/norms.h"

namespace hipgrad::hip::neighbours {
namespace {

using Sum = unsigned long long;  // the type that atomicAdd() takes

enum class Pass : uint8_t { kSum, kMeasure, kScatter };

struct Args {
  DType dtype;
  int k;
  bool of_gallery;
  int64_t coordinates;  // the number of queries in all batch entries, times the features
  Points queries, gallery;
  const void *grad, *distances;
  const int64_t* indices;
  void* result;
  RowScale* scales;
  Sum* sums;
  int* flags;
  void* inverse_norms;  // [query][k + 1], where the last is that of the query itself
  Divider by_features, by_queries;
  Indexer<3> batch;
};

template <class Real>
struct FixedPoint {
  static constexpr int kFraction = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;

  static HIPGRAD_DEVICE int exponent_of(Real term) {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    return static_cast<int>(bit_cast<Bits>(fabs(term)) >> kFraction);
  }

  // Returns the exponent of the fixed-point scale, which keeps any sum of a row's terms under 2^62.
  static HIPGRAD_DEVICE int shift(RowScale scale) {
    const int headroom =
        FixedPoint<float>::exponent_of(static_cast<float>(static_cast<uint32_t>(scale.terms))) -
        126;
    return 61 - headroom - (scale.exponent - kBias);
  }
};

// Each element of a scatter has two flags, for a term of +inf and for one of -inf. A NaN sets both.
constexpr int kPlusInfinity = 1, kMinusInfinity = 2;

HIPGRAD_DEVICE int flags_at(int64_t element) {
  return static_cast<int>(element % kFlagsPerWord) * 2;
}

// The inverse of a norm, as two factors that are both in range.
template <class Real>
struct alignas(2 * sizeof(Real)) InverseNorm {
  Real power_of_two, rest;

  HIPGRAD_DEVICE Real times(Real x) const { return x * power_of_two * rest; }
};

// One feature of one query and one of its neighbours.
template <class Real>
struct Edge {
  int64_t query, number;
  Real of_query, of_point, grad, distance;
};

// A slope's term() is an edge's share of the gradient that is wanted.
template <class Norm>
struct MinkowskiSlope {
  using Real = typename Norm::Real;

  Norm norm;

  HIPGRAD_DEVICE Real term(const Args& args, const Edge<Real>& edge) const {
    const auto slope = in_wide_range(norm);
    const Real term =
        slope.add_gradient(0, slope.weigh(edge.grad, edge.distance), edge.of_query - edge.of_point);
    return args.of_gallery ? -term : term;
  }
};

template <class RealType>
struct AngularSlope {
  using Real = RealType;

  HIPGRAD_DEVICE Real term(const Args& args, const Edge<Real>& edge) const {
    const Real own = args.of_gallery ? edge.of_point : edge.of_query;
    const Real other = args.of_gallery ? edge.of_query : edge.of_point;
    const auto* inverses = static_cast<const InverseNorm<Real>*>(args.inverse_norms);
    if (inverses == nullptr) return -edge.grad * other;
    const int64_t of_query = edge.query * (args.k + 1) + args.k,
                  of_point = edge.number + edge.query;
    const auto of_own = inverses[args.of_gallery ? of_point : of_query];
    const auto of_other = inverses[args.of_gallery ? of_query : of_point];
    const Real across = fma(1 - edge.distance, of_own.times(own), -of_other.times(other));
    return edge.grad * across * of_own.rest * of_own.power_of_two;
  }
};

// A team of lanes takes a row. The inverse norm of a zero row is 0, so its pairs have no gradient.
template <class Real>
HIPGRAD_KERNEL(kBlock, 4)
inverse_norms_kernel(Slice<kBlock> slice, int64_t count, int lanes_log2, Divider by_rows,
                     Args args) {
  const int64_t thread = slice.wait_for_previous_kernel().thread();
  const int64_t item = std::min(thread >> lanes_log2, count - 1);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
  const auto [query, rank] = by_rows(item);
  const auto [entry, own_row] = args.by_queries(query);
  const bool is_query = rank == args.k;
  const Points points = is_query ? args.queries : args.gallery;
  const int64_t row = is_query ? own_row : args.indices[item - query];
  const auto base = args.batch(entry);
  const int64_t first = (is_query ? base[0] : base[1]) + row * points.row_stride;
  const int64_t features = row >= 0 && row < points.count ? args.by_features.divisor() : 0;
  const auto at = [&](int64_t f) {
    return load_as<Real>(points.data, args.dtype, first + f * points.feature_stride);
  };
  Real largest = kSmallest<Real>, total = 0, recent = 0;
  for (int64_t f = lane; f < features; f += lanes) largest = fmax(largest, fabs(at(f)));
  const Real scale =
      1 / power_of_two_below(fmin(reduce_lanes(largest, lanes, Max{}), kLargest<Real> / 4));
  for (int64_t f = lane; f < features; f += lanes) {
    const Real scaled = at(f) * scale;
    recent = fma(scaled, scaled, recent);
    fold(total, recent);
  }
  const Real square = reduce_lanes(total + recent, lanes, Plus{});
  if (lane == 0 && thread >> lanes_log2 < count)
    static_cast<InverseNorm<Real>*>(args.inverse_norms)[item] = {
        scale, square == 0 ? 0 : 1 / sqrt(square)};
}

template <class Slope>
HIPGRAD_KERNEL(kBlock, 4)
neighbour_gradient_kernel(Slice<kBlock> slice, Slope slope, Pass pass, Args args) {
  const int64_t index = slice.wait_for_previous_kernel().thread();
  using Real = typename Slope::Real;
  if (index >= args.coordinates) return;
  const auto [query, feature] = args.by_features(index);
  const auto [entry, row] = args.by_queries(query);
  const auto base = args.batch(entry);
  const Real own = load_as<Real>(
      args.queries.data, args.dtype,
      base[0] + row * args.queries.row_stride + feature * args.queries.feature_stride);
  const int64_t others = base[1] + feature * args.gallery.feature_stride;

  Real total = 0, recent = 0;
#pragma unroll 1
  for (int64_t edge = query * args.k; edge < (query + 1) * args.k; ++edge) {
    const int64_t point = args.indices[edge];
    if (point < 0 || point >= args.gallery.count) continue;
    const Real other =
        load_as<Real>(args.gallery.data, args.dtype, others + point * args.gallery.row_stride);
    const Real distance =
        args.distances != nullptr ? static_cast<const Real*>(args.distances)[edge] : 0;
    const Real term = slope.term(
        args, {query, edge, own, other, load_as<Real>(args.grad, args.dtype, edge), distance});
    if (pass == Pass::kSum) {
      recent += term;
      fold(total, recent);
      continue;
    }
    const int64_t target = base[2] + (args.of_gallery ? point : row);
    RowScale& scale = args.scales[target];
    if (pass == Pass::kMeasure) {
      const int exponent = is_finite(term) ? FixedPoint<Real>::exponent_of(term) : 0;
      if (exponent > scale.exponent) atomicMax(&scale.exponent, exponent);
      if (feature == 0) atomicAdd(&scale.terms, 1);
      continue;
    }
    const int64_t element = target * args.by_features.divisor() + feature;
    if (is_finite(term)) {
      atomicAdd(args.sums + element,
                static_cast<Sum>(llrint(ldexp(term, FixedPoint<Real>::shift(scale)))));
    } else {
      const int flags = (term < 0 ? 0 : kPlusInfinity) | (term > 0 ? 0 : kMinusInfinity);
      atomicOr(args.flags + element / kFlagsPerWord, flags << flags_at(element));
    }
  }
  if (pass == Pass::kSum) store_as(args.result, args.dtype, index, total + recent);
}

HIPGRAD_KERNEL(kBlock, 4) clear_sums_kernel(Slice<kBlock> slice, Sum* words, int64_t count) {
  const int64_t index = slice.wait_for_previous_kernel().thread();
  if (index < count) words[index] = 0;
}

template <class Real>
HIPGRAD_KERNEL(kBlock, 4)
unscale_sums_kernel(Slice<kBlock> slice, int64_t count, Args args) {
  const int64_t index = slice.wait_for_previous_kernel().thread();
  if (index >= count) return;
  const RowScale scale = args.scales[args.by_features(index).quotient];
  Real sum = ldexp(static_cast<Real>(static_cast<int64_t>(args.sums[index])),
                   -FixedPoint<Real>::shift(scale));
  const int flags = args.flags[index / kFlagsPerWord] >> flags_at(index);
  if ((flags & kPlusInfinity) != 0) sum += kInfinity<Real>;
  if ((flags & kMinusInfinity) != 0) sum -= kInfinity<Real>;
  store_as(args.result, args.dtype, index, sum);
}

}  // namespace

// The workspace holds a RowScale for each row of the result, then the sums, and then the flags.
void run(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
         const Queue& queue) {
  const int64_t coordinates = problem.query_count() * problem.features;
  const int64_t results = problem.result_rows * problem.features;
  auto* const words = static_cast<Sum*>(workspace);
  const bool is_cosine = problem.measure.kind == Measure::kCosine;
  const Args args{
      problem.dtype,
      problem.k,
      problem.of_gallery,
      coordinates,
      problem.queries,
      problem.gallery,
      problem.grad,
      problem.distances,
      problem.indices,
      problem.result,
      static_cast<RowScale*>(workspace),
      plan.scatters ? words + problem.result_rows : nullptr,
      plan.scatters ? reinterpret_cast<int*>(words + problem.result_rows + results) : nullptr,
      is_cosine ? static_cast<char*>(workspace) + plan.scatter_bytes : nullptr,
      Divider(problem.features, std::max(coordinates, results), queue.limits),
      Divider(problem.queries.count, problem.query_count(), queue.limits),
      Indexer<3>(problem.batch, queue.limits)};
  const auto grid = [](int64_t threads) { return Grid{ceil_div(threads, kBlock), kBlock}; };
  const auto start = [&]<class Slope>(Slope slope) {
    const auto walk = [&](Pass pass) {
      launch<neighbour_gradient_kernel<Slope>>(queue, grid(coordinates), slope, pass, args);
    };
    if (!plan.scatters) return walk(Pass::kSum);
    const int64_t count = plan.scatter_bytes / int{sizeof(Sum)};
    launch<clear_sums_kernel>(queue, grid(count), words, count);
    walk(Pass::kMeasure);
    walk(Pass::kScatter);
    launch<unscale_sums_kernel<typename Slope::Real>>(queue, grid(results), results, args);
  };
  if (!problem.measure.is_angular()) {
    return with_norm(problem.measure.metric, problem.dtype, [&]<class Norm>(Norm norm) {
      if constexpr (Norm::kSloped) start(MinkowskiSlope<Norm>{norm});
    });
  }
  with_real(problem.dtype, [&]<class Real>(Tag<Real>) {
    if (is_cosine) {
      const int64_t rows = problem.query_count() * (problem.k + 1);
      const int lanes = power_of_two_for(problem.features / 4, kMinWave);
      launch<inverse_norms_kernel<Real>>(queue, grid(rows * lanes), rows, log2_of(lanes),
                                         Divider(problem.k + 1, rows, queue.limits), args);
    }
    start(AngularSlope<Real>{});
  });
}

}  // namespace hipgrad::hip::neighbours
