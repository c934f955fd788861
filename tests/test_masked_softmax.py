"""masked_softmax."""

import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import hipgrad
from hipgrad._measure import peak_bytes, step
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    ON_GPU,
    any_layout,
    assert_accurate,
    assert_same_bits,
    derivatives_along,
    pairwise,
    randn,
)
from test_softmax import STRATEGIES, assert_within_an_ulp, aten_backward, case

INF = math.inf
CASES = [name for name in STRATEGIES if name != "scattered"]
MASKS = ["none", "bool", "alike", "float32"]


def mask_of(kind, shape, dtype):
    if kind == "none":
        return None
    shown = randn(*shape) > -1
    if kind == "bool":
        return shown
    return randn(*shape, dtype=dtype if kind == "alike" else torch.float32).where(shown, -INF)


def aten(x, mask=None, dim=-1, scale=1.0, is_causal=False):
    logits = x.double() * scale
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -INF)
    if is_causal:
        logits = logits.where(torch.ones(x.shape[-2:], device=DEVICE).tril().bool(), -INF)
    empty = (logits == -INF).all(dim, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0)


def check(x, mask, dim=-1, dtype=None, scale=0.7, is_causal=False):
    options = {"mask": mask, "dim": dim, "scale": scale, "is_causal": is_causal}
    grad = randn(*x.shape, dtype=dtype or x.dtype)
    result, gradient = step(partial(hipgrad.masked_softmax, dtype=dtype, **options), [x], grad)
    assert (result.dtype, gradient.dtype) == (dtype or x.dtype, x.dtype)
    expected = aten(x, **options)
    assert_accurate(result.movedim(dim, -1), expected.movedim(dim, -1))
    expected_gradient = scale * aten_backward(False, grad, result, dim)
    assert_accurate(gradient.movedim(dim, -1), expected_gradient.movedim(dim, -1), what="gradient")
    if result.dtype in HALVES:
        assert_within_an_ulp(result, expected)


@pytest.mark.kernels
@pairwise(
    shape=[(40, 1, 1), (40, 9, 1), (1, 9, 1)],
    layout=LAYOUTS,
    dtype=DTYPES,
)
def test_columns_repeat_a_mask_that_neighbouring_rows_share(shape, layout, dtype):
    x, mask = randn(40, 9, 64, dtype=dtype), LAYOUTS[layout](mask_of("alike", shape, dtype))
    assert "columns" in hipgrad.explain(hipgrad.masked_softmax, x, mask, 0).strategy
    check(x, mask, 0)


@pairwise(strategy=CASES, dtype=DTYPES, mask=MASKS, widen=BOTH, tiny=BOTH)
def test_strategy(strategy, dtype, mask, widen, tiny):
    x, dim = case(strategy, dtype)
    wide = torch.promote_types(dtype, torch.float32) if widen else None
    check(x / 2, mask_of(mask, x.shape[1:] if widen else x.shape, dtype), dim, wide)


@pairwise(
    shape=[(3, 8, 8), (2, 43, 40), (40, 21), (2, 117, 117), (530, 536), (271, 267), (5, 70001)],
    dtype=DTYPES,
    mask=MASKS,
    layout=["contiguous", "reversed"],
)
def test_causal(shape, dtype, mask, layout):
    x = LAYOUTS[layout](randn(*shape, dtype=dtype))
    check(x, mask_of(mask, shape[-1:], dtype), is_causal=True)


@pytest.mark.gpu
def test_causal_rows_that_blocks_share():
    x = torch.randn(17001, 17001, dtype=torch.float32, device=DEVICE)
    found = hipgrad.masked_softmax(x, is_causal=True)
    for row in (0, 8191, 8192, 16999):
        assert_accurate(found[row, : row + 1], x[row, : row + 1].double().softmax(0))
    assert not found.triu_(1).any()


@pytest.mark.parametrize("shape", [(40, 40), (21, 21), (140, 1032)])
def test_the_hidden_half_has_no_effect(shape):
    x, grad = randn(*shape), randn(*shape)
    hidden = torch.full_like(x, math.nan).triu(1)
    causal = partial(hipgrad.masked_softmax, is_causal=True)
    for pair in zip(
        step(causal, [x + hidden], grad + hidden), step(causal, [x], grad), strict=True
    ):
        assert_close(*pair, rtol=0, atol=0)


