"""Checks on the ids, keys and names that users pass to a `DurableScheduler`."""

from aiodefer._checks import show, to_seconds
from aiodefer._policy.timescales import Micros, seconds_to_micros

from ._rules.row import StoredJob

MAX_TEXT_LENGTH = 1000


def check_id(id: object) -> int:
    if isinstance(id, bool) or not isinstance(id, int):
        raise TypeError(f"id must be an int, not {show(id)}; pass the id of a StoredJob")
    return id


def check_sought_key(key: str) -> str:
    """Refuse a key to look jobs up by. The `str()` of a job or of its id would match nothing."""
    if isinstance(key, int | StoredJob):
        raise TypeError(
            f"key must be a str, not {show(key)}; a job and its id are not keys, so pass job.key, "
            "the text that it was scheduled with. The calls that take an id are find(id), "
            "delete(id), retry(id), result(id) and history(id=...)"
        )
    check_text(key, "key")
    return key


def check_text(value: object, what: str) -> None:
    """Refuse a key or a name that a database could not hold."""
    if not isinstance(value, str):
        remedy = "convert it with str()"
        if callable(value):  # Its str() would be accepted, and match nothing.
            remedy = "to name a task, pass the name that it was registered under"
        raise TypeError(f"{what} must be a str, not {show(value)}; {remedy}")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(
            f"{what} can have at most {MAX_TEXT_LENGTH:,} characters, but {show(value)} has "
            f"{len(value):,}; shorten it, or use a hash of it"
        )
    if "\0" in value or value.encode(errors="ignore").decode() != value:
        raise ValueError(
            f"{what} cannot contain a NUL or a lone surrogate, but is {show(value)}; "
            "remove it, or encode the text first"
        )


def check_task_name(name: str) -> None:
    check_text(name, "a task's name")
    if not name:
        raise ValueError("a task's name cannot be empty; choose one such as 'expire-order'")


def check_queue(queue: str) -> str:
    check_text(queue, "a queue's name")
    if not queue:
        raise ValueError("a queue's name cannot be empty; choose one such as 'mail'")
    return queue


def to_lateness(max_lateness: object) -> Micros | None:
    if max_lateness is None:
        return None
    return seconds_to_micros(to_seconds(max_lateness, "max_lateness"))
