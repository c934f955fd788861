"""Checks each operator against ATen on the best device present, and times both."""

import json
from functools import partial
from typing import NamedTuple

import torch
from tabulate import tabulate

import hipgrad
from hipgrad._accuracy import accuracy
from hipgrad._measure import Function, peak_bytes, step, wall_seconds


class _Case(NamedTuple):
    name: str
    ours: Function
    aten: Function
    shapes: list[tuple[int, ...]]


class _Row(NamedTuple):
    operator: str
    shapes: str
    correct: bool
    error: float
    milliseconds: float
    aten_milliseconds: float
    mebibytes: float
    aten_mebibytes: float


def _cases(n: int) -> list[_Case]:
    def both(name: str, **options: float) -> tuple[Function, Function]:
        return partial(getattr(hipgrad, name), **options), partial(getattr(torch, name), **options)

    def loss(function: Function) -> Function:
        return lambda x: function(x, torch.arange(len(x), device=x.device))

    return [
        _Case("pdist", hipgrad.pdist, torch.pdist, [(n, 128)]),
        _Case("cdist p=3", *both("cdist", p=3), [(n, 32)] * 2),
        _Case(
            "knn",
            lambda a, b: hipgrad.knn(a, b, 4)[0],
            lambda a, b: torch.cdist(a, b).topk(4, largest=False).values,
            [(n, 32), (8 * n, 32)],
        ),
        _Case(
            "kernel_matmul",
            partial(hipgrad.kernel_matmul, kernel="cauchy"),
            lambda a, b, values: (1 / (1 + torch.cdist(a, b).square())) @ values,
            [(4 * n, 3), (4 * n, 3), (4 * n, 2)],
        ),
        _Case(
            "kernel_logsumexp",
            hipgrad.kernel_logsumexp,
            lambda a, b: (torch.cdist(a, b).square() / -2).logsumexp(1),
            [(4 * n, 3)] * 2,
        ),
        _Case("softmax", *both("softmax", dim=1), [(n // 128, 21, 256, 256)]),
        _Case("log_softmax", *both("log_softmax", dim=-1), [(n, 8191)]),
        _Case(
            "masked_softmax",
            partial(hipgrad.masked_softmax, scale=0.125),
            lambda x, mask: (x * 0.125 + mask).softmax(-1),
            [(n // 8, 256, 256), (256, 256)],
        ),
        _Case(
            "cross_entropy",
            loss(hipgrad.cross_entropy),
            loss(torch.nn.functional.cross_entropy),
            [(n, 8191)],
        ),
        _Case("add", *both("add"), [(4 * n, 4096), (4096,)]),
        _Case("sub", *both("sub"), [(n // 4, 1, 256), (512, 256)]),
        _Case("mul", *both("mul"), [(n // 32, 64, 56, 56), (64, 1, 1)]),
        _Case("div", *both("div"), [(4 * n, 4096), (4 * n, 1)]),
        _Case("baddbmm", *both("baddbmm"), [(49, 49), (n, 49, 32), (n, 32, 49)]),
        _Case("bmm", *both("bmm"), [(64 * n, 4, 4)] * 2),
        _Case(
            "reorder",
            lambda x: hipgrad.reorder(x, (0, 2, 3, 1)),
            lambda x: x.permute(0, 2, 3, 1).contiguous(),
            [(n // 32, 64, 56, 56)],
        ),
        _Case(
            "to_blocked",
            lambda x: hipgrad.to_blocked(x, 8),
            lambda x: x.unflatten(1, (-1, 8)).movedim(2, -1).contiguous(),
            [(n // 32, 64, 56, 56)],
        ),
    ]


def _run(case: _Case, device: str) -> _Row:
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device) for shape in case.shapes]
    grad = torch.randn_like(case.aten(*inputs))
    ours, aten = (partial(step, function, inputs, grad) for function in (case.ours, case.aten))
    expected = step(case.aten, [x.double() for x in inputs], grad)
    found = [accuracy(*pair) for pair in zip(ours(), expected, strict=True)]
    return _Row(
        case.name,
        ", ".join("x".join(map(str, shape)) for shape in case.shapes),
        correct=all(each.excess <= 1 for each in found),
        error=max(each.error for each in found),
        milliseconds=1e3 * wall_seconds(ours, device, calls=3),
        aten_milliseconds=1e3 * wall_seconds(aten, device, calls=3),
        mebibytes=peak_bytes(ours, device) / 2**20,
        aten_mebibytes=peak_bytes(aten, device) / 2**20,
    )


def demo(*, as_json: bool) -> bool:
    """Prints the report, and returns whether every result was right."""
    info = hipgrad.build_info()
    on_gpu = info["target"] in ("cuda", "rocm") and torch.cuda.is_available()
    device, name = ("cuda", torch.cuda.get_device_name()) if on_gpu else ("cpu", "the CPU")
    torch.manual_seed(0)
    rows = [_run(case, device) for case in _cases(2048 if on_gpu else 128)]
    if as_json:
        print(json.dumps({**info, "device": name, "rows": [r._asdict() for r in rows]}, indent=2))
        return all(row.correct for row in rows)

    print(f"hipgrad {info['version']}, target {info['target']}, on {name}")
    if not on_gpu:
        print(
            "The speed is in the GPU kernels: on the CPU, this only shows the results to be right."
        )
    print("Forward and backward in float32. The error is against ATen in float64.\n")
    table = [(r.operator, r.shapes, *r[3:], "ok" if r.correct else "WRONG") for r in rows]
    headers = ["operator", "shapes", "error", "ms", "ATen ms", "MiB", "ATen MiB", ""]
    print(tabulate(table, headers, floatfmt=["", "", ".0e", ".3f", ".3f", ".1f", ".1f"]))
    return all(row.correct for row in rows)
