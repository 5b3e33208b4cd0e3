"""How often a call or a turn waits for PostgreSQL, which is what a network makes slow."""

from contextlib import closing

import anyio
import pytest

from aiodefer import Every, Limit
from aiodefer.durable import DurableScheduler
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._store.transactions import commit_changes
from aiodefer.durable._store.turn.turn import take_turn

from .functions import LEASE, new_job, new_turn, open_store, success
from .support import ONE_LOOP

MOST_FOR_A_TURN = 4


class Turns:
    """Takes turns as a worker would, and notes the round trips of each."""

    def __init__(self, store, relay):
        self.store, self.relay, self.trips = store, relay, []

    def add(self, *jobs):
        return [row.id for row in commit_changes(self.store, jobs)]

    def take(self, **changes):
        """The claims of one turn, and of those that it asks for."""
        turn, claims = new_turn(**changes), []
        while True:
            before = self.relay.round_trips
            reply = take_turn(self.store, turn)
            self.trips.append(self.relay.round_trips - before)
            assert all(reply.recorded)
            assert all(reply.renewed)
            claims += reply.claims
            turn = turn._replace(results=(), renewals=(), room=turn.room - len(reply.claims))
            if not (reply.should_claim_again and turn.room):
                return claims


@pytest.fixture
def turns(relayed, clock):
    with closing(open_store(relayed.relay.url, clock, relayed.schema)) as store:
        yield Turns(store, relayed.relay)


@pytest.mark.anyio
@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_schedule_takes_one_round_trip_and_with_a_key_two(relayed):
    relay, trips = relayed.relay, []
    async with DurableScheduler(relay.url, schema=relayed.schema, worker=False) as jobs:
        note = jobs.task("note")(lambda: None)
        await jobs.schedule(0, note)  # The first write has to learn which store this is.
        for when, options in [
            (0, {}),
            (60, {"priority": 2, "tag": "t"}),
            (0, {"key": "k"}),
            (60, {"key": "k", "on_conflict": "replace"}),
        ]:
            before = relay.round_trips
            await jobs.schedule(when, note, **options)
            trips.append(relay.round_trips - before)
    assert trips == [1, 1, 2, 2]


def test_a_plain_turn_takes_one_round_trip(turns, clock):
    turns.add(new_job(), new_job(key="k"), new_job(), new_job())
    plain, keyed, slow = turns.take(room=3)
    turns.take(renewals=[slow], watched=[slow.id])
    ends = [success(plain, clock), success(keyed, clock)]
    [last] = turns.take(room=2, results=ends, renewals=[slow])
    turns.take(results=[success(slow, clock), success(last, clock)])
    assert turns.take(room=3) == []
    assert turns.trips == [1] * 5


def test_a_retry(turns):
    turns.add(new_job())
    [claim] = turns.take(room=5)
    failure = ClaimResult.of_error(claim, Outcome.FAILED, OSError())._replace(retry_in=0)
    [again] = turns.take(room=5, results=[failure])
    assert again.attempts == 2
    assert max(turns.trips) <= MOST_FOR_A_TURN


def test_the_next_job_of_a_key(turns, clock):
    _, second = turns.add(new_job(key="k"), new_job(key="k"))
    [claim] = turns.take(room=5)
    [successor] = turns.take(room=5, results=[success(claim, clock)])
    assert successor.id == second
    assert max(turns.trips) <= MOST_FOR_A_TURN


@pytest.mark.parametrize("backlog", [3, 30])
def test_a_limit_with_parked_jobs(turns, clock, backlog):
    limits = {"a": Limit("one", concurrency=1)}
    ids = turns.add(*[new_job()] * backlog)
    [claim] = turns.take(room=5, limits=limits)
    for id in ids[1:3]:
        [claim] = turns.take(room=5, limits=limits, results=[success(claim, clock)])
        assert claim.id == id
    assert max(turns.trips) <= MOST_FOR_A_TURN


def test_a_series(relayed, turns, clock):
    jobs = DurableScheduler(relayed.url, clock=clock, worker=False)

    async def store_a_series():
        async with jobs:
            await jobs.schedule(Every(10), jobs.task("a")(lambda: None))

    anyio.run(store_a_series)
    for runs in range(2):
        anyio.run(clock.advance, 10)
        [claim] = turns.take(room=5)
        assert claim.runs >= runs
        assert turns.take(room=5, results=[success(claim, clock)]) == []
    assert max(turns.trips) <= MOST_FOR_A_TURN


def test_a_lapsed_lease(turns, clock):
    turns.add(new_job())
    turns.take(room=5)
    anyio.run(clock.advance, LEASE)
    [claim] = turns.take(room=5, worker="another")
    assert claim.lapses == 1
    assert max(turns.trips) <= MOST_FOR_A_TURN
