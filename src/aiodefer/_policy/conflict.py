"""What a new job does to the live jobs of its key."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar, get_args

from aiodefer._checks import show
from aiodefer._errors import KeyConflictError

H = TypeVar("H")

OnConflict: TypeAlias = Literal["error", "replace", "keep", "queue", "update"]
ON_CONFLICT: tuple[OnConflict, ...] = get_args(OnConflict)


class Standing(Enum):
    """All that matters about a live job that has the key."""

    PENDING = "a one-shot job that waits, for its first attempt or a retry"
    RUNNING = "a one-shot job in mid-attempt"
    PENDING_DEBOUNCE = "as PENDING, made by a Debounce"
    RUNNING_DEBOUNCE = "as RUNNING, made by a Debounce"
    SERIES = "a series, running or not"


# A running one-shot job is no rival: the new job waits for it.
_RIVALS = (Standing.PENDING, Standing.PENDING_DEBOUNCE, Standing.SERIES)
_DEBOUNCED = (Standing.PENDING_DEBOUNCE, Standing.RUNNING_DEBOUNCE)


class Resolution(NamedTuple, Generic[H]):
    """Unless one job stands for it, the new job is added, after `withdrawn` are withdrawn.

    Withdrawing a running one-shot job only ends its retries.
    """

    merge_into: H | None = None
    kept: H | None = None
    withdrawn: Sequence[H] = ()
    updated: H | None = None  # A series, which takes the new call and options.
    passes_on_pause: H | None = None  # A withdrawn series. If it is paused, so is a new series.


def resolve_conflict(
    key: object,
    on_conflict: OnConflict,
    is_debounce: bool,
    holders: Sequence[H],
    standing_of: Callable[[H], Standing],
    describe: Callable[[H], str],
    has_same_trigger: Callable[[H], bool] = lambda holder: False,
) -> Resolution[H]:
    """Decide on a new job, given the live `holders` of its key, eldest first.

    Raises:
        KeyConflictError: The job is refused.
    """
    # Only the newest: merging into an older one would let an earlier call run after this one.
    if is_debounce and holders and standing_of(holders[-1]) is Standing.PENDING_DEBOUNCE:
        return Resolution(merge_into=holders[-1])
    # Nothing can follow a series, so if there is one, it is the newest.
    series = holders[-1] if holders and standing_of(holders[-1]) is Standing.SERIES else None
    if on_conflict == "queue":
        if series is None:
            return Resolution()
        raise KeyConflictError(
            f"key {show(key)} belongs to a series, {describe(series)}, so a job queued behind it "
            "might never run; cancel the series, call run_now on it, or choose another key"
        )
    if on_conflict == "update" and series is not None and has_same_trigger(series):
        return Resolution(updated=series)
    if on_conflict == "update":
        return Resolution(withdrawn=list(holders), passes_on_pause=series)
    if on_conflict == "replace":
        return Resolution(withdrawn=list(holders))
    if (rival := newest_rival(holders, standing_of)) is None:
        return Resolution(
            withdrawn=[each for each in holders if is_debounce and standing_of(each) in _DEBOUNCED]
        )
    if on_conflict == "keep":
        return Resolution(kept=rival)
    raise key_conflict(key, describe(rival))


def newest_rival(holders: Sequence[H], standing_of: Callable[[H], Standing]) -> H | None:
    """The job that a new one with this key conflicts with, if any."""
    return next((each for each in reversed(holders) if standing_of(each) in _RIVALS), None)


def key_conflict(key: object, holder: str) -> KeyConflictError:
    return KeyConflictError(
        f"key {show(key)} already belongs to {holder}, and a key has one waiting job at a time; "
        "pass on_conflict='replace', 'keep' or 'queue', cancel that job, or choose another key"
    )
