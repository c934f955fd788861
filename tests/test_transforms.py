"""Every mode of differentiation, and vmap, through every public function."""

import itertools
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.testing import assert_close

import hipgrad
from calls import every_call, loss_of
from support import DEVICE, assert_accurate, randn


def looped(function, inputs, dims):
    def one(i):
        return function(
            *(x if d is None else x.select(d, i) for x, d in zip(inputs, dims, strict=True))
        )

    return torch.stack([one(i) for i in range(3)])


@every_call
def test_vmap(call):
    single, batch = call.inputs(), call.inputs(3)
    for dims in itertools.product([0, -1, None], repeat=len(single)):
        if any(dim is not None for dim in dims):
            inputs = [
                x if d is None else xs.movedim(0, d)
                for x, xs, d in zip(single, batch, dims, strict=True)
            ]
            assert_close(torch.vmap(call.ours, dims)(*inputs), looped(call.aten, inputs, dims))


def test_vmap_has_real_rules_for_torch_ops():
    x = randn(3, 4, 5)
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        assert_close(
            torch.vmap(torch.vmap(lambda x: torch.ops.hipgrad.softmax(x, 0)))(x), x.softmax(2)
        )
        assert_close(torch.vmap(torch.ops.hipgrad.pdist)(x), hipgrad.pdist(x))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def test_vmap_over_single_numbers():
    x, scales = randn(3, 4, dtype=torch.float16), randn(3)
    assert torch.vmap(hipgrad.mul)(x, scales).dtype == torch.float16
    assert torch.vmap(partial(hipgrad.softmax, dim=0))(scales).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        torch.vmap(hipgrad.pdist)(x)
    with pytest.raises(IndexError, match="dim must be in"):
        torch.vmap(partial(hipgrad.softmax, dim=-2))(x)


@every_call
def test_grad_and_jacrev(call):
    inputs, batch = call.inputs(dtype=torch.float64), call.inputs(3, dtype=torch.float64)
    every = tuple(range(len(inputs)))

    def expected(inputs):
        return functional.jacobian(loss_of(call.aten), tuple(inputs))

    gradient = func.grad(loss_of(call.ours), every)
    assert_close(gradient(*inputs), expected(inputs))
    each = tuple(map(torch.stack, zip(*map(expected, zip(*batch, strict=True)), strict=True)))
    assert_close(torch.vmap(gradient)(*batch), each)
    assert_close(func.grad(loss_of(torch.vmap(call.ours)), every)(*batch), each)
    assert_close(
        func.jacrev(call.ours, every)(*inputs), functional.jacobian(call.aten, tuple(inputs))
    )


def test_an_unread_bias_has_no_gradient():
    a, b, bias = randn(2, 3, 4), randn(2, 4, 5), randn(5)
    _, pull_back = func.vjp(lambda bias: hipgrad.baddbmm(bias, a, b, beta=0), bias)
    assert torch.equal(pull_back(randn(2, 3, 5) * torch.nan)[0], torch.zeros_like(bias))


def test_grad_of_half_distances_uses_unrounded_ones():
    x = randn(9, 40, dtype=torch.bfloat16)
    loss = loss_of(partial(hipgrad.pdist, p=torch.inf))
    assert_close(func.grad(loss)(x), functional.jacobian(loss, x))


@every_call
def test_gradcheck(call):
    inputs = [x.requires_grad_() for x in call.inputs(dtype=torch.float64)]
    modes = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        call.ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **modes
    )
    assert gradgradcheck(call.ours, inputs, check_fwd_over_rev=True, **modes)


@every_call
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_second_derivatives_in_every_order(inner, outer, call):
    inputs = call.inputs(dtype=torch.float64)
    every = tuple(range(len(inputs)))
    expected = functional.hessian(loss_of(call.formula or call.aten), tuple(inputs))
    assert_close(outer(inner(loss_of(call.ours), every), every)(*inputs), expected)


