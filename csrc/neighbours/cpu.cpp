// The CPU entry. It computes the float64 distances of a few queries at a time, and ranks them with
// a stable sort.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/where.h>

#include "neighbours/edges.h"

namespace hipgrad::neighbours {
namespace {

constexpr int64_t kChunkTerms = int64_t{1} << 19;

// A matrix product may round equal rows differently, and would then break their ties.
Tensor distances_of(const Tensor& queries, const Tensor& gallery, Measure measure) {
  if (!measure.is_angular()) {
    return distance::forward_op().call({queries, gallery}, measure.metric.p, measure.metric.squared,
                                       /*save=*/false, distance::kDifferences)[0];
  }
  const Tensor a = queries.unsqueeze(-2), b = gallery.unsqueeze(-3);
  if (measure.kind == Measure::kInnerProduct) return 0 - (a * b).sum(-1);
  const Tensor x = a / unit_of(a), y = b / unit_of(b);
  const Tensor squares = x.square().sum(-1) * y.square().sum(-1);
  return (1 - (x * y).sum(-1) / squares.masked_fill(squares == 0, 1).sqrt()).clamp(0, 2);
}

void search(const Search& call) {
  if (!kChecks.runs_on_cpu(call.queries)) return;
  const int64_t queries = call.queries.size(-2), points = call.gallery.size(-2),
                k = call.indices.size(-1);
  const int64_t entries = call.indices.numel() / (queries * k);
  const int64_t terms = entries * points * (call.measure.is_angular() ? call.gallery.size(-1) : 1);
  const int64_t step = std::max<int64_t>(kChunkTerms / terms, 1);
  const Tensor padded = padded_queries(call), if_missing = missing_distances(call);
  const Tensor gallery = call.gallery.to(at::kDouble),
               numbers = at::arange(points, call.indices.options());
  for (int64_t first = 0; first < queries; first += step) {
    const auto rows = [&](const Tensor& x) { return x.slice(-2, first, first + step); };
    const Tensor all = distances_of(rows(call.queries).to(at::kDouble), gallery, call.measure);
    // Excluded points get a distance of NaN, which sorts last.
    all.masked_fill_(rows(padded), NAN);
    if (call.lengths.defined())
      all.masked_fill_(numbers >= call.lengths.unsqueeze(-1).unsqueeze(-1), NAN);
    if (call.self_offset) all.diagonal(first + *call.self_offset, -2, -1).fill_(NAN);
    auto [distances, indices] = at::sort(all, /*stable=*/true, -1, /*descending=*/false);
    distances = at::constant_pad_nd(distances, {0, k - points}, NAN);
    const Tensor missing = distances.isnan();
    rows(call.indices)
        .copy_(at::constant_pad_nd(indices, {0, k - points}).masked_fill_(missing, -1));
    distances = at::where(missing, rows(if_missing), distances);
    rows(call.distances).copy_(distances);
    if (call.unrounded.defined()) rows(call.unrounded).copy_(distances);
  }
}

void gradient(const Gradient& call) {
  if (!kChecks.runs_on_cpu(call.grad)) return;
  const Tensor indices = at::where(call.indices < call.points[1].size(-2), call.indices, -1);
  const Tensors found =
      Edges(call.points, indices, call.measure, at::kDouble)
          .gradient(call.grad, {call.results[0].defined(), call.results[1].defined()});
  for (const size_t side : {0, 1}) {
    if (found[side].defined()) call.results[side].copy_(found[side]);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kCpuEntryKey, Solver{search, gradient}); }

}  // namespace hipgrad::neighbours
