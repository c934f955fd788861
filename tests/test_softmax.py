"""softmax, log_softmax and softmax_backward."""

import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import hipgrad
from hipgrad._accuracy import TOLERANCE
from hipgrad._measure import peak_bytes, step
from hipgrad._tuning import tuned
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
    hessian_and_products,
    kernels_of,
    opinfo_samples,
    pairwise,
    randn,
    tensor,
)

INF = math.inf
ops = torch.ops.hipgrad
both = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log"])


def ours(log, x, dim, *args, **options):
    return (hipgrad.log_softmax if log else hipgrad.softmax)(x, dim, *args, **options)


def aten(log, x, dim):
    dims = (dim,) if isinstance(dim, int) else tuple(dim)
    last = tuple(range(-len(dims), 0))
    moved = x.double().movedim(dims, last)
    rows = moved.flatten(last[0])
    return (rows.log_softmax(-1) if log else rows.softmax(-1)).view(moved.shape).movedim(last, dims)


def aten_backward(log, grad, output, dim):
    g, y = grad.double(), output.double()
    return g - y.exp() * g.sum(dim, True) if log else y * (g - (g * y).sum(dim, True))


def assert_within_an_ulp(actual, reference):
    info = torch.finfo(actual.dtype)
    ulp = reference.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
    rounded = reference.to(actual.dtype)
    assert (((actual - reference).abs() <= ulp + 1e-15) | (actual == rounded)).all()


def check(log, x, dim, dtype=None, grad_layout=lambda grad: grad):
    grad = grad_layout(randn(*x.shape, dtype=dtype or x.dtype))
    result, gradient = step(lambda x: ours(log, x, dim, dtype), [x], grad)
    assert (result.dtype, gradient.dtype) == (dtype or x.dtype, x.dtype)
    expected = aten(log, x, dim)
    # The guarantee speaks of rows, so the softmax's go last.
    last = (lambda t: t.movedim(dim, -1)) if isinstance(dim, int) else (lambda t: t)
    assert_accurate(last(result), last(expected))
    assert_accurate(last(gradient), last(aten_backward(log, grad, result, dim)), what="gradient")
    if result.dtype in HALVES:
        assert_within_an_ulp(result, expected)


# A ragged case for each strategy, and the kernels that it has to reach.
STRATEGIES = {
    "shortest-rows": ((301, 8), -1, ["softmax_short_rows"]),
    "short-rows": ((131, 40), -1, ["softmax_short_rows"]),
    "lane-rows": ((1, 3, 1, 1031), -1, ["softmax_rows"]),
    "block-rows": ((3, 5003), -1, ["softmax_rows"]),
    "cluster-rows": ((2, 50257), -1, ["softmax_rows"]),
    "split-rows": ((2, 270001), -1, ["softmax_rows", "softmax_join"]),
    "short-columns": ((3, 5, 424), 1, ["softmax_columns"]),
    "columns": ((2, 150, 88), 1, ["softmax_columns"]),
    "cluster-columns": ((2, 2501, 24), 1, ["softmax_columns"]),
    "split-columns": ((20001, 8), 0, ["softmax_columns", "softmax_join"]),
    "folded-columns": ((2, 701, 150), 1, ["softmax_columns", "softmax_join"]),
    "pairs": ((1301, 2), -1, ["softmax_tiny_rows"]),
    "fours": ((1303, 4), -1, ["softmax_short_rows"]),
    "sevens": ((301, 7), -1, ["softmax_boxes"]),
    "boxes": ((301, 21), -1, ["softmax_boxes"]),
    "long-boxes": ((37, 117), -1, ["softmax_boxes"]),
    "odd-columns": ((3, 19, 49), 1, ["softmax_boxes"]),
    "odd-pairs": ((50, 2, 149), 1, ["softmax_boxes"]),
    "long-odd-columns": ((2, 700, 7), 1, ["softmax_boxes"]),
    "cluster-boxes": ((1501, 37), 0, ["softmax_boxes"]),
    "split-boxes": ((70001, 5), 0, ["softmax_boxes", "softmax_join"]),
    "scattered": ((3, 5, 4, 7), (1, 3), ["softmax_boxes"]),
}


def case(strategy, dtype=torch.float32):
    shape, dim, _ = STRATEGIES[strategy]
    return 3 * randn(*shape, dtype=dtype), dim


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    x, dim = case(strategy)
    launched = kernels_of(lambda: step(partial(hipgrad.softmax, dim=dim), [x], x))
    assert [name for name in STRATEGIES[strategy][2] if not re.search(name, launched)] == []


@pairwise(strategy=STRATEGIES, dtype=DTYPES, log=BOTH, tiny=BOTH)
def test_strategy(strategy, dtype, log, tiny):
    check(log, *case(strategy, dtype))