@pairwise(strategy=["short-rows", "block-rows", "columns", "boxes"], layout=LAYOUTS, mask=MASKS[1:])
def test_layout(strategy, layout, mask):
    x, dim = case(strategy, torch.float16)
    mask = mask_of(mask, x.shape, x.dtype)
    check(LAYOUTS[layout](x / 2), mask, dim)
    check(x / 2, LAYOUTS[layout](mask), dim)


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16, 21]), min_size=1, max_size=3))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.integers(1, 140)))
    torch.manual_seed(sum(shape))
    x = data.draw(any_layout(randn(*shape, dtype=data.draw(st.sampled_from(DTYPES)))))
    broadcast = [data.draw(st.sampled_from([size, 1])) for size in shape]
    mask = mask_of(data.draw(st.sampled_from(MASKS)), broadcast, x.dtype)
    check(
        x,
        mask if mask is None else data.draw(any_layout(mask)),
        data.draw(st.integers(-1, len(shape) - 1)),
        scale=data.draw(st.sampled_from([1, -0.5, 0])),
        is_causal=data.draw(st.booleans()),
    )


@pairwise(dtype=DTYPES, mask=["alike", "float32"], scale=[1, 0.25], shape=[(2, 1, 1, 40), (9, 40)])
def test_gradient_of_the_mask(dtype, mask, scale, shape):
    x, grad = randn(2, 3, 9, 40, dtype=dtype), randn(2, 3, 9, 40, dtype=dtype)
    mask = mask_of(mask, shape, dtype)
    result, _, found = step(partial(hipgrad.masked_softmax, scale=scale), [x, mask], grad)
    assert found.dtype == mask.dtype
    assert_accurate(found, aten_backward(False, grad, result, -1).sum_to_size(shape))


@pairwise(strategy=CASES, dtype=HALVES, mask=["alike", "float32"], widen=BOTH, scale=[1, 0.25])
def test_a_broadcast_masks_gradient_is_rounded_once(strategy, dtype, mask, widen, scale):
    """The two batch entries' terms cancel to a few percent."""
    x, dim = case(strategy, dtype)
    dim, mask = dim % x.dim() + 1, mask_of(mask, x.shape, dtype)
    wide = torch.float32 if widen else dtype
    grad = 64 * randn(*x.shape)
    grad = torch.stack([grad, -1.03 * grad]).to(wide)
    function = partial(hipgrad.masked_softmax, dim=dim, dtype=wide, scale=scale)
    result, _, found = step(function, [torch.stack([x / 2, x / 2]), mask], grad)
    assert_accurate(found.to(dtype), aten_backward(False, grad, result, dim).sum(0))


@pairwise(shape=[(3, 8, 8), (2, 43, 40), (2, 117, 117), (2, 271, 267)], dtype=HALVES)
def test_gradient_of_a_causal_bias(shape, dtype):
    x, bias, grad = (randn(*each, dtype=dtype) for each in (shape, shape[1:], shape))
    result, _, found = step(partial(hipgrad.masked_softmax, is_causal=True), [x, bias], grad)
    assert_accurate(found, aten_backward(False, grad, result, -1).sum(0))


@pytest.mark.parametrize("is_causal", BOTH)
@pytest.mark.parametrize("dim", [-1, 1])
def test_gradcheck(dim, is_causal):
    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(2, 3, 4), (3, 1)]]
    function = partial(hipgrad.masked_softmax, dim=dim, scale=-1.5, is_causal=is_causal)
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_opcheck():
    x = randn(2, 3, 4, dtype=torch.float16).requires_grad_()
    op = torch.ops.hipgrad.masked_softmax
    torch.library.opcheck(op, (x, randn(3, 4).requires_grad_()), {"scale": 2.0, "is_causal": True})
    torch.library.opcheck(op, (x, randn(4) > 0, 1, torch.float32))


