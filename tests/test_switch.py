"""enable() with its options, disable(), is_enabled() and routing_report()."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import hipgrad
from hipgrad import _routing
from support import DEVICE, emulating, kernels_of, python, randn

pytestmark = pytest.mark.kernels
KEY = DEVICE.upper()


def outcomes():
    return {(row.function, row.reason): row.calls for row in hipgrad.routing_report().rows}


def test_nests_and_holds_for_every_thread():
    def routed():
        x = randn(3, 2)
        with ThreadPoolExecutor(1) as pool:
            return bool(pool.submit(kernels_of, lambda: torch.pdist(x)).result())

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


def test_one_switch_entered_twice_inside_another():
    with hipgrad.enable():
        inner = hipgrad.enable(only="cdist")
        for _ in range(2):
            with inner, inner:
                assert not kernels_of(lambda: randn(3).softmax(0))
            assert kernels_of(lambda: randn(3).softmax(0))
    assert not hipgrad.is_enabled()


def test_a_block_that_pauses_routing_still_ends_it():
    with hipgrad.enable():
        hipgrad.disable()
        hipgrad.enable()
    assert not hipgrad.is_enabled()


SWITCHING = """
import threading, time, torch, hipgrad

def train():
    x = torch.randn(4, 5, device="{device}", requires_grad=True)
    while not done.is_set():
        (x * x[0] + 1).softmax(1).sum(0).sum().backward()

done = threading.Event()
threads = [threading.Thread(target=train) for _ in range(3)]
for thread in threads:
    thread.start()
end = time.monotonic() + 4
while time.monotonic() < end:
    with hipgrad.enable(), hipgrad.enable(only="mul"):
        time.sleep(0)
print(all(thread.is_alive() for thread in threads))
done.set()
for thread in threads:
    thread.join()
"""


def test_switching_while_other_threads_train():
    finished = python("-c", SWITCHING.format(device=DEVICE))
    assert (finished.returncode, finished.stdout) == (0, "True\n"), finished.stderr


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


def test_rows_of_one_or_two_elements_stay_with_aten():
    x = torch.zeros(256 if DEVICE == "cuda" else 2, 2, 40000, device=DEVICE)
    target = torch.zeros_like(x[:, 0], dtype=torch.long)
    with emulating(tiny=True), hipgrad.enable(only=["softmax", "cross_entropy"]):
        assert not kernels_of(lambda: x[:, :1].softmax(1))
        assert not kernels_of(lambda: torch.nn.functional.cross_entropy(x, target))
        # ATen adds up the losses of a matrix's rows in one block.
        rows = x.view(-1, 2)[:40000]
        assert kernels_of(lambda: torch.nn.functional.cross_entropy(rows, target[0]))


@pytest.mark.parametrize("faster", [False, True])
def test_benchmark_times_each_problem_once(faster, monkeypatch):
    def autotuner(ours, atens, device):
        launched.append((bool(kernels_of(ours)), bool(kernels_of(atens))))
        return faster

    launched = []
    monkeypatch.setattr(_routing, "is_faster", autotuner)
    with hipgrad.enable(only="softmax", benchmark=True):
        for rows in (11, 11, 12):
            randn(rows + 2 * faster, 7).softmax(0)
    assert launched == [(True, False)] * 2
    assert outcomes() == {("softmax", "" if faster else "ATen was timed faster"): 3}


ATEN = torch.ops.aten
# Each has a call on `n` points, and the least `n` at which ATen's result may be wrong on ROCm.
DISTANCES = {
    "pdist": (lambda n: torch.pdist(zeros(n, 1)), 5794),
    "cdist": (lambda n: torch.cdist(zeros(2, n, 1), zeros(2, 1, 2048, 1), 1), 2048),
    "backward": (
        lambda n: ATEN._cdist_backward(
            zeros(n, 64), zeros(n, 2**14), zeros(64, 2**14), 1, zeros(n, 64)
        ),
        2048,
    ),
}


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE)


@pytest.mark.parametrize("name", DISTANCES)
def test_benchmark_does_not_time_distances_that_aten_may_get_wrong(name, monkeypatch):
    """A launch that is cut short would win. The large calls stop at the predicate."""

    def autotuner(ours, atens, device):
        raise TimeoutError

    def refuse(*arguments):
        raise NotImplementedError

    call, first = DISTANCES[name]
    monkeypatch.setattr(_routing, "is_faster", autotuner)
    with hipgrad.enable(only=["pdist", "cdist"], benchmark=True):
        with pytest.raises(TimeoutError):
            call(first - 1)
        with (
            replaced("hipgrad::_distance", refuse),
            replaced("hipgrad::_distance_backward", refuse),
            pytest.raises(NotImplementedError),
        ):
            call(first)


@contextlib.contextmanager
def replaced(operator, kernel, key=KEY):
    """As another library would. The kernel gets the one that it replaced as its first argument."""
    original = torch.library.get_kernel(operator, key)
    with (
        warnings.catch_warnings(),
        torch.library._scoped_library(operator.split(":")[0], "IMPL") as library,
    ):
        warnings.simplefilter("ignore")
        library.impl(operator, partial(kernel, original), key, with_keyset=True)
        yield


OTHERS_KERNELS = """
import torch, hipgrad
from hipgrad._routing import force
from test_switch import replaced

