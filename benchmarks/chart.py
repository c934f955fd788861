"""Draws the spread of a run's rows: their share of the floor, and their speed against the peer."""

from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from workload import PEERS


def _ratios(row: dict[str, Any]) -> tuple[float, float | None]:
    steps = {name: timing["step"] for name, timing in row["timings"].items()}
    peer = min((steps[name] for name in PEERS if name in steps), default=None)
    return row["floor"]["step"] / steps["hipgrad"], peer and peer / steps["hipgrad"]


def draw(run: dict[str, Any], path: str) -> None:
    """Saves a dot for each row and a bar at each family's mean, from the benchmark's JSON."""
    families = run["families"]
    figure = Figure(figsize=(8.5, 0.8 + 0.4 * len(families)), layout="constrained")
    of_floor, against_peer = panels = figure.subplots(1, 2, sharey=True)
    for line, family in enumerate(families.values()):
        rows = [_ratios(row) for row in family["rows"] if row["in_mean"]]
        for side, (axes, label) in enumerate(zip(panels, ["{:.0%}", "{:.1f}x"], strict=True)):
            values = [value for row in rows if (value := row[side])]
            if not values:
                continue
            heights = [line + (index % 7 - 3) / 20 for index in range(len(values))]
            axes.plot(values, heights, "o", color="#1f77b4", alpha=0.45, markersize=3, mew=0)
            mean = geometric_mean(values)
            axes.plot([mean, mean], [line - 0.22, line + 0.22], color="black")
            axes.text(mean, line - 0.26, label.format(mean), ha="center", fontsize=8)

    of_floor.set(xlabel="share of the floor", xlim=(0, None))
    of_floor.xaxis.set_major_formatter("{x:.0%}")
    of_floor.set_yticks(range(len(families)), list(families))
    of_floor.set_ylim(len(families) - 0.5, -0.7)
    against_peer.set(xlabel="speed against the peer", xscale="log")
    against_peer.xaxis.set_major_formatter("{x:g}x")
    against_peer.xaxis.set_minor_locator(NullLocator())
    for axes in panels:
        axes.axvline(1, color="grey", linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
    kind = "named rows" if run["seed"] is None else "random shapes"
    figure.suptitle(f"hipgrad on an {run['card']}: {kind}, and their geometric means", fontsize=11)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
