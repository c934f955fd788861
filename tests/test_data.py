"""Data as it comes, through every strategy of the distances, the neighbours and the sums.

Where the data is ill-conditioned, the bound is three times the error of plain float32 torch.
"""

import math
from functools import partial

import pytest
import torch

import hipgrad
import test_distance
import test_distance_gram
import test_kernel_sums
import test_knn
from hipgrad._measure import step
from support import (
    ARITHMETICS,
    BOTH,
    DEVICE,
    ON_GPU,
    assert_as_accurate,
    emulating,
    kernels_of,
    pairwise,
    randn,
    tf32,
)


def drawn_from(centres, count):
    return centres[torch.randint(len(centres), (count,), device=DEVICE)]


def some_rows(count, share):
    return torch.rand(count, 1, device=DEVICE) < share


# Each makes `n` points with `m` features.
KINDS = {
    "zeros": lambda n, m: randn(n, m) * some_rows(n, 0.7),
    "distinct": lambda n, m: drawn_from(randn(min(50, n // 3 + 2), m), n),
    "near-copies": lambda n, m: drawn_from(randn(n // 20 + 2, m), n) + 1e-3 * randn(n, m),
    "few-clusters": lambda n, m: drawn_from(randn(10, m), n) + 0.01 * randn(n, m),
    "many-clusters": lambda n, m: drawn_from(randn(300, m), n) + 0.03 * randn(n, m),
    "outliers": lambda n, m: randn(n, m) * (1 + 999 * some_rows(n, 0.01 + 1 / n)),
    "binary": lambda n, m: (randn(n, m) > 0).float(),
    "low-rank": lambda n, m: randn(n, 3) @ randn(3, m) + 10 * randn(m),
    "codebook": lambda n, m: (2 * torch.rand(n, m, device=DEVICE) - 1) / n,
}


def points_of(kind, shapes, dtype=torch.float32):
    """The last shape is the gallery. The queries are its rows, or normal beside a codebook."""
    *queries, gallery = (math.prod(shape[:-1]) for shape in shapes)
    features = shapes[0][-1]
    sides = [KINDS[kind](gallery, features)]
    for count in queries:
        sides.insert(
            0, randn(count, features) if kind == "codebook" else drawn_from(sides[0], count)
        )
    return [x.view(shape).to(dtype) for x, shape in zip(sides, shapes, strict=True)]


def check_step(function, formula, inputs):
    grad = torch.randn_like(function(*inputs))
    plain = step(formula, [x.float() for x in inputs], grad)
    exact = step(formula, [x.double() for x in inputs], grad)
    for index, ours in enumerate(step(function, inputs, grad)):
        assert_as_accurate(ours, plain[index].to(ours.dtype), exact[index], what=f"output {index}")


def check_distances(metric, points):
    ours, aten = partial(test_distance.ours, metric), partial(test_distance.aten, metric)
    check_step(ours, aten, points)
    if points[0].dtype == torch.float32:
        test_distance.assert_each_within(ours(*points), aten(*(x.double() for x in points)))


@pairwise(kind=KINDS, strategy=test_distance.STRATEGIES, metric=[2, "squared", 1, 3])
def test_distances(kind, strategy, metric):
    check_distances(metric, points_of(kind, test_distance.STRATEGIES[strategy][0]))


@pytest.mark.matrix_cores
@pairwise(
    kind=KINDS,
    features=[test_distance_gram.FEATURES, *([2048, 8192] if ON_GPU else [520])],
    dtype=[torch.float32, torch.float16, torch.bfloat16],
    adds_as=ARITHMETICS,
)
def test_distances_on_matrix_cores(kind, features, dtype, adds_as):
    rows = test_distance_gram.ROWS if features < 200 else 300 if ON_GPU else 70
    points = points_of(kind, [(rows - 6, features), (rows, features)], dtype)
    with emulating(tiny=True, adds_as=adds_as):
        assert "gram_pairs" in kernels_of(lambda: hipgrad.cdist(*points))
        check_distances(2, points)


@pytest.mark.matrix_cores
@pairwise(dtype=[torch.float32, torch.float16], features=[1024, 8192], adds_as=ARITHMETICS)
def test_products_that_all_lose_to_truncation(dtype, features, adds_as):
    """Positive coordinates around a centre of 0, with pairs at every distance from each other."""
    rows = 300 if ON_GPU else 40
    x = (1 + randn(features).abs()) * (1 + torch.logspace(-3, 0, rows, device=DEVICE)[:, None])
    x = (x * randn(features).sign()).to(dtype)
    points = [x, torch.cat([0 * x[:25], x[25:].flip(0)]).repeat(2, 1)]
    with emulating(tiny=True, adds_as=adds_as):
        assert "gram_pairs" in kernels_of(lambda: hipgrad.cdist(*points))
        found = hipgrad.cdist(*points)
    exact = test_distance.aten(2, *(side.double() for side in points))
    test_distance.assert_each_within(found, exact, 1e-5 if dtype == torch.float32 else 1e-3)


@pairwise(kind=KINDS, strategy=test_knn.STRATEGIES, dtype=[torch.float32, torch.float16])
def test_neighbours(kind, strategy, dtype):
    *shapes, k, _ = test_knn.STRATEGIES[strategy]
    points = points_of(kind, shapes, dtype)
    with emulating(tiny=True):
        indices = test_knn.check(*points, k, ties_are_exact=kind == "binary")[1]
        if strategy in ("direct", "gram", "chunks"):
            formula = partial(test_knn.gathered, indices=indices, p=2, squared=False)
            check_step(lambda a, b: hipgrad.knn(a, b, k)[0], formula, points)


@pytest.mark.matrix_cores
@pairwise(features=[512, 2048, 8192], dtype=[torch.float32, torch.float16], adds_as=ARITHMETICS)
def test_neighbours_among_near_copies(features, dtype, adds_as):
    queries, points = (256, 20000) if ON_GPU else (40, 600 * 1024 // (features + 512))
    gallery = drawn_from(randn(points // 50, features), points) + 3e-3 * randn(points, features)
    sides = [gallery[:queries].to(dtype), gallery.to(dtype)]
    with emulating(tiny=True, adds_as=adds_as):
        test_knn.check(*sides, 10 if ON_GPU else 3)


@pairwise(kind=KINDS, strategy=test_kernel_sums.STRATEGIES, sharpness=[1, 30, 1000], tensor=BOTH)
def test_sums(kind, strategy, sharpness, tensor):
    *shapes, weights = test_kernel_sums.shapes_of(strategy)
    points = points_of(kind, shapes)
    points[0] = points[0] + 1e-3 * torch.randn_like(
        points[0]
    )  # A pair at 0 would outweigh the rest.
    lengthscale = math.sqrt(shapes[0][1]) / sharpness
    inputs = [*points, randn(*weights)]
    if tensor:
        inputs.append(lengthscale * (1 + torch.rand(shapes[0][1], device=DEVICE)))

    def of(function):
        return lambda x1, x2, weights, scale=lengthscale: function(
            x1, x2, weights, lengthscale=scale
        )

    check_step(of(test_kernel_sums.ours), of(test_kernel_sums.formula), inputs)


@pairwise(
    features=[3, 32, 64, 8192 if ON_GPU else 300],
    lengthscale=[1, 0.01, 0.001],
    kernel=["gaussian", "laplacian"],
    allows_tf32=BOTH,
)
def test_sharp_logsumexp(features, lengthscale, kernel, allows_tf32):
    rows = (2048 if features <= 64 else 200) if ON_GPU else 150
    inputs = [randn(rows, features), randn(rows, features), randn(rows)]
    options = {"lengthscale": lengthscale, "kernel": kernel}
    ours = partial(hipgrad.kernel_logsumexp, **options)

    def formula(x1, x2, bias):
        radii = test_distance.aten(2, x1, x2) / lengthscale
        return (bias - (radii.square() / 2 if kernel == "gaussian" else radii)).logsumexp(1)

    with emulating(tiny=True), tf32(allows_tf32):
        check_step(ours, formula, inputs)
        weights = step(ours, inputs, torch.ones_like(inputs[2]))[3]
    assert weights.sum().item() == pytest.approx(rows, rel=1e-5)
