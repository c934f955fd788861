// The CPU entry. It computes the float64 distances of a few queries at a time, and ranks them with
// a stable sort.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/where.h>

#include "neighbours/edges.h"

namespace hipgrad::neighbours {
namespace {

constexpr int64_t kChunkPairs = int64_t{1} << 19;

void search(const Search& call) {
  if (!kChecks.runs_on_cpu(call.queries)) return;
  const int64_t queries = call.queries.size(-2), points = call.gallery.size(-2),
                k = call.indices.size(-1);
  const int64_t entries = call.indices.numel() / (queries * k);
  const int64_t step = std::max<int64_t>(kChunkPairs / (entries * points), 1);
  const Tensor gallery = call.gallery.to(at::kDouble),
               numbers = at::arange(points, call.indices.options());
  for (int64_t first = 0; first < queries; first += step) {
    const auto rows = [&](const Tensor& x) { return x.slice(-2, first, first + step); };
    const Tensor own = rows(call.queries).to(at::kDouble);
    const Tensor all =
        distance::forward_op().call({own, gallery}, call.metric.p, call.metric.squared,
                                    /*save=*/false, distance::kDifferences)[0];
    // Excluded points get a distance of NaN, which sorts last.
    if (call.lengths.defined())
      all.masked_fill_(numbers >= call.lengths.unsqueeze(-1).unsqueeze(-1), NAN);
    if (call.self_offset) all.diagonal(first + *call.self_offset, -2, -1).fill_(NAN);
    auto [distances, indices] = at::sort(all, /*stable=*/true, -1, /*descending=*/false);
    distances = at::constant_pad_nd(distances, {0, k - points}, NAN);
    const Tensor missing = distances.isnan();
    rows(call.indices)
        .copy_(at::constant_pad_nd(indices, {0, k - points}).masked_fill_(missing, -1));
    distances = at::where(missing, missing_distances(own), distances);
    rows(call.distances).copy_(distances);
    if (call.unrounded.defined()) rows(call.unrounded).copy_(distances);
  }
}

void gradient(const Gradient& call) {
  if (!kChecks.runs_on_cpu(call.grad)) return;
  const Tensor indices = at::where(call.indices < call.points[1].size(-2), call.indices, -1);
  const Tensors found =
      Edges(call.points, indices, call.metric, at::kDouble)
          .gradient(call.grad, {call.results[0].defined(), call.results[1].defined()});
  for (const size_t side : {0, 1}) {
    if (found[side].defined()) call.results[side].copy_(found[side]);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kCpuEntryKey, Solver{search, gradient}); }

}  // namespace hipgrad::neighbours
