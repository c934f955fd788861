// The GPU entry: describes a product to the kernels, or hands it to the vendor's library.
#include "gemm/gpu.h"

#include <ATen/ops/addmm.h>

#include "common/gpu.h"
#include "elementwise/ops.h"
#include "hip/common/integer.h"
#include "hip/gemm/strategies.h"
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
// copy in the shape of `x`.
Tensor with_padded_rows(const Tensor& x) {
  const int64_t length = x.size(-1);
  const int64_t pitch = hip::round_up(length, hip::kVectorBytes / x.element_size());
  const Tensor blocked = reorder::blocking_op<true>().call(x.movedim(-1, 1), pitch);
  return blocked.squeeze(1).narrow(-1, 0, length);
}

// If `x` is column-major, this pads its columns instead.
Tensor padded(const Tensor& x) {
  return x.stride(-1) > x.stride(-2) ? with_padded_rows(x.mT()).mT() : with_padded_rows(x);
}

Tensor padded_if(bool wanted, const Tensor& x) { return wanted ? padded(x) : x; }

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

hip::gemm::Blas blas_for(std::string_view algo, const hip::Limits& limits) {
  if (algo == "hip") return hip::gemm::Blas::kNever;
  return uses_tf32(limits) ? hip::gemm::Blas::kTf32 : hip::gemm::Blas::kExact;
}

// The tensors of a product.
struct Operands {
  Tensor result;
  Bias input;
  Tensor batch1, batch2;
};

// `x` has the padded copies that the route wants.
void follow(const hip::gemm::Route& route, const hip::gemm::Problem& problem, const Operands& x,
            const Gpu& gpu) {
  if (route.blas) {
    if (!DryRun::skips("blas"))
      aten_product(x.result, x.input, x.batch1, x.batch2, problem.beta, problem.alpha);
  } else if (route.padding.any()) {
    auto aligned = problem_of(x.batch1, x.batch2, problem.alpha).value();
    aligned.bias = problem.bias;
    aligned.beta = problem.beta;
    aligned.result = problem.result;
    gpu.solve(aligned, plan_tiles(aligned, gpu.limits()));
  } else {
    gpu.solve(problem, route.plan);
  }
}

// The kernels take a bias that is broadcast over all batch dimensions, or over none.
hip::gemm::BiasGradient describe_bias(at::IntArrayRef shape, const Tensor& grad) {
  const auto size = [&](int64_t dim) { return -dim <= std::ssize(shape) ? shape.end()[dim] : 1; };
  int64_t entries = 1;
  for (int64_t dim = -grad.dim(); dim < -2; ++dim) entries *= size(dim);
  const bool sums_entries = entries * grad.size(-2) * grad.size(-1) < grad.numel();
  return {.wanted = entries == 1 || !sums_entries,
          .sums_entries = sums_entries,
          .sums_rows = size(-2) < grad.size(-2),
          .sums_columns = size(-1) < grad.size(-1)};
}

