"""What csrc/common/torch_internals.h relies on in PyTorch. Look here first after an upgrade."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import hipgrad
from support import kernels_of, randn


def square(x):
    return hipgrad.mul(x, x)


def test_tangents_live_at_level_zero():
    x = randn(3)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(square(forward_ad.make_dual(x, x))).tangent, 2 * x * x)


def test_a_cpp_function_records_each_level_of_torch_func_alone():
    x = randn()
    assert_close(func.grad(func.grad(lambda x: square(square(x))))(x), 12 * x * x)


def test_tensors_saved_after_apply_pass_through_hooks_and_version_checks():
    x, seen = randn(3).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t, lambda t: t):
        hipgrad.softmax(x, 0)
    assert seen == [x.shape]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hipgrad.softmax(x, 0).add_(1).sum().backward()


def test_a_saved_result_keeps_its_tangent():
    x, tangent, grad = randn(3).requires_grad_(), randn(3), randn(3)

    def second(softmax):
        with forward_ad.dual_level():
            (first,) = torch.autograd.grad(softmax(forward_ad.make_dual(x, tangent), 0), x, grad)
            return forward_ad.unpack_dual(first).tangent

    assert_close(second(hipgrad.softmax), second(torch.softmax))


@pytest.mark.parametrize("vmap", [torch.vmap, torch._vmap_internals._vmap], ids=["func", "legacy"])
def test_vmap_levels_are_unwrapped_from_the_innermost(vmap):
    a, b = randn(2, 4), randn(3, 4)
    assert_close(vmap(lambda x: vmap(lambda y: hipgrad.sub(x, y))(b))(a), a[:, None] - b)
    assert_close(vmap(lambda x: vmap(lambda y: square(x) - y)(b))(a), a[:, None] ** 2 - b)


@pytest.mark.kernels
def test_an_overridden_kernel_can_still_be_called():
    x = randn(1, 2, 2).to(torch.complex64)
    expected = torch.baddbmm(x, x, x)
    with hipgrad.enable():
        assert_close(torch.baddbmm(x, x, x), expected)


@pytest.mark.kernels
def test_a_dispatch_mode_shows_in_the_dispatch_keys():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    x, seen = randn(4, 3).requires_grad_(), []
    with hipgrad.enable():
        assert kernels_of(lambda: torch.pdist(x))
        with Watcher():
            torch.pdist(x).sum().backward()
    assert set(seen) == {"aten"}


@pytest.mark.gpu
def test_the_current_stream_is_the_one_that_python_set():
    """A launch on any other stream would not be captured."""
    x, graph = randn(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = square(x)
    x.fill_(3)
    graph.replay()
    assert result.tolist() == [9] * 3
