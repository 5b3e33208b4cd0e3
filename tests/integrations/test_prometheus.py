"""What a scrape shows."""

import re
import subprocess
import sys
import threading

import anyio
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics.exposition import generate_latest as openmetrics_text
from prometheus_client.openmetrics.parser import (
    text_string_to_metric_families as openmetrics_families,
)
from prometheus_client.parser import text_string_to_metric_families

from aiodefer import Every, Retry, Scheduler
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.prometheus import SchedulerCollector
from aiodefer.testing import ManualClock

from ..durable.databases import Sqlite
from .support import PATIENCE, ROOT


def new_store(directory, **options):
    return DurableScheduler(f"sqlite:///{directory}/jobs.db", **options)


def registry_of(scheduler, **options):
    registry = CollectorRegistry()
    registry.register(SchedulerCollector(scheduler, **options))
    return registry


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        " ".join([sample.name.removeprefix("aiodefer_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.anyio
async def test_a_scrape_follows_the_scheduler():
    clock, registry = ManualClock(), CollectorRegistry()
    async with Scheduler(clock=clock) as scheduler:
        registry.register(SchedulerCollector(scheduler))
        before = scrape(registry)

        await scheduler.schedule(1, int, "one", retry=Retry(3, backoff=0))
        await scheduler.schedule(1, print, max_lateness=1)
        await scheduler.schedule(1, clock.sleep, 900)
        for _ in range(2):
            await scheduler.schedule(1, int)
        await scheduler.schedule(Every(2), int)
        for _ in range(3):
            job = await scheduler.schedule(60, print)
            job.reset()
            job.cancel()
        clock.jump(5)
        await clock.advance(0)

        after, statistics = scrape(registry), scheduler.statistics()

    assert before.keys() == after.keys()
    assert after == {
        "jobs_scheduled_total": 9,
        "jobs_pending": 1,
        "jobs_running": 1,
        "jobs_ended_total succeeded": 2,
        "jobs_ended_total failed": 1,
        "jobs_ended_total cancelled": 3,
        "jobs_ended_total expired": 1,
        "runs_total": 7,
        "runs_failed_total": 3,
        "retries_total": 2,
        "slots_skipped_total": 1,
        "reschedules_total": 3,
        "wakeups_total": statistics.wakeups,
        "lateness_p50_seconds": statistics.lateness_p50,
        "lateness_p99_seconds": 4,
        "lateness_max_seconds": 4,
    }


def test_a_registry_refuses_a_second_collector():
    registry = CollectorRegistry()
    registry.register(SchedulerCollector(Scheduler()))
    with pytest.raises(ValueError, match="Duplicated timeseries"):
        registry.register(SchedulerCollector(Scheduler()))


def test_it_needs_a_scheduler():
    with pytest.raises(TypeError, match="needs a Scheduler, not None"):
        SchedulerCollector(None)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"by_name": "yes"}, TypeError, "is a flag"),
        ({"labels": ["a"]}, TypeError, "map strings to strings"),
        ({"labels": {"shard": 1}}, TypeError, "map strings to strings"),
        ({"labels": {"my-app": "a"}}, ValueError, "cannot name a label"),
        ({"labels": {"state": "a"}}, ValueError, "not state"),
        ({"labels": {"name": "a"}, "by_name": True}, ValueError, "not state or name or le"),
        ({"labels": {"app": ""}}, ValueError, "cannot be ''"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        SchedulerCollector(Scheduler(), **options)


def test_collectors_with_different_labels_share_a_registry():
    registry, busy = CollectorRegistry(), Scheduler()
    first = SchedulerCollector(Scheduler(), labels={"app": "idle"})
    registry.register(first)
    registry.register(SchedulerCollector(busy, labels={"app": "busy"}))
    with pytest.raises(ValueError, match="Duplicated timeseries"):
        registry.register(SchedulerCollector(busy, labels={"app": "busy"}))
    with busy:
        busy.schedule_threadsafe(0, int)

    # This parser, unlike the other, refuses a metric that is split in two.
    assert list(openmetrics_families(openmetrics_text(registry).decode()))
    samples = scrape(registry)
    assert (samples["runs_total idle"], samples["jobs_ended_total busy succeeded"]) == (0, 1)
    registry.unregister(first)
    assert scrape(registry) == {key: n for key, n in samples.items() if "busy" in key}


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["memory", "store"])
async def test_histograms_by_name(kind, tmp_path):
    clock = ManualClock()

    async def resize(is_broken: bool):
        await clock.sleep(20)
        assert not is_broken

    if kind == "memory":
        scheduler, prefix, options = Scheduler(clock=clock), "", {"name": "resize"}
    else:
        scheduler, prefix, options = new_store(tmp_path, clock=clock), "task_", {}
        scheduler.task("resize")(resize)
    registry = registry_of(scheduler, by_name=True)
    async with scheduler:
        await scheduler.schedule(10, resize, False, **options)
        await scheduler.schedule(12, resize, True, **options)
        clock.jump(12)
        await clock.advance(30)
        samples = await anyio.to_thread.run_sync(scrape, registry)

    def of(what, *keys):
        return [samples[f"{prefix}run_{what}_seconds_{key}"] for key in keys]

    assert of("duration", "bucket 10.0 resize", "bucket 30.0 resize", "sum resize") == [0, 2, 40]
    assert of("lateness", "bucket 1.0 resize", "count resize", "sum resize") == [1, 2, 2]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_names_past_a_thousand_share_a_histogram():
    async def nothing():
        pass

    scheduler = Scheduler()
    collector = SchedulerCollector(scheduler, by_name=True)
    async with scheduler:
        for n in range(1005):
            await scheduler.schedule(0, nothing, name=f"job {n}")
    counts = {
        sample.labels["name"]: sample.value
        for metric in collector.collect()
        for sample in metric.samples
        if sample.name == "aiodefer_run_duration_seconds_count"
    }
    assert (len(counts), counts["(other)"], sum(counts.values())) == (1001, 5, 1005)


def test_a_scrape_follows_the_store_and_says_when_it_is_down(tmp_path, caplog):
    clock = ManualClock()
    jobs = new_store(tmp_path, clock=clock)
    send = jobs.task("send")(lambda: None)
    registry = registry_of(jobs)
    registry.register(SchedulerCollector(Scheduler()))
    assert not (tmp_path / "jobs.db").exists()
    for delay in (0, 60):
        jobs.schedule_blocking(delay, send)
    clock.jump(7)

    up = scrape(registry)
    with Sqlite(tmp_path / "jobs.db").broken():
        scrape(registry)
        down = scrape(registry)
    assert {key: value for key, value in up.items() if value and "age" not in key} == {
        "store_up": 1,
        "task_jobs_pending send": 2,
        "task_jobs_due send": 1,
        "task_lateness_seconds send": 7,
    }
    assert (up["store_workers"], up["task_workers send"], down["store_up"]) == (0, 0, 0)
    assert [key for key in down if "task_" in key or "workers" in key] == []
    assert caplog.text.count("metrics cannot be read") == 1
    assert scrape(registry).keys() == up.keys()


@pytest.mark.anyio
async def test_a_scrape_on_the_loop_never_waits_for_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr("aiodefer.integrations._store_metrics._TIMEOUT", 3600)
    async with new_store(tmp_path) as jobs:
        registry, gate = registry_of(jobs), threading.Event()
        jobs._lifetime.reader.call_later(lambda store: gate.wait(PATIENCE))
        assert scrape(registry) == {}
        monkeypatch.setattr("aiodefer.integrations._store_metrics._TIMEOUT", 0)
        assert scrape(registry) == {"store_up": 0}
        gate.set()
        monkeypatch.undo()
        await jobs.tasks()  # It queues behind the scrape's question.
        samples = scrape(registry)
    assert (samples["store_up"], samples["store_workers"]) == (1, 1)


def test_a_collector_for_memory_imports_nothing_durable():
    code = """if True:
        import sys, aiodefer
        from aiodefer.integrations.prometheus import SchedulerCollector
        list(SchedulerCollector(aiodefer.Scheduler(), by_name=True).collect())
        assert not {"aiodefer.durable", "pydantic"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_alerts_and_the_manual_name_real_metrics(tmp_path):
    names = {each.name for each in SchedulerCollector(new_store(tmp_path), by_name=True).describe()}
    rules = (ROOT / "examples" / "alerts.yml").read_text(encoding="utf-8")
    used = set(re.findall(r"aiodefer_\w+", rules))
    assert "aiodefer_task_lateness_seconds" in used
    assert used <= names
    manual = (ROOT / "docs" / "operating.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name.removeprefix('aiodefer_')}`" not in manual] == []
