"""The backward of a half-type product in one kernel of tiles: every size, layout and bias."""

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
    BOTH,
    DEVICE,
    HALVES,
    LAYOUTS,
    assert_accurate,
    assert_step_accurate,
    emulating,
    kernels_of,
    limits,
    pairwise,
    randn,
)
from test_gemm import baddbmm, check, operands, ops, transposed
from test_gemm_boxes import BIASES, bias_of

pytestmark = pytest.mark.matrix_cores


@pytest.fixture(autouse=True)
def _in_tiles():
    with tuned({"gemm.gradient_strategy": "tiles"}):
        yield


# With this many entries, a card is too full to gain from narrow tiles.
FULL = 528 if DEVICE == "cuda" else 4
SIZES = {
    "one-tile": (3, 70, 100, 40),
    "odd": (2, 131, 197, 33),
    "aligned": (FULL, 136, 248, 64),
    "odd-medium": (FULL, 197, 197, 64),
    "wide": (FULL, 200, 504, 64),
    "odd-wide": (FULL, 195, 501, 55),
    "tiles-along-n": (2, 66, 1101, 3),
    "tiles-along-k": (2, 80, 136, 130),
    "split": (1, 1500, 90, 18),
    "no-room-to-realign": (2, 70, 127, 61),
    "row": (3, 1, 200, 12),
}


@pairwise(sizes=SIZES, dims=BIASES, dtype=HALVES, keys=BOTH)
def test_each_shape_of_the_strategy(sizes, dims, dtype, keys):
    _, a, b = operands(*SIZES[sizes], dtype)
    with emulating(tiny=True):
        check(bias_of(dims, *SIZES[sizes][:3], dtype), a, transposed(b) if keys else b)


@pytest.mark.parametrize("dims", ["", "b", "m", "n", "bm", "bn"])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_one_kernel_reads_the_incoming_gradient(sizes, dims):
    _, a, b = operands(*sizes, torch.float16)
    grad, shape = randn(*sizes[:3], dtype=a.dtype), bias_of(dims, *sizes[:3], a.dtype).shape
    launched = kernels_of(lambda: ops._baddbmm_backward(grad, a, b, shape, 0.5, 1.0, "hip"))
    assert re.findall(r"gemm_\w+", launched) == ["gemm_tile_gradients_kernel"]
    assert sizes[1] == 1 or not re.search("elementwise.*Half", launched)


@pytest.mark.parametrize(
    ("sizes", "size"), [("aligned", 1), ("odd-medium", 1), ("wide", 2), ("odd-wide", 2)]
)
def test_wgmma_takes_whole_rows_in_one_tile(sizes, size):
    _, a, b = operands(*SIZES[sizes], torch.float16)
    grad = randn(*SIZES[sizes][:3], dtype=a.dtype)
    with emulating(tiny=True):
        launched = kernels_of(lambda: ops._baddbmm_backward(grad, a, b, None, 0.0, 1.0, "hip"))
    assert f"<Half, (Size){size if limits().has_wgmma else 0}" in launched


@pytest.mark.parametrize("seed", range(4))
def test_random_problems(seed, pytestconfig):
    rng = random.Random(seed)
    for _ in range(200 if pytestconfig.getoption("--long") else 40 if DEVICE == "cuda" else 6):
        sizes = [math.inf]
        while math.prod(sizes) > (10**9 if DEVICE == "cuda" else 2_000_000):
            sizes = [
                round(2 ** rng.uniform(0, most))
                for most in (6 if DEVICE == "cuda" else 2, 11, 11, 7)
            ]
            sizes = [-(-size // 8) * 8 if rng.random() < 0.4 else size for size in sizes]
        dtype = rng.choice(HALVES)
        _, a, b = operands(*sizes, dtype)
        *layouts, of_grad = rng.choices([*LAYOUTS.values(), *[torch.clone] * 4], k=3)
        a, b = (lay(x + 1) for lay, x in zip(layouts, (a, b), strict=True))
        with emulating(tiny=rng.random() < 0.7):
            check(bias_of(rng.choice(BIASES), *sizes[:3], dtype), a, b, grad_layout=of_grad)


@pytest.mark.parametrize("offset", range(8))
def test_rows_at_both_ends_of_their_storage(offset):
    """The bytes around a misaligned row are copied with it, and must not reach a sum."""

    def among_nans(x):
        storage = x.new_full((offset + x[..., 0].numel() * (x.shape[-1] + 3) - 3,), math.nan)
        strides = (x.shape[1] * (x.shape[2] + 3), x.shape[2] + 3, 1)
        return storage.as_strided(x.shape, strides, offset).copy_(x)

    bias, a, b = operands(2, 70, 118, 10, torch.bfloat16)
    with emulating(tiny=offset % 2 == 0):
        check(bias[0], among_nans(a), among_nans(b), grad_layout=among_nans)


def test_heads_are_read_in_place():
    queries, keys = (randn(2, rows, 3, 40, dtype=torch.float16) for rows in (70, 150))

    def scores(multiply, queries, keys):
        return multiply(queries.transpose(1, 2), keys.permute(0, 2, 3, 1))

    ours = partial(scores, partial(hipgrad.matmul, algo="hip"))
    assert_step_accurate(ours, partial(scores, torch.matmul), [queries, keys])


@pairwise(sizes=["odd", "tiles-along-n", "tiles-along-k", "split"], dims=["bm", "bn"])
def test_a_non_finite_value_reaches_only_its_own_sums(sizes, dims):
    b, m, n, k = SIZES[sizes]
    inputs = [bias_of(dims, b, m, n, torch.float16), *operands(b, m, n, k, torch.float16)[1:]]
    grad = randn(b, m, n, dtype=torch.float16) + 1
    for x in (*inputs[1:], grad):
        x[0, 0, 0] = math.inf
        x[-1, -1, -1] = math.nan

    def formula(bias, a, b):
        return bias + (a[..., None] * b[:, None]).sum(2)

    found = step(baddbmm, inputs, grad)
    expected = step(formula, [x.double() for x in inputs], grad)
    for pair in zip(found[1:], expected[1:], strict=True):
        assert_accurate(*pair)


def test_a_long_sum_does_not_drift():
    b, m = (300, 100_000) if DEVICE == "cuda" else (1, 40_000)
    a, weights = (
        torch.full(shape, 0.1, dtype=torch.float16, device=DEVICE)
        for shape in [(b, m, 8), (b, 8, 8)]
    )
    grad = a * 3
    with emulating(tiny=True, adds_as="ampere"):
        found = ops._baddbmm_backward(grad, a, weights, None, 0.0, 1.0, "hip")[1]
    assert_accurate(found, a.double().mT @ grad.double())
