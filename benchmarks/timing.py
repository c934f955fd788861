"""Device times, and the rates that the floor is made of."""

import functools
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from workload import Work

_LEAST_FLUSH_BYTES = 128 << 20
# AMD's Infinity Cache lies behind the L2 cache, and no device property gives its size. These are
# the largest of each generation.
_INFINITY_CACHE_MIB = {"gfx94": 256, "gfx95": 256, "gfx103": 128, "gfx11": 96, "gfx12": 64}
_COOLING_SECONDS = 0.5
_Result = TypeVar("_Result")


def flush_bytes(architecture: str, l2_bytes: int) -> int:
    """How much must be read to empty the last cache of a card."""
    behind = [
        mib << 20 for name, mib in _INFINITY_CACHE_MIB.items() if architecture.startswith(name)
    ]
    return max(_LEAST_FLUSH_BYTES, 2 * max([l2_bytes, *behind]))


@functools.cache
def _flush_buffer() -> Tensor:
    gpu = torch.cuda.get_device_properties()
    return torch.zeros(flush_bytes(gpu.gcnArchName, gpu.L2_cache_size) // 4, device="cuda")


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def cache_is_large() -> bool:
    """Whether the allocator should free its cache before a capture, during which it cannot."""
    return bool(torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 3)


def captured(
    call: Callable[[], _Result], sharing: torch.cuda.CUDAGraph | None = None
) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """The graph of `call` and the results that its replays write, in the memory of `sharing`."""
    call()
    if cache_is_large():
        torch.cuda.empty_cache()
        cool_down()
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph() would also collect garbage and empty the cache, which takes far longer.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(sharing.pool() if sharing else None)
        results = call()
        graph.capture_end()
    return graph, results


def replayed(graph: torch.cuda.CUDAGraph, most: int = 25, budget: float = 50_000) -> float:
    """The median microseconds of up to `most` replays within a budget, each on a flushed cache."""

    def replay(count: int) -> float:
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in spans:
            _flush_buffer().sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(1e3 * float(start.elapsed_time(end)) for start, end in spans)

    first = replay(1)
    return first if first > budget else replay(max(3, min(most, int(budget / first))))


def device_microseconds(call: Callable[[], object]) -> float:
    """The time of `call` as a captured graph."""
    return replayed(captured(call)[0])


def host_microseconds(call: Callable[[], object]) -> float:
    """The least time that the host takes to queue `call`."""
    return 1e6 * min(timeit.repeat(call, number=3, repeat=4)) / 3


def kernel_times(call: Callable[[], object], calls: int = 3) -> dict[str, float]:
    """The mean microseconds of each kernel in a call, which leave out the host's."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profile.profiler.kineto_results.events():
        if event.device_type().name == "CUDA":
            times[event.name()] += event.duration_ns() / 1e3 / calls
    return times


def kernel_microseconds(call: Callable[[], object]) -> float:
    """Their sum."""
    return sum(kernel_times(call).values())


def cool_down() -> None:
    """After heavy arithmetic, or the release of much memory, whoever is timed next is slower."""
    torch.cuda.synchronize()
    time.sleep(_COOLING_SECONDS)


@functools.cache
def copy_rate() -> float:
    """Bytes read and written a microsecond, by a kernel over 1 GiB (a captured copy_ is slower)."""
    source = torch.zeros(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_microseconds(lambda: torch.neg(source, out=target))


@functools.cache
def product_rate(dtype: torch.dtype) -> float:
    """Floating-point operations a microsecond, in a product of 8192 cubed."""
    matrix = torch.randn(8192, 8192, dtype=dtype, device="cuda")
    rate = 2 * 8192**3 / device_microseconds(lambda: matrix @ matrix)
    cool_down()
    return rate


@functools.cache
def instruction_rate() -> float:
    """The card's peak, in float32 instructions a microsecond."""
    gpu = torch.cuda.get_device_properties()
    # On RDNA, a "multiprocessor" is two compute units of 64 lanes each.
    narrow = gpu.warp_size == 64 if torch.version.hip else (gpu.major, gpu.minor) == (8, 0)
    lanes = 64 if narrow else 128
    return float(gpu.multi_processor_count * lanes * gpu.clock_rate / 1e3)


def floor_microseconds(work: Work, dtype: torch.dtype) -> float:
    """The time of the busiest resource."""
    arithmetic = work.instructions / instruction_rate()
    if work.matrix_flops:
        rate = product_rate(dtype if dtype == torch.float64 else torch.bfloat16)
        arithmetic = min(arithmetic, work.matrix_flops / rate)
    return max(
        work.bytes / copy_rate(),
        arithmetic,
        work.flops and work.flops / product_rate(dtype),
    )
