"""explain()."""

import pytest
import torch

import hipgrad
from calls import every_call
from hipgrad._tuning import tuned
from support import EMULATED, ON_GPU, assert_same_bits, randn, routing


@every_call
def test_every_function_and_its_backward(call):
    inputs = [x.requires_grad_() for x in call.inputs()]
    found = hipgrad.explain(call.ours, *inputs)
    assert found.launches
    assert found.backward.launches
    assert (found.strategy == "aten") == (not ON_GPU and not EMULATED)
    assert str(found).startswith(found.strategy)
    assert f"backward: {found.backward.strategy}" in str(found)
    assert all(x.grad is None for x in inputs)
    assert hipgrad.explain(call.ours, *(x.detach() for x in inputs)).backward is None


def test_nothing_is_written():
    x, out = randn(3, 4), randn(3, 4)
    before = out.clone()
    hipgrad.explain(hipgrad.softmax, x, 1, out=out)
    assert_same_bits(out, before)


def test_code_that_goes_on_with_the_results():
    def vote(x, labels):
        votes = labels[hipgrad.knn(x, x, 3)[1]]
        return labels[hipgrad.reorder(votes, (1, 0))], hipgrad.softmax(x, 1).multinomial(1)

    x = randn(40, 5)
    assert len(hipgrad.explain(vote, x, torch.arange(40, device=x.device)).launches) >= 3
    torch.testing.assert_close(hipgrad.softmax(x, 1), x.softmax(1))


@pytest.mark.kernels
def test_routed_calls_still_give_their_results():
    x, copy = randn(4, 5), randn(5, 4)
    with routing("copy_"):
        assert "reorder" in hipgrad.explain(copy.copy_, x.T).strategy
    assert_same_bits(copy, x.T)


def test_an_error_ends_the_dry_run():
    x = randn(3, 4)
    with pytest.raises(IndexError):
        hipgrad.explain(hipgrad.softmax, x, 2)
    torch.testing.assert_close(hipgrad.softmax(x, 1), x.softmax(1))


@pytest.mark.kernels
def test_a_split_sum():
    with tuned({"gemm.strategy": "tiles"}):
        found = hipgrad.explain(hipgrad.bmm, randn(1, 40, 4096), randn(1, 4096, 33), algo="hip")
    product, _ = found.launches
    assert found.strategy == "gemm_tiles + sum_partials"
    assert found.workspace_bytes == product.blocks * 40 * 33 * 4
    assert f"{product.blocks} blocks of {product.threads} threads" in str(found)


@pytest.mark.kernels
def test_work_that_goes_to_a_library_or_nowhere():
    x = randn(1, 8, 8)
    assert hipgrad.explain(hipgrad.bmm, x, x, algo="blas").strategy == "blas"
    assert hipgrad.explain(hipgrad.pdist, x[:, :1]).strategy == "none"
