"""Random traffic on two PostgreSQL stores: one may call its functions, and the other may not."""

import uuid
from contextlib import closing
from functools import partial

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiodefer import Limit
from aiodefer._policy.timescales import SECOND, to_micros
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.requests import Cancel, EditJob, delete
from aiodefer.durable._rules.row import LISTED_STATES
from aiodefer.durable._rules.status import JobFilter
from aiodefer.durable._rules.steering import Pause, Resume
from aiodefer.durable._store.transactions import commit_changes, set_task_paused
from aiodefer.durable._store.turn.turn import take_turn
from aiodefer.testing import ManualClock

from .databases import Postgres
from .functions import LEASE, new_job, new_turn, open_store, success
from .support import START, at

TABLES = [f"aiodefer_{each}" for each in ("jobs", "runs", "tasks", "budgets", "waitlists")]
NAMES = ["a", "b", "limited"]
LIMITS = {"limited": Limit("one", concurrency=1, by=str)}
KEYS = ["k", "l", "m"]


class Side:
    """One store, and a connection from which to look at it."""

    def __init__(self, store, connection):
        self.store, self.execute = store, connection.execute

    def reset(self, clock):
        self.store.context.clock = clock
        deletes = "".join(f"DELETE FROM {table};" for table in TABLES)
        self.execute(f"{deletes} SELECT setval('aiodefer_job_ids', 1, false)")

    def tables(self):
        rows = (f"SELECT '{table}', to_json({table})::text FROM {table}" for table in TABLES)
        return sorted(self.execute(" UNION ALL ".join(rows)))

    def take_turns(self, turn):
        """What a worker learns from a turn, and from those that the turn has it take at once."""
        self.store.needs_rules = False  # So the functions are offered every turn.
        first = last = take_turn(self.store, turn)
        claims = list(first.claims)
        while last.should_claim_again and (room := turn.room - len(claims)):
            last = take_turn(self.store, turn._replace(room=room, results=(), renewals=()))
            claims += last.claims
        return {
            "now": first.now,
            "recorded": [row and row.id for row in first.recorded],
            "renewed": first.renewed,
            "to_interrupt": sorted(first.to_interrupt),
            "claims": [claim._replace(is_awaited=False) for claim in claims],
            "next_visible": last.next_visible,
        }


