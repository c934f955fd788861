// The GPU entry: describes each problem to the kernels.
#include "points/gpu.h"

#include "neighbours/ops.h"

namespace hipgrad::neighbours {
namespace {

using at::Tensor;

// Returns the merged batch dimensions of the results, with the strides of `sides`.
template <class... Sides>
auto batch_of(const Tensor& indices, const Sides&... sides) {
  hip::Dims<sizeof...(Sides)> batch;
  for (int64_t dim = -3; dim >= -indices.dim(); --dim)
    batch.push_back({indices.size(dim), {broadcast_stride(sides, dim)...}});
  return hip::merged(std::move(batch));
}

void search_on_gpu(const Search& call) {
  Gpu(call.queries.device())
      .solve(hip::neighbours::Problem{
          .measure = call.measure,
          .dtype = dtype_of(call.queries),
          .features = call.queries.size(-1),
          .queries = points_of(call.queries),
          .gallery = points_of(call.gallery),
          .batch = batch_of(call.indices, call.queries, call.gallery),
          .lengths = static_cast<const int64_t*>(data_or_null(call.lengths)),
          .query_lengths = static_cast<const int64_t*>(data_or_null(call.query_lengths)),
          .k = static_cast<int>(call.indices.size(-1)),
          .excludes_self = call.self_offset.has_value(),
          .self_offset = call.self_offset.value_or(0),
          .distances = call.distances.mutable_data_ptr(),
          .unrounded = mutable_or_null(call.unrounded),
          .indices = call.indices.mutable_data_ptr<int64_t>()});
}

void gradient_on_gpu(const Gradient& call) {
  const Gpu gpu(call.grad.device());
  const Tensor grad = call.grad.contiguous(), indices = call.indices.contiguous();
  const Tensor distances = call.distances.defined() ? call.distances.contiguous() : Tensor();
  const int64_t features = call.points[0].size(-1);
  for (const size_t side : {0, 1}) {
    const Tensor& result = call.results[side];
    if (!result.defined()) continue;
    auto batch = batch_of(indices, call.points[0], call.points[1], result);
    for (auto& dim : batch) dim.stride[hip::neighbours::GradientProblem::kResult] /= features;
    gpu.solve(hip::neighbours::GradientProblem{.measure = call.measure,
                                               .dtype = dtype_of(grad),
                                               .features = features,
                                               .queries = points_of(call.points[0]),
                                               .gallery = points_of(call.points[1]),
                                               .batch = batch,
                                               .k = static_cast<int>(indices.size(-1)),
                                               .grad = grad.const_data_ptr(),
                                               .distances = data_or_null(distances),
                                               .indices = indices.const_data_ptr<int64_t>(),
                                               .of_gallery = side == 1,
                                               .result = result.mutable_data_ptr(),
                                               .result_rows = result.numel() / features});
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  register_entry(m, kernel_key(), Solver{search_on_gpu, gradient_on_gpu});
}

}  // namespace hipgrad::neighbours
