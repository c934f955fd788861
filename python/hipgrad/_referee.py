"""Times both sides of a routed call, for `enable(benchmark=True)`."""

import math
import time
from collections.abc import Callable

import torch

_ROUNDS = 3
# The GPU idles this long, so that the host has queued a call before it starts.
_HOST_CYCLES = 400_000


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    if device.type == "cpu":  # the emulator
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HOST_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def is_faster(
    ours: Callable[[], None], atens: Callable[[], None], device: torch.device
) -> bool | None:
    """Whether our side takes less time on the device. It is None during a graph capture."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        times = []
        for work in (ours, atens):
            try:
                times.append(min(_seconds(work, device) for _ in range(_ROUNDS)))
            except RuntimeError:  # ATen lacks some types, and either side may run out of memory.
                times.append(math.inf)
        return times[0] < times[1]
