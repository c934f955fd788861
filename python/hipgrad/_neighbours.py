"""Nearest neighbours."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipgrad._operator import Operator
from hipgrad._sharding import Shards, Split, point_set_splits

_METRICS = ["minkowski", "cosine", "inner_product"]  # in the order of their numbers


class Neighbours(NamedTuple):
    """The result of `knn`. Both tensors have the shape (..., n, k), nearest first."""

    distances: Tensor
    indices: Tensor


def _splits(*args: Any) -> list[Split]:
    """The shardable dimensions of knn: the batch, the queries and the gallery.

    If the gallery is sharded, the shards' neighbours are concatenated along the result's last
    dimension, and are merged afterwards.
    """
    batch = point_set_splits(args, {0: 2, 1: 2, 6: 0, 8: 0})
    return [*batch, Split(-2, {0: -2}), Split(-1, {1: -2})]


def _merged(distances: Any, indices: Any, k: int) -> list[Tensor]:
    """Selects the k nearest of all shards' neighbours. The shards exchange only these lists."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, last = distances.device_mesh, distances.dim() - 1
    layout = [Replicate() if p.is_shard(last) else p for p in distances.placements]
    both = [x.redistribute(placements=layout).to_local() for x in (distances, indices)]
    # The sort is stable and the shards are in order, so ties go to the lowest index.
    order = both[0].detach().where(both[1] >= 0, math.nan).argsort(stable=True)[..., :k]
    whole = torch.empty(*distances.shape[:-1], k, device="meta")
    return [
        DTensor.from_local(
            x.gather(-1, order), mesh, layout, shape=whole.shape, stride=whole.stride()
        )
        for x in both
    ]


def _in_shard(lengths: Tensor | None, first: int, count: int, whole: int) -> Tensor | None:
    """The lengths within the `count` points from `first` on, of sets of `whole` points.

    A length that is out of range for the whole set becomes -1, which is out of range here too.
    """
    if lengths is None:
        return None
    valid = (lengths >= 0) & (lengths.long() <= whole)
    return (lengths.long() - first).clamp(0, count).where(valid, -1)


def _on_shards(
    call: Callable[..., Any], splits: Callable[..., list[Split]], args: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    shards = Shards(call, splits, args)
    x1, x2, k, p, squared, exclude_self, lengths, metric, query_lengths = shards.local_args()
    first_query, first_point = shards.first(0, -2), shards.first(1, -2)
    parts = math.prod(shards.mesh.size(axis) for axis in shards.axes(1, -2))
    if parts > 1:  # Half types are merged before they are rounded.
        x1, x2 = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (x1, x2))
    lengths = _in_shard(lengths, first_point, x2.shape[-2], args[1].shape[-2])
    query_lengths = _in_shard(query_lengths, first_query, x1.shape[-2], args[0].shape[-2])
    offset = first_query - first_point if exclude_self else None
    distances, indices = torch.ops.hipgrad._knn(
        [x1, x2], lengths, query_lengths, k, _METRICS.index(metric), p, squared, offset, False
    )
    whole = torch.empty(*shards.whole[0].shape[:-1], parts * k, device="meta")
    if parts == 1:
        return shards.joined(distances, whole), shards.joined(indices, whole)
    indices = indices.where(indices < 0, indices + first_point)
    distances, indices = _merged(shards.joined(distances, whole), shards.joined(indices, whole), k)
    widens = torch.is_autocast_enabled(x1.device.type)
    return distances if widens else distances.to(args[0].dtype), indices


_knn = Operator("knn", _splits, _on_shards)


def knn(
    x1: Tensor,
    x2: Tensor,
    k: int,
    p: float = 2.0,
    *,
    squared: bool = False,
    exclude_self: bool = False,
    lengths: Tensor | None = None,
    metric: str = "minkowski",
    query_lengths: Tensor | None = None,
) -> Neighbours:
    """Finds the k nearest rows of `x2` for each row of `x1`, exactly, without the distance matrix.

    Args:
        x1: The queries, of shape (..., n, m).
        x2: The gallery, of shape (..., l, m). The batch dimensions of the two broadcast.
        k: How many neighbours, up to 1024. Without `lengths`, `x2` must have that many.
        p: Any number from 0 to infinity.
        squared: Whether to leave out the root. It needs p=2.
        exclude_self: Whether query i leaves out index i.
        lengths: The number of real points in each padded set of `x2`, in the shape of the batch.
        metric: "minkowski" for the p-norm, "cosine" for 1 - cos, or "inner_product" for -<a, b>.
        query_lengths: Like `lengths`, for `x1`.

    Returns:
        The `distances` and the int64 `indices`, each of shape (..., n, k), nearest first. Equal
        distances go to the lowest index. For a padded query, and where a set has too few real
        points, the distance is infinite and the index is -1. A query with a NaN gets NaN and -1.

    Example:
        >>> hipgrad.knn(torch.zeros(1, 2), torch.tensor([[3.0, 4.0], [6.0, 8.0], [0.0, 1.0]]), 2)
        Neighbours(distances=tensor([[1., 5.]]), indices=tensor([[2, 0]]))
    """
    found = _knn.call(x1, x2, k, p, squared, exclude_self, lengths, metric, query_lengths)
    return Neighbours(*found)