@pytest.mark.kernels
@pairwise(
    shape=[(3, 513, 17), (1, 600, 33), (5, 531, 19), (2, 515, 51)], dtype=DTYPES[:-1], log=BOTH
)
def test_folded_rows_keep_to_their_batch_entry(shape, dtype, log):
    x = 3 * randn(*shape, dtype=dtype)
    with tuned({"softmax.strategy": "columns", "softmax.usual_staged_vectors": 2}):
        assert "softmax_columns" in kernels_of(partial(ours, log, x, 1))
        check(log, x, 1)
        beside_nans = x.clone().index_fill_(0, torch.arange(1, len(x), 2, device=DEVICE), math.nan)
        assert torch.equal(ours(log, beside_nans, 1)[::2], ours(log, x, 1)[::2])


@pairwise(strategy=STRATEGIES, dtype=HALVES, log=BOTH)
def test_float32_result_of_a_half_input(strategy, dtype, log):
    check(log, *case(strategy, dtype), torch.float32)


@pairwise(
    strategy=["short-rows", "block-rows", "columns", "boxes", "scattered"],
    layout=LAYOUTS,
    dtype=[torch.float16, torch.float32],
)
def test_layout(strategy, layout, dtype):
    x, dim = case(strategy, dtype)
    check(False, LAYOUTS[layout](x), dim)
    check(True, x, dim, grad_layout=LAYOUTS[layout])


@given(st.data())
def test_any_shape_and_layout(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16, 21]), min_size=0, max_size=3))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.integers(1, 140)))
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    torch.manual_seed(sum(shape))
    x = data.draw(any_layout(randn(*shape, dtype=data.draw(st.sampled_from(DTYPES)))))
    dim = dims[0] if len(dims) == 1 else tuple(dims)
    # A gradient that is constant along a row cancels to 0, which has no relative error.
    log = data.draw(st.booleans())
    check(log, x, dim, grad_layout=lambda grad: data.draw(any_layout(grad, varying=dims)))


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", sorted({2**n + d for n in range(1, 19) for d in (-1, 0, 1)}))
def test_row_lengths(length, dtype):
    check(False, randn(19, length, dtype=dtype), 1)
    check(True, randn(length, 24, dtype=dtype), 0)


@pairwise(
    strategy=[name for name in STRATEGIES if name != "scattered"], place=[0, -2, -1], log=BOTH
)
def test_dominant_value_is_not_lost(strategy, place, log):
    x, dim = case(strategy, torch.bfloat16)
    x.select(dim, place).fill_(32)
    assert_within_an_ulp(ours(log, x, dim), aten(log, x, dim))


@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormal_results(dtype):
    lowest = math.log(torch.finfo(dtype).smallest_normal)
    x = tensor([0, lowest - 1, lowest - 3, -1e4], dtype)
    info, expected = torch.finfo(dtype), aten(False, x, 0)
    error = (hipgrad.softmax(x, 0).double() - expected).abs()
    assert (error <= TOLERANCE[dtype] * expected + info.smallest_normal * info.eps).all()
    assert expected[1:3].to(dtype).all()


@pairwise(shift=[-35, 35], strategy=["short-rows", "split-rows", "columns", "boxes"], dtype=DTYPES)
def test_fast_algorithm(shift, strategy, dtype):
    x, dim = case(strategy, dtype)
    x = (x + shift).clamp(-50, 50)
    assert_accurate(hipgrad.softmax(x, dim, algo="fast"), aten(False, x, dim))


def test_fast_algorithm_does_not_subtract_the_maximum():
    assert hipgrad.softmax(tensor([1e4, 0]), 0, algo="fast")[0].isnan()


@pairwise(strategy=STRATEGIES, layout=["contiguous", "reversed", "odd-padded"], log=BOTH)
def test_blending(strategy, layout, log):
    x, dim = case(strategy)
    old, grad = randn(*x.shape), randn(*x.shape)
    out = LAYOUTS[layout](old.clone())
    assert ours(log, x, dim, alpha=0.5, beta=-2, out=out) is out
    assert_accurate(out, 0.5 * aten(log, x, dim) - 2 * old)
    out, output = LAYOUTS[layout](old.clone()), ours(log, x, dim)
    hipgrad.softmax_backward(grad, output, dim, log=log, alpha=3, beta=0.25, out=out)
    assert_accurate(out, 3 * aten_backward(log, grad, output, dim) + 0.25 * old)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_out_is_not_read_without_beta_and_may_be_an_input(strategy):
    x, dim = case(strategy)
    expected = hipgrad.softmax(x, dim)
    assert_same_bits(hipgrad.softmax(x, dim, out=torch.full_like(x, math.nan)), expected)
    gradient = hipgrad.softmax_backward(x, expected, dim)
    grad = x.clone()
    assert_same_bits(hipgrad.softmax_backward(grad, expected, dim, out=grad), gradient)
    assert_same_bits(hipgrad.softmax(x, dim, out=x), expected)


