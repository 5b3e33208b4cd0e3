"""`Scheduler.map`."""

import asyncio
import time
from contextlib import suppress
from contextvars import ContextVar
from itertools import count

import anyio
import anyio.lowlevel
import pytest

from aiodefer import JobState, Limit, Retry, Scheduler, SchedulerClosedError, SchedulerFullError

from .support import Payload, all_tasks, is_collected, noop, turns

pytestmark = pytest.mark.anyio


@pytest.fixture
async def scheduler(errors):
    """On the real clock: a map waits for jobs, and never for a time."""
    async with Scheduler(on_error=lambda job, error: errors.append(error)) as built:
        yield built
        assert built.jobs() == []


async def as_async(items):
    for item in items:
        yield item


@pytest.fixture(params=[iter, as_async])
def source(request):
    return request.param


async def double(number):
    return 2 * number


async def block_unless_zero(number):
    if number:
        await anyio.sleep_forever()


async def collect(pairs, into):
    async with pairs as finished:
        async for item, job in finished:
            into.append((item, job.state))
    return into


@pytest.mark.parametrize("callback", [double, lambda number: 2 * number])
@pytest.mark.parametrize("size", [0, 25])
async def test_each_item_comes_once_with_its_job(scheduler, source, callback, size):
    async with scheduler.map(callback, source(range(size)), window=4) as finished:
        results = [(item, await job.result()) async for item, job in finished]
    assert sorted(results) == [(number, 2 * number) for number in range(size)]


async def test_pairs_come_as_their_jobs_end(clock, source):
    scheduler = Scheduler(clock=clock)
    async with scheduler, scheduler.map(clock.sleep, source([3, 1, 2])) as finished:
        await clock.advance(3)
        assert [item async for item, _ in finished] == [1, 2, 3]


async def test_a_slow_consumer_holds_back_an_endless_iterable(scheduler, source):
    def items():
        for number in count():
            ahead.append(number + 1 - given)
            yield number

    ahead, given = [], 0
    async with scheduler.map(double, source(items()), window=3) as finished:
        async for _ in finished:
            if (given := given + 1) == 10:
                break
            await turns()
    assert max(ahead) == 3


async def test_given_items_are_let_go(scheduler, source):
    def items():
        for _ in range(5):
            payload, reference = Payload.watched()
            references.append(reference)
            yield payload

    references = []
    async with scheduler.map(noop, source(items()), window=1) as finished:
        for _ in range(4):
            await anext(finished)
        assert is_collected(references[0])


async def test_the_options_and_the_context_are_those_of_schedule(scheduler, source):
    async def flaky(number):
        calls.append((number, variable.get()))
        if len(calls) == 1:
            raise OSError

    calls, variable = [], ContextVar("variable")
    variable.set("caller's")
    limit = Limit("by", concurrency=1, by=lambda number: number)
    options = {"retry": Retry(2, backoff=0.001), "limit": limit, "name": "n", "tag": "t"}
    async with scheduler.map(flaky, source([7]), **options) as finished:
        [job] = [job async for _, job in finished]
    assert (job.state, job.name, job.tag) == (JobState.succeeded, "n", "t")
    assert calls == [(7, "caller's")] * 2


async def test_a_failure_is_logged_only_if_its_pair_is_never_given(clock, log, errors, caplog):
    async with (
        Scheduler(clock=clock, on_error=lambda job, error: errors.append(error)) as scheduler,
        scheduler.map(log.fail, "ab") as finished,
    ):
        await clock.advance(0)
        given, job = await anext(finished)
        with pytest.raises(OSError, match=given):
            await job.result()
        assert caplog.records == []
    [record] = caplog.records
    assert (record.levelname, {given, str(record.exc_info[1])}) == ("ERROR", {"a", "b"})
    assert errors == []


@pytest.mark.parametrize("how", ["break", "raise", "cancel"])
async def test_leaving_early_cancels_and_interrupts_the_rest(clock, log, source, caplog, how):
    async with Scheduler(clock=clock, max_concurrency=2) as scheduler:
        tasks = all_tasks()
        with suppress(KeyError), anyio.CancelScope() as outer:
            async with scheduler.map(log.work, source(count(1)), window=3):
                await clock.advance(0)
                if how == "raise":
                    raise KeyError
                if how == "cancel":
                    outer.cancel()
                    await anyio.sleep_forever()
        assert scheduler.statistics().cancelled == 3
        if how == "cancel":
            await clock.advance(0)
        assert log.entries == [(0, "work began")] * 2 + [(0, "work cancelled")] * 2
        await turns()
        assert all_tasks() <= tasks
    assert caplog.records == []


async def test_an_error_of_the_iterable_follows_the_pairs_that_were_begun(
    scheduler, source, caplog
):
    def items():
        yield from range(3)
        raise OSError("no more")

    pairs = []
    with pytest.raises(OSError, match="no more"):
        await collect(scheduler.map(double, source(items())), pairs)
    assert sorted(pairs) == [(number, JobState.succeeded) for number in range(3)]
    assert caplog.records == []

    async with scheduler.map(double, source(items())) as finished:
        await anext(finished)
        await turns()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["no more"]


