"""The `stats` subcommand: a store's tasks and workers, what is amiss, and a health check."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from aiodefer._checks import to_seconds
from aiodefer.durable._admin import SeriesNote, StoreFigures, TaskFigures

from .commands import ask
from .errors import CommandError
from .output import print_json, print_table, to_time

# A title, the headings, and the rows.
_Section = tuple[str, str, list[Iterable[object]]]

_MAX_NAMED = 3


def stats(url: str, schema: str | None, as_json: bool, max_lateness: float | None) -> None:
    if max_lateness is not None:
        to_seconds(max_lateness, "--max-lateness")
    figures = ask(
        url,
        schema,
        lambda store: store._admin.figures(),
        old_store_lacks="has no figures by task",
    )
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
    def cells(task: TaskFigures) -> Iterable[object]:
        counts = (_to_count(each, figures) for each in (task.pending, task.due))
        yield from (task.name, *counts, task.running, _to_count(task.failed, figures))
        yield from (f"{task.lateness:.1f}", task.workers, "yes" if task.paused else None)

    headings = "TASK PENDING DUE RUNNING FAILED LATENESS WORKERS PAUSED"
    print_table(headings.split(), map(cells, figures.tasks))
    if not figures.workers:
        print("\nNo worker is live. Those of aiodefer 0.1 do not announce themselves.")
    if figures.old_snapshot is not None:
        print(f"\n{figures.old_snapshot}")
    for title, headings, rows in _sections(figures):
        if rows:
            print(f"\n{title}")
            print_table(headings.split(), rows)


def _sections(figures: StoreFigures) -> Iterator[_Section]:
    def series(notes: list[SeriesNote]) -> list[Iterable[object]]:
        return [
            (each.id, each.name, each.key, to_time(each.due_at), each.last_error) for each in notes
        ]

    tasks = figures.tasks
    yield (
        "Workers:",
        "ID VERSION TASKS RUNNING STARTED SEEN",
        [
            (w.id, w.version, len(w.tasks), w.running, to_time(w.started_at), to_time(w.seen_at))
            for w in figures.workers
        ],
    )
    failing = sum(task.failing_series for task in tasks)
    which = f", the first {len(figures.failing)}" if failing > len(figures.failing) else ""
    yield f"Series whose last slot failed{which}:", "ID TASK KEY DUE ERROR", series(figures.failing)
    yield (
        "Series that no live worker declares, not counted as late; cancel their keys:",
        "ID TASK KEY DUE ERROR",
        series(figures.orphans),
    )
    yield (
        "Due but paused, not counted as late:",
        "TASK JOBS",
        [(task.name, _to_count(task.due_paused, figures)) for task in tasks if task.due_paused],
    )
    yield (
        "Due but unreadable, and left for a worker that can read them:",
        "TASK JOBS",
        [(t.name, _to_count(t.due_unreadable, figures)) for t in tasks if t.due_unreadable],
    )
    yield (
        "Due but waiting for a key or a limit, not counted as late:",
        "TASK JOBS SECONDS LONGEST-RUN",
        [
            (t.name, _to_count(t.due_held, figures), f"{t.held_for:.1f}", f"{t.running_for:.1f}")
            for t in tasks
            if t.due_held
        ],
    )


def _to_count(count: int, figures: StoreFigures) -> str:
    return f"{count}+" if count >= figures.limit else str(count)
