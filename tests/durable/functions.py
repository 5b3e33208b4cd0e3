"""Watching PostgreSQL's one-call functions at work, and driving a store without a worker."""

from aiodefer._policy.timescales import SECOND, to_micros
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.requests import Enqueue
from aiodefer.durable._rules.turn import Turn
from aiodefer.durable._store.postgres.store import PostgresStore
from aiodefer.durable._store.url import to_store_factory

LEASE = 30


class FunctionSpy:
    """Notes what the functions have done, and none of what they have left to the general rules.

    Attributes:
        is_on: Whether any store may call them.
        added: The rows that they have stored. `claimed`, `ended` and `renewed` hold rows too.
    """

    def __init__(self, monkeypatch):
        self.is_on = True
        self.added, self.claimed, self.ended, self.renewed = [], [], [], []
        commit, take_turn = PostgresStore.commit_at_once, PostgresStore.take_turn_at_once

        def commit_at_once(store, changes):
            rows = commit(store, changes) if self.is_on else None
            self.added += rows or []
            return rows

        def take_turn_at_once(store, turn):
            if self.is_on and (reply := take_turn(store, turn)) is not None:
                self.claimed += reply.claims
                self.ended += filter(None, reply.recorded)
                renewals = zip(turn.renewals, reply.renewed, strict=True)
                self.renewed += [row for row, is_renewed in renewals if is_renewed]
                return reply
            return None

        monkeypatch.setattr(PostgresStore, "commit_at_once", commit_at_once)
        monkeypatch.setattr(PostgresStore, "take_turn_at_once", take_turn_at_once)


def open_store(url, clock, schema=None):
    """A store that has connected and written, as it must have before it calls a function."""
    store = to_store_factory(url, schema=schema)()
    store.context.clock = clock
    with store.transaction():
        pass
    return store


def new_job(name="a", when=0.0, **options):
    defaults = {"key": None, "args": "[]", "series": None, "max_lateness": None}
    return Enqueue(name=name, when=when, **defaults | {"on_conflict": "queue"} | options)


def new_turn(**changes):
    turn = Turn(0, LEASE * SECOND, "w", True, ["a", "b"], look_ahead=SECOND)
    return turn._replace(**changes)


def success(claim, clock):
    return ClaimResult(claim, Outcome.SUCCEEDED, to_micros(clock.now()))
