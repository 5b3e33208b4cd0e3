"""Storing many jobs that differ only in their arguments and groups, with one INSERT.

Jobs without a key touch no other row, so the rules are asked once, and the database makes copies.
"""

import json
from collections.abc import Sequence

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Enqueue
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet

from .sqlite_statements import SqliteStatements
from .statements import Statements, to_json

_SHARED = [column for column in Row._fields if column not in ("id", "args", "limit_group")]
_INSERT = f"aiodefer_jobs (id, args, limit_group, {', '.join(_SHARED)})"
_SQLITE = f"""INSERT INTO {_INSERT}
    SELECT ? + key, json_extract(value, '$[0]'), json_extract(value, '$[1]'){", ?" * len(_SHARED)}
    FROM json_each(?)"""
_SQLITE_OF_ONE_GROUP = f"""INSERT INTO {_INSERT}
    SELECT ? + key, value, ?{", ?" * len(_SHARED)} FROM json_each(?)"""


def to_original(request: Enqueue, tick: Micros) -> Row:
    """The row of a keyless request that has a `called_at`, with no id yet."""
    assert request.called_at is not None
    rows = RowSet((), (), request.called_at, tick, [0])
    request.apply(rows)
    [row] = rows.close().rows
    return row


def insert_copies(
    statements: Statements,
    clock: Clock | None,
    request: Enqueue,
    payloads: Sequence[str],
    groups: Sequence[str | None] = (),
) -> Micros:
    """Returns when they can be claimed. Without `groups`, all are in the request's."""
    original = to_original(request, statements.clock_tick if clock is None else 0)
    if isinstance(statements, SqliteStatements):
        first_id = statements.reserve_ids(len(payloads))[0]
        shared = [getattr(original, column) for column in _SHARED]
        if groups:
            pairs = to_json(list(zip(payloads, groups, strict=True)))
            statements.query(_SQLITE, first_id, *shared, pairs)
        else:
            shared.insert(0, original.limit_group)
            statements.query(_SQLITE_OF_ONE_GROUP, first_id, *shared, to_json(payloads))
    else:
        parameters = postgres_parameters("", original, payloads, groups)
        statements.query(postgres_insert("", "?"), *parameters)
    statements.announce(original.due_at)
    return original.due_at


def postgres_insert(prefix: str, mark: str) -> str:
    """`prefix` is a schema and a dot, or nothing, and `mark` stands for each parameter."""
    return f"""INSERT INTO {prefix}{_INSERT}
        SELECT nextval((SELECT {mark}::text::regclass)), payload,
            coalesce(own_group, limit_group), {", ".join(_SHARED)}
        FROM json_populate_record(NULL::{prefix}aiodefer_jobs, {mark}::text::json), ROWS FROM (
            json_array_elements_text({mark}::text::json),
            json_array_elements_text({mark}::text::json)
        ) AS copies (payload, own_group)"""


def postgres_parameters(
    prefix: str, original: Row, payloads: Sequence[str], groups: Sequence[str | None]
) -> list[str]:
    shared = json.dumps(original._replace(args="")._asdict(), ensure_ascii=False)
    return [f"{prefix}aiodefer_job_ids", shared, to_json(payloads), to_json(groups)]
