// The GPU entry: describes a product to the kernels, or hands it to the vendor's library.
#include "gemm/gpu.h"

#include "common/gpu.h"
#include "elementwise/ops.h"
#include "hip/common/integer.h"
#include "hip/gemm/gemm.h"
#include "reorder/ops.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;

hip::gemm::Matrix describe(const Tensor& tensor, int64_t row_dim, int64_t column_dim) {
  const auto* storage = static_cast<const char*>(tensor.storage().data());
  return {tensor.const_data_ptr(),
          broadcast_stride(tensor, -3),
          broadcast_stride(tensor, row_dim),
          broadcast_stride(tensor, column_dim),
          storage,
          storage + tensor.storage().nbytes()};
}

// Merges the batch dimensions where both operands allow it. Returns false if more remain than the
// kernels can address.
bool describe_batch(hip::gemm::Problem& problem, const Tensor& a, const Tensor& b) {
  int outer = 0;
  int64_t end_of_a = 0, end_of_b = 0;  // the strides with which the next dimension would merge
  for (int64_t dim = a.dim() - 3; dim >= 0; --dim) {
    if (a.size(dim) == 1) continue;
    if (problem.batch <= 1) {
      problem.a.batch_stride = a.stride(dim);
      problem.b.batch_stride = b.stride(dim);
    } else if (a.stride(dim) != end_of_a || b.stride(dim) != end_of_b) {
      if (outer == hip::gemm::kOuterDims) return false;
      problem.a.jumps.at(outer) = a.stride(dim) - end_of_a;
      problem.b.jumps.at(outer) = b.stride(dim) - end_of_b;
      problem.periods.at(outer++) = problem.batch;
    }
    problem.batch *= a.size(dim);
    end_of_a = a.size(dim) * a.stride(dim);
    end_of_b = a.size(dim) * b.stride(dim);
  }
  return true;
}

// Describes the product without its bias. Returns nullopt if the kernels cannot address the
// operands.
std::optional<hip::gemm::Problem> problem_of(const Tensor& batch1, const Tensor& batch2,
                                             double alpha) {
  hip::gemm::Problem problem{.dtype = dtype_of(batch1),
                             .batch = 1,
                             .m = batch1.size(-2),
                             .n = batch2.size(-1),
                             .k = alpha == 0 ? 0 : batch1.size(-1),
                             .a = describe(batch1, -2, -1),
                             .b = describe(batch2, -1, -2),
                             .alpha = batch1.size(-1) == 0 ? 0 : alpha};
  return describe_batch(problem, batch1, batch2) ? std::optional(problem) : std::nullopt;
}

// Whether the batch can be folded into M, as one tall product. All batch entries must share the
// second operand, and the rows of `rows` must be evenly spaced across the entries.
bool folds(const Tensor& rows, const Tensor& batch2, int64_t m) {
  return batch2.dim() == 3 && batch2.size(0) > 1 && batch2.stride(0) == 0 &&
         (m == 1 || broadcast_stride(rows, -3) == m * broadcast_stride(rows, -2));
}

// Copies `x` with each row padded to a whole number of aligned vectors, and returns a view of the
// copy in the shape of `x`. If `x` is column-major, its columns are padded instead.
Tensor padded(const Tensor& x) {
  if (x.stride(-1) > x.stride(-2)) return padded(x.mT()).mT();
  const int64_t length = x.size(-1);
  const int64_t pitch = hip::round_up(length, hip::kVectorBytes / x.element_size());
  const Tensor blocked = reorder::blocking_op<true>().call(x.movedim(-1, 1), pitch);
  return blocked.squeeze(1).narrow(-1, 0, length);
}

// Allocates a contiguous tensor, and points `data` at its memory.
Tensor allocate(void*& data, at::IntArrayRef shape, const at::TensorOptions& options) {
  Tensor result = at::empty(shape, options);
  data = result.mutable_data_ptr();
  return result;
}

Tensor product_on_gpu(const Bias& input, const Tensor& batch1, const Tensor& batch2, double beta,
                      double alpha, std::string_view algo) {
  check_product(input, batch1, batch2, algo);
  Tensor result = empty_product(batch1, batch2);
  write_product(result, input, batch1, batch2, beta, alpha, algo);
  return result;
}

