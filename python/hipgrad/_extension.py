"""Loads the compiled library, which registers the operators."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import TypedDict

import torch

# The build names the library after its PyTorch release, the only one that can load it.
_NAME = "hipgrad._C_torch" + "_".join(torch.__version__.split(".")[:2])
if importlib.util.find_spec(_NAME) is None:
    raise ImportError(
        f"hipgrad was not built for PyTorch {torch.__version__} and this Python. In its source "
        "folder, run: pip install --no-build-isolation --no-deps --force-reinstall ."
    )
_library = importlib.import_module(_NAME)
direct_call: Callable[[str], Callable[..., torch.Tensor | None]] = _library.direct_call


class _BuildInfo(TypedDict):
    version: str
    target: str
    architectures: list[str]
    torch_version: str


def build_info() -> _BuildInfo:
    """Returns hipgrad's version, and the target, architectures and PyTorch it was built for."""
    return {
        "version": _library.version,
        "target": _library.target,
        "architectures": _library.architectures.split(),
        "torch_version": _library.torch_version,
    }
