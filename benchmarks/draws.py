"""Random problems from a seed: shapes that nobody tuned for."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, cast

import torch

from workload import Workload

_LARGEST_SIZE = {2: 2**22, 3: 2**14, 4: 1024, 5: 1024}  # by rank
# The draws that are kept must not depend on the card, so these rates are fixed.
_BYTES_A_MICROSECOND, _INSTRUCTIONS_A_MICROSECOND = 3e6, 33.5e6


class Draws(random.Random):
    """The random choices that the families share."""

    data: str | None = None  # the kind of all points, unless that is drawn too

    def chance(self, probability: float) -> bool:
        """True with that probability."""
        return self.random() < probability

    def size(self, least: int, most: int) -> int:
        """Log-uniform. A quarter are set to a power of two, and a quarter to a multiple of 8."""
        exponent = self.uniform(math.log2(least), math.log2(most))
        plain = round(2**exponent)
        size: int = self.choice([plain, plain, 2 ** round(exponent), max(round(plain / 8), 1) * 8])
        return min(max(size, least), most)

    def shape(self) -> tuple[int, ...]:
        """Of rank 2 to 5, and mostly 3 or 4."""
        rank = self.choice([2, 3, 3, 4, 4, 5])
        return tuple(self.size(2, _LARGEST_SIZE[rank]) for _ in range(rank))

    def dtype(self, *others: torch.dtype) -> torch.dtype:
        """float32, bfloat16 and float16 as 2:2:1, and each of `others` as often as float16."""
        return self.choice([*[torch.float32, torch.bfloat16] * 2, torch.float16, *others])


def moves_enough(workload: Workload) -> bool:
    """Whether the forward moves 32 to 512 MiB."""
    return 32 << 20 <= workload.forward.bytes <= 512 << 20


def takes_enough(workload: Workload, most: float = 1500) -> bool:
    """Whether a step's floor is 15 to `most` microseconds."""
    works = [work for work in (workload.forward, workload.backward) if work]
    times = (
        max(w.bytes / _BYTES_A_MICROSECOND, w.instructions / _INSTRUCTIONS_A_MICROSECOND)
        for w in works
    )
    return 15 <= sum(times) <= most


def problems(
    name: str,
    seed: int,
    draw: Callable[[Draws], Workload | None],
    count: int = 60,
    data: str | None = None,
) -> list[Callable[[], Workload]]:
    """The first `count` that `draw` does not drop. Each family has a sequence of its own.

    A workload may hold tensors once it has run, so each comes as a function that makes it anew.
    """

    def redraw(state: tuple[Any, ...]) -> Workload:
        again = Draws()
        again.setstate(state)
        again.data = data
        return cast("Workload", draw(again))

    draws = Draws(f"{name} {seed}")
    found: list[Callable[[], Workload]] = []
    while len(found) < count:
        state = draws.getstate()
        if draw(draws):
            found.append(functools.partial(redraw, state))
    return found