def test_autocast_gives_the_dtype_of_softmax():
    x = randn(3, 4, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert hipgrad.masked_softmax(x).dtype == (torch.float32 if ON_GPU else torch.bfloat16)


@pytest.mark.gpu
def test_the_mask_is_never_expanded():
    x, mask = randn(8, 8, 64, 64), randn(8, 1, 1, 64) > 0
    assert peak_bytes(lambda: hipgrad.masked_softmax(x, mask, is_causal=True), DEVICE) == x.nbytes


# Hard inputs.


@pairwise(strategy=CASES, additive=BOTH)
def test_rows_that_are_masked_throughout(strategy, additive):
    x, dim = case(strategy)
    mask = torch.full((), -INF if additive else False, device=DEVICE).expand(x.shape).contiguous()
    masked = partial(hipgrad.masked_softmax, mask=mask, dim=dim)
    assert not any(each.any() for each in step(masked, [x], x))


@pairwise(strategy=CASES, mask=MASKS[1:], value=[math.nan, INF, -INF])
def test_a_hidden_position_has_no_effect_whatever_it_holds_or_receives(strategy, mask, value):
    x, dim = case(strategy)
    mask, grad = mask_of(mask, x.shape, x.dtype), torch.randn_like(x)
    hidden = mask == (-INF if mask.is_floating_point() else False)
    masked = partial(hipgrad.masked_softmax, mask=mask, dim=dim)
    spoiled = step(masked, [x.masked_fill(hidden, value)], grad.masked_fill(hidden, value))
    assert_close(spoiled, step(masked, [x], grad), rtol=0, atol=0)


@pairwise(mask=MASKS[:3], dim=[0, 1], value=[math.nan, INF])
def test_a_hidden_position_has_no_higher_derivative(mask, dim, value):
    x, direction, mask = randn(5, 6), randn(5, 6), mask_of(mask, (5, 6), torch.float32)
    masked = partial(hipgrad.masked_softmax, mask=mask, dim=dim, is_causal=True)
    hidden = masked(x) == 0
    spoiled = [each.masked_fill(hidden, value) for each in (x, direction)]
    assert_close(masked(spoiled[0]), masked(x))
    assert_close(derivatives_along(masked, *spoiled), derivatives_along(masked, x, direction))


def test_entropy_of_a_masked_row():
    x, mask = randn(4, 9), randn(4, 9) > -0.5

    def reference(x):
        return torch.special.entr(aten(x, mask).where(mask, 1)).sum()

    def entropy(x):
        return torch.special.entr(hipgrad.masked_softmax(x, mask)).sum()

    assert_close(torch.func.grad(entropy)(x), torch.func.grad(reference)(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_very_negative_logits_are_not_a_mask(dtype):
    lowest = torch.full((2, 4), torch.finfo(dtype).min, dtype=dtype, device=DEVICE)
    for x, mask in [(lowest, None), (torch.zeros_like(lowest), lowest)]:
        assert (hipgrad.masked_softmax(x, mask) == 0.25).all()


def test_a_nan_counts_only_where_it_is_kept():
    x = randn(2, 9)
    x[:, 3] = math.nan
    mask = torch.ones_like(x, dtype=torch.bool)
    mask[1, 3] = False
    assert hipgrad.masked_softmax(x, mask).isnan().sum(1).tolist() == [9, 0]


@pytest.mark.parametrize("shape", [(2, 5), (5, 2)])
def test_causal_is_aligned_as_in_attention(shape):
    q, k, v = randn(shape[0], 4), randn(shape[1], 4), torch.eye(shape[1], device=DEVICE)
    expected = scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(hipgrad.masked_softmax(q @ k.T, scale=0.5, is_causal=True), expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_empty_and_scalar(shape):
    x = randn(*shape)
    expected = step(lambda x, mask: (x + mask).softmax(-1), [x, randn()], x)
    assert_close(step(hipgrad.masked_softmax, [x, randn()], x), expected)


# Bad input.

X = randn(4, 3)
masked = hipgrad.masked_softmax
BAD_CALLS = [
    (
        RuntimeError,
        "broadcast to the shape of input, [4, 3], but has [4]",
        lambda: masked(X, X[:, 0]),
    ),
    (RuntimeError, "but has [1, 4, 3]", lambda: masked(X, X[None])),
    (RuntimeError, "a mask that is not bool must be float16", lambda: masked(X, X.long())),
    (RuntimeError, "mask must be on the device", lambda: masked(X, X.to("meta"))),
    (RuntimeError, "at least 2 dimensions, but it has 1", lambda: masked(X[0], is_causal=True)),
    (IndexError, "dim must be in [-2, 1], but is 2", lambda: masked(X, dim=2)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, message, call):
    before = X.clone()
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert_same_bits(X, before)
    assert_accurate(masked(X), aten(X))
