"""The pieces of SQL that both databases share, and how values get into a statement.

A statement names its values, as in `due_at <= :now`, and no value is ever part of its text. So the
database sees a small, fixed set of statements.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar, get_args

from aiodefer._policy.timescales import END_OF_TIME
from aiodefer.durable._rules.row import MAX_LAPSES, START_OF_TIME, RowState, to_storable
from aiodefer.durable._rules.runs import RunRow
from aiodefer.durable._rules.status import Status

T = TypeVar("T")

# Gives the answer to a statement that has been asked. Statements that are asked before any of
# their answers is needed can travel to the database together.
Answer: TypeAlias = Callable[[], T]

MAX_INTEGER = 2**63 - 1
# Larger arguments are read only for a job that is about to start.
SMALL_ARGS = 4096

RUN_COLUMNS = ", ".join(RunRow._fields)

IS_LEASED = "state IN ('running', 'cancelled')"
IS_UNLEASED = "state NOT IN ('running', 'cancelled')"

# `Row.is_suspect`, counting the lapse that a claim of this row would discover.
IS_SUSPECT = f"lapses = {MAX_LAPSES - 1} - CASE state WHEN 'running' THEN 1 ELSE 0 END"

# A damaged state reads as in `row_from_columns`.
STATE = f"CASE WHEN state IN {get_args(RowState)} THEN state ELSE 'pending' END"

# The twin of `status_of`.
STATUS = f"""CASE
    WHEN state IN ('finished', 'failed') THEN state
    WHEN state = 'cancelled' THEN '{Status.REMOVED}'
    WHEN state = 'running' AND coalesce(visible_at, 0) <= :now THEN '{Status.LAPSED}'
    WHEN state = 'running' THEN '{Status.RUNNING}'
    WHEN due_at > :now THEN '{Status.NOT_DUE}'
    WHEN is_paused AND (
        coalesce(run_now_at <> due_at, true) OR (series IS NOT NULL AND attempts > lapses)
    ) THEN '{Status.PAUSED}'
    WHEN visible_at IS NULL AND budget IS NULL THEN '{Status.BEHIND_KEY}'
    WHEN visible_at IS NULL THEN '{Status.PARKED}'
    WHEN visible_at > :now THEN '{Status.UNREADABLE}'
    ELSE '{Status.READY}' END"""

# The rows that a `NewJob` can stand for. Any damage must fail the test.
IS_NEW = f"""state = 'pending' AND token = 0 AND attempts = 0 AND lapses = 0 AND runs = 0
    AND may_retry = true AND is_behind = false AND is_awaited IN (true, false)
    AND last_error IS NULL AND series IS NULL AND slot_at IS NULL AND snoozed_until IS NULL
    AND is_paused = false AND must_interrupt = false AND run_now_at IS NULL AND budget IS NULL
    AND due_at = visible_at AND due_at >= {START_OF_TIME}
    AND coalesce(max_lateness, 0) BETWEEN 0 AND {END_OF_TIME}
    AND coalesce(first_call_at, 0) BETWEEN 0 AND {END_OF_TIME}"""

PAUSED_TASKS = "FROM aiodefer_tasks WHERE paused_at IS NOT NULL"

_NAME = re.compile(r"(?<![:\w]):([a-z_]+)")
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


class Execute(Protocol):
    """Runs one statement in a transaction that is already open, and returns its rows."""

    def __call__(self, sql: str, /, *parameters: object) -> list[Any]: ...


class Send(Protocol):
    """Runs a statement as `Execute` does, but may hold it back until an answer is needed."""

    def __call__(self, sql: str, /, *parameters: object) -> Answer[list[Any]]: ...


def at_once(execute: Execute) -> Send:
    """A way to send statements that holds none back."""
    return lambda sql, /, *parameters: known(execute(sql, *parameters))


def known(value: T) -> Answer[T]:
    return lambda: value


def bind(sql: str, mark: str, values: Mapping[str, object]) -> tuple[str, list[object]]:
    """Give `sql` a driver's marks in place of its names, and list the values in their order.

    A collection travels as JSON. The mark `$` is numbered, and any other is repeated.
    """
    text, names = _with_marks(sql, mark)
    given = (values[name] for name in names)
    return text, [each if type(each) in _AS_THEY_ARE else _to_parameter(each) for each in given]


@lru_cache(maxsize=1024)
def _with_marks(sql: str, mark: str) -> tuple[str, list[str]]:
    names = _NAME.findall(sql)
    if mark != "$":
        return _NAME.sub(mark, sql), names
    names = list(dict.fromkeys(names))
    return _NAME.sub(lambda found: f"${names.index(found[1]) + 1}", sql), names


def _to_parameter(value: Any) -> object:
    if isinstance(value, str | int | float | bytes):
        return value
    return to_json(value)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=list)


def to_text(stored: bytes) -> str:
    """Decode a column so that invalid UTF-8 is left for `row_from_columns` to find."""
    return stored.decode(errors="surrogateescape")


def as_text(value: object) -> str:
    """Whatever damage has left in a column of text, as text that can be shown."""
    return to_storable(str(value))


def is_time(column: str) -> str:
    """SQL that is false for whatever damage has left in a column of times."""
    return f"{column} BETWEEN {START_OF_TIME} AND {END_OF_TIME}"


def earliest(column: str, where: str = "true") -> str:
    """SQL for the earliest sound time in a column, among the rows that meet `where`."""
    return f"CAST(min(CASE WHEN {is_time(column)} AND {where} THEN {column} END) AS bigint)"
