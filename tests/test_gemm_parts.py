"""float32 products from bfloat16 parts, each element against the size of its own terms."""

import itertools
import math

import pytest
import torch

import hipgrad
from hipgrad._tuning import tuned
from support import (
    ARITHMETICS,
    BOTH,
    DEVICE,
    LAYOUTS,
    ON_GPU,
    assert_accurate,
    assert_same_bits,
    emulating,
    kernels_of,
    limits,
    pairwise,
    randn,
)
from test_gemm import baddbmm, bmm, check, forcing, operands, transposed

pytestmark = [pytest.mark.kernels, pytest.mark.matrix_cores]
ROUNDING = 2.0**-24
FLOAT = torch.finfo(torch.float32)
every_arithmetic = pytest.mark.parametrize("adds_as", ARITHMETICS[1:] or [None])


@pytest.fixture(autouse=True)
def forced():
    with tuned(forcing("parts")):
        yield


def assert_each_element_accurate(a, b, roundings=8):
    """A sum of k FMAs is only within k roundings of the sum of its terms' sizes."""
    found = bmm(a, b).double()
    terms = a.double()[..., None] * b.double()[:, None]
    expected = terms.sum(2)
    is_finite = expected.float().isfinite()
    torch.testing.assert_close(
        found[~is_finite], expected.float().double()[~is_finite], equal_nan=True
    )
    least_subnormal = FLOAT.tiny * FLOAT.eps
    bound = roundings * ROUNDING * terms.abs().sum(2) + a.shape[2] * least_subnormal
    assert ((found - expected).abs() <= bound)[is_finite].all()


def test_strategy_is_reached_unless_the_matrix_cores_are_inexact():
    _, a, b = operands(1, 70, 70, 40)
    assert ("parts_kernel" in kernels_of(lambda: bmm(a, b))) == limits().sums_integers_exactly
    assert "parts_kernel" not in kernels_of(lambda: bmm(a.double(), b.double()))


@pairwise(sizes=[(1, 132, 72, 68), (2, 61, 131, 37)], tiny=BOTH)
def test_strategy(sizes, tiny):
    bias, a, b = operands(*sizes)
    with emulating(tiny=tiny):
        check(bias, a, b)
        check(bias[0], transposed(a), transposed(b))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout):
    check(*map(LAYOUTS[layout], operands(2, 20, 24, 36)), grad_layout=LAYOUTS[layout])


@pytest.mark.parametrize("n", [35, 36])
def test_every_bias_shape(n):
    _, a, b = operands(2, 19, n, 8)
    for shape in [(), *itertools.product((1, 2), (1, 19), (1, n))]:
        bias = randn(*shape)
        torch.testing.assert_close(
            baddbmm(bias, a, b, beta=2, alpha=-3), torch.baddbmm(bias, a, b, beta=2, alpha=-3)
        )


def test_heads_are_read_in_place():
    q, k = (randn(2, 21, 3, 16).transpose(1, 2) for _ in range(2))
    torch.testing.assert_close(hipgrad.matmul(q, k.mT, algo="hip"), q @ k.mT)


@pytest.mark.parametrize("block_steps", [1, 4, 4096])
def test_a_block_takes_any_number_of_tiles(block_steps):
    """Some tiles are computed again, among them the last that a block can have."""
    _, a, b = operands(9001 if ON_GPU else 69, 3, 5, 7)
    a[::5, 0, 0] = a[62:64, 1, 1] = a[-1, 2, 2] = 1e37
    with emulating(tiny=True), tuned({"gemm.parts_block_steps": block_steps}):
        assert_each_element_accurate(a, b)


