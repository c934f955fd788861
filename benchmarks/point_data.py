"""Points as they come: padded, repeated, clustered, or at very different scales."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workload import Workload


def _some_rows(x: Tensor, share: float) -> Tensor:
    return torch.rand_like(x[..., :1], dtype=torch.float32) < share


def _drawn_from(centres: Tensor, count: int) -> Tensor:
    return centres[..., torch.randint(centres.shape[-2], (count,), device=centres.device), :]


def _around(centres: int | None, noise: float) -> Callable[[Tensor], Tensor]:
    """Without a number of centres, there is one for every twenty points."""

    def make(x: Tensor) -> Tensor:
        count = x.shape[-2]
        shape = (*x.shape[:-2], centres or math.ceil(count / 20), x.shape[-1])
        return _drawn_from(x.new_empty(shape).normal_(), count) + noise * x

    return make


def _low_rank(x: Tensor) -> Tensor:
    rank, features = min(4, x.shape[-1]), x.shape[-1]
    return (
        x[..., :rank] @ x.new_empty(rank, features).normal_() + 10 * x.new_empty(features).normal_()
    )


# Each turns standard normal points into a gallery of its kind.
KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "few-zeros": lambda x: x.masked_fill(_some_rows(x, 0.01), 0),
    "half-zeros": lambda x: x.masked_fill(_some_rows(x, 0.5), 0),
    "distinct": _around(50, 0),
    "near-copies": _around(None, 1e-3),
    "few-clusters": _around(10, 0.01),
    "many-clusters": _around(300, 0.03),
    "outliers": lambda x: x.where(~_some_rows(x, 0.01), 1000 * x),
    "binary": lambda x: (x > 0).to(x.dtype),
    "low-rank": _low_rank,
    "codebook": lambda x: (2 * torch.rand_like(x) - 1) / x.shape[-2],
}


def points_of(kind: str, sides: Sequence[Tensor]) -> list[Tensor]:
    """The last side is the gallery. The queries are rows of it, but stay normal for a codebook."""
    *queries, normal = sides
    wide = torch.promote_types(normal.dtype, torch.float32)
    gallery = KINDS[kind](normal.to(wide)).to(normal.dtype)
    if kind not in ("normal", "codebook"):
        queries = [_drawn_from(gallery, each.shape[-2]) for each in queries]
    return [*queries, gallery]


def on_data(plain: Workload, kind: str, sides: int = 2) -> Workload:
    """The same workload, with points of this kind as its first `sides` inputs."""
    if kind == "normal":
        return plain

    def inputs() -> list[Tensor]:
        normal = plain.inputs()
        return [*points_of(kind, normal[:sides]), *normal[sides:]]

    return replace(
        plain,
        name=f"{plain.name} {kind}",
        inputs=inputs,
        peers_are_right=False,
        # Rows of a gradient then cancel by chance, so only its norm keeps the tolerance.
        element_slack=math.inf,
    )


def twin_on_data(plain: Workload, kind: str, sides: int = 2) -> Workload:
    """Likewise, for a named row that stays out of the means, with ATen as its only peer."""
    peers = {"aten": plain.peers["aten"]}
    return replace(on_data(plain, kind, sides), peers=peers, in_mean=False, twin_of=plain.name)


def on_drawn_data(plain: Workload, kind: str | None, sides: int = 2) -> Workload:
    """Without a kind, half of all problems keep normal points, and the others get a random kind.

    It is drawn from the problem's name, so a seed has the same shapes on every kind.
    """
    draws = random.Random(plain.name)
    drawn = "normal" if draws.random() < 0.5 else draws.choice([*KINDS][1:])
    return on_data(plain, kind or drawn, sides)
