"""The statements and functions for plain jobs leave exactly what the general rules would."""

import itertools
from contextlib import closing

import pytest

from aiodefer import Limit
from aiodefer._policy.timescales import SECOND, seconds_to_micros, to_micros
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._store import statements
from aiodefer.durable._store.postgres.statements import PostgresStatements
from aiodefer.durable._store.sqlite.statements import SqliteStatements
from aiodefer.durable._store.turn.turn import Turn, take_turn
from aiodefer.durable._store.url import to_store_factory

from ..durable.functions import open_store
from ..durable.support import START, elapsed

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
    # These go first, since no function claims anything while a lease has lapsed.
    {"state": "running", "token": 1, "priority": 3},
    {"state": "cancelled", "token": 1, "priority": 3},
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


def add_due_jobs(store, traits):
    """One job for each of the traits. Their ids count from 1, and the first is the oldest."""
    rows = [
        Row(id, "a", None, "[]", "pending", NOW - 99 + id, NOW - 99 + id)._replace(**trait)
        for id, trait in enumerate(traits, 1)
    ]
    with store.transaction() as transaction:
        transaction.write(rows, ())


def claim_next(store, turn):
    store.needs_rules = False  # So the functions are offered every row.
    while not (reply := take_turn(store, turn)).claims and reply.should_claim_again:
        pass
    return reply.claims


def play(db, clock, keeps_history, with_suspect, room=9):
    """Claim a few rows at a time, and end each. Returns all that the worker and the store saw."""
    traits = [*TRAITS, *[{}, {"key": "k"}] * len(MISHAPS), *TRAITS, *[{"lapses": 2}] * with_suspect]
    rows = [
        Row(id, "a", None, f"[{id}]", "pending", NOW - id % 7, NOW - id % 7)._replace(**trait)
        for id, trait in enumerate(traits, 1)
    ]
    rows = [row._replace(key=row.key and f"k{row.id}") for row in rows]
    store, seen = to_store_factory(db.url)(), []
    store.context.clock = clock
    mishaps = itertools.cycle([*MISHAPS, *["id = id"] * 4])
    spreads = itertools.cycle([0, 1])  # Runs that end together take a shorter statement.
    with closing(store), closing(db.connect()) as connection:
        with store.transaction() as transaction:
            transaction.write(rows, ())
        while claims := claim_next(store, new_turn(keeps_history, room=room)):
            seen += [claim._replace(is_awaited=False) for claim in claims]
            seen += connection.execute("SELECT * FROM aiodefer_jobs ORDER BY id")
            spread = next(spreads)
            results = [ClaimResult(c, Outcome.SUCCEEDED, NOW + 1 + c.id * spread) for c in claims]
            for claim in claims:
                mishap = next(mishaps)
                connection.execute(f"UPDATE aiodefer_jobs SET {mishap} WHERE id = {claim.id}")
            for group in (
                [r for r in results if r.claim.key or r.claim.series],
                [r for r in results if not (r.claim.key or r.claim.series)],
            ):
                store.needs_rules = False
                reply = take_turn(store, new_turn(keeps_history, results=group))
                seen += [row and row.id for row in reply.recorded]
        seen += db.execute("SELECT * FROM aiodefer_jobs ORDER BY id")
        seen += db.execute("SELECT * FROM aiodefer_runs ORDER BY job_id, token")
    db.run_script("DELETE FROM aiodefer_jobs; DELETE FROM aiodefer_runs")
    return seen


def leave_all_to_the_rules(monkeypatch, functions):
    functions.is_on = False
    monkeypatch.setattr(statements, "_is_sound", lambda text: False)
    monkeypatch.setattr(ClaimResult, "is_plain", False)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize(("keeps_history", "with_suspect"), [(True, False), (False, True)])
