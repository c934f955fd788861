"""Batched matrix products."""

from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Split, broadcast_splits


def _splits(*biases: Tensor) -> list[Split]:
    """The shardable dimensions of a product whose arguments are `biases`, then the two operands."""
    a, b = len(biases), len(biases) + 1
    of_bias = {s.result: s.arguments for s in broadcast_splits(biases)} if biases else {}
    operands = {-3: [a, b], -2: [a], -1: [b]}
    return [
        Split(dim, dict.fromkeys(places, dim) | of_bias.get(dim, {}))
        for dim, places in operands.items()
    ]


def _matmul_splits(input: Tensor, other: Tensor, *_: object) -> list[Split]:
    """The shardable dimensions of matmul. A 1-D operand adds no dimension to the result."""
    sides = [{0: -2}] * (input.dim() > 1) + [{1: -1}] * (other.dim() > 1)
    batches = [split.arguments for split in broadcast_splits([input, other], skipped=2)]
    return [Split(dim, each) for dim, each in enumerate(batches + sides, -len(batches + sides))]


_matmul = Operator("matmul", _matmul_splits)
_baddbmm = Operator("baddbmm", lambda input, *_: _splits(input))
_bmm = Operator("bmm", lambda *_: _splits())


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    algo: str = "auto",
) -> Tensor:
    """Computes `beta * input + alpha * batch1 @ batch2`.

    Args:
        input: The bias, which broadcasts to (b, m, n).
        batch1: Matrices of shape (b, m, k).
        batch2: Matrices of shape (b, k, n).
        beta: A factor for `input`, which is not read if it is 0.
        alpha: A factor for the product, whose operands are not read if it is 0.
        algo: "hip" always runs hipgrad's kernels, and "blas" the vendor's library. "auto" takes the
            library where that may be faster.

    Returns:
        A contiguous tensor of shape (b, m, n).

    Example:
        >>> hipgrad.baddbmm(torch.tensor([0.0, 10.0]), torch.ones(1, 1, 3), torch.ones(1, 3, 2))
        tensor([[[ 3., 13.]]])
    """
    return _baddbmm.call(input, batch1, batch2, beta, alpha, algo)


def bmm(input: Tensor, mat2: Tensor, *, algo: str = "auto") -> Tensor:
    """Computes `input @ mat2` for each entry of a batch.

    Args:
        input: Matrices of shape (b, m, k).
        mat2: Matrices of shape (b, k, n).
        algo: "hip" always runs hipgrad's kernels, and "blas" the vendor's library. "auto" takes the
            library where that may be faster.

    Returns:
        A contiguous tensor of shape (b, m, n).

    Example:
        >>> hipgrad.bmm(torch.ones(1, 1, 3), torch.ones(1, 3, 2))
        tensor([[[3., 3.]]])
    """
    return _bmm.call(input, mat2, algo)


def matmul(input: Tensor, other: Tensor, *, algo: str = "auto") -> Tensor:
    """Computes `input @ other`, with the ranks and broadcasting of `torch.matmul`.

    Args:
        input: Matrices of shape (..., m, k), or a vector of length k.
        other: Matrices of shape (..., k, n), or a vector of length k. The batches broadcast.
        algo: "hip" always runs hipgrad's kernels, and "blas" the vendor's library. "auto" takes the
            library where that may be faster.

    Returns:
        A contiguous tensor of shape (..., m, n), without the m or the n of a vector.

    Example:
        >>> heads = torch.ones(2, 5, 3, 4).transpose(1, 2)  # a view, which is read in place
        >>> hipgrad.matmul(heads, heads.mT).shape
        torch.Size([2, 3, 5, 5])
    """
    return _matmul.call(input, other, algo)
