"""One step through every kernel strategy, on its ragged case. `make sanitize` runs this file.

A sanitizer slows every launch, so nothing but hipgrad runs on the device here.
"""

from functools import partial

import pytest
import torch

import hipgrad
import test_cross_entropy
import test_distance
import test_distance_gram
import test_distance_mutual
import test_elementwise
import test_gemm
import test_kernel_sums
import test_knn
import test_knn_stages
import test_linear_cross_entropy as linear_tests
import test_matmul
import test_reorder
import test_softmax
from hipgrad._tuning import tuned
from support import DEVICE, ON_GPU, assert_accurate, emulating

pytestmark = pytest.mark.kernels
distances = partial(test_distance.ours, 2)


def product(b, m, n, k):
    return partial(hipgrad.baddbmm, algo="hip"), [(m, n), (b, m, k), (b, k, n)]


def nearest_by(route, metric, x1, x2):
    """Half of the points are zero, which takes queries to the later filters."""
    with test_knn_stages.taking(route):
        return hipgrad.knn(x1, x2 * (x2[..., :1] > 0), 3, metric=metric)[0]


def in_clusters(*points):
    """In a half type it is bfloat16, whose gradient leaves dense clusters to a second product."""
    dtype = torch.bfloat16 if points[0].dtype == torch.float16 else points[0].dtype
    return hipgrad.cdist(*((x / 100 + x[:, :1].sign()).to(dtype) for x in points))


