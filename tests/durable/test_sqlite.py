"""What only a SQLite file can go through."""

import os
import shutil
import sqlite3
import textwrap
import threading

import anyio
import pytest

from aiodefer import AiodeferError
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.sqlite.statements import SqliteStatements

from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def producer(url):
    jobs = DurableScheduler(url, worker=False)
    return jobs, jobs.task("note")(lambda label: None)


def labels(db):
    return [args for (args,) in db.execute("SELECT args FROM aiodefer_jobs ORDER BY id")]


async def test_a_sqlite_store_is_in_wal_mode(sqlite):
    async with DurableScheduler(sqlite.url):
        assert sqlite.execute("PRAGMA journal_mode") == [("wal",)]


async def test_a_file_that_is_no_database_is_refused_untouched(sqlite):
    sqlite.path.write_text("Dear diary\n" * 100)
    with pytest.raises(StoreError, match="not a database") as caught:
        await DurableScheduler(sqlite.url).start()
    assert isinstance(caught.value, AiodeferError)
    assert sqlite.path.read_text() == "Dear diary\n" * 100


async def test_an_old_sqlite_is_refused_by_name(sqlite, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.24"):
        await DurableScheduler(sqlite.url).start()


@pytest.mark.parametrize("fate", ["all deleted", "deleted", "renamed", "replaced"])
async def test_no_write_goes_to_a_file_that_is_gone(sqlite, tmp_path, caplog, fate):
    spare = tmp_path / "spare"
    other, note = producer(spare)
    async with other:
        for _ in range(3):
            await other.schedule(60, note, "spare")
    jobs, note = producer(sqlite.url)
    async with jobs:
        await jobs.schedule(60, note, "old")
        assert len(await jobs.jobs()) == 1
        match fate:
            case "all deleted":
                for path in tmp_path.glob("jobs.db*"):
                    path.unlink()
            case "deleted":
                sqlite.path.unlink()
            case "renamed":
                sqlite.path.rename(spare)
            case "replaced":
                spare.rename(sqlite.path)
        await jobs.schedule(60, note, "new")
        expected = ["spare"] * 3 * (fate == "replaced") + ["new"]
        assert [job.args[0] for job in await jobs.jobs()] == expected
    assert labels(sqlite) == [f'["{label}"]' for label in expected]
    assert sqlite.execute("PRAGMA integrity_check") == [("ok",)]
    assert caplog.text.count("was replaced") == 1
    if fate == "renamed":
        assert labels(type(sqlite)(spare)) == ['["old"]']


async def test_a_backup_copied_over_the_file_is_reported(sqlite, tmp_path, caplog):
    jobs, note = producer(sqlite.url)
    await jobs.schedule(60, note, "saved")
    await jobs.stop()
    shutil.copy(sqlite.path, tmp_path / "backup")
    for _ in range(2):
        await jobs.schedule(60, note, "unsaved")
    await jobs.stop()
    shutil.copy(tmp_path / "backup", sqlite.path)
    await jobs.schedule(60, note, "new")
    await jobs.stop()
    assert caplog.text.count("was replaced") == 1


async def test_a_write_during_which_the_file_goes_is_not_acknowledged(sqlite, monkeypatch):
    jobs, note = producer(sqlite.url)
    async with jobs:
        monkeypatch.setattr(SqliteStatements, "wake_workers", lambda *_: sqlite.path.unlink())
        with pytest.raises(StoreError, match="deleted or replaced"):
            await jobs.schedule(60, note, "lost")


async def test_a_fork_does_not_wait_for_another_process_s_lock(sqlite, workers):
    """The lock is let go only after the fork, and the store is too patient to give up."""
    program = """
        import os, sys, threading
        from aiodefer.durable import DurableScheduler
        from aiodefer.durable._store.sqlite import store as sqlite

        sqlite.PATIENCE = 3600
        jobs = DurableScheduler(sys.argv[1], worker=False)
        note = jobs.task("note")(lambda who: None)
        was_refused, primary_code = threading.Event(), sqlite._primary_code
        sqlite._primary_code = lambda error: was_refused.set() or primary_code(error)

        waiting = threading.Thread(target=jobs.schedule_blocking, args=(60, note, "parent"))
        waiting.start()
        was_refused.wait()
        if not (child := os.fork()):
            print("forked", flush=True)
            jobs.schedule_blocking(60, note, "child")
            os._exit(0)
        waiting.join()
        assert os.waitpid(child, 0)[1] == 0
    """
    async with DurableScheduler(sqlite.url, worker=False):
        pass
    with sqlite.locked():
        process = workers.spawn(["-c", textwrap.dedent(program), sqlite.url])
        await eventually(lambda: "forked" in workers.log())
    assert await anyio.to_thread.run_sync(process.wait) == 0, workers.log()
    assert sorted(labels(sqlite)) == ['["child"]', '["parent"]']


async def test_a_job_is_stored_when_no_thread_can_start(sqlite, monkeypatch):
    """As in `atexit` on Python 3.12.1."""

    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    jobs, note = producer(sqlite.url)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        jobs.schedule_blocking(60, note, "last words")
    assert labels(sqlite) == ['["last words"]']


async def test_start_refuses_a_file_that_cannot_be_written(sqlite, monkeypatch):
    async with DurableScheduler(sqlite.url, worker=False):
        pass
    sqlite.path.chmod(0o444)
    if os.geteuid() == 0:  # No mode stops root.
        monkeypatch.setattr(os, "access", lambda *_, **__: False)
    with pytest.raises(StoreError, match=r"read-?only"):
        await DurableScheduler(sqlite.url, worker=False).start()