// Computes all gradients, and reads the incoming gradient as few times as the kernels allow.
std::vector<Tensor> gradients_on_gpu(const Tensor& grad, const Tensor& batch1, const Tensor& batch2,
                                     at::OptionalSymIntArrayRef input_shape, double beta,
                                     double alpha, std::string_view algo) {
  check_backward(grad, batch1, batch2, input_shape, algo);
  const auto separately = [&] {
    return separate_gradients(grad, batch1, batch2, input_shape, beta, alpha, algo);
  };
  const auto left = problem_of(grad, batch2.mT(), alpha);
  const auto right = problem_of(batch1.mT(), grad, alpha);
  if (algo == "blas" || !left || !right || grad.numel() == 0 || batch1.numel() == 0 ||
      folds(grad, batch2, grad.size(-2))) {
    return separately();
  }
  const Gpu gpu(grad.device());
  hip::gemm::Gradients problem{*left, *right, beta};
  const at::IntArrayRef shape =
      input_shape ? C10_AS_INTARRAYREF_SLOW(*input_shape) : at::IntArrayRef();
  auto extras = input_shape && beta != 0 ? extras_of(problem, gpu.limits()) : hip::gemm::Extras{};
  extras.scaled &= c10::multiply_integers(shape) == grad.numel();
  extras.column_sums &= !extras.scaled && (shape.size() < 2 || shape.end()[-2] == 1);
  if ((algo == "auto" && suits_blas(problem, extras.column_sums, gpu.limits())) ||
      padding_for(*left, gpu.limits()).any() || padding_for(*right, gpu.limits()).any()) {
    return separately();
  }

  std::vector results{allocate(problem.left.result, batch1.sizes(), grad.options()),
                      allocate(problem.right.result, batch2.sizes(), grad.options())};
  Tensor scaled, column_sums;
  if (extras.scaled) scaled = allocate(problem.scaled, shape, grad.options());
  if (extras.column_sums) {
    at::DimVector one_row(grad.sizes());
    one_row.end()[-2] = 1;
    column_sums = allocate(problem.right.column_sums, one_row,
                           grad.options().dtype(real_type(grad.scalar_type())));
  }
  gpu.solve(problem);
  if (scaled.defined()) {
    results.push_back(scaled);
  } else if (column_sums.defined()) {
    results.push_back(elementwise::sum_to(column_sums, *input_shape, grad.scalar_type(), beta));
  } else if (input_shape) {
    results.push_back(bias_gradient(grad, *input_shape, beta));
  }
  return results;
}

}  // namespace

void write_product(const Tensor& result, const Bias& input, const Tensor& batch1,
                   const Tensor& batch2, double beta, double alpha, std::string_view algo) {
  if (result.numel() == 0) return;
  const bool biased = input && beta != 0;
  const int64_t m = batch1.size(-2);
  if (folds(batch1, batch2, m) && (!biased || folds(*input, batch2, m))) {
    const int64_t batch = batch1.size(0);
    const auto tall = [&](const Tensor& x) {
      return x.expand({batch, m, x.dim() > 0 ? -1 : 1}).flatten(0, 1).unsqueeze(0);
    };
    const Bias bias = biased ? Bias(tall(*input)) : std::nullopt;
    return write_product(tall(result), bias, tall(batch1), batch2.narrow(0, 0, 1), beta, alpha,
                         algo);
  }

  const auto problem = problem_of(batch1, batch2, alpha);
  if (!problem)
    return write_product(result, input, copy_of(batch1), copy_of(batch2), beta, alpha, algo);
  const Tensor bias = biased ? flat_bias(*input, batch1) : Tensor();
  const auto completed = [&](hip::gemm::Problem plain) {
    if (biased) plain.bias = describe(bias, -2, -1);
    plain.beta = biased ? beta : 0;
    plain.result = result.mutable_data_ptr();
    return plain;
  };

  const Gpu gpu(batch1.device());
  if (algo == "blas" || (algo == "auto" && suits_blas(completed(*problem), gpu.limits()))) {
    if (!DryRun::skips("blas")) aten_product(result, input, batch1, batch2, beta, alpha);
  } else if (const auto pads = padding_for(*problem, gpu.limits()); pads.any()) {
    const Tensor a = pads.a ? padded(batch1) : batch1, b = pads.b ? padded(batch2) : batch2;
    gpu.solve(completed(problem_of(a, b, alpha).value()));
  } else {
    gpu.solve(completed(*problem));
  }
}

bool is_writable_as_result(const Tensor& tensor) {
  return tensor.is_contiguous() && hip::is_aligned(tensor.const_data_ptr(), hip::kVectorBytes);
}

bool suits_blas(const Tensor& batch1, const Tensor& batch2) {
  const auto problem = problem_of(batch1, batch2, 1);
  return !problem || suits_blas(*problem, limits_for(batch1.device()));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_entry(m, "_baddbmm", kernel_key(), product_on_gpu);
  add_entry(m, "_baddbmm_backward", kernel_key(), gradients_on_gpu);
}

}  // namespace hipgrad::gemm
