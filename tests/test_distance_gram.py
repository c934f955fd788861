"""Euclidean distances on matrix cores, on data that breaks the Gram formula."""

import math
import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import hipgrad
import test_distance
from hipgrad._measure import step
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    HAS_TF32,
    LAYOUTS,
    ON_GPU,
    assert_accurate,
    assert_same_bits,
    emulating,
    kernels_of,
    pairwise,
    randn,
    routing,
    tf32,
)

pytestmark = pytest.mark.matrix_cores

# Just enough work for the plan to choose matrix cores, on a large card or the emulator's tiny one.
ROWS, FEATURES = (1803, 136) if ON_GPU else (197, 68)
# At these sizes, the gradient from differences may be as fast.
BEFORE_MUTUAL = {"distance.gram_handicap": 0.25}


@pytest.fixture(autouse=True)
def _tiny_device(_emulated_device):
    with emulating(tiny=True), tuned(BEFORE_MUTUAL):
        yield


def clusters(count, spread, shuffled):
    members = torch.arange(ROWS, device=DEVICE)
    members = members % count if shuffled else members * count // ROWS
    return 100 * randn(count, FEATURES)[members] + spread * randn(ROWS, FEATURES)


def one_ulp_apart():
    x = randn(ROWS, FEATURES)
    x[1::2] = x[:-1:2].nextafter(x.new_tensor(math.inf))
    return x


def outlier():
    x = randn(ROWS, FEATURES)
    x[0] *= 1e12
    return x


