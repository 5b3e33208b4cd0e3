"""A job's span, and its other options, on each way into each store."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from aiodefer import Debounce, Limit
from aiodefer.integrations.opentelemetry import tracing

from .callers import connect
from .support import ONE_LOOP, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


@pytest.mark.parametrize("is_borrowed", [False, True], ids=["own", "borrowed"])
async def test_the_span_group_priority_and_tag_reach_the_worker(deploy, clock, db, is_borrowed):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    producer, worker = (deploy(middleware=[tracing(provider)]) for _ in range(2))
    limit = Limit("host", concurrency=1, by=lambda host: host)
    note, _ = recorder(producer, clock, limit=limit)
    _, runs = recorder(worker, clock, limit=limit, takes=1)
    await producer.jobs()

    driver = "async-psycopg" if db.kind == "postgres" else "async-sqlalchemy"
    async with connect(db, driver) as caller, caller.transaction():
        connection = caller.connection if is_borrowed else None
        options = {"priority": 2, "tag": "t", "connection": connection}
        with provider.get_tracer("test").start_as_current_span("request") as request:
            await producer.schedule(0, note, "a", **options)
            await producer.schedule(0, note, "b", key="k", **options)
            await producer.schedule(Debounce(0.5), note, "c", key="burst", **options)
            await producer.schedule_many(0, note, zip("de"), **options)
            await producer.schedule_many(0, note, zip("af"), key=str, **options)
    assert [job.priority for job in await producer.jobs(tag="t")] == [2] * 7
    async with worker:
        await clock.advance(5)

    assert sorted(runs) == [*((0, host) for host in "abdef"), (0.5, "c"), (1, "a")]
    spans = [each for each in exporter.get_finished_spans() if each.name == "note"]
    assert [span.parent.span_id for span in spans] == [request.context.span_id] * 7
