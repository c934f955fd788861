"""Pairwise distances: the public functions, and their rules for tracing, vmap and sharding."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import register_fake

from hipgrad._operator import Batch, Operator, batch_first, differentiable
from hipgrad._sharding import Split, broadcast_splits


def _no_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "hipgrad: distances have second derivatives in torch.autograd only, not under torch.func"
    )


class _Distance(Operator):
    def _sides(self) -> int:
        return 1 if self.name == "pdist" else 2

    def gradient(self, index: int, grad: Tensor, result: Tensor, *args: Any) -> Tensor:
        points, p, squared = args[: self._sides()], args[self._sides()], args[-1]

        def call(grad: Tensor, distance: Tensor, *points: Tensor) -> Tensor:
            wide = torch.promote_types(grad.dtype, torch.float32)
            widened = [x.to(wide) for x in points]
            if distance.dtype != wide:  # it was rounded
                distance = self.call(*widened, *args[len(points) :])
            mask = [index == 0, index == 1]
            found: list[Tensor] = _backward_op(grad.to(wide), widened, distance, p, squared, mask)
            return found[0].to(points[index].dtype)

        return differentiable(call, _no_second_derivative, grad, result, *points)

    def batched(self, size: int, dims: Batch, *args: Any) -> Tensor:
        return self.call(*_batched_points(args[: self._sides()], dims), *args[self._sides() :])

    def splits(self, *args: Any) -> list[Split]:
        batches = broadcast_splits(args, skipped=2)
        if self._sides() == 1:
            return [Split(split.result + 1, split.arguments) for split in batches]
        return [*batches, Split(-2, {0: -2}), Split(-1, {1: -2})]


def _batched_points(points: Sequence[Tensor], dims: Batch) -> list[Tensor]:
    pairs = list(zip(points, dims, strict=False))
    ranks = [x.dim() - (dim is not None) for x, dim in pairs]
    torch._check(
        min(ranks) >= 2, lambda: f"hipgrad: points need 2 dimensions, but have {min(ranks)}"
    )
    return [batch_first(x, dim, max(ranks)) for x, dim in pairs]


_pdist, _cdist = _Distance("pdist"), _Distance("cdist")
_backward_op = torch.ops.hipgrad._distance_backward.default


@torch.library.register_vmap(_backward_op)
def _batched_backward(
    info: Any,
    dims: Any,
    grad: Tensor,
    points: Sequence[Tensor],
    distance: Tensor | None,
    p: float,
    squared: bool,
    mask: Sequence[bool],
) -> tuple[list[Tensor], int]:
    def full(x: Tensor) -> Tensor:
        return x.expand(info.batch_size, *x.shape[1:])

    gradients = _backward_op(
        full(batch_first(grad, dims[0])),
        [full(x) for x in _batched_points(points, dims[1])],
        None if distance is None else full(batch_first(distance, dims[2])),
        p,
        squared,
        mask,
    )
    shapes = [
        batch_first(x, dim).shape[1:]
        for x, dim, wanted in zip(points, dims[1], mask, strict=False)
        if wanted
    ]
    return [x.view(info.batch_size, *shape) for x, shape in zip(gradients, shapes, strict=True)], 0


def pdist(input: Tensor, p: float = 2.0, *, squared: bool = False) -> Tensor:
    """Returns the p-norm distance of every pair of rows: (..., n, m) -> (..., n(n-1)/2).

    Pairs are ordered as in `torch.pdist`: (0, 1), (0, 2), ..., (1, 2), ...
    `squared=True`, for p=2 only, leaves out the root.
    """
    return _pdist.call(input, p, squared)


def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str | None = None,
    *,
    squared: bool = False,
) -> Tensor:
    """Returns the p-norm distance of each row of `x1` to each row of `x2`.

    (..., n, m), (..., k, m) -> (..., n, k), and the batch dimensions broadcast. `compute_mode`
    takes the values of `torch.cdist` and has no effect. `squared=True`, for p=2 only, leaves out
    the root.
    """
    return _cdist.call(x1, x2, p, compute_mode, squared)


def _empty_pairs(points: Sequence[Tensor]) -> Tensor:
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in points))
    rows, columns = points[0].shape[-2], points[-1].shape[-2]
    pairs = (rows * (rows - 1) // 2,) if len(points) == 1 else (rows, columns)
    return points[0].new_empty((*batch, *pairs))


def _empty_gradients(points: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(points, mask, strict=False) if wanted]


@register_fake("hipgrad::_distance")
def _forward(points: Sequence[Tensor], p: float, squared: bool, save: bool) -> list[Tensor]:
    result = _empty_pairs(points)
    if save and result.element_size() == 2 and not (squared or p in (0, 1)):
        return [result, torch.empty_like(result, dtype=torch.float32)]
    return [result]


@register_fake("hipgrad::_distance_backward")
def _backward(
    grad: Tensor,
    points: Sequence[Tensor],
    distance: Tensor | None,
    p: float,
    squared: bool,
    mask: Sequence[bool],
) -> list[Tensor]:
    return _empty_gradients(points, mask)


@register_fake("hipgrad::_distance_tangent")
def _tangent(
    points: Sequence[Tensor],
    directions: Sequence[Tensor],
    distance: Tensor | None,
    p: float,
    squared: bool,
) -> Tensor:
    return _empty_pairs(points)


@register_fake("hipgrad::_distance_curvature")
def _curvature(
    grad: Tensor,
    points: Sequence[Tensor],
    directions: Sequence[Tensor],
    distance: Tensor,
    p: float,
    mask: Sequence[bool],
) -> list[Tensor]:
    return _empty_gradients(points, mask)
