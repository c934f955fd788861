"""Shows how a call would run, from a dry run of its plans."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipgrad._extension import library


@dataclass(frozen=True)
class Launch:
    """One kernel launch. A call to a library is recorded with its name and with 0 blocks."""

    kernel: str  # with its template arguments
    blocks: int
    threads: int
    shared_bytes: int  # dynamic shared memory
    cluster: int
    lanes: int  # how many threads share a row, where the rest does not show it, and else 0
    launch_bound: int  # the most threads that the kernel allows

    def __str__(self) -> str:
        if self.blocks == 0:
            return self.kernel
        cluster = f" in clusters of {self.cluster}" if self.cluster > 1 else ""
        shared = f", {self.shared_bytes} bytes of shared memory" if self.shared_bytes else ""
        return f"{self.kernel}: {self.blocks} blocks of {self.threads} threads{cluster}{shared}"


@dataclass(frozen=True)
class Explanation:
    """The launches and the workspace of a call, and of its backward if it has one."""

    launches: tuple[Launch, ...]
    workspace_bytes: int
    backward: "Explanation | None" = None

    @property
    def strategy(self) -> str:
        """The names of the kernels, in their order."""
        names = (re.sub(r"_kernel.*", "", launch.kernel) for launch in self.launches)
        return " + ".join(dict.fromkeys(names)) or "none"

    def __str__(self) -> str:
        lines = [f"{self.strategy}, with {self.workspace_bytes} bytes of workspace"]
        lines += [f"  {launch}" for launch in self.launches]
        return "\n".join([*lines, f"backward: {self.backward}"] if self.backward else lines)


def _kernel_name(symbol: str) -> str:
    """Extracts a kernel's name from a demangled symbol. A library's name is returned unchanged."""
    plain = re.sub(r"(\w+|\(anonymous namespace\))::| (?=>)", "", symbol)
    found = re.search(r"\w+_kernel(<.*?>(?=\(Slice<))?", plain)
    # A shape is a default template argument, so it is left out of the name.
    return re.sub(r", \w*Shape<.*", ">", found[0]) if found else symbol


def dry_run(call: Callable[[], Any], card: Sequence[Any] | None = None) -> tuple[Any, Explanation]:
    """Returns the placeholder result of `call` and its launches, for the real GPU or for `card`.

    `card` lists the fields of `Card` in csrc/hip/platform/cards.h. With a card no GPU is needed,
    because CPU tensors stand in for the card's tensors.
    """
    # A dry run is thread-local, and autograd would run a GPU's backward on another thread.
    with torch.autograd.set_multithreading_enabled(False):
        result, launches, workspace_bytes = library.dry_run(call, card and library.Card(*card))
    named = tuple(Launch(_kernel_name(symbol), *grid) for symbol, *grid in launches)
    return result, Explanation(named, workspace_bytes)


def explain(function: Callable[..., Any], *args: Any, **keywords: Any) -> Explanation:
    """Gives the strategy, launches and workspace that a call would use, without running it.

    The call's arguments are checked and its result is allocated, but no kernel of hipgrad runs and
    no argument changes. Whatever else `function` does still happens, on results that are all 1, or
    0 for integers such as indices.

    Args:
        function: One of hipgrad's functions, or any function that calls them.
        *args: Its arguments.
        **keywords: Its keyword arguments.

    Returns:
        An object with `strategy`, `launches` and `workspace_bytes`, which prints as a summary. If a
        tensor among the arguments requires grad, its `backward` is the same for the gradients.

    Example:
        >>> x = torch.randn(8, 1000, requires_grad=True)
        >>> found = hipgrad.explain(hipgrad.softmax, x, -1)
        >>> len(found.launches), len(found.backward.launches), found.workspace_bytes
        (1, 1, 0)
    """
    leaves = []

    def as_leaf(arg: Any) -> Any:
        if not (isinstance(arg, Tensor) and arg.requires_grad):
            return arg
        leaves.append(arg.detach().requires_grad_())
        return leaves[-1]

    named = {name: as_leaf(arg) for name, arg in keywords.items()}
    result, forward = dry_run(partial(function, *map(as_leaf, args), **named))
    result = result[0] if isinstance(result, tuple) else result  # the distances of knn
    if not (leaves and isinstance(result, Tensor) and result.requires_grad):
        return forward
    grad = torch.empty_like(result)
    _, backward = dry_run(partial(torch.autograd.grad, result, leaves, grad, allow_unused=True))
    return replace(forward, backward=backward)
