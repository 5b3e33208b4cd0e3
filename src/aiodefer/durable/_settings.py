"""The checks on a `DurableScheduler`'s arguments."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from aiodefer._callbacks import place_of
from aiodefer._checks import check_choice, show, to_seconds
from aiodefer._state.states import JobState

from ._checks import check_queue
from ._rules.row import LISTED_STATES, RowState
from ._worker.reports import OnStoredError

T = TypeVar("T")


def check_on_error(on_error: OnStoredError | None) -> OnStoredError | None:
    if on_error is not None:
        if not callable(on_error):
            raise TypeError(
                f"on_error must be callable, not {show(on_error)}; pass a function of (job, error)"
            )
        place_of(on_error, None)  # Refuses what could never run.
    return on_error


def to_timeout(value: object, name: str) -> float | None:
    return None if value is None else to_seconds(value, name)


def to_queues(given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(
            f"queues must be a list of names, not {show(given)}; write, for example, "
            "queues=['mail']"
        )
    if not (queues := frozenset(map(check_queue, given))):
        raise ValueError(
            "queues is empty, so this worker would run nothing; pass None for all queues, or "
            "worker=False for none"
        )
    return queues


def to_states(state: JobState | str | None) -> Collection[RowState]:
    """The rows' states that `jobs(state)` lists."""
    if state is None:
        return LISTED_STATES
    check_choice(state, "state", [each.value for each in JobState])
    known: tuple[RowState, ...] = (*LISTED_STATES, "cancelled")
    return [each for each in known if each == state]


def check_after(after: T | None, kind: type[T]) -> T | None:
    """Check the type of `after`, the last item of the page before."""
    if after is not None and not isinstance(after, kind):
        raise TypeError(
            f"after must be a {kind.__name__}, not {show(after)}; pass the last one of the page "
            "before"
        )
    return after
