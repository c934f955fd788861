"""The switch that sends torch's own calls to hipgrad. It is carried out in csrc/routing."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from hipgrad._extension import library
from hipgrad._referee import is_faster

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


@dataclass(frozen=True, eq=False)
class _Switch:
    """One `enable()`. As a context manager, it undoes itself."""

    routes: frozenset[str]
    benchmark: bool = False
    forced: bool = False  # For tests: routes all that the kernels can do, however small or slow.

    def turn_on(self) -> "_Switch":
        """Puts these settings in force."""
        with _lock:
            if not _in_force:
                library.reset_routing_counts()
            _in_force.append(self)
            _configure()
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with _lock:
            if _in_force:
                _in_force.remove(self if self in _in_force else _in_force[-1])
                _configure()


_lock = threading.Lock()
_in_force: list[_Switch] = []  # The last one holds.
_configured = [(frozenset[str](), False, False)]


def _configure() -> None:
    """A nested enable() with the same options changes nothing, and so is safe beside threads."""
    last = _in_force[-1] if _in_force else _Switch(frozenset())
    settings = (last.routes, last.benchmark, last.forced)
    if settings != _configured[0]:
        library.configure_routing(
            set(last.routes), is_faster if last.benchmark else None, last.forced
        )
        _configured[0] = settings


def _routes_of(only: str | Iterable[str] | None) -> frozenset[str]:
    names = _NAMES if only is None else [only] if isinstance(only, str) else list(only)
    if unknown := [name for name in names if name not in _NAMES]:
        raise ValueError(f"hipgrad.enable: only takes any of {sorted(_NAMES)}, but has {unknown}")
    return frozenset().union(*(_NAMES[name] for name in names))


def force() -> _Switch:
    """The same as `enable()`, but it also routes calls that are too small or would be slower."""
    return _Switch(_routes_of(None), forced=True).turn_on()


def enable(*, only: str | Iterable[str] | None = None, benchmark: bool = False) -> _Switch:
    """Sends torch's own calls on the GPU to hipgrad, where that is faster.

    It holds for the whole process, until a matching `disable()`. If calls nest, the options of the
    innermost hold.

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
    return _Switch(_routes_of(only), benchmark).turn_on()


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
        if _in_force:
            _in_force.pop()
            _configure()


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
