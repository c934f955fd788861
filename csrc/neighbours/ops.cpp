// Schemas, argument checks, shapes and the public operator.
#include "neighbours/ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

namespace hipgrad::neighbours {
namespace {

using at::Tensor;
using at::TensorList;
using hip::neighbours::kMostNeighbours;
using hip::neighbours::kMostPoints;

const std::initializer_list<std::string_view> kMetrics{"minkowski", "cosine", "inner_product"};

// Checks the points, and returns the shape of the results.
c10::SymDimVector checked_shape(TensorList points, Metric metric, const c10::SymInt& k) {
  kChecks.that(points.size() == 2, "points must hold two tensors, but holds ", points.size());
  check_points(points, metric, kChecks);
  kChecks.that(k >= 0 && k <= kMostNeighbours, "k must be from 0 to ", kMostNeighbours, ", but is ",
               k);
  for (const int64_t dim : {-2, -1}) {
    kChecks.that(points[1].sym_size(dim).maybe_as_int().value_or(0) <= kMostPoints, "x2 may have ",
                 kMostPoints, " rows and features, but has shape ", points[1].sym_sizes());
  }
  c10::SymDimVector shape = batch_shape(points, kChecks);
  shape.append({points[0].sym_size(-2), k});
  return shape;
}

void solve(Search search, const Solver& solver) {
  const auto batch = search.indices.sizes().slice(0, search.indices.dim() - 2);
  const auto prepare = [&](const char* name, Tensor& lengths, Argument points) {
    if (!lengths.defined()) return;
    lengths = lengths_in_range({name, lengths}, points, kChecks).expand(batch).contiguous();
  };
  prepare("lengths", search.lengths, {"x2", search.gallery});
  prepare("query_lengths", search.query_lengths, {"x1", search.queries});
  if (search.indices.numel() == 0) return;
  if (search.gallery.size(-2) == 0) {
    search.indices.fill_(-1);
    search.distances.copy_(missing_distances(search));
    if (search.unrounded.defined()) search.unrounded.copy_(search.distances);
    return;
  }
  // Points without features are replaced by points with a single zero feature, which have the same
  // distances.
  for (Tensor* side : {&search.queries, &search.gallery}) {
    at::DimVector shape(side->sizes());
    if (std::exchange(shape.back(), 1) == 0) *side = side->new_zeros(shape);
  }
  solver.search(search);
}

std::tuple<Tensor, Tensor> knn(const Tensor& x1, const Tensor& x2, int64_t k, double p,
                               bool squared, bool exclude_self, const OptionalTensor& lengths,
                               std::string_view metric, const OptionalTensor& query_lengths) {
  kChecks.strided({"x1", x1});
  kChecks.strided({"x2", x2});
  if (!lengths && k > 0 && k <= kMostNeighbours && x2.dim() >= 2) {
    const c10::SymInt points = x2.sym_size(-2);
    kChecks.that(points.sym_ge(k + (exclude_self ? 1 : 0)).expect_true(__FILE__, __LINE__), "k is ",
                 k, ", but x2 has only ", points, " points",
                 exclude_self ? ", and exclude_self leaves one out" : "");
  }
  const auto kind = static_cast<int64_t>(kChecks.one_of("metric", metric, kMetrics));
  const Tensors found =
      forward_op().call({x1, x2}, lengths, query_lengths, k, kind, p, squared,
                        exclude_self ? std::optional<int64_t>(0) : std::nullopt, /*save=*/false);
  return {found[0], found[1]};
}

}  // namespace

Measure measure_of(int64_t kind, double p, bool squared) {
  kChecks.that(kind >= 0 && kind <= Measure::kInnerProduct, "no metric has the number ", kind);
  kChecks.that(kind == Measure::kMinkowski || (p == 2 && !squared), "metric='",
               kMetrics.begin()[kind], "' takes no p and no squared, but got p=", p,
               " and squared=", squared ? "True" : "False");
  return {static_cast<Measure::Kind>(kind), {p, squared}};
}

Tensor padded_queries(const Search& call) {
  const Tensor rows = at::arange(call.queries.size(-2), call.indices.options()).unsqueeze(-1);
  return call.query_lengths.defined() ? rows >= call.query_lengths.unsqueeze(-1).unsqueeze(-1)
                                      : rows < 0;
}

Tensor missing_distances(const Search& call) {
  return at::where(call.queries.isnan().any(-1, /*keepdim=*/true) & ~padded_queries(call), NAN,
                   INFINITY);
}

void register_entry(torch::Library& library, c10::DispatchKey key, std::optional<Solver> solver) {
  add_entry(library, "_knn", key,
            [solver](TensorList points, const OptionalTensor& lengths,
                     const OptionalTensor& query_lengths, int64_t k, int64_t kind, double p,
                     bool squared, std::optional<int64_t> self_offset, bool save) {
              const Measure measure = measure_of(kind, p, squared);
              const c10::SymDimVector shape = checked_shape(points, measure.metric, k);
              const auto batch = c10::SymIntArrayRef(shape).slice(0, shape.size() - 2);
              if (lengths) check_lengths({"lengths", *lengths}, {"x2", points[1]}, batch, kChecks);
              if (query_lengths)
                check_lengths({"query_lengths", *query_lengths}, {"x1", points[0]}, batch, kChecks);
              const auto empty = [&](at::ScalarType dtype) {
                return at::empty_symint(shape, points[0].options().dtype(dtype));
              };
              const at::ScalarType dtype = points[0].scalar_type();
              Tensors results{empty(dtype), empty(at::kLong)};
              if (save && measure.needs_distances() && dtype != real_type(dtype))
                results.push_back(empty(real_type(dtype)));
              if (solver) {
                solve({points[0], points[1], lengths.value_or(Tensor()),
                       query_lengths.value_or(Tensor()), measure, self_offset, results[0],
                       results[1], results.size() > 2 ? results[2] : Tensor()},
                      *solver);
              }
              return results;
            });
  add_entry(library, "_knn_backward", key,
            [solver](const Tensor& grad, TensorList points, const Tensor& indices,
                     const OptionalTensor& distances, int64_t kind, double p, bool squared,
                     SideMask mask) {
              Gradient call{points, measure_of(kind, p, squared), grad, indices};
              kChecks.strided({"indices", indices});
              const c10::SymDimVector shape = checked_shape(
                  points, call.measure.metric, indices.dim() > 0 ? indices.sym_size(-1) : 0);
              const Argument x1{"x1", points[0]};
              kChecks.matches({"indices", indices}, x1, shape, at::kLong);
              kChecks.matches({"grad", grad}, x1, shape, x1.tensor.scalar_type());
              if (call.measure.needs_distances()) {
                call.distances = distances.value_or(Tensor());
                kChecks.matches({"distances", call.distances}, x1, shape,
                                real_type(grad.scalar_type()));
              }
              Tensors results;
              for (const size_t side : {0, 1}) {
                if (!mask[side]) continue;
                call.results[side] = at::empty_symint(points[side].sym_sizes(), grad.options());
                results.push_back(call.results[side]);
              }
              if (!solver) return results;
              if (grad.numel() > 0 && points[1].numel() > 0 && p != 0) {
                solver->gradient(call);
              } else {
                for (const Tensor& result : results) result.zero_();
              }
              return results;
            });
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m,
                   "knn(Tensor x1, Tensor x2, int k, float p=2.0, *, bool squared=False, "
                   "bool exclude_self=False, Tensor? lengths=None, str metric=\"minkowski\", "
                   "Tensor? query_lengths=None) -> (Tensor, Tensor)",
                   TORCH_FN(knn));
  define(m,
         "_knn(Tensor[] points, Tensor? lengths, Tensor? query_lengths, int k, int kind, float p, "
         "bool squared, int? self_offset, bool save) -> Tensor[]");
  define(m,
         "_knn_backward(Tensor grad, Tensor[] points, Tensor indices, Tensor? distances, int kind, "
         "float p, bool squared, bool[2] mask) -> Tensor[]");
  register_entry(m, c10::DispatchKey::Meta, std::nullopt);
}

}  // namespace hipgrad::neighbours
