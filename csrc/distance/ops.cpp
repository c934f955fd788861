// Schemas, argument checks, shapes and the public operators.
#include "distance/ops.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "common/layout.h"

namespace hipgrad::distance {
namespace {

// Checks the points and builds a Call from them. The member functions check a derivative's other
// arguments against the points, and add them to the Call.
class Checked {
 public:
  Checked(at::TensorList points, Metric metric) : checks_(checks_for(points)) {
    check_points(points, metric, checks_);
    call.points = points;
    call.metric = metric;
    const at::Tensor &first = points.front(), &second = points.back();
    shape_ = batch_shape(points, checks_);
    const c10::SymInt rows = first.sym_size(-2), columns = second.sym_size(-2);

    const auto at_least = [](const c10::SymInt& size) {
      return static_cast<double>(std::max<int64_t>(size.maybe_as_int().value_or(1), 1));
    };
    double pairs = at_least(rows) * at_least(columns);
    for (const c10::SymInt& size : shape_) pairs *= at_least(size);
    checks_.that(pairs < 0x1p60, "the result is too large to index: ", rows, " by ", columns,
                 " points in a batch of ", c10::SymIntArrayRef(shape_));
    call.is_condensed() ? shape_.push_back(rows * (rows - 1) / 2) : shape_.append({rows, columns});
  }

  void take_directions(at::TensorList directions, size_t most_sets) {
    const size_t sides = call.points.size();
    checks_.that(directions.size() == sides || directions.size() == most_sets * sides,
                 "directions must hold ", sides, " tensors, but holds ", directions.size());
    for (size_t index = 0; index < directions.size(); ++index) {
      const Argument points = side_argument(call.points, index % sides);
      checks_.matches({"directions", directions[index]}, points, points.tensor.sym_sizes(),
                      dtype());
    }
    call.directions = directions;
  }

  void take_distance(const Saved& distance) {
    if (call.metric.is_sum()) return;
    call.distance = distance.value_or(at::Tensor());
    checks_.that(call.distance.defined(), "distance is needed for p=", call.metric.p,
                 ", but is None");
    checks_.matches({"distance", call.distance}, side_argument(call.points, 0), shape_,
                    real_type(dtype()));
  }

  // Checks the incoming gradient, and allocates a result for each side in `mask`.
  void take_grad(const at::Tensor& grad, SideMask mask) {
    checks_.matches({"grad", grad}, side_argument(call.points, 0), shape_, dtype());
    checks_.that(!(call.is_condensed() && mask[1]),
                 "mask asks for a second gradient, but there is one input");
    call.grad = grad;
    for (size_t side = 0; side < call.points.size(); ++side) {
      const at::Tensor& points = call.points[side];
      if (mask[side]) call.results[side] = at::empty_symint(points.sym_sizes(), points.options());
    }
  }

  // Rejects the metrics that need no second-derivative kernel. For a piecewise linear metric the
  // second derivative is zero. For a squared distance it is the first derivative, evaluated with
  // the directions in place of the points.
  void require_curved() const {
    checks_.that(!call.metric.is_piecewise_linear() && !call.metric.squared,
                 "p must not be 0, 1 or inf, nor the distance squared, for a second derivative, ",
                 "but p is ", call.metric.p);
  }

  at::ScalarType dtype() const { return call.points[0].scalar_type(); }
  at::Tensor empty_pairs(at::ScalarType dtype) const {
    return at::empty_symint(shape_, call.points[0].options().dtype(dtype));
  }

  // Computes the results with `solve`, unless it is null, and returns the results that are defined.
  Tensors finish(void (*solve)(const Call&)) {
    Tensors results;
    std::ranges::copy_if(call.results, std::back_inserter(results), &at::Tensor::defined);
    if (solve == nullptr || results.empty()) return results;
    const bool is_derivative = call.grad.defined() || call.order() > 0;
    if (call.pairs().numel() == 0 || call.features() == 0 ||
        (is_derivative && call.metric.p == 0)) {
      for (const at::Tensor& result : results) result.zero_();
    } else {
      if (call.distance.defined()) call.distance = call.distance.contiguous();
      solve(call);
    }
    return results;
  }

  Call call;

