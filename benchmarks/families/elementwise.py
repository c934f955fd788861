"""add, sub, mul and div."""

import itertools
import math

import torch

import hipgrad
from draws import Draws, moves_enough
from workload import Family, Work, Workload, label, randn, type_name


def row(name: str, a: tuple[int, ...], b: tuple[int, ...], dtype: torch.dtype) -> Workload:
    """The operation `name` on operands of these shapes."""

    def inputs() -> list[torch.Tensor]:
        other = randn(b, dtype)
        return [randn(a, dtype), other.abs() + 0.5 if name == "div" else other]

    aten = getattr(torch, name)
    sizes = [math.prod(shape) * dtype.itemsize for shape in (a, b)]
    result = (
        math.prod(map(max, itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))) * dtype.itemsize
    )
    if name in ("mul", "div"):
        backward = result + 2 * sum(sizes)
    else:
        # These gradients read no operand, and one of the result's shape is the incoming gradient.
        passed_on = [sizes[0] == result, sizes[1] == result and name == "add"]
        written = sum(size for size, passed in zip(sizes, passed_on, strict=True) if not passed)
        backward = result + written if written else 0
    return Workload(
        f"{name} {label(a)} with {label(b)} {type_name(dtype)}",
        inputs,
        getattr(hipgrad, name),
        {"aten": aten, "compile": lambda x, y: aten(x, y)},
        Work(sum(sizes) + result),
        Work(backward),
    )


def _draw(draws: Draws) -> Workload | None:
    first = draws.shape()
    second = tuple(1 if draws.chance(0.5) else size for size in first)
    if draws.chance(0.3):
        first = tuple(
            1 if b > 1 and draws.chance(0.5) else a for a, b in zip(first, second, strict=True)
        )
    workload = row(draws.choice(["add", "sub", "mul", "div"]), first, second, draws.dtype())
    return workload if moves_enough(workload) else None


FAMILY = Family(
    [
        row("mul", (16384, 4096), (4096,), torch.bfloat16),
        row("mul", (64, 256, 56, 56), (64, 256, 1, 1), torch.float16),
        row("mul", (64, 256, 56, 56), (1, 256, 1, 1), torch.float32),
        row("div", (16384, 4096), (16384, 1), torch.float32),
        row("div", (8192, 8192), (8192, 8192), torch.bfloat16),
        row("sub", (512, 1, 256), (1, 512, 256), torch.float32),
        row("add", (16384, 4096), (4096,), torch.bfloat16),
        row("mul", (16777216, 3), (3,), torch.float32),
        *row("mul", (16384, 4096), (4096,), torch.bfloat16).twins(),
    ],
    random={"elementwise": _draw},
    calls={
        name: (getattr(hipgrad, name), getattr(torch, name), [(8, 4), (4,)])
        for name in ("add", "mul")
    },
)
