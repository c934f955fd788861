"""The search of `make tune`: coordinate descent over the tunings, confirmed on a second seed.

It knows nothing of GPUs. A pass first surveys every change of one field on the first seed's
problems. It then takes the fields in the order of their gains, and times each one's best change
again, on top of the changes kept so far and on both seeds. A gain is the logarithm of a speedup, so
the gains of a family's problems add up to the change of its geometric mean.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hipgrad._tuning import Field

Table = Mapping[str, float]
Change = tuple[str, float]

PASSES = 4
_STEPS = (1 / 1.4, 1.4, 1 / 2, 2, 1 / 4, 4)  # Of two changes with equal gains, the earlier wins.
_LEAST_GAIN = 0.09  # summed over all problems, so one of them must gain 9%, or nine of them 1%
_SIGMAS = 3
_MOST_SLOWDOWN = 1.5  # for any one problem


class Problem(Protocol):
    """One row of a family. Calls on one problem are cheapest when they follow each other."""

    family: str

    def plan(self, table: Table) -> Hashable:
        """Equal for two tables if the problem runs alike under them."""

    def time(self, table: Table) -> float:
        """Its time under a table. It raises an error if the result is wrong."""

    def peer_time(self) -> float:
        """The time of its peer, or infinity if it has none."""


@dataclass(frozen=True)
class Section:
    """Fields that are tuned together, and the problems of two seeds that they bear on."""

    fields: Mapping[str, Field]
    first: Sequence[Problem]
    second: Sequence[Problem]


def neighbours(kind: Field, value: float) -> list[float]:
    """The legal values to try in place of `value`. Far from other values, it tries a ladder."""
    wanted = [value * step for step in _STEPS]
    if value == 0 or value > 2**30:
        wanted = [4.0**power for power in range(-1, 13)]
    wanted.append(0)
    if kind.kind == "power of two":
        wanted = [value * step for step in _STEPS[2:]]
    elif kind.kind == "integer":
        wanted = [round(each) for each in wanted] + [value - 1, value + 1] * (0 < value < 4)
    else:
        wanted = [float(f"{each:.2g}") for each in wanted]
    legal = (min(max(each, kind.least), kind.most) for each in wanted)
    return [each for each in dict.fromkeys(legal) if each != value]


@dataclass
class _Survey:
    """What is known of one problem under one plan."""

    fields: list[str]  # those that can change the plan
    gains: dict[Hashable, float] = field(default_factory=dict)  # of the other plans timed so far


@dataclass
class Search:
    """Its fields hold what it has found so far, so it may be interrupted at any point."""

    table: dict[str, float]
    advance: Callable[[int], object] = lambda _: None  # told of steps done, out of steps_of()
    announce: Callable[[str], object] = lambda _: None
    before: dict[Problem, float] = field(default_factory=dict)  # times on the first seed
    gains: dict[Problem, float] = field(default_factory=lambda: defaultdict(float))
    unresponsive: list[str] = field(default_factory=list)  # fields that change no problem's plan
    _surveys: dict[tuple[Problem, Hashable], _Survey] = field(default_factory=dict)
    _repeats: list[float] = field(default_factory=list)  # gains between two timings of one plan

    @staticmethod
    def steps_of(section: Section) -> int:
        """The steps of its progress. A pass has two for each problem: survey and confirmation."""
        return 2 * PASSES * len(section.first)

    def tune(self, section: Section) -> None:
        """Searches one section, until a pass keeps nothing."""
        self._repeats, self._surveys = [], {}
        left = self.steps_of(section)
        tried: set[Change] = set()
        for _ in range(PASSES):
            gains = self._survey(section)
            best: dict[str, float] = {}
            for name, value in sorted(gains, key=lambda change: -sum(gains[change].values())):
                if (name, value) not in tried and self._wins(gains[name, value]):
                    best.setdefault(name, value)
            kept = [self._try(section, change) for change in best.items()]
            tried.update(best.items())
            self.advance(len(section.first))
            left -= 2 * len(section.first)
            if not any(kept):
                break
        self.advance(left)
        responsive = {name for survey in self._surveys.values() for name in survey.fields}
        self.unresponsive += [name for name in section.fields if name not in responsive]

    def _changed(self, name: str, value: float) -> Table:
        return {**self.table, name: value}

    def _responds(self, problem: Problem, usual: Hashable, name: str, kind: Field) -> bool:
        """Whether either end of a field's range changes the problem's plan."""
        ends = (self._changed(name, end) for end in (kind.least, kind.most))
        return any(problem.plan(table) != usual for table in ends)

    def _survey(self, section: Section) -> dict[Change, dict[Problem, float]]:
        """Each change's gain on each problem of the first seed that it alters."""
        changes = {
            name: [(name, value) for value in neighbours(kind, self.table[name])]
            for name, kind in section.fields.items()
        }
        gains: dict[Change, dict[Problem, float]] = {
            change: {} for each in changes.values() for change in each
        }
        for problem in section.first:
            usual = problem.plan(self.table)
            if (problem, usual) not in self._surveys:
                fields = section.fields.items()
                names = [
                    name for name, kind in fields if self._responds(problem, usual, name, kind)
                ]
                self._surveys[problem, usual] = _Survey(names)
            survey = self._surveys[problem, usual]
            near = (change for name in survey.fields for change in changes[name])
            plans = {change: problem.plan(self._changed(*change)) for change in near}
            plans = {change: plan for change, plan in plans.items() if plan != usual}
            new = {plan: change for change, plan in plans.items() if plan not in survey.gains}
            if new or problem not in self.before:
                base, times = self._compare(problem, [self._changed(*c) for c in new.values()])
                self.before.setdefault(problem, base * math.exp(self.gains[problem]))
                survey.gains |= {p: math.log(base / t) for p, t in zip(new, times, strict=True)}
            for change, plan in plans.items():
                gains[change][problem] = survey.gains[plan]
            self.advance(1)
        return gains

    def _compare(self, problem: Problem, tables: Sequence[Table]) -> tuple[float, list[float]]:
        """Times the present table before and after the others, which also measures the noise."""
        first, *times, last = (problem.time(each) for each in [self.table, *tables, self.table])
        self._repeats.append(math.log(first / last))
        return math.sqrt(first * last), times

    def _noise(self, count: int) -> float:
        """A bound on the sum of `count` gains between plans that are equally fast."""
        sigma = 1.48 * statistics.median(map(abs, self._repeats))  # as for a normal distribution
        return _SIGMAS * sigma * math.sqrt(count)

    def _wins(self, gains: Mapping[Problem, float]) -> bool:
        """Whether the gains add up to more than noise, and no family or problem pays for that."""
        families = defaultdict(list)
        for problem, gain in gains.items():
            families[problem.family].append(gain)
        return (
            sum(gains.values()) > max(_LEAST_GAIN, self._noise(len(gains)))
            and min(gains.values()) > -math.log(_MOST_SLOWDOWN)
            and all(sum(each) >= -self._noise(len(each)) for each in families.values())
        )

    def _try(self, section: Section, change: Change) -> bool:
        """Keeps the change if it wins on both seeds and puts no problem behind its peer."""
        table = self._changed(*change)
        gains: list[dict[Problem, float]] = []
        slowed: dict[Problem, tuple[float, float]] = {}
        for problems in (section.second, section.first):
            gains.append({})
            for problem in problems:
                if problem.plan(table) != problem.plan(self.table):
                    base, (time,) = self._compare(problem, [table])
                    gains[-1][problem] = math.log(base / time)
                    if gains[-1][problem] < -self._noise(1):
                        slowed[problem] = base, time
            if not self._wins(gains[-1]):
                return False
        # A problem that goes to a library is level with its peer, but for the noise.
        level = math.exp(self._noise(1))
        if any(base <= level * each.peer_time() < time for each, (base, time) in slowed.items()):
            return False
        self.announce(f"{change[0]}: {self.table[change[0]]:g} -> {change[1]:g}")
        self.table = dict(table)
        for problem, gain in gains[-1].items():
            self.gains[problem] += gain
        return True