def test_out_may_interleave_with_the_input():
    buffer = randn(6, 10)
    for x, out in [(buffer[:, :5], buffer[:, 5:]), (buffer[:, ::2], buffer[:, 1::2])]:
        assert_accurate(hipgrad.softmax(x, 1, out=out), aten(False, x, 1))


def test_out_bumps_its_version():
    out = randn(3, 4).requires_grad_().exp()
    with torch.no_grad():
        hipgrad.softmax(randn(3, 4), 1, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_result_keeps_the_memory_format():
    x = LAYOUTS["channels-last"](randn(2, 21, 9, 8))
    assert hipgrad.softmax(x, 1).stride() == x.stride()
    direct = ops._softmax(x, 1, False, False, 1, False, True)
    assert direct.is_contiguous()
    assert_accurate(direct, aten(False, x, 1))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(torch.float32, torch.float16), (torch.float16, torch.float64), (torch.int64, torch.float32)],
)
def test_dtype_casts_first(source, dtype):
    x = (3 * randn(5, 9)).to(source)
    assert_same_bits(hipgrad.softmax(x, 1, dtype), hipgrad.softmax(x.to(dtype), 1))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_opinfo_samples(name):
    for sample in opinfo_samples(name, torch.float32):
        arguments = (sample.input, *sample.args)
        actual, expected = (getattr(m, name)(*arguments, **sample.kwargs) for m in (hipgrad, torch))
        torch.testing.assert_close(actual, expected)


@both
@pytest.mark.parametrize("alpha", [1, -2.5, 0])
@pytest.mark.parametrize("dim", [1, (0, 2)], ids=str)
def test_gradcheck(dim, alpha, log):
    x, y = (randn(2, 3, 4, dtype=torch.float64).requires_grad_() for _ in range(2))
    forward = partial(ours, log, dim=dim, alpha=alpha)
    backward = partial(hipgrad.softmax_backward, dim=dim, log=log, alpha=alpha)
    for function, inputs in [(forward, (x,)), (backward, (x, y))]:
        assert gradcheck(function, inputs, check_forward_ad=True)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@both
def test_hessian_products(log):
    x, direction = (randn(3, 4, dtype=torch.float64) for _ in range(2))

    def derivatives(function):
        def loss(x):
            return function(log, x, 1).sin().sum()

        return hessian_and_products(loss, x, direction)

    torch.testing.assert_close(derivatives(ours), derivatives(aten))


def test_opcheck():
    x = LAYOUTS["channels-last"](randn(2, 3, 4, 2, dtype=torch.float16)).requires_grad_()
    y, grad = hipgrad.softmax(x, 1, torch.float32).detach(), randn(*x.shape)
    torch.library.opcheck(ops.softmax, (x, [1], torch.float32), {"alpha": 2})
    torch.library.opcheck(ops.log_softmax, (x, [1, 2]))
    torch.library.opcheck(ops.softmax_backward, (grad, y, [1]), {"input_dtype": torch.float16})
    torch.library.opcheck(ops._softmax, (x, [1], False, False, 1.0, True, True))
    torch.library.opcheck(ops._softmax_blend, (grad, y, [1], None, False, "fast", 1.0, 2.0))
    torch.library.opcheck(
        ops._softmax_backward_blend, (y.clone(), grad, y, [1], True, None, 1.0, 2.0)
    )


@both
def test_autocast_gives_torchs_dtype(log):
    x = randn(3, 4, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert ours(log, x, 1).dtype == (torch.float32 if ON_GPU else torch.bfloat16)
        assert ours(log, x, 1, torch.bfloat16).dtype == torch.bfloat16


# Hard inputs.


@both
def test_gaps_and_a_gradient_without_strides(log):
    x = randn(64).as_strided((2, 4, 2, 2), (32, 4, 2, 1))
    for each in (x, randn(3, 700)):
        grad = tensor(1).expand(each.shape)
        result, gradient = step(partial(ours, log, dim=1), [each], grad)
        assert_accurate(result, aten(log, each, 1))
        torch.testing.assert_close(gradient, aten_backward(log, grad, result, 1).float())


def test_instance_mode():
    check(True, randn(2, 3, 2, 2), (1, 2, 3))


def test_a_single_row_sums_to_one():
    assert hipgrad.softmax(randn(1, 1000), 1).double().sum().item() == pytest.approx(1, abs=1e-6)


@both
@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "scattered"])
def test_masks_and_non_finite_values(strategy, log):
    x, dim = case(strategy)
    half = x.shape[dim] // 2
    lowest = torch.finfo(x.dtype).min
    for start, length, value in [
        (0, half, -INF),
        (0, x.shape[dim], -INF),
        (0, x.shape[dim], lowest),
        (half, 1, INF),
        (half, 1, math.nan),
    ]:
        changed = x.clone()
        changed.narrow(dim, start, length).fill_(value)
        assert_accurate(ours(log, changed, dim), aten(log, changed, dim), what=str(value))


