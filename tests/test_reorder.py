"""reorder, to_blocked and from_blocked."""

import itertools
import math
import random
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import hipgrad
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    LAYOUTS,
    any_layout,
    assert_same_bits,
    kernels_of,
    laid_out,
    opinfo_samples,
    pairwise,
    randn,
)

SIZES = [torch.int8, torch.float16, torch.float32, torch.float64, torch.complex128]


def random_bits(shape, dtype):
    """Any bit pattern, so floats include NaNs with payloads."""
    raw = torch.randint(256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return raw.view(dtype).view(shape).to(DEVICE)


def check(x, order):
    result = hipgrad.reorder(x, order)
    assert result.is_contiguous()
    assert x.numel() == 0 or result.data_ptr() != x.data_ptr()
    assert_same_bits(result, x.permute(order))


def check_blocked(x, block):
    padding = x.new_zeros((len(x), -x.shape[1] % block, *x.shape[2:]))
    expected = torch.cat([x, padding], 1).unflatten(1, (-1, block)).movedim(2, -1)
    blocked = hipgrad.to_blocked(x, block)
    assert blocked.is_contiguous()
    assert_same_bits(blocked, expected)
    assert_same_bits(hipgrad.from_blocked(blocked, x.shape[1]), x)
    assert_same_bits(hipgrad.from_blocked(expected, x.shape[1]), x)


# A ragged case for each strategy, and the kernel that it has to reach in float16.
STRATEGIES = {
    "copy": ((5, 7, 48), (1, 0, 2), "registers_kernel<16, 1, 1, false>"),
    "square": ((3, 80, 304), (0, 2, 1), "registers_kernel<2, 8, 8, false>"),
    "to-planes": ((5, 1200, 3), (0, 2, 1), "registers_kernel<2, 3, 8, false>"),
    "from-planes": ((5, 3, 1200), (0, 2, 1), "registers_kernel<2, 8, 3, false>"),
    "tiles": ((3, 301, 263), (0, 2, 1), "reorder_tiles"),
    "tiles-of-aligned-rows": ((2, 437, 128), (0, 2, 1), "reorder_tiles"),
    "tiles-of-runs": ((23, 19, 25, 5), (3, 2, 1, 0), "reorder_tiles"),
    "boxes": ((3, 61, 263), (0, 2, 1), "reorder_boxes"),
    "flat-source": ((3, 1001, 9), (0, 2, 1), "reorder_boxes"),
    "flat-target": ((3, 61, 5, 101), (2, 0, 3, 1), "reorder_boxes"),
    "short-dimensions": ((3, 7, 43, 6, 5), (4, 3, 2, 1, 0), "reorder_boxes"),
    "moved-rows": ((37, 41, 59), (1, 0, 2), "reorder_boxes"),
    "inner-blocks": ((131, 32, 5), (0, 2, 1), "reorder_boxes"),
    "elements": ((2, 3, 5), (0, 2, 1), "registers_kernel<2, 1, 1, false>"),
}


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    shape, order, kernel = STRATEGIES[strategy]
    x = random_bits(shape, torch.float16)
    assert kernel in kernels_of(lambda: hipgrad.reorder(x, order))


@pairwise(strategy=STRATEGIES, dtype=SIZES, tiny=BOTH)
def test_strategy(strategy, dtype, tiny):
    shape, order, _ = STRATEGIES[strategy]
    check(random_bits(shape, dtype), order)


@pytest.mark.kernels
@pairwise(dtype=SIZES[:4], offset=[0, 1], padding=[0, 3], tiny=BOTH)
def test_tiles_write_their_target_and_nothing_else(dtype, offset, padding, tiny):
    rng = random.Random(f"{dtype} {offset} {padding}")
    forced = {"reorder.strategy": "tiles", "routes.least_bytes_per_unit": 0}
    for _ in range(10):
        shape = [rng.choice([2, 3, 16, 35]) for _ in range(rng.randint(1, 2))]
        shape.insert(rng.randint(0, len(shape)), rng.randint(9, 300))
        order = rng.sample(range(len(shape) - 1), len(shape) - 1)
        order.insert(rng.randrange(len(order)), len(shape) - 1)
        x = laid_out(random_bits(shape, dtype), offset=rng.choice([0, 3])).permute(order)
        storage = random_bits([offset + math.prod(x.shape[:-1]) * (x.shape[-1] + padding)], dtype)
        expected = storage.clone()
        target, wanted = (
            each[offset:].view(*x.shape[:-1], -1)[..., : x.shape[-1]]
            for each in (storage, expected)
        )
        wanted.copy_(x)
        with tuned(forced), hipgrad.enable():
            assert "reorder_tiles" in kernels_of(partial(target.copy_, x))
            target.copy_(x)
        assert_same_bits(storage, expected)


@pytest.mark.parametrize("dtype", SIZES[:4])
@pytest.mark.parametrize("shape", [(16, 32, 16, 48), (5, 37, 3, 29), (2, 4, 16, 8), (3, 1, 16, 2)])
def test_every_order_of_rank_4(shape, dtype):
    x = random_bits(shape, dtype)
    for order in itertools.permutations(range(4)):
        check(x, order)


@pairwise(strategy=STRATEGIES, layout=LAYOUTS, dtype=SIZES[:3])
def test_layout(strategy, layout, dtype):
    shape, order, _ = STRATEGIES[strategy]
    check(LAYOUTS[layout](random_bits(shape, dtype)), order)


SIDES = st.sampled_from([1, 2, 3, 4, 8, 16, 32]) | st.integers(1, 70)


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(st.lists(SIDES, min_size=2, max_size=6).filter(lambda s: math.prod(s) < 2e5))
    x = data.draw(any_layout(random_bits(shape, data.draw(st.sampled_from(SIZES)))))
    check(x, data.draw(st.permutations(range(len(shape)))))
    check_blocked(x, data.draw(st.sampled_from([1, 3, 4, 8, 16])))


@pytest.mark.long
@pytest.mark.parametrize("dtype", SIZES[:3])
@pytest.mark.parametrize("rows", [*range(1, 19), 127, 128, 129, 255, 256, 257, 2049])
def test_tile_edges(rows, dtype):
    for columns in [*range(1, 19), 127, 128, 129, 255, 256, 257, 2049]:
        check(random_bits((2, rows, columns), dtype), (0, 2, 1))


@pytest.mark.parametrize("dtype", SIZES[:4])
@pytest.mark.parametrize("plane", [(), (3, 3), (8, 6), (19, 11)])
@pytest.mark.parametrize(
    ("channels", "block"), [(3, 4), (17, 8), (32, 16), (35, 32), (5, 1), (1, 2)]
)
def test_blocked(channels, block, plane, dtype):
    x = random_bits((3, channels, *plane), dtype)
    check_blocked(x, block)
    check_blocked(LAYOUTS["channels-last"](x), block)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 1, 3])
