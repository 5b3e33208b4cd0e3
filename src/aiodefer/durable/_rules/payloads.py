"""The JSON in a job's columns: its arguments, its result and its progress. Free of I/O.

Positional arguments are a JSON list. A call with keywords has a header as the list's first member,
which names them, and their values come last:

    [{"keywords":"\\ud800","keywords":["locale"]},42,"de"]

No older release may run such a job without its keywords. They all read arguments with pydantic,
which refuses the lone surrogate whatever the task's signature. 0.2 then asks `json` whether the
text is well formed, and leaves the job for a newer worker. `json` keeps only the second member.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiodefer._policy.job_progress import JobProgress, to_progress

_HEADER = '[{"keywords":"\\ud800","keywords":'
_read_one = json.JSONDecoder().raw_decode


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, values: tuple[Any, ...], keywords: Sequence[str]) -> "Arguments":
        """Give the last of these values to the keywords."""
        count = len(values) - len(keywords)
        return cls(values[:count], dict(zip(keywords, values[count:], strict=True)))


def add_header(keywords: Sequence[str], values: str) -> str:
    """The payload of a JSON list of values, which no older release will run."""
    rest = "]" if values == "[]" else f",{values[1:]}"
    return f"{_HEADER}{json.dumps(keywords) if keywords else '[]'}}}{rest}"


def with_header(payload: str) -> str:
    """The payload of the same call, which no older release will run."""
    return payload if payload.startswith(_HEADER) else add_header((), payload)


def split_header(payload: str) -> tuple[tuple[str, ...], str]:
    """A payload's keywords, and the JSON list of its values. A damaged header stays in the list."""
    if not payload.startswith(_HEADER):
        return (), payload
    try:
        keywords, end = _read_one(payload, len(_HEADER))
    except (ValueError, RecursionError):
        return (), payload
    if not isinstance(keywords, list) or not all(isinstance(each, str) for each in keywords):
        return (), payload
    return tuple(keywords), f"[{payload[end + 1 :].removeprefix(',')}"


def plain_arguments(payload: str) -> Arguments:
    """The arguments without their types. Text that holds none is shown as it is."""
    keywords, text = split_header(payload)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if isinstance(values, list) and len(values) >= len(keywords):
        return Arguments.of(tuple(values), keywords)
    return Arguments((payload,), {})


def plain_value(text: str) -> Any:
    """A result without its type. Text that is no JSON is shown as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def dump_progress(progress: JobProgress) -> str:
    return json.dumps([progress.done, progress.total, progress.message])


def load_progress(text: str | None) -> JobProgress | None:
    """The progress in a row. Damage reads as none, since no rule depends on it."""
    try:
        return None if text is None else to_progress(*json.loads(text))
    except (TypeError, ValueError, RecursionError):
        return None
