"""add, sub, mul and div."""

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
from hipgrad._measure import peak_bytes, step
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    LAYOUTS,
    any_layout,
    assert_accurate,
    assert_same_bits,
    assert_step_accurate,
    hessian_and_products,
    kernels_of,
    opinfo_samples,
    pairwise,
    randn,
    tensor,
)

ops = torch.ops.hipgrad
NAMES = ["add", "sub", "mul", "div"]
every_operation = pytest.mark.parametrize("name", NAMES)


def operand(*shape, dtype=torch.float32):
    """Away from zero, so that it can divide."""
    x = randn(*shape, dtype=dtype)
    return x + 0.5 * x.sign()


def check(name, a, b, grad_layout=lambda grad: grad):
    ours, aten = getattr(hipgrad, name), getattr(torch, name)
    result, expected = ours(a, b), aten(a, b)
    assert result.dtype == expected.dtype
    assert a.dtype != b.dtype or result.stride() == expected.stride()
    # Positive, so that no sum cancels.
    assert_step_accurate(ours, aten, [a, b], lambda grad: grad_layout(grad.abs()))


def positive(*shape, dtype=torch.float32):
    return operand(*shape, dtype=dtype).abs()


# A ragged case for each strategy, and the kernels that it has to reach.
STRATEGIES = {
    "same": ((37, 200), (37, 200), ["elementwise_map"]),
    "ragged": ((37, 201), (37, 201), ["elementwise_map"]),
    "columns": ((301, 328), (328,), ["elementwise_sum", "sum_partials"]),
    "short-columns": ((3, 301, 24), (3, 1, 24), ["elementwise_sum"]),
    "odd-columns": ((67, 301), (301,), ["elementwise_spans"]),
    "narrow": ((5003, 3), (3,), ["elementwise_spans", "sum_partials"]),
    "short-rows": ((301, 24), (301, 1), ["elementwise_sum"]),
    "odd-rows": ((301, 3), (301, 1), ["elementwise_spans"]),
    "long-rows": ((3, 40008), (3, 1), ["elementwise_sum", "sum_partials"]),
    "middle": ((5, 7, 12, 14), (1, 7, 1, 1), ["elementwise_sum"]),
    "odd-middle": ((5, 7, 7, 7), (7, 1, 1), ["elementwise_spans"]),
    "alternating": ((5, 11, 43, 13), (11, 1, 13), ["elementwise_spans"]),
    "scalar": ((), (37, 1001), ["elementwise_spans", "sum_partials"]),
    "short-sums": ((67, 3, 235), (67, 1, 235), ["elementwise_spans"]),
    "short-runs": ((13, 226, 4), (226, 1), ["elementwise_spans"]),
    "tiny-planes": ((301, 3, 2), (301, 1, 2), ["elementwise_spans"]),
    "wide-odd-columns": ((3, 5003), (5003,), ["elementwise_spans"]),
    "outer": ((41, 1), (1, 2200), ["elementwise_two_sums", "sum_partials"]),
    "odd-outer": ((3, 1, 45), (3, 37, 1), ["elementwise_two_sums"]),
    "short-outer": ((701, 1), (1, 8), ["elementwise_two_sums", "sum_partials"]),
    "pairs": ((21, 1, 40), (1, 150, 40), ["elementwise_two_sums", "sum_partials"]),
    "odd-pairs": ((2, 19, 1, 5), (2, 1, 77, 5), ["elementwise_two_sums"]),
    "high-rank": ((2, 1) * 5, (1, 2) * 5, ["elementwise_boxes"]),
}
# The cases that also run with boxes forced, since boxes are the fallback for every sum.
SUMS_IN_BOXES = ["odd-columns", "narrow", "odd-rows", "alternating", "scalar", "outer", "pairs"]
# Single sums that read the incoming gradient alone, and whose rows are no aligned vectors.
ODD_SUMS = {
    "columns": ((67, 301), (301,)),
    "batched-columns": ((3, 701, 19), (3, 1, 19)),
    "rows": ((301, 5), (301, 1)),
    "long-rows": ((7, 1203), (7, 1)),
    "middle": ((9, 11, 37), (11, 1)),
    "half-vectors": ((5, 13, 36), (5, 1, 36)),
}


