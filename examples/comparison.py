"""Trains an example three ways, and prints its loss, step time and peak memory."""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterable

import torch
from tabulate import tabulate
from torch import Tensor

import hipgrad

# From whether to call hipgrad, to the parameters and a function that gives the next loss.
Model = Callable[[bool], tuple[Iterable[Tensor], Callable[[], Tensor]]]
WAYS = ("PyTorch", "PyTorch, enabled", "hipgrad")


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every example has."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--small", action="store_true", help="a size that suits a CPU")
    return options


def compare(model: Model, steps: int, rate: float, device: str, ways: Iterable[str] = WAYS) -> None:
    """Trains in plain PyTorch, in that under `hipgrad.enable()`, and with hipgrad's functions."""
    on_gpu = device.startswith("cuda")
    table = []
    for name in ways:
        torch.manual_seed(0)
        parameters, next_loss = model(name.startswith("hipgrad"))
        optimizer = torch.optim.Adam(parameters, rate)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        losses, times = [], []
        with hipgrad.enable() if "enabled" in name else contextlib.nullcontext():
            for _ in range(steps):
                start = time.perf_counter()
                optimizer.zero_grad()
                loss = next_loss()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())  # which also waits for the GPU
                times.append(time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else None
        table.append((name, losses[0], losses[-1], 1e3 * sorted(times)[steps // 2], peak))
        del parameters, next_loss, optimizer, loss  # They would count in the next peak.
    headers = ["", "first loss", "last loss", "ms a step", "peak MiB"]
    print(tabulate(table, headers, "plain", ["", ".4f", ".4f", ".2f", ".0f"], missingval="-"))
