// Derivatives and batching rules. Every derivative is a call of _kernel_gradients (see ops.h).
#include <ATen/ops/zeros_like.h>

#include "common/batching.h"
#include "common/function.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using at::TensorList;

// The base of both derivative rules. Each rule saves its inputs, followed by the normalizers if
// there are any. In a set of five tensors, an undefined tensor stands for zero.
struct Rule {
  int64_t profile;
  double lengthscale;
  bool exclude_self;
  int64_t self_offset;
  int64_t mask = 0;  // the operands that the operator has a result for
  Tensor normalizers;

  auto settings() { return std::tie(profile, lengthscale, exclude_self, self_offset, mask); }
  Tensors saved(TensorList inputs, TensorList /*results*/) const {
    return joined({inputs, normalizers});
  }

  // Calls _kernel_gradients, and returns one tensor for each operand, undefined if it is not
  // wanted.
  Tensors gradients(Tensors sets, const Tensor& cache, Mask wanted) const {
    Tensors all(kOperands);
    if (wanted.none()) return all;
    for (size_t index = kOperands; index < sets.size(); ++index) {
      if (!sets[index].defined()) sets[index] = at::zeros_like(sets[index % kOperands]);
    }
    const Tensors found =
        gradients_op().call(sets, if_defined(cache), profile, lengthscale, exclude_self,
                            self_offset, static_cast<int64_t>(wanted.to_ulong()));
    for (size_t operand = 0, next = 0; operand < kOperands; ++operand) {
      if (wanted[operand]) all[operand] = found[next++];
    }
    return all;
  }
};

// The derivative rule of _kernel_product. Its inputs are the five operands, with u undefined.
struct Product : Rule {
  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    Tensors set = saved.slice(0, kOperands).vec();
    set[kU] = grads[0];
    return gradients(set, saved.back(), needs.to_ulong());
  }

  Tensors jvp(TensorList inputs, TensorList results, TensorList tangents) const {
    Tensors sets = joined({inputs, tangents});
    sets[kU] = at::zeros_like(results[0]);
    return {gradients(sets, normalizers, 1 << kU)[kU]};
  }
};

// The derivative rule of _kernel_gradients. That operator is linear and symmetric in its
// directions, and an incoming gradient acts as one more direction.
struct Gradients : Rule {
  // Calls the operator with `direction` in place of set number `set`. Set 0 holds the operands, so
  // in that case `direction` is appended as a further set instead.
  Tensors along(TensorList sets, size_t set, TensorList direction, const Tensor& cache,
                Mask wanted) const {
    Tensors changed = set == 0 ? joined({sets, direction}) : sets.vec();
    if (set > 0)
      std::ranges::copy(direction, changed.begin() + static_cast<int64_t>(set * kOperands));
    return gradients(changed, cache, any_defined(direction) ? wanted : Mask{});
  }

  Tensors backward(TensorList saved, TensorList grads, Needs needs) const {
    const TensorList sets = saved.slice(0, saved.size() - 1);
    Tensors direction(kOperands), found;
    for (size_t operand = 0, next = 0; operand < kOperands; ++operand) {
      if (Mask(mask)[operand]) direction[operand] = grads[next++];
    }
    for (size_t first = 0; first < sets.size(); first += kOperands) {
      const Mask wanted = (needs >> first).to_ulong();
      found = joined({found, along(sets, first / kOperands, direction, saved.back(), wanted)});
    }
    return found;
  }

  Tensors jvp(TensorList sets, TensorList /*results*/, TensorList tangents) const {
    Tensors sums(kOperands);
    for (size_t first = 0; first < sets.size(); first += kOperands) {
      const Tensors terms =
          along(sets, first / kOperands, tangents.slice(first, kOperands), normalizers, mask);
      std::ranges::transform(sums, terms, sums.begin(), sum_of);
    }
    std::erase_if(sums, [](const Tensor& sum) { return !sum.defined(); });
    return sums;
  }
};

Tensors product(const Tensor& x, const Tensor& y, const Tensor& v, const Tensor& l, bool log,
                int64_t profile, double lengthscale, bool exclude_self, int64_t self_offset) {
  Tensors results = call_below_autograd(product_op(), x, y, v, l, log, profile, lengthscale,
                                        exclude_self, self_offset);
  differentiate(
      Product{{profile, lengthscale, exclude_self, self_offset, 0, log ? results[1] : Tensor()}},
      {x, y, Tensor(), v, l}, results[0]);
  return results;
}

Tensors gradients(TensorList sets, const OptionalTensor& normalizers, int64_t profile,
                  double lengthscale, bool exclude_self, int64_t self_offset, int64_t mask) {
  Tensors results = call_below_autograd(gradients_op(), sets, normalizers, profile, lengthscale,
                                        exclude_self, self_offset, mask);
  differentiate(Gradients{{profile, lengthscale, exclude_self, self_offset, mask,
                           normalizers.value_or(Tensor())}},
                sets, results);
  return results;
}

// Merges vmap's dimension into the batch dimension.
Tensor folded(const Batch& batch, const Tensor& x) { return batch.first(x).flatten(0, 1); }

OptionalTensor folded(const Batch& batch, const OptionalTensor& x) {
  return x ? OptionalTensor(folded(batch, *x)) : std::nullopt;
}

Tensors unfolded(const Batch& batch, Tensors results, const Tensor& x) {
  for (Tensor& result : results) result = batch.unflatten(result, x.sym_size(0));
  return results;
}

Tensors batched_product(const Batch& batch, const Tensor& x, const Tensor& y, const Tensor& v,
                        const Tensor& l, bool log, int64_t profile, double lengthscale,
                        bool exclude_self, int64_t self_offset) {
  return unfolded(
      batch,
      product_op().call(folded(batch, x), folded(batch, y), folded(batch, v), folded(batch, l), log,
                        profile, lengthscale, exclude_self, self_offset),
      x);
}

Tensors batched_gradients(const Batch& batch, TensorList sets, const OptionalTensor& normalizers,
                          int64_t profile, double lengthscale, bool exclude_self,
                          int64_t self_offset, int64_t mask) {
  Tensors all;
  for (const Tensor& x : sets) all.push_back(folded(batch, x));
  return unfolded(batch,
                  gradients_op().call(all, folded(batch, normalizers), profile, lengthscale,
                                      exclude_self, self_offset, mask),
                  sets[0]);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipgrad, Autograd, m) {
  m.impl("_kernel_product", TORCH_FN(product));
  m.impl("_kernel_gradients", TORCH_FN(gradients));
}

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  add_batching_rule(m, "_kernel_product", product_op, batched_product);
  add_batching_rule(m, "_kernel_gradients", gradients_op, batched_gradients);
}

}  // namespace hipgrad::kernel_sums
