"""Softmax: the public functions, and their rules for tracing, vmap and sharding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from hipgrad._operator import Batch, Operator, batch_first
from hipgrad._sharding import Split, broadcast_splits

_Dim = int | Sequence[int]
_ops = torch.ops.hipgrad


def _from_the_end(dim: _Dim, rank: int) -> list[int]:
    rank = max(rank, 1)
    dims = list(dim) if isinstance(dim, Sequence) else [dim]
    if not all(-rank <= each < rank for each in dims):
        raise IndexError(f"hipgrad.softmax: dim must be in [{-rank}, {rank - 1}], but is {dim}")
    return [each % rank - rank for each in dims]


class _Normalization(Operator):
    """Its arguments are tensors of one shape, then `dim`, then settings."""

    tensors = 1

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        moved = [batch_first(x, dim) for x, dim in zip(args[: self.tensors], dims, strict=False)]
        rank = moved[0].dim() - 1
        full = [x.expand(size, *x.shape[1:]) if rank else x.expand(size)[:, None] for x in moved]
        result = self.call(
            *full, _from_the_end(args[self.tensors], rank), *args[self.tensors + 1 :]
        )
        return result if rank else result[:, 0]

    def splits(self, *args: Any) -> list[Split]:
        reduced = _from_the_end(args[self.tensors], args[0].dim())
        return [split for split in broadcast_splits(args) if split.result not in reduced]


class _Softmax(_Normalization):
    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        input, dim, *_, alpha = args
        output = result if alpha in (0, 1) else result / alpha
        return softmax_backward(grad, output, dim, log=self is _log_softmax, alpha=alpha).to(
            input.dtype
        )


class _SoftmaxBackward(_Normalization):
    tensors = 2

    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        g, output, dim, log, _, alpha = args
        v, y = alpha * grad.to(g.dtype), output.exp() if log else output
        mean = (v * y).sum(dim, keepdim=True)
        found: Tensor
        if index == 0:
            found = v - mean if log else y * (v - mean)
        elif log:
            found = -v * y * g.sum(dim, keepdim=True)
        else:
            found = v * (g - (g * y).sum(dim, keepdim=True)) - g * mean
        return found


_softmax, _log_softmax = _Softmax("softmax"), _Softmax("log_softmax")
_softmax_backward = _SoftmaxBackward("softmax_backward")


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
    """Returns `alpha * softmax(input) + beta * out`, normalised over one dimension or several.

    The result keeps the input's memory format. `algo="fast"` does not subtract the maximum, and is
    safe for inputs between -50 and 50. A call with `out` writes there, and is not differentiable.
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
    """Returns `alpha * log(softmax(input)) + beta * out`. The arguments are those of `softmax`."""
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
    """Returns `alpha * gradient + beta * out`, for the input whose softmax is `output`.

    With `log`, `output` is a `log_softmax`. If it is float32, `input_dtype` may be a half type.
    """
    if out is not None:
        _ops._softmax_backward_blend(out, grad, output, dim, log, input_dtype, alpha, beta)
        return out
    _require_no_beta("softmax_backward", beta)
    return _softmax_backward.call(grad, output, dim, log, input_dtype, alpha)


@register_fake("hipgrad::_softmax")
def _forward(
    input: Tensor, dim: _Dim, log: bool, fast: bool, alpha: float, widen: bool, contiguous: bool
) -> Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32) if widen else input.dtype
    layout = torch.contiguous_format if contiguous else torch.preserve_format
    return torch.empty_like(input, dtype=dtype, memory_format=layout)


@register_fake("hipgrad::_softmax_backward")
def _backward(
    grad: Tensor,
    output: Tensor,
    dim: _Dim,
    log: bool,
    input_dtype: torch.dtype,
    alpha: float,
    unscale: float,
) -> Tensor:
    return torch.empty_like(output, dtype=input_dtype)


@register_fake("hipgrad::_softmax_blend")
@register_fake("hipgrad::_softmax_backward_blend")
def _blend(*arguments: object) -> None:
    pass
