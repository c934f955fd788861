"""The gradient of pdist and cdist that visits each pair once."""

import math
from functools import partial

import pytest
import torch

import hipgrad
from hipgrad._measure import step
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    assert_same_bits,
    kernels_of,
    pairwise,
    randn,
)
from test_distance import OUT_OF_RANGE, aten, check, ours

pytestmark = pytest.mark.kernels
METRICS = [1, 1.5, 2, "squared", 3, 4, math.inf]
FORCED = {"distance.gradient_strategy": "mutual"}
# With so little room, a panel has a few strips or a few planes.
CRAMPED = FORCED | {
    "distance.mutual_partial_bytes": 256 << 10,
    "distance.mutual_blocks_per_unit": 1,
}
SHAPES = {
    "triangle": [(301, 37)],
    "one-strip": [(2, 45, 70)],
    "whole-strips": [(256, 32)],
    "few-features": [(203, 13)],
    "tall": [(2, 517, 21), (2, 35, 21)],
    "wide": [(39, 11), (413, 11)],
    "long-sums": [(530, 5), (600, 5)],
}


def points_of(name, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in SHAPES[name]]


def launches(*points):
    leaves = [x.detach().requires_grad_() for x in points]
    explained = hipgrad.explain(partial(ours, 1), *leaves).backward
    return sum("mutual_tiles" in launch.kernel for launch in explained.launches), explained


@pairwise(name=SHAPES, metric=METRICS, dtype=DTYPES, tiny=BOTH)
def test_strategy(name, metric, dtype, tiny):
    points = points_of(name, dtype)
    if metric == math.inf:  # Differences that tie in float32 need not tie in float64.
        points = [(8 * x).round() for x in points]
    with tuned(FORCED):
        assert launches(*points)[0] > 0
        check(metric, *points)


def test_it_is_chosen_for_many_points():
    assert launches(randn(3000, 100))[0] > 0
    assert launches(randn(9000, 24), randn(300, 24))[0] > 0


@pairwise(
    shapes=[[(1100, 19)], [(5, 140, 150)], [(3000, 40), (70, 40)], [(600, 9), (1500, 9)]],
    metric=[1, 2],
    dtype=[torch.bfloat16, torch.float32, torch.float64],
)
def test_panels_carry_their_totals(shapes, metric, dtype):
    points = [randn(*shape, dtype=dtype) for shape in shapes]
    # Each block has partial sums of its own, so a card with more of them needs more room.
    for kib in (256 << doublings for doublings in range(8)):
        with tuned(CRAMPED | {"distance.mutual_partial_bytes": kib << 10}):
            count, explained = launches(*points)
            if count > 0:
                assert explained.workspace_bytes <= kib << 10
                assert count > 1 or kib > 256
                return check(metric, *points)
    pytest.fail("no workspace was large enough")


@pairwise(name=["triangle", "tall", "wide"], layout=LAYOUTS, dtype=[torch.float16, torch.float32])
def test_layout(name, layout, dtype):
    with tuned(FORCED):
        check(2, *map(LAYOUTS[layout], points_of(name, dtype)), grad_layout=LAYOUTS[layout])


@pytest.mark.parametrize("name", ["tall", "wide"])
def test_one_gradient_has_the_bits_that_it_has_beside_the_other(name):
    a, b = points_of(name)
    grad = torch.randn_like(ours(1, a, b))
    with tuned(FORCED):
        _, of_a, of_b = step(partial(ours, 1), [a, b], grad)
        assert_same_bits(step(lambda x: ours(1, x, b), [a], grad)[1], of_a)
        assert_same_bits(step(lambda x: ours(1, a, x), [b], grad)[1], of_b)


def test_one_gradient_does_not_pay_for_the_other():
    a, b = (torch.empty(count, 256, device=DEVICE, requires_grad=True) for count in (20000, 256))
    of_both, of_one = (hipgrad.explain(ours, 1, a, x).backward.strategy for x in (b, b.detach()))
    assert "mutual" in of_both
    assert "mutual" not in of_one


@pairwise(name=["triangle", "few-features", "wide"], metric=METRICS[:-1])
def test_repeated_points_and_near_copies(name, metric):
    points = points_of(name)
    for x in points:
        x[5:30] = points[0][0]
        x[20:30] += 1e-3 * torch.randn_like(x[20:30])
    with tuned(FORCED):
        check(metric, *points)


@pytest.mark.parametrize("name", ["triangle", "few-features", "wide"])
@pytest.mark.parametrize(
    ("p", "scale", "grad"),
    [*((2, *case) for case in OUT_OF_RANGE), (2, 1e25, 1), (2, 1e-17, 1), (3, 1e-30, 1e30)],
)
def test_weights_out_of_range(p, scale, grad, name):
    with tuned(FORCED):
        check(p, *(scale * x for x in points_of(name)), grad_layout=lambda values: grad * values)


@pairwise(name=["tall", "wide"], metric=[1.5, 2, 3], side=[0, 1])
def test_a_nan_point_spares_the_rest_of_its_side(name, metric, side):
    points = points_of(name)
    grad = torch.randn_like(ours(metric, *points))
    expected = step(partial(aten, metric), [x.double() for x in points], grad)[1 + side]
    points[side][..., -1, 2] = math.nan
    with tuned(FORCED):
        found = step(partial(ours, metric), points, grad)[1 + side]
    assert_accurate(found[..., :-1, :], expected[..., :-1, :])
    assert found[..., -1, :].isnan().all()


def test_long_sums_of_equal_terms_do_not_drift():
    a, b = randn(700, 16).abs() + 1, -randn(700, 16).abs()
    grad = torch.full_like(ours(1, a, b), 0.1)
    with tuned(FORCED):
        assert "mutual" in kernels_of(lambda: step(partial(ours, 1), [a, b], grad))
        _, of_a, of_b = step(partial(ours, 1), [a, b], grad)
    assert_accurate(torch.cat([of_a, -of_b]), torch.full_like(torch.cat([a, b]), 70).double())