// Computes all gradients, and reads the incoming gradient as few times as pays.
std::vector<Tensor> gradients_on_gpu(const Tensor& grad, const Tensor& batch1, const Tensor& batch2,
                                     at::OptionalSymIntArrayRef input_shape, double beta,
                                     double alpha, std::string_view algo) {
  using hip::gemm::GradientsPlan;
  check_backward(grad, batch1, batch2, input_shape, algo);
  const auto left = problem_of(grad, batch2.mT(), alpha);
  const auto right = problem_of(batch1.mT(), grad, alpha);
  // With an alpha of 0 the products do not read the incoming gradient, so they have nothing to
  // share.
  if (algo == "blas" || alpha == 0 || !left || !right || grad.numel() == 0 || batch1.numel() == 0 ||
      folds(grad, batch2, grad.size(-2))) {
    return separate_gradients(grad, batch1, batch2, input_shape, beta, alpha, algo);
  }
  const Gpu gpu(grad.device());
  hip::gemm::Gradients problem{*left, *right, beta};
  const at::IntArrayRef shape =
      input_shape ? C10_AS_INTARRAYREF_SLOW(*input_shape) : at::IntArrayRef();
  if (input_shape && beta != 0) problem.bias = describe_bias(shape, grad);
  const GradientsPlan chosen = plan(problem, gpu.limits(), blas_for(algo, gpu.limits()));

  std::vector results{allocate(problem.left.result, batch1.sizes(), grad.options()),
                      allocate(problem.right.result, batch2.sizes(), grad.options())};
  // The unrounded sums of the incoming gradient's columns or rows, from each split of a product.
  Tensor sums;
  const auto allocate_sums = [&](void*& data, const hip::gemm::Route& route, int summed_dim) {
    at::DimVector sizes(grad.sizes());
    sizes.end()[summed_dim] = 1;
    sizes.insert(sizes.begin(), route.plan.splits);
    return allocate(data, sizes, grad.options().dtype(real_type(grad.scalar_type())));
  };
  if (chosen.bias == GradientsPlan::Bias::kWhole) {
    results.push_back(allocate(problem.bias.result, shape, grad.options()));
  } else if (chosen.bias == GradientsPlan::Bias::kColumnSums) {
    sums = allocate_sums(problem.right.column_sums, chosen.right, -2);
  } else if (chosen.bias == GradientsPlan::Bias::kRowSums) {
    sums = allocate_sums(problem.row_sums, chosen.left, -1);
  }
  if (chosen.strategy == GradientsPlan::Strategy::kSeparate) {
    // Both products share one padded copy of the incoming gradient.
    const hip::gemm::Padding &of_left = chosen.left.padding, &of_right = chosen.right.padding;
    const Tensor aligned = padded_if(of_left.a || of_right.b, grad);
    const auto of_batch1 = [&] {
      follow(chosen.left, problem.left,
             {results[0], {}, of_left.a ? aligned : grad, padded_if(of_left.b, batch2.mT())}, gpu);
    };
    // The larger operand may still be in the L2 cache, until the write of its gradient evicts it.
    const bool batch2_is_larger = batch2.numel() > batch1.numel();
    if (batch2_is_larger) of_batch1();
    follow(chosen.right, problem.right,
           {results[1], {}, padded_if(of_right.a, batch1.mT()), of_right.b ? aligned : grad}, gpu);
    if (!batch2_is_larger) of_batch1();
  } else {
    gpu.solve(problem, chosen);
  }
  if (sums.defined()) {
    results.push_back(elementwise::sum_to(sums, *input_shape, grad.scalar_type(), beta));
  } else if (input_shape && chosen.bias == GradientsPlan::Bias::kApart) {
    results.push_back(bias_gradient(grad, *input_shape, beta));
  }
  return results;
}

// Only BLAS gives the product of half types in float32. The emulator's BLAS is ATen's on the CPU.
void write_sums_with_blas(Tensor sums, const Tensor& a, const Tensor& b, bool adds, double alpha) {
  if (DryRun::skips("blas")) return;
  TORCH_CHECK(a.scalar_type() != at::kHalf || !at::globalContext().allowFP16AccumulationCuBLAS(),
              "hipgrad: this operator needs float32 sums, but "
              "torch.backends.cuda.matmul.allow_fp16_accumulation is set");
  const at::ScalarType dtype = sums.scalar_type();
  if (a.is_cpu()) {
    const at::ScalarType real = real_type(dtype);
    sums.copy_(at::addmm(sums.to(real), a.to(real), b.to(real), adds ? 1 : 0, alpha));
  } else if (a.scalar_type() == dtype) {
    at::addmm_out(sums, sums, a, b, adds ? 1 : 0, alpha);
  } else {
    at::addmm_out(sums, sums, a, b, dtype, adds ? 1 : 0, alpha);
  }
}

// The tensors are batches of one matrix.
void write_sums_with_kernels(const Tensor& sums, const Tensor& a, const Tensor& b, bool adds,
                             double alpha) {
  if (!adds && is_writable_as_result(sums)) return write_product(sums, {}, a, b, 0, alpha, "hip");
  // Our kernels do not add to their result, so it is the bias of a new one, some rows at a time.
  constexpr int64_t kPartBytes = 60 << 20;
  const int64_t step =
      std::max<int64_t>(kPartBytes / 128 / sums.size(2) / sums.element_size(), 1) * 128;
  for (int64_t first = 0; first < sums.size(1); first += step) {
    const Tensor rows = sums.slice(1, first, first + step);
    const Tensor found =
        product_on_gpu(rows, a.slice(1, first, first + step), b, adds ? 1 : 0, alpha, "hip");
    if (DryRun::current() == nullptr) rows.copy_(found);
  }
}

}  // namespace