DATA = {
    "normal": lambda: randn(ROWS, FEATURES),
    "offset": lambda: 1000 + 0.01 * randn(ROWS, FEATURES),
    "clusters": lambda: clusters(3, 1e-3, shuffled=False),
    "shuffled-clusters": lambda: clusters(5, 1e-3, shuffled=True),
    "loose-clusters": lambda: clusters(2, 50, shuffled=True),
    "mixture": lambda: clusters(10, 20, shuffled=True) / 20,
    "tight-mixture": lambda: clusters(10, 3, shuffled=True) / 3,
    "padded": lambda: DATA["mixture"]() * (torch.rand(ROWS, 1, device=DEVICE) < 0.6),
    "nested": lambda: clusters(2, 0, shuffled=True) + clusters(7, 0.03, shuffled=True) / 100,
    "near-copies": lambda: clusters(ROWS // 10, 0.1, shuffled=True),
    "shifted": lambda: 30 + randn(ROWS, FEATURES),
    "decaying": lambda: DATA["mixture"]() * torch.logspace(0, -3, FEATURES, device=DEVICE),
    "outlying-feature": lambda: randn(ROWS, FEATURES) + 300 * torch.eye(FEATURES, device=DEVICE)[5],
    "one-ulp": one_ulp_apart,
    "repeated": lambda: randn(ROWS - 40, FEATURES).repeat(2, 1)[:ROWS],
    "unit-norm": lambda: torch.nn.functional.normalize(randn(ROWS, FEATURES).abs()),
    "twelve-decades": lambda: (
        randn(ROWS, FEATURES) * torch.logspace(-6, 6, FEATURES, device=DEVICE)
    ),
    "outlier": outlier,
    "one-magnitude": lambda: 0.1 * randn(ROWS, FEATURES).sign(),
    "tiny": lambda: 1e-15 * randn(ROWS, FEATURES),
    "huge": lambda: 2e17 * randn(ROWS, FEATURES),
}


REMEDIES = {
    f"distance.{field}": 0
    for field in ("remedy_launches", "gradient_remedy_launches", "anchor_point_terms")
}
ON_MATRIX_CORES = {**REMEDIES, "distance.gradient_strategy": "gram"}

ours, aten = partial(test_distance.ours, 2), partial(test_distance.aten, 2)


def check(*points, grad_layout=lambda grad: grad):
    grad = grad_layout(torch.randn_like(ours(*points)))
    actual, expected = step(ours, points, grad), step(aten, [x.double() for x in points], grad)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_accurate(*pair, what=f"output {index}")
    if points[0].dtype == torch.float32:
        torch.testing.assert_close(actual[0].double(), expected[0], rtol=1e-5, atol=0)
    for pair in zip(actual, step(ours, points, grad), strict=True):
        assert_same_bits(*pair)


def kernels_of_step(*points, metric=2):
    function = partial(test_distance.ours, metric)
    return kernels_of(lambda: step(function, points, torch.empty_like(function(*points))))


def assert_on_matrix_cores(*points, metric=2):
    launched = kernels_of_step(*points, metric=metric)
    assert "gram_pairs" in launched
    assert "gram_points" in launched


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrix_cores_are_reached_only_where_they_pay(dtype):
    x = randn(ROWS, FEATURES, dtype=dtype)
    assert_on_matrix_cores(x)
    assert_on_matrix_cores(x, metric="squared")
    assert "gram" not in kernels_of_step(x[:, :8]) + kernels_of_step(x, x[:8])


@pytest.mark.parametrize("name", DATA)
def test_hard_data(name):
    x = DATA[name]()
    check(x)
    check(x, x[3:].flip(0))


@pairwise(
    name=["clusters", "shuffled-clusters", "tight-mixture", "padded", "nested", "outlier"],
    dtype=DTYPES,
    sides=["pdist", "twice", "two", "batch"],
    squared=BOTH,
)
def test_distances_of_points_with_anchors(name, dtype, sides, squared):
    x = (DATA[name]() / (1e9 if name == "outlier" else 1)).to(dtype)
    if name == "outlier":
        x[1], x[2, 3], x[50:] = math.inf, math.nan, x[3]
    other = x[3:].flip(0)
    points = {
        "pdist": [x],
        "twice": [x, x],
        "two": [x, other],
        "batch": [torch.stack([x, x.flip(0)]), torch.stack([other, other.flip(0)])],
    }[sides]
    function = partial(test_distance.ours, "squared" if squared else 2)
    with tuned(REMEDIES):
        assert "assign_anchors" in kernels_of(lambda: function(*points))
        found = function(*points)
        assert_same_bits(found, function(*points))
    exact = aten(*(side.double() for side in points)) ** (2 if squared else 1)
    assert_accurate(found, exact)
    if dtype == torch.float32:
        torch.testing.assert_close(
            found.double(), exact, rtol=2e-5 if squared else 1e-5, atol=0, equal_nan=True
        )
    if sides == "twice":
        assert_same_bits(found.nan_to_num(), found.T.nan_to_num())


def around_clusters(name):
    """Three tight clusters, and what may disturb their anchors."""
    x = clusters(3, 1, shuffled=True) / 100
    some = slice(1, None, 5)
    if name == "bridges":  # Close pairs lie on both sides of the edge of an anchor's reach.
        steps = torch.linspace(0, 1, len(x[some]), device=DEVICE)[:, None]
        x[some] = x[0].lerp(x[2], 0.15 + 0.25 * steps)
    elif name == "inexact":  # In bfloat16 these points' residuals would be rounded.
        x[some, x[1].abs().argmax()] = 1e-2
    elif name == "nested":
        x[some] = x[:3].repeat(ROWS, 1)[some][: len(x[some])] + 1e-4 * randn(*x[some].shape)
    elif name == "scattered":
        x[some] = randn(*x[some].shape)
        x[6::10] = x[1:-5:10] + 1e-2 * randn(*x[6::10].shape)
    elif name == "padded":
        x[some] = 0
    elif name == "many":
        x = clusters(40, 1, shuffled=True) / 100
    return x


@pairwise(
    name=["plain", "bridges", "inexact", "nested", "scattered", "padded", "many"],
    sides=["pdist", "two", "batch"],
    dtype=DTYPES[:3],
    layout=["contiguous", "odd-padded", "reversed"],
    one_sign=BOTH,
)
def test_strategy_for_a_gradient_with_anchors(name, sides, dtype, layout, one_sign):
    x = around_clusters(name).to(dtype)
    plain = randn(*x.shape, dtype=dtype)
    points = {
        "pdist": [x],
        "two": [x[:77], x.flip(0)],
        "batch": [torch.stack([plain[:45], x[-45:]]), torch.stack([plain[3:], x[3:]])],
    }[sides]
    points = [LAYOUTS[layout](side) for side in points]
    with emulating(tiny=True, adds_as="hopper"), tuned(ON_MATRIX_CORES):
        assert "anchor_weights" in kernels_of_step(*points)
        check(*points, grad_layout=torch.ones_like if one_sign else torch.clone)


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38, 1e17])
@pytest.mark.parametrize("row", [0, 77])
def test_a_point_out_of_range_beside_anchors(row, value):
    x = around_clusters("plain")
    x[row, 5] = value
    other = x[3:].flip(0)
    with tuned(REMEDIES):
        found = ours(x, other)
    exact = aten(x.double(), other.double()).float().double()
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("scale", [1e-17, 1e-11, 1e13, 1e16])
def test_anchors_at_the_ends_of_the_range(scale):
    with tuned(ON_MATRIX_CORES):
        check(scale * clusters(3, 1, shuffled=True) / 100)


