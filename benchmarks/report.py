"""A family's results, as a Markdown table or as JSON."""

import textwrap
from dataclasses import asdict
from statistics import geometric_mean

from tabulate import tabulate

from contest import Row, Timing

Costs = dict[str, tuple[float, float]]


def _ratios(rows: list[Row]) -> dict[str, list[float]]:
    """Each other step's time over ours, on the rows that count."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        steps = {name: timing.step for name, timing in row.timings.items()}
        ours = steps.pop("hipgrad")
        for name, time in {"floor": row.floor.step, **steps, "best peer": row.best_peer()}.items():
            if row.in_mean and time:
                ratios.setdefault(name, []).append(time / ours)
    return ratios


def _times(timing: Timing | None) -> str:
    if timing is None:
        return ""
    return " / ".join(f"{time:.0f}" for time in dict.fromkeys([timing.forward, timing.step]))


def as_text(family: str, rows: list[Row], costs: Costs) -> str:
    """The table, and under it the means, the twins and the call costs."""
    contenders = list(dict.fromkeys(name for row in rows for name in row.timings))
    headers = [family, "floor", *contenders, "of floor", "vs best peer", "MiB", "aten MiB"]
    headers += ["error", "aten error"]
    table = []
    for row in rows:
        ours, aten, best = row.timings["hipgrad"], row.timings.get("aten"), row.best_peer()
        table.append(
            [
                row.name,
                _times(row.floor),
                *(_times(row.timings.get(name)) for name in contenders),
                f"{row.of_floor():.0%}",
                f"{best / ours.step:.2f}x" if best else "",
                f"{ours.peak_mib:.0f}",
                f"{aten.peak_mib:.0f}" if aten else "",
                f"{ours.error:.1e}",
                f"{aten.error:.1e}" if aten else "",
            ]
        )
    lines = ["", tabulate(table, headers, "github", disable_numparse=True), ""]

    for name, ratios in _ratios(rows).items():
        mean, least = geometric_mean(ratios), min(ratios)
        if name == "floor":
            lines.append(f"- Of the floor: {mean:.0%} in the mean, {least:.0%} at least.")
        else:
            lines.append(f"- Against {name}: {mean:.2f}x in the mean, {least:.2f}x at least.")
    steps = {row.name: row.timings["hipgrad"].step for row in rows}
    for row in rows:
        if row.twin_of in steps:
            ratio = steps[row.name] / steps[row.twin_of]
            lines.append(f"- The {row.name.split()[-1]} twin takes {ratio:.2f}x the time.")
    for name, (cost, aten_cost) in costs.items():
        lines.append(f"- A call of {name} costs {cost:.1f} us, and ATen's {aten_cost:.1f} us.")
    return "\n".join(lines)


def as_spread(family: str, rows: list[Row], worst: int) -> str:
    """For random problems: the spread of their shares of the floor, and the `worst` of them."""
    ordered = sorted(rows, key=Row.of_floor)
    shares = [row.of_floor() for row in ordered]
    ratios = _ratios(rows).get("best peer", [])
    lines = [
        "",
        f"{family}, {len(rows)} random problems",
        f"- Of the floor: {geometric_mean(shares):.1%} in the mean, "
        f"{shares[len(rows) // 10]:.1%} at the tenth, {shares[0]:.1%} at least.",
    ]
    if ratios:
        lines.append(
            f"- Against the peer, on {len(ratios)}: {geometric_mean(ratios):.2f}x in the mean, "
            f"{min(ratios):.2f}x at least. "
            f"{sum(1.05 * ratio < 1 for ratio in ratios)} take over 5% longer."
        )
    for row in ordered[:worst]:
        ours, peer = row.timings["hipgrad"].step, row.best_peer()
        against = f", {peer / ours:.2f}x the peer" if peer else ""
        lines.append(f"- {row.name}: {ours:.0f} us, {row.of_floor():.0%} of the floor{against}")
        lines.append(textwrap.indent(row.explanation, "    "))
    return "\n".join(lines)


def as_json(rows: list[Row], costs: Costs) -> dict[str, object]:
    """The same figures, unrounded."""
    return {
        "rows": [asdict(row) for row in rows],
        "means": {name: geometric_mean(ratios) for name, ratios in _ratios(rows).items()},
        "call_cost": {
            name: {"hipgrad": ours, "aten": aten} for name, (ours, aten) in costs.items()
        },
    }
