"""A training step, its wall time and its memory: shared by the demo and the benchmark."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[..., Tensor]


def step(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The result of `function`, and the gradients of all its inputs."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))


def wall_seconds(call: Callable[[], object], device: str, calls: int, rounds: int = 5) -> float:
    """The time of one call: the median over `rounds` rounds of `calls` calls."""
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most tensor memory that `call` holds at once, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        # The allocator may hand out a larger block than was requested.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
