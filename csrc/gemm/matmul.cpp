// torch.matmul's ranks and broadcasting, as views around the batched product.
#include <ATen/ExpandUtils.h>

#include "common/layout.h"
#include "gemm/broadcast.h"

namespace hipgrad::gemm {
namespace {

using at::Tensor;

// Finds the run of innermost batch dimensions in which `x` has size 1, and so is broadcast. Returns
// the first dimension of the run, or the row dimension if the run is empty.
int64_t first_shared(const Tensor& x) {
  int64_t dim = x.dim() - 2;
  while (dim > 0 && x.sym_size(dim - 1) == 1) --dim;
  return dim;
}

// Whether it pays to copy `rows` so that the batch folds into one product. It pays if each entry's
// rows and results together are smaller than the `shared` matrix. The copy then moves fewer bytes
// than reading that matrix, and writing its gradient, once for each entry.
bool copy_pays(const Tensor& rows, const Tensor& shared) {
  const c10::SymInt k = shared.sym_size(-2), n = shared.sym_size(-1);
  return rows.sym_size(-2) * (k + n) < k * n;
}

// The operands must have the same rank, which is at least 3. Batch entries that share an operand
// are folded into one larger product, whose backward needs no sum over the batch.
Tensor product_of_matrices(const Tensor& a, const Tensor& b, std::string_view algo) {
  const int64_t rows_dim = a.dim() - 2, first = first_shared(b), first_of_a = first_shared(a);
  if (first_of_a < first && copy_pays(b.mT(), a.mT())) {
    return copy_of(product_of_matrices(b.mT(), a.mT(), algo).mT());
  }
  const bool merges = rows_merge(a, first);
  if (first == rows_dim || !(merges || copy_pays(a, b))) return broadcast_product(a, b, algo);

  c10::SymDimVector folded(a.sym_sizes());
  for (int64_t dim = first; dim < rows_dim; ++dim)
    folded[rows_dim] *= std::exchange(folded[dim], 1);
  const Tensor rows = (merges ? a : copy_of(a)).reshape_symint(folded);
  return broadcast_product(rows, b, algo)
      .reshape_symint(shape_of(at::infer_size_symdimvector(batch_of(a), batch_of(b)),
                               a.sym_size(-2), b.sym_size(-1)));
}

}  // namespace

Tensor matmul(const Tensor& input, const Tensor& other, std::string_view algo) {
  constexpr Checks kChecks("matmul");
  check_types(kChecks, {"input", input}, {"other", other}, algo);
  kChecks.that(input.dim() > 0 && other.dim() > 0 &&
                   input.sym_size(-1) == other.sym_size(other.dim() > 1 ? -2 : -1) &&
                   broadcasts(batch_of(input), batch_of(other)),
               "input and other must be (..., m, k) or (k), and (..., k, n) or (k), with batches "
               "that broadcast, but have shapes ",
               input.sym_sizes(), " and ", other.sym_sizes());

  const int64_t rank = std::max(input.dim(), other.dim());
  const auto padded = [&](Tensor x) {
    while (x.dim() < std::max<int64_t>(rank, 3)) x = x.unsqueeze(0);
    return x;
  };
  Tensor result = product_of_matrices(padded(input),
                                      padded(other.dim() > 1 ? other : other.unsqueeze(1)), algo);
  if (rank < 3) result = result.squeeze(0);
  if (input.dim() == 1) result = result.squeeze(-2);
  return other.dim() == 1 ? result.squeeze(-1) : result;
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  define_composite(m, "matmul(Tensor input, Tensor other, *, str algo=\"auto\") -> Tensor",
                   TORCH_FN(matmul));
}

}  // namespace hipgrad::gemm
