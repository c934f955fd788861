"""vmap, torch.func and forward mode."""

import itertools
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import hipgrad
from calls import CALLS, every_call, loss_of
from support import randn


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
    with pytest.raises(RuntimeError, match="need 2 dimensions"):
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


@pytest.mark.parametrize("name", CALLS)
def test_nested_grad_is_right_or_raises(name):
    call = CALLS[name]
    first, *others = call.inputs(dtype=torch.float64)
    hessian = func.jacrev(func.grad(loss_of(call.ours)))
    if "dist" in name:
        with pytest.raises(NotImplementedError, match="second derivatives"):
            hessian(first, *others)
    else:
        assert_close(
            hessian(first, *others), func.jacrev(func.grad(loss_of(call.aten)))(first, *others)
        )


@every_call
def test_forward_mode_never_drops_a_tangent(call):
    inputs = call.inputs()
    for index, x in enumerate(inputs):

        def of_one(x, index=index):
            return call.ours(*inputs[:index], x, *inputs[index + 1 :])

        with pytest.raises((RuntimeError, NotImplementedError), match="jvp"):
            func.jvp(of_one, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
            of_one(forward_ad.make_dual(x, x))


@every_call
def test_vectorized_jacobian(call):
    inputs = tuple(call.inputs())
    assert_close(
        functional.jacobian(call.ours, inputs, vectorize=True),
        functional.jacobian(call.aten, inputs),
    )
