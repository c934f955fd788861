"""No legal tuning, and no forced strategy, may change a result or break a launch."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import hipgrad
import test_linear_cross_entropy as linear_tests
import test_plans
from hipgrad._tuning import FIELDS, tuned, values_for
from support import (
    DEVICE,
    DTYPES,
    HALVES,
    HAS_MATRIX_CORES,
    LAYOUTS,
    assert_accurate,
    assert_as_accurate,
    assert_step_accurate,
    aten_cdist,
    emulating,
    limits,
    randn,
)
from test_plans import size


def small_shape(rng):
    rank = rng.randint(2, 3)
    return [size(rng, [160, 40][rank - 2]) for _ in range(rank)]


# Each of these draws our function, the same in plain PyTorch, and the inputs' shapes.
def softmax(rng):
    shape = small_shape(rng)
    if rng.random() < 0.1:
        return partial(hipgrad.softmax, dim=-1), partial(torch.softmax, dim=-1), [[*shape, 2]]
    if rng.random() < 0.5:
        target = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)
        options = {"target": target, "label_smoothing": rng.choice([0, 0.1]), "reduction": "none"}
        return *(partial(f.cross_entropy, **options) for f in (hipgrad, F)), [shape]
    dim = rng.randrange(len(shape))
    if rng.random() < 0.5:
        return partial(hipgrad.softmax, dim=dim), partial(torch.softmax, dim=dim), [shape]
    mask = [side if index == dim else rng.choice([side, 1]) for index, side in enumerate(shape)]
    return (
        partial(hipgrad.masked_softmax, dim=dim),
        lambda x, m: (x + m).softmax(dim),
        [shape, mask],
    )


def elementwise(rng):
    full = small_shape(rng)
    shapes = [[side if rng.random() < 0.7 else 1 for side in full] for _ in range(2)]
    return hipgrad.mul, torch.mul, shapes


def reorder(rng):
    shape = small_shape(rng)
    order, dtype = rng.sample(range(len(shape)), len(shape)), rng.choice([None, torch.float64])
    return partial(hipgrad.reorder, order=order, dtype=dtype), lambda x: x.permute(order), [shape]


def distance(rng):
    features, p = size(rng, 80), rng.choice([1, 2, 2, 2, 2.5])
    shapes = [(rng.choice([1, 2]), size(rng, 150), features) for _ in range(2)]
    return partial(hipgrad.cdist, p=p), partial(aten_cdist, p=p), shapes


def neighbours(rng):
    features, k = size(rng, 80), size(rng, 8)
    return (
        lambda a, b: hipgrad.knn(a, b, k)[0],
        lambda a, b: aten_cdist(a, b, 2).sort(stable=True).values[:, :k],
        [(size(rng, 150), features), (k + size(rng, 700), features)],
    )


def kernel_sums(rng):
    features, points = size(rng, 40), size(rng, 150)
    return (
        partial(hipgrad.kernel_matmul, kernel="cauchy"),
        lambda a, b, values: (1 / (1 + aten_cdist(a, b, 2).square())) @ values,
        [(size(rng, 150), features), (points, features), (points, size(rng, 20))],
    )


def gemm(rng):
    b, most = rng.choice([(1, 150), (2, 80), (17, 12)])
    m, n, k = (size(rng, most) for _ in range(3))
    shapes = [(rng.choice([1, m]), n), (b, m, k), (b, k, n)]
    return partial(hipgrad.baddbmm, algo="hip"), torch.baddbmm, shapes


def linear_loss(rng):
    tokens, width, classes = size(rng, 150), size(rng, 80), 1 + size(rng, 600)
    target = torch.randint(classes, (tokens,), device=DEVICE)
    # With a small scale, no logit is sharp.
    options = {"target": target, "reduction": rng.choice(["sum", "none"]), "scale": 0.2}
    functions = (partial(f, **options) for f in (linear_tests.ours, linear_tests.formula))
    return *functions, [(tokens, width), (classes, width)]


FAMILIES = {
    family.__name__: family
    for family in (
        softmax,
        elementwise,
        reorder,
        distance,
        neighbours,
        kernel_sums,
        gemm,
        linear_loss,
    )
}
FORCED = [(name, strategy) for name, field in FIELDS.items() for strategy in field.strategies]
# What the kernels' names contain, where that is not just the strategy's name.
KERNELS = {
    ("softmax.strategy", "rows"): "softmax_rows",
    ("elementwise.strategy", "sum"): "_sum_",
    ("distance.strategy", "gram"): "gram_pairs",
    ("distance.gradient_strategy", "gram"): "gram_points",
    **{("distance.strategy", s): f"pair_{s}" for s in ("tiles", "strips", "skinny")},
    **{("distance.gradient_strategy", s): f"point_{s}" for s in ("tiles", "strips", "skinny")},
    ("kernel_sums.strategy", "chunks"): "weights",
    ("kernel_sums.strategy", "tiles"): "sum_tiles",
    ("linear_loss.strategy", "tiles"): "linear_loss_tiles",
    ("linear_loss.strategy", "rows"): "row_terms",
    ("gemm.gradient_strategy", "separate"): "gemm_",
    ("gemm.gradient_strategy", "tiles"): "tile_gradients",
    ("gemm.gradient_strategy", "boxes"): ", 2>",
    ("gemm.gradient_strategy", "small"): "small_gradients",
    ("gemm.box_jobs", "waves"): "Half, true, ",
    ("gemm.box_jobs", "threads"): "Half, false, ",
}
EXACT_SUMS = ("parts", "kernel_sums.strategy=tiles")
ON_MATRIX_CORES = (*EXACT_SUMS, "gram", "gram_filter", "waves", "linear_loss.strategy=tiles")


def check_problem(rng, family):
    """Compares a random problem with float64, and returns the names of its kernels."""
    ours, plain, shapes = FAMILIES[family](rng)
    dtype = rng.choice(DTYPES)
    layouts = [LAYOUTS[rng.choice(["contiguous"] * 8 + [*LAYOUTS][:-1])] for _ in shapes]
    inputs = [lay(randn(*shape, dtype=dtype)) for lay, shape in zip(layouts, shapes, strict=True)]
    result = ours(*inputs)
    grad = randn(*result.shape, dtype=result.dtype)

    def step(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        found = function(*leaves)
        return found, *torch.autograd.grad(found, leaves, grad.to(found.dtype))

    actual, expected = step(ours, dtype), step(plain, torch.float64)
    what = f"{ours} on {[(x.shape, x.stride(), x.dtype) for x in inputs]}"
    if family == "softmax" and dtype != torch.float64:
        # The gradient comes from the rounded result, in torch too.
        for triple in zip(actual, step(plain, dtype), expected, strict=True):
            assert_as_accurate(*triple, what=what)
    elif family == "linear_loss":
        for found, exact in zip(actual, expected, strict=True):
            linear_tests.assert_within_bound(found, exact, what)
    else:
        for found, exact in zip(actual, expected, strict=True):
            assert_accurate(found, exact, what=what)
    explained = hipgrad.explain(ours, *(x.detach().requires_grad_() for x in inputs))
    return " ".join(launch.kernel for launch in explained.launches + explained.backward.launches)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "strategy"), FORCED)
def test_a_forced_strategy_is_reached_and_is_right(name, strategy, pytestconfig):
    rng = random.Random(name + strategy)
    count = 300 if pytestconfig.getoption("--long") else 40
    count //= 3 if strategy == "tiles" and "sums" in name else 1  # Each column is a pass.
    # The kind of job matters only in boxes, which tiny problems would not get.
    with tuned({name: strategy} | ({"gemm.strategy": "boxes"} if "box_jobs" in name else {})):
        kernels = [check_problem(rng, name.split(".")[0]) for _ in range(count)]
    is_reached = any(KERNELS.get((name, strategy), strategy) in each for each in kernels)
    if f"{name}={strategy}".endswith(EXACT_SUMS) and not limits().sums_integers_exactly:
        assert not is_reached
    elif HAS_MATRIX_CORES or not f"{name}={strategy}".endswith(ON_MATRIX_CORES):
        assert is_reached


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", HALVES)
def test_forced_tiles_give_the_bias_gradient_of_one_column(dtype):
    inputs = [randn(*shape, dtype=dtype) for shape in [(1,), (2, 16, 192), (2, 192, 1)]]
    with tuned({"gemm.strategy": "tiles", "gemm.gradient_strategy": "separate"}):
        assert_step_accurate(partial(hipgrad.baddbmm, algo="hip"), torch.baddbmm, inputs)


@pytest.mark.kernels
def test_a_forced_strategy_for_a_loss_whose_rows_would_fit_a_cluster():
    target = torch.randint(824, (3, 26), device=DEVICE)
    ours, plain = (partial(f.cross_entropy, target=target) for f in (hipgrad, F))
    with tuned({"softmax.strategy": "boxes", "softmax.box_shapes[0].cluster": 4}):
        assert_step_accurate(ours, plain, [randn(3, 824, 26)])


@pytest.mark.matrix_cores
@pytest.mark.parametrize("k", [64, 128, 192])
def test_a_forced_strategy_with_fewer_steps_than_stages(k):
    a, b = randn(1, 128, k, dtype=torch.float16), randn(1, 256, k, dtype=torch.float16)
    large = {"gemm.strategy": "tiles", "gemm.large_least_k": 64, "gemm.least_busy_percent": 0}
    with tuned(large | {"distance.strategy": "gram"}):
        assert_accurate(hipgrad.bmm(a, b.mT, algo="hip"), a.double() @ b.double().mT)
        assert_accurate(hipgrad.cdist(a, b), aten_cdist(a.double(), b.double(), 2))


def random_tuning(rng):
    """A value for each field that forces no strategy. Half of them are at an end of their range."""

    def value(field):
        between = math.exp(rng.uniform(math.log(field.least or 0.5), math.log(field.most)))
        drawn = rng.choice([field.least, field.most, between, between])
        if field.kind == "power of two":
            return 2 ** round(math.log2(drawn))
        return round(drawn) if field.kind == "integer" else drawn

    return {name: value(field) for name, field in FIELDS.items() if not field.strategies}


@pytest.mark.kernels
@pytest.mark.parametrize("family", FAMILIES)
def test_any_legal_tuning_gives_right_results(family, pytestconfig):
    rng = random.Random(family)
    for index in range(300 if pytestconfig.getoption("--long") else 30):
        with tuned(random_tuning(rng)), emulating(tiny=index % 2 == 1):
            check_problem(rng, family)


@pytest.mark.plans
@pytest.mark.parametrize("family", test_plans.FAMILIES)
def test_any_legal_tuning_gives_legal_launches(family, pytestconfig):
    rng = random.Random(family.__name__)
    for _ in range(1000 if pytestconfig.getoption("--long") else 60):
        forced = dict(rng.sample(FORCED, 4))
        with tuned(random_tuning(rng) | forced):
            test_plans.check_random_step(rng, family)


@pytest.mark.kernels
def test_the_cards_own_tuning_is_legal_and_comes_back():
    own = values_for(DEVICE)
    with tuned(own), tuned({"softmax.box_bytes": 5000}):
        assert values_for(DEVICE) == own | {"softmax.box_bytes": 5000}
    assert values_for(DEVICE) == own


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"softmax.boxes": 1}, "no tuning is named softmax.boxes"),
        ({"reorder.threads": 96}, "reorder.threads must be a power of two from 64 to 256"),
        ({"gemm.tiles_per_unit": 4.5}, "must be an integer"),
        ({"distance.exposed_blocks": math.nan}, "must be a number"),
        ({"gemm.strategy": "rows"}, "takes one of"),
        ({"gemm.tiles_per_unit": "4"}, "takes a number"),
        ({"gemm.tiles_per_unit": None}, "takes a number"),
    ],
)
def test_an_illegal_tuning_is_refused(values, message):
    with pytest.raises(ValueError, match=message), tuned(values):
        pass
