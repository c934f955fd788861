// The gradients of the neighbours' distances with respect to the queries or the gallery.
//
// A thread takes one feature of one query, and loops over that query's neighbours. The kernel is
// bound by the gather of the neighbours' rows. For the queries' gradient, each thread sums its own
// terms.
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

constexpr int kBlock = 256;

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

template <class Norm>
HIPGRAD_KERNEL(kBlock, 4)
neighbour_gradient_kernel(Slice<kBlock> slice, Norm norm, Pass pass, Args args) {
  const int64_t index = slice.wait_for_previous_kernel().thread();
  using Real = typename Norm::Real;
  if (index >= args.coordinates) return;
  const auto [query, feature] = args.by_features(index);
  const auto [entry, row] = args.by_queries(query);
  const auto base = args.batch(entry);
  const Real own = load_as<Real>(
      args.queries.data, args.dtype,
      base[0] + row * args.queries.row_stride + feature * args.queries.feature_stride);
  const int64_t others = base[1] + feature * args.gallery.feature_stride;
  const auto slope = in_wide_range(norm);

  Real total = 0, recent = 0;
#pragma unroll 1
  for (int64_t edge = query * args.k; edge < (query + 1) * args.k; ++edge) {
    const int64_t point = args.indices[edge];
    if (point < 0 || point >= args.gallery.count) continue;
    const Real delta = own - load_as<Real>(args.gallery.data, args.dtype,
                                           others + point * args.gallery.row_stride);
    const Real distance =
        args.distances != nullptr ? static_cast<const Real*>(args.distances)[edge] : 0;
    const Real term = slope.add_gradient(
        0, slope.weigh(load_as<Real>(args.grad, args.dtype, edge), distance), delta);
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
    const Real signed_term = args.of_gallery ? -term : term;
    if (is_finite(term)) {
      atomicAdd(args.sums + element,
                static_cast<Sum>(llrint(ldexp(signed_term, FixedPoint<Real>::shift(scale)))));
    } else {
      const int flags =
          (signed_term < 0 ? 0 : kPlusInfinity) | (signed_term > 0 ? 0 : kMinusInfinity);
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
      Divider(problem.features, std::max(coordinates, results), queue.limits),
      Divider(problem.queries.count, problem.query_count(), queue.limits),
      Indexer<3>(problem.batch, queue.limits)};
  const auto grid = [](int64_t threads) { return Grid{ceil_div(threads, kBlock), kBlock}; };
  with_norm(problem.metric, problem.dtype, [&]<class Norm>(Norm norm) {
    if constexpr (Norm::kSloped) {
      const auto walk = [&](Pass pass) {
        launch<neighbour_gradient_kernel<Norm>>(queue, grid(coordinates), norm, pass, args);
      };
      if (!plan.scatters) return walk(Pass::kSum);
      const int64_t count = plan.workspace_bytes / int{sizeof(Sum)};
      launch<clear_sums_kernel>(queue, grid(count), words, count);
      walk(Pass::kMeasure);
      walk(Pass::kScatter);
      launch<unscale_sums_kernel<typename Norm::Real>>(queue, grid(results), results, args);
    }
  });
}

}  // namespace hipgrad::hip::neighbours