def counting(original, keys, *arguments):
    seen.append(1)
    return original.call_boxed(keys, *arguments)

def times_seen():
    seen.clear()
    result = torch.baddbmm(z, z, z)
    assert result.requires_grad and (result == 3).all()
    return len(seen)

seen, z = [], torch.ones(1, 2, 2, dtype=torch.complex64, device="{device}", requires_grad=True)
with replaced("aten::baddbmm", counting, "{key}"):
    hipgrad.enable()
    counts = [times_seen()]
counts.append(times_seen())
with replaced("aten::baddbmm", counting, "{key}"), force():
    counts.append(times_seen())
    torch.baddbmm(z.real, z.real, z.real)
    assert any(row.routed for row in hipgrad.routing_report().rows)
hipgrad.disable()
print(*counts, times_seen())
"""


@pytest.mark.parametrize("key", [KEY, f"Autograd{KEY}"])
def test_another_library_adds_and_removes_its_kernels(key):
    """Its first kernel must be there before any route is, so this takes a process."""
    code = OTHERS_KERNELS.format(device=DEVICE, key=key)
    finished = python("-c", code, cwd=Path(__file__).parent)
    assert finished.stdout == "1 0 1 0\n", finished.stderr


@pytest.mark.parametrize("kernel", ["wrapper", "fallthrough"])
def test_declined_calls_choose_among_autograd_kernels_as_torch_does(kernel):
    def wrapper(keys, *arguments):
        seen.append(len(arguments))
        return original.call_boxed(keys, *arguments)

    hipgrad.enable()
    hipgrad.disable()
    seen, x = [], randn(1, 3, 3).requires_grad_()
    original = torch.library.get_kernel("aten::baddbmm", f"Autograd{KEY}")
    added = wrapper if kernel == "wrapper" else torch.library.fallthrough_kernel
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        for name in ("baddbmm", "cross_entropy_loss"):  # Torch prefers the second's composite.
            library.impl(name, added, "Autograd", with_keyset=True)
        assert ("Baddbmm" in str(torch.baddbmm(x, x, x).grad_fn)) == (kernel == "wrapper")
        assert torch.nn.functional.cross_entropy(x[0], torch.arange(3, device=DEVICE)).requires_grad
    assert seen == [3] * (kernel == "wrapper")


def test_benchmark_keeps_results():
    x = randn(17, 9).requires_grad_()
    expected = torch.autograd.grad(torch.pdist(x.softmax(1)).sum(), x)
    with hipgrad.enable(benchmark=True):
        actual = torch.autograd.grad(torch.pdist(x.softmax(1)).sum(), x)
    torch.testing.assert_close(actual, expected)


def test_dynamo_does_not_trace_the_timing(monkeypatch):
    def autotuner(ours, atens, device):
        traced.append(torch.compiler.is_compiling())
        return bool(torch.ones(()) + 1)

    def broken(x):
        for _ in range(2):  # After a graph break in a loop, Dynamo runs the whole frame eagerly.
            torch._dynamo.graph_break()
            x = x.softmax(0)
        return x

    traced = []
    torch.compiler.reset()
    monkeypatch.setattr(_routing, "is_faster", autotuner)
    with hipgrad.enable(benchmark=True):
        torch.compile(broken, backend="eager")(randn(23, 3))
    assert traced == [False]


@pytest.mark.gpu
def test_benchmark_waits_for_the_end_of_a_capture():
    x, graph = randn(19, 9), torch.cuda.CUDAGraph()
    with hipgrad.enable(benchmark=True), torch.cuda.graph(graph):
        result = x.softmax(1)
    graph.replay()
    torch.testing.assert_close(result, x.softmax(1))
