"""Sums of a kernel function over all pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Shards, Split, point_set_splits


def _splits(log: bool, *args: Any) -> list[Split]:
    has_columns = not log and args[2].dim() != 1
    own_dims = {0: 2, 1: 2, 2: 2 if has_columns else 1, 4: 2, 6: 0}
    found = [*point_set_splits(args, own_dims), Split(-2, {0: -2})]
    if has_columns:
        return [*found, Split(-1, {2: -1})]
    return [Split(split.result + 1, split.arguments) for split in found]


def _on_shards(
    log: bool, call: Callable[..., Tensor], splits: Callable[..., list[Split]], args: Sequence[Any]
) -> Tensor:
    shards = Shards(call, splits, args)
    x1, x2, weights, kernel, lengthscale, exclude_self, lengths = shards.local_args()
    scales = (1.0, lengthscale) if isinstance(lengthscale, Tensor) else (lengthscale, None)
    offset = shards.first(0, -2) if exclude_self else None
    part = torch.ops.hipgrad._sum_over_pairs(x1, x2, weights, log, kernel, *scales, offset, lengths)
    return shards.joined(part, shards.whole)


_matmul = Operator("kernel_matmul", partial(_splits, False), partial(_on_shards, False))
_logsumexp = Operator("kernel_logsumexp", partial(_splits, True), partial(_on_shards, True))


def kernel_matmul(
    x1: Tensor,
    x2: Tensor,
    values: Tensor,
    *,
    kernel: str = "gaussian",
    lengthscale: float | Tensor = 1.0,
    exclude_self: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """Computes `K(x1, x2) @ values`, without the matrix.

    Args:
        x1: Points of shape (..., n, m).
        x2: Points of shape (..., k, m).
        values: A tensor of shape (..., k, c) or (k,). The batch dimensions of all arguments
            broadcast.
        kernel: "gaussian", "laplacian", "matern32", "matern52", "cauchy" or "distance".
        lengthscale: What the Euclidean distance is divided by: a positive number, or a tensor with
            one value or one for each feature, of shape (), (m,), (..., 1, 1) or (..., 1, m).
        exclude_self: Whether row i leaves out column i.
        lengths: The number of real points in each padded set of `x2`, in the shape of the batch.

    Returns:
        The sums, of shape (..., n, c), or (..., n) if `values` has one dimension.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [3.0]])
        >>> hipgrad.kernel_matmul(x[:1], x, torch.ones(3, 1), kernel="cauchy")
        tensor([[1.6000]])
    """
    return _matmul.call(x1, x2, values, kernel, lengthscale, exclude_self, lengths)


def kernel_logsumexp(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: str = "gaussian",
    lengthscale: float | Tensor = 1.0,
    exclude_self: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """Computes the logsumexp over j of `log K[i, j] + bias[j]`, without the matrix.

    Args:
        x1: Points of shape (..., n, m).
        x2: Points of shape (..., k, m).
        bias: A tensor of shape (..., k). The batch dimensions of all three broadcast.
        kernel: As in `kernel_matmul`.
        lengthscale: As in `kernel_matmul`.
        exclude_self: Whether row i leaves out column i.
        lengths: As in `kernel_matmul`.

    Returns:
        A tensor of shape (..., n), which is finite even where every term underflows.

    Example:
        >>> hipgrad.kernel_logsumexp(torch.zeros(1, 1), torch.tensor([[100.0]]))
        tensor([-5000.])
    """
    return _logsumexp.call(x1, x2, bias, kernel, lengthscale, exclude_self, lengths)
