"""The private switch that changes the plans' tunings at run time, for tests and measurements."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from hipgrad._extension import library

_KINDS = ("integer", "power of two", "real")
_in_force: list[dict[str, float]] = [{}]


@dataclass(frozen=True)
class Field:
    """A field of `Tuning` in csrc/hip/platform/tuning.h, with its legal values."""

    kind: str  # "integer", "power of two" or "real"
    least: float
    most: float
    strategies: tuple[str, ...]  # the names that it takes, if it forces a strategy


# Every field by its name, such as "softmax.box_bytes".
FIELDS = {
    name: Field(_KINDS[kind], least, most, tuple(strategies.split()))
    for name, kind, least, most, strategies in library.tuning_fields()
}
# The tables of tuning.h, under names such as "large_lds", and the "defaults" that they start from.
TABLES: dict[str, dict[str, float]] = library.tuning_tables()


def values_for(device: torch.device | str) -> dict[str, float]:
    """The value that each field has for a device."""
    return dict(library.tuning_values(torch.empty(0, device=device).device))


def table_for(device: torch.device | str) -> str:
    """Which of TABLES a device has."""
    return str(library.tuning_table(torch.empty(0, device=device).device))


@contextlib.contextmanager
def tuned(values: Mapping[str, float | str]) -> Iterator[None]:
    """Sets fields for all threads and cards, as in `tuned({"softmax.strategy": "boxes"})`.

    A forced strategy takes every problem that it can run, however slowly. The plan chooses for the
    other problems, and for all of them if the field is 0. Blocks may be nested, and no call may be
    under way when one begins or ends.
    """
    numbers = dict(_in_force[-1])
    for name, value in values.items():
        strategies = FIELDS[name].strategies if name in FIELDS else ()
        if value in strategies:
            numbers[name] = strategies.index(value) + 1
        elif isinstance(value, int | float):
            numbers[name] = value
        else:
            wanted = f"one of {strategies}, or 0" if strategies else "a number"
            raise ValueError(f"hipgrad: {name} takes {wanted}, but got {value!r}")
    library.retune(numbers)
    _in_force.append(numbers)
    try:
        yield
    finally:
        _in_force.pop()
        library.retune(_in_force[-1])