@pairwise(
    sides=["pdist", "two", "batch"],
    dtype=DTYPES[:3],
    layout=["contiguous", "odd-padded", "reversed"],
    features=[68, 264],
    every=[3, 29],
)
def test_strategy_for_single_points_that_fail(sides, dtype, layout, features, every):
    """Far points come in pairs, whose two terms cancel though they are not close."""
    x = randn(ROWS // (1 if ON_GPU else 2), features)
    far = torch.arange(0, len(x) - 1, 2 * every, device=DEVICE)
    x[far] *= 3000
    x[far + 1] = x[far] + 20 * x[far + 1]
    x = x.to(dtype)
    points = {"pdist": [x], "two": [x[:77], x.flip(0)], "batch": [torch.stack([x, -x])] * 2}[sides]
    points = [LAYOUTS[layout](side) for side in points]
    with emulating(tiny=True, adds_as="hopper"), tuned(ON_MATRIX_CORES):
        assert "failed_points" in kernels_of_step(*points)
        check(*points)


@pairwise(
    name=["tight-mixture", "near-copies", "shifted", "huge"],
    features=[68, 264],
    alone=BOTH,
    dtype=DTYPES[:2],
)
def test_a_half_gradient_takes_a_second_product(name, features, alone, dtype):
    x = DATA[name]()[: ROWS // (1 if ON_GPU else 2)].repeat(1, 4)[:, :features]
    x = (x / (1e14 if name == "huge" and dtype == torch.float16 else 1)).to(dtype)
    points = [x] if alone else [x, x[3:].flip(0)]
    with emulating(tiny=True, adds_as="hopper"), tuned(ON_MATRIX_CORES):
        assert "gram_points_again" in kernels_of_step(*points)
        check(*points)


@pairwise(
    name=["near-copies", "tight-mixture", "clusters", "one-ulp"],
    sides=["pdist", "two", "batch"],
    dtype=DTYPES[:3],
    layout=["contiguous", "odd-padded", "reversed"],
)
def test_strategy_for_close_pairs(name, sides, dtype, layout):
    x = DATA[name]()[:, :40].to(dtype)
    points = {
        "pdist": [x],
        "two": [x[:77], x.flip(0)],
        "batch": [torch.stack([x[:45], x[-45:]]), torch.stack([x[3:], x[3:].flip(0)])],
    }[sides]
    points = [LAYOUTS[layout](side) for side in points]
    with emulating(tiny=True, adds_as="hopper"), tuned(ON_MATRIX_CORES):
        assert "close_pairs" in kernels_of_step(*points)
        check(*points)


@pytest.mark.parametrize(
    ("dtype", "share", "one_sign"),
    [(torch.float16, 0.3, False), (torch.bfloat16, 0.3, False), (torch.float32, 0.4, True)],
)
def test_many_close_points_with_several_slabs_of_features(dtype, share, one_sign):
    """A share of the gallery is close to some queries, which fills their lists several times."""
    count, features = (5000, 300) if ON_GPU else (560, 136)
    gallery, centre = 10 * randn(count, features), 10 * randn(features)
    is_close = torch.rand(count, 1, device=DEVICE) < share
    gallery = gallery.where(~is_close, centre + 0.1 * randn(count, features)).to(dtype)
    queries = torch.cat([centre + 0.1 * randn(5, features), 10 * randn(30, features)]).to(dtype)
    with emulating(tiny=True, adds_as="hopper"), tuned(ON_MATRIX_CORES):
        check(queries, gallery, grad_layout=torch.ones_like if one_sign else torch.clone)


@pytest.mark.parametrize("launches", [0, 1000])
def test_a_close_pair_whose_weight_overflows(launches):
    x = randn(100, 40)
    x[7], x[9] = 0, 1e-18 * x[9]
    with tuned({**ON_MATRIX_CORES, "distance.remedy_launches": launches}):
        check(x, grad_layout=lambda grad: 1e15 * grad)


def test_clusters_in_one_split_of_the_features():
    x = randn(*((193, 12001) if ON_GPU else (64, 1051)))
    x[10:60, :700] = x[:2, :700].repeat(25, 1) + 1e-3 * x[10:60, :700]
    with tuned(REMEDIES):
        assert {"assign_anchors", "join_norms"} <= set(
            re.findall(r"(\w+)_kernel", kernels_of_step(x))
        )
        check(x)


@pytest.mark.parametrize("apart", [8, 12, 16, 22, 30, 45])
def test_gradients_on_both_sides_of_the_error_estimate(apart):
    """The further apart clusters are, the more of a gradient cancels, until it is done again."""
    x = randn(2048, 128) if ON_GPU else randn(200, FEATURES)
    with emulating(tiny=True, adds_as="hopper"):
        check(x + apart * x[:8].repeat(len(x) // 8, 1))


@pytest.mark.parametrize("times", [1, 8])
def test_rounding_errors_that_all_have_one_sign(times):
    x = randn(ROWS, 1).repeat(1, times * FEATURES)
    torch.testing.assert_close(ours(x).double(), aten(x.double()), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "name",
    [
        "normal",
        "loose-clusters",
        "mixture",
        "repeated",
        "unit-norm",
        "shifted",
        "outlying-feature",
        "decaying",
    ],
)
def test_half_types(name, dtype):
    check(DATA[name]().to(dtype))


@pytest.mark.parametrize("name", ["normal", "offset", "shuffled-clusters", "mixture", "repeated"])
def test_float64(name):
    x = DATA[name]().double()
    check(x * (1 + 1e-9 * torch.randn_like(x) * (name != "repeated")))
    check(x, x[3:].flip(0))


@pytest.mark.parametrize("name", ["normal", "offset", "mixture", "shuffled-clusters"])
def test_tf32_keeps_its_looser_bound(name):
    x = DATA[name]()
    points = [x, x[3:].flip(0)]
    plain, grad = kernels_of_step(*points), torch.randn_like(ours(*points))
    with tf32():
        launched, actual = kernels_of_step(*points), step(ours, points, grad)
    assert (launched != plain) == HAS_TF32
    for pair in zip(actual, step(aten, [x.double() for x in points], grad), strict=True):
        assert_accurate(*pair, slack=1e-3 / 2e-5 if HAS_TF32 else 1)


@pytest.mark.parametrize("module", [hipgrad, torch], ids=["direct", "routed"])
@pytest.mark.parametrize("name", ["pdist", "cdist"])
def test_tf32_does_not_reach_what_torch_keeps_exact(name, module):
    def function(x):
        if name == "pdist":
            return module.pdist(x)
        return module.cdist(x, x.flip(0), compute_mode="donot_use_mm_for_euclid_dist")

    x = DATA["normal"]()
    grad = torch.randn_like(function(x))
    with routing(name) if module is torch else nullcontext():
        expected = step(function, [x], grad)
        with tf32():
            assert "gram" in kernels_of(lambda: function(x))
            for pair in zip(step(function, [x], grad), expected, strict=True):
                assert_same_bits(*pair)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("batches", [[(3,), ()], [(), (2,)], [(2, 1), (2,)]], ids=str)
def test_batches_that_broadcast(batches, dtype):
    a, b = (randn(*batch, ROWS // 2 + len(batch), FEATURES, dtype=dtype) for batch in batches)
    a[..., 5:45, :] = b.flatten(0, -2)[0] + 1e-3 * a[..., 5:45, :]
    assert_on_matrix_cores(a, b)
    check(a, b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_few_queries_against_a_gallery(dtype):
    queries, gallery = (
        randn(37, FEATURES + 5, dtype=dtype),
        randn(12 * ROWS * (8 if ON_GPU else 1) // 3, FEATURES + 5, dtype=dtype),
    )
    assert_on_matrix_cores(queries, gallery)
    check(queries, gallery)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batches_with_every_kind_of_cell(dtype):
    check(torch.stack([DATA[name]() for name in ("clusters", "repeated")]).to(dtype))


@pytest.mark.parametrize(("times", "features"), [(1, 141), (4, 35)])
def test_several_tiles_of_features_or_part_of_one(times, features):
    a, b = randn(ROWS - 4, features), randn(times * ROWS, features)
    assert "gram_points" in kernels_of(lambda: step(ours, [a, b], ours(a, b)))
    check(a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_few_points_with_many_features(dtype):
    x = randn(*((193, 12001) if ON_GPU else (64, 1051)), dtype=dtype)
    x[30] = 1.01 * x[3]
    x[40:60, :700] = x[0, :700]  # close in one split of the features only
    assert_on_matrix_cores(x)
    assert "join_norms" in kernels_of_step(x)
    check(x)


def test_large_tiles_of_pairs():
    x = DATA["repeated"]()
    check(x, torch.cat([x, x + 1]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_tiles_with_every_kind_of_cell(dtype):
    x = torch.cat([DATA["repeated"](), DATA["clusters"]()]).to(dtype)
    assert_accurate(ours(x), aten(x.double()))
    square = ours(x, x)
    assert_same_bits(square, square.T)
    assert_accurate(square, aten(x.double(), x.double()))


@pytest.mark.parametrize("layout", ["offset", "odd-padded", "reversed"])
def test_layout(layout):
    check(LAYOUTS[layout](DATA["repeated"]()), grad_layout=LAYOUTS[layout])


def test_squared():
    x = DATA["clusters"]()
    actual = hipgrad.pdist(x, squared=True).double()
    torch.testing.assert_close(actual, aten(x.double()).square(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("spread", [1, 0.01])
@pytest.mark.parametrize("metric", [2, "squared"])
def test_gradient_of_the_nearest_pairs_alone(metric, spread, dtype):
    """In a k-means loss, only the pairs that cancel most have a weight."""
    centres = randn(ROWS, FEATURES)
    x = (centres.flip(0) + spread * randn(ROWS, FEATURES)).to(dtype)
    nearest = torch.eye(ROWS, dtype=dtype, device=DEVICE).flip(0)
    test_distance.check(metric, x, centres.to(dtype), grad_layout=lambda _: nearest)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradient_of_a_mean(dtype):
    def constant(grad):
        return grad.new_tensor(0.1).expand(grad.shape)

    check(DATA["shifted"]().to(dtype), DATA["mixture"]().to(dtype), grad_layout=constant)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["normal", "repeated", "clusters"])
def test_one_tensor_twice_is_symmetric_to_the_bit(name, dtype):
    x = torch.cat([DATA[name](), randn(ROWS // 3, FEATURES)]).to(dtype)
    assert "gram_pairs" in kernels_of(lambda: hipgrad.cdist(x, x))
    result = hipgrad.cdist(x, x)
    assert_same_bits(result, result.T)
    check(x, x)


def test_symmetry_under_autocast_and_in_a_batch():
    x = randn(2, ROWS, FEATURES, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = hipgrad.cdist(x, x)
    assert_same_bits(result, result.mT)
    assert_accurate(result, aten(x.double(), x.double()))


@pytest.mark.parametrize(("scale", "grad"), [(1e15, 1e-30), (10, 1e-35), (1e-10, 1e30)])
def test_weights_out_of_range(scale, grad):
    check(scale * randn(ROWS, FEATURES), grad_layout=lambda values: grad * values)


def test_a_point_against_itself_is_exactly_zero():
    x = DATA["offset"]()
    assert not hipgrad.cdist(x, x).diagonal().any()


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("row", [0, 77])
def test_non_finite_value_stays_in_its_row(row, value):
    a, b = randn(ROWS, FEATURES), randn(ROWS, FEATURES)
    a[row, 5] = value
    assert_accurate(hipgrad.pdist(a), aten(a.double()))
    grad = randn(ROWS, ROWS)
    for function in (lambda f, a: f(a, b), lambda f, a: f(b, a)):
        actual = step(partial(function, ours), [a], grad)
        expected = step(partial(function, lambda *x: aten(*(t.double() for t in x))), [a], grad)
        others = torch.arange(ROWS, device=DEVICE) != row
        assert_accurate(actual[0], expected[0])
        assert_accurate(actual[1][others], expected[1][others].double())


def test_gradients_that_span_many_decades():
    scale = torch.logspace(-20, 20, ROWS, device=DEVICE)[:, None]
    check(randn(ROWS, FEATURES), randn(ROWS, FEATURES), grad_layout=lambda grad: grad * scale)
