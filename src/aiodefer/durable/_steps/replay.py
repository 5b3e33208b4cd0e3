"""One call of a task that has steps: what it has used and saved, and how it has ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import anyio

from aiodefer._callbacks import leaves
from aiodefer._errors import AiodeferError
from aiodefer._log import logger
from aiodefer._loop.attempts import AttemptResult, Ending
from aiodefer._policy.timescales import END_OF_TIME
from aiodefer.durable._checks import check_text
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.thread import StoreThread, Work

from .gather import TooLargeError
from .row import MAX_JOB_BYTES, MAX_STEPS, StepKind, StepRow, digest_of
from .rules import own_row
from .tables import read_steps

T = TypeVar("T")
E = TypeVar("E", bound=Exception)

_MAX_THREADS = 32  # For the sync steps of one job.
# In real seconds: the pauses between tries at a store that is down.
_PAUSES = (0.05, 0.1, 0.2, 0.5, *[1.0] * 60)


class StepFailedError(AiodeferError):
    """A step's function has raised. In the call that ran the function, that error is the cause."""


class LeaveTask(BaseException):
    """Ends this call of the task, as for a wait. Let it pass."""

    _outcome = "interrupted"  # For tracing.


class Replay:
    """The steps of one call of a task, on the loop.

    Args:
        is_void: Whether the claim is of a store that has since been replaced.
    """

    def __init__(self, claim: Row, thread: StoreThread, is_void: Callable[[], bool]) -> None:
        self.claim = claim
        self.used_bytes = 0
        self.threads = anyio.CapacityLimiter(_MAX_THREADS)  # anyio's own is FastAPI's too.
        self._thread = thread
        self._is_void = is_void
        self._saved: dict[str, StepRow] | None = None if claim.has_steps else {}
        self._loading = anyio.Lock()
        self._used: set[str] = set()
        self._count = self._next_number = 0
        self._in_progress: list[StepRow] = []
        # Once this is set, no step runs any more, and the task's own ending hardly counts.
        self._verdict: ClaimResult | None = None
        self._errors: dict[int, tuple[Exception, StepRow]] = {}  # Of saved failures, by their id.
        self._unseen: dict[str, StepRow] = {}  # Failures that the task was cancelled before seeing.
        self._is_over = False

    # What each kind of step does, in this order.

    async def find(self, name: str, kind: StepKind) -> StepRow:
        """The saved step with this name, or else a new one that is yet to be saved."""
        self._check_open()
        check_text(name, "a step's name")
        saved = await self._load()
        if (digest := digest_of(name)) in self._used:
            remedy = f"give each its own, as in f{name + '-{index}'!r}"
            if kind == "receive":
                remedy = "wait for a signal once, with the whole timeout"
            self.fail(
                RuntimeError(
                    f"the step {name!r} is used twice in one call of the task, and a step is known "
                    f"by its name alone; {remedy}"
                )
            )
        self._used.add(digest)
        if (step := saved.get(digest)) is not None:
            if step.kind != kind:
                self.fail(
                    RuntimeError(
                        f"the step {name!r} was saved as a {step.kind}, and is now a {kind}; give "
                        "the new step another name, then retry the job"
                    )
                )
            return step
        self._count += 1
        self._next_number += 1
        if self._count > MAX_STEPS:
            self.fail(
                ValueError(
                    f"the step {name!r} would be number {self._count:,}, and a job can have "
                    f"{MAX_STEPS:,}; do more in each step, or go on in a new job"
                )
            )
        claim = self.claim
        return StepRow(claim.id, digest, name, kind, number=self._next_number, token=claim.token)

    async def has_saved(self, name: object) -> bool:
        return isinstance(name, str) and digest_of(name) in await self._load()

    def is_saved(self, step: StepRow) -> bool:
        return step.digest in (self._saved or ())

    @contextmanager
    def working_on(self, step: StepRow) -> Iterator[None]:
        """Note that a step is in progress. A wait leaves the task, so it must be the only one."""
        other = self._in_progress[0] if self._in_progress else None
        if other is not None and not step.kind == other.kind == "run":
            self.fail(
                RuntimeError(
                    f"the steps {other.name!r} and {step.name!r} are in progress together, but a "
                    "sleep, a receive or a gather ends this call of the task, and so must be "
                    "alone; wait outside any task group and any step"
                )
            )
        self._in_progress.append(step)
        try:
            yield
        finally:
            self._in_progress.remove(step)

    def check_size(self, more: int) -> None:
        if self.used_bytes + more > MAX_JOB_BYTES:
            self.fail(TooLargeError(self.used_bytes + more))

    async def commit(self, step: StepRow, work: Work[StepRow | None]) -> StepRow:
        """Have `work` save a step, and return the step's answer. With none yet, leave the task."""
        if step.kind == "run" and step.state == "failed":
            self._unseen[step.digest] = step
        before = step.size if self.is_saved(step) else 0
        self.check_size(step.size - before)
        self.used_bytes += step.size - before  # Now, for the steps beside this one.
        if (saved := await self._ask(work)) is None:
            self._lose_lease()
        self._check_open()
        self._unseen.pop(step.digest, None)
        self.used_bytes += saved.size - step.size
        self.check_size(0)
        if saved.state == "waiting":
            until = END_OF_TIME if saved.until is None else saved.until
            self._leave(ClaimResult(self.claim, Outcome.SUSPENDED, until=until))
        return saved

    def decode(self, read: Callable[[], T]) -> T:
        """A step's answer, by `read`. If that raises, a newer worker may understand the answer."""
        try:
            return read()
        except Exception as error:
            self._leave(ClaimResult.of_error(self.claim, Outcome.UNREADABLE, error))

    def note_error(self, error: E, step: StepRow) -> E:
        """Note that `error` stands for a saved failure, to be forgotten if it ends the attempt."""
        self._errors[id(error)] = error, step
        return error

    def fail(self, error: Exception) -> NoReturn:
        """Fail the job with no retry, even if the task catches the error."""
        self._verdict = ClaimResult(self.claim, Outcome.FAILED, error=error)
        raise error

    def _leave(self, verdict: ClaimResult) -> NoReturn:
        self._verdict = verdict
        self._raise_verdict(verdict)

    def _raise_verdict(self, verdict: ClaimResult) -> NoReturn:
        if verdict.outcome is Outcome.FAILED and verdict.error is not None:
            raise verdict.error
        leave = LeaveTask(f"this call of the task ends here, because {verdict.outcome.value}")
        if verdict.outcome is Outcome.SUSPENDED:
            leave._outcome = "suspended"
        raise leave

    def _check_open(self) -> None:
        if self._is_over:
            raise RuntimeError(
                f"stored {self.claim.subject} has ended, so it can have no more steps; await each "
                "step before the task returns, as a task group does"
            )
        if self._verdict is not None:
            self._raise_verdict(self._verdict)

    def _lose_lease(self) -> NoReturn:
        self._check_open()
        text = "stored %s is no longer this worker's, so its step is not saved, and its run ends"
        logger.warning(text, self.claim.subject)
        self._leave(ClaimResult(self.claim, Outcome.INTERRUPTED))

    async def _load(self) -> dict[str, StepRow]:
        if self._saved is None:
            async with self._loading:
                if self._saved is None:
                    if (steps := await self._ask(self._read_own_steps)) is None:
                        self._lose_lease()
                    self._saved = {step.digest: step for step in steps}
                    self._count, self.used_bytes = len(steps), sum(step.size for step in steps)
                    self._next_number = steps[-1].number if steps else 0
            self._check_open()
        return self._saved

    def _read_own_steps(self, store: Store) -> list[StepRow] | None:
        """None if the lease is lost: the job or its slot may have ended, and dropped its steps."""
        with store.transaction(write=False) as statements:
            steps = read_steps(statements, self.claim.id)
            # Afterwards, since a lease that still holds was held while the steps were read.
            rows = RowSet(statements.with_ids([self.claim.id], "none")(), (), now=0, tick=0)
        return None if own_row(rows, self.claim) is None else steps

    async def _ask(self, work: Work[T]) -> T:
        """Do `work` on the store. An outage is waited out, for about a minute."""
        for pause in _PAUSES:
            self._check_open()
            if self._is_void():
                self._lose_lease()
            try:
                return await self._thread.call(work)
            except TooLargeError as error:
                self.fail(error)
            except StoreError as error:
                if error._is_rejection:
                    self.fail(error)
                if pause == _PAUSES[0]:
                    text = "stored %s is waiting for its store, at a step: %s"
                    logger.warning(text, self.claim.subject, str(error))
            await anyio.sleep(pause)
        logger.warning("stored %s has given up on its store, and lapses", self.claim.subject)
        return self._leave(ClaimResult(self.claim, Outcome.LAPSED))

    # The end of the call.

    def conclude(
        self, result: AttemptResult, judge: Callable[[AttemptResult, bool], ClaimResult]
    ) -> ClaimResult:
        """The result of the claim. `judge` gives that of a task that has no steps."""
        self._is_over = True
        forgotten, is_error_lost = [*self._unseen.values()], False
        if result.error is not None:
            found = (self._errors.get(id(each)) for each in _with_causes(result.error))
            forgotten += [each[1] for each in found if each is not None]
            result = result._replace(error=(error := self._to_original(result.error)))
            is_error_lost = any(isinstance(each, StepFailedError) for each in leaves(error))
        self._errors.clear()
        return (self._overrule(result) or judge(result, is_error_lost))._replace(
            needs_rules=True, forgotten=list({step.digest: step for step in forgotten}.values())
        )

    def _overrule(self, result: AttemptResult) -> ClaimResult | None:
        verdict, ending = self._verdict, result.ending
        if verdict is None or ending not in (Ending.SUCCEEDED, Ending.FAILED, Ending.SNOOZED):
            return None
        if verdict.outcome is Outcome.FAILED and verdict.error is not None:
            return ClaimResult.of_error(self.claim, Outcome.FAILED, verdict.error)
        if verdict.outcome is not Outcome.SUSPENDED or _is_only_leaving(result.error):
            return verdict
        if ending is Ending.FAILED:
            return None  # Its cleanup has raised, or timed out.
        swallowed = RuntimeError(
            "the task has swallowed the BaseException by which a sleep, a receive or a gather "
            "leaves it; catch only Exception, or raise it again"
        )
        return ClaimResult.of_error(self.claim, Outcome.FAILED, swallowed)

    def _to_original(self, error: Exception, depth: int = 0) -> Exception:
        """`error`, with each `StepFailedError` of this call replaced by what its step raised."""
        while id(error) in self._errors and isinstance(error.__cause__, Exception):
            error = error.__cause__
        if isinstance(error, ExceptionGroup) and depth < 20:
            members = tuple(self._to_original(each, depth + 1) for each in error.exceptions)
            if members != error.exceptions:
                return ExceptionGroup(error.message, members).with_traceback(error.__traceback__)
        return error


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and all that it has as a member or as a cause, however deep."""
    unvisited, seen = [error], set()
    while unvisited:
        if id(each := unvisited.pop()) not in seen:
            seen.add(id(each))
            yield each
            unvisited += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            unvisited += [each.__cause__] if each.__cause__ is not None else ()


def _is_only_leaving(error: Exception | None) -> bool:
    """Whether `error` is what the runner makes of `LeaveTask`, or of a group of nothing else."""
    is_wrapper = type(error) is RuntimeError and error.__traceback__ is None
    cause = error.__cause__ if error is not None and is_wrapper else None
    return cause is not None and all(isinstance(each, LeaveTask) for each in leaves(cause))
