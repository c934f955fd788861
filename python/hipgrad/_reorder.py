"""Reordering: the public functions, and their rules for tracing, vmap and sharding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from hipgrad._operator import Batch, Operator, batch_first
from hipgrad._sharding import Split


class _Reorder(Operator):
    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        order = [dim % grad.dim() for dim in args[1]]
        return reorder(grad, [order.index(dim) for dim in range(grad.dim())])

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        input, order = batch_first(args[0], dims[0]), args[1]
        return reorder(input, [0, *(dim + 1 if dim >= 0 else dim for dim in order)])

    def splits(self, *args: Any) -> list[Split]:
        rank = args[0].dim()
        return [Split(place - rank, {0: dim % rank - rank}) for place, dim in enumerate(args[1])]


class _Blocking(Operator):
    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        shape = args[0].shape
        return from_blocked(grad, shape[1]) if self is _to_blocked else to_blocked(grad, shape[-1])

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        input = batch_first(args[0], dims[0])
        result = self.call(input.flatten(0, 1), args[1])
        return result.view(*input.shape[:2], *result.shape[1:])

    def splits(self, *args: Any) -> list[Split]:
        rank = args[0].dim()
        result_rank = rank + 1 if self is _to_blocked else rank - 1
        dims = [0, *range(2, min(rank, result_rank))]
        return [Split(dim - result_rank, {0: dim - rank}) for dim in dims]


_reorder = _Reorder("reorder")
_to_blocked, _from_blocked = _Blocking("to_blocked"), _Blocking("from_blocked")


def reorder(input: Tensor, order: Sequence[int]) -> Tensor:
    """Returns `input.permute(order)` as a new contiguous tensor, bit for bit, for any dtype."""
    return _reorder.call(input, order)


def to_blocked(input: Tensor, block: int) -> Tensor:
    """Returns (N, C, ...) as (N, ceil(C / block), ..., block), padded with zero channels."""
    return _to_blocked.call(input, block)


def from_blocked(input: Tensor, channels: int) -> Tensor:
    """Undoes `to_blocked`: returns (N, blocks, ..., block) as (N, channels, ...)."""
    return _from_blocked.call(input, channels)


@register_fake("hipgrad::reorder")
def _fake_reorder(input: Tensor, order: Sequence[int]) -> Tensor:
    return input.new_empty(input.permute(list(order)).shape)


@register_fake("hipgrad::to_blocked")
def _fake_to_blocked(input: Tensor, block: int) -> Tensor:
    torch._check(block > 0, lambda: f"hipgrad.to_blocked: block must be positive, but is {block}")
    batch, channels, *rest = input.shape
    return input.new_empty((batch, (channels + block - 1) // block, *rest, block))


@register_fake("hipgrad::from_blocked")
def _fake_from_blocked(input: Tensor, channels: int) -> Tensor:
    batch, _, *rest, _ = input.shape
    return input.new_empty((batch, channels, *rest))