def operands_of(strategy, dtype=torch.float32):
    return [positive(*shape, dtype=dtype) for shape in STRATEGIES[strategy][:2]]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns"), [(264, 301), (2056, 3), (132, 102), (1000, 13)])
def test_column_sums_join_odd_rows_into_vectors(rows, columns, dtype):
    a, b = randn(rows, columns, dtype=dtype), randn(columns, dtype=dtype)
    for function, plain, inputs in [
        (hipgrad.add, torch.add, [a, b]),
        (hipgrad.sub, torch.sub, [b, a]),
    ]:
        assert "elementwise_sum" in kernels_of(partial(step, function, inputs, a))
        assert_step_accurate(function, plain, inputs, lambda grad: grad + 1)


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_is_reached(strategy):
    a, b = operands_of(strategy)
    launched = kernels_of(lambda: step(hipgrad.mul, [a, b], a * b))
    assert [name for name in STRATEGIES[strategy][2] if name not in launched] == []


@pairwise(strategy=STRATEGIES, name=NAMES[1:], dtype=DTYPES, tiny=BOTH)
def test_strategy(strategy, name, dtype, tiny):
    a, b = operands_of(strategy, dtype)
    check(name, a, b)
    check(name, b, a)


@pytest.mark.kernels
@pairwise(strategy=SUMS_IN_BOXES, dtype=DTYPES)
def test_strategy_of_boxes_for_sums(strategy, dtype):
    a, b = operands_of(strategy, dtype)
    with tuned({"elementwise.strategy": "boxes"}):
        assert "elementwise_boxes" in kernels_of(partial(step, hipgrad.div, [a, b], a * b))
        check("div", a, b)


