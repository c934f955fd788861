"""Checks and times a training step of whole models, plain and under `enable()`, in turns."""

import argparse
import contextlib
import gc
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).parent.parent / "python"))  # a build in place

import hipgrad
from hipgrad._measure import wall_seconds
from model_zoo import MODELS, Model
from timing import kernel_times

# The relative tolerances of the loss, and of each parameter's gradient. With half types, both sides
# round to bfloat16, but not at the same places.
_HALF_TOLERANCES = (2e-3, 0.1)
_FLOAT32_TOLERANCES = (1e-5, 1e-3)
_Measure = TypeVar("_Measure")


def _largest_difference(plain: list[Tensor], routed: list[Tensor]) -> float:
    """The largest relative L2 difference of a parameter's gradient. It is NaN if any is."""
    norms = torch.stack([x.float().norm() for x in plain])
    errors = torch.stack([(x.float() - y).norm() for x, y in zip(plain, routed, strict=True)])
    # A gradient that is zero in exact arithmetic holds only the rounding errors of larger terms.
    return (errors / (norms + norms.max() / 100)).max().item()


def _compare(name: str, model: Model, options: argparse.Namespace) -> tuple[float, float]:
    """Prints a row of the table, and returns the gains in wall time and in the kernels' time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, loss_of = model.make(model.rows, model.length)
    # With a learning rate of 0, the optimizer does all its work and the weights stay the same.
    optimizer = torch.optim.AdamW(module.parameters(), lr=0, fused=True)

    def forward() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=model.autocast):
            return loss_of(module)

    def step() -> None:
        loss = forward()
        if model.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def in_turn(measure: Callable[[], _Measure]) -> list[_Measure]:
        found = []
        for routed in (False, True):
            with contextlib.ExitStack() as changes:
                if routed:
                    changes.enter_context(hipgrad.enable(benchmark=options.benchmark))
                if routed and model.kind == "deferred":
                    changes.enter_context(hipgrad.defer_logits(module.get_submodule("lm_head")))  # type: ignore[arg-type]
                found.append(measure())
        return found

    def loss_and_gradients() -> list[Tensor]:
        torch.manual_seed(1)
        loss = forward()
        found = torch.autograd.grad(loss, list(module.parameters()), allow_unused=True)
        return [loss.detach(), *(x for x in found if x is not None)]

    def checked_difference() -> float:
        of_loss, of_gradient = _FLOAT32_TOLERANCES if model.kind == "float32" else _HALF_TOLERANCES
        plain, routed = in_turn(loss_and_gradients)
        if not abs(routed[0] / plain[0] - 1) <= of_loss:
            raise SystemExit(f"{name}: the losses differ: {plain[0]} and {routed[0]}")
        difference = _largest_difference(plain[1:], routed[1:])
        if not difference <= of_gradient:
            raise SystemExit(f"{name}: a parameter's gradients differ by {difference:.1e}")
        return difference

    def peak() -> float:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / 2**30

    def kernels() -> float:
        times = kernel_times(step, calls=1)
        for kernel in sorted(times, key=lambda each: -times[each])[: options.kernels]:
            print(f"{times[kernel] / 1e3:8.2f} ms  {kernel[:200]}")
        return sum(times.values()) / 1e3

    difference = f"{checked_difference():.1e}" if model.trains else ""
    in_turn(step)  # The first step makes the optimizer's state.
    peaks = in_turn(peak)
    # The times of a host-bound model are noisy, so it is timed in many short rounds.
    count, calls = (12 * options.rounds, 1) if model.kind == "host-bound" else (options.rounds, 2)
    rounds = [in_turn(lambda: 1e3 * wall_seconds(step, "cuda", calls, 1)) for _ in range(count)]
    walls = [statistics.median(side) for side in zip(*rounds, strict=True)]
    gain, busy = statistics.median(plain / routed for plain, routed in rounds), in_turn(kernels)
    if options.kernels:
        print(hipgrad.routing_report())
    print(
        f"| {name} | {walls[0]:.1f} / {walls[1]:.1f} | {gain:.2f}x | {busy[0]:.1f} / {busy[1]:.1f} "
        f"| {busy[0] / busy[1]:.2f}x | {peaks[0]:.1f} / {peaks[1]:.1f} "
        f"| {difference} |",
        flush=True,
    )
    return gain, busy[0] / busy[1]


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
        "| model | step, ms | gain | kernels, ms | gain | peak, GiB | gradients |\n"
        + "| --- " * 7
        + "|"
    )
    gains = []
    for name, model in MODELS.items():
        if any(text in name for text in options.match):
            gain = _compare(name, model, options)
            gains += [gain] * (model.kind == "half")
            gc.collect()
            torch.cuda.empty_cache()
    for what, each in zip(("\nSteps", "Kernels"), zip(*gains, strict=True), strict=False):
        mean = statistics.geometric_mean(each)
        print(f"{what}: {mean:.3f}x in the mean of the half types, {min(each):.3f}x at least.")


if __name__ == "__main__":
    _main()
