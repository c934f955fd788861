"""Plans, times and checks one problem of the benchmark under many tunings."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

import hipgrad
from contest import checked_error
from hipgrad._accuracy import TOLERANCE
from hipgrad._extension import library
from hipgrad._measure import Function, step
from hipgrad._tuning import tuned, values_for
from search import Table
from timing import (
    cache_is_large,
    captured,
    device_microseconds,
    floor_microseconds,
    host_microseconds,
    replayed,
)
from workload import Workload

_REPLAYS, _BUDGET_MICROSECONDS = 5, 5000


@functools.cache
def _cards_own() -> Table:
    return values_for("cuda")


@functools.cache
def _owner_of_pool() -> torch.cuda.CUDAGraph:
    """All graphs share its memory, since fresh memory would take longer than their replays."""
    return captured(lambda: torch.zeros(1, device="cuda"))[0]


class _Loaded:
    """A workload with its tensors."""

    def __init__(self, workload: Workload) -> None:
        torch.cuda.manual_seed(0)
        self.workload, self.inputs = workload, workload.inputs()
        result = workload.ours(*self.inputs)
        self.dtype = result.dtype
        self.grad = torch.randn_like(result) if workload.backward else result

    def routing(self) -> contextlib.AbstractContextManager[None]:
        return hipgrad.enable() if self.workload.is_routed else contextlib.nullcontext()

    def run(self, function: Function | None = None) -> Sequence[Tensor]:
        function = function or self.workload.ours
        if self.workload.backward:
            return step(function, self.inputs, self.grad)
        return [function(*self.inputs)]

    @functools.cached_property
    def usual(self) -> list[tuple[Tensor, float]]:
        """The results under the card's own table, each with its root mean square."""
        with self.routing():
            results = self.run()
        wide = (x.dtype if x.dtype == torch.float64 else torch.float32 for x in results)
        norms = (x.to(dtype).norm().item() for x, dtype in zip(results, wide, strict=True))
        return [(x, norm / math.sqrt(x.numel())) for x, norm in zip(results, norms, strict=True)]

    def poison(self, results: Sequence[Tensor]) -> None:
        """Sets all bits of the results, so that what an earlier plan wrote there cannot pass."""
        given = {x.untyped_storage().data_ptr() for x in (*self.inputs, self.grad)}
        for result in results:
            if result.untyped_storage().data_ptr() not in given:
                result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage()).fill_(255)

    def agrees(self, results: Sequence[Tensor]) -> bool:
        """A quick check against the usual results. Without a backward, it demands equal bits."""

        def agree(found: Tensor, usual: Tensor, scale: float) -> bool:
            if torch.equal(found, usual):
                return True
            tolerance = TOLERANCE[found.dtype] if self.workload.backward else 0
            return torch.allclose(found, usual, tolerance, tolerance * scale)

        return all(agree(found, *usual) for found, usual in zip(results, self.usual, strict=True))

    def check(self, results: Sequence[Tensor], label: str) -> None:
        """The benchmark's own check, against float64."""
        expected = self.workload.expected(self.inputs, self.grad, results[0])
        checked_error(label, self.workload.sample(results), expected, self.workload.element_slack)


class Trial:
    """A problem for the search. Only the trial that was used last holds tensors."""

    _latest: ClassVar[dict["Trial", _Loaded]] = {}

    def __init__(self, family: str, make: Callable[[], Workload]) -> None:
        self.family, self._make = family, make
        self.floor = math.nan  # of a step, in microseconds, once it has been timed
        self._peer_time: float | None = None

    @property
    def _loaded(self) -> _Loaded:
        if self not in self._latest:
            self._latest.clear()
            self._latest[self] = _Loaded(self._make())
        return self._latest[self]

    @contextlib.contextmanager
    def _under(self, table: Table) -> Iterator[_Loaded]:
        own, loaded = _cards_own(), self._loaded
        with (
            tuned({name: value for name, value in table.items() if value != own[name]}),
            loaded.routing(),
            # A dry run is thread-local, and autograd would run the backward on another thread.
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield loaded

    def plan(self, table: Table) -> Hashable:
        """The launches of a step."""
        with self._under(table) as loaded:
            return hash(tuple(library.dry_run(loaded.run, None)[1]))

    def time(self, table: Table) -> float:
        """The microseconds of a step, whose results it checks."""
        loaded = self._loaded
        workload, usual = loaded.workload, [result for result, _ in loaded.usual]
        label = f"hipgrad on {workload.name}"
        if math.isnan(self.floor):
            loaded.check(usual, label)
            works = filter(None, (workload.forward, workload.backward))
            self.floor = sum(floor_microseconds(work, loaded.dtype) for work in works)
        if cache_is_large():
            _owner_of_pool.cache_clear()
        with self._under(table):
            graph, results = captured(loaded.run, _owner_of_pool())
            host = host_microseconds(loaded.run) if workload.is_routed else 0
        loaded.poison(results)
        device = replayed(graph, _REPLAYS, _BUDGET_MICROSECONDS)
        if not loaded.agrees(results):
            loaded.check(results, f"{label}, with {dict(table.items() - _cards_own().items())},")
        return max(host, device)

    def peer_time(self) -> float:
        """That of its fastest eager peer."""
        if self._peer_time is None:
            loaded, self._peer_time = self._loaded, math.inf
            for name in loaded.workload.peers.keys() & {"aten", "gram"}:
                with contextlib.suppress(torch.OutOfMemoryError):
                    run = functools.partial(loaded.run, loaded.workload.peers[name])
                    self._peer_time = min(self._peer_time, device_microseconds(run))
        return self._peer_time
