"""The switch that sends torch's own calls to hipgrad. The routes are in csrc/routing."""

import threading

from hipgrad._extension import library


class _Switch:
    """Counts the calls of enable() that are not yet undone. As a context manager, undoes one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.depth = 0

    def move(self, change: int) -> None:
        """Adds `change` to the count, and routes while that is positive."""
        with self._lock:
            depth = max(self.depth + change, 0)
            if (depth > 0) != (self.depth > 0):
                library.set_routing(depth > 0)
            self.depth = depth

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        disable()


_switch = _Switch()


def enable() -> _Switch:
    """Sends torch's pdist, cdist, softmax, log_softmax and baddbmm on the GPU to hipgrad.

    It holds for the whole process, until a matching `disable()`.

    Returns:
        A context manager that calls `disable()` at the end of its block.

    Example:
        >>> with hipgrad.enable():
        ...     torch.pdist(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        tensor([5.])
    """
    _switch.move(1)
    return _switch


def disable() -> None:
    """Undoes one `enable()`, if there is any.

    Returns:
        None.

    Example:
        >>> _ = hipgrad.enable()
        >>> hipgrad.disable()
        >>> hipgrad.is_enabled()
        False
    """
    _switch.move(-1)


def is_enabled() -> bool:
    """Tells whether torch's calls are being routed.

    Returns:
        Whether an `enable()` is in force.

    Example:
        >>> with hipgrad.enable():
        ...     hipgrad.is_enabled()
        True
    """
    return _switch.depth > 0