class Traffic:
    """Does each thing to both sides, and compares their answers and their tables."""

    def __init__(self, fast, general, functions, random):
        self.fast, self.general, self.functions, self.random = fast, general, functions, random
        self.clock = ManualClock(START)
        self.keeps_history = random.choice([True, False])
        self.ids, self.held = [1], []
        fast.reset(self.clock)
        general.reset(self.clock)

    def on_both(self, act):
        self.functions.is_on = True
        answer = act(self.fast)
        self.functions.is_on = False
        assert answer == act(self.general)
        assert self.fast.tables() == self.general.tables()
        return answer

    def commit(self, *changes):
        return self.on_both(lambda side: commit_changes(side.store, changes))

    def step(self):
        steps = [self.enqueue, self.take_turn, self.advance, self.steer]
        self.random.choice([*steps, self.enqueue, self.take_turn, self.take_turn])()

    def enqueue(self):
        jobs = [self.draw_job() for _ in range(self.random.choice([1, 1, 2, 4]))]
        self.ids += [row.id for row in self.commit(*jobs)]

    def draw_job(self):
        choice = self.random.choice
        name = choice(["a", "a", "a", "a", "b", "b", "b", "limited", "unknown"])
        return new_job(
            name,
            choice([0.0, 0.0, 0.0, 1e-7, 0.5, 3.0, at(-5), at(1), at(40)]),
            args=choice(["[]", '["Zoë \\" ☃"]']),
            key=choice([None] * 9 + KEYS),
            priority=choice([0, 0, 0, 5, -5]),
            tag=choice([None, "it's"]),
            trace=choice([None, "{}"]),
            max_lateness=choice([None, None, 0, SECOND]),
            limit_group=choice("12") if name == "limited" else None,
        )

    def advance(self):
        anyio.run(self.clock.advance, self.random.choice([1e-6, 0.5, 1, 3, LEASE - 1, LEASE]))

    def steer(self):
        choice = self.random.choice
        key, name, flag = choice(KEYS), choice(NAMES), choice([True, False])
        id = choice([claim.id for claim in self.held] or self.ids)
        match choice(["task", "key", "cancel", "delete", "await", "take over"]):
            case "task":
                self.on_both(lambda side: set_task_paused(side.store, name, is_paused=flag))
            case "key":
                self.commit((Pause if flag else Resume)(key=key))
            case "cancel":
                self.commit(Cancel(key=key, interrupt=flag))
            case "delete":
                found = self.fast.execute(f"SELECT key FROM aiodefer_jobs WHERE id = {id}")
                job = {"id": id, "key": (found.fetchone() or [None])[0], "may_end_job": True}
                edit = partial(delete, interrupt=flag)
                self.commit(EditJob(**job, edit=edit, wanted=JobFilter(LISTED_STATES)))
            case "await":
                sql = f"UPDATE aiodefer_jobs SET is_awaited = true WHERE id >= {id}"
                self.on_both(lambda side: side.execute(sql).rowcount)
            case "take over":
                sql = "UPDATE aiodefer_jobs SET token = token + 1 WHERE state = 'running'"
                self.on_both(lambda side: side.execute(sql).rowcount)

    def take_turn(self):
        choice = self.random.choice
        fates = [(claim, choice(["end", "end", "renew", "keep"])) for claim in self.held]
        self.held = [claim for claim, fate in fates if fate != "end"]
        turn = new_turn(
            names=choice([NAMES, NAMES, ["a"]]),
            room=self.draw_room(),
            results=[self.draw_result(claim) for claim, fate in fates if fate == "end"],
            renewals=[claim for claim, fate in fates if fate == "renew"],
            watched=choice([[], [claim.id for claim in self.held]]),
            suspects=choice([True, False]),
            look_ahead=choice([SECOND, 100 * SECOND]),
            keeps_history=self.keeps_history,
            limits=LIMITS,
        )
        self.held += self.on_both(lambda side: side.take_turns(turn))["claims"]

    def draw_room(self):
        """A turn looks at `room` lapsed leases, and if there are more, at any of those that tie."""
        [(lapsed,)] = self.fast.execute(
            "SELECT count(*) FROM aiodefer_jobs WHERE state <> 'pending' AND visible_at <= %s",
            [to_micros(self.clock.now())],
        )
        room = self.random.choice([0, 1, 2, 5])
        return room and max(room, lapsed)

    def draw_result(self, claim):
        retry = ClaimResult(claim, Outcome.FAILED, last_error="OSError", retry_in=1)
        return self.random.choice([success(claim, self.clock)] * 9 + [retry])


@pytest.fixture
def sides(cluster, clock):
    db, twin = (Postgres(cluster.url(), f"test_{uuid.uuid4().hex}") for _ in range(2))
    with (
        closing(open_store(db.url, clock)) as store,
        closing(db.connect()) as connection,
        closing(open_store(twin.url, clock)) as twin_store,
        closing(twin.connect()) as twin_connection,
    ):
        yield Side(store, connection), Side(twin_store, twin_connection)
    db.drop()
    twin.drop()


def test_the_functions_do_what_the_general_rules_do(sides, functions):
    @settings(max_examples=15)
    @given(st.randoms(use_true_random=True))
    def play(random):
        traffic = Traffic(*sides, functions, random)
        for _ in range(40):
            traffic.step()

    play()
    for rows in (functions.added, functions.claimed, functions.ended, functions.renewed):
        assert len(rows) >= 10
        assert {row.priority for row in rows} == {-5, 0, 5}
    assert any(row.key for row in functions.ended)