@pytest.mark.parametrize(("channels", "block"), [(1, 8), (7, 8), (37, 40), (301, 304), (9, 64)])
def test_odd_rows_are_padded_in_whole_vectors(channels, block, offset, dtype):
    x = random_bits((offset + 67 * channels,), dtype)[offset:].view(67, channels)
    check_blocked(x, block)
    assert channels == 1 or "1, 1, true>" in kernels_of(lambda: hipgrad.to_blocked(x, block))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.int64, torch.complex64, torch.float8_e4m3fn]
)
def test_other_dtypes(dtype):
    check(randn(5, 33, 17).abs().round().to(dtype), (-1, 0, -2))


CONVERSIONS = {
    "cast": ((7, 328), (0, 1), "reorder_cast"),
    "moved-vectors": ((5, 7, 48), (1, 0, 2), "reorder_cast"),
    "odd-cast": ((3, 1001), (0, 1), "reorder_boxes"),
    "transposed": ((3, 80, 104), (0, 2, 1), "reorder_boxes"),
    "odd": ((3, 61, 5, 31), (2, 0, 3, 1), "reorder_boxes"),
    "single": ((), (), "reorder_boxes"),
}


@pairwise(
    case=CONVERSIONS,
    source=DTYPES,
    dtype=DTYPES,
    layout=["contiguous", "offset", "stepped", "expanded"],
    tiny=BOTH,
)
def test_conversion_rounds_as_torch_does(case, source, dtype, layout, tiny):
    shape, order, _ = CONVERSIONS[case]
    x = LAYOUTS[layout]((randn(*shape, dtype=torch.float64) * (6 * randn(*shape)).exp()).to(source))
    x.requires_grad_()
    result = hipgrad.reorder(x, order, dtype=dtype)
    assert result.is_contiguous()
    assert_same_bits(result.detach(), x.detach().permute(order).to(dtype))
    grad = torch.randn_like(result)
    gradients = (torch.autograd.grad(y, x, grad)[0] for y in (result, x.permute(order).to(dtype)))
    assert_same_bits(*gradients)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_float64_beside_every_tie_of_a_half_type(order, dtype):
    """Some releases of PyTorch round once here, and others twice."""
    steps = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    steps = steps[steps.isfinite()]
    ties = steps + steps.diff(append=2 * steps[-1:] - steps[-2:-1]) / 2
    factors = torch.tensor([1, 1 - 2**-50, 1 + 2**-50, 1 + 2**-25, 1 - 2**-25], dtype=ties.dtype)
    x = torch.outer(torch.cat([factors, -factors]), ties).to(DEVICE)
    assert_same_bits(hipgrad.reorder(x, order, dtype=dtype), x.permute(order).to(dtype))


