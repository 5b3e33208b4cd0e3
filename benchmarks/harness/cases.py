"""What a case is: who takes part, what is read off them, and what that is held to."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Literal, Self


class WorkNotDoneError(Exception):
    """A contender did not do what it was timed for, so its figures mean nothing."""


def require(condition: object, complaint: str) -> None:
    """Like `assert`, but `python -O` keeps it."""
    if not condition:
        raise WorkNotDoneError(complaint)


@dataclass(frozen=True)
class Entrant:
    """One contender with one workload. Each round gives it a process of its own.

    Attributes:
        size: How many jobs, calls or timers.
        loop: `"asyncio"`, `"uvloop"`, `"trio"`, or `"none"` if the case never awaits.
        backlog: How many more rows are stored, which the case does not run.
        variant: A word that the case reads, for what sets it apart from its baseline.
        source: Where its process imports the library from, if not from where this one does.
    """

    name: str
    size: int
    loop: str = "asyncio"
    workers: int = 1
    backlog: int = 0
    source: Path | None = None
    variant: str = ""

    def scaled(self, scale: float) -> Self:
        return replace(self, size=ceil(self.size * scale), backlog=ceil(self.backlog * scale))

    def answers_to(self, name: str) -> bool:
        """Whether `name` is its whole `str`, or that up to a slash."""
        return f"{self}/".startswith(f"{name}/")

    def __str__(self) -> str:
        workers = f"/workers={self.workers}" if self.workers > 1 else ""
        backlog = f"/backlog={self.backlog}" if self.backlog else ""
        variant = f"/{self.variant}" if self.variant else ""
        source = f" from {self.source}" if self.source else ""
        return f"{self.name}/{self.loop}/{self.size}{workers}{backlog}{variant}{source}"


@dataclass(frozen=True)
class Figure:
    """A quantity that a case reads. Times are read in seconds, whatever `unit` shows them in."""

    label: str
    unit: str = ""


@dataclass(frozen=True)
class Target:
    """A bound on a row's median: of its ratios, of its excess over the baseline, or of itself."""

    relation: Literal["≤", "≥"]
    bound: float
    of: Literal["ratio", "excess", "value"] = "ratio"

    def is_met_by(self, median: float) -> bool:
        return median <= self.bound if self.relation == "≤" else median >= self.bound


@dataclass(frozen=True)
class Row:
    """One line of a table.

    Attributes:
        baseline_figure: The subject's, unless another is named.
        before: The same comparison, made with another checkout's source.
    """

    figure: Figure
    subject: Entrant
    baseline: Entrant | None = None
    target: Target | None = None
    baseline_figure: Figure | None = None
    before: "Row | None" = None

    @property
    def entrants(self) -> list[Entrant]:
        others = self.before.entrants if self.before else []
        return [each for each in (self.subject, self.baseline, *others) if each]

    def with_before(self, source: Path, is_ours: Callable[[Entrant], bool]) -> Self:
        """A baseline that is not ours is measured once, and serves both comparisons."""
        if not is_ours(self.subject):
            return self
        subject, baseline = (
            replace(each, source=source) if each and is_ours(each) else each
            for each in (self.subject, self.baseline)
        )
        return replace(self, before=replace(self, subject=subject, baseline=baseline))


Reading = dict[Figure, float]
# For each entrant, one reading per round, keyed by the figures' labels.
Readings = dict[Entrant, list[dict[str, float]]]
Measure = Callable[[Entrant], Awaitable[Reading]]


@dataclass(frozen=True)
class Case:
    """A measurement and its table.

    Attributes:
        rounds: How many it gets by default.
        is_opt_in: Left out of a plain run, which has to stay under five minutes.
        setting: Entered once around all the rounds, for what the entrants share.
        draw: Draws the readings to a file.
    """

    measure: Measure
    rows: tuple[Row, ...]
    rounds: int = 3
    is_opt_in: bool = False
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    draw: Callable[[Readings, Path], None] | None = None

    @property
    def name(self) -> str:
        return self.measure.__name__

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.measure).splitlines()[0]

    @property
    def entrants(self) -> list[Entrant]:
        return list(dict.fromkeys(each for row in self.rows for each in row.entrants))

    def find_entrant(self, name: str) -> Entrant:
        """The one that is called exactly that, or else the first that answers to it."""
        matches = [each for each in self.entrants if each.answers_to(name)]
        if not matches:
            raise LookupError(f"{self.name} has only {', '.join(map(str, self.entrants))}")
        return next((each for each in matches if str(each) == name), matches[0])


def case(*rows: Iterable[Row], **options) -> Callable[[Measure], Case]:
    """Make a `Case` of a coroutine function, whose docstring states what it measures."""
    return lambda measure: Case(measure, tuple(row for group in rows for row in group), **options)
