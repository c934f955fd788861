"""enable() with its options, disable(), is_enabled() and routing_report()."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hipgrad
from hipgrad import _routing
from support import DEVICE, emulating, kernels_of, randn

pytestmark = pytest.mark.kernels


def outcomes():
    return {(row.function, row.reason): row.calls for row in hipgrad.routing_report().rows}


def test_nests_and_holds_for_every_thread():
    def routed():
        """Only hipgrad takes these distances."""
        x = randn(3, 2, dtype=torch.float16)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.pdist, x).exception() is None

    assert not hipgrad.is_enabled()
    hipgrad.enable()
    with hipgrad.enable(only="softmax"):
        assert not routed()
    assert hipgrad.is_enabled()
    assert routed()
    hipgrad.disable()
    hipgrad.disable()
    assert not hipgrad.is_enabled()
    assert not routed()


def test_only():
    x = randn(4, 5)
    with hipgrad.enable(only=["cdist", "log_softmax"]):
        assert kernels_of(lambda: x.log_softmax(0))
        assert not kernels_of(lambda: x.softmax(0))
    with pytest.raises(ValueError, match=r"only takes any of .* but has \['relu'\]"):
        hipgrad.enable(only=["relu"])
    assert not hipgrad.is_enabled()


def test_the_report_has_each_outcome():
    small, large = randn(4, 5), torch.zeros(2048 if DEVICE == "cuda" else 64, 2048, device=DEVICE)
    z, wide = randn(2, 3, 3).to(torch.complex64), randn(30, 300, dtype=torch.float64)
    with emulating(tiny=True), hipgrad.enable(only=["div", "baddbmm", "cdist"]):
        for a, b in [(small, small[0]), (large, large), (large, large[0]), (large, large[1])]:
            a / b
        torch.baddbmm(z, z, z)
        assert not kernels_of(lambda: torch.cdist(wide, wide))
    assert outcomes() == {
        ("div", ""): 2,
        ("div", "too small to gain"): 1,
        ("div", "ATen is as fast for this layout or shape"): 1,
        ("cdist", "ATen is as fast for this layout or shape"): 1,
        ("baddbmm", "types, devices or arguments that the kernels do not take"): 1,
    }
    assert "aten::div.Tensor" in hipgrad.routing_report()


@pytest.mark.parametrize("faster", [False, True])
def test_benchmark_times_each_problem_once(faster, monkeypatch):
    def referee(ours, atens, device):
        launched.append((bool(kernels_of(ours)), bool(kernels_of(atens))))
        return faster

    launched = []
    monkeypatch.setattr(_routing, "is_faster", referee)
    with hipgrad.enable(only="softmax", benchmark=True):
        for rows in (11, 11, 12):
            randn(rows + 2 * faster, 7).softmax(0)
    assert launched == [(True, False)] * 2
    assert outcomes() == {("softmax", "" if faster else "ATen was timed faster"): 3}


def test_benchmark_keeps_results():
    x = randn(17, 9).requires_grad_()
    expected = torch.autograd.grad(torch.pdist(x.softmax(1)).sum(), x)
    with hipgrad.enable(benchmark=True):
        actual = torch.autograd.grad(torch.pdist(x.softmax(1)).sum(), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_benchmark_waits_for_the_end_of_a_capture():
    x, graph = randn(19, 9), torch.cuda.CUDAGraph()
    with hipgrad.enable(benchmark=True), torch.cuda.graph(graph):
        result = x.softmax(1)
    graph.replay()
    torch.testing.assert_close(result, x.softmax(1))
