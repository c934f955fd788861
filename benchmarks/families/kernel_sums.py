"""kernel_matmul and kernel_logsumexp, with the Gaussian kernel in float32."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import hipgrad
from draws import Draws, takes_enough
from hipgrad._measure import Function, step
from point_data import on_drawn_data
from workload import FEW_FEATURES, Family, Work, Workload, on_matrix_cores, randn, some

_MOST_PAIRS = 2**31  # ATen holds several matrices of this size.


def _aten(x: Tensor, y: Tensor, weights: Tensor, rate: float) -> Tensor:
    exponents = -rate * torch.cdist(x, y).square()
    return (exponents + weights).logsumexp(1) if weights.dim() == 1 else exponents.exp() @ weights


def _formula(x: Tensor, y: Tensor, bias: Tensor, rate: float) -> Tensor:
    return (bias - rate * (x[:, None] - y).square().sum(2)).logsumexp(1)


def _keops(x: Tensor, y: Tensor, weights: Tensor, rate: float) -> Tensor:
    lazy = import_module("pykeops.torch").LazyTensor
    exponents = -rate * ((lazy(x[:, None]) - lazy(y[None])) ** 2).sum(-1)
    if weights.dim() == 1:
        return (exponents + lazy(weights[None, :, None])).logsumexp(dim=1)[:, 0]
    return exponents.exp() @ weights


def _flashsinkhorn(x: Tensor, y: Tensor, bias: Tensor, rate: float) -> Tensor:
    kernels = import_module("flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid")
    shifted = bias - rate * y.square().sum(1)
    found = kernels.flashsinkhorn_lse(x, y, shifted, 1 / rate, allow_tf32=False)
    return -rate * (found + x.square().sum(1))


def _sums(n: int, m: int, columns: int | None, *, backward: bool = True) -> Workload:
    """Without `columns`, it is a logsumexp with a bias."""
    lengthscale, rate = math.sqrt(m), 0.5 / m
    aten = partial(_aten, rate=rate)
    ours = hipgrad.kernel_matmul if columns else hipgrad.kernel_logsumexp

    def reference(inputs: Sequence[Tensor], grad: Tensor, result: Tensor) -> Sequence[Tensor]:
        x, y, weights, grad = (each.double() for each in (*inputs, grad))
        of_rows = step(aten, [x[some(n)], y, weights], grad[some(n)])[:2]
        if not backward:
            return of_rows[:1]

        def share(y: Tensor, weights: Tensor) -> Tensor:
            """A function with the same gradients by these columns."""
            return aten(x, y, weights) if columns else (aten(x, y, weights) - result).exp()

        return *of_rows, *step(share, [y[some(n)], weights[some(n)]], grad)[1:]

    peers: dict[str, Function] = {"aten": aten} if n * n <= _MOST_PAIRS else {}
    if not columns and m <= 3:
        peers["compile"] = partial(_formula, rate=rate)
    if find_spec("pykeops"):
        peers["keops"] = partial(_keops, rate=rate)
    if find_spec("flash_sinkhorn") and not backward:
        peers["flashsinkhorn"] = partial(_flashsinkhorn, rate=rate)
    name = f"kernel_matmul {n}x{m} c={columns}" if columns else f"kernel_logsumexp {n}x{m}"
    moved, terms = 8 * n * (m + (columns or 1)), n * n * (columns or 1)
    works = (
        Work(moved, instructions=2 * n * n * m + terms),
        Work(2 * moved, instructions=4 * n * n * m + 2 * terms),
    )
    if m > FEW_FEATURES:
        works = on_matrix_cores(works, n * n * m, torch.float32)
    return Workload(
        name + " forward" * (not backward),
        lambda: [
            randn(shape, torch.float32)
            for shape in [(n, m), (n, m), (n, columns) if columns else (n,)]
        ],
        partial(ours, lengthscale=lengthscale),
        peers,
        works[0],
        works[1] if backward else None,
        reference,
        sample=lambda found: [each[some(n)] for each in found],
    )


def _draw(draws: Draws) -> Workload | None:
    n, m = draws.size(512, 2**16), draws.size(1, 512)
    workload = _sums(n, m, None if draws.chance(0.3) else draws.size(1, 256))
    return on_drawn_data(workload, draws.data) if takes_enough(workload, most=500) else None


FAMILY = Family(
    [
        _sums(100000, 3, 1),
        _sums(50000, 16, 11),
        _sums(32768, 128, 1),
        _sums(100000, 3, None),
        _sums(32768, 128, None),
        _sums(100000, 3, None, backward=False),
        _sums(32768, 128, None, backward=False),
    ],
    random={"kernel_sums": _draw},
    calls={"kernel_matmul": (hipgrad.kernel_matmul, partial(_aten, rate=0.5), [(8, 4)] * 3)},
    sweep=[replace(_sums(10**6, 3, columns), peers={}) for columns in (1, None)],
)
