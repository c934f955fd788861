"""reorder."""

import itertools
import math

import torch
from torch import Tensor

import hipgrad
from draws import Draws, moves_enough
from workload import Family, Work, Workload, label, randn, type_name


def row(
    shape: tuple[int, ...], order: str, dtype: torch.dtype, to: torch.dtype | None = None
) -> Workload:
    """`order` has a digit for each dimension."""
    dims, result = tuple(map(int, order)), to or dtype

    def aten(x: Tensor) -> Tensor:
        return x.permute(dims).to(result, memory_format=torch.contiguous_format, copy=True)

    return Workload(
        f"{label(shape)} order={order} {type_name(dtype)}" + (f" to {type_name(to)}" if to else ""),
        lambda: [(30 * randn(shape, torch.float32)).to(dtype)],
        lambda x: hipgrad.reorder(x, dims, dtype=to),
        {"aten": aten, "compile": aten},
        Work(math.prod(shape) * (dtype.itemsize + result.itemsize)),
        None,
        lambda inputs, *_: [aten(inputs[0])],
    )


def _draw(draws: Draws) -> Workload | None:
    shape = draws.shape()
    order = draws.sample(range(len(shape)), len(shape))
    if order == sorted(order):
        return None
    workload = row(shape, "".join(map(str, order)), draws.dtype(torch.int8))
    return workload if moves_enough(workload) else None


def _draw_conversion(draws: Draws) -> Workload | None:
    """Any order, the identity too, between float32 and a half type."""
    shape = draws.shape()
    order = "".join(map(str, draws.sample(range(len(shape)), len(shape))))
    types = draws.sample(
        [torch.float32, draws.choice([torch.bfloat16, torch.bfloat16, torch.float16])], 2
    )
    workload = row(shape, order, *types)
    return workload if moves_enough(workload) else None


_ORDERS = ["".join(order) for order in itertools.permutations("0123")][1:]

FAMILY = Family(
    [
        row((64, 256, 56, 56), "0231", torch.float32),
        row((64, 56, 56, 256), "0312", torch.float16),
        row((256, 224, 224, 3), "0312", torch.int8),
        row((256, 3, 224, 224), "0231", torch.float16),
        row((32, 2048, 16, 64), "0213", torch.bfloat16),
        row((96, 96, 96, 96), "3210", torch.float32),
        row((127, 61, 93, 101), "2031", torch.int8),
        *row((64, 256, 56, 56), "0231", torch.float32).twins(),
    ],
    random={"reorder": _draw, "conversion": _draw_conversion},
    calls={"reorder": (lambda x: hipgrad.reorder(x, (1, 0)), lambda x: x.T.contiguous(), [(8, 4)])},
    sweep=[
        row((64, 128, 96, 112), order, dtype)
        for dtype in (torch.float32, torch.float16, torch.int8)
        for order in _ORDERS
    ],
)
