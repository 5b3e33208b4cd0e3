"""Roles, settings and standbys."""

import uuid

import pytest

from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.postgres.grants import grants

from .cluster import Cluster
from .databases import Postgres
from .support import ONE_LOOP

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

GRANTS = [
    "USAGE ON SCHEMA {}",
    "SELECT ON aiodefer_schema",
    *(f"{each} ON TABLE aiodefer_jobs" for each in ("SELECT", "INSERT", "UPDATE", "DELETE")),
    "USAGE ON SEQUENCE aiodefer_job_ids",
    "INSERT ON TABLE aiodefer_runs",
    "DELETE ON TABLE aiodefer_outbox",
]


def producer(url):
    jobs = DurableScheduler(url, worker=False)
    return jobs, jobs.task("note")(lambda: None)


@pytest.fixture
async def owned(cluster):
    """A store, and a role of the same name with the documented grants, for which `app_url` is."""
    role = f"test_{uuid.uuid4().hex}"
    db = Postgres(cluster.url(), role)
    async with DurableScheduler(db.url, worker=False):
        db.execute(f"CREATE ROLE {role} LOGIN")
    db.app_url = db.url.replace("postgres@", f"{role}@")
    db.run_script(";".join(grants(role, role)))
    yield db
    db.drop()
    db.execute(f"DROP ROLE {role}")


async def test_the_documented_grants_are_enough(owned):
    jobs, note = producer(owned.app_url)
    async with jobs:
        await jobs.schedule(60, note, key="k")
        assert await jobs.cancel("k")


@pytest.mark.parametrize("grant", GRANTS)
async def test_start_names_a_missing_grant(owned, grant):
    owned.execute(f"REVOKE UPDATE ON aiodefer_job_ids FROM {owned.schema}")  # It implies USAGE.
    owned.execute(f"REVOKE {grant.format(owned.schema)} FROM {owned.schema}")
    words = {GRANTS[0]: "GRANT the role USAGE", GRANTS[1]: "denied for table aiodefer_schema"}
    with pytest.raises(StoreError, match=words.get(grant, f"needs GRANT {grant}$")):
        await DurableScheduler(owned.app_url, worker=False).start()


async def test_start_refuses_a_role_that_only_reads(owned):
    owned.execute(f"ALTER ROLE {owned.schema} SET default_transaction_read_only = on")
    with pytest.raises(StoreError, match="default_transaction_read_only"):
        await DurableScheduler(owned.app_url).start()


async def test_acknowledged_jobs_survive_a_crash_though_the_role_does_not_flush(owned, cluster):
    owned.execute(f"ALTER ROLE {owned.schema} SET synchronous_commit = off")
    jobs, note = producer(owned.app_url)
    async with jobs:
        for _ in range(50):
            await jobs.schedule(60, note)
        cluster.stop()
        cluster.start()
    assert owned.count() == 50


@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_only_a_commit_that_would_not_be_flushed_is_changed(owned, default, used):
    owned.execute(f"ALTER ROLE {owned.schema} SET synchronous_commit = {default}")
    owned.execute(
        "ALTER TABLE aiodefer_jobs ADD used text DEFAULT current_setting('synchronous_commit')"
    )
    jobs, note = producer(owned.app_url)
    async with jobs:
        await jobs.schedule(60, note)
    assert owned.execute("SELECT used FROM aiodefer_jobs") == [(used,)]


async def test_a_standby_is_passed_over_or_refused(cluster):
    name = f"test_{uuid.uuid4().hex}"
    primary = Postgres(cluster.url(), name)
    with Cluster() as other:
        standby = Postgres(other.url(), name)
        jobs, note = producer(standby.url)
        await jobs.schedule(60, note)
        other.stop()
        (other.directory / "data" / "standby.signal").touch()
        other.start()

        with pytest.raises(StoreError, match="is a standby"):
            await jobs.start()
        assert len(await jobs.jobs()) == 1
        await jobs.stop()

        jobs, note = producer(primary.url.replace("host=", f"host={other.directory},"))
        async with jobs:
            await jobs.schedule(60, note)
    assert primary.count() == 1
    primary.drop()


async def test_a_database_that_takes_any_bytes_can_be_read(cluster):
    name, server = f"test_{uuid.uuid4().hex}", Postgres(cluster.url())
    server.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' TEMPLATE template0")
    jobs, note = producer(cluster.url(name))
    async with jobs:
        sound, damaged = [await jobs.schedule(60, note, key=key) for key in ("Zoë ☃", None)]
        Postgres(cluster.url(name)).execute(
            rf"UPDATE aiodefer_jobs SET args = E'\xff' WHERE id = {damaged.id}"
        )
        assert await jobs.get("Zoë ☃") == sound
        assert "args" in (await jobs.jobs())[1].last_error
        assert await jobs.delete(damaged.id)
    server.execute(f"DROP DATABASE {name} WITH (FORCE)")