async def test_an_iterable_that_blocks_holds_back_no_pair_and_loses_no_item(scheduler):
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with scheduler.map(double, receive) as finished:
            for number in range(3):
                with anyio.move_on_after(0.001) as waiting:
                    await anext(finished)
                assert waiting.cancelled_caught
                send.send_nowait(number)
                assert (await anext(finished))[0] == number
        send.send_nowait("unread")
        assert receive.receive_nowait() == "unread"


@pytest.mark.parametrize("window", [1, 100], ids=["at its yield", "in a read"])
async def test_a_generator_is_read_and_closed_in_one_task(scheduler, caplog, window):
    async def items():
        try:
            with anyio.CancelScope():
                yield 0
                yield 1
                await anyio.sleep_forever()
        finally:
            closed.append(True)

    closed = []
    async with scheduler.map(block_unless_zero, items(), window=window) as finished:
        await anext(finished)
        await turns()
    assert (closed, caplog.records) == ([True], [])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stray_cancellation_in_the_iterable_is_an_error(anyio_backend, scheduler):
    async def items():
        yield 1
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="items of a map raised CancelledError"):
        await collect(scheduler.map(double, items()), [])


async def test_a_stop_gives_the_begun_pairs_and_then_an_error(scheduler, source):
    async def stop_soon():
        await turns()
        await scheduler.stop("cancel")

    pairs = []
    async with anyio.create_task_group() as group:
        group.start_soon(stop_soon)
        with pytest.raises(SchedulerClosedError):
            await collect(scheduler.map(block_unless_zero, source(count(1)), window=2), pairs)
    assert sorted(pairs) == [(1, JobState.cancelled), (2, JobState.cancelled)]


async def test_a_full_scheduler_is_an_error_too():
    pairs = []
    async with Scheduler(max_pending=1) as scheduler:
        await scheduler.schedule(600, noop, on_stop="drop")
        with pytest.raises(SchedulerFullError):
            await collect(scheduler.map(double, range(5)), pairs)
    assert pairs == []


async def test_jobs_that_others_cancel_come_out_cancelled(scheduler, source):
    async def cancel_soon():
        await turns()
        await anyio.to_thread.run_sync(scheduler.cancel_all, "t")

    scheduler.pause()
    async with anyio.create_task_group() as group:
        group.start_soon(cancel_soon)
        pairs = await collect(scheduler.map(double, source([1]), tag="t"), [])
    assert pairs == [(1, JobState.cancelled)]


@pytest.mark.parametrize("time_slice", [-1, 60])  # The map yields at every chance, or at none.
async def test_a_run_may_map_under_a_manual_clock(clock, source, time_slice, monkeypatch):
    monkeypatch.setattr("aiodefer._map._TIME_SLICE", time_slice)
    async with Scheduler(clock=clock) as scheduler:
        pairs = scheduler.map(clock.sleep, source([1, 2, 3]), window=1)
        job = await scheduler.schedule(0, collect, pairs, [])
        await clock.advance(6)
        assert job.state is JobState.succeeded


async def test_several_tasks_may_share_the_pairs(scheduler, source):
    async def take_one():
        given.append((await anext(finished))[0])

    given = []
    pairs = scheduler.map(double, source(range(3)), window=1)
    async with pairs as finished, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(take_one)
    assert sorted(given) == [0, 1, 2]


async def test_it_gives_the_loop_turns_while_it_reads_and_gives(scheduler, source):
    async def take_turns():
        while True:
            await anyio.lowlevel.checkpoint()
            events.append("turn")

    def hold_the_loop(event):
        time.sleep(0.003)
        events.append(event)

    events = []
    async with anyio.create_task_group() as group:
        group.start_soon(take_turns)
        async with scheduler.map(noop, source(map(hold_the_loop, ["read"] * 8))) as finished:
            async for _ in finished:
                hold_the_loop("give")
        group.cancel_scope.cancel()
    for event in "read", "give":
        assert " ".join([event] * 4) not in " ".join(events)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 1.5}, TypeError, "window must be a whole number"),
        ({"key": "k"}, TypeError, "map takes no key"),
        ({"on_conflict": "keep"}, TypeError, "map takes no on_conflict"),
        ({"retries": 3}, TypeError, "no option 'retries'"),
        ({"timeout": -1}, ValueError, "timeout cannot be negative"),
        ({"items": 5}, TypeError, "items must be an iterable or an async iterable, not 5"),
        ({"callback": 5}, TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_refused_before_an_item_is_read(changes, kind, words):
    items = iter([1])
    with pytest.raises(kind, match=words):
        Scheduler().map(**{"callback": double, "items": items} | changes)
    assert list(items) == [1]


async def test_it_works_only_inside_its_one_block(scheduler):
    pairs = scheduler.map(double, [1])
    with pytest.raises(RuntimeError, match="only inside its block"):
        await anext(pairs)
    async with pairs as finished:
        pass
    with pytest.raises(RuntimeError, match="only inside its block"):
        await anext(finished)
    with pytest.raises(RuntimeError, match="only once"):
        await pairs.__aenter__()
