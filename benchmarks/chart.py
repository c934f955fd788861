"""Draws a run's speed against its peers."""

from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

_PEERS = {"aten": ("ATen", "#1f77b4"), "best peer": ("the fastest peer of each row", "#ff9f40")}


def draw(run: dict[str, Any], path: str) -> None:
    """Saves a bar for each family and peer, from the benchmark's JSON."""
    families = run["families"]
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for offset, (peer, (label, colour)) in zip((-0.2, 0.2), _PEERS.items(), strict=True):
        ratios = [family["means"].get(peer, 1) for family in families.values()]
        places = [place + offset for place in range(len(ratios))]
        bars = axes.barh(places, [r - 1 for r in ratios], 0.38, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(families)), list(families))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"hipgrad's speed on an {run['card']}, as the mean of each family's rows")
    axes.legend(title="against", frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
