"""Tunes the plans for the card that is present, and prints its table for tuning.h.

It stores nothing. Ctrl-C stops it, and prints what it has found. docs/amd.md has the recipe.
"""

import argparse
import functools
import importlib
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import torch
from tabulate import tabulate
from tqdm import tqdm

sys.path.append(str(Path(__file__).parent.parent / "python"))  # a build in place

from draws import problems
from hipgrad._tuning import FIELDS, TABLES, table_for
from search import Search, Section, Table
from trials import Trial
from workload import FAMILIES

_PROBLEMS = 90  # of each family and seed
_DRAWS = {
    name: draw
    for module in [*FAMILIES, "crossovers"]
    for name, draw in importlib.import_module(f"families.{module}").FAMILY.random.items()
}
# For each struct of tuning.h, the random families that its fields bear on.
SECTIONS = {
    "softmax": ["softmax", "cross_entropy", "masked_softmax"],
    "elementwise": ["elementwise"],
    "reorder": ["reorder", "conversion"],
    "distance": ["pdist", "cdist", "knn", "kernel_sums"],
    "neighbours": ["knn"],
    "kernel_sums": ["kernel_sums"],
    "gemm": ["baddbmm", "baddbmm auto", "bmm auto"],
    "linear_loss": ["linear_cross_entropy"],
    "partial_sums": ["elementwise", "pdist", "cdist"],
    "routes": ["routes"],
}


@functools.cache
def _trials(family: str, seed: int) -> list[Trial]:
    return [Trial(family, make) for make in problems(family, seed, _DRAWS[family], _PROBLEMS)]


def _section(name: str, seed: int) -> Section:
    fields = {
        path: field
        for path, field in FIELDS.items()
        if path.startswith(f"{name}.") and not field.strategies
    }
    first, second = (
        [trial for family in SECTIONS[name] for trial in _trials(family, each)]
        for each in (seed, seed + 1)
    )
    return Section(fields, first, second)


def as_source(name: str, table: Table) -> str:
    """The definition of a table, as tuning.h has it: the fields that differ from the defaults."""
    lines = [
        f"  tuning.{path} = {f'{value:g}' if FIELDS[path].kind == 'real' else int(value)};"
        for path, value in table.items()
        if value != TABLES["defaults"][path]
    ]
    head = f"inline constexpr Tuning k{name.title().replace('_', '')}Tuning = [] {{"
    return "\n".join([head, "  Tuning tuning;", *lines, "  return tuning;", "}();"])


def _means(search: Search) -> str:
    families = defaultdict(list)
    for trial, time in search.before.items():
        assert isinstance(trial, Trial)
        families[trial.family].append((trial.floor / time, math.exp(search.gains[trial])))
    rows = []
    for family, pairs in families.items():
        before, speedup = (geometric_mean(column) for column in zip(*pairs, strict=True))
        rows.append([family, len(pairs), before, before * speedup])
    return tabulate(rows, ["of the floor", "problems", "before", "after"], floatfmt=".1%")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument(
        "--seed", type=int, default=1, help="searches on its problems, and confirms on the next's"
    )
    parser.add_argument(
        "--start", choices=TABLES, help="the table to search from; default: this card's own"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.section) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}; choose from {[*SECTIONS]}")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    return arguments


def _main() -> None:
    arguments = _arguments()
    sections = {name: _section(name, arguments.seed) for name in arguments.section or SECTIONS}
    own = table_for("cuda")
    steps = sum(map(Search.steps_of, sections.values()))
    bar = "{desc}: {percentage:.0f}% {bar} {elapsed} spent, about {remaining} left"
    progress = tqdm(total=steps, bar_format=bar, smoothing=0, mininterval=2, leave=False)
    search = Search(dict(TABLES[arguments.start or own]), progress.update, progress.write)
    try:
        for name, section in sections.items():
            progress.set_description_str(name)
            search.tune(section)
    except KeyboardInterrupt:
        print("\nStopped early.")
    finally:
        progress.close()
        print(f"\n{_means(search)}\n")
        if search.unresponsive:
            print(f"No problem responds to {', '.join(search.unresponsive)}.\n")
        card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
        print(f"// Tuned on {card}, with seed {arguments.seed}.\n{as_source(own, search.table)}")


if __name__ == "__main__":
    _main()
