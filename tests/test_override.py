"""`testing.override`, on schedulers that were built as a module builds them."""

import pytest

from aiodefer import Every, Scheduler
from aiodefer.durable import DurableScheduler
from aiodefer.testing import ManualClock, override

pytestmark = pytest.mark.anyio


@pytest.fixture
def real(tmp_path):
    return tmp_path / "real.db"


@pytest.fixture(params=["memory", "store"])
def scheduler(request, real):
    return Scheduler() if request.param == "memory" else DurableScheduler(f"sqlite:///{real}")


async def test_each_block_has_its_clock_and_keeps_series_and_listeners(scheduler, tmp_path, real):
    runs, kinds = [], []
    scheduler.scheduled(Every(3600), name="tick")(lambda: runs.append(clock.monotonic()))
    scheduler.add_listener(lambda event: kinds.append(event.kind))
    for number in range(2):
        clock = ManualClock()
        url = None if isinstance(scheduler, Scheduler) else f"sqlite:///{tmp_path}/{number}.db"
        with override(scheduler, clock=clock, url=url):
            async with scheduler:
                await clock.advance(7200)
    assert runs == [3600, 7200] * 2
    assert kinds.count("succeeded") == 4
    assert not real.exists()


async def test_the_real_clock_comes_back_even_after_an_error(scheduler):
    def note():
        pass

    if isinstance(scheduler, DurableScheduler):
        scheduler.task("note")(note)
    clock = ManualClock()
    with pytest.raises(KeyError), override(scheduler, clock=clock):
        raise KeyError
    async with scheduler:
        assert (await scheduler.schedule(0, note)).due_at.year > clock.now().year


async def test_a_running_scheduler_is_refused(scheduler):
    async with scheduler:
        with pytest.raises(RuntimeError, match="running"), override(scheduler, clock=ManualClock()):
            pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_worker_that_outlives_the_block_can_still_be_stopped(real, tmp_path):
    jobs, stand_in = DurableScheduler(f"sqlite:///{real}"), f"sqlite:///{tmp_path}/test.db"
    with pytest.raises(RuntimeError, match="before the block ends"), override(jobs, url=stand_in):
        await jobs.start()
    await jobs.stop()
    assert not real.exists()


async def test_sqlite_stands_in_for_a_schema_that_is_migrated_by_hand(tmp_path):
    jobs = DurableScheduler(f"postgresql:///shop?host={tmp_path}", schema="jobs", migrate=False)
    note, before = jobs.task("note")(lambda: None), repr(jobs)
    with override(jobs, url=f"sqlite:///{tmp_path}/test.db"):
        job = await jobs.schedule(60, note)
        assert await jobs.jobs() == [job]
    assert repr(jobs) == before


def test_bad_arguments_change_nothing(real):
    jobs = DurableScheduler(f"sqlite:///{real}")
    for target, options, kind, words in [
        (Scheduler(), {"url": "sqlite:///x.db"}, TypeError, "has no store"),
        (Scheduler(), {"clock": 5}, TypeError, "clock"),
        (DurableScheduler, {}, TypeError, "takes a Scheduler or"),
        (jobs, {"clock": 5}, TypeError, "clock"),
        (jobs, {"url": "x.db"}, ValueError, "scheme"),
    ]:
        with pytest.raises(kind, match=words), override(target, **options):
            pass
    assert "real.db" in repr(jobs)
