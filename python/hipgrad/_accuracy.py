"""Measures a result against the accuracy guarantee of docs/accuracy.md."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# The root mean square of a shorter row is too noisy a scale, so that of the whole tensor is used.
_SHORTEST_ROW = 16


class Accuracy(NamedTuple):
    """How far a result is from its reference."""

    error: float  # relative, in the L2 norm
    excess: float  # the worst error divided by the allowed error; a result passes if it is <= 1


def accuracy(actual: Tensor, reference: Tensor, element_slack: float = 1) -> Accuracy:
    """Compares `actual` with a float64 `reference`, as a whole and element by element.

    `element_slack` widens only the bound for each element.
    """
    if actual.numel() == 0:
        return Accuracy(0, 0)
    tolerance, info = TOLERANCE[actual.dtype], torch.finfo(actual.dtype)
    actual, reference = torch.atleast_1d(actual.detach(), reference.detach())
    rounded = reference.to(actual.dtype)
    finite = rounded.isfinite()
    same = (actual == rounded) | (actual.isnan() & rounded.isnan())
    if not torch.where(finite, actual.isfinite(), same).all():
        return Accuracy(math.inf, math.inf)

    subnormal_step = info.smallest_normal * info.eps
    error = ((actual.double() - reference).abs_() - subnormal_step).clamp_(min=0).where(finite, 0)
    size = reference.abs().where(finite, 0)
    scale = size.max().item() or 1.0  # keeps the squares in range
    error, size = error / scale, size / scale
    if not error.any():
        return Accuracy(0, 0)
    squares = size.square()
    typical = squares.mean(-1, keepdim=True) if size.shape[-1] >= _SHORTEST_ROW else squares.mean()
    worst = (error / (size + typical.sqrt())).where(error > 0, 0).max().item()
    relative = (error.norm() / size.norm()).item()
    return Accuracy(relative, max(relative, worst / element_slack) / tolerance)
