// Derivatives and autocast. The derivative of each operator is made of the others (see ops.h).
#include "distance/derivatives.h"

namespace hipgrad::distance {
namespace {

// The base of the four derivative rules. Each rule saves its inputs, which start with the points,
// and then the distances.
struct Rule {
  Metric metric;
  int64_t sides;
  SideMask mask{};  // the sides that the operator has a result for
  Tensor distance;
  int64_t compute_mode = kDifferences;

  auto settings() {
    return std::tie(metric.p, metric.squared, sides, mask[0], mask[1], compute_mode);
  }
  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    return joined({inputs, distance});
  }

  // Group 0 of a list is the points, and group 1 the directions.
  TensorList group(TensorList list, int64_t index) const {
    return list.slice(index * sides, sides);
  }
  SideMask group(Needs needs, int64_t index) const {
    return {needs[index * sides], sides > 1 && needs[index * sides + 1]};
  }

  Derivatives at(TensorList inputs, const Tensor& cache) const {
    return {metric, group(inputs, 0), cache, compute_mode};
  }

  void refuse_third_derivative(bool asked) const {
    TORCH_CHECK_NOT_IMPLEMENTED(!asked,
                                "hipgrad: distances have no third derivative for p=", metric.p,
                                ". If this is torch's own call under hipgrad.enable(), an only= "
                                "without \"cdist\" and \"pdist\" leaves it to torch.");
  }
};

struct Distance : Rule {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    return at(saved, saved.back()).gradient(grads[0], group(needs, 0));
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    return {at(inputs, distance).tangent(tangents)};
  }
};

// This rule's inputs are the points and the incoming gradient.
struct DistanceBackward : Rule {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const Derivatives here = at(saved, saved.back());
    const Tensors directions = by_side(grads, mask, sides);
    return joined({here.curvature(saved[sides], directions, group(needs, 0)),
                   needs[sides] ? here.tangent(directions) : Tensor()});
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    const Derivatives here = at(inputs, distance);
    return masked_sums(here.gradient(tangents[sides], mask),
                       here.curvature(inputs[sides], group(tangents, 0), mask), mask);
  }
};

// This rule's inputs are the points and one or two sets of directions.
struct DistanceTangent : Rule {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    refuse_third_derivative(std::ssize(saved) > 2 * sides + 1);
    const Derivatives here = at(saved, saved.back());
    return joined({here.curvature(grads[0], group(saved, 1), group(needs, 0)),
                   here.gradient(grads[0], group(needs, 1))});
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    refuse_third_derivative(std::ssize(inputs) > 2 * sides);
    const Derivatives here = at(inputs, distance);
    return {sum_of(here.tangent(group(tangents, 1)),
                   here.second_tangent(group(inputs, 1), group(tangents, 0)))};
  }
};

// This rule's inputs are the points, the directions and the incoming gradient. The operator is
// linear in the last two. The Hessian is symmetric, so the gradient of the directions is the same
// operator again.
struct DistanceCurvature : Rule {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    refuse_third_derivative(group(needs, 0) != SideMask{});
    const Derivatives here = at(saved, saved.back());
    const Tensors along = by_side(grads, mask, sides);
    return joined({Tensors(sides), here.curvature(saved[2 * sides], along, group(needs, 1)),
                   needs[2 * sides] ? here.second_tangent(group(saved, 1), along) : Tensor()});
  }

  Tensors jvp(TensorList inputs, TensorList /*results*/, TensorList tangents) const {
    refuse_third_derivative(any_defined(group(tangents, 0)));
    const Derivatives here = at(inputs, distance);
    return masked_sums(here.curvature(inputs[2 * sides], group(tangents, 1), mask),
                       here.curvature(tangents[2 * sides], group(inputs, 1), mask), mask);
  }
};

Tensors forward(TensorList points, double p, bool squared, bool save, int64_t compute_mode) {
  if (!is_tracked(points))
    return call_below_autograd(forward_op(), points, p, squared, save, compute_mode);
  const Metric metric{p, squared};
  check_points(points, metric, checks_for(points));
  const bool caches = !metric.is_sum() && !recomputes_distances(points, p);
  Tensors results =
      call_below_autograd(forward_op(), points, p, squared, save || caches, compute_mode);
  const Tensor cache = caches ? results.back() : Tensor();
  differentiate(Distance{{metric, std::ssize(points), {}, cache, compute_mode}}, points,
                results[0]);
  if (!save) results.resize(1);
  return results;
}

Tensors backward(const Tensor& grad, TensorList points, const Saved& distance, double p,
                 bool squared, SideMask mask, int64_t compute_mode) {
  Tensors results =
      call_below_autograd(backward_op(), grad, points, distance, p, squared, mask, compute_mode);
  if (is_tracked(grad) || is_tracked(points)) {
    differentiate(
        DistanceBackward{{{p, squared}, std::ssize(points), mask, distance.value_or(Tensor())}},
        joined({points, grad}), results);
  }
  return results;
}

Tensor tangent(TensorList points, TensorList directions, const Saved& distance, double p,
               bool squared) {
  Tensor result = call_below_autograd(tangent_op(), points, directions, distance, p, squared);
  differentiate(
      DistanceTangent{{{p, squared}, std::ssize(points), {}, distance.value_or(Tensor())}},
      joined({points, directions}), result);
  return result;
}

Tensors curvature(const Tensor& grad, TensorList points, TensorList directions,
                  const Tensor& distance, double p, SideMask mask) {
  Tensors results =
      call_below_autograd(curvature_op(), grad, points, directions, distance, p, mask);
  differentiate(DistanceCurvature{{{p, false}, std::ssize(points), mask, distance}},
                joined({points, directions, grad}), results);
  return results;
}

Tensor autocast_pdist(const Tensor& input, double p, bool squared) {
  return pdist(autocast_points(input), p, squared);
}

// If x1 and x2 are the same tensor, it is cast only once, which keeps the result bitwise symmetric.
Tensor autocast_cdist(const Tensor& x1, const Tensor& x2, double p,
                      std::optional<std::string_view> compute_mode, bool squared) {
  const Tensor first = autocast_points(x1);
  return cdist(first, x2.is_same(x1) ? first : autocast_points(x2), p, compute_mode, squared);
}

}  // namespace

Tensor distances_saving_as_aten(TensorList points, double p, ComputeMode mode) {
  const Metric metric{p, false};
  Tensor result = call_below_autograd(forward_op(), points, p, false, /*save=*/false, mode)[0];
  // For a metric without a root, our backward does not read the result. So the result is saved
  // without its version counter, and the user may still change it in place.
  const Tensor cache = metric.is_sum() ? Tensor(result.variable_data()) : result;
  differentiate(Distance{{metric, std::ssize(points), {}, cache, mode}}, points, result);
  return result;
}

Tensor first_gradient(const Tensor& grad, TensorList points, double p, const Tensor& distance) {
  check_points(points, {p, false}, checks_for(points));
  return Derivatives{{p, false}, points, distance}.gradient(grad, {true, false})[0];
}

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_distance", TORCH_FN(forward));
  m.impl("_distance_backward", TORCH_FN(backward));
  m.impl("_distance_tangent", TORCH_FN(tangent));
  m.impl("_distance_curvature", TORCH_FN(curvature));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    add_kernel(m, "pdist", key, TORCH_FN(autocast_pdist));
    add_kernel(m, "cdist", key, TORCH_FN(autocast_cdist));
  }
}

}  // namespace hipgrad::distance
