"""The `show` subcommand: one job, why it waits, and its attempts."""

from typing import NamedTuple

from aiodefer._policy import Wait
from aiodefer.durable import DurableScheduler, StoredJob, StoredRun

from .commands import ask
from .errors import CommandError
from .output import print_json, print_runs, to_arguments, to_line, to_time

_MAX_RUNS = 100


class _Story(NamedTuple):
    job: StoredJob
    waits: tuple[Wait, ...]
    attempts: list[StoredRun]


def show(url: str, schema: str | None, id: int, as_json: bool) -> None:
    async def read(store: DurableScheduler) -> _Story:
        try:
            waits = await store.explain(id)
        except LookupError as error:
            raise CommandError(f"{error}; list the ids with jobs or history") from None
        if (job := await store.find(id)) is None:
            raise CommandError(f"job {id} has just been removed")
        return _Story(job, waits, await store.history(id=id, limit=_MAX_RUNS))

    story = ask(url, schema, read, old_store_lacks="cannot tell why a job waits")
    if as_json:
        print_json(story._asdict())
    else:
        _print_story(story)


def _print_story(story: _Story) -> None:
    job = story.job
    facts = {
        "Job": job.id,
        "Task": job.name,
        "State": job.state,
        "Key": job.key,
        "Tag": job.tag,
        "Priority": job.priority or None,
        "Trigger": job.trigger and repr(job.trigger),
        "Arguments": to_arguments(job) if job.args or job.kwargs else None,
        "Progress": job.progress,
        "Due": to_time(job.due_at),
        "Attempts": job.attempts,
        "Last error": job.last_error,
    }
    for label, value in facts.items():
        if value is not None:
            print(f"{f'{label}:':12}{to_line(value)}")
    if job.state == "pending":
        print("\nWhy it waits:")
        for wait in story.waits or ["Nothing holds it back, and a worker has room for it."]:
            print(f"  {to_line(wait)}")
    if story.attempts:
        which = f"The last {_MAX_RUNS} attempts" if len(story.attempts) == _MAX_RUNS else "Attempts"
        print(f"\n{which}, newest first:")
        print_runs(story.attempts)
