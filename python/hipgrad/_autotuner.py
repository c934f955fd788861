"""The autotuner of `enable(benchmark=True)`, which times our version of a call against ATen's."""

import math
import time
from collections.abc import Callable
from functools import cache, partial

import torch

_ROUNDS = 3
# The GPU sleeps this long before each timing, so that the host has queued the call by the time that
# the timing starts.
_HOST_SECONDS = 200e-6


def _gpu_seconds(work: Callable[[], None], idle_ticks: int = 0) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(idle_ticks)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


@cache
def _idle_ticks(device: torch.device) -> int:
    """Measures how many ticks of `torch.cuda._sleep` last for `_HOST_SECONDS`.

    The clock that counts those ticks is a hundred times as fast on some cards as on others.
    """
    ticks = 1000
    while True:
        sleep = partial(torch.cuda._sleep, ticks)
        seconds = min(_gpu_seconds(sleep) for _ in range(_ROUNDS))
        if seconds >= _HOST_SECONDS:
            return round(ticks * _HOST_SECONDS / seconds)
        ticks *= 4


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    if device.type == "cuda":
        return _gpu_seconds(work, _idle_ticks(device))
    began = time.perf_counter()  # in the emulator
    work()
    return time.perf_counter() - began


def is_faster(
    ours: Callable[[], None], atens: Callable[[], None], device: torch.device
) -> bool | None:
    """Whether our version takes less device time than ATen's, or None during a graph capture."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        times = []
        for work in (ours, atens):
            try:
                times.append(min(_seconds(work, device) for _ in range(_ROUNDS)))
            except RuntimeError:  # ATen lacks some dtypes, and either call may run out of memory.
                times.append(math.inf)
        return times[0] < times[1]
