// Derivatives and autocast. The derivative of each operator is made of the others (see ops.h).
#include "common/autograd.h"

#include <ATen/ops/zeros_like.h>

#include "distance/ops.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;
using at::TensorList;

// What a Function keeps for its backward, and the operators over it. The distances are a cache, not
// an input: the operators account for how they depend on the points.
struct State {
  Metric metric;
  Mask mask;
  Tensor distance, grad;
  Tensors points, directions;

  void save(AutogradContext* ctx) const {
    variable_list tensors{distance, grad};
    tensors.insert(tensors.end(), points.begin(), points.end());
    tensors.insert(tensors.end(), directions.begin(), directions.end());
    ctx->save_for_backward(std::move(tensors));
    save_settings(ctx, metric.p, metric.squared, mask[0], mask[1], std::ssize(points));
  }

  static State load(AutogradContext* ctx) {
    const variable_list tensors = ctx->get_saved_variables();
    const auto points = tensors.begin() + 2;
    const auto [p, squared, first, second, sides] =
        saved_settings<double, bool, bool, bool, int64_t>(ctx);
    const auto directions = points + sides;
    return {
        {p, squared}, {first, second},      tensors[0].defined() ? tensors[0].detach() : Tensor(),
        tensors[1],   {points, directions}, {directions, tensors.end()}};
  }

  Saved saved() const { return distance.defined() ? Saved(distance) : std::nullopt; }

  // Which of the tensors from input `first` on, one for each side, need a gradient.
  Mask wanted(AutogradContext* ctx, size_t first) const {
    return {ctx->needs_input_grad(first), points.size() > 1 && ctx->needs_input_grad(first + 1)};
  }

  // From a tensor for each side in `present` to one for every side.
  Tensors unpacked(const Tensors& tensors, Mask present) const {
    Tensors all(points.size());
    if (present[0]) all.front() = tensors.front();
    if (present[1]) all.back() = tensors.back();
    return all;
  }

  // The gradients of this Function's results, as directions.
  Tensors as_directions(const Tensors& grads) const {
    Tensors all = unpacked(grads, mask);
    for (size_t side = 0; side < all.size(); ++side) {
      if (!all[side].defined()) all[side] = at::zeros_like(points[side]);
    }
    return all;
  }

  Tensors gradient(const Tensor& weights, TensorList at, Mask want) const {
    if (!want[0] && !want[1]) return Tensors(points.size());
    return unpacked(backward_op().call(weights, at, saved(), metric.p, metric.squared, want), want);
  }

  Tensors curvature(const Tensor& weights, TensorList along, Mask want) const {
    if (metric.squared) return gradient(weights, along, want);  // which is linear in the points
    Tensors all(points.size());
    if (metric.is_piecewise_linear()) {
      for (size_t side = 0; side < all.size(); ++side) {
        if (want[side]) all[side] = at::zeros_like(points[side]);
      }
    } else if (want[0] || want[1]) {
      all = unpacked(curvature_op().call(weights, points, along, distance, metric.p, want), want);
    }
    return all;
  }
};

// A backward's result: the tensor inputs' gradients, and nothing for the last argument, the State.
variable_list joined(std::initializer_list<Tensors> lists) {
  variable_list all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  all.emplace_back();
  return all;
}

struct Distance : torch::autograd::Function<Distance> {
  static variable_list forward(AutogradContext* ctx, TensorList points, State state) {
    const Metric metric = state.metric;
    Tensors results = call_below_autograd(forward_op(), points, metric.p, metric.squared, true);
    if (!metric.is_sum()) state.distance = results.back();
    if (results.size() > 1) ctx->mark_non_differentiable({results[1]});
    ctx->set_materialize_grads(false);  // or the copy would get a gradient of zeros
    state.save(ctx);
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const State state = State::load(ctx);
    const Mask want = grads[0].defined() ? state.wanted(ctx, 0) : Mask{};
    return joined({state.gradient(grads[0], state.points, want)});
  }
};

