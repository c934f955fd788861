"""Euclidean distances on matrix cores, on data that breaks the Gram formula."""

import math
from functools import partial

import pytest
import torch

import hipgrad
import test_distance
from hipgrad._measure import step
from support import (
    DEVICE,
    HALVES,
    LAYOUTS,
    ON_GPU,
    assert_accurate,
    assert_same_bits,
    emulating,
    kernels_of,
    randn,
)

pytestmark = pytest.mark.matrix_cores

# Just enough work for the plan to choose matrix cores, on a large card or the emulator's tiny one.
ROWS, FEATURES = (1803, 136) if ON_GPU else (197, 68)


@pytest.fixture(autouse=True)
def _tiny_device(_emulated_device):
    with emulating(tiny=True):
        yield
    torch.cuda.empty_cache()  # ATen's references take gigabytes, which other workers may need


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


def test_matrix_cores_are_reached_only_where_they_pay():
    def launched(x):
        return kernels_of(lambda: step(ours, [x], ours(x.double())))

    x = randn(ROWS, FEATURES)
    assert all(name in launched(x) for name in ("gram_split", "gram_pairs", "gram_points"))
    assert "gram" not in launched(x.double()) + launched(x[:, :8])


@pytest.mark.parametrize("name", DATA)
def test_hard_data(name):
    x = DATA[name]()
    check(x)
    check(x, x[3:].flip(0))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["normal", "loose-clusters", "repeated", "unit-norm"])
def test_half_types(name, dtype):
    check(DATA[name]().to(dtype))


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
    """Only their gradient is on matrix cores."""
    x = randn(193, 12001 if ON_GPU else 2051, dtype=dtype)
    x[70] = 1.01 * x[3]
    launched = kernels_of(lambda: step(ours, [x], ours(x)))
    assert "gram_points" in launched
    assert "gram_pairs" not in launched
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
