// Derivatives, batching rules and autocast.
#include "neighbours/edges.h"
#include "points/batching.h"

namespace hipgrad::neighbours {
namespace {

// The base of both derivative rules. Each rule saves its inputs, which start with the two sets of
// points, and then the indices. The forward's rule also saves the distances.
struct Rule {
  int64_t kind;
  Metric metric;
  SideMask mask{};  // which of x1 and x2 the backward operator returns a gradient for
  Tensor indices, distances;

  auto settings() { return std::tie(kind, metric.p, metric.squared, mask[0], mask[1]); }

  Edges edges(TensorList inputs, const Tensor& found) const {
    return {inputs.slice(0, 2), found, measure_of(kind, metric.p, metric.squared),
            real_type(inputs[0].scalar_type())};
  }
};

struct Knn : Rule {
  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    return joined({inputs, indices, distances});
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const SideMask wanted{needs[0], needs[1]};
    const Tensor cache = saved[3].defined() ? saved[3].detach() : Tensor();
    return by_side(backward_op().call(grads[0], saved.slice(0, 2), saved[2], if_defined(cache),
                                      kind, metric.p, metric.squared, wanted),
                   wanted, 2);
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    return {edges(inputs, indices).tangent(tangents)};
  }
};

// The derivative rule of the backward operator, whose inputs are x1, x2 and the incoming gradient.
struct KnnBackward : Rule {
  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    return joined({inputs, indices});
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const Edges here = edges(saved, saved[3]);
    const Tensors directions = by_side(grads, mask, 2);
    return joined({here.curvature(saved[2], directions, {needs[0], needs[1]}),
                   needs[2] ? here.tangent(directions) : Tensor()});
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    const Edges here = edges(inputs, indices);
    return masked_sums(here.gradient(tangents[2], mask),
                       here.curvature(inputs[2], tangents.slice(0, 2), mask), mask);
  }
};

Tensors forward(TensorList points, const OptionalTensor& lengths,
                const OptionalTensor& query_lengths, int64_t k, int64_t kind, double p,
                bool squared, std::optional<int64_t> self_offset, bool save) {
  const bool caches =
      measure_of(kind, p, squared).needs_distances() && std::ranges::any_of(points, needs_grad);
  Tensors results = call_below_autograd(forward_op(), points, lengths, query_lengths, k, kind, p,
                                        squared, self_offset, save || caches);
  const Tensor cache = caches ? results[results.size() > 2 ? 2 : 0] : Tensor();
  differentiate(Knn{{kind, {p, squared}, {}, results[1], cache}}, points, results[0]);
  if (!save) results.resize(2);
  return results;
}

Tensors backward(const Tensor& grad, TensorList points, const Tensor& indices,
                 const OptionalTensor& distances, int64_t kind, double p, bool squared,
                 SideMask mask) {
  Tensors results =
      call_below_autograd(backward_op(), grad, points, indices, distances, kind, p, squared, mask);
  differentiate(KnnBackward{{kind, {p, squared}, mask, indices}}, joined({points, grad}), results);
  return results;
}

Tensors batched_forward(const Batch& batch, TensorList points, const OptionalTensor& lengths,
                        const OptionalTensor& query_lengths, int64_t k, int64_t kind, double p,
                        bool squared, std::optional<int64_t> self_offset, bool save) {
  check_points(points, {p, squared}, kChecks);
  const Tensors sides = mapped(batch, points);
  const auto in_batch = [&](const OptionalTensor& counts) {
    return counts ? OptionalTensor(batch.first(*counts, sides[0].dim() - 3)) : std::nullopt;
  };
  return forward_op().call(sides, in_batch(lengths), in_batch(query_lengths), k, kind, p, squared,
                           self_offset, save);
}

Tensors batched_backward(const Batch& batch, const Tensor& grad, TensorList points,
                         const Tensor& indices, const OptionalTensor& distances, int64_t kind,
                         double p, bool squared, SideMask mask) {
  return like_sides(
      batch,
      backward_op().call(batch.first(grad), mapped(batch, points), batch.first(indices),
                         mapped(batch, distances), kind, p, squared, mask),
      points, mask);
}

Tensors autocast_forward(TensorList points, const OptionalTensor& lengths,
                         const OptionalTensor& query_lengths, int64_t k, int64_t kind, double p,
                         bool squared, std::optional<int64_t> self_offset, bool save) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors wide;
  for (const Tensor& side : points) wide.push_back(autocast_points(side));
  return forward_op().call(wide, lengths, query_lengths, k, kind, p, squared, self_offset, save);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_knn", TORCH_FN(forward));
  m.impl("_knn_backward", TORCH_FN(backward));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_batching_rule(m, "_knn", forward_op, batched_forward);
  add_batching_rule(m, "_knn_backward", backward_op, batched_backward);
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA})
    add_kernel(m, "_knn", key, TORCH_FN(autocast_forward));
}

}  // namespace hipgrad::neighbours
