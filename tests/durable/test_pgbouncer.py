"""Several clients behind a real PgBouncer, which gives each transaction another session."""

import logging

import anyio
import psycopg
import pytest

from aiodefer.durable import DurableScheduler, StoreError

from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def client(db, ran, **options):
    jobs = DurableScheduler(db.url, **{"poll_interval": 0.02} | options)

    @jobs.task("note")
    async def note(label: str):
        ran.append(label)

    return jobs, note


async def test_producers_and_workers_lose_nothing(pooled, caplog):
    ran, stored = [], []

    async def produce(producer):
        jobs, note = client(pooled, ran, worker=False)
        async with jobs:
            for n in range(50):
                label = f"{producer} {n}"
                # Unlike statements, so that the clients would prepare them in unlike orders.
                await jobs.schedule(0, note, label, key=label if n % (producer + 2) else None)
                stored.append(label)

    async with client(pooled, ran)[0], client(pooled, ran)[0]:
        async with anyio.create_task_group() as group:
            for producer in range(3):
                group.start_soon(produce, producer)
        await eventually(lambda: pooled.count() == 0)
    assert len(stored) == 150
    assert sorted(ran) == sorted(stored)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    "pooled", [{}, {"server_round_robin": 0}, {"default_pool_size": 2}], indirect=True
)
async def test_nothing_is_left_on_the_servers_sessions(pooled, caplog):
    caplog.set_level(logging.INFO)
    ran = []
    jobs, note = client(pooled, ran)
    async with jobs:
        for n in range(20):
            await jobs.schedule(0, note, str(n), key=str(n))
        await eventually(lambda: len(ran) == 20 and "Polling for new jobs" in caplog.text)
    for _ in range(6):  # Twice round the pool.
        with psycopg.connect(pooled.url, autocommit=True, prepare_threshold=None) as connection:
            left = connection.execute(
                "SELECT name FROM pg_prepared_statements"
                " UNION SELECT name FROM pg_settings WHERE source = 'session'"
                "   AND name NOT IN ('application_name', 'client_encoding')"
                " UNION SELECT pg_listening_channels()"
                " UNION SELECT locktype FROM pg_locks"
                "   WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            )
            assert left.fetchall() == []


@pytest.mark.parametrize(
    "pooled", [{"pool_mode": "session", "default_pool_size": 10}], indirect=True
)
async def test_a_worker_hears_of_new_jobs_in_session_mode(pooled):
    ran = []
    producer, note = client(pooled, ran, worker=False)
    async with client(pooled, ran, poll_interval=3600)[0], producer:
        for label in "abc":
            await producer.schedule(0, note, label)
            await eventually(lambda: label in ran)  # noqa: B023


async def test_a_search_path_that_pgbouncer_refuses_comes_with_the_remedy(pooled):
    with pytest.raises(StoreError, match="ALTER ROLE"):
        await DurableScheduler(f"{pooled.url}&options=-csearch_path%3Dmine").start()