@pytest.mark.kernels
@pytest.mark.parametrize("case", CONVERSIONS)
def test_conversion_takes_one_launch(case):
    shape, order, kernel = CONVERSIONS[case]
    found = hipgrad.explain(hipgrad.reorder, randn(*shape), order, dtype=torch.bfloat16)
    assert (found.strategy, len(found.launches)) == (kernel, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversion_keeps_non_finite_values(dtype):
    x = torch.tensor([[math.nan, math.inf, -math.inf, 1e30, -0.0, 1e-40]], device=DEVICE)
    found = hipgrad.reorder(x, (1, 0), dtype=dtype)
    torch.testing.assert_close(found, x.T.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_conversion_under_transforms():
    x, convert = randn(3, 4, 5), partial(hipgrad.reorder, order=(1, 0), dtype=torch.float64)
    assert_same_bits(torch.vmap(convert)(x), x.mT.double())
    assert_same_bits(torch.func.jvp(convert, (x[0],), (x[1],))[1], x[1].T.double())
    torch.library.opcheck(
        torch.ops.hipgrad.reorder, (x.requires_grad_(), (2, 0, 1)), {"dtype": torch.float16}
    )


def test_conjugate_and_negative_views_are_resolved():
    x = torch.randn(4, 5, dtype=torch.complex64, device=DEVICE)
    for view in (x.conj(), x.conj().imag):
        result = hipgrad.reorder(view, (1, 0))
        assert not result.is_conj()
        assert not result.is_neg()
        assert torch.equal(result, view.T)


def test_high_rank():
    check(random_bits((2,) * 17 + (1,) * 20, torch.int8), list(range(37))[::-1])


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (0, 3), (1, 1, 1)])
def test_empty_and_scalar(shape):
    check(randn(*shape), list(range(len(shape)))[::-1])
    if len(shape) > 1:
        x = randn(*shape)
        assert_same_bits(hipgrad.from_blocked(hipgrad.to_blocked(x, 4), shape[1]), x)


def test_opinfo_samples():
    for sample in opinfo_samples("permute", torch.float32):
        check(sample.input, *sample.args)


CALLS = {
    "reorder": partial(hipgrad.reorder, order=(2, 0, -2)),
    "to_blocked": partial(hipgrad.to_blocked, block=2),
    "from_blocked": partial(hipgrad.from_blocked, channels=10),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_and_opcheck(name):
    x = randn(2, 3, 4, dtype=torch.float64).requires_grad_()
    assert gradcheck(CALLS[name], x)
    assert gradgradcheck(CALLS[name], x)
    torch.library.opcheck(getattr(torch.ops.hipgrad, name), (x, *CALLS[name].keywords.values()))


@pytest.mark.large(10)
@pytest.mark.parametrize("shape", [(2, 2**30 + 3), (2**30 + 3, 2), (2**16, 2**15 + 16)])
def test_more_than_two_billion_elements(shape):
    x = torch.randint(-128, 127, shape, dtype=torch.int8, device=DEVICE)
    assert torch.equal(hipgrad.reorder(x, (1, 0)), x.T)


X = randn(2, 3, 4)
BAD_CALLS = [
    (
        RuntimeError,
        "name the 3 dimensions of input, but is [0, 1]",
        lambda: hipgrad.reorder(X, (0, 1)),
    ),
    (
        RuntimeError,
        "each dimension once, but is [0, 2, -1]",
        lambda: hipgrad.reorder(X, (0, 2, -1)),
    ),
    (IndexError, "must be in [-3, 2], but is 3", lambda: hipgrad.reorder(X, (0, 1, 3))),
    (RuntimeError, "must be a dense tensor", lambda: hipgrad.reorder(X.to_sparse(), (0, 1, 2))),
    (
        RuntimeError,
        "dtype must be float16",
        lambda: hipgrad.reorder(X, (0, 1, 2), dtype=torch.int8),
    ),
    (
        RuntimeError,
        "converted must be float16",
        lambda: hipgrad.reorder(X.int(), (0, 1, 2), dtype=X.dtype),
    ),
    (RuntimeError, "block must be positive, but is 0", lambda: hipgrad.to_blocked(X, 0)),
    (RuntimeError, "at least 2 dimensions", lambda: hipgrad.to_blocked(X[0, 0], 4)),
    (RuntimeError, "overflow", lambda: hipgrad.to_blocked(X, 2**62)),
    (RuntimeError, "at least 3 dimensions", lambda: hipgrad.from_blocked(X[0], 4)),
    (RuntimeError, "shape [2, 3, 4], but is 13", lambda: hipgrad.from_blocked(X, 13)),
    (RuntimeError, "shape [2, 3, 4], but is 8", lambda: hipgrad.from_blocked(X, 8)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, message, call):
    with pytest.raises(error, match=re.escape(message)):
        call()
    check(X, (2, 1, 0))