def test_plain_statements_agree_with_the_rules(
    request, monkeypatch, functions, clock, kind, keeps_history, with_suspect
):
    db = request.getfixturevalue(kind)
    dialect, used = {"sqlite": SqliteStatements, "postgres": PostgresStatements}[db.kind], []

    def spy(owner, name):
        original = getattr(owner, name)

        def spying(self, batch, **options):
            used.extend([name] * len(batch))
            return original(self, batch, **options)

        monkeypatch.setattr(owner, name, spying)

    functions.is_on = False
    spy(dialect, "end_plain")
    spy(dialect, "claim_plain")
    fast = play(db, clock, keeps_history, with_suspect)
    assert set(used) == {"end_plain", "claim_plain"}

    used.clear()
    leave_all_to_the_rules(monkeypatch, functions)
    assert play(db, clock, keeps_history, with_suspect) == fast
    assert used == []


@pytest.mark.parametrize(("keeps_history", "with_suspect"), [(True, False), (False, True)])
def test_the_functions_agree_with_the_rules(
    postgres, monkeypatch, functions, clock, keeps_history, with_suspect
):
    # One row a turn, since a row that the functions refuse takes its neighbours along.
    fast = play(postgres, clock, keeps_history, with_suspect, room=1)
    for rows in (functions.claimed, functions.ended):
        assert any(row.key for row in rows)
        assert {row.priority for row in rows} >= {-1, 0, 2}
        rows.clear()

    leave_all_to_the_rules(monkeypatch, functions)
    assert play(postgres, clock, keeps_history, with_suspect, room=1) == fast
    assert functions.claimed == functions.ended == []


def test_the_turn_of_the_other_jobs_is_not_spent_on_finding_a_suspect(postgres, functions, clock):
    with closing(open_store(postgres.url, clock)) as store:
        add_due_jobs(store, [{"lapses": 2}, {}, {}])
        reply = take_turn(store, new_turn(True, room=2, suspects=False))
    assert [claim.id for claim in reply.claims] == [2, 3]
    assert functions.claimed == []


@pytest.mark.parametrize(
    ("oldest", "expected"),
    [
        # `aiodefer_next_tasks_v1` needs only the store's first jobs.
        ({}, [1, 2, 3]),
        # It has to ask each task for its own.
        ({"name": "unknown"}, [2, 3, 4]),
        ({"priority": -1}, [2, 3, 4]),
    ],
    ids=str,
)
def test_the_functions_claim_the_oldest_jobs_of_several_tasks(
    postgres, functions, clock, oldest, expected
):
    with closing(open_store(postgres.url, clock)) as store:
        add_due_jobs(store, [oldest, *({"name": name} for name in "cacca")])
        reply = take_turn(store, new_turn(True, names=["a", "c"], room=3))
    assert [claim.id for claim in reply.claims] == expected
    assert functions.claimed == reply.claims


@pytest.mark.anyio
@pytest.mark.parametrize("build", ["postgres"], indirect=True)
@pytest.mark.parametrize("neighbours", ["none", "paused", "priority", "parked", "all"])
async def test_ordinary_jobs_reach_the_functions_whatever_their_neighbours(
    jobs, functions, clock, neighbours
):
    runs = []

    async def ordinary(number: int):
        runs.append((elapsed(clock), number))

    async def slow():
        await clock.sleep(1000)

    if neighbours in ("paused", "all"):
        await jobs.scheduler.pause_task("paused")
        await jobs.schedule(0, slow, name="paused")
    if neighbours in ("priority", "all"):
        for delay, priority in [(0, 3), (500, 3), (500, -2)]:
            await jobs.schedule(delay, slow, name="priority", priority=priority)
    if neighbours in ("parked", "all"):
        limit = Limit("one", concurrency=1)
        for _ in range(4):
            await jobs.schedule(0, slow, name="parked", limit=limit)
    await clock.advance(1)
    parked = "SELECT id FROM aiodefer_jobs WHERE state = 'pending' AND budget IS NOT NULL"
    assert len(jobs.db.execute(parked)) == (3 if neighbours in ("parked", "all") else 0)

    ids = [(await jobs.schedule(1 + n // 2, ordinary, n, name="ordinary")).id for n in range(4)]
    await clock.advance(3)

    assert runs == [(2, 0), (2, 1), (3, 2), (3, 3)]
    for rows in (functions.added, functions.claimed, functions.ended):
        assert sorted(row.id for row in rows if row.name == "ordinary") == ids
