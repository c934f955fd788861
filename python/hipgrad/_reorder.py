"""Copies into another layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Split


def _reorder_splits(input: Tensor, order: Sequence[int], *_: object) -> list[Split]:
    rank = input.dim()
    return [Split(place - rank, {0: dim % rank - rank}) for place, dim in enumerate(order)]


def _blocking_splits(rank: int, result_rank: int) -> list[Split]:
    dims = [0, *range(2, min(rank, result_rank))]
    return [Split(dim - result_rank, {0: dim - rank}) for dim in dims]


_reorder = Operator("reorder", _reorder_splits)
_to_blocked = Operator("to_blocked", lambda x, _: _blocking_splits(x.dim(), x.dim() + 1))
_from_blocked = Operator("from_blocked", lambda x, _: _blocking_splits(x.dim(), x.dim() - 1))


def reorder(input: Tensor, order: Sequence[int], *, dtype: torch.dtype | None = None) -> Tensor:
    """Copies `input.permute(order)`, bit for bit or into another float type.

    Args:
        input: A tensor of any dtype and layout.
        order: For each dimension of the result, the dimension of `input` that it is.
        dtype: The type of the result. If it is not that of `input`, both must be float types.

    Returns:
        A new contiguous tensor.

    Example:
        >>> hipgrad.reorder(torch.tensor([[1, 2], [3, 4]]), (1, 0))
        tensor([[1, 3],
                [2, 4]])
    """
    return _reorder.call(input, order, dtype)


def to_blocked(input: Tensor, block: int) -> Tensor:
    """Copies a tensor into a layout with blocks of channels innermost, such as NCHW8c.

    Args:
        input: A tensor of shape (N, C, ...) and any dtype.
        block: The channels in a block.

    Returns:
        A contiguous tensor of shape (N, ceil(C / block), ..., block), padded with zeros.

    Example:
        >>> hipgrad.to_blocked(torch.tensor([[1, 2, 3]]), 2)
        tensor([[[1, 2],
                 [3, 0]]])
    """
    return _to_blocked.call(input, block)


def from_blocked(input: Tensor, channels: int) -> Tensor:
    """Undoes `to_blocked`.

    Args:
        input: A tensor of shape (N, blocks, ..., block) and any dtype.
        channels: The channels to keep, which must end in the last block.

    Returns:
        A contiguous tensor of shape (N, channels, ...).

    Example:
        >>> hipgrad.from_blocked(torch.tensor([[[1, 2], [3, 0]]]), 3)
        tensor([[1, 2, 3]])
    """
    return _from_blocked.call(input, channels)