@every_call
def test_vectorized_hessian(call):
    inputs = tuple(call.inputs(dtype=torch.float64))
    expected = functional.hessian(loss_of(call.formula or call.aten), inputs)
    for strategy in ("reverse-mode", "forward-mode"):
        options = {"vectorize": True, "outer_jacobian_strategy": strategy}
        assert_close(functional.hessian(loss_of(call.ours), inputs, **options), expected)


@every_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tangent_of_each_input_alone(dtype, call):
    inputs = call.inputs(dtype=dtype)
    for index, x in enumerate(inputs):

        def of_one(function, x, index=index):
            return function(*(x if i == index else y.to(x.dtype) for i, y in enumerate(inputs)))

        tangent = torch.randn_like(x)
        reference = partial(of_one, call.formula or call.aten)
        expected = func.jvp(reference, (x.double(),), (tangent.double(),))[1]
        result, found = func.jvp(partial(of_one, call.ours), (x,), (tangent,))
        if call.tangent:
            expected = call.tangent(result.double(), tangent.double())
        assert found.dtype == dtype
        assert_accurate(found.flatten(), expected.flatten())
        with forward_ad.dual_level():
            dual = of_one(call.ours, forward_ad.make_dual(x, tangent))
            assert torch.equal(forward_ad.unpack_dual(dual).tangent, found)


@every_call
def test_vmap_over_a_backward(call):
    inputs = [x.requires_grad_() for x in call.inputs(dtype=torch.float64)]
    grads = randn(2, 3, *call.aten(*inputs).shape, dtype=torch.float64)
    ours, aten = (
        partial(torch.autograd.grad, function(*inputs), inputs, retain_graph=True)
        for function in (call.ours, call.aten)
    )
    each = zip(*map(aten, grads.flatten(0, 1)), strict=True)
    expected = tuple(torch.stack(parts).unflatten(0, (2, 3)) for parts in each)
    assert_close(torch.vmap(torch.vmap(ours))(grads), expected)


def test_vmap_over_a_backward_with_a_wide_number():
    x = (1e-3 * randn(4)).half().requires_grad_()
    scale = torch.tensor(1e5, dtype=torch.float64, requires_grad=True)
    pull = partial(torch.autograd.grad, hipgrad.mul(x, scale), [x, scale], retain_graph=True)
    grads = (1e-2 * randn(3, 4)).half()
    expected = tuple(map(torch.stack, zip(*map(pull, grads), strict=True)))
    assert_close(torch.vmap(pull)(grads), expected)


def test_vmap_keeps_autocast():
    x = randn(3, 4, 5, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.vmap(hipgrad.pdist)(x).dtype == torch.float32


def test_transforms_reach_torch_ops():
    x = randn(4, 5, dtype=torch.float64)
    ours, aten = (loss_of(partial(f, dim=1)) for f in (torch.ops.hipgrad.softmax, torch.softmax))
    assert_close(func.hessian(ours)(x), func.hessian(aten)(x))


def test_third_derivative_of_a_distance_raises_in_forward_mode():
    with pytest.raises(NotImplementedError, match="third derivative"):
        func.jacfwd(func.hessian(loss_of(hipgrad.pdist)))(randn(3, 2))
    with pytest.raises(NotImplementedError, match="third derivative"):
        func.jacfwd(func.jacfwd(func.jacfwd(hipgrad.pdist)))(randn(3, 2))


@every_call
def test_compiled_autograd(call):
    """The second round has other inputs, and must not get the first one's gradients."""
    torch.compiler.reset()
    for _ in range(2):
        inputs = [x.requires_grad_() for x in call.inputs(dtype=torch.float64)]
        expected = torch.autograd.grad(loss_of(call.aten)(*inputs), inputs)
        loss = loss_of(call.ours)(*inputs)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert_close(tuple(x.grad for x in inputs), expected)


@every_call
def test_vectorized_jacobian(call):
    inputs = tuple(call.inputs())
    assert_close(
        functional.jacobian(call.ours, inputs, vectorize=True),
        functional.jacobian(call.aten, inputs),
    )
