"""What a row must remember between claims, and the text of an error. Free of I/O.

Notes stand in brackets at the front of `last_error`, where operators see them, and where they mean
nothing to a 0.1 worker. The next attempt that ends by itself overwrites them.
"""

import re
import traceback
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from aiodefer._policy.timescales import Micros, to_datetime, to_micros

from .row import Row, to_storable

_MAX_ERROR_LENGTH = 2000
_MAX_TRACEBACK_LENGTH = 10_000
_MAX_CAUSES = 8
_PATTERN = re.compile(r"(\[interrupted\] ?)?(?:\[unreadable since ([-+:.\dT]+)\] )?(.*)", re.DOTALL)


class Notes(NamedTuple):
    was_interrupted: bool  # The job began within its `max_lateness`, so it cannot expire.
    unreadable_since: Micros | None
    error: str

    @classmethod
    def of(cls, row: Row) -> Self:
        match = _PATTERN.fullmatch(row.last_error or "")
        assert match is not None
        try:
            since = to_micros(datetime.fromisoformat(match[2])) if match[2] else None
        except (TypeError, ValueError):
            since = None
        return cls(bool(match[1]), since, match[3])

    def onto(self, row: Row) -> Row:
        if row.is_damaged:
            return row
        parts = ["[interrupted]"] if self.was_interrupted else []
        if self.unreadable_since is not None:
            parts.append(f"[unreadable since {to_datetime(self.unreadable_since).isoformat()}]")
        return row._replace(last_error=" ".join([*parts, self.error]).rstrip() or None)


def describe(error: BaseException) -> str:
    """`error` and what led to it, as short text that any database can hold."""
    links: list[str] = []
    unvisited = [("", error)]
    while unvisited and len(links) <= _MAX_CAUSES:
        relation, each = unvisited.pop()
        links.append(relation + _summarize(each))
        with suppress(BaseException):  # An error's attributes can be properties that raise.
            # A timeout's cause is only the cancellation that enforced it.
            if isinstance(each.__cause__, Exception):
                unvisited.append(("; caused by ", each.__cause__))
            if isinstance(each, BaseExceptionGroup):
                unvisited.extend(("; with ", member) for member in reversed(each.exceptions))
    share = _MAX_ERROR_LENGTH // len(links)  # So that a long message cannot crowd out its cause.
    if sum(map(len, links)) > _MAX_ERROR_LENGTH:
        links = [link[:share] for link in links]
    return "".join(links)


def format_traceback(error: BaseException) -> str:
    """`error` as Python prints it, less the middle of a long one."""
    try:
        text = "".join(traceback.format_exception(error))
    except BaseException:  # An error's attributes can be properties that raise.
        return _summarize(error)
    if len(text) > _MAX_TRACEBACK_LENGTH:
        half = _MAX_TRACEBACK_LENGTH // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return to_storable(text)


def _summarize(error: BaseException) -> str:
    try:
        message = str(error)[:_MAX_ERROR_LENGTH]
    except BaseException:
        message = "<its str() raised>"
    return to_storable(f"{type(error).__name__}: {message}".removesuffix(": "))
