"""The `stats` subcommand: a store's tasks and workers, what is amiss, and a health check."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from aiodefer._checks import to_seconds
from aiodefer.durable import DurableScheduler
from aiodefer.durable._admin import SeriesNote, StoreFigures, TaskFigures

from .commands import CommandError, on_store, refuse_first_release
from .output import print_json, print_table, to_time

_MAX_NAMED = 3


def stats(max_lateness: float | None, **options: object) -> None:
    if max_lateness is not None:  # Before the store is opened, which may fail too.
        to_seconds(max_lateness, "--max-lateness")
    _check(max_lateness=max_lateness, **options)


@on_store
async def _check(store: DurableScheduler, as_json: bool, max_lateness: float | None) -> None:
    refuse_first_release(store, "has no figures by task")
    figures = await store._admin.figures()
    if as_json:
        print_json({"lateness": figures.lateness, **asdict(figures)})
    else:
        _print_tables(figures)
    if max_lateness is not None and figures.lateness > max_lateness:
        sys.stdout.flush()
        raise CommandError(_describe_backlog(figures, max_lateness))


def _describe_backlog(figures: StoreFigures, max_lateness: float) -> str:
    late = [task for task in figures.tasks if task.lateness > max_lateness]
    late.sort(key=lambda task: task.lateness, reverse=True)
    named = [
        f"{task.name!r} by {task.lateness:.1f} s, with {task.workers or 'no'} worker(s)"
        for task in late[:_MAX_NAMED]
    ]
    return f"{len(late)} task(s) are more than {max_lateness:g} s late: {'; '.join(named)}"


def _print_tables(figures: StoreFigures) -> None:
    def count(jobs: int) -> str:
        return f"{jobs}+" if jobs >= figures.limit else str(jobs)

    def cells(task: TaskFigures) -> Iterable[object]:
        counts = count(task.pending), count(task.due), task.running, count(task.failed)
        paused = "yes" if task.paused else None
        return task.name, *counts, f"{task.lateness:.1f}", task.workers, paused

    headings = "TASK PENDING DUE RUNNING FAILED LATENESS WORKERS PAUSED"
    print_table(headings.split(), map(cells, figures.tasks))
    if not figures.workers:
        print("\nNo worker is live. Those of aiodefer 0.1 do not announce themselves.")
    if figures.old_snapshot is not None:
        print(f"\n{figures.old_snapshot}")
    workers = [
        (w.id, w.version, len(w.tasks), w.running, to_time(w.started_at), to_time(w.seen_at))
        for w in figures.workers
    ]
    _print_section("Workers:", "ID VERSION TASKS RUNNING STARTED SEEN", workers)
    failing = sum(task.failing_series for task in figures.tasks)
    which = f", the first {len(figures.failing)}" if failing > len(figures.failing) else ""
    _print_series(f"Series whose last slot failed{which}:", figures.failing)
    orphaned = "Series that no live worker declares, not counted as late; cancel their keys:"
    _print_series(orphaned, figures.orphans)
    _print_section(
        "Due but paused, not counted as late:",
        "TASK JOBS",
        [(t.name, count(t.due_paused)) for t in figures.tasks if t.due_paused],
    )
    _print_section(
        "Due but unreadable, and left for a worker that can read them:",
        "TASK JOBS",
        [(t.name, count(t.due_unreadable)) for t in figures.tasks if t.due_unreadable],
    )
    _print_section(
        "Due but waiting for a key or a limit, not counted as late:",
        "TASK JOBS SECONDS LONGEST-RUN",
        [
            (t.name, count(t.due_held), f"{t.held_for:.1f}", f"{t.running_for:.1f}")
            for t in figures.tasks
            if t.due_held
        ],
    )


def _print_series(title: str, notes: list[SeriesNote]) -> None:
    rows = [(each.id, each.name, each.key, to_time(each.due_at), each.last_error) for each in notes]
    _print_section(title, "ID TASK KEY DUE ERROR", rows)


def _print_section(title: str, headings: str, rows: Sequence[Iterable[object]]) -> None:
    if rows:
        print(f"\n{title}")
        print_table(headings.split(), rows)
