// The plan of kSpans: where a span ends, and how many blocks share the loop.
#include <numeric>

#include "hip/elementwise/operations.h"
#include "hip/elementwise/strategies.h"
#include "hip/platform/tuning.h"

namespace hipgrad::hip::elementwise {
namespace {

bool reads_operands(const Problem& problem) {
  bool reads = false;
  with_operation(problem.operation, [&]<class Op>(Op) { reads = kReadsOperands<Op>; });
  return reads;
}

// The kernel has one element type, and 32-bit indices. float64 is too rare to deserve it.
bool can_take(const Problem& problem, int side) {
  const auto has_type = [&](int source) {
    return problem.sources[source].largest_byte == 0 &&
           problem.sources[source].dtype == problem.dtype;
  };
  const auto is_plain = [&](int source) {
    return problem.sources[source].data != nullptr && has_type(source) && is_dense(problem, source);
  };
  const Target& other = problem.targets[1 - side];
  const auto& dims = problem.dims;
  const bool can_gather = is_uniform(problem, side) ||
                          (has_type(side) && dims[0].size * dims[1].size >= problem.width());
  return problem.dtype != DType::kFloat64 && is_plain(kGrad) && count_of(dims) >= problem.width() &&
         (!reads_operands(problem) || (is_plain(1 - side) && can_gather)) &&
         (other.data == nullptr || other.dtype == problem.dtype) && dims.size() <= kSpanRank &&
         fits_32_bits(dims, kMostSumIndex / 2);
}

int64_t elements_inside(const Problem& problem, int dim) {
  return count_of(Dims<5>(problem.dims.begin(), problem.dims.begin() + dim));
}

int64_t spans_along(const Problem& problem, const Span& span, int dim) {
  return ceil_div(problem.dims[dim].size, dim == span.cut ? span.extent : 1);
}

int64_t span_count(const Problem& problem, const Span& span) {
  return count_of(problem.dims) / elements_inside(problem, span.cut + 1) *
         spans_along(problem, span, span.cut);
}

int resident_per_unit(const Problem& problem, const Plan& plan) {
  return span_blocks(size_of(problem.dtype), reads_operands(problem)) * (kThreads / plan.threads);
}

// Chooses a span, and the threads that hold it.
void cut_span(Plan& plan, const Problem& problem, const Limits& limits) {
  const int bytes = size_of(problem.dtype), sector = kSectorBytes / bytes;
  const int per_thread = span_vectors(bytes, reads_operands(problem)) * problem.width();
  const int rank = static_cast<int>(problem.dims.size());
  int room = kThreads * per_thread, cut = 0;
  while (cut + 1 < std::min(rank, kBoxRank) && elements_inside(problem, cut + 1) <= room - sector)
    ++cut;
  const int64_t unit = elements_inside(problem, cut), size = problem.dims[cut].size;
  if (const int usual = limits.tuning->elementwise.span_threads * per_thread; 4 * unit <= usual)
    room = usual;

  // A span should be whole sectors long, unless that leaves much room unused. If every span also
  // starts at a sector, it needs no room for a skew.
  const int64_t whole = sector / std::gcd(unit, sector);
  const bool is_whole = 4 * (room / unit / whole * whole) >= 3 * (room / unit);
  const int skew = is_whole && (cut + 1 == rank || size % whole == 0) ? 0 : sector;
  const int64_t fitting = (room - skew) / unit, granule = is_whole && fitting >= whole ? whole : 1;
  const int64_t spans = ceil_div(size, fitting / granule * granule);
  plan.span = {cut, static_cast<int>(std::min(round_up(ceil_div(size, spans), granule), size))};
  plan.threads = static_cast<int>(
      round_up(ceil_div(plan.span.extent * unit + skew, per_thread), limits.wave_size));
}

// Chooses how many blocks share the loop, if the sums have `others` splits in the other dimensions.
int64_t loop_blocks(const Plan& plan, const Problem& problem, int64_t others,
                    const Limits& limits) {
  const auto& tuning = limits.tuning->elementwise;
  const Span& span = plan.span;
  const int64_t spans = spans_along(problem, span, span.loop),
                blocks = span_count(problem, span) / spans;
  const int resident = resident_per_unit(problem, plan);
  const int64_t most = std::min(
      std::max(spans / tuning.span_iterations, resident * limits.compute_units / blocks),
      std::min<int64_t>(affordable_splits(problem, plan.side), tuning.most_splits) / others);
  const int64_t wanted =
      wanted_splits(problem, plan.side, blocks, most, resident, tuning.span_rounds, limits);
  // A block's spans must be whole vectors apart, so the blocks come in multiples of `classes`.
  const int64_t stride =
      elements_inside(problem, span.loop) * (span.loop == span.cut ? span.extent : 1);
  const int64_t classes = problem.width() / std::gcd(stride, problem.width());
  return std::min(
      round_up(std::max(wanted / classes * classes, ceil_div(spans, kMostTerms)), classes), spans);
}

}  // namespace

std::optional<Plan> plan_spans(const Problem& problem, const Limits& limits) {
  const int side = is_summed(problem, 0) ? 0 : 1;
  if (is_summed(problem, 0) == is_summed(problem, 1) || !can_take(problem, side))
    return std::nullopt;
  Plan plan{Plan::Strategy::kSpans, side};
  cut_span(plan, problem, limits);

  // The loop takes the summed dimension that has the most spans.
  Span& span = plan.span;
  int64_t splits = 1, longest = 0;
  for (int dim = span.cut; dim < std::ssize(problem.dims); ++dim) {
    if (!sums_over(problem, side, problem.dims[dim])) continue;
    const int64_t spans = spans_along(problem, span, dim);
    splits *= spans;
    if (spans > longest) span.loop = dim;
    longest = std::max(longest, spans);
  }
  if (span.loop < 0) return plan;
  span.loop_blocks = loop_blocks(plan, problem, splits / longest, limits);
  plan.splits[side] = splits / longest * span.loop_blocks;
  if (plan.splits[side] > std::max<int64_t>(affordable_splits(problem, side), 1))
    return std::nullopt;
  return plan;
}

bool suits_spans(const Problem& problem, const Plan& plan, const std::optional<Plan>& rival,
                 const Limits& limits) {
  const auto& tuning = limits.tuning->elementwise;
  const Span& span = plan.span;
  const int64_t spans = span_count(problem, span);
  const int64_t blocks =
      span.loop < 0 ? spans : spans / spans_along(problem, span, span.loop) * span.loop_blocks;
  // With wide sums, the workspace may allow too few blocks.
  if (2 * blocks <
          std::min<int64_t>(spans, resident_per_unit(problem, plan) * limits.compute_units) ||
      plan.splits[plan.side] > 4 * tuning.most_splits)
    return false;
  if (!rival) return true;
  const int bytes = size_of(problem.dtype);
  int64_t terms = 1;
  for (int dim = 0; dim <= span.cut; ++dim) {
    if (sums_over(problem, plan.side, problem.dims[dim]))
      terms *= dim == span.cut ? span.extent : problem.dims[dim].size;
  }
  // With few terms in a span, each block writes many partial sums.
  if (rival->strategy == Plan::Strategy::kTwoSums)
    return terms >= tuning.least_span_terms || plan.splits[plan.side] == 1;
  // A block that has one long sum and no loop spends most of its time on the reduction.
  const bool is_amortized =
      terms >= tuning.least_span_terms && (blocks < spans || terms <= 4 * plan.threads);
  return (sums_over(problem, plan.side, problem.dims[0]) &&
          problem.dims[0].size * bytes < tuning.least_row_sum_bytes) ||
         (bytes == 2 && reads_operands(problem) && is_amortized);
}

}  // namespace hipgrad::hip::elementwise
