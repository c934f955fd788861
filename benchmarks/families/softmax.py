"""softmax and log_softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import hipgrad
from draws import Draws, moves_enough
from workload import Family, Work, Workload, label, randn, type_name


def row(
    name: str, shape: tuple[int, ...], dim: int, dtype: torch.dtype, *, nhwc: bool = False
) -> Workload:
    """`name` is softmax or log_softmax."""

    def inputs() -> list[Tensor]:
        x = randn(shape, dtype)
        return [x.contiguous(memory_format=torch.channels_last) if nhwc else x]

    def aten(x: Tensor) -> Tensor:
        return x.softmax(dim) if name == "softmax" else x.log_softmax(dim)

    def reference(inputs: Sequence[Tensor], grad: Tensor, result: Tensor) -> Sequence[Tensor]:
        backward = getattr(torch, f"_{name}_backward_data")
        return aten(inputs[0].double()), backward(grad.double(), result.double(), dim, torch.double)

    size = math.prod(shape) * dtype.itemsize
    return Workload(
        f"{name} {label(shape)} dim={dim} {type_name(dtype)}{' NHWC' * nhwc}",
        inputs,
        partial(getattr(hipgrad, name), dim=dim),
        {"aten": aten, "compile": aten},
        Work(2 * size),
        Work(3 * size),
        reference,
    )


def _forward_only(length: int) -> Workload:
    return replace(
        row("softmax", (2**27 // length, length), -1, torch.bfloat16),
        backward=None,
        peers={"aten": lambda x: x.softmax(-1)},
        reference=lambda inputs, *_: [inputs[0].double().softmax(-1)],
    )


def _draw(draws: Draws) -> Workload | None:
    shape = draws.shape()
    dim = len(shape) - 1 if draws.chance(0.5) else draws.randrange(len(shape))
    name = "log_softmax" if draws.chance(0.3) else "softmax"
    workload = row(name, shape, dim, draws.dtype(), nhwc=len(shape) == 4 and draws.chance(0.3))
    return workload if moves_enough(workload) else None


_LENGTHS = sorted({2**power + change for power in range(1, 19) for change in (-1, 0, 1)} - {1})

FAMILY = Family(
    [
        row("softmax", (1048576, 32), -1, torch.float16),
        row("softmax", (131072, 1024), -1, torch.bfloat16),
        row("softmax", (151296, 197), -1, torch.bfloat16),
        row("softmax", (16384, 8192), -1, torch.float32),
        row("log_softmax", (4096, 50257), -1, torch.bfloat16),
        row("softmax", (2048, 131072), -1, torch.bfloat16),
        row("softmax", (8, 4194304), -1, torch.float32),
        row("softmax", (16, 21, 512, 512), 1, torch.float32),
        row("log_softmax", (8, 150, 256, 256), 1, torch.float16),
        row("softmax", (16, 21, 512, 512), 1, torch.float16, nhwc=True),
        row("softmax", (64, 4096, 256), 1, torch.bfloat16),
        *row("softmax", (131072, 1024), -1, torch.bfloat16).twins(),
    ],
    random={"softmax": _draw},
    calls={"softmax": (lambda x: hipgrad.softmax(x, 1), lambda x: torch.softmax(x, 1), [(8, 4)])},
    sweep=[_forward_only(length) for length in _LENGTHS],
)