def test_a_split_that_is_computed_again_adds_its_bias_once():
    bias, a, b = operands(1, 20, 24, 1500)
    a[0, 3, 700] = 1e35
    assert "sum_partials" in kernels_of(lambda: baddbmm(bias, a, b))
    expected = torch.baddbmm(bias.double(), a.double(), b.double())
    torch.testing.assert_close(baddbmm(bias, a, b).double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layout", [lambda x: x, transposed, LAYOUTS["stepped"]])
@pytest.mark.parametrize("panel_strips", [1, 2, 3])
def test_strategy_splits_b_beforehand(panel_strips, layout):
    """On a card with slow matrix cores, that pays even for so few rows."""
    if not limits().has_wgmma:
        pytest.skip("only the kernel with WGMMA does so")
    batch, m, n, k = 2, 40001 if ON_GPU else 129, 260, 35
    bias, a, b = operands(batch, m, n, k)
    b = layout(b)
    b[1, 2, -1] = math.inf
    tuning = {
        "gemm.wgmma_parts_terms_per_cycle": 1,
        "gemm.parts_panel_bytes": panel_strips * batch * 2 * (24 << 10),
    }
    with emulating(tiny=True), tuned(tuning):
        assert "gemm_split" in kernels_of(lambda: baddbmm(bias, a, b))
        assert_accurate(baddbmm(bias, a, b), torch.baddbmm(bias.double(), a.double(), b.double()))


def test_split_sums_and_the_parts_of_b_share_a_workspace():
    _, a, b = operands(1, 520 if ON_GPU else 130, 8, 4000 if ON_GPU else 200)
    with tuned({"gemm.wgmma_parts_terms_per_cycle": 1, "gemm.parts_terms_per_cycle": 1}):
        launched = kernels_of(lambda: bmm(a, b))
        assert ("gemm_split" in launched) == limits().has_wgmma
        assert "sum_partials" in launched or not limits().sums_integers_exactly
        assert_accurate(bmm(a, b), a.double() @ b.double())


def test_a_matrix_times_its_transpose_is_symmetric():
    """MultivariateNormal refuses a covariance that is not."""
    x = 10 * randn(2, 60, 96)
    for product in (bmm(x, x.mT), bmm(x.mT, x)):
        assert_same_bits(product, product.mT)


def powers_of_ten(least, most, *shape):
    return (10 ** torch.empty(shape, dtype=torch.float64).uniform_(least, most)).float().to(DEVICE)


SCALES = {
    "rows": lambda a, b: (a * powers_of_ten(-30, 30, 24, 1), b),
    "small rows": lambda a, b: (a * powers_of_ten(-30, 0, 24, 1), b),
    "columns": lambda a, b: (a, b * powers_of_ten(-15, 15, 20)),
    "terms": lambda a, b: (a * powers_of_ten(-20, 10, 24, 40), b * powers_of_ten(-20, 10, 40, 20)),
    "opposite": lambda a, b: (a * 1e30, b * 1e-30),
    "least normals": lambda a, b: (a * 1e-37, b),
    "subnormals": lambda a, b: (a * 1e-42, b * 1e20),
    "subnormal results": lambda a, b: (a * 1e-21, b * 1e-21),
    "largest results": lambda a, b: (a * 1e18, b * 1e18),
}


@every_arithmetic
@pytest.mark.parametrize("scales", SCALES)
def test_strategy_at_any_scale(scales, adds_as):
    with emulating(tiny=False, adds_as=adds_as):
        assert_each_element_accurate(*SCALES[scales](*operands(1, 24, 20, 40)[1:]))


@every_arithmetic
def test_a_large_factor_of_zero_costs_no_digit(adds_as):
    _, a, b = operands(1, 20, 20, 2)
    a[..., 0], b[:, 0], b[:, 1] = 1e20, 0, 1
    with emulating(tiny=False, adds_as=adds_as):
        assert_same_bits(bmm(a, b), a[..., 1:].expand(1, 20, 20))


@pytest.mark.parametrize("layout", [lambda x: x, transposed])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, FLOAT.max])
def test_values_that_have_no_parts(value, layout):
    _, a, b = operands(2, 70, 20, 40)
    b = b.clamp(-0.9, 0.9)
    a[0, 67, 35], b[0, 35, :2] = value, torch.tensor([0, 0.5])
    assert_each_element_accurate(layout(a), layout(b))
    assert_each_element_accurate(layout(b.mT), layout(a.mT))


@every_arithmetic
def test_strategy_selects_exactly(adds_as):
    x = randn(1, 30, 40) * powers_of_ten(-44, 20, 30, 40)
    chosen = torch.randint(40, (50,), device=DEVICE)
    one_hot = torch.eye(40, device=DEVICE)[None, :, chosen]
    with emulating(tiny=False, adds_as=adds_as):
        assert torch.equal(bmm(x, one_hot), x[..., chosen])
        assert torch.equal(bmm(one_hot.mT, x.mT), x[..., chosen].mT)


@every_arithmetic
@pytest.mark.parametrize(("k", "left", "right"), [(1, 24, 0), (1, 12, 12), (8, 17, 4), (64, 9, 9)])
def test_integers_are_exact(k, left, right, adds_as):
    """Their sizes, in bits, leave the sums below 2^24."""
    a = torch.randint(2**left, (1, 20, k), device=DEVICE)
    b = torch.randint(-(2**right), 2**right, (1, k, 20), device=DEVICE)
    a[:, 0], b[..., 0] = 2**left - 1, max(2**right - 1, 1)
    with emulating(tiny=False, adds_as=adds_as):
        assert torch.equal(bmm(a.float(), b.float()).double(), a.double() @ b.double())


def test_positive_sums_do_not_drift():
    """The matrix cores truncate, so one running sum would lose 1e-7 of itself in each step."""
    a, b = (x.abs() for x in operands(*((132, 64, 64, 65536) if ON_GPU else (2, 16, 16, 2048)))[1:])
    with emulating(tiny=True):
        errors = bmm(a, b) / (a.double() @ b.double()) - 1
    assert errors.mean().abs() < 4 * ROUNDING
    assert errors.abs().max() < 64 * ROUNDING
