"""Stored jobs, runs and steps as a table or as JSON."""

import json
import sys
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from datetime import datetime

from aiodefer._checks import printable
from aiodefer._policy import Recurring
from aiodefer._policy.timescales import END_OF_TIME, to_micros
from aiodefer.durable import StoredJob, StoredRun, StoredStep

_MAX_CELL_WIDTH = 60


def print_json(value: object) -> None:
    print(json.dumps(value, default=_to_plain))


def _to_plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Recurring) or not is_dataclass(value):
        return repr(value)
    return {each.name: getattr(value, each.name) for each in fields(value) if each.name[0] != "_"}


def print_jobs(jobs: list[StoredJob]) -> None:
    # Columns that most stores have no use for.
    extras = [each for each in ("priority", "tag") if any(getattr(job, each) for job in jobs)]

    def cells(job: StoredJob) -> Iterable[object]:
        state = "paused" if job.paused and job.state == "pending" else job.state
        yield from (job.id, state, to_time(job.due_at), job.attempts, job.name, job.key)
        yield from (getattr(job, each) for each in extras)
        yield from (to_arguments(job), job.last_error)

    headings = ["ID", "STATE", "DUE", "ATTEMPTS", "NAME", "KEY", *map(str.upper, extras)]
    print_table([*headings, "ARGS", "LAST ERROR"], map(cells, jobs))


def print_runs(runs: list[StoredRun]) -> None:
    def cells(run: StoredRun) -> Iterable[object]:
        ended_at, took = to_time(run.ended_at), _to_seconds(run.started_at, run.ended_at)
        return run.job_id, run.outcome, ended_at, took, run.attempt, run.name, run.key, run.error

    headings = ["JOB", "OUTCOME", "ENDED", "SECONDS", "ATTEMPT", "NAME", "KEY", "ERROR"]
    print_table(headings, map(cells, runs))


def print_steps(steps: list[StoredStep]) -> None:
    def cells(step: StoredStep) -> Iterable[object]:
        result = None if step.result is None else json.dumps(step.result, ensure_ascii=False)
        took = _to_seconds(step.started_at, step.ended_at)
        return step.name, step.kind, step.state, to_time(step.started_at), took, result

    print_table(["NAME", "KIND", "STATE", "STARTED", "SECONDS", "RESULT"], map(cells, steps))


def _to_seconds(start: datetime | None, end: datetime | None) -> str | None:
    return None if start is None or end is None else f"{(end - start).total_seconds():.3f}"


def to_arguments(job: StoredJob) -> str:
    """A job's positional arguments as a JSON list, and then any keywords as a JSON object."""
    parts = [job.args, job.kwargs] if job.kwargs else [job.args]
    return " ".join(json.dumps(each, ensure_ascii=False) for each in parts)


def to_time(moment: datetime) -> str | None:
    """None for the due time of a job that waits without an end."""
    if to_micros(moment) >= END_OF_TIME:
        return None
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def print_table(headings: list[str], body: Iterable[Iterable[object]]) -> None:
    rows = [headings, *([_to_cell(cell) for cell in cells] for cells in body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def to_line(value: object) -> str:
    """`value` as one printable line, so that stored text cannot command the terminal."""
    encoding = sys.stdout.encoding or "ascii"
    return printable(str(value)).encode(encoding, "backslashreplace").decode(encoding)


def _to_cell(value: object) -> str:
    text = "-" if value is None else to_line(str(value)[: _MAX_CELL_WIDTH + 1])
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."
