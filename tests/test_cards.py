"""What the library concludes from a card's description, and what it does on a card without code."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

import hipgrad
from cards import CARDS, Card
from hipgrad import _autotuner, _extension
from hipgrad._routing import force
from hipgrad._tuning import tuned
from support import (
    DEVICE,
    EMULATED,
    TARGET,
    assert_accurate,
    emulator,
    limits,
    pretending,
    python,
    randn,
)


def limits_of(card, built=None):
    with pretending(card, built):
        return limits()


@pytest.mark.parametrize(
    ("name", "compute_units", "matrix_cores", "tf32"),
    [
        ("MI50", 60, False, False),
        ("Ryzen5700G", 8, False, False),
        ("MI250", 104, True, False),
        ("MI300A", 228, True, True),
        ("MI355X", 256, True, True),
        ("RX6800", 60, False, False),
        ("RX7900", 96, True, False),
        ("RX9070", 64, True, False),
        ("RTX4090", 128, True, True),
    ],
)
def test_limits(name, compute_units, matrix_cores, tf32):
    found = limits_of(CARDS[name])
    assert found.compute_units == compute_units
    assert (found.has_matrix_cores, found.has_tf32) == (matrix_cores, tf32)


@pytest.mark.parametrize(
    ("code", "reported", "used"), [("9.0", 16, 8), ("12.0", 3, 3), ("8.0", 8, 1), ("9.0", 0, 1)]
)
def test_clusters_need_the_card_and_the_code(code, reported, used):
    assert limits_of(Card(code, 100, cluster_blocks=reported)).cluster_blocks == used


def test_host_and_device_agree_on_who_has_matrix_cores():
    tiles = (Path(__file__).parent.parent / "csrc/hip/platform/amd_tile.h").read_text()
    on_device = {name.replace("_", "-") for name in re.findall(r"__(gfx\w+?)__\)", tiles)}
    names = [f"gfx{major}{rest:02x}" for major in range(9, 14) for rest in range(256)]
    names += [f"gfx{family}-generic" for family in ("9", "9-4", "10-1", "10-3", "11", "12")]
    assert {name for name in names if limits_of(Card(name, 1)).has_matrix_cores} == on_device


@pytest.mark.parametrize(
    ("name", "runs", "does_not"),
    [
        ("MI250", "gfx908 gfx90a", "gfx908 gfx90c gfx9-generic"),
        ("MI250", "gfx90a:xnack-", "gfx90a:xnack+"),
        ("MI355X", "gfx9-4-generic", "gfx942"),
        ("RX6800", "gfx10-3-generic", "gfx10-1-generic gfx1100"),
        ("RX7600", "gfx11-generic", "gfx1100 gfx12-generic"),
        ("RX9060", "gfx1200", "gfx1201 gfx120"),
    ],
)
def test_which_code_runs_on_an_amd_card(name, runs, does_not):
    assert limits_of(CARDS[name], runs).compute_units
    with pytest.raises(RuntimeError, match="no code"):
        limits_of(CARDS[name], does_not)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (CARDS["RX7600"], "Set PYTORCH_ROCM_ARCH=gfx1102, or leave it unset"),
        (CARDS["MI250"], "Set PYTORCH_ROCM_ARCH=gfx90a, "),
        (CARDS["RTX5090"], "Set TORCH_CUDA_ARCH_LIST=12.0, "),
        (CARDS["RX9060"], _extension._REBUILD),
        (Card("7.5", 40), "has compute capability 7.5, and hipgrad needs 8.0"),
    ],
    ids=["RX7600", "MI250", "RTX5090", "command", "T4"],
)
def test_a_direct_call_without_code_names_the_architecture(card, advice):
    x, out = randn(3, 4), torch.zeros(3, 4, device=DEVICE)
    with pretending(card, "gfx1100"), pytest.raises(RuntimeError, match=re.escape(advice)):
        hipgrad.softmax(x, 1, out=out)
    assert not out.any()
    assert_accurate(hipgrad.softmax(x, 1), x.double().softmax(1))


@pytest.mark.kernels
@pytest.mark.parametrize("switch", [hipgrad.enable, force, lambda: hipgrad.enable(benchmark=True)])
def test_routes_decline_without_code(switch):
    def gradient():
        logits = (torch.baddbmm(x, x, x)[0] * x[0, 0] - torch.cdist(x[0], x[1], 1)).softmax(1)
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(5, device=DEVICE))
        return torch.autograd.grad(loss + torch.pdist(logits.T.contiguous()).sum(), x)[0]

    x = randn(2, 5, 5).requires_grad_()
    expected = gradient()
    with pretending(CARDS["RX7600"], "gfx1100"), switch():
        assert torch.equal(gradient(), expected)
    rows = hipgrad.routing_report().rows
    assert {row.function for row in rows} >= {"baddbmm", "cdist", "cross_entropy", "copy_", "mul"}
    assert all("no code for the card" in row.reason for row in rows)


@pytest.mark.skipif(TARGET != "emulate-gfx942", reason="it pretends to be a card like this one")
@pytest.mark.parametrize("chiplets", [1, 2, 6])
@pytest.mark.parametrize("strategy", ["tiles", "boxes"])
def test_blocks_are_dealt_to_any_number_of_chiplets(strategy, chiplets):
    a, b = randn(17, 40, 40), randn(17, 40, 40)
    with (
        pretending(Card("gfx942", 38 * chiplets, chiplets=chiplets)),
        tuned({"gemm.strategy": strategy}),
    ):
        assert hipgrad.explain(hipgrad.bmm, a, b, algo="hip").strategy == f"gemm_{strategy}"
        assert_accurate(hipgrad.bmm(a, b, algo="hip"), a.double() @ b.double())


@pytest.mark.skipif(TARGET != "emulate-gfx942", reason="it needs less LDS than an MI355X has")
def test_a_failed_launch_leaves_no_error_for_torch():
    with pretending(CARDS["MI355X"]), pytest.raises(RuntimeError, match="HIP error"):
        hipgrad.softmax(randn(1001, 37), 0)
    assert emulator.emulator_last_error() == 0


@pytest.mark.skipif(not EMULATED, reason="it tests the emulator")
def test_emulator_refuses_a_block_over_its_launch_bound():
    assert emulator.emulator_accepts(128, 128) & 1
    assert not emulator.emulator_accepts(256, 128) & 1


@pytest.mark.skipif(not EMULATED, reason="it tests the emulator")
@pytest.mark.parametrize(("left_pending", "seen"), [(2, 0xFFFF), (1, 0x01FF), (0, 0x0101)])
def test_an_emulated_copy_lands_only_when_it_is_awaited(left_pending, seen):
    assert emulator.emulator_copied(ctypes.c_size_t(left_pending)) == seen


@pytest.mark.gpu
def test_the_first_call_may_be_in_a_capture():
    """That is when the device is asked for its limits."""
    code = (
        "import torch, hipgrad\n"
        "x, graph = torch.ones(4, device='cuda'), torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): y = hipgrad.softmax(x, 0)\n"
        "graph.replay(); print(y.tolist())"
    )
    finished = python("-c", code)
    assert finished.stdout == f"{[0.25] * 4}\n", finished.stderr


@pytest.mark.parametrize("hertz", [1e6, 16.7e6, 1e8, 2e9])
def test_the_timing_idles_as_long_on_any_clock(hertz, monkeypatch):
    monkeypatch.setattr(_autotuner, "_gpu_seconds", lambda sleep: sleep.args[0] / hertz + 3e-6)
    ticks = _autotuner._idle_ticks.__wrapped__(torch.device("cuda"))
    assert ticks / hertz == pytest.approx(_autotuner._HOST_SECONDS, rel=0.05)
