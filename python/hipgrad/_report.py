"""What `enable()` has routed and declined, and what became of deferred logits."""

from collections import Counter
from typing import NamedTuple

from tabulate import tabulate

from hipgrad._extension import library

TRANSFORMED = "a tensor subclass, a transform or a tracer"
# The reason for each routing decision, in the order of the enum in csrc/routing/route.h.
_REASONS = [
    "",
    "ATen is as fast for this layout or shape",
    "ATen was timed faster",
    "too small to gain",
    "types, devices or arguments that the kernels do not take",
    TRANSFORMED,
    "saved-tensor hooks, as in a checkpoint",
    "this build has no code for the card; a direct call says how to rebuild",
]

_deferrals: Counter[tuple[str, str]] = Counter()


def count_deferral(operator: str, reason: str = "") -> None:
    """Records a fused loss, or with a `reason`, the use for which logits were computed."""
    _deferrals[operator, reason] += 1


def reset_counts() -> None:
    """Starts a new report."""
    library.reset_routing_counts()
    _deferrals.clear()


class Row(NamedTuple):
    """The calls of one of ATen's operators that had one outcome."""

    function: str
    operator: str
    routed: bool
    calls: int
    reason: str  # why they were declined


class Report(str):
    """A table, with its contents in `rows`."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def routing_report() -> Report:
    """Tells what was routed, what was declined and why, since routing was last switched on.

    It also counts the fused losses of `defer_logits`, and the uses that needed the logits.

    Returns:
        The table as a string. Its `rows` have `function`, `operator`, `routed`, `calls` and
        `reason`.

    Example:
        >>> with hipgrad.enable(only="cdist"):
        ...     _ = torch.ones(3).softmax(0)
        >>> hipgrad.routing_report()
        hipgrad has seen no call that it could route.
    """
    rows = [
        Row(function, operator, decision == 0, calls, _REASONS[decision])
        for function, operator, decision, calls in sorted(library.routing_counts())
    ]
    table = [
        (r.function, r.operator, r.calls, "routed" if r.routed else f"declined: {r.reason}")
        for r in rows
    ]
    for (operator, reason), calls in sorted(_deferrals.items()):
        rows.append(Row("defer_logits", operator, not reason, calls, reason))
        table.append(
            ("defer_logits", operator, calls, f"computed: {reason}" if reason else "fused")
        )
    text = tabulate(table, ["function", "operator", "calls", "outcome"], "plain")
    report = Report(text if rows else "hipgrad has seen no call that it could route.")
    report.rows = rows
    return report
