"""Softmax, its logarithm and its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Split, broadcast_splits

_Dim = int | Sequence[int]
_ops = torch.ops.hipgrad


def _splits(dim: _Dim, *tensors: Tensor) -> list[Split]:
    rank = max(tensors[0].dim(), 1)
    reduced = [each % rank - rank for each in (dim if isinstance(dim, Sequence) else [dim])]
    return [split for split in broadcast_splits(tensors) if split.result not in reduced]


_softmax = Operator("softmax", lambda input, dim, *_: _splits(dim, input))
_log_softmax = Operator("log_softmax", lambda input, dim, *_: _splits(dim, input))
_softmax_backward = Operator("softmax_backward", lambda g, y, dim, *_: _splits(dim, g, y))


def _require_no_beta(name: str, beta: float) -> None:
    if beta != 0:
        raise ValueError(f"hipgrad.{name}: beta={beta} blends with out, but out is None")


def softmax(
    input: Tensor,
    dim: _Dim,
    dtype: torch.dtype | None = None,
    *,
    algo: str = "accurate",
    alpha: float = 1,
    beta: float = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Computes the softmax over one dimension or several.

    Args:
        input: A tensor of any shape and layout.
        dim: The dimension to normalise over, or several.
        dtype: The type to cast `input` to first.
        algo: "accurate", or "fast", which does not subtract the maximum. That is safe for inputs
            between -50 and 50.
        alpha: A factor for the result.
        beta: A factor for the old contents of `out`, which are not read if it is 0.
        out: Where to write `alpha * result + beta * out`. Such a call is not differentiable.

    Returns:
        `out`, or a new tensor in the memory format of `input`.

    Example:
        >>> hipgrad.softmax(torch.tensor([[1.0, 1.0], [0.0, -torch.inf]]), dim=1)
        tensor([[0.5000, 0.5000],
                [1.0000, 0.0000]])
    """
    if out is not None:
        _ops._softmax_blend(out, input, dim, dtype, False, algo, alpha, beta)
        return out
    _require_no_beta("softmax", beta)
    return _softmax.call(input, dim, dtype, algo, alpha)


def log_softmax(
    input: Tensor,
    dim: _Dim,
    dtype: torch.dtype | None = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Computes the logarithm of the softmax over one dimension or several.

    Args:
        input: A tensor of any shape and layout.
        dim: The dimension to normalise over, or several.
        dtype: The type to cast `input` to first.
        alpha: A factor for the result.
        beta: A factor for the old contents of `out`, which are not read if it is 0.
        out: Where to write `alpha * result + beta * out`. Such a call is not differentiable.

    Returns:
        `out`, or a new tensor in the memory format of `input`.

    Example:
        >>> hipgrad.log_softmax(torch.zeros(2), dim=0)
        tensor([-0.6931, -0.6931])
    """
    if out is not None:
        _ops._softmax_blend(out, input, dim, dtype, True, "accurate", alpha, beta)
        return out
    _require_no_beta("log_softmax", beta)
    return _log_softmax.call(input, dim, dtype, alpha)


def softmax_backward(
    grad: Tensor,
    output: Tensor,
    dim: _Dim,
    *,
    log: bool = False,
    input_dtype: torch.dtype | None = None,
    alpha: float = 1,
    beta: float = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Computes the gradient of a softmax's input.

    Args:
        grad: The gradient of `output`.
        output: The result of the softmax.
        dim: The dimension that was normalised over, or several.
        log: Whether `output` is a `log_softmax`.
        input_dtype: The type of the result. It may be a half type if `output` is float32.
        alpha: A factor for the result.
        beta: A factor for the old contents of `out`, which are not read if it is 0.
        out: Where to write `alpha * result + beta * out`. Such a call is not differentiable.

    Returns:
        `out`, or a new tensor in the memory format of `output`.

    Example:
        >>> hipgrad.softmax_backward(torch.tensor([1.0, 0.0]), torch.tensor([0.5, 0.5]), dim=0)
        tensor([ 0.2500, -0.2500])
    """
    if out is not None:
        _ops._softmax_backward_blend(out, grad, output, dim, log, input_dtype, alpha, beta)
        return out
    _require_no_beta("softmax_backward", beta)
    return _softmax_backward.call(grad, output, dim, log, input_dtype, alpha)
