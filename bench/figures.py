"""What a workload measures, and what it is held to."""

import operator
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, TypeVar

from tqdm import tqdm

MODULE = "module"
MODULE_PYTHON = "module, redis-py"
MODULE_NODE = "module, ioredis"
PY = "PyPI peer"
NPM = "npm peer"
FLOOR = "floor"
FLOOR_PYTHON = "floor, redis-py"
FEW = "few"
MANY = "many"
ORDINARY = "ordinary lease"
LONG = "long lease"
TURN = "longest turn, CPU ms"
OURS_PYTHON = "our Python client"
OURS_NODE = "our Node.js client"

T = TypeVar("T")

_COMPARISONS = {"<": operator.lt, "≤": operator.le, "≥": operator.ge, ">": operator.gt}


class Section(Enum):
    """A table of the report, by the name that marks its place in the docs."""

    CLIENTS = "clients"
    CALLS = "calls"
    REAL = "as our clients send it"
    SERVER = "server"
    NEWEST_SERVER = "Redis 8"
    LONG = "long leases"
    FAILOVER = "failover"
    RATES = "rates"
    WAITING = "waiting"
    SCALE = "scale"
    STALLS = "stalls"
    IDLE = "at rest"
    MEMORY = "memory"


@dataclass(frozen=True)
class Goal:
    """A bound on a subject's median, or on its ratio to the median of `over`."""

    subject: str
    comparison: Literal["<", "≤", "≥", ">"]
    bound: float
    over: str | None = None


@dataclass
class Figure:
    section: Section
    title: str
    goals: list[Goal] = field(default_factory=list)
    # The file under docs/charts that shows it, if any.
    chart: str | None = None
    samples: dict[str, list[float]] = field(default_factory=dict)

    def add(self, subject: str, value: float) -> None:
        self.samples.setdefault(subject, []).append(value)

    def median(self, subject: str) -> float:
        return statistics.median(self.samples[subject])

    def reached(self, goal: Goal) -> float:
        return self.median(goal.subject) / (self.median(goal.over) if goal.over else 1)

    def meets(self, goal: Goal) -> bool:
        return bool(_COMPARISONS[goal.comparison](self.reached(goal), goal.bound))


def interleave(cases: Iterable[T], rounds: int) -> Iterator[T]:
    """Every case once a round, each round starting one further on, so that drift favours none."""
    order = list(cases)
    turns = [
        order[(start + step) % len(order)] for start in range(rounds) for step in range(len(order))
    ]
    yield from tqdm(turns, leave=False, disable=None)


def fewer(rounds: int) -> int:
    """The rounds for a workload that takes seconds each time."""
    return (rounds + 1) // 2
