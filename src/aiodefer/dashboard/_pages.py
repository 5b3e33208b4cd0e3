"""The pages that only look. Each gathers the data of the template that has its name."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from starlette.exceptions import HTTPException

from aiodefer._errors import AiodeferError
from aiodefer._policy.timescales import seconds_to_micros

from ._memory import MemorySource
from ._overview import Forecast, Problem, find_problems, foresee_series, next_slots, to_timeline
from ._query import OUTCOMES, STATES, Query
from ._scans import Visit
from ._text import in_thread
from ._views import DAY, MAX_SERIES, PAGE_SIZE, TIMELINE_CELL, RunCounts, RunSelection, Selection

if TYPE_CHECKING:
    from ._stored import StoredSource

Source: TypeAlias = "MemorySource | StoredSource"  # Its `id` tells which.
Context: TypeAlias = dict[str, object]
Search = TypeVar("Search", Selection, RunSelection)

# The width of a bar in the charts, and how many there are.
_SPANS = {"hour": (seconds_to_micros(60), 60), "day": (seconds_to_micros(1800), 48)}
_ATTEMPTS_SHOWN = 20
_CHILDREN_SHOWN = 20
_NEXT_SLOTS = 3


class Asking(NamedTuple):
    """What a page is made from."""

    source: Source
    sources: Sequence[Source]
    query: Query
    visit: Visit


async def _overview(asking: Asking) -> Context:
    source, sources, query, visit = asking
    period = query.choice("span", _SPANS) or "day"
    offset = query.offset()
    situation = await source.situation(visit)
    problems = find_problems(source.id, situation, is_recovering=source.is_recovering)
    troubled = {problem.name for problem in problems}
    # One look must be enough, so the other source's problems show here as well.
    for other in sources:
        if other is not source:
            try:
                seen = await other.situation(visit)
                problems += find_problems(other.id, seen, is_recovering=other.is_recovering)
            except AiodeferError as error:
                other.note_outage()
                problems.append(Problem("down", other.id, detail=str(error)))

    forecast: Forecast = defaultdict(Counter)
    series = await source.series()
    fill = partial(foresee_series, series, situation.now)
    timeline = to_timeline(situation, await source.scans.read(visit, "slots", forecast, fill))
    tasks = sorted(situation.tasks, key=lambda t: (t.name not in troubled, t.name or "\uffff"))
    return {
        "now": situation.now,
        "problems": sorted(problems, key=lambda problem: problem.rank),
        "tasks": tasks[offset : offset + PAGE_SIZE],
        "offset": offset,
        "following": offset + PAGE_SIZE if len(tasks) > offset + PAGE_SIZE else None,
        "period": period,
        "activity": deepcopy(
            await source.activity(visit, RunCounts(situation.now, *_SPANS[period]))
        ),
        "timeline": timeline,
        "cell": TIMELINE_CELL,
        "day": DAY,
        "unknown_triggers": sum(each.trigger is None for each in series),
        "cut_at": MAX_SERIES if len(series) >= MAX_SERIES else None,
    }


async def _jobs(asking: Asking) -> Context:
    source, _, query, visit = asking
    wanted, after = query.selection()._replace(id=None), query.cursor()
    jobs, following = await source.jobs(visit, wanted, after)
    if not jobs and (trimmed := _trim(wanted)) != wanted:
        jobs, following = await source.jobs(visit, trimmed, after)
        wanted = trimmed if jobs else wanted
    paused = await source.admin.paused_tasks() if source.id == "store" and wanted.name else None
    return {
        "wanted": wanted._asdict(),
        "states": STATES,
        "paused_tasks": paused,
        "jobs": jobs,
        "is_first": after is None,
        "following": following,
    }


async def _job(asking: Asking) -> Context:
    source, _, query, visit = asking
    if (id := query.number("id")) is None:
        raise HTTPException(400, "This address needs the id of a job.")
    job = await source.job(visit, id)
    # A series may have a hundred thousand runs, and only their key's index has them in order.
    is_by_key = source.id == "store" and job is not None and job.trigger is not None
    wanted = RunSelection(key=job.key) if job and is_by_key else RunSelection(id=id)
    # A run's address is its cursor, and the list then begins with that run.
    first = query.cursor("run")
    after = first and (*first[:-1], min(first[-1] + 1, 2**63 - 1))
    runs = await source.runs(wanted, after, _ATTEMPTS_SHOWN + 1)
    offset = query.offset()
    steps: Sequence[object] = ()
    children: Sequence[object] = ()
    if job and job.has_steps and source.id == "store":
        steps = await source.admin.latest_steps(id, offset, PAGE_SIZE + 1)
        children = await source.children(job, _CHILDREN_SHOWN + 1)
    holder_id = next((wait.job_id for wait in job.waits if wait.job_id), None) if job else None
    return {
        "id": id,
        "holder": holder_id and await source.job(visit, holder_id),
        "job": job,
        "parent": job and job.parent_id and await source.job(visit, job.parent_id),
        "steps": steps[:PAGE_SIZE][::-1],
        "offset": offset,
        "following": offset + PAGE_SIZE if len(steps) > PAGE_SIZE else None,
        "children": children[:_CHILDREN_SHOWN],
        "has_more_children": len(children) > _CHILDREN_SHOWN,
        "first_run": first,
        "runs": [run for run in runs[:_ATTEMPTS_SHOWN] if run.job_id == id],
        "more_runs": wanted._asdict() if len(runs) > _ATTEMPTS_SHOWN else None,
    }


async def _runs(asking: Asking) -> Context:
    source, _, query, _ = asking
    outcome, after = query.choice("outcome", OUTCOMES), query.cursor()
    wanted = RunSelection(outcome, query.text("name"), query.text("key"), query.number("id"))
    runs = await source.runs(wanted, after, PAGE_SIZE + 1)
    if not runs and (trimmed := _trim(wanted)) != wanted:
        runs = await source.runs(trimmed, after, PAGE_SIZE + 1)
        wanted = trimmed if runs else wanted
    since = query.time("since")
    recent = [run for run in runs if since is None or run.ended_at >= since]
    return {
        "wanted": wanted._asdict() | {"since": since},
        "outcomes": OUTCOMES if source.id == "store" else (*OUTCOMES[:3], "expired"),
        "runs": recent[:PAGE_SIZE],
        "is_first": after is None,
        "following": recent[PAGE_SIZE - 1].position if len(recent) > PAGE_SIZE else None,
    }


async def _series(asking: Asking) -> Context:
    source, _, query, _ = asking
    offset = query.offset()
    now, series = await source.now(), await source.series()
    cut_at = MAX_SERIES if len(series) >= MAX_SERIES else None
    if (failing := query.text("failing")) is not None:
        series = [each for each in series if each.is_failing and each.job.name == failing]
    series.sort(
        key=lambda each: (not (each.is_failing or each.is_orphan), each.job.name, each.job.id)
    )
    page = series[offset : offset + PAGE_SIZE]
    outcomes = await source.outcomes([each.job for each in page])
    slots = await in_thread(lambda: [next_slots(each, now, _NEXT_SLOTS) for each in page])
    return {
        "now": now,
        "rows": list(zip(page, outcomes, slots, strict=True)),
        "cut_at": cut_at,
        "failing": failing,
        "offset": offset,
        "following": offset + PAGE_SIZE if len(series) > offset + PAGE_SIZE else None,
    }


async def _workers(asking: Asking) -> Context:
    source = asking.source
    if source.id == "store":
        return {"workers": await source.admin.workers()}
    return {
        "statistics": source.scheduler.statistics(),
        "phase": source.scheduler._lifecycle.describe(),
        "is_paused": source.scheduler.paused,
    }


def _trim(wanted: Search) -> Search:
    """The same search without the spaces that pasting leaves around a task, a tag or a key."""
    texts = {field: each for field, each in wanted._asdict().items() if type(each) is str}
    trimmed: dict[str, Any] = {field: each.strip() or each for field, each in texts.items()}
    return wanted._replace(**trimmed)


# By path. The overview's is empty.
PAGES: dict[str, Callable[[Asking], Awaitable[Context]]] = {
    "": _overview,
    "jobs": _jobs,
    "job": _job,
    "runs": _runs,
    "series": _series,
    "workers": _workers,
}
