"""Work of several steps, for stored, async tasks.

After a wait, a retry or a crash, the task is called again from its top, and each step that has
finished gives its saved answer at once. A step is known by its name within its job. Code between
steps runs again, and so do `finally` and `async with`.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence, Sized
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar, TypeVarTuple, overload

import anyio.lowlevel

from aiodefer._callbacks import place_of
from aiodefer._checks import Duration, check_flag, show, to_moment, to_seconds
from aiodefer._policy.snooze import snooze_in
from aiodefer._policy.timescales import seconds_to_micros
from aiodefer._state.attempt import CURRENT_ATTEMPT

from ._bulk import to_arguments
from ._calls import BoundTask
from ._codec import Codec, adapter_of_value, first_problem
from ._current import current_jobs
from ._results import error_of_ending
from ._rules.limits import dump_group
from ._rules.notes import describe
from ._rules.payloads import with_header
from ._steps.gather import Plan, reach_gather
from ._steps.replay import Replay, StepFailedError
from ._steps.row import MAX_CHILDREN, StepKind, StepRow
from ._steps.rules import ReachWait, SaveRun
from ._steps.threads import call_function
from ._worker.worker import LeasedAttempt

__all__ = ["gather", "receive", "run", "sleep"]

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_ROWS_PER_TURN = 200  # Of the loop, while the rows of a gather are checked.


@overload
async def run(name: str, function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T: ...


@overload
async def run(name: str, function: Callable[[*Ts], T], /, *args: *Ts) -> T: ...


async def run(name: str, function: Callable[[*Ts], Any], /, *args: *Ts) -> Any:
    """Call `function(*args)`, a sync one in a thread, and return once its result is saved.

    The result is stored by the function's return annotation. The function runs at least once, and
    never again once its result or its failure is saved.

    Raises:
        StepFailedError: The function has raised. If the attempt ends with this error, the failure
            is forgotten, so a retry runs the function again.
    """
    replay = _current_replay("run")
    place = place_of(function, None)
    step = await replay.find(name, "run")
    codec, cause = Codec(name, function, {}, what="step"), None
    if not step.has_answer:
        with replay.working_on(step):
            clock = current_jobs()._admin.clock
            began_at = clock.monotonic()
            try:
                value = await call_function(partial(function, *args), place, replay.threads)
            except Exception as error:
                if snooze_in(error) is not None:
                    raise
                step, cause = step._replace(state="failed", error=describe(error)), error
            else:
                step = step._replace(state="succeeded", value=_encode(replay, codec, name, value))
            duration = seconds_to_micros(clock.monotonic() - began_at)
            save = SaveRun(id=step.job_id, claim=replay.claim, step=step, duration=duration)
            step = await replay.commit(step, save)
    if step.state == "failed":
        failure = StepFailedError(f"step {name!r} has failed: {step.error}")
        raise replay.note_error(failure, step) from cause
    return replay.decode(partial(codec.decode_result, step.value or ""))


def _encode(replay: Replay, codec: Codec, name: str, value: object) -> str:
    try:
        return codec.encode_result(value)
    except Exception as error:
        kind = type(error) if type(error) is ValueError else TypeError
        replay.fail(kind(f"the result of step {name!r} cannot be stored: {error}"))


async def sleep(name: str, when: Duration | datetime) -> None:
    """Go on after a duration, or at an aware datetime. Till then the job is pending, in no worker.

    Its end is fixed when it is first reached. `run_now` ends it.
    """
    await _wait(_current_replay("sleep"), name, "sleep", lambda: to_moment(when, "when"))


@overload
async def receive(name: str, kind: type[T], *, timeout: Duration | None = None) -> T: ...


@overload
async def receive(name: str, kind: object = None, *, timeout: Duration | None = None) -> Any: ...


async def receive(name: str, kind: object = None, *, timeout: Duration | None = None) -> Any:
    """Wait for the signal with this name from `jobs.send`, which may have come already.

    Args:
        kind: The type to restore the signal's value to. With none, it is plain JSON.
        timeout: Counts from when the step is first reached.

    Raises:
        TimeoutError: No such signal came in time.
        TypeError: The signal's value does not fit `kind`.
    """
    replay = _current_replay("receive")
    try:
        adapter = adapter_of_value(Any if kind is None else kind)
    except Exception as error:
        raise TypeError(
            f"kind must be a type that pydantic can read from JSON, not {show(kind)}; pass a plain "
            "type, a dataclass or a model, and any timeout as timeout=..."
        ) from error

    def to_timeout() -> float | None:
        return None if timeout is None else to_seconds(timeout, "timeout")

    step = await _wait(replay, name, "receive", to_timeout)
    if step.state == "expired":
        raise TimeoutError(f"the signal {name!r} did not come within its timeout")
    try:
        return adapter.validate_json(f"[{step.value}]")[0]
    except ValueError as error:
        raise TypeError(
            f"the signal {name!r} has the value {show(step.value)}, which does not fit "
            f"{show(kind)}: {first_problem(error)}; change the sender, or the kind"
        ) from None


async def _wait(
    replay: Replay, name: str, kind: StepKind, check_when: Callable[[], float | datetime | None]
) -> StepRow:
    # A saved wait has its end, and a time that is computed afresh may be negative by now.
    when = None if await replay.has_saved(name) else check_when()
    if (step := await replay.find(name, kind)).has_answer:
        return step
    with replay.working_on(step):
        reach = ReachWait(id=step.job_id, claim=replay.claim, step=step, when=when)
        return await replay.commit(step, reach)


@overload
async def gather(
    name: str,
    task: Callable[[*Ts], Awaitable[T]],
    rows: Iterable[tuple[*Ts]],
    *,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...


@overload
async def gather(
    name: str,
    task: Callable[[*Ts], Awaitable[T]],
    rows: Iterable[tuple[*Ts]],
    *,
    return_exceptions: bool,
) -> list[T | Exception]: ...


@overload
async def gather(
    name: str,
    task: Callable[[*Ts], T],
    rows: Iterable[tuple[*Ts]],
    *,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...


@overload
async def gather(
    name: str, task: Callable[[*Ts], T], rows: Iterable[tuple[*Ts]], *, return_exceptions: bool
) -> list[T | Exception]: ...


async def gather(
    name: str,
    task: Callable[..., Any],
    rows: Iterable[Sequence[Any]],
    *,
    return_exceptions: bool = False,
) -> list[Any]:
    """Store a job of `task` for each row of arguments, and give their results once all have ended.

    The rows are fixed when the step is first reached, and the results come in their order.

    Args:
        return_exceptions: Put the error of a child that did not succeed in the list.

    Raises:
        ExceptionGroup: Of what `result` would raise for each child that did not succeed. If the
            attempt ends with any of those errors, its retry runs only those children again.
    """
    replay = _current_replay("gather")
    check_flag(return_exceptions, "return_exceptions")
    bound = current_jobs()._calls.bind(task)
    if not (step := await replay.find(name, "gather")).has_answer:
        with replay.working_on(step):
            others, plan = replay.used_bytes - step.size, None
            if not replay.is_saved(step):
                plan = await _to_plan(replay, bound, rows)
                step = step._replace(plan_size=sum(map(len, plan.payloads)))
            work = partial(reach_gather, claim=replay.claim, new=step, plan=plan, used_bytes=others)
            step = await replay.commit(step, work)

    errors: list[Exception] = []

    def read(id: int, outcome: str, text: str | None) -> Any:
        if outcome == "succeeded":
            return bound.task.codec.decode_result(text or "")
        errors.append(replay.note_error(error_of_ending(id, bound.task.name, outcome, text), step))
        return errors[-1]

    results = replay.decode(lambda: [read(*each) for each in json.loads(step.value or "")])
    if errors and not return_exceptions:
        raise ExceptionGroup(f"step {name!r}: {step.error}", errors)
    return results


async def _to_plan(replay: Replay, bound: BoundTask, rows: Iterable[Sequence[Any]]) -> Plan:
    if not isinstance(rows, Iterable):
        raise TypeError(
            f"rows must be an iterable of argument tuples, not {show(rows)}; pass a list, as in "
            "[(file,) for file in files]"
        )
    task, size = bound.task, 0
    plan = Plan(task.name, task.priority, current_jobs()._calls.note_origin(), [], [], [])
    for index, row in enumerate(rows):
        if (count := len(rows) if isinstance(rows, Sized) else index + 1) > MAX_CHILDREN:
            replay.fail(
                ValueError(
                    f"a gather can have {MAX_CHILDREN:,} rows, and this one has {count:,} or more; "
                    "give each child a batch, or gather in several steps"
                )
            )
        try:
            args = to_arguments(row)
            payload = with_header(bound.encode(args))
            plan.groups.append(dump_group(task.limit, args))
        except (TypeError, ValueError) as error:
            error.add_note(f"That is the row at index {index} of the gather.")
            replay.fail(error)
        plan.payloads.append(payload)
        plan.ids.append(0)
        replay.check_size(size := size + len(payload))
        if index % _ROWS_PER_TURN == _ROWS_PER_TURN - 1:
            await anyio.lowlevel.checkpoint()
    return plan


def _current_replay(call: str) -> Replay:
    attempt = CURRENT_ATTEMPT.get()
    if attempt is None or not isinstance(keeper := attempt.options.keeper, LeasedAttempt):
        raise RuntimeError(
            f"steps.{call} works only inside a stored task, which a DurableScheduler's worker "
            "runs; in memory a plain `await` does all of this, and in a test use testing.override"
        )
    if attempt.is_in_thread:
        raise RuntimeError(f"steps.{call} works only in an async task; make it an `async def`")
    return keeper.replay()