@both
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,)])
def test_empty_and_scalar(shape, log):
    x = randn(*shape)
    expected = step(lambda x: x.log_softmax(-1) if log else x.softmax(-1), [x], x)
    torch.testing.assert_close(step(partial(ours, log, dim=-1), [x], x), expected)


@pytest.mark.large(24)
def test_more_than_two_billion_elements():
    x = torch.randn(1_100_000_000, 2, dtype=torch.float16, device=DEVICE)
    result = hipgrad.softmax(x, 1)
    for rows in (slice(0, 999), slice(2**30 - 99, 2**30 + 99), slice(-999, None)):
        assert_accurate(result[rows], aten(False, x[rows], 1))
    del result
    x = x.flatten()[: 2**31 - 1].zero_()
    x[-1] = 16
    total = 2**31 - 2 + math.exp(16)
    result = hipgrad.softmax(x, 0, torch.float32)
    assert result[-1].item() == pytest.approx(math.exp(16) / total, rel=2e-5)
    assert [v.item() * total for v in result[:-1].aminmax()] == pytest.approx([1, 1], rel=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["channels-last", "padded", "reversed"])
def test_input_is_read_in_place(layout):
    x = LAYOUTS[layout](randn(8, 21, 64, 64, dtype=torch.float16))
    assert peak_bytes(lambda: hipgrad.softmax(x, 1, torch.float32), DEVICE) <= 2.1 * x.nbytes


# Bad input.

X = randn(4, 3)
BAD_CALLS = [
    (IndexError, "dim must be in [-2, 1], but is 2", lambda: hipgrad.softmax(X, 2)),
    (RuntimeError, "each dimension once, but is [1, -1]", lambda: hipgrad.softmax(X, (1, -1))),
    (RuntimeError, "at least one dimension", lambda: hipgrad.softmax(X, ())),
    (RuntimeError, "or float64, but is torch.int32", lambda: hipgrad.softmax(X.int(), 1)),
    (RuntimeError, "dtype must be float16", lambda: hipgrad.log_softmax(X, 1, torch.int8)),
    (ValueError, 'but is "quick"', lambda: hipgrad.softmax(X, 1, algo="quick")),
    (RuntimeError, "alpha must be real", lambda: hipgrad.softmax(X, 1, alpha=1j)),
    (ValueError, "beta=2 blends with out", lambda: hipgrad.softmax(X, 1, beta=2)),
    (RuntimeError, "out must have shape", lambda: hipgrad.softmax(X, 1, out=X.T.clone())),
    (
        RuntimeError,
        "out must be on the device of input",
        lambda: hipgrad.softmax(X.to("meta"), 0, out=X),
    ),
    (
        RuntimeError,
        "of input, cpu" if DEVICE == "cpu" else "of input, cuda",
        lambda: hipgrad.softmax(X, 0, out=X.to("meta")),
    ),
    (
        RuntimeError,
        "out must be on the device of output",
        lambda: hipgrad.softmax_backward(*[X.to("meta")] * 2, 0, out=X),
    ),
    (RuntimeError, "out must have dtype", lambda: hipgrad.softmax(X, 1, out=X.half())),
    (RuntimeError, "out overlaps input", lambda: hipgrad.softmax(X[1:], 1, out=X[:-1])),
    (RuntimeError, "overlaps input in", lambda: hipgrad.softmax(X[:, 1:], 1, out=X[:, :-1])),
    (RuntimeError, "input in part", lambda: hipgrad.softmax(X[:3], 1, out=X[:3].T)),
    (RuntimeError, "overlap itself", lambda: hipgrad.softmax(X, 1, out=X[0].clone().expand(4, 3))),
    (RuntimeError, "differentiable", lambda: hipgrad.softmax(X.clone().requires_grad_(), 1, out=X)),
    (RuntimeError, "grad must have shape", lambda: hipgrad.softmax_backward(X[1:], X, 1)),
    (RuntimeError, "grad must have dtype", lambda: hipgrad.softmax_backward(X.half(), X, 1)),
    (RuntimeError, "grad must be on", lambda: hipgrad.softmax_backward(X.to("meta"), X, 1)),
    (
        RuntimeError,
        "input_dtype must be that of output",
        lambda: hipgrad.softmax_backward(X, X, 1, input_dtype=torch.float64),
    ),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[c[1] for c in BAD_CALLS])
def test_bad_input(error, message, call):
    before = X.clone()
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert_same_bits(X, before)
    assert_accurate(hipgrad.softmax(X, 1), aten(False, X, 1))