@pytest.mark.kernels
@pairwise(name=NAMES[1:], dtype=DTYPES[:-1], threads=[64, 256], tiny=BOTH)
def test_spans_of_any_pattern_are_exact(name, dtype, threads, tiny):
    """Small integers leave no rounding error to hide a lost or a repeated term."""
    rng = random.Random(f"{name} {dtype} {threads}")
    ours, reached = getattr(hipgrad, name), 0
    for _ in range(12):
        shape = [rng.choice([2, 3, 4, 9, 19]) for _ in range(rng.randint(0, 3))]
        shape.insert(rng.randint(0, len(shape)), rng.randint(8, 40000 // math.prod(shape) + 8))
        shapes = rng.sample([shape, [rng.choice([1, size]) for size in shape]], 2)
        inputs = [torch.randint(1, 3, each).to(DEVICE, dtype) for each in shapes]
        grad = torch.randint(-2, 3, shape).to(DEVICE, dtype)
        expected = step(getattr(torch, name), [x.double() for x in inputs], grad.double())
        with tuned({"elementwise.strategy": "spans", "elementwise.span_threads": threads}):
            reached += "spans" in kernels_of(partial(step, ours, inputs, grad))
            for found, wanted in zip(step(ours, inputs, grad), expected, strict=True):
                assert torch.equal(found, wanted.to(dtype)), shapes
    assert reached > 0


@pytest.mark.parametrize("dtype", DTYPES[:-1])
@pytest.mark.parametrize("shape", [(37, 1003), (2003, 7), (5, 9001)])
def test_a_nan_stays_in_its_own_sum(shape, dtype):
    a, b = positive(*shape, dtype=dtype), positive(shape[0], 1, dtype=dtype)
    a[::2] = math.nan
    grad = torch.ones_like(a).masked_fill(a.isnan(), math.inf)
    of_b = step(hipgrad.mul, [a, b], grad)[2]
    assert of_b[::2].isnan().all()
    assert_accurate(of_b[1::2], a[1::2].double().sum(1, True))


@pytest.mark.kernels
def test_two_split_sums_share_their_last_launch():
    a, b = positive(701, 1), positive(1, 2200)
    assert kernels_of(partial(step, hipgrad.mul, [a, b], a * b)).count("sum_partials") == 1
    check("mul", a, b)


@pytest.mark.kernels
@pairwise(name=ODD_SUMS, dtype=DTYPES, layout=LAYOUTS, tiny=BOTH)
def test_one_sum_of_odd_rows(name, dtype, layout, tiny):
    full, summed = (randn(*shape, dtype=dtype) for shape in ODD_SUMS[name])
    with tuned({"elementwise.strategy": "two_sums"}):
        assert "two_sums" in kernels_of(partial(step, hipgrad.add, [full, summed], full))
        for inputs in [full, summed], [summed, full]:
            assert_step_accurate(hipgrad.add, torch.add, inputs, lambda g: LAYOUTS[layout](g + 1))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_a_forced_single_sum_into_a_wider_scalar(dtype):
    x, scalar = randn(201, dtype=dtype), randn(dtype=torch.float64)
    with tuned({"elementwise.strategy": "two_sums"}):
        found = step(hipgrad.add, [x, scalar], torch.ones_like(x))[2]
    assert (found.dtype, found.item()) == (torch.float64, 201)


@pytest.mark.kernels
@pairwise(
    shapes=[
        [(1031, 1), (40,)],
        [(1, 301), (203, 1)],
        [(19, 1, 67, 9), (19, 11, 67, 1)],
        [(3, 5008), (5008,)],
    ],
    vectors=[2, 3, 16],
    dtype=DTYPES[:-1],
)
def test_a_thread_takes_any_number_of_vectors(shapes, vectors, dtype):
    a, b = (positive(*shape, dtype=dtype) for shape in shapes)
    with tuned({"elementwise.map_vectors": vectors, "elementwise.map_blocks_per_unit": 0}):
        assert hipgrad.explain(hipgrad.mul, a, b).launches[0].lanes > 1
        assert_same_bits(hipgrad.mul(a, b), a * b)
        check("div", b, a)


@pytest.mark.parametrize("strategy", ["same", "columns", "odd-columns", "outer", "odd-outer"])
@pytest.mark.parametrize(("scale", "grad"), [(1e-39, 1e-30), (1e38, 1e30), (1e-20, 1e-20)])
def test_divisors_at_the_ends_of_the_range(scale, grad, strategy):
    a, b = (x.clamp(0.5, 3) for x in operands_of(strategy))
    # The numerator keeps a / b / b in range, as torch's own formula needs.
    inputs = [a * min(scale * 1e-2, scale**2 * 1e36), b * scale]
    assert_step_accurate(hipgrad.div, torch.div, inputs, lambda values: grad * values.abs())


@every_operation
@pytest.mark.parametrize("sizes", [(3, 2, 5, 8), (4, 4, 4, 3)])
def test_every_broadcast_pattern_up_to_rank_4(sizes, name):
    for rank in range(5):
        for pattern in itertools.product([(1, 1), (1, 0), (0, 1), (0, 0)], repeat=rank):
            a, b = (
                [
                    size if has[side] else 1
                    for size, has in zip(sizes[4 - rank :], pattern, strict=True)
                ]
                for side in (0, 1)
            )
            check(name, positive(*a), positive(*b[1:] if b[:1] == [1] else b))


@pairwise(
    strategy=["same", "ragged", "columns", "narrow", "middle", "pairs"],
    layout=LAYOUTS,
    dtype=[torch.float16, torch.float32],
)
def test_layout(strategy, layout, dtype):
    a, b = operands_of(strategy, dtype)
    check("div", LAYOUTS[layout](a), b)
    check("div", a, LAYOUTS[layout](b), grad_layout=LAYOUTS[layout])


@pairwise(rows=[2, 3, 5], length=[2, 3, 7, 9, 13], dtype=DTYPES)
def test_vectors_that_cross_rows_and_planes(rows, length, dtype):
    a = positive(2, 11, rows, length, dtype=dtype)
    for shape in [(11, 1, length), (2, 1, rows, 1), (length,)]:
        b = positive(*shape, dtype=dtype)
        assert_same_bits(hipgrad.mul(a, b), a * b)
        leaf = a.detach().requires_grad_()
        assert_same_bits(torch.autograd.grad(hipgrad.mul(leaf, b), leaf, a)[0], a * b)


@pytest.mark.parametrize(
    "shapes", [[(300, 260), (300, 260)], [(300, 260), (260,)], [(300, 1), (260,)]], ids=str
)
def test_large_operands_in_different_orders(shapes):
    a, b = (positive(*shape) for shape in shapes)
    check("div", a, LAYOUTS["reversed"](b), grad_layout=LAYOUTS["reversed"])
    check("div", b, LAYOUTS["reversed"](a))


@given(st.data())
def test_any_shape_layout_and_types(data):
    sizes = data.draw(st.lists(st.sampled_from([2, 3, 8, 16, 21]), max_size=4))
    torch.manual_seed(sum(sizes))
    operands = []
    for _ in range(2):
        shape = [data.draw(st.sampled_from([size, 1])) for size in sizes]
        shape = shape[data.draw(st.integers(0, len(shape))) :]
        dtype = data.draw(st.sampled_from(DTYPES))
        operands.append(data.draw(any_layout(positive(*shape, dtype=dtype))))
    name = data.draw(st.sampled_from(["add", "mul", "div"]))
    check_mixed(name, *operands, grad_layout=lambda grad: data.draw(any_layout(grad)))


@pairwise(name=NAMES, dtype=DTYPES[:3])
def test_single_element_with_a_wider_number(name, dtype):
    check_mixed(name, positive(dtype=torch.float64), positive(1, dtype=dtype))


def check_mixed(name, a, b, grad_layout=lambda grad: grad):
    """A gradient is as accurate as the narrower of its own type and the result's."""
    dtype = torch.result_type(a, b)
    grad = grad_layout(positive(*torch.broadcast_shapes(a.shape, b.shape), dtype=dtype))
    actual = step(getattr(hipgrad, name), [a, b], grad)
    expected = step(getattr(torch, name), [a.double(), b.double()], grad)
    assert [x.dtype for x in actual] == [dtype, a.dtype, b.dtype]
    for found, reference in zip(actual, expected, strict=True):
        too_wide = found.dtype == torch.float64 and dtype != torch.float64
        assert_accurate(found.float() if too_wide else found, reference)


@pytest.mark.parametrize("strategy", ["same", "ragged", "columns", "narrow", "scalar", "pairs"])
@pytest.mark.parametrize("dtypes", list(itertools.permutations(DTYPES, 2)), ids=str)
def test_mixed_types(dtypes, strategy):
    a, b = (x.to(dtype) for x, dtype in zip(operands_of(strategy), dtypes, strict=True))
    check_mixed("mul", a, b)


@pairwise(strategy=STRATEGIES, dtype=[torch.float16, torch.float32])
def test_any_byte_of_a_bool_but_0_counts_as_1(strategy, dtype):
    x, other = operands_of(strategy, dtype)
    flags = torch.randint(4, other.shape, device=DEVICE).byte() * 67
    grad = torch.randn_like(x * other)
    masks = (flags.view(torch.bool), flags != 0)
    actual, expected = (step(partial(hipgrad.mul, other=mask), [x], grad) for mask in masks)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mask_type", [torch.bool, torch.uint8, torch.int8, torch.int64])
@pytest.mark.parametrize("shape", [(9, 40), (40,), (9, 1), ()])
@pytest.mark.parametrize("dtype", DTYPES)
def test_mask(dtype, shape, mask_type):
    mask = (2 * randn(*shape)).round().long().to(mask_type)
    x, grad = randn(9, 40, dtype=dtype), randn(9, 40, dtype=dtype)
    for function in (lambda m, x: m.mul(x, mask), lambda m, x: m.add(mask, x)):
        actual, expected = (step(partial(function, m), [x], grad) for m in (hipgrad, torch))
        torch.testing.assert_close(actual, expected)


@pairwise(number=[3, -0.1, torch.tensor(0.3, dtype=torch.float64)], dtype=DTYPES, name=NAMES)
def test_numbers(number, dtype, name):
    ours, aten, x = getattr(hipgrad, name), getattr(torch, name), operand(5, 9, dtype=dtype)
    assert ours(x, number).dtype == ours(number, x).dtype == dtype
    exact = torch.as_tensor(number, dtype=torch.float64)
    assert_step_accurate(lambda x: ours(x, number), lambda x: aten(x, exact), [x])
    assert_step_accurate(lambda x: ours(number, x), lambda x: aten(exact, x), [x])


def test_two_numbers():
    assert_same_bits(hipgrad.div(3, 2.0), torch.tensor(1.5))


def test_a_number_is_not_rounded_to_half():
    x = tensor([1e-3, -2e-4], torch.float16)
    assert_accurate(hipgrad.mul(x, 1e5), x.double() * 1e5)
    assert_accurate(hipgrad.mul(x, tensor(1e5)), x.double() * 1e5)


def test_gradient_of_a_cpu_number_is_on_the_cpu():
    x, scale = positive(5, 9), torch.tensor(2.0, requires_grad=True)
    hipgrad.mul(scale, x).sum().backward()
    torch.testing.assert_close(scale.grad, x.sum().cpu())


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("alpha", [0, 1, -1, 2.5])
def test_alpha(name, alpha):
    ours, aten = (partial(getattr(m, name), alpha=alpha) for m in (hipgrad, torch))
    assert_step_accurate(ours, aten, [randn(5, 20), randn(5, 20)])
    assert_step_accurate(ours, aten, [randn(20), randn(5, 20)])


@every_operation
@pytest.mark.parametrize(
    ("small", "axis"), [((4,), 0), ((4,), 1), ((4, 4), 0), ((4,), -1), ((), 1)]
)
def test_axis(small, axis, name):
    ours, aten = partial(getattr(hipgrad, name), axis=axis), getattr(torch, name)
    aligned = small if axis == -1 else small + (1,) * (3 - axis - len(small))
    x, w = positive(4, 4, 4), positive(*small)
    assert_step_accurate(ours, lambda x, w: aten(x, w.view(aligned)), [x, w], torch.abs)
    assert_step_accurate(ours, lambda w, x: aten(w.view(aligned), x), [w, x], torch.abs)


@pytest.mark.parametrize("place", [0, -2, -1])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dominant_value_is_not_lost(strategy, place):
    def plant(grad):
        grad.view(-1)[place] = 1e6
        return grad

    check("mul", *operands_of(strategy), grad_layout=plant)


@pytest.mark.parametrize("tiny", BOTH)
def test_long_sums_do_not_drift(tiny):
    grad = torch.full((2**20,), 0.1, device=DEVICE)
    _, _, total = step(hipgrad.add, [grad, tensor([0])], grad)
    assert_accurate(total, grad.double().sum(0, True))


@every_operation
def test_opinfo_samples(name):
    for sample in opinfo_samples(name, torch.float32):
        if sample.kwargs.pop("rounding_mode", None) is None:
            arguments = (sample.input, *sample.args)
            actual, expected = (
                getattr(m, name)(*arguments, **sample.kwargs) for m in (hipgrad, torch)
            )
            torch.testing.assert_close(actual, expected, equal_nan=True)


@every_operation
@pytest.mark.parametrize(
    "shapes", [[(3, 1, 2), (3, 4, 2)], [(3, 1), (1, 3)], [(2,), (2,)]], ids=str
)
def test_gradcheck(shapes, name):
    function = getattr(hipgrad, name)
    a, b = (operand(*shape, dtype=torch.float64).requires_grad_() for shape in shapes)
    for call, inputs in [
        (function, (a, b)),
        (partial(function, 2.0), (b,)),
        (function, (a.detach(), b)),
    ]:
        assert gradcheck(call, inputs, check_forward_ad=True)
        assert gradgradcheck(call, inputs, check_fwd_over_rev=True)


@every_operation
def test_hessian_products(name):
    inputs = tuple(operand(*shape, dtype=torch.float64) for shape in [(3, 1), (4,)])
    directions = tuple(map(torch.randn_like, inputs))

    def derivatives(function):
        def loss(a, b):
            return function(a, b).sin().sum() + function(a, a).square().sum()

        return hessian_and_products(loss, inputs, directions)

    torch.testing.assert_close(
        derivatives(getattr(hipgrad, name)), derivatives(getattr(torch, name))
    )


def test_opcheck():
    x = LAYOUTS["channels-last"](operand(2, 3, 4, 5, dtype=torch.bfloat16)).requires_grad_()
    w = operand(3).requires_grad_()
    torch.library.opcheck(ops.mul.default, (x, w), {"axis": 1})
    torch.library.opcheck(ops.sub.Scalar, (x, 2), {"alpha": 3})
    torch.library.opcheck(ops.div.Scalar_Tensor, (2.0, w))
    torch.library.opcheck(ops._binary, (x, x, 0, "div", 1.0, x.dtype))
    shapes, dtypes = (x.shape, x.shape), (x.dtype, None)
    backward = (x.detach(), x.detach(), x.detach(), 0, "div", 1.0, *shapes, *dtypes, [0, 2, 3, 1])
    torch.library.opcheck(ops._binary_backward, backward)


def test_incoming_gradient_is_passed_on():
    grad = randn(5, 8)
    _, first, second = step(hipgrad.add, [randn(5, 8), randn(5, 8)], grad)
    assert first.data_ptr() == second.data_ptr() == grad.data_ptr()


@pytest.mark.parametrize(
    ("name", "needs", "saved"),
    [
        ("add", (True, True), ""),
        ("mul", (True, False), "b"),
        ("mul", (False, True), "a"),
        ("div", (True, False), "b"),
        ("div", (False, True), "ab"),
    ],
)
def test_only_needed_operands_are_saved(name, needs, saved):
    a, b = (operand(size, 1).requires_grad_(need) for size, need in zip((3, 1), needs, strict=True))
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(len(x)) or x, lambda x: x):
        getattr(hipgrad, name)(a, b)
    assert "".join("a" if size == 3 else "b" for size in seen) == saved


# Hard inputs.


@every_operation
def test_empty_beside_non_empty(name):
    result, _, gradient = step(getattr(hipgrad, name), [randn(300, 0), operand(1)], randn(300, 0))
    assert result.shape == (300, 0)
    assert gradient.tolist() == [0]


@given(st.data())
def test_strides_are_torchs(data):
    sizes = data.draw(st.lists(st.integers(1, 3), max_size=5))
    for _ in range(5):
        shapes = [[data.draw(st.sampled_from([size, size, 1])) for size in sizes] for _ in range(2)]
        a, b = (data.draw(any_layout(randn(*shape))) for shape in shapes)
        assert hipgrad.mul(a, b).stride() == (a * b).stride()


def test_channels_last_with_a_dimension_of_one():
    x = positive(1, 2, 1, 5).contiguous(memory_format=torch.channels_last)
    check("add", x, positive(2, 1, 1))


def test_an_operand_with_itself():
    x = randn(7, 9)
    assert_same_bits(step(lambda x: hipgrad.mul(x, x), [x], torch.ones_like(x))[1], 2 * x)


@pytest.mark.parametrize(("a", "b"), [(1e30, 1e25), (1e-30, 1e-25), (3e38, 2e38), (1e-39, 1e-38)])
def test_division_gradient_stays_in_range(a, b):
    check("div", tensor([a]), tensor([b]), grad_layout=torch.ones_like)


@every_operation
def test_non_finite_values(name):
    values = tensor([0, -1, math.inf, -math.inf, math.nan])
    check(name, values[:, None].repeat(1, 5), values.repeat(5, 1))


@pytest.mark.large(20)
def test_more_than_two_billion_elements():
    x = torch.ones(2**21 + 1, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = 2**21
    w = positive(1024, dtype=torch.bfloat16)
    result, of_x, of_w = step(hipgrad.mul, [x, w], x[:1].expand(x.shape))
    assert torch.equal(result[[0, -2, -1]], x[[0, -2, -1]] * w)
    assert torch.equal(of_x[[0, -1]], w.expand(2, -1))
    assert (of_w == 2**22).all()


@pytest.mark.large(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shapes",
    [
        [(16384, 4096), (4096,)],
        [(64, 256, 56, 56), (64, 256, 1, 1)],
        [(64, 256, 56, 56), (1, 256, 1, 1)],
        [(16384, 4096), (16384, 1)],
        [(512, 1, 256), (1, 512, 256)],
        [(16777216, 3), (3,)],
    ],
    ids=str,
)
def test_workspace_is_under_5_percent(shapes, dtype):
    a, b = (torch.ones(s, dtype=dtype, device=DEVICE, requires_grad=True) for s in shapes)
    result = hipgrad.mul(a, b)
    peak = peak_bytes(lambda: torch.autograd.grad(result, (a, b), result.detach()), DEVICE)
    assert peak - a.nbytes - b.nbytes < 0.05 * result.nbytes


# Bad input.

X = randn(4, 3)
BAD_CALLS = {
    "must broadcast, but have shapes [4, 3] and [4]": lambda: hipgrad.add(X, X[:, 0]),
    "axis must be -1 or in [0, 1]": lambda: hipgrad.mul(X, X[0], axis=2),
    "dimensions, but is -2": lambda: hipgrad.mul(X, X[0], axis=-2),
    "float32 or float64, but is torch.int64": lambda: hipgrad.div(X.long(), X.long()),
    "other must be float16": lambda: hipgrad.sub(X, X.to(torch.complex64)),
    "alpha must be within the range of float32": lambda: hipgrad.add(X, X, alpha=1e40),
    "a number must be real": lambda: hipgrad.mul(X, 1j),
    "other must be on the device of input": lambda: hipgrad.mul(X, X.to("meta")),
    "must be a dense tensor": lambda: hipgrad.mul(X.to_sparse(), X),
    "overflow": lambda: hipgrad.mul(X[:1, :1].expand(2**40, 1), X[:1, :1].expand(1, 2**40)),
    "there is no operation pow": lambda: ops._binary(X, X, 0, "pow", 1, X.dtype),
    "both are None": lambda: ops._binary(None, None, 0, "mul", 1, X.dtype),
    "must fit the result's type": lambda: ops._binary(X, X, 0, "mul", 1, torch.float16),
    "must broadcast to grad's shape": lambda: ops._binary_backward(
        X, X, X.T, 0, "mul", 1, X.shape, [], X.dtype, None, []
    ),
    "order must name each": lambda: ops._binary_backward(
        X, X, X, 0, "mul", 1, X.shape, [], X.dtype, None, [0, 0]
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        BAD_CALLS[message]()
    assert_same_bits(hipgrad.add(X, X), X + X)
