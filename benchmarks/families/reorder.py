"""reorder."""

import itertools
import math

import torch
from torch import Tensor

import hipgrad
from workload import Family, Work, Workload, label, randn, type_name


def _workload(shape: tuple[int, ...], order: str, dtype: torch.dtype) -> Workload:
    dims = tuple(map(int, order))

    def aten(x: Tensor) -> Tensor:
        return x.permute(dims).clone(memory_format=torch.contiguous_format)

    return Workload(
        f"{label(shape)} order={order} {type_name(dtype)}",
        lambda: [(30 * randn(shape, torch.float16)).to(dtype)],
        lambda x: hipgrad.reorder(x, dims),
        {"aten": aten, "compile": aten},
        Work(2 * math.prod(shape) * dtype.itemsize),
        None,
        lambda inputs, *_: [aten(inputs[0])],
    )


_ORDERS = ["".join(order) for order in itertools.permutations("0123")][1:]

FAMILY = Family(
    [
        _workload((64, 256, 56, 56), "0231", torch.float32),
        _workload((64, 56, 56, 256), "0312", torch.float16),
        _workload((256, 224, 224, 3), "0312", torch.int8),
        _workload((256, 3, 224, 224), "0231", torch.float16),
        _workload((32, 2048, 16, 64), "0213", torch.bfloat16),
        _workload((96, 96, 96, 96), "3210", torch.float32),
        _workload((127, 61, 93, 101), "2031", torch.int8),
        *_workload((64, 256, 56, 56), "0231", torch.float32).twins(),
    ],
    calls={"reorder": (lambda x: hipgrad.reorder(x, (1, 0)), lambda x: x.T.contiguous(), [(8, 4)])},
    sweep=[
        _workload((64, 128, 96, 112), order, dtype)
        for dtype in (torch.float32, torch.float16, torch.int8)
        for order in _ORDERS
    ],
)
