"""What a worker writes about itself: that it is alive, its tasks' limits, and its series."""

from collections.abc import Collection, Mapping

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.limits import dump_limit, task_digest

from .base import Store
from .statements import Statements

# So long that no worker which is only stalled is writing its row while another deletes it.
_FORGET_AFTER = seconds_to_micros(3600)


def announce_worker(statements: Statements, **columns: object) -> None:
    """Write a row of `aiodefer_workers`, whose `id` comes first. docs/schema.md has the columns."""
    statements.upsert("aiodefer_workers", list(columns), [list(columns.values())])


def remove_worker(store: Store, id: str) -> None:
    with store.transaction() as statements:
        statements.ask("DELETE FROM aiodefer_workers WHERE id = :id", id=id)


def forget_dead_workers(statements: Statements, now: Micros) -> None:
    delete = "DELETE FROM aiodefer_workers WHERE expires_at < :before"
    statements.ask(delete, before=now - _FORGET_AFTER)


def announce_tasks(
    statements: Statements, limits: Mapping[str, Limit | None], series: Collection[str], now: Micros
) -> None:
    """Note each limit that has changed, and which job each of these declared series is.

    A series that a call stores later is another job.
    """
    ends = statements.ends_of_keys(series, "none")
    stored = dict(statements.query("SELECT name, task_limit FROM aiodefer_tasks"))
    texts = {name: limit and dump_limit(limit) for name, limit in limits.items()}
    changed = {name: text for name, text in texts.items() if text != stored.get(name)}
    ids = {row.key: row.id for row in ends() if row.is_live and row.series and row.key is not None}
    for name in sorted({*changed, *ids}):  # Every worker takes these locks in one order.
        columns: dict[str, object] = {"digest": task_digest(name), "name": name}
        if name in changed:
            columns["task_limit"] = changed[name]
        if name in ids:
            columns |= {"declared_at": now, "declared_id": ids[name]}
        statements.upsert("aiodefer_tasks", list(columns), [list(columns.values())])