struct DistanceBackward : torch::autograd::Function<DistanceBackward> {
  static variable_list forward(AutogradContext* ctx, const Tensor& grad, TensorList points,
                               const State& state) {
    state.save(ctx);
    return call_below_autograd(backward_op(), grad, points, state.saved(), state.metric.p,
                               state.metric.squared, state.mask);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const State state = State::load(ctx);
    const Tensors directions = state.as_directions(grads);
    Tensor of_grad;
    if (ctx->needs_input_grad(0)) {
      of_grad = tangent_op().call(state.points, directions, state.saved(), state.metric.p,
                                  state.metric.squared);
    }
    return joined({{of_grad}, state.curvature(state.grad, directions, state.wanted(ctx, 1))});
  }
};

struct DistanceTangent : torch::autograd::Function<DistanceTangent> {
  static Tensor forward(AutogradContext* ctx, TensorList points, TensorList directions,
                        const State& state) {
    state.save(ctx);
    return call_below_autograd(tangent_op(), points, directions, state.saved(), state.metric.p,
                               state.metric.squared);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const State state = State::load(ctx);
    return joined({state.curvature(grads[0], state.directions, state.wanted(ctx, 0)),
                   state.gradient(grads[0], state.points, state.wanted(ctx, state.points.size()))});
  }
};

// Linear and symmetric in the directions, which is all that a Hessian-vector product needs.
struct DistanceCurvature : torch::autograd::Function<DistanceCurvature> {
  static variable_list forward(AutogradContext* ctx, const Tensor& grad, TensorList points,
                               TensorList directions, const State& state) {
    state.save(ctx);
    return call_below_autograd(curvature_op(), grad, points, directions, state.distance,
                               state.metric.p, state.mask);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const State state = State::load(ctx);
    const size_t sides = state.points.size();
    TORCH_CHECK_NOT_IMPLEMENTED(
        !ctx->needs_input_grad(0) && state.wanted(ctx, 1) == Mask{},
        "hipgrad: distances have no third derivative for p=", state.metric.p);
    return joined({Tensors(1 + sides), state.curvature(state.grad, state.as_directions(grads),
                                                       state.wanted(ctx, 1 + sides))});
  }
};

Tensors forward(TensorList points, double p, bool squared, bool save) {
  if (!is_tracked(points)) return call_below_autograd(forward_op(), points, p, squared, save);
  Tensors results = Distance::apply(points, State{.metric = {p, squared}, .points = points.vec()});
  if (!save) results.resize(1);
  return results;
}

Tensors backward(const Tensor& grad, TensorList points, const Saved& distance, double p,
                 bool squared, Mask mask) {
  if (!is_tracked(grad) && !is_tracked(points)) {
    return call_below_autograd(backward_op(), grad, points, distance, p, squared, mask);
  }
  return DistanceBackward::apply(
      grad, points, State{{p, squared}, mask, distance.value_or(Tensor()), grad, points.vec()});
}

Tensor tangent(TensorList points, TensorList directions, const Saved& distance, double p,
               bool squared) {
  return DistanceTangent::apply(
      points, directions,
      State{{p, squared}, {}, distance.value_or(Tensor()), {}, points.vec(), directions.vec()});
}

Tensors curvature(const Tensor& grad, TensorList points, TensorList directions,
                  const Tensor& distance, double p, Mask mask) {
  return DistanceCurvature::apply(
      grad, points, directions,
      State{{p, false}, mask, distance, grad, points.vec(), directions.vec()});
}

// Autocast computes distances in float32.
Tensor widened(const Tensor& tensor) {
  return is_autocast_eligible(tensor) ? tensor.to(at::kFloat) : tensor;
}

Tensor autocast_pdist(const Tensor& input, double p, bool squared) {
  return pdist(widened(input), p, squared);
}

Tensor autocast_cdist(const Tensor& x1, const Tensor& x2, double p,
                      std::optional<std::string_view> compute_mode, bool squared) {
  return cdist(widened(x1), widened(x2), p, compute_mode, squared);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_distance", TORCH_FN(forward));
  m.impl("_distance_backward", TORCH_FN(backward));
  m.impl("_distance_tangent", TORCH_FN(tangent));
  m.impl("_distance_curvature", TORCH_FN(curvature));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    m.impl("pdist", torch::dispatch(key, TORCH_FN(autocast_pdist)));
    m.impl("cdist", torch::dispatch(key, TORCH_FN(autocast_cdist)));
  }
}

}  // namespace hipgrad::distance
