"""add, sub, mul and div."""

import math

import torch

import hipgrad
from workload import Family, Work, Workload, label, randn, type_name


def _workload(name: str, a: tuple[int, ...], b: tuple[int, ...], dtype: torch.dtype) -> Workload:
    def inputs() -> list[torch.Tensor]:
        other = randn(b, dtype)
        return [randn(a, dtype), other.abs() + 0.5 if name == "div" else other]

    aten = getattr(torch, name)
    sizes = [math.prod(shape) * dtype.itemsize for shape in (a, b)]
    result = math.prod(torch.broadcast_shapes(a, b)) * dtype.itemsize
    # A sum's gradients read no operand, and the first is the incoming one if it has that shape.
    backward = (
        2 * sum(sizes) if name in ("mul", "div") else sum(sizes) - result * (sizes[0] == result)
    )
    return Workload(
        f"{name} {label(a)} with {label(b)} {type_name(dtype)}",
        inputs,
        getattr(hipgrad, name),
        {"aten": aten, "compile": lambda x, y: aten(x, y)},
        Work(sum(sizes) + result),
        Work(result + backward),
    )


FAMILY = Family(
    [
        _workload("mul", (16384, 4096), (4096,), torch.bfloat16),
        _workload("mul", (64, 256, 56, 56), (64, 256, 1, 1), torch.float16),
        _workload("mul", (64, 256, 56, 56), (1, 256, 1, 1), torch.float32),
        _workload("div", (16384, 4096), (16384, 1), torch.float32),
        _workload("div", (8192, 8192), (8192, 8192), torch.bfloat16),
        _workload("sub", (512, 1, 256), (1, 512, 256), torch.float32),
        _workload("add", (16384, 4096), (4096,), torch.bfloat16),
        _workload("mul", (16777216, 3), (3,), torch.float32),
        *_workload("mul", (16384, 4096), (4096,), torch.bfloat16).twins(),
    ],
    calls={
        name: (getattr(hipgrad, name), getattr(torch, name), [(8, 4), (4,)])
        for name in ("add", "mul")
    },
)