def with_far_pairs(x):
    """The gradient of a few points fails its check."""
    far = (torch.arange(len(x)) % 38 < 2).to(DEVICE)[:, None]
    return hipgrad.pdist(x + 300 * far * x[torch.arange(len(x)) // 2 * 2].detach())


def nearest_in_clusters(x1, x2):
    with test_knn_stages.taking("gram"):
        return hipgrad.knn(*(x / 100 + x[:, :1].sign() for x in (x1, x2)), 3)[0]


def nearest(k, x1, x2):
    return hipgrad.knn(x1, x2, k)[0]


def scaled_sums(x1, x2, weights, lengthscales):
    return test_kernel_sums.ours(x1, x2, weights, lengthscale=3 + lengthscales.abs())


def loss(x):
    target = torch.arange(x.select(1, 0).numel()).view_as(x.select(1, 0)) % x.shape[1]
    return hipgrad.cross_entropy(x, target.to(DEVICE))


def linear_loss(function, x, weight, bias):
    target = (torch.arange(len(x)) * 7 % len(weight)).where(torch.arange(len(x)) % 5 > 0, -100)
    return function(x, weight / 4, bias, target=target.to(DEVICE))


CASES = {
    **{
        f"linear-{function.__name__}-{way}": (
            partial(linear_loss, function),
            [(139, 36), (331, 36), (331,)],
        )
        for way in linear_tests.WAYS
        for function in (linear_tests.ours, linear_tests.early)
    },
    # A filtered racecheck crashes in the kernel that cuBLAS has for a multiple of 8 classes.
    "linear-kept-default": (
        partial(linear_loss, linear_tests.ours),
        [(139, 264), (37, 264), (37,)],
    ),
    **{f"distance-{name}": (distances, c[0]) for name, c in test_distance.STRATEGIES.items()},
    **{
        f"mutual-{name}": (distances, shapes)
        for name, shapes in test_distance_mutual.SHAPES.items()
    },
    **{
        f"softmax-{name}": (partial(hipgrad.softmax, dim=dim), [shape])
        for name, (shape, dim, _) in test_softmax.STRATEGIES.items()
    },
    **{
        f"masked-{name}": (partial(hipgrad.masked_softmax, dim=dim), [shape, shape[1:]])
        for name, (shape, dim, _) in test_softmax.STRATEGIES.items()
        if name != "scattered"
    },
    **{
        f"causal-{side}": (partial(hipgrad.masked_softmax, is_causal=True), [(side, side)])
        for side in (40, 49, 267)
    },
    **{f"loss-{name}": (loss, [shape]) for name, shape in test_cross_entropy.SHAPES.items()},
    **{
        f"sums-{name}": (test_kernel_sums.ours, test_kernel_sums.shapes_of(name))
        for name in test_kernel_sums.STRATEGIES
    },
    **{
        f"scaled-sums-{name}": (scaled_sums, [*shapes, shapes[0][1:]])
        for name in test_kernel_sums.STRATEGIES
        for shapes in [test_kernel_sums.shapes_of(name)]
    },
    **{f"mul-{name}": (hipgrad.mul, c[:2]) for name, c in test_elementwise.STRATEGIES.items()},
    **{
        f"boxes-{name}": (hipgrad.mul, test_elementwise.STRATEGIES[name][:2])
        for name in test_elementwise.SUMS_IN_BOXES
    },
    **{f"add-{name}": (hipgrad.add, shapes) for name, shapes in test_elementwise.ODD_SUMS.items()},
    **{
        f"reorder-{name}": (partial(hipgrad.reorder, order=order), [shape])
        for name, (shape, order, _) in test_reorder.STRATEGIES.items()
    },
    **{f"gemm-{name}": product(*c[0]) for name, c in test_gemm.STRATEGIES.items()},
    "gemm-column-sums": (partial(hipgrad.baddbmm, algo="hip"), [(72,), (2, 200, 40), (2, 40, 72)]),
    "gemm-small-sums": (partial(hipgrad.baddbmm, algo="hip"), [(5,), (19, 3, 7), (19, 7, 5)]),
    **{
        f"matmul-{name}": (partial(hipgrad.matmul, algo="hip"), [(2, 1, m, k), (3, k, n)])
        for name, (m, n, k) in test_matmul.SIZES.items()
    },
    **{
        f"convert-{name}": (partial(hipgrad.reorder, order=order, dtype=torch.bfloat16), [shape])
        for name, (shape, order, _) in test_reorder.CONVERSIONS.items()
    },
    "blocked-planes": (partial(hipgrad.to_blocked, block=4), [(3, 3, 48)]),
    "blocked-rows": (partial(hipgrad.to_blocked, block=40), [(67, 37)]),
    "blocked-odd": (partial(hipgrad.to_blocked, block=32), [(3, 35, 209)]),
}
# These need enough work to fill the device.
FILLING = {
    "distance-gram": (distances, [(test_distance_gram.ROWS, test_distance_gram.FEATURES)]),
    "distance-gram-odd": (
        distances,
        [(2, test_distance_gram.ROWS, 141), (test_distance_gram.ROWS - 60, 141)],
    ),
    "distance-mirrored": (
        lambda x: distances(x, x),
        [(test_distance_gram.ROWS, test_distance_gram.FEATURES)],
    ),
    **{f"knn-{name}": (partial(nearest, c[2]), c[:2]) for name, c in test_knn.STRATEGIES.items()},
    "knn-fallback": (
        lambda a, b: nearest(3, a + 99 * a[:, :1].sign(), b + 99 * b[:, :1].sign()),
        test_knn.STRATEGIES["gram"][:2],
    ),
    **{
        f"knn-{metric}-{route}": (partial(nearest_by, route, metric), shapes)
        for metric, route, shapes in [
            ("minkowski", "gram", [(131, 40), (1103, 40)]),
            ("inner_product", "gram", [(131, 72), (1103, 72)]),
            ("cosine", "in-place", [(21, 72), (1103, 72)]),
            ("cosine", "keys", [(2, 5, 37), (2, 301, 37)]),
        ]
    },
    "knn-clusters": (nearest_in_clusters, [(131, 72), (603, 72)]),
    "distance-clusters": (in_clusters, [(197, 68), (150, 68)]),
    "distance-far-pairs": (with_far_pairs, [(197, 68)]),
    "gemm-long": product(300 if ON_GPU else 5, 40, 33, 1100),
    "gemm-medium": product(100 if ON_GPU else 2, 120, 120, 136),
    "gemm-parts": product(150 if ON_GPU else 3, 67, 131, 37),
    "gemm-parts-tall": product(1, 40000 if ON_GPU else 260, 132, 68),
    "gemm-parts-again": (
        lambda a, b: hipgrad.bmm(a * a.new_tensor(torch.finfo(a.dtype).max / 1e3), b, algo="hip"),
        [(3, 67, 37), (3, 37, 40)],
    ),
    "gemm-walk": product(30001 if ON_GPU else 151, 17, 35, 19),
    "gemm-large": product(100 if ON_GPU else 1, 120, 248, 520),
    "gemm-odd-result": (
        lambda a, b: hipgrad.bmm(a, b.mT, algo="hip"),
        [(100 if ON_GPU else 2, rows, 24) for rows in (120, 251)],
    ),
    **{
        f"gemm-fused-{n}": (partial(hipgrad.baddbmm, algo="hip"), [bias, (b, 67, k), (b, k, n)])
        for n, k, bias in [(99, 33, (99,)), (197, 64, (67, 1)), (501, 7, (501,))]
        for b in [131 if ON_GPU else 3]
    },
}

# The strategies that the cases of products force.
FORCED = {
    **{f"gemm-{name}": strategy for name, (_, strategy, _) in test_gemm.STRATEGIES.items()},
    **{f"matmul-{name}": name.split("-")[-1] for name in test_matmul.SIZES},
    **dict.fromkeys(["gemm-column-sums", "gemm-long", "gemm-medium", "gemm-large"], "tiles"),
    **dict.fromkeys(["gemm-parts", "gemm-parts-tall", "gemm-parts-again"], "parts"),
    "gemm-odd-result": "tiles",
    "gemm-small-sums": "small",
    "gemm-walk": "boxes",
}


def results_of_step(function, shapes, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    if function is distances:  # close pairs, for every way of recomputing them
        inputs[0][..., :80, :] = inputs[0][..., :1, :] + 0.01 * inputs[0][..., :80, :]
    leaves = [x.to(DEVICE).requires_grad_() for x in inputs]
    result = function(*leaves)
    grad = torch.randn_like(result.cpu()).to(DEVICE)
    return [x.detach().cpu() for x in (result, *torch.autograd.grad(result, leaves, grad))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", CASES | FILLING)
def test_finite_and_repeatable(name, dtype, pytestconfig):
    results = partial(results_of_step, *(CASES | FILLING)[name], dtype)
    tuning = test_gemm.forcing(FORCED[name]) if name in FORCED else {}
    if name in ("distance-clusters", "distance-far-pairs"):
        tuning = {"distance.strategy": "gram", **test_distance_gram.ON_MATRIX_CORES}
    if name.startswith(("distance-gram", "distance-mirrored")):
        tuning = test_distance_gram.BEFORE_MUTUAL
    if name.startswith("boxes-"):
        tuning = {"elementwise.strategy": "boxes"}
    if name.startswith("mutual-"):
        tuning = test_distance_mutual.FORCED
    if name.startswith("gemm-fused"):
        tuning = {"gemm.gradient_strategy": "tiles"}
    if name.startswith("linear-"):
        tuning = linear_tests.WAYS[name.split("-", 2)[2]]
    if name == "gemm-parts-tall":
        tuning["gemm.wgmma_parts_terms_per_cycle"] = 1  # so that B is split beforehand
    with emulating(tiny=name in FILLING), tuned(tuning):
        first = results()
        assert all(x.isfinite().all() for x in first)
        if not pytestconfig.getoption("--once"):
            assert all(map(torch.equal, first, results()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("k", [65, 265])
@pytest.mark.parametrize("strategy", ["tiles", "boxes"])
def test_padded_rows_that_end_with_their_storage(strategy, k, dtype):
    a, b = torch.randn(1, 64, k).to(dtype), torch.randn(1, k, 64).to(dtype)
    padded = test_gemm.ending_with_its_storage(a.to(DEVICE))
    with tuned(test_gemm.forcing(strategy)):
        product = hipgrad.bmm(padded, b.to(DEVICE), algo="hip")
    assert_accurate(product.cpu(), a.double() @ b.double())
