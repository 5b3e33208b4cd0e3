"""`tracing`, against the real SDK, in memory and across a store."""

import sqlite3
from contextlib import closing

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from aiodefer import Every, Retry, Scheduler, Snooze, current_run
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.opentelemetry import tracing
from aiodefer.testing import ManualClock

pytestmark = pytest.mark.anyio


class Service:
    """With a store, one scheduler stores the jobs and another runs them."""

    def __init__(self, path):
        self.path, self.clock, self.exporter = path, ManualClock(), InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = provider.get_tracer("test").start_as_current_span
        options = {"clock": self.clock, "middleware": [tracing(provider)]}
        if path is None:
            self.producer = self.worker = Scheduler(**options)
        else:
            self.producer = DurableScheduler(f"sqlite:///{path}", worker=False, **options)
            self.worker = DurableScheduler(f"sqlite:///{path}", **options)

    async def schedule(self, when, function, **options):
        if self.path is None:
            return await self.producer.schedule(when, function, name="work", **options)
        for each in (self.producer, self.worker):
            each.task("work", **options)(function)
        return await self.producer.schedule(when, function)

    async def work(self, seconds):
        with self.span("whatever started the worker"):
            async with self.worker:
                await self.clock.advance(seconds)
                await self.worker.stop("cancel")

    def spans(self, name="work"):
        return [each for each in self.exporter.get_finished_spans() if each.name == name]


@pytest.fixture(params=["memory", "store"])
def service(request, tmp_path):
    return Service(None if request.param == "memory" else tmp_path / "jobs.db")


@pytest.mark.parametrize("place", ["task", "thread"])
async def test_a_job_is_a_child_of_its_caller_and_a_parent_of_its_own_spans(service, place):
    def query():
        with service.span("query"):
            pass

    async def query_on_the_loop():
        query()

    with service.span("request") as request:
        job = await service.schedule(5, query if place == "thread" else query_on_the_loop)
    await service.work(5)
    [span], [inner] = service.spans(), service.spans("query")
    assert span.parent.span_id == request.context.span_id
    assert span.context.trace_id == request.context.trace_id
    assert inner.parent.span_id == span.context.span_id
    assert dict(span.attributes) == {
        "aiodefer.job.id": job.id,
        "aiodefer.attempt": 1,
        "aiodefer.slot_at": "2000-01-01T00:00:05+00:00",
        "aiodefer.outcome": "succeeded",
    }


async def test_a_job_from_outside_any_span_begins_a_trace(service):
    await service.schedule(0, lambda: None)
    await service.work(0)
    assert [(span.parent, span.links) for span in service.spans()] == [(None, ())]


async def test_each_run_of_a_series_has_its_own_trace_and_a_link(service):
    with service.span("request") as request:
        await service.schedule(Every(10), lambda: None)
    await service.work(30)
    spans = service.spans()
    assert len({span.context.trace_id for span in spans} - {request.context.trace_id}) == 3
    for span in spans:
        assert [link.context.span_id for link in span.links] == [request.context.span_id]


async def test_errors_and_timeouts_are_errors_but_a_snooze_or_a_stop_is_none(service):
    snoozes = [ExceptionGroup("", [Snooze(1)]), Snooze(1)]

    async def work():
        if snoozes:
            raise snoozes.pop()
        if current_run().attempt == 1:
            raise OSError("down")
        await service.clock.sleep(900)

    with service.span("request") as request:
        await service.schedule(0, work, retry=Retry(3, backoff=[1]), timeout=10)
    await service.work(20)
    spans = service.spans()
    assert [
        (each.attributes["aiodefer.outcome"], each.attributes.get("error.type"), len(each.events))
        for each in spans
    ] == [
        ("snoozed", None, 0),
        ("snoozed", None, 0),
        ("failed", "OSError", 1),
        ("failed", "TimeoutError", 0),
        ("interrupted", None, 0),
    ]
    errors = [each.status.status_code is StatusCode.ERROR for each in spans]
    assert errors == [False, False, True, True, False]
    assert {each.parent.span_id for each in spans} == {request.context.span_id}


async def test_a_caller_that_is_not_sampled_has_no_sampled_job(service):
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=True))):
        await service.schedule(0, lambda: seen.append(trace.get_current_span()))
    seen = []
    await service.work(0)
    assert ([each.get_span_context().trace_id for each in seen], service.spans()) == ([1], [])


async def test_the_blocking_and_bulk_calls_carry_the_span_and_damage_costs_only_that(tmp_path):
    service = Service(tmp_path / "jobs.db")

    def work():
        pass

    with service.span("request") as request:
        for text in ("{", "[1]", '{"traceparent": 7}'):
            if text == "{":
                job = await service.schedule(0, work)
            else:
                job = await service.producer.schedule(0, work)
            with closing(sqlite3.connect(service.path)) as connection, connection:
                connection.execute(
                    "UPDATE aiodefer_jobs SET trace = ? WHERE id = ?", (text, job.id)
                )
        service.producer.schedule_blocking(1, work)
        await service.producer.schedule_many(1, work, [(), ()])
    await service.work(1)
    parents = [span.parent and span.parent.span_id for span in service.spans()]
    assert parents == [None] * 3 + [request.context.span_id] * 3


async def test_it_needs_no_sdk():
    async with Scheduler(middleware=[tracing()]) as scheduler:
        assert await (await scheduler.schedule(0, sum, [1, 2])).result() == 3
    with pytest.raises(TypeError, match=r"middleware=\[tracing\(\)\]"):
        tracing("my-service")
