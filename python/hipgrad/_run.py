"""Runs a program under `enable()`, and with it the processes that it spawns."""

import atexit
import multiprocessing.spawn
import os
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import hipgrad


def _print_report() -> None:
    report = hipgrad.routing_report()
    if report.rows or multiprocessing.parent_process() is None:
        print(f"hipgrad, in process {os.getpid()}:\n{report}", file=sys.stderr)


def _start(benchmark: bool, report: bool) -> None:
    hipgrad.enable(benchmark=benchmark)
    if report:
        atexit.register(_print_report)

    # A spawned child unpickles this data before anything else. A forked one inherits the switch.
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_and_start(name: str) -> dict[str, Any]:
        return {**prepare(name), "hipgrad": _StartOnArrival(benchmark, report)}

    multiprocessing.spawn.get_preparation_data = prepare_and_start


class _StartOnArrival(NamedTuple):
    benchmark: bool
    report: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, tuple(self)


def run(command: list[str], *, is_module: bool, benchmark: bool, report: bool) -> None:
    """Does what `python script ...` or `python -m module ...` does."""
    sys.argv = command
    _start(benchmark, report)
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(command[0]).resolve().parent)
        runpy.run_path(command[0], run_name="__main__")
