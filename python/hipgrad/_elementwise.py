"""Elementwise arithmetic: the public functions, and their rules for tracing, vmap and sharding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from hipgrad._operator import Batch, Operator, batch_first
from hipgrad._sharding import Split, broadcast_splits

_Operand = Tensor | float


def _rank(operand: _Operand, mapped: int | None = None) -> int:
    return operand.dim() - (mapped is not None) if isinstance(operand, Tensor) else 0


class _Binary(Operator):
    """Its arguments are two operands, perhaps `alpha`, and `axis`."""

    def __init__(self, name: str, *gradients: Callable[..., Tensor]) -> None:
        super().__init__(name)
        self._gradients = gradients  # of (grad, input, other, perhaps alpha), before any sum

    def _aligned(self, dims: Batch, args: Sequence[Any]) -> tuple[Any, ...]:
        operands, axis = list(args[:2]), args[-1]
        ranks = list(map(_rank, operands, dims))
        lower, spare = ranks.index(min(ranks)), max(ranks) - min(ranks)
        if axis not in (None, -1):
            torch._check(
                0 <= axis <= spare,
                lambda: f"hipgrad.{self.name}: axis must be -1 or in [0, {spare}], but is {axis}",
            )
            if ranks[lower] > 0:
                operands[lower] = operands[lower][(..., *[None] * (spare - axis))]
        return *operands, *args[2:-1], None

    def _dispatch(self, *args: Any) -> Tensor:
        if not isinstance(args[0], Tensor) and not isinstance(args[1], Tensor):
            args = (torch.tensor(args[0], dtype=torch.result_type(*args[:2])), *args[1:])
        return super()._dispatch(*args)

    def normalized(self, *args: Any) -> tuple[Any, ...]:
        return self._aligned([None, None], args)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        terms = self._gradients[index](wide, *args[:-1])
        return terms.sum_to_size(args[index].shape).to(args[index].device, args[index].dtype)

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        args = self._aligned(dims, args)
        pairs = list(zip(args[:2], dims, strict=False))
        rank = max(_rank(*pair) for pair in pairs)
        # A batch of single numbers must not outrank a tensor in type promotion.
        dtype = torch.result_type(
            *(x if d is None else x.new_empty((0,) * _rank(x, d)) for x, d in pairs)
        )
        operands = [
            x if d is None else batch_first(x if _rank(x, d) else x.to(dtype), d, rank)
            for x, d in pairs
        ]
        return self.call(*operands, *args[2:])

    def splits(self, *args: Any) -> list[Split]:
        return broadcast_splits(args)


_add = _Binary("add", lambda g, *_: g, lambda g, a, b, alpha: mul(g, alpha))
_sub = _Binary("sub", lambda g, *_: g, lambda g, a, b, alpha: mul(g, -alpha))
_mul = _Binary("mul", lambda g, a, b: mul(g, b), lambda g, a, b: mul(g, a))
_div = _Binary("div", lambda g, a, b: div(g, b), lambda g, a, b: mul(-g, div(div(a, b), b)))


def add(input: _Operand, other: _Operand, *, alpha: float = 1, axis: int | None = None) -> Tensor:
    """Returns `input + alpha * other`, with torch's broadcasting and type promotion.

    `axis=k` aligns the first dimension of the operand of lower rank with dimension k of the other.
    None and -1 align their last dimensions.
    """
    return _add.call(input, other, alpha, axis)


def sub(input: _Operand, other: _Operand, *, alpha: float = 1, axis: int | None = None) -> Tensor:
    """Returns `input - alpha * other`. The arguments are those of `add`."""
    return _sub.call(input, other, alpha, axis)


def mul(input: _Operand, other: _Operand, *, axis: int | None = None) -> Tensor:
    """Returns `input * other`. The arguments are those of `add`."""
    return _mul.call(input, other, axis)


def div(input: _Operand, other: _Operand, *, axis: int | None = None) -> Tensor:
    """Returns `input / other`, by true division. The arguments are those of `add`."""
    return _div.call(input, other, axis)


@register_fake("hipgrad::_binary")
def _forward(
    input: Tensor | None,
    other: Tensor | None,
    number: float,
    operation: str,
    alpha: float,
    dtype: torch.dtype,
) -> Tensor:
    tensors = [operand for operand in (input, other) if operand is not None]
    like = tensors[0] * tensors[-1]
    return like.new_empty_strided(like.shape, like.stride(), dtype=dtype)


@register_fake("hipgrad::_binary_backward")
def _backward(
    grad: Tensor,
    input: Tensor | None,
    other: Tensor | None,
    number: float,
    operation: str,
    alpha: float,
    input_shape: Sequence[int],
    other_shape: Sequence[int],
    input_dtype: torch.dtype | None,
    other_dtype: torch.dtype | None,
    order: Sequence[int],
) -> list[Tensor]:
    def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        missing = grad.dim() - len(shape)
        layout = [dim - missing for dim in order or range(grad.dim()) if dim >= missing]
        return torch.empty_permuted(shape, layout, dtype=dtype, device=grad.device)

    sides = [(input_shape, input_dtype), (other_shape, other_dtype)]
    return [empty(shape, dtype) for shape, dtype in sides if dtype is not None]
