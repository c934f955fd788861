"""Batched products: the public functions, and their rules for tracing, vmap and sharding."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.library import register_fake

from hipgrad._operator import Batch, Operator, batch_first
from hipgrad._sharding import Split, broadcast_splits


class _Product(Operator):
    """baddbmm, or bmm, which has no bias and no scales."""

    def _first_factor(self) -> int:
        return 1 if self is _baddbmm else 0

    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        first = self._first_factor()
        a, b = (x.to(grad.dtype) for x in args[first : first + 2])  # autocast may have lowered them
        beta, alpha = args[3:5] if first else (0, 1)
        if index < first:
            shape = args[0].shape
            found = beta * grad.sum_to_size(shape) if beta else grad.new_zeros(shape)
        else:
            factors = (grad, b.mT) if index == first else (a.mT, grad)
            found = baddbmm(grad.new_zeros(()), *factors, beta=0, alpha=alpha, algo=args[-1])
        return found.to(args[index].dtype)

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        first = self._first_factor()
        tensors = [batch_first(args[i], dims[i], 3 if i < first else 0) for i in range(first + 2)]
        counts = [x.shape[1] for x in tensors[first:]]
        joined = [
            x.expand(size, count, *x.shape[2:]).flatten(0, 1)
            for x, count in zip(tensors, counts[:first] + counts, strict=True)
        ]
        result = self.call(*joined, *args[first + 2 :])
        return result.view(size, counts[0], *result.shape[1:])

    def splits(self, *args: Any) -> list[Split]:
        a = self._first_factor()
        bias = {split.result: split.arguments for split in broadcast_splits(args[:1]) if a}
        factors = {-3: [a, a + 1], -2: [a], -1: [a + 1]}
        return [
            Split(dim, dict.fromkeys(places, dim) | bias.get(dim, {}))
            for dim, places in factors.items()
        ]


_baddbmm, _bmm = _Product("baddbmm"), _Product("bmm")


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    algo: str = "auto",
) -> Tensor:
    """Returns `beta * input + alpha * batch1 @ batch2`, for (b, m, k) and (b, k, n) factors.

    `input` broadcasts to (b, m, n), and is not read if `beta` is 0. `algo="hip"` always runs
    hipgrad's kernels, "blas" the vendor's library, and "auto" that only for large products.
    """
    return _baddbmm.call(input, batch1, batch2, beta, alpha, algo)


def bmm(input: Tensor, mat2: Tensor, *, algo: str = "auto") -> Tensor:
    """Returns `input @ mat2`, for (b, m, k) and (b, k, n) factors. `algo` is as for `baddbmm`."""
    return _bmm.call(input, mat2, algo)


@register_fake("hipgrad::_baddbmm")
def _product(
    input: Tensor | None, batch1: Tensor, batch2: Tensor, beta: float, alpha: float, algo: str
) -> Tensor:
    return batch1.new_empty((*batch1.shape[:2], batch2.shape[2]))


@register_fake("hipgrad::_baddbmm_backward")
def _backward(
    grad: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    input_shape: Sequence[int] | None,
    beta: float,
    alpha: float,
    algo: str,
) -> list[Tensor]:
    shapes = [batch1.shape, batch2.shape, input_shape]
    return [grad.new_empty(shape) for shape in shapes if shape is not None]
