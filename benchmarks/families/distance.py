"""pdist."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

import hipgrad
from hipgrad._measure import Function, step
from workload import Family, Work, Workload, randn, type_name


def _workload(n: int, m: int, p: float, dtype: torch.dtype = torch.float32) -> Workload:
    upper = torch.empty(0)  # the pairs' places in a square matrix

    def inputs() -> list[Tensor]:
        nonlocal upper
        rows, columns = torch.triu_indices(n, n, 1, device="cuda")
        upper = rows * n + columns
        return [randn((n, m), dtype)]

    def gram(x: Tensor) -> Tensor:
        return torch.cdist(x, x).flatten().index_select(0, upper)

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        if p == math.inf:  # differences that tie in float32 need not tie in float64
            return [x.double() for x in step(peers["aten"], inputs, grad)]
        exact = gram if p == 2 else functools.partial(torch.pdist, p=p)
        return step(exact, [inputs[0].double()], grad)

    peers: dict[str, Function] = {"aten": lambda x: torch.pdist(x.float(), p).to(dtype)}
    if p == 1:
        peers["compile"] = lambda x: (x[:, None] - x).abs().sum(-1).flatten().index_select(0, upper)
    if p == 2:
        peers["gram"] = lambda x: gram(x.float()).to(dtype)
    pairs, size = n * (n - 1) // 2, dtype.itemsize
    return Workload(
        f"{n}x{m} p={p} {type_name(dtype)}",
        inputs,
        functools.partial(hipgrad.pdist, p=p),
        peers,
        Work(size * (n * m + pairs), instructions=2 * pairs * m),
        Work(2 * size * (n * m + pairs), instructions=3 * pairs * m),
        reference,
    )


def _clustered(n: int, m: int) -> Workload:
    """Tight clusters in every tile: the matrix cores' work is wasted, and differences do it all."""
    plain = _workload(n, m, 2)

    def inputs() -> list[Tensor]:
        (x,) = plain.inputs()
        return [x + 30 * x[:8].repeat(n // 8, 1)]

    peers = {"aten": plain.peers["aten"]}
    return replace(plain, name=f"{plain.name} clustered", inputs=inputs, peers=peers, in_mean=False)


FAMILY = Family(
    [
        _workload(256, 128, 2),
        _workload(1024, 512, 2),
        _workload(4096, 128, 2),
        _workload(4096, 512, 2, torch.bfloat16),
        _workload(2048, 256, 1),
        _workload(2048, 256, 3),
        _workload(2048, 256, math.inf),
        _workload(16384, 3, 2),
        _workload(128, 16384, 2),
        _workload(16384, 512, 2),
        *_workload(4096, 128, 2).twins(),
        _clustered(4096, 128),
        _clustered(4096, 512),
    ],
    calls={
        "pdist": (hipgrad.pdist, torch.pdist, [(8, 4)]),
        "cdist": (hipgrad.cdist, torch.cdist, [(8, 4)] * 2),
    },
)
