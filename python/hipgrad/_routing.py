"""The switch that sends torch's own calls to hipgrad. csrc/routing implements it."""

import itertools
import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hipgrad._autotuner import is_faster
from hipgrad._extension import library
from hipgrad._report import reset_counts

_ROUTES = (
    *("softmax", "log_softmax", "cross_entropy", "pdist", "cdist"),
    *("baddbmm", "bmm", "mm", "addmm", "add", "sub", "mul", "div", "sum", "copy_"),
)
# For each name that `only` takes, the routes that such calls end in.
_NAMES = {
    **{name: {name} for name in _ROUTES},
    **{name: {"copy_"} for name in ("contiguous", "clone", "to")},
    "matmul": {"bmm", "mm"},
    "linear": {"addmm", "mm"},
}


class _Settings(NamedTuple):
    routes: frozenset[str] = frozenset()
    benchmark: bool = False
    forced: bool = False  # For tests: routes every supported call, however small or slow.


_lock = threading.RLock()
_numbers = itertools.count()
# The settings of each active `enable()`, keyed by its serial number. The latest settings apply.
_in_force: dict[int, _Settings] = {}


def _configure() -> None:
    routes, benchmark, forced = next(reversed(_in_force.values()), _Settings())
    # A routed call may run inside a compiled function, where Dynamo would trace the timing.
    autotuner = torch.compiler.disable(is_faster) if benchmark else None
    library.configure_routing(set(routes), autotuner, forced)


def _turn_on(settings: _Settings) -> int:
    with _lock:
        if not _in_force:
            reset_counts()
        number = next(_numbers)
        _in_force[number] = settings
        _configure()
        return number


def _turn_off(number: int) -> None:
    """Undoes the `enable()` with this serial number.

    If `disable()` has already undone that call, this undoes the latest `enable()` made after it.
    """
    with _lock:
        latest = max(_in_force, default=-1)
        if latest >= number:
            del _in_force[number if number in _in_force else latest]
            _configure()


class _Switch:
    """The result of `enable()`. Each `with` block applies the settings until the block ends."""

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        # Routing starts at once. The first `with` block adopts this activation and ends it.
        self._unclaimed = _turn_on(settings)
        self._blocks: list[int] = []

    def __enter__(self) -> None:
        with _lock:
            number, self._unclaimed = self._unclaimed, -1
            self._blocks.append(number if number in _in_force else _turn_on(self._settings))

    def __exit__(self, *_: object) -> None:
        _turn_off(self._blocks.pop())


def _routes_of(only: str | Iterable[str] | None) -> frozenset[str]:
    names = _NAMES if only is None else [only] if isinstance(only, str) else list(only)
    if unknown := [name for name in names if name not in _NAMES]:
        raise ValueError(f"hipgrad.enable: only takes any of {sorted(_NAMES)}, but has {unknown}")
    return frozenset().union(*(_NAMES[name] for name in names))


def force() -> _Switch:
    """The same as `enable()`, but it also routes calls that are too small or would be slower."""
    return _Switch(_Settings(_routes_of(None), forced=True))


def enable(*, only: str | Iterable[str] | None = None, benchmark: bool = False) -> _Switch:
    """Sends torch's own calls on the GPU to hipgrad, where that is faster.

    It holds for the whole process, until a matching `disable()`. If calls nest, the options of the
    innermost hold. Other threads may be inside torch's calls meanwhile.

    Args:
        only: The names of the torch functions to route, such as "softmax" or "contiguous".
        benchmark: Whether to time both sides on first sight of a problem, and keep the faster. That
            may change a result's last bits from one run to the next.

    Returns:
        A context manager that undoes this call at the end of its block.

    Example:
        >>> with hipgrad.enable():
        ...     torch.pdist(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        tensor([5.])
    """
    return _Switch(_Settings(_routes_of(only), benchmark))


def disable() -> None:
    """Undoes the latest `enable()`, if there is any.

    Returns:
        None.

    Example:
        >>> _ = hipgrad.enable()
        >>> hipgrad.disable()
        >>> hipgrad.is_enabled()
        False
    """
    with _lock:
        _turn_off(max(_in_force, default=0))


def is_enabled() -> bool:
    """Tells whether torch's calls are being routed.

    Returns:
        Whether an `enable()` is in force.

    Example:
        >>> with hipgrad.enable():
        ...     hipgrad.is_enabled()
        True
    """
    return bool(_in_force)
