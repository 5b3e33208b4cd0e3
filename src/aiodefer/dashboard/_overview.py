"""Turns counts into what the overview says: problems, the order of tasks, and the timeline."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from aiodefer._policy.slots import Slots
from aiodefer._policy.timescales import Micros, WallScale, seconds_to_micros

from ._scans import Steps
from ._text import in_thread
from ._views import DAY, TIMELINE_CELL, SeriesView, Situation, TaskView

_LATE_AFTER = seconds_to_micros(60)
_STUCK_AFTER = seconds_to_micros(15 * 60)

# The kinds of problem by how alarming they are, and the worst first.
_BAD = ("down", "stopped", "unserved", "late", "lapsed", "series", "ended", "failed", "expired")
_WARN = ("recovering", "slowed", "unreadable", "stuck", "lingering", "held", "orphan", "abandoned")
_KINDS = (*_BAD, *_WARN, "scheduler", "task", "paused")
_TIMELINE_ROWS = 10
# A day from now reaches into one more cell than a day has.
_TIMELINE_CELLS = DAY // TIMELINE_CELL + 1
# Following a series through a day costs about as much as looking at this many jobs.
_WORK_OF_A_SERIES = 250
# Memory's times are monotonic, and each is turned into a wall time by itself.
_ROUNDING = seconds_to_micros(0.001)

# For each task, how many runs fall due in each cell, counted since 1970.
Forecast: TypeAlias = defaultdict[str | None, Counter[int]]


class Problem(NamedTuple):
    kind: str
    source: str
    name: str | None = None
    number: int = 0
    length: Micros = 0
    detail: str = ""
    task: TaskView | None = None

    @property
    def tone(self) -> str:
        return "bad" if self.kind in _BAD else "warn" if self.kind in _WARN else "held"

    @property
    def rank(self) -> tuple[int, str]:
        """The problem's place in the list. By size, the list would reorder under its reader."""
        return _KINDS.index(self.kind), self.name or ""


def find_problems(source: str, situation: Situation, *, is_recovering: bool) -> list[Problem]:
    """What needs a look. Just after an outage, one line stands for the workers that seem gone."""
    found = list(_problems(source, situation))
    certain = [each for each in found if each.kind not in ("unserved", "abandoned", "orphan")]
    is_in_doubt = is_recovering and certain != found
    return [*certain, Problem("recovering", source)] if is_in_doubt else found


def _problems(source: str, situation: Situation) -> Iterator[Problem]:
    if situation.phase != "started":
        yield Problem("stopped", source, detail=situation.phase)
    if situation.is_paused:
        yield Problem("scheduler", source)
    if situation.slowed_by is not None:
        yield Problem("slowed", source, detail=situation.slowed_by)
    if situation.lingering:
        yield Problem("lingering", source, number=situation.lingering)
    is_held = situation.is_paused or situation.phase != "started"
    for task in situation.tasks:
        for kind, number, length in _troubles(task, is_held=is_held or task.is_paused):
            yield Problem(kind, source, task.name, number, length, task=task)


def _troubles(task: TaskView, *, is_held: bool) -> Iterator[tuple[str, int, Micros]]:
    # Workers of 0.1 do not announce themselves, but their leases show.
    is_unserved = task.workers == 0 and task.running == task.lapsed
    if task.is_paused:
        yield "task", task.due, 0
    elif is_unserved and task.lateness:
        yield "unserved", task.due_ready + task.lapsed, task.lateness
    elif is_unserved and task.pending > task.orphans + task.paused:
        yield "abandoned", task.pending, 0
    elif not is_held and task.lateness >= _LATE_AFTER and (task.due_ready or task.is_ready_cut):
        yield "late", max(task.due_ready, 1), task.lateness
    if not is_held and task.held_for >= _STUCK_AFTER:
        yield "held", 0, task.held_for
    if task.lapsed:
        yield "lapsed", task.lapsed, 0
    elif task.running_for >= _STUCK_AFTER:
        yield "stuck", 0, task.running_for
    counts = {
        "unreadable": task.due_unreadable,
        "series": task.failing_series,
        "failed": 0 if task.is_failure_old else task.failed,
        "ended": task.ended_series,
        "expired": task.expired,
        "orphan": task.orphans,
        "paused": 0 if task.is_paused else task.paused,
    }
    yield from ((kind, count, 0) for kind, count in counts.items() if count)


