"""Runs an operator on the local shards of DTensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Split(NamedTuple):
    """A dimension of the result that can be sharded, because its parts are independent.

    Dimensions count from the end.
    """

    result: int
    # Maps an argument's position to its matching dimension. Unlisted arguments are replicated.
    arguments: dict[int, int]
    # Whether the result lacks the dimension. The operator then joins its shards by itself.
    is_reduced: bool = False


def broadcast_splits(args: Sequence[Any], skipped: int = 0) -> list[Split]:
    """A split for each dimension of the tensors' broadcast shape, except the last `skipped`."""
    tensors = {place: arg for place, arg in enumerate(args) if isinstance(arg, Tensor)}
    rank = max(x.dim() for x in tensors.values())
    return [
        Split(dim, {i: dim for i, x in tensors.items() if -dim <= x.dim() and x.shape[dim] != 1})
        for dim in range(-rank, -skipped)
    ]


def point_set_splits(args: Sequence[Any], own_dims: dict[int, int]) -> list[Split]:
    """A split for each batch dimension, for a result that has two dimensions after those.

    `own_dims` maps an argument's position to how many dimensions it has after its batch dimensions.
    """
    padded = [
        torch.empty(*arg.shape, *[1] * (2 - own_dims[place]), device="meta")
        if place in own_dims and isinstance(arg, Tensor)
        else None
        for place, arg in enumerate(args)
    ]
    return [
        Split(split.result, {i: dim + 2 - own_dims[i] for i, dim in split.arguments.items()})
        for split in broadcast_splits(padded, 2)
    ]


def is_sharded(args: Sequence[Any]) -> bool:
    """Whether there is a DTensor among `args`."""
    return any(hasattr(arg, "placements") for arg in args if isinstance(arg, Tensor))


class Shards:
    """How the work of one call is divided over the device mesh.

    Along each dimension of the mesh, the largest argument that is already sharded along one of the
    operator's splits keeps its placement, and the other arguments are redistributed to match. If
    there is no such argument, all arguments are replicated.
    """

    def __init__(
        self, call: Callable[..., Any], splits: Callable[..., list[Split]], args: Sequence[Any]
    ) -> None:
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        if any(isinstance(x, Tensor) and not isinstance(x, DTensor) and x.dim() for x in args):
            raise RuntimeError("hipgrad: if one tensor is a DTensor, the others must be too")
        self._args = args
        self._spread = {place: arg for place, arg in enumerate(args) if isinstance(arg, DTensor)}
        self.mesh = next(iter(self._spread.values())).device_mesh
        if any(x.device_mesh != self.mesh for x in self._spread.values()):
            raise RuntimeError("hipgrad: all DTensors must be on one device mesh")

        # A call on meta tensors checks the arguments, and gives the shape and strides of the whole
        # result.
        self.whole = call(
            *self._replaced(
                lambda _, x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            )
        )
        by_size = sorted(self._spread.items(), key=lambda item: -item[1].numel())
        choices = [
            (x.placements, Shard(split.arguments[place] + x.dim()), split)
            for place, x in by_size
            for split in splits(*args)
            if place in split.arguments
        ]
        self._chosen = [
            next((split for has, needs, split in choices if has[axis] == needs), None)
            for axis in range(self.mesh.ndim)
        ]

    def _replaced(self, change: Callable[[int, Any], Tensor]) -> list[Any]:
        return [change(i, arg) if i in self._spread else arg for i, arg in enumerate(self._args)]

    def local_args(self) -> list[Any]:
        """The call's arguments, with each DTensor replaced by this process's local shard."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        def local(place: int, x: Any) -> Tensor:
            dims = [split.arguments.get(place) if split else None for split in self._chosen]
            layout = [Replicate() if dim is None else Shard(dim + x.dim()) for dim in dims]
            # If the work is sharded but an argument is replicated, each shard computes a partial
            # sum of that argument's gradient.
            grads = [
                Partial() if split and p.is_replicate() else p
                for split, p in zip(self._chosen, layout, strict=True)
            ]
            return x.redistribute(placements=layout).to_local(grad_placements=grads)

        return self._replaced(local)

    def axes(self, place: int, dim: int) -> list[int]:
        """The dimensions of the mesh along which an argument's dimension is sharded."""
        return [i for i, s in enumerate(self._chosen) if s and s.arguments.get(place) == dim]

    def first(self, place: int, dim: int) -> int:
        """Where this process's part of an argument's dimension starts."""
        start, size = 0, self._args[place].shape[dim]
        for axis in self.axes(place, dim):
            each = -(-size // self.mesh.size(axis))
            skipped = min(each * self.mesh.get_local_rank(axis), size)
            start, size = start + skipped, min(each, size - skipped)
        return start

    def gathered(self, part: Tensor, axes: list[int]) -> Tensor:
        """Stacks the `part` of each process along these dimensions of the mesh.

        All of them must go on to compute the same, since each takes its own part of the gradient.
        """
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Shard(0) if i in axes else Replicate() for i in range(self.mesh.ndim)]
        return DTensor.from_local(part.unsqueeze(0), self.mesh, placements).full_tensor()

    def joined(self, part: Tensor, whole: Tensor) -> Any:
        """Builds a DTensor with the shape and strides of `whole`, whose local shard is `part`."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        dims = [s.result if s and not s.is_reduced else None for s in self._chosen]
        placements = [Replicate() if dim is None else Shard(dim + whole.dim()) for dim in dims]
        return DTensor.from_local(
            part, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )


def on_shards(
    call: Callable[..., Tensor], splits: Callable[..., list[Split]], args: Sequence[Any]
) -> Tensor:
    """Runs `call` on the local shards of `args`, and returns the result as a DTensor."""
    shards = Shards(call, splits, args)
    return shards.joined(call(*shards.local_args()), shards.whole)
