"""baddbmm. The hipgrad column is algo="hip", so it never holds a BLAS time; "auto" is apart."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import hipgrad
from draws import Draws, moves_enough
from workload import Family, Work, Workload, label, randn, type_name


def _aten(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias, a, b, beta=0.5, alpha=0.25)


def _workload(
    b: int, m: int, n: int, k: int, bias: tuple[int, ...], dtype: torch.dtype
) -> Workload:
    def ours(algo: str, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return hipgrad.baddbmm(bias, a, b, beta=0.5, alpha=0.25, algo=algo)

    factors, result, size = b * k * (m + n), b * m * n, dtype.itemsize
    flops = 2 * b * m * n * k
    return Workload(
        f"b={b} m={m} n={n} k={k} bias={label(bias)} {type_name(dtype)}",
        lambda: [randn(shape, dtype) for shape in [(b, m, k), (b, k, n), bias]],
        partial(ours, "hip"),
        {"aten": _aten, "compile": _aten},
        Work(size * (factors + result + math.prod(bias)), flops=flops),
        Work(size * (2 * factors + result + math.prod(bias)), flops=2 * flops),
        variants={"auto": partial(ours, "auto")},
    )


def _draw(algo: str, draws: Draws) -> Workload | None:
    b, m, n, k = draws.size(1, 2**20), *(draws.size(1, 4096) for _ in range(3))
    bias = draws.choice([(b, m, n), (1, m, n), (b, 1, n), (n,), (b, m, 1)])
    both = _workload(b, m, n, k, bias, draws.dtype())
    workload = replace(both, ours=both.variants.get(algo, both.ours), variants={})
    return workload if moves_enough(workload) else None


def bmm_row(b: int, m: int, n: int, k: int, dtype: torch.dtype) -> Workload:
    """A product without a bias, where ATen has no extra pass to lose time on."""
    factors, result, flops = b * k * (m + n), b * m * n, 2 * b * m * n * k
    return Workload(
        f"b={b} m={m} n={n} k={k} {type_name(dtype)}",
        lambda: [randn(shape, dtype) for shape in [(b, m, k), (b, k, n)]],
        hipgrad.bmm,
        {"aten": torch.bmm},
        Work(dtype.itemsize * (factors + result), flops=flops),
        Work(dtype.itemsize * (2 * factors + result), flops=2 * flops),
    )


def _draw_plain(draws: Draws) -> Workload | None:
    b, m, n, k = draws.size(1, 2**20), *(draws.size(1, 4096) for _ in range(3))
    workload = bmm_row(b, m, n, k, draws.dtype())
    return workload if moves_enough(workload) else None


_ATTENTION = _workload(64, 1024, 1024, 64, (64, 1, 1024), torch.bfloat16)

FAMILY = Family(
    [
        _ATTENTION,
        _workload(768, 197, 197, 64, (1, 197, 197), torch.float16),
        _workload(8192, 49, 49, 32, (1, 49, 49), torch.float16),
        _workload(1000000, 4, 4, 4, (1000000, 4, 4), torch.float32),
        _workload(65536, 16, 16, 16, (16,), torch.float32),
        _workload(512, 1, 4096, 128, (512, 1, 4096), torch.bfloat16),
        _workload(32, 1024, 256, 256, (32, 1, 256), torch.float32),
        _workload(8, 2048, 2048, 2048, (8, 1, 2048), torch.bfloat16),
        *replace(_ATTENTION, variants={}).twins(),
    ],
    random={
        "baddbmm": partial(_draw, "hip"),
        "baddbmm auto": partial(_draw, "auto"),
        "bmm": _draw_plain,
    },
    calls={"baddbmm": (hipgrad.baddbmm, torch.baddbmm, [(4,), (2, 8, 4), (2, 4, 4)])},
)
