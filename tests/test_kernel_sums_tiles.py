"""The sums over pairs on matrix cores: close pairs, long sums, and the forms of their points."""

import math
from functools import partial

import pytest
import torch

from hipgrad._measure import step
from hipgrad._tuning import tuned
from support import (
    ARITHMETICS,
    BOTH,
    DEVICE,
    LAYOUTS,
    ON_GPU,
    assert_accurate,
    assert_same_bits,
    assert_step_accurate,
    emulating,
    kernels_of,
    pairwise,
    randn,
)
from test_kernel_sums import HAS_SUM_TILES, KERNELS, check, formula, ours

pytestmark = pytest.mark.skipif(
    not HAS_SUM_TILES, reason="needs matrix cores that sum integers exactly"
)

ROWS, POINTS = (333, 1201) if ON_GPU else (70, 135)


@pytest.fixture(autouse=True)
def _on_tiles(_emulated_device):
    with emulating(tiny=True), tuned({"kernel_sums.strategy": "tiles"}):
        yield


def weights_for(points, log, columns=1):
    return randn(*points.shape[:-1]) if log else randn(*points.shape[:-1], columns)


def in_clusters(centres, count, spread):
    return centres[torch.arange(count, device=DEVICE) % len(centres)] + spread * randn(
        count, centres.shape[1]
    )


@pairwise(
    kernel=["gaussian", "laplacian", "matern52"],
    spread=[0.1, 1e-3],
    lengthscale=[1, 0.1],
    features=[44, 128],
    log=BOTH,
    adds_as=ARITHMETICS,
)
def test_strategy_on_clusters(kernel, spread, lengthscale, features, log, adds_as):
    """Only close pairs have any weight, and the products of their points cancel."""
    centres = (5 if kernel == "gaussian" else 50) * randn(5, features)
    x1, x2 = (in_clusters(centres, count, spread) for count in (ROWS, POINTS))
    scale = lengthscale * math.sqrt(features) * (1 if lengthscale == 1 else 10 * spread)
    with emulating(tiny=True, adds_as=adds_as):
        check([x1, x2, weights_for(x2, log)], kernel=kernel, lengthscale=scale)


@pairwise(apart=[2, 5, 10, 20], kernel=["gaussian", "matern32"], log=BOTH)
def test_a_sharp_kernel_on_loose_clusters(apart, kernel, log):
    """Their distances keep the bound of cdist, but the kernel function would magnify that error."""
    centres = apart * randn(2, 40)
    x1, x2 = (in_clusters(centres, count, 1) for count in (64, 64))
    check([x1, x2, weights_for(x2, log)], kernel=kernel, lengthscale=1.6)


@pairwise(kernel=KERNELS, exclude_self=BOTH, log=BOTH)
def test_a_point_against_itself_hides_no_other_term(kernel, exclude_self, log):
    x = randn(POINTS, 40)
    options = {"kernel": kernel, "lengthscale": 3, "exclude_self": exclude_self}
    if kernel == "distance" and log:  # The formula's log(0) has no gradient.
        options["exclude_self"] = True
    check([x, x, weights_for(x, log)], **options)


@pytest.mark.parametrize(
    ("log", "long_side", "kind"),
    [(True, 1, "normal"), (False, 0, "clusters"), (False, 1, "one-sign")],
)
def test_several_segments(log, long_side, kind):
    counts = [5, 5]
    counts[long_side] = 70001 if ON_GPU else 4200
    centres = 5 * randn(2, 36) * (kind == "clusters")
    x1, x2 = (in_clusters(centres, count, 0.1) for count in counts)
    weights = weights_for(x2, log)
    options = {"lengthscale": 2, "exclude_self": True}
    with emulating(tiny=True, adds_as="hopper"), tuned({"kernel_sums.tile_overhead": 1024}):
        assert_step_accurate(
            partial(ours, **options),
            partial(formula, **options),
            [x1, x2, weights.abs() if kind == "one-sign" else weights],
            torch.abs if kind == "one-sign" else torch.clone,
        )


@pairwise(layout=LAYOUTS, features=[33, 72], log=BOTH)
def test_layout_changes_no_bit(layout, features, log):
    x2 = randn(2, 67, features)
    x1 = x2[:, :9] + 1e-2 * randn(2, 9, features)
    inputs = [LAYOUTS[layout](x) for x in (x1, x2, weights_for(x2, log))]
    function = partial(ours, log=log, kernel="laplacian", lengthscale=8)
    grad = torch.randn_like(function(*inputs))
    found = step(function, inputs, grad)
    expected = step(partial(formula, **function.keywords), [x.double() for x in inputs], grad)
    for pair in zip(found, expected, strict=True):
        assert_accurate(*pair)
    if layout != "expanded":
        clean = step(function, [x.contiguous() for x in inputs], grad)
        for pair in zip(found, clean, strict=True):
            assert_same_bits(*pair)


@pairwise(batches=[((2,), ()), ((), (2,)), ((2, 1), (2,))], columns=[1, 3], features=[3, 65])
def test_batches_and_columns(batches, columns, features):
    x1, x2 = randn(*batches[0], 20, features), randn(*batches[1], 70, features)
    inputs = [x1, x2, weights_for(x2, False, columns), 1 + 8 * torch.rand((), device=DEVICE)]
    functions = [lambda *xs, f=f: f(*xs[:3], False, lengthscale=xs[3]) for f in (ours, formula)]
    assert "sum_tiles" in kernels_of(lambda: functions[0](*inputs))
    inputs[2], inputs[3] = inputs[2].abs(), inputs[3] + math.sqrt(features)
    assert_step_accurate(*functions, inputs, torch.abs)


@pairwise(kernel=["gaussian", "cauchy", "laplacian"], far=[1e7, 5e17, 1e25], side=[0, 1])
def test_a_point_far_from_the_others(kernel, far, side):
    """From 1e18 on, its norm is too large for its parts."""
    inputs = [randn(20, 40), randn(70, 40), randn(70, 1)]
    inputs[side][3] = far
    function = partial(ours, kernel=kernel, lengthscale=6)
    found = step(function, inputs, inputs[2][:20])
    exact = partial(formula, **function.keywords)
    expected = step(exact, [x.double() for x in inputs], inputs[2][:20])
    for pair in zip(found, expected, strict=True):
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-5, check_dtype=False)


@pairwise(points=[1e-9, 1, 1e9], values=[1e-20, 1, 1e20])
def test_any_scale_of_points_and_values(points, values):
    x1, x2 = (points * in_clusters(randn(3, 40), count, 1) for count in (20, 70))
    check([x1, x2, values * randn(70, 1)], lengthscale=8 * points)
