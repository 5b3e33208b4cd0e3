"""Several clients behind a real PgBouncer, which gives each transaction another session."""

import logging

import anyio
import psycopg
import pytest

from aiodefer.durable import DurableScheduler

from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def client(db, ran, **options):
    jobs = DurableScheduler(db.url, poll_interval=0.02, **options)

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


async def test_nothing_is_left_on_the_servers_sessions(pooled):
    ran = []
    jobs, note = client(pooled, ran)
    async with jobs:
        for n in range(20):
            await jobs.schedule(0, note, str(n))
        await eventually(lambda: len(ran) == 20)
    for _ in range(6):  # Twice round the pool.
        with psycopg.connect(pooled.url, autocommit=True, prepare_threshold=None) as connection:
            left = connection.execute(
                "SELECT name FROM pg_prepared_statements"
                " UNION SELECT name FROM pg_settings WHERE source = 'session'"
                "   AND name NOT IN ('application_name', 'client_encoding')"
                " UNION SELECT pg_listening_channels()"
            )
            assert left.fetchall() == []
