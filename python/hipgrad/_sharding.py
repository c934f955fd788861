"""Runs an operator on the local shards of DTensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Split(NamedTuple):
    """A dimension of the result whose parts are independent. Dimensions count from the end."""

    result: int
    arguments: dict[int, int]  # each argument's dimension, by position; the others are read whole


def broadcast_splits(args: Sequence[Any], skipped: int = 0) -> list[Split]:
    """The dimensions that the tensors among `args` broadcast, but for the last `skipped`."""
    tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
    rank = max(x.dim() for x in tensors.values())
    return [
        Split(dim, {i: dim for i, x in tensors.items() if -dim <= x.dim() and x.shape[dim] != 1})
        for dim in range(-rank, -skipped)
    ]


def on_shards(
    call: Callable[..., Tensor], splits: Callable[..., list[Split]], args: Sequence[Any]
) -> Tensor:
    """`call(*args)` as a DTensor.

    Along each dimension of the mesh, the largest argument that is sharded along a split keeps its
    shards, and the others follow it. If there is none, all are replicated.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard  # slow to import

    if any(isinstance(x, Tensor) and not isinstance(x, DTensor) and x.dim() for x in args):
        raise RuntimeError("hipgrad: if one tensor is a DTensor, the others must be too")
    spread = {place: arg for place, arg in enumerate(args) if isinstance(arg, DTensor)}
    mesh = next(iter(spread.values())).device_mesh
    if any(x.device_mesh != mesh for x in spread.values()):
        raise RuntimeError("hipgrad: all DTensors must be on one device mesh")

    def replaced(change: Callable[[int, DTensor], Tensor]) -> list[Any]:
        return [change(i, arg) if i in spread else arg for i, arg in enumerate(args)]

    # This checks the arguments, and gives the shape and strides of the whole result.
    whole = call(
        *replaced(
            lambda _, x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        )
    )
    by_size = sorted(spread.items(), key=lambda item: -item[1].numel())
    choices = [
        (place, x, split)
        for place, x in by_size
        for split in splits(*args)
        if place in split.arguments
    ]
    chosen = [
        next(
            (s for i, x, s in choices if x.placements[axis] == Shard(s.arguments[i] + x.dim())),
            None,
        )
        for axis in range(mesh.ndim)
    ]

    def local(place: int, x: DTensor) -> Tensor:
        dims = [split.arguments.get(place) if split else None for split in chosen]
        layout = [Replicate() if dim is None else Shard(dim + x.dim()) for dim in dims]
        # An argument that every part reads whole gets a part of its gradient from each.
        grads = [
            Partial() if s and p.is_replicate() else p for s, p in zip(chosen, layout, strict=True)
        ]
        return x.redistribute(placements=layout).to_local(grad_placements=grads)

    placements = [Shard(split.result + whole.dim()) if split else Replicate() for split in chosen]
    return DTensor.from_local(
        call(*replaced(local)), mesh, placements, shape=whole.shape, stride=whole.stride()
    )
