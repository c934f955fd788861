"""Times a training step of whole models, plain and under `enable()`, in turns."""

import argparse
import contextlib
import gc
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "python"))  # a build in place

import hipgrad
from hipgrad._measure import wall_seconds
from model_zoo import MODELS, Model
from timing import kernel_times

_LOSS_TOLERANCE = 2e-3  # relative; both sides round to bfloat16, but not at the same places


def _compare(name: str, model: Model, options: argparse.Namespace) -> float:
    """Prints a row of the table, and returns the gain in wall time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, next_loss = model.make()
    # With a rate of 0, both sides do all their work on the same weights.
    optimizer = torch.optim.AdamW(module.parameters(), lr=0, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=model.autocast):
            loss = next_loss()
        if model.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def in_turn(measure: Callable[[], float]) -> list[float]:
        found = []
        for routed in (False, True):
            with (
                hipgrad.enable(benchmark=options.benchmark) if routed else contextlib.nullcontext()
            ):
                found.append(measure())
        return found

    def seeded_loss() -> float:
        torch.manual_seed(1)
        return step().item()

    def peak() -> float:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / 2**30

    def kernels() -> float:
        times = kernel_times(step, calls=1)
        for kernel in sorted(times, key=lambda each: -times[each])[: options.kernels]:
            print(f"{times[kernel] / 1e3:8.2f} ms  {kernel[:200]}")
        return sum(times.values()) / 1e3

    losses, peaks = in_turn(seeded_loss), in_turn(peak)
    if abs(losses[1] / losses[0] - 1) > _LOSS_TOLERANCE and model.trains:
        raise SystemExit(f"{name}: the losses differ: {losses}")
    # A model that is bound by the host is noisy, and gets many short turns.
    count, calls = (options.rounds, 2) if model.in_mean else (12 * options.rounds, 1)
    rounds = [in_turn(lambda: 1e3 * wall_seconds(step, "cuda", calls, 1)) for _ in range(count)]
    walls = [statistics.median(side) for side in zip(*rounds, strict=True)]
    gain, busy = statistics.median(plain / routed for plain, routed in rounds), in_turn(kernels)
    if options.kernels:
        print(hipgrad.routing_report())
    print(
        f"| {name} | {walls[0]:.1f} / {walls[1]:.1f} | {gain:.2f}x | {busy[0]:.1f} / {busy[1]:.1f} "
        f"| {busy[0] / busy[1]:.2f}x | {peaks[0]:.1f} / {peaks[1]:.1f} "
        f"| {losses[0]:.4f} / {losses[1]:.4f} |",
        flush=True,
    )
    return gain


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="*", default=[""], help="only the models with such a name")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each side has")
    parser.add_argument("--benchmark", action="store_true", help="enable(benchmark=True)")
    parser.add_argument("--kernels", type=int, default=0, help="list this many, and the routes")
    options = parser.parse_args()
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; each pair is plain / enabled"
    )
    print(
        "| model | step, ms | gain | kernels, ms | gain | peak, GiB | loss |\n" + "| --- " * 7 + "|"
    )
    gains = []
    for name, model in MODELS.items():
        if any(text in name for text in options.match):
            gain = _compare(name, model, options)
            gains += [gain] * model.in_mean
            gc.collect()
            torch.cuda.empty_cache()
    if gains:
        print(f"\n{statistics.geometric_mean(gains):.3f}x in the mean, {min(gains):.3f}x at least.")


if __name__ == "__main__":
    _main()
