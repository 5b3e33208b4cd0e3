"""Pausing a task. No job's row is written: claims only leave its name out."""

from aiodefer._clock import Clock
from aiodefer.durable._rules.limits import task_digest

from .base import Store
from .statements import Statements
from .transactions import read_now


def set_task_paused(store: Store, clock: Clock | None, name: str, is_paused: bool) -> None:
    with store.transaction() as statements:
        now = read_now(statements, clock)
        if is_paused:
            statements.query(
                "INSERT INTO aiodefer_tasks (digest, name, paused_at) VALUES (?, ?, ?)"
                " ON CONFLICT (digest) DO UPDATE"
                " SET paused_at = coalesce(aiodefer_tasks.paused_at, excluded.paused_at)",
                *(task_digest(name), name, now),
            )
        else:
            statements.query(
                "UPDATE aiodefer_tasks SET paused_at = NULL WHERE digest = ?", task_digest(name)
            )
            statements.announce(now)


def paused_names(statements: Statements) -> set[str]:
    found = statements.query("SELECT name FROM aiodefer_tasks WHERE paused_at IS NOT NULL")
    return {name for (name,) in found}