Tensor with_aligned_rows(const Tensor& matrix) {
  const int64_t width = hip::kVectorBytes / matrix.element_size(), length = matrix.size(1);
  const bool aligned = matrix.stride(1) == 1 && matrix.stride(0) >= length && length % width == 0 &&
                       matrix.stride(0) % width == 0 &&
                       hip::is_aligned(matrix.const_data_ptr(), hip::kVectorBytes);
  if (aligned) return matrix;
  // The stride of a single row is arbitrary, so it is set here.
  return with_padded_rows(matrix.unsqueeze(0))
      .as_strided(matrix.sizes(), {hip::round_up(length, width), 1});
}

void write_sums(const Tensor& sums, const Tensor& a, const Tensor& b, bool adds, double alpha) {
  if (sums.numel() == 0) return;
  // BLAS is several times slower if the lines of `a` end within a vector, even if they are aligned.
  // So their ends get a product of their own.
  constexpr int64_t kGranule = 8, kShortestLine = 512;
  const int64_t along = a.stride(1) == 1 ? 1 : 0, whole = a.size(along) / kGranule * kGranule;
  const int64_t k = a.size(1);
  const hip::Limits limits = limits_for(a.device());
  const auto with_kernels = [&] {
    write_sums_with_kernels(sums.unsqueeze(0), a.unsqueeze(0), b.unsqueeze(0), adds, alpha);
  };
  // A sum that is rounded to a half type must not be rounded in parts.
  if (sums.element_size() == 2 &&
      ((along == 1 && whole < k) ||
       !hip::gemm::blas_rounds_once(dtype_of(a), sums.numel(), k, limits))) {
    return with_kernels();
  }
  if (whole >= kShortestLine && whole < a.size(along)) {
    for (const auto& [begin, end] : {std::pair{int64_t{0}, whole}, {whole, a.size(along)}}) {
      write_sums(along == 0 ? sums.slice(0, begin, end) : sums, a.slice(along, begin, end),
                 along == 1 ? b.slice(0, begin, end) : b, adds || (along == 1 && begin > 0), alpha);
    }
  } else if (a.element_size() == 2) {
    // Matrix cores truncate their sums, so a long one is cut into parts that BLAS adds up.
    const int64_t longest =
        longest_split(hip::gemm::Plan::Strategy::kTiles, dtype_of(a), 1, limits);
    const int64_t step = a.scalar_type() == at::kHalf && k > longest ? longest / 64 * 64 : k;
    for (int64_t first = 0; first < k; first += step) {
      write_sums_with_blas(sums, a.slice(1, first, first + step), b.slice(0, first, first + step),
                           adds || first > 0, alpha);
    }
  } else if (suits_blas(a.unsqueeze(0), b.unsqueeze(0))) {
    write_sums_with_blas(sums, a, b, adds, alpha);
  } else {
    with_kernels();
  }
}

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

  auto problem = problem_of(batch1, batch2, alpha);
  if (!problem)
    return write_product(result, input, copy_of(batch1), copy_of(batch2), beta, alpha, algo);
  const Tensor bias = biased ? flat_bias(*input, batch1) : Tensor();
  if (biased) problem->bias = describe(bias, -2, -1);
  problem->beta = biased ? beta : 0;
  problem->result = result.mutable_data_ptr();
  const Gpu gpu(batch1.device());
  const auto chosen = algo == "blas" ? hip::gemm::Route{.blas = true}
                                     : route(*problem, gpu.limits(), blas_for(algo, gpu.limits()));
  follow(chosen, *problem,
         {result, input, padded_if(chosen.padding.a, batch1), padded_if(chosen.padding.b, batch2)},
         gpu);
}

bool is_writable_as_result(const Tensor& tensor) {
  return tensor.is_contiguous() && hip::is_aligned(tensor.const_data_ptr(), hip::kVectorBytes);
}

bool suits_blas(const Tensor& batch1, const Tensor& batch2) {
  const auto problem = problem_of(batch1, batch2, 1);
  const hip::Limits limits = limits_for(batch1.device());
  return !problem || route(*problem, limits, blas_for("auto", limits)).blas;
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_entry(m, "_baddbmm", kernel_key(), product_on_gpu);
  add_entry(m, "_baddbmm_backward", kernel_key(), gradients_on_gpu);
}

}  // namespace hipgrad::gemm
