"""bmm in float32 without TF32, where ATen leaves the matrix cores idle."""

from dataclasses import replace

import torch

from families.baddbmm import bmm_row
from workload import Family, Work, Workload


def _from_parts(work: Work) -> Work:
    """A multiply-add takes one float32 instruction, or six on matrix cores."""
    return Work(work.bytes, instructions=work.flops / 2, matrix_flops=6 * work.flops)


def _row(b: int, m: int, n: int, k: int) -> Workload:
    """The operands have a mean, so that the losses of truncation would add up."""
    row = bmm_row(b, m, n, k, torch.float32)
    assert row.backward
    return replace(
        row,
        inputs=lambda: [x + 0.5 for x in row.inputs()],
        forward=_from_parts(row.forward),
        backward=_from_parts(row.backward),
    )


FAMILY = Family(
    [
        _row(1, 8192, 8192, 8192),
        _row(1, 16384, 3072, 768),
        _row(32, 1024, 256, 256),
        _row(96, 1024, 1024, 64),
        _row(295, 75, 136, 1997),
    ],
    calls={},
    random={},
)