 private:
  Checks checks_;
  c10::SymDimVector shape_;  // of the distances
};

at::Tensor distances(at::TensorList points, double p, bool squared, ComputeMode mode) {
  check_points(points, {p, squared}, checks_for(points));
  return forward_op().call(points, p, squared, /*save=*/false, mode)[0];
}

}  // namespace

// If a size is symbolic, the backward is assumed to need the saved distances, so that this function
// adds no shape guard.
bool recomputes_distances(at::TensorList points, double p) {
  const auto count = [](const at::Tensor& side) {
    return side.sym_size(-2).maybe_as_int().value_or(0);
  };
  return hip::distance::recomputes_distances(
      {p, false}, points[0].sym_size(-1).maybe_as_int().value_or(INT64_MAX),
      std::min(count(points.front()), count(points.back())));
}

at::Tensor pdist(const at::Tensor& input, double p, bool squared) {
  return distances({input}, p, squared, kDifferences);
}

at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, double p,
                 std::optional<std::string_view> compute_mode, bool squared) {
  const size_t mode =
      !compute_mode
          ? 0
          : Checks("cdist").one_of("compute_mode", *compute_mode,
                                   {"use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist",
                                    "donot_use_mm_for_euclid_dist"});
  return distances({x1, x2}, p, squared, static_cast<ComputeMode>(mode));
}

void register_entry(torch::Library& library, c10::DispatchKey key, void (*solve)(const Call&)) {
  using at::Tensor, at::TensorList;
  add_entry(library, "_distance", key,
            [solve](TensorList points, double p, bool squared, bool save, int64_t compute_mode) {
              Checked checked(points, {p, squared});
              checked.call.compute_mode = compute_mode;
              const at::ScalarType dtype = checked.dtype();
              checked.call.results[0] = checked.empty_pairs(dtype);
              if (save && !checked.call.metric.is_sum() && dtype != real_type(dtype)) {
                checked.call.results[1] = checked.empty_pairs(real_type(dtype));
              }
              return checked.finish(solve);
            });
  add_entry(library, "_distance_backward", key,
            [solve](const Tensor& grad, TensorList points, const Saved& distance, double p,
                    bool squared, SideMask mask, int64_t compute_mode) {
              Checked checked(points, {p, squared});
              checked.call.compute_mode = compute_mode;
              checked.take_grad(grad, mask);
              if (distance || !recomputes_distances(points, p)) checked.take_distance(distance);
              return checked.finish(solve);
            });
  add_entry(library, "_distance_tangent", key,
            [solve](TensorList points, TensorList directions, const Saved& distance, double p,
                    bool squared) {
              Checked checked(points, {p, squared});
              checked.take_directions(directions, 2);
              if (checked.call.order() == 2) checked.require_curved();
              checked.take_distance(distance);
              checked.call.results[0] = checked.empty_pairs(checked.dtype());
              return checked.finish(solve)[0];
            });
  add_entry(library, "_distance_curvature", key,
            [solve](const Tensor& grad, TensorList points, TensorList directions,
                    const Tensor& distance, double p, SideMask mask) {
              Checked checked(points, {p, false});
              checked.require_curved();
              checked.take_grad(grad, mask);
              checked.take_directions(directions, 1);
              checked.take_distance(distance);
              return checked.finish(solve);
            });
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m, "pdist(Tensor input, float p=2.0, *, bool squared=False) -> Tensor",
                   TORCH_FN(pdist));
  define_composite(
      m,
      "cdist(Tensor x1, Tensor x2, float p=2.0, str? compute_mode=None, *, bool squared=False) "
      "-> Tensor",
      TORCH_FN(cdist));
  define(m,
         "_distance(Tensor[] points, float p, bool squared, bool save, int compute_mode=2) -> "
         "Tensor[]");
  define(
      m,
      "_distance_backward(Tensor grad, Tensor[] points, Tensor? distance, float p, bool squared, "
      "bool[2] mask, int compute_mode=2) -> Tensor[]");
  define(m,
         "_distance_tangent(Tensor[] points, Tensor[] directions, Tensor? distance, float p, "
         "bool squared) -> Tensor");
  define(m,
         "_distance_curvature(Tensor grad, Tensor[] points, Tensor[] directions, Tensor distance, "
         "float p, bool[2] mask) -> Tensor[]");
  register_entry(m, c10::DispatchKey::Meta, nullptr);
}

}  // namespace hipgrad::distance
