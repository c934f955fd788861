"""The search of `make tune`, against made-up costs whose best tables are known."""

import math
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "benchmarks"))

from hipgrad._tuning import FIELDS, TABLES, Field  # noqa: E402
from search import Search, Section, neighbours  # noqa: E402
from tune import SECTIONS, as_source  # noqa: E402

KINDS = {
    "threads": Field("power of two", 32, 1024, ()),
    "crossover": Field("integer", 0, 4096, ()),
    "waves": Field("real", 0.5, 64, ()),
    "unused": Field("integer", 1, 8, ()),
}
START = {"threads": 32, "crossover": 16, "waves": 1, "unused": 4}
BEST = {"threads": 256, "crossover": 128, "waves": 8, "unused": 4}
SIZES = [8, 16, 32, 64, 100, 128, 170, 256, 512, 1024] * 3


def plan_of(size, table):
    """Small problems take one strategy, and large ones another."""
    return ("small", table["threads"]) if size <= table["crossover"] else ("large", table["waves"])


def bowl(size, plan):
    """Each strategy has a best parameter, and the first is the faster up to a size of 128."""
    strategy, parameter = plan
    best = BEST["threads" if strategy == "small" else "waves"]
    suits = (strategy == "small") == (size <= BEST["crossover"])
    return (1 + 0.1 * abs(math.log2(parameter / best))) * (1 if suits else 1.45)


@dataclass(eq=False)
class Problem:
    size: int
    cost: object
    rng: random.Random
    peer: float = math.inf
    family: str = "made up"
    timed: list = field(default_factory=list)

    def plan(self, table):
        return plan_of(self.size, table)

    def time(self, table):
        self.timed.append(self.plan(table))
        return self.cost(self.size, self.plan(table)) * self.rng.lognormvariate(0, 0.01)

    def peer_time(self):
        return self.peer


def section(cost, second_cost=None, seed=0, fields=KINDS):
    rng = random.Random(seed)
    first, second = ([Problem(n, c, rng) for n in SIZES] for c in (cost, second_cost or cost))
    return Section(fields, first, second)


def searched(section):
    search = Search(dict(START))
    search.tune(section)
    return search


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_the_known_best(seed):
    problems, steps = section(bowl, seed=seed), []
    search = Search(dict(START), steps.append)
    search.tune(problems)
    assert [each.plan(search.table) for each in problems.first] == [plan_of(n, BEST) for n in SIZES]
    assert search.unresponsive == ["unused"]
    assert sum(steps) == Search.steps_of(problems)
    for each in problems.first:
        before, after = (bowl(each.size, each.plan(table)) for table in (START, BEST))
        assert search.before[each] == pytest.approx(before, rel=0.05)
        assert math.exp(search.gains[each]) == pytest.approx(before / after, rel=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_noise_changes_nothing(seed):
    assert searched(section(lambda size, plan: 1, seed=seed)).table == START


def test_a_gain_on_one_seed_changes_nothing():
    assert searched(section(bowl, lambda size, plan: 1)).table == START


def costs_one_size(factor):
    """Any other count of waves is a fifth faster, except on the largest problems."""
    return lambda size, plan: 1 if plan[1] == 1 else factor if size == 1024 else 0.8


@pytest.mark.parametrize(
    ("factor", "peer", "family", "is_kept"),
    [
        (1.2, math.inf, "made up", True),
        (1.2, 1.1, "made up", False),
        (1.2, math.inf, "another", False),
        (1.6, math.inf, "made up", False),
    ],
    ids=["harmless", "behind its peer", "another family pays", "a cliff"],
)
def test_what_a_gain_may_cost(factor, peer, family, is_kept):
    problems = section(costs_one_size(factor), fields={"waves": KINDS["waves"]})
    for each in problems.second:
        if each.size == 1024:
            each.peer, each.family = peer, family
    assert (searched(problems).table != START) == is_kept


def test_a_problem_that_no_change_alters_is_not_timed_again():
    problems = section(bowl, fields={"waves": KINDS["waves"]})
    assert searched(problems).table["waves"] == BEST["waves"]
    for first, second in zip(problems.first, problems.second, strict=True):
        if first.size <= START["crossover"]:
            assert (len(first.timed), len(second.timed)) == (2, 0)


def test_an_interrupted_search_has_what_it_found():
    def interrupt(_):
        if search.table != START:
            raise KeyboardInterrupt

    search = Search(dict(START), interrupt)
    with pytest.raises(KeyboardInterrupt):
        search.tune(section(bowl))
    before, after = ([bowl(n, plan_of(n, table)) for n in SIZES] for table in (START, search.table))
    assert math.prod(after) < math.prod(before)


def test_every_field_is_searched_over_legal_values():
    for name, kind in FIELDS.items():
        assert name.split(".")[0] in SECTIONS
        for table in TABLES.values():
            values = neighbours(kind, table[name])
            assert values or kind.strategies
            assert all(kind.least <= value <= kind.most for value in values)
            assert kind.kind == "real" or all(value == int(value) for value in values)


@pytest.mark.parametrize("name", ["nvidia", "cdna", "large_lds"])
def test_a_table_is_printed_as_it_stands_in_the_source(name):
    assert as_source(name, TABLES[name]) in (ROOT / "csrc/hip/platform/tuning.h").read_text()
