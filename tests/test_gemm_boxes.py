"""The boxes of baddbmm: every walk, kind of job and shape of bias, forward and backward."""

import itertools
import math
import random
import re
from functools import partial

import pytest
import torch

import hipgrad
from hipgrad._measure import step
from hipgrad._tuning import tuned
from support import (
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    assert_accurate,
    emulating,
    kernels_of,
    pairwise,
    randn,
)
from test_gemm import baddbmm, check, forcing, operands, ops, transposed

pytestmark = pytest.mark.kernels
BIASES = ["".join(dims) for count in range(4) for dims in itertools.combinations("bmn", count)]


def boxes(jobs=0, most_bytes=256 << 10):
    return tuned(forcing("boxes") | {"gemm.box_jobs": jobs, "gemm.most_box_bytes": most_bytes})


def bias_of(dims, b, m, n, dtype):
    """A bias that has only the dimensions in `dims`."""
    sizes = zip("bmn", (b, m, n), strict=True)
    return randn(*(size if dim in dims else 1 for dim, size in sizes), dtype=dtype)


# With small boxes, these walk along each axis, carry their sums and leave partial results.
WALKS = {
    "entries": (61, 7, 9, 5),
    "aligned-entries": (37, 16, 24, 8),
    "m": (2, 333, 10, 6),
    "n": (3, 5, 413, 3),
    "k": (2, 6, 7, 701),
    "m-and-n": (3, 150, 131, 4),
    "m-and-k": (1, 140, 2, 190),
    "all": (2, 70, 66, 76),
    "row": (9, 1, 200, 12),
    "column": (9, 200, 1, 12),
}


@pairwise(walk=WALKS, dims=BIASES, dtype=DTYPES, jobs=["waves", "threads"])
def test_walks_of_the_strategy(walk, dims, dtype, jobs):
    _, a, b = operands(*WALKS[walk], dtype)
    with emulating(tiny=True), boxes(jobs, most_bytes=dtype.itemsize << 12):
        check(bias_of(dims, *WALKS[walk][:3], dtype), a, b)


@pairwise(k=[1, 16, 17, 32, 33, 48, 49, 64], n=[40, 67], dims=BIASES, dtype=HALVES, turned=range(4))
def test_strips_of_the_strategy(k, n, dims, dtype, turned):
    _, a, b = operands(3, 83, n, k, dtype)
    a, b = (transposed(x) if turned >> bit & 1 else x for bit, x in enumerate((a, b)))
    bias = bias_of(dims, 3, 83, n, dtype)
    with emulating(tiny=True), boxes("waves"):
        assert_accurate(baddbmm(bias, a, b), torch.baddbmm(bias.double(), a.double(), b.double()))


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(seed, pytestconfig):
    rng = random.Random(seed)
    for _ in range(200 if pytestconfig.getoption("--long") else 60 if DEVICE == "cuda" else 12):
        sizes = [math.inf]
        while math.prod(sizes) > (10**8 if DEVICE == "cuda" else 300_000):
            sizes = [round(2 ** rng.uniform(0, 11)) for _ in range(4)]
            sizes = [-(-size // 8) * 8 if rng.random() < 0.3 else size for size in sizes]
        dtype = rng.choice(DTYPES)
        _, a, b = operands(*sizes, dtype)
        *layouts, of_grad = rng.choices([*LAYOUTS.values(), *[transposed, torch.clone] * 4], k=4)
        inputs = [bias_of(rng.choice(BIASES), *sizes[:3], dtype), a + 1, b + 1]
        tuning = boxes(rng.choice([0, "waves", "threads"]), rng.choice([6, 12, 256]) << 10)
        with emulating(tiny=rng.random() < 0.7), tuning:
            check(*(lay(x) for lay, x in zip(layouts, inputs, strict=True)), grad_layout=of_grad)


@pytest.mark.parametrize("dims", BIASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_backward_reads_the_incoming_gradient_once(dtype, dims):
    _, a, b = operands(300, 20, 30, 5, dtype)
    grad, shape = randn(300, 20, 30, dtype=dtype), bias_of(dims, 300, 20, 30, dtype).shape
    with boxes():
        launched = kernels_of(lambda: ops._baddbmm_backward(grad, a, b, shape, 0.5, 1.0, "hip"))
    assert re.fullmatch(r"gemm_boxes_kernel.*(\nsum_partials.*)?", launched)


@pairwise(walk=WALKS, dtype=[torch.float16, torch.float32], jobs=["waves", "threads"])
def test_a_non_finite_value_reaches_only_its_own_sums(walk, dtype, jobs):
    """Staged rows past a box's edge, and stale ones of earlier steps, must add nothing."""
    b, m, n, k = WALKS[walk]
    inputs = [bias_of("bm", b, m, n, dtype), *operands(b, m, n, k, dtype)[1:]]
    grad = randn(b, m, n, dtype=dtype) + 1
    for x in (*inputs[1:], grad):
        x[0, 0, 0] = math.inf
        x[-1, -1, -1] = math.nan

    def formula(bias, a, b):
        return bias + (a[..., None] * b[:, None]).sum(2)

    with emulating(tiny=True), boxes(jobs, most_bytes=dtype.itemsize << 12):
        found = step(partial(baddbmm, beta=2), inputs, grad)
    expected = step(lambda x, *rest: formula(2 * x, *rest), [x.double() for x in inputs], grad)
    for pair in zip(found, expected, strict=True):
        assert_accurate(*pair)


@pytest.mark.parametrize("dims", ["", "n", "bn", "mn"])
def test_long_sums_of_the_backward_do_not_drift(dims):
    b, m = (3000, 1000) if DEVICE == "cuda" else (6, 9000)
    a, weights = torch.ones(b, m, 2, device=DEVICE), torch.ones(b, 2, 3, device=DEVICE)
    inputs, grad = [bias_of(dims, b, m, 3, a.dtype), a, weights], a.new_full((b, m, 3), 0.1)
    with emulating(tiny=True), boxes():
        found = step(partial(baddbmm, beta=2), inputs, grad)
    expected = step(partial(torch.baddbmm, beta=2), [x.double() for x in inputs], grad)
    for pair in zip(found, expected, strict=True):
        assert_accurate(*pair)


@pytest.mark.large(6)
@pytest.mark.parametrize("stride", [2**24, 2**29 + 1])
def test_rows_that_are_gigabytes_apart(stride):
    rows = 2**31 // stride + 1
    storage = torch.empty(stride * (rows - 1) + 8, dtype=torch.float16, device=DEVICE)
    a = storage.as_strided((1, rows, 8), (0, stride, 1)).copy_(randn(1, rows, 8))
    b = randn(1, 8, 24, dtype=torch.float16)
    with boxes():
        assert_accurate(hipgrad.bmm(a, b, algo="hip"), a.double() @ b.double())
