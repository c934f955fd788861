"""Loads the compiled library, which registers the operators."""

import importlib
import importlib.util
from typing import TypedDict

import torch

# The build names the library after its PyTorch release, the only one that can load it.
_NAME = "hipgrad._C_torch" + "_".join(torch.__version__.split(".")[:2])
if importlib.util.find_spec(_NAME) is None:
    raise ImportError(
        f"hipgrad was not built for PyTorch {torch.__version__} and this Python. In its source "
        "folder, run: pip install --no-build-isolation --no-deps --force-reinstall ."
    )
library = importlib.import_module(_NAME)


class _BuildInfo(TypedDict):
    version: str
    target: str
    architectures: list[str]
    torch_version: str


def build_info() -> _BuildInfo:
    """Describes this build of hipgrad.

    Returns:
        A dict of hipgrad's `version`, the build's `target` and `architectures`, and the
        `torch_version` that it was built for.

    Example:
        >>> sorted(hipgrad.build_info())
        ['architectures', 'target', 'torch_version', 'version']
    """
    return {
        "version": library.version,
        "target": library.target,
        "architectures": library.architectures.split(),
        "torch_version": library.torch_version,
    }