async def foresee_series(series: Sequence[SeriesView], now: Micros, forecast: Forecast) -> Steps:
    for each in series:
        if not (each.job.is_paused or each.slot_at is None or each.job.waits_without_end):
            forecast[each.job.name].update(await in_thread(_slots_by_cell, each, now))
            yield _WORK_OF_A_SERIES


def _slots_by_cell(series: SeriesView, now: Micros) -> Counter[int]:
    """Count a series' slots of the next day, a cell at a time, since there may be millions."""
    assert series.slot_at is not None
    cells: Counter[int] = Counter()
    if series.trigger is None:
        return Counter([series.slot_at // TIMELINE_CELL] if series.slot_at <= now + DAY else [])
    # A series that waits at a step starts no slot before that wait ends.
    horizon = max(now, series.job.due_at or now) if series.job.waits_for else now
    left = _runs_left(series)
    slots = Slots(series.trigger, WallScale(lambda: horizon), series.slot_at)
    with suppress(Exception):  # A trigger may be the user's code, which its scheduler reports.
        if series.slot_at <= horizon:
            slots.catch_up(0)
            slots.step()
        while left > 0 and slots.slot is not None and slots.slot <= now + DAY:
            cell = int(slots.slot) // TIMELINE_CELL
            horizon = min((cell + 1) * TIMELINE_CELL - 1, now + DAY)
            cells[cell] = int(min(left, 1 + slots.catch_up(0)))
            left -= cells[cell]
            slots.step()
    return cells


def next_slots(series: SeriesView, now: Micros, count: int) -> list[Micros]:
    """When a series' next attempts are due: that of an unfinished run, if any, then its slots."""
    job, slot_at, trigger = series.job, series.slot_at, series.trigger
    due_at = job.due_at if job.state == "pending" and not job.is_paused else None
    found = [] if due_at is None else [due_at]
    if job.waits_without_end:
        return []
    if slot_at is None or trigger is None:
        return found or ([] if slot_at is None else [slot_at])
    horizon = now if due_at is None else max(now, due_at + _ROUNDING)
    slots = Slots(trigger, WallScale(lambda: horizon), slot_at)
    # A retry or an added run that comes before the slot uses up none of `times`.
    is_extra = bool(found) and slot_at > horizon
    with suppress(Exception):
        if slot_at <= horizon:
            slots.catch_up(0)
            slots.step()
        while slots.slot is not None and len(found) < min(count, _runs_left(series) + is_extra):
            found.append(int(slots.slot))
            slots.catch_up(0)
            slots.step()
    return found


def _runs_left(series: SeriesView) -> float:
    times = None if series.trigger is None else series.trigger.times
    return float("inf") if times is None else times - series.runs


def to_timeline(situation: Situation, forecast: Forecast) -> list[tuple[str | None, list[int]]]:
    """The tasks that have something due, the soonest first. The last row may sum up the rest."""
    first = situation.now // TIMELINE_CELL
    rows = []
    for task in situation.tasks:
        one_shots, slots = task.timeline, forecast.get(task.name, Counter())
        if (one_shots or slots) and not task.is_paused:
            cells = [one_shots[n] + slots[n] for n in range(first, first + _TIMELINE_CELLS)]
            rows += [(task.name, cells)] if any(cells) else []
    rows.sort(key=lambda row: (next(n for n, each in enumerate(row[1]) if each), row[0] or ""))
    if len(rows) > _TIMELINE_ROWS:
        rest = [cells for _, cells in rows[_TIMELINE_ROWS - 1 :]]
        rows[_TIMELINE_ROWS - 1 :] = [(None, list(map(sum, zip(*rest, strict=True))))]
    return rows
