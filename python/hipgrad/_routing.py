"""Sends torch's own calls to hipgrad, by overriding their kernels in the dispatcher.

Softmax is overridden below autograd, forward and backward, so all of ATen's derivatives stay.
The others bring their own, and so are overridden at the autograd key as well as at the backend's,
which is all that inference mode reaches.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from hipgrad._distance import cdist, pdist
from hipgrad._extension import build_info, direct_call
from hipgrad._gemm import baddbmm

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_softmax = direct_call("hipgrad::_softmax")
_softmax_backward = direct_call("hipgrad::_softmax_backward")

# Each route takes the arguments of ATen's operator, and returns None to leave the call to it.
_Route = Callable[..., Tensor | None]


def _alike(first: Tensor, *others: Tensor) -> bool:
    same = all(x.dtype == first.dtype and x.device == first.device for x in others)
    return same and first.dtype in _FLOATS


def _route_softmax(log: bool, input: Tensor, dim: int, half_to_float: bool) -> Tensor | None:
    return _softmax(input, dim, log, False, 1, half_to_float, True) if _alike(input) else None


def _route_softmax_backward(
    log: bool, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor | None:
    # Our result has the layout of `output`, and ATen's is contiguous.
    if not (_alike(grad, output) and output.is_contiguous()):
        return None
    return _softmax_backward(grad, output, dim, log, input_dtype, 1, 1)


def _route_pdist(input: Tensor, p: float = 2) -> Tensor | None:
    return pdist(input, p) if input.dim() == 2 and _alike(input) else None


def _route_cdist(x1: Tensor, x2: Tensor, p: float = 2, mode: int | None = None) -> Tensor | None:
    if not _alike(x1, x2) or min(x1.dim(), x2.dim()) < 2 or mode not in (None, 0, 2):
        return None
    # Here torch takes a matrix product and hipgrad does not, so it would be slower.
    product = p == 2 and mode != 2 and max(x1.shape[-2], x2.shape[-2]) > 25 and x1.shape[-1] >= 32
    direct = x1.dtype == torch.float64 or x1.shape[-1] > 2048 or x1.shape[:-2] != x2.shape[:-2]
    return None if product and direct else cdist(x1, x2, p)


def _route_baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if not _alike(input, batch1, batch2) or isinstance(beta + alpha, complex):
        return None
    return baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)


_BELOW_AUTOGRAD: dict[str, _Route] = {
    "_softmax": partial(_route_softmax, False),
    "_log_softmax": partial(_route_softmax, True),
    "_softmax_backward_data": partial(_route_softmax_backward, False),
    "_log_softmax_backward_data": partial(_route_softmax_backward, True),
}
_WITH_AUTOGRAD: dict[str, _Route] = {
    "pdist": _route_pdist,
    "cdist": _route_cdist,
    "baddbmm": _route_baddbmm,
}


def _override(
    library: torch.library.Library, name: str, key: str, route: _Route, original: Any
) -> None:
    def kernel(keys: DispatchKeySet, *args: Any, **keywords: Any) -> Tensor:
        # Subclasses, tracers, function transforms and forward mode know only ATen's operators.
        plain = not (
            keys.has(DispatchKey.Python)
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        )
        result = route(*args, **keywords) if plain else None
        return original.call_boxed(keys, *args, **keywords) if result is None else result

    library.impl(name, kernel, key, with_keyset=True)


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    target = build_info()["target"]
    if target == "cpu":  # nothing there is faster than ATen
        return library
    backend = "CPU" if target.startswith("emulate") else "CUDA"
    routes = [(name, backend, route) for name, route in (_BELOW_AUTOGRAD | _WITH_AUTOGRAD).items()]
    routes += [(name, f"Autograd{backend}", route) for name, route in _WITH_AUTOGRAD.items()]
    # All first: a backend kernel changes what the autograd key of a composite operator resolves to.
    originals = [torch.library.get_kernel(f"aten::{name}", key) for name, key, _ in routes]
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for each, original in zip(routes, originals, strict=True):
            _override(library, *each, original)
    return library


class _Switch:
    """Counts the calls of enable() that are not yet undone. As a context manager, undoes one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.depth = 0
        self.library: torch.library.Library | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        disable()


_switch = _Switch()


def enable() -> _Switch:
    """Sends torch's pdist, cdist, softmax, log_softmax and baddbmm on the GPU to hipgrad.

    It holds for the whole process, until a matching `disable()` or the end of `with enable():`.
    """
    with _switch.lock:
        _switch.library = _switch.library or _install()
        _switch.depth += 1
    return _switch


def disable() -> None:
    """Undoes one `enable()`, if there is any."""
    with _switch.lock:
        _switch.depth = max(_switch.depth - 1, 0)
        if _switch.depth == 0 and _switch.library:
            _switch.library._destroy()
            _switch.library = None


def is_enabled() -> bool:
    """Returns whether an `enable()` is in force."""
    return _switch.depth > 0
