"""The `aiodefer` command. test_processes.py covers `worker` at work."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import anyio
import pytest

from aiodefer.durable import DurableScheduler
from aiodefer.durable._rules.runs import RUN_OUTCOMES

from . import released
from .support import recorder


@pytest.fixture
def stocked(jobs, clock):
    """A failed job, 1, and a pending one, 2."""
    note, _ = recorder(jobs, clock)

    @jobs.task("bad")
    async def bad():
        raise OSError("line\nbreak \x1b[31m\x9b\u202e")

    async def stock():
        async with jobs:
            await jobs.schedule(0, bad)
            await jobs.schedule(60, note, "é", 7, key="tab\there")
            await clock.advance(0)

    anyio.run(stock)


@pytest.mark.usefixtures("stocked")
def test_jobs_prints_a_table_with_control_characters_escaped(db, run):
    status, out, _ = run("jobs", db.url)
    assert status == 0
    assert out.splitlines() == [
        "ID  STATE    DUE                   ATTEMPTS  NAME  KEY        ARGS      LAST ERROR",
        "1   failed   2030-01-01T00:00:00Z  1         bad   -          []        "
        r"OSError: line\nbreak \x1b[31m\x9b\u202e",
        r'2   pending  2030-01-01T00:01:00Z  0         note  tab\there  ["é", 7]  -',
    ]
    assert "--limit shows more" in run("jobs", db.url, "--limit", 1)[2]
    assert json.loads(run("jobs", db.url, "--state", "pending", "--json")[1]) == [
        {
            "id": 2,
            "name": "note",
            "key": "tab\there",
            "args": ["é", 7],
            "state": "pending",
            "due_at": "2030-01-01T00:01:00+00:00",
            "attempts": 0,
            "last_error": None,
            "tag": None,
            "priority": 0,
            "paused": False,
            "trigger": None,
            "kwargs": {},
            "progress": None,
        }
    ]


@pytest.mark.usefixtures("stocked")
def test_history_prints_runs_with_control_characters_escaped(db, run, jobs, clock):
    async def run_the_other():
        async with jobs:
            await clock.advance(60)

    def listed(*options):
        return [
            each["job_id"] for each in json.loads(run("history", db.url, "--json", *options)[1])
        ]

    anyio.run(run_the_other)
    assert run("history", db.url)[1].splitlines() == [
        "JOB  OUTCOME    ENDED                 SECONDS  ATTEMPT  NAME  KEY        ERROR",
        r"2    succeeded  2030-01-01T00:01:00Z  0.000    1        note  tab\there  -",
        "1    failed     2030-01-01T00:00:00Z  0.000    1        bad   -          "
        r"OSError: line\nbreak \x1b[31m\x9b\u202e",
    ]
    assert listed("--name", "bad") == listed("--outcome", "failed") == [1]
    assert listed("--key", "tab\there") == listed("--limit", 1) == [2]
    assert listed("--name", "bad", "--outcome", "succeeded") == []

    out = run("history", db.url, "--json", "--name", "bad")[1]
    assert out.isascii()
    assert out.strip().isprintable()
    [failure] = json.loads(out)
    assert "raise OSError" in failure.pop("traceback")
    assert failure.pop("worker")
    assert failure == {
        "job_id": 1,
        "name": "bad",
        "key": None,
        "attempt": 1,
        "outcome": "failed",
        **dict.fromkeys(["slot_at", "started_at", "ended_at"], "2030-01-01T00:00:00+00:00"),
        "error": "OSError: line\nbreak \x1b[31m\x9b\u202e",
        "result": None,
    }
    assert all(outcome in run("history", "--help")[1] for outcome in RUN_OUTCOMES)


@pytest.mark.usefixtures("stocked")
def test_a_database_s_complaint_cannot_command_the_terminal(db, run):
    db.execute(
        "CREATE TRIGGER refuse BEFORE DELETE ON aiodefer_jobs"
        " BEGIN SELECT raise(ABORT, 'no \x1b[2J'); END"
        if db.kind == "sqlite"
        else "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql"
        " AS $$ BEGIN RAISE 'no \x1b[2J'; END $$;"
        " CREATE TRIGGER refuse BEFORE DELETE ON aiodefer_jobs EXECUTE FUNCTION refuse()"
    )
    assert r"no \x1b[2J" in run("delete", db.url, 1)[2]


@pytest.mark.usefixtures("stocked")
def test_retry_cancel_and_delete_work_once(db, run):
    for command, target, states in [
        ("retry", 1, ["pending", "pending"]),
        ("cancel", "tab\there", ["pending"]),
        ("delete", 1, []),
    ]:
        assert run(command, db.url, target)[0] == 0
        status, _, complaint = run(command, db.url, target)
        assert (status, complaint[:10]) == (1, "aiodefer: ")
        assert [job["state"] for job in json.loads(run("jobs", db.url, "--json")[1])] == states


@pytest.mark.usefixtures("stocked")
def test_a_job_that_was_deleted_in_mid_run_is_listed(db, run):
    db.execute("UPDATE aiodefer_jobs SET state = 'running' WHERE id = 2")
    assert run("delete", db.url, 2)[0] == 0
    for only, states in [([], ["failed", "cancelled"]), (["--state", "cancelled"], ["cancelled"])]:
        listed = json.loads(run("jobs", db.url, "--json", *only)[1])
        assert [job["state"] for job in listed] == states


def test_looking_at_a_store_never_creates_one(db, run, tmp_path):
    for command in (["jobs"], ["history"], ["retry", 1], ["cancel", "k"], ["delete", 1]):
        status, _, complaint = run(command[0], db.url, *command[1:])
        assert status == 1
        assert "there is no job store" in complaint
    assert list(tmp_path.iterdir()) == db.layout() == []


def test_a_store_of_0_1_is_listed_and_changed_but_not_upgraded(db, run):
    def states():
        return {job["id"]: job["state"] for job in json.loads(run("jobs", db.url, "--json")[1])}

    released.restore(db)
    layout = db.layout()
    assert states() == {3: "running", 4: "failed"} | dict.fromkeys([1, 5, 6, 7], "pending")
    for command, target in [("retry", 4), ("cancel", "nightly"), ("delete", 6), ("delete", 3)]:
        assert run(command, db.url, target)[0] == 0
    assert states() == {3: "cancelled"} | dict.fromkeys([4, 5, 7], "pending")
    assert "aiodefer migrate" in run("history", db.url)[2]
    assert db.layout() == layout


@pytest.mark.usefixtures("stocked")
def test_a_dash_stands_for_the_url_in_the_environment(db, run, monkeypatch):
    monkeypatch.delenv("AIODEFER_URL", raising=False)
    status, _, complaint = run("jobs", "-")
    assert status == 2
    assert "$AIODEFER_URL, which is not set" in complaint
    monkeypatch.setenv("AIODEFER_URL", db.url)
    assert run("jobs", "-") == run("jobs", db.url)
    assert run("migrate", "-")[0] == run("delete", "-", 1)[0] == 0


def test_each_command_takes_a_schema(postgres, sqlite, run):
    name = f"{postgres.schema}_shop"
    assert run("migrate", postgres.url, "--schema", name)[0] == 0
    jobs = DurableScheduler(postgres.url, schema=name, migrate=False)
    note = jobs.task("note")(lambda: None)
    for key in ("a", "b"):
        jobs.schedule_blocking(60, note, key=key)
    anyio.run(jobs.stop)
    postgres.execute(f"UPDATE {name}.aiodefer_jobs SET state = 'failed' WHERE id = 1")
    for command, *rest in (["jobs"], ["history"], ["retry", 1], ["cancel", "a"], ["delete", 2]):
        complaint = run(command, postgres.url, *rest)[2]
        assert "there is no job store" in complaint
        assert "--schema" in complaint
        assert "SQLite has none" in run(command, sqlite.url, *rest, "--schema", name)[2]
        assert run(command, postgres.url, *rest, "--schema", name)[0] == 0
    postgres.execute(f"DROP SCHEMA {name} CASCADE")


@pytest.mark.parametrize(
    "arguments",
    [["URL"], ["worker", "URL"], ["retry", "1", "URL"], ["jobs", "x", "URL"], ["jobs", "URL"]],
    ids=" ".join,
)
def test_a_misplaced_url_is_not_repeated(run, tmp_path, arguments):
    url = f"postgresql://me:s3cret@/db?host={tmp_path}"
    status, out, complaint = run(*(url if each == "URL" else each for each in arguments))
    assert status != 0
    assert "s3cret" not in out + complaint


def test_a_path_that_cannot_be_looked_at_is_explained(run, tmp_path):
    status, _, complaint = run("jobs", f"sqlite:///{tmp_path}/{'x' * 300}")
    assert status == 1
    assert "File name too long; check" in complaint


def test_a_password_among_stray_arguments_is_not_repeated(run):
    status, out, complaint = run("jobs", "dbname=shop", "password=s3cret")
    assert status == 2
    assert "s3cret" not in out + complaint


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("app.py", "MODULE:ATTRIBUTE"),
        ("no_such_module:jobs", "No module named"),
        ("json:jobs", "no attribute 'jobs'"),
        ("json:dumps", "not a DurableScheduler"),
    ],
)
def test_worker_explains_a_bad_target(run, monkeypatch, target, words):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    status, _, complaint = run("worker", target)
    assert status == 1
    assert words in complaint


def test_cron_prints_the_next_times(run):
    before = datetime.now(UTC)
    status, out, _ = run("cron", "30 9 * * MON", "--tz", "Asia/Tokyo", "--count", 3)
    times = [datetime.fromisoformat(line.split()[0]) for line in out.splitlines()]
    assert status == 0
    assert [f"{time:%w %H:%M%z}" for time in times] == ["1 09:30+0900"] * 3
    assert before < times[0] < times[1] < times[2]
    assert run("cron", "61 * * * *")[0] == run("cron", "@daily", "--tz", "Atlantis")[0] == 1


@pytest.mark.parametrize(
    ("missing", "arguments", "status", "words"),
    [
        ("pydantic", ["--help"], 0, "worker"),
        ("pydantic", ["cron", "@daily"], 0, "T00:00:00+00:00"),
        ("pydantic", ["jobs", "sqlite:///jobs.db"], 1, "'path/to/aiodefer[durable]'"),
        ("psycopg", ["jobs", "postgresql:///db"], 1, "'path/to/aiodefer[postgres]'"),
    ],
)
def test_without_an_extra(tmp_path, missing, arguments, status, words):
    program = (
        f"import runpy, sys; sys.modules[{missing!r}] = None;"
        "runpy.run_module('aiodefer', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == status
    assert words in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
