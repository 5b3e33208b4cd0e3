"""The `show` subcommand: one job, why it waits, its steps and its attempts."""

from aiodefer.durable import DurableScheduler, StoredJob

from .commands import CommandError, on_store, refuse_first_release
from .output import print_json, print_runs, print_steps, to_arguments, to_line, to_time

_MAX_ROWS = 100


@on_store
async def show(store: DurableScheduler, id: int, as_json: bool) -> None:
    refuse_first_release(store, "cannot tell why a job waits")
    try:
        waits = await store.explain(id)
    except LookupError as error:
        raise CommandError(f"{error}; list the ids with jobs or history") from None
    if (job := await store.find(id)) is None:
        raise CommandError(f"job {id} has just been removed")
    steps, attempts = await store.steps(id), await store.history(id=id, limit=_MAX_ROWS)
    if as_json:
        print_json({"job": job, "waits": waits, "steps": steps, "attempts": attempts})
        return
    _print_facts(job)
    if job.state == "pending":
        print("\nWhy it waits:")
        for wait in waits or ["Nothing holds it back, and a worker has room for it."]:
            print(f"  {to_line(wait)}")
    if steps:
        which = f"The last {_MAX_ROWS} of {len(steps)} steps" if steps[_MAX_ROWS:] else "Steps"
        print(f"\n{which}, in order:")
        print_steps(steps[-_MAX_ROWS:])
    if attempts:
        which = f"The last {_MAX_ROWS} attempts" if len(attempts) == _MAX_ROWS else "Attempts"
        print(f"\n{which}, newest first:")
        print_runs(attempts)


def _print_facts(job: StoredJob) -> None:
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
