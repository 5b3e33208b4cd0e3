"""The stores' statements for plain jobs leave exactly what the general rules would."""

import itertools

import pytest

from aiodefer import Limit
from aiodefer._policy.timescales import SECOND, seconds_to_micros, to_micros
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._store import statements
from aiodefer.durable._store.turn.turn import Turn, take_turn
from aiodefer.durable._store.url import to_store_factory

from ..durable.support import START

NOW = to_micros(START)

# Each sets a row apart from a new, plain one.
TRAITS = [
    {},
    {"name": "b"},
    {"name": "unknown"},
    {"key": "k"},
    {"max_lateness": 5},
    {"max_lateness": -1},
    {"first_call_at": NOW - 9},
    {"first_call_at": 2**62},
    {"is_awaited": True},
    {"token": 3},
    {"attempts": 2},
    {"lapses": 1},
    {"runs": 1},
    {"may_retry": False},
    {"is_behind": True},
    {"last_error": "OSError"},
    {"slot_at": NOW - 900},
    {"series": "{}"},
    {"due_at": NOW - 900},
    {"priority": 2, "tag": "t", "trace": "{}"},
    {"priority": -1},
    {"name": "b", "limit_group": "1"},
    {"name": "b", "limit_group": "2", "max_lateness": 0},
    {"budget": "stale"},
    {"is_paused": True},
    {"run_now_at": NOW},
    {"must_interrupt": True},
    {"snoozed_until": NOW},
    {"args": f'["{"x" * 5000}"]'},
    {"state": "running", "token": 1},
    {"state": "cancelled", "token": 1},
]
# What can happen to a row during its run.
MISHAPS = [
    "may_retry = false",
    "state = 'cancelled'",
    "token = token + 1",
    "state = 'pending'",
    "is_awaited = true",
]


def new_turn(keeps_history, **changes):
    idle = Turn(0, seconds_to_micros(30), "w", keeps_history, ["a", "b"], look_ahead=SECOND)
    return idle._replace(limits={"b": Limit("b", concurrency=50, by=str)}, **changes)


def play(db, clock, keeps_history, with_suspect):
    """Claim a few rows at a time, and end each. Returns all that the worker and the store saw."""
    traits = [*TRAITS, *[{}] * 2 * len(MISHAPS), *TRAITS, *[{"lapses": 2}] * with_suspect]
    rows = [
        Row(id, "a", None, f"[{id}]", "pending", NOW - id % 7, NOW - id % 7)._replace(**trait)
        for id, trait in enumerate(traits, 1)
    ]
    rows = [row._replace(key=row.key and f"k{row.id}") for row in rows]
    store, seen = to_store_factory(db.url)(), []
    store.context.clock = clock
    mishaps = itertools.cycle([*MISHAPS, *["id = id"] * 4])
    spreads = itertools.cycle([0, 1])  # Runs that end together take a shorter statement.
    try:
        with store.transaction() as transaction:
            transaction.write(rows, ())
        while claims := take_turn(store, new_turn(keeps_history, room=9)).claims:
            seen += [claim._replace(is_awaited=False) for claim in claims]
            seen += db.execute("SELECT * FROM aiodefer_jobs ORDER BY id")
            spread = next(spreads)
            results = [ClaimResult(c, Outcome.SUCCEEDED, NOW + 1 + c.id * spread) for c in claims]
            for claim in claims:
                db.execute(f"UPDATE aiodefer_jobs SET {next(mishaps)} WHERE id = {claim.id}")
            for group in (
                [r for r in results if r.claim.key or r.claim.series],
                [r for r in results if not (r.claim.key or r.claim.series)],
            ):
                reply = take_turn(store, new_turn(keeps_history, results=group))
                seen += [row and row.id for row in reply.recorded]
        seen += db.execute("SELECT * FROM aiodefer_jobs ORDER BY id")
        seen += db.execute("SELECT * FROM aiodefer_runs ORDER BY job_id, token")
    finally:
        store.close()
    db.run_script("DELETE FROM aiodefer_jobs; DELETE FROM aiodefer_runs")
    return seen


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize(("keeps_history", "with_suspect"), [(True, False), (False, True)])
def test_plain_statements_agree_with_the_rules(
    request, monkeypatch, clock, kind, keeps_history, with_suspect
):
    db = request.getfixturevalue(kind)
    dialect, used = to_store_factory(db.url)().dialect, []

    def spy(owner, name):
        original = getattr(owner, name)

        def spying(self, batch, **options):
            used.extend([name] * len(batch))
            return original(self, batch, **options)

        monkeypatch.setattr(owner, name, spying)

    spy(dialect, "end_plain")
    spy(dialect, "claim_plain")
    fast = play(db, clock, keeps_history, with_suspect)
    assert set(used) == {"end_plain", "claim_plain"}

    used.clear()
    monkeypatch.setattr(statements, "_is_sound", lambda text: False)
    monkeypatch.setattr(ClaimResult, "is_plain", False)
    assert play(db, clock, keeps_history, with_suspect) == fast
    assert used == []
