"""Checks and times every contender on one workload."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import hipgrad
from hipgrad._accuracy import accuracy
from hipgrad._measure import Function, peak_bytes, step, wall_seconds
from timing import cool_down, device_microseconds, floor_microseconds, kernel_microseconds
from workload import PEERS, UNCAPTURED, Workload, randn

_PEER_ERROR = 0.05  # peers may be inexact, but have to compute the same thing
# A step this long reaches the power limit, so each contender starts on a cooled card.
_LONG_MICROSECONDS = 4000


@dataclass(frozen=True)
class Timing:
    """One contender. Times are in microseconds; without a backward, the step is the forward."""

    forward: float
    step: float
    peak_mib: float = 0
    error: float = 0


@dataclass(frozen=True)
class Row:
    """One workload's results. A contender that ran out of memory is absent."""

    name: str
    in_mean: bool
    twin_of: str | None
    floor: Timing
    timings: dict[str, Timing]
    explanation: str

    def of_floor(self) -> float:
        """The floor's time over ours."""
        return self.floor.step / self.timings["hipgrad"].step

    def best_peer(self) -> float | None:
        """The fastest peer's step."""
        return min((self.timings[p].step for p in PEERS if p in self.timings), default=None)


def checked_error(
    name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], element_slack: float = 1
) -> float:
    """Stops the run if a result is wrong. What is not expected in float64 has to be exact."""
    pairs = list(zip(actual, expected, strict=True))
    if expected[0].dtype != torch.float64:
        if not all(torch.equal(*pair) for pair in pairs):
            raise SystemExit(f"{name}: wrong result")
        return 0
    found = [accuracy(*pair, element_slack) for pair in pairs]
    is_peer = name.split()[0] in PEERS
    if not all(each.error <= _PEER_ERROR if is_peer else each.excess <= 1 for each in found):
        raise SystemExit(f"{name}: wrong result: {found}")
    return max(each.error for each in found)


def contest(workload: Workload, peers: set[str], *, brief: bool = False) -> Row:
    """Runs ours, and those of `peers` that the workload has.

    If `brief`, it times only the step, and checks only our results.
    """
    torch.manual_seed(0)
    inputs = workload.inputs()
    result = workload.ours(*inputs)
    grad = torch.randn_like(result) if workload.backward else result
    leaves = [x.detach().requires_grad_(workload.backward is not None) for x in inputs]

    def run(function: Function) -> Sequence[Tensor]:
        return step(function, inputs, grad) if workload.backward else [function(*inputs)]

    forward = floor_microseconds(workload.forward, result.dtype)
    backward = floor_microseconds(workload.backward, result.dtype) if workload.backward else 0
    floor = Timing(forward, forward + backward)
    is_long = floor.step > _LONG_MICROSECONDS
    expected = workload.expected(inputs, grad, result)
    contenders = {"hipgrad": workload.ours, **workload.variants}
    contenders |= {name: peer for name, peer in workload.peers.items() if name in peers}
    timings = {}
    for name, function in contenders.items():
        if name == "compile":
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        try:
            checked = name not in PEERS or (workload.peers_are_right and not brief)
            found = workload.sample(run(function)) if checked else []
            what = f"{name} on {workload.name}"
            error = checked_error(what, found, expected, workload.element_slack) if checked else 0
            del found
            peak = 0 if brief else peak_bytes(partial(run, function), "cuda") / 2**20
            timed = kernel_microseconds if name in UNCAPTURED else device_microseconds
            if is_long:
                cool_down()
            both = timed(partial(run, function))
            apart = workload.backward and not brief
            forward = timed(partial(function, *leaves)) if apart else both
            timings[name] = Timing(forward, both, peak, error)
        except torch.OutOfMemoryError:
            if name not in PEERS:
                raise

    explanation = str(hipgrad.explain(workload.ours, *leaves))
    return Row(workload.name, workload.in_mean, workload.twin_of, floor, timings, explanation)


def call_cost(ours: Function, aten: Function, shapes: list[tuple[int, ...]]) -> tuple[float, float]:
    """The wall time of our eager call and of ATen's on tiny tensors, in microseconds."""
    inputs = [randn(shape, torch.float32).requires_grad_() for shape in shapes]
    # The two are timed alternately, because the host's speed drifts.
    rounds = [
        [wall_seconds(partial(f, *inputs), "cuda", calls=200, rounds=1) for f in (ours, aten)]
        for _ in range(25)
    ]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return 1e6 * times[0], 1e6 * times[1]
